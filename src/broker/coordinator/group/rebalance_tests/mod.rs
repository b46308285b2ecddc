//! A coordinator on virtual time, with members of both protocols that join, stall, lose replies and
//! die, while topics grow and the coordinator restarts from its log. A seed replays any failure.

mod member;

use std::collections::BTreeMap;

use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestGroup;
use kafka_protocol::messages::{GroupId, OffsetCommitRequest, TopicName};
use uuid::Uuid;

use super::consumer::Assignment;
use super::*;
use crate::broker::coordinator::state_machine::{StateMachine, StoredRecord, Time};
use crate::cluster::metadata::{Image, PartitionState, Record, Topic};
use crate::config::GroupSettings;
use crate::protocol::Random;
use crate::protocol::steps::{Job, run_to_end};
use member::{Kind, Member};

const TICK_MS: i64 = 100;
const SESSION_MS: i32 = 3000;
const GROUP: &str = "g";

/// The topic `t<id>`.
pub(super) fn topic(id: u128, partitions: usize) -> Topic {
    let state = PartitionState::new(vec![1], vec![1]);
    Topic {
        grows_to: None,
        id: Uuid::from_u128(id),
        name: format!("t{id}"),
        overrides: Default::default(),
        partitions: vec![state; partitions],
    }
}

fn group_id() -> GroupId {
    GroupId(GROUP.into())
}

struct World {
    seed: u64,
    random: Random,
    kinds: &'static [Kind],
    settings: GroupSettings,
    sizes: [usize; 3],
    image: Image,
    now: i64,
    coordinator: Coordinator,
    log: Vec<(Vec<u8>, Option<Vec<u8>>)>,
    /// Runs of the assignor, which end some ticks later.
    jobs: Vec<Job>,
    members: Vec<Option<Member>>,
    /// The member behind each request without a reply. A dead one's is `None`.
    waiting: BTreeMap<u64, Option<usize>>,
    requests_made: u64,
    is_calm: bool,
    last_commit: i64,
}

impl World {
    fn new(seed: u64, kinds: &'static [Kind]) -> Self {
        let overrides = [
            format!("group.consumer.session.timeout.ms={SESSION_MS}"),
            "group.consumer.heartbeat.interval.ms=500".into(),
            "group.min.session.timeout.ms=1".into(),
            format!("group.consumer.assignment.interval.ms={}", seed / 2 % 2 * 1000),
            format!("group.initial.rebalance.delay.ms={}", seed % 2 * 700),
            format!("group.consumer.assignors={}", if seed.is_multiple_of(3) { "range" } else { "uniform" }),
        ];
        let mut world = Self {
            seed,
            random: Random(seed),
            kinds,
            settings: crate::config::load(None, &overrides).unwrap().0.groups,
            sizes: [1, 3, 4],
            image: Image::default(),
            now: 0,
            coordinator: Coordinator::new(seed.into()),
            log: Vec::new(),
            jobs: Vec::new(),
            members: (0..6).map(|_| None).collect(),
            waiting: BTreeMap::new(),
            requests_made: 0,
            is_calm: false,
            last_commit: -1,
        };
        world.grow_a_topic();
        world
    }

    fn grow_a_topic(&mut self) {
        self.sizes[self.random.below(3)] += 1;
        self.image = Image::default();
        for (id, size) in (1..).zip(self.sizes) {
            self.image.apply(Record::TopicCreated(topic(id, size)));
        }
    }

    /// Runs a step, writes its records, and hands out its replies. Returns those that are for no member.
    fn step(&mut self, act: impl FnOnce(&mut Coordinator, Environment, &mut Effects)) -> Vec<Reply> {
        let now = Time { steady_ms: self.now, wall_ms: self.now };
        let image_version = self.image.partition_count() as u64;
        let env = Environment {
            identity: None,
            settings: &self.settings,
            image: &self.image,
            image_version,
            now,
            room: isize::MAX,
        };
        let (mut effects, mut others) = (Effects::default(), Vec::new());
        act(&mut self.coordinator, env, &mut effects);
        // A failed test shows these.
        effects.notes.iter().for_each(|note| println!("at {} ms: {note}", self.now));
        self.jobs.append(&mut effects.jobs);
        self.log.append(&mut effects.records);
        for (waiter, reply) in effects.replies {
            match self.waiting.remove(&waiter.0).expect("a request gets one reply") {
                Some(slot) => {
                    let reply = (self.is_calm || !self.random.one_in(25)).then_some(reply);
                    self.members[slot].as_mut().unwrap().deliver(reply, self.now);
                }
                None => others.push(reply),
            }
        }
        others
    }

    fn send(&mut self, slot: Option<usize>, request: Request) -> Option<Reply> {
        self.requests_made += 1;
        let waiter = Waiter(self.requests_made);
        self.waiting.insert(waiter.0, slot);
        let caller =
            Caller { version: 9, client_id: "c".into(), host: [127, 0, 0, 1].into(), identity: None };
        self.step(|coordinator, env, effects| coordinator.handle((request, caller), waiter, env, effects))
            .pop()
    }

    fn compacted_log(&self) -> Vec<(Vec<u8>, Option<Vec<u8>>)> {
        let last: BTreeMap<_, _> = self.log.iter().enumerate().map(|(at, (key, _))| (key, at)).collect();
        let kept =
            self.log.iter().enumerate().filter(|(at, (key, value))| last[key] == *at && value.is_some());
        kept.map(|(_, record)| record.clone()).collect()
    }

    /// All that a restart must not change: the offsets, and the whole of a group of the new protocol.
    fn stored_state(&mut self) -> String {
        let offsets = OffsetFetchRequestGroup::default().with_group_id(group_id()).with_topics(None);
        let consumers = self.send(None, Request::DescribeConsumers(group_id()));
        let consumers = consumers
            .filter(|reply| matches!(reply, Reply::DescribeConsumers(group) if group.error_code == 0));
        format!("{:?} {consumers:?}", self.send(None, Request::FetchOffsets(offsets, false)))
    }

    fn restart(&mut self) {
        let before = self.stored_state();
        if self.random.one_in(2) {
            self.log = self.compacted_log();
        }
        let mut loaded = Coordinator::new(u128::from(self.seed) << 64 | self.now as u128);
        for (key, value) in &self.log {
            let (value, timestamp) = (value.as_deref(), self.now);
            loaded.replay(StoredRecord { key, value, timestamp, transaction: None }).unwrap();
        }
        self.step(|coordinator, env, effects| {
            std::mem::replace(coordinator, loaded).resign(effects);
            coordinator.resume(env, effects);
        });
        assert!(self.waiting.is_empty(), "a request has no reply");
        assert_eq!(self.stored_state(), before);
    }

    fn end(&mut self, slot: usize, leaves: bool) {
        let Some(member) = self.members[slot].take() else { return };
        self.waiting
            .values_mut()
            .filter(|waiting| **waiting == Some(slot))
            .for_each(|waiting| *waiting = None);
        if leaves {
            self.send(None, member.leave());
        }
    }

    fn disturb(&mut self) {
        let slot = self.random.below(self.members.len());
        match (self.random.below(120), &mut self.members[slot]) {
            (0..12, None) => {
                let kind = self.kinds[self.random.below(self.kinds.len())];
                self.members[slot] = Some(Member::new(kind, slot, self.now));
            }
            (12..18, Some(member)) => member.asleep_until = self.now + self.random.below(5000) as i64,
            (18..20, Some(member)) => member.change_subscription(1 + self.random.below(7)),
            (roll @ 20..26, _) => self.end(slot, roll % 2 == 0),
            (26, _) => self.grow_a_topic(),
            (27, _) => self.restart(),
            _ => {}
        }
    }

    fn tick(&mut self) {
        self.now += TICK_MS;
        if self.random.one_in(8) {
            self.jobs.drain(..).for_each(run_to_end);
        }
        self.step(|coordinator, env, effects| while coordinator.advance(env, effects) {});
        assert!(self.coordinator.next_wake().is_none_or(|at| at > self.now));
        for slot in 0..self.members.len() {
            let Some(member) = &mut self.members[slot] else { continue };
            if let Some(request) = member.act(self.now, &self.image) {
                self.send(Some(slot), request);
            }
            self.owners();
        }
    }

    fn owners(&self) -> BTreeMap<(Uuid, i32), usize> {
        let mut owners = BTreeMap::new();
        for (slot, member) in self.members.iter().enumerate() {
            for partition in member.iter().flat_map(|member| member.consuming(self.now)) {
                let other = owners.insert(*partition, slot);
                assert_eq!(other, None, "at {} ms: {partition:?} is also member {slot}'s", self.now);
            }
        }
        owners
    }

    /// As some member, whether or not it is still in the group.
    fn commit(&mut self) -> bool {
        let Some(member) = &self.members[self.random.below(6)] else { return false };
        let partition = OffsetCommitRequestPartition::default().with_committed_offset(self.now);
        let topic = OffsetCommitRequestTopic::default()
            .with_name(TopicName("t1".into()))
            .with_partitions(vec![partition]);
        let request = OffsetCommitRequest::default()
            .with_group_id(group_id())
            .with_member_id(text(&member.id))
            .with_generation_id_or_member_epoch(member.generation)
            .with_topics(vec![topic]);
        let Some(Reply::CommitOffsets(reply)) = self.send(None, Request::CommitOffsets(request)) else {
            panic!()
        };
        let is_taken = reply.topics[0].partitions[0].error_code == 0;
        self.last_commit = if is_taken { self.now } else { self.last_commit };
        is_taken
    }

    fn check_settled(&mut self) {
        let wanted: Assignment =
            self.members.iter().flatten().flat_map(|member| member.wanted(&self.image)).collect();
        assert_eq!(self.owners().into_keys().collect::<Assignment>(), wanted, "it did not settle");
        assert!(self.waiting.is_empty());
        let Some(Reply::List(list)) = self.send(None, Request::List) else { panic!() };
        for group in list.groups {
            assert!(["Stable", "Empty"].contains(&group.group_state.as_str()), "{group:?}");
        }
        let committed = format!("committed_offset: {},", self.last_commit);
        assert!(self.last_commit < 0 || self.stored_state().contains(&committed));
    }

    fn run(mut self) {
        // The last seed in the output of a failed test is the one that failed.
        println!("seed {}", self.seed);
        for _ in 0..600 {
            self.disturb();
            self.tick();
            if self.random.one_in(10) {
                self.commit();
            }
        }
        self.is_calm = true;
        (0..250).for_each(|_| self.tick());
        self.check_settled();

        // A restart of a settled group costs no rebalance.
        let (owners, records) = (self.owners(), self.compacted_log());
        self.restart();
        for _ in 0..50 {
            self.tick();
            assert_eq!(self.owners(), owners);
        }
        assert!(self.compacted_log() == records);

        // Once the members have died and the offsets have expired, nothing is left.
        (0..self.members.len()).for_each(|slot| self.end(slot, false));
        (0..150).for_each(|_| self.tick());
        self.now += self.settings.offsets_retention_ms;
        self.coordinator.start_sweep();
        self.tick();
        assert_eq!((self.compacted_log().len(), self.coordinator.bytes()), (0, 0));
    }
}

/// `SPOOL_SEEDS=0..1000` asks for a longer run.
fn run_seeds(kinds: &'static [Kind]) {
    let range = std::env::var("SPOOL_SEEDS").unwrap_or("0..40".into());
    let (first, end) = range.split_once("..").map(|(a, b)| (a.parse().unwrap(), b.parse().unwrap())).unwrap();
    (first..end).for_each(|seed| World::new(seed, kinds).run());
}

#[test]
fn a_classic_group_has_one_owner_for_each_partition_and_settles() {
    run_seeds(&[Kind::Eager, Kind::Cooperative]);
}

#[test]
fn a_consumer_group_has_one_owner_for_each_partition_and_settles() {
    run_seeds(&[Kind::Modern]);
}

#[test]
fn a_group_that_moves_between_the_protocols_has_one_owner_for_each_partition_and_settles() {
    run_seeds(&[Kind::Eager, Kind::Cooperative, Kind::Modern]);
}
