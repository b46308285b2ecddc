//! What one step of a group can see, and where its effects go.

use std::net::IpAddr;
use std::sync::Arc;

use uuid::Uuid;

use super::{MAX_CHANGE_BYTES, Reply};
use crate::cluster::metadata::Image;
use crate::config::{ConsumerTiming, GroupSettings};
use crate::protocol::ErrorCode;
use crate::protocol::marker::{Marker, Producer};
use crate::security::{Identity, Operation, ResourceType};

#[derive(Clone, Copy)]
pub struct Clock {
    /// For timeouts. It never goes back.
    pub steady_ms: i64,
    /// For what is stored.
    pub wall_ms: i64,
}

#[derive(Clone, Copy)]
pub struct Surroundings<'a> {
    pub settings: &'a GroupSettings,
    pub image: &'a Image,
    /// Differs whenever the image has other topics, partitions or ACLs.
    pub image_version: u64,
    pub now: Clock,
    /// How much more memory groups may take. It is negative once they have taken too much.
    pub room: isize,
    /// Whose request this step is for. The group itself was checked on the way here, and topics are not yet.
    pub identity: Option<&'a Arc<Identity>>,
}

impl Surroundings<'_> {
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

/// Names a request until it has its reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Waiter(pub u64);

pub struct Caller {
    pub version: i16,
    pub client_id: bytes::Bytes,
    pub host: IpAddr,
    pub identity: Option<Arc<Identity>>,
}

impl Caller {
    /// For a request that is the broker's own.
    pub fn nobody() -> Self {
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

/// What kind of batch a step's records go into.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Origin {
    #[default]
    Coordinator,
    Transaction(Producer),
    /// It has no records.
    Marker(Marker),
}

pub struct Effects<R = Reply> {
    /// Keys and values, to be written in one batch.
    pub records: Vec<(Vec<u8>, Option<Vec<u8>>)>,
    pub origin: Origin,
    pub replies: Vec<(Waiter, R)>,
    /// For the broker's log.
    pub notes: Vec<String>,
}

impl<R> Default for Effects<R> {
    fn default() -> Self {
        Self { records: Vec::new(), origin: Origin::Coordinator, replies: Vec::new(), notes: Vec::new() }
    }
}

pub(super) struct Step<'a> {
    pub group: &'a str,
    pub around: Surroundings<'a>,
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
        let has_room = self.around.room > if exists { -(MAX_CHANGE_BYTES as isize) } else { 0 };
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
        self.around.settings.timing(self.around.image.group_overrides(self.group))
    }

    /// The time `ms` from now, by which the group will be woken.
    pub fn deadline(&mut self, ms: i32) -> i64 {
        let at = self.around.now.steady_ms + i64::from(ms.max(0));
        self.wake_at = self.wake_at.min(at);
        at
    }

    pub fn is_past(&self, deadline: i64) -> bool {
        deadline <= self.around.now.steady_ms
    }

    /// An id that no member has had. The sequence starts at random, and has the full period.
    pub fn fresh_id(&mut self) -> Uuid {
        *self.last_id = self.last_id.wrapping_add(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
        Uuid::from_u128(*self.last_id)
    }
}
