//! Answers a thread that asks for the state of replicas and groups.
//!
//! An answer takes a bounded number of steps, and the thread waits for it before it asks for more. So a turn
//! gains that much work at most, however many partitions there are. Handing it over takes no lock.

use std::sync::Arc;

use crossbeam::queue::ArrayQueue;

use crate::broker::coordinator::Coordinators;
use crate::broker::coordinator::state_machine::Outlines;
use crate::broker::ids::PartitionKey;
use crate::broker::replica::Replicas;
use crate::io::thread::Thread;

/// A step is a replica or an offset.
pub const SURVEY_STEPS: usize = 256;
const SEGMENTS_IN_A_STEP: usize = 32;

/// What is left to look at, and what the last answer found.
#[derive(Default)]
pub struct Survey {
    /// Partitions of `__consumer_offsets`. Both lists are taken from their ends.
    pub coordinators: Vec<PartitionKey>,
    pub keys: Vec<PartitionKey>,
    pub outlines: Outlines,
    pub replicas: Vec<(PartitionKey, ReplicaOutline)>,
}

/// Where the shard puts the survey, and whom it then wakes.
pub type Surveyor = (Arc<ArrayQueue<Box<Survey>>>, Thread);

#[derive(Clone, Copy)]
pub struct ReplicaOutline {
    pub log_start: i64,
    pub log_end: i64,
    pub high_watermark: i64,
    pub bytes: u64,
    pub is_leader: bool,
    pub is_in_sync: bool,
}

impl Survey {
    pub(super) fn answer(
        mut self: Box<Self>,
        (answers, waiting): Surveyor,
        replicas: &Replicas,
        coordinators: &Coordinators,
    ) {
        let mut steps = SURVEY_STEPS;
        while steps > 0
            && let Some(&key) = self.coordinators.last()
        {
            if !coordinators.outline(key, &mut self.outlines, &mut steps) {
                self.coordinators.pop();
            }
            steps = steps.saturating_sub(1);
        }
        while steps > 0
            && let Some(key) = self.keys.pop()
        {
            steps -= 1;
            let Some(replica) = replicas.get(key) else { continue };
            let (log, replication) = (replica.log(), replica.replication());
            steps = steps.saturating_sub(log.segment_count() / SEGMENTS_IN_A_STEP);
            let outline = ReplicaOutline {
                log_start: log.start_offset(),
                log_end: log.end_offset(),
                high_watermark: replication.high_watermark(),
                bytes: log.size(),
                is_leader: replication.is_leader(),
                is_in_sync: replication.is_leader() || replication.follows_in_sync(),
            };
            self.replicas.push((key, outline));
        }
        answers.force_push(self);
        waiting.unpark();
    }
}
