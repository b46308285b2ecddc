//! Which password counts, that of the settings or the stored one, and how that between nodes is changed.

use super::logins::store;
use super::programs::*;
use super::*;

const MECHANISMS: [&str; 3] = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"];
const SECURED: [&str; 2] = [
    "listener.security.protocol.map=PLAINTEXT:SASL_PLAINTEXT,CONTROLLER:SASL_PLAINTEXT",
    "inter.broker.listener.name=PLAINTEXT",
];

/// The mechanisms by which the password logs in.
fn ways_in(broker: &Broker, user: &str, password: &str) -> Vec<&'static str> {
    let is_way_in = |mechanism: &&str| {
        let outcome = run_command(broker, &password_login(mechanism, user, password), "topics list");
        outcome.inspect_err(|error| assert!(error.contains("wrong user or password"), "{error}")).is_ok()
    };
    MECHANISMS.into_iter().filter(is_way_in).collect()
}

fn is_admitted(address: std::net::SocketAddr, user: &str, password: &str) -> bool {
    try_log_in(&mut Client::connect(address), user, password).error_code == 0
}

#[test]
fn a_stored_password_replaces_that_of_the_settings_for_every_mechanism() {
    let broker = with_users(&[
        &format!("sasl.enabled.mechanisms={}", MECHANISMS.join(",")),
        &format!("sasl.jaas.config={PLAIN_MODULE} user_alice=alice-s3cret;"),
    ])
    .start();
    assert_eq!(ways_in(&broker, "alice", "alice-s3cret"), MECHANISMS);
    assert_eq!(store(&mut log_in(&broker, "admin"), "alice", "new", 4096), 0);
    assert_eq!(ways_in(&broker, "alice", "alice-s3cret"), [""; 0]);
    assert_eq!(ways_in(&broker, "alice", "new"), ["PLAIN", "SCRAM-SHA-256"]);

    run_command(&broker, &password_login("PLAIN", "admin", "admin-s3cret"), "users delete alice").unwrap();
    assert_eq!(ways_in(&broker, "alice", "alice-s3cret"), MECHANISMS);
}

#[test]
fn deleting_a_user_whom_the_settings_still_admit_is_reported() {
    let broker = with_users(&[]).start();
    let (mut admin, login) = (log_in(&broker, "admin"), password_login("PLAIN", "admin", "admin-s3cret"));
    for command in ["users delete", "configs alter --delete-config SCRAM-SHA-256 --user"] {
        for (user, is_in_settings) in [("alice", true), ("carol", false)] {
            assert_eq!(store(&mut admin, user, "stored", 4096), 0);
            let said = run_command(&broker, &login, &format!("{command} {user}")).unwrap();
            assert_eq!(said.contains("can now log in with the password there"), is_in_settings, "{said}");
            assert_eq!(is_admitted(broker.address(), user, &format!("{user}-s3cret")), is_in_settings);
            assert!(!is_admitted(broker.address(), user, "stored"));
        }
    }
}

#[test]
fn a_listener_with_only_plain_admits_stored_users_unless_it_names_its_own() {
    let broker = with_users(&["sasl.enabled.mechanisms=PLAIN"]).start();
    let mut admin = log_in(&broker, "admin");
    assert_eq!(
        [store(&mut admin, "carol", "stored", 4096), store(&mut admin, "bob", "stored", 4096)],
        [0, 0]
    );
    let logins = [("carol", "stored"), ("bob", "stored"), ("bob", "bob-s3cret")];
    let admitted =
        |broker: &Broker| logins.map(|(user, password)| is_admitted(broker.address(), user, password));
    assert_eq!(admitted(&broker), [false, true, false]);

    let unnamed = format!("listener.name.sasl_plaintext.plain.sasl.jaas.config={PLAIN_MODULE};");
    assert_eq!(admitted(&broker.stop().set(&unnamed).start()), [true, true, false]);
}

#[test]
fn a_stored_password_that_locks_nodes_out_is_reported_and_leaves_the_quorum_alone() {
    let jaas = format!("sasl.jaas.config={PLAIN_MODULE} username=node password=node-s3cret;");
    let mut cluster = Cluster::new(&[&SECURED[..], &["sasl.enabled.mechanisms=PLAIN", &jaas]].concat());
    cluster.add(1, "broker,controller", &[&cluster.voters(&[1])]);
    cluster.add(2, "broker", &[&cluster.voters(&[1])]);
    cluster.start_nodes(&[1, 2]);
    let set = |cluster: &Cluster, action: &str, old: &str, new: &str| {
        let (login, words) = (password_login("PLAIN", "node", old), format!("users {action} node"));
        finish(spawn_command(cluster.node(1), &login, &words), new).unwrap()
    };
    let await_alert = |cluster: &Cluster, value| {
        let alerts = || [1, 2].map(|id| cluster.node(id).metric("spool_node_login_refused"));
        wait_until("both nodes have noticed", || alerts() == [value; 2]);
    };

    assert!(set(&cluster, "create", "node-s3cret", "other").contains("replication stops"));
    await_alert(&cluster, 1);
    cluster.node(2).expect_log(&["ERROR", "can no longer log in to other brokers", "\"node\""]);
    let controller = cluster.controller_address(1).parse().unwrap();
    let admitted = |address| ["node-s3cret", "other"].map(|password| is_admitted(address, "node", password));
    assert_eq!([admitted(cluster.node(1).address()), admitted(controller)], [[false, true], [true, false]]);
    cluster.stop(2);
    cluster.start_nodes(&[2]);
    await_alert(&cluster, 1);

    assert!(!set(&cluster, "alter", "other", "node-s3cret").contains("replication stops"));
    await_alert(&cluster, 0);
}

#[track_caller]
fn assert_has_refused_nobody(node: &Broker) {
    let refusals = ["spool_authentication_failures_total", "spool_authorization_denials_total"];
    assert_eq!(refusals.map(|name| node.metric(name)), [0, 0], "{}", node.stderr());
}

/// The steps are those of docs/security.md.
#[test]
fn the_password_between_nodes_changes_through_a_second_user_while_records_flow() {
    let jaas = |options: &str| format!("sasl.jaas.config={PLAIN_MODULE} user_alice=alice-s3cret {options};");
    let own = [
        "sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256",
        "sasl.mechanism.inter.broker.protocol=SCRAM-SHA-256",
        "sasl.mechanism.controller.protocol=PLAIN",
        &jaas("username=old password=old-s3cret"),
    ];
    let mut cluster = Cluster::start(&[&SECURED[..], &own].concat());
    let topic = log_in(cluster.node(1), "alice").create("t", 1, &[]);
    let settings = [("enable.idempotence", "true"), ("reconnect.backoff.max.ms", "200")];
    let writer = Writer::start(&[1, 2, 3].map(|id| cluster.node(id)), &topic, &settings);
    let leader_of_all = |cluster: &Cluster| {
        let mut clients = [1, 2, 3].map(|id| log_in(cluster.node(id), "alice"));
        let is_whole =
            |client: &mut Client| client.placement(&topic, 0).is_some_and(|seen| seen.isr.len() == 3);
        wait_until("all three are in sync", || clients.iter_mut().all(is_whole));
        clients[0].placement(&topic, 0).unwrap().leader
    };

    for (options, nodes) in [
        ("username=old password=old-s3cret user_old=old-s3cret user_new=new-s3cret", "User:old;User:new"),
        ("username=new password=new-s3cret user_old=old-s3cret user_new=new-s3cret", "User:old;User:new"),
        ("username=new password=new-s3cret user_new=new-s3cret", "User:new"),
    ] {
        for id in 1..=3 {
            assert_has_refused_nobody(cluster.node(id));
            cluster.stop(id);
            // Two replicas must acknowledge, so the others log in to each other whatever their settings are by now.
            writer.await_progress();
            cluster.set_up(id, |setup| setup.set(&jaas(options)).set(&format!("super.users={nodes}")));
            cluster.start_nodes(&[id]);
            leader_of_all(&cluster);
        }
    }

    let written = writer.stop();
    assert!(log_in(cluster.node(leader_of_all(&cluster)), "alice").read_values(&topic, 0) == written);
    for id in 1..=3 {
        assert_has_refused_nobody(cluster.node(id));
        for address in [cluster.node(id).address(), cluster.controller_address(id).parse().unwrap()] {
            assert!(!is_admitted(address, "old", "old-s3cret") && is_admitted(address, "new", "new-s3cret"));
        }
    }
}
