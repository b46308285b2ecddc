//! When a question to a coordinator, or a marker for a partition, is sent again.

use crate::protocol::ErrorCode::{self, *};

/// How long a question is asked again before the producer is told to.
const QUESTION_MS: i64 = 1000;
const MAX_PAUSE_MS: i64 = 250;

#[derive(Clone, Copy, Debug)]
pub enum Delivery {
    Question,
    Marker,
}

impl Delivery {
    /// The pause before the next try, or `None` if the error is the last word.
    pub fn pause_after(self, code: ErrorCode, failing_for_ms: i64) -> Option<i64> {
        let is_final = match self {
            // A later epoch has written there, so no transaction of this one is open.
            Self::Marker => code == InvalidProducerEpoch,
            Self::Question => {
                failing_for_ms >= QUESTION_MS
                    || matches!(
                        code,
                        ProducerFenced | TransactionAbortable | InvalidProducerIdMapping | InvalidRequest
                    )
            }
        };
        (!is_final).then(|| (failing_for_ms / 4).clamp(1, MAX_PAUSE_MS))
    }
}
