//! Listing, adding and removing ACLs.

use std::collections::BTreeSet;

use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::{CreateAclsRequest, DeleteAclsRequest, DescribeAclsRequest};

use super::{Client, Error, Need, Needing, check_reply, text, unanswered};
use crate::security::{Acl, Operation, Pattern, ResourceType, Rule};

const ANY: i8 = 1;

/// How a filter's name is compared with an ACL's.
#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Matching {
    /// The exact name, or * for all
    Literal = 3,
    /// Every name that starts so
    Prefixed = 4,
    /// To list or remove: the ACLs of both kinds that have this name
    #[default]
    Any = 1,
    /// To list or remove: every ACL that applies to a resource of this name
    Match = 2,
}

/// A filter of ACLs. A field that is `None` matches anything.
#[derive(Clone, Default)]
pub struct AclFilter {
    pub resource: Option<(ResourceType, String)>,
    pub matching: Matching,
    pub entry: Option<(String, Rule)>,
}

impl AclFilter {
    pub fn exactly(acl: &Acl) -> Self {
        Self {
            resource: Some((acl.resource, acl.name.clone())),
            matching: if acl.pattern == Pattern::Literal { Matching::Literal } else { Matching::Prefixed },
            entry: Some((acl.principal.clone(), acl.rule.clone())),
        }
    }

    fn on_the_wire(&self) -> DeleteAclsFilter {
        let (resource, rule) = (self.resource.as_ref(), self.entry.as_ref().map(|(_, rule)| rule));
        DeleteAclsFilter::default()
            .with_resource_type_filter(resource.map_or(ANY, |(kind, _)| *kind as i8))
            .with_resource_name_filter(resource.map(|(_, name)| text(name)))
            .with_pattern_type_filter(self.matching as i8)
            .with_principal_filter(self.entry.as_ref().map(|(principal, _)| text(principal)))
            .with_host_filter(rule.map(|rule| text(&rule.host)))
            .with_operation(rule.map_or(ANY, |rule| rule.operation as i8))
            .with_permission_type(rule.map_or(ANY, |rule| rule.permission as i8))
    }
}

fn read_acl(codes: [i8; 4], [name, principal, host]: [&str; 3]) -> Result<Acl, Error> {
    Acl::from_codes(codes, name, principal, host)
        .ok_or_else(|| Error::Data(format!("an ACL for {name} is of a kind that this client does not know")))
}

impl Client {
    pub fn acls(&mut self, filter: &AclFilter) -> Result<Vec<Acl>, Error> {
        let filter = filter.on_the_wire();
        let request = DescribeAclsRequest::default()
            .with_resource_type_filter(filter.resource_type_filter)
            .with_resource_name_filter(filter.resource_name_filter)
            .with_pattern_type_filter(filter.pattern_type_filter)
            .with_principal_filter(filter.principal_filter)
            .with_host_filter(filter.host_filter)
            .with_operation(filter.operation)
            .with_permission_type(filter.permission_type);
        let reply = self.call_controller(&request)?;
        check_reply!(reply, || "list ACLs".to_owned()).needing(&[Need::Cluster(Operation::Describe)])?;
        let pairs = reply.resources.iter().flat_map(|on| on.acls.iter().map(move |acl| (on, acl)));
        pairs
            .map(|(on, acl)| {
                let codes = [on.resource_type, on.pattern_type, acl.operation, acl.permission_type];
                read_acl(codes, [&on.resource_name, &acl.principal, &acl.host])
            })
            .collect()
    }

    /// Safe to retry. If one ACL is refused, the others are still added.
    pub fn add_acls(&mut self, acls: &BTreeSet<Acl>) -> Result<(), Error> {
        let creations = acls.iter().map(|acl| {
            AclCreation::default()
                .with_resource_type(acl.resource as i8)
                .with_resource_name(text(&acl.name))
                .with_resource_pattern_type(acl.pattern as i8)
                .with_principal(text(&acl.principal))
                .with_host(text(&acl.rule.host))
                .with_operation(acl.rule.operation as i8)
                .with_permission_type(acl.rule.permission as i8)
        });
        let reply =
            self.call_controller(&CreateAclsRequest::default().with_creations(creations.collect()))?;
        acls.iter().enumerate().try_for_each(|(index, acl)| {
            let action = || format!("add an ACL for {} on {} {}", acl.principal, acl.resource, acl.name);
            let result = reply.results.get(index).ok_or_else(|| unanswered(action()))?;
            check_reply!(result, action).needing(&[Need::Cluster(Operation::Alter)])
        })
    }

    /// Returns the ACLs that were removed.
    pub fn remove_acls(&mut self, filters: &[AclFilter]) -> Result<BTreeSet<Acl>, Error> {
        let action = || "remove ACLs".to_owned();
        let request =
            DeleteAclsRequest::default().with_filters(filters.iter().map(AclFilter::on_the_wire).collect());
        let (reply, mut removed) = (self.call_controller(&request)?, BTreeSet::new());
        if reply.filter_results.len() < filters.len() {
            return Err(unanswered(action()));
        }
        for result in &reply.filter_results {
            check_reply!(result, action).needing(&[Need::Cluster(Operation::Alter)])?;
            for acl in &result.matching_acls {
                check_reply!(acl, action)?;
                let codes = [acl.resource_type, acl.pattern_type, acl.operation, acl.permission_type];
                removed.insert(read_acl(codes, [&acl.resource_name, &acl.principal, &acl.host])?);
            }
        }
        Ok(removed)
    }
}
