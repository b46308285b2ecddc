//! A shard's replicas. It hands each event to the one that it is for, and advances those at the end of the turn.
//!
//! An idle replica has no timer and is never visited.

use super::context::Context;
use super::jobs::{Completion, Issuer, ReplicaTimer, Timer};
use super::journal::Receipt;
use super::partition::Replica;
use super::request::PartitionRequest;
use super::stored::StoredPartition;
use crate::broker::ids::PartitionKey;
use crate::config::TopicSettings;
use crate::io::channel::Sender;
use crate::io::random::{HashMap, HashSet};
use crate::protocol::ErrorCode;

#[derive(Default)]
pub struct Replicas {
    all: HashMap<PartitionKey, Box<Entry>>,
    /// Those that may have something to start at the end of this turn, each once.
    touched: Vec<PartitionKey>,
}

struct Entry {
    replica: Replica,
    is_touched: bool,
    /// Where it goes once it has left.
    released_to: Option<Sender<StoredPartition>>,
}

impl Entry {
    #[inline]
    fn touch(&mut self, touched: &mut Vec<PartitionKey>) {
        if !std::mem::replace(&mut self.is_touched, true) {
            touched.push(self.replica.key());
        }
    }
}

impl Replicas {
    pub fn get(&self, key: PartitionKey) -> Option<&Replica> {
        self.all.get(&key).map(|entry| &entry.replica)
    }

    /// For a change that leaves the replica nothing to start.
    pub fn get_mut(&mut self, key: PartitionKey) -> Option<&mut Replica> {
        self.all.get_mut(&key).map(|entry| &mut entry.replica)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Replica> {
        self.all.values().map(|entry| &entry.replica)
    }

    /// Lets `act` change the replica, if it is still here, and advances it at the end of the turn.
    #[inline]
    pub fn with(&mut self, key: PartitionKey, act: impl FnOnce(&mut Replica)) {
        if let Some(entry) = self.all.get_mut(&key) {
            act(&mut entry.replica);
            entry.touch(&mut self.touched);
        }
    }

    /// Lets `act` change each replica, and advances those for which it returns true.
    pub fn for_each(&mut self, mut act: impl FnMut(&mut Replica) -> bool) {
        for entry in self.all.values_mut() {
            if act(&mut entry.replica) {
                entry.touch(&mut self.touched);
            }
        }
    }

    pub fn has_work(&self) -> bool {
        !self.touched.is_empty()
    }

    pub fn adopt(&mut self, partitions: Vec<StoredPartition>, cx: &Context) {
        for partition in partitions {
            let mut entry =
                Box::new(Entry { replica: Replica::new(partition), is_touched: false, released_to: None });
            entry.touch(&mut self.touched);
            assert!(self.all.insert(entry.replica.key(), entry).is_none(), "a partition is adopted once");
        }
        cx.broker.metrics.partitions.set(self.all.len());
    }

    /// Hands the partition back, once its I/O has finished.
    pub fn release(&mut self, key: PartitionKey, to: &Sender<StoredPartition>, cx: &mut Context) {
        if let Some(entry) = self.all.get_mut(&key) {
            entry.released_to = Some(to.clone());
            entry.replica.begin_leaving(cx);
            entry.touch(&mut self.touched);
        }
    }

    pub fn configure(&mut self, partitions: &[(PartitionKey, TopicSettings)], cx: &mut Context) {
        let mut retimed = HashSet::default();
        for &(key, settings) in partitions {
            if self.get_mut(key).is_some_and(|replica| replica.configure(settings, cx)) {
                retimed.insert(key);
            }
        }
        cx.timers.cancel_all(
            |timer| matches!(timer, Timer::Replica(key, ReplicaTimer::Flush) if retimed.contains(key)),
        );
        partitions.iter().for_each(|(key, _)| self.with(*key, |replica| replica.sync_backlog(cx)));
    }

    #[inline]
    pub fn handle(&mut self, key: PartitionKey, request: PartitionRequest, cx: &mut Context) {
        match self.all.get_mut(&key) {
            Some(entry) => {
                entry.replica.handle(request, cx);
                entry.touch(&mut self.touched);
            }
            None => request.refuse(key, ErrorCode::UnknownTopicOrPartition, &mut cx.replies),
        }
    }

    pub fn complete(&mut self, completion: Completion, cx: &mut Context) {
        match completion {
            Completion::Replica(key, job) => self.with(key, |replica| replica.job_done(*job, cx)),
            Completion::Journal(index, job) => {
                let waiting = cx.journals.job_done(index, *job, &mut cx.timers);
                waiting.into_iter().for_each(|key| self.with(key, |_| {}));
            }
        }
    }

    /// Takes in finished file I/O and timers that are due.
    pub fn begin_turn(&mut self, cx: &mut Context) {
        while let Some((issuer, op, outcome)) = cx.ring.next_completion() {
            match issuer {
                Issuer::Replica(key) => self.with(key, |replica| replica.file_op_done(op, outcome, cx)),
                Issuer::Journal(index) => {
                    let is_durable = outcome.is_ok();
                    let writes =
                        cx.journals.frame_written(index, outcome, &cx.broker.metrics, &mut cx.timers);
                    self.journalled(writes, is_durable, cx);
                }
            }
        }
        while let Some(timer) = cx.timers.next_due() {
            match timer {
                Timer::Replica(key, timer) => self.with(key, |replica| replica.timer_fired(timer)),
                Timer::Journal(index) => cx.journals.retry(index),
                Timer::Remove(paths) => {
                    cx.jobs.workers().background.run(move || crate::storage::remove_deleted(&paths))
                }
            }
        }
    }

    /// Starts one write for each replica that has appends, and whatever else the turn has made possible.
    pub fn advance(&mut self, cx: &mut Context) {
        for key in self.touched.drain(..) {
            let Some(entry) = self.all.get_mut(&key) else { continue };
            entry.is_touched = false;
            entry.replica.advance(cx);
            if entry.replica.is_ready_to_leave(cx) {
                let Entry { replica, released_to, .. } = *self.all.remove(&key).expect("it was just found");
                // The channel is unbounded, and its receiver waits for every partition that it asked for.
                let _ = released_to.expect("it leaves once it is released").send(replica.into_stored());
                cx.broker.metrics.partitions.set(self.all.len());
            }
        }
    }

    /// Starts the journals' frames, and submits all of the turn's file I/O together.
    pub fn submit(&mut self, cx: &mut Context) {
        if cx.journals.has_work() {
            let refused = cx.journals.advance(&cx.jobs, &mut cx.ring);
            self.journalled(refused, false, cx);
        }
        cx.ring.submit();
    }

    fn journalled(&mut self, writes: Vec<Receipt>, is_durable: bool, cx: &mut Context) {
        for (key, offsets) in writes {
            self.with(key, |replica| replica.journalled(offsets, is_durable, cx));
        }
    }
}
