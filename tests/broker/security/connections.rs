//! Several listeners, and how many connections each address and each listener may have.

use std::net::{SocketAddr, TcpListener};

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
    let six = if TcpListener::bind("[::1]:0").is_ok() { "[::1]" } else { "127.0.0.1" };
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
