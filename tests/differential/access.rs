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
    mutations(probe);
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
    let at = |host: &str| reading.clone().with_host(text(host));
    let subnets =
        ["10.0.0.0/8", "10.1.2.3/8", "10.0.0.0/31", "0.0.0.0/0", "10.0.0.1/32", "2001:DB8::1/32", "::/0"];
    let denial = at("10.9.0.0/16").with_permission_type(2);
    probe.ask_all("subnets", &create(subnets.map(at).into_iter().chain([denial]).collect()));
    probe.await_reply(&find(3), |reply| reply.resources.first().is_some_and(|found| found.acls.len() == 8));
    for host in ["10.0.0.0/8", "10.0.0.1", "2001:db8::/32"] {
        probe.ask_all(&format!("host {host}"), &find(3).with_host_filter(Some(text(host))));
    }
    let exact = delete.filters[0].clone().with_host_filter(Some(text("10.0.0.0/8")));
    probe.ask("one subnet", &DeleteAclsRequest::default().with_filters(vec![exact]), 3);
    probe.ask("subnets", &delete, 3);
    for host in [
        "",
        "/8",
        "10.0.0.0/",
        "10.0.0.0/33",
        "10.0/16",
        "10.0.0.256/8",
        "db1/8",
        "::/129",
        "::/-1",
        "::ffff:10.0.0.0/104",
    ] {
        probe.ask_all(&format!("host {host}"), &create(vec![at(host)]));
    }
    probe.ask_all("leading zeros", &create(vec![at("010.0.0.0/8")]));
    probe.ask_all("named host", &create(vec![at("db1")]));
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

    let (address, connections) = (Some("192.0.2.1"), "connection_creation_rate");
    for (kind, name, key) in [
        ("user", carol, "request_percentage"),
        ("client-id", carol, "controller_mutation_rate"),
        ("ip", address, connections),
    ] {
        for rate in [0.0, -1.0, f64::NAN, f64::INFINITY, 3e9, 0.25, 50.0] {
            probe.ask_all(&format!("{key} of {rate}"), &alter(kind, name, key, rate));
        }
    }
    probe.ask_all("connections of a user", &alter("user", carol, connections, 5.0));
    probe.ask_all("bytes of an address", &alter("ip", address, key, 5.0));
    let mut mixed = alter("ip", address, connections, 5.0);
    mixed.entries[0].entity.push(EntityData::default().with_entity_type(text("user")).with_entity_name(None));
    probe.ask_all("address and user", &mixed);
    probe
        .ask_all("named address", &alter("ip", Some("localhost"), connections, 1e6).with_validate_only(true));
    probe.ask_all("IPv6", &alter("ip", Some("2001:DB8:0::1"), connections, 5.0));
    probe.ask_all("default address", &alter("ip", None, connections, 1e6));
    let every_address = describe("ip", 2, None);
    probe.await_reply(&every_address, |reply| reply.entries.is_some_and(|entries| entries.len() == 3));
    probe.ask_all("every address", &every_address);
    probe.ask_all("one address", &describe("ip", 0, address));
    probe.ask_all("default address", &describe("ip", 1, None));
    probe.ask_all("all", &DescribeClientQuotasRequest::default());
    let components = [every_address.components, every_user.components].concat();
    probe.ask_all("address and user", &DescribeClientQuotasRequest::default().with_components(components));
}

/// A throttled connection is not read for long, so each request has its own. Pauses are compared in thousands of
/// seconds, which is what one partition costs.
fn mutations(probe: &mut Probe) {
    use alter_client_quotas_request::{EntityData, EntryData, OpData};
    let set = |probe: &mut Probe, rate: Option<f64>| {
        let entity =
            EntityData::default().with_entity_type(text("client-id")).with_entity_name(Some(text("test")));
        let change = OpData::default().with_key(text("controller_mutation_rate"));
        let change = change.with_value(rate.unwrap_or(0.0)).with_remove(rate.is_none());
        let entry = EntryData::default().with_entity(vec![entity]).with_ops(vec![change]);
        probe.client.call(&AlterClientQuotasRequest::default().with_entries(vec![entry]), 1);
        probe.await_reply(&DescribeClientQuotasRequest::default(), |reply| {
            let mut values = reply.entries.into_iter().flatten().flat_map(|entry| entry.values);
            values.any(|value| value.value == 0.001) == rate.is_some()
        });
    };
    let rounded = |ms: i32| (ms + 500_000) / 1_000_000;
    let topic = probe.create("rationed", 1, &[]);
    set(probe, Some(0.001));
    for (case, version, names, validate_only) in [
        ("over the quota, validate only", 7, &["rationed.a"][..], true),
        ("over the quota", 6, &["rationed", "rationed.b"], false),
        ("over the quota", 5, &["rationed", "rationed.c"], false),
    ] {
        let request = create_request(Vec::from_iter(names.iter().map(|name| new_topic(name, 2, &[]))));
        let reply = probe.connect().call(&request.with_validate_only(validate_only), version);
        let codes = Vec::from_iter(reply.topics.iter().map(|topic| topic.error_code));
        probe.keep::<CreateTopicsRequest>(
            case,
            version,
            &format!("{codes:?} {}", rounded(reply.throttle_time_ms)),
        );
    }
    for version in [3, 2] {
        let growth = create_partitions_request::CreatePartitionsTopic::default().with_name(topic.wire_name());
        let request =
            CreatePartitionsRequest::default().with_topics(vec![growth.with_count(4).with_assignments(None)]);
        let reply = probe.connect().call(&request.with_timeout_ms(60_000), version);
        let outcome = format!("{} {}", reply.results[0].error_code, rounded(reply.throttle_time_ms));
        probe.keep::<CreatePartitionsRequest>("over the quota", version, &outcome);
    }
    for version in [5, 4] {
        let reply = probe.connect().call(&delete_request(&topic, version), version);
        let outcome = format!("{} {}", reply.responses[0].error_code, rounded(reply.throttle_time_ms));
        probe.keep::<DeleteTopicsRequest>("over the quota", version, &outcome);
    }
    set(probe, None);
}
