//! A shard's fetches from its leaders, inside its own loop.
//!
//! A follower names a partition in a fetch, and the leader keeps that fetch open until it has records or an
//! error for it. The follower names it again once it has written them. So a request and a reply hold only
//! the partitions with news, and the others cost neither side anything.

mod link;
mod session;

use std::collections::BTreeMap;

use super::outbox::Outbox;
use crate::broker::catalog::Catalog;
use crate::broker::ids::PartitionKey;
use crate::broker::replica::{Broker, Context, Replicas};
use crate::cluster::metadata::PartitionId;
use crate::io::Poller;
use link::Link;

#[derive(Default)]
pub struct Fetcher {
    /// By the leader's broker id.
    links: BTreeMap<i32, Link>,
    scratch: Vec<u8>,
    dials_made: u64,
}

impl Fetcher {
    pub fn has_work(&self) -> bool {
        self.links.values().any(Link::is_readable)
    }

    pub fn next_wake(&self, now: i64) -> Option<i64> {
        self.links.values().filter_map(|link| link.next_wake(now)).min()
    }

    pub fn add(&mut self, leader: i32, id: PartitionId, key: PartitionKey) {
        self.links.entry(leader).or_insert_with(|| Link::new(leader)).add(id, key);
    }

    /// Does nothing if the shard no longer follows that leader.
    pub fn with_link(&mut self, leader: i32, act: impl FnOnce(&mut Link)) {
        if let Some(link) = self.links.get_mut(&leader) {
            act(link);
        }
    }

    /// Hands the replies that have come to their partitions. Returns how many bytes were read.
    pub fn receive(&mut self, replicas: &mut Replicas, broker: &Broker) -> usize {
        let mut total = 0;
        for link in self.links.values_mut() {
            match link.receive(&mut self.scratch, replicas, broker) {
                Ok(received) => total += received,
                Err(error) => link.fail(&error, replicas, broker),
            }
        }
        total
    }

    /// Dials where that is due, and sends the fetches that may go.
    pub fn send(&mut self, replicas: &mut Replicas, cx: &Context, outbox: &Outbox, poller: &Poller) {
        self.links.retain(|_, link| link.has_members());
        for link in self.links.values_mut() {
            let dialled = link.dial_if_due(&mut self.dials_made, replicas, cx, outbox, poller);
            if let Err(error) = dialled.and_then(|()| link.send(replicas, &cx.broker)) {
                link.fail(&error, replicas, &cx.broker);
            }
        }
    }

    /// A fetch carries this broker's epoch, and a leader that has registered again may be elsewhere.
    pub fn redial_changed_leaders(&mut self, before: &Catalog, after: &Catalog, replicas: &mut Replicas) {
        for (leader, link) in &mut self.links {
            let epochs = |catalog: &Catalog| {
                (catalog.broker_epoch, catalog.image.broker(*leader).map(|broker| broker.epoch))
            };
            if epochs(before) != epochs(after) {
                link.redial(replicas);
            }
        }
    }
}
