//! An unmodified librdkafka produces, consumes and administers.

use std::time::Duration;

use futures_lite::future::block_on;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::message::{Header, Headers, OwnedHeaders, OwnedMessage};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::types::RDKafkaErrorCode;
use rdkafka::{ClientConfig, Message, Offset, Timestamp, TopicPartitionList};

use crate::support::*;

fn config(broker: &Broker, settings: &[(&str, &str)]) -> ClientConfig {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", broker.address().to_string());
    for &(key, value) in settings {
        config.set(key, value);
    }
    config
}

/// The group id is only there because librdkafka wants one before it takes an assignment.
fn consumer(broker: &Broker) -> BaseConsumer {
    let settings = [
        ("group.id", "unused"),
        ("enable.auto.commit", "false"),
        ("check.crcs", "true"),
        ("fetch.wait.max.ms", "50"),
    ];
    config(broker, &settings).create().unwrap()
}

/// Reads `count` records from the start of the partitions, and sorts them by partition, stably.
fn consume(consumer: &BaseConsumer, topic: &str, partitions: i32, count: usize) -> Vec<OwnedMessage> {
    let mut assignment = TopicPartitionList::new();
    for partition in 0..partitions {
        assignment.add_partition_offset(topic, partition, Offset::Beginning).unwrap();
    }
    consumer.assign(&assignment).unwrap();
    let next = |_| consumer.poll(PATIENCE).expect("a record in time").unwrap().detach();
    let mut messages: Vec<_> = (0..count).map(next).collect();
    messages.sort_by_key(Message::partition);
    messages
}

fn payload(index: usize) -> Option<String> {
    (index % 10 != 9).then(|| format!("record {index} ").repeat(30))
}

fn round_trip(cores: usize) {
    const EACH: usize = 300;
    let broker =
        Broker::start(&[&format!("spool.cores={cores}"), "num.partitions=3", "log.segment.bytes=100000"]);
    let start = now_ms();
    let codecs = [
        ("none", Codec::None),
        ("gzip", Codec::Gzip),
        ("snappy", Codec::Snappy),
        ("lz4", Codec::Lz4),
        ("zstd", Codec::Zstd),
    ];
    for (name, _) in codecs {
        let settings =
            [("compression.codec", name), ("enable.idempotence", "true"), ("batch.num.messages", "50")];
        let producer: BaseProducer = config(&broker, &settings).create().unwrap();
        wait_until("the topic is auto-created", || {
            producer.client().fetch_metadata(Some(name), PATIENCE).unwrap().topics()[0].partitions().len()
                == 3
        });
        for index in 0..3 * EACH {
            let (key, payload) = (index.to_string(), payload(index));
            let headers = OwnedHeaders::new().insert(Header { key: "h", value: Some(&key) });
            let mut record = BaseRecord::to(name).partition((index / EACH) as i32).key(&key).headers(headers);
            record.payload = payload.as_ref();
            producer.send(record.timestamp(start + index as i64)).map_err(|(error, _)| error).unwrap();
        }
        producer.flush(PATIENCE).unwrap();
    }

    let broker = broker.kill().set("spool.cores=3").start();
    let consumer = consumer(&broker);
    for (name, codec) in codecs {
        for (index, message) in consume(&consumer, name, 3, 3 * EACH).iter().enumerate() {
            let key = index.to_string();
            assert_eq!(
                (message.partition() as usize, message.offset() as usize),
                (index / EACH, index % EACH)
            );
            assert_eq!(
                (message.key(), message.payload()),
                (Some(key.as_bytes()), payload(index).as_deref().map(str::as_bytes))
            );
            assert_eq!(message.timestamp(), Timestamp::CreateTime(start + index as i64));
            assert_eq!(message.headers().unwrap().get(0).value, Some(key.as_bytes()));
        }
        // librdkafka sends a batch plain when compressing would not shrink it, which a tiny one may not.
        let log = log_bytes(&broker.setup.data().join(format!("{name}-0")));
        let largest =
            split_batches(&log).into_iter().max_by_key(|batch| batch.last_offset() - batch.base_offset());
        assert_eq!(largest.unwrap().attributes(), codec.id(), "{name} was not stored as sent");
    }
}

#[test]
fn every_codec_round_trips_through_1_shard() {
    round_trip(1);
}

#[test]
fn every_codec_round_trips_through_2_shards() {
    round_trip(2);
}

#[test]
fn every_codec_round_trips_through_8_shards() {
    round_trip(8);
}

#[test]
fn each_acks_level_delivers_and_offsets_can_be_looked_up() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let start = now_ms();
    for (offset, acks) in (0..).zip(["0", "1", "all"]) {
        let producer: BaseProducer = config(&broker, &[("acks", acks)]).create().unwrap();
        producer.send(BaseRecord::<(), _>::to("t").payload(acks).timestamp(start + 10 * offset)).unwrap();
        producer.flush(PATIENCE).unwrap();
        wait_until("the record is stored", || client.offset(&topic, 0, LATEST) == offset + 1);
    }
    let consumer = consumer(&broker);
    assert_eq!(consumer.fetch_watermarks("t", 0, PATIENCE).unwrap(), (0, 3));
    let mut times = TopicPartitionList::new();
    times.add_partition_offset("t", 0, Offset::Offset(start + 5)).unwrap();
    assert_eq!(
        consumer.offsets_for_times(times, PATIENCE).unwrap().elements()[0].offset(),
        Offset::Offset(1)
    );
    let messages = consume(&consumer, "t", 1, 3);
    assert_eq!(
        messages.iter().map(|message| message.payload().unwrap()).collect::<Vec<_>>(),
        [&b"0"[..], b"1", b"all"]
    );
}

#[test]
fn the_admin_client_creates_and_deletes_topics() {
    let broker = Broker::start(&[]);
    let admin: AdminClient<DefaultClientContext> = config(&broker, &[]).create().unwrap();
    let options =
        AdminOptions::new().request_timeout(Some(PATIENCE)).operation_timeout(Some(Duration::from_secs(30)));
    let topic = NewTopic::new("t", 4, TopicReplication::Fixed(1)).set("retention.ms", "60000");
    let create =
        || block_on(admin.create_topics([&topic], &options)).unwrap().remove(0).map_err(|(_, error)| error);
    assert_eq!(create(), Ok("t".to_owned()));
    assert_eq!(create(), Err(RDKafkaErrorCode::TopicAlreadyExists));
    assert_eq!(admin.inner().fetch_metadata(None, PATIENCE).unwrap().topics()[0].partitions().len(), 4);
    assert_eq!(block_on(admin.delete_topics(&["t"], &options)).unwrap(), [Ok("t".to_owned())]);
    assert_eq!(broker.client().topic_names(), [""; 0]);
}
