//! Replicas that come back empty or stale, while the others have every record.

use super::Fault;
use super::ordinary::cut_power;
use crate::io::clock::Duration;
use crate::protocol::ErrorCode;
use crate::simulation::checks::{Rule, broken, eventually};
use crate::simulation::clients::{Client, Load, Placement, Producer};
use crate::simulation::history::{Acks, Topic};
use crate::simulation::host::{DATA, Host, folder};
use crate::simulation::io::{note, now, thread};
use crate::simulation::operator::{Operator, failed};
use crate::simulation::plan::{NodeId, Plan, Roles, TOMBSTONE_LIFE, one_in, pick, try_pick, up_to};

const DELETING: &[Load] = &[Load::Compaction, Load::Groups];

pub const FAULTS: &[Fault] = &[
    Fault::new("wiped disk", Plan::is_cluster, wipe).needing(&[Load::Compaction]),
    Fault::new(
        "power cut of all nodes, and a wiped disk",
        |plan| plan.is_cluster() && plan.syncs,
        cut_and_wipe,
    ),
    Fault::new("deleted folder", Plan::is_cluster, delete_folder),
    Fault::new("reassignment away from a dead broker, and back", Plan::is_cluster, |it| {
        move_around(it, false)
    })
    .needing(&[Load::Compaction, Load::Transactions]),
    Fault::new("dead broker unregistered, and started on its old disk", Plan::is_cluster, |it| {
        move_around(it, true)
    })
    .needing(DELETING),
    Fault::new("folder put back from an older copy", Plan::is_cluster, restore_folder).needing(DELETING),
    Fault::new("leader's folder put back while all nodes are down", Plan::is_cluster, restore_leaders_folder),
    Fault::new("disk put back from an older copy", Plan::is_cluster, restore_disk)
        .needing(&[Load::DeleteRecords]),
    Fault::new("last leader's disk rolled back", has_separate_controller, roll_back_last_leader),
    Fault::new(
        "voter removed and added",
        |plan| plan.is_cluster() && plan.controller_count() == 3,
        change_voters,
    ),
    Fault::new("election between a producer's first two batches", Plan::is_cluster, elect_after_refusal),
    Fault::new("coordinator cut off while a transaction commits", Plan::is_cluster, cut_off_coordinator)
        .needing(&[Load::Transactions, Load::Compaction]),
];

fn has_separate_controller(plan: &Plan) -> bool {
    plan.count(Roles::Controller) == 1 && plan.syncs
}

fn wipe(operator: &mut Operator) -> Option<()> {
    // A leader epoch that ends in a part of the log that is compacted by the time of the copy.
    if one_in(2) {
        let mut placements = operator.await_whole();
        placements.iter_mut().for_each(|placement| placement.replicas.rotate_left(1));
        operator.lead_with_first(&placements);
        thread::sleep(TOMBSTONE_LIFE);
    }
    let placements = operator.await_whole();
    let host = operator.world.host(try_pick(&operator.expendable(&placements))?);
    operator.world.note_possible_loss();
    host.stop_somehow();
    wipe_disk(host);
    host.start_in(up_to(500));
    Some(())
}

pub fn wipe_disk(host: &Host) {
    note(format!("wipes the disk of {}", host.name));
    host.drive.wipe();
}

fn cut_and_wipe(operator: &mut Operator) -> Option<()> {
    let placements = operator.await_whole();
    let expendable = operator.expendable(&placements);
    let fallback = try_pick(&expendable)?;
    operator.world.at_next_acknowledgement(move |world, node| {
        for host in world.hosts() {
            cut_power(world, host);
            host.start_in(up_to(300));
        }
        wipe_disk(world.host(Some(node).filter(|id| expendable.contains(id)).unwrap_or(fallback)));
    });
    Some(())
}

/// Any partition that has several replicas, the coordinators' included. Half of the time it is a compacted one.
fn any_replicated(operator: &mut Operator) -> Option<Placement> {
    let mut placements = operator.await_whole();
    placements.retain(Placement::has_default_replicas);
    operator.world.note_possible_loss();
    let compacted = placements.iter().find(|placement| placement.topic == Topic::Compacted.name());
    compacted.filter(|_| one_in(2)).cloned().or_else(|| try_pick(&placements))
}

fn delete_folder(operator: &mut Operator) -> Option<()> {
    let placement = any_replicated(operator)?;
    let host = operator.world.host(pick(&placement.replicas));
    host.stop_somehow();
    note(format!("deletes the folder of {placement:?} on {}", host.name));
    host.drive.remove(folder(&placement.topic, placement.index));
    host.start_in(up_to(500));
    Some(())
}

/// While the broker is no replica, the others remove the tombstones and the markers that it has missed.
fn move_around(operator: &mut Operator, unregisters: bool) -> Option<()> {
    thread::sleep(up_to(1000));
    let (placements, world) = (operator.await_whole(), operator.world.clone());
    let host = world.host(try_pick(&operator.expendable(&placements))?);
    world.note_possible_loss();
    host.stop_somehow();
    operator.drain(host.id);
    if unregisters {
        eventually(Rule::ServesAgain, || match operator.client.unregister(host.id) {
            Ok(()) | Err(ErrorCode::BrokerIdNotRegistered) => Ok(()),
            Err(code) => Err(failed("UnregisterBroker")(code)),
        });
    }
    thread::sleep(TOMBSTONE_LIFE + up_to(1000));
    if !unregisters {
        eventually(Rule::ServesAgain, || {
            operator.client.reassign(&placements).map_err(failed("a reassignment"))
        });
    }
    host.start();
    Some(())
}

fn restore_folder(operator: &mut Operator) -> Option<()> {
    thread::sleep(up_to(1000));
    let (placement, world) = (any_replicated(operator)?, operator.world.clone());
    let (host, path) = (world.host(pick(&placement.replicas)), folder(&placement.topic, placement.index));
    let backup = host.drive.copy(&path)?;
    thread::sleep(pick(&[up_to(500), TOMBSTONE_LIFE + up_to(1000)]));
    operator.await_whole();
    world.note_possible_loss();
    host.stop_somehow();
    note(format!("puts {} back on {}", path.display(), host.name));
    host.drive.restore(&path, &backup);
    host.start_in(up_to(500));
    Some(())
}

/// The followers stop first, so that the leader is the last of the ISR, and may start long after it.
fn restore_leaders_folder(operator: &mut Operator) -> Option<()> {
    let (placement, world) = (any_replicated(operator)?, operator.world.clone());
    let (leader, path) = (world.host(placement.leader?), folder(&placement.topic, placement.index));
    let backup = leader.drive.copy(&path)?;
    thread::sleep(up_to(1000));
    operator.await_whole();
    world.note_possible_loss();
    let others = || world.hosts().iter().filter(|host| host.id != leader.id && host.is_broker());
    others().for_each(Host::kill);
    thread::sleep(up_to(100));
    // A clean stop would wait for a controller where the followers were voters.
    if world.host(1).is_running() && world.plan.controller_count() == 1 {
        leader.stop_somehow()
    } else {
        leader.kill()
    }
    // What it has taken with `acks=1` since the followers stopped has no other copy.
    world.permit_loss_of_unsynced(leader, now());
    note(format!("puts {} back on {}", path.display(), leader.name));
    leader.drive.restore(&path, &backup);
    leader.start();
    thread::sleep(pick(&[Duration::ZERO, Duration::from_secs(3)]));
    others().for_each(|host| host.start_in(up_to(300)));
    Some(())
}

/// As a copy of the files, or as a snapshot of the volume, perhaps from before a restart.
fn restore_disk(operator: &mut Operator) -> Option<()> {
    let (placements, world) = (operator.await_whole(), operator.world.clone());
    let host = world.host(try_pick(&operator.expendable(&placements))?);
    let (backup, snapshot) = (host.drive.copy(DATA)?, host.drive.snapshot());
    if one_in(2) {
        host.stop_somehow();
        host.start();
    }
    thread::sleep(up_to(2000));
    operator.await_whole();
    cut_power(&world, host);
    note(format!("puts the disk of {} back", host.name));
    if one_in(2) {
        host.drive.restore(DATA, &backup)
    } else {
        host.drive.roll_back(&snapshot)
    }
    // Its vote could otherwise elect a voter that lacks what this one has forgotten.
    eventually(Rule::ServesAgain, || {
        let quorum = operator.client.quorum().map_err(failed("DescribeQuorum"))?;
        (quorum.leader_id.0 != host.id).then_some(()).ok_or("no other voter takes over".to_owned())
    });
    host.start_in(up_to(500));
    // A restored voter is noticed only by the active controller that knew it, so the docs ask for calm meanwhile.
    // And a topic that is made while the others are fenced would have its only complete replica on the old disk.
    if host.is_controller() || world.plan.loads.contains(&Load::FreshTopics) {
        operator.await_whole();
    }
    Some(())
}

/// A snapshot from the broker's last run can look like a power cut, so it is elected while the others are down. They
/// then refuse to truncate what they know to be committed.
fn roll_back_last_leader(operator: &mut Operator) -> Option<()> {
    let (placements, world) = (operator.await_whole(), operator.world.clone());
    let leader = world.host(placements.iter().find(|it| it.topic == Topic::Plain.name())?.leader?);
    operator.expendable(&placements).contains(&leader.id).then_some(())?;
    let snapshot = leader.drive.snapshot();
    thread::sleep(up_to(1000));
    operator.await_whole();
    let others = || world.hosts().iter().filter(|host| host.id != leader.id && host.is_broker());
    // A follower hears of the high watermark with its next fetch, and stores it at a clean stop. Until then it cannot
    // tell this leader from one that has lost only what was never committed.
    world.with_loads_idle(|| {
        thread::sleep(Duration::from_millis(1500));
        others().for_each(Host::terminate);
        others().for_each(Host::await_exit);
        cut_power(&world, leader);
        note(format!("rolls the disk of {} back", leader.name));
        if one_in(4) {
            leader.drive.roll_back(&snapshot)
        } else {
            leader.roll_back_unnoticed(&snapshot)
        }
        leader.start();
        thread::sleep(Duration::from_secs(3));
        others().for_each(Host::start);
        operator.await_whole();
    });
    Some(())
}

fn change_voters(operator: &mut Operator) -> Option<()> {
    operator.await_whole();
    let id: NodeId = pick(&[1, 2, 3]);
    for votes in [false, true] {
        let client = &mut operator.client;
        eventually(Rule::ServesAgain, || {
            let quorum = client.quorum().map_err(failed("DescribeQuorum"))?;
            let others = if votes { &quorum.observers } else { &quorum.current_voters };
            let Some(member) = others.iter().find(|member| member.replica_id.0 == id) else { return Ok(()) };
            let outcome = if votes { client.add_voter(member) } else { client.remove_voter(member) };
            Err(format!("the vote of node {id} does not change: {outcome:?}"))
        });
        let host = operator.world.host(pick(&operator.world.nodes()));
        host.kill();
        host.start_in(up_to(500));
    }
    Some(())
}

/// The topic's name has been used before, so the partition cannot tell a new producer from one that it has forgotten.
fn elect_after_refusal(operator: &mut Operator) -> Option<()> {
    operator.await_whole();
    let world = operator.world.clone();
    let replicas = &world.brokers()[..2];
    let earlier = operator.create_scratch(replicas);
    operator.delete_scratch(earlier);
    let partition = operator.create_scratch(replicas);
    let mut producer = Producer::new(Client::new(&world), Acks::All, 10);
    let batches = producer.first_batches(partition);
    let has_occurred = producer.send_to(replicas[1], &batches[0]) == Err(ErrorCode::NotLeaderOrFollower);
    if has_occurred {
        let placement = eventually(Rule::ServesAgain, || operator.client.placement(partition));
        operator.lead_with_first(&[Placement { replicas: vec![replicas[1], replicas[0]], ..placement }]);
        if producer.send_to(replicas[1], &batches[1]).is_ok() {
            broken(Rule::ProducerOrder, format!("{partition} takes a second batch after refusing the first"));
        }
    }
    operator.delete_scratch(partition);
    has_occurred.then_some(())
}

/// The coordinator's decision stays on its own disk, while it can still send markers. Its successor has to abort.
fn cut_off_coordinator(operator: &mut Operator) -> Option<()> {
    thread::sleep(up_to(500));
    operator.await_whole();
    let world = operator.world.clone();
    world.before_next_commit(|world, coordinator| {
        let host = world.host(coordinator);
        note(format!("hangs the transaction log of {}", host.name));
        (0..2).for_each(|index| host.drive.hang(folder("__transaction_state", index)));
        host.note_disk_fault(Duration::from_millis(400), true);
        world.permit_loss_of_unsynced(host, Duration::MAX);
    })
}
