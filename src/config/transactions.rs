//! The settings of transactions.

use super::declare::settings;
use super::given::Given;

settings! {
    /// `docs/settings.md` gives the meanings.
    #[derive(Clone, Copy, Debug)]
    pub struct TransactionSettings {
        pub max_timeout_ms: i32 = given.value("transaction.max.timeout.ms").int(),
        pub id_expiration_ms: i64 = given.value("transactional.id.expiration.ms").int(),
        pub expiry_interval_ms: i64 =
            given.value("transaction.remove.expired.transaction.cleanup.interval.ms").int(),
        pub topic_partitions: i32 = given.value("transaction.state.log.num.partitions").int(),
        pub topic_replicas: usize = given.value("transaction.state.log.replication.factor").int(),
        pub topic_min_isr: i32 = given.value("transaction.state.log.min.isr").int(),
        pub is_topic_min_isr_set: bool = given.get("transaction.state.log.min.isr").is_some(),
        pub topic_segment_bytes: u64 = given.value("transaction.state.log.segment.bytes").int(),
        pub memory_bytes: usize = given.value("spool.transaction.memory.bytes").int(),
    }

    fn build(given: &Given) -> Self {}
}
