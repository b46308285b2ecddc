//! Raft for the metadata log. A single broker is a quorum of one voter.
//!
//! The quorum does no I/O. It hands its caller frames to make durable, and is restored from those
//! frames. It yields an entry only once the entry is committed.

mod frame;

use raft::eraftpb::{ConfState, Entry, HardState};
use raft::storage::MemStorage;
use raft::{Config, RawNode, Storage};

use frame::Frame;
pub use frame::Voter;

/// What the stored frames say, gathered as they are read.
#[derive(Default)]
pub struct History {
    voters: Vec<Voter>,
    hard_state: HardState,
    entries: Vec<Entry>,
}

impl History {
    /// Takes in the next stored frame.
    pub fn replay(&mut self, frame: &[u8]) -> Result<(), String> {
        match Frame::decode(frame).map_err(|error| error.to_string())? {
            Frame::Founded(voters) => self.voters = voters,
            Frame::Advanced { hard_state, entries } => {
                for entry in entries {
                    if !(1..=self.entries.len() as u64 + 1).contains(&entry.index) {
                        return Err(format!("the entries before entry {} are missing", entry.index));
                    }
                    self.entries.truncate(entry.index as usize - 1);
                    self.entries.push(entry);
                }
                if hard_state.commit > self.entries.len() as u64 {
                    return Err(format!("committed entry {} is missing", hard_state.commit));
                }
                self.hard_state = hard_state;
            }
        }
        Ok(())
    }

    pub fn voters(&self) -> &[Voter] {
        &self.voters
    }

    /// The data of every stored entry, committed or not.
    pub fn stored(&self) -> impl Iterator<Item = &[u8]> {
        self.entries.iter().map(|entry| &entry.data[..]).filter(|data| !data.is_empty())
    }

    /// Starts a new log with these voters. Returns its first frame.
    pub fn found(&mut self, voters: Vec<Voter>) -> Vec<u8> {
        self.voters.clone_from(&voters);
        Frame::Founded(voters).encode()
    }
}

pub struct Quorum {
    node: RawNode<MemStorage>,
}

impl Quorum {
    /// Stands for election at once, which a lone voter wins.
    pub fn restore(history: History, raft_id: u64) -> Result<Self, raft::Error> {
        let voters = history.voters.iter().map(|voter| voter.raft_id);
        let storage = MemStorage::new_with_conf_state(ConfState::from((voters, [])));
        storage.wl().append(&history.entries)?;
        storage.wl().set_hardstate(history.hard_state);
        let config = Config { id: raft_id, pre_vote: true, check_quorum: true, ..Config::default() };
        let mut node = RawNode::new(&config, storage, &slog::Logger::root(slog::Discard, slog::o!()))?;
        node.campaign()?;
        Ok(Self { node })
    }

    pub fn propose(&mut self, data: Vec<u8>) -> Result<(), raft::Error> {
        self.node.propose(Vec::new(), data)
    }

    /// Does all that can be done now, and returns the data of newly committed entries.
    ///
    /// `persist` returns once a frame is durable. If it fails, this quorum is of no further use.
    pub fn advance<E>(
        &mut self,
        mut persist: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<Vec<bytes::Bytes>, E> {
        let mut committed = Vec::new();
        while self.node.has_ready() {
            let mut ready = self.node.ready();
            committed.extend(ready.take_committed_entries());
            if ready.hs().is_some() || !ready.entries().is_empty() {
                self.store(ready.take_entries(), &mut persist)?;
            }
            let mut light = self.node.advance(ready);
            // With the commit on the disk too, an acknowledged entry is never the last frame, and
            // so damage to it cannot pass for a torn tail.
            if light.commit_index().is_some() {
                self.store(Vec::new(), &mut persist)?;
            }
            committed.extend(light.take_committed_entries());
            self.node.advance_apply();
        }
        // A lone voter sends entries to no one, so it keeps only the last in memory.
        let applied = self.node.raft.raft_log.applied;
        if self.node.store().first_index().is_ok_and(|first| first < applied) {
            self.node.store().wl().compact(applied).expect("applied entries are in the log");
        }
        Ok(committed.into_iter().map(|entry| entry.data).filter(|data| !data.is_empty()).collect())
    }

    fn store<E>(
        &mut self,
        entries: Vec<Entry>,
        persist: &mut impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let hard_state = self.node.raft.hard_state();
        let mut storage = self.node.store().wl();
        storage.append(&entries).expect("Raft hands out entries in order");
        storage.set_hardstate(hard_state.clone());
        persist(&Frame::Advanced { hard_state, entries }.encode())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Restores from `frames`, proposes `data`, and returns all that is committed.
    fn run(frames: &mut Vec<Vec<u8>>, data: &[&str]) -> Vec<bytes::Bytes> {
        let mut history = History::default();
        frames.iter().for_each(|frame| history.replay(frame).unwrap());
        let mut quorum = Quorum::restore(history, 1).unwrap();
        let mut persist = |frame: &[u8]| {
            frames.push(frame.to_vec());
            Ok::<_, ()>(())
        };
        let mut committed = quorum.advance(&mut persist).unwrap();
        for data in data {
            quorum.propose(data.as_bytes().to_vec()).unwrap();
            committed.extend(quorum.advance(&mut persist).unwrap());
        }
        committed
    }

    fn founded() -> Vec<Vec<u8>> {
        vec![History::default().found(vec![Voter {
            raft_id: 1,
            node_id: 7,
            directory_id: uuid::Uuid::max(),
        }])]
    }

    #[test]
    fn a_crash_after_any_frame_keeps_a_prefix_with_all_that_was_committed() {
        let mut frames = founded();
        assert_eq!(run(&mut frames, &["a", "b"]), ["a", "b"]);
        assert_eq!(run(&mut frames, &["c"]), ["a", "b", "c"]);
        let mut kept = 0;
        for len in 1..=frames.len() {
            let committed = run(&mut frames[..len].to_vec(), &[]);
            assert!(committed.len() >= kept && committed == ["a", "b", "c"][..committed.len()]);
            kept = committed.len();
        }
        assert_eq!(kept, 3);
    }

    #[test]
    fn nothing_commits_before_it_is_durable() {
        let mut history = History::default();
        history.replay(&founded()[0]).unwrap();
        let mut quorum = Quorum::restore(history, 1).unwrap();
        quorum.advance(|_| Ok::<_, ()>(())).unwrap();
        quorum.propose(b"a".to_vec()).unwrap();
        assert_eq!(quorum.advance(|_| Err("disk")), Err("disk"));
    }
}
