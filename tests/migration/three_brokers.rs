//! Three brokers stop one after another, so their replicas and their copies of the metadata differ.

use std::io::Write;
use std::net::SocketAddr;
use std::process::Stdio;

use kafka_protocol::messages::create_topics_request::CreatableReplicaAssignment;
use rustix::process::Signal;

use crate::command::*;
use crate::kafka::Kafka;
use crate::support::*;
use crate::view::View;

const SETTINGS: &[&str] = &[
    "offsets.topic.replication.factor=3",
    "offsets.topic.num.partitions=3",
    "log.index.size.max.bytes=4096",
];

fn write(address: SocketAddr, topic: &str, round: u32) {
    let mut command =
        spool(["produce", topic, "--key-separator", ":", "--bootstrap-server", &address.to_string()]);
    let mut producer = command.stdin(Stdio::piped()).spawn().unwrap();
    let lines: String = (0..300).map(|number| format!("{number}:round {round}\n")).collect();
    producer.stdin.take().unwrap().write_all(lines.as_bytes()).unwrap();
    let output = producer.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
#[ignore = "needs Java and Maven"]
fn three_brokers_give_the_best_replica_of_each_partition() {
    let mut first = Kafka::start(&[SETTINGS, &["metadata.log.dir=metadata"]].concat());
    let mut second = first.start_broker(2, &[SETTINGS, &["log.dirs=data,more"]].concat());
    let (mut third, address) = (first.start_broker(3, SETTINGS), first.address);
    let client = &mut Client::connect(address);
    wait_until("all have registered", || {
        client.call(&metadata_request(&[], false), METADATA).brokers.len() == 3
    });
    console(
        address,
        "topics create triple --partitions 6 --replication-factor 3 --config min.insync.replicas=2",
    );
    for (name, replicas) in [("pair", &[&[2, 3][..], &[3, 2]][..]), ("single", &[&[2]])] {
        let assignments = (0..).zip(replicas).map(|(index, ids)| {
            let ids = ids.iter().copied().map(Into::into).collect();
            CreatableReplicaAssignment::default().with_partition_index(index).with_broker_ids(ids)
        });
        let request = create_request([new_topic(name, -1, &[]).with_assignments(assignments.collect())]);
        assert_eq!(client.call(&request, CREATE_TOPICS).topics[0].error_code, 0);
    }
    let write_all =
        |round| ["triple", "pair", "single"].into_iter().for_each(|topic| write(address, topic, round));
    write_all(0);
    console(address, "consume triple --from-beginning --group billing --max-messages 100");
    third.stop(Signal::TERM);
    write_all(1);
    console(address, "consume triple --from-beginning --group billing --max-messages 400");
    console(address, "configs alter --topic triple --add-config retention.ms=987654321");
    console(address, "configs alter --broker 2 --add-config log.retention.ms=-1");
    wait_until("the broker knows", || console(address, "topics describe triple").contains("987654321"));
    let id = client.call(&metadata_request(&["triple"], false), METADATA).topics[0].topic_id;
    let triple = Topic { name: "triple".into(), id };
    let (expected, epochs) =
        (View::of(address), [0, 1, 2].map(|index| client.placement(&triple, index).unwrap().leader_epoch));
    assert!(epochs.iter().any(|epoch| *epoch > 0));
    second.stop(Signal::TERM);
    first.stop(Signal::TERM);

    let dirs =
        [third.dir("data"), second.dir("more"), second.dir("data"), first.dir("data"), first.dir("metadata")];
    let [three, two_more, two, one, metadata] = dirs.each_ref().map(|dir| dir.as_path());
    let imported = import(&[three, two_more, two, one, metadata], "").succeeds();
    assert_says(&imported.remarks, "--replication-factor 3");
    let broker = imported.target.start();
    View::of(broker.address()).assert_same(&expected);
    for (index, epoch) in (0..).zip(epochs) {
        assert!(broker.client().placement(&triple, index).unwrap().leader_epoch > epoch);
    }
    write(broker.address(), "triple", 2);
    let rest = console(broker.address(), "consume triple --group billing --exit-at-end");
    assert_eq!(rest.lines().count(), 900 - 500);

    import_into(
        &Setup::new(&[]),
        &[three, two_more, two, one, metadata],
        "--override log.retention.hours=168",
    )
    .gets_refused(&["records of pair, single: Kafka's broker 2 kept them longer", "--accept-expiry"]);

    let damaged = Replica::of(one);
    flip_byte(&files(&damaged.at("triple-0"), "log")[0], 100);
    let imported = import(&[damaged.path(), two, two_more, metadata], "").succeeds();
    assert_says(&imported.remarks, "triple-0 is copied instead");
    assert_says(&imported.remarks, "no directory of broker 3 is given");
    View::of(imported.target.start().address()).assert_same(&expected);

    import(&[three, one, metadata], "")
        .gets_refused(&["no directory has these partitions: single-0;", "broker 2"]);
    import(&[three, one, metadata], "--exclude single")
        .gets_refused(&["in sync of pair-0, pair-1;", "--unclean"]);
    let imported = import(&[three, one, metadata], "--exclude single --unclean").succeeds();
    assert_eq!(imported.report["records"], 600 + 300);
}
