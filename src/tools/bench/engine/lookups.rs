//! What a load asks the cluster with the blocking client: leaders, coordinators, offsets and producer ids.

use kafka_protocol::messages::{
    EndTxnRequest, FetchRequest, JoinGroupRequest, OffsetCommitRequest, ProduceRequest,
};

use super::shared::{Routing, Shared};
use super::{Job, Plan, consumers, encoder, members, transactors};
use crate::client::{self, Client, Isolation, LogEnd};
use crate::protocol::marker::Producer;
use crate::tools::bench::{Result, retry};

pub fn refresh_leaders(routing: &mut Routing, client: &mut Client, plan: &Plan) -> Result<(), client::Error> {
    let mut all = Vec::new();
    for topic in client.named_topics(&plan.topics.names)? {
        let leaders = (0..plan.load.partitions as i32).map(|partition| topic.leader_of(partition));
        all.extend(leaders.map(|address| Some(routing.index_of(address?.to_owned()))));
    }
    routing.leaders = all;
    routing.is_listed.values_mut().for_each(|is_listed| *is_listed = false);
    routing.is_listed.extend(client.live_addresses().map(|address| (address.clone(), true)));
    Ok(())
}

pub fn refresh_coordinators(
    routing: &mut Routing,
    client: &mut Client,
    plan: &Plan,
) -> Result<(), client::Error> {
    let addresses: Result<Vec<String>, _> = match plan.job {
        Job::Transactions => (0..plan.producers())
            .map(|number| client.transaction_coordinator(&transactors::transactional_id(plan, number)))
            .collect(),
        _ => plan.topics.groups.iter().map(|group| client.group_coordinator(group)).collect(),
    };
    routing.coordinators = addresses?.into_iter().map(|address| routing.index_of(address)).collect();
    Ok(())
}

/// The offset at one end of every partition.
pub fn offsets(client: &mut Client, plan: &Plan, end: LogEnd) -> Result<Vec<i64>, client::Error> {
    let mut all = Vec::new();
    for topic in &plan.topics.names {
        let mut offsets = client.offsets(topic, end)?;
        if offsets.len() < plan.load.partitions as usize {
            return Err(client::Error::not_yet(format!("find every partition of {topic}")));
        }
        all.extend(offsets.drain(..plan.load.partitions as usize));
    }
    Ok(all)
}

/// Waits until every partition has a leader that answers for it, in the versions that the load speaks.
pub fn first_routing(client: &mut Client, plan: &Plan) -> Result<Routing> {
    retry(plan.target, plan.timeout, || {
        let mut routing =
            Routing { log_starts: offsets(client, plan, LogEnd::Earliest)?, ..Routing::default() };
        refresh_leaders(&mut routing, client, plan)?;
        if routing.leaders.contains(&None) {
            return Err(client::Error::not_yet("find a leader of every partition".to_owned()));
        }
        refresh_coordinators(&mut routing, client, plan)?;
        for address in &routing.brokers {
            client.with_broker(address, |broker| {
                if matches!(plan.job, Job::Transactions) {
                    broker.require::<ProduceRequest>(transactors::PRODUCE_VERSION)?;
                    broker.require::<EndTxnRequest>(transactors::END_VERSION)?;
                }
                if !plan.topics.groups.is_empty() {
                    broker.require::<JoinGroupRequest>(members::JOIN_VERSION)?;
                    broker.require::<OffsetCommitRequest>(members::COMMIT_VERSION)?;
                }
                broker.require::<ProduceRequest>(encoder::PRODUCE_VERSION)?;
                broker.require::<FetchRequest>(consumers::FETCH_VERSION)
            })?;
        }
        Ok(routing)
    })
}

pub fn producer_ids(client: &mut Client, plan: &Plan) -> Result<Vec<Producer>> {
    let count = if plan.load.is_idempotent() { plan.producers() } else { 0 };
    (0..count).map(|_| retry(plan.target, plan.timeout, || client.new_producer_id())).collect()
}

/// The partitions in which a group's committed offset is below one that the broker acknowledged.
pub fn lost_commits(client: &mut Client, shared: &Shared) -> Result<u64> {
    let (plan, mut lost) = (shared.plan, 0);
    for (number, group) in (0..).zip(&plan.topics.groups) {
        let offsets = retry(plan.target, plan.timeout, || client.committed(group, Isolation::Uncommitted))?;
        let stored =
            |partition: u32| offsets.values().find_map(|topic| topic.get(&(partition as i32))).copied();
        let is_lost =
            |partition: &u32| stored(*partition).unwrap_or(0) < shared.committed(number, *partition);
        lost += (0..plan.load.partitions).filter(is_lost).count() as u64;
    }
    Ok(lost)
}
