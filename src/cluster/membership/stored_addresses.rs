//! Which of the addresses in the metadata a node may use.
//!
//! A node whose settings name none of its stored voters' addresses may be a copy, restored beside a cluster that
//! still runs there. It neither dials a stored address nor passes one on until a node that it has met confirms it.
//!
//! As the active controller it removes the unconfirmed addresses from the metadata, so that new nodes do not get
//! them. A member that is running sends its address again.

use std::collections::BTreeSet;

use super::Context;
use crate::cluster::metadata::{Address, Image, Member, Record, Registration};

#[derive(Default)]
pub(super) struct StoredAddresses {
    /// Controller listeners, as `host:port`.
    unconfirmed: BTreeSet<String>,
    /// The epochs of the other brokers' registrations, until the process that made one is heard from.
    unheard: BTreeSet<i64>,
}

impl StoredAddresses {
    /// `image` is the one that the node starts with.
    pub fn new(cx: &Context, image: &Image) -> Self {
        let (settings, own) = (&cx.settings.cluster, cx.address.as_ref().map(Address::host_and_port));
        let is_named = |address: String| {
            let seeds = settings.seeds.iter().map(|seed| &seed.address);
            let mut named = seeds.chain(own.iter().filter(|_| settings.is_seed));
            named.any(|named| named.eq_ignore_ascii_case(&address))
        };
        if image.voters().filter_map(address_of).any(is_named) {
            return Self::default();
        }
        let stored = image.members().filter_map(address_of);
        let others = image.brokers().filter(|broker| broker.id != cx.me.node_id);
        Self {
            unconfirmed: stored.filter(|address| Some(address) != own.as_ref()).collect(),
            unheard: others.map(|broker| broker.epoch).collect(),
        }
    }

    pub fn confirm(&mut self, address: &str) {
        self.unconfirmed.remove(address);
    }

    pub fn confirm_broker(&mut self, broker: &Registration) {
        self.unheard.remove(&broker.epoch);
    }

    /// The member's stored address, if that may be used.
    pub fn confirmed(&self, member: &Member) -> Option<String> {
        address_of(member).filter(|address| !self.unconfirmed.contains(address))
    }

    /// The settings come before the metadata, so that they can name a controller that has moved.
    pub fn to_dial(&self, member: &Member, cx: &Context) -> Option<String> {
        let seed = cx.settings.cluster.seeds.iter().find(|seed| seed.node_id == Some(member.node_id));
        seed.map(|seed| seed.address.clone()).or_else(|| self.confirmed(member))
    }

    pub fn has_unconfirmed_broker(&self, image: &Image, except: i32) -> bool {
        image.brokers().any(|broker| broker.id != except && !broker.fenced && self.is_unconfirmed(broker))
    }

    /// Whether the broker may be running, in the cluster that this node was copied from.
    pub fn is_unconfirmed(&self, broker: &Registration) -> bool {
        self.unheard.contains(&broker.epoch)
    }

    pub fn unconfirmed_voters(&self, image: &Image) -> Vec<String> {
        image.voters().filter_map(address_of).filter(|address| self.unconfirmed.contains(address)).collect()
    }

    /// Replaces each unconfirmed address: this node's with its listener, and the rest with none.
    pub fn corrections(&self, image: &Image, cx: &Context) -> Vec<Record> {
        if self.unconfirmed.is_empty() {
            return Vec::new();
        }
        let stale =
            image.members().filter(|member| member.address.is_some() && self.confirmed(member).is_none());
        let correct = |member: &Member| {
            let address = cx.address.clone().filter(|_| member.raft_id == cx.me.raft_id);
            Record::MemberChanged(Member { address, ..member.clone() })
        };
        stale.map(correct).collect()
    }
}

fn address_of(member: &Member) -> Option<String> {
    member.address.as_ref().map(Address::host_and_port)
}
