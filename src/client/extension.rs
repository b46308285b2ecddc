//! The calls that [only spool answers](crate::protocol::extension), and aborting the orphaned transactions they find.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::write_txn_markers_request::{WritableTxnMarker, WritableTxnMarkerTopic};
use kafka_protocol::messages::{
    BrokerId, DescribeClusterRequest, DescribeProducersRequest, ListTransactionsRequest,
    WriteTxnMarkersRequest,
};
use kafka_protocol::protocol::Request;
use serde::de::DeserializeOwned;

use super::{Client, Error, Need, Needing, check, leaderless, topic_name, unanswered};
use crate::protocol::extension::{self, ClusterReport, Coordinated, OpenTransaction};
use crate::security::Operation;

/// `None` if the broker lacks the extension.
fn read<T: DeserializeOwned>(
    tags: &BTreeMap<i32, Bytes>,
    address: &str,
    action: &str,
) -> Result<Option<T>, Error> {
    let Some(answer) = extension::read_answer(tags) else { return Ok(None) };
    let what = |error| format!("an answer that cannot be read ({error})");
    let answer =
        answer.map_err(|error| Error::Malformed { address: address.to_owned(), what: what(error) })?;
    answer.map(Some).map_err(|refusal| Error::refused(action, refusal.code, refusal.message.as_deref()))
}

impl Client {
    /// The report of the first broker that gives one. `None` if those that answer are Kafka or spool 0.1.0.
    pub fn cluster_report(&mut self) -> Result<Option<ClusterReport>, Error> {
        self.metadata(&[])?;
        let request = DescribeClusterRequest::default().with_unknown_tagged_fields(extension::question());
        let mut addresses = Vec::from_iter(self.live_addresses().cloned());
        addresses.sort_by_key(|address| self.is_silent(address));
        let (mut failure, mut has_answer) = (None, false);
        for address in addresses {
            match self.briefly(|client| client.call(&address, &request)) {
                Ok(reply) => {
                    has_answer = true;
                    let report = read(&reply.unknown_tagged_fields, &address, "describe the cluster")
                        .needing(&[Need::Cluster(Operation::Describe)])?;
                    if report.is_some() {
                        return Ok(report);
                    }
                }
                Err(error) => failure = Some(error),
            }
        }
        failure.filter(|_| !has_answer).map_or(Ok(None), Err)
    }

    /// The answer of each live broker, which is in the `tags` of its reply.
    fn ask_all<R: Request, T: DeserializeOwned>(
        &mut self,
        action: &str,
        request: R,
        tags: fn(R::Response) -> BTreeMap<i32, Bytes>,
    ) -> Result<Vec<T>, Error> {
        self.metadata(&[])?;
        let brokers = self.brokers.clone();
        let ask = |(_, address): (_, String)| {
            let answer = read(&tags(self.call(&address, &request)?), &address, action);
            answer.needing(&[Need::Cluster(Operation::Alter)])?.ok_or_else(|| unanswered(action.to_owned()))
        };
        brokers.into_iter().map(ask).collect()
    }

    /// The open transactions of every partition that has a leader.
    pub fn open_transactions(&mut self) -> Result<BTreeSet<OpenTransaction>, Error> {
        let request = DescribeProducersRequest::default().with_unknown_tagged_fields(extension::question());
        let answers: Vec<Vec<_>> =
            self.ask_all("list the open transactions", request, |reply| reply.unknown_tagged_fields)?;
        Ok(answers.into_iter().flatten().collect())
    }

    pub fn unfinished_transactions(&mut self) -> Result<Unfinished, Error> {
        let request = ListTransactionsRequest::default().with_unknown_tagged_fields(extension::question());
        let answers: Vec<Coordinated> =
            self.ask_all("ask the transaction coordinators", request, |reply| reply.unknown_tagged_fields)?;
        let count = answers.iter().map(|answer| answer.partition_count).max().unwrap_or(0);
        let answered: BTreeSet<_> = answers.iter().flat_map(|answer| &answer.partitions).collect();
        let mut partitions = BTreeSet::new();
        for (producer_id, topic, indexes) in answers.iter().flat_map(|answer| &answer.unfinished) {
            partitions.extend(indexes.iter().map(|index| (*producer_id, topic.clone(), *index)));
        }
        Ok(Unfinished { partitions, absent_coordinators: count.saturating_sub(answered.len()) })
    }

    pub fn abort_transaction(&mut self, open: &OpenTransaction) -> Result<(), Error> {
        let OpenTransaction { topic, partition, producer_id, .. } = open;
        let action = || format!("abort the transaction of producer {producer_id} in {topic}-{partition}");
        let at = WritableTxnMarkerTopic::default()
            .with_name(topic_name(topic))
            .with_partition_indexes(vec![*partition]);
        let marker = WritableTxnMarker::default()
            .with_producer_id((*producer_id).into())
            .with_producer_epoch(open.producer_epoch)
            .with_coordinator_epoch(open.coordinator_epoch.max(0))
            .with_transaction_result(false)
            .with_topics(vec![at]);
        let request = WriteTxnMarkersRequest::default().with_markers(vec![marker]);
        let leader = self.address_of(BrokerId(open.leader)).ok_or_else(|| leaderless(action()))?;
        let reply = self.call(&leader, &request)?;
        let answer = reply.markers.iter().flat_map(|one| &one.topics).flat_map(|one| &one.partitions).next();
        check(answer.ok_or_else(|| unanswered(action()))?.error_code, None, action)
            .needing(&[Need::Cluster(Operation::Alter)])
    }
}

/// The transactions for which the coordinators have yet to write markers.
pub struct Unfinished {
    /// The producer id, topic and partition of each marker that is still to be written.
    partitions: BTreeSet<(i64, String, i32)>,
    absent_coordinators: usize,
}

impl Unfinished {
    pub fn has(&self, open: &OpenTransaction) -> bool {
        self.partitions.contains(&(open.producer_id, open.topic.clone(), open.partition))
    }

    /// Fails unless every coordinator has answered.
    pub fn require_all(&self) -> Result<(), Error> {
        if self.absent_coordinators == 0 {
            return Ok(());
        }
        let detail = format!(
            "{} of the partitions of __transaction_state are offline or cannot be read; bring them back or \
             accept their loss, and run this command again",
            self.absent_coordinators
        );
        let action = "tell which open transactions are orphaned";
        Err(Error::refused(action, ResponseError::CoordinatorNotAvailable, Some(&detail)))
    }
}
