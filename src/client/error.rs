//! Why a call failed, whether waiting can help, and a broker's error codes in words.

use std::io;

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

use super::needs::denied_resource;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot connect to {address}: {source}; check the address, and that the broker is running")]
    Connect { address: String, source: io::Error },
    #[error("the connection to {address} failed: {source}")]
    Io { address: String, source: io::Error },
    /// A certificate or a login, at either end.
    #[error("cannot connect to {address}: {source}")]
    Rejected { address: String, source: io::Error },
    #[error("{address} sent {what}; check that it is a Kafka listener, and that security.protocol suits it")]
    Malformed { address: String, what: String },
    #[error("{address} serves no version of {api} that this client speaks")]
    Unsupported { address: String, api: String },
    #[error("cannot {action}: {code}{}", detail.as_ref().map(|text| format!(": {text}")).unwrap_or_default())]
    Refused { action: String, code: ResponseError, detail: Option<String> },
    #[error("{0} does not exist")]
    Absent(String),
    #[error(
        "topic {0} was deleted while it was being read; offsets in it mean nothing in a new one of that name"
    )]
    Deleted(String),
    #[error("{0}")]
    Data(String),
}

impl Error {
    /// Whether the same call may succeed later, as after a restart or an election.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Connect { .. } | Self::Io { .. } => true,
            // The broker would not read a retry until the throttle time is over, which may be minutes.
            Self::Refused { code: ResponseError::ThrottlingQuotaExceeded, .. } => false,
            Self::Refused { code, .. } => code.is_retriable(),
            _ => false,
        }
    }

    pub(super) fn refused(action: impl Into<String>, code: ResponseError, detail: Option<&str>) -> Self {
        Self::Refused { action: action.into(), code, detail: detail.map(str::to_owned) }
    }

    /// For what a new topic does not have yet. It is transient.
    pub fn not_yet(action: String) -> Self {
        Self::refused(action, ResponseError::LeaderNotAvailable, None)
    }

    pub(super) fn is_timeout(&self) -> bool {
        matches!(self, Self::Connect { source, .. } | Self::Io { source, .. } if source.kind() == io::ErrorKind::TimedOut)
    }

    /// Whether an ACL is missing.
    pub fn is_denial(&self) -> bool {
        self.code().and_then(denied_resource).is_some()
    }

    /// The broker's error code, if it answered with one.
    pub fn code(&self) -> Option<ResponseError> {
        match self {
            Self::Refused { code, .. } => Some(*code),
            _ => None,
        }
    }
}

pub(super) fn check(code: i16, message: Option<&StrBytes>, action: impl Fn() -> String) -> Result<(), Error> {
    let Some(code) = ResponseError::try_from_code(code) else { return Ok(()) };
    // A broker's message for these only repeats the name.
    let says_nothing =
        matches!(code, ResponseError::LeaderNotAvailable | ResponseError::CoordinatorNotAvailable);
    let given = message.map(|text| text.as_str()).filter(|text| !text.is_empty() && !says_nothing);
    Err(Error::refused(action(), code, given.or(explain(code))))
}

/// [`check`] for a reply, or a part of one, that has an `error_code` and an `error_message`.
macro_rules! check_reply {
    ($reply:expr, $action:expr) => {
        $crate::client::check($reply.error_code, $reply.error_message.as_ref(), $action)
    };
}
pub(super) use check_reply;

/// An explanation for the errors that come without a message, and whose name says too little.
fn explain(code: ResponseError) -> Option<&'static str> {
    Some(match code {
        ResponseError::GroupIdNotFound => "the group does not exist",
        ResponseError::NonEmptyGroup => "the group has members; stop them first",
        ResponseError::GroupSubscribedToTopic => "a member of the group reads the topic; stop it first",
        ResponseError::InconsistentGroupProtocol => {
            "the group's members use neither the range nor the roundrobin assignor"
        }
        ResponseError::InvalidSessionTimeout => {
            "session.timeout.ms is outside the broker's group.min.session.timeout.ms and its maximum"
        }
        ResponseError::LeaderNotAvailable => {
            "no broker serves the partition; `spool cluster status` says why, and what to do"
        }
        ResponseError::CoordinatorNotAvailable => {
            "no broker serves the group's partition of __consumer_offsets; find it with `spool topics \
             describe __consumer_offsets`, and bring back its broker or its directory of log.dirs"
        }
        ResponseError::NotEnoughReplicas | ResponseError::NotEnoughReplicasAfterAppend => {
            "fewer replicas are in sync than min.insync.replicas; `spool cluster status` shows which are missing"
        }
        ResponseError::MessageTooLarge => "a record is larger than the topic's max.message.bytes",
        ResponseError::UnknownTopicOrPartition => "the topic or the partition does not exist",
        ResponseError::InvalidTopicException => "the name is not legal, or the topic is internal",
        _ => return None,
    })
}

pub(super) fn leaderless(action: String) -> Error {
    Error::refused(action, ResponseError::LeaderNotAvailable, explain(ResponseError::LeaderNotAvailable))
}

pub(super) fn unanswered(action: String) -> Error {
    Error::refused(action, ResponseError::UnknownServerError, Some("the reply leaves out what was asked"))
}
