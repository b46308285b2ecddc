//! A full disk refuses records, keeps doing all that makes room, and takes records again by itself.

use super::volume::Volume;
use crate::configs::alter;
use crate::delete_records::delete_at;
use crate::support::*;

const KINDS: [&str; 3] = ["tmpfs", "ext4", "xfs"];
const SETTINGS: [&str; 5] = [
    "spool.disk.reserve.bytes=4000000",
    "log.segment.bytes=2000000",
    "log.retention.check.interval.ms=100",
    "offsets.topic.num.partitions=2",
    "transaction.state.log.num.partitions=2",
];

fn small(kind: &'static str) -> Volume {
    let volume = Volume::new(kind, if kind == "xfs" { 300 } else { 64 });
    volume.leave(24);
    volume
}

fn write(client: &mut Client, topic: &Topic, value: &[u8]) -> i16 {
    client.try_produce(topic, 0, &Batch::of([value]).encode()).error_code
}

/// Writes until the disk is full and stays so, and returns what was taken.
fn fill_up(broker: &Broker, topic: &Topic) -> Vec<Vec<u8>> {
    let (mut client, mut taken) = (broker.client(), Vec::new());
    loop {
        let value = vec![taken.len() as u8; 200_000];
        match write(&mut client, topic, &value) {
            0 => taken.push(value),
            code => assert_eq!(code, code::STORAGE_ERROR),
        }
        // Blocks that were reserved ahead of the failed write come back, and may be room enough.
        // So do those that the file system has set aside for what is not synced yet.
        if is_full(broker) {
            let dir = std::fs::File::open(broker.setup.setting("log.dirs")).unwrap();
            rustix::fs::syncfs(&dir).unwrap();
            let space = rustix::fs::fstatvfs(&dir).unwrap();
            if space.f_bavail * space.f_frsize < 3_000_000 {
                return taken;
            }
        }
    }
}

fn is_full(broker: &Broker) -> bool {
    broker.metric("spool_log_directory_full") == 1
}

#[track_caller]
fn await_room(broker: &Broker, topic: &Topic) {
    let mut client = broker.client();
    wait_until("it takes records again", || !is_full(broker) && write(&mut client, topic, b"again") == 0);
    assert_eq!(broker.metric("spool_log_directory_offline"), 0);
}

fn commit(broker: &Broker, topic: &Topic, offset: i64, metadata: &str) -> i16 {
    let request = commit_request("g", topic, &[(0, offset, metadata)]);
    coordinator(broker.address(), 0, "g").call(&request, 8).topics[0].partitions[0].error_code
}

#[test]
#[ignore = "needs root: scripts/disk-faults.sh"]
fn retention_and_both_kinds_of_deletion_make_room() {
    for kind in KINDS {
        let volume = small(kind);
        let broker = Setup::new(&SETTINGS).set(&volume.log_dirs()).start();
        let mut client = broker.client();
        let (big, other) = (client.create("big", 1, &[]), client.create("other", 1, &[]));
        let taken = fill_up(&broker, &big);
        broker.expect_log(&["is full", "refuses records"]);
        assert_eq!(write(&mut client, &other, b"x"), code::STORAGE_ERROR, "{kind}");
        assert!(taken.len() > 50 && client.read_values(&big, 0) == taken, "{kind}");
        assert_eq!(delete_at(&mut client, 2, &big, 0, 45), (0, 45), "{kind}");
        await_room(&broker, &other);

        fill_up(&broker, &big);
        alter(&mut client, (2, "big"), &["retention.ms=1"]);
        await_room(&broker, &other);

        let doomed = client.create("doomed", 1, &[]);
        fill_up(&broker, &doomed);
        assert_eq!(client.delete(&doomed), 0, "{kind}");
        await_room(&broker, &other);
        assert_eq!(broker.stop().start().client().read_values(&other, 0), [b"again"; 3]);
    }
}

#[test]
#[ignore = "needs root: scripts/disk-faults.sh"]
fn a_broker_starts_stops_and_deletes_on_a_disk_that_another_program_has_filled() {
    for kind in KINDS {
        let volume = small(kind);
        let mut broker = Setup::new(&SETTINGS).set(&volume.log_dirs()).start();
        let mut client = broker.client();
        let topic = client.create("t", 1, &[]);
        let sent = client.fill(&topic, 0, 50, 5000);
        let doomed: Vec<_> = (0..40).map(|n| client.create(&format!("doomed{n}"), 1, &[])).collect();
        // Their records cross a block of the metadata log.
        volume.fill();
        alter(
            &mut client,
            (2, "t"),
            &[&format!("leader.replication.throttled.replicas={}", ["0:1"; 2000].join(","))],
        );
        doomed[1..].iter().for_each(|topic| assert_eq!(client.delete(topic), 0, "{kind}"));

        // It also takes what the broker gives up, so that no block at all is left.
        for is_killed in [false, true, true] {
            let setup = if is_killed { broker.kill() } else { broker.stop() };
            if is_killed {
                std::fs::write(volume.data().join("spool.reserve"), "").unwrap();
                volume.fill();
            }
            broker = setup.start();
            let mut client = broker.client();
            assert!(client.read_values(&topic, 0) == sent && is_full(&broker), "{kind}");
            assert_eq!(write(&mut client, &topic, b"x"), code::STORAGE_ERROR, "{kind}");
        }
        volume.remove_filler();
        await_room(&broker, &topic);
        assert_eq!(broker.client().delete(&doomed[0]), 0);
        assert_eq!(broker.kill().start().client().topic_names(), ["t"]);
    }
}

#[test]
#[ignore = "needs root: scripts/disk-faults.sh"]
fn groups_commit_and_transactions_end_while_the_reserve_lasts() {
    ["ext4", "xfs"].map(small).iter().for_each(check_the_reserve);
}

fn check_the_reserve(volume: &Volume) {
    let broker = Setup::new(&SETTINGS).set(&volume.log_dirs()).start();
    let mut client = broker.client();
    let (big, topic) = (client.create("big", 1, &[]), client.create("t", 1, &[]));
    let [mut kept, mut dropped] = ["kept", "dropped"].map(|name| Transactor::start(&broker, name, true));
    kept.write(&topic, 0, "kept");
    dropped.write(&topic, 0, "dropped");
    fill_up(&broker, &big);

    // The groups' topic does not exist yet.
    assert_eq!(persist(|| commit(&broker, &topic, 0, "")), 0);
    let refused = dropped.produce_request(&topic, 0, Batch::of(["refused"]));
    assert_eq!(dropped.produce(&refused), code::STORAGE_ERROR);
    dropped.end(false);
    kept.end(true);
    assert_eq!(client.read_committed(&topic, 0), ["kept"]);

    let metadata = "x".repeat(4000);
    let mut refused = 1;
    // The file system may give back blocks that it had set aside, and the disk then fills up once more.
    wait_until("the reserve is used", || {
        refused = (refused..4000).find(|offset| commit(&broker, &topic, *offset, &metadata) != 0).unwrap();
        broker.stderr().contains("has used its reserve")
    });
    assert!(refused > 200, "only {refused} commits");
    assert_eq!(stable_commit(broker.address(), "g", &topic, true), (0, refused - 1));
    assert_eq!(client.delete(&big), 0);
    await_room(&broker, &topic);
    assert_eq!(persist(|| commit(&broker, &topic, 5000, "")), 0);
}

#[test]
#[ignore = "needs root: scripts/disk-faults.sh"]
fn other_directories_and_other_brokers_take_over_from_a_full_one() {
    let volume = small("ext4");
    let mut cluster = Cluster::new(&[&SETTINGS[..], &["replica.lag.time.max.ms=600000"]].concat());
    let (voters, dirs) = (cluster.voters(&[1, 2, 3]), format!("{},spare", volume.log_dirs()));
    (1..=3).for_each(|id| cluster.add(id, "broker,controller", &[&voters]));
    cluster.set_up(1, |setup| setup.set(&dirs));
    cluster.start_nodes(&[1, 2, 3]);
    // Every other partition goes to the volume.
    let [led, _, followed, _] =
        [("led", [1, 2, 3]), ("a", [1, 2, 3]), ("followed", [2, 3, 1]), ("b", [1, 2, 3])]
            .map(|(name, replicas)| cluster.create(name, &[&replicas], &["min.insync.replicas=2"]));
    volume.fill();

    let value = noise(1, 100_000);
    wait_until("the leader hands over", || {
        write(&mut cluster.client(1), &led, &value) != code::STORAGE_ERROR
    });
    for topic in [&led, &followed] {
        let leader = cluster.await_partition(topic, 0, "2 leads", |placement| placement.leader == 2).leader;
        assert_eq!(write(&mut cluster.client(leader), topic, &value), 0);
        cluster.await_isr(topic, 0, &[2, 3]);
    }
    let new = cluster.create("new", &[&[1], &[1]], &[]);
    assert_eq!(write(&mut cluster.client(1), &new, &value), 0);
    assert!(["new-0", "new-1"].iter().all(|name| cluster.setup(1).home().join("spare").join(name).exists()));

    volume.remove_filler();
    for topic in [&led, &followed] {
        cluster.await_isr(topic, 0, &[1, 2, 3]);
        let own = log_bytes(&volume.data().join(format!("{}-0", topic.name)));
        assert!(own == log_bytes(&cluster.setup(2).folder(topic, 0)) && values(&own) == [&value[..]]);
    }
}
