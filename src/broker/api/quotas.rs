//! DescribeClientQuotas and AlterClientQuotas.

use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::{
    AlterClientQuotasRequest, AlterClientQuotasResponse, DescribeClientQuotasRequest,
    DescribeClientQuotasResponse, alter_client_quotas_request as asked,
    alter_client_quotas_response as altered, describe_client_quotas_response as described,
};

use super::{Encoded, Task, audit, invalid_request, text};
use crate::cluster::controller::{Change, QuotaChange};
use crate::io::random::HashSet;
use crate::protocol::{ApiError, ErrorCode};
use crate::security::{Operation, Quota, QuotaEntity};

/// Kafka's numbers for what a filter's component matches.
const EXACT: i8 = 0;
const DEFAULT: i8 = 1;
const SPECIFIED: i8 = 2;

fn check_filter(components: &[ComponentData]) -> Result<(), ApiError> {
    let mut seen = HashSet::default();
    for ComponentData { entity_type, match_type, _match: name, .. } in components {
        if ![QuotaEntity::USER, QuotaEntity::CLIENT_ID, QuotaEntity::IP].contains(&entity_type.as_str()) {
            let why = "the types of entity are user, client-id and ip";
            return Err(match entity_type.as_str() {
                "" => invalid_request(why),
                _ => ApiError::new(ErrorCode::UnsupportedVersion, why),
            });
        }
        if !seen.insert(entity_type.as_str())
            || !matches!((*match_type, name), (EXACT, Some(_)) | (DEFAULT | SPECIFIED, None))
        {
            return Err(invalid_request("a filter has each type once, and a name only for an exact match"));
        }
    }
    if seen.len() > 1 && seen.contains(QuotaEntity::IP) {
        return Err(invalid_request("an ip goes with neither a user nor a client-id"));
    }
    Ok(())
}

fn passes(filter: &DescribeClientQuotasRequest, entity: &QuotaEntity) -> bool {
    let has = |component: &ComponentData| {
        let part = entity.parts().find(|(kind, _)| *kind == component.entity_type.as_str());
        part.is_some_and(|(_, name)| component.match_type == SPECIFIED || component._match.as_deref() == name)
    };
    filter.components.iter().all(has) && (!filter.strict || entity.parts().count() == filter.components.len())
}

pub async fn describe_quotas(task: &Task, request: DescribeClientQuotasRequest) -> Encoded {
    let catalog = task.context.catalog();
    let admitted = task.rights().check_cluster(Operation::DescribeConfigs).map_err(ApiError::from);
    let outcome = admitted.and_then(|()| check_filter(&request.components));
    let reply = reply_for!(DescribeClientQuotasResponse, &outcome);
    if outcome.is_err() {
        return task.encoder().encode_reply(&reply.with_entries(None));
    }
    let list = move || {
        let found = catalog.image.quotas().iter().filter(|(entity, _)| passes(&request, entity));
        reply.with_entries(Some(found.map(|(entity, quota)| describe(entity, quota)).collect()))
    };
    task.context.alone(task.encode_on_worker(list)).await
}

fn describe(entity: &QuotaEntity, quota: &Quota) -> described::EntryData {
    let entity = entity.parts().map(|(kind, name)| {
        described::EntityData::default().with_entity_type(kind.into()).with_entity_name(name.map(text))
    });
    let values = quota
        .iter()
        .map(|(kind, rate)| described::ValueData::default().with_key(kind.key().into()).with_value(rate.0));
    described::EntryData::default().with_entity(entity.collect()).with_values(values.collect())
}

pub async fn alter_quotas(task: &Task, request: AlterClientQuotasRequest) -> AlterClientQuotasResponse {
    let (admitted, mut seen) = (task.rights().check_cluster(Operation::AlterConfigs), HashSet::default());
    let changes = request.entries.iter().map(|entry| {
        admitted?;
        let change = parse(entry).map_err(invalid_request)?;
        if !seen.insert(change.entity.clone()) {
            return Err(invalid_request("the request names the entity twice"));
        }
        Ok(change)
    });
    let verdicts = if request.validate_only {
        task.context.change_valid(changes.collect(), Change::AlterQuotas, true).await
    } else {
        audit::change(task, changes.collect(), Change::AlterQuotas, audit::quota).await
    };
    let entries = request.entries.into_iter().zip(verdicts).map(|(entry, verdict)| {
        let entity = entry.entity.into_iter().map(|one| {
            altered::EntityData::default().with_entity_type(one.entity_type).with_entity_name(one.entity_name)
        });
        reply_for!(altered::EntryData, &verdict).with_entity(entity.collect())
    });
    AlterClientQuotasResponse::default().with_entries(entries.collect())
}

fn parse(entry: &asked::EntryData) -> Result<QuotaChange, String> {
    let parts = entry.entity.iter().map(|part| (part.entity_type.as_str(), part.entity_name.as_deref()));
    let edits = entry.ops.iter().map(|op| (op.key.as_str(), (!op.remove).then_some(op.value)));
    QuotaChange::parse(QuotaEntity::from_parts(parts)?, edits)
}
