//! A consumer as the real clients behave. Like them, it stops consuming when its session may have ended.

use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Encodable, StrBytes};

use super::{SESSION_MS, group_id};
use crate::broker::coordinator::group::consumer::{Assignment, by_topic};
use crate::broker::coordinator::group::embedded::{Subscription, encode_assignment, parse_assignment};
use crate::broker::coordinator::group::{Reply, Request, text};
use crate::cluster::metadata::Image;
use crate::protocol::ErrorCode;

const REBALANCE_TIMEOUT_MS: i32 = 10_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Classic, and gives up everything before it joins.
    Eager,
    /// Classic, and gives up only what its new assignment lacks.
    Cooperative,
    Modern,
}

enum Next {
    Join,
    Sync(Vec<SyncGroupRequestAssignment>),
    Heartbeat,
}

pub struct Member {
    kind: Kind,
    instance_id: Option<StrBytes>,
    /// A bit for each of the three topics.
    topics: usize,
    pub id: String,
    pub generation: i32,
    pub asleep_until: i64,
    owned: Assignment,
    next: Next,
    is_waiting: bool,
    /// `Some(None)` is a reply that was lost.
    inbox: Option<Option<Reply>>,
    session_ends: i64,
    heartbeat_due: i64,
    /// It has news, or may have missed some.
    sends_everything: bool,
    /// As the leader, the number of partitions that it has shared out in full.
    assigned_for: Option<usize>,
}

impl Member {
    pub fn new(kind: Kind, slot: usize, now: i64) -> Self {
        Self {
            kind,
            instance_id: (slot < 2).then(|| format!("instance-{slot}").into()),
            topics: [7, 3, 7, 7, 6, 1][slot],
            id: if kind == Kind::Modern { format!("member-{slot}-{now}") } else { String::new() },
            generation: if kind == Kind::Modern { 0 } else { -1 },
            asleep_until: 0,
            owned: Assignment::new(),
            next: Next::Join,
            is_waiting: false,
            inbox: None,
            session_ends: 0,
            heartbeat_due: 0,
            sends_everything: true,
            assigned_for: None,
        }
    }

    fn topic_names(&self) -> impl Iterator<Item = StrBytes> {
        (0..3).filter(|bit| self.topics >> bit & 1 == 1).map(|bit| format!("t{}", bit + 1).into())
    }

    pub fn wanted(&self, image: &Image) -> Assignment {
        partitions_of(self.topic_names().map(|name| name.to_string()), image)
    }

    /// A static member's subscription is part of its identity.
    pub fn change_subscription(&mut self, topics: usize) {
        if self.instance_id.is_none() {
            (self.topics, self.sends_everything) = (topics, true);
        }
    }

    pub fn consuming(&self, now: i64) -> impl Iterator<Item = &(uuid::Uuid, i32)> {
        self.owned.iter().filter(move |_| now < self.session_ends)
    }

    pub fn deliver(&mut self, reply: Option<Reply>, now: i64) {
        let renews = match &reply {
            Some(Reply::Heartbeat(reply)) if reply.error_code == ErrorCode::RebalanceInProgress.code() => {
                true
            }
            reply => reply.as_ref().is_some_and(|reply| error_of(reply).is_none()),
        };
        if renews && (now < self.session_ends || self.owned.is_empty()) {
            self.session_ends = now + i64::from(SESSION_MS);
        }
        (self.inbox, self.is_waiting) = (Some(reply), false);
    }

    pub fn act(&mut self, now: i64, image: &Image) -> Option<Request> {
        if self.is_waiting {
            // The coordinator keeps a member alive while it makes it wait.
            if now < self.session_ends {
                self.session_ends = now + i64::from(SESSION_MS);
            }
            return None;
        }
        if now < self.asleep_until {
            return None;
        }
        match self.inbox.take() {
            Some(Some(reply)) => self.take_reply(reply, image),
            Some(None) if self.kind == Kind::Modern => self.sends_everything = true,
            Some(None) if matches!(self.next, Next::Sync(_)) => self.next = Next::Join,
            _ => {}
        }
        if now >= self.session_ends && !self.owned.is_empty() {
            self.lose_everything();
        }
        let request = if self.kind == Kind::Modern {
            self.modern_request(now)
        } else {
            self.classic_request(now, image)
        }?;
        (self.is_waiting, self.heartbeat_due) = (true, now + 500);
        Some(request)
    }

    fn lose_everything(&mut self) {
        (self.owned, self.next, self.sends_everything) = (Assignment::new(), Next::Join, true);
        self.generation = if self.kind == Kind::Modern { 0 } else { -1 };
    }

    fn take_reply(&mut self, reply: Reply, image: &Image) {
        use ErrorCode::*;
        match (error_of(&reply), reply) {
            (None, Reply::Join(reply)) => {
                (self.id, self.generation) = (reply.member_id.to_string(), reply.generation_id);
                self.next = Next::Sync(self.assign(&reply, image));
            }
            (None, Reply::Sync(reply)) => {
                let assigned = parse_assignment(&reply.assignment, image).unwrap();
                self.next = if self.owned.is_subset(&assigned) { Next::Heartbeat } else { Next::Join };
                self.owned = assigned;
            }
            (None, Reply::ConsumerHeartbeat(reply)) => {
                self.generation = reply.member_epoch;
                let Some(assignment) = reply.assignment else { return };
                let assigned = (assignment.topic_partitions.iter())
                    .flat_map(|topic| topic.partitions.iter().map(|index| (topic.topic_id, *index)))
                    .collect();
                self.sends_everything |= std::mem::replace(&mut self.owned, assigned) != self.owned;
            }
            (None, _) => {}
            (Some(MemberIdRequired), Reply::Join(reply)) => self.id = reply.member_id.to_string(),
            (Some(RebalanceInProgress | NotCoordinator), _) => self.next = Next::Join,
            (Some(IllegalGeneration | FencedMemberEpoch | UnreleasedInstanceId | GroupIdNotFound), _) => {
                self.lose_everything();
            }
            (Some(UnknownMemberId), _) => {
                self.lose_everything();
                if self.kind != Kind::Modern {
                    self.id.clear();
                }
            }
            (Some(other), _) => panic!("{other:?}"),
        }
    }

    /// Round robin, holding back what another member still has.
    fn assign(&mut self, reply: &JoinGroupResponse, image: &Image) -> Vec<SyncGroupRequestAssignment> {
        let shared_out = if reply.skip_assignment { 0 } else { image.partition_count() };
        self.assigned_for = (reply.leader == reply.member_id).then_some(shared_out);
        let mut members = Vec::new();
        for member in reply.members.iter().filter(|_| !reply.skip_assignment) {
            let subscription = Subscription::parse(&member.metadata).unwrap();
            let owned = subscription.owned_and_rack(image).unwrap().0;
            members.push((partitions_of(subscription.topics.into_iter(), image), owned, Assignment::new()));
        }
        for (turn, partition) in
            members.iter().flat_map(|member| member.0.clone()).collect::<Assignment>().into_iter().enumerate()
        {
            let takers: Vec<_> =
                (0..members.len()).filter(|member| members[*member].0.contains(&partition)).collect();
            let taker = takers[turn % takers.len()];
            if (0..members.len()).any(|other| other != taker && members[other].1.contains(&partition)) {
                self.assigned_for = Some(0);
            } else {
                members[taker].2.insert(partition);
            }
        }
        let share = |(member, (_, _, share)): (&join_group_response::JoinGroupResponseMember, _)| {
            let assignment = encode_assignment(&share, &member.metadata, image);
            SyncGroupRequestAssignment::default()
                .with_member_id(member.member_id.clone())
                .with_assignment(assignment)
        };
        reply.members.iter().zip(members).map(share).collect()
    }

    fn classic_request(&mut self, now: i64, image: &Image) -> Option<Request> {
        let has_news =
            self.sends_everything || self.assigned_for.is_some_and(|count| count != image.partition_count());
        if has_news && matches!(self.next, Next::Heartbeat) {
            self.next = Next::Join;
        }
        let (id, instance_id) = (text(&self.id), self.instance_id.clone());
        Some(match &self.next {
            Next::Join => {
                self.sends_everything = false;
                if self.kind == Kind::Eager {
                    self.owned.clear();
                }
                let protocol = JoinGroupRequestProtocol::default()
                    .with_name("p".into())
                    .with_metadata(self.subscription(image).into());
                let request = JoinGroupRequest::default()
                    .with_group_id(group_id())
                    .with_session_timeout_ms(SESSION_MS)
                    .with_rebalance_timeout_ms(REBALANCE_TIMEOUT_MS)
                    .with_protocol_type("consumer".into())
                    .with_protocols(vec![protocol]);
                Request::Join(request.with_member_id(id).with_group_instance_id(instance_id))
            }
            Next::Sync(assignments) => {
                let request =
                    SyncGroupRequest::default().with_group_id(group_id()).with_generation_id(self.generation);
                let request = request.with_member_id(id).with_group_instance_id(instance_id);
                Request::Sync(request.with_assignments(assignments.clone()))
            }
            Next::Heartbeat if now < self.heartbeat_due => return None,
            Next::Heartbeat => {
                let request =
                    HeartbeatRequest::default().with_group_id(group_id()).with_generation_id(self.generation);
                Request::Heartbeat(request.with_member_id(id).with_group_instance_id(instance_id))
            }
        })
    }

    fn subscription(&self, image: &Image) -> Vec<u8> {
        let owned = by_topic(&self.owned).map(|(id, indexes)| {
            let name = TopicName(text(&image.topic_by_id(id).unwrap().name));
            consumer_protocol_subscription::TopicPartition::default()
                .with_topic(name)
                .with_partitions(indexes)
        });
        let subscription = ConsumerProtocolSubscription::default()
            .with_topics(self.topic_names().collect())
            .with_generation_id(self.generation);
        let mut bytes = vec![0, 3];
        subscription.with_owned_partitions(owned.collect()).encode(&mut bytes, 3).unwrap();
        bytes
    }

    fn modern_heartbeat(&self, epoch: i32) -> ConsumerGroupHeartbeatRequest {
        let request =
            ConsumerGroupHeartbeatRequest::default().with_group_id(group_id()).with_member_id(text(&self.id));
        request.with_instance_id(self.instance_id.clone()).with_member_epoch(epoch)
    }

    fn modern_request(&mut self, now: i64) -> Option<Request> {
        let mut request = self.modern_heartbeat(self.generation);
        if std::mem::take(&mut self.sends_everything) {
            let owned = by_topic(&self.owned)
                .map(|(id, indexes)| TopicPartitions::default().with_topic_id(id).with_partitions(indexes));
            let (pattern, names) = if self.topics == 7 {
                ("t[0-9]", Vec::new())
            } else {
                ("", self.topic_names().map(TopicName).collect())
            };
            request = request
                .with_rebalance_timeout_ms(REBALANCE_TIMEOUT_MS)
                .with_subscribed_topic_names(Some(names))
                .with_subscribed_topic_regex(Some(pattern.into()))
                .with_topic_partitions(Some(owned.collect()));
        } else if now < self.heartbeat_due {
            return None;
        }
        Some(Request::ConsumerHeartbeat(request))
    }

    pub fn leave(&self) -> Request {
        if self.kind == Kind::Modern {
            let epoch = if self.instance_id.is_some() { -2 } else { -1 };
            return Request::ConsumerHeartbeat(self.modern_heartbeat(epoch));
        }
        let member = MemberIdentity::default()
            .with_member_id(text(&self.id))
            .with_group_instance_id(self.instance_id.clone());
        Request::Leave(LeaveGroupRequest::default().with_group_id(group_id()).with_members(vec![member]))
    }
}

fn error_of(reply: &Reply) -> Option<ErrorCode> {
    ErrorCode::try_from_code(match reply {
        Reply::Join(reply) => reply.error_code,
        Reply::Sync(reply) => reply.error_code,
        Reply::Heartbeat(reply) => reply.error_code,
        Reply::ConsumerHeartbeat(reply) => reply.error_code,
        other => panic!("{other:?}"),
    })
}

fn partitions_of(topics: impl Iterator<Item = String>, image: &Image) -> Assignment {
    let topics = topics.map(|name| image.topic(&name).unwrap());
    topics.flat_map(|topic| (0..topic.partitions.len() as i32).map(|index| (topic.id, index))).collect()
}
