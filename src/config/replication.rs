//! The settings of followers and their leaders.

use super::declare::settings;
use super::given::Given;
use super::message::ConfigError;
use super::value::{Overrides, list_items};

settings! {
    /// `docs/settings.md` gives the meanings.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct ReplicationSettings {
        pub lag_time_max_ms: i64 = lag_time_max_ms.into(),
        pub fetch_wait_max_ms: i32,
        pub fetch_min_bytes: i32 = given.value("replica.fetch.min.bytes").int(),
        /// For one partition, and for a whole reply.
        pub fetch_max_bytes: i32 = given.value("replica.fetch.max.bytes").int(),
        pub fetch_response_max_bytes: i32 = given.value("replica.fetch.response.max.bytes").int(),
        pub fetch_backoff_ms: i64 = given.value("replica.fetch.backoff.ms").int(),
        pub socket_timeout_ms: i64 = given.value("replica.socket.timeout.ms").int(),
        /// `None` leaves the size to the kernel.
        pub socket_receive_buffer_bytes: Option<usize> =
            given.value("replica.socket.receive.buffer.bytes").unless_negative(),
        /// Consumers are sent to an in-sync replica in their rack.
        pub selects_by_rack: bool = given.text("replica.selector.class").is_some(),
        /// Bytes a second, for the whole broker. `i64::MAX`: no limit.
        pub leader_throttled_rate: i64 = given.value("leader.replication.throttled.rate").int(),
        pub follower_throttled_rate: i64 = given.value("follower.replication.throttled.rate").int(),
    }

    fn build(given: &Given) -> Result<Self, ConfigError> {
        let (fetch_wait_max_ms, lag_time_max_ms) =
            given.ordered("replica.fetch.wait.max.ms", "replica.lag.time.max.ms", 0)?;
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
