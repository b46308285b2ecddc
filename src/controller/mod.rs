//! Decides changes to the metadata: a request and an image go in, records and an answer come out.
//!
//! The answer may be given only once the records are committed.

mod partitions;
mod settings;
mod topics;

use std::ops::Range;
use std::sync::Arc;

pub use partitions::Growth;
pub use settings::{Alteration, Resource};
pub use topics::{NewTopic, OFFSETS_TOPIC, TopicSelector, check_topic_name, is_internal_topic};

use crate::config::Settings;
use crate::metadata::{Image, Record};

/// Producer ids are reserved this many at a time, so that few requests wait for the disk.
const PRODUCER_ID_BLOCK: i64 = 1000;

pub struct Controller {
    settings: Arc<Settings>,
    /// Reserved ids that have not been handed out.
    producer_ids: Range<i64>,
}

impl Controller {
    /// Make a new one whenever records have failed to commit.
    pub fn new(settings: Arc<Settings>) -> Self {
        Self { settings, producer_ids: 0..0 }
    }

    /// An id that no producer has had.
    pub fn next_producer_id(&mut self, image: &Image) -> (Vec<Record>, i64) {
        if let Some(id) = self.producer_ids.next() {
            return (Vec::new(), id);
        }
        let epoch = image.next_broker_epoch();
        self.producer_ids = epoch * PRODUCER_ID_BLOCK + 1..(epoch + 1) * PRODUCER_ID_BLOCK;
        (
            vec![Record::Cluster { id: image.cluster_id(), next_broker_epoch: epoch + 1 }],
            epoch * PRODUCER_ID_BLOCK,
        )
    }
}
