//! Faults that take records, or may have: those that no promise covers, and those that only a command may give up.

use super::Fault;
use super::ordinary::cut_power;
use super::replicas::wipe_disk;
use crate::io::clock::Duration;
use crate::protocol::extension::Cause;
use crate::simulation::audit::audit_partition;
use crate::simulation::checks::{Rule, broken, eventually};
use crate::simulation::clients::{Load, Placement, TransactionalProducer, write_once};
use crate::simulation::history::{Partition, Topic};
use crate::simulation::host::{any_latency, folder};
use crate::simulation::io::disk::Latency;
use crate::simulation::io::{note, now, thread};
use crate::simulation::operator::Operator;
use crate::simulation::plan::{NodeId, Plan, Roles, one_in, pick, up_to};
use crate::simulation::world::World;

pub const FAULTS: &[Fault] = &[
    Fault::new("wiped broker of a sole replica", is_synced_cluster, wipe_sole_replica)
        .needing(&[Load::SoleReplica]),
    Fault::new("sole replica's folder put back from an older copy", |plan| plan.syncs, restore_sole_folder)
        .needing(&[Load::SoleReplica]),
    Fault::new("power cut of a sole replica", |plan| plan.syncs, cut_power_of_sole_replica)
        .needing(&[Load::SoleReplica]),
    Fault::new("power cut of all nodes with spool.sync=background", is_synced_cluster, cut_power_of_unsynced)
        .needing(&[Load::BackgroundSync]),
    Fault::new(
        "power cut of all nodes when a topic has been made",
        |plan| plan.syncs,
        cut_power_after_creation,
    ),
    Fault::new("election of a replica that is behind", is_synced_cluster, elect_unclean),
    Fault::new("diverged logs", |plan| plan.syncs && plan.count(Roles::Broker) > 0, diverge),
];

fn is_synced_cluster(plan: &Plan) -> bool {
    plan.is_cluster() && plan.syncs
}

fn sole_replica(operator: &mut Operator) -> Option<(Partition, NodeId)> {
    let partition = operator.world.partitions_of(&[Topic::Sole])[0];
    let placement = operator.await_whole().into_iter().find(|placement| placement.is_of(partition))?;
    Some((partition, placement.leader?))
}

/// Either the disk turns up again and nothing is lost, or the loss is accepted.
fn wipe_sole_replica(operator: &mut Operator) -> Option<()> {
    thread::sleep(up_to(1000));
    let (world, (partition, node)) = (operator.world.clone(), sole_replica(operator)?);
    let (host, began) = (world.host(node), now());
    (!host.is_controller() || world.plan.controller_count() > 1).then_some(())?;
    world.note_possible_loss();
    host.stop_somehow();
    host.drive.flush();
    let disk = host.drive.snapshot();
    wipe_disk(host);
    host.start();
    operator.await_outage(partition, Cause::Lost);
    let is_named = || world.hosts().iter().any(|host| host.has_logged("sole-0 is offline", began));
    eventually(Rule::LossNeedsACommand, || is_named().then_some(()).ok_or("no node logs the outage"));
    if one_in(3) && !host.is_controller() {
        host.cut_power();
        note(format!("gives {} its own disk back", host.name));
        host.drive.roll_back(&disk);
        host.start();
    } else {
        operator.accept_loss(partition, None);
    }
    operator.await_whole();
    Some(())
}

/// A clean stop records how far the log went.
fn restore_sole_folder(operator: &mut Operator) -> Option<()> {
    let (world, (partition, node)) = (operator.world.clone(), sole_replica(operator)?);
    let (host, path) = (world.host(node), folder(partition.topic.name(), partition.index));
    let backup = host.drive.copy(&path)?;
    write_once(&world, &[partition]);
    world.note_possible_loss();
    host.terminate();
    host.await_exit();
    note(format!("puts {} back on {}", path.display(), host.name));
    host.drive.restore(&path, &backup);
    host.start();
    operator.await_outage(partition, Cause::Lost);
    operator.accept_loss(partition, None);
    operator.await_whole();
    Some(())
}

/// The cut takes records that a group has read. Or it comes after a quiet second, and must take none.
fn cut_power_of_sole_replica(operator: &mut Operator) -> Option<()> {
    let (world, (_, node)) = (operator.world.clone(), sole_replica(operator)?);
    let cut = move |world: &World, _| {
        cut_power(world, world.host(node));
        world.host(node).start_in(up_to(300));
    };
    thread::sleep(up_to(1500));
    if one_in(3) {
        world.with_loads_idle(|| {
            thread::sleep(Duration::from_millis(1100));
            cut(&world, node);
        });
    } else {
        world.at_next_acknowledgement(cut);
    }
    Some(())
}

fn cut_power_after_creation(operator: &mut Operator) -> Option<()> {
    operator.await_whole();
    let world = operator.world.clone();
    // A reply that did not wait for the metadata log would come well before its sync.
    let slow = Latency { typical: Duration::from_millis(20), worst: Duration::from_millis(30) };
    world.hosts().iter().filter(|host| host.is_controller()).for_each(|host| host.drive.set_latency(slow));
    let partition = operator.client.create_topic_on(Topic::Scratch, &[pick(&world.brokers())]);
    for host in world.hosts() {
        cut_power(&world, host);
        host.drive.set_latency(any_latency());
        host.start_in(up_to(300));
    }
    if !operator.await_whole().iter().any(|placement| placement.is_of(partition)) {
        broken(Rule::TopicsSurvive, format!("{partition} is gone"));
    }
    operator.delete_scratch(partition);
    Some(())
}

fn cut_power_of_unsynced(operator: &mut Operator) -> Option<()> {
    thread::sleep(up_to(1500));
    for host in operator.world.hosts() {
        cut_power(&operator.world, host);
        host.start_in(up_to(300));
    }
    Some(())
}

/// The replica that returns has records that were committed and then given up, and must drop them.
fn elect_unclean(operator: &mut Operator) -> Option<()> {
    operator.await_whole();
    let (world, brokers) = (operator.world.clone(), operator.world.brokers());
    let (ahead, behind) = (world.host(brokers[1]), world.host(brokers[2]));
    let partition = operator.create_scratch(&[ahead.id, behind.id]);
    write_once(&world, &[partition]);
    world.note_possible_loss();
    behind.kill();
    write_once(&world, &[partition]);
    ahead.kill();
    behind.start();
    operator.await_outage(partition, Cause::Waiting);
    operator.accept_loss(partition, None);
    operator.await_leader(partition, behind.id);
    world.end_loss_of(Topic::Scratch);
    write_once(&world, &[partition; 2]);
    ahead.start();
    finish(operator, partition)
}

/// A disk that is rolled back looks like a power cut, so its replica leads alone and commits other records.
fn diverge(operator: &mut Operator) -> Option<()> {
    let (placements, world) = (operator.await_whole(), operator.world.clone());
    let mut brokers = world.brokers().into_iter().rev().map(|id| world.host(id));
    let (rolled_back, other) = (brokers.next()?, brokers.next()?);
    // After the clock was set back, folders can look like copies, and the replica then waits for the other.
    let has_steady_clock = world.plan.faults.iter().all(|fault| fault.name != "clock jump");
    (has_steady_clock && operator.expendable(&placements).contains(&rolled_back.id)).then_some(())?;
    let partition = operator.create_scratch(&[rolled_back.id, other.id]);
    write_once(&world, &[partition]);
    let snapshot = rolled_back.drive.snapshot();
    // The second write tells the follower that the first is committed.
    write_once(&world, &[partition; 2]);
    world.permit_loss_of(Topic::Scratch);
    other.terminate();
    other.await_exit();
    cut_power(&world, rolled_back);
    note(format!("rolls the disk of {} back", rolled_back.name));
    rolled_back.roll_back_unnoticed(&snapshot);
    rolled_back.start();
    write_once(&world, &[partition; 2]);
    other.start();
    operator.await_outage(partition, Cause::Diverged);
    operator.accept_loss(partition, Some(pick(&[rolled_back.id, other.id])));
    finish(operator, partition)
}

/// Audits both replicas, and deletes the topic. After its loss, only KIP-890 tells it that a producer is new.
fn finish(operator: &mut Operator, partition: Partition) -> Option<()> {
    let mut placement: Placement = operator.await_whole().into_iter().find(|it| it.is_of(partition))?;
    TransactionalProducer::begin_with_second_batch(&operator.world, partition);
    for _ in 0..2 {
        placement.replicas.rotate_left(1);
        operator.lead_with_first(std::slice::from_ref(&placement));
        audit_partition(operator, partition, 0);
    }
    operator.delete_scratch(partition);
    Some(())
}
