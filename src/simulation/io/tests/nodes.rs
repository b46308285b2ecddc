//! Three production nodes that acknowledge records, lose their processes, and serve the records again.

use std::io::{self, Read, Write};

use bytes::Bytes;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    CreateTopicsRequest, FetchRequest, ProduceRequest, RequestHeader, ResponseHeader, TopicName,
};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};
use tracing::Level;

use super::*;
use crate::io::net::{SocketAddr, TcpStream};
use crate::io::{thread, wall_clock_ms};
use crate::protocol::ErrorCode;
use crate::protocol::batch::{HEADER_LEN, batches};
use crate::protocol::compression::Codec;
use crate::protocol::records::{BatchBuilder, records};
use crate::simulation::io::disk::Calls;
use crate::simulation::io::{Exit, Machine, Node, Outcome, allocator};
use crate::simulation::seeds::run_seed;

const TOPIC: TopicName = TopicName(StrBytes::from_static_str("events"));

fn start(machine: Machine) -> Node {
    let name = machine.name();
    let settings = format!(
        "node.id={}\nlog.dirs=/data\nprocess.roles=broker,controller\ncontroller.listener.names=CONTROLLER\n\
         listeners=PLAINTEXT://{name}:9092,CONTROLLER://{name}:9093\nspool.disk.reserve.bytes=65536\n\
         controller.quorum.voters=1@node1:9093,2@node2:9093,3@node3:9093",
        &name["node".len()..]
    );
    Node::start(machine, &settings)
}

fn start_all(machines: [Machine; 3]) -> [Node; 3] {
    let nodes = machines.map(start);
    while !nodes.iter().all(Node::is_ready) {
        nodes.iter().for_each(|node| assert_eq!(node.exit(), None));
        thread::sleep(100 * MS);
    }
    nodes
}

fn call<R: Request>(machine: Machine, request: &R, version: i16) -> io::Result<R::Response> {
    let mut socket = TcpStream::connect(SocketAddr::new(machine.ip(), 9092))?;
    let header = RequestHeader::default().with_request_api_key(R::KEY).with_request_api_version(version);
    let (mut frame, mut size) = (Vec::new(), [0; 4]);
    header.encode(&mut frame, R::header_version(version)).unwrap();
    request.encode(&mut frame, version).unwrap();
    socket.write_all(&[&(frame.len() as u32).to_be_bytes(), &frame[..]].concat())?;
    socket.read_exact(&mut size)?;
    frame.resize(u32::from_be_bytes(size) as usize, 0);
    socket.read_exact(&mut frame)?;
    let mut frame = Bytes::from(frame);
    ResponseHeader::decode(&mut frame, R::Response::header_version(version)).unwrap();
    Ok(R::Response::decode(&mut frame, version).unwrap())
}

/// Asks each node in turn until one gives what is wanted.
fn ask<R: Request, T>(
    machines: [Machine; 3],
    (request, version): (R, i16),
    wanted: impl Fn(R::Response) -> Option<T>,
) -> T {
    loop {
        if let Some(found) = machines.iter().find_map(|it| wanted(call(*it, &request, version).ok()?)) {
            return found;
        }
        thread::sleep(200 * MS);
    }
}

fn create_topic(machines: [Machine; 3], replicas: i16) {
    let topic =
        CreatableTopic::default().with_name(TOPIC).with_num_partitions(1).with_replication_factor(replicas);
    let request = CreateTopicsRequest::default().with_topics(vec![topic]).with_timeout_ms(5000);
    let exists = [0, ErrorCode::TopicAlreadyExists.code()];
    ask(machines, (request, 7), |reply| exists.contains(&reply.topics[0].error_code).then_some(()));
}

fn produce_request(value: &str) -> ProduceRequest {
    let (mut builder, mut batch) = (BatchBuilder::default(), Vec::new());
    builder.push(wall_clock_ms(), None, Some(value.as_bytes()));
    builder.finish(Codec::None, &mut batch).unwrap();
    let partition = PartitionProduceData::default().with_records(Some(batch.into()));
    let topic = TopicProduceData::default().with_name(TOPIC).with_partition_data(vec![partition]);
    ProduceRequest::default().with_acks(-1).with_timeout_ms(5000).with_topic_data(vec![topic])
}

/// With `acks=all`. Returns the record's offset.
fn produce(machines: [Machine; 3], value: &str) -> i64 {
    ask(machines, (produce_request(value), 9), |reply| {
        let partition = &reply.responses[0].partition_responses[0];
        (partition.error_code == 0).then_some(partition.base_offset)
    })
}

/// Waits until the record at `offset` is served, and returns its value.
fn fetch(machines: [Machine; 3], offset: i64) -> String {
    let partition = FetchPartition::default().with_fetch_offset(offset).with_partition_max_bytes(1 << 20);
    let topic = FetchTopic::default().with_topic(TOPIC).with_partitions(vec![partition]);
    ask(machines, (FetchRequest::default().with_topics(vec![topic]), 12), |reply| {
        let bytes = reply.responses.first()?.partitions[0].records.as_ref()?;
        let (header, batch) = batches(bytes).next()?.unwrap();
        assert_eq!(header.base_offset, offset);
        let record = records(&batch[HEADER_LEN..]).next()?.unwrap();
        Some(String::from_utf8(record.value?.to_vec()).unwrap())
    })
}

/// All nodes are killed, then all lose their power, and then one is stopped.
fn outlive_all_processes() {
    let machines = ["node1", "node2", "node3"].map(|name| Machine::new(name, 2));
    let nodes = start_all(machines);
    create_topic(machines, 3);
    let first = produce(machines, "before the kill");
    nodes.iter().for_each(|node| node.process().kill());

    start_all(machines);
    assert_eq!(fetch(machines, first), "before the kill");
    let second = produce(machines, "before the power cut");
    machines.into_iter().for_each(Machine::cut_power);
    machines.into_iter().for_each(Machine::power_on);

    let [node, ..] = start_all(machines);
    assert_eq!([first, second].map(|at| fetch(machines, at)), ["before the kill", "before the power cut"]);
    node.terminate();
    assert!(node.process().wait(60 * SECOND));
    assert_eq!(node.exit(), Some(Exit::Clean));
}

fn passing(options: Options) -> Outcome<()> {
    let seed = options.seed;
    let outcome = run(Options { time_limit: 300 * SECOND, ..options }, outlive_all_processes);
    if let Err(why) = &outcome.result {
        outcome.log.iter().for_each(|line| println!("{line}"));
        panic!("seed {seed}: {why}");
    }
    outcome
}

#[test]
fn an_acknowledged_record_outlives_a_kill_and_a_power_cut_of_all_nodes() {
    (0..10).for_each(|seed| drop(passing(Options::new(seed))));
}

#[test]
fn a_restart_after_a_failed_sync_builds_on_no_page_that_only_the_cache_has() {
    fn restart(dirs: &str) {
        let machine = Machine::new("node1", 2);
        let settings = format!("node.id=1\nlog.dirs={dirs}\nlisteners=PLAINTEXT://node1:9092");
        let (only, drive, node) = ([machine; 3], machine.drive(), Node::start(machine, &settings));
        create_topic(only, 1);
        produce(only, "before the failure");
        // With two directories it is in the one without the shutdown record.
        let folder = format!("{}/events-0", dirs.rsplit(',').next().unwrap());
        node.terminate();
        assert!(node.process().wait(60 * SECOND));
        if let Some(copy) = drive.copy("/data/events-0") {
            drive.remove("/data/events-0");
            drive.restore(&folder, &copy);
        }
        let node = Node::start(machine, &settings);
        produce(only, "after the move");

        drive.fail(&folder, Calls::Syncs, 1);
        let too_large_for_the_journal = produce_request(&"x".repeat(500_000));
        let reply = call(machine, &too_large_for_the_journal, 9).unwrap();
        assert_eq!(reply.responses[0].partition_responses[0].error_code, ErrorCode::KafkaStorageError.code());
        thread::sleep(5 * SECOND);
        node.process().kill();
        assert!(drive.exists("/data/spool.lineage"), "it tells which folders were never made");

        Node::start(machine, &settings);
        let offset = produce(only, "after the restart");
        machine.cut_power();
        machine.power_on();
        Node::start(machine, &settings);
        assert_eq!((offset, fetch(only, offset).as_str()), (2, "after the restart"));
    }
    for (seed, dirs) in (0..6).zip(["/data", "/data,/other"].into_iter().cycle()) {
        let outcome = run(Options { time_limit: 300 * SECOND, ..Options::new(seed) }, || restart(dirs));
        outcome.log.iter().for_each(|line| println!("{line}"));
        outcome.result.unwrap_or_else(|why| panic!("seed {seed}: {why}"));
    }
}

#[test]
fn a_disk_that_fails_for_a_moment_keeps_its_list_of_folders() {
    let outcome = run(Options { time_limit: 300 * SECOND, ..Options::new(0) }, || {
        let machine = Machine::new("node1", 2);
        let node = Node::start(machine, "node.id=1\nlog.dirs=/data\nlisteners=PLAINTEXT://node1:9092");
        let (only, drive) = ([machine; 3], machine.drive());
        create_topic(only, 1);
        produce(only, "before the failure");
        thread::sleep(10 * SECOND);
        drive.fail("/data/spool.lineage", Calls::All, 1);
        drive.fail("/data/events-0", Calls::Syncs, 1);
        call(machine, &produce_request(&"x".repeat(500_000)), 9).unwrap();
        thread::sleep(5 * SECOND);
        node.process().kill();
        assert!(drive.exists("/data/spool.lineage"));
    });
    outcome.result.unwrap();
}

#[test]
fn a_seed_replays_bit_for_bit_after_other_seeds_and_beside_them() {
    let history = |seed| {
        let Outcome { hash, turns, log, .. } = passing(Options::new(seed));
        (hash, turns, log)
    };
    let alone = [0, 1, 2, 3].map(history);
    assert!(alone[0].0 != alone[1].0 && !alone[0].2.is_empty());
    let beside = [0, 1, 2, 3].map(|seed| std::thread::spawn(move || history(seed)));
    assert!(beside.map(|thread| thread.join().unwrap()) == alone);
    for log_level in [None, Some(Level::TRACE)] {
        assert_eq!(passing(Options { log_level, ..Options::new(3) }).hash, alone[3].0);
    }
}

#[test]
fn a_seed_leaves_no_memory_behind() {
    // The first round fills what the thread and the process keep for good.
    let round = || {
        (0..5).for_each(|seed| drop(passing(Options::new(seed))));
        allocator::bytes_held()
    };
    assert_eq!(round(), round());
}

#[test]
fn seeds_with_loads_and_faults_replay_and_leave_no_memory_behind() {
    let round = |level| ([0, 1, 2, 3].map(|seed| run_seed(seed, level).hash), allocator::bytes_held());
    assert_eq!(round(Level::DEBUG), round(Level::INFO));
}

#[test]
fn a_node_that_cannot_start_exits_and_says_why() {
    let exit = run(Options::new(0), || {
        let machine = Machine::new("node", 1);
        let nodes = ["/one", "/two"].map(|dir| {
            let node = Node::start(machine, &format!("log.dirs={dir}"));
            node.process().wait(20 * SECOND);
            node
        });
        assert!(nodes[0].is_ready());
        nodes[1].exit()
    });
    assert!(
        matches!(&exit.result, Ok(Some(Exit::Failed(why))) if why.contains("cannot listen")),
        "{:?}",
        exit.result
    );
}
