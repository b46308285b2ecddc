//! A broker starts once without its disk or a folder, as when a volume did not attach, and then gets it back.

use std::fs;
use std::path::{Path, PathBuf};

use crate::replication::patient;
use crate::stale_replicas::await_leading;
use crate::support::*;

/// A directory that has been moved out of the broker's sight, and is still the original.
struct Detached {
    home: PathBuf,
    aside: tempfile::TempDir,
}

impl Detached {
    fn from(home: &Path) -> Self {
        let aside = tempfile::tempdir().unwrap();
        fs::rename(home, aside.path().join("original")).unwrap();
        Self { home: home.to_owned(), aside }
    }

    /// Takes the place of what is there now.
    fn attach(self) {
        if self.home.exists() {
            fs::remove_dir_all(&self.home).unwrap();
        }
        fs::rename(self.aside.path().join("original"), &self.home).unwrap();
    }
}

#[track_caller]
fn start_without_disks(cluster: &mut Cluster, ids: &[i32], topic: &Topic) -> Vec<Detached> {
    let disks = ids.iter().map(|id| Detached::from(&cluster.setup(*id).data())).collect();
    // The second start must not make the controller forget the first.
    for _ in 0..2 {
        cluster.start_nodes(ids);
        cluster.await_partition(topic, 0, "it is offline", |it| it.leader == -1);
        ids.iter().for_each(|id| cluster.stop(*id));
    }
    disks
}

#[track_caller]
fn assert_serves(cluster: &Cluster, topic: &Topic, replicas: &[i32], sent: &[Vec<u8>]) {
    let leader = cluster.await_isr(topic, 0, replicas);
    await_leading(cluster, topic, leader);
    assert!(cluster.client(leader).read_values(topic, 0) == sent);
}

/// Broker 2 has the only replica, with three records, and runs on after a copy of its directory.
fn backed_up_while_running() -> (Cluster, Topic, Vec<Vec<u8>>, Backup) {
    let mut cluster = patient(&[2], &[]);
    let topic = cluster.create("t", &[&[2]], &[]);
    let sent = cluster.client(2).fill(&topic, 0, 3, 100);
    cluster.freeze(2);
    let backup = Backup::of(&cluster.setup(2).data());
    cluster.thaw(2);
    (cluster, topic, sent, backup)
}

#[test]
fn a_partition_serves_again_with_no_command_once_its_disks_are_back() {
    for (replicas, has_power_cut) in [(&[2][..], false), (&[2], true), (&[2, 3], false), (&[2, 3], true)] {
        let mut cluster = patient(replicas, &[]);
        let topic = cluster.create("t", &[replicas], &[]);
        let sent = cluster.client(2).fill(&topic, 0, 5, 100);
        replicas.iter().for_each(|id| cluster.kill(*id));
        if has_power_cut {
            pretend_power_cut(&cluster.setup(2).data());
        }
        start_without_disks(&mut cluster, replicas, &topic).into_iter().for_each(Detached::attach);
        cluster.start_nodes(replicas);
        assert_serves(&cluster, &topic, replicas, &sent);
    }
}

#[test]
fn the_same_holds_for_a_voter() {
    let mut cluster = Cluster::start(&[]);
    let topic = cluster.create("t", &[&[3]], &[]);
    let sent = cluster.client(3).fill(&topic, 0, 5, 100);
    cluster.kill(3);
    start_without_disks(&mut cluster, &[3], &topic).into_iter().for_each(Detached::attach);
    cluster.start_nodes(&[3]);
    assert_serves(&cluster, &topic, &[3], &sent);
}

#[test]
fn a_backup_does_not_pass_for_the_disk() {
    // The second is from the broker's last run.
    for restarts in [true, false] {
        let (mut cluster, topic, mut sent, backup) = backed_up_while_running();
        if restarts {
            cluster.stop(2);
            cluster.start_nodes(&[2]);
            await_leading(&cluster, &topic, 2);
        }
        sent.extend(cluster.client(2).fill(&topic, 0, 2, 100));
        cluster.kill(2);
        let disks = start_without_disks(&mut cluster, &[2], &topic);
        backup.restore();
        cluster.start_nodes(&[2]);
        assert_eq!(cluster.client(2).placement(&topic, 0).unwrap().leader, -1);
        cluster.stop(2);
        disks.into_iter().for_each(Detached::attach);
        cluster.start_nodes(&[2]);
        assert_serves(&cluster, &topic, &[2], &sent);
    }
}

#[test]
fn a_disk_that_returns_without_the_folder_never_counts_for_it() {
    let mut cluster = patient(&[2], &[]);
    let topic = cluster.create("t", &[&[2]], &[]);
    cluster.client(2).fill(&topic, 0, 3, 100);
    cluster.kill(2);
    start_without_disks(&mut cluster, &[2], &topic).into_iter().for_each(Detached::attach);
    fs::remove_dir_all(cluster.setup(2).folder(&topic, 0)).unwrap();
    for _ in 0..2 {
        cluster.start_nodes(&[2]);
        assert_eq!(cluster.client(2).placement(&topic, 0).unwrap().leader, -1);
        cluster.stop(2);
    }
}

#[test]
fn a_sole_replica_serves_again_once_its_folder_is_back_and_not_for_an_older_copy() {
    let broker = Broker::start(&[]);
    let topic = broker.client().create("t", 1, &[]);
    let mut sent = broker.client().fill(&topic, 0, 3, 100);
    let older = Backup::of(&broker.setup.folder(&topic, 0));
    sent.extend(broker.client().fill(&topic, 0, 3, 100));
    let setup = broker.stop();
    let folder = Detached::from(&setup.folder(&topic, 0));
    for has_older_copy in [false, false, true] {
        if has_older_copy {
            older.restore();
        }
        let broker = setup.start();
        broker.expect_log(&["ERROR", "t-0 is offline", "put the latest disk or folder back"]);
        broker.stop();
    }
    folder.attach();
    let broker = setup.start();
    wait_until("it has a leader", || broker.client().fetch(&topic, 0, 0).error_code == 0);
    assert!(broker.client().read_values(&topic, 0) == sent);
}

#[test]
fn a_copy_does_not_pass_for_a_folder_whose_end_is_unknown() {
    let broker = Broker::start(&[]);
    let topic = broker.client().create("t", 1, &[]);
    broker.client().fill(&topic, 0, 3, 100);
    // The lineage then has these three, and trails the next.
    let broker = broker.stop().start();
    let older = Backup::of(&broker.setup.folder(&topic, 0));
    broker.client().fill(&topic, 0, 3, 100);
    let setup = broker.kill();
    fs::remove_dir_all(setup.folder(&topic, 0)).unwrap();
    for _ in 0..2 {
        let broker = setup.start();
        broker.expect_log(&["ERROR", "t-0 is offline", "accept-loss"]);
        broker.stop();
        older.restore();
    }
}

#[test]
fn an_older_disk_does_not_stand_in_for_the_last_replica_in_sync() {
    let mut cluster = patient(&[2, 3], &[]);
    let topic = cluster.create("t", &[&[2, 3]], &[]);
    let mut sent = cluster.client(2).fill(&topic, 0, 3, 100);
    cluster.stop(2);
    let older = Detached::from(&cluster.setup(2).data());
    cluster.start_nodes(&[2]);
    cluster.await_isr(&topic, 0, &[2, 3]);
    cluster.stop(3);
    cluster.await_isr(&topic, 0, &[2]);
    sent.extend(cluster.client(2).fill(&topic, 0, 3, 100));
    cluster.stop(2);
    let latest = Detached::from(&cluster.setup(2).data());
    older.attach();
    cluster.start_nodes(&[2, 3]);
    cluster.node(1).expect_log(&["ERROR", "t-0 is offline", "no replica is left"]);
    cluster.stop(2);
    latest.attach();
    cluster.start_nodes(&[2]);
    assert_serves(&cluster, &topic, &[2, 3], &sent);
}

#[test]
fn a_copy_from_the_last_run_is_told_by_its_metadata_log() {
    let (mut cluster, topic, mut sent, backup) = backed_up_while_running();
    sent.extend(cluster.client(2).fill(&topic, 0, 3, 100));
    // By the second, the broker has acknowledged the first.
    ["a", "b"].into_iter().for_each(|name| drop(cluster.create(name, &[&[2]], &[])));
    cluster.stop(2);
    let disk = Detached::from(&cluster.setup(2).data());
    backup.restore();
    for _ in 0..2 {
        cluster.start_nodes(&[2]);
        assert_eq!(cluster.client(2).placement(&topic, 0).unwrap().leader, -1);
        cluster.stop(2);
    }
    disk.attach();
    cluster.start_nodes(&[2]);
    assert_serves(&cluster, &topic, &[2], &sent);
}
