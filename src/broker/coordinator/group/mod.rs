//! The group coordinator: the consumer groups of one partition of `__consumer_offsets`, and their offsets.

mod classic;
mod consumer;
mod coordinator;
mod describe;
mod embedded;
mod instances;
mod migration;
mod offsets;
mod outline;
mod pending;
#[cfg(test)]
mod rebalance_tests;
mod record;
mod request;
mod rewind;
mod step;

pub use consumer::compile_pattern;
pub use coordinator::Coordinator;
pub use request::{Reply, Request};
pub use step::Caller;

use super::state_machine::{self, Environment, Waiter};

type Effects = state_machine::Effects<Reply>;

/// The most members of one group, whatever the settings say. Some steps visit them all.
const MAX_MEMBERS: usize = 10_000;
/// A group of this size gets no larger, which also bounds the batch that deletes it.
const MAX_GROUP_BYTES: usize = 64 << 20;
/// The most that one request may add: a member's subscription, a leader's assignments, or offsets.
const MAX_CHANGE_BYTES: usize = 16 << 20;

/// Whether a coordinator could load this record.
pub fn check_record(key: &[u8], value: Option<&[u8]>) -> Result<(), crate::protocol::wire::Malformed> {
    record::decode(key, value).map(drop)
}

fn text(text: &str) -> kafka_protocol::protocol::StrBytes {
    text.to_owned().into()
}

/// A copy, since a request's strings keep its whole frame in memory.
fn owned(text: &Option<kafka_protocol::protocol::StrBytes>) -> Option<String> {
    text.as_deref().map(str::to_owned)
}

fn code_of<T>(outcome: &Result<T, crate::protocol::ErrorCode>) -> i16 {
    outcome.as_ref().err().map_or(0, |error| error.code())
}
