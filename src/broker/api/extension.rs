//! The answers to what [spool's console asks](crate::protocol::extension) beyond Kafka's protocol.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::Serialize;

use super::Task;
use crate::broker::coordinator::transaction::{self, Coordinator};
use crate::broker::ids::Target;
use crate::broker::replica::PartitionRequest;
use crate::cluster::controller::{Outage, OutageCause, TRANSACTIONS_TOPIC};
use crate::cluster::membership::{MemberState, Reply, Request};
use crate::cluster::metadata::Image;
use crate::config::Level;
use crate::protocol::extension::{
    self, Cause, ClusterReport, Coordinated, DamageReport, NodeReport, OpenTransaction, OutageReport,
    ReplicaLog,
};
use crate::protocol::{ApiError, ErrorCode};
use crate::security::Operation;

/// The most open transactions in one answer.
const MAX_OPEN: usize = 200_000;

type Tags = BTreeMap<i32, Bytes>;

pub async fn cluster_report(task: &Task) -> Tags {
    let gathered = ask_controller(task).await;
    let image = task.context.catalog().image.clone();
    let finish = move |(members, outages): (Vec<MemberState>, Option<Vec<Outage>>)| ClusterReport {
        feature_level: image.level().0,
        nodes: members.into_iter().map(node_report).collect(),
        outages: outages.map(|outages| outages.into_iter().map(outage_report).collect()),
        damage: damage_reports(&image),
    };
    task.context.compute(move || extension::answer(&gathered.map(finish))).await
}

async fn ask_controller(task: &Task) -> Result<(Vec<MemberState>, Option<Vec<Outage>>), ApiError> {
    task.rights().check_cluster(Operation::Describe)?;
    let quorum = super::quorum::state(task).await?;
    if task.context.catalog().image.level() < Level::VERIFIED_LOGS {
        return Ok((quorum.members, None));
    }
    match task.context.control(Request::DescribeOutages).await? {
        Reply::Outages(outages) => Ok((quorum.members, Some(outages))),
        _ => Err(ErrorCode::UnknownServerError.into()),
    }
}

fn node_report(MemberState { member, release, .. }: MemberState) -> NodeReport {
    NodeReport {
        id: member.node_id,
        supported_level: release.as_ref().map(|release| release.level.0),
        held_at: release.as_ref().and_then(|release| release.held_at).map(|level| level.0),
        version: release.map(|release| release.version),
    }
}

fn outage_report(outage: Outage) -> OutageReport {
    let (cause, awaited) = match outage.cause {
        OutageCause::Awaits(brokers) if brokers.is_empty() => (Cause::Electing, brokers),
        OutageCause::Awaits(brokers) => (Cause::Waiting, brokers),
        OutageCause::Lost => (Cause::Lost, Vec::new()),
        OutageCause::Diverged => (Cause::Diverged, Vec::new()),
        OutageCause::Failed => (Cause::Failed, Vec::new()),
    };
    let logs = outage.logs.iter().map(|&(broker, end, kept_offset)| ReplicaLog {
        kept_offset,
        broker,
        end_offset: end.offset,
        leader_epoch: end.epoch,
    });
    OutageReport {
        topic: outage.topic,
        partition: outage.index,
        cause,
        awaited,
        logs: logs.collect(),
        committed_offset: outage.committed.map(|point| point.offset),
    }
}

fn damage_reports(image: &Image) -> Vec<DamageReport> {
    let mut reports = Vec::new();
    for broker in image.brokers() {
        for id in broker.damage.partitions() {
            let state = image.partition(id).filter(|state| state.replicas.contains(&broker.id));
            let Some((topic, state)) = image.topic_by_id(id.0).zip(state) else { continue };
            reports.push(DamageReport {
                topic: topic.name.clone(),
                partition: id.1,
                broker: broker.id,
                offsets: broker.damage.of(id).collect(),
                given_up: broker.damage.of(id).all(|offsets| state.losses.has_given_up(&offsets)),
            });
        }
    }
    reports.sort_by(|a, b| (&a.topic, a.partition, a.broker).cmp(&(&b.topic, b.partition, b.broker)));
    reports
}

/// Answers with what `gather` finds among the partitions that this broker leads.
async fn answer_as_leader<T: Serialize + Send + 'static>(
    task: &Task,
    gather: impl Future<Output = Result<T, ApiError>>,
) -> Tags {
    // A broker that has lost a leadership, and does not know it yet, must not answer for it.
    let gathered = match task.admit_and_catch_up(Operation::Alter).await {
        Ok(()) => task.context.alone(gather).await,
        Err(error) => Err(error),
    };
    task.context.compute(move || extension::answer(&gathered)).await
}

pub async fn open_transactions(task: &Task) -> Tags {
    answer_as_leader(task, ask_partitions(task)).await
}

async fn ask_partitions(task: &Task) -> Result<Vec<OpenTransaction>, ApiError> {
    let (catalog, mut open) = (task.context.catalog(), Vec::new());
    for local in catalog.topics() {
        let (topic, leader) = (&local.topic.name, local.node_id);
        for ((_, partition), _) in local.topic.each_partition().filter(|(_, state)| state.leader == leader) {
            let ask = async { task.context.ask(local.target(partition)?, PartitionRequest::Producers).await };
            let closed = |code| ApiError::new(code, format!("{topic}-{partition} is not open yet"));
            open.extend(ask.await.map_err(closed)?.into_iter().filter_map(|outline| {
                let first_offset = outline.open_from?;
                Some(OpenTransaction {
                    topic: topic.clone(),
                    partition,
                    leader,
                    producer_id: outline.producer.id,
                    producer_epoch: outline.producer.epoch,
                    coordinator_epoch: outline.coordinator_epoch,
                    first_offset,
                })
            }));
            if open.len() > MAX_OPEN {
                let why =
                    format!("over {MAX_OPEN} are open; stop some transactional producers, and try again");
                return Err(ApiError::new(ErrorCode::PolicyViolation, why));
            }
        }
    }
    Ok(open)
}

pub async fn coordinated(task: &Task) -> Tags {
    answer_as_leader(task, ask_coordinators(task)).await
}

async fn ask_coordinators(task: &Task) -> Result<Coordinated, ApiError> {
    let (catalog, mut answer) = (task.context.catalog(), Coordinated::default());
    let Some(topic) = catalog.image.topic(TRANSACTIONS_TOPIC) else { return Ok(answer) };
    answer.partition_count = topic.partitions.len();
    let local = catalog.by_id(topic.id)?;
    for ((_, index), _) in topic.each_partition().filter(|(_, state)| state.leader == local.node_id) {
        if let Ok(unfinished) = async { unfinished_at(task, local.target(index)?).await }.await {
            answer.unfinished.extend(unfinished);
            answer.partitions.push(index);
        }
    }
    Ok(answer)
}

async fn unfinished_at(task: &Task, target: Target) -> Result<Vec<(i64, String, Vec<i32>)>, ErrorCode> {
    let ask = |request| task.context.ask_coordinator::<Coordinator>(target, request);
    let ask = async |request| match ask(request).await? {
        transaction::Answer::Transactions(found) => Ok(found),
        _ => Err(ErrorCode::UnknownServerError),
    };
    let mut unfinished = Vec::new();
    for (id, listed) in ask(transaction::Request::List).await? {
        if !listed.state.is_open() {
            continue;
        }
        // A list leaves the partitions out.
        for (_, described) in ask(transaction::Request::Describe(id)).await? {
            let (id, topics) = (described.producer.id, described.partitions.into_iter());
            unfinished.extend(topics.map(|(topic, indexes)| (id, topic, Vec::from_iter(indexes))));
        }
    }
    Ok(unfinished)
}

/// The broker whose log an election of the type [`extension::ACCEPT_LOSS`] is to keep, and whether only in-sync
/// replicas count as sources for a repair.
pub fn terms_of_loss(tags: &Tags) -> Result<(Option<i32>, bool), ErrorCode> {
    let field = tags.get(&extension::TAG).and_then(|bytes| bytes.split_first_chunk());
    match field.map(|(keep, rest)| (i32::from_be_bytes(*keep), rest)) {
        Some((keep @ -1.., [flag @ 0..=1])) => Ok(((keep >= 0).then_some(keep), *flag == 1)),
        _ => Err(ErrorCode::InvalidRequest),
    }
}
