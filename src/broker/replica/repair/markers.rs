//! Ends the transactions whose markers may have been among records that are given up.
//!
//! Without its marker, such a transaction would become part of its producer's next, and share the outcome of that.
//! Each marker needs an offset of the gap, so only those are made that can change an outcome.

use std::collections::BTreeMap;
use std::ops::Range;

use super::job::{Gap, MarkersFor};
use crate::broker::replica::rules::Producers;
use crate::protocol::batch::BatchHeader;
use crate::protocol::marker::{Marker, Producer};
use crate::protocol::wire::Malformed;
use crate::storage::{AbortIndex, Log, Replay};

/// More than any partition has open at once.
const MOST_ABORTED: usize = 100_000;

#[derive(Clone, Copy)]
struct Seen {
    offset: i64,
    epoch: i16,
    marker: Option<Marker>,
}

/// One producer's transactional batches next to a gap.
#[derive(Default)]
struct Nearest {
    last_before: Option<Seen>,
    first_after: Option<Seen>,
    first_marker_after: Option<Seen>,
    coordinator_epoch: i32,
}

/// Takes batches in any order.
struct Neighbours {
    gap: Range<i64>,
    by_producer: BTreeMap<i64, Nearest>,
}

impl Replay for Neighbours {
    fn restore(&mut self, _: &[u8]) -> Result<(), Malformed> {
        Ok(())
    }

    fn replay(&mut self, batch: &BatchHeader, marker: Option<Marker>) {
        if !batch.is_transactional() {
            return;
        }
        let seen = Seen { offset: batch.base_offset, epoch: batch.producer_epoch, marker };
        let nearest = self.by_producer.entry(batch.producer_id).or_default();
        let keep_first = |first: &mut Option<Seen>| {
            *first = Some(first.filter(|first| first.offset < seen.offset).unwrap_or(seen));
        };
        if seen.offset >= self.gap.end {
            keep_first(&mut nearest.first_after);
            marker.inspect(|_| keep_first(&mut nearest.first_marker_after));
        } else if seen.offset < self.gap.start {
            let coordinator_epoch = marker.map_or(0, |marker| marker.coordinator_epoch);
            nearest.coordinator_epoch = nearest.coordinator_epoch.max(coordinator_epoch);
            nearest.last_before =
                Some(nearest.last_before.filter(|last| last.offset > seen.offset).unwrap_or(seen));
        }
    }

    fn snapshot(&self) -> Vec<u8> {
        vec![0]
    }
}

/// A transaction whose outcome the replica's state lacks is aborted. There may be more markers than offsets.
pub fn markers_job(log: &Log, producers: &Producers, aborted: &AbortIndex) -> Box<MarkersFor> {
    let (replay, dir, end) = (log.replay_job(), log.dir().to_owned(), log.end_offset());
    let state = (!log.is_state_partial()).then(|| (producers.outlines(), aborted.clone()));
    let damaged = log.damaged_offsets();
    Box::new(move |Gap { offsets, added, damaged_header }| {
        // One flipped bit does not make a marker look like this.
        let is_of_records = |header: BatchHeader| {
            header.record_count > 1 && header.last_offset_delta > 0
                || !(header.is_control() || header.is_transactional())
        };
        if damaged_header.is_some_and(is_of_records) {
            return Ok(Vec::new());
        }
        let mut neighbours = Neighbours { gap: offsets.clone(), by_producer: BTreeMap::new() };
        replay(end, &mut neighbours)?;
        added.iter().for_each(|(batch, marker)| neighbours.replay(batch, *marker));
        let known = state.as_ref().map(|(producers, aborted)| {
            aborted.window_job(&dir, offsets.start, offsets.end, MOST_ABORTED)()
                .map(|window| (producers, window.aborted))
        });
        let known = known.transpose()?;

        // Each with whether the gap is sure to have had it.
        let marker = |(&id, nearest): (&i64, &Nearest)| {
            let last = nearest.last_before.filter(|last| last.marker.is_none())?;
            let (producer, coordinator_epoch) =
                (Producer { id, epoch: last.epoch }, nearest.coordinator_epoch);
            // Further damage may hide the marker that really comes next.
            let next = nearest.first_marker_after;
            let hidden_before = next.map_or(end, |next| next.offset);
            let may_be_hidden =
                damaged.iter().any(|hole| hole.end > offsets.end && hole.start < hidden_before);
            let next_commits = next.and_then(|seen| Some(seen.marker?.commits)).filter(|_| !may_be_hidden);
            let end = |commits, is_sure| {
                let is_needed = next_commits != Some(commits);
                is_needed.then_some((Marker { producer, commits, coordinator_epoch }, is_sure))
            };
            let Some((producers, aborted)) = &known else {
                let has_new_epoch = |next: Seen| next.marker.is_none() && next.epoch != last.epoch;
                return end(false, nearest.first_after.is_some_and(has_new_epoch));
            };
            let is_still_open = producers
                .iter()
                .any(|now| now.producer.id == id && now.open_from.is_some_and(|from| from <= last.offset));
            let abort = aborted.iter().find(|one| {
                one.producer_id == id && (one.first_offset..one.marker_offset).contains(&last.offset)
            });
            match abort {
                Some(abort) => end(false, true).filter(|_| abort.marker_offset < offsets.end),
                None if is_still_open => None,
                None => end(true, !may_be_hidden),
            }
        };
        let mut markers: Vec<_> = neighbours.by_producer.iter().filter_map(marker).collect();

        // A gap has had no more markers than offsets, so those that it is sure to have had may rule out the rest.
        let room = (offsets.end - offsets.start) as usize;
        if markers.iter().filter(|(_, is_sure)| *is_sure).count() >= room {
            markers.retain(|(_, is_sure)| *is_sure);
        } else if let Some(header) = damaged_header.filter(|_| markers.len() > room) {
            let is_its = |marker: &Marker| marker.producer.id == header.producer_id;
            if markers.iter().any(|(marker, _)| is_its(marker)) {
                markers.retain(|(marker, _)| is_its(marker));
            }
        }
        Ok(markers.into_iter().map(|(marker, _)| marker).collect())
    })
}
