//! Mishaps that could make a node found a cluster by accident, or take another cluster for its own.

use std::rc::Rc;

use super::replicas::wipe_disk;
use super::{Fault, always};
use crate::config;
use crate::io::clock::Duration;
use crate::io::fs::File;
use crate::simulation::checks::{Rule, broken, eventually};
use crate::simulation::clients::Client;
use crate::simulation::history::Topic;
use crate::simulation::host::{DATA, Host, folder};
use crate::simulation::io::{network, note, now, thread};
use crate::simulation::operator::Operator;
use crate::simulation::plan::{Plan, Roles, one_in, pick, up_to};
use crate::simulation::world::World;

const APART: Rule = Rule::ClustersStayApart;

pub const FAULTS: &[Fault] = &[
    Fault::new("wiped sole controller", has_separate_controller, |operator| wipe_controller(operator, None)),
    UPGRADE,
    Fault::new("sole controller put back from an older copy", has_separate_controller, restore_controller),
    Fault::new("drill with one node's directory", has_three_voters, |operator| drill(operator, 1)),
    Fault::new("drill with every node's directory", has_three_voters, |operator| drill(operator, 3)),
    Fault::new("folder of another cluster", always, add_foreign_folder),
    Fault::new("settings that name ZooKeeper", always, start_with_zookeeper),
    Fault::new("disk that is not mounted", always, start_unmounted),
    Fault::new("directory that another host has locked", always, start_locked),
];

/// A run with this fault founds its cluster at the first feature level.
pub const UPGRADE: Fault =
    Fault::new("wiped sole controller of an upgraded cluster", has_separate_controller, |operator| {
        wipe_controller(operator, Some("1"))
    });

fn has_separate_controller(plan: &Plan) -> bool {
    plan.count(Roles::Controller) == 1
}

fn has_three_voters(plan: &Plan) -> bool {
    plan.is_cluster() && plan.roles() == [Roles::Both; 3]
}

/// The controller founds a cluster with the same id, at `level`. The brokers keep their data, and follow again once
/// it has its disk back.
fn wipe_controller(operator: &mut Operator, level: Option<&str>) -> Option<()> {
    operator.await_whole();
    let (world, began) = (operator.world.clone(), now());
    let controller = world.host(1);
    controller.stop_somehow();
    let disk = controller.drive.copy(DATA)?;
    wipe_disk(controller);
    controller.set("spool.feature.level", level);
    controller.start();
    let broker = world.host(pick(&world.brokers()));
    broker.await_log(APART, "founded apart", began);
    if one_in(2) {
        broker.kill();
        broker.expect_refusal(APART, "founded apart");
        broker.start_in(Duration::from_secs(3600));
    }
    thread::sleep(up_to(1000));
    controller.kill();
    controller.set("spool.feature.level", None);
    controller.drive.restore(DATA, &disk);
    controller.start();
    operator.await_whole();
    Some(())
}

/// Every broker has a topic that the older copy lacks.
fn restore_controller(operator: &mut Operator) -> Option<()> {
    operator.await_whole();
    let world = operator.world.clone();
    let controller = world.host(1);
    let older = controller.drive.copy(DATA)?;
    let partition = operator.create_scratch(&world.brokers()[..2]);
    // After a power cut the brokers go on sending it their requests.
    if one_in(2) {
        controller.cut_power()
    } else {
        controller.stop_somehow()
    }
    let (latest, began) = (controller.drive.copy(DATA)?, now());
    note("puts an older copy of the controller's disk back");
    controller.drive.restore(DATA, &older);
    controller.start();
    // The broker has yet to notice, and passes the request on.
    let asked = Rc::clone(&world);
    let request =
        thread::spawn_local("request", move || Client::create_once(asked.host(2), "during-restore"));
    for broker in world.brokers() {
        world.host(broker).await_log(APART, "refused the active controller", began);
    }
    thread::sleep(up_to(500));
    controller.kill();
    controller.drive.restore(DATA, &latest);
    controller.start();
    operator.await_whole();
    operator.delete_scratch(partition);
    if request.join().is_ok_and(|outcome| outcome.is_ok()) {
        let placements = eventually(Rule::ServesAgain, || operator.client.metadata(2));
        if !placements.iter().any(|placement| placement.topic == "during-restore") {
            broken(
                Rule::TopicsSurvive,
                "a topic that only the restored controller has is acknowledged".to_owned(),
            );
        }
    }
    Some(())
}

/// A name that no machine has.
fn new_prefix(kind: &str) -> String {
    format!("{kind}{}-", now().as_micros())
}

/// Restores `copies` of the three nodes at other addresses, beside empty ones. With all three they form a cluster.
fn drill(operator: &mut Operator, copies: usize) -> Option<()> {
    operator.await_whole();
    let (world, prefix, began) = (operator.world.clone(), new_prefix("drill"), now());
    let hosts = [1, 2, 3].map(|id| Host::new(&prefix, id, Roles::Both, &world.plan.settings));
    let first = pick(&[0, 1, 2]);
    for host in hosts.iter().cycle().skip(first).take(copies) {
        host.drive.restore(DATA, &world.host(host.id).drive.copy(DATA)?);
    }
    for host in &hosts {
        host.name_voters(&hosts);
        host.start();
    }
    if copies == hosts.len() {
        hosts.iter().for_each(|host| host.await_ready(Rule::ServesAgain));
        thread::sleep(up_to(500));
    } else {
        thread::sleep(Duration::from_secs(1));
        check_dials(&world, &hosts);
        hosts[first].await_log(APART, "which its settings do not name", began);
    }
    check_dials(&world, &hosts);
    hosts.iter().for_each(Host::kill);
    Some(())
}

fn check_dials(world: &World, copies: &[Host]) {
    for (copy, original) in copies.iter().flat_map(|copy| world.hosts().iter().map(move |host| (copy, host)))
    {
        if network::dials(copy.machine, original.machine) > 0 {
            broken(APART, format!("{} has dialled {}", copy.name, original.name));
        }
    }
}

/// The folder names a topic of which the metadata has neither a record nor a deletion.
fn add_foreign_folder(operator: &mut Operator) -> Option<()> {
    let world = operator.world.clone();
    let stranger = Host::new(&new_prefix("stranger"), 1, Roles::Both, &world.plan.settings);
    stranger.start();
    stranger.await_ready(Rule::ServesAgain);
    eventually(Rule::ServesAgain, || Client::create_once(&stranger, "foreign"));
    let path = folder("foreign", 0);
    let backup =
        eventually(Rule::ServesAgain, || stranger.drive.copy(&path).ok_or("the topic has no folder"));
    stranger.kill();

    operator.await_whole();
    let host = world.host(pick(&world.brokers()));
    host.stop_somehow();
    host.drive.restore(&path, &backup);
    host.start();
    operator.await_whole();
    if !host.drive.exists(path.join("spool.partition")) {
        broken(Rule::UnknownFoldersStay, format!("{} has deleted {}", host.name, path.display()));
    }
    Some(())
}

fn start_with_zookeeper(operator: &mut Operator) -> Option<()> {
    let host = Host::new(&new_prefix("old"), 1, Roles::Both, &operator.world.plan.settings);
    host.set("zookeeper.connect", Some("zookeeper:2181"));
    let loaded = config::load(Some(("server.properties", host.properties().as_bytes())), &[]);
    if !loaded.is_ok_and(|(_, warnings)| warnings.iter().any(|warning| warning.contains("stands alone"))) {
        broken(APART, "a broker whose settings name ZooKeeper does not say that it stands alone".to_owned());
    }
    host.set(pick(&["default.replication.factor", "offsets.topic.replication.factor"]), Some("3"));
    host.expect_refusal(APART, "controller.quorum.voters");
    Some(())
}

fn start_unmounted(operator: &mut Operator) -> Option<()> {
    operator.await_whole();
    let host = operator.world.host(pick(&operator.world.nodes()));
    host.stop_somehow();
    host.drive.flush();
    let mounted = host.drive.snapshot();
    host.drive.remove(DATA);
    host.drive.write("/etc/fstab", format!("/dev/vdb {DATA} ext4 defaults 0 2\n").as_bytes());
    host.drive.write("/proc/self/mountinfo", b"1 0 254:0 / / rw - ext4 /dev/vda rw\n");
    host.expect_refusal(APART, "not mounted");
    operator.world.permit_loss_of(Topic::Background);
    host.cut_power();
    host.drive.roll_back(&mounted);
    host.start();
    Some(())
}

/// Over NFS, another host's lock shows only on the regular file.
fn start_locked(operator: &mut Operator) -> Option<()> {
    operator.await_whole();
    let host = operator.world.host(pick(&operator.world.nodes()));
    host.stop_somehow();
    let holder = host.machine.spawn("another host", || {
        let file =
            File::options().write(true).create(true).truncate(false).open(format!("{DATA}/spool.lock"));
        let file = file.expect("the disk is sound");
        file.try_lock().expect("no node runs");
        thread::sleep(Duration::from_secs(3600));
    });
    // It has its lock by then, however long it waits for its turns.
    thread::sleep(Duration::from_millis(if operator.world.plan.has_stalls { 3000 } else { 100 }));
    host.expect_refusal(APART, "in use by another");
    holder.kill();
    host.start();
    Some(())
}
