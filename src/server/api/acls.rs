//! DescribeAcls, CreateAcls and DeleteAcls, as a Kafka without an authorizer answers them.

use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::delete_acls_response::DeleteAclsFilterResult;
use kafka_protocol::messages::{
    CreateAclsRequest, CreateAclsResponse, DeleteAclsRequest, DeleteAclsResponse, DescribeAclsRequest,
    DescribeAclsResponse,
};

use super::Task;
use crate::protocol::ErrorCode;

const CODE: ErrorCode = ErrorCode::SecurityDisabled;
const MESSAGE: &str = "the broker has no authorizer";

pub async fn describe_acls(_: &Task, _: DescribeAclsRequest) -> DescribeAclsResponse {
    DescribeAclsResponse::default().with_error_code(CODE.code()).with_error_message(Some(MESSAGE.into()))
}

pub async fn create_acls(_: &Task, request: CreateAclsRequest) -> CreateAclsResponse {
    let result = AclCreationResult::default().with_error_code(CODE.code());
    let result = result.with_error_message(Some(MESSAGE.into()));
    CreateAclsResponse::default().with_results(vec![result; request.creations.len()])
}

pub async fn delete_acls(_: &Task, request: DeleteAclsRequest) -> DeleteAclsResponse {
    let result = DeleteAclsFilterResult::default().with_error_code(CODE.code());
    let result = result.with_error_message(Some(MESSAGE.into()));
    DeleteAclsResponse::default().with_filter_results(vec![result; request.filters.len()])
}
