//! Changing who may do what: ACLs, SCRAM credentials and quotas. An item that changes nothing makes no record.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::{Decided, decide_each, invalid_request};
use crate::cluster::metadata::{Image, Record};
use crate::config::Level;
use crate::protocol::{ApiError, ErrorCode, excerpt};
use crate::security::{
    Acl, CLUSTER, Credential, Hosts, Party, Pattern, QuotaEntity, QuotaKind, Rate, ResourceType, ScramHash,
    WILDCARD,
};

/// The most ACLs, the most users, and the most entities with a quota.
pub const MAX_ENTRIES: usize = 100_000;
/// For a resource's name, a principal, a user, a client id and a salt.
const MAX_NAME_BYTES: usize = 512;
const ITERATIONS: std::ops::RangeInclusive<u32> = 4096..=16_384;

/// The user gets all of the edits or none. An edit without a credential deletes one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UserChange {
    pub user: String,
    pub edits: Vec<(ScramHash, Option<Credential>)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QuotaChange {
    pub entity: QuotaEntity,
    pub edits: Vec<(QuotaKind, Option<Rate>)>,
}

impl QuotaChange {
    /// Checks Kafka's names and values. An edit without a value removes that quota.
    pub fn parse<'a>(
        entity: QuotaEntity,
        asked: impl IntoIterator<Item = (&'a str, Option<f64>)>,
    ) -> Result<Self, String> {
        let mut edits = Vec::new();
        for (key, value) in asked {
            let Some(kind) = QuotaKind::all_for(&entity).find(|kind| kind.key() == key) else {
                let known = Vec::from_iter(QuotaKind::all_for(&entity).map(QuotaKind::key)).join(", ");
                return Err(format!(
                    "there is no quota {:?} for such an entity, only {known}",
                    excerpt(key, 80)
                ));
            };
            if edits.iter().any(|(earlier, _)| *earlier == kind) {
                return Err(format!("{key} is named twice"));
            }
            edits.push((kind, value.map(|value| kind.rate(value)).transpose()?));
        }
        Ok(Self { entity, edits })
    }

    pub(super) fn level(&self) -> Level {
        self.entity.level(self.edits.iter().map(|(kind, _)| *kind))
    }
}

pub(super) fn count_entry(count: &mut usize, what: &str) -> Result<(), ApiError> {
    if *count >= MAX_ENTRIES {
        let message = format!("the cluster has {MAX_ENTRIES} {what}, which is the most; delete some");
        return Err(ApiError::new(ErrorCode::PolicyViolation, message));
    }
    *count += 1;
    Ok(())
}

fn is_name(text: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&text.len()) && !text.contains(char::is_control)
}

fn check_acl(acl: &Acl) -> Result<(), ApiError> {
    let problem = if !is_name(&acl.name) || !is_name(&acl.principal) {
        "a resource's name and a principal have 1 to 512 bytes, and no control characters"
    } else if acl.resource == ResourceType::Cluster && acl.name != CLUSTER {
        "the only name of the cluster is kafka-cluster"
    } else if !acl.principal.contains(':') {
        "a principal is a type and a name, as in User:alice"
    } else if acl.pattern == Pattern::Prefixed && acl.name == WILDCARD {
        "* stands for every name only as a literal pattern"
    } else if let Err(advice) = acl.rule.host.parse::<Hosts>() {
        advice
    } else {
        return Ok(());
    };
    Err(invalid_request(problem))
}

pub(super) fn create_acls(image: &Image, acls: Vec<Acl>) -> Decided<()> {
    let mut count = image.acls().count();
    decide_each(acls, |acl| {
        check_acl(&acl)?;
        if image.acls().contains(&acl) {
            return Ok(None);
        }
        count_entry(&mut count, "ACLs").map(|()| Some(Record::AclAdded(acl)))
    })
}

pub(super) fn delete_acls(image: &Image, acls: Vec<Acl>) -> Decided<()> {
    decide_each(acls, |acl| Ok(image.acls().contains(&acl).then_some(Record::AclRemoved(acl))))
}

pub(super) fn alter_users(image: &Image, changes: Vec<UserChange>) -> Decided<()> {
    let unacceptable = |message| Err(ApiError::new(ErrorCode::UnacceptableCredential, message));
    let mut count = image.users().len();
    decide_each(changes, |UserChange { user, edits }| {
        if !is_name(&user) {
            return unacceptable("a user's name has 1 to 512 bytes, and no control characters");
        }
        let before = image.users().get(user.as_str());
        let mut credentials = before.map(|before| (**before).clone()).unwrap_or_default();
        for (hash, credential) in edits {
            match credential {
                Some(new) if !ITERATIONS.contains(&new.iterations) => {
                    return unacceptable("a credential has 4096 to 16384 iterations");
                }
                Some(new) if !(1..=MAX_NAME_BYTES).contains(&new.salt.len()) => {
                    return unacceptable("a salt has 1 to 512 bytes");
                }
                Some(new) => drop(credentials.insert(hash, new)),
                None if credentials.remove(&hash).is_some() => {}
                None => {
                    return Err(ApiError::new(ErrorCode::ResourceNotFound, "there is no such credential"));
                }
            }
        }
        if before.is_none() {
            count_entry(&mut count, "users")?;
        }
        Ok(Some(Record::UserChanged { user, credentials }))
    })
}

pub(super) fn alter_quotas(image: &Image, changes: Vec<QuotaChange>) -> Decided<()> {
    let mut count = image.quotas().len();
    decide_each(changes, |QuotaChange { entity, edits }| {
        // A client need not give an id, and then has the empty one.
        let is_bad =
            |party: &Party| matches!(party, Party::Named(name) if !name.is_empty() && !is_name(name));
        if is_bad(&entity.user) || is_bad(&entity.client_id) {
            return Err(invalid_request("a name has at most 512 bytes, and no control characters"));
        }
        if matches!(&entity.ip, Party::Named(name) if name.parse::<IpAddr>().is_err()) {
            return Err(invalid_request("an ip is one IP address, and neither a name nor a subnet"));
        }
        let before = image.quotas().get(&entity).map(|before| (**before).clone()).unwrap_or_default();
        let mut quota = before.clone();
        for (kind, rate) in edits {
            match rate {
                Some(rate) => quota.insert(kind, rate),
                None => quota.remove(&kind),
            };
        }
        if before.is_empty() && !quota.is_empty() {
            count_entry(&mut count, "quotas")?;
        }
        Ok((quota != before).then_some(Record::QuotaChanged { entity, quota }))
    })
}
