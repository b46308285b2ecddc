//! Reading and changing the settings of topics, brokers and groups.

use std::collections::BTreeMap;
use std::fmt;

use kafka_protocol::ResponseError::UnknownTopicOrPartition;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult,
};
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::{
    BrokerId, DescribeConfigsRequest, IncrementalAlterConfigsRequest, ListConfigResourcesRequest,
};
use kafka_protocol::protocol::StrBytes;

use super::{Client, Error, Need, Needing, Topic, check, check_reply, text, unanswered};
use crate::config::{MinIsr, NoEffect};
use crate::security::Operation;

const SET: i8 = 0;
const DELETE: i8 = 1;
/// The resource type of a group in DescribeConfigs and AlterConfigs.
const GROUP: i8 = 32;

#[derive(Clone)]
pub enum Resource {
    Topic(String),
    Broker(i32),
    /// The cluster-wide dynamic defaults, for each broker that has no value of its own.
    BrokerDefaults,
    Group(String),
}

impl Resource {
    fn on_the_wire(&self) -> (i8, StrBytes) {
        match self {
            Self::Topic(name) => (2, text(name)),
            Self::Broker(id) => (4, id.to_string().into()),
            Self::BrokerDefaults => (4, StrBytes::new()),
            Self::Group(name) => (GROUP, text(name)),
        }
    }

    fn need(&self, operation: Operation) -> Need<'_> {
        match self {
            Self::Topic(name) => Need::Topic(operation, name),
            Self::Broker(_) | Self::BrokerDefaults => Need::Cluster(operation),
            Self::Group(name) => Need::Group(operation, name),
        }
    }

    fn asked(&self, names: Option<Vec<StrBytes>>) -> DescribeConfigsResource {
        let (kind, name) = self.on_the_wire();
        DescribeConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(name)
            .with_configuration_keys(names)
    }

    fn describing(&self) -> String {
        format!("describe the settings of {self}")
    }

    fn read(&self, result: &DescribeConfigsResult) -> Result<Vec<Setting>, Error> {
        check_reply!(result, || self.describing()).needing(&[self.need(Operation::DescribeConfigs)])?;
        let settings = result.configs.iter().map(|config| Setting {
            name: config.name.to_string(),
            value: config.value.as_ref().map(StrBytes::to_string),
            source: match config.config_source {
                1 => "topic",
                2 => "broker",
                3 => "cluster",
                4 => "static",
                5 => "default",
                8 => "group",
                _ => "unknown",
            },
            is_own: config.config_source == self.own_source(),
            no_effect: no_effect(config),
        });
        let mut settings: Vec<Setting> = settings.collect();
        settings.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(settings)
    }

    /// The `config_source` of a value that was set on this resource, and not inherited.
    fn own_source(&self) -> i8 {
        match self {
            Self::Topic(_) => 1,
            Self::Broker(_) => 2,
            Self::BrokerDefaults => 3,
            Self::Group(_) => 8,
        }
    }
}

fn no_effect(config: &DescribeConfigsResourceResult) -> Option<NoEffect> {
    let mark = config.synonyms.last().filter(|last| last.name.as_str() == NoEffect::SYNONYM)?;
    Some(NoEffect { name: config.name.to_string(), reason: mark.value.as_deref().unwrap_or_default().into() })
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Topic(name) => write!(f, "topic {name}"),
            Self::Broker(id) => write!(f, "broker {id}"),
            Self::BrokerDefaults => f.write_str("the defaults of brokers"),
            Self::Group(name) => write!(f, "group {name}"),
        }
    }
}

pub struct Setting {
    pub name: String,
    /// `None` if it has no value, or a secret one.
    pub value: Option<String>,
    /// Where the value comes from.
    pub source: &'static str,
    /// Whether it was set on the resource itself.
    pub is_own: bool,
    /// Present if it was given a value, and the broker says that this does nothing.
    pub no_effect: Option<NoEffect>,
}

impl Setting {
    /// For `min.insync.replicas`. Only spool has a default of 2, which holds for the partitions with three replicas.
    pub fn as_min_isr(&self) -> Option<MinIsr> {
        match self.value.as_ref()?.parse().ok()? {
            2 if self.source == "default" => Some(MinIsr::Unset),
            value => Some(MinIsr::Set(value)),
        }
    }
}

impl Client {
    /// Every setting of `resource`, by name.
    pub fn settings(&mut self, resource: &Resource) -> Result<Vec<Setting>, Error> {
        let request = DescribeConfigsRequest::default()
            .with_resources(vec![resource.asked(None)])
            .with_include_synonyms(true);
        let address = self.broker_for(resource)?;
        let reply = self.call(&address, &request)?;
        resource.read(reply.results.first().ok_or_else(|| unanswered(resource.describing()))?)
    }

    /// The settings with these `names`, by topic. A topic that has been deleted is left out.
    pub fn topic_settings(
        &mut self,
        topics: &[Topic],
        names: &[&str],
    ) -> Result<BTreeMap<String, Vec<Setting>>, Error> {
        let asked = topics.iter().map(|topic| {
            Resource::Topic(topic.name.clone()).asked(Some(names.iter().map(|name| text(name)).collect()))
        });
        let reply =
            self.call_controller(&DescribeConfigsRequest::default().with_resources(asked.collect()))?;
        let results =
            reply.results.iter().filter(|result| result.error_code != UnknownTopicOrPartition.code());
        let named = results.map(|result| (result.resource_name.to_string(), result));
        named.map(|(name, result)| Ok((name.clone(), Resource::Topic(name).read(result)?))).collect()
    }

    /// `min.insync.replicas`, by topic.
    pub fn min_isrs(&mut self, topics: &[Topic]) -> Result<BTreeMap<String, MinIsr>, Error> {
        let settings = self.topic_settings(topics, &["min.insync.replicas"])?.into_iter();
        Ok(settings.filter_map(|(topic, found)| Some((topic, found.first()?.as_min_isr()?))).collect())
    }

    /// Makes all of `changes` or none. A change without a value deletes that setting from the resource.
    /// `validate_only` only checks them. Returns the settings that the broker says have no effect.
    pub fn alter_settings(
        &mut self,
        resource: &Resource,
        changes: &[(String, Option<String>)],
        validate_only: bool,
    ) -> Result<Vec<NoEffect>, Error> {
        let action = || format!("change the settings of {resource}");
        let changes = changes.iter().map(|(name, value)| {
            AlterableConfig::default()
                .with_name(text(name))
                .with_config_operation(if value.is_some() { SET } else { DELETE })
                .with_value(value.as_deref().map(text))
        });
        let (kind, name) = resource.on_the_wire();
        let altered = AlterConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(name)
            .with_configs(changes.collect());
        let request = IncrementalAlterConfigsRequest::default()
            .with_resources(vec![altered])
            .with_validate_only(validate_only);
        let address = self.broker_for(resource)?;
        let reply = self.call(&address, &request)?;
        let result = reply.responses.first().ok_or_else(|| unanswered(action()))?;
        check_reply!(result, action).needing(&[resource.need(Operation::AlterConfigs)])?;
        Ok(NoEffect::from_message(result.error_message.as_deref()))
    }

    /// The names of the groups that have settings of their own, whether they exist or not.
    pub fn groups_with_settings(&mut self) -> Result<Vec<String>, Error> {
        let reply =
            self.call_controller(&ListConfigResourcesRequest::default().with_resource_types(vec![GROUP]))?;
        check(reply.error_code, None, || "list the groups that have settings".to_owned())
            .needing(&[Need::Cluster(Operation::DescribeConfigs)])?;
        Ok(reply.config_resources.iter().map(|resource| resource.resource_name.to_string()).collect())
    }

    /// The broker to ask about `resource`. A broker's settings are known only to that broker.
    fn broker_for(&mut self, resource: &Resource) -> Result<String, Error> {
        let Resource::Broker(id) = resource else { return self.controller() };
        self.metadata(&[])?;
        self.address_of(BrokerId(*id)).ok_or_else(|| Error::Absent(format!("a live broker with id {id}")))
    }
}
