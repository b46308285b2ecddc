//! One core's partitions: its replicas and coordinators, and the work that it does for many replicas at once.
//!
//! A [`Shard`] is driven by its core's loop: commands and finished I/O go in, and answers go out as
//! messages. Nothing else touches its partitions, so there are no locks. An idle partition has no
//! timer and no open file of its own.

mod compactions;
mod fetcher;
mod message;
mod open_segments;
mod outbox;
mod recovery_points;
mod scrub;
mod survey;
mod sync_rounds;
mod synced_ranges;
mod timer;

use std::io;
use std::rc::Rc;
use std::sync::Arc;

pub use message::*;
pub use outbox::{Mailboxes, Outbox};
pub use survey::{ReplicaOutline, SURVEY_STEPS, Survey};

use super::catalog::{Catalog, LocalTopic};
use super::coordinator::Coordinators;
use super::ids::{PartitionKey, ShardId};
use super::replica::{Broker, Clock, Context, Effect, Jobs, Now, Replica, Replicas, Throttles, Workers};
use super::reply::Answer;
use crate::cluster::membership::Report;
use crate::config::Settings;
use crate::io::channel::Sender;
use crate::io::clock::Instant;
use crate::io::{Backend, FileRing, Poller, Readiness, Tasks, machine};
use crate::metrics::Metrics;
use crate::security::Security;
use compactions::Compactions;
use fetcher::Fetcher;
use open_segments::OpenSegments;
use recovery_points::RecoveryPoints;
use scrub::Scrub;
use sync_rounds::SyncRounds;
use synced_ranges::SyncedRanges;
use timer::{Timer, Timers};

/// How often producers are checked for expiry, unless they expire sooner than this.
const PRODUCER_CHECK_MS: i64 = 600_000;

/// What all the shards of a process have in common.
#[derive(Clone)]
pub struct Shared {
    pub backend: Backend,
    pub settings: Arc<Settings>,
    pub mailboxes: Mailboxes,
    pub workers: Workers,
    pub throttles: Arc<Throttles>,
    pub metrics: Arc<Metrics>,
    pub security: Arc<Security>,
    pub reports: Sender<Report>,
}

pub struct Shard {
    replicas: Replicas,
    cx: Context,
    coordinators: Coordinators,
    outbox: Outbox,
    timers: Timers,
    fetcher: Fetcher,
    sync_rounds: SyncRounds,
    synced_ranges: SyncedRanges,
    recovery_points: RecoveryPoints,
    open_segments: OpenSegments,
    compactions: Compactions,
    scrub: Scrub,
}

impl Shard {
    pub fn new(id: ShardId, shared: &Shared, tasks: Rc<Tasks>) -> io::Result<Self> {
        let (Shared { settings, mailboxes, .. }, now) = (shared, Now::read());
        let broker = Broker {
            clock: Clock::starting(now),
            settings: settings.clone(),
            catalog: Arc::new(Catalog::new(settings.clone())),
            metrics: shared.metrics.shards[id.index()].clone(),
            guard: shared.security.listeners[settings.inter_broker_listener].clone(),
            throttles: shared.throttles.clone(),
            reports: shared.reports.clone(),
        };
        let completions = mailboxes.sender(|completion| Command::Completion(completion).into());
        let jobs = Jobs::new(id, shared.workers.clone(), completions, mailboxes.sender(Message::Reply));
        let mut shard = Self {
            replicas: Replicas::default(),
            cx: Context::new(broker, jobs, FileRing::new(&shared.backend)?),
            coordinators: Coordinators::new(mailboxes.sender(Message::from), tasks),
            outbox: Outbox::new(id, mailboxes.clone()),
            timers: Timers::new(now.instant),
            fetcher: Fetcher::default(),
            sync_rounds: SyncRounds::default(),
            synced_ranges: SyncedRanges::default(),
            recovery_points: RecoveryPoints::default(),
            open_segments: OpenSegments::new(machine::descriptor_limit(), mailboxes.shards().len()),
            compactions: Compactions::default(),
            scrub: Scrub::default(),
        };
        shard.timers.after(settings.retention_check_interval_ms, Timer::Retention);
        shard.schedule_producer_expiry();
        Compactions::schedule(&shard.cx.broker, &mut shard.timers);
        Scrub::schedule(0, &shard.cx.broker, &mut shard.timers);
        Ok(shard)
    }

    /// The replies so far go into it first, so that all messages leave in the order in which they were made.
    #[inline]
    pub fn outbox(&mut self) -> &mut Outbox {
        self.outbox.send_replies(&mut self.cx.replies);
        &mut self.outbox
    }

    /// Readable when file I/O has completed.
    pub fn ring(&self) -> &FileRing<impl Sized> {
        &self.cx.ring
    }

    /// Takes in the time, finished file I/O and timers that are due.
    pub fn begin_turn(&mut self, now: Now) {
        self.cx.set_time(now);
        self.timers.set_time(now.instant);
        self.replicas.begin_turn(&mut self.cx);
        self.apply_effects();
        while let Some(timer) = self.timers.next_due() {
            self.fire(timer);
        }
    }

    pub fn note_leader_readiness(&mut self, leader: i32, ready: Readiness) {
        self.fetcher.with_link(leader, |link| link.note_readiness(ready));
    }

    pub fn note_marker_readiness(&mut self, connection: u64, ready: Readiness) {
        self.coordinators.note_readiness(connection, ready);
    }

    /// Takes in what leaders have sent. Starts one write for each partition that has appends, and submits
    /// them together. Returns how many bytes came from leaders.
    pub fn end_turn(&mut self, poller: &Poller) -> usize {
        let received = self.fetcher.receive(&mut self.replicas, &self.cx.broker);
        self.coordinators.end_turn(poller, (&mut self.replicas, &mut self.cx));
        while let Some((shard, command)) = self.coordinators.next_command() {
            self.outbox().send(shard, command.into());
        }
        self.replicas.advance(&mut self.cx);
        self.apply_effects();
        self.fetcher.send(&mut self.replicas, &self.cx, &self.outbox, poller);
        self.replicas.submit(&mut self.cx);
        self.compactions.start_next(&mut self.replicas, &self.cx);
        self.open_segments.close_surplus(&mut self.replicas);
        received
    }

    /// Whether another turn would find work without waiting.
    pub fn has_work(&mut self) -> bool {
        self.outbox().has_local()
            || self.cx.has_work()
            || self.replicas.has_work()
            || self.fetcher.has_work()
            || self.coordinators.has_work()
    }

    /// Whether a client waits on another thread, which may need this core, or the cleaner could use it.
    pub fn awaits_io(&self) -> bool {
        self.cx.ring.is_busy() || self.cx.jobs.has_urgent() || self.compactions.is_running()
    }

    pub fn next_timer(&self) -> Option<Instant> {
        let clock = &self.cx.broker.clock;
        let steady = [self.fetcher.next_wake(clock.steady_ms()), self.coordinators.next_wake()];
        let steady = steady.into_iter().flatten().map(|at| clock.instant_of(at));
        steady.chain(self.cx.next_wake()).chain(self.timers.next_wake()).min()
    }

    pub fn answer_coordinator(&mut self, key: PartitionKey, instance: u32, answer: Answer) {
        self.coordinators.answer_coordinator(key, instance, answer, (&mut self.replicas, &mut self.cx));
    }

    pub fn answer_marker_channel(&mut self, request: u64, answer: Answer) {
        self.coordinators.answer_marker_channel(request, answer, (&mut self.replicas, &mut self.cx));
    }

    /// A command's `WaitGuard` is dropped once it has been carried out.
    pub fn handle(&mut self, command: Command, poller: &Poller) {
        let Self { replicas, cx, coordinators, .. } = self;
        match command {
            Command::Partition(key, request) => replicas.handle(key, request, cx),
            Command::Coordinator(command) => coordinators.handle(command, poller, (replicas, cx)),
            Command::Completion(completion) => replicas.complete(completion, cx),
            Command::SyncRound(outcomes) => self.sync_rounds.ended(outcomes, replicas, cx, &self.outbox),
            Command::Scrubbed(key, checked) => {
                self.scrub.segment_read(&checked);
                replicas.with(key, |replica| replica.checked(*checked, &cx.broker));
                self.scrub.advance(replicas, cx, &self.outbox, &mut self.timers);
            }
            Command::Survey(survey, surveyor) => survey.answer(surveyor, replicas, coordinators),
            Command::Resolved { leader, dial, found } => {
                self.fetcher.with_link(leader, |link| link.resolved(dial, found, &cx.broker, poller))
            }
            Command::Follow(catalog, _done) => {
                self.take_settings(catalog.settings.clone());
                self.take_roles(&catalog);
                self.coordinators.follow(&catalog, (&mut self.replicas, &mut self.cx));
            }
            Command::Configure(partitions, _done) => replicas.configure(&partitions, cx),
            Command::DiskFailed(_done) => replicas.for_each(|replica| replica.fail_if_offline(cx)),
            Command::Adopt(partitions, _done) => replicas.adopt(partitions, cx),
            Command::Release(keys, to) => {
                keys.into_iter().for_each(|key| replicas.release(key, &to, cx));
                coordinators.drop_former_leaders((replicas, cx));
            }
        }
        self.apply_effects();
    }

    #[inline]
    fn apply_effects(&mut self) {
        while let Some((key, effect)) = self.cx.next_effect() {
            let (broker, timers) = (&self.cx.broker, &mut self.timers);
            match effect {
                Effect::SyncInNextRound => self.sync_rounds.add(key, timers),
                Effect::QueueForRecoveryPoint => {
                    self.recovery_points.add(key, broker.clock.steady_ms(), timers)
                }
                Effect::NoteSyncedRange => self.synced_ranges.add(key, timers),
                Effect::SegmentOpened(base_offset) => {
                    self.open_segments.opened(key, base_offset, &self.replicas)
                }
                Effect::CompactionEnded { has_more } => self.compactions.pass_ended(key, has_more, broker),
                Effect::StartFollowing(leader, id) => self.fetcher.add(leader, id, key),
                Effect::StopFollowing(leader, id) => {
                    self.fetcher.with_link(leader, |link| link.remove(id, key))
                }
                Effect::FetchFrom(leader) => self.fetcher.with_link(leader, |link| link.list(key)),
            }
        }
    }

    fn take_settings(&mut self, settings: Arc<Settings>) {
        let before = std::mem::replace(&mut self.cx.broker.settings, settings.clone());
        if before.cleaner != settings.cleaner {
            self.compactions.restart(&mut self.replicas, &mut self.cx, &mut self.timers);
        }
        if before.producer_id_expiration_ms != settings.producer_id_expiration_ms {
            self.timers.cancel_all(|timer| *timer == Timer::ProducerExpiry);
            self.schedule_producer_expiry();
        }
    }

    /// Gives new roles to the replicas of the topics that have changed, or to all if a broker has.
    fn take_roles(&mut self, catalog: &Arc<Catalog>) {
        let before = std::mem::replace(&mut self.cx.broker.catalog, catalog.clone());
        let (old, new) = (&before.settings.replication, &catalog.settings.replication);
        if old.leader_throttled_rate != new.leader_throttled_rate {
            self.cx.broker.throttles.leader.reset();
        }
        if old.follower_throttled_rate != new.follower_throttled_rate {
            self.cx.broker.throttles.follower.reset();
        }
        let concerns_all = before.broker_epoch != catalog.broker_epoch
            || old != new
            || before.image.level() != catalog.image.level()
            || before
                .image
                .brokers()
                .map(std::ptr::from_ref)
                .ne(catalog.image.brokers().map(std::ptr::from_ref));
        let has_changed = |local: &&Arc<LocalTopic>| {
            let topic = |catalog: &Catalog| catalog.image.topic_by_id(local.topic.id).map(Arc::as_ptr);
            concerns_all
                || topic(&before) != topic(catalog)
                || !before.by_id(local.topic.id).is_ok_and(|old| Arc::ptr_eq(old, local))
        };
        for local in catalog.topics().filter(has_changed) {
            for (index, target) in (0..).zip(&local.targets) {
                let Some(target) = target.filter(|target| target.owner == self.cx.jobs.shard()) else {
                    continue;
                };
                self.replicas.with(target.key, |replica| replica.assign(local, index, &mut self.cx));
                self.apply_effects();
            }
        }
        if concerns_all {
            self.fetcher.redial_changed_leaders(&before, catalog, &mut self.replicas);
        }
    }

    fn fire(&mut self, timer: Timer) {
        let Self { replicas, cx, timers, .. } = self;
        let (Broker { clock, settings, catalog, .. }, jobs) = (&cx.broker, &cx.jobs);
        match timer {
            Timer::SyncRound => self.sync_rounds.start(replicas, jobs, &self.outbox),
            Timer::SyncedRanges => self.synced_ranges.store(replicas, catalog, jobs),
            Timer::Compaction => self.compactions.timer_fired(replicas, &cx.broker, timers),
            Timer::Scrub => {
                self.scrub = Scrub::begin_pass(replicas, clock.steady_ms());
                self.scrub.advance(replicas, cx, &self.outbox, timers);
            }
            Timer::RecoveryPoints => {
                if let Some(key) =
                    self.recovery_points.timer_fired(jobs.has_checkpoint(), clock.steady_ms(), timers)
                {
                    replicas.with(key, Replica::give_recovery_point_turn);
                }
            }
            Timer::Retention => {
                replicas.for_each(|replica| {
                    replica.check_retention(clock.wall_ms());
                    true
                });
                timers.after(settings.retention_check_interval_ms, Timer::Retention);
            }
            Timer::ProducerExpiry => {
                let oldest_kept = clock.wall_ms().saturating_sub(settings.producer_id_expiration_ms);
                replicas.for_each(|replica| {
                    replica.expire_producers(oldest_kept);
                    false
                });
                self.schedule_producer_expiry();
            }
        }
    }

    fn schedule_producer_expiry(&mut self) {
        let interval = self.cx.broker.settings.producer_id_expiration_ms.clamp(100, PRODUCER_CHECK_MS);
        self.timers.after(interval, Timer::ProducerExpiry);
    }
}
