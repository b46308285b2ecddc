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

impl<'a> Need<'a> {
    /// The operation, the type of the resource, its flag in `spool acls`, and its name.
    fn parts(self) -> (Operation, ResourceType, &'static str, &'a str) {
        match self {
            Self::Topic(operation, name) => (operation, ResourceType::Topic, "topic ", name),
            Self::Group(operation, name) => (operation, ResourceType::Group, "group ", name),
            Self::TransactionalId(operation, id) => {
                (operation, ResourceType::TransactionalId, "transactional-id ", id)
            }
            Self::Cluster(operation) => (operation, ResourceType::Cluster, "cluster", ""),
        }
    }

    /// If `code` is a denial, advice on the one of `needs` that it is about, or else on the first.
    pub fn explain(code: ResponseError, needs: &[Self]) -> Option<String> {
        let denied = denied_resource(code)?;
        let need = needs.iter().find(|need| need.parts().1 == denied).or(needs.first())?;
        let (operation, resource, flag, name) = need.parts();
        let kind =
            if resource == ResourceType::Cluster { "the cluster".into() } else { flag.replace('-', " ") };
        Some(format!(
            "the ACLs do not allow this user {operation} on {kind}{name}; an administrator grants that with \
             `spool acls add --allow-principal User:NAME --operation {operation} --{flag}{name}`"
        ))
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
    /// Adds the missing ACL to an authorization error. An outer call replaces what an inner one has added.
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
