//! Builds a replacement for each damaged segment, and hands it to the log's shard. It blocks.
//!
//! Usually that is the segment's good batches with the holes filled in. But replicas compact at their own pace,
//! so one may lack a tombstone or a marker whose records the other still has. Where a filled segment differs
//! from the original, all up to the last tombstone that either has removed is therefore copied from one peer.
//! The damaged segment goes last, so that after a crash the repair starts again.

use std::ops::Range;

use super::peers::{Fetched, Miss, Peers};
use crate::broker::replica::rules::LeaderEpochs;
use crate::cluster::metadata::Losses;
use crate::io::channel::{Sender, bounded};
use crate::io::wall_clock_ms;
use crate::protocol::batch::BatchHeader;
use crate::protocol::marker::Marker;
use crate::storage::{Compacted, LogError, RepairDraft, RepairPlan, Replacement, SegmentToRepair, Swapped};

pub enum RepairReport {
    /// Without `keeps_state`, it has other batches than those that the replica's state follows from.
    Replace {
        replacement: Box<Replacement>,
        compacted: Compacted,
        keeps_state: bool,
        answer: Sender<Swapped>,
    },
    Ended {
        replaced: usize,
        outcome: Result<(), Failure>,
    },
}

pub enum Failure {
    /// The log has changed since the plan was made.
    Outdated,
    /// The active segment has to be replaced too.
    NeedsRoll,
    /// Another replica's log starts after the damage.
    Deleted {
        log_start: i64,
    },
    Unavailable(String),
    Log(LogError),
}

impl From<LogError> for Failure {
    fn from(error: LogError) -> Self {
        Self::Log(error)
    }
}

/// Records that are given up.
pub struct Gap<'a> {
    pub offsets: Range<i64>,
    /// The transactional batches that the repair has put before it, and the log lacks.
    pub added: &'a [(BatchHeader, Option<Marker>)],
    /// What the file has there, if that looks like the header of one batch with just these offsets.
    pub damaged_header: Option<BatchHeader>,
}

pub type MarkersFor = dyn Fn(Gap) -> Result<Vec<Marker>, LogError> + Send;

pub struct Repair {
    pub plan: RepairPlan,
    pub epochs: LeaderEpochs,
    /// The replica's state, and so the epochs, also follow from the batches in the holes.
    pub is_state_whole: bool,
    /// Gives the markers that take the place of records which are given up.
    pub markers_for: Box<MarkersFor>,
    pub losses: Losses,
    pub report: Box<dyn Fn(RepairReport) + Send>,
}

/// A draft, and where its batches came from.
struct Filled<'a> {
    draft: RepairDraft<'a>,
    /// The last peer, and how far any was compacted.
    source: Option<(i32, Compacted)>,
    has_given_up: bool,
    has_new_markers: bool,
    added: Vec<(BatchHeader, Option<Marker>)>,
    segment: &'a SegmentToRepair,
}

impl Filled<'_> {
    fn add(&mut self, header: &BatchHeader, body: &[u8]) -> Result<(), LogError> {
        self.added.extend(header.is_transactional().then(|| (*header, Marker::parse(header, body))));
        self.draft.append(header, body)
    }
}

/// Why a draft could not be made.
enum Unfilled {
    Missed(i64, Miss),
    /// A peer's batches do not end where this replica's do.
    Misfit,
    /// More transactions may have ended in these offsets than there is room for markers.
    Ambiguous(Range<i64>),
    Log(LogError),
}

impl From<LogError> for Unfilled {
    fn from(error: LogError) -> Self {
        Self::Log(error)
    }
}

impl From<Unfilled> for Failure {
    fn from(unfilled: Unfilled) -> Self {
        match unfilled {
            Unfilled::Missed(_, Miss::Deleted(log_start)) => Self::Deleted { log_start },
            Unfilled::Missed(offset, Miss::Damaged) => {
                Self::Unavailable(format!("offset {offset} is damaged elsewhere too"))
            }
            Unfilled::Missed(offset, Miss::Unreachable(why) | Miss::Other(why)) => {
                Self::Unavailable(format!("offset {offset} cannot be copied ({why})"))
            }
            Unfilled::Misfit => Self::Unavailable("the other replicas have other batches there".to_owned()),
            Unfilled::Ambiguous(offsets) => Self::Unavailable(format!(
                "it cannot be told which of the open transactions ended at the offsets {} to {}, so to drop those \
                 could commit aborted records; DeleteRecords past them ends the damage",
                offsets.start,
                offsets.end - 1
            )),
            Unfilled::Log(error) => Self::Log(error),
        }
    }
}

impl Repair {
    /// A segment that has to wait holds up no other.
    pub fn run(self, mut peers: Peers) {
        let (mut replaced, mut outcome) = (0, Ok(()));
        for segment in self.plan.segments.iter().filter(|segment| !segment.holes.is_empty()) {
            match self.repair(segment, &mut peers) {
                Ok(count) => replaced += count,
                Err(failure @ Failure::Unavailable(_)) => outcome = Err(failure),
                Err(failure) => {
                    outcome = Err(failure);
                    break;
                }
            }
            // The plan no longer describes the other segments.
            if replaced > 1 {
                break;
            }
        }
        (self.report)(RepairReport::Ended { replaced, outcome });
    }

    /// Returns how many segments it replaced.
    fn repair(&self, segment: &SegmentToRepair, peers: &mut Peers) -> Result<usize, Failure> {
        // Asking costs less than copying the good batches in vain.
        let mut source = None;
        for hole in &segment.holes {
            let from = hole.offsets.start.max(self.plan.start_offset);
            if from < hole.offsets.end && self.losses.given_up_end(from).is_none() {
                source =
                    Some(self.fetch(peers, from, None).map(|fetched| (fetched.peer, fetched.compacted))?);
            }
        }
        let is_compacted = |source: Option<(i32, Compacted)>| {
            source.is_some_and(|(_, theirs)| {
                segment.offsets().start < theirs.or(self.plan.compacted).gaps_before
            })
        };
        match self.fill_holes(segment, peers) {
            // With a partial state, an earlier repair may have begun to copy the log.
            Ok(filled)
                if (filled.draft.is_identical() && self.is_state_whole) || !is_compacted(filled.source) =>
            {
                let keeps_state = !filled.has_new_markers;
                return self.swap(filled, keeps_state).map(|()| 1);
            }
            Ok(filled) if filled.has_given_up => return self.swap(filled, false).map(|()| 1),
            Ok(filled) => source = filled.source,
            Err(Unfilled::Misfit | Unfilled::Log(LogError::Damaged { .. })) if is_compacted(source) => {}
            Err(unfilled) => return Err(unfilled.into()),
        }
        let (peer, theirs) = source.expect("a compacted segment has a source");
        match self.copy_all(segment, peer, theirs, peers)? {
            Some(replaced) => Ok(replaced),
            // To keep the records of both is the lesser risk.
            None => self.swap(self.fill_holes(segment, peers)?, false).map(|()| 1),
        }
    }

    /// Replaces `damaged`, and all that may lack a tombstone. `None` if the peer is damaged there too.
    fn copy_all(
        &self,
        damaged: &SegmentToRepair,
        peer: i32,
        theirs: Compacted,
        peers: &mut Peers,
    ) -> Result<Option<usize>, Failure> {
        let purged_before = theirs.or(self.plan.compacted).purged_before;
        let mut others = Vec::new();
        if damaged.offsets().start.max(self.plan.start_offset) < purged_before {
            if self.plan.segments.last().is_some_and(|last| last.offsets().end < purged_before) {
                return Err(Failure::NeedsRoll);
            }
            // A peer that is behind must not be begun with.
            match self.fetch(peers, (purged_before - 1).max(self.plan.start_offset), Some(peer)) {
                Err(Unfilled::Missed(_, Miss::Damaged)) => return Ok(None),
                outcome => outcome?,
            };
            let is_concerned = |other: &&SegmentToRepair| {
                other.offsets().start < purged_before && other.offsets() != damaged.offsets()
            };
            others.extend(self.plan.segments.iter().filter(is_concerned));
        }
        for segment in others.iter().copied().chain([damaged]) {
            let mut filled = self.begin(segment)?;
            match self.fill(&mut filled, segment.offsets(), peers, Some(peer)) {
                Err(Unfilled::Missed(_, Miss::Damaged)) => return Ok(None),
                outcome => outcome?,
            }
            self.swap(filled, false)?;
        }
        Ok(Some(others.len() + 1))
    }

    fn begin<'a>(&'a self, segment: &'a SegmentToRepair) -> Result<Filled<'a>, LogError> {
        Ok(Filled {
            draft: self.plan.begin(segment)?,
            source: None,
            has_given_up: false,
            has_new_markers: false,
            added: Vec::new(),
            segment,
        })
    }

    fn fill_holes<'a>(
        &'a self,
        segment: &'a SegmentToRepair,
        peers: &mut Peers,
    ) -> Result<Filled<'a>, Unfilled> {
        let (mut filled, mut last) = (self.begin(segment)?, None);
        for hole in &segment.holes {
            filled.draft.copy_own(last.replace(hole), Some(hole))?;
            self.fill(&mut filled, hole.offsets.clone(), peers, None)?;
        }
        filled.draft.copy_own(last, None)?;
        if filled.draft.end_offset() == segment.offsets().end { Ok(filled) } else { Err(Unfilled::Misfit) }
    }

    fn fetch(&self, peers: &mut Peers, offset: i64, only: Option<i32>) -> Result<Fetched, Unfilled> {
        let known_epoch = |offset| {
            self.epochs
                .at(offset)
                .filter(|_| self.is_state_whole && offset >= self.plan.compacted.gaps_before)
        };
        let is_fit = |batch: &BatchHeader| {
            known_epoch(batch.base_offset).is_none_or(|epoch| epoch == batch.leader_epoch)
        };
        peers.fetch(offset, only, is_fit).map_err(|miss| Unfilled::Missed(offset, miss))
    }

    fn fill(
        &self,
        filled: &mut Filled,
        offsets: Range<i64>,
        peers: &mut Peers,
        only: Option<i32>,
    ) -> Result<(), Unfilled> {
        let mut next = offsets.start.max(self.plan.start_offset);
        while next < offsets.end {
            let fetched = match (self.fetch(peers, next, only), self.losses.given_up_end(next)) {
                (Err(Unfilled::Missed(_, miss)), Some(end)) if !matches!(miss, Miss::Unreachable(_)) => {
                    let gap = next..end.min(offsets.end);
                    next = gap.end;
                    self.give_up(filled, gap)?;
                    continue;
                }
                (fetched, _) => fetched?,
            };
            let so_far = filled.source.map(|(_, compacted)| compacted).unwrap_or_default();
            filled.source = Some((fetched.peer, so_far.or(fetched.compacted)));
            for (header, body) in &fetched.batches {
                next = header.next_offset();
                if header.base_offset >= offsets.end {
                    break;
                } else if next <= offsets.end && filled.draft.fits(header) {
                    filled.add(header, body)?;
                } else if header.record_count > 0 {
                    return Err(Unfilled::Misfit);
                }
            }
        }
        Ok(self.skip_to(offsets.end, &mut filled.draft)?)
    }

    fn skip_to(&self, end: i64, draft: &mut RepairDraft) -> Result<(), LogError> {
        if draft.end_offset() < end {
            draft.append(&BatchHeader::filler(end, self.epoch_for(end - 1, draft)), &[])?;
        }
        Ok(())
    }

    fn epoch_for(&self, offset: i64, draft: &RepairDraft) -> i32 {
        self.epochs.at(offset).unwrap_or(0).max(draft.epoch())
    }

    fn give_up(&self, filled: &mut Filled, offsets: Range<i64>) -> Result<(), Unfilled> {
        filled.has_given_up = true;
        let damaged_header = self.plan.damaged_header(filled.segment, &offsets);
        let markers =
            (self.markers_for)(Gap { offsets: offsets.clone(), added: &filled.added, damaged_header })?;
        let room = filled.draft.end_offset()..offsets.end;
        if markers.len() as i64 > room.end - room.start {
            return Err(Unfilled::Ambiguous(offsets));
        }
        for (base_offset, marker) in room.zip(markers) {
            let batch = marker.batch(wall_clock_ms());
            let header = BatchHeader {
                base_offset,
                leader_epoch: self.epoch_for(base_offset, &filled.draft),
                ..batch.header
            };
            filled.add(&header, batch.body())?;
            filled.has_new_markers = true;
        }
        Ok(self.skip_to(offsets.end, &mut filled.draft)?)
    }

    fn swap(&self, filled: Filled, keeps_state: bool) -> Result<(), Failure> {
        let source =
            filled.source.filter(|_| !keeps_state).map(|(_, compacted)| compacted).unwrap_or_default();
        let (replacement, mut files, compacted) = filled.draft.finish(source)?;
        let (answer, answered) = bounded(1);
        (self.report)(RepairReport::Replace {
            replacement: replacement.into(),
            compacted,
            keeps_state,
            answer,
        });
        // Without an answer the replica has left its shard, and its last checkpoint may name the draft.
        let swapped = answered.recv().unwrap_or(Swapped::InDoubt);
        files.keep = swapped == Swapped::InDoubt;
        if swapped == Swapped::Yes { Ok(()) } else { Err(Failure::Outdated) }
    }
}
