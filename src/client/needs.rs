//! Names the ACL behind a refusal. A broker's error code gives only the type of the resource.

use kafka_protocol::ResponseError;

use super::Error;
use crate::security::{Operation, ResourceType};

/// An operation that a request takes on a resource.
#[derive(Clone, Copy)]
pub enum Need<'a> {
    Topic(Operation, &'a str),
    Group(Operation, &'a str),
    TransactionalId(Operation, &'a str),
    Cluster(Operation),
}

impl Need<'_> {
    fn resource(self) -> ResourceType {
        match self {
            Self::Topic(..) => ResourceType::Topic,
            Self::Group(..) => ResourceType::Group,
            Self::TransactionalId(..) => ResourceType::TransactionalId,
            Self::Cluster(_) => ResourceType::Cluster,
        }
    }

    fn advice(self) -> String {
        let (operation, target, flag) = match self {
            Self::Topic(operation, name) => (operation, format!("topic {name}"), format!("topic {name}")),
            Self::Group(operation, name) => (operation, format!("group {name}"), format!("group {name}")),
            Self::TransactionalId(operation, name) => {
                (operation, format!("transactional id {name}"), format!("transactional-id {name}"))
            }
            Self::Cluster(operation) => (operation, "the cluster".into(), "cluster".into()),
        };
        format!(
            "the ACLs do not allow this user {operation} on {target}; an administrator grants that with \
             `spool acls add --allow-principal User:NAME --operation {operation} --{flag}`"
        )
    }

    /// If `code` is a denial, advice on the one of `needs` that it is about, or else on the first.
    pub fn explain(code: ResponseError, needs: &[Self]) -> Option<String> {
        let denied = denied_resource(code)?;
        needs.iter().find(|need| need.resource() == denied).or(needs.first()).map(|need| need.advice())
    }
}

pub(super) fn denied_resource(code: ResponseError) -> Option<ResourceType> {
    Some(match code {
        ResponseError::TopicAuthorizationFailed => ResourceType::Topic,
        ResponseError::GroupAuthorizationFailed => ResourceType::Group,
        ResponseError::TransactionalIdAuthorizationFailed => ResourceType::TransactionalId,
        ResponseError::ClusterAuthorizationFailed => ResourceType::Cluster,
        _ => return None,
    })
}

pub trait Needing {
    /// Says what a denial has lacked. The outermost caller, who knows the purpose, has the last word.
    fn needing(self, needs: &[Need]) -> Self;
}

impl<T> Needing for Result<T, Error> {
    fn needing(mut self, needs: &[Need]) -> Self {
        if let Err(Error::Refused { code, detail, .. }) = &mut self {
            *detail = Need::explain(*code, needs).or(detail.take());
        }
        self
    }
}
