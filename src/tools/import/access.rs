//! Kafka's SCRAM users, ACLs and quotas. They pass the checks that they would as requests.
//!
//! What is left behind and so lets a client do less than in Kafka gets a warning. What may give it wider access
//! stops the import.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;

use serde::Serialize;

use super::kraft::{self, Metadata, OF_BROKER};
use super::some_of;
use crate::cluster::controller::{Change, Controller, QuotaChange, UserChange};
use crate::cluster::metadata::{Image, Record};
use crate::config::{Overrides, Settings};
use crate::security::{Acl, Acls, Pattern, Permission, QuotaEntity, ResourceType, ScramHash, WILDCARD};

/// How many users, ACLs and quotas are carried over.
#[derive(Default, Serialize)]
pub struct Counts {
    pub users: usize,
    pub acls: usize,
    pub quotas: usize,
}

/// Adds users, ACLs and quotas to `records`. Also returns each way in which access would widen, with its remedy.
pub fn carry_over(
    kafka: &Metadata,
    settings: &Settings,
    records: &mut Vec<Record>,
    warn: &mut dyn FnMut(&str),
) -> (Counts, Vec<String>) {
    let controller = Controller::new(settings.clone().into());
    let mut translator = Translator { controller, settings, warn, records, wider_access: Vec::new() };
    let counts = Counts {
        users: translator.users(kafka),
        acls: translator.acls(kafka),
        quotas: translator.quotas(kafka),
    };
    (counts, translator.wider_access)
}

struct Translator<'a> {
    controller: Controller,
    settings: &'a Settings,
    warn: &'a mut dyn FnMut(&str),
    records: &'a mut Vec<Record>,
    wider_access: Vec<String>,
}

impl Translator<'_> {
    /// Has the controller check `items`: each is its original in Kafka, and its translation or an error. Returns how many
    /// records they have made, and those that are left behind, with the reason.
    fn carry<K, T: Clone>(
        &mut self,
        items: impl IntoIterator<Item = (K, Result<T, String>)>,
        change: fn(Vec<T>) -> Change,
    ) -> (usize, Vec<(K, String)>) {
        let (mut originals, mut valid, mut lost) = (Vec::new(), Vec::new(), Vec::new());
        let is_held_back = |item: &T| {
            self.settings.cluster.held_level.is_some_and(|held| change(vec![item.clone()]).level() > held)
        };
        for (original, item) in items {
            match item {
                Ok(item) if is_held_back(&item) => {
                    lost.push((original, "spool.feature.level is too low".to_owned()))
                }
                Ok(item) => {
                    originals.push(original);
                    valid.push(item);
                }
                Err(why) => lost.push((original, why)),
            }
        }
        let (made, verdicts) = self.controller.decide(&Image::default(), change(valid));
        for (original, verdict) in originals.into_iter().zip(verdicts) {
            lost.extend(verdict.err().map(|error| (original, error.message.unwrap_or_default().into())));
        }
        let count = made.len();
        self.records.extend(made);
        (count, lost)
    }

    fn users(&mut self, kafka: &Metadata) -> usize {
        let (mut users, mut unknown) = (BTreeMap::<&String, Vec<_>>::new(), Vec::new());
        for ((user, mechanism), stored) in &kafka.credentials {
            match ScramHash::from_code(*mechanism as i8) {
                Some(hash) => users.entry(user).or_default().push((hash, Some(stored.clone()))),
                None => unknown.push((user, Err("its mechanism is unknown".to_owned()))),
            }
        }
        let changes =
            users.into_iter().map(|(user, edits)| (user, Ok(UserChange { user: user.clone(), edits })));
        let (count, lost) = self.carry(changes.chain(unknown), Change::AlterUsers);
        if !lost.is_empty() {
            let lost = lost.iter().map(|(user, why)| format!("{user:?} ({why})"));
            (self.warn)(&format!("NOT carried over, of the SCRAM users: {}", some_of(lost)));
        }
        count
    }

    fn acls(&mut self, kafka: &Metadata) -> usize {
        let unknown = || "its type, pattern, operation or permission is unknown".to_owned();
        let translate =
            |acl: &kraft::Acl| Acl::from_codes(acl.codes, &acl.resource_name, &acl.principal, &acl.host);
        let translated = kafka.acls.values().map(|acl| (acl, translate(acl).ok_or_else(unknown)));
        let (count, lost) = self.carry(translated, Change::CreateAcls);
        let (carried, security) = (Image::from_records(self.records.clone()), &self.settings.security);
        let (mut denials, mut last_guards, mut harmless) = (Vec::new(), Vec::new(), Vec::new());
        for (acl, why) in lost {
            let [.., permission] = acl.codes;
            let list = if permission != Permission::Allow as i8 {
                &mut denials
            } else if security.allows_all_without_acls && !stays_closed(acl, carried.acls()) {
                &mut last_guards
            } else {
                &mut harmless
            };
            list.push(format!("{:?} at {:?} on {:?} ({why})", acl.principal, acl.host, acl.resource_name));
        }
        if !harmless.is_empty() {
            (self.warn)(&format!("NOT carried over, of the ACLs that allow: {}", some_of(harmless)));
        }
        let newly_matched = carried.acls().iter().filter(|acl| {
            acl.rule.permission == Permission::Allow && is_never_matched_in_kafka(&acl.rule.host)
        });
        let newly_matched = Vec::from_iter(
            newly_matched.map(|acl| format!("{:?} at {:?} on {:?}", acl.principal, acl.rule.host, acl.name)),
        );
        if !newly_matched.is_empty() {
            self.wider_access.push(format!(
                "these ACLs allow an address that Kafka never matches in that spelling, and spool does: {}; write \
                 each as a subnet of one address in Kafka, or remove it",
                some_of(newly_matched)
            ));
        }
        self.note_wider_access("these denials cannot be carried over", denials);
        self.note_wider_access(
            "these ACLs cannot be carried over, and without them allow.everyone.if.no.acl.found opens their resources",
            last_guards,
        );
        if !kafka.acls.is_empty() && !security.has_authorizer {
            self.wider_access.push(format!(
                "Kafka has ACLs ({}), which have no effect without authorizer.class.name; give Kafka's \
                 server.properties with --config",
                kafka.acls.len()
            ));
        }
        count
    }

    fn quotas(&mut self, kafka: &Metadata) -> usize {
        let name = |parts: &kraft::QuotaEntity| {
            let whose = parts.iter().map(|(kind, name)| {
                format!("{} {:?}", kind.escape_debug(), name.as_deref().unwrap_or("<default>"))
            });
            Vec::from_iter(whose).join(" and ")
        };
        let (mut by_entity, mut unknown) = (BTreeMap::<_, QuotaChange>::new(), Vec::new());
        for ((parts, key), rate) in &kafka.quotas {
            let entity =
                QuotaEntity::from_parts(parts.iter().map(|(kind, name)| (kind.as_str(), name.as_deref())));
            // Older releases of Kafka accepted a byte rate of 0, which spool refuses.
            let rate = if key.ends_with("_byte_rate") { rate.trunc().max(1.0) } else { *rate };
            let parse = |entity| QuotaChange::parse(entity, [(&**key, Some(rate))]);
            match entity.map_err(str::to_owned).and_then(parse) {
                Ok(change) => {
                    let all = by_entity.entry(parts).and_modify(|all| all.edits.extend(&change.edits));
                    all.or_insert(change);
                }
                Err(why) => unknown.push((parts, Err(why))),
            }
        }
        let changes = by_entity.into_iter().map(|(parts, change)| (parts, Ok(change)));
        let (count, lost) = self.carry(changes.chain(unknown), Change::AlterQuotas);
        let lost = lost.into_iter().map(|(parts, why)| format!("{} ({why})", name(parts)));
        self.note_wider_access("quotas of these cannot be carried over", lost.collect());
        count
    }

    fn note_wider_access(&mut self, what: &str, lost: Vec<String>) {
        if !lost.is_empty() {
            self.wider_access.push(format!("{what}: {}; replace or remove them in Kafka", some_of(lost)));
        }
    }
}

/// Kafka compares an ACL's host with the client's IPv6 address as Java writes it: all eight groups, in lower case.
fn is_never_matched_in_kafka(host: &str) -> bool {
    host.parse().is_ok_and(|address: Ipv6Addr| {
        address.to_ipv4_mapped().is_some()
            || address.segments().map(|group| format!("{group:x}")).join(":") != host
    })
}

/// Whether every resource that `lost` names is named by one of `carried` too.
fn stays_closed(lost: &kraft::Acl, carried: &Acls) -> bool {
    let [resource_type, pattern_type, ..] = lost.codes;
    let Some(resource) = ResourceType::from_code(resource_type) else { return false };
    let has_literal = |name| carried.rules(resource, Pattern::Literal, name).is_some();
    let has_prefix = || carried.for_prefixes(resource, &lost.resource_name).next().is_some();
    has_literal(WILDCARD)
        || match Pattern::from_code(pattern_type) {
            Some(Pattern::Literal) => {
                lost.resource_name != WILDCARD && (has_literal(&lost.resource_name) || has_prefix())
            }
            Some(Pattern::Prefixed) => has_prefix(),
            None => false,
        }
}

/// Other ways in which the import would widen access. `carried` are the changed settings that spool gets: those
/// of all brokers, and those of the only one.
pub fn other_wider_access(kafka: &Metadata, settings: &Settings, carried: [&Overrides; 2]) -> Vec<String> {
    let mut wider_access = Vec::new();
    let mut lost = Vec::new();
    for ((_, owner), changed) in kafka.settings.iter().filter(|((kind, _), _)| *kind == OF_BROKER) {
        let (carried, whose) = match owner.as_str() {
            "" => (carried[0], "all brokers".to_owned()),
            id => (carried[1], format!("broker {}", id.escape_debug())),
        };
        let guards =
            changed.iter().filter(|(key, value)| restricts_access(key) && carried.get(*key) != Some(value));
        // Only the key is named, since the value may be a secret.
        lost.extend(guards.map(|(key, _)| format!("{} of {whose}", key.escape_debug())));
    }
    if !lost.is_empty() {
        wider_access.push(format!(
            "these changed settings say who gets in, and cannot be carried over: {}; move them into the \
             server.properties, and delete them in Kafka",
            some_of(lost)
        ));
    }
    if !kafka.unknown.is_empty() {
        wider_access.push(format!(
            "the metadata has records that are newer than Kafka 4.4 and may restrict clients, of the types {}; copy \
             this cluster with MirrorMaker",
            some_of(&kafka.unknown)
        ));
    }
    if kafka.may_be_outdated && (settings.security.has_authorizer || !kafka.acls.is_empty()) {
        wider_access
            .push("a copy of the metadata cannot be read, and may have later denials; restore it".to_owned());
    }
    wider_access
}

/// Whether a setting restricts who may connect. `ssl.key*` only identifies the broker, so it does not.
fn restricts_access(key: &str) -> bool {
    let of_listener = key.strip_prefix("listener.name.").and_then(|rest| rest.split_once('.'));
    let name = of_listener.map_or(key, |(_, name)| name);
    let starts = ["ssl.", "principal.", "listener", "max.connection"];
    name.contains("sasl.")
        || (starts.iter().any(|start| name.starts_with(start)) && !name.starts_with("ssl.key"))
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;

    use super::*;

    const AUTHORIZER: &str = "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer";
    const OPEN: &str = "allow.everyone.if.no.acl.found=true";

    /// The messages about wider access, and the warnings.
    fn import(kafka: &Metadata, settings: &[&str]) -> (String, String) {
        let settings = Vec::from_iter(settings.iter().map(ToString::to_string));
        let (settings, mut warnings) = (crate::config::load(None, &settings).unwrap().0, String::new());
        let (_, mut wider_access) =
            carry_over(kafka, &settings, &mut Vec::new(), &mut |text| warnings += text);
        wider_access.extend(other_wider_access(kafka, &settings, [&Overrides::new(); 2]));
        (wider_access.concat(), warnings)
    }

    /// With nothing `expected`, it must say nothing.
    fn says(text: &str, expected: &str) -> bool {
        text.contains(expected) && text.is_empty() == expected.is_empty()
    }

    /// Each is `+`, `-` or an unknown permission, a host, and a topic, of which `a..` is a prefix.
    fn with_acls(acls: &[&str]) -> Metadata {
        let acl = |text: &&str| {
            let [sign, host, name] = text.split(' ').collect::<Vec<_>>()[..] else { panic!("{text}") };
            let permission = ["-", "+", "?"].iter().position(|known| *known == sign).unwrap() as i8 + 2;
            let codes = [2, if name.ends_with("..") { 4 } else { 3 }, 3, permission];
            let resource_name = name.trim_end_matches("..").into();
            (
                Uuid::new_v4(),
                kraft::Acl { codes, resource_name, principal: "User:a".into(), host: host.into() },
            )
        };
        Metadata { acls: acls.iter().map(acl).collect(), ..Metadata::default() }
    }

    #[test]
    fn an_acl_that_is_left_behind_widens_access_if_anyone_may_gain_by_it() {
        let cases: [(&[&str], &[&str], &str); 16] = [
            (&["- 10.0.0.0/8 t", "+ ::/0 t"], &[AUTHORIZER], ""),
            (&["- 10.0.0.0/8 t"], &[AUTHORIZER, "spool.feature.level=1"], "spool.feature.level"),
            (&["- db1 t"], &[AUTHORIZER], "denials cannot be carried over: \"User:a\" at \"db1\" on \"t\""),
            (&["- fe80::1%2/64 t"], &[AUTHORIZER], "denials"),
            (&["- * *.."], &[AUTHORIZER], "denials"),
            (&["? * t"], &[AUTHORIZER], "denials"),
            (&["+ * t"], &[], "authorizer.class.name"),
            (&["+ ::1 t"], &[AUTHORIZER], "never matches"),
            (&["+ 0:0:0:0:0:0:0:1 t", "- ::2 t", "+ 10.0.0.1 t"], &[AUTHORIZER], ""),
            (&["+ db1 t"], &[AUTHORIZER], ""),
            (&["+ db1 t"], &[AUTHORIZER, OPEN], "opens their resources"),
            (&["+ db1 t", "+ * t"], &[AUTHORIZER, OPEN], ""),
            (&["+ db1 t..", "+ * t", "+ * tt.."], &[AUTHORIZER, OPEN], "opens their resources"),
            (&["+ db1 tt..", "+ db1 tu", "- * t.."], &[AUTHORIZER, OPEN], ""),
            (&["+ db1 *", "+ * t.."], &[AUTHORIZER, OPEN], "opens their resources"),
            (&["+ db1 t..", "+ * *"], &[AUTHORIZER, OPEN], ""),
        ];
        for (acls, settings, expected) in cases {
            let (wider_access, warnings) = import(&with_acls(acls), settings);
            assert!(says(&wider_access, expected), "{acls:?}: {wider_access}");
            let is_harmless = acls[0].starts_with("+ db1") && expected.is_empty();
            assert_eq!(warnings.contains("db1"), is_harmless, "{acls:?}");
        }
    }

    #[test]
    fn any_other_restriction_that_is_left_behind_widens_access() {
        let quota = |kind: &str, name: &str, key: &str| {
            let entity = [(kind.to_owned(), Some(name.to_owned()))].into();
            Metadata { quotas: [((entity, key.to_owned()), 5.0)].into(), ..Metadata::default() }
        };
        let changed = |key: &str| {
            let changed = [(key.to_owned(), "s3cret".to_owned())].into();
            Metadata { settings: [((OF_BROKER, "2".to_owned()), changed)].into(), ..Metadata::default() }
        };
        for (kafka, expected) in [
            (quota("ip", "::1", "connection_creation_rate"), ""),
            (quota("ip", "db1", "connection_creation_rate"), "ip \"db1\""),
            (quota("user", "a", "later_rate"), "later_rate"),
            (changed("listener.name.outer.ssl.client.auth"), "ssl.client.auth of broker 2"),
            (changed("listener.name.outer.plain.sasl.jaas.config"), "sasl.jaas.config"),
            (changed("max.connections.per.ip"), "max.connections.per.ip"),
            (changed("listener.name.outer.ssl.keystore.location"), ""),
            (changed("listener.name.outer.num.network.threads"), ""),
            (Metadata { unknown: [31].into(), ..Metadata::default() }, "of the types 31"),
            (Metadata { may_be_outdated: true, ..Metadata::default() }, "later denials"),
        ] {
            let (wider_access, _) = import(&kafka, &[AUTHORIZER]);
            assert!(says(&wider_access, expected) && !wider_access.contains("s3cret"), "{wider_access}");
        }
    }
}
