//! Encodes a task's reply, on its core or on a worker, and counts the errors in it.

use std::ops::Deref;
use std::sync::Arc;

use kafka_protocol::protocol::Encodable;

use super::Task;
use crate::broker::reply::{Encoded, encode_reply};
use crate::metrics::ShardMetrics;
use crate::protocol::errors::ErrorCodes;
use crate::protocol::frame::RequestHeader;

pub(super) struct Encoder {
    header: RequestHeader,
    metrics: Arc<ShardMetrics>,
}

impl Task {
    pub(super) fn encoder(&self) -> Encoder {
        let metrics = self.context.broker.shared.metrics.shards[self.context.shard.index()].clone();
        Encoder { header: self.header, metrics }
    }

    /// Makes and encodes a reply that is too much work for a reactor.
    pub(super) async fn encode_on_worker<R: Encodable + ErrorCodes>(
        &self,
        make: impl FnOnce() -> R + Send + 'static,
    ) -> Encoded {
        let encoder = self.encoder();
        self.context.compute(move || encoder.encode_reply(&make())).await
    }
}

impl Encoder {
    pub fn encode_reply(&self, reply: &(impl Encodable + ErrorCodes)) -> Encoded {
        encode_reply(reply, self.header, &self.metrics)
    }

    /// For a reply that is encoded piece by piece.
    pub fn note_error(&self, code: i16) {
        self.metrics.by_api.note_error(self.header.api.key, code);
    }
}

impl Deref for Encoder {
    type Target = RequestHeader;

    fn deref(&self) -> &RequestHeader {
        &self.header
    }
}
