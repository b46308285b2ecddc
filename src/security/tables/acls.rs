//! Kafka's access control entries, kept so that those for one resource are quick to find.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Bound::{Included, Unbounded};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Hosts;
use crate::config::Level;

/// As a literal name or a host, it stands for all.
pub const WILDCARD: &str = "*";
pub const EVERY_USER: &str = "User:*";
/// The name of the one resource of the type `Cluster`.
pub const CLUSTER: &str = "kafka-cluster";

/// An enum whose variants have Kafka's numbers and are printed by their names.
macro_rules! coded {
    ($name:ident { $($variant:ident = $code:literal),* }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum $name { $($variant = $code),* }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn from_code(code: i8) -> Option<Self> {
                Self::ALL.iter().copied().find(|known| *known as i8 == code)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => stringify!($variant)),* })
            }
        }
    };
}

pub(super) use coded;

coded!(ResourceType { Topic = 2, Group = 3, Cluster = 4, TransactionalId = 5, DelegationToken = 6, User = 7 });
coded!(Pattern { Literal = 3, Prefixed = 4 });
coded!(Permission { Deny = 2, Allow = 3 });
coded!(Operation {
    All = 2, Read = 3, Write = 4, Create = 5, Delete = 6, Alter = 7, Describe = 8, ClusterAction = 9,
    DescribeConfigs = 10, AlterConfigs = 11, IdempotentWrite = 12, CreateTokens = 13, DescribeTokens = 14,
    TwoPhaseCommit = 15
});

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Acl {
    pub resource: ResourceType,
    pub pattern: Pattern,
    pub name: String,
    /// As `User:alice`.
    pub principal: String,
    pub rule: Rule,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    /// The text of [`Hosts`].
    pub host: String,
    pub operation: Operation,
    pub permission: Permission,
}

impl ResourceType {
    /// The operations that it has, other than `All`.
    pub fn operations(self) -> &'static [Operation] {
        use Operation::*;
        match self {
            Self::Topic => &[Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs],
            Self::Group => &[Read, Delete, Describe, DescribeConfigs, AlterConfigs],
            Self::Cluster => {
                &[Create, Alter, Describe, ClusterAction, DescribeConfigs, AlterConfigs, IdempotentWrite]
            }
            Self::TransactionalId => &[Write, Describe, TwoPhaseCommit],
            Self::DelegationToken => &[Describe],
            Self::User => &[CreateTokens, DescribeTokens],
        }
    }
}

impl Acl {
    /// From Kafka's codes for the resource type, the pattern type, the operation and the permission.
    pub fn from_codes(codes: [i8; 4], name: &str, principal: &str, host: &str) -> Option<Self> {
        let (operation, permission) = (Operation::from_code(codes[2])?, Permission::from_code(codes[3])?);
        let (resource, pattern) = (ResourceType::from_code(codes[0])?, Pattern::from_code(codes[1])?);
        let rule = Rule { host: host.into(), operation, permission };
        Some(Self { resource, pattern, name: name.into(), principal: principal.into(), rule })
    }

    /// The lowest feature level at which every node enforces it.
    pub fn level(&self) -> Level {
        if matches!(self.rule.host.parse(), Ok(Hosts::Subnet(_))) { Level::SUBNET_ACLS } else { Level::FIRST }
    }
}

/// Those of one name or prefix, by principal. Never empty.
pub type Rules = BTreeMap<String, BTreeSet<Rule>>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Acls {
    by_name: BTreeMap<(ResourceType, Pattern), BTreeMap<Arc<str>, Arc<Rules>>>,
    count: usize,
}

impl Acls {
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn insert(&mut self, Acl { resource, pattern, name, principal, rule }: Acl) {
        let rules = self.by_name.entry((resource, pattern)).or_default().entry(name.into()).or_default();
        self.count += usize::from(Arc::make_mut(rules).entry(principal).or_default().insert(rule));
    }

    pub fn remove(&mut self, acl: &Acl) {
        let Some(names) = self.by_name.get_mut(&(acl.resource, acl.pattern)) else { return };
        let Some(rules) = names.get_mut(acl.name.as_str()).map(Arc::make_mut) else { return };
        let Some(own) = rules.get_mut(&acl.principal) else { return };
        self.count -= usize::from(own.remove(&acl.rule));
        if own.is_empty() {
            rules.remove(&acl.principal);
        }
        if rules.is_empty() {
            names.remove(acl.name.as_str());
        }
        self.by_name.retain(|_, names| !names.is_empty());
    }

    pub fn contains(&self, acl: &Acl) -> bool {
        let rules = self.rules(acl.resource, acl.pattern, &acl.name);
        rules.and_then(|rules| rules.get(&acl.principal)).is_some_and(|own| own.contains(&acl.rule))
    }

    /// In order.
    pub fn iter(&self) -> impl Iterator<Item = Acl> {
        let names = self.by_name.iter().flat_map(|(kind, names)| names.iter().map(move |one| (*kind, one)));
        names.flat_map(|((resource, pattern), (name, rules))| {
            rules.iter().flat_map(move |(principal, own)| {
                own.iter().cloned().map(move |rule| Acl {
                    resource,
                    pattern,
                    name: name.to_string(),
                    principal: principal.clone(),
                    rule,
                })
            })
        })
    }

    pub fn rules(&self, resource: ResourceType, pattern: Pattern, name: &str) -> Option<&Rules> {
        self.by_name.get(&(resource, pattern))?.get(name).map(|rules| &**rules)
    }

    pub fn names(&self, resource: ResourceType, pattern: Pattern) -> impl Iterator<Item = (&str, &Rules)> {
        self.by_name.get(&(resource, pattern)).into_iter().flatten().map(|(name, rules)| (&**name, &**rules))
    }

    /// The rules of each prefix of `name`, the longest first.
    pub fn for_prefixes<'a>(
        &'a self,
        resource: ResourceType,
        name: &'a str,
    ) -> impl Iterator<Item = &'a Rules> {
        let (prefixes, mut rest) = (self.by_name.get(&(resource, Pattern::Prefixed)), name);
        std::iter::from_fn(move || {
            while !rest.is_empty() {
                // No prefix is longer than what the nearest entry below has in common with the name.
                let (nearest, rules) = prefixes?.range::<str, _>((Unbounded, Included(rest))).next_back()?;
                let common = nearest.bytes().zip(rest.bytes()).take_while(|(a, b)| a == b).count();
                let is_prefix = common == nearest.len();
                rest = &rest[..rest.floor_char_boundary(common.saturating_sub(is_prefix.into()))];
                if is_prefix {
                    return Some(&**rules);
                }
            }
            None
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::btree_set;
    use proptest::prelude::*;

    use super::*;

    fn prefixed(name: &str) -> Acl {
        let rule = Rule { host: WILDCARD.into(), operation: Operation::Read, permission: Permission::Allow };
        let (resource, pattern) = (ResourceType::Group, Pattern::Prefixed);
        Acl { resource, pattern, name: name.into(), principal: name.into(), rule }
    }

    proptest! {
        #![proptest_config(crate::protocol::seeded_cases(500))]

        #[test]
        fn every_prefix_is_found_and_removal_leaves_nothing(
            prefixes in btree_set("[abéè]{1,3}", 0..20),
            name in "[abéè]{0,5}",
        ) {
            let mut acls = Acls::default();
            prefixes.iter().chain(&prefixes).for_each(|prefix| acls.insert(prefixed(prefix)));
            let found: Vec<_> = acls.for_prefixes(ResourceType::Group, &name).flat_map(Rules::keys).collect();
            let expected: Vec<_> = prefixes.iter().rev().filter(|prefix| name.starts_with(*prefix)).collect();
            prop_assert_eq!(found, expected);
            prop_assert_eq!(acls.count(), prefixes.len());
            acls.clone().iter().for_each(|acl| acls.remove(&acl));
            prop_assert_eq!(acls, Acls::default());
        }
    }
}
