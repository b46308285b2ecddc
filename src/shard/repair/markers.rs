//! Ends the transactions whose markers may have been among records that are given up.
//!
//! Without its marker, such a transaction would become part of its producer's next, and share the outcome of that.

use super::job::MarkersFor;
use crate::partition::ProducerOutline;
use crate::protocol::marker::Marker;
use crate::shard::replica::Replica;
use crate::shard::stored::Recovering;

/// More than any partition has open at once.
const MOST_ABORTED: usize = 100_000;

impl Replica {
    /// A transaction whose outcome the replica's state lacks is aborted.
    pub(super) fn markers_job(&self) -> Box<MarkersFor> {
        let (replay, dir) = (self.log.replay_job(), self.log.dir().to_owned());
        let state = (!self.log.is_state_partial()).then(|| (self.producers.outlines(), self.aborted.clone()));
        Box::new(move |offsets| {
            let mut before = Recovering::new();
            replay(offsets.start, &mut before)?;
            let known = state.as_ref().map(|(producers, aborted)| {
                aborted.window_job(&dir, offsets.start, offsets.end, MOST_ABORTED)()
                    .map(|window| (producers, window.aborted))
            });
            let known = known.transpose()?;
            let marker = |open: &ProducerOutline| {
                let (producer, first_offset) = (open.producer, open.open_from?);
                let end = |commits| {
                    Some(Marker { producer, commits, coordinator_epoch: open.coordinator_epoch.max(0) })
                };
                let Some((producers, aborted)) = &known else { return end(false) };
                match aborted
                    .iter()
                    .find(|one| one.producer_id == producer.id && one.first_offset <= first_offset)
                {
                    Some(one) => end(false).filter(|_| one.marker_offset < offsets.end),
                    None if producers.iter().any(|now| {
                        now.producer.id == producer.id
                            && now.open_from.is_some_and(|from| from <= first_offset)
                    }) =>
                    {
                        None
                    }
                    // Wherever its marker was, one more does no harm.
                    None => end(true),
                }
            };
            let mut markers: Vec<_> = before.derived.producers.outlines().iter().filter_map(marker).collect();
            // There may be fewer offsets than markers.
            markers.sort_by_key(|marker| marker.commits);
            Ok(markers)
        })
    }
}
