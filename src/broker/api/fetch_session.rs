//! Fetch sessions (KIP-227): a client names only the partitions that changed, and hears only of
//! those with records, an error or new offsets.
//!
//! A session lives on the core of the connection that made it, and moves with it. A client that reconnects to another
//! core is told that its session is gone, and makes a new one.

use std::any::Any;
use std::hash::BuildHasher;

use indexmap::IndexMap;
use kafka_protocol::messages::{FetchRequest, TopicName};
use uuid::Uuid;

use crate::io::clock::{Duration, Instant};
use crate::io::random::{FastState, HashMap, KeyedState};
use crate::protocol::ErrorCode;
use crate::protocol::fetch::{FetchedPartition, TOPIC_IDS_FROM, TopicRef};

/// The most memory that a core's sessions hold.
const MAX_BYTES: usize = 32 << 20;
/// A session that has been unused this long gives way to a new one.
const STALE_AFTER: Duration = Duration::from_secs(120);
const NO_SESSION: Session = Session { id: 0, epoch: 0, is_incremental: false };

#[derive(Clone, Copy)]
pub struct Want {
    pub offset: i64,
    pub max_bytes: usize,
    pub leader_epoch: i32,
    /// The high watermark, last stable offset and log start offset that the client was last told.
    told: Option<[i64; 3]>,
}

type Wanted = IndexMap<(TopicRef, i32), Want, FastState>;

/// The session that one request runs in. Id 0 is none.
#[derive(Clone, Copy)]
pub struct Session {
    pub id: i32,
    epoch: i32,
    is_incremental: bool,
}

/// A request's session, and the partitions to read, in order.
type Plan = (Session, Vec<((TopicRef, i32), Want)>);

struct Cached {
    wanted: Wanted,
    /// What the next request must carry.
    epoch: i32,
    uses_topic_ids: bool,
    last_used: Instant,
    bytes: usize,
}

pub struct Sessions {
    by_id: HashMap<i32, Cached>,
    slots: usize,
    bytes: usize,
    made: u64,
    /// Ids differ between cores and between starts, so that a stale one finds nothing.
    id_source: KeyedState,
}

impl Sessions {
    pub fn new(slots: usize) -> Self {
        Self { by_id: HashMap::default(), slots, bytes: 0, made: 0, id_source: Default::default() }
    }

    pub fn plan(&mut self, request: &FetchRequest, version: i16, now: Instant) -> Result<Plan, ErrorCode> {
        let uses_topic_ids = version >= TOPIC_IDS_FROM;
        if matches!(request.session_epoch, 0 | -1) {
            self.remove(request.session_id);
            let mut wanted = Wanted::default();
            add_requested(&mut wanted, request, uses_topic_ids);
            if request.session_epoch == -1 {
                return Ok((NO_SESSION, wanted.into_iter().collect()));
            }
            let id = self.unused_id();
            let cached = Cached { wanted, epoch: 1, uses_topic_ids, last_used: now, bytes: 0 };
            return self.keep(id, cached, false);
        }
        let cached = self.by_id.get(&request.session_id).ok_or(ErrorCode::FetchSessionIdNotFound)?;
        if cached.epoch != request.session_epoch {
            return Err(ErrorCode::InvalidFetchSessionEpoch);
        }
        if cached.uses_topic_ids != uses_topic_ids {
            return Err(ErrorCode::FetchSessionTopicIdError);
        }
        let mut cached = self.remove(request.session_id).expect("it was just found");
        add_requested(&mut cached.wanted, request, uses_topic_ids);
        forget_requested(&mut cached.wanted, request, uses_topic_ids);
        (cached.epoch, cached.last_used) = (cached.epoch.checked_add(1).unwrap_or(1), now);
        self.keep(request.session_id, cached, true)
    }

    /// For a connection that goes to another core.
    pub fn pack(&mut self, id: i32) -> Option<Box<dyn Any + Send>> {
        Some(Box::new((id, self.remove(id)?)))
    }

    /// Takes in the session of a connection from another shard. If there is no room, its client makes a new one.
    pub fn unpack(&mut self, packed: Box<dyn Any + Send>) {
        let (id, cached): (i32, Cached) = *packed.downcast().expect("it comes from `pack`");
        if !self.by_id.contains_key(&id) {
            let _ = self.keep(id, cached, true);
        }
    }

    fn remove(&mut self, id: i32) -> Option<Cached> {
        self.by_id.remove(&id).inspect(|cached| self.bytes -= cached.bytes)
    }

    fn unused_id(&mut self) -> i32 {
        loop {
            self.made += 1;
            let id = self.id_source.hash_one(self.made) as i32 & i32::MAX;
            if id != 0 && !self.by_id.contains_key(&id) {
                return id;
            }
        }
    }

    /// Stores a session if it has partitions and there is room.
    fn keep(&mut self, id: i32, mut cached: Cached, is_incremental: bool) -> Result<Plan, ErrorCode> {
        let name_len = |topic: &TopicRef| if let TopicRef::Name(name) = topic { name.len() } else { 0 };
        cached.bytes = cached.wanted.keys().map(|(topic, _)| 128 + name_len(topic)).sum();
        let has_room = |sessions: &Self| {
            sessions.by_id.len() < sessions.slots && sessions.bytes + cached.bytes <= MAX_BYTES
        };
        if !has_room(self) {
            self.by_id.retain(|_, other| cached.last_used - other.last_used < STALE_AFTER);
            self.bytes = self.by_id.values().map(|other| other.bytes).sum();
        }
        if !has_room(self) && is_incremental {
            return Err(ErrorCode::FetchSessionIdNotFound);
        }
        let wanted: Vec<_> = cached.wanted.iter().map(|(key, want)| (key.clone(), *want)).collect();
        if !has_room(self) || wanted.is_empty() {
            return Ok((NO_SESSION, wanted));
        }
        let session = Session { id, epoch: cached.epoch, is_incremental };
        self.bytes += cached.bytes;
        self.by_id.insert(id, cached);
        Ok((session, wanted))
    }

    /// Notes what a reply tells the client, and leaves unchanged partitions out of an incremental one.
    /// `partitions` are in the order of the plan.
    pub fn record_reply(&mut self, session: Session, partitions: &mut Vec<FetchedPartition>) {
        let Some(cached) = self.by_id.get_mut(&session.id).filter(|cached| cached.epoch == session.epoch)
        else {
            return;
        };
        let (mut wants, mut served) = (cached.wanted.values_mut(), Vec::with_capacity(partitions.len()));
        partitions.retain(|partition| {
            let Some(want) = wants.next() else { return true };
            let state = partition.error.is_none().then_some([
                partition.high_watermark,
                partition.last_stable_offset,
                partition.log_start_offset,
            ]);
            let is_news = std::mem::replace(&mut want.told, state) != state || state.is_none();
            served.push(partition.records_len > 0);
            is_news || partition.records_len > 0 || partition.redirect.is_some() || !session.is_incremental
        });
        // Partitions that were served go to the back, so that the byte limit starves none.
        if !served.is_sorted() {
            let (back, front): (Vec<_>, Vec<_>) =
                cached.wanted.drain(..).zip(served).partition(|(_, served)| *served);
            cached.wanted.extend(front.into_iter().chain(back).map(|(entry, _)| entry));
        }
    }
}

fn topic_ref(name: &TopicName, id: Uuid, uses_topic_ids: bool) -> TopicRef {
    if uses_topic_ids { TopicRef::Id(id) } else { TopicRef::Name(name.as_str().into()) }
}

fn add_requested(wanted: &mut Wanted, request: &FetchRequest, uses_topic_ids: bool) {
    for requested in &request.topics {
        let topic = topic_ref(&requested.topic, requested.topic_id, uses_topic_ids);
        for partition in &requested.partitions {
            let (offset, leader_epoch) = (partition.fetch_offset, partition.current_leader_epoch);
            let max_bytes = partition.partition_max_bytes.max(0) as usize;
            let new = Want { offset, max_bytes, leader_epoch, told: None };
            let want = wanted.entry((topic.clone(), partition.partition)).or_insert(new);
            *want = Want { told: want.told, ..new };
        }
    }
}

fn forget_requested(wanted: &mut Wanted, request: &FetchRequest, uses_topic_ids: bool) {
    let mut forgotten = crate::io::random::HashSet::default();
    for requested in &request.forgotten_topics_data {
        let topic = topic_ref(&requested.topic, requested.topic_id, uses_topic_ids);
        forgotten.extend(requested.partitions.iter().map(|index| (topic.clone(), *index)));
    }
    if !forgotten.is_empty() {
        wanted.retain(|key, _| !forgotten.contains(key));
    }
}
