//! What a core lends the connection that it is serving.

use std::collections::BTreeSet;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use arc_swap::{ArcSwap, Cache};

use super::budget::Budget;
use super::fetch_session::Sessions;
use super::{BrokerHandle, TaskContext};
use crate::broker::catalog::Catalog;
use crate::broker::ids::{ConnectionId, ShardId};
use crate::broker::replica::Now;
use crate::config::Settings;
use crate::io::clock::{Duration, Instant};
use crate::io::{Sender, Tasks, machine};
use crate::metrics::{ShardMetrics, Stopwatch};

/// A transfer of more than this is bulk, and the core counts as busy with bulk for a while after.
const BULK_BYTES: usize = 128 << 10;
const BULK_LASTS: Duration = Duration::from_millis(2);

pub struct HandlerContext {
    pub now: Now,
    pub stopwatch: Stopwatch,
    pub settings: Arc<Settings>,
    pub metrics: Arc<ShardMetrics>,
    pub tasks: Rc<TaskContext>,
    pub budget: Rc<Budget>,
    pub sender: Sender<ConnectionId>,
    /// When each long poll ends, and each pause for a quota. A connection has at most one of each.
    pub deadlines: BTreeSet<(Instant, ConnectionId)>,
    /// Costs one load of a shared word while the catalog is unchanged.
    pub(super) catalog: Cache<Arc<ArcSwap<Catalog>>, Arc<Catalog>>,
    /// The catalog from which this shard's replicas have their roles. It may be newer than the published one.
    pub newest: Arc<Catalog>,
    pub sessions: Sessions,
    /// The most partitions with records in one Fetch reply, each of which holds a descriptor.
    pub(super) files_per_fetch: usize,
    pub(super) expanded: Vec<u8>,
    bulk_until: Instant,
}

impl HandlerContext {
    pub fn new(shard: ShardId, broker: BrokerHandle, tasks: Rc<Tasks>) -> io::Result<Self> {
        let (settings, now) = (broker.shared.settings.clone(), Now::read());
        let (metrics, shards) =
            (broker.shared.metrics.shards[shard.index()].clone(), broker.shared.metrics.shards.len());
        let budget = Budget::new(broker.memory_share, broker.overdraft.clone());
        metrics.memory_budget.set(budget.share());
        Ok(Self {
            now,
            stopwatch: Stopwatch::new(metrics.clone(), now.instant),
            budget,
            sender: Sender::new(&broker.shared.backend, settings.fetch_path, metrics.clone())?,
            deadlines: BTreeSet::new(),
            catalog: Cache::new(broker.catalog.clone()),
            newest: broker.catalog.load_full(),
            sessions: Sessions::new(settings.fetch_session_slots.div_ceil(shards)),
            files_per_fetch: (machine::descriptor_limit() / 16).max(1),
            expanded: Vec::new(),
            bulk_until: now.instant,
            tasks: TaskContext::new(broker, shard, tasks),
            settings,
            metrics,
        })
    }

    pub fn note_transfer(&mut self, bytes: usize) {
        if bytes > BULK_BYTES {
            self.bulk_until = self.now.instant + BULK_LASTS;
        }
    }

    pub fn is_in_bulk(&self) -> bool {
        self.now.instant < self.bulk_until
    }
}
