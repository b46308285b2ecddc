//! Controllers that are wiped, restored from a backup or given other addresses, beside nodes that are not.

use std::io::ErrorKind;
use std::net::TcpListener;

use crate::support::*;

const SETTINGS: [&str; 2] =
    ["spool.cluster.id=MkU3OEVBNTcwNTJENDM2Qk", "metadata.log.max.record.bytes.between.snapshots=2000"];
const ALL: [i32; 3] = [1, 2, 3];
const FOUNDING: &str = "founding a new, empty cluster";

/// Controller 1 and broker 2.
fn pair(settings: &[&str]) -> Cluster {
    let mut cluster = Cluster::apart(&[2], settings);
    cluster.start_nodes(&[1, 2]);
    cluster
}

/// Takes the controller's log past a snapshot, and past the broker's, by way of a new broker.
fn outgrow(cluster: &mut Cluster) {
    cluster.add(3, "broker", &[&cluster.voters(&[1])]);
    cluster.start_nodes(&[3]);
    let mut client = cluster.client(3);
    (0..25).for_each(|n| drop(client.try_create(&format!("other{n}"), 1, &[])));
    cluster.kill(3);
}

#[track_caller]
fn assert_untouched(cluster: &Cluster, topic: &Topic, sent: &[Vec<u8>]) {
    assert_eq!(cluster.client(2).topic_names(), ["kept"]);
    assert_eq!(values(&log_bytes(&cluster.setup(2).folder(topic, 0))), sent);
}

#[track_caller]
fn assert_whole(cluster: &Cluster, topic: &Topic, sent: &[Vec<u8>]) {
    let mut client = cluster.client(2);
    wait_until("a topic can be made", || {
        [0, code::TOPIC_ALREADY_EXISTS].contains(&client.try_create("later", 1, &[]).error_code)
    });
    wait_until("it has a leader", || client.fetch(topic, 0, 0).error_code == 0);
    assert_eq!(client.topic_names(), ["kept", "later"]);
    assert_eq!(client.read_values(topic, 0), sent);
}

/// Replaces the controller's directory with `older` or with nothing, and in the end gives it back.
fn lose_the_metadata(mut cluster: Cluster, older: Option<Backup>, refusal: &str) {
    let topic = cluster.create("kept", &[&[2]], &[]);
    let sent = cluster.client(2).fill(&topic, 0, 3, 100);
    cluster.stop(1);
    let latest = Backup::of(&cluster.setup(1).data());
    older.as_ref().map_or_else(|| cluster.wipe(1), Backup::restore);
    cluster.start_nodes(&[1]);
    match older {
        None => cluster.node(1).expect_log(&[FOUNDING]),
        Some(_) => assert!(!cluster.node(1).stderr().contains(FOUNDING)),
    }
    cluster.node(2).expect_log(&["ERROR", refusal]);
    outgrow(&mut cluster);
    assert_untouched(&cluster, &topic, &sent);

    // Now the broker starts, and meets a log that is longer than its own.
    cluster.kill(2);
    cluster.stop(1);
    cluster.start_nodes(&[1]);
    cluster.launch(2);
    cluster.node(2).expect_log(&["ERROR", refusal]);
    assert_eq!(cluster.node(2).stdout(), "");
    cluster.switch_off(2);

    cluster.stop(1);
    latest.restore();
    cluster.start_nodes(&[1, 2]);
    assert_whole(&cluster, &topic, &sent);
}

#[test]
fn a_broker_refuses_a_wiped_controller_with_its_cluster_id() {
    lose_the_metadata(pair(&SETTINGS), None, "founded apart");
}

#[test]
fn a_broker_refuses_a_wiped_controller_at_the_first_feature_level() {
    let cluster = pair(&[&SETTINGS[..], &["spool.feature.level=1"]].concat());
    lose_the_metadata(cluster, None, "wiped or restored");
}

#[test]
fn a_cluster_gets_its_founding_when_its_controller_lets_the_level_rise() {
    const RISEN: &str = "feature level is now 2";
    let mut cluster = pair(&[&SETTINGS[..], &["spool.feature.level=1"]].concat());
    for id in [2, 1] {
        assert!(!cluster.node(1).stderr().contains(RISEN));
        cluster.stop(id);
        cluster.set_up(id, |setup| setup.unset("spool.feature.level"));
        cluster.start_nodes(&[id]);
    }
    cluster.node(2).expect_log(&[RISEN]);
    lose_the_metadata(cluster, None, "founded apart");
}

#[test]
fn a_broker_refuses_a_controller_from_an_older_backup() {
    for settings in [&SETTINGS[..], &["spool.feature.level=1"]] {
        let mut cluster = pair(settings);
        cluster.stop(1);
        let older = Backup::of(&cluster.setup(1).data());
        // The restored controller will lead in this same term.
        cluster.start_nodes(&[1]);
        lose_the_metadata(cluster, Some(older), "wiped or restored");
    }
}

#[test]
fn a_running_broker_follows_again_once_the_controller_has_its_directory_back() {
    let mut cluster = pair(&SETTINGS);
    let older = Backup::of(&cluster.setup(1).data());
    let topic = cluster.create("kept", &[&[2]], &[]);
    let sent = cluster.client(2).fill(&topic, 0, 3, 100);
    cluster.stop(1);
    let latest = Backup::of(&cluster.setup(1).data());
    cluster.wipe(1);
    cluster.start_nodes(&[1]);
    cluster.node(2).expect_log(&["ERROR", "founded apart"]);
    for (backup, is_refused) in [(older, true), (latest, false)] {
        cluster.stop(1);
        backup.restore();
        cluster.start_nodes(&[1]);
        if is_refused {
            cluster.node(2).expect_log(&["ERROR", "wiped or restored"]);
        }
    }
    assert_whole(&cluster, &topic, &sent);
}

/// A stopped cluster of three, with a topic that has these records.
fn stopped() -> (Cluster, Topic, Vec<Vec<u8>>) {
    let mut cluster = Cluster::start(&[]);
    let topic = cluster.create("kept", &[&[2, 3, 1]], &[]);
    let sent = cluster.client(2).fill(&topic, 0, 3, 100);
    ALL.into_iter().for_each(|id| cluster.freeze(id));
    ALL.into_iter().for_each(|id| cluster.kill(id));
    (cluster, topic, sent)
}

/// Three nodes at new addresses, of which those in `moved` have the directories of `from`. None is started.
fn elsewhere(from: &Cluster, moved: &[i32], form: fn(&Cluster, &[i32]) -> String) -> Cluster {
    let mut cluster = Cluster::new(&["broker.heartbeat.interval.ms=200", "broker.session.timeout.ms=4000"]);
    ALL.into_iter().for_each(|id| cluster.add(id, "broker,controller", &[&form(&cluster, &ALL)]));
    for id in moved {
        cluster.set_up(*id, |own| own.set(&format!("log.dirs={}", from.setup(*id).data().display())));
    }
    cluster
}

/// Listens at each address of the stopped cluster, in its place.
struct Traps(Vec<TcpListener>);

impl Traps {
    fn at(cluster: &Cluster) -> Self {
        let listeners = ALL.iter().flat_map(|id| cluster.setup(*id).setting("listeners").split(','));
        Self(listeners.map(|named| TcpListener::bind(named.split_once("://").unwrap().1).unwrap()).collect())
    }

    #[track_caller]
    fn assert_never_dialled(&self) {
        for trap in &self.0 {
            trap.set_nonblocking(true).unwrap();
            let outcome = trap.accept().map(drop).map_err(|error| error.kind());
            assert_eq!(outcome, Err(ErrorKind::WouldBlock), "{} was dialled", trap.local_addr().unwrap());
        }
    }
}

#[test]
fn one_restored_node_leads_no_empty_one_into_its_old_cluster() {
    let (original, ..) = stopped();
    let traps = Traps::at(&original);
    for form in [Cluster::voters, Cluster::bootstrap_servers] {
        let mut drill = elsewhere(&original, &[1], form);
        ALL.into_iter().for_each(|id| drill.launch(id));
        drill.node(1).expect_log(&["no active controller", &original.controller_address(2), "dials only"]);
        [2, 3].into_iter().for_each(|id| drill.node(id).expect_log(&["no active controller"]));
        traps.assert_never_dialled();
    }
}

#[test]
fn two_restored_nodes_run_and_never_dial_the_third_of_their_old_cluster() {
    let (original, topic, sent) = stopped();
    let traps = Traps::at(&original);
    let mut drill = elsewhere(&original, &[1, 3], Cluster::bootstrap_servers);
    drill.start_nodes(&[1, 3]);
    [1, 3].into_iter().for_each(|id| drill.kill(id));
    drill.start_nodes(&ALL);
    let leader = drill.await_isr(&topic, 0, &ALL);
    crate::stale_replicas::await_leading(&drill, &topic, leader);
    assert_eq!(drill.client(leader).read_values(&topic, 0), sent);
    traps.assert_never_dialled();
}

#[test]
fn a_cluster_whose_volumes_have_all_moved_runs_at_its_new_addresses() {
    for form in [Cluster::voters, Cluster::bootstrap_servers] {
        let (original, topic, sent) = stopped();
        let mut moved = elsewhere(&original, &ALL, form);
        moved.start_nodes(&ALL);
        let leader = moved.await_isr(&topic, 0, &ALL);
        crate::stale_replicas::await_leading(&moved, &topic, leader);
        assert_eq!(moved.client(leader).read_values(&topic, 0), sent);
    }
}

/// The setting that names these controllers by a number, which the resolver takes for their address.
fn aliases(cluster: &Cluster, ids: &[i32]) -> String {
    let alias = |id: &i32| {
        let address: std::net::SocketAddrV4 = cluster.controller_address(*id).parse().unwrap();
        format!("{}:{}", address.ip().to_bits(), address.port())
    };
    format!("controller.quorum.bootstrap.servers={}", ids.iter().map(alias).collect::<Vec<_>>().join(","))
}

#[test]
fn renumbered_nodes_find_each_other_by_aliases_and_survive_their_controller() {
    let (original, topic, _) = stopped();
    let mut moved = elsewhere(&original, &ALL, aliases);
    for _ in 0..2 {
        moved.start_nodes(&ALL);
        moved.await_isr(&topic, 0, &ALL);
        let first = moved.active_controller();
        moved.kill(first);
        moved.await_quorum("another controller is active", |quorum| quorum.leader_id.0 != first);
        moved.brokers().into_iter().for_each(|id| moved.kill(id));
    }
}

#[test]
fn a_broker_that_knows_one_controller_by_an_alias_restarts_and_outlasts_that_one() {
    let mut cluster = Cluster::start(&[]);
    let active = cluster.active_controller();
    let known = ALL.into_iter().find(|id| *id != active).unwrap();
    cluster.add(4, "broker", &[&aliases(&cluster, &[known])]);
    cluster.start_nodes(&[4]);
    cluster.stop(4);
    cluster.start_nodes(&[4]);
    cluster.stop(known);
    cluster.client(4).create("t", 1, &[]);
}

/// Puts an older copy in the place of the node's whole directory while the others run, and has it serve again.
fn restore_beside_running_nodes(cluster: &mut Cluster, id: i32, other: i32) {
    let (sole, shared) =
        (cluster.create("sole", &[&[id]], &[]), cluster.create("shared", &[&[other, id]], &[]));
    let kept = cluster.client(id).fill(&sole, 0, 3, 100);
    cluster.stop(id);
    let older = Backup::of(&cluster.setup(id).data());
    cluster.start_nodes(&[id]);
    cluster.await_isr(&shared, 0, &[other.min(id), other.max(id)]);
    crate::stale_replicas::await_leading(cluster, &sole, id);
    cluster.client(id).fill(&sole, 0, 2, 100);
    let sent = cluster.client(other).fill(&shared, 0, 5, 100);
    cluster.stop(id);
    older.restore();

    cluster.start_nodes(&[id]);
    cluster.node(id).expect_log(&["WARN", "as if it came from a backup", "keeps its partitions"]);
    cluster.node(id).expect_log(&["has all that it had acknowledged again"]);
    cluster.await_isr(&shared, 0, &[other.min(id), other.max(id)]);
    assert_eq!(values(&log_bytes(&cluster.setup(id).folder(&shared, 0))), sent);
    // The only copy lacks two records, which only a command gives up.
    wait_until("the older copy leads", || {
        cluster.client(other).elect(&sole, 0, true);
        cluster.client(id).fetch(&sole, 0, 0).error_code == 0
    });
    assert_eq!(cluster.client(id).read_values(&sole, 0), kept);
}

/// The active controller of three voters, and the two others.
fn active_and_others(cluster: &Cluster) -> (i32, [i32; 2]) {
    let active = cluster.active_controller();
    (active, [active % 3 + 1, (active + 1) % 3 + 1])
}

/// The election timeout is long, since a new controller would not know what the node had acknowledged.
const STEADY: [&str; 1] = ["controller.quorum.election.timeout.ms=3000"];

#[test]
fn a_voter_restored_beside_running_nodes_keeps_its_partitions_and_votes_again() {
    let mut cluster = Cluster::start(&STEADY);
    let (active, [restored, third]) = active_and_others(&cluster);
    restore_beside_running_nodes(&mut cluster, restored, third);
    cluster.kill(active);
    cluster.await_quorum("another controller is active", |quorum| quorum.leader_id.0 != active);
}

#[test]
fn a_broker_restored_beside_running_nodes_keeps_its_partitions() {
    let mut cluster = Cluster::apart(&[2, 3], &[]);
    cluster.start_nodes(&ALL);
    restore_beside_running_nodes(&mut cluster, 3, 2);
}

#[test]
fn the_advice_for_a_damaged_metadata_log_keeps_an_only_copy() {
    let mut cluster = Cluster::start(&[]);
    let topic = cluster.create("kept", &[&[3]], &[]);
    let sent = cluster.client(3).fill(&topic, 0, 3, 100);
    cluster.stop(3);
    let frames = cluster.setup(3).data().join("spool.metadata/raft.frames");
    flip_byte(&frames, 20);
    let refusal = cluster.setup(3).refusal();
    assert!(refusal.contains("spool.metadata/raft.frames to 0 bytes"), "{refusal}");
    truncate(&frames, 0);
    cluster.start_nodes(&[3]);
    crate::stale_replicas::await_leading(&cluster, &topic, 3);
    assert_eq!(cluster.client(3).read_values(&topic, 0), sent);
    cluster.kill(1);
    cluster.await_quorum("node 3 has voted", |quorum| quorum.leader_id.0 != 1);
}
