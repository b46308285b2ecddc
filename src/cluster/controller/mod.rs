//! Decides changes to the metadata: a request and an image go in, records and an answer come out.
//!
//! The answer may be given only once the records are committed, and the next decision needs the image
//! that has them.

mod access;
mod brokers;
mod elections;
mod mutations;
mod partition_change;
mod partitions;
mod placement;
mod reassignment;
mod settings;
#[cfg(test)]
mod tests;
mod topics;
mod verification;

use std::borrow::Cow;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use access::{MAX_ENTRIES, QuotaChange, UserChange};
pub use brokers::RegistrationRequest;
pub use mutations::{Admission, MutatingClient};
pub use partitions::NewPartitions;
pub use reassignment::Move;
pub use settings::{Alteration, Resource, check_group_name};
pub use topics::{
    COORDINATOR_TOPICS, DEFAULT_REPLICAS, NewTopic, TopicSelector, TopicSummary, check_topic_name,
    is_internal_topic,
};
pub use verification::{Outage, OutageCause};

use crate::cluster::metadata::{Image, Record};
pub use crate::cluster::metadata::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use crate::config::{Level, Settings};
use crate::protocol::{ApiError, ErrorCode};
use crate::security::Acl;
use mutations::TokenBuckets;
use verification::ReportedLogs;

/// What an admin client asks for. Each item of a list gets an answer of its own, and must differ from the others.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    CreateTopics(Vec<NewTopic>),
    CreatePartitions(Vec<NewPartitions>),
    DeleteTopics(Vec<TopicSelector>),
    AlterSettings(Vec<Alteration>),
    ElectLeaders {
        unclean: bool,
        partitions: Vec<(String, i32)>,
    },
    /// `keep` is the broker whose log a partition without a leader goes on from. Without it, the best.
    AcceptLoss {
        partitions: Vec<(String, i32)>,
        keep: Option<i32>,
        /// Damaged records go even if a replica outside the ISR may have them.
        in_sync_only: bool,
    },
    Reassign {
        moves: Vec<Move>,
        may_change_factor: bool,
    },
    Unregister(i32),
    CreateAcls(Vec<Acl>),
    DeleteAcls(Vec<Acl>),
    AlterUsers(Vec<UserChange>),
    AlterQuotas(Vec<QuotaChange>),
}

impl Change {
    /// The lowest feature level at which every controller understands the change.
    pub fn level(&self) -> Level {
        match self {
            Self::AcceptLoss { .. } => Level::VERIFIED_LOGS,
            Self::AlterSettings(items) => items.iter().map(Alteration::level).max().unwrap_or_default(),
            Self::CreateAcls(acls) => acls.iter().map(Acl::level).max().unwrap_or_default(),
            Self::AlterQuotas(changes) => changes.iter().map(QuotaChange::level).max().unwrap_or_default(),
            _ => Level::FIRST,
        }
    }

    pub fn items(&self) -> usize {
        match self {
            Self::CreateTopics(items) => items.len(),
            Self::CreatePartitions(items) => items.len(),
            Self::DeleteTopics(items) => items.len(),
            Self::AlterSettings(items) => items.len(),
            Self::ElectLeaders { partitions, .. } | Self::AcceptLoss { partitions, .. } => partitions.len(),
            Self::Reassign { moves, .. } => moves.len(),
            Self::Unregister(_) => 1,
            Self::CreateAcls(items) | Self::DeleteAcls(items) => items.len(),
            Self::AlterUsers(items) => items.len(),
            Self::AlterQuotas(items) => items.len(),
        }
    }
}

/// The result of one item of a [`Change`]. A topic that was created or deleted comes with its summary.
pub type Verdict = Result<Option<TopicSummary>, ApiError>;

/// The records to commit, and an answer for each item of the request.
type Decided<T> = (Vec<Record>, Vec<Result<T, ApiError>>);

/// Decides each item by itself, with at most one record.
fn decide_each<T>(
    items: impl IntoIterator<Item = T>,
    mut decide: impl FnMut(T) -> Result<Option<Record>, ApiError>,
) -> Decided<()> {
    let mut records = Vec::new();
    let answers = items.into_iter().map(|item| decide(item).map(|record| records.extend(record))).collect();
    (records, answers)
}

fn invalid_request(message: impl Into<Cow<'static, str>>) -> ApiError {
    ApiError::new(ErrorCode::InvalidRequest, message)
}

fn unknown_topic() -> ApiError {
    ApiError::new(ErrorCode::UnknownTopicOrPartition, "there is no such topic")
}

pub struct Controller {
    settings: Arc<Settings>,
    logs: ReportedLogs,
    buckets: TokenBuckets,
}

impl Controller {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self { settings, logs: ReportedLogs::default(), buckets: TokenBuckets::default() }
    }

    pub fn decide(&self, image: &Image, change: Change) -> (Vec<Record>, Vec<Verdict>) {
        fn convert<T>(
            (records, results): Decided<T>,
            to: fn(T) -> Option<TopicSummary>,
        ) -> Decided<Option<TopicSummary>> {
            (records, results.into_iter().map(|result| result.map(to)).collect())
        }
        let decided = match change {
            Change::CreateTopics(topics) => return convert(self.create_topics(image, topics), Some),
            Change::DeleteTopics(topics) => return convert(self.delete_topics(image, &topics), Some),
            Change::CreatePartitions(requests) => self.create_partitions(image, &requests),
            Change::AlterSettings(alterations) => self.alter_settings(image, alterations),
            Change::ElectLeaders { unclean, partitions } => self.elect_leaders(image, unclean, &partitions),
            Change::AcceptLoss { partitions, keep, in_sync_only } => {
                self.accept_loss(image, &partitions, keep, in_sync_only)
            }
            Change::Reassign { moves, may_change_factor } => self.reassign(image, &moves, may_change_factor),
            Change::CreateAcls(acls) => access::create_acls(image, acls),
            Change::DeleteAcls(acls) => access::delete_acls(image, acls),
            Change::AlterUsers(changes) => access::alter_users(image, changes),
            Change::AlterQuotas(changes) => access::alter_quotas(image, changes),
            Change::Unregister(id) => match self.unregister(image, id) {
                Ok(records) => (records, vec![Ok(())]),
                Err(error) => (Vec::new(), vec![Err(error)]),
            },
        };
        convert(decided, |()| None)
    }
}
