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

struct Site<'a> {
    id: i32,
    rack: Option<&'a str>,
    fenced: bool,
    topic: Load,
    total: Load,
}

/// Places the partitions of one request.
pub(super) struct Placer<'a> {
    image: &'a Image,
    sites: Vec<Site<'a>>,
    /// How often the topic has each broker next in line after each leader, by their places in `sites`.
    successions: BTreeMap<(usize, usize), usize>,
    left_in_request: usize,
    max_partitions: usize,
}

impl<'a> Placer<'a> {
    pub fn new(image: &'a Image, max_partitions: usize) -> Self {
        let sites = image.brokers().map(|broker| Site {
            id: broker.id,
            rack: broker.profile.rack.as_deref(),
            fenced: broker.fenced,
            topic: Load::default(),
            total: Load::default(),
        });
        let (sites, successions) = (sites.collect(), BTreeMap::new());
        let mut placer =
            Self { image, sites, successions, left_in_request: MAX_PARTITIONS_IN_REQUEST, max_partitions };
        image
            .topics()
            .flat_map(|topic| &topic.partitions)
            .for_each(|state| placer.count(&state.replicas, |site| &mut site.total));
        placer
    }

    pub fn brokers(&self) -> usize {
        self.sites.len()
    }

    fn count(&mut self, replicas: &[i32], load: for<'b> fn(&'b mut Site) -> &'b mut Load) {
        for (position, id) in replicas.iter().enumerate() {
            if let Ok(site) = self.sites.binary_search_by_key(id, |site| site.id) {
                let load = load(&mut self.sites[site]);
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
        if factor > self.brokers() || self.sites.iter().all(|site| site.fenced) {
            let (all, running) = (self.brokers(), self.sites.iter().filter(|site| !site.fenced).count());
            let message = format!(
                "the replication factor is {factor}; the cluster's brokers are {all}, and {running} running"
            );
            return Err(ApiError::new(ErrorCode::InvalidReplicationFactor, message));
        }
        self.admit(count)?;
        self.successions.clear();
        self.sites.iter_mut().for_each(|site| site.topic = Load::default());
        present.iter().for_each(|state| self.count(&state.replicas, |site| &mut site.topic));
        let partitions = (0..count).map(|_| {
            let replicas = self.choose(factor);
            self.settle(replicas)
        });
        Ok(partitions.collect())
    }

    fn choose(&mut self, factor: usize) -> Vec<i32> {
        let (sites, mut chosen) = (&self.sites, Vec::new());
        let by_leaders = |&index: &usize| {
            let Site { fenced, topic, total, .. } = sites[index];
            (fenced, topic.leaders, topic.replicas, total.leaders, total.replicas)
        };
        let leader = (0..sites.len()).min_by_key(by_leaders).expect("a broker is running");
        chosen.push(leader);
        let succeeded = |index| self.successions.get(&(leader, index)).copied().unwrap_or(0);
        while chosen.len() < factor {
            let by_replicas = |&index: &usize| {
                let Site { rack, fenced, topic, total, .. } = sites[index];
                let in_rack =
                    chosen.iter().filter(|other| rack.is_some() && sites[**other].rack == rack).count();
                // One that has yet to lead will get that replica whatever it has by then.
                (
                    in_rack,
                    fenced,
                    topic.replicas - topic.leaders,
                    topic.replicas,
                    total.replicas,
                    succeeded(index),
                )
            };
            chosen.extend((0..sites.len()).filter(|index| !chosen.contains(index)).min_by_key(by_replicas));
        }
        // A failed broker's partitions should not all fall to the same one.
        chosen[1..].sort_by_key(|index| succeeded(*index));
        if let Some(next) = chosen.get(1) {
            *self.successions.entry((leader, *next)).or_default() += 1;
        }
        chosen.into_iter().map(|index| sites[index].id).collect()
    }

    fn running(&self, replicas: &[i32]) -> Vec<i32> {
        replicas
            .iter()
            .copied()
            .filter(|id| self.image.broker(*id).is_some_and(|broker| !broker.fenced))
            .collect()
    }

    fn settle(&mut self, replicas: Vec<i32>) -> PartitionState {
        self.count(&replicas, |site| &mut site.topic);
        self.count(&replicas, |site| &mut site.total);
        let isr = self.running(&replicas);
        PartitionState::new(replicas, isr)
    }
}
