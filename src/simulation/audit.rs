//! Once the faults have stopped, makes each replica the leader in turn and reads all that it has.

use std::collections::BTreeMap;

use super::checks::{Rule, broken, eventually};
use super::clients::{Coordinator, Placement, READING_GROUP, write_once};
use super::history::{Audit, Partition, Topic, TopicState};
use super::operator::{Operator, failed};
use crate::protocol::ErrorCode;

pub fn audit_cluster(operator: &mut Operator) {
    let world = operator.world.clone();
    operator.await_whole();
    write_once(&world, &world.partitions());
    let mut placements = audit_topics(operator);
    for partition in world.partitions() {
        let placement =
            placements.iter().find(|placement| placement.is_of(partition)).expect("its topic is there");
        world.history().of(partition).epoch_before_audits = placement.leader_epoch;
    }
    // Each partition's leader goes first, so that the first round needs no election.
    for placement in &mut placements {
        let leader = placement.leader;
        placement.replicas.sort_by_key(|id| Some(*id) != leader);
    }
    for _ in 0..placements.iter().map(|placement| placement.replicas.len()).max().unwrap_or(0) {
        operator.lead_with_first(&placements);
        for partition in world.partitions() {
            let epochs = world.history().of(partition).epoch_before_audits;
            audit_partition(operator, partition, epochs);
        }
        audit_groups(operator);
        placements.iter_mut().for_each(|placement| placement.replicas.rotate_left(1));
    }
}

/// Reads the leader's whole log, and the ends of its first `epochs`. No transaction may stay open.
pub fn audit_partition(operator: &mut Operator, partition: Partition, epochs: i32) {
    let client = &mut operator.client;
    let audit = eventually(Rule::ServesAgain, || {
        let audit = client.read_log(partition).and_then(|read| {
            let epoch_ends = client.epoch_ends(partition, epochs)?;
            Ok(Audit { read, epoch_ends })
        });
        audit.inspect_err(|_| client.forget()).map_err(|code| format!("reading {partition} gets {code:?}"))
    });
    operator.world.history().of(partition).audits.push(audit);
}

/// Returns every partition.
fn audit_topics(operator: &mut Operator) -> Vec<Placement> {
    let (world, mut placements) = (operator.world.clone(), Vec::new());
    for broker in world.brokers() {
        placements =
            eventually(Rule::ServesAgain, || operator.client.metadata(broker).map_err(failed("Metadata")));
        for (id, state) in &world.history().topics {
            match (state, placements.iter().any(|placement| placement.topic_id == *id)) {
                (TopicState::Created, false) => {
                    broken(Rule::TopicsSurvive, format!("node {broker} lacks {id}"))
                }
                (TopicState::Deleted, true) => {
                    broken(Rule::DeletedStaysDeleted, format!("node {broker} has {id}"))
                }
                _ => {}
            }
        }
    }
    placements
}

fn audit_groups(operator: &mut Operator) {
    let world = operator.world.clone();
    let mut groups = Vec::from_iter(world.history().groups.keys().cloned());
    groups.extend(world.history().transactions.iter().filter_map(|transaction| transaction.group.clone()));
    if !groups.is_empty() {
        let partition = world.partitions_of(&[Topic::Plain])[0];
        let states = eventually(Rule::ServesAgain, || ask_every_broker(operator, &groups, partition));
        world
            .history()
            .audited_groups
            .extend(states.into_iter().map(|(name, (node, state))| (node, name, state)));
    }
    for partition in world.partitions_of(&[Topic::Sole, Topic::Background]) {
        let client = &mut operator.client;
        let committed = eventually(Rule::ServesAgain, || {
            client.forget();
            let coordinator = client.coordinator(Coordinator::Group, READING_GROUP)?;
            client.committed(coordinator, &[READING_GROUP.to_owned()], partition)?.remove(0)
        });
        world.history().of(partition).group_offsets.extend(committed.map(|committed| committed.offset));
    }
}

/// Each group's coordinator, and the metadata of its offset.
fn ask_every_broker(
    operator: &mut Operator,
    groups: &[String],
    partition: Partition,
) -> Result<BTreeMap<String, (i32, Option<String>)>, String> {
    let mut states = BTreeMap::new();
    // This makes the topic of the offsets, if no commit has.
    operator.client.coordinator(Coordinator::Group, &groups[0]).map_err(failed("FindCoordinator"))?;
    for broker in operator.world.brokers() {
        let answers = operator.client.committed(broker, groups, partition).map_err(failed("OffsetFetch"))?;
        for (group, answer) in groups.iter().zip(answers) {
            match answer {
                Ok(committed) => {
                    drop(states.insert(group.clone(), (broker, committed.map(|it| it.metadata))))
                }
                Err(ErrorCode::NotCoordinator) => {}
                Err(code) => return Err(format!("OffsetFetch of {group} gets {code:?}")),
            }
        }
    }
    if states.len() < groups.len() { Err("some group has no coordinator".to_owned()) } else { Ok(states) }
}
