//! Transactions in both generations of the protocol: each request in turn, out of turn, and from a zombie.

use kafka_protocol::messages::add_partitions_to_txn_request::{
    AddPartitionsToTxnTopic, AddPartitionsToTxnTransaction,
};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Message;

use crate::probe::Probe;
use crate::support::*;

pub fn run(probe: &mut Probe) {
    probe.await_reply(&find_coordinator_request("t", 6).with_key_type(1), |reply| {
        reply.coordinators[0].error_code == 0
    });
    // These two hash onto the two partitions of the transactions' topic, which Kafka has to load.
    ["a", "b"].into_iter().for_each(|name| _ = start(probe, name, false));
    crate::visibility::run(probe);
    let topic = probe.create("transacted", 2, &[]);
    bad_input(probe, &topic);
    offsets(probe, &topic);
    for (act, version) in Act::every_version() {
        for (state, who) in [(State::Open, Who::Owner), (State::Fenced, Who::Owner)] {
            attempt(probe, &topic, state, who, act, version);
        }
    }
    for (act, version) in Act::each_generation() {
        for state in State::ALL {
            // That epoch is the present one, and what it began would time out before it was described.
            let is_steady = |who: &Who| (state, *who) != (State::TimedOut, Who::NewerEpoch);
            for who in Who::ALL.into_iter().filter(is_steady) {
                attempt(probe, &topic, state, who, act, version);
            }
        }
    }
}

/// Takes over the id, if it is in use.
pub fn start(probe: &Probe, name: &str, bumps: bool) -> Transactor {
    let mut producer = Transactor::at(probe.address, name, bumps);
    assert_eq!(producer.init(), 0);
    producer
}

/// Where a transactional id stands when a request comes.
#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Fresh,
    Open,
    Committed,
    Aborted,
    TimedOut,
    /// Another producer has taken over the id, in the midst of a transaction.
    Fenced,
}

impl State {
    const ALL: [Self; 6] =
        [Self::Fresh, Self::Open, Self::Committed, Self::Aborted, Self::TimedOut, Self::Fenced];

    fn reach(self, probe: &Probe, topic: &Topic, name: &str, bumps: bool) -> Transactor {
        // So that there is an older epoch.
        start(probe, name, bumps);
        let mut producer = Transactor::at(probe.address, name, bumps);
        if self == Self::TimedOut {
            producer.timeout_ms = 1;
        }
        assert_eq!(producer.init(), 0);
        producer.timeout_ms = 600_000;
        match self {
            Self::Fresh => {}
            Self::TimedOut => {
                assert_eq!(producer.add_at(3, topic, &[0]), [0]);
                producer.await_state("CompleteAbort");
            }
            _ => {
                producer.write(topic, 0, "a");
                producer.commit_offset(name, topic, 1);
            }
        }
        match self {
            Self::Committed | Self::Aborted => producer.end(self == Self::Committed),
            Self::Fenced => _ = start(probe, name, bumps),
            _ => {}
        }
        producer
    }
}

/// Who asks, as against the producer that brought the id into its state.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Who {
    Owner,
    /// After KIP-890's EndTxn, this is the owner that has missed the reply.
    OlderEpoch,
    NewerEpoch,
    OtherProducer,
}

impl Who {
    const ALL: [Self; 4] = [Self::Owner, Self::OlderEpoch, Self::NewerEpoch, Self::OtherProducer];
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Act {
    Init,
    AddPartitions,
    AddOffsets,
    SendOffsets,
    Write,
    /// To a partition that is not yet in the transaction.
    WriteElsewhere,
    Commit,
    Abort,
}

impl Act {
    fn every_version() -> impl Iterator<Item = (Self, i16)> {
        [
            (Self::Init, 3..=InitProducerIdRequest::VERSIONS.max),
            (Self::AddPartitions, versions::<AddPartitionsToTxnRequest>()),
            (Self::AddOffsets, versions::<AddOffsetsToTxnRequest>()),
            (Self::SendOffsets, versions::<TxnOffsetCommitRequest>()),
            (Self::WriteElsewhere, versions::<ProduceRequest>()),
            (Self::Commit, versions::<EndTxnRequest>()),
        ]
        .into_iter()
        .flat_map(|(act, versions)| versions.map(move |version| (act, version)))
    }

    fn each_generation() -> impl Iterator<Item = (Self, i16)> {
        let both =
            [(Self::Init, 4), (Self::SendOffsets, 4), (Self::Write, 11), (Self::Commit, 4), (Self::Abort, 4)];
        let both = both.into_iter().flat_map(|(act, version)| [(act, version), (act, version + 1)]);
        both.chain([(Self::AddPartitions, 3), (Self::AddOffsets, 4)])
    }

    /// Whether a producer that sends this version speaks KIP-890's protocol.
    fn bumps(self, version: i16) -> bool {
        match self {
            Self::AddPartitions | Self::AddOffsets => false,
            Self::Write | Self::WriteElsewhere => version >= 12,
            _ => version >= 5,
        }
    }
}

/// Compares the reply, and what has become of the id. Each attempt has an id of its own.
fn attempt(probe: &mut Probe, topic: &Topic, state: State, who: Who, act: Act, version: i16) {
    let case = format!("{act:?}, {state:?}, {who:?}");
    let name = format!("{case} at v{version}");
    let mut producer = state.reach(probe, topic, &name, act.bumps(version));
    match who {
        Who::Owner => {}
        Who::OlderEpoch => producer.epoch -= 1,
        Who::NewerEpoch => producer.epoch += 1,
        Who::OtherProducer => producer.id += 1_000_000,
    }
    match act {
        Act::Init => _ = probe.ask(&case, &producer.init_request(), version),
        Act::AddPartitions => _ = probe.ask(&case, &add_request(&producer, topic, &[1], version), version),
        Act::AddOffsets => _ = probe.ask(&case, &add_offsets_request(&producer, &name), version),
        Act::SendOffsets => _ = probe.ask(&case, &producer.offset_request(&name, topic, 2), version),
        Act::Write | Act::WriteElsewhere => {
            let request = producer.produce_request(topic, i32::from(act != Act::Write), Batch::of(["b"]));
            write(probe, &case, &request, version);
        }
        Act::Commit | Act::Abort => _ = probe.ask(&case, &producer.end_request(act == Act::Commit), version),
    }
    wait_until("the markers are written", || !producer.describe().transaction_state.starts_with("Prepare"));
    describe(probe, &name, &[&name]);
}

/// Earlier cases may have left the partitions of the two brokers at different offsets.
fn write(probe: &mut Probe, case: &str, request: &ProduceRequest, version: i16) {
    let mut reply = probe.client.call(request, version);
    let offset = &mut reply.responses[0].partition_responses[0].base_offset;
    *offset = (*offset).min(0);
    probe.keep::<ProduceRequest>(case, version, &reply);
}

pub fn describe(probe: &mut Probe, case: &str, names: &[&str]) {
    let ids = names.iter().map(|name| TransactionalId(text(name))).collect();
    let mut reply = probe.client.call(&DescribeTransactionsRequest::default().with_transactional_ids(ids), 0);
    for state in &mut reply.transaction_states {
        state.transaction_start_time_ms = state.transaction_start_time_ms.min(1);
    }
    probe.keep::<DescribeTransactionsRequest>(case, 0, &reply);
}

fn add_request(
    producer: &Transactor,
    topic: &Topic,
    indexes: &[i32],
    version: i16,
) -> AddPartitionsToTxnRequest {
    let topics =
        vec![AddPartitionsToTxnTopic::default().with_name(topic.wire_name()).with_partitions(indexes.into())];
    if version < 4 {
        return AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(producer.wire_name())
            .with_v3_and_below_producer_id(producer.id.into())
            .with_v3_and_below_producer_epoch(producer.epoch)
            .with_v3_and_below_topics(topics);
    }
    let transaction = AddPartitionsToTxnTransaction::default()
        .with_transactional_id(producer.wire_name())
        .with_producer_id(producer.id.into())
        .with_producer_epoch(producer.epoch)
        .with_topics(topics);
    AddPartitionsToTxnRequest::default().with_transactions(vec![transaction])
}

fn add_offsets_request(producer: &Transactor, group: &str) -> AddOffsetsToTxnRequest {
    AddOffsetsToTxnRequest::default()
        .with_transactional_id(producer.wire_name())
        .with_producer_id(producer.id.into())
        .with_producer_epoch(producer.epoch)
        .with_group_id(group_id(group))
}

fn bad_input(probe: &mut Probe, topic: &Topic) {
    let new = Transactor::at(probe.address, "new", false).init_request();
    probe.ask_all("transactional", &new);
    probe.ask_all("no timeout", &new.clone().with_transaction_timeout_ms(0));
    probe.ask_all("long timeout", &new.clone().with_transaction_timeout_ms(900_001));
    for version in versions::<InitProducerIdRequest>() {
        let name = format!("taken-{version}");
        start(probe, &name, false).write(topic, 0, "a");
        probe.ask("open transaction", &Transactor::at(probe.address, &name, false).init_request(), version);
    }
    let mut producer = start(probe, "careless", false);
    for (case, name) in [("unknown id", "nobody"), ("empty id", "")] {
        let mut stranger = producer.clone();
        stranger.name = name.into();
        for version in versions::<AddPartitionsToTxnRequest>() {
            probe.ask(case, &add_request(&stranger, topic, &[0], version), version);
        }
        probe.ask_all(case, &add_offsets_request(&stranger, "g"));
        probe.ask_all(case, &stranger.offset_request("g", topic, 1));
        probe.ask_all(case, &stranger.end_request(true));
        let request = stranger.produce_request(topic, 0, Batch::of(["a"]));
        versions::<ProduceRequest>().for_each(|version| write(probe, case, &request, version));
        describe(probe, case, &[name]);
    }
    let mut expired = producer.clone();
    expired.name = "expired".into();
    probe.ask("unknown id with a producer", &expired.init_request(), 5);

    producer.write(topic, 0, "a");
    for version in versions::<AddPartitionsToTxnRequest>() {
        let mut add = |case, topic, indexes, verify_only| {
            let mut request = add_request(&producer, topic, indexes, version);
            request.transactions.iter_mut().for_each(|each| each.verify_only = verify_only);
            probe.ask(case, &request, version);
        };
        let missing = Topic::missing();
        add("added before", topic, &[0], false);
        add("unknown partition", topic, &[1, 9], false);
        add("unknown topic", &missing, &[0], false);
        if version >= 4 {
            add("verified", topic, &[0], true);
            add("not verified", topic, &[1], true);
        }
    }
    let plain = produce_request(topic, &[(0, Batch::of(["b"]).by(producer.id, producer.epoch, 1).encode())]);
    let next = producer.produce_request(topic, 0, Batch::of(["b"]));
    let after_gap = producer.produce_request(topic, 0, Batch::of(["c"]));
    for version in versions::<ProduceRequest>() {
        write(probe, "outside its transaction", &plain, version);
        write(probe, "no transactional id", &next.clone().with_transactional_id(None), version);
        write(probe, "transactional gap", &after_gap, version);
    }
    describe(probe, "after bad input", &["careless"]);
    describe(probe, "named twice", &["careless", "careless"]);
}

fn offsets(probe: &mut Probe, topic: &Topic) {
    let producer = start(probe, "committer", false);
    let commit = |group| producer.offset_request(group, topic, 5);
    for version in 0..5 {
        probe.ask("not added", &commit("a"), version);
    }
    ["a", "b"].into_iter().for_each(|group| assert_eq!(producer.add_offsets(3, group), 0));
    probe.ask_all("empty group id", &add_offsets_request(&producer, ""));
    probe.ask_all("empty group id", &commit(""));
    probe.ask_all("unknown topic", &producer.offset_request("a", &Topic::missing(), 5));
    let mut long = commit("a");
    long.topics[0].partitions[0].committed_metadata = Some(text(&"m".repeat(4097)));
    probe.ask_all("long metadata", &long);
    probe.ask_from(
        3,
        "unknown group",
        &commit("absent").with_member_id(text("m")).with_generation_id_or_member_epoch(1),
    );

    let member = probe.client.call(&join_request("classic-copiers", "", topic), 3).member_id;
    let as_member = |group, member: &str, generation| {
        commit(group).with_member_id(text(member)).with_generation_id_or_member_epoch(generation)
    };
    probe.ask_from(3, "completing", &as_member("classic-copiers", &member, 1));
    probe.client.call(&sync_request("classic-copiers", &member, 1, &[]), 5);
    let epoch = probe.client.call(&consumer_join("copiers", "m", topic), 1).member_epoch;
    for (kind, group, member, epoch) in
        [("classic", "classic-copiers", member.as_str(), 1), ("consumer", "copiers", "m", epoch)]
    {
        probe.ask_from(3, &format!("{kind} member"), &as_member(group, member, epoch));
        probe.ask_from(3, &format!("{kind} member, stale"), &as_member(group, member, epoch - 1));
        probe.ask_from(3, &format!("{kind} member, ahead"), &as_member(group, member, epoch + 1));
        probe.ask_from(3, &format!("{kind} stranger"), &as_member(group, "stranger", epoch));
        let unknown = as_member(group, member, epoch).with_group_instance_id(Some(text("i")));
        probe.ask_from(3, &format!("{kind} member, unknown instance"), &unknown);
        probe.ask_all(&format!("outside a {kind} group"), &commit(group));
    }
}
