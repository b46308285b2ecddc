//! DescribeConfigs and ListConfigResources.

use std::cell::LazyCell;
use std::collections::BTreeSet;

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::list_config_resources_response::ConfigResource;
use kafka_protocol::messages::{
    DescribeConfigsRequest, ListConfigResourcesRequest, ListConfigResourcesResponse,
};
use kafka_protocol::protocol::Encodable;

use super::encoder::Encoder;
use super::{Encoded, Task, invalid_request, text};
use crate::broker::catalog::Catalog;
use crate::cluster::controller::{DEFAULT_REPLICAS, Resource, check_group_name, check_topic_name};
use crate::cluster::metadata::Topic;
use crate::config::{Described, MinIsr, Settings, describe_internal_of_topic, describe_topic};
use crate::protocol::wire::Writer;
use crate::protocol::{ApiError, ErrorCode, excerpt};
use crate::security::{Operation, ResourceType, Rights};

/// Kafka's numbers for the kinds of resource.
const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const BROKER_LOGGER: i8 = 8;
const CLIENT_METRICS: i8 = 16;
const GROUP: i8 = 32;

/// A few bytes of a request can ask for kilobytes. Once the reply is this large, further resources are refused.
const MAX_REPLY_BYTES: usize = 64 << 20;

pub const MIN_ISR: &str = "min.insync.replicas";

/// What a request's type and name stand for.
pub fn resource(kind: i8, name: &str) -> Result<Resource, ApiError> {
    let message = match kind {
        TOPIC => return Ok(Resource::Topic(name.to_owned())),
        BROKER if name.is_empty() => return Ok(Resource::Broker(None)),
        BROKER => match name.parse() {
            Ok(id) => return Ok(Resource::Broker(Some(id))),
            Err(_) => format!("{:?} is no broker's id; no name means all", excerpt(name, 20)),
        },
        GROUP => return check_group_name(name).map(|()| Resource::Group(name.to_owned())),
        BROKER_LOGGER => "spool has none of Kafka's loggers; set spool.log.level and restart".to_owned(),
        CLIENT_METRICS => "spool has no subscriptions to client metrics, since it collects none".to_owned(),
        _ => format!("{kind} is no type of resource"),
    };
    Err(invalid_request(message))
}

pub fn check_resource(rights: &Rights, operation: Operation, kind: i8, name: &str) -> Result<(), ApiError> {
    Ok(match kind {
        TOPIC => rights.check_topic(operation, name),
        GROUP => rights.check(operation, ResourceType::Group, name),
        _ => rights.check_cluster(operation),
    }?)
}

pub async fn describe_configs(task: &Task, request: DescribeConfigsRequest) -> Encoded {
    let (catalog, encoder, rights) = (task.context.catalog(), task.encoder(), task.rights());
    let encode = move || {
        let (mut out, mut outcome) = (Vec::new(), Ok(()));
        encoder.write_reply(&mut out, |out| {
            outcome = write_results(&request, &catalog, &rights, &encoder, out);
            0
        });
        outcome.map(|()| out)
    };
    task.context.compute(encode).await
}

/// Encodes one resource at a time, since the codec's structures take several times the room of their bytes.
fn write_results(
    request: &DescribeConfigsRequest,
    catalog: &Catalog,
    rights: &Rights,
    encoder: &Encoder,
    out: &mut Vec<u8>,
) -> Result<(), String> {
    let settings = &catalog.settings;
    let for_topics = LazyCell::new(|| settings.describe_topic_defaults());
    let for_broker = LazyCell::new(|| describe_broker(catalog));
    let for_cluster = LazyCell::new(|| settings.describe_cluster());
    let describe = |asked: &DescribeConfigsResource| -> Result<Vec<_>, ApiError> {
        check_resource(rights, Operation::DescribeConfigs, asked.resource_type, &asked.resource_name)?;
        let keys = asked.configuration_keys.as_deref().unwrap_or_default();
        let is_wanted =
            |setting: &&Described| keys.is_empty() || keys.iter().any(|key| **key == *setting.name);
        let entries = |all: &[Described]| -> Vec<_> {
            all.iter().filter(is_wanted).map(|one| entry(one.clone(), request)).collect()
        };
        Ok(match resource(asked.resource_type, &asked.resource_name)? {
            Resource::Topic(name) => {
                check_topic_name(&name)?;
                let local = catalog.by_name(name.as_bytes());
                let topic = &local.map_err(|code| ApiError::new(code, "there is no such topic"))?.topic;
                let of_topic = |default| entry(describe_of_topic(default, topic, settings), request);
                let internal = entries(&describe_internal_of_topic(&topic.overrides));
                for_topics.iter().filter(is_wanted).map(of_topic).chain(internal).collect()
            }
            Resource::Broker(Some(id)) if id == settings.node_id => entries(&for_broker),
            Resource::Broker(Some(id)) => {
                let own = settings.node_id;
                return Err(invalid_request(format!(
                    "this is broker {own}, and broker {id} describes itself"
                )));
            }
            Resource::Broker(None) => entries(&for_cluster),
            Resource::Group(name) => entries(&settings.describe_group(catalog.image.group_overrides(&name))),
        })
    };

    let mut writer = Writer::new(out, encoder.is_flexible());
    writer.i32(0); // throttle time
    writer.array_len(request.resources.len());
    for asked in &request.resources {
        let outcome = match out.len() {
            ..MAX_REPLY_BYTES => describe(asked),
            _ => Err(ApiError::new(ErrorCode::PolicyViolation, "the reply is full; ask for less")),
        };
        let result = reply_for!(DescribeConfigsResult, &outcome);
        encoder.note_error(result.error_code);
        result
            .with_resource_type(asked.resource_type)
            .with_resource_name(asked.resource_name.clone())
            .with_configs(outcome.unwrap_or_default())
            .encode(out, encoder.version)
            .map_err(|error| format!("its DescribeConfigs reply cannot be encoded: {error}"))?;
    }
    Writer::new(out, encoder.is_flexible()).no_tags();
    Ok(())
}

/// An unset minimum is shown as what it comes to for the partition with the most replicas.
fn describe_of_topic(default: &Described, topic: &Topic, settings: &Settings) -> Described {
    let described = describe_topic(default, &topic.overrides);
    if described.name != MIN_ISR || topic.settings(settings).min_insync_replicas != MinIsr::Unset {
        return described;
    }
    let in_force = topic.partitions.iter().map(|state| state.min_isr(MinIsr::Unset)).max();
    described.with_default_in_force(in_force.unwrap_or(1))
}

/// The two defaults of replication are shown as a topic would get them now.
fn describe_broker(catalog: &Catalog) -> Vec<Described> {
    let unset = catalog.image.brokers().count().clamp(1, DEFAULT_REPLICAS as usize);
    let replicas = catalog.settings.default_replication_factor.map_or(unset, |factor| factor as usize);
    let in_force = |setting: Described| match &*setting.name {
        "default.replication.factor" if setting.is_default() => setting.with_default_in_force(replicas),
        MIN_ISR if setting.is_default() => setting.with_default_in_force(MinIsr::Unset.of(replicas)),
        _ => setting,
    };
    catalog.settings.describe_broker().into_iter().map(in_force).collect()
}

fn entry(setting: Described, request: &DescribeConfigsRequest) -> DescribeConfigsResourceResult {
    let mark = setting.no_effect_mark();
    let synonyms =
        setting.synonyms.into_iter().chain(mark).filter(|_| request.include_synonyms).map(|synonym| {
            DescribeConfigsSynonym::default()
                .with_name(text(synonym.name))
                .with_value(Some(text(synonym.value)))
                .with_source(synonym.source as i8)
        });
    DescribeConfigsResourceResult::default()
        .with_name(text(setting.name))
        .with_value(setting.value.map(text))
        .with_read_only(setting.is_read_only)
        .with_is_sensitive(setting.is_sensitive)
        .with_config_source(setting.source as i8)
        .with_synonyms(synonyms.collect())
        .with_config_type(setting.type_code)
        .with_documentation(request.include_documentation.then(|| text(setting.documentation)))
}

pub async fn list_config_resources(task: &Task, request: ListConfigResourcesRequest) -> Encoded {
    let (catalog, reply) = (task.context.catalog(), ListConfigResourcesResponse::default());
    if let Err(code) = task.rights().check_cluster(Operation::DescribeConfigs) {
        return task.encoder().encode_reply(&reply.with_error_code(code.code()));
    }
    // Version 0 is from when the request listed only subscriptions to client metrics.
    let kinds = if task.version() == 0 { vec![CLIENT_METRICS] } else { request.resource_types };
    let list = move || {
        if kinds.iter().any(|kind| ![TOPIC, BROKER, BROKER_LOGGER, CLIENT_METRICS, GROUP].contains(kind)) {
            return reply.with_error_code(ErrorCode::UnsupportedVersion.code());
        }
        let brokers = catalog.image.brokers().map(|broker| (BROKER, text(broker.id.to_string())));
        let topics = catalog.topics().map(|local| (TOPIC, text(&local.topic.name)));
        let groups = catalog.image.groups_with_overrides().keys().map(|group| (GROUP, text(&**group)));
        let kinds = BTreeSet::from_iter(kinds);
        let wanted =
            brokers.chain(topics).chain(groups).filter(|(kind, _)| kinds.is_empty() || kinds.contains(kind));
        let listed =
            |(kind, name)| ConfigResource::default().with_resource_type(kind).with_resource_name(name);
        reply.with_config_resources(wanted.map(listed).collect())
    };
    task.encode_on_worker(list).await
}
