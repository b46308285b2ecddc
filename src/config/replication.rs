//! The settings of followers and their leaders.

use super::given::Given;
use super::message::ConfigError;
use super::value::{Overrides, list_items};

/// `docs/settings.md` gives the meanings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReplicationSettings {
    pub lag_time_max_ms: i64,
    pub fetch_wait_max_ms: i32,
    pub fetch_min_bytes: i32,
    /// For one partition, and for a whole reply.
    pub fetch_max_bytes: i32,
    pub fetch_response_max_bytes: i32,
    pub fetch_backoff_ms: i64,
    pub socket_timeout_ms: i64,
    /// `None` leaves the size to the kernel.
    pub socket_receive_buffer_bytes: Option<usize>,
    /// Consumers are sent to an in-sync replica in their rack.
    pub selects_by_rack: bool,
    /// Bytes a second, for the whole broker. `i64::MAX`: no limit.
    pub leader_throttled_rate: i64,
    pub follower_throttled_rate: i64,
}

impl ReplicationSettings {
    pub(super) fn build(given: &Given) -> Result<Self, ConfigError> {
        let (fetch_wait_max_ms, lag_time_max_ms) =
            given.ordered("replica.fetch.wait.max.ms", "replica.lag.time.max.ms", 0)?;
        Ok(Self {
            lag_time_max_ms: lag_time_max_ms.into(),
            fetch_wait_max_ms,
            fetch_min_bytes: given.value("replica.fetch.min.bytes").int(),
            fetch_max_bytes: given.value("replica.fetch.max.bytes").int(),
            fetch_response_max_bytes: given.value("replica.fetch.response.max.bytes").int(),
            fetch_backoff_ms: given.value("replica.fetch.backoff.ms").int(),
            socket_timeout_ms: given.value("replica.socket.timeout.ms").int(),
            socket_receive_buffer_bytes: given.value("replica.socket.receive.buffer.bytes").unless_negative(),
            selects_by_rack: given.text("replica.selector.class").is_some(),
            leader_throttled_rate: given.value("leader.replication.throttled.rate").int(),
            follower_throttled_rate: given.value("follower.replication.throttled.rate").int(),
        })
    }
}

/// Whether a topic throttles what a broker sends of a partition as its leader, and fetches as a follower.
pub fn throttled_sides(topic: &Overrides, partition: i32, broker: i32) -> [bool; 2] {
    ["leader.replication.throttled.replicas", "follower.replication.throttled.replicas"].map(|name| {
        let is_this = |(a, b): (&str, &str)| (a.parse(), b.parse()) == (Ok(partition), Ok(broker));
        let mut items = topic.get(name).into_iter().flat_map(|text| list_items(text));
        items.any(|item| item == "*" || item.split_once(':').is_some_and(is_this))
    })
}
