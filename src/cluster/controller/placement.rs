//! Where the replicas of new partitions go.
//!
//! Racks come first, then an even spread of the topic, then one of all topics. Fenced brokers get replicas
//! only where no other would do.

use std::collections::BTreeMap;

use super::reassignment::check_replicas;
use crate::cluster::metadata::{Image, PartitionState};
use crate::protocol::{ApiError, ErrorCode};

/// The most partitions that one request may create, as in Kafka.
const MAX_PARTITIONS_IN_REQUEST: usize = 10_000;

#[derive(Clone, Copy, Default)]
struct Load {
    leaders: usize,
    replicas: usize,
}

struct BrokerLoad<'a> {
    id: i32,
    rack: Option<&'a str>,
    fenced: bool,
    topic: Load,
    total: Load,
}

/// Places the partitions of one request.
pub(super) struct ReplicaPlacer<'a> {
    image: &'a Image,
    brokers: Vec<BrokerLoad<'a>>,
    /// For each pair of indexes in `brokers`: how many of the topic's partitions have them as first two replicas.
    successions: BTreeMap<(usize, usize), usize>,
    left_in_request: usize,
    max_partitions: usize,
}

impl<'a> ReplicaPlacer<'a> {
    pub fn new(image: &'a Image, max_partitions: usize) -> Self {
        let brokers = image.brokers().map(|broker| BrokerLoad {
            id: broker.id,
            rack: broker.profile.rack.as_deref(),
            fenced: broker.fenced,
            topic: Load::default(),
            total: Load::default(),
        });
        let (brokers, successions) = (brokers.collect(), BTreeMap::new());
        let mut placer =
            Self { image, brokers, successions, left_in_request: MAX_PARTITIONS_IN_REQUEST, max_partitions };
        for state in image.topics().flat_map(|topic| &topic.partitions) {
            placer.count(&state.replicas, |broker| &mut broker.total);
        }
        placer
    }

    pub fn brokers(&self) -> usize {
        self.brokers.len()
    }

    fn count(&mut self, replicas: &[i32], load: for<'b> fn(&'b mut BrokerLoad) -> &'b mut Load) {
        for (position, id) in replicas.iter().enumerate() {
            if let Ok(broker) = self.brokers.binary_search_by_key(id, |broker| broker.id) {
                let load = load(&mut self.brokers[broker]);
                (load.replicas, load.leaders) =
                    (load.replicas + 1, load.leaders + usize::from(position == 0));
            }
        }
    }

    fn admit(&mut self, count: usize) -> Result<(), ApiError> {
        let total = self.image.partition_count() + MAX_PARTITIONS_IN_REQUEST - self.left_in_request;
        let message = if count > self.left_in_request {
            format!("one request may create at most {MAX_PARTITIONS_IN_REQUEST} partitions")
        } else if total + count > self.max_partitions {
            format!("the cluster may have {} partitions; raise spool.max.partitions", self.max_partitions)
        } else {
            self.left_in_request -= count;
            return Ok(());
        };
        Err(ApiError::new(ErrorCode::PolicyViolation, message))
    }

    /// Partitions where a client wants them, each with `factor` replicas.
    pub fn take(&mut self, assignments: &[Vec<i32>], factor: usize) -> Result<Vec<PartitionState>, ApiError> {
        for replicas in assignments {
            check_replicas(self.image, replicas)?;
            let message = match self.running(replicas).len() {
                _ if replicas.len() != factor => {
                    format!("each partition must have {factor} replicas, as the first has")
                }
                0 => format!("none of the brokers {replicas:?} is running"),
                _ => continue,
            };
            return Err(ApiError::new(ErrorCode::InvalidReplicaAssignment, message));
        }
        self.admit(assignments.len())?;
        Ok(assignments.iter().map(|replicas| self.settle(replicas.clone())).collect())
    }

    /// `count` more partitions for a topic that has `present`.
    pub fn place(
        &mut self,
        present: &[PartitionState],
        count: usize,
        factor: usize,
    ) -> Result<Vec<PartitionState>, ApiError> {
        let (all, running) = (self.brokers(), self.brokers.iter().filter(|broker| !broker.fenced).count());
        if factor > all || running == 0 {
            let message = format!(
                "the replication factor is {factor}; the cluster's brokers are {all}, and {running} running"
            );
            return Err(ApiError::new(ErrorCode::InvalidReplicationFactor, message));
        }
        self.admit(count)?;
        self.successions.clear();
        self.brokers.iter_mut().for_each(|broker| broker.topic = Load::default());
        present.iter().for_each(|state| self.count(&state.replicas, |broker| &mut broker.topic));
        let partitions = (0..count).map(|_| {
            let replicas = self.choose(factor);
            self.settle(replicas)
        });
        Ok(partitions.collect())
    }

    fn choose(&mut self, factor: usize) -> Vec<i32> {
        let (brokers, mut chosen) = (&self.brokers, Vec::new());
        let by_leaders = |&index: &usize| {
            let BrokerLoad { fenced, topic, total, .. } = brokers[index];
            (fenced, topic.leaders, topic.replicas, total.leaders, total.replicas)
        };
        let leader = (0..brokers.len()).min_by_key(by_leaders).expect("a broker is running");
        chosen.push(leader);
        let succeeded = |index| self.successions.get(&(leader, index)).copied().unwrap_or(0);
        while chosen.len() < factor {
            let by_replicas = |&index: &usize| {
                let BrokerLoad { rack, fenced, topic, total, .. } = brokers[index];
                let in_rack =
                    chosen.iter().filter(|other| rack.is_some() && brokers[**other].rack == rack).count();
                // Follower replicas count first, since each broker gets its share of leaders in any case.
                let followers = topic.replicas - topic.leaders;
                (in_rack, fenced, followers, topic.replicas, total.replicas, succeeded(index))
            };
            chosen.extend((0..brokers.len()).filter(|index| !chosen.contains(index)).min_by_key(by_replicas));
        }
        // A failed broker's partitions should not all fall to the same one.
        chosen[1..].sort_by_key(|index| succeeded(*index));
        if let Some(next) = chosen.get(1) {
            *self.successions.entry((leader, *next)).or_default() += 1;
        }
        chosen.into_iter().map(|index| brokers[index].id).collect()
    }

    fn running(&self, replicas: &[i32]) -> Vec<i32> {
        let is_running = |id: &i32| self.image.broker(*id).is_some_and(|broker| !broker.fenced);
        replicas.iter().copied().filter(is_running).collect()
    }

    fn settle(&mut self, replicas: Vec<i32>) -> PartitionState {
        self.count(&replicas, |broker| &mut broker.topic);
        self.count(&replicas, |broker| &mut broker.total);
        let isr = self.running(&replicas);
        PartitionState::new(replicas, isr)
    }
}
