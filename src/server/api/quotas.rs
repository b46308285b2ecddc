//! DescribeClientQuotas and AlterClientQuotas.

use foldhash::HashSet;
use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::{
    AlterClientQuotasRequest, AlterClientQuotasResponse, DescribeClientQuotasRequest,
    DescribeClientQuotasResponse, alter_client_quotas_request as asked,
    alter_client_quotas_response as altered, describe_client_quotas_response as described,
};
use kafka_protocol::protocol::StrBytes;

use super::audit;
use super::{Task, code_and_message, text};
use crate::controller::{Change, QuotaChange};
use crate::metadata::{Direction, Operation, Party, Quota, QuotaEntity};
use crate::protocol::{ApiError, ErrorCode, excerpt};

const USER: &str = "user";
const CLIENT_ID: &str = "client-id";
/// Kafka has quotas for addresses too. None exists here.
const IP: &str = "ip";
/// Kafka's numbers for what a filter's component matches.
const EXACT: i8 = 0;
const DEFAULT: i8 = 1;
const SPECIFIED: i8 = 2;

fn invalid<T>(message: impl Into<String>) -> Result<T, ApiError> {
    Err(ApiError::new(ErrorCode::InvalidRequest, message.into()))
}

fn parties(entity: &QuotaEntity) -> impl Iterator<Item = (&'static str, &Party)> {
    [(USER, &entity.user), (CLIENT_ID, &entity.client_id)]
        .into_iter()
        .filter(|(_, party)| **party != Party::Unnamed)
}

fn check_filter(components: &[ComponentData]) -> Result<(), ApiError> {
    let mut seen = HashSet::default();
    for ComponentData { entity_type, match_type, _match: name, .. } in components {
        if ![USER, CLIENT_ID, IP].contains(&entity_type.as_str()) {
            let code = if entity_type.is_empty() {
                ErrorCode::InvalidRequest
            } else {
                ErrorCode::UnsupportedVersion
            };
            return Err(ApiError::new(code, "the types of entity are user and client-id"));
        }
        if !seen.insert(entity_type)
            || !matches!((*match_type, name), (EXACT, Some(_)) | (DEFAULT | SPECIFIED, None))
        {
            return invalid("a filter has each type once, and a name only for an exact match");
        }
    }
    Ok(())
}

fn passes(filter: &DescribeClientQuotasRequest, entity: &QuotaEntity) -> bool {
    let has = |component: &ComponentData| {
        let party = parties(entity).find(|(kind, _)| *kind == component.entity_type.as_str());
        party.is_some_and(|(_, party)| match party {
            Party::Named(name) if component.match_type == EXACT => component._match.as_deref() == Some(name),
            Party::Default if component.match_type == DEFAULT => true,
            _ => component.match_type == SPECIFIED,
        })
    };
    filter.components.iter().all(has)
        && (!filter.strict || parties(entity).count() == filter.components.len())
}

pub async fn describe_quotas(task: &Task, request: DescribeClientQuotasRequest) -> Result<Vec<u8>, String> {
    let (rights, encoder) = (task.rights(), task.encoder());
    let admitted = rights.check_cluster(Operation::DescribeConfigs).map_err(ApiError::from);
    let outcome = admitted.and_then(|()| check_filter(&request.components));
    let (code, message) = code_and_message(&outcome);
    let reply = DescribeClientQuotasResponse::default().with_error_code(code).with_error_message(message);
    if outcome.is_err() {
        return encoder.encode_reply(&reply.with_entries(None));
    }
    let list = move || {
        let found = rights.image.quotas().iter().filter(|(entity, _)| passes(&request, entity));
        encoder.encode_reply(
            &reply.with_entries(Some(found.map(|(entity, quota)| describe(entity, quota)).collect())),
        )
    };
    task.context.alone(async { task.context.compute(list).await }).await
}

fn describe(entity: &QuotaEntity, quota: &Quota) -> described::EntryData {
    let entity = parties(entity).map(|(kind, party)| {
        let name = if let Party::Named(name) = party { Some(text(name)) } else { None };
        described::EntityData::default().with_entity_type(kind.into()).with_entity_name(name)
    });
    let values = quota.iter().map(|(direction, rate)| {
        described::ValueData::default().with_key(direction.key().into()).with_value(*rate as f64)
    });
    described::EntryData::default().with_entity(entity.collect()).with_values(values.collect())
}

pub async fn alter_quotas(task: &Task, request: AlterClientQuotasRequest) -> AlterClientQuotasResponse {
    let (admitted, mut seen) = (task.rights().check_cluster(Operation::AlterConfigs), HashSet::default());
    let changes = request.entries.iter().map(|entry| {
        admitted?;
        let change = QuotaChange { entity: entity(&entry.entity)?, edits: edits(&entry.ops)? };
        if seen.insert(change.entity.clone()) {
            Ok(change)
        } else {
            invalid("the request names the entity twice")
        }
    });
    let changes = Vec::from_iter(changes);
    let deeds = if request.validate_only { Vec::new() } else { audit::deeds(&changes, audit::quota) };
    let verdicts = task.context.change_sound(changes, Change::AlterQuotas, request.validate_only).await;
    audit::record(task, deeds, &verdicts);
    let entries = request.entries.into_iter().zip(verdicts).map(|(entry, verdict)| {
        let (code, message) = code_and_message(&verdict);
        let entity = entry.entity.into_iter().map(|one| {
            altered::EntityData::default().with_entity_type(one.entity_type).with_entity_name(one.entity_name)
        });
        altered::EntryData::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_entity(entity.collect())
    });
    AlterClientQuotasResponse::default().with_entries(entries.collect())
}

fn entity(parts: &[asked::EntityData]) -> Result<QuotaEntity, ApiError> {
    let mut entity = QuotaEntity::default();
    for part in parts {
        let party = match part.entity_type.as_str() {
            USER => &mut entity.user,
            CLIENT_ID => &mut entity.client_id,
            _ => return invalid("spool has quotas only for the types user and client-id"),
        };
        let named = |name: &StrBytes| Party::Named(name.to_string());
        if std::mem::replace(party, part.entity_name.as_ref().map_or(Party::Default, named)) != Party::Unnamed
        {
            return invalid("the entity has a type twice");
        }
    }
    if parts.is_empty() { invalid("the entity is empty") } else { Ok(entity) }
}

fn edits(ops: &[asked::OpData]) -> Result<Vec<(Direction, Option<u64>)>, ApiError> {
    let mut edits = Vec::new();
    for op in ops {
        let key = excerpt(&op.key, 80);
        let Some(direction) = Direction::ALL.into_iter().find(|direction| direction.key() == key) else {
            return invalid(format!(
                "spool has no quota {key:?}, but only producer_byte_rate and consumer_byte_rate"
            ));
        };
        if edits.iter().any(|(earlier, _)| *earlier == direction) {
            return invalid(format!("{key} is named twice"));
        }
        if !(op.remove || ((1.0..=i64::MAX as f64).contains(&op.value) && op.value.fract() == 0.0)) {
            return invalid(format!("{key} must be a whole number of bytes, 1 or more"));
        }
        edits.push((direction, (!op.remove).then_some(op.value as u64)));
    }
    Ok(edits)
}
