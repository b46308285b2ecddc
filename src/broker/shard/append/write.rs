//! One write to a partition's log, from gathering its batches to answering their producers.
//!
//! It gets into the log, or is refused, as a whole.

use std::io;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use smallvec::SmallVec;

use super::{State, failed_earlier};
use crate::broker::catalog::Catalog;
use crate::broker::replica::{Admission, Span, Undo};
use crate::broker::reply::{Answer, ReplyTo};
use crate::broker::shard::Acks;
use crate::broker::shard::replica::{Replica, storage_error};
use crate::broker::shard::services::{Issuer, Services};
use crate::broker::shard::syncs::{Reply, Written};
use crate::broker::shard::upkeep::JobDone;
use crate::config::AppendPath;
use crate::io::{DataFile, FileOp};
use crate::protocol::batch::{BatchHeader, HEADER_LEN, NO_TIMESTAMP};
use crate::protocol::marker::{Aborted, Marker};
use crate::protocol::produce::Appended;
use crate::protocol::validate::ValidBatch;
use crate::protocol::{ApiError, ErrorCode};
use crate::storage::LogError;

/// Batches up to this size are copied together. Larger ones are written from where they arrived.
const COPY_UP_TO: usize = 8 << 10;
/// A write takes no further batch once it has this many bytes, or batches. Each large batch takes
/// two of a write's 1024 vectors.
const WRITE_BYTES: usize = 8 << 20;
const WRITE_BATCHES: usize = 500;

#[derive(Default)]
pub(super) struct Write {
    entries: Vec<(ReplyTo, Entry, Acks)>,
    /// A follower has these instead.
    copies: Vec<BatchHeader>,
    undo: Undo,
    /// The transactions that its markers abort.
    aborted: Vec<Aborted>,
    len: usize,
    records: i64,
    /// All its bytes, if they are in one buffer.
    whole: Option<Bytes>,
}

enum Entry {
    New(BatchHeader),
    /// The verdict may rest on an earlier batch of the same write, so it waits for the write too.
    Duplicate(BatchHeader),
    Refused(ApiError),
}

impl Replica {
    pub(super) fn start_write(&mut self, file: Arc<DataFile>, position: u64, services: &mut Services) {
        let now = services.now.wall_ms;
        let (mut write, buffers) = if self.following.copies.is_empty() {
            self.gather(now, &services.catalog)
        } else {
            self.gather_copies(now)
        };
        if let [only] = &buffers[..] {
            write.whole = Some(only.clone());
        }
        let len = write.len;
        self.appends.state = State::Writing(file.clone(), write);
        if len == 0 {
            return self.written(&file, buffers, Ok(()), services);
        }
        services.metrics.append_writes.add(1);
        match services.settings.append_path {
            AppendPath::Uring => {
                services.metrics.appended_uring.add(len);
                let write = FileOp::Write { file, position, buffers, synced: false };
                services.ring.start(write, Issuer::Replica(self.key));
            }
            AppendPath::Pwrite => {
                services.metrics.appended_pwrite.add(len);
                // It blocks the reactor: it is the baseline that the ring is measured against.
                let mut write = FileOp::Write { file, position, buffers, synced: false };
                let outcome = write.perform();
                self.file_op_done(write, outcome, services);
            }
        }
    }

    /// Takes the fetched batches that fit the active segment.
    fn gather_copies(&mut self, now: i64) -> (Write, SmallVec<[Bytes; 1]>) {
        let (mut write, mut end) = (Write::default(), self.log.end_offset());
        write.copies.reserve(self.following.copies.len());
        while let Some(header) = self.following.copies.pop_front_if(|header| {
            !self.log.must_roll_before(header, write.len, &self.settings, now)
                && !self.log.must_allow_gap(header, end)
        }) {
            write.len += header.size;
            write.records += i64::from(header.record_count.max(1));
            write.copies.push(header);
            end = header.next_offset();
        }
        let bytes = self.following.bytes.split_to(write.len);
        (write, smallvec::smallvec![bytes])
    }

    /// Takes batches off the queue, gives them their offsets, and lays out their bytes.
    fn gather(&mut self, now: i64, catalog: &Catalog) -> (Write, SmallVec<[Bytes; 1]>) {
        let mut queue = std::mem::take(&mut self.appends.queue);
        let copied_len =
            |batch: &ValidBatch| if batch.header.size <= COPY_UP_TO { batch.header.size } else { HEADER_LEN };
        let mut copied =
            BytesMut::with_capacity(queue.iter().take(WRITE_BATCHES).map(|(_, b, _)| copied_len(b)).sum());
        let mut write =
            Write { entries: Vec::with_capacity(queue.len().min(WRITE_BATCHES)), ..Write::default() };
        let mut buffers = SmallVec::new();
        while write.len < WRITE_BYTES
            && write.entries.len() < WRITE_BATCHES
            && let Some((_, batch, _)) = queue.front()
        {
            let base_offset = self.log.end_offset() + write.records;
            let header =
                BatchHeader { base_offset, leader_epoch: self.replication.leader_epoch(), ..batch.header };
            if self.log.must_roll_before(&header, write.len, &self.settings, now) {
                break;
            }
            let Some((reply_to, batch, acks)) = queue.pop_front() else { break };
            let mut admission = self.producers.admit(&header);
            if matches!(admission, Ok(Admission::Midway)) {
                admission = self.check_first_batch(&batch, base_offset, catalog).and(admission);
            }
            let entry = match admission {
                Err(error) => Entry::Refused(self.retriable_after_refusal(error, &batch, now)),
                Ok(Admission::Duplicate { base_offset, max_timestamp }) => {
                    Entry::Duplicate(BatchHeader { base_offset, max_timestamp, ..header })
                }
                Ok(Admission::New | Admission::Midway) => {
                    let marker = Marker::parse(&header, batch.body());
                    write.aborted.extend(self.producers.stage(&header, marker, now, &mut write.undo));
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
        self.appends.queue = queue;
        buffers.extend((!copied.is_empty()).then(|| copied.freeze()));
        (write, buffers)
    }

    pub(in crate::broker::shard) fn append_op_done(
        &mut self,
        op: FileOp,
        outcome: io::Result<usize>,
        services: &mut Services,
    ) {
        match op {
            FileOp::Write { file, buffers, .. } => self.written(&file, buffers, outcome.map(drop), services),
            // A reservation that fails only makes the writes slower.
            _ => self.appends.state = State::Idle,
        }
    }

    fn written(
        &mut self,
        file: &Arc<DataFile>,
        buffers: SmallVec<[Bytes; 1]>,
        outcome: io::Result<()>,
        services: &mut Services,
    ) {
        match outcome {
            Err(source) => self
                .abandon_write(LogError::Io { action: "write", path: file.path().into(), source }, services),
            // A sync has failed meanwhile, so what precedes this write is in doubt.
            Ok(()) if self.failed => self.refuse_write(&failed_earlier(), services),
            Ok(()) => self.take_into_log(buffers, services),
        }
    }

    fn take_write(&mut self) -> (Arc<DataFile>, Write) {
        match std::mem::replace(&mut self.appends.state, State::Idle) {
            State::Writing(file, write) => (file, write),
            _ => unreachable!("a write completes once"),
        }
    }

    fn take_into_log(&mut self, buffers: SmallVec<[Bytes; 1]>, services: &mut Services) {
        let (file, write) = self.take_write();
        let (first_offset, position) = (self.log.end_offset(), self.log.active_size());
        let now = if self.duties.is_replicated { services.steady_ms() } else { 0 };
        let new = write
            .entries
            .iter()
            .filter_map(|(_, entry, _)| if let Entry::New(header) = entry { Some(header) } else { None });
        let (mut batches, mut span) = (new.chain(&write.copies).peekable(), None::<Span>);
        if let Some(first) = batches.peek().filter(|_| self.duties.is_replicated) {
            self.log.note_recent_write(first);
        }
        // Only a follower's write, which commits nothing, has several epochs.
        for header in batches {
            self.log.record_append(header, &self.settings);
            if let Some(run) = span.take_if(|run| run.leader_epoch != header.leader_epoch) {
                self.replication.appended(run, now);
            }
            span.get_or_insert(header.into()).next_offset = header.next_offset();
        }
        let has_acks_all = write.entries.iter().any(|(_, _, acks)| *acks != Acks::Written);
        let offsets = first_offset..self.log.end_offset();
        let written = Written { offsets, records: write.records, has_acks_all, file, position, buffers };
        let is_flushed = self.sync_write(written, services);
        if write.copies.is_empty() {
            services.metrics.appended_records.add((self.log.end_offset() - first_offset) as usize);
        } else {
            self.record_copies(&write, services.now.wall_ms);
        }
        write.aborted.iter().for_each(|one| self.aborted.push(*one));
        // Readers are answered first, since the acknowledgement is off the record's own path.
        if let Some(run) = span {
            self.replication.appended(run, now);
            self.announce(write.whole.map(|bytes| (first_offset, bytes)), services);
            self.ask_for_recovery_point(services);
        }
        self.answer_appends(write.entries, is_flushed, now, services);
    }

    /// A follower's producer state takes a batch in once it is written, where a leader's has staged it.
    fn record_copies(&mut self, write: &Write, wall_ms: i64) {
        let mut bytes = write.whole.as_deref().expect("copies are in one buffer");
        for header in &write.copies {
            let marker =
                bytes.split_off(..header.size).and_then(|batch| Marker::parse(header, &batch[HEADER_LEN..]));
            self.producers.record(header, marker, wall_ms).into_iter().for_each(|one| self.aborted.push(one));
        }
        self.copied();
    }

    fn answer_appends(
        &mut self,
        entries: Vec<(ReplyTo, Entry, Acks)>,
        is_flushed: bool,
        now: i64,
        services: &mut Services,
    ) {
        let log_start_offset = self.log.start_offset();
        for (reply_to, entry, acks) in entries {
            let header = match entry {
                Entry::New(header) | Entry::Duplicate(header) => header,
                // What is missing may have gone to a later leader. librdkafka would give up for good.
                Entry::Refused(error)
                    if error.code == ErrorCode::OutOfOrderSequenceNumber
                        && self.replication.may_be_deposed(now) =>
                {
                    services
                        .replies
                        .send(reply_to, Answer::Appended(Err(ErrorCode::NotLeaderOrFollower.into())));
                    continue;
                }
                Entry::Refused(error) => {
                    services.replies.send(reply_to, Answer::Appended(Err(error)));
                    continue;
                }
            };
            let log_append_time =
                if self.settings.log_append_time { header.max_timestamp } else { NO_TIMESTAMP };
            let appended = Appended { base_offset: header.base_offset, log_append_time, log_start_offset };
            self.reply_when_synced(
                Reply { reply_to, appended, next_offset: header.next_offset(), acks },
                is_flushed,
                services,
            );
        }
    }

    fn abandon_write(&mut self, error: LogError, services: &mut Services) {
        if error.is_transient() {
            self.note_failure(&error, "writes are refused while that lasts");
        } else {
            self.fail(&error);
        }
        self.refuse_write(&storage_error(&error), services);
    }

    /// Fails the write and all behind it, and cuts its remains off the file.
    fn refuse_write(&mut self, refusal: &ApiError, services: &mut Services) {
        let (file, write) = self.take_write();
        self.producers.roll_back(write.undo);
        self.appends.refused_ms = services.now.wall_ms;
        for (reply_to, entry, _) in write.entries {
            if let Entry::New(header) = entry {
                self.producers.await_retry(&header, services.now.wall_ms);
            }
            services.replies.send(reply_to, Answer::Appended(Err(refusal.clone())));
        }
        self.refuse_unwritten(refusal, services);

        let size = self.log.active_size();
        let failure = move |file: &DataFile, source| LogError::Io {
            action: "truncate",
            path: file.path().into(),
            source,
        };
        self.prepare(services, move || {
            JobDone::Trimmed(file.file().set_len(size).map_err(|e| failure(&file, e)))
        });
    }
}
