//! A transactional producer of either generation of the protocol, and a consumer that reads what is committed.

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpStream};

use bytes::Buf;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::describe_transactions_response::TransactionState;
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::*;

use super::*;

/// The retriable errors, after which a client finds the coordinator or the leader again, and repeats its request.
const RETRIABLE: [i16; 7] = [
    code::UNKNOWN_TOPIC_OR_PARTITION,
    code::NOT_LEADER_OR_FOLLOWER,
    code::COORDINATOR_LOAD_IN_PROGRESS,
    code::COORDINATOR_NOT_AVAILABLE,
    code::NOT_COORDINATOR,
    code::NOT_ENOUGH_REPLICAS,
    code::CONCURRENT_TRANSACTIONS,
];

/// The connection to the coordinator of a group (0) or of a transactional id (1).
pub fn coordinator(entry: SocketAddr, kind: i8, key: &str) -> Client {
    let (mut client, mut address) = (Client::connect(entry), None::<SocketAddr>);
    wait_until("a coordinator is found", || {
        let found =
            client.call(&find_coordinator_request(key, 4).with_key_type(kind), 4).coordinators.remove(0);
        address = format!("{}:{}", found.host, found.port).parse().ok().filter(|_| found.error_code == 0);
        address.is_some_and(|address| TcpStream::connect(address).is_ok())
    });
    Client::connect(address.unwrap())
}

/// Repeats `request` until it succeeds, or its error is not retriable.
#[track_caller]
pub fn persist(mut request: impl FnMut() -> i16) -> i16 {
    let mut code = 0;
    wait_until("a request has its final answer", || {
        code = request();
        !RETRIABLE.contains(&code)
    });
    code
}

/// A transactional producer. A clone keeps the old epoch, and so plays a zombie. Each method returns an error code.
#[derive(Clone)]
pub struct Transactor {
    /// The broker that it writes to, and asks for coordinators.
    pub entry: SocketAddr,
    pub name: String,
    pub id: i64,
    pub epoch: i16,
    /// It speaks KIP-890's protocol.
    pub bumps: bool,
    pub timeout_ms: i32,
    sequences: BTreeMap<(String, i32), i32>,
}

impl Transactor {
    pub fn new(broker: &Broker, name: &str, bumps: bool) -> Self {
        Self::at(broker.address(), name, bumps)
    }

    pub fn at(entry: SocketAddr, name: &str, bumps: bool) -> Self {
        let name = name.to_owned();
        Self { entry, name, id: -1, epoch: -1, bumps, timeout_ms: 600_000, sequences: BTreeMap::new() }
    }

    #[track_caller]
    pub fn start(broker: &Broker, name: &str, bumps: bool) -> Self {
        let mut new = Self::new(broker, name, bumps);
        assert_eq!(new.init(), 0);
        new
    }

    pub fn coordinator(&self) -> Client {
        coordinator(self.entry, 1, &self.name)
    }

    pub fn wire_name(&self) -> TransactionalId {
        TransactionalId(text(&self.name))
    }

    pub fn go_on_as(&mut self, id: ProducerId, epoch: i16) {
        if id.0 >= 0 && (id.0, epoch) != (self.id, self.epoch) {
            (self.id, self.epoch, self.sequences) = (id.0, epoch, BTreeMap::new());
        }
    }

    pub fn init_request(&self) -> InitProducerIdRequest {
        InitProducerIdRequest::default()
            .with_transactional_id(Some(self.wire_name()))
            .with_transaction_timeout_ms(self.timeout_ms)
            .with_producer_id(self.id.into())
            .with_producer_epoch(self.epoch)
    }

    pub fn init(&mut self) -> i16 {
        persist(|| {
            let reply = self.coordinator().call(&self.init_request(), 4);
            self.go_on_as(reply.producer_id, reply.producer_epoch);
            reply.error_code
        })
    }

    /// An error for each partition.
    pub fn add_at(&self, version: i16, topic: &Topic, indexes: &[i32]) -> Vec<i16> {
        let topic =
            AddPartitionsToTxnTopic::default().with_name(topic.wire_name()).with_partitions(indexes.into());
        let request = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(self.wire_name())
            .with_v3_and_below_producer_id(self.id.into())
            .with_v3_and_below_producer_epoch(self.epoch)
            .with_v3_and_below_topics(vec![topic]);
        let results = self.coordinator().call(&request, version).results_by_topic_v3_and_below.remove(0);
        results.results_by_partition.iter().map(|result| result.partition_error_code).collect()
    }

    /// The request with its next batch for the partition.
    pub fn produce_request(&mut self, topic: &Topic, index: i32, batch: Batch) -> ProduceRequest {
        let sequence = self.sequences.entry((topic.name.clone(), index)).or_default();
        let batch = Batch { flags: TRANSACTIONAL, ..batch }.by(self.id, self.epoch, *sequence);
        *sequence += batch.records.len() as i32;
        produce_request(topic, &[(index, batch.encode())]).with_transactional_id(Some(self.wire_name()))
    }

    pub fn produce_version(&self) -> i16 {
        if self.bumps { 12 } else { 10 }
    }

    /// Does not add the partition first.
    pub fn produce(&self, request: &ProduceRequest) -> i16 {
        let mut client = Client::connect(self.entry);
        persist(|| {
            client.call(request, self.produce_version()).responses[0].partition_responses[0].error_code
        })
    }

    #[track_caller]
    pub fn send(&mut self, topic: &Topic, index: i32, batch: Batch) {
        assert!(self.bumps || persist(|| self.add_at(3, topic, &[index])[0]) == 0);
        let request = self.produce_request(topic, index, batch);
        assert_eq!(self.produce(&request), 0);
    }

    #[track_caller]
    pub fn write(&mut self, topic: &Topic, index: i32, value: &str) {
        self.send(topic, index, Batch::of([value]));
    }

    pub fn add_offsets(&self, version: i16, group: &str) -> i16 {
        let request = AddOffsetsToTxnRequest::default()
            .with_transactional_id(self.wire_name())
            .with_producer_id(self.id.into())
            .with_producer_epoch(self.epoch)
            .with_group_id(group_id(group));
        persist(|| self.coordinator().call(&request, version).error_code)
    }

    /// A transactional offset commit for partition 0, by a client that is no member.
    pub fn offset_request(&self, group: &str, topic: &Topic, offset: i64) -> TxnOffsetCommitRequest {
        let partition = TxnOffsetCommitRequestPartition::default().with_committed_offset(offset);
        let topic = TxnOffsetCommitRequestTopic::default()
            .with_topic_id(topic.id)
            .with_name(topic.wire_name())
            .with_partitions(vec![partition]);
        TxnOffsetCommitRequest::default()
            .with_transactional_id(self.wire_name())
            .with_producer_id(self.id.into())
            .with_producer_epoch(self.epoch)
            .with_group_id(group_id(group))
            .with_topics(vec![topic])
    }

    pub fn send_offsets(&self, request: &TxnOffsetCommitRequest, version: i16) -> i16 {
        persist(|| {
            coordinator(self.entry, 0, &request.group_id).call(request, version).topics[0].partitions[0]
                .error_code
        })
    }

    #[track_caller]
    pub fn commit_offset(&self, group: &str, topic: &Topic, offset: i64) {
        assert!(self.bumps || self.add_offsets(3, group) == 0);
        assert_eq!(
            self.send_offsets(&self.offset_request(group, topic, offset), if self.bumps { 5 } else { 3 }),
            0
        );
    }

    pub fn end_request(&self, commits: bool) -> EndTxnRequest {
        EndTxnRequest::default()
            .with_transactional_id(self.wire_name())
            .with_producer_id(self.id.into())
            .with_producer_epoch(self.epoch)
            .with_committed(commits)
    }

    pub fn end_at(&mut self, version: i16, commits: bool) -> i16 {
        let request = self.end_request(commits);
        persist(|| {
            let reply = self.coordinator().call(&request, version);
            self.go_on_as(reply.producer_id, reply.producer_epoch);
            reply.error_code
        })
    }

    pub fn try_end(&mut self, commits: bool) -> i16 {
        self.end_at(if self.bumps { 5 } else { 3 }, commits)
    }

    /// Returns once the markers are written.
    #[track_caller]
    pub fn end(&mut self, commits: bool) {
        assert_eq!(self.try_end(commits), 0);
        self.await_state(if commits { "CompleteCommit" } else { "CompleteAbort" });
    }

    pub fn describe(&self) -> TransactionState {
        let request = DescribeTransactionsRequest::default().with_transactional_ids(vec![self.wire_name()]);
        self.coordinator().call(&request, 0).transaction_states.remove(0)
    }

    #[track_caller]
    pub fn await_state(&self, state: &str) {
        wait_until(&format!("the transaction is {state}"), || {
            self.describe().transaction_state.as_str() == state
        });
    }
}

impl Client {
    #[track_caller]
    pub fn fetch_committed(&mut self, topic: &Topic, index: i32, offset: i64) -> PartitionData {
        partitions(self.call(&fetch_request(topic, &[(index, offset)]).with_isolation_level(1), FETCH))
            .remove(0)
    }

    #[track_caller]
    pub fn stable_offset(&mut self, topic: &Topic, index: i32) -> i64 {
        let (request, mut offset) = (list_offsets_request(topic, index, LATEST).with_isolation_level(1), -1);
        wait_until("the last stable offset is known", || {
            offset = self.call(&request, LIST_OFFSETS).topics[0].partitions[0].offset;
            offset >= 0
        });
        offset
    }

    /// The values from `offset` to the last stable one, less those that the replies call aborted.
    #[track_caller]
    pub fn read_committed_from(&mut self, topic: &Topic, index: i32, mut offset: i64) -> Vec<String> {
        let (end, mut found) = (self.stable_offset(topic, index), Vec::new());
        while offset < end {
            let data = self.fetch_committed(topic, index, offset);
            assert!(
                data.error_code == 0 && !split_batches(records(&data)).is_empty(),
                "at {offset}: {data:?}"
            );
            let mut aborted = data.aborted_transactions.clone().unwrap_or_default();
            for batch in split_batches(records(&data)) {
                assert!(batch.last_offset() < data.last_stable_offset);
                let producer_id = (&batch.bytes[MAX_TIMESTAMP_AT + 8..]).get_i64();
                let covers = |one: &fetch_response::AbortedTransaction| {
                    one.producer_id.0 == producer_id && one.first_offset <= batch.last_offset()
                };
                let decoded =
                    decode_records(batch.bytes).into_iter().filter(|record| record.offset >= offset);
                if batch.attributes() & CONTROL != 0 {
                    let aborts = decoded.into_iter().any(|marker| marker.key.unwrap() == [0; 4]);
                    aborted.retain(|one| !(aborts && covers(one)));
                } else if batch.attributes() & TRANSACTIONAL == 0 || !aborted.iter().any(covers) {
                    found.extend(decoded.map(|record| {
                        String::from_utf8_lossy(&record.value.unwrap_or_default()).into_owned()
                    }));
                }
                offset = batch.last_offset() + 1;
            }
        }
        found
    }

    #[track_caller]
    pub fn read_committed(&mut self, topic: &Topic, index: i32) -> Vec<String> {
        let start = self.offset(topic, index, EARLIEST);
        self.read_committed_from(topic, index, start)
    }
}

/// The error and the offset of a group's partition 0.
pub fn stable_commit(entry: SocketAddr, group: &str, topic: &Topic, require_stable: bool) -> (i16, i64) {
    let (request, mut found) =
        (offset_fetch_request(group, Some((topic, &[0])), 9).with_require_stable(require_stable), None);
    persist(|| {
        let reply = coordinator(entry, 0, group).call(&request, 9).groups.remove(0);
        found = reply
            .topics
            .first()
            .map(|topic| (topic.partitions[0].error_code, topic.partitions[0].committed_offset));
        reply.error_code
    });
    found.unwrap()
}
