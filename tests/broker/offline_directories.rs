//! A failed write takes its whole data directory offline. Here a folder in the place of the next segment plays
//! the failing disk, and `real_disks` runs the same checks on one that really fails.

use std::fs;
use std::path::Path;

use crate::directories::layout;
use crate::support::*;

/// The second record of a topic needs a new segment.
const TOPIC: [&str; 2] = ["segment.bytes=1024", "flush.messages=1"];

fn write(client: &mut Client, topic: &Topic) -> i16 {
    client.try_produce(topic, 0, &Batch::of([noise(1, 600)]).encode()).error_code
}

fn offline_replicas(client: &mut Client, topic: &Topic) -> Vec<i32> {
    let described = client.call(&metadata_request(&[&topic.name], false), METADATA).topics.remove(0);
    described.partitions[0].offline_replicas.iter().map(|id| id.0).collect()
}

pub fn check_a_second_directory(dir: &Path, fail: &dyn Fn(), repair: &dyn Fn()) {
    let mut cluster = Cluster::new(&["broker.session.timeout.ms=600000", "replica.lag.time.max.ms=600000"]);
    (1..=2).for_each(|id| {
        cluster.add(id, ["broker,controller", "broker"][id as usize - 1], &[&cluster.voters(&[1])])
    });
    cluster.set_up(2, |setup| setup.set(&format!("log.dirs=home,{}", dir.display())));
    cluster.start_nodes(&[1, 2]);
    // Every other one goes to `dir`.
    let replicas: [(_, &[i32]); 8] = [
        ("a", &[2, 1]),
        ("t", &[2, 1]),
        ("b", &[2]),
        ("idle", &[2, 1]),
        ("c", &[2]),
        ("followed", &[1, 2]),
        ("d", &[2]),
        ("sole", &[2]),
    ];
    let [sound, t, _, idle, _, followed, _, sole] =
        replicas.map(|(name, ids)| cluster.create(name, &[ids], &TOPIC));
    let mut client = cluster.client(2);
    let sent = client.fill(&t, 0, 1, 600);

    fail();
    assert_eq!(write(&mut client, &t), code::STORAGE_ERROR);
    cluster.node(2).expect_log(&[&dir.display().to_string(), "is offline"]);
    for topic in [&t, &idle, &followed] {
        assert_eq!(cluster.await_isr(topic, 0, &[1]), 1);
        assert_eq!(write(&mut cluster.client(1), topic), 0);
    }
    for (topic, id) in [&t, &idle, &followed, &sole].into_iter().flat_map(|topic| [(topic, 1), (topic, 2)]) {
        wait_until("Metadata names the replica", || offline_replicas(&mut cluster.client(id), topic) == [2]);
    }
    assert_eq!([&sole, &sound].map(|topic| write(&mut client, topic)), [code::STORAGE_ERROR, 0]);
    assert_eq!(cluster.node(2).series("spool_log_directory_offline", ""), [0, 1]);
    cluster.create("new", &[&[2], &[2]], &[]);
    assert_eq!(layout(cluster.node(2)), ["home: a-0 b-0 c-0 d-0 new-0 new-1", "data! 56"]);

    cluster.stop(2);
    repair();
    cluster.start_nodes(&[2]);
    for topic in [&t, &idle, &followed] {
        cluster.await_isr(topic, 0, &[1, 2]);
    }
    assert_eq!(values(&log_bytes(&dir.join("t-0"))), [sent[0].clone(), noise(1, 600)]);
    assert_eq!(write(&mut cluster.client(2), &sole), 0);
}

pub fn check_the_only_directory(dir: &Path, fail: &dyn Fn(), repair: &dyn Fn()) {
    let mut cluster = Cluster::new(&["broker.session.timeout.ms=600000"]);
    (1..=3).for_each(|id| cluster.add(id, "broker,controller", &[&cluster.voters(&[1, 2, 3])]));
    cluster.set_up(2, |setup| setup.set(&format!("log.dirs={}", dir.display())));
    cluster.start_nodes(&[1, 2, 3]);
    let [t, idle] = ["t", "idle"].map(|name| cluster.create(name, &[&[2, 1, 3]], &TOPIC));
    let mut client = cluster.client(2);
    let sent = client.fill(&t, 0, 1, 600);

    fail();
    client.offer(&framed(&encode(
        &produce_request(&t, &[(0, Batch::of([noise(2, 600)]).encode())]),
        PRODUCE,
        9,
    )));
    let log = cluster.await_failure(2);
    assert!(log.contains("check the disk, and restart"), "{log}");
    [&t, &idle].into_iter().for_each(|topic| assert_eq!(cluster.await_isr(topic, 0, &[1, 3]), 1));
    assert_eq!(write(&mut cluster.client(1), &t), 0);

    repair();
    cluster.start_nodes(&[2]);
    cluster.await_isr(&t, 0, &[1, 2, 3]);
    assert_eq!(values(&log_bytes(&dir.join("t-0"))), [sent[0].clone(), noise(1, 600)]);
}

/// `dir` has the metadata log.
pub fn check_a_lone_broker(dir: &Path, fail: &dyn Fn(), repair: &dyn Fn()) {
    let broker = Broker::start(&[&format!("log.dirs={},other", dir.display())]);
    let mut client = broker.client();
    let [t, sound, idle] = ["t", "sound", "idle"].map(|name| client.create(name, 1, &TOPIC));
    let sent = client.fill(&t, 0, 1, 600);

    fail();
    let codes = [&t, &idle, &sound].map(|topic| write(&mut client, topic));
    assert_eq!(codes, [code::STORAGE_ERROR, code::STORAGE_ERROR, 0]);
    assert_eq!([&idle, &sound].map(|topic| offline_replicas(&mut client, topic)), [vec![1], vec![]]);
    assert_eq!(layout(&broker), ["data! 56", "other: sound-0"]);
    assert_eq!(broker.metric("spool_ready"), 0);

    let setup = broker.stop();
    repair();
    let broker = setup.start();
    let mut client = broker.client();
    assert_eq!(client.read_values(&t, 0), sent);
    assert_eq!([&t, &idle, &sound].map(|topic| write(&mut client, topic)), [0; 3]);
}

fn with_a_folder_in_the_way(check: fn(&Path, &dyn Fn(), &dyn Fn())) {
    let home = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let dir = home.path().join("data");
    let next = dir.join("t-0/00000000000000000001.index");
    check(&dir, &|| fs::create_dir(&next).unwrap(), &|| fs::remove_dir(&next).unwrap());
}

#[test]
fn its_replicas_leave_their_isrs_and_the_other_directories_serve_on() {
    with_a_folder_in_the_way(check_a_second_directory);
}

#[test]
fn a_node_of_a_cluster_stops_with_the_directory_of_its_metadata() {
    with_a_folder_in_the_way(check_the_only_directory);
}

#[test]
fn a_lone_broker_serves_what_it_still_can() {
    with_a_folder_in_the_way(check_a_lone_broker);
}
