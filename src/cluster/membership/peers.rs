//! The other nodes that have been heard from: over which link, when last, and which processes are gone.

use std::collections::{BTreeMap, BTreeSet};

use uuid::Uuid;

use super::{Context, Identity, MAX_MEMBERS, Millis, Release};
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
    /// The link that the peer was last heard on, while that is open.
    pub route: Option<Route>,
    pub heard: Millis,
    /// Known once this incarnation has sent a hello or answered one.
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

    /// Whether the member is this node, or has an open link and was heard within the election timeout.
    pub fn is_alive(&self, raft_id: u64, cx: &Context) -> bool {
        raft_id == cx.me.raft_id
            || self.get(raft_id).is_some_and(|peer| peer.route.is_some() && peer.heard > cx.alive_since())
    }

    /// Returns false if there is no room for another node that is no member.
    pub fn heard(&mut self, identity: Identity, route: Route, cx: &Context) -> bool {
        assert_ne!(identity.raft_id, cx.me.raft_id, "a node is not its own peer");
        let is_known =
            self.by_raft_id.contains_key(&identity.raft_id) || cx.image.member(identity.raft_id).is_some();
        if !is_known && self.by_raft_id.len() >= 2 * MAX_MEMBERS {
            return false;
        }
        let before = self.by_raft_id.remove(&identity.raft_id);
        self.gone.extend(before.as_ref().map(|before| before.identity.incarnation));
        let release = before.filter(|before| before.identity == identity).and_then(|before| before.release);
        self.by_raft_id
            .insert(identity.raft_id, Peer { identity, route: Some(route), heard: cx.now, release });
        self.gone.remove(&identity.incarnation);
        true
    }

    pub fn note_release(&mut self, raft_id: u64, release: &Release) {
        if let Some(peer) = self.by_raft_id.get_mut(&raft_id) {
            peer.release = Some(release.clone());
        }
    }

    /// The release of this node, or of a peer whose link is open.
    pub fn release<'a>(&'a self, raft_id: u64, cx: &'a Context) -> Option<&'a Release> {
        if raft_id == cx.me.raft_id {
            return Some(&cx.release);
        }
        self.get(raft_id).filter(|peer| peer.route.is_some())?.release.as_ref()
    }

    /// Returns the peers that were last heard on the closed link.
    pub fn closed(&mut self, route: &Route) -> Vec<Identity> {
        let on_it = self.by_raft_id.values_mut().filter(|peer| peer.route.as_ref() == Some(route));
        let unlink = |peer: &mut Peer| {
            peer.route = None;
            peer.identity
        };
        on_it.map(unlink).collect()
    }

    /// The incarnation's port refuses connections, so it has ended, unless a link to it is still open.
    pub fn refused(&mut self, incarnation: Uuid) {
        let is_linked = |peer: &Peer| peer.identity.incarnation == incarnation && peer.route.is_some();
        if !self.by_raft_id.values().any(is_linked) {
            self.gone.insert(incarnation);
        }
    }

    pub fn is_gone(&self, incarnation: Uuid) -> bool {
        self.gone.contains(&incarnation)
    }

    /// Whether the member's last known process has ended.
    pub fn has_ended(&self, raft_id: u64) -> bool {
        self.get(raft_id).is_some_and(|peer| self.is_gone(peer.identity.incarnation))
    }

    /// The incarnation that is linked under the broker's node id, which need not be the one that registered.
    pub fn linked_as(&self, broker: &Registration, image: &Image) -> Option<Uuid> {
        let peer = self.get(image.member_of_node(broker.id)?.raft_id)?;
        peer.route.as_ref().map(|_| peer.identity.incarnation)
    }

    /// Forgets the nodes that are no members and were last heard before `since`.
    pub fn prune(&mut self, image: &Image, since: Millis) {
        self.by_raft_id.retain(|id, peer| peer.heard >= since || image.member(*id).is_some());
        let peers = self.by_raft_id.values().map(|peer| peer.identity.incarnation);
        let known: BTreeSet<_> =
            peers.chain(image.brokers().map(|broker| broker.profile.incarnation)).collect();
        self.gone.retain(|incarnation| known.contains(incarnation));
    }
}
