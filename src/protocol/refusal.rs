//! Why a produced batch is refused, and which of its records are the cause.
//!
//! Clients tell an application that the other records may be sent again.

use std::collections::BTreeMap;

use super::{ApiError, ErrorCode};

/// The most records that one reply lists, besides the first of each batch. It is what librdkafka puts in a batch.
const MAX_LISTED_RECORDS: usize = 10_000;

#[derive(Debug, PartialEq, Eq)]
pub struct Refusal {
    pub error: ApiError,
    /// In order. Empty where the batch as a whole is at fault.
    pub records: Vec<BadRecord>,
}

impl From<ApiError> for Refusal {
    fn from(error: ApiError) -> Self {
        Self { error, records: Vec::new() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("record {index} has {fault}")]
pub struct BadRecord {
    pub index: i32,
    pub fault: Fault,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("offset delta {0}")]
    OffsetDelta(i32),
    #[error("no key, and the topic is compacted")]
    NoKey,
    #[error("the LogAppendTime attribute, which a producer may not set")]
    LogAppendTime,
    #[error("timestamp {timestamp}, and message.timestamp.before.max.ms allows none before {earliest}")]
    TooEarly { timestamp: i64, earliest: i64 },
    #[error("timestamp {timestamp}, and message.timestamp.after.max.ms allows none after {latest}")]
    TooLate { timestamp: i64, latest: i64 },
}

/// Gathers the bad records of one batch.
#[derive(Default)]
pub struct BadRecords {
    listed: Vec<BadRecord>,
    count: usize,
    first_bad_time: Option<BadRecord>,
}

impl BadRecords {
    #[cold]
    pub fn add(&mut self, record: BadRecord) {
        self.count += 1;
        if self.listed.len() < MAX_LISTED_RECORDS {
            self.listed.push(record);
        }
        if !matches!(record.fault, Fault::OffsetDelta(_) | Fault::NoKey) {
            self.first_bad_time.get_or_insert(record);
        }
    }

    /// As in Kafka, a bad time anywhere in the batch decides its error.
    #[inline]
    pub fn into_refusal(self) -> Option<Refusal> {
        let (code, example) = match self.first_bad_time {
            Some(record) => (ErrorCode::InvalidTimestamp, record),
            None => (ErrorCode::InvalidRecord, *self.listed.first()?),
        };
        let message = match self.count {
            1 => example.to_string(),
            count => format!("the batch has {count} bad records; {example}"),
        };
        Some(Refusal { error: ApiError::new(code, message), records: self.listed })
    }
}

/// The bad records that one reply lists, by the place of their batch in the request.
#[derive(Default)]
pub struct ListedRecords {
    by_batch: BTreeMap<usize, Vec<BadRecord>>,
    count: usize,
}

impl ListedRecords {
    /// Each batch keeps at least one, or a client would take all of its records for bad.
    pub fn add(&mut self, batch: usize, mut records: Vec<BadRecord>) {
        records.truncate(MAX_LISTED_RECORDS.saturating_sub(self.count).max(1));
        records.shrink_to_fit();
        self.count += records.len();
        if !records.is_empty() {
            self.by_batch.insert(batch, records);
        }
    }

    #[inline]
    pub fn of(&self, batch: usize) -> &[BadRecord] {
        self.by_batch.get(&batch).map_or(&[], Vec::as_slice)
    }

    pub fn count(&self) -> usize {
        self.count
    }
}
