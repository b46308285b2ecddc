//! Fills one Kafka with everything that an import has to carry over, and leaves clients in the middle of their work.

use std::fs;
use std::net::SocketAddr;

use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, DeleteRecordsRequest, HeartbeatRequest, InitProducerIdRequest,
};

use crate::command::console;
use crate::kafka::Kafka;
use crate::support::*;

pub const SETTINGS: &[&str] = &[
    "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "super.users=User:ANONYMOUS",
    "group.initial.rebalance.delay.ms=0",
    "group.consumer.assignment.interval.ms=0",
    "group.consumer.session.timeout.ms=600000",
    "group.consumer.max.session.timeout.ms=600000",
    "offsets.topic.num.partitions=2",
    "transaction.state.log.num.partitions=1",
    "transaction.state.log.replication.factor=1",
    "transaction.state.log.min.isr=1",
    "transaction.abort.timed.out.transaction.cleanup.interval.ms=3600000",
    "metadata.log.max.record.bytes.between.snapshots=1000",
    "log.retention.ms=-1",
    "log.index.size.max.bytes=4096",
    "log.cleaner.backoff.ms=20",
    "log.initial.task.delay.ms=0",
    "log.flush.start.offset.checkpoint.interval.ms=100",
    "log.flush.offset.checkpoint.interval.ms=100",
    "replica.high.watermark.checkpoint.interval.ms=100",
];
const SMALL: &str = "internal.segment.bytes=2048";

/// What clients still hold when Kafka dies.
pub struct Clients {
    pub plain: Topic,
    pub ledger: Topic,
    pub abandoned: Topic,
    /// An idempotent producer's last batch for `plain-1`, and its offset.
    pub last_batch: (Batch, i64),
    /// Each has written to `ledger-0`, and an offset for the group of its name.
    pub unended: [Transactor; 2],
    /// The producer that committed last, in `ledger-1`, as it was before that commit.
    pub decided: Transactor,
    pub classic: HeartbeatRequest,
    pub modern: ConsumerGroupHeartbeatRequest,
}

pub fn create(client: &mut Client, name: &str, partitions: i32, settings: &[&str]) -> Topic {
    let topic = client.create(name, partitions, settings);
    for index in 0..partitions {
        wait_until("the partition has its leader", || {
            client.list_offset(&topic, index, LATEST).error_code == 0
        });
    }
    topic
}

pub fn run(kafka: &Kafka) -> Clients {
    let (address, client) = (kafka.address, &mut Client::connect(kafka.address));
    let earlier = create(client, "plain", 1, &["retention.bytes=123456789"]);
    client.fill(&earlier, 0, 3, 10);
    assert_eq!(client.delete(&earlier), 0);
    wait_until("the topic is gone", || client.topic_names().is_empty());

    let plain = create(client, "plain", 2, &[SMALL, "max.message.bytes=5000"]);
    for (round, codec) in
        (0..30).zip([Codec::None, Codec::Gzip, Codec::Xerial, Codec::Lz4].into_iter().cycle())
    {
        let mut batch = Batch::of((0..3).map(|n| noise(3 * round + n, 100))).compressed(codec);
        batch.records[1].headers = vec![("trace", Some("7")), ("none", None)];
        client.produce(&plain, 0, &batch);
    }
    let last_batch = write_idempotently(client, &plain);
    let ancient = create(client, "ancient", 1, &[]);
    client.produce(&ancient, 0, &Batch::of(["2001", "2002"]).at(&[1_000_000_000_000, 1_030_000_000_000]));
    let stamped = create(
        client,
        "stamped.with-dots-9",
        1,
        &["message.timestamp.type=LogAppendTime", "compression.type=zstd"],
    );
    client.fill(&stamped, 0, 3, 50);
    create(client, "empty", 1, &[]);
    trim(client, kafka);
    compact(client, address);

    let ledger = create(client, "ledger", 2, &[SMALL]);
    let abandoned = create(client, "abandoned", 1, &[]);
    let unended = transact(client, address, &ledger, &abandoned, &plain);
    let (classic, modern) = form_groups(address, &plain);
    crate::access::set_up(client);
    crate::group_settings::set_up(client);
    console(
        address,
        "configs alter --entity-type brokers --entity-default --add-config message.max.bytes=777777",
    );
    console(address, "configs alter --topic empty --add-config flush.ms=9,segment.ms=99999999");
    console(address, "configs alter --topic empty --delete-config flush.ms");
    console(address, "topics alter empty --partitions 3");
    // Kafka answers before its broker knows of a change.
    let empty = Topic { name: "empty".into(), ..Topic::missing() };
    wait_until("the topic has grown", || {
        (1..3).all(|at| client.list_offset(&empty, at, LATEST).error_code == 0)
    });

    let decided = start(address, "decided", true);
    let mut last = decided.clone();
    last.write(&ledger, 1, "decided");
    last.end(true);
    let data = kafka.dir("data");
    wait_until("the metadata has two snapshots", || {
        files(&data.join("__cluster_metadata-0"), "checkpoint").len() > 2
    });
    wait_until("the watermarks are stored", || {
        has_line(kafka, "replication-offset-checkpoint", "plain 0 90")
    });
    Clients { plain, ledger, abandoned, last_batch, unended, decided, classic, modern }
}

fn has_line(kafka: &Kafka, file: &str, line: &str) -> bool {
    fs::read_to_string(kafka.dir("data").join(file)).is_ok_and(|text| text.lines().any(|found| found == line))
}

fn write_idempotently(client: &mut Client, topic: &Topic) -> (Batch, i64) {
    let mut id = -1;
    persist(|| {
        let reply = client.call(&InitProducerIdRequest::default().with_transactional_id(None), 5);
        id = reply.producer_id.0;
        reply.error_code
    });
    client.produce(topic, 1, &Batch::of(["a", "b"]).by(id, 0, 0));
    let last = Batch::of(["c"]).by(id, 0, 2);
    (last.clone(), client.produce(topic, 1, &last))
}

/// One log starts inside a batch of a later segment, and the other at its end.
fn trim(client: &mut Client, kafka: &Kafka) {
    let topic = create(client, "trimmed", 2, &[SMALL]);
    for (round, index) in (0..20).flat_map(|round| [(round, 0), (round, 1)]) {
        client.produce(&topic, index, &Batch::of((0..3).map(|n| noise(3 * round + n, 100))));
    }
    let cut =
        |(index, offset)| DeleteRecordsPartition::default().with_partition_index(index).with_offset(offset);
    let cuts = DeleteRecordsTopic::default()
        .with_name(topic.wire_name())
        .with_partitions([(0, 37), (1, 60)].map(cut).into());
    client.call(&DeleteRecordsRequest::default().with_topics(vec![cuts]).with_timeout_ms(60_000), 2);
    for line in ["trimmed 0 37", "trimmed 1 60"] {
        wait_until("the start is stored", || has_line(kafka, "log-start-offset-checkpoint", line));
    }
}

/// Leaves gaps inside batches, between them and between segments, and markers without their records.
fn compact(client: &mut Client, address: SocketAddr) {
    let topic = create(
        client,
        "compacted",
        1,
        &[SMALL, "cleanup.policy=compact", "min.cleanable.dirty.ratio=0.0", "min.compaction.lag.ms=3600000"],
    );
    let mut transactor = start(address, "compacting", false);
    for round in 0..60 {
        let (value, own) = (noise(round, 200), format!("own {round}"));
        let own = if round % 7 == 3 { &own } else { "other" };
        client.produce(&topic, 0, &keyed(&[("hot", Some(&value)), (own, Some(&value))]));
        if round % 25 == 5 {
            transactor.send(&topic, 0, keyed(&[(&format!("in transaction {round}"), Some(b"x"))]));
            transactor.end(round == 30);
        }
    }
    client.produce(&topic, 0, &keyed(&[("own 10", None)]));
    // It has the active segment to itself, so one pass takes all the rest.
    let end = client.produce(&topic, 0, &keyed(&[("last", Some(&noise(0, 1950)))]));
    console(address, "configs alter --topic compacted --delete-config min.compaction.lag.ms");
    wait_until("the log is compacted", || {
        let is_hot = |record: &&Decoded| record.key.as_deref() == Some(b"hot");
        let all = client.consume(&topic);
        all.iter().filter(is_hot).count() == 1
            && all.iter().filter(|record| record.offset < end).count() <= 16
    });
}

fn start(address: SocketAddr, name: &str, bumps: bool) -> Transactor {
    let mut transactor = Transactor::at(address, name, bumps);
    assert_eq!(transactor.init(), 0);
    transactor
}

fn transact(
    client: &mut Client,
    address: SocketAddr,
    ledger: &Topic,
    abandoned: &Topic,
    input: &Topic,
) -> [Transactor; 2] {
    coordinator(address, 0, "old");
    let mut both = [start(address, "old", false), start(address, "new", true)];
    for round in 0..=4 {
        for transactor in &mut both {
            transactor.send(ledger, 0, Batch::of([format!("{} {round} {:300}", transactor.name, "")]));
            transactor.commit_offset(&transactor.name, input, 10 + round);
        }
        client.produce(ledger, 0, &Batch::of([format!("between {round}")]));
        for (transactor, commits) in
            both.iter_mut().zip([round % 2 == 0, round % 3 == 0]).filter(|_| round < 4)
        {
            transactor.write(ledger, 1, &format!("second {round}"));
            transactor.end(commits);
        }
    }
    let mut hasty = Transactor::at(address, "hasty", true);
    hasty.timeout_ms = 1;
    assert_eq!(hasty.init(), 0);
    hasty.write(abandoned, 0, "never committed");
    client.produce(abandoned, 0, &Batch::of(["behind it"]));
    both
}

fn form_groups(address: SocketAddr, topic: &Topic) -> (HeartbeatRequest, ConsumerGroupHeartbeatRequest) {
    let commit = |group: &str, member: &str, epoch: i32, offset: i64| {
        let mut request = commit_request(group, topic, &[(0, offset, "a note"), (1, 1, "")]);
        request.topics[0].partitions[0].committed_leader_epoch = 0;
        let request = request.with_member_id(text(member)).with_generation_id_or_member_epoch(epoch);
        assert_eq!(
            persist(|| coordinator(address, 0, group).call(&request, 9).topics[0].partitions[0].error_code),
            0
        );
    };
    for (group, offset) in [("simple", 3), ("simple", 40), ("deleted", 5)] {
        commit(group, "", -1, offset);
    }
    console(address, "groups delete deleted");

    let mut client = coordinator(address, 0, "classic");
    let joined = client.call(&join_request("classic", "", topic), 3);
    let (member, generation) = (joined.member_id.as_str(), joined.generation_id);
    let sync = sync_request("classic", member, generation, &[(member, assignment(topic, &[0, 1]))]);
    assert_eq!(client.call(&sync, 5).error_code, 0);
    commit("classic", member, generation, 50);

    let join = consumer_join("modern", "m", topic).with_subscribed_topic_names(Some(Vec::new()));
    let mut reply = client.call(&join.with_subscribed_topic_regex(Some(text("pla.*"))), 1);
    wait_until("the member has its partitions", || {
        assert_eq!(reply.error_code, 0);
        let has_them = assigned(&reply).is_some_and(|partitions| partitions.len() == 2);
        let owned: &[i32] = if has_them { &[0, 1] } else { &[] };
        reply = client.call(&consumer_ack("modern", "m", reply.member_epoch, topic, owned), 1);
        has_them
    });
    commit("modern", "m", reply.member_epoch, 60);
    (
        heartbeat_request("classic", member, generation),
        consumer_ack("modern", "m", reply.member_epoch, topic, &[0, 1]),
    )
}
