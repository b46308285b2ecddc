//! A core's connection to each broker that leads some of its partitions: its fetch session, and when
//! it may send.

use std::collections::{BTreeMap, VecDeque};
use std::rc::{Rc, Weak};

use crate::broker::ids::PartitionKey;
use crate::broker::peer::{Dialled, PeerConnection};
use crate::cluster::metadata::PartitionId;
use crate::io::Readiness;
use crate::io::random::HashMap;

/// The next fetch waits this long for the writes of the last, so that it can name them all.
const GATHER_MS: i64 = 2;
/// Nothing is fetched while this many replies have records that are not written yet.
const MAX_UNWRITTEN: usize = 4;

#[derive(Default)]
pub struct Links {
    pub(super) by_leader: BTreeMap<i32, Link>,
    pub(super) scratch: Vec<u8>,
    pub(super) dials_made: u64,
}

#[derive(Default)]
pub(super) struct Link {
    pub members: HashMap<PartitionId, PartitionKey>,
    /// Members to name in the next fetches. One that has had another role meanwhile is passed over.
    pub listed: VecDeque<PartitionKey>,
    pub state: State,
    pub failing_since: Option<i64>,
    pub has_complained: bool,
    /// Replies whose records some partition has yet to write, each with the time when it came.
    unwritten: VecDeque<(Weak<()>, i64)>,
}

pub(super) enum State {
    Resting {
        until: i64,
    },
    /// A worker looks the leader's name up, for the dial with this number.
    Resolving(u64),
    Open(Box<Session>),
}

impl Default for State {
    fn default() -> Self {
        Self::Resting { until: 0 }
    }
}

pub(super) struct Session {
    pub wire: PeerConnection,
    /// How many requests have been made, and how many answered. A request's number is its correlation id.
    pub asked: u64,
    pub answered: u64,
    /// 0 until the leader has named it.
    pub session_id: i32,
    pub session_epoch: i32,
    /// Replies to requests before this one are of a session that is gone.
    pub session_from: u64,
    /// When the leader counts as silent, while a request is unanswered.
    pub deadline: i64,
    pub successor: Successor,
}

/// The connection that takes over before the login of the one in use runs out.
pub(super) enum Successor {
    None,
    /// With the number of its dial. If that fails, the link lasts until the leader closes it.
    Dialling(u64),
    /// It waits for the rest of a reply, which might otherwise never arrive whole.
    Ready(Dialled),
}

impl Links {
    pub fn is_empty(&self) -> bool {
        self.by_leader.is_empty()
    }

    pub(super) fn join(&mut self, leader: i32, id: PartitionId, key: PartitionKey) {
        let link = self.by_leader.entry(leader).or_default();
        link.members.insert(id, key);
        // A broker that has just been made a leader is up.
        if let State::Resting { until } = &mut link.state {
            (*until, link.failing_since) = (0, None);
        }
    }

    pub(super) fn leave(&mut self, leader: i32, id: PartitionId, key: PartitionKey) {
        if let Some(link) = self.by_leader.get_mut(&leader).filter(|link| link.members.get(&id) == Some(&key))
        {
            link.members.remove(&id);
        }
    }

    pub(super) fn list(&mut self, leader: i32, key: PartitionKey) {
        let Some(link) = self.by_leader.get_mut(&leader) else { return };
        if link.listed.len() > 2 * link.members.len() {
            let mut members: crate::io::random::HashSet<_> = link.members.values().collect();
            link.listed.retain(|key| members.remove(key));
        }
        link.listed.push_back(key);
    }

    pub fn note_readiness(&mut self, leader: i32, ready: Readiness) {
        if let Some(Link { state: State::Open(session), .. }) = self.by_leader.get_mut(&leader) {
            session.wire.note_readiness(ready);
        }
    }

    pub fn has_work(&self) -> bool {
        self.by_leader
            .values()
            .any(|link| matches!(&link.state, State::Open(session) if session.wire.is_readable()))
    }

    pub fn next_wake(&self, now: i64) -> Option<i64> {
        let wakes = self.by_leader.values().flat_map(|link| match &link.state {
            State::Resting { until } => [Some(*until), None],
            State::Resolving(_) => [None, None],
            State::Open(session) => {
                let gathered = link.unwritten.back().map(|(_, came)| came + GATHER_MS).filter(|at| *at > now);
                [(session.asked > session.answered).then_some(session.deadline), gathered]
            }
        });
        wakes.flatten().min()
    }
}

impl Link {
    /// What the partitions that have records of a reply hold until they have written them.
    pub fn note_reply(&mut self, now: i64) -> Rc<()> {
        let holder = Rc::new(());
        self.unwritten.push_back((Rc::downgrade(&holder), now));
        holder
    }

    /// A second request ends the wait of the first, so a partition never waits for others' long poll.
    pub fn may_send(&mut self, now: i64) -> bool {
        self.unwritten.retain(|(holders, _)| holders.strong_count() > 0);
        let State::Open(session) = &self.state else { return false };
        let has_room = match (session.asked - session.answered, session.session_id != 0) {
            (0, true) => true,
            (0, false) | (1, true) => !self.listed.is_empty(),
            _ => false,
        };
        has_room
            && !matches!(session.successor, Successor::Ready(_))
            && self.unwritten.len() < MAX_UNWRITTEN
            && self.unwritten.back().is_none_or(|(_, came)| now >= came + GATHER_MS)
    }
}

impl Session {
    pub fn new(wire: PeerConnection) -> Self {
        Self {
            wire,
            asked: 0,
            answered: 0,
            session_id: 0,
            session_epoch: 0,
            session_from: 0,
            deadline: i64::MAX,
            successor: Successor::None,
        }
    }
}
