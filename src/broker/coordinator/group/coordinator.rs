//! The groups of one partition: finding a request's group, waking groups on time, and loading them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::{HeartbeatResponse, ListGroupsResponse};

use super::classic::Classic;
use super::consumer::Consumers;
use super::offsets::Offsets;
use super::outline::outline;
use super::record::{self, Record};
use super::step::Step;
use super::{Caller, Effects, Environment, MAX_GROUP_BYTES, Reply, Request, Waiter};
use crate::broker::coordinator::state_machine::{BatchKind, Limits, Outlines, StateMachine, StoredRecord};
use crate::broker::reply::Answer;
use crate::cluster::controller::OFFSETS_TOPIC;
use crate::cluster::metadata::Image;
use crate::config::Settings;
use crate::metrics::{Counter, ShardMetrics};
use crate::protocol::frame::RequestHeader;
use crate::protocol::marker::Marker;
use crate::protocol::wire::Malformed;
use crate::protocol::{ApiError, ErrorCode};
use crate::security::Operation;

const NEVER: i64 = i64::MAX;
/// What a group without members or offsets is taken to cost, besides its name.
const GROUP_BYTES: usize = 640;

pub(super) enum Membership {
    Classic(Classic),
    Consumers(Consumers),
}

pub(super) struct Group {
    pub membership: Membership,
    pub offsets: Offsets,
    /// Its entry in `Coordinator::timers`. No deadline of the group is earlier.
    wake_at: i64,
    membership_bytes: usize,
}

impl Default for Group {
    fn default() -> Self {
        let membership = Membership::Classic(Classic::default());
        Self { membership, offsets: Offsets::default(), wake_at: NEVER, membership_bytes: 0 }
    }
}

#[derive(Default)]
pub struct Coordinator {
    groups: BTreeMap<Arc<str>, Group>,
    timers: BTreeSet<(i64, Arc<str>)>,
    /// The last group that the pass over all offsets has looked at, while one is under way.
    sweep: Option<Bound<Arc<str>>>,
    /// The groups in which each producer has offsets pending.
    open: BTreeMap<i64, BTreeSet<Arc<str>>>,
    last_id: u128,
    bytes: usize,
}

impl StateMachine for Coordinator {
    type Request = (Request, Caller);
    type Reply = Reply;
    const TOPIC: &'static str = OFFSETS_TOPIC;

    fn limits(Settings { groups, .. }: &Settings) -> Limits {
        Limits { memory_bytes: groups.memory_bytes, sweep_interval_ms: groups.offsets_check_interval_ms }
    }

    fn memory_gauge(metrics: &ShardMetrics) -> &Counter {
        &metrics.group_memory
    }

    fn create(_: &Settings, seed: u128) -> Self {
        Self::new(seed)
    }

    fn bytes(&self) -> usize {
        self.bytes
    }

    /// Kinds that only Kafka writes are passed over.
    fn replay(&mut self, stored: StoredRecord) -> Result<(), Malformed> {
        let StoredRecord { key, value, timestamp, transaction } = stored;
        let Some((id, record)) = record::decode(key, value)? else { return Ok(()) };
        if let Some(producer_id) = transaction {
            if let Record::Offset(topic, partition, committed) = record {
                let pending = &mut self.groups.entry(id.into()).or_default().offsets.pending;
                pending.add(id, (topic.to_owned(), partition), producer_id, committed);
                self.open.entry(producer_id).or_default().insert(id.into());
            }
            return Ok(());
        }
        let group = self.groups.entry(id.into()).or_default();
        match (record, &mut group.membership) {
            (Record::Offset(topic, partition, committed), _) => {
                group.offsets.set(id, topic, partition, committed)
            }
            (Record::Classic(Some(classic)), membership) => *membership = Membership::Classic(classic),
            (Record::Classic(None), membership @ Membership::Classic(_))
            | (Record::Consumers(record::Change::Epoch(None)), membership @ Membership::Consumers(_)) => {
                *membership = Membership::Classic(Classic::default());
            }
            (Record::Consumers(change), Membership::Consumers(consumers)) => {
                consumers.replay(change, timestamp)
            }
            (Record::Consumers(change), membership) if !change.is_tombstone() => {
                let mut consumers = Consumers::default();
                consumers.replay(change, timestamp);
                *membership = Membership::Consumers(consumers);
            }
            _ => {}
        }
        if value.is_none() && group.is_blank() {
            self.groups.remove(id);
        }
        Ok(())
    }

    fn replay_marker(&mut self, marker: Marker) {
        for id in self.open.remove(&marker.producer.id).unwrap_or_default() {
            self.groups.get_mut(&id).into_iter().for_each(|group| group.offsets.end_transaction(&id, marker));
        }
    }

    /// Every member gets a whole session timeout to be heard from.
    fn resume(&mut self, env: Environment, effects: &mut Effects) {
        self.bytes = self.groups.iter().map(|(id, group)| group.bytes(id)).sum();
        for id in self.groups.keys().cloned().collect::<Vec<_>>() {
            self.step(&id, env, effects, |group, step| {
                match &mut group.membership {
                    Membership::Classic(classic) => classic.resume(step),
                    Membership::Consumers(consumers) => consumers.resume(step),
                }
                group.offsets.forget_deleted_topics(step);
                group.count_bytes(step.group);
            });
        }
    }

    fn resign(self, effects: &mut Effects) {
        for group in self.groups.into_values() {
            if let Membership::Classic(mut classic) = group.membership {
                classic.dismiss_waiters(ErrorCode::NotCoordinator, effects);
            }
        }
    }

    fn handle(
        &mut self,
        (request, caller): Self::Request,
        waiter: Waiter,
        env: Environment,
        effects: &mut Effects,
    ) {
        if let Request::List = request {
            let groups = self.groups.iter().map(|(id, group)| group.listing(id)).collect();
            let list = ListGroupsResponse::default().with_groups(groups);
            return effects.replies.push((waiter, Reply::List(list)));
        }
        if let Request::Marker(marker) = request {
            for id in self.open.remove(&marker.producer.id).unwrap_or_default() {
                self.step(&id, env, effects, |group, step| group.offsets.end_transaction(step.group, marker));
            }
            effects.kind = BatchKind::Marker(marker);
            return effects.replies.push((waiter, Reply::Marker(Ok(()))));
        }
        let (records_before, env) =
            (effects.records.len(), Environment { identity: caller.identity.as_ref(), ..env });
        self.step(request.group_id(), env, effects, |group, step| {
            let outcome = group.handle(&request, &caller, waiter, step);
            // Counting visits every member, so the frequent requests are spared it.
            let may_have_changed = match request {
                Request::Join(_) | Request::Sync(_) | Request::Leave(_) | Request::Delete(_) => {
                    outcome.is_ok()
                }
                Request::ConsumerHeartbeat(_) => step.effects.records.len() > records_before,
                _ => false,
            };
            if may_have_changed {
                group.count_bytes(step.group);
            }
            if let Err(error) = outcome {
                step.reply(waiter, request.refuse(error));
            }
        });
        if let Request::CommitInTransaction(_, producer) = request
            && effects.records.len() > records_before
        {
            effects.kind = BatchKind::Transactional(producer);
            self.open.entry(producer.id).or_default().insert(request.group_id().into());
        }
    }

    fn next_wake(&self) -> Option<i64> {
        if self.sweep.is_some() { Some(i64::MIN) } else { self.timers.first().map(|(at, _)| *at) }
    }

    /// The pass drops expired offsets, those of deleted topics, and groups with nothing left.
    fn start_sweep(&mut self) {
        self.sweep = Some(Bound::Unbounded);
    }

    /// Does the due work of one group.
    fn advance(&mut self, env: Environment, effects: &mut Effects) -> bool {
        if let Some((_, id)) = self.timers.first().filter(|(at, _)| *at <= env.now.steady_ms).cloned() {
            self.timers.pop_first();
            self.groups.get_mut(&id).expect("a timer has its group").wake_at = NEVER;
            self.step(&id, env, effects, Group::handle_timeouts);
            return true;
        }
        let next = self.sweep.take().and_then(|after| self.groups.range((after, Bound::Unbounded)).next());
        let Some(id) = next.map(|(id, _)| id.clone()) else { return false };
        self.step(&id, env, effects, Group::sweep);
        self.sweep = Some(Bound::Excluded(id));
        true
    }

    fn outline(&self, image: &Image, out: &mut Outlines, steps: &mut usize) -> bool {
        outline(&self.groups, image, out, steps)
    }

    fn refuse((request, _): &Self::Request, code: ErrorCode) -> Reply {
        request.refuse(code)
    }

    fn replace(reply: Reply, code: ErrorCode) -> Reply {
        reply.refused(code)
    }

    fn answer(reply: Reply, header: Option<RequestHeader>, metrics: &ShardMetrics) -> Answer {
        match (reply, header) {
            (reply, Some(header)) => Answer::Reply(reply.encode(header, metrics)),
            (Reply::Marker(outcome), None) => {
                Answer::Appended(outcome.map(|()| Default::default()).map_err(Into::into))
            }
            _ => unreachable!("every request but a marker comes from a client or a task"),
        }
    }
}

impl Coordinator {
    /// `seed` is random, and makes the ids of members.
    pub fn new(seed: u128) -> Self {
        Self { last_id: seed, ..Self::default() }
    }

    /// Runs `act` on a group, which is blank if it does not exist, and keeps track of its memory and its timer.
    fn step(
        &mut self,
        id: &str,
        env: Environment,
        effects: &mut Effects,
        act: impl FnOnce(&mut Group, &mut Step),
    ) {
        let group = match self.groups.get_mut(id) {
            Some(group) => group,
            None => {
                self.bytes += Group::default().bytes(id);
                self.groups.entry(id.into()).or_default()
            }
        };
        let before = group.bytes(id);
        let env = Environment { room: env.room.min(MAX_GROUP_BYTES as isize - before as isize), ..env };
        let mut step = Step { group: id, env, effects, last_id: &mut self.last_id, wake_at: group.wake_at };
        act(group, &mut step);
        let is_blank = group.is_blank();
        self.bytes = self.bytes - before + if is_blank { 0 } else { group.bytes(id) };
        let wake_at = if is_blank { NEVER } else { step.wake_at };
        if wake_at != group.wake_at {
            self.timers.remove(&(std::mem::replace(&mut group.wake_at, wake_at), id.into()));
            if wake_at != NEVER {
                self.timers.insert((wake_at, id.into()));
            }
        }
        if is_blank {
            self.groups.remove(id);
        }
    }
}

impl Group {
    /// Whether this is no group at all.
    pub fn is_blank(&self) -> bool {
        self.offsets.is_empty()
            && matches!(&self.membership, Membership::Classic(classic) if classic.is_blank())
    }

    pub fn has_members(&self) -> bool {
        match &self.membership {
            Membership::Classic(classic) => !classic.is_empty(),
            Membership::Consumers(consumers) => !consumers.members.is_empty(),
        }
    }

    fn bytes(&self, id: &str) -> usize {
        GROUP_BYTES + 2 * id.len() + self.membership_bytes + self.offsets.bytes()
    }

    fn count_bytes(&mut self, id: &str) {
        self.membership_bytes = match &self.membership {
            Membership::Classic(classic) => classic.bytes(),
            Membership::Consumers(consumers) => consumers.bytes(id),
        };
    }

    /// Unless it fails, the waiter has its reply, or the group has kept it.
    fn handle(
        &mut self,
        request: &Request,
        caller: &Caller,
        waiter: Waiter,
        step: &mut Step,
    ) -> Result<(), ApiError> {
        let needs_name = matches!(
            request,
            Request::Join(_)
                | Request::Sync(_)
                | Request::Heartbeat(_)
                | Request::Leave(_)
                | Request::DeleteOffsets(_)
        );
        if needs_name && step.group.is_empty() {
            return Err(ErrorCode::InvalidGroupId.into());
        }
        let version = caller.version;
        let reply = match request {
            Request::Join(request) => return Ok(self.join(request, caller, waiter, step)?),
            Request::Sync(request) => match &mut self.membership {
                Membership::Classic(classic) => return Ok(classic.sync(request, waiter, step)?),
                Membership::Consumers(consumers) => Reply::Sync(consumers.classic_sync(request, step)?),
            },
            Request::Leave(request) => Reply::Leave(self.leave(request, version, step)),
            Request::ConsumerHeartbeat(request) => {
                let mut named = request.subscribed_topic_names.iter().flatten();
                named.try_for_each(|topic| step.env.check_topic(Operation::Describe, topic))?;
                Reply::ConsumerHeartbeat(self.consumer_heartbeat(request, caller, step)?)
            }
            Request::Delete(id) => {
                self.delete(step)?;
                Reply::Delete(DeletableGroupResult::default().with_group_id(id.clone()))
            }
            Request::Heartbeat(request) => {
                match &mut self.membership {
                    Membership::Classic(classic) => classic.heartbeat(request, step)?,
                    Membership::Consumers(consumers) => consumers.classic_heartbeat(request, step)?,
                }
                Reply::Heartbeat(HeartbeatResponse::default())
            }
            Request::CommitOffsets(request) => {
                Reply::CommitOffsets(self.commit_offsets(request, version, None, step)?)
            }
            Request::CommitInTransaction(request, producer) => {
                Reply::CommitOffsets(self.commit_offsets(request, version, Some(*producer), step)?)
            }
            Request::FetchOffsets(request, requires_stable) => {
                Reply::FetchOffsets(self.fetch_offsets(request, *requires_stable, version, step)?)
            }
            Request::DeleteOffsets(request) => Reply::DeleteOffsets(self.delete_offsets(request, step)?),
            Request::Describe(id) => Reply::Describe(self.describe(id, version)),
            Request::DescribeConsumers(id) => {
                Reply::DescribeConsumers(self.describe_consumers(id, step.env)?)
            }
            Request::List | Request::Marker(_) => unreachable!("these are for all the groups"),
        };
        step.reply(waiter, reply);
        Ok(())
    }

    fn handle_timeouts(&mut self, step: &mut Step) {
        match &mut self.membership {
            Membership::Classic(classic) => classic.handle_timeouts(step),
            Membership::Consumers(consumers) => {
                if consumers.handle_timeouts(step) {
                    self.downgrade_if_all_are_classic(step);
                }
            }
        }
        let next = match &self.membership {
            Membership::Classic(classic) => classic.next_deadline(),
            Membership::Consumers(consumers) => consumers.next_deadline(),
        };
        step.wake_at = next.unwrap_or(NEVER);
        self.count_bytes(step.group);
    }

    fn sweep(&mut self, step: &mut Step) {
        self.offsets.forget_deleted_topics(step);
        self.expire_offsets(step);
        let emptied_at = match &self.membership {
            Membership::Classic(classic) if !classic.pending.is_empty() => return,
            Membership::Classic(classic) => classic.changed_at,
            Membership::Consumers(consumers) => consumers.changed_at,
        };
        // Other events start a sweep too, and a group that has just emptied is still worth describing.
        let has_lingered = step.env.now.wall_ms - emptied_at >= step.env.settings.offsets_check_interval_ms;
        if has_lingered && self.offsets.is_empty() && !self.has_members() {
            self.erase_membership(step);
        }
    }

    fn delete(&mut self, step: &mut Step) -> Result<(), ErrorCode> {
        if self.is_blank() {
            return Err(ErrorCode::GroupIdNotFound);
        }
        if self.has_members() {
            return Err(ErrorCode::NonEmptyGroup);
        }
        self.offsets.remove_where(step, |_, _| true);
        self.erase_membership(step);
        step.note(format_args!("deleted"));
        Ok(())
    }

    /// Takes all but the offsets out of the log, and returns it.
    pub fn erase_membership(&mut self, step: &mut Step) -> Membership {
        match &self.membership {
            Membership::Classic(classic) if classic.is_blank() => {}
            Membership::Classic(_) => step.store_classic(None),
            Membership::Consumers(consumers) => consumers.store_tombstones(step),
        }
        std::mem::replace(&mut self.membership, Membership::Classic(Classic::default()))
    }
}
