//! `spool acls`.

use std::collections::BTreeSet;
use std::io::{self, Write};

use clap::Args;
use serde_json::Value;

use self::Action::{Add, List, Remove};
use super::flags::{self, Brokers};
use super::{Result, fail, output, usage, warn};
use crate::client::{AclFilter, Client, Matching, Need, Needing};
use crate::security::{Acl, CLUSTER, Hosts, Operation, Pattern, Permission, ResourceType, Rule, WILDCARD};

flags::actions! {
    /// Show the ACLs of the named resources, or all
    List list,
    /// Add an ACL for each resource, principal, operation and host
    Add add,
    /// Remove exactly those ACLs or, without a principal, all ACLs of the resources
    Remove remove,
}

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    action: GivenAction,
    /// A topic; like every resource, principal, operation and host, it may be repeated
    #[arg(long, short, value_parser = flags::name)]
    topic: Vec<String>,
    /// A consumer group
    #[arg(long, short, value_parser = flags::name)]
    group: Vec<String>,
    /// A transactional id
    #[arg(long, value_name = "ID", value_parser = flags::name)]
    transactional_id: Vec<String>,
    /// The cluster
    #[arg(long)]
    cluster: bool,
    /// A delegation token, which only Kafka has
    #[arg(long, value_name = "ID", value_parser = flags::name)]
    delegation_token: Vec<String>,
    /// A user as the owner of delegation tokens
    #[arg(long, value_name = "USER", value_parser = flags::name)]
    user_principal: Vec<String>,
    /// What the names of resources stand for [default: literal]
    #[arg(long, value_name = "TYPE", ignore_case = true)]
    resource_pattern_type: Option<Matching>,
    /// Whom to allow, as User:alice, or User:* for all
    #[arg(long, value_name = "PRINCIPAL", value_parser = principal)]
    allow_principal: Vec<String>,
    /// Whom to deny, whatever is allowed
    #[arg(long, value_name = "PRINCIPAL", value_parser = principal)]
    deny_principal: Vec<String>,
    /// The IP address or the subnet, such as 10.0.0.0/8, from which to allow [default: *]
    #[arg(long, value_name = "ADDRESS", requires = "allow_principal")]
    allow_host: Vec<String>,
    /// The IP address or the subnet from which to deny [default: *]
    #[arg(long, value_name = "ADDRESS", requires = "deny_principal")]
    deny_host: Vec<String>,
    /// Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs, ClusterAction,
    /// IdempotentWrite or All [default: All]
    #[arg(long, value_delimiter = ',', value_parser = operation, conflicts_with_all = ["producer", "consumer"])]
    operation: Vec<Operation>,
    /// What a producer needs: Write, Describe and Create on the topics, and Write and Describe on the
    /// transactional ids
    #[arg(long, requires = "topic", conflicts_with = "deny_principal")]
    producer: bool,
    /// With --producer: IdempotentWrite on the cluster too, which brokers before Kafka 2.8 ask for
    #[arg(long, requires = "producer")]
    idempotent: bool,
    /// What a consumer needs: Read and Describe on the topics, and Read on the groups
    #[arg(long, requires_all = ["topic", "group"], conflicts_with = "deny_principal")]
    consumer: bool,
    /// List only the ACLs that name this principal
    #[arg(long, value_parser = principal)]
    principal: Vec<String>,
    /// Remove without asking
    #[arg(long)]
    force: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    brokers: Brokers,
}

fn principal(text: &str) -> Result<String, String> {
    match text.trim().split_once(':') {
        Some((kind, _)) if kind != "User" && kind.eq_ignore_ascii_case("User") => {
            Err("the type is spelt User, as in User:alice".into())
        }
        Some((kind, name)) if !kind.is_empty() && !name.is_empty() => flags::name(text.trim()),
        _ => Err("expected a type and a name, as in User:alice".into()),
    }
}

fn operation(text: &str) -> Result<Operation, String> {
    let name = text.trim().replace(['_', '-'], "");
    let known = Operation::ALL.iter().find(|known| known.to_string().eq_ignore_ascii_case(&name));
    known.copied().ok_or_else(|| format!("expected one of {}", output::joined(Operation::ALL)))
}

impl Options {
    /// A filter for all ACLs of each named resource.
    fn resources(&self) -> Vec<AclFilter> {
        let cluster = if self.cluster || self.idempotent { vec![CLUSTER.to_owned()] } else { Vec::new() };
        let named = [
            (ResourceType::Topic, &self.topic),
            (ResourceType::Group, &self.group),
            (ResourceType::Cluster, &cluster),
            (ResourceType::TransactionalId, &self.transactional_id),
            (ResourceType::DelegationToken, &self.delegation_token),
            (ResourceType::User, &self.user_principal),
        ];
        let filter = |kind, name: &String| {
            let matching = match self.resource_pattern_type {
                Some(Matching::Prefixed) if kind == ResourceType::Cluster => Matching::Literal,
                given => given.unwrap_or(Matching::Literal),
            };
            AclFilter { resource: Some((kind, name.trim().to_owned())), matching, entry: None }
        };
        named.iter().flat_map(|(kind, names)| names.iter().map(|name| filter(*kind, name))).collect()
    }

    fn operations(&self, resource: ResourceType) -> Result<Vec<Operation>> {
        use Operation::{All, Create, Describe, IdempotentWrite, Read, Write};
        if !self.producer && !self.consumer {
            return Ok(if self.operation.is_empty() { vec![All] } else { self.operation.clone() });
        }
        let (producing, consuming): (&[Operation], &[Operation]) = match resource {
            ResourceType::Topic => (&[Write, Describe, Create], &[Read, Describe]),
            ResourceType::Group => (&[], &[Read]),
            ResourceType::TransactionalId => (&[Write, Describe], &[]),
            ResourceType::Cluster if self.idempotent => (&[IdempotentWrite], &[]),
            _ => (&[], &[]),
        };
        let asked =
            producing.iter().filter(|_| self.producer).chain(consuming.iter().filter(|_| self.consumer));
        match asked.copied().collect::<Vec<_>>() {
            none if none.is_empty() => {
                usage!(
                    "that role needs nothing on a {resource}; give it in another command, with --operation"
                )
            }
            operations => Ok(operations),
        }
    }

    /// A filter for each ACL that the flags name, or for each resource if they name no principal.
    fn filters(&self) -> Result<Vec<AclFilter>> {
        let (resources, everywhere, mut filters) = (self.resources(), vec![WILDCARD.to_owned()], Vec::new());
        if resources.is_empty() {
            usage!("name a resource with --topic, --group, --transactional-id or --cluster");
        }
        if !self.names_principals() {
            return Ok(resources);
        }
        let sides = [
            (Permission::Allow, &self.allow_principal, &self.allow_host),
            (Permission::Deny, &self.deny_principal, &self.deny_host),
        ];
        for filter in resources {
            let (kind, _) = filter.resource.as_ref().expect("each names its resource");
            for operation in self.operations(*kind)? {
                for (permission, principals, hosts) in sides {
                    for host in if hosts.is_empty() { &everywhere } else { hosts } {
                        let rule = Rule { host: host.trim().to_owned(), operation, permission };
                        let entries =
                            principals.iter().map(|principal| Some((principal.clone(), rule.clone())));
                        filters.extend(entries.map(|entry| AclFilter { entry, ..filter.clone() }));
                    }
                }
            }
        }
        Ok(filters)
    }

    fn names_principals(&self) -> bool {
        !self.allow_principal.is_empty() || !self.deny_principal.is_empty()
    }
}

pub fn run(options: &Options) -> Result {
    let action = options.action.one()?;
    let names_operations = !options.operation.is_empty() || options.producer || options.consumer;
    flags::only_with(
        action,
        &[
            ("--allow-principal", !options.allow_principal.is_empty(), &[Add, Remove]),
            ("--deny-principal", !options.deny_principal.is_empty(), &[Add, Remove]),
            ("--operation, --producer or --consumer", names_operations, &[Add, Remove]),
            ("--principal", !options.principal.is_empty(), &[List]),
            // Scripts that were written for Kafka's tool give --force to both.
            ("--force", options.force, &[Add, Remove]),
        ],
    )?;
    // Kafka's tool would ignore the operations, and remove every ACL of the resources.
    if (action == Add || names_operations) && !options.names_principals() {
        usage!("say for whom, with --allow-principal or --deny-principal");
    }
    match action {
        List => list(&mut options.brokers.client()?, options),
        Add => {
            let acls = options.filters()?.into_iter().map(checked).collect::<Result<BTreeSet<Acl>>>()?;
            options.brokers.client()?.retry(|client| client.add_acls(&acls))?;
            show(options, &acls)
        }
        Remove => {
            let filters = options.filters()?;
            remove(&mut options.brokers.client()?, options, filters)
        }
    }
}

/// The one ACL that `filter` describes. It fails if that ACL could never apply.
fn checked(filter: AclFilter) -> Result<Acl> {
    let ((resource, name), (principal, rule)) =
        filter.resource.zip(filter.entry).expect("it has a principal");
    let pattern = match filter.matching {
        Matching::Literal => Pattern::Literal,
        Matching::Prefixed => Pattern::Prefixed,
        _ => usage!("--add takes the --resource-pattern-type literal or prefixed"),
    };
    let possible = resource.operations();
    if rule.operation != Operation::All && !possible.contains(&rule.operation) {
        usage!("a {resource} has no operation {}, only {} and All", rule.operation, output::joined(possible));
    }
    if let Err(advice) = rule.host.parse::<Hosts>() {
        usage!("{advice}, not {}", rule.host);
    }
    if principal.contains(",User:") || principal.contains(";User:") {
        usage!("{principal} would be one name; repeat the flag for each principal");
    }
    match principal.strip_prefix("User:") {
        None => usage!("every client is a User:NAME, so an ACL for {principal} would never apply"),
        Some(user) if user.starts_with(' ') => usage!("the space would be a part of the name in {principal}"),
        Some(_) => {}
    }
    let is_legal = |c: char| c.is_ascii_alphanumeric() || "._-*".contains(c);
    if resource == ResourceType::Topic && !name.chars().all(is_legal) {
        usage!("no topic can be named {name:?}; for several, repeat --topic");
    }
    if resource == ResourceType::Topic
        && name.contains(WILDCARD)
        && (name != WILDCARD || pattern == Pattern::Prefixed)
    {
        usage!(
            "* stands for every name only alone and literal; for a prefix, use --resource-pattern-type prefixed without it"
        );
    }
    Ok(Acl { resource, pattern, name, principal, rule })
}

fn find(client: &mut Client, filters: &[AclFilter]) -> Result<BTreeSet<Acl>, crate::client::Error> {
    let mut found = BTreeSet::new();
    for filter in filters {
        found.extend(client.retry(|client| client.acls(filter))?);
    }
    Ok(found)
}

fn list(client: &mut Client, options: &Options) -> Result {
    let mut filters = options.resources();
    if filters.is_empty() {
        let matching =
            options.resource_pattern_type.filter(|given| *given != Matching::Match).unwrap_or_default();
        filters.push(AclFilter { matching, ..AclFilter::default() });
    }
    let mut acls = find(client, &filters)?;
    acls.retain(|acl| options.principal.is_empty() || options.principal.contains(&acl.principal));
    show(options, &acls)
}

fn remove(client: &mut Client, options: &Options, mut filters: Vec<AclFilter>) -> Result {
    if !options.force {
        let found = find(client, &filters).needing(&[Need::Cluster(Operation::Alter)])?;
        if !found.is_empty() {
            confirm(&found)?;
        }
        filters = found.iter().map(AclFilter::exactly).collect();
    }
    let removed = if filters.is_empty() {
        BTreeSet::new()
    } else {
        client.retry(|client| client.remove_acls(&filters))?
    };
    if removed.is_empty() {
        warn(
            "no ACL has exactly this resource, pattern type, principal, host and operation; see `spool acls list`",
        );
    }
    show(options, &removed)
}

fn confirm(acls: &BTreeSet<Acl>) -> Result {
    let _ = write!(io::stderr(), "{}Remove these ACLs? (y/n) ", table(acls));
    let answer = io::stdin().lines().next().and_then(Result::ok).unwrap_or_default();
    if !["y", "yes"].contains(&answer.trim().to_lowercase().as_str()) {
        fail!("nothing is removed; answer y, or give --force");
    }
    Ok(())
}

fn fields(Acl { resource, pattern, name, principal, rule }: &Acl) -> [String; 7] {
    let Rule { host, operation, permission } = rule;
    [resource as &dyn ToString, pattern, name, principal, host, operation, permission]
        .map(ToString::to_string)
}

fn table(acls: &BTreeSet<Acl>) -> String {
    let header = ["RESOURCE", "PATTERN", "NAME", "PRINCIPAL", "HOST", "OPERATION", "PERMISSION"];
    output::table(header, acls.iter().map(fields))
}

fn show(options: &Options, acls: &BTreeSet<Acl>) -> Result {
    if !options.json {
        return output::print(table(acls));
    }
    let keys = ["resource_type", "pattern_type", "name", "principal", "host", "operation", "permission"];
    let entry = |acl| Value::from_iter(keys.into_iter().zip(fields(acl)));
    output::print_json(&acls.iter().map(entry).collect::<Vec<_>>())
}
