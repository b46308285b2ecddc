//! One thread's consumers as members of their groups: they join, send heartbeats and commit, in the classic protocol.
//!
//! Each member's range of partitions is fixed. It names the range when it joins, and the leader hands that back, so a
//! rebalance moves nothing. The clients of the `commits` load join no group, and commit as fast as they are answered.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    GroupId, HeartbeatRequest, JoinGroupRequest, JoinGroupResponse, OffsetCommitRequest, SyncGroupRequest,
    TopicName,
};
use kafka_protocol::protocol::StrBytes;

use super::links::{Links, Role, decode};
use super::shared::{Clock, Routing, Shared};
use super::socket::Socket;
use super::stamp::Due;
use super::tally::{Direction, Tally};
use super::{Assignment, Job};
use crate::client::{Need, assignor};
use crate::protocol::ErrorCode;
use crate::security::Operation;
use crate::tools::bench::result::Measure;
use crate::tools::bench::{Result, fail};

pub const JOIN_VERSION: i16 = 5;
pub const COMMIT_VERSION: i16 = 7;
const SYNC_VERSION: i16 = 3;
const HEARTBEAT_VERSION: i16 = 3;
/// The defaults of Kafka's consumer.
const SESSION_TIMEOUT_MS: i32 = 45_000;
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(3);
const BACKOFF: Duration = Duration::from_millis(20);

enum Stage {
    Join,
    Sync(Vec<SyncGroupRequestAssignment>),
    Stable,
    Done,
}

enum Asked {
    Join,
    Sync,
    Heartbeat,
    Commit { offsets: Vec<i64>, is_last: bool },
}

struct Member {
    assignment: Assignment,
    group: GroupId,
    topic: TopicName,
    coordinator: usize,
    id: StrBytes,
    generation: i32,
    stage: Stage,
    asked: Option<Asked>,
    /// No request leaves before this, after an error.
    retry_at: Instant,
    heartbeat_at: Instant,
    commit_at: Instant,
    commits: i64,
    /// In the `commits` load, when the commit under way was first sent.
    began: Option<Instant>,
}

pub struct Members<'a> {
    shared: &'a Shared<'a>,
    members: Vec<Member>,
    /// `None` in the `commits` load.
    commit_interval: Option<Duration>,
    /// When to look at all the members again.
    next_round: Instant,
}

impl<'a> Members<'a> {
    pub fn new(shared: &'a Shared<'a>, numbers: &[u32]) -> Self {
        let (plan, now) = (shared.plan, Instant::now());
        let commit_interval =
            plan.load.clients.as_ref().map(|it| Duration::from_secs_f64(it.commit_interval_seconds));
        let member = |&number| {
            let assignment = plan.assignment_of(number);
            Member {
                group: GroupId(plan.topics.groups[assignment.group as usize].clone().into()),
                topic: TopicName(plan.topics.names[assignment.topic as usize].clone().into()),
                assignment,
                coordinator: 0,
                id: StrBytes::new(),
                generation: -1,
                stage: if commit_interval.is_some() { Stage::Join } else { Stage::Stable },
                asked: None,
                retry_at: now,
                heartbeat_at: now,
                commit_at: now,
                commits: 0,
                began: None,
            }
        };
        Self { shared, members: numbers.iter().map(member).collect(), commit_interval, next_round: now }
    }

    fn step(&mut self, links: &mut Links, client: usize, is_over: bool) -> Result<()> {
        let (shared, now, link) =
            (self.shared, Instant::now(), self.members[client].coordinator * self.members.len() + client);
        let member = &mut self.members[client];
        let has_read_all = |ends: &Vec<i64>| {
            member
                .assignment
                .partitions
                .clone()
                .all(|at| shared.position(member.assignment.group, at) >= ends[at as usize])
        };
        let is_last = shared.ends.get().is_some_and(has_read_all);
        // A group that is rebalancing at the end has members that will not join again.
        if member.asked.is_none() && is_over || is_last && !matches!(member.stage, Stage::Stable) {
            member.stage = Stage::Done;
        }
        if member.asked.is_some() || now < member.retry_at {
            return Ok(());
        }
        let Some(socket) = links.with_room(link, 1) else { return Ok(()) };
        member.asked = match &mut member.stage {
            Stage::Join => Some(member.join(socket, shared)?),
            Stage::Sync(assignments) => {
                let request = SyncGroupRequest::default().with_assignments(std::mem::take(assignments));
                let request = request.with_group_id(member.group.clone()).with_member_id(member.id.clone());
                socket.add(&request.with_generation_id(member.generation), SYNC_VERSION)?;
                Some(Asked::Sync)
            }
            Stage::Stable if self.commit_interval.is_none() => {
                member.began.get_or_insert(now);
                let offsets = member.assignment.partitions.clone().map(|_| member.commits + 1).collect();
                Some(member.commit(socket, shared, offsets, false)?)
            }
            Stage::Stable if now >= member.heartbeat_at => {
                member.heartbeat_at = now + HEARTBEAT_INTERVAL;
                let request = HeartbeatRequest::default().with_group_id(member.group.clone());
                let request = request.with_member_id(member.id.clone()).with_generation_id(member.generation);
                socket.add(&request, HEARTBEAT_VERSION)?;
                Some(Asked::Heartbeat)
            }
            Stage::Stable if member.assignment.partitions.is_empty() => {
                member.stage = if is_last { Stage::Done } else { Stage::Stable };
                None
            }
            Stage::Stable if is_last || now >= member.commit_at => {
                member.commit_at = now + self.commit_interval.unwrap_or_default();
                let offsets = member
                    .assignment
                    .partitions
                    .clone()
                    .map(|at| shared.position(member.assignment.group, at));
                Some(member.commit(socket, shared, offsets.collect(), is_last)?)
            }
            Stage::Stable | Stage::Done => None,
        };
        links.flush(link);
        Ok(())
    }
}

impl Member {
    fn join(&self, socket: &mut Socket, shared: &Shared) -> Result<Asked> {
        let partitions =
            self.assignment.partitions.clone().map(|at| (at % shared.plan.load.partitions) as i32);
        let assignment = assignor::write_assignment(&[(self.topic.to_string(), partitions.collect())].into());
        let protocol = JoinGroupRequestProtocol::default()
            .with_name(assignor::NAMES[0].into())
            .with_metadata(assignor::write_subscription(&self.topic, Some(assignment.into())).into());
        let request = JoinGroupRequest::default()
            .with_group_id(self.group.clone())
            .with_session_timeout_ms(SESSION_TIMEOUT_MS)
            .with_rebalance_timeout_ms(SESSION_TIMEOUT_MS)
            .with_member_id(self.id.clone())
            .with_protocol_type(assignor::PROTOCOL_TYPE.into())
            .with_protocols(vec![protocol]);
        socket.add(&request, JOIN_VERSION).map(|()| Asked::Join)
    }

    fn commit(
        &self,
        socket: &mut Socket,
        shared: &Shared,
        offsets: Vec<i64>,
        is_last: bool,
    ) -> Result<Asked> {
        let partitions = self.assignment.partitions.clone().zip(&offsets).map(|(at, &offset)| {
            let index = (at % shared.plan.load.partitions) as i32;
            OffsetCommitRequestPartition::default().with_partition_index(index).with_committed_offset(offset)
        });
        let topic = OffsetCommitRequestTopic::default().with_name(self.topic.clone());
        let request = OffsetCommitRequest::default()
            .with_group_id(self.group.clone())
            .with_member_id(self.id.clone())
            .with_generation_id_or_member_epoch(self.generation)
            .with_topics(vec![topic.with_partitions(partitions.collect())]);
        socket.add(&request, COMMIT_VERSION).map(|()| Asked::Commit { offsets, is_last })
    }

    /// The leader waits for a generation with every member, so that none starts the load with others still to come.
    fn take_join(&mut self, reply: JoinGroupResponse, shared: &Shared) -> Result<()> {
        self.generation = reply.generation_id;
        if reply.leader == self.id
            && reply.members.len() < shared.plan.load.consumers_per_subscription() as usize
        {
            self.retry_at = Instant::now() + BACKOFF;
            return Ok(());
        }
        let assignments = reply.members.into_iter().map(|member| {
            let assignment = member.metadata.slice_ref(assignor::read_user_data(&member.metadata)?);
            Ok(SyncGroupRequestAssignment::default()
                .with_member_id(member.member_id)
                .with_assignment(assignment))
        });
        self.stage = Stage::Sync(assignments.collect::<Result<_>>()?);
        Ok(())
    }

    /// Returns whether the request has succeeded.
    fn handle_error(&mut self, code: i16, shared: &Shared) -> Result<bool> {
        let Some(error) = ErrorCode::try_from_code(code) else { return Ok(true) };
        match error {
            ErrorCode::UnknownMemberId => (self.id, self.stage) = (StrBytes::new(), Stage::Join),
            ErrorCode::RebalanceInProgress | ErrorCode::IllegalGeneration | ErrorCode::MemberIdRequired => {
                self.stage = Stage::Join;
            }
            _ if error.is_retriable() => {
                self.retry_at = Instant::now() + BACKOFF;
                shared.needs_coordinators.store(true, Relaxed);
                shared.report_trouble(format!("in group {}: {error}", self.group.0));
            }
            _ => {
                let needs =
                    [Need::Group(Operation::Read, &self.group), Need::Topic(Operation::Read, &self.topic)];
                let advice = Need::explain(error, &needs).map(|advice| format!("; {advice}"));
                fail!("the broker refused group {} with {error}{}", self.group.0, advice.unwrap_or_default())
            }
        }
        Ok(false)
    }
}

impl Role for Members<'_> {
    fn activity(&self) -> &'static str {
        "in a group"
    }

    fn clients(&self) -> usize {
        self.members.len()
    }

    fn route(&mut self, routing: &Routing) {
        for member in &mut self.members {
            let coordinator = routing.coordinators[member.assignment.group as usize];
            if routing.is_fenced(coordinator) {
                self.shared.needs_coordinators.store(true, Relaxed);
                self.shared.report_trouble("a group's coordinator is fenced");
            }
            if std::mem::replace(&mut member.coordinator, coordinator) != coordinator {
                member.asked = None;
            }
        }
    }

    fn needed(&self, broker: usize, client: usize) -> bool {
        self.members[client].coordinator == broker
    }

    fn send(&mut self, links: &mut Links, clock: &Clock, tally: &mut Tally) -> Result<Option<u64>> {
        let is_over = matches!(self.shared.plan.job, Job::Commits) && clock.now() >= tally.window.end;
        while let Some(link) = links.next_ready() {
            self.step(links, link % self.members.len(), is_over)?;
        }
        if Instant::now() >= self.next_round {
            self.next_round = Instant::now() + BACKOFF;
            (0..self.members.len()).try_for_each(|client| self.step(links, client, is_over))?;
        }
        Ok(None)
    }

    fn take_reply(&mut self, link: usize, reply: &[u8], now: u64, tally: &mut Tally) -> Result<()> {
        let (shared, clients) = (self.shared, self.members.len());
        let member = &mut self.members[link % clients];
        match member.asked.take_if(|_| member.coordinator == link / clients) {
            None => {}
            Some(Asked::Join) => {
                let reply = decode::<JoinGroupRequest>(reply, JOIN_VERSION)?;
                if reply.error_code == 0 || reply.error_code == ErrorCode::MemberIdRequired.code() {
                    member.id = reply.member_id.clone();
                }
                if member.handle_error(reply.error_code, shared)? {
                    member.take_join(reply, shared)?;
                }
            }
            Some(Asked::Sync) => {
                member.stage = Stage::Join;
                if member.handle_error(decode::<SyncGroupRequest>(reply, SYNC_VERSION)?.error_code, shared)? {
                    // Real consumers start at different times, and so do not all commit at once.
                    let first = |interval: Duration| Instant::now() + interval.mul_f64(fastrand::f64());
                    (member.stage, member.heartbeat_at) = (Stage::Stable, first(HEARTBEAT_INTERVAL));
                    member.commit_at = first(self.commit_interval.unwrap_or_default());
                }
            }
            Some(Asked::Heartbeat) => {
                member
                    .handle_error(decode::<HeartbeatRequest>(reply, HEARTBEAT_VERSION)?.error_code, shared)?;
            }
            Some(Asked::Commit { offsets, is_last }) => {
                let reply = decode::<OffsetCommitRequest>(reply, COMMIT_VERSION)?;
                let mut codes =
                    reply.topics.iter().flat_map(|topic| &topic.partitions).map(|it| it.error_code);
                if member.handle_error(codes.find(|code| *code != 0).unwrap_or(0), shared)? {
                    shared.note_commit(&member.assignment, &offsets);
                    member.commits += 1;
                    if is_last {
                        member.stage = Stage::Done;
                    }
                    if let Some(began) = member.began.take() {
                        let sent = now.saturating_sub(began.elapsed().as_nanos() as u64);
                        tally.complete(Direction::Produced, now, offsets.len() as u64, 0);
                        tally.time(Measure::Commit, Due::at(sent), now, 1);
                        shared.note_acknowledged(1);
                    }
                }
            }
        }
        Ok(())
    }

    fn lose(&mut self, link: usize) {
        let (clients, shared) = (self.members.len(), self.shared);
        let member = &mut self.members[link % clients];
        if member.coordinator == link / clients {
            if matches!(member.asked.take(), Some(Asked::Sync)) {
                member.stage = Stage::Join;
            }
            shared.needs_coordinators.store(true, Relaxed);
        }
    }

    fn is_finished(&self, _: u64, _: &Tally) -> bool {
        self.members.iter().all(|member| matches!(member.stage, Stage::Done))
    }

    fn is_prepared(&self) -> Option<bool> {
        // A first commit shows that the coordinator has loaded.
        let is_ready = |member: &Member| {
            matches!(member.stage, Stage::Stable) && (member.commits > 0 || member.generation >= 0)
        };
        Some(self.members.iter().all(is_ready))
    }
}
