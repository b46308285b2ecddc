//! The settings of transactions.

use super::given::Given;

/// `docs/settings.md` gives the meanings.
#[derive(Clone, Copy, Debug)]
pub struct TransactionSettings {
    pub max_timeout_ms: i32,
    pub id_expiration_ms: i64,
    pub expiry_interval_ms: i64,
    pub topic_partitions: i32,
    pub topic_replicas: usize,
    pub topic_min_isr: i32,
    pub is_topic_min_isr_set: bool,
    pub topic_segment_bytes: u64,
    pub memory_bytes: usize,
}

impl TransactionSettings {
    pub(super) fn build(given: &Given) -> Self {
        Self {
            max_timeout_ms: given.value("transaction.max.timeout.ms").int(),
            id_expiration_ms: given.value("transactional.id.expiration.ms").int(),
            expiry_interval_ms: given
                .value("transaction.remove.expired.transaction.cleanup.interval.ms")
                .int(),
            topic_partitions: given.value("transaction.state.log.num.partitions").int(),
            topic_replicas: given.value("transaction.state.log.replication.factor").int(),
            topic_min_isr: given.value("transaction.state.log.min.isr").int(),
            is_topic_min_isr_set: given.get("transaction.state.log.min.isr").is_some(),
            topic_segment_bytes: given.value("transaction.state.log.segment.bytes").int(),
            memory_bytes: given.value("spool.transaction.memory.bytes").int(),
        }
    }
}
