//! A member of a classic consumer group, subscribed to one topic.
//!
//! It has no thread: its owner calls [`Member::must_join`] every [`TICK`] or so, whatever else it waits
//! for. It gives up all its partitions at each rebalance.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError::{
    IllegalGeneration, MemberIdRequired, RebalanceInProgress, UnknownMemberId,
};
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    HeartbeatRequest, JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest, SyncGroupRequest,
};
use kafka_protocol::protocol::{Request, StrBytes};

use super::groups::group_id;
use super::{Client, Connection, Error, Need, Needing, Offsets, TICK, Topic, assignor, check, text};
use crate::security::Operation;

/// How long the group waits for this member to join again.
const REBALANCE_TIMEOUT: Duration = Duration::from_secs(60);
/// A join waits for the slowest member, and Java's may take five minutes. After this it is sent again.
const JOIN_TIMEOUT: Duration = Duration::from_secs(330);
/// How often the leader looks for new partitions.
const WATCH_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct Timing {
    pub session: Duration,
    pub heartbeat: Duration,
}

pub struct Member {
    group: String,
    topic: String,
    timing: Timing,
    id: StrBytes,
    generation: i32,
    is_joined: bool,
    last_heartbeat: Instant,
    /// When the coordinator last confirmed the membership.
    last_confirmed: Instant,
    /// As the group's leader: each topic's partition count at the last assignment, and when it was last checked.
    assigned: Option<(BTreeMap<String, usize>, Instant)>,
}

impl Member {
    pub fn new(group: &str, topic: &str, timing: Timing) -> Self {
        Self {
            group: group.to_owned(),
            topic: topic.to_owned(),
            timing,
            id: StrBytes::new(),
            generation: -1,
            is_joined: false,
            last_heartbeat: Instant::now(),
            last_confirmed: Instant::now(),
            assigned: None,
        }
    }

    pub fn group(&self) -> &str {
        &self.group
    }

    /// Sends a heartbeat if one is due. After `true`, commit and call [`Self::join`].
    pub fn must_join(&mut self, client: &mut Client) -> Result<bool, Error> {
        if self.is_joined && self.last_heartbeat.elapsed() >= self.timing.heartbeat {
            self.last_heartbeat = Instant::now();
            let request = HeartbeatRequest::default()
                .with_group_id(group_id(&self.group))
                .with_generation_id(self.generation)
                .with_member_id(self.id.clone());
            let action = || format!("stay in group {}", self.group);
            let outcome = client.with_coordinator(&self.group, |broker| {
                check(broker.call(&request)?.error_code, None, action)
            });
            match outcome.needing(&[Need::Group(Operation::Read, &self.group)]) {
                Ok(()) => {
                    self.last_confirmed = self.last_heartbeat;
                    self.is_joined = !self.topics_have_changed(client);
                }
                Err(error) if self.needs_rejoin(&error) => {}
                // After the session timeout, the partitions may have another owner.
                Err(error) if error.is_transient() => {
                    self.is_joined = self.last_confirmed.elapsed() < self.timing.session;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(!self.is_joined)
    }

    /// Joins, and returns this member's partitions. `None` if the client was told to stop first.
    pub fn join(&mut self, client: &mut Client) -> Result<Option<BTreeSet<i32>>, Error> {
        while !client.is_stopping() {
            let outcome = client.retry(|client| self.join_once(client));
            match outcome.needing(&[Need::Group(Operation::Read, &self.group)]) {
                Ok(partitions) => {
                    (self.last_heartbeat, self.last_confirmed) = (Instant::now(), Instant::now());
                    self.is_joined = partitions.is_some();
                    return Ok(partitions);
                }
                Err(error) if self.needs_rejoin(&error) || client.is_stopping() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    /// Tries to commit once. It returns `false` if the group has rebalanced without this member.
    pub fn commit(
        &mut self,
        client: &mut Client,
        topic: &Topic,
        offsets: &BTreeMap<i32, i64>,
    ) -> Result<bool, Error> {
        if offsets.is_empty() {
            return Ok(true);
        }
        // A commit names its topic, and would otherwise apply to a new topic of the same name.
        client.same_topic(topic)?;
        let offsets = Offsets::from([(self.topic.clone(), offsets.clone())]);
        match client.commit_as(&self.group, self.id.clone(), self.generation, &offsets) {
            Err(error) if self.needs_rejoin(&error) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// Leaves the group, so that the others take over at once and not after the session timeout.
    pub fn leave(&mut self, client: &mut Client) -> Result<(), Error> {
        if self.id.is_empty() {
            return Ok(());
        }
        let member = MemberIdentity::default().with_member_id(self.id.clone());
        let request =
            LeaveGroupRequest::default().with_group_id(group_id(&self.group)).with_members(vec![member]);
        let action = || format!("leave group {}", self.group);
        let leave = |broker: &mut Connection| check(broker.call(&request)?.error_code, None, action);
        match client.with_coordinator(&self.group, leave) {
            Err(error) if self.needs_rejoin(&error) => Ok(()),
            outcome => outcome,
        }
    }

    /// Whether `error` means that the member must join again. If so, it resets the member for that.
    fn needs_rejoin(&mut self, error: &Error) -> bool {
        match error.code() {
            Some(UnknownMemberId) => self.id = StrBytes::new(),
            Some(RebalanceInProgress | IllegalGeneration | MemberIdRequired) => {}
            _ => return false,
        }
        self.is_joined = false;
        true
    }

    fn join_once(&mut self, client: &mut Client) -> Result<Option<BTreeSet<i32>>, Error> {
        let group = self.group.clone();
        let action = || format!("join group {group}");
        let protocols = assignor::NAMES.map(|name| {
            JoinGroupRequestProtocol::default()
                .with_name(text(name))
                .with_metadata(assignor::write_subscription(&self.topic, None).into())
        });
        let request = JoinGroupRequest::default()
            .with_group_id(group_id(&group))
            .with_session_timeout_ms(self.timing.session.as_millis() as i32)
            .with_rebalance_timeout_ms(REBALANCE_TIMEOUT.as_millis() as i32)
            .with_member_id(self.id.clone())
            .with_protocol_type(text(assignor::PROTOCOL_TYPE))
            .with_protocols(protocols.into());
        let joined = self.wait_for(client, &request, |member, reply| {
            if reply.error_code == 0 || reply.error_code == MemberIdRequired.code() {
                member.id = reply.member_id.clone();
            }
            check(reply.error_code, None, action)
        })?;
        let Some(joined) = joined else { return Ok(None) };
        (self.generation, self.assigned) = (joined.generation_id, None);
        let assignments = if joined.leader == self.id { self.assign(client, &joined)? } else { Vec::new() };
        let request = SyncGroupRequest::default()
            .with_group_id(group_id(&group))
            .with_generation_id(self.generation)
            .with_member_id(self.id.clone())
            .with_protocol_type(Some(text(assignor::PROTOCOL_TYPE)))
            .with_protocol_name(joined.protocol_name)
            .with_assignments(assignments);
        let synced = self.wait_for(client, &request, |_, reply| check(reply.error_code, None, action))?;
        let Some(synced) = synced else { return Ok(None) };
        let mut assignment = assignor::read_assignment(&synced.assignment).map_err(|error| {
            Error::Data(format!("the leader of group {group} sent a malformed assignment: {error}"))
        })?;
        Ok(Some(assignment.remove(&self.topic).unwrap_or_default()))
    }

    /// A call whose reply waits for the other members. `None` if the client was told to stop first.
    fn wait_for<R: Request>(
        &mut self,
        client: &mut Client,
        request: &R,
        judge: impl FnOnce(&mut Self, &R::Response) -> Result<(), Error>,
    ) -> Result<Option<R::Response>, Error> {
        let (group, sent) = (self.group.clone(), Instant::now());
        client.with_coordinator(&group, |broker| broker.send(request))?;
        loop {
            if client.is_stopping() {
                // Drop the connection: LeaveGroup would wait behind the reply that is still due on it.
                let _ = client.with_coordinator(&group, |broker| Err::<(), _>(broker.timed_out()));
                return Ok(None);
            }
            let has_answered = |broker: &mut Connection| match broker.has_input(TICK) {
                false if sent.elapsed() > JOIN_TIMEOUT => Err(broker.timed_out()),
                has_input => Ok(has_input),
            };
            if client.with_coordinator(&group, has_answered)? {
                return client.with_coordinator(&group, |broker| {
                    let reply = broker.receive::<R>()?;
                    judge(self, &reply).map(|()| Some(reply))
                });
            }
        }
    }

    fn assign(
        &mut self,
        client: &mut Client,
        joined: &JoinGroupResponse,
    ) -> Result<Vec<SyncGroupRequestAssignment>, Error> {
        let mut members: Vec<_> = joined.members.iter().collect();
        // Static members come first, by instance, so that they keep their partitions across restarts.
        members.sort_by_key(|member| {
            (member.group_instance_id.is_none(), &member.group_instance_id, &member.member_id)
        });
        // One member's malformed subscription should not stop the rest.
        let subscriptions: Vec<_> = members
            .iter()
            .map(|member| assignor::read_subscription(&member.metadata).unwrap_or_default())
            .collect();
        let counts = partition_counts(client, subscriptions.iter().flatten())?;
        let shares =
            assignor::assign(joined.protocol_name.as_deref().unwrap_or_default(), &subscriptions, &counts);
        self.assigned = Some((counts, Instant::now()));
        let assignments = members.iter().zip(shares).map(|(member, share)| {
            SyncGroupRequestAssignment::default()
                .with_member_id(member.member_id.clone())
                .with_assignment(assignor::write_assignment(&share).into())
        });
        Ok(assignments.collect())
    }

    fn topics_have_changed(&mut self, client: &mut Client) -> bool {
        let Some((counts, looked)) =
            self.assigned.as_mut().filter(|(_, looked)| looked.elapsed() > WATCH_INTERVAL)
        else {
            return false;
        };
        *looked = Instant::now();
        partition_counts(client, counts.keys()).is_ok_and(|now| now != *counts)
    }
}

/// The number of partitions of each topic, which is 0 if it does not exist.
fn partition_counts<'a>(
    client: &mut Client,
    topics: impl Iterator<Item = &'a String>,
) -> Result<BTreeMap<String, usize>, Error> {
    let mut counts: BTreeMap<String, usize> = topics.map(|topic| (topic.clone(), 0)).collect();
    let reply = client.metadata(&counts.keys().map(String::as_str).collect::<Vec<_>>())?;
    for topic in &reply.topics {
        if let Some(count) = topic.name.as_ref().and_then(|name| counts.get_mut(name.as_str())) {
            *count = topic.partitions.len();
        }
    }
    Ok(counts)
}
