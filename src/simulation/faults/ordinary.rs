//! Faults of processes, power, the network, clocks and disks, and an operator's routine steps.

use super::{Fault, always};
use crate::io::clock::Duration;
use crate::simulation::clients::Load;
use crate::simulation::host::{DATA, Host};
use crate::simulation::io::disk::Calls;
use crate::simulation::io::{Machine, network, note, now, random, thread};
use crate::simulation::operator::Operator;
use crate::simulation::plan::{NodeId, Plan, Shape, one_in, pick, up_to};
use crate::simulation::world::World;

pub const FAULTS: &[Fault] = &[
    Fault::new("kill -9", always, |operator| end_one(operator, Host::kill)),
    Fault::new("kill -9 of all nodes", has_peers, |operator| end_all(operator, Host::kill)),
    Fault::new("clean stop", always, |operator| end_one(operator, Host::terminate)),
    Fault::new("clean stop of all nodes", has_peers, |operator| end_all(operator, Host::terminate)),
    Fault::new("power cut", always, cut_power_of_one),
    Fault::new("power cut of all nodes", |plan| plan.syncs, cut_power_of_all),
    Fault::new("power cut in the middle of a change to the disk", |plan| plan.syncs, cut_power_midway),
    Fault::new("frozen process", always, freeze),
    Fault::new("kill -9 of a leader whose successor is frozen", has_peers, kill_and_freeze),
    Fault::new("network partition", has_peers, cut_links).needing(&[Load::Transactions]),
    Fault::new("slow link", always, slow_link),
    Fault::new("lost connections", always, reset_connections),
    Fault::new("clock jump", always, jump_clock),
    Fault::new("hung disk", always, hang_disk),
    Fault::new("full disk", always, fill_disk),
    Fault::new("disk errors", always, fail_disk),
    Fault::new("reassignment", has_peers, reassign),
    Fault::new("election", has_peers, elect),
];

pub const GROWTH: &Fault =
    &Fault::new("growth from one node to three", |plan| plan.shape == Shape::Growing, grow);

fn has_peers(plan: &Plan) -> bool {
    plan.shape != Shape::Single
}

/// Some faults end before anyone notices, and some outlast every timeout.
fn duration() -> Duration {
    up_to(pick(&[50, 600, 3000]))
}

fn any_host(world: &World) -> &Host {
    world.host(pick(&world.nodes()))
}

fn end_one(operator: &mut Operator, end: fn(&Host)) -> Option<()> {
    operator.world.at_next_acknowledgement(move |world, node| {
        let host = if one_in(2) { world.host(node) } else { any_host(world) };
        end(host);
        host.start_in(duration());
    });
    Some(())
}

fn end_all(operator: &mut Operator, end: fn(&Host)) -> Option<()> {
    operator.world.at_next_acknowledgement(move |world, _| {
        for host in world.hosts() {
            end(host);
            host.start_in(duration());
        }
    });
    Some(())
}

pub fn cut_power(world: &World, host: &Host) {
    world.permit_loss_of_unsynced(host, now());
    host.cut_power();
}

/// Where nothing is synced, a power cut destroys a copy.
fn cut_power_of_one(operator: &mut Operator) -> Option<()> {
    if !operator.world.plan.syncs {
        operator.await_whole();
    }
    operator.world.at_next_acknowledgement(|world, node| {
        let host = if one_in(2) { world.host(node) } else { any_host(world) };
        cut_power(world, host);
        host.start_in(duration());
    });
    Some(())
}

/// The node that has just acknowledged may stay down until the others have gone on without it.
fn cut_power_of_all(operator: &mut Operator) -> Option<()> {
    operator.world.at_next_acknowledgement(|world, node| {
        for host in world.hosts() {
            cut_power(world, host);
            host.start_in(up_to(300));
        }
        if world.hosts().len() > 1 && one_in(2) {
            world.host(node).start_in(Duration::from_secs(6));
        }
    });
    if one_in(2) {
        thread::sleep(Duration::from_secs(5));
    }
    Some(())
}

fn cut_power_midway(operator: &mut Operator) -> Option<()> {
    let host = any_host(&operator.world);
    if one_in(2) {
        host.terminate();
        host.start_in(Duration::ZERO);
    }
    host.drive.hang_after(random::below(40));
    let has_hung = host.drive.wait_until_hung(Duration::from_millis(500));
    cut_power(&operator.world, host);
    host.drive.heal();
    host.start_in(duration());
    has_hung.then_some(())
}

fn freeze(operator: &mut Operator) -> Option<()> {
    any_host(&operator.world).freeze(duration());
    Some(())
}

/// The controller may elect the frozen one, whose followers then wait in vain.
fn kill_and_freeze(operator: &mut Operator) -> Option<()> {
    operator.world.at_next_acknowledgement(|world, node| {
        world.host(node).kill();
        world.host(node).start_in(Duration::from_secs(3));
        world.host(pick(&world.brokers())).freeze(Duration::from_secs(3));
    });
    thread::sleep(duration());
    Some(())
}

/// Cuts a node off from one other or from all, in one direction or in both. Clients still reach it.
fn cut_links(operator: &mut Operator) -> Option<()> {
    operator.world.at_next_acknowledgement(|world, node| {
        let host = if one_in(2) { world.host(node) } else { any_host(world) };
        let (other, is_from_all) = (any_host(world).id, !one_in(3));
        let (outward, inward) = pick(&[(true, true), (true, true), (true, false), (false, true)]);
        for peer in
            world.hosts().iter().filter(|peer| peer.id != host.id && (is_from_all || peer.id == other))
        {
            note(format!("cuts {} from {}: outward {outward}, inward {inward}", host.name, peer.name));
            if outward {
                network::cut(host.machine, peer.machine);
            }
            if inward {
                network::cut(peer.machine, host.machine);
            }
        }
        world.note_network_fault(duration());
    });
    Some(())
}

/// A node, and another or the clients' machine.
fn any_link(operator: &Operator) -> (Machine, Machine) {
    let (one, other) = (any_host(&operator.world).machine, any_host(&operator.world).machine);
    (one, if one == other { operator.world.clients_machine } else { other })
}

fn slow_link(operator: &mut Operator) -> Option<()> {
    let (from, to) = any_link(operator);
    network::set_latency(from, to, Duration::from_millis(5), Duration::from_millis(pick(&[50, 400])));
    operator.world.note_network_fault(duration());
    Some(())
}

fn reset_connections(operator: &mut Operator) -> Option<()> {
    for _ in 0..=random::below(4) {
        let (one, other) = any_link(operator);
        // With a reply on its way, so that the request has to be repeated.
        operator.world.at_next_acknowledgement(move |_, _| network::reset_connections(one, other));
    }
    Some(())
}

fn jump_clock(operator: &mut Operator) -> Option<()> {
    let (host, offset_ms) = (any_host(&operator.world), pick(&[-600_000_i64, -2000, 2000, 600_000]));
    note(format!("sets the clock of {} {offset_ms} ms ahead", host.name));
    host.machine.set_clock_offset_ms(offset_ms);
    let mut history = operator.world.history();
    history.most_clock_lead = history.most_clock_lead.max(Duration::from_millis(offset_ms.max(0) as u64));
    Some(())
}

fn hang_disk(operator: &mut Operator) -> Option<()> {
    let host = any_host(&operator.world);
    note(format!("hangs the disk of {}", host.name));
    host.drive.hang(DATA);
    host.note_disk_fault(duration(), false);
    Some(())
}

fn fill_disk(operator: &mut Operator) -> Option<()> {
    let host = any_host(&operator.world);
    note(format!("fills the disk of {}", host.name));
    host.drive.fill(pick(&[0, 4096, 20_000]));
    host.note_disk_fault(duration(), false);
    operator.world.note_possible_loss();
    Some(())
}

/// A sync that fails takes its pages with it, as a power cut would.
fn fail_disk(operator: &mut Operator) -> Option<()> {
    if !operator.world.plan.syncs {
        operator.await_whole();
    }
    let host = any_host(&operator.world);
    note(format!("fails the disk of {}", host.name));
    operator.world.permit_loss_of_unsynced(host, Duration::MAX);
    host.drive.fail(DATA, pick(&[Calls::Writes, Calls::Syncs, Calls::All]), pick(&[1, u32::MAX]));
    host.note_disk_fault(duration(), true);
    Some(())
}

/// Gives some partitions three other replicas, or the same in another order. Some of those may be down.
fn reassign(operator: &mut Operator) -> Option<()> {
    let mut targets = operator.client.metadata(operator.client.any_broker()).ok()?;
    targets.retain(|placement| placement.has_default_replicas() && one_in(2));
    for target in &mut targets {
        let mut brokers: Vec<NodeId> = operator.world.brokers();
        brokers.sort_by_cached_key(|_| random::u64());
        brokers.truncate(3);
        target.replicas = brokers;
    }
    operator.client.reassign(&targets).ok().filter(|()| !targets.is_empty())
}

fn elect(operator: &mut Operator) -> Option<()> {
    reassign(operator);
    operator.client.elect_preferred_leaders().ok()
}

fn grow(operator: &mut Operator) -> Option<()> {
    let world = &operator.world;
    world.grow().then_some(())?;
    world.heal();
    world.host(1).stop_somehow();
    world.hosts().iter().for_each(|host| host.start_in(up_to(300)));
    Some(())
}
