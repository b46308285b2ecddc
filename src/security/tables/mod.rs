//! The ACLs, quotas and users that a cluster stores in its metadata. Nothing here does I/O or reads a clock.

mod acls;
mod hosts;
mod quotas;
mod users;

pub use acls::{
    Acl, Acls, CLUSTER, EVERY_USER, Operation, Pattern, Permission, ResourceType, Rule, Rules, WILDCARD,
};
pub use hosts::Hosts;
pub use quotas::{AppliedQuota, Party, Quota, QuotaEntity, QuotaKind, Quotas, Rate};
pub use users::{Credential, Credentials, ScramHash, Users};
