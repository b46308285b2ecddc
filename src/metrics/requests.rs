//! How long each kind of request took, and the errors in its replies. A kind takes memory, and has series,
//! from its first request on.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::histogram::{Durations, Histogram};
use super::{Exposition, Metrics, seconds};
use crate::protocol::ErrorCode;
use crate::protocol::apis::ApiKey;

/// Above all of Kafka's API keys and error codes.
const KINDS: usize = 128;
const CODES: usize = 192;

/// An API, except that followers' fetches are apart from consumers'.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestKind(u8);

impl RequestKind {
    pub const FOLLOWER_FETCH: Self = Self(KINDS as u8 - 1);

    /// `frame` is a request without its size prefix. The result is valid only if the broker serves that API.
    #[inline]
    pub fn of_frame(frame: &[u8]) -> Self {
        Self(frame.get(1).copied().unwrap_or(0))
    }

    fn name(self) -> String {
        ApiKey::try_from(i16::from(self.0)).map_or("FollowerFetch".into(), |key| format!("{key:?}"))
    }
}

impl From<ApiKey> for RequestKind {
    fn from(key: ApiKey) -> Self {
        Self(key as u8)
    }
}

struct Tally {
    durations: Histogram,
    /// By code. The first stands for -1, and for any that is too high.
    errors: [AtomicU64; CODES],
}

/// One shard's durations and errors, by kind of request.
pub struct Requests([OnceLock<Box<Tally>>; KINDS]);

impl Default for Requests {
    fn default() -> Self {
        Self(std::array::from_fn(|_| OnceLock::new()))
    }
}

impl Requests {
    #[inline]
    fn of(&self, kind: RequestKind) -> &Tally {
        let new = || Tally { durations: Histogram::default(), errors: [const { AtomicU64::new(0) }; CODES] };
        self.0[usize::from(kind.0) % KINDS].get_or_init(|| Box::new(new()))
    }

    /// Only for the shard's own thread.
    #[inline]
    pub(super) fn answered(&self, kind: RequestKind, ns: u64) {
        self.of(kind).durations.record(ns);
    }

    /// Counts a code in a reply, unless it is 0. Workers that make a shard's replies may call it too.
    #[inline]
    pub fn note_error(&self, kind: impl Into<RequestKind>, code: i16) {
        if code != 0 {
            let errors = &self.of(kind.into()).errors;
            errors.get(code as usize).unwrap_or(&errors[0]).fetch_add(1, Relaxed);
        }
    }
}

/// One kind of request, over all shards.
pub struct RequestTotals {
    pub api: String,
    pub durations: Durations,
    /// By Kafka's name for the error.
    pub errors: BTreeMap<String, u64>,
}

impl Metrics {
    pub fn request_totals(&self) -> Vec<RequestTotals> {
        let of_kind = |kind: usize| {
            let mut tallies = self.shards.iter().filter_map(|shard| shard.by_api.0[kind].get()).peekable();
            tallies.peek()?;
            let (mut durations, mut errors) = (Durations::default(), BTreeMap::new());
            for tally in tallies {
                durations.add(&tally.durations);
                let counts = (0..).zip(&tally.errors).map(|(code, count)| (code, count.load(Relaxed)));
                for (code, count) in counts.filter(|(_, count)| *count > 0) {
                    *errors.entry(error_name(code)).or_default() += count;
                }
            }
            Some(RequestTotals { api: RequestKind(kind as u8).name(), durations, errors })
        };
        (0..KINDS).filter_map(of_kind).collect()
    }

    pub(super) fn render_requests(&self, out: &mut Exposition) {
        let (totals, name) = (self.request_totals(), "spool_request_duration_seconds");
        out.histogram(name, "From the start of a request until its reply is ready to send.");
        for RequestTotals { api, durations, .. } in &totals {
            let mut so_far = 0;
            for (bound, count) in Durations::bounds_us().zip(durations.buckets) {
                so_far += count;
                if bound >= 8 && bound.is_power_of_two() {
                    out.part("_bucket", &[("api", api), ("le", &seconds(bound * 1000))], so_far);
                }
            }
            let count: u64 = durations.buckets.iter().sum();
            out.part("_bucket", &[("api", api), ("le", &"+Inf")], count);
            out.part("_sum", &[("api", api)], seconds(durations.sum_ns));
            out.part("_count", &[("api", api)], count);
        }
        out.family("spool_request_errors_total", "Error codes in replies.");
        for RequestTotals { api, errors, .. } in &totals {
            errors.iter().for_each(|(error, count)| out.sample(&[("api", api), ("error", error)], count));
        }
    }
}

/// As in Kafka's metrics and logs: `NOT_LEADER_OR_FOLLOWER`.
fn error_name(code: i16) -> String {
    let error = ErrorCode::try_from_code(code).filter(|error| !matches!(error, ErrorCode::Unknown(_)));
    let mut name = String::new();
    for letter in format!("{:?}", error.unwrap_or(ErrorCode::UnknownServerError)).chars() {
        if letter.is_uppercase() && !name.is_empty() {
            name.push('_');
        }
        name.push(letter.to_ascii_uppercase());
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::apis::SERVED;

    #[test]
    fn every_api_has_a_kind_of_its_own() {
        for api in SERVED {
            let kind = RequestKind::of_frame(&(api.key as i16).to_be_bytes());
            assert!(kind == api.key.into() && kind.0 < RequestKind::FOLLOWER_FETCH.0);
            assert_eq!(kind.name(), format!("{:?}", api.key));
        }
        assert_eq!(RequestKind::FOLLOWER_FETCH.name(), "FollowerFetch");
    }

    #[test]
    fn errors_are_summed_over_shards_under_the_names_that_kafka_gives_them() {
        let metrics = Metrics::new(2);
        for (shard, code) in [(0, 6), (1, 6), (0, 0), (1, -1), (1, i16::MAX), (0, 56)] {
            metrics.shards[shard].by_api.note_error(ApiKey::Produce, code);
        }
        let [totals] = &metrics.request_totals()[..] else { panic!("one API has been used") };
        let expected =
            [("KAFKA_STORAGE_ERROR", 1), ("NOT_LEADER_OR_FOLLOWER", 2), ("UNKNOWN_SERVER_ERROR", 2)];
        assert_eq!(totals.errors, expected.map(|(name, count)| (name.to_owned(), count)).into());
    }
}
