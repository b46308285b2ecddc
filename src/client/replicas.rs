//! Moving the replicas of partitions, electing their leaders, and measuring them.

use std::collections::BTreeMap;
use std::fmt;

use kafka_protocol::ResponseError::{ElectionNotNeeded, NoReassignmentInProgress};
use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, BrokerId, DescribeLogDirsRequest, ElectLeadersRequest,
    ListPartitionReassignmentsRequest,
};
use serde::Serialize;

use super::{Client, Error, Need, Needing, check, check_reply, ids, topic_name, unanswered};
use crate::protocol::extension;
use crate::security::Operation;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct TopicPartition {
    pub topic: String,
    pub partition: i32,
}

impl TopicPartition {
    pub fn new(topic: &str, partition: i32) -> Self {
        Self { topic: topic.to_owned(), partition }
    }
}

impl fmt::Display for TopicPartition {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}-{}", self.topic, self.partition)
    }
}

/// A reassignment in progress. `replicas` includes the other two.
#[derive(Serialize)]
pub struct Move {
    pub replicas: Vec<i32>,
    pub adding: Vec<i32>,
    pub removing: Vec<i32>,
}

impl Move {
    pub fn origin(&self) -> Vec<i32> {
        self.replicas.iter().copied().filter(|id| !self.adding.contains(id)).collect()
    }

    pub fn target(&self) -> Vec<i32> {
        self.replicas.iter().copied().filter(|id| !self.removing.contains(id)).collect()
    }
}

pub type Moves = BTreeMap<TopicPartition, Move>;

#[derive(Clone, Copy, PartialEq)]
pub enum Election {
    Preferred,
    Unclean,
    /// spool's own. It also gives up damaged records.
    AcceptLoss {
        keep: Option<i32>,
        /// Give up damaged records even if a replica outside the ISR may have them.
        in_sync_only: bool,
    },
}

impl Client {
    pub fn moves(&mut self) -> Result<Moves, Error> {
        let request =
            ListPartitionReassignmentsRequest::default().with_timeout_ms(self.timeout_ms()).with_topics(None);
        let reply = self.call_controller(&request)?;
        check_reply!(reply, || "list the moves in progress".to_owned())
            .needing(&[Need::Cluster(Operation::Describe)])?;
        let mut moves = Moves::new();
        for topic in &reply.topics {
            for moving in &topic.partitions {
                let (adding, removing) = (ids(&moving.adding_replicas), ids(&moving.removing_replicas));
                let partition = TopicPartition::new(&topic.name, moving.partition_index);
                moves.insert(partition, Move { replicas: ids(&moving.replicas), adding, removing });
            }
        }
        Ok(moves)
    }

    /// Starts to move each partition to its replicas or, given none, cancels its move. Both can be repeated.
    /// If one partition is refused, the others are still changed.
    pub fn reassign(&mut self, targets: &[(&TopicPartition, Option<&[i32]>)]) -> Result<(), Error> {
        let mut topics: BTreeMap<&str, Vec<ReassignablePartition>> = BTreeMap::new();
        for (at, replicas) in targets {
            let replicas = replicas.map(|replicas| replicas.iter().copied().map(BrokerId).collect());
            let wanted = ReassignablePartition::default().with_partition_index(at.partition);
            topics.entry(&at.topic).or_default().push(wanted.with_replicas(replicas));
        }
        let topics = topics.into_iter().map(|(name, partitions)| {
            ReassignableTopic::default().with_name(topic_name(name)).with_partitions(partitions)
        });
        let request = AlterPartitionReassignmentsRequest::default()
            .with_timeout_ms(self.timeout_ms())
            .with_topics(topics.collect());
        let reply = self.call_controller(&request)?;
        check_reply!(reply, || "reassign partitions".to_owned())
            .needing(&[Need::Cluster(Operation::Alter)])?;
        for topic in &reply.responses {
            for answer in
                topic.partitions.iter().filter(|one| one.error_code != NoReassignmentInProgress.code())
            {
                let action = || format!("reassign {}-{}", *topic.name, answer.partition_index);
                check_reply!(answer, action)?;
            }
        }
        Ok(())
    }

    /// The outcome for each of `partitions`: whether its leader changed.
    pub fn elect(
        &mut self,
        election: Election,
        partitions: &[TopicPartition],
    ) -> Result<Vec<Result<bool, Error>>, Error> {
        let mut topics: BTreeMap<&str, Vec<i32>> = BTreeMap::new();
        partitions.iter().for_each(|at| topics.entry(&at.topic).or_default().push(at.partition));
        let topics = topics.into_iter().map(|(name, partitions)| {
            TopicPartitions::default().with_topic(topic_name(name)).with_partitions(partitions)
        });
        let request = ElectLeadersRequest::default()
            .with_timeout_ms(self.timeout_ms())
            .with_topic_partitions(Some(topics.collect()));
        let request = match election {
            Election::Preferred => request.with_election_type(0),
            Election::Unclean => request.with_election_type(1),
            Election::AcceptLoss { keep, in_sync_only } => {
                let terms = [&keep.unwrap_or(-1).to_be_bytes()[..], &[in_sync_only.into()]].concat();
                request
                    .with_election_type(extension::ACCEPT_LOSS)
                    .with_unknown_tagged_field(extension::TAG, terms.into())
            }
        };
        let reply = self.call_controller(&request)?;
        check(reply.error_code, None, || "elect leaders".to_owned())
            .needing(&[Need::Cluster(Operation::Alter)])?;
        let mut answers = BTreeMap::new();
        for topic in &reply.replica_election_results {
            let name = topic.topic.as_str();
            answers.extend(topic.partition_result.iter().map(|one| ((name, one.partition_id), one)));
        }
        let outcome = |at: &TopicPartition| {
            let action = || format!("elect a leader of {at}");
            let answer =
                answers.get(&(at.topic.as_str(), at.partition)).ok_or_else(|| unanswered(action()))?;
            if answer.error_code == ElectionNotNeeded.code() {
                return Ok(false);
            }
            check_reply!(answer, action).map(|()| true)
        };
        Ok(partitions.iter().map(outcome).collect())
    }

    /// The bytes of each replica, by broker. Only a broker itself knows them, so every live one is asked, and
    /// one that does not answer promptly is left out.
    pub fn replica_sizes(&mut self) -> BTreeMap<i32, BTreeMap<TopicPartition, u64>> {
        let request = DescribeLogDirsRequest::default().with_topics(None);
        let mut sizes = BTreeMap::new();
        for (id, address) in self.brokers.clone() {
            let asked = self.briefly(|client| client.call(&address, &request));
            let Ok(reply) = asked else { continue };
            let of_broker: &mut BTreeMap<_, _> = sizes.entry(id.0).or_default();
            for topic in reply.results.iter().flat_map(|directory| &directory.topics) {
                for replica in topic.partitions.iter().filter(|replica| !replica.is_future_key) {
                    let partition = TopicPartition::new(&topic.name, replica.partition_index);
                    of_broker.insert(partition, replica.partition_size.max(0) as u64);
                }
            }
        }
        sizes
    }

    /// The free space of the fullest data directory of any broker, if they tell.
    pub fn least_free_bytes(&mut self) -> Result<Option<u64>, Error> {
        self.metadata(&[])?;
        let mut free = Vec::new();
        for (_, address) in self.brokers.clone() {
            let reply =
                self.call(&address, &DescribeLogDirsRequest::default().with_topics(Some(Vec::new())))?;
            free.extend(reply.results.iter().filter_map(|dir| u64::try_from(dir.usable_bytes).ok()));
        }
        Ok(free.into_iter().min())
    }
}
