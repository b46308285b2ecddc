//! Changing the settings of topics, brokers and groups. A resource gets all of its edits or none.

use serde::{Deserialize, Serialize};

use super::access::count_entry;
use super::topics::check_topic_name;
use super::{Controller, Decided, decide_each, invalid_request, unknown_topic};
use crate::cluster::metadata::{Image, NO_LEADER, PartitionState, Record};
use crate::config::{
    Edit, Level, Overrides, check_broker_overrides, check_group_overrides, check_topic_overrides,
    level_of_broker_setting,
};
use crate::protocol::{ApiError, ErrorCode};

const MAX_GROUP_NAME_BYTES: usize = 512;

/// A config resource.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Resource {
    Topic(String),
    /// Without an id, the defaults for every broker.
    Broker(Option<i32>),
    /// It need not exist, and its settings outlast it.
    Group(String),
}

impl Resource {
    pub fn overrides<'a>(&self, image: &'a Image) -> &'a Overrides {
        match self {
            Self::Topic(name) => image.topic_overrides(name),
            Self::Broker(node) => image.broker_overrides(*node),
            Self::Group(name) => image.group_overrides(name),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Alteration {
    pub resource: Resource,
    /// Settings that the edits do not name go back to their defaults.
    pub replaces_all: bool,
    /// By the settings' names, which must differ.
    pub edits: Vec<(String, Edit)>,
}

impl Alteration {
    /// The lowest feature level at which every node knows its settings.
    pub fn level(&self) -> Level {
        match self.resource {
            Resource::Topic(_) => Level::FIRST,
            Resource::Broker(_) => self.names_set().map(level_of_broker_setting).max().unwrap_or_default(),
            Resource::Group(_) => Level::GROUP_SETTINGS,
        }
    }

    /// The settings that it gives a value.
    pub fn names_set(&self) -> impl Iterator<Item = &str> {
        self.edits.iter().filter(|(_, edit)| *edit != Edit::Delete).map(|(name, _)| name.as_str())
    }

    /// The result is still to be checked.
    pub fn applied_to(&self, before: &Overrides) -> Result<Overrides, String> {
        let apply = match self.resource {
            Resource::Topic(_) => Edit::apply_to_topic,
            Resource::Broker(_) => Edit::apply_to_broker,
            Resource::Group(_) => Edit::apply_to_group,
        };
        let mut overrides = if self.replaces_all { Overrides::new() } else { before.clone() };
        self.edits.iter().cloned().try_for_each(|(name, edit)| apply(edit, name, &mut overrides))?;
        Ok(overrides)
    }
}

impl Controller {
    pub(super) fn alter_settings(&self, image: &Image, alterations: Vec<Alteration>) -> Decided<()> {
        let mut groups = image.groups_with_overrides().len();
        let (records, answers) = decide_each(alterations, |alteration| alter(image, alteration, &mut groups));
        // A lower minimum ISR ends the eligibility of former members, and an unclean election may now be allowed.
        let concerned = |_: &_, state: &PartitionState| {
            state.leader == NO_LEADER
                || !(state.eligible.is_empty() && state.doubtful.is_empty())
                || state.is_moving()
        };
        (self.with_consequences(image, records, concerned, |_| {}), answers)
    }
}

/// No record if nothing changes, since tools set the same values over and over. `groups` counts those with settings.
fn alter(image: &Image, alteration: Alteration, groups: &mut usize) -> Result<Option<Record>, ApiError> {
    let invalid = |message| ApiError::new(ErrorCode::InvalidConfig, message);
    match &alteration.resource {
        Resource::Topic(name) if name.is_empty() => {
            return Err(invalid_request("name a topic; the defaults for topics are settings of the brokers"));
        }
        Resource::Topic(name) => check_topic_name(name)?,
        Resource::Broker(Some(id)) if image.broker(*id).is_none() => {
            return Err(invalid_request(format!("broker {id} is not registered")));
        }
        Resource::Broker(_) => {}
        Resource::Group(name) => check_group_name(name)?,
    }
    let before = alteration.resource.overrides(image);
    let overrides = alteration.applied_to(before).map_err(invalid)?;
    let has_changed = overrides != *before;
    let record = match alteration.resource {
        Resource::Topic(name) => {
            check_topic_overrides(&overrides).map_err(invalid)?;
            Record::TopicSettingsChanged { id: image.topic(&name).ok_or_else(unknown_topic)?.id, overrides }
        }
        Resource::Broker(node) => {
            check_broker_overrides(&overrides).map_err(invalid_request)?;
            Record::BrokerSettingsChanged { node, overrides }
        }
        Resource::Group(group) => {
            check_group_overrides(&overrides).map_err(invalid)?;
            if before.is_empty() && has_changed {
                count_entry(groups, "groups with settings")?;
            }
            Record::GroupSettingsChanged { group, overrides }
        }
    };
    Ok(has_changed.then_some(record))
}

pub fn check_group_name(name: &str) -> Result<(), ApiError> {
    let message = match name.len() {
        0 => "name a group; the defaults for groups are settings of the brokers".to_owned(),
        1..=MAX_GROUP_NAME_BYTES => return Ok(()),
        _ => format!("only a group whose name has at most {MAX_GROUP_NAME_BYTES} bytes can have settings"),
    };
    Err(invalid_request(message))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::controller::MAX_ENTRIES;

    #[test]
    fn at_the_limit_only_a_group_that_has_settings_can_change_them() {
        let overrides = Overrides::from([("share.renew.acknowledge.enable".into(), "true".into())]);
        let image =
            Image::from_records(vec![Record::GroupSettingsChanged { group: "old".into(), overrides }]);
        let mut groups = MAX_ENTRIES - 1;
        let codes = ["last", "beyond", "old"].map(|group| {
            let edits = vec![("consumer.assignment.interval.ms".into(), Edit::Set("5".into()))];
            let alteration =
                Alteration { resource: Resource::Group(group.into()), replaces_all: false, edits };
            alter(&image, alteration, &mut groups).err().map(|error| error.code)
        });
        assert_eq!(codes, [None, Some(ErrorCode::PolicyViolation), None]);
    }
}
