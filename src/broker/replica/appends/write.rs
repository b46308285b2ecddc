//! One write to a partition's log, from gathering its batches to their results.
//!
//! It gets into the log, or is refused, as a whole.

use std::ops::Range;

use bytes::{Bytes, BytesMut};
use smallvec::SmallVec;

use super::fetched::Fetched;
use super::{AppendContext, Queue, first_batch};

use crate::broker::replica::request::Acks;
use crate::broker::replica::rules::{Admission, Span, Undo};
use crate::broker::reply::{Answer, ReplyTo};
use crate::protocol::ApiError;
use crate::protocol::batch::{BatchHeader, HEADER_LEN};
use crate::protocol::marker::{Aborted, Marker};
use crate::protocol::validate::ValidBatch;

/// Batches up to this size are copied together. Larger ones are written from where they arrived.
const COPY_UP_TO: usize = 8 << 10;
/// A write takes no further batch once it has this many bytes, or batches. Each large batch takes
/// two of a write's 1024 vectors.
const WRITE_BYTES: usize = 8 << 20;
const WRITE_BATCHES: usize = 500;

type Buffers = SmallVec<[Bytes; 1]>;

/// Where a producer's batch is in the log, or why it is not. A duplicate has the place of the original.
pub type Outcome = (ReplyTo, Result<BatchHeader, ApiError>, Acks);

/// A write that is in the log, and has yet to be synced, replicated and answered.
pub struct Written {
    pub offsets: Range<i64>,
    /// Where it begins in the active segment.
    pub position: u64,
    pub records: i64,
    pub is_fetched: bool,
    pub has_acks_all: bool,
    /// Its batches of the last leader epoch. Replication has yet to hear of them: it would commit them at once, and
    /// they may have to be synced first.
    pub span: Option<Span>,
}

#[derive(Default)]
pub struct Write {
    entries: Vec<(ReplyTo, Entry, Acks)>,
    /// A follower has these instead.
    fetched: Vec<BatchHeader>,
    undo: Undo,
    /// The transactions that its markers abort.
    aborted: Vec<Aborted>,
    len: usize,
    records: i64,
}

enum Entry {
    New(BatchHeader),
    /// The verdict may rest on an earlier batch of the same write, so it waits for the write too.
    Duplicate(BatchHeader),
    Refused(ApiError),
}

impl Write {
    /// Takes the fetched batches that fit the active segment.
    pub(super) fn of_fetched(fetched: &mut Fetched, cx: &AppendContext) -> (Self, Buffers) {
        let (log, now) = (&*cx.log, cx.broker.clock.wall_ms());
        let (fetched, bytes) = fetched.take(|header, len, last| {
            !log.must_roll_before(header, len, cx.settings, now)
                && !log.must_allow_gap(header, last.map_or(log.end_offset(), BatchHeader::next_offset))
        });
        let records = fetched.iter().map(|header| i64::from(header.record_count.max(1))).sum();
        (Self { fetched, len: bytes.len(), records, ..Self::default() }, smallvec::smallvec![bytes])
    }

    /// Takes batches off the queue, gives them their offsets, and lays out their bytes.
    pub(super) fn of_queued(queue: &mut Queue, refused_ms: i64, cx: &mut AppendContext) -> (Self, Buffers) {
        let (now, leader_epoch) = (cx.broker.clock.wall_ms(), cx.replication.leader_epoch());
        let copied_len =
            |batch: &ValidBatch| if batch.header.size <= COPY_UP_TO { batch.header.size } else { HEADER_LEN };
        let mut copied =
            BytesMut::with_capacity(queue.iter().take(WRITE_BATCHES).map(|(_, b, _)| copied_len(b)).sum());
        let mut write =
            Self { entries: Vec::with_capacity(queue.len().min(WRITE_BATCHES)), ..Self::default() };
        let mut buffers = Buffers::new();
        while write.len < WRITE_BYTES
            && write.entries.len() < WRITE_BATCHES
            && let Some((_, batch, _)) = queue.front()
        {
            let base_offset = cx.log.end_offset() + write.records;
            let header = BatchHeader { base_offset, leader_epoch, ..batch.header };
            if cx.log.must_roll_before(&header, write.len, cx.settings, now) {
                break;
            }
            let Some((reply_to, batch, acks)) = queue.pop_front() else { break };
            let mut admission = cx.producers.admit(&header);
            if matches!(admission, Ok(Admission::Midway)) {
                admission = first_batch::check(&batch, base_offset, cx).and(admission);
            }
            let entry = match admission {
                Err(error) => {
                    Entry::Refused(first_batch::retriable_after_refusal(error, &batch, refused_ms, cx))
                }
                Ok(Admission::Duplicate { base_offset, max_timestamp }) => {
                    Entry::Duplicate(BatchHeader { base_offset, max_timestamp, ..header })
                }
                Ok(Admission::New | Admission::Midway) => {
                    let marker = Marker::parse(&header, batch.body());
                    write.aborted.extend(cx.producers.stage(&header, marker, now, &mut write.undo));
                    write.len += header.size;
                    write.records += i64::from(header.record_count);
                    copied.extend_from_slice(&header.encode());
                    if header.size <= COPY_UP_TO {
                        copied.extend_from_slice(batch.body());
                    } else {
                        buffers.extend([copied.split().freeze(), batch.into_body()]);
                    }
                    Entry::New(header)
                }
            };
            write.entries.push((reply_to, entry, acks));
        }
        if queue.is_empty() && queue.capacity() > 64 {
            queue.shrink_to(0);
        }
        if !copied.is_empty() {
            buffers.push(copied.freeze());
        }

        (write, buffers)
    }

    /// Tells the log and the producer state of its batches, which are now in the file.
    #[inline]
    pub fn complete(
        self,
        buffers: &[Bytes],
        cx: &mut AppendContext,
    ) -> (Written, impl Iterator<Item = Outcome> + use<>) {
        let (first_offset, position) = (cx.log.end_offset(), cx.log.active_size());
        let span = self.add_to_log(cx);
        // A follower's producer state takes a batch in once it is written, where a leader's has staged it.
        let mut bytes = buffers.first().map_or(&[][..], |first| &first[..]);
        for header in &self.fetched {
            let batch = bytes.split_off(..header.size).expect("fetched batches are in one buffer");
            let marker = Marker::parse(header, &batch[HEADER_LEN..]);
            cx.aborts.extend(cx.producers.record(header, marker, cx.broker.clock.wall_ms()));
        }
        cx.aborts.extend(self.aborted);
        let written = Written {
            offsets: first_offset..cx.log.end_offset(),
            position,
            records: self.records,
            is_fetched: !self.fetched.is_empty(),
            has_acks_all: self.entries.iter().any(|(_, _, acks)| *acks != Acks::Written),
            span,
        };
        let outcomes = self.entries.into_iter().map(|(reply_to, entry, acks)| match entry {
            Entry::New(header) | Entry::Duplicate(header) => (reply_to, Ok(header), acks),
            Entry::Refused(error) => (reply_to, Err(error), acks),
        });
        (written, outcomes)
    }

    /// Returns [`Written::span`].
    #[inline]
    fn add_to_log(&self, cx: &mut AppendContext) -> Option<Span> {
        let new = self.entries.iter().filter_map(|(_, entry, _)| match entry {
            Entry::New(header) => Some(header),
            _ => None,
        });
        let (mut batches, mut span) = (new.chain(&self.fetched).peekable(), None::<Span>);
        if let Some(first) = batches.peek().filter(|_| cx.assignment.is_replicated) {
            cx.log.note_recent_write(first);
        }
        // Only a follower's write, which commits nothing, has several epochs.
        for header in batches {
            cx.log.record_append(header, cx.settings);
            if let Some(run) = span.take_if(|run| run.leader_epoch != header.leader_epoch) {
                cx.replication.appended(run, cx.broker.clock.steady_ms());
            }
            span.get_or_insert(header.into()).next_offset = header.next_offset();
        }
        span
    }

    pub(super) fn refuse(self, error: &ApiError, cx: &mut AppendContext) {
        cx.producers.roll_back(self.undo);
        for (reply_to, entry, _) in self.entries {
            if let Entry::New(header) = entry {
                cx.producers.await_retry(&header, cx.broker.clock.wall_ms());
            }
            cx.replies.send(reply_to, Answer::Appended(Err(error.clone())));
        }
    }
}
