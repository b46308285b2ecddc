//! Running out of descriptors keeps new connections out, and leaves no harm behind.

use std::net::TcpStream;

use rustix::process::{Resource, Rlimit, getrlimit, prlimit, setrlimit};

use crate::delete_records::delete_at;
use crate::support::*;

fn limit_descriptors(broker: &Broker, current: Option<u64>) {
    let maximum = getrlimit(Resource::Nofile).maximum;
    prlimit(Some(broker.pid()), Resource::Nofile, Rlimit { current: current.or(maximum), maximum }).unwrap();
}

#[test]
fn crowds_on_every_listener_leave_enough_for_all_the_files() {
    let mut cluster = Cluster::new(&["log.segment.bytes=1024", "socket.listen.backlog.size=512"]);
    cluster.add(1, "broker,controller", &[&cluster.voters(&[1])]);
    let limit = || Ok(setrlimit(Resource::Nofile, Rlimit { current: Some(256), maximum: Some(256) })?);
    cluster.set_up(1, |setup| setup.confined(limit));
    cluster.start_nodes(&[1]);
    let (broker, mut client) = (cluster.node(1), cluster.client(1));
    client.ping();
    let addresses = [broker.address().to_string(), cluster.controller_address(1)];
    let crowd: Vec<_> =
        addresses.iter().cycle().take(600).map(|to| TcpStream::connect(to).unwrap()).collect();
    broker.client().expect_closed("there are too many connections");

    let topic = client.create("t", 40, &[]);
    let sent: Vec<_> = (0..40).map(|index| client.fill(&topic, index, 3, 600)).collect();
    assert!((0..40).map(|index| client.read_values(&topic, index)).eq(sent));
    assert_eq!(delete_at(&mut client, 2, &topic, 0, 2), (0, 2));
    assert_eq!(client.delete(&topic), 0);
    assert!(!broker.stderr().contains("Too many open files"), "{}", broker.stderr());
    drop(crowd);
}

#[test]
fn a_segment_takes_a_second_descriptor_only_when_its_index_is_read() {
    let broker = Broker::start(&["log.index.interval.bytes=0"]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let open = |extension: &str| {
        let descriptors = std::fs::read_dir(format!("/proc/{}/fd", broker.pid().as_raw_nonzero())).unwrap();
        let paths = descriptors.filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok());
        paths.filter(|path| path.ends_with(format!("t-0/{:020}.{extension}", 0))).count()
    };
    // More batches than the index keeps in memory.
    let sent = client.fill(&topic, 0, 1100, 10);
    let index = broker.setup.folder(&topic, 0).join(format!("{:020}.index", 0));
    wait_until("the index is written, and closed", || {
        index.metadata().unwrap().len() > 0 && open("index") == 0
    });
    assert_eq!(open("log"), 1);
    wait_until("a read needs the index", || {
        let data = partitions(client.call(&fetch_request(&topic, &[(0, 500)]), FETCH)).remove(0);
        assert_eq!(values(records(&data))[0], sent[500]);
        (open("log"), open("index")) == (1, 1)
    });
}

/// The budget is of no help when the limit is lowered from outside, or the whole machine runs out.
#[test]
fn with_none_at_all_what_needs_one_is_refused_and_works_later() {
    let broker = Broker::start(&["log.segment.bytes=1024"]);
    let mut client = broker.client();
    let [rolling, unopened, open] = ["rolling", "unopened", "open"].map(|name| client.create(name, 1, &[]));
    let sent = client.fill(&rolling, 0, 1, 600);
    let mut in_open = client.fill(&open, 0, 1, 10);

    limit_descriptors(&broker, Some(1));
    let mut newcomer = broker.client();
    for topic in [&rolling, &unopened] {
        let refused = client.try_produce(topic, 0, &Batch::of([noise(1, 600)]).encode());
        assert_eq!(refused.error_code, code::STORAGE_ERROR);
    }
    assert_eq!(delete_at(&mut client, 2, &open, 0, 1).0, code::STORAGE_ERROR);
    assert_eq!(client.try_create("new", 1, &[]).error_code, code::STORAGE_ERROR);
    in_open.extend(client.fill(&open, 0, 1, 10));
    assert_eq!(client.read_values(&rolling, 0), sent);

    limit_descriptors(&broker, None);
    newcomer.ping();
    wait_until("the topic is served", || client.topic_names().contains(&"new".into()));
    for topic in [&rolling, &unopened, &Topic { name: "new".into(), ..Topic::missing() }] {
        client.fill(topic, 0, 2, 600);
    }
    assert_eq!(delete_at(&mut client, 2, &open, 0, 1), (0, 1));
    assert_eq!(broker.metric("spool_log_directory_offline"), 0);
    assert_eq!(broker.stop().start().client().read_values(&open, 0), in_open[1..]);
}

#[test]
fn a_follower_that_has_none_to_start_over_with_tries_again() {
    let mut cluster = Cluster::new(&["broker.session.timeout.ms=600000", "replica.lag.time.max.ms=600000"]);
    cluster.add(1, "broker,controller", &[&cluster.voters(&[1])]);
    cluster.add(2, "broker", &[&cluster.voters(&[1])]);
    cluster.start_nodes(&[1, 2]);
    let (topic, mut client) = (cluster.create("t", &[&[1, 2]], &["segment.bytes=1024"]), cluster.client(1));
    client.fill(&topic, 0, 1, 600);
    limit_descriptors(cluster.node(2), Some(1));
    // It cannot roll, and so leaves the ISR. Then the leader's log moves on beyond its end.
    client.fill(&topic, 0, 3, 600);
    delete_at(&mut client, 2, &topic, 0, 3);
    cluster.node(2).expect_log(&["starts over"]);
    cluster.node(2).expect_log(&["Too many open files", "; trying again"]);
    limit_descriptors(cluster.node(2), None);
    cluster.await_isr(&topic, 0, &[1, 2]);
    assert_eq!(values(&log_bytes(&cluster.setup(2).folder(&topic, 0))), client.read_values(&topic, 0));
}
