//! DescribeAcls, CreateAcls and DeleteAcls. A change is in force on this broker when its reply leaves.

use std::collections::BTreeSet;

use indexmap::IndexSet;
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::delete_acls_response::{DeleteAclsFilterResult, DeleteAclsMatchingAcl};
use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use kafka_protocol::messages::{
    CreateAclsRequest, CreateAclsResponse, DeleteAclsRequest, DeleteAclsResponse, DescribeAclsRequest,
    DescribeAclsResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::{Encoded, Task, audit, invalid_request, text};
use crate::cluster::controller::{Change, MAX_ENTRIES};
use crate::cluster::membership::Request;
use crate::protocol::{ApiError, ErrorCode};
use crate::security::{Acl, Acls, Operation, Pattern, Permission, ResourceType, WILDCARD};

/// In a filter, for any type, pattern, operation or permission.
const ANY: i8 = 1;
/// The pattern of a filter for all the ACLs that bear on a name.
const MATCH: i8 = 2;
/// Each filter is compared with every ACL.
const MAX_FILTERS: usize = 1000;

fn admit(task: &Task, operation: Operation) -> Result<(), ApiError> {
    task.rights().check_cluster(operation)?;
    if !task.context.broker.shared.settings.security.has_authorizer {
        let why = "the broker has no authorizer; set authorizer.class.name";
        return Err(ApiError::new(ErrorCode::SecurityDisabled, why));
    }
    Ok(())
}

fn check_filter(filter: &DeleteAclsFilter) -> Result<(), ApiError> {
    let is_known = (filter.resource_type_filter == ANY
        || ResourceType::from_code(filter.resource_type_filter).is_some())
        && (matches!(filter.pattern_type_filter, ANY | MATCH)
            || Pattern::from_code(filter.pattern_type_filter).is_some())
        && (filter.operation == ANY || Operation::from_code(filter.operation).is_some())
        && (filter.permission_type == ANY || Permission::from_code(filter.permission_type).is_some());
    is_known
        .then_some(())
        .ok_or(invalid_request("the filter has an unknown type, pattern, operation or permission"))
}

fn passes(filter: &DeleteAclsFilter, acl: &Acl) -> bool {
    let is = |wanted: i8, code: i8| wanted == ANY || wanted == code;
    let reads = |wanted: &Option<StrBytes>, text: &str| wanted.as_deref().is_none_or(|wanted| wanted == text);
    let has_name = match (filter.pattern_type_filter, filter.resource_name_filter.as_deref(), acl.pattern) {
        (MATCH, None, _) => true,
        (MATCH, Some(name), Pattern::Literal) => acl.name == name || acl.name == WILDCARD,
        (MATCH, Some(name), Pattern::Prefixed) => name.starts_with(&acl.name),
        (pattern, ..) => is(pattern, acl.pattern as i8) && reads(&filter.resource_name_filter, &acl.name),
    };
    has_name
        && is(filter.resource_type_filter, acl.resource as i8)
        && reads(&filter.principal_filter, &acl.principal)
        && reads(&filter.host_filter, &acl.rule.host)
        && is(filter.operation, acl.rule.operation as i8)
        && is(filter.permission_type, acl.rule.permission as i8)
}

pub async fn describe_acls(task: &Task, request: DescribeAclsRequest) -> Encoded {
    let filter = DeleteAclsFilter::default()
        .with_resource_type_filter(request.resource_type_filter)
        .with_resource_name_filter(request.resource_name_filter)
        .with_pattern_type_filter(request.pattern_type_filter)
        .with_principal_filter(request.principal_filter)
        .with_host_filter(request.host_filter)
        .with_operation(request.operation)
        .with_permission_type(request.permission_type);
    let outcome = admit(task, Operation::Describe).and(check_filter(&filter));
    let reply = reply_for!(DescribeAclsResponse, &outcome);
    if outcome.is_err() {
        return task.encoder().encode_reply(&reply);
    }
    let acls = task.context.catalog().image.acls().clone();
    let describe = move || {
        let found: Vec<_> = acls.iter().filter(|acl| passes(&filter, acl)).collect();
        let resources =
            found.chunk_by(|a, b| (a.resource, a.pattern, &a.name) == (b.resource, b.pattern, &b.name));
        reply.with_resources(resources.map(describe_resource).collect())
    };
    task.context.alone(task.encode_on_worker(describe)).await
}

fn describe_resource(acls: &[Acl]) -> DescribeAclsResource {
    let describe = |Acl { principal, rule, .. }: &Acl| {
        AclDescription::default()
            .with_principal(text(principal))
            .with_host(text(&rule.host))
            .with_operation(rule.operation as i8)
            .with_permission_type(rule.permission as i8)
    };
    DescribeAclsResource::default()
        .with_resource_type(acls[0].resource as i8)
        .with_resource_name(text(&acls[0].name))
        .with_pattern_type(acls[0].pattern as i8)
        .with_acls(acls.iter().map(describe).collect())
}

fn parse(asked: &AclCreation) -> Result<Acl, ApiError> {
    let codes = [asked.resource_type, asked.resource_pattern_type, asked.operation, asked.permission_type];
    Acl::from_codes(codes, &asked.resource_name, &asked.principal, &asked.host)
        .ok_or(invalid_request("an ACL has one known type, pattern, operation and permission"))
}

pub async fn create_acls(task: &Task, request: CreateAclsRequest) -> CreateAclsResponse {
    let admitted = admit(task, Operation::Alter);
    let acls = request.creations.iter().map(|asked| admitted.clone().and(parse(asked))).collect();
    let verdicts = audit::change(task, acls, Change::CreateAcls, |acl| audit::acl("added", acl)).await;
    let results = verdicts.iter().map(|verdict| reply_for!(AclCreationResult, verdict));
    CreateAclsResponse::default().with_results(results.collect())
}

pub async fn delete_acls(task: &Task, request: DeleteAclsRequest) -> DeleteAclsResponse {
    let count = request.filters.len();
    let results = delete(task, request.filters).await.unwrap_or_else(|error| vec![Err(error); count]);
    let results = results.into_iter().map(|result| {
        reply_for!(DeleteAclsFilterResult, &result).with_matching_acls(result.unwrap_or_default())
    });
    DeleteAclsResponse::default().with_filter_results(results.collect())
}

/// The filters are applied to an image that has every change made before the request.
async fn delete(
    task: &Task,
    filters: Vec<DeleteAclsFilter>,
) -> Result<Vec<Result<Vec<DeleteAclsMatchingAcl>, ApiError>>, ApiError> {
    admit(task, Operation::Alter)?;
    if filters.len() > MAX_FILTERS {
        return Err(invalid_request(format!("a request has at most {MAX_FILTERS} filters")));
    }
    task.context.control(Request::Barrier).await?;
    let acls = task.context.catalog().image.acls().clone();
    let (selected, found) = task.context.compute(move || select(&acls, &filters)).await;
    let removed = selected.iter().cloned().map(Ok).collect();
    let verdicts = audit::change(task, removed, Change::DeleteAcls, |acl| audit::acl("removed", acl)).await;
    let describe = |position: usize| {
        let acl = &selected[position];
        reply_for!(DeleteAclsMatchingAcl, &verdicts[position])
            .with_resource_type(acl.resource as i8)
            .with_resource_name(text(&acl.name))
            .with_pattern_type(acl.pattern as i8)
            .with_principal(text(&acl.principal))
            .with_host(text(&acl.rule.host))
            .with_operation(acl.rule.operation as i8)
            .with_permission_type(acl.rule.permission as i8)
    };
    Ok(found.into_iter().map(|found| Ok(found?.into_iter().map(describe).collect())).collect())
}

/// The ACLs that any filter passes, and for each filter the positions of its own among them.
fn select(
    acls: &Acls,
    filters: &[DeleteAclsFilter],
) -> (IndexSet<Acl>, Vec<Result<BTreeSet<usize>, ApiError>>) {
    let (all, mut selected, mut room) = (acls.iter().collect::<Vec<_>>(), IndexSet::new(), MAX_ENTRIES);
    let found = filters.iter().map(|filter| {
        check_filter(filter)?;
        let found: Vec<_> = all.iter().filter(|acl| passes(filter, acl)).collect();
        room = room
            .checked_sub(found.len())
            .ok_or(ApiError::new(ErrorCode::PolicyViolation, "the reply is full; use fewer filters"))?;
        Ok(found.into_iter().map(|acl| selected.insert_full(acl.clone()).0).collect())
    });
    let found = found.collect();
    (selected, found)
}
