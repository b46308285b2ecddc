//! Flipped bits and deleted segments.

use std::path::PathBuf;

use super::replicas::wipe_disk;
use super::{Fault, always};
use crate::io::clock::Duration;
use crate::protocol::batch::{self, CRC_COVERS_FROM, LENGTH_END};
use crate::simulation::audit::audit_partition;
use crate::simulation::checks::{Rule, broken, eventually};
use crate::simulation::clients::{Load, Placement, write_once};
use crate::simulation::history::{Partition, Topic};
use crate::simulation::host::{Host, folder};
use crate::simulation::io::{note, now, random, thread};
use crate::simulation::operator::{DamagedFile, Operator, failed};
use crate::simulation::plan::{NodeId, Plan, one_in, pick, try_pick, up_to};

pub const FAULTS: &[Fault] = &[
    Fault::new("flipped bit in a segment", Plan::is_cluster, flip_in_any_replica),
    Fault::new("damaged leader, and a wiped follower", Plan::is_cluster, damage_leader_and_wipe_follower),
    Fault::new("deleted first segment of a follower", Plan::is_cluster, delete_first_segment),
    Fault::new("damage in every replica", Plan::is_cluster, damage_every_replica),
    Fault::new("damaged leader that cannot be repaired yet", Plan::is_cluster, damage_leader_for_long),
    Fault::new("damage in a sole replica", |plan| plan.syncs, damage_sole_replica)
        .needing(&[Load::SoleReplica]),
    Fault::new("flipped bit in a checkpoint", always, flip_in_checkpoint).needing(&[Load::DeleteRecords]),
];

/// The closed segments of a replica, oldest first.
fn old_segments(host: &Host, placement: &Placement) -> Vec<PathBuf> {
    let folder = folder(&placement.topic, placement.index);
    let mut names = host.drive.list(&folder);
    names.retain(|name| name.ends_with(".log"));
    names.pop();
    names.into_iter().map(|name| folder.join(name)).filter(|path| host.drive.len(path) > Some(0)).collect()
}

/// Writes to the first partition of the topic until it has a closed segment, and waits until the cluster is whole.
fn with_old_segment(operator: &mut Operator, topic: Topic) -> Option<(Partition, Placement)> {
    let world = operator.world.clone();
    let partition = world.partitions_of(&[topic])[0];
    loop {
        let placement = operator.await_whole().into_iter().find(|placement| placement.is_of(partition))?;
        if placement.replicas.iter().all(|id| !old_segments(world.host(*id), &placement).is_empty()) {
            world.note_possible_loss();
            return Some((partition, placement));
        }
        write_once(&world, &[partition; 6]);
    }
}

/// Flips a bit of the batch that `choose` picks from their number: in its offset, its length, its epoch, or the part
/// that its CRC covers.
fn flip_bit(
    operator: &mut Operator,
    node: NodeId,
    path: PathBuf,
    choose: impl Fn(usize) -> usize,
) -> Option<()> {
    let drive = operator.world.host(node).drive;
    let mut bytes = drive.read(&path)?;
    let sizes = Vec::from_iter(batch::batches(&bytes).map_while(Result::ok).map(|(header, _)| header.size));
    let chosen = choose(sizes.len());
    let covered = CRC_COVERS_FROM..*sizes.get(chosen)?;
    let field = pick(&[0..8, 8..LENGTH_END, LENGTH_END..LENGTH_END + 4, covered.clone(), covered]);
    let position =
        sizes[..chosen].iter().sum::<usize>() + field.start + random::below(field.len() as u64) as usize;
    let bit = random::below(8) as u8;
    note(format!("flips bit {bit} of byte {position} in {} on node {node}", path.display()));
    drive.flip_bit(&path, position as u64, bit);
    bytes[position] ^= 1 << bit;
    bytes.truncate(sizes[..=chosen].iter().sum());
    operator.note_damage(DamagedFile { node, path, bad_start: Some(bytes) });
    Some(())
}

fn any_batch(count: usize) -> usize {
    random::below(count as u64) as usize
}

fn delete_segment(operator: &mut Operator, node: NodeId, path: PathBuf) {
    note(format!("deletes {} on node {node}", path.display()));
    operator.world.host(node).drive.remove(&path);
    operator.note_damage(DamagedFile { node, path, bad_start: None });
}

/// Nothing but the scrub may come to read it.
fn flip_in_any_replica(operator: &mut Operator) -> Option<()> {
    let world = operator.world.clone();
    with_old_segment(operator, Topic::Plain)?;
    let mut segments = Vec::new();
    for placement in operator.await_whole().iter().filter(|placement| placement.has_default_replicas()) {
        let node = pick(&placement.replicas);
        segments.extend(try_pick(&old_segments(world.host(node), placement)).map(|path| (node, path)));
    }
    let (node, path) = try_pick(&segments)?;
    world.note_possible_loss();
    flip_bit(operator, node, path, any_batch)
}

fn damage_leader_and_wipe_follower(operator: &mut Operator) -> Option<()> {
    let (world, (_, placement)) = (operator.world.clone(), with_old_segment(operator, Topic::Plain)?);
    let (leader, placements) = (placement.leader?, operator.await_whole());
    let mut followers = operator.expendable(&placements);
    followers.retain(|id| *id != leader && placement.replicas.contains(id));
    let follower = world.host(try_pick(&followers)?);
    let path = pick(&old_segments(world.host(leader), &placement));
    world.note_possible_loss();
    if one_in(3) {
        delete_segment(operator, leader, path)
    } else {
        flip_bit(operator, leader, path, any_batch)?
    }
    follower.kill();
    wipe_disk(follower);
    follower.start();
    Some(())
}

/// The follower comes to lead, and the others must not delete what it lacks.
fn delete_first_segment(operator: &mut Operator) -> Option<()> {
    let (world, (_, placement)) = (operator.world.clone(), with_old_segment(operator, Topic::Plain)?);
    let follower = world.host(*placement.replicas.iter().find(|id| Some(**id) != placement.leader)?);
    follower.stop_somehow();
    delete_segment(operator, follower.id, old_segments(follower, &placement).first()?.clone());
    follower.start();
    follower.await_ready(Rule::ServesAgain);
    thread::sleep(up_to(300));
    let leader = world.host(placement.leader?);
    leader.stop_somehow();
    leader.start_in(up_to(500));
    Some(())
}

/// Each replica has the damage in another batch of its first segment. The files get a new time, so each start finds it,
/// and no replica is repaired before the others are known to be damaged.
fn damage_every_replica(operator: &mut Operator) -> Option<()> {
    let (world, (_, placement)) = (operator.world.clone(), with_old_segment(operator, Topic::Plain)?);
    let hosts = Vec::from_iter(placement.replicas.iter().map(|id| world.host(*id)));

    hosts.iter().for_each(|host| host.kill());
    hosts.iter().for_each(|host| host.start_in(up_to(300)));
    for (place, host) in hosts.iter().enumerate() {
        let path = old_segments(host, &placement).first()?.clone();
        flip_bit(operator, host.id, path.clone(), |_| place)?;
        host.drive.write(&path, &host.drive.read(&path)?);
    }
    Some(())
}

/// The repair cannot store its checkpoint, so only a change of leader gets consumers past the damage.
fn damage_leader_for_long(operator: &mut Operator) -> Option<()> {
    let (world, (partition, placement)) = (operator.world.clone(), with_old_segment(operator, Topic::Plain)?);
    let (leader, began) = (world.host(placement.leader?), now());
    let path = old_segments(leader, &placement).first()?.clone();
    let name = path.display().to_string();
    world.with_loads_idle(|| {
        leader.drive.hang(path.with_file_name("spool.checkpoint.draft"));
        flip_bit(operator, leader.id, path, any_batch)?;
        leader.await_log(Rule::DamageIsRepaired, &name, began);
        eventually(Rule::DamageIsRepaired, || {
            operator.client.forget();
            let (node, _) = operator.client.leader(partition).map_err(failed("Metadata"))?;
            (node != leader.id)
                .then_some(())
                .ok_or_else(|| format!("the damaged replica keeps the lead of {partition}"))
        });
        leader.drive.heal();
        Some(())
    })
}

/// The records around the damage stay readable, until `accept-loss` gives up those in it.
fn damage_sole_replica(operator: &mut Operator) -> Option<()> {
    let (world, (partition, placement)) = (operator.world.clone(), with_old_segment(operator, Topic::Sole)?);
    let node = placement.leader?;
    flip_bit(operator, node, old_segments(world.host(node), &placement).first()?.clone(), any_batch)?;
    let client = &mut operator.client;
    let named = || {
        let report = client.cluster_report().map_err(failed("DescribeCluster"))?;
        let damage = report.damage.into_iter().find(|damage| damage.topic == placement.topic);
        damage.map(|damage| damage.offsets).ok_or_else(|| format!("the damage in {partition} is not named"))
    };
    let damaged = world.with_loads_paused(|| eventually(Rule::DamageIsRepaired, named));
    let after = damaged.last()?.end;
    if after - damaged[0].start > 9 {
        broken(Rule::DamageIsRepaired, format!("one bit in {partition} blocks the offsets {damaged:?}"));
    }
    write_once(&world, &[partition]);
    eventually(Rule::ServesAgain, || {
        client.forget();
        let source = client.leader_as_source(partition).map_err(failed("Metadata"))?;
        client.fetch_unchecked(partition, source, after, false, 0).map_err(failed("a fetch after the damage"))
    });
    operator.accept_loss(partition, None);
    operator.await_whole();
    Some(())
}

/// The node dies before anything but the checkpoint has the new start of the log.
fn flip_in_checkpoint(operator: &mut Operator) -> Option<()> {
    let (world, (partition, placement)) =
        (operator.world.clone(), with_old_segment(operator, Topic::Trimmed)?);
    world.with_loads_idle(|| {
        let before = world.history().of(partition).acknowledgements.last()?.offset;
        operator.client.forget();
        operator.client.delete_records(partition, before).ok()?;
        for host in placement.replicas.iter().map(|id| world.host(*id)) {
            host.kill();
            let path = folder(&placement.topic, placement.index).join("spool.checkpoint");
            note(format!("flips a bit in {} on {}", path.display(), host.name));
            if let Some(len) = host.drive.len(&path) {
                host.drive.flip_bit(&path, random::below(len), random::below(8) as u8);
            }
            host.start_in(Duration::ZERO);
        }
        operator.await_whole();
        audit_partition(operator, partition, 0);
        Some(())
    })
}
