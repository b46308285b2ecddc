//! What compaction does to one batch. It does no I/O.
//!
//! A batch keeps its first and last offset and its producer, so each record keeps its offset and its
//! sequence number. A record's bytes are copied, and only its timestamp's delta is ever coded anew.

use super::key_map::KeyMap;
use super::outcomes::Outcomes;
use super::plan::Plan;
use crate::protocol::batch::{BatchHeader, HEADER_LEN, NO_TIMESTAMP};
use crate::protocol::compression::{self, Codec, ExpandError, MAX_STORED_EXPANDED_BYTES};
use crate::protocol::recompress;
use crate::protocol::records::{Record, RecordError, Source, write_signed};
use crate::protocol::wire::Malformed;

pub enum Verdict<'a> {
    Unchanged,
    /// No record is left.
    Removed,
    /// The new header, and the bytes after it.
    Rewritten(BatchHeader, &'a [u8]),
}

pub struct Filter {
    keys: KeyMap,
    pub outcomes: Outcomes,
    /// Earlier passes have been through all before this.
    clean_to: i64,
    /// Nothing is known of the records from this offset on, so they stay as they are.
    pub mapped_to: i64,
    /// A delete horizon up to this has passed.
    expired_by: Option<i64>,
    /// The delete horizon for tombstones that have none yet.
    new_horizon: i64,
    plain: Vec<u8>,
    kept: Vec<u8>,
    packed: Vec<u8>,
}

/// A record with its offset and all its bytes.
type Entry<'a> = (i64, Record<&'a [u8]>, &'a [u8]);

impl Filter {
    pub fn new(keys: KeyMap, outcomes: Outcomes, mapped_to: i64, plan: &Plan) -> Self {
        // The largest value stands for no horizon.
        let new_horizon = plan.now.saturating_add(plan.settings.delete_retention_ms).min(i64::MAX - 1);
        Self {
            keys,
            outcomes,
            clean_to: mapped_to,
            mapped_to,
            expired_by: (!plan.keeps_tombstones).then_some(plan.now),
            new_horizon,
            plain: Vec::new(),
            kept: Vec::new(),
            packed: Vec::new(),
        }
    }

    /// Maps the batch's keys from `mapped_to` on. Returns false once the map is full.
    pub fn map(&mut self, header: &BatchHeader, body: &[u8]) -> Result<bool, RecordError> {
        if header.next_offset() <= self.mapped_to {
            return Ok(true);
        }
        if header.base_offset >= self.outcomes.known_to {
            return Ok(false);
        }
        if header.is_control() || self.outcomes.is_aborted(header) {
            self.mapped_to = header.next_offset();
            return Ok(true);
        }
        for entry in entries(header, expand(header, body, &mut self.plain)?.1) {
            let (offset, record, _) = entry?;
            if offset >= self.mapped_to && record.key.is_some_and(|key| !self.keys.put(key, offset)) {
                self.mapped_to = offset;
                return Ok(false);
            }
        }
        self.mapped_to = header.next_offset();
        Ok(true)
    }

    pub fn apply(&mut self, header: &BatchHeader, body: &[u8]) -> Result<Verdict<'_>, RecordError> {
        if header.record_count == 0 {
            return Ok(Verdict::Removed);
        }
        if header.base_offset >= self.mapped_to {
            return Ok(Verdict::Unchanged);
        }
        // A horizon in the dirty part is another replica's. Readers of this one may only now be getting what it deletes.
        let horizon = header.delete_horizon().filter(|_| header.next_offset() <= self.clean_to);
        let expired = horizon.is_some_and(|horizon| Some(horizon) <= self.expired_by);
        // A marker is a tombstone once its transaction has no records, and no reader is told of its abort.
        if header.is_control() && self.outcomes.end(header) {
            return Ok(Verdict::Unchanged);
        }
        if header.is_control() && expired || !header.is_control() && self.outcomes.is_aborted(header) {
            return Ok(Verdict::Removed);
        }
        let (codec, plain) = expand(header, body, &mut self.plain)?;
        let mut new = BatchHeader { record_count: 0, max_timestamp: NO_TIMESTAMP, ..*header };
        let mut has_tombstones = false;
        self.kept.clear();
        for entry in entries(header, plain) {
            let (offset, record, bytes) = entry?;
            let is_live = |key| !self.keys.supersedes(key, offset) && (record.value.is_some() || !expired);
            if offset >= self.mapped_to || header.is_control() || record.key.is_some_and(is_live) {
                self.kept.extend_from_slice(bytes);
                has_tombstones |= record.value.is_none() || header.is_control();
                new.record_count += 1;
                new.max_timestamp = new.max_timestamp.max(header.record_timestamp(record.timestamp_delta));
            }
        }
        if new.record_count == 0 {
            return Ok(Verdict::Removed);
        }
        if !header.is_control() {
            self.outcomes.keep(header);
        }
        if !has_tombstones {
            new.clear_delete_horizon();
        } else if horizon.is_none() && header.next_offset() <= self.mapped_to {
            // The horizon takes the place of the base timestamp, from which the records' times count.
            new.set_delete_horizon(self.new_horizon);
            let shift = header.base_timestamp.wrapping_sub(self.new_horizon);
            shift_timestamps(&self.kept, shift, &mut self.packed)?;
            std::mem::swap(&mut self.kept, &mut self.packed);
        }
        if (new.record_count, new.delete_horizon()) == (header.record_count, header.delete_horizon()) {
            return Ok(Verdict::Unchanged);
        }
        let mut body = &self.kept;
        if codec != Codec::None {
            self.packed.clear();
            recompress::pack(codec, None, &self.kept[..], &mut self.packed, usize::MAX)
                .map_err(ExpandError::from)?;
            body = &self.packed;
        }
        new.size = HEADER_LEN + body.len();
        new.crc = new.checksum(body);
        Ok(Verdict::Rewritten(new, body))
    }
}

fn expand<'a>(
    header: &BatchHeader,
    body: &'a [u8],
    plain: &'a mut Vec<u8>,
) -> Result<(Codec, &'a [u8]), RecordError> {
    let codec = header.codec().ok_or(Malformed("the batch names an unknown compression codec"))?;
    if codec == Codec::None {
        return Ok((codec, body));
    }
    compression::decompress(codec, body, plain, MAX_STORED_EXPANDED_BYTES)?;
    Ok((codec, plain))
}

fn entries<'a>(
    header: &BatchHeader,
    mut plain: &'a [u8],
) -> impl Iterator<Item = Result<Entry<'a>, Malformed>> {
    (1..=header.record_count).map(move |number| {
        let from = plain;
        let record = plain.record()?;
        if !(0..=header.last_offset_delta).contains(&record.offset_delta) {
            return Err(Malformed("its offset is outside its batch"));
        }
        if number == header.record_count && !plain.is_empty() {
            return Err(Malformed("the batch holds more than its count of records"));
        }
        Ok((header.base_offset + i64::from(record.offset_delta), record, &from[..from.len() - plain.len()]))
    })
}

/// Replaces the contents of `out` with `records`, each with `shift` added to its timestamp's delta.
fn shift_timestamps(mut records: &[u8], shift: i64, out: &mut Vec<u8>) -> Result<(), Malformed> {
    let mut head = Vec::new();
    out.clear();
    while !records.is_empty() {
        let length = records.varint()?;
        let mut record = records.field(length as usize)?;
        head.clear();
        head.push(record.byte()?);
        write_signed(&mut head, record.varlong()?.wrapping_add(shift));
        write_signed(out, (head.len() + record.len()) as i64);
        out.extend_from_slice(&head);
        out.extend_from_slice(record);
    }
    Ok(())
}
