//! One core's partitions.
//!
//! A [`Shard`] is driven by its core's loop: commands and finished I/O go in, and answers go out as
//! messages. Nothing else touches its partitions, so there are no locks. An idle partition has no
//! timer and no open file of its own.

mod append;
mod cleaner;
mod compaction;
mod deletion;
mod disk;
mod held;
mod imported;
mod isolation;
mod journal;
mod message;
mod open_segments;
mod outbox;
mod reads;
mod recovery_points;
mod repair;
#[allow(private_interfaces)]
mod replica;
mod replication;
#[allow(private_interfaces, private_bounds)]
mod services;
mod stored;
mod survey;
mod syncs;
mod upkeep;

use std::io;
use std::sync::Arc;

pub use imported::ImportedPartition;
pub use message::*;
pub use outbox::{Mailboxes, Outbox};
pub use replica::Replica;
pub use services::{Now, Services, Shared, Workers};
pub use stored::StoredPartition;
pub use survey::{ReplicaOutline, SURVEY_STEPS, Survey};

use crate::broker::coordinator::Coordinators;
use crate::broker::ids::{PartitionKey, ShardId};
use crate::broker::reply::{Answer, ReplyTo};
use crate::config::{Settings, TopicSettings};
use crate::io::clock::{Duration, Instant};
use crate::io::random::{HashMap, HashSet};
use crate::io::{FileRing, Poller, Readiness};
use crate::protocol::batch::BatchHeader;
use crate::protocol::{ApiError, ErrorCode};
use services::{Issuer, Timer};

/// How often producers are checked for expiry, unless they expire sooner than this.
const PRODUCER_CHECK_MS: i64 = 600_000;

/// What the shard lends its coordinators for one call.
pub struct Lent<'a> {
    replicas: &'a mut HashMap<PartitionKey, Box<Replica>>,
    touched: &'a mut Vec<PartitionKey>,
    pub services: &'a mut Services,
}

impl Lent<'_> {
    pub fn replica(&self, key: PartitionKey) -> Option<&Replica> {
        self.replicas.get(&key).map(|replica| &**replica)
    }

    #[inline]
    pub fn ask(&mut self, key: PartitionKey, request: PartitionRequest) {
        match self.replicas.get_mut(&key) {
            Some(replica) if !replica.is_leaving() => {
                replica.handle(request, self.services);
                Shard::touch(self.touched, replica);
            }
            _ => request.refuse(key, ErrorCode::UnknownTopicOrPartition, &mut self.services.replies),
        }
    }

    pub fn refuse_append(&mut self, key: PartitionKey, to: ReplyTo, batch: &BatchHeader, error: ApiError) {
        match self.replicas.get_mut(&key) {
            Some(replica) => replica.refuse_append(to, batch, error, self.services),
            None => self.services.replies.send(to, Answer::Appended(Err(error))),
        }
    }
}

pub struct Shard {
    replicas: HashMap<PartitionKey, Box<Replica>>,
    /// Partitions that may have something to start at the end of this turn.
    touched: Vec<PartitionKey>,
    coordinators: Coordinators,
    services: Services,
}

impl Shard {
    pub fn new(id: ShardId, shared: &Shared) -> io::Result<Self> {
        let services = Services::new(id, shared)?;
        let coordinators = Coordinators::new(shared.mailboxes.sender(Message::from));
        let (replicas, touched) = Default::default();
        let mut shard = Self { replicas, touched, coordinators, services };
        shard.services.after(shard.services.settings.retention_check_interval_ms, Timer::Retention);
        shard.schedule_producer_expiry();
        shard.schedule_compaction();
        shard.schedule_scrub(0);
        Ok(shard)
    }

    pub fn outbox(&mut self) -> &mut Outbox {
        self.services.outbox()
    }

    /// Readable when file I/O has completed.
    pub fn ring(&self) -> &FileRing<impl Sized> {
        &self.services.ring
    }

    /// Takes in the time, finished file I/O and timers that are due.
    pub fn begin_turn(&mut self, now: Now) {
        self.services.now = now;
        while let Some((issuer, op, outcome)) = self.services.ring.next_completion() {
            match issuer {
                Issuer::Replica(key) => {
                    self.with_replica(key, |replica, services| replica.file_op_done(op, outcome, services))
                }
                Issuer::Journal(index) => self.frame_written(index, outcome),
            }
        }
        while let Some(timer) = self.services.next_due_timer() {
            self.fire(timer);
        }
    }

    pub fn note_leader_readiness(&mut self, leader: i32, ready: Readiness) {
        self.services.links.note_readiness(leader, ready);
    }

    pub fn note_marker_readiness(&mut self, connection: u64, ready: Readiness) {
        self.coordinators.note_readiness(connection, ready);
    }

    /// Takes in what leaders have sent. Starts one write for each partition that has appends, and submits
    /// them together. Returns how many bytes came from leaders.
    pub fn end_turn(&mut self, poller: &Poller) -> usize {
        let received = self.receive_replies();
        let (coordinators, lent) = self.coordinators();
        coordinators.end_turn(poller, lent);
        while let Some((shard, command)) = self.coordinators.next_command() {
            self.services.outbox().send(shard, command.into());
        }
        for key in self.touched.drain(..) {
            let Some(replica) = self.replicas.get_mut(&key) else { continue };
            replica.touched = false;
            replica.advance(&mut self.services);
            if replica.is_ready_to_leave(&mut self.services) {
                self.replicas.remove(&key).expect("it was just found").leave();
                self.services.metrics.partitions.set(self.replicas.len());
            }
        }
        if !self.services.links.is_empty() {
            self.send_fetches(poller);
        }
        if self.services.journals.has_work() {
            self.advance_journals();
        }
        self.services.ring.submit();
        self.start_compaction();
        self.close_surplus_segments();
        received
    }

    /// Whether another turn would find work without waiting.
    pub fn has_work(&mut self) -> bool {
        self.outbox().has_local()
            || self.services.ring.needs_attention()
            || !self.touched.is_empty()
            || self.services.journals.has_work()
            || self.services.links.has_work()
            || self.coordinators.has_work()
    }

    /// Whether a client waits on another thread, which may need this core, or the cleaner could use it.
    pub fn awaits_io(&self) -> bool {
        self.services.ring.is_busy()
            || self.services.urgent_jobs > 0
            || self.services.compactions.is_running()
    }

    pub fn next_timer(&self) -> Option<Instant> {
        let services = &self.services;
        let links = services.links.next_wake(services.steady_ms()).map(|at| services.instant_of(at));
        [services.next_timer(), links, self.coordinators.next_wake().map(|at| services.instant_of(at))]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn answer_coordinator(&mut self, key: PartitionKey, instance: u32, answer: Answer) {
        let (coordinators, lent) = self.coordinators();
        coordinators.answer_coordinator(key, instance, answer, lent);
    }

    pub fn answer_marker_channel(&mut self, request: u64, answer: Answer) {
        let (coordinators, lent) = self.coordinators();
        coordinators.answer_marker_channel(request, answer, lent);
    }

    #[inline]
    fn coordinators(&mut self) -> (&mut Coordinators, Lent<'_>) {
        let Self { replicas, touched, coordinators, services } = self;
        (coordinators, Lent { replicas, touched, services })
    }

    pub fn handle(&mut self, command: Command, poller: &Poller) {
        match command {
            Command::Partition(key, request) => self.coordinators().1.ask(key, request),
            Command::Coordinator(command) => {
                let (coordinators, lent) = self.coordinators();
                coordinators.handle(command, poller, lent);
            }
            Command::JobDone(key, job) => {
                self.with_replica(key, |replica, services| replica.job_done(*job, services))
            }
            Command::Journal(index, job) => self.journal_job_done(index, *job),
            Command::SyncRound(ended) => self.sync_round_ended(ended),
            Command::Scrubbed(key, checked) => self.scrubbed(key, *checked),
            Command::Survey(survey, surveyor) => self.survey(survey, surveyor),
            Command::Resolved { leader, dial, found } => self.resolved(leader, dial, found, poller),
            Command::Follow(catalog, done) => {
                self.take_settings(catalog.settings.clone());
                self.take_roles(catalog.clone());
                let (coordinators, lent) = self.coordinators();
                coordinators.follow(&catalog, lent);
                drop(done);
            }
            Command::Configure(partitions, done) => {
                self.configure(partitions);
                drop(done);
            }
            Command::DiskFailed(done) => {
                self.fail_replicas_of_offline_disks();
                drop(done);
            }
            Command::Adopt(partitions, done) => {
                for partition in partitions {
                    let mut replica = Box::new(Replica::new(partition));
                    Self::touch(&mut self.touched, &mut replica);
                    self.replicas.insert(replica.key, replica);
                }
                self.services.metrics.partitions.set(self.replicas.len());
                drop(done);
            }
            Command::Release(keys, to) => {
                for key in keys {
                    self.with_replica(key, |replica, services| replica.begin_leaving(to.clone(), services));
                }
                let (coordinators, lent) = self.coordinators();
                coordinators.drop_former_leaders(lent);
            }
        }
    }

    fn take_settings(&mut self, settings: Arc<Settings>) {
        let before = std::mem::replace(&mut self.services.settings, settings);
        if before.cleaner != self.services.settings.cleaner {
            self.restart_compaction();
        }
        if before.producer_id_expiration_ms != self.services.settings.producer_id_expiration_ms {
            self.services.cancel_timers(|timer| matches!(timer, Timer::ProducerExpiry));
            self.schedule_producer_expiry();
        }
    }

    fn configure(&mut self, partitions: Vec<(PartitionKey, TopicSettings)>) {
        let (mut retimed, keys) =
            (HashSet::default(), Vec::from_iter(partitions.iter().map(|(key, _)| *key)));
        for (key, settings) in partitions {
            self.with_replica(key, |replica, services| {
                if replica.settings != settings {
                    replica.cancel_pass(services);
                }
                // What is unsynced must not wait out the old interval, which may be for ever.
                if std::mem::replace(&mut replica.settings, settings).flush_ms != settings.flush_ms {
                    replica.flush_timer_fired(services);
                    retimed.insert(key);
                }
            });
        }
        self.services.cancel_timers(|timer| matches!(timer, Timer::Flush(key) if retimed.contains(key)));
        keys.into_iter().for_each(|key| self.with_replica(key, Replica::sync_what_is_owed));
    }

    fn touch(touched: &mut Vec<PartitionKey>, replica: &mut Replica) {
        if !std::mem::replace(&mut replica.touched, true) {
            touched.push(replica.key);
        }
    }

    fn with_replica(&mut self, key: PartitionKey, act: impl FnOnce(&mut Replica, &mut Services)) {
        if let Some(replica) = self.replicas.get_mut(&key) {
            act(replica, &mut self.services);
            Self::touch(&mut self.touched, replica);
        }
    }

    fn fire(&mut self, timer: Timer) {
        let now = self.services.now.wall_ms;
        match timer {
            Timer::Flush(key) => self.with_replica(key, Replica::flush_timer_fired),
            Timer::SyncRound => self.start_sync_round(),
            Timer::Notes => self.store_notes(),
            Timer::Scrub => self.begin_scrub(),
            Timer::Check(key) => self.with_replica(key, Replica::check_timer_fired),
            Timer::Repair(key) => self.with_replica(key, Replica::repair_timer_fired),
            Timer::Journal(index) => self.journal_has_rested(index),
            Timer::RecoveryPoints => self.give_recovery_point_a_turn(),
            Timer::Replication(key) => self.with_replica(key, Replica::replication_timer_fired),
            Timer::Remove(paths) => {
                self.services.workers.background.run(move || crate::storage::remove_deleted(&paths))
            }
            Timer::Retention => {
                for replica in self.replicas.values_mut() {
                    replica.check_retention(now);
                    Self::touch(&mut self.touched, replica);
                }
                self.services.after(self.services.settings.retention_check_interval_ms, Timer::Retention);
            }
            Timer::Compaction => self.line_up_compactions(),
            Timer::ProducerExpiry => {
                let oldest_kept = now.saturating_sub(self.services.settings.producer_id_expiration_ms);
                self.replicas.values_mut().for_each(|replica| replica.producers.expire_before(oldest_kept));
                self.schedule_producer_expiry();
            }
        }
    }

    fn schedule_producer_expiry(&mut self) {
        let interval = self.services.settings.producer_id_expiration_ms.clamp(100, PRODUCER_CHECK_MS);
        self.services.after(interval, Timer::ProducerExpiry);
    }
}

/// A setting in milliseconds as a duration that can be added to any instant.
pub fn millis(ms: i64) -> Duration {
    const CENTURY_MS: i64 = 100 * 365 * 86_400_000;
    Duration::from_millis(ms.clamp(0, CENTURY_MS) as u64)
}
