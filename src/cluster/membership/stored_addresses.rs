//! A node whose settings name none of its stored voters' addresses may be a copy, restored beside a cluster that
//! still runs there. It neither dials a stored address nor passes one on until a node that it has met confirms it.
//!
//! As the active controller it takes the others out of the metadata, which newcomers get. A member that is running
//! tells its address again.

use std::collections::BTreeSet;

use crate::cluster::metadata::{Address, Image, Member, Record, Registration};
use crate::config::ClusterSettings;

#[derive(Default)]
pub(super) struct StoredAddresses {
    /// Controller listeners, as `host:port`.
    unconfirmed: BTreeSet<String>,
    /// The epochs of the other brokers' registrations, until the process that made one is heard from.
    unheard: BTreeSet<i64>,
}

impl StoredAddresses {
    /// `image` is the one that the node starts with, and `own` its controller listener.
    pub fn new(settings: &ClusterSettings, node_id: i32, own: Option<&Address>, image: &Image) -> Self {
        let own = own.map(Address::host_and_port);
        let is_named = |address: String| {
            let seeds = settings.seeds.iter().map(|seed| &seed.address);
            seeds
                .chain(own.iter().filter(|_| settings.is_seed))
                .any(|named| named.eq_ignore_ascii_case(&address))
        };
        if image.voters().filter_map(address_of).any(is_named) {
            return Self::default();
        }
        let stored = image.members().filter_map(address_of);
        let others = image.brokers().filter(|broker| broker.id != node_id);
        Self {
            unconfirmed: stored.filter(|address| Some(address) != own.as_ref()).collect(),
            unheard: others.map(|broker| broker.epoch).collect(),
        }
    }

    pub fn confirm(&mut self, address: &str) {
        self.unconfirmed.remove(address);
    }

    pub fn hear_from(&mut self, broker: &Registration) {
        self.unheard.remove(&broker.epoch);
    }

    /// The member's stored address, if that may be used.
    pub fn address_of(&self, member: &Member) -> Option<String> {
        address_of(member).filter(|address| !self.unconfirmed.contains(address))
    }

    /// Whether the broker may be running, in the cluster that this node was copied from.
    pub fn is_unconfirmed(&self, broker: &Registration) -> bool {
        self.unheard.contains(&broker.epoch)
    }

    pub fn withheld_voters(&self, image: &Image) -> Vec<String> {
        image.voters().filter_map(address_of).filter(|address| self.unconfirmed.contains(address)).collect()
    }

    /// Replaces each unconfirmed address: that of the member `me` with `own`, and the rest with none.
    pub fn corrections(&self, image: &Image, me: u64, own: Option<&Address>) -> Vec<Record> {
        if self.unconfirmed.is_empty() {
            return Vec::new();
        }
        let stale =
            image.members().filter(|member| member.address.is_some() && self.address_of(member).is_none());
        let correct = |member: &Member| {
            Record::MemberChanged(Member {
                address: own.filter(|_| member.raft_id == me).cloned(),
                ..member.clone()
            })
        };
        stale.map(correct).collect()
    }
}

fn address_of(member: &Member) -> Option<String> {
    member.address.as_ref().map(Address::host_and_port)
}
