//! Several listeners, and how many connections each address and each listener may have, and how fast.

use std::net::SocketAddr;

use super::*;

fn addresses(broker: &Broker) -> Vec<SocketAddr> {
    let stdout = broker.stdout();
    let rests = stdout.lines().filter_map(|line| line.strip_prefix("listening on "));
    rests.map(|rest| rest.split(' ').next().unwrap().parse().unwrap()).collect()
}

/// `None` if the broker closes it.
fn admitted(address: SocketAddr) -> Option<Client> {
    let mut client = Client::connect(address);
    client.offer(&framed(&encode(&ApiVersionsRequest::default(), 0, 0)));
    client.read_frame().inspect_err(|error| assert!(!timed_out(error))).ok().map(|_| client)
}

fn two_listeners(setting: &str) -> Broker {
    Broker::start(&[
        "quota.window.num=1",
        "quota.window.size.seconds=600",
        "listeners=OUTER://127.0.0.1:0,INNER://127.0.0.1:0",
        "listener.security.protocol.map=OUTER:PLAINTEXT,INNER:PLAINTEXT",
        "inter.broker.listener.name=INNER",
        setting,
    ])
}

#[test]
fn each_limit_keeps_the_third_out_until_one_leaves() {
    for (setting, spares_followers) in [
        ("max.connections=2", true),
        ("listener.name.outer.max.connections=2", true),
        ("max.connections.per.ip=2", false),
        ("max.connections.per.ip.overrides=127.0.0.1:2", false),
    ] {
        let broker = two_listeners(setting);
        let [outer, inner] = addresses(&broker)[..] else { panic!() };
        let (first, mut second) = (admitted(outer).unwrap(), admitted(outer).unwrap());
        assert!(admitted(outer).is_none(), "{setting}");
        assert_eq!(broker.metric("spool_connections_refused_total"), 1);
        assert_eq!(admitted(inner).is_some(), spares_followers, "{setting}");
        second.ping();
        drop(first);
        wait_until("there is room again", || admitted(outer).is_some());
    }
}

#[test]
fn connections_that_have_not_logged_in_count_too() {
    let broker = with_users(&["max.connections.per.ip=1"]).start();
    let silent = admitted(broker.address()).unwrap();
    assert!(admitted(broker.address()).is_none());
    drop(silent);
    wait_until("there is room again", || admitted(broker.address()).is_some());
}

#[test]
fn a_client_is_told_the_address_of_its_own_listener() {
    let six = if has_ipv6() { "[::1]" } else { "127.0.0.1" };
    let broker = Broker::start(&[
        &format!("listeners=OUTER://127.0.0.1:0,INNER://{six}:0"),
        "advertised.listeners=OUTER://outer.example:1,INNER://[2001:db8::1]:2",
        "listener.security.protocol.map=OUTER:PLAINTEXT,INNER:PLAINTEXT",
        "inter.broker.listener.name=INNER",
    ]);
    let told = addresses(&broker).into_iter().map(|address| {
        let node = Client::connect(address).call(&metadata_request(&[], false), METADATA).brokers.remove(0);
        (node.host.to_string(), node.port)
    });
    assert_eq!(Vec::from_iter(told), [("outer.example".into(), 1), ("2001:db8::1".into(), 2)]);
}

#[test]
fn a_limit_that_keeps_everyone_out_or_a_controller_listener_left_open_stops_the_start() {
    assert!(Setup::new(&["max.connections.per.ip=0"]).refusal().contains("keeps everyone out"));
    Broker::start(&["max.connections.per.ip=0", "max.connections.per.ip.overrides=127.0.0.1:5"])
        .client()
        .ping();
    for roles in [["controller", "CONTROLLER"], ["broker", "INNER"]] {
        let setup = Setup::new(&[
            &format!("process.roles={}", roles[0]),
            &format!("listeners={}://127.0.0.1:0", roles[1]),
            "controller.listener.names=CONTROLLER",
            "listener.security.protocol.map=INNER:SASL_PLAINTEXT",
        ]);
        assert!(setup.refusal().contains("CONTROLLER, which has no protocol"));
    }
}

#[test]
fn beyond_a_rate_of_connections_the_next_one_waits() {
    let (broker_wide, own) =
        ("max.connection.creation.rate=0", "listener.name.outer.max.connection.creation.rate=0");
    for (setting, is_changed_later) in [(broker_wide, false), (own, false), (broker_wide, true), (own, true)]
    {
        let broker = two_listeners(if is_changed_later { "num.partitions=1" } else { setting });
        let [outer, inner] = addresses(&broker)[..] else { panic!() };
        if is_changed_later {
            let reply = Client::connect(inner).call(&alter_request([edits((4, ""), &[setting])]), 1);
            assert_eq!(reply.responses[0].error_code, 0);
        }
        let mut first = admitted(outer).unwrap();
        let mut waiting = Client::connect(outer);
        waiting.send(&ApiVersionsRequest::default(), 0);
        waiting.expect_silence();
        first.ping();
        assert!((0..3).all(|_| admitted(inner).is_some()), "{setting}");
        assert_eq!(broker.metric("spool_throttled_connections_total"), 1);
        let log = broker.stop_for_log();
        assert!(!log.contains("ignored"), "{log}");
    }
}

#[test]
fn a_listener_that_has_paused_goes_on_and_loses_nobody() {
    let broker = Broker::start(&["max.connection.creation.rate=20", "quota.window.num=1"]);
    let mut clients = Vec::from_iter((0..10).map(|_| broker.client()));
    clients.iter_mut().for_each(Client::ping);
    assert_eq!(broker.metric("spool_throttled_connections_total"), 10);
}

#[test]
fn an_address_over_its_quota_of_connections_is_turned_away() {
    let broker = Broker::start(&["quota.window.num=1"]);
    let mut admin = broker.client();
    let mut set = |name, rate| {
        assert_eq!(quotas::set(&mut admin, &[("ip", name)], "connection_creation_rate", rate), 0)
    };
    // How many of a crowd are closed. No machine takes a second for each.
    let turned_away = || {
        let mut crowd = Vec::from_iter((0..10).map(|_| broker.client()));
        crowd.iter_mut().for_each(|client| client.send(&ApiVersionsRequest::default(), 0));
        let replies = crowd.iter_mut().filter_map(|client| client.read_frame().err());
        replies.inspect(|error| assert!(!timed_out(error))).count() as u64
    };
    set(Some("127.0.0.2"), 1.0);
    assert_eq!(turned_away(), 0);
    set(None, 1.0);
    let count = turned_away();
    assert!((1..10).contains(&count) && count == broker.metric("spool_connections_refused_total"), "{count}");
    broker.expect_log(&["127.0.0.1", "over its connection_creation_rate"]);
    wait_until("it is let in again", || admitted(broker.address()).is_some());
    set(Some("::ffff:127.0.0.1"), 1e6);
    assert_eq!(turned_away(), 0);
}
