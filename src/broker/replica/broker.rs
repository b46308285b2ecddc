//! The broker as one shard sees it. Replicas only read it, and the shard keeps it current.

use std::sync::Arc;

use super::clock::Clock;
use super::throttle::Throttles;
use crate::broker::catalog::Catalog;
use crate::cluster::membership::Report;
use crate::config::Settings;
use crate::io::channel::Sender;
use crate::metrics::ShardMetrics;
use crate::security::Guard;

pub struct Broker {
    pub clock: Clock,
    pub settings: Arc<Settings>,
    /// The last one that the shard was told to follow.
    pub catalog: Arc<Catalog>,
    pub metrics: Arc<ShardMetrics>,
    /// That of the listener through which brokers reach each other.
    pub guard: Arc<Guard>,
    pub throttles: Arc<Throttles>,
    pub reports: Sender<Report>,
}

impl Broker {
    pub fn report(&self, report: Report) {
        // A partition has at most one of each kind waiting, and nobody listens once the node stops.
        let _ = self.reports.send(report);
    }
}
