//! The Raft log in memory: a snapshot, the entries after it, and the image of those that are applied.
//!
//! The snapshot's index ≤ the applied index ≤ the last index. An applied entry is never replaced, and the term, the
//! vote within a term and the commit index never go back.

use std::sync::Arc;

use raft::eraftpb::{ConfState, Entry, HardState, Snapshot};
use raft::{GetEntriesContext, RaftState, StorageError};

use super::frame::{Frame, LogId, records_of};
use super::message::LARGEST_NUMBER;
use crate::cluster::metadata::{Image, Record, VoterState, decode_records, encode_records};
use crate::config::Level;

/// What an entry is taken to cost besides its records.
const ENTRY_OVERHEAD: usize = 100;

#[derive(Default)]
pub struct Store {
    id: Option<LogId>,
    hard_state: HardState,
    /// The index and term of the snapshot.
    base: (u64, u64),
    entries: Vec<Entry>,
    image: Arc<Image>,
    /// The size of all entries since the snapshot, also of those that were replaced.
    appended_bytes: usize,
}

impl Store {
    /// Takes in the next stored frame.
    pub fn replay(&mut self, frame: &[u8]) -> Result<(), String> {
        match (Frame::decode(frame).map_err(|error| error.to_string())?, self.id) {
            (Frame::Started(id), None) if id.raft_id != 0 => self.id = Some(id),
            (Frame::Snapshot { index, term, records }, Some(_)) if (1..LARGEST_NUMBER).contains(&term) => {
                self.install(read_snapshot(index, &records)?, term)
            }
            (Frame::Advanced { hard_state, entries }, Some(_)) => {
                for entry in entries {
                    if !(self.base.0 + 1..=self.last() + 1).contains(&entry.index) {
                        return Err(format!("the entries before entry {} are missing", entry.index));
                    }
                    if !(1..=hard_state.term).contains(&entry.term) {
                        return Err(format!("entry {} has the impossible term {}", entry.index, entry.term));
                    }
                    self.append(&[entry]);
                }
                if !(self.base.0..=self.last()).contains(&hard_state.commit)
                    || hard_state.term >= LARGEST_NUMBER
                {
                    return Err(format!("committed entry {} is missing", hard_state.commit));
                }
                self.hard_state = hard_state;
            }
            _ => return Err("its frames are out of order".to_owned()),
        }
        Ok(())
    }

    /// `None` while it has no frame.
    pub fn id(&self) -> Option<LogId> {
        self.id
    }

    /// Starts a new log. Returns its first frame.
    pub fn start(&mut self, id: LogId) -> Vec<u8> {
        self.id = Some(id);
        Frame::Started(id).encode()
    }

    pub(super) fn last(&self) -> u64 {
        self.base.0 + self.entries.len() as u64
    }

    pub(super) fn entry(&self, index: u64) -> Option<&Entry> {
        self.entries.get(index.checked_sub(self.base.0 + 1)? as usize)
    }

    pub(super) fn image(&self) -> &Arc<Image> {
        &self.image
    }

    pub(super) fn appended_bytes(&self) -> usize {
        self.appended_bytes
    }

    /// Applies the stored entries that are committed. All that a lone voter has stored is, so it serves even when its
    /// disk is too full for an election.
    pub(super) fn apply_committed(&mut self) -> Result<(), String> {
        while self.image.index < if self.is_lone_voter() { self.last() } else { self.hard_state.commit } {
            self.apply_next()?;
        }
        self.hard_state.commit = self.image.index;
        Ok(())
    }

    pub(super) fn is_lone_voter(&self) -> bool {
        self.image.voters().map(|voter| voter.raft_id).eq(self.id.map(|id| id.raft_id))
    }

    /// Takes in what Raft has to store. Returns whether the term has risen.
    pub(super) fn update(
        &mut self,
        new: HardState,
        snapshot: &Snapshot,
        entries: &[Entry],
    ) -> Result<bool, String> {
        let old = self.hard_state.clone();
        assert!(new.term >= old.term && new.commit >= old.commit, "{old:?} has gone back to {new:?}");
        assert!(new.term > old.term || [0, new.vote].contains(&old.vote), "two votes in term {}", new.term);
        if !snapshot.is_empty() {
            let metadata = snapshot.get_metadata();
            assert!(metadata.index >= self.image.index, "a snapshot would undo applied entries");
            self.install(read_snapshot(metadata.index, &snapshot.data)?, metadata.term);
        }
        self.append(entries);
        assert!(
            (self.image.index..=self.last()).contains(&new.commit),
            "applied ≤ committed ≤ last is broken"
        );
        self.hard_state = new;
        Ok(self.hard_state.term > old.term)
    }

    fn append(&mut self, entries: &[Entry]) {
        let Some(first) = entries.first() else { return };
        assert!(
            (self.image.index + 1..=self.last() + 1).contains(&first.index),
            "entry {} is misplaced",
            first.index
        );
        self.entries.truncate((first.index - self.base.0 - 1) as usize);
        self.entries.extend_from_slice(entries);
        self.appended_bytes +=
            entries.iter().map(|entry| records_of(entry).len() + ENTRY_OVERHEAD).sum::<usize>();
    }

    /// Replaces the whole log with a snapshot.
    pub(super) fn install(&mut self, image: Image, term: u64) {
        (self.base, self.appended_bytes) = ((image.index, term), 0);
        (self.hard_state.commit, self.hard_state.term) = (image.index, self.hard_state.term.max(term));
        (self.image, self.entries) = (Arc::new(image), Vec::new());
    }

    /// Applies the entry after the image's last.
    pub(super) fn apply_next(&mut self) -> Result<(), String> {
        let bytes = records_of(self.entry(self.image.index + 1).expect("a committed entry is in the log"));
        let records = if bytes.is_empty() { Vec::new() } else { decode_records(bytes)? };
        let image = Arc::make_mut(&mut self.image);
        image.index += 1;
        apply_checked(image, records)
    }

    /// Drops the applied entries, and returns the frames of a file that starts from the image.
    pub(super) fn compact(&mut self) -> Vec<Vec<u8>> {
        let (index, term) = (self.image.index, self.applied_term());
        self.entries.drain(..(index - self.base.0) as usize);
        (self.base, self.appended_bytes) = ((index, term), 0);
        let frames = [
            Frame::Started(self.id.expect("a log in use has started")),
            Frame::Snapshot { index, term, records: encode_records(&self.image.to_records()).into() },
            Frame::Advanced { hard_state: self.hard_state.clone(), entries: self.entries.clone() },
            // A damaged last frame is taken for a torn write and dropped, so the last one must add nothing.
            Frame::Advanced { hard_state: self.hard_state.clone(), entries: Vec::new() },
        ];
        frames.iter().map(Frame::encode).collect()
    }

    pub(super) fn applied_term(&self) -> u64 {
        self.entry(self.image.index).map_or(self.base.1, |entry| entry.term)
    }
}

pub(super) fn read_snapshot(index: u64, records: &[u8]) -> Result<Image, String> {
    let mut image = Image::default();
    image.index = index;
    apply_checked(&mut image, decode_records(records)?)?;
    if !(1..LARGEST_NUMBER).contains(&index) || image.cluster_id().is_nil() {
        return Err("a snapshot of the metadata has no cluster".to_owned());
    }
    Ok(image)
}

/// Applies records from a disk or a peer. It refuses what no controller writes, so that the assertions on the
/// controller's own decisions cannot be reached from there.
fn apply_checked(image: &mut Image, records: Vec<Record>) -> Result<(), String> {
    // Release 0.1 took any text as the host of an ACL.
    let needed = records.iter().filter(|it| !matches!(it, Record::AclAdded(_))).map(Record::level).max();
    let are_valid = records.iter().all(Record::is_valid);
    records.into_iter().for_each(|record| image.apply(record));
    if !are_valid || needed > Some(image.level()) {
        return Err(format!("entry {} of the metadata has a record that no controller writes", image.index));
    }
    if image.level() > Level::LATEST {
        return Err(format!(
            "the cluster is at feature level {}, and this release supports up to {}; upgrade this node",
            image.level(),
            Level::LATEST
        ));
    }
    if image.voters().next().is_none() || image.member(0).is_some() {
        return Err(format!("the metadata at entry {} has no valid voters", image.index));
    }
    Ok(())
}

pub(super) fn conf_state(image: &Image) -> ConfState {
    let ids = |votes| {
        image.members().filter(move |m| (m.voter_state == VoterState::Voter) == votes).map(|m| m.raft_id)
    };
    ConfState::from((ids(true), ids(false)))
}

impl raft::Storage for Store {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(RaftState::new(self.hard_state.clone(), conf_state(&self.image)))
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_size: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        let skipped = low.checked_sub(self.base.0 + 1).ok_or(StorageError::Compacted)?;
        let mut entries = self.entries[skipped as usize..][..(high - low) as usize].to_vec();
        raft::util::limit_size(&mut entries, max_size.into());
        Ok(entries)
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        match self.entry(index) {
            Some(entry) => Ok(entry.term),
            None if index == self.base.0 => Ok(self.base.1),
            None if index < self.base.0 => Err(StorageError::Compacted.into()),
            None => Err(StorageError::Unavailable.into()),
        }
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.base.0 + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.last())
    }

    /// Takes one of the present image, since the stored snapshot may predate its receiver's membership.
    fn snapshot(&self, _: u64, _: u64) -> raft::Result<Snapshot> {
        let mut snapshot =
            Snapshot { data: encode_records(&self.image.to_records()).into(), ..Default::default() };
        (snapshot.mut_metadata().index, snapshot.mut_metadata().term) =
            (self.image.index, self.applied_term());
        Ok(snapshot)
    }
}
