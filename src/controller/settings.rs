//! Changing the settings of topics and brokers. A resource gets all of its edits or none.

use serde::{Deserialize, Serialize};

use super::topics::check_topic_name;
use super::{Controller, Decided};
use crate::config::{Edit, Overrides, check_broker_overrides, check_topic_overrides};
use crate::metadata::{Image, NO_LEADER, PartitionState, Record};
use crate::protocol::{ApiError, ErrorCode};

/// What has settings.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Resource {
    Topic(String),
    /// Without an id, the defaults for every broker.
    Broker(Option<i32>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Alteration {
    pub resource: Resource,
    /// Settings that the edits do not name go back to their defaults.
    pub replaces_all: bool,
    /// By the settings' names, which must differ.
    pub edits: Vec<(String, Edit)>,
}

impl Controller {
    pub(super) fn alter_settings(&self, image: &Image, alterations: Vec<Alteration>) -> Decided<()> {
        let mut records = Vec::new();
        let alter = |alteration| alter(image, alteration).map(|record| records.extend(record));
        let answers = alterations.into_iter().map(alter).collect();
        // A lower minimum ISR ends the eligibility of former members, and an unclean election may now be allowed.
        let concerned = |_: &_, state: &PartitionState| {
            state.leader == NO_LEADER
                || !(state.eligible.is_empty() && state.doubtful.is_empty())
                || state.is_moving()
        };
        (self.with_consequences(image, records, concerned, |_| {}), answers)
    }
}

/// No record if nothing changes, since tools set the same values over and over.
fn alter(image: &Image, alteration: Alteration) -> Result<Option<Record>, ApiError> {
    let Alteration { resource, replaces_all, edits } = alteration;
    let invalid = |message| ApiError::new(ErrorCode::InvalidConfig, message);
    let edited = |before: Option<&Overrides>,
                  apply: fn(Edit, String, &mut Overrides) -> Result<(), String>| {
        let mut overrides = before.filter(|_| !replaces_all).cloned().unwrap_or_default();
        edits.into_iter().try_for_each(|(name, edit)| apply(edit, name, &mut overrides)).map_err(invalid)?;
        Ok::<_, ApiError>(overrides)
    };
    match resource {
        Resource::Topic(name) if name.is_empty() => {
            let message = "name a topic; the defaults for topics are settings of the brokers";
            Err(ApiError::new(ErrorCode::InvalidRequest, message))
        }
        Resource::Topic(name) => {
            check_topic_name(&name)?;
            let topic = image.topic(&name);
            let overrides = edited(topic.map(|topic| &topic.overrides), Edit::apply_to_topic)?;
            check_topic_overrides(&overrides).map_err(invalid)?;
            let missing = || ApiError::new(ErrorCode::UnknownTopicOrPartition, "there is no such topic");
            let topic = topic.ok_or_else(missing)?;
            Ok((overrides != topic.overrides)
                .then_some(Record::TopicSettingsChanged { id: topic.id, overrides }))
        }
        Resource::Broker(Some(id)) if image.broker(id).is_none() => {
            Err(ApiError::new(ErrorCode::InvalidRequest, format!("broker {id} is not registered")))
        }
        Resource::Broker(node) => {
            let before = image.broker_overrides(node);
            let overrides = edited(Some(before), Edit::apply_to_broker)?;
            check_broker_overrides(&overrides)
                .map_err(|message| ApiError::new(ErrorCode::InvalidRequest, message))?;
            Ok((overrides != *before).then_some(Record::BrokerSettingsChanged { node, overrides }))
        }
    }
}
