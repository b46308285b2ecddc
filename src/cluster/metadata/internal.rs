//! The topics in which coordinators keep their state.

use super::Topic;
use crate::config::{MinIsr, Settings, TopicSettings};

pub const OFFSETS_TOPIC: &str = "__consumer_offsets";
pub const TRANSACTIONS_TOPIC: &str = "__transaction_state";

impl Topic {
    /// The topic's settings in force, given those of the broker.
    pub fn settings(&self, broker: &Settings) -> TopicSettings {
        let (mut settings, transactions) = (broker.topic(&self.overrides), &broker.transactions);
        // Kafka's default of 2 would stop all transactions when one of two brokers stops.
        let has_default = !transactions.is_topic_min_isr_set
            && settings.min_insync_replicas == MinIsr::Set(transactions.topic_min_isr);
        if self.name == TRANSACTIONS_TOPIC && has_default {
            settings.min_insync_replicas = MinIsr::Unset;
        }
        settings
    }
}
