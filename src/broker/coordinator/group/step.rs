//! One step of one group: who asks, what it can see, and where its effects go.

use std::net::IpAddr;
use std::sync::Arc;

use uuid::Uuid;

use super::{Effects, Environment, MAX_CHANGE_BYTES, Reply, Waiter};
use crate::config::ConsumerTiming;
use crate::protocol::ErrorCode;
use crate::security::{Identity, Operation, ResourceType};

impl Environment<'_> {
    pub(super) fn check_topic(&self, operation: Operation, topic: &str) -> Result<(), ErrorCode> {
        self.identity.map_or(Ok(()), |identity| {
            identity.check(self.image.acls(), operation, ResourceType::Topic, topic)
        })
    }

    pub(super) fn sees_topic(&self, topic: &str) -> bool {
        self.identity.is_none_or(|identity| {
            identity.may(self.image.acls(), Operation::Describe, ResourceType::Topic, topic)
        })
    }
}

pub struct Caller {
    pub version: i16,
    pub client_id: bytes::Bytes,
    pub host: IpAddr,
    pub identity: Option<Arc<Identity>>,
}

impl Caller {
    /// For a request that is the broker's own.
    pub fn internal() -> Self {
        Self {
            version: 0,
            client_id: bytes::Bytes::new(),
            host: std::net::Ipv4Addr::UNSPECIFIED.into(),
            identity: None,
        }
    }

    /// Short enough to be part of a member's id.
    pub(super) fn client_id(&self) -> String {
        crate::protocol::excerpt(&String::from_utf8_lossy(&self.client_id), 1024).to_owned()
    }

    /// As Java prints it, which is what Kafka's tools show.
    pub(super) fn host(&self) -> String {
        format!("/{}", self.host.to_canonical())
    }
}

pub(super) struct Step<'a> {
    pub group: &'a str,
    pub env: Environment<'a>,
    pub effects: &'a mut Effects,
    pub last_id: &'a mut u128,
    /// The earliest deadline that this step has set.
    pub wake_at: i64,
}

impl Step<'_> {
    pub fn reply(&mut self, waiter: Waiter, reply: Reply) {
        self.effects.replies.push((waiter, reply));
    }

    pub fn note(&mut self, what: std::fmt::Arguments) {
        self.effects.notes.push(format!("group {:?}: {what}", crate::protocol::excerpt(self.group, 300)));
    }

    /// Whether something may be added, or, if it `exists`, may grow. That may go a little beyond the
    /// limit, since a member's subscription grows with its partitions, and a refusal is fatal to it.
    pub fn has_room(&mut self, exists: bool) -> bool {
        let has_room = self.env.room > if exists { -(MAX_CHANGE_BYTES as isize) } else { 0 };
        if !has_room && self.effects.notes.is_empty() {
            self.note(format_args!(
                "refused to grow, since it is at its limit or spool.group.memory.bytes is used up"
            ));
        }
        has_room
    }

    /// Admits a member whose request is of `bytes`, where its last one was of `old_bytes`.
    pub fn check_room(&mut self, bytes: usize, old_bytes: usize) -> Result<(), ErrorCode> {
        let fits = bytes <= old_bytes || (bytes <= MAX_CHANGE_BYTES && self.has_room(old_bytes > 0));
        if fits { Ok(()) } else { Err(ErrorCode::GroupMaxSizeReached) }
    }

    /// It is read anew at each use, so a change holds from each member's next heartbeat.
    pub fn timing(&self) -> ConsumerTiming {
        self.env.settings.timing(self.env.image.group_overrides(self.group))
    }

    /// The time `ms` from now, by which the group will be woken.
    pub fn deadline(&mut self, ms: i32) -> i64 {
        let at = self.env.now.steady_ms + i64::from(ms.max(0));
        self.wake_at = self.wake_at.min(at);
        at
    }

    pub fn is_past(&self, deadline: i64) -> bool {
        deadline <= self.env.now.steady_ms
    }

    /// An id that no member has had. The sequence starts at random, and has the full period.
    pub fn fresh_id(&mut self) -> Uuid {
        *self.last_id = self.last_id.wrapping_add(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
        Uuid::from_u128(*self.last_id)
    }
}
