//! Settings as an operator gives them, and the effect of those that no other module shows.

use std::net::TcpStream;

use rustix::net::sockopt;
use rustix::process::{PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use crate::support::*;

fn lines_with(log: &str, word: &str) -> usize {
    log.lines().filter(|line| line.contains(word)).count()
}

#[test]
fn an_old_kafkas_file_saved_on_windows_starts_with_one_warning_for_each_ignored_key() {
    let file = "\u{feff}# Größe des Brokers\r\nbroker.id=0 \r\nnum.network.threads=3\r\nnum.io.threads=8\r\n\
                zookeeper.connect=localhost\\:2181\r\nlog.dirs=old\\u002dlogs\r\nnum.partitions = \\\r\n   3\r\n\
                log.retension.hours=1\r\nssl.keystore.password=hunter2\r\n";
    let broker = Setup::new(&[]).file(file).start();
    let mut client = broker.client();
    assert_eq!(client.try_create("t", -1, &[]).num_partitions, 3);
    assert_eq!(client.call(&metadata_request(&[], false), METADATA).brokers[0].node_id.0, 0);
    assert!(broker.setup.home().join("old-logs/t-2").is_dir());
    let log = broker.stderr();
    for word in
        ["num.network.threads", "num.io.threads", "zookeeper.connect", "did you mean log.retention.hours"]
    {
        assert_eq!(lines_with(&log, word), 1, "{word}");
    }
    assert!(!(log + &broker.stdout()).contains("hunter2"));
}

#[test]
fn a_broker_of_a_zookeeper_cluster_stops_and_a_single_one_says_that_it_stands_alone() {
    let single = "broker.id=2\nzookeeper.connect=127.0.0.1:2181\noffsets.topic.replication.factor=1\n\
                  transaction.state.log.replication.factor=1\ntransaction.state.log.min.isr=1\n";
    let clustered = single.replace("factor=1", "factor=3");
    let setup = Setup::new(&[]).file(&clustered);
    let message = setup.refusal();
    for words in [
        "line 3: offsets.topic.replication.factor is 3",
        "zookeeper.connect",
        "controller.quorum.voters=",
        "remove offsets.topic.replication.factor and transaction.state.log.replication.factor",
    ] {
        assert!(message.contains(words), "{message}");
    }
    assert!(!setup.data().exists());

    let broker = setup.file(single).start();
    broker.expect_log(&["WARN", "line 2", "stands alone"]);
    let topic = broker.client().create("t", 1, &[]);
    let sent = broker.client().fill(&topic, 0, 3, 10);
    let setup = broker.stop().file(&clustered);
    assert_eq!(setup.refusal(), message);
    let advised: Vec<_> = clustered.lines().filter(|line| !line.contains("replication.factor")).collect();
    assert_eq!(setup.file(advised.join("\n")).start().client().read_values(&topic, 0), sent);
}

#[test]
fn kafka_4s_file_starts_and_an_override_wins() {
    let file = "process.roles=broker,controller\nnode.id=1\ncontroller.quorum.voters=1@127.0.0.1:9093\n\
                listeners=PLAINTEXT://127.0.0.1:0,CONTROLLER://127.0.0.1:0\ncontroller.listener.names=CONTROLLER\n\
                log.dirs=data\noffsets.topic.replication.factor=1\nnum.partitions=2\n";
    let broker = Setup::new(&["num.partitions=6"]).unset("listeners").file(file).start();
    assert_eq!(broker.client().try_create("t", -1, &[]).num_partitions, 6);
    assert_eq!(lines_with(&broker.stdout(), "listening on"), 2);
}

#[test]
fn a_bad_value_or_a_security_setting_stops_the_start_before_any_file_is_made() {
    for line in
        ["num.partitions=many", "listeners=SASL_SSL://127.0.0.1:0", "authorizer.class.name=an.Authorizer"]
    {
        let setup = Setup::new(&[]).unset("listeners").file(format!("port=0\n{line}\n"));
        let message = setup.refusal();
        let name = line.split('=').next().unwrap();
        assert!(message.contains(&format!("server.properties, line 2: {name}")), "{message}");
        assert!(!setup.data().exists());
    }
}

#[test]
fn a_missing_file_is_named() {
    let setup = Setup::new(&[]).file("");
    std::fs::remove_file(setup.home().join("server.properties")).unwrap();
    assert!(setup.refusal().contains("server.properties"));
}

#[test]
fn clients_are_told_the_advertised_address() {
    let advertised = |broker: &Broker| {
        let node = broker.client().call(&metadata_request(&[], false), METADATA).brokers.remove(0);
        (node.host.to_string(), node.port)
    };
    let broker = Broker::start(&["listeners=PLAINTEXT://:0"]);
    let host_name = rustix::system::uname().nodename().to_str().unwrap().to_owned();
    assert_eq!(advertised(&broker), (host_name, broker.address().port().into()));
    let broker = Broker::start(&["advertised.listeners=PLAINTEXT://front.invalid:1234"]);
    assert_eq!(advertised(&broker), ("front.invalid".to_owned(), 1234));
}

/// A copy of the broker's descriptor for this client's connection.
fn far_end(broker: &Broker, client: &Client) -> TcpStream {
    let process = pidfd_open(broker.pid(), PidfdFlags::empty()).unwrap();
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", broker.pid().as_raw_nonzero())).unwrap();
    descriptors
        .map(|entry| file_name(&entry.unwrap().path()).parse().unwrap())
        .filter_map(|number| match pidfd_getfd(&process, number, PidfdGetfdFlags::empty()) {
            Err(rustix::io::Errno::BADF) => None,
            copy => Some(TcpStream::from(copy.expect("pidfd_getfd on a child"))),
        })
        .find(|socket| socket.peer_addr().ok() == client.stream.local_addr().ok())
        .expect("the broker has the connection")
}

#[test]
fn socket_buffers_have_the_sizes_that_were_set() {
    let broker = Broker::start(&["socket.send.buffer.bytes=30000", "socket.receive.buffer.bytes=50000"]);
    let mut client = broker.client();
    client.ping();
    let socket = far_end(&broker, &client);
    // The kernel doubles what it is asked for.
    assert_eq!(sockopt::socket_send_buffer_size(&socket), Ok(60_000));
    assert_eq!(sockopt::socket_recv_buffer_size(&socket), Ok(100_000));
    assert!(socket.nodelay().unwrap());
}

#[test]
fn socket_request_max_bytes_is_the_largest_frame() {
    let broker = Broker::start(&["socket.request.max.bytes=5000"]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let request = |size| produce_request(&topic, &[(0, Batch::of([noise(0, size)]).encode())]);
    let overhead = encode(&request(4000), PRODUCE, 0).len() - 4000;
    assert_eq!(
        client.call(&request(5000 - overhead), PRODUCE).responses[0].partition_responses[0].error_code,
        0
    );
    client.offer(&framed(&encode(&request(5001 - overhead), PRODUCE, 0)));
    client.expect_closed("one byte too many");
    broker.expect_log(&["socket.request.max.bytes"]);
}

#[test]
fn message_max_bytes_is_the_largest_batch_as_sent() {
    let fitting = Batch::of([noise(0, 2000)]).encode();
    let broker = Broker::start(&[&format!("message.max.bytes={}", fitting.len())]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let roomy = client.create("roomy", 1, &["max.message.bytes=20000000"]);
    for (topic, batch, expected) in [
        (&topic, fitting, 0),
        (&topic, Batch::of([noise(0, 2001)]).encode(), code::MESSAGE_TOO_LARGE),
        (&topic, Batch::of([[0; 100_000]]).compressed(Codec::Zstd).encode(), 0),
        (&roomy, Batch::of([vec![7; 15_000_000]]).encode(), 0),
    ] {
        assert_eq!(client.try_produce(topic, 0, &batch).error_code, expected, "{} bytes", batch.len());
    }
    assert!(client.read_values(&roomy, 0) == [vec![7; 15_000_000]]);
}

#[test]
fn a_silent_connection_is_closed_after_connections_max_idle_ms() {
    let broker = Broker::start(&["connections.max.idle.ms=200"]);
    broker.client().expect_closed("an idle connection");
}

#[test]
fn a_connection_beyond_max_connections_is_not_served_until_another_leaves() {
    let broker = Broker::start(&["max.connections=3"]);
    let mut clients: Vec<_> = (0..3).map(|_| broker.client()).collect();
    clients.iter_mut().for_each(Client::ping);
    let is_served = |wait_ms| {
        let mut extra = broker.client();
        extra.stream.set_read_timeout(Some(std::time::Duration::from_millis(wait_ms))).unwrap();
        extra.offer(&framed(&encode(&metadata_request(&[], false), METADATA, 1)));
        extra.read_frame().is_ok()
    };
    assert!(!is_served(200));
    clients.pop();
    wait_until("there is room again", || is_served(5000));
}
