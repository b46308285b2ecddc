//! Which brokers a client can be sent to: those that are unfenced, and have the listener that it came through.

use std::sync::Arc;

use kafka_protocol::messages::BrokerId;

use super::Task;
use crate::broker::catalog::{Catalog, LocalTopic};
use crate::cluster::metadata::Image;
use crate::protocol::ErrorCode;
use crate::storage::Condition;

pub struct ReachableBrokers {
    image: Arc<Image>,
    this_broker: i32,
    /// For each of its data directories.
    is_offline: Vec<bool>,
    /// In order.
    brokers: Vec<i32>,
}

impl ReachableBrokers {
    pub fn new(task: &Task, catalog: &Catalog) -> Self {
        let brokers =
            catalog.image.brokers().filter(|broker| !broker.fenced && task.address_of(broker).is_some());
        let brokers = brokers.map(|broker| broker.id).collect();
        let is_offline =
            catalog.directories.iter().map(|disk| disk.condition() == Condition::Offline).collect();
        Self { image: catalog.image.clone(), this_broker: catalog.settings.node_id, is_offline, brokers }
    }

    fn has(&self, broker: i32) -> bool {
        self.brokers.binary_search(&broker).is_ok()
    }

    /// The broker that a client is told is the controller. Any broker takes admin requests, and the one that it has
    /// asked will show it its own changes.
    pub fn for_admin_requests(&self) -> BrokerId {
        let own = Some(self.this_broker).filter(|id| self.has(*id));
        BrokerId(own.or(self.brokers.first().copied()).unwrap_or(-1))
    }

    pub fn leader(&self, local: &LocalTopic, index: usize) -> Result<i32, ErrorCode> {
        let leader = local.topic.partitions[index].leader;
        match self.image.broker(leader) {
            Some(_) if leader == self.this_broker && local.targets[index].is_none() => {
                Err(ErrorCode::LeaderNotAvailable)
            }
            Some(_) if self.has(leader) => Ok(leader),
            Some(broker) if !broker.fenced => Err(ErrorCode::ListenerNotFound),
            _ => Err(ErrorCode::LeaderNotAvailable),
        }
    }

    pub fn offline_replicas(&self, local: &LocalTopic, index: usize) -> Vec<BrokerId> {
        let state = &local.topic.partitions[index];
        // The metadata log may be on the directory that has failed, and so not say it.
        let has_failed_here = local.directories[index].is_some_and(|at| self.is_offline[at]);
        let is_online = |id: i32| match self.image.broker(id).filter(|_| self.has(id)) {
            Some(_) if id == self.this_broker && has_failed_here => false,
            // A sole replica that takes no more writes still serves reads.
            Some(_) if id == self.this_broker && state.leader == id => local.targets[index].is_some(),
            Some(broker) => broker.can_serve((local.topic.id, index as i32)),
            None => false,
        };
        state.replicas.iter().copied().filter(|id| !is_online(*id)).map(BrokerId).collect()
    }
}
