//! AlterConfigs and IncrementalAlterConfigs. When the reply leaves, the change is on the disk and in effect.

use foldhash::{HashMap, HashSet};
use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, IncrementalAlterConfigsRequest,
    IncrementalAlterConfigsResponse, alter_configs_response, incremental_alter_configs_response,
};
use kafka_protocol::protocol::StrBytes;

use super::describe_configs::{check_resource, resource};
use super::{Task, code_and_message};
use crate::config::Edit;
use crate::controller::{Alteration, Change, Resource};
use crate::metadata::Operation;
use crate::protocol::{ApiError, ErrorCode, excerpt};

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

/// The resource's type and name, and its outcome.
type Answer = (i8, StrBytes, Result<(), ApiError>);

pub async fn alter_configs(task: &Task, request: AlterConfigsRequest) -> AlterConfigsResponse {
    let asked = request.resources.into_iter().map(|resource| Asked {
        kind: resource.resource_type,
        name: resource.resource_name,
        edits: resource.configs.into_iter().map(|config| (config.name, SET, config.value)).collect(),
    });
    let answers = alter(task, asked.collect(), true, request.validate_only).await;
    let responses = answers.into_iter().map(|(kind, name, outcome)| {
        let (code, message) = code_and_message(&outcome);
        alter_configs_response::AlterConfigsResourceResponse::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_resource_type(kind)
            .with_resource_name(name)
    });
    AlterConfigsResponse::default().with_responses(responses.collect())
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
    let responses = answers.into_iter().map(|(kind, name, outcome)| {
        let (code, message) = code_and_message(&outcome);
        incremental_alter_configs_response::AlterConfigsResourceResponse::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_resource_type(kind)
            .with_resource_name(name)
    });
    IncrementalAlterConfigsResponse::default().with_responses(responses.collect())
}

async fn alter(task: &Task, asked: Vec<Asked>, replaces_all: bool, validate_only: bool) -> Vec<Answer> {
    let names: Vec<_> = asked.iter().map(|asked| (asked.kind, asked.name.clone())).collect();
    let rights = task.rights();
    let admit = move |(asked, parsed): (&Asked, Result<Alteration, ApiError>)| {
        check_resource(&rights, Operation::AlterConfigs, asked.kind, &asked.name).and(parsed)
    };
    let alterations = task
        .context
        .compute(move || asked.iter().zip(parse(&asked, replaces_all)).map(admit).collect())
        .await;
    let verdicts = task.context.change_sound(alterations, Change::AlterSettings, validate_only).await;
    let outcomes = verdicts.into_iter().map(|verdict| verdict.map(drop));
    names.into_iter().zip(outcomes).map(|((kind, name), outcome)| (kind, name, outcome)).collect()
}

fn parse(asked: &[Asked], replaces_all: bool) -> Vec<Result<Alteration, ApiError>> {
    // By what they stand for, since "1" and "01" are one broker.
    let resources: Vec<_> = asked.iter().map(|asked| resource(asked.kind, &asked.name)).collect();
    let mut mentions = HashMap::<&Resource, u32>::default();
    resources.iter().flatten().for_each(|resource| *mentions.entry(resource).or_default() += 1);
    let parse = |(asked, resource): (&Asked, &Result<Resource, ApiError>)| {
        let resource = resource.clone()?;
        if mentions[&resource] > 1 {
            return Err(ApiError::new(ErrorCode::InvalidRequest, "the request names the resource twice"));
        }
        Ok(Alteration { resource, replaces_all, edits: edits(asked)? })
    };
    asked.iter().zip(&resources).map(parse).collect()
}

fn edits(asked: &Asked) -> Result<Vec<(String, Edit)>, ApiError> {
    let (mut seen, mut edits) = (HashSet::default(), Vec::new());
    for (name, operation, value) in &asked.edits {
        let refuse =
            |why| Err(ApiError::new(ErrorCode::InvalidRequest, format!("{:?} {why}", excerpt(name, 120))));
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
