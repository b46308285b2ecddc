//! ACLs whose host is a subnet.

use std::net::SocketAddr;

use super::*;

/// Each is `+` or `-`, and a host. They are for all that alice does with the topic `t`.
fn replace_acls(admin: &mut Client, acls: &[&str]) {
    allow_only(admin, "bob", &[]);
    let acl = |acl: &&str| {
        let permission = if acl.starts_with('+') { 3 } else { 2 };
        allowance("alice", (2, TOPIC, "t")).with_host(text(&acl[1..])).with_permission_type(permission)
    };
    let created = admin.call(&CreateAclsRequest::default().with_creations(acls.iter().map(acl).collect()), 3);
    assert!(created.results.iter().all(|result| result.error_code == 0), "{created:?}");
}

/// Every way of asking gives the same answer.
fn has_access(client: &mut Client, topic: &Topic) -> bool {
    let described = metadata_request(&["t"], false).with_include_topic_authorized_operations(true);
    let operations = client.call(&described, METADATA).topics[0].topic_authorized_operations;
    let answers = [
        client.try_produce(topic, 0, &Batch::of(["x"]).encode()).error_code == 0,
        client.fetch(topic, 0, 0).error_code == 0,
        client.topic_names() == ["t"],
        operations & 1 << WRITE != 0,
        // It asks whether any topic may be written.
        client.call(&InitProducerIdRequest::default().with_transactional_id(None), 5).error_code == 0,
    ];
    assert!(answers == [answers[0]; 5], "{answers:?}");
    answers[0]
}

#[test]
fn a_subnet_allows_and_denies_the_clients_of_its_own_family() {
    // An IPv6 socket, at which a client of IPv4 has a mapped address.
    let hosts: &[&str] =
        if has_ipv6() { &["127.0.0.1", "[::ffff:127.0.0.1]", "[::1]"] } else { &["127.0.0.1"] };
    for host in hosts {
        let broker = with_acls().set(&format!("listeners=SASL_PLAINTEXT://{host}:0")).start();
        let is_ipv4 = matches!(broker.address(), SocketAddr::V4(_)) || host.contains("ffff");
        let (mut admin, mut alice) = (log_in(&broker, "admin"), log_in(&broker, "alice"));
        let topic = admin.create("t", 1, &[]);
        for (acls, of_ipv4, of_ipv6) in [
            (&["+127.0.0.0/8"][..], true, false),
            (&["+127.9.9.9/8", "-127.0.0.2/31"], true, false),
            (&["+0.0.0.0/0"], true, false),
            (&["+::/0"], false, true),
            (&["+10.0.0.0/8", "+fd00::/8"], false, false),
            (&["+*", "-127.0.0.0/31"], false, true),
            (&["+127.0.0.1", "+::1", "-::/64"], true, false),
        ] {
            replace_acls(&mut admin, acls);
            assert_eq!(
                has_access(&mut alice, &topic),
                if is_ipv4 { of_ipv4 } else { of_ipv6 },
                "{host} {acls:?}"
            );
        }
        replace_acls(&mut admin, &["+*", "-0.0.0.0/0", "-::/0"]);
        let broker = broker.kill().start();
        assert!(!has_access(&mut log_in(&broker, "alice"), &topic));
    }
}
