//! Who is at the other end of a connection, and what the ACLs let them do. The rules are those of Kafka's
//! StandardAuthorizer.

use std::net::IpAddr;
use std::sync::Arc;

use super::Operation::{
    self, All, Alter, AlterConfigs, ClusterAction, Delete, Describe, DescribeConfigs, Read, Write,
};
use super::{Acls, CLUSTER, EVERY_USER, Hosts, Pattern, Permission, ResourceType, Rule, Rules, WILDCARD};
use crate::metrics::SecurityMetrics;
use crate::protocol::{ErrorCode, excerpt};

pub struct Identity {
    /// As `User:alice`.
    pub(super) principal: String,
    pub(super) host: IpAddr,
    /// Whether it counts as another node of the cluster when there is no authorizer to decide.
    pub(super) is_node: bool,
    pub(super) has_authorizer: bool,
    /// There is an authorizer, and this is no super user.
    pub(super) is_checked: bool,
    pub(super) allows_all_without_acls: bool,
    pub(super) metrics: Arc<SecurityMetrics>,
}

impl Identity {
    pub fn principal(&self) -> &str {
        &self.principal
    }

    pub fn user(&self) -> &str {
        &self.principal["User:".len()..]
    }

    pub fn is_node(&self) -> bool {
        self.is_node
    }

    /// For choosing what to show. A refusal goes through [`Self::check`].
    #[inline]
    pub fn may(&self, acls: &Acls, operation: Operation, resource: ResourceType, name: &str) -> bool {
        !self.is_checked || self.decide(acls, operation, resource, name)
    }

    /// A denial is logged and counted.
    #[inline]
    pub fn check(
        &self,
        acls: &Acls,
        operation: Operation,
        resource: ResourceType,
        name: &str,
    ) -> Result<(), ErrorCode> {
        if self.may(acls, operation, resource, name) {
            Ok(())
        } else {
            Err(self.deny(operation, resource, name))
        }
    }

    /// For what only another broker may ask.
    #[inline]
    pub fn check_node(&self, acls: &Acls) -> Result<(), ErrorCode> {
        if self.may_act_as_node(acls) {
            Ok(())
        } else {
            Err(self.deny(ClusterAction, ResourceType::Cluster, CLUSTER))
        }
    }

    #[inline]
    pub fn may_act_as_node(&self, acls: &Acls) -> bool {
        if self.has_authorizer {
            self.may(acls, ClusterAction, ResourceType::Cluster, CLUSTER)
        } else {
            self.is_node
        }
    }

    #[cold]
    fn deny(&self, operation: Operation, resource: ResourceType, name: &str) -> ErrorCode {
        self.metrics.denials.add(1);
        tracing::info!(
            target: "spool::repeated",
            "denied {operation} on the {resource} {:?} to {:?} at {}",
            excerpt(name, 249),
            excerpt(&self.principal, 249),
            self.host
        );
        match resource {
            ResourceType::Topic => ErrorCode::TopicAuthorizationFailed,
            ResourceType::Group => ErrorCode::GroupAuthorizationFailed,
            ResourceType::TransactionalId => ErrorCode::TransactionalIdAuthorizationFailed,
            _ => ErrorCode::ClusterAuthorizationFailed,
        }
    }

    /// The permissions that `rules` give for an operation.
    fn permissions(&self, rules: &Rules, asked: Operation) -> impl Iterator<Item = Permission> {
        let applies = move |rule: &&Rule| {
            let implies = match asked {
                Describe => matches!(rule.operation, Read | Write | Delete | Alter),
                DescribeConfigs => rule.operation == AlterConfigs,
                _ => false,
            };
            (rule.operation == asked
                || rule.operation == All
                || (implies && rule.permission == Permission::Allow))
                && rule.host.parse().is_ok_and(|hosts: Hosts| hosts.contains(self.host))
        };
        let own = [rules.get(&self.principal), rules.get(EVERY_USER)];
        own.into_iter().flatten().flatten().filter(applies).map(|rule| rule.permission)
    }

    /// A denial wins over any allowance.
    fn decide(&self, acls: &Acls, operation: Operation, resource: ResourceType, name: &str) -> bool {
        let literal = [name, WILDCARD].map(|name| acls.rules(resource, Pattern::Literal, name));
        let (mut has_acls, mut is_allowed) = (false, false);
        for rules in literal.into_iter().flatten().chain(acls.for_prefixes(resource, name)) {
            has_acls = true;
            for permission in self.permissions(rules, operation) {
                if permission == Permission::Deny {
                    return false;
                }
                is_allowed = true;
            }
        }
        is_allowed || (!has_acls && self.allows_all_without_acls)
    }
}

/// An identity with the ACLs of one moment, for a handler to take wherever it goes.
#[derive(Clone)]
pub struct Rights {
    pub identity: Arc<Identity>,
    pub acls: Arc<Acls>,
}

impl Rights {
    pub fn may(&self, operation: Operation, resource: ResourceType, name: &str) -> bool {
        self.identity.may(&self.acls, operation, resource, name)
    }

    pub fn check(&self, operation: Operation, resource: ResourceType, name: &str) -> Result<(), ErrorCode> {
        self.identity.check(&self.acls, operation, resource, name)
    }

    pub fn may_on_cluster(&self, operation: Operation) -> bool {
        self.may(operation, ResourceType::Cluster, CLUSTER)
    }

    pub fn check_cluster(&self, operation: Operation) -> Result<(), ErrorCode> {
        self.check(operation, ResourceType::Cluster, CLUSTER)
    }

    pub fn check_topic(&self, operation: Operation, name: &str) -> Result<(), ErrorCode> {
        self.check(operation, ResourceType::Topic, name)
    }

    pub fn sees_topic(&self, name: &str) -> bool {
        self.may(Describe, ResourceType::Topic, name)
    }

    /// Whether some topic, which need not exist, may be written. It walks all ACLs of topics.
    pub fn may_write_some_topic(&self) -> bool {
        let (acls, topic) = (&self.acls, ResourceType::Topic);
        let named = Pattern::ALL
            .iter()
            .flat_map(|pattern| acls.names(topic, *pattern).map(move |one| (*pattern, one)));
        let mut allowed = named.filter(|(_, (_, rules))| {
            self.identity.permissions(rules, Write).any(|one| one == Permission::Allow)
        });
        // No ACL names anything with a control character, so this stands for the names that none singles out.
        let example =
            |pattern, name| format!("{name}{}", if pattern == Pattern::Prefixed { "\0" } else { "" });
        self.may(Write, topic, "\0")
            || allowed.any(|(pattern, (name, _))| self.may(Write, topic, &example(pattern, name)))
    }

    /// What may be done with a resource, with a bit for each operation, as replies have it.
    pub fn operations(&self, resource: ResourceType, name: &str) -> i32 {
        if resource == ResourceType::Cluster && !self.may_on_cluster(Describe) {
            return 0;
        }
        let allowed = resource.operations().iter().filter(|operation| self.may(**operation, resource, name));
        allowed.map(|operation| 1 << *operation as i32).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::security::Acl;

    /// Each ACL is `+` or `-`, a user, a host, an operation and a topic, of which `a..` is a prefix.
    fn rights(acls: &[&str], allows_all_without_acls: bool) -> Rights {
        let acl = |text: &&str| {
            let [sign, user, host, operation, name] = text.split(' ').collect::<Vec<_>>()[..] else {
                panic!("{text}")
            };
            let operation = *Operation::ALL.iter().find(|known| known.to_string() == operation).unwrap();
            let permission = if sign == "+" { Permission::Allow } else { Permission::Deny };
            Acl {
                resource: ResourceType::Topic,
                pattern: if name.ends_with("..") { Pattern::Prefixed } else { Pattern::Literal },
                name: name.trim_end_matches("..").into(),
                principal: format!("User:{user}"),
                rule: Rule { host: host.into(), operation, permission },
            }
        };
        let identity = Identity {
            principal: "User:me".into(),
            host: "::1".parse().unwrap(),
            is_node: false,
            has_authorizer: true,
            is_checked: true,
            allows_all_without_acls,
            metrics: Arc::default(),
        };
        let mut table = Acls::default();
        acls.iter().map(acl).for_each(|acl| table.insert(acl));
        Rights { identity: identity.into(), acls: table.into() }
    }

    #[test]
    fn only_an_allowance_without_a_denial_lets_through() {
        let cases: [(&[&str], Operation, bool); 18] = [
            (&[], Read, false),
            (&["+ me * Read abc"], Read, true),
            (&["+ me * Read abc"], Write, false),
            (&["+ me * Read abc"], Describe, true),
            (&["+ me * AlterConfigs abc"], DescribeConfigs, true),
            (&["+ you * All abc", "+ me * All ab", "+ me * All abcd.."], Read, false),
            (&["+ * * All a.."], Delete, true),
            (&["+ me * Read *"], Read, true),
            (&["+ me 0:0:0:0:0:0:0:1 Read abc"], Read, true),
            (&["+ me 127.0.0.1 Read abc"], Read, false),
            (&["+ me * Read abc", "- * * All a.."], Read, false),
            (&["+ me * Read ab..", "- me ::1 Read *"], Read, false),
            (&["+ me ::/64 Read abc"], Read, true),
            (&["+ me 0.0.0.0/0 Read abc", "+ me ::2/127 Read abc"], Read, false),
            (&["+ me ::1 Read abc", "- * ::/0 All a.."], Read, false),
            (&["+ me ::/0 Read abc", "- me fd00::/8 Read abc"], Read, true),
            (&["+ me * Write abc", "- me * Read abc"], Describe, true),
            (&["+ me * Read abc", "- me * Describe abc"], Read, true),
        ];
        for (acls, operation, expected) in cases {
            let is_allowed = rights(acls, false).may(operation, ResourceType::Topic, "abc");
            assert_eq!(is_allowed, expected, "{acls:?} {operation}");
        }
    }

    #[test]
    fn a_resource_is_open_to_all_only_while_no_acl_names_it() {
        let rights = rights(&["+ you * Read a.."], true);
        assert!(rights.sees_topic("b") && !rights.sees_topic("ab"));
    }

    #[test]
    fn some_topic_may_be_written_unless_denials_cover_every_allowance() {
        let cases: [(&[&str], bool); 9] = [
            (&["+ me * Read *"], false),
            (&["+ me * Write a"], true),
            (&["+ me * Write *", "- me * Write a.."], true),
            (&["+ me * Write a..", "- me * Write a"], true),
            (&["+ me * Write ab..", "- me * Write a.."], false),
            (&["+ me * Write a", "- me * All *"], false),
            (&["+ you * Write a"], false),
            (&["+ me ::/64 Write a", "- me fd00::/8 Write *"], true),
            (&["+ me * Write a", "- me ::/64 Write *"], false),
        ];
        for (acls, expected) in cases {
            assert_eq!(rights(acls, false).may_write_some_topic(), expected, "{acls:?}");
        }
    }
}
