//! Kafka's SCRAM users, ACLs and quotas. They pass the checks that they would as requests.

use std::collections::BTreeMap;

use serde::Serialize;

use super::kraft::{self, Metadata};
use super::{Observer, some_of};
use crate::config::Settings;
use crate::controller::{Change, Controller, QuotaChange, UserChange};
use crate::metadata::{
    Acl, Credential, Direction, Image, Operation, Party, Pattern, Permission, QuotaEntity, Record,
    ResourceType, Rule, ScramHash,
};

/// Of what is carried over.
#[derive(Default, Serialize)]
pub struct Counts {
    pub users: usize,
    pub acls: usize,
    pub quotas: usize,
}

pub fn carry_over(
    kafka: &Metadata,
    settings: &Settings,
    records: &mut Vec<Record>,
    observer: &dyn Observer,
) -> Counts {
    let controller = Controller::new(settings.clone().into());
    let mut carry = |what: &str, translate: Translation| {
        let mut lost = Vec::new();
        let (names, change) = translate(kafka, &mut lost);
        let (made, verdicts) = controller.decide(&Image::default(), change);
        let refused = names.iter().zip(verdicts).filter_map(|(name, verdict)| {
            verdict.err().map(|error| format!("{name} ({})", error.message.unwrap_or_default()))
        });
        lost.extend(refused);
        if !lost.is_empty() {
            observer.warn(&format!("NOT carried over, of the {what}: {}", some_of(lost)));
        }
        let count = made.len();
        records.extend(made);
        count
    };
    let (users, acls, quotas) = (carry("SCRAM users", users), carry("ACLs", acls), carry("quotas", quotas));
    if acls > 0 && !settings.security.has_authorizer {
        observer.warn("the ACLs have no effect until authorizer.class.name is set");
    }
    Counts { users, acls, quotas }
}

/// Returns a change with a name for each item, and adds to the list what spool has no words for.
type Translation = fn(&Metadata, &mut Vec<String>) -> (Vec<String>, Change);

fn users(kafka: &Metadata, lost: &mut Vec<String>) -> (Vec<String>, Change) {
    let mut users = BTreeMap::<&String, Vec<_>>::new();
    for ((user, mechanism), stored) in &kafka.credentials {
        let kraft::Credential { salt, stored_key, server_key, iterations } = stored.clone();
        let credential = Credential { iterations: iterations.max(0) as u32, salt, stored_key, server_key };
        match ScramHash::from_code(*mechanism as i8) {
            Some(hash) => users.entry(user).or_default().push((hash, Some(credential))),
            None => lost.push(format!("{user:?}")),
        }
    }
    let change =
        |(user, edits): (&String, _)| (format!("{user:?}"), UserChange { user: user.clone(), edits });
    let (names, changes) = users.into_iter().map(change).unzip();
    (names, Change::AlterUsers(changes))
}

fn acls(kafka: &Metadata, lost: &mut Vec<String>) -> (Vec<String>, Change) {
    let translate = |acl: &kraft::Acl| {
        Some(Acl {
            resource: ResourceType::from_code(acl.resource_type as i8)?,
            pattern: Pattern::from_code(acl.pattern_type as i8)?,
            name: acl.resource_name.clone(),
            principal: acl.principal.clone(),
            rule: Rule {
                host: acl.host.clone(),
                operation: Operation::from_code(acl.operation as i8)?,
                permission: Permission::from_code(acl.permission as i8)?,
            },
        })
    };
    let (mut names, mut acls) = (Vec::new(), Vec::new());
    for acl in kafka.acls.values() {
        let (name, translated) = (format!("{:?} on {:?}", acl.principal, acl.resource_name), translate(acl));
        if translated.is_some() { &mut names } else { &mut *lost }.push(name);
        acls.extend(translated);
    }
    (names, Change::CreateAcls(acls))
}

fn quotas(kafka: &Metadata, lost: &mut Vec<String>) -> (Vec<String>, Change) {
    let mut quotas = BTreeMap::<QuotaEntity, Vec<_>>::new();
    for ((parts, key), rate) in &kafka.quotas {
        let party = |kind: &str| {
            parts.get(kind).map_or(Party::Unnamed, |name| name.clone().map_or(Party::Default, Party::Named))
        };
        let entity = QuotaEntity { user: party("user"), client_id: party("client-id") };
        match Direction::ALL.into_iter().find(|direction| direction.key() == key) {
            Some(direction) if entity != QuotaEntity::default() => {
                quotas.entry(entity).or_default().push((direction, Some((*rate as u64).max(1))))
            }
            _ => {
                let whose = parts
                    .iter()
                    .map(|(kind, name)| format!("{kind} {:?}", name.as_deref().unwrap_or("<default>")));
                lost.push(format!("{} of {}", key.escape_debug(), Vec::from_iter(whose).join(" and ")));
            }
        }
    }
    let change = |(entity, edits)| (format!("{entity:?}"), QuotaChange { entity, edits });
    let (names, changes) = quotas.into_iter().map(change).unzip();
    (names, Change::AlterQuotas(changes))
}
