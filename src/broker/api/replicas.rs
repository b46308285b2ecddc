//! ElectLeaders, AlterPartitionReassignments and ListPartitionReassignments.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::messages::alter_partition_reassignments_response::{
    ReassignablePartitionResponse, ReassignableTopicResponse,
};
use kafka_protocol::messages::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use kafka_protocol::messages::list_partition_reassignments_response::{
    OngoingPartitionReassignment, OngoingTopicReassignment,
};
use kafka_protocol::messages::*;

use super::topics::split_repeated;
use super::{Task, broker_ids, invalid_request, text};
use crate::cluster::controller::{Change, Move, Verdict};
use crate::cluster::membership::Request;
use crate::cluster::metadata::{Image, NO_LEADER, PartitionState};
use crate::protocol::ErrorCode;
use crate::protocol::extension::ACCEPT_LOSS;
use crate::security::Operation;

/// Kafka's numbers for the kinds of election.
const PREFERRED: i8 = 0;
const UNCLEAN: i8 = 1;

/// The partitions that are `wanted`, by topic name and index.
fn partitions_where(image: &Image, wanted: impl Fn(&PartitionState) -> bool) -> Vec<(String, i32)> {
    let all = image
        .topics()
        .flat_map(|topic| topic.each_partition().map(|((_, index), state)| (&topic.name, index, state)));
    all.filter(|(_, _, state)| wanted(state)).map(|(name, index, _)| (name.clone(), index)).collect()
}

/// The partitions that a request names, in order and each once.
fn named<'a>(topics: impl Iterator<Item = (&'a TopicName, &'a Vec<i32>)>) -> Vec<(String, i32)> {
    let all = topics.flat_map(|(name, indexes)| indexes.iter().map(|index| (name.to_string(), *index)));
    Vec::from_iter(BTreeSet::from_iter(all))
}

fn by_topic<T>(items: impl Iterator<Item = (String, T)>) -> impl Iterator<Item = (TopicName, Vec<T>)> {
    let mut topics = BTreeMap::<_, Vec<_>>::new();
    items.for_each(|(name, item)| topics.entry(name).or_default().push(item));
    topics.into_iter().map(|(name, items)| (TopicName(text(name)), items))
}

pub async fn elect_leaders(task: &Task, request: ElectLeadersRequest) -> ElectLeadersResponse {
    let (reply, unclean) = (ElectLeadersResponse::default(), request.election_type == UNCLEAN);
    let is_for_all = request.topic_partitions.is_none();
    let terms = match request.election_type {
        PREFERRED | UNCLEAN => Ok((None, false)),
        // A loss is accepted only for partitions that are named.
        ACCEPT_LOSS if !is_for_all => super::extension::terms_of_loss(&request.unknown_tagged_fields),
        _ => Err(ErrorCode::InvalidRequest),
    };
    let admitted = terms.and_then(|_| task.rights().check_cluster(Operation::Alter));
    let (keep, in_sync_only) = terms.unwrap_or_default();
    let reply =
        reply.with_error_code(admitted.err().filter(|_| task.version() > 0).map_or(0, |code| code.code()));
    let partitions = match request.topic_partitions {
        Some(topics) => named(topics.iter().map(|topic| (&topic.topic, &topic.partitions))),
        None if admitted.is_err() => return reply,
        None => {
            if let Err(error) = task.context.control(Request::Barrier).await {
                return if task.version() > 0 { reply.with_error_code(error.code.code()) } else { reply };
            }
            let needs_one = move |state: &PartitionState| match unclean {
                true => state.leader == NO_LEADER,
                false => state.replicas.first() != Some(&state.leader),
            };
            let image = task.context.catalog().image.clone();
            task.context.compute(move || partitions_where(&image, needs_one)).await
        }
    };
    let asked = partitions.iter().map(|partition| Ok(admitted.map(|()| partition.clone())?)).collect();
    let change = |partitions| match request.election_type {
        ACCEPT_LOSS => Change::AcceptLoss { partitions, keep, in_sync_only },
        _ => Change::ElectLeaders { unclean, partitions },
    };
    let verdicts = task.context.change_valid(asked, change, false).await;
    let is_reported = |verdict: &Verdict| {
        !(is_for_all && verdict.as_ref().is_err_and(|error| error.code == ErrorCode::ElectionNotNeeded))
    };
    let results = partitions.into_iter().zip(verdicts).filter(|(_, verdict)| is_reported(verdict));
    let results = results.map(|((name, index), verdict)| {
        (name, reply_for!(PartitionResult, &verdict).with_partition_id(index))
    });
    let mut results: BTreeMap<_, _> = by_topic(results).collect();
    if is_for_all {
        let image = task.context.catalog().image.clone();
        let list_every_topic = move || {
            image.topics().for_each(|topic| _ = results.entry(TopicName(text(&topic.name))).or_default());
            results
        };
        results = task.context.compute(list_every_topic).await;
    }
    let results = results.into_iter().map(|(name, results)| {
        ReplicaElectionResult::default().with_topic(name).with_partition_result(results)
    });
    reply.with_replica_election_results(results.collect())
}

pub async fn alter_partition_reassignments(
    task: &Task,
    request: AlterPartitionReassignmentsRequest,
) -> AlterPartitionReassignmentsResponse {
    let moves = request.topics.iter().flat_map(|topic| {
        topic.partitions.iter().map(|partition| Move {
            topic: topic.name.to_string(),
            index: partition.partition_index,
            replicas: partition.replicas.as_ref().map(|ids| ids.iter().map(|id| id.0).collect()),
        })
    });
    let name = |one: &Move| (one.topic.clone(), one.index);
    let (moves, repeated) = split_repeated(moves.collect(), name);
    let (names, may_change_factor): (Vec<_>, _) =
        (moves.iter().map(name).collect(), request.allow_replication_factor_change);
    let admitted = task.rights().check_cluster(Operation::Alter);
    let moves = moves.into_iter().map(|one| Ok(admitted.map(|()| one)?)).collect();
    let verdicts =
        task.context.change_valid(moves, |moves| Change::Reassign { moves, may_change_factor }, false).await;
    let twice = || Err(invalid_request("the request names the partition twice"));
    let results = names.into_iter().zip(verdicts).chain(repeated.iter().map(|one| (name(one), twice())));
    let results = results.map(|((name, index), verdict)| {
        (name, reply_for!(ReassignablePartitionResponse, &verdict).with_partition_index(index))
    });
    let topics = by_topic(results)
        .map(|(name, results)| ReassignableTopicResponse::default().with_name(name).with_partitions(results));
    AlterPartitionReassignmentsResponse::default()
        .with_error_code(admitted.err().map_or(0, |code| code.code()))
        .with_allow_replication_factor_change(may_change_factor)
        .with_error_message(None)
        .with_responses(topics.collect())
}

pub async fn list_partition_reassignments(
    task: &Task,
    request: ListPartitionReassignmentsRequest,
) -> ListPartitionReassignmentsResponse {
    // Tools take an empty list to mean that a move has finished, so it must not be from before its start.
    let outcome = task.admit_and_catch_up(Operation::Describe).await;
    let reply = reply_for!(ListPartitionReassignmentsResponse, &outcome);
    if outcome.is_err() {
        return reply;
    }
    let image = task.context.catalog().image.clone();
    let list = move || {
        let asked = match request.topics {
            Some(topics) => named(topics.iter().map(|topic| (&topic.name, &topic.partition_indexes))),
            None => partitions_where(&image, PartitionState::is_moving),
        };
        let moving = asked.into_iter().filter_map(|(name, index)| {
            let state = image.topic(&name)?.partition(index).filter(|state| state.is_moving())?;
            let described = OngoingPartitionReassignment::default()
                .with_partition_index(index)
                .with_replicas(broker_ids(&state.replicas))
                .with_adding_replicas(broker_ids(&state.adding))
                .with_removing_replicas(broker_ids(&state.removing));
            Some((name, described))
        });
        by_topic(moving)
            .map(|(name, moves)| OngoingTopicReassignment::default().with_name(name).with_partitions(moves))
            .collect()
    };
    reply.with_topics(task.context.compute(list).await)
}
