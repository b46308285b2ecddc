//! AlterConfigs and IncrementalAlterConfigs. When the reply leaves, the change is on the disk and in effect.

use kafka_protocol::messages::alter_configs_response::AlterConfigsResourceResponse as Answer;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;

use super::describe_configs::{check_resource, resource};
use super::{Task, invalid_request, text};
use crate::broker::catalog::Catalog;
use crate::cluster::controller::{Alteration, Change, Resource};
use crate::config::{Edit, NoEffect, Overrides, check_broker_overrides};
use crate::io::random::{HashMap, HashSet};
use crate::protocol::{ApiError, ErrorCode, excerpt};
use crate::security::Operation;

/// Kafka's numbers for the operations.
const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

/// A resource of either request.
struct Asked {
    kind: i8,
    name: StrBytes,
    /// Each a setting's name, an operation and a value.
    edits: Vec<(StrBytes, i8, Option<StrBytes>)>,
}

pub async fn alter_configs(task: &Task, request: AlterConfigsRequest) -> AlterConfigsResponse {
    let asked = request.resources.into_iter().map(|resource| Asked {
        kind: resource.resource_type,
        name: resource.resource_name,
        edits: resource.configs.into_iter().map(|config| (config.name, SET, config.value)).collect(),
    });
    AlterConfigsResponse::default()
        .with_responses(alter(task, asked.collect(), true, request.validate_only).await)
}

pub async fn incremental_alter_configs(
    task: &Task,
    request: IncrementalAlterConfigsRequest,
) -> IncrementalAlterConfigsResponse {
    let asked = request.resources.into_iter().map(|resource| Asked {
        kind: resource.resource_type,
        name: resource.resource_name,
        edits: resource.configs.into_iter().map(|c| (c.name, c.config_operation, c.value)).collect(),
    });
    let answers = alter(task, asked.collect(), false, request.validate_only).await;
    let responses = answers.into_iter().map(|answer| {
        incremental_alter_configs_response::AlterConfigsResourceResponse::default()
            .with_error_code(answer.error_code)
            .with_error_message(answer.error_message)
            .with_resource_type(answer.resource_type)
            .with_resource_name(answer.resource_name)
    });
    IncrementalAlterConfigsResponse::default().with_responses(responses.collect())
}

async fn alter(task: &Task, asked: Vec<Asked>, replaces_all: bool, validate_only: bool) -> Vec<Answer> {
    let names: Vec<_> = asked.iter().map(|asked| (asked.kind, asked.name.clone())).collect();
    let (rights, catalog) = (task.rights(), task.context.catalog());
    let admit = move |(asked, parsed): (&Asked, Result<Alteration, ApiError>)| {
        let allowed = check_resource(&rights, Operation::AlterConfigs, asked.kind, &asked.name).and(parsed);
        match allowed.and_then(|alteration| Ok((review(&alteration, &catalog)?, alteration))) {
            Ok((no_effect, alteration)) => (Ok(alteration), NoEffect::to_message(&no_effect)),
            Err(error) => (Err(error), None),
        }
    };
    let (alterations, notes): (Vec<_>, Vec<_>) =
        task.context.compute(move || asked.iter().zip(parse(&asked, replaces_all)).map(admit).unzip()).await;
    let verdicts = task.context.change_valid(alterations, Change::AlterSettings, validate_only).await;
    // Releases of Sarama that speak only the older versions take any message for a failure.
    let takes_note = task.encoder().is_flexible();
    let answers = verdicts.into_iter().zip(notes).map(|(verdict, note)| match verdict {
        Ok(_) => Answer::default().with_error_message(note.filter(|_| takes_note).map(text)),
        Err(_) => reply_for!(Answer, &verdict),
    });
    answers
        .zip(names)
        .map(|(answer, (kind, name))| answer.with_resource_type(kind).with_resource_name(name))
        .collect()
}

/// The checks that need a broker's settings, which a controller may lack. Gives the settings that have no effect.
/// Bad names and values are left for the controller to refuse.
fn review(alteration: &Alteration, catalog: &Catalog) -> Result<Vec<NoEffect>, ApiError> {
    let (image, settings) = (&catalog.image, &catalog.settings);
    // Asking the controller would fail the request's other resources too.
    if alteration.level() > image.level() {
        let (needed, level) = (alteration.level(), image.level());
        let message = format!(
            "that needs feature level {needed}, and the cluster is at {level}; see spool cluster status"
        );
        return Err(ApiError::new(ErrorCode::UnsupportedVersion, message));
    }
    let invalid = |message| ApiError::new(ErrorCode::InvalidConfig, message);
    let before = alteration.resource.overrides(image);
    let Ok(after) = alteration.applied_to(before) else { return Ok(Vec::new()) };
    let names = alteration.names_set();
    match alteration.resource {
        Resource::Topic(_) => Ok(names.filter_map(NoEffect::on_topic).collect()),
        Resource::Group(_) => {
            settings.groups.check_group_change(before, &after).map_err(invalid)?;
            Ok(names.filter_map(NoEffect::on_group).collect())
        }
        Resource::Broker(node) => {
            settings.groups.check_broker_change(before, &after).map_err(invalid_request)?;
            let mut no_effect = Vec::from_iter(names.filter_map(|name| NoEffect::on_broker(name, settings)));
            no_effect.extend(conflicts(node, &after, catalog));
            Ok(no_effect)
        }
    }
}

/// What this broker would leave out of `after`, because it conflicts with another layer of its settings.
fn conflicts(node: Option<i32>, after: &Overrides, catalog: &Catalog) -> Vec<NoEffect> {
    let own = Some(catalog.settings.node_id);
    if ![None, own].contains(&node) || check_broker_overrides(after).is_err() {
        return Vec::new();
    }
    let layer = |of| if of == node { after } else { catalog.image.broker_overrides(of) };
    catalog.settings.with_overrides_or_reasons(layer(None), layer(own)).1
}

fn parse(asked: &[Asked], replaces_all: bool) -> Vec<Result<Alteration, ApiError>> {
    // By what they stand for, since "1" and "01" are one broker.
    let resources: Vec<_> = asked.iter().map(|asked| resource(asked.kind, &asked.name)).collect();
    let mut mentions = HashMap::<&Resource, u32>::default();
    resources.iter().flatten().for_each(|resource| *mentions.entry(resource).or_default() += 1);
    let parse = |(asked, resource): (&Asked, &Result<Resource, ApiError>)| {
        let resource = resource.clone()?;
        if mentions[&resource] > 1 {
            return Err(invalid_request("the request names the resource twice"));
        }
        Ok(Alteration { resource, replaces_all, edits: edits(asked)? })
    };
    asked.iter().zip(&resources).map(parse).collect()
}

fn edits(asked: &Asked) -> Result<Vec<(String, Edit)>, ApiError> {
    let (mut seen, mut edits) = (HashSet::default(), Vec::new());
    for (name, operation, value) in &asked.edits {
        let refuse = |why| Err(invalid_request(format!("{:?} {why}", excerpt(name, 120))));
        let edit = match (*operation, value.as_ref().map(ToString::to_string)) {
            _ if !seen.insert(name) => return refuse("is named twice"),
            (DELETE, _) => Edit::Delete,
            (_, None) => return refuse("has a null value"),
            (SET, Some(value)) => Edit::Set(value),
            (APPEND, Some(items)) => Edit::Append(items),
            (SUBTRACT, Some(items)) => Edit::Subtract(items),
            _ => return refuse("has an unknown operation"),
        };
        edits.push((name.to_string(), edit));
    }
    Ok(edits)
}
