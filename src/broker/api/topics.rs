//! CreateTopics and DeleteTopics. When the reply leaves, the change is on the disk and in effect.

use std::hash::Hash;

use indexmap::IndexMap;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::{CreatableTopicConfigs, CreatableTopicResult};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{
    CreateTopicsRequest, CreateTopicsResponse, DeleteTopicsRequest, DeleteTopicsResponse, TopicName,
};

use super::describe_configs::MIN_ISR;
use super::{Task, invalid_request, text};
use crate::cluster::controller::{Change, NewTopic, TopicSelector, TopicSummary};
use crate::cluster::metadata::Image;
use crate::config::{MinIsr, NoEffect, Settings};
use crate::io::random;
use crate::protocol::{ApiError, ErrorCode};
use crate::security::{Operation, ResourceType, Rights};

/// Splits items into those whose key appears once, and one of each that is repeated.
pub fn split_repeated<T, K: Hash + Eq>(items: Vec<T>, key: impl Fn(&T) -> K) -> (Vec<T>, Vec<T>) {
    let mut by_key = IndexMap::new();
    for item in items {
        by_key.entry(key(&item)).and_modify(|(_, repeated)| *repeated = true).or_insert((item, false));
    }
    let (repeated, single): (Vec<_>, Vec<_>) = by_key.into_values().partition(|(_, repeated)| *repeated);
    (single.into_iter().map(|(item, _)| item).collect(), repeated.into_iter().map(|(item, _)| item).collect())
}

pub fn named_twice<T>() -> Result<T, ApiError> {
    Err(invalid_request("the request names the topic twice"))
}

pub async fn create_topics(task: &Task, request: CreateTopicsRequest) -> CreateTopicsResponse {
    let (topics, repeated) = split_repeated(request.topics, |topic| topic.name.clone());
    let names: Vec<_> = topics.iter().map(|topic| topic.name.clone()).collect();
    let settings = task.context.catalog().settings.clone();
    let rights = task.rights();
    let may_create_any = rights.may_on_cluster(Operation::Create);
    let new = topics.iter().map(|topic| {
        if !may_create_any {
            rights.check_topic(Operation::Create, &topic.name)?;
        }
        Ok(new_topic(topic).with_defaults(&settings))
    });
    let (answers, throttle_ms) =
        task.mutate(new.collect(), Change::CreateTopics, request.validate_only).await;
    let catalog = task.context.catalog();
    let served = move |topic: Option<TopicSummary>| {
        let topic = topic.ok_or(ErrorCode::UnknownServerError)?;
        // It was only validated, or has been deleted again by now.
        let is_gone = catalog.image.topic_by_id(topic.id).is_none();
        if is_gone || catalog.by_id(topic.id).is_ok() {
            return Ok(topic);
        }
        let message =
            "the topic is recorded, and is served once its folders can be made; see the broker's log";
        Err(ApiError::new(ErrorCode::KafkaStorageError, message))
    };
    let answers = answers.into_iter().map(move |answer| answer.and_then(&served));
    let answers =
        names.into_iter().zip(answers).chain(repeated.into_iter().map(|topic| (topic.name, named_twice())));
    let version = task.version();
    let results = move || {
        answers.map(|(name, answer)| creation_result(name, answer, &settings, &rights, version)).collect()
    };
    CreateTopicsResponse::default()
        .with_throttle_time_ms(throttle_ms)
        .with_topics(task.context.compute(results).await)
}

fn new_topic(topic: &CreatableTopic) -> NewTopic {
    let assignments =
        topic.assignments.iter().map(|a| (a.partition_index, a.broker_ids.iter().map(|id| id.0).collect()));
    let overrides =
        topic.configs.iter().map(|c| (c.name.to_string(), c.value.as_ref().map(ToString::to_string)));
    NewTopic {
        partitions: topic.num_partitions,
        replication_factor: topic.replication_factor,
        assignments: assignments.collect(),
        overrides: overrides.collect(),
        ..NewTopic::named(topic.name.to_string(), random::uuid())
    }
}

fn creation_result(
    name: TopicName,
    answer: Result<TopicSummary, ApiError>,
    settings: &Settings,
    rights: &Rights,
    version: i16,
) -> CreatableTopicResult {
    let result = reply_for!(CreatableTopicResult, &answer).with_name(name);
    let Ok(topic) = answer else { return result };
    let no_effect = Vec::from_iter(topic.overrides.keys().filter_map(|name| NoEffect::on_topic(name)));
    let result = result.with_error_message(NoEffect::to_message(&no_effect).map(text));
    if version < 5 {
        return result;
    }
    let result = result.with_topic_id(topic.id);
    if !rights.may(Operation::DescribeConfigs, ResourceType::Topic, &topic.name) {
        return result.with_topic_config_error_code(ErrorCode::TopicAuthorizationFailed.code());
    }
    let min_isr = settings.topic(&topic.overrides).min_insync_replicas;
    let configs = settings.describe_topic(&topic.overrides).into_iter().map(|(name, mut value, source)| {
        if name == MIN_ISR && min_isr == MinIsr::Unset {
            value = Some(min_isr.of(topic.replication_factor).to_string());
        }
        CreatableTopicConfigs::default()
            .with_name(name.into())
            .with_value(value.map(text))
            .with_config_source(source)
    });
    result
        .with_num_partitions(topic.partitions as i32)
        .with_replication_factor(topic.replication_factor as i16)
        .with_configs(Some(configs.collect()))
}

fn check_deletion(rights: &Rights, image: &Image, selector: &TopicSelector) -> Result<(), ErrorCode> {
    match selector {
        _ if rights.may_on_cluster(Operation::Delete) => Ok(()),
        TopicSelector::Id(id) => rights
            .check_topic(Operation::Delete, &image.topic_by_id(*id).ok_or(ErrorCode::UnknownTopicId)?.name),
        TopicSelector::Name(name) => match rights.check_topic(Operation::Delete, name) {
            Err(_) if rights.sees_topic(name) && image.topic(name).is_none() => {
                Err(ErrorCode::UnknownTopicOrPartition)
            }
            outcome => outcome,
        },
    }
}

pub async fn delete_topics(task: &Task, request: DeleteTopicsRequest) -> DeleteTopicsResponse {
    let by_name =
        request.topic_names.into_iter().map(|name| DeleteTopicState::default().with_name(Some(name)));
    let (topics, repeated) =
        split_repeated(by_name.chain(request.topics).collect(), |t| (t.name.clone(), t.topic_id));
    let (asked, unclear): (Vec<_>, Vec<_>) =
        topics.into_iter().partition(|topic| topic.name.is_some() == topic.topic_id.is_nil());
    let rights = task.rights();
    let selectors = asked.iter().map(|topic| {
        let selector = match &topic.name {
            Some(name) => TopicSelector::Name(name.to_string()),
            None => TopicSelector::Id(topic.topic_id),
        };
        Ok(check_deletion(&rights, &task.context.catalog().image, &selector).map(|()| selector)?)
    });
    let (answers, throttle_ms) = task.mutate(selectors.collect(), Change::DeleteTopics, false).await;
    let repeated = repeated.into_iter().map(|topic| (topic, named_twice()));
    let unclear =
        unclear.into_iter().map(|topic| (topic, Err(invalid_request("give a topic's name or its id"))));
    let results = asked.into_iter().zip(answers).chain(repeated).chain(unclear).map(|(asked, answer)| {
        let mut result = reply_for!(DeletableTopicResult, &answer);
        // These versions do not know TOPIC_DELETION_DISABLED.
        if result.error_code == ErrorCode::TopicDeletionDisabled.code() && task.version() < 3 {
            result.error_code = ErrorCode::InvalidRequest.code();
        }
        match answer {
            Ok(Some(topic)) => result.with_name(Some(TopicName(text(topic.name)))).with_topic_id(topic.id),
            _ => result.with_name(asked.name).with_topic_id(asked.topic_id),
        }
    });
    DeleteTopicsResponse::default().with_throttle_time_ms(throttle_ms).with_responses(results.collect())
}
