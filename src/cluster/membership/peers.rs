//! The other nodes that have been heard from: over which link, how lately, and which processes are gone.

use std::collections::{BTreeMap, BTreeSet};

use uuid::Uuid;

use super::{Identity, MAX_MEMBERS, Millis, Release};
use crate::cluster::metadata::{Image, Registration};

/// A link, which carries messages both ways whichever end opened it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Route {
    /// To a `host:port`. Sending on it connects if need be.
    Dialled(String),
    Accepted(u64),
}

pub(super) struct Peer {
    pub identity: Identity,
    /// The one that it was last heard on, while that is open.
    pub route: Option<Route>,
    pub heard: Millis,
    /// Once this process has told of it.
    release: Option<Release>,
}

#[derive(Default)]
pub(super) struct Peers {
    by_raft_id: BTreeMap<u64, Peer>,
    /// Incarnations whose process has ended.
    gone: BTreeSet<Uuid>,
}

impl Peers {
    pub fn get(&self, raft_id: u64) -> Option<&Peer> {
        self.by_raft_id.get(&raft_id)
    }

    pub fn is_empty(&self) -> bool {
        self.by_raft_id.is_empty()
    }

    /// Whether its link is open, and it was heard after `since`.
    pub fn is_alive(&self, raft_id: u64, since: Millis) -> bool {
        self.get(raft_id).is_some_and(|peer| peer.route.is_some() && peer.heard > since)
    }

    /// Returns false if there is no room for another stranger.
    pub fn heard(&mut self, identity: Identity, route: Route, now: Millis, image: &Image) -> bool {
        let is_known =
            self.by_raft_id.contains_key(&identity.raft_id) || image.member(identity.raft_id).is_some();
        if !is_known && self.by_raft_id.len() >= 2 * MAX_MEMBERS {
            return false;
        }
        let before = self.by_raft_id.remove(&identity.raft_id);
        self.gone.extend(before.as_ref().map(|before| before.identity.incarnation));
        let release = before.filter(|before| before.identity == identity).and_then(|before| before.release);
        self.by_raft_id.insert(identity.raft_id, Peer { identity, route: Some(route), heard: now, release });
        self.gone.remove(&identity.incarnation);
        true
    }

    pub fn note_release(&mut self, raft_id: u64, release: &Release) {
        if let Some(peer) = self.by_raft_id.get_mut(&raft_id) {
            peer.release = Some(release.clone());
        }
    }

    /// What the peer runs, while its link is open.
    pub fn release(&self, raft_id: u64) -> Option<&Release> {
        self.get(raft_id).filter(|peer| peer.route.is_some())?.release.as_ref()
    }

    /// Returns those that were last heard on it.
    pub fn closed(&mut self, route: &Route) -> Vec<Identity> {
        let on_it = self.by_raft_id.values_mut().filter(|peer| peer.route.as_ref() == Some(route));
        let unlink = |peer: &mut Peer| {
            peer.route = None;
            peer.identity
        };
        on_it.map(unlink).collect()
    }

    /// Its port refuses connections.
    pub fn refused(&mut self, incarnation: Uuid) {
        if !self
            .by_raft_id
            .values()
            .any(|peer| peer.identity.incarnation == incarnation && peer.route.is_some())
        {
            self.gone.insert(incarnation);
        }
    }

    pub fn is_gone(&self, incarnation: Uuid) -> bool {
        self.gone.contains(&incarnation)
    }

    /// The process that speaks for the broker's node now, which need not be the one that registered.
    pub fn linked_as(&self, broker: &Registration, image: &Image) -> Option<Uuid> {
        let peer = self.get(image.member_of_node(broker.id)?.raft_id)?;
        peer.route.as_ref().map(|_| peer.identity.incarnation)
    }

    /// Forgets the strangers that were last heard before `since`.
    pub fn prune(&mut self, image: &Image, since: Millis) {
        self.by_raft_id.retain(|id, peer| peer.heard >= since || image.member(*id).is_some());
        let peers = self.by_raft_id.values().map(|peer| peer.identity.incarnation);
        let known: BTreeSet<_> =
            peers.chain(image.brokers().map(|broker| broker.profile.incarnation)).collect();
        self.gone.retain(|incarnation| known.contains(incarnation));
    }
}
