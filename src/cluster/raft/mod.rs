//! Raft for the metadata log, and the image that its committed entries build.
//!
//! Every node has a copy of the log: voters, and learners for all the rest. The members are records like
//! any other, and Raft's own configuration follows the image. A single broker is a quorum of one voter.
//!
//! The quorum does no I/O. It hands out writes and messages, and holds back each message until the writes
//! that it depends on are durable. Heartbeats depend on none, so a slow disk costs no election.

mod divergence;
mod frame;
mod message;
mod rollback;
mod store;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use raft::eraftpb::{ConfChange, ConfChangeType, EntryType, Message, MessageType};
use raft::{Config, ProgressState, RawNode, SnapshotStatus, StateRole};

pub use frame::LogId;
pub use message::RaftMessage;
pub use store::Store;

use crate::cluster::metadata::{Image, Record, VoterState, encode_records};
use divergence::{DivergenceCheck, Verdict};
use frame::Frame;
use rollback::Rollback;

/// An election timeout is from this many ticks to half as many more.
pub const ELECTION_TICKS: usize = 20;
const HEARTBEAT_TICKS: usize = 2;
/// A snapshot that is not acknowledged within this many ticks is taken for lost.
const SNAPSHOT_TICKS: usize = 5 * ELECTION_TICKS;
/// A leader whose disk has finished no write for this many ticks can decide nothing, and should hand over.
const STUCK_TICKS: usize = 5 * ELECTION_TICKS;
/// While this many writes wait for the disk, new entries are dropped, and the leader sends them again.
const MAX_UNWRITTEN: u64 = 256;

/// How a node gets a new copy of the log. The file stays, since a directory without it is refused.
pub const REJOIN_ADVICE: &str = "if most of the voters run on other nodes, truncate this node's \
    spool.metadata/raft.frames to 0 bytes and start it: it keeps its partitions, and copies the metadata from them";

/// Writes must become durable in order.
pub struct Write {
    /// For [`Quorum::written`].
    pub number: u64,
    pub frames: Vec<Vec<u8>>,
    /// The frames take the place of all earlier ones, all at once.
    pub replaces_all: bool,
}

#[derive(Default)]
pub struct Output {
    pub writes: Vec<Write>,
    pub messages: Vec<RaftMessage>,
}

/// How far the leader knows a member's log to match its own.
pub struct Progress {
    pub matched: u64,
    pub is_caught_up: bool,
}

pub struct Quorum {
    node: RawNode<Store>,
    snapshot_bytes: usize,
    random: u64,
    /// In ticks.
    election_timeout: usize,
    /// The numbers of the last write handed out, the last durable one, the last with a new term, and the last with
    /// entries or a snapshot.
    issued: u64,
    durable: u64,
    term_written_by: u64,
    log_written_by: u64,
    /// For how many ticks the oldest write has been waiting.
    write_ticks: usize,
    /// Messages that are held back, each with the write that it waits for.
    held: Vec<(u64, RaftMessage)>,
    /// For how many ticks each snapshot has been on its way.
    snapshots: BTreeMap<u64, usize>,
    divergence: DivergenceCheck,
    rollback: Option<Rollback>,
    was_rolled_back: bool,
}

impl Quorum {
    /// The log is compacted after `snapshot_bytes` of entries. A lone voter campaigns at once.
    pub fn restore(mut store: Store, snapshot_bytes: usize, seed: u64) -> Result<Self, String> {
        let id = store.id().expect("the log has started").raft_id;
        store.apply_committed()?;
        let config = Config {
            id,
            applied: store.image().index,
            election_tick: ELECTION_TICKS,
            heartbeat_tick: HEARTBEAT_TICKS,
            max_size_per_msg: message::ENTRY_BYTES,
            max_inflight_msgs: 16,
            pre_vote: true,
            check_quorum: true,
            ..Config::default()
        };
        let (is_lone_voter, logger) = (store.is_lone_voter(), slog::Logger::root(slog::Discard, slog::o!()));
        let node = RawNode::new(&config, store, &logger).map_err(|error| error.to_string())?;
        let mut quorum = Self {
            node,
            snapshot_bytes,
            random: seed | 1,
            election_timeout: ELECTION_TICKS,
            issued: 0,
            durable: 0,
            term_written_by: 0,
            log_written_by: 0,
            write_ticks: 0,
            held: Vec::new(),
            snapshots: BTreeMap::new(),
            divergence: DivergenceCheck::default(),
            rollback: None,
            was_rolled_back: false,
        };
        if is_lone_voter {
            quorum.campaign();
        }
        Ok(quorum)
    }

    /// The frames of a log that starts a cluster with these records.
    pub fn founding_frames(id: LogId, records: Vec<Record>) -> Vec<Vec<u8>> {
        let (mut store, mut image) = (Store::default(), Image::from_records(records));
        image.index = 1;
        store.start(id);
        store.install(image, 1);
        store.compact()
    }

    /// The image of all entries that this node knows to be committed.
    pub fn image(&self) -> &Arc<Image> {
        self.node.store().image()
    }

    pub fn term(&self) -> u64 {
        self.node.raft.term
    }

    /// On a learner this stays set when the leader falls silent. It is `None` until the leader's log is known to
    /// extend this node's.
    pub fn leader(&self) -> Option<u64> {
        Some(self.node.raft.leader_id).filter(|id| *id != raft::INVALID_ID && self.trusts(*id))
    }

    /// Whether the log of `member`, should it lead, is known to extend this node's.
    pub fn trusts(&self, member: u64) -> bool {
        member == self.node.raft.id || self.divergence.trusts(member, self.term(), self.image())
    }

    /// `member` has a new process, which may have another log.
    pub fn member_restarted(&mut self, member: u64) {
        self.divergence.forget(member);
    }

    /// Whether it leads, and its image has all that any earlier leader committed.
    pub fn is_active(&self) -> bool {
        self.node.raft.state == StateRole::Leader && self.node.store().applied_term() == self.term()
    }

    /// Whether [`Self::advance`] would do anything.
    pub fn has_work(&self) -> bool {
        self.node.has_ready()
    }

    /// Whether every entry is applied, every write durable, and no other voter about to take over.
    pub fn is_settled(&self) -> bool {
        self.durable == self.issued
            && self.node.raft.lead_transferee.is_none()
            && self.image().index == self.node.raft.raft_log.last_index()
    }

    pub fn is_stuck(&self) -> bool {
        self.write_ticks >= STUCK_TICKS
    }

    pub fn progress(&self, member: u64) -> Option<Progress> {
        let matched = self.node.raft.prs().get(member)?.matched;
        // The last entry may be one that a busy quorum has only just committed without it.
        Some(Progress { matched, is_caught_up: matched > 0 && matched + 1 >= self.image().index })
    }

    /// Returns the entry's index.
    pub fn propose(&mut self, records: &[Record]) -> Option<u64> {
        assert!(self.is_active() && self.is_settled(), "only the leader proposes, and one entry at a time");
        let votes = |id| self.image().voters().any(|voter| voter.raft_id == id);
        let changes_vote = |record: &Record| match record {
            Record::MemberChanged(new) => Some(votes(new.raft_id) != (new.voter_state == VoterState::Voter)),
            Record::MemberRemoved { raft_id } => Some(votes(*raft_id)),
            _ => None,
        };
        let members: Vec<_> = records.iter().filter_map(changes_vote).collect();
        assert!(members.iter().filter(|changes| **changes).count() <= 1, "an entry changes at most one vote");
        let outcome = if !members.is_empty() {
            // A dummy `ConfChange` makes Raft treat the entry as a change of members. The records are what is applied.
            self.node
                .propose_conf_change(encode_records(records), ConfChange { node_id: 1, ..Default::default() })
        } else {
            self.node.propose(Vec::new(), encode_records(records))
        };
        outcome.ok().map(|()| self.node.raft.raft_log.last_index())
    }

    /// The `raft` crate panics if a node wins an election before its own log is durable. Vote requests wait for that,
    /// so this matters only to a lone voter, and for votes that the node has not asked for.
    fn may_win(&self) -> bool {
        let unstable = &self.node.raft.raft_log.unstable;
        self.log_written_by <= self.durable && unstable.entries.is_empty() && unstable.snapshot.is_none()
    }

    pub fn campaign(&mut self) {
        if self.node.raft.promotable() && self.may_win() {
            let _ = self.node.campaign();
        }
    }

    /// Asks the running voter with the longest log to take over. Returns whether this node leads and there is one.
    pub fn transfer_leadership(&mut self, is_running: impl Fn(u64) -> bool) -> bool {
        // A follower would forward the request, in a message that nodes do not exchange.
        if self.node.raft.state != StateRole::Leader {
            return false;
        }
        let voters = self.image().voters().map(|voter| voter.raft_id);
        let others = voters.filter(|id| *id != self.node.raft.id && is_running(*id));
        let successor = others.max_by_key(|id| self.progress(*id).map(|progress| progress.matched));
        successor.map(|id| self.node.transfer_leader(id)).is_some()
    }

    /// The leader's process is known to be gone, so its lease need not run out. Voters campaign in the order of
    /// their ids, which spares them a split vote.
    pub fn forget_leader(&mut self) {
        let (me, gone) = (self.node.raft.id, self.node.raft.leader_id);
        if self.node.raft.state == StateRole::Follower && gone != raft::INVALID_ID {
            let rank =
                self.image().voters().filter(|voter| voter.raft_id < me && voter.raft_id != gone).count();
            self.node.raft.leader_id = raft::INVALID_ID;
            self.node.raft.election_elapsed = self.election_timeout.saturating_sub(2 + 3 * rank).max(1);
        }
    }

    pub fn tick(&mut self) {
        if self.node.raft.election_elapsed == 0 {
            // The crate would draw this from the system, and a simulation could not be replayed.
            self.random = self.random.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
            self.election_timeout = ELECTION_TICKS + (self.random >> 33) as usize % (ELECTION_TICKS / 2);
        }
        self.node.raft.set_randomized_election_timeout(self.election_timeout);
        let is_lone_voter = self.node.raft.prs().is_singleton();
        if self.node.raft.state == StateRole::Leader || !is_lone_voter || self.may_win() {
            self.node.tick();
        }
        self.write_ticks += usize::from(self.durable < self.issued);
        let sending =
            self.node.raft.prs().iter().filter(|(_, progress)| progress.state == ProgressState::Snapshot);
        self.snapshots =
            sending.map(|(id, _)| (*id, self.snapshots.get(id).map_or(0, |ticks| ticks + 1))).collect();
        for (id, _) in self.snapshots.extract_if(.., |_, ticks| *ticks >= SNAPSHOT_TICKS) {
            self.node.report_snapshot(id, SnapshotStatus::Failure);
        }
    }

    /// What was sent to `member` may be lost.
    pub fn link_failed(&mut self, member: u64) {
        self.node.report_snapshot(member, SnapshotStatus::Failure);
        self.node.report_unreachable(member);
    }

    /// An error means that this copy of the log cannot go on, and says what to do.
    pub fn step(&mut self, from: u64, RaftMessage(mut message): RaftMessage) -> Result<(), String> {
        let (raft, last) = (&self.node.raft, self.node.raft.raft_log.last_index());
        let (is_current, backlog) = (message.term >= raft.term, self.issued - self.durable);
        let mut offered = None;
        let is_valid = match message.msg_type {
            _ if message.to != raft.id || from == raft.id || from == raft::INVALID_ID => false,
            // Raft takes an index that it has no term for as one of term 0.
            MessageType::MsgAppend => message.log_term > 0 && backlog < MAX_UNWRITTEN,
            MessageType::MsgAppendResponse => {
                message.index <= last || message.reject || message.term != raft.term
            }
            MessageType::MsgRequestVoteResponse => message.reject || self.may_win(),
            MessageType::MsgTimeoutNow => self.may_win(),
            MessageType::MsgSnapshot => {
                let (term, snapshot) = (message.term, message.mut_snapshot());
                let image = store::read_snapshot(snapshot.get_metadata().index, &snapshot.data)?;
                snapshot.mut_metadata().set_conf_state(store::conf_state(&image));
                offered = Some(image);
                (1..=term).contains(&snapshot.get_metadata().term) && backlog < MAX_UNWRITTEN
            }
            _ => true,
        };
        if !is_valid {
            return Ok(());
        }
        message.from = from;
        match message.msg_type {
            MessageType::MsgHeartbeat if is_current && message.commit > last => {
                self.report_rollback(&message)?;
                message.commit = 0;
            }
            MessageType::MsgHeartbeatResponse if message.reject && message.term == self.term() => {
                self.forget_progress(from)
            }
            _ => {}
        }
        if self.rollback.as_mut().is_some_and(|rollback| !rollback.admit(&message)) {
            return Ok(());
        }
        if is_current && !self.follows(&message, offered.as_ref()) {
            return Ok(());
        }
        // The only errors are for messages from nodes that are no members.
        let _ = self.node.step(message);
        // Rejections that arrive out of order can leave `next_idx` below what is known to match, for good.
        if let Some(progress) = self.node.raft.mut_prs().get_mut(from) {
            progress.next_idx = progress.next_idx.max(progress.matched + 1);
        }
        Ok(())
    }

    /// Whether this process has found its log to lack entries that the node had acknowledged.
    pub fn was_rolled_back(&self) -> bool {
        self.was_rolled_back
    }

    /// The heartbeat commits entries that this node has acknowledged and no longer has. Rejecting it has the leader
    /// send them again.
    fn report_rollback(&mut self, heartbeat: &Message) -> Result<(), String> {
        let (last, acknowledged) = (self.node.raft.raft_log.last_index(), heartbeat.commit);
        let finding = format!(
            "metadata log ends at entry {last}, though it has acknowledged entry {acknowledged}, as if it came from a backup"
        );
        // It has committed entries of its own since its start, which no other node has.
        if self.node.store().is_lone_voter() {
            return Err(format!("its {finding} of the time when it was the only voter; {REJOIN_ADVICE}"));
        }
        if self.rollback.is_none() {
            tracing::warn!(
                "this node's {finding}; it keeps its partitions, and catches up from the active controller"
            );
            (self.rollback, self.was_rolled_back) = (Some(Rollback::shown_by(heartbeat)), true);
        }
        let (msg_type, &Message { from: to, term, .. }) = (MessageType::MsgHeartbeatResponse, heartbeat);
        self.held.push((0, RaftMessage(Message { msg_type, to, term, reject: true, ..Default::default() })));
        Ok(())
    }

    /// The leader finds out anew where the member's log ends, as after an election.
    fn forget_progress(&mut self, member: u64) {
        let last = self.node.raft.raft_log.last_index();
        if let Some(progress) =
            self.node.raft.mut_prs().get_mut(member).filter(|progress| progress.matched > 0)
        {
            progress.become_probe();
            (progress.matched, progress.next_idx) = (0, last + 1);
        }
    }

    fn follows(&mut self, message: &Message, snapshot: Option<&Image>) -> bool {
        match self.divergence.check(message, snapshot, self.node.store()) {
            Verdict::Follow => return true,
            // This rejection claims an empty log. Entry 1 exists only in snapshots, so the leader sends one.
            Verdict::AskForSnapshot => {
                let (msg_type, &Message { from: to, term, index, .. }) =
                    (MessageType::MsgAppendResponse, message);
                let rejection = Message { msg_type, to, term, index, reject: true, ..Default::default() };
                self.held.push((0, RaftMessage(rejection)));
            }
            Verdict::Refuse(missing) => tracing::error!(
                target: "spool::repeated",
                "refused the active controller: its metadata lacks {missing}, as if it were wiped or restored from a \
                 backup; give the controllers their latest directories back. This node keeps its metadata and its \
                 partitions as they are"
            ),
        }
        false
    }

    /// All writes up to this one are durable.
    pub fn written(&mut self, number: u64) {
        assert!((self.durable..=self.issued).contains(&number), "writes become durable in order");
        (self.durable, self.write_ticks) = (number, 0);
        self.node.on_persist_ready(number);
    }

    /// Does all that can be done now. An error is as for [`Self::step`].
    pub fn advance(&mut self) -> Result<Output, String> {
        let mut writes = Vec::new();
        while self.node.has_ready() {
            let mut ready = self.node.ready();
            let (hard_state, number) = (self.node.raft.hard_state(), ready.number());
            let (snapshot, entries) = (ready.snapshot().clone(), ready.take_entries());
            if self.node.mut_store().update(hard_state.clone(), &snapshot, &entries)? {
                self.term_written_by = number;
            }
            if !(snapshot.is_empty() && entries.is_empty()) {
                self.log_written_by = number;
            }
            let has_changed = ready.hs().is_some() || !entries.is_empty();
            let (at_once, once_written) = (ready.take_messages(), ready.take_persisted_messages());
            let committed = ready.take_committed_entries();
            self.node.advance_append_async(ready);
            for entry in committed {
                assert_eq!(entry.index, self.image().index + 1, "entries are applied in order");
                self.apply(entry.entry_type != EntryType::EntryNormal)?;
            }

            let store = self.node.mut_store();
            let replaces_all =
                !snapshot.is_empty() || (has_changed && store.appended_bytes() > self.snapshot_bytes);
            if replaces_all || has_changed {
                let frame = || vec![Frame::Advanced { hard_state, entries }.encode()];
                let frames = if replaces_all { store.compact() } else { frame() };
                writes.push(Write { number, frames, replaces_all });
                self.issued = number;
            } else if self.durable == self.issued {
                self.issued = number;
                self.written(number);
            }
            // `advance_apply_to` would refuse a snapshot that is not durable yet, and its entries are gone by now.
            self.node.raft.raft_log.applied = self.image().index;
            // A lone voter leads before its term is stored, and must send nothing until then: after a crash it
            // could lead in the same term again.
            self.held.extend(at_once.into_iter().map(|message| (self.term_written_by, RaftMessage(message))));
            for message in once_written {
                let is_heartbeat = message.msg_type == MessageType::MsgHeartbeatResponse;
                let write = if is_heartbeat { self.term_written_by } else { self.issued };
                self.held.push((write, RaftMessage(message)));
            }
        }
        let (store, term) = (self.node.store(), self.node.raft.term);
        if self.rollback.take_if(|rollback| rollback.is_recovered(store, term)).is_some() {
            tracing::info!("this node's metadata log has all that it had acknowledged again");
        }
        let released = self.held.extract_if(.., |(write, _)| *write <= self.durable);
        let messages = released.map(|(_, message)| message).collect();
        self.held.truncate(16 * MAX_UNWRITTEN as usize);
        Ok(Output { writes, messages })
    }

    fn apply(&mut self, changes_members: bool) -> Result<(), String> {
        let before = changes_members.then(|| store::conf_state(self.image()));
        self.node.mut_store().apply_next()?;
        let Some(before) = before else { return Ok(()) };
        let after = store::conf_state(self.image());
        let new = |now: &[u64], then: &[u64]| {
            now.iter().filter(|id| !then.contains(id)).copied().collect::<Vec<_>>()
        };
        let everyone = |state: &raft::eraftpb::ConfState| [&state.voters[..], &state.learners].concat();
        for (change_type, ids) in [
            (ConfChangeType::AddNode, new(&after.voters, &before.voters)),
            (ConfChangeType::AddLearnerNode, new(&after.learners, &before.learners)),
            (ConfChangeType::RemoveNode, new(&everyone(&before), &everyone(&after))),
        ] {
            for node_id in ids {
                let change = ConfChange { change_type, node_id, ..Default::default() };
                self.node
                    .apply_conf_change(&change)
                    .map_err(|error| format!("its voters cannot change: {error}"))?;
            }
        }
        // The crate lets a leader without a vote go on leading.
        if self.node.raft.state == StateRole::Leader && !self.node.raft.promotable() {
            self.node.raft.become_follower(self.term(), raft::INVALID_ID);
        }
        Ok(())
    }
}
