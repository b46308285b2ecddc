//! The Kafka wire format: framing, the request guard, record batches and compression.
//!
//! Nothing here does I/O or reads a clock, and no input makes it panic or allocate without a bound.
//! Produce, the Fetch reply and a follower's side of Fetch are coded by hand because they are the data
//! path. Every other request goes through the `kafka-protocol` crate, after [`guard`] has checked its shape.

pub mod api_versions;
pub mod apis;
pub mod batch;
pub mod compression;
pub mod contents;
pub mod errors;
pub mod extension;
pub mod features;
pub mod fetch;
pub mod frame;
pub mod guard;
pub mod hint;
pub mod marker;
pub mod produce;
pub mod produced;
pub mod provenance;
pub mod recompress;
pub mod records;
pub mod refusal;
pub mod replica_fetch;
pub mod steps;
pub mod throttle;
pub mod validate;
pub mod wire;

use std::borrow::Cow;

/// One of Kafka's error codes.
pub use kafka_protocol::ResponseError as ErrorCode;

/// An error as a client is told it.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(from = "(i16, Option<String>)", into = "(i16, Option<String>)")]
pub struct ApiError {
    pub code: ErrorCode,
    pub message: Option<Cow<'static, str>>,
}

impl ApiError {
    pub fn new(code: ErrorCode, message: impl Into<Cow<'static, str>>) -> Self {
        Self { code, message: Some(message.into()) }
    }
}

impl From<ErrorCode> for ApiError {
    fn from(code: ErrorCode) -> Self {
        Self { code, message: None }
    }
}

impl From<(i16, Option<String>)> for ApiError {
    fn from((code, message): (i16, Option<String>)) -> Self {
        Self {
            code: ErrorCode::try_from_code(code).unwrap_or(ErrorCode::UnknownServerError),
            message: message.map(Cow::Owned),
        }
    }
}

impl From<ApiError> for (i16, Option<String>) {
    fn from(error: ApiError) -> Self {
        (error.code.code(), error.message.map(Cow::into_owned))
    }
}

/// Shortens a client's text for use in a message, which must fit the protocol's 16-bit lengths.
pub fn excerpt(text: &str, most_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(most_bytes)]
}

/// Whether a character in a client's text could end a line, control a terminal, or reorder the text around it.
pub fn is_unprintable(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// The same seeded run on every machine.
#[cfg(test)]
pub fn seeded_cases(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(9092),
        failure_persistence: None,
        ..Default::default()
    }
}

/// SplitMix64, for simulations.
#[cfg(test)]
pub struct Random(pub u64);

#[cfg(test)]
impl Random {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        ((z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb) >> 33) as usize % bound
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }
}
