//! ACLs, users and quotas, and SASL's requests at a listener without SASL.

use kafka_protocol::messages::*;

use crate::probe::Probe;
use crate::support::*;

pub fn run(probe: &mut Probe) {
    probe.ask_all("no SASL", &SaslHandshakeRequest::default().with_mechanism(text("PLAIN")));
    probe.ask_all("no SASL", &SaslAuthenticateRequest::default());
    acls(probe);
    users(probe);
    quotas(probe);
}

fn acls(probe: &mut Probe) {
    let reading = create_acls_request::AclCreation::default()
        .with_resource_type(2)
        .with_resource_name(text("guarded"))
        .with_resource_pattern_type(3)
        .with_principal(text("User:alice"))
        .with_host(text("*"))
        .with_operation(3)
        .with_permission_type(3);
    let create = |acls| CreateAclsRequest::default().with_creations(acls);
    let prefixed = reading.clone().with_resource_name(text("guard")).with_resource_pattern_type(4);
    let find = |pattern| {
        DescribeAclsRequest::default()
            .with_resource_type_filter(2)
            .with_resource_name_filter(Some(text("guarded")))
            .with_pattern_type_filter(pattern)
            .with_principal_filter(None)
            .with_host_filter(None)
            .with_operation(1)
            .with_permission_type(1)
    };
    let applying = delete_acls_request::DeleteAclsFilter::default()
        .with_resource_type_filter(2)
        .with_resource_name_filter(Some(text("guarded")))
        .with_pattern_type_filter(2)
        .with_principal_filter(None)
        .with_host_filter(None)
        .with_operation(1)
        .with_permission_type(1);
    let delete = DeleteAclsRequest::default().with_filters(vec![applying]);
    for version in versions::<CreateAclsRequest>() {
        probe.ask("valid", &create(vec![reading.clone(), prefixed.clone()]), version);
        probe.await_reply(&find(2), |reply| reply.resources.len() == 2);
        probe.ask("again", &create(vec![reading.clone()]), version);
        for (case, pattern) in [("any", 1), ("applying", 2), ("literal", 3), ("prefixed", 4)] {
            probe.ask(case, &find(pattern), version);
        }
        probe.ask("applying", &delete, version);
        probe.await_reply(&find(2), |reply| reply.resources.is_empty());
        probe.ask("none", &delete, version);
    }
    probe.ask_all("no type of principal", &create(vec![reading.clone().with_principal(text("alice"))]));
    probe.ask_all("no name", &create(vec![reading.clone().with_resource_name(text(""))]));
    probe.ask_all("other cluster", &create(vec![reading.with_resource_type(4)]));
}

fn users(probe: &mut Probe) {
    use alter_user_scram_credentials_request::{ScramCredentialDeletion, ScramCredentialUpsertion};
    let sound = ScramCredentialUpsertion::default()
        .with_name(text("carol"))
        .with_mechanism(1)
        .with_iterations(4096)
        .with_salt("salt".into())
        .with_salted_password(vec![7; 32].into());
    let store = |all| AlterUserScramCredentialsRequest::default().with_upsertions(all);
    let describe = |names: &[&str]| {
        let user =
            |name: &&str| describe_user_scram_credentials_request::UserName::default().with_name(text(name));
        DescribeUserScramCredentialsRequest::default().with_users(Some(names.iter().map(user).collect()))
    };
    probe.ask_all("few iterations", &store(vec![sound.clone().with_iterations(100)]));
    probe.ask_all("unknown mechanism", &store(vec![sound.clone().with_mechanism(0)]));
    probe.ask_all("no name", &store(vec![sound.clone().with_name(text(""))]));
    probe.ask_all("valid", &store(vec![sound]));
    probe.await_reply(&describe(&["carol"]), |reply| reply.results[0].error_code == 0);
    probe.ask_all("all", &describe(&[]));
    probe.ask_all("known and unknown", &describe(&["carol", "dave"]));
    probe.ask_all("named twice", &describe(&["carol", "carol"]));
    for (case, mechanism) in [("no such credential", 2), ("deletion", 1)] {
        let deletion = ScramCredentialDeletion::default().with_name(text("carol")).with_mechanism(mechanism);
        probe.ask_all(case, &AlterUserScramCredentialsRequest::default().with_deletions(vec![deletion]));
    }
}

fn quotas(probe: &mut Probe) {
    use alter_client_quotas_request::{EntityData, EntryData, OpData};
    let alter = |kind: &str, name: Option<&str>, key: &str, rate| {
        let entity = EntityData::default().with_entity_type(text(kind)).with_entity_name(name.map(text));
        let change = OpData::default().with_key(text(key)).with_value(rate);
        let entry = EntryData::default().with_entity(vec![entity]).with_ops(vec![change]);
        AlterClientQuotasRequest::default().with_entries(vec![entry])
    };
    let describe = |kind: &str, matching, name: Option<&str>| {
        let component = describe_client_quotas_request::ComponentData::default()
            .with_entity_type(text(kind))
            .with_match_type(matching)
            .with_match(name.map(text));
        DescribeClientQuotasRequest::default().with_components(vec![component])
    };
    let (carol, key) = (Some("carol"), "producer_byte_rate");
    probe.ask_all("unknown key", &alter("user", carol, "speed", 1.0));
    probe.ask_all("unknown entity", &alter("team", carol, key, 1.0));
    probe.ask_all("zero", &alter("user", carol, key, 0.0));
    probe.ask_all("fraction", &alter("user", carol, key, 1.5));
    probe.ask_all("validate only", &alter("user", Some("dave"), key, 1.0).with_validate_only(true));
    probe.ask_all("valid", &alter("user", carol, key, 1e6));
    probe.ask_all("default", &alter("user", None, "consumer_byte_rate", 1e9));
    let every_user = describe("user", 2, None);
    probe.await_reply(&every_user, |reply| reply.entries.is_some_and(|entries| entries.len() == 2));
    probe.ask_all("every user", &every_user);
    probe.ask_all("one user", &describe("user", 0, carol));
    probe.ask_all("default", &describe("user", 1, None));
    probe.ask_all("clients", &describe("client-id", 2, None));
    probe.ask_all("unknown entity", &describe("team", 2, None));
    probe.ask_all("no name", &describe("user", 0, None));
}
