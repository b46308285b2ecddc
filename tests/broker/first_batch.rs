//! A producer's second batch never gets in ahead of a first that was refused, and a forgotten producer goes on.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Mutex;

use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::{DescribeProducersRequest, ProduceRequest};
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer, ProducerContext};
use rdkafka::{ClientConfig, ClientContext};

use crate::stale_replicas::make_leader;
use crate::support::*;

const SOON_FORGOTTEN: &str = "producer.id.expiration.ms=1500";

fn numbered(id: i64, sequence: i32) -> Batch {
    Batch::of([sequence.to_string()]).by(id, 0, sequence)
}

fn send(client: &mut Client, topic: &Topic, id: i64, sequence: i32) -> i16 {
    client.try_produce(topic, 0, &numbered(id, sequence).encode()).error_code
}

fn await_forgotten(client: &mut Client, topic: &Topic) {
    let asked = TopicRequest::default().with_name(topic.wire_name()).with_partition_indexes(vec![0]);
    let request = DescribeProducersRequest::default().with_topics(vec![asked]);
    wait_until("the producers have expired", || {
        client.call(&request, 0).topics[0].partitions[0].active_producers.is_empty()
    });
}

fn texts(values: Vec<Vec<u8>>) -> Vec<String> {
    values.into_iter().map(|value| String::from_utf8(value).unwrap()).collect()
}

fn numbers(count: usize) -> Vec<String> {
    (0..count).map(|number| number.to_string()).collect()
}

#[test]
fn a_new_topic_takes_sequence_0_first_at_every_feature_level() {
    for level in ["spool.feature.level=1", "spool.feature.level=2"] {
        let broker = Broker::start(&[level]);
        let mut client = broker.client();
        let (topic, id) = (client.create("t", 1, &[]), client.new_producer_id());
        let errors = [5, 5, 0, 1].map(|sequence| send(&mut client, &topic, id, sequence));
        assert_eq!(errors, [code::OUT_OF_ORDER_SEQUENCE, code::OUT_OF_ORDER_SEQUENCE, 0, 0]);
    }
}

#[test]
fn a_new_producer_starts_at_0_and_an_expired_one_goes_on() {
    let mut broker = Broker::start(&[SOON_FORGOTTEN]);
    let topic = broker.client().create("t", 1, &[]);
    for end in [Broker::stop, Broker::kill] {
        let mut client = broker.client();
        let [expired, new] = [(); 2].map(|()| client.new_producer_id());
        assert_eq!(send(&mut client, &topic, expired, 0), 0);
        await_forgotten(&mut client, &topic);
        broker = end(broker).start();
        let mut client = broker.client();
        wait_until("it has a leader", || client.fetch(&topic, 0, 0).error_code == 0);
        assert_eq!(send(&mut client, &topic, new, 1), code::OUT_OF_ORDER_SEQUENCE);
        assert_eq!(send(&mut client, &topic, expired, 1), 0);
    }
}

#[test]
fn a_new_leader_waits_for_the_batch_that_another_broker_refused() {
    let mut cluster = Cluster::apart(&[2, 3], &[]);
    cluster.start_nodes(&[1, 2, 3]);
    let topic = cluster.create("t", &[&[2, 3]], &[]);
    let [other, id] = [(); 2].map(|()| cluster.client(2).new_producer_id());
    assert_eq!(send(&mut cluster.client(2), &topic, other, 0), 0);
    make_leader(&cluster, &topic, &[3, 2]);
    assert_eq!(send(&mut cluster.client(2), &topic, id, 0), code::NOT_LEADER_OR_FOLLOWER);
    let errors = [1, 0, 1].map(|sequence| send(&mut cluster.client(3), &topic, id, sequence));
    assert_eq!(errors, [code::OUT_OF_ORDER_SEQUENCE, 0, 0]);
}

#[test]
fn a_gap_that_a_refusal_has_made_gets_an_error_that_starts_no_new_epoch() {
    let mut cluster = Cluster::apart(&[2, 3], &[]);
    cluster.start_nodes(&[1, 2, 3]);
    let topic = cluster.create("t", &[&[2, 3]], &["min.insync.replicas=2"]);
    let mut client = cluster.client(2);
    let id = client.new_producer_id();
    assert_eq!(send(&mut client, &topic, id, 0), 0);
    cluster.stop(3);
    cluster.await_isr(&topic, 0, &[2]);
    let with_one_copy = produce_request(&topic, &[(0, numbered(id, 2).encode())]).with_acks(1);
    let mut gap = |is_after_refusal: bool| {
        if is_after_refusal {
            assert_eq!(send(&mut client, &topic, id, 1), code::NOT_ENOUGH_REPLICAS);
        }
        client.call(&with_one_copy, 9).responses[0].partition_responses[0].error_code
    };
    wait_until("the gap is one to retry", || gap(true) == code::NOT_LEADER_OR_FOLLOWER);
    wait_until("a gap that stays is told", || gap(false) == code::OUT_OF_ORDER_SEQUENCE);
}

#[test]
fn a_replica_that_never_had_the_deleted_records_lets_their_producer_go_on() {
    let mut cluster = Cluster::apart(&[2, 3], &[]);
    cluster.start_nodes(&[1, 2, 3]);
    let (topic, mut client) = (cluster.create("t", &[&[2]], &["segment.bytes=1024"]), cluster.client(2));
    let id = client.new_producer_id();
    assert_eq!(send(&mut client, &topic, id, 0), 0);
    client.fill(&topic, 0, 4, 600);
    assert_eq!(crate::replication::delete_before(&mut client, &topic, 4, FOR_EVER_MS), (0, 4));
    make_leader(&cluster, &topic, &[3]);
    assert_eq!(send(&mut cluster.client(3), &topic, id, 1), 0);
}

#[test]
fn a_forgotten_producers_batch_does_not_overtake_one_that_its_connection_refused() {
    let broker = Broker::start(&[SOON_FORGOTTEN]);
    let mut client = broker.client();
    let (topic, id) = (client.create("t", 1, &["max.message.bytes=100000"]), client.new_producer_id());
    assert_eq!(send(&mut client, &topic, id, 0), 0);
    for (sequence, way) in (1..).step_by(3).zip(["corrupt", "too large", "checked on a worker"]) {
        let refused = match way {
            "corrupt" => {
                let mut bytes = numbered(id, sequence).encode();
                *bytes.last_mut().unwrap() ^= 1;
                bytes
            }
            "too large" => Batch::of([noise(1, 200_000)]).by(id, 0, sequence).encode(),
            _ => {
                let late = Batch::of([vec![0; 8 << 20], vec![]]).at(&[now_ms(), now_ms() + 100 * HOUR_MS]);
                late.compressed(Codec::Zstd).by(id, 0, sequence).encode()
            }
        };
        await_forgotten(&mut client, &topic);
        let batches = [refused, numbered(id, sequence + 1).encode(), numbered(id, sequence + 2).encode()];
        let frames = batches.map(|batch| client.frame(&produce_request(&topic, &[(0, batch)]), PRODUCE));
        client.offer(&frames.concat());
        let errors = [(); 3].map(|()| {
            client.receive::<ProduceRequest>(PRODUCE).responses[0].partition_responses[0].error_code
        });
        assert!(errors[0] != 0 && errors[1..] == [code::NOT_LEADER_OR_FOLLOWER; 2], "{way}: {errors:?}");
        assert_eq!([0, 1, 2].map(|next| send(&mut client, &topic, id, sequence + next)), [0; 3], "{way}");
    }
    assert_eq!(texts(client.read_values(&topic, 0)), numbers(10));
}

#[test]
fn a_batch_for_a_topic_that_is_not_there_yet_keeps_its_place_under_a_reused_name() {
    let broker = Broker::start(&[]);
    let (mut admin, mut client) = (broker.client(), broker.client());
    let (topic, id) = (admin.create("t", 1, &[]), admin.new_producer_id());
    let mut send_as_librdkafka = |sequence| {
        let request = produce_request(&topic, &[(0, numbered(id, sequence).encode())]);
        client.call(&request, 10).responses[0].partition_responses[0].error_code
    };
    assert_eq!(admin.delete(&topic), 0);
    assert_eq!(send_as_librdkafka(0), code::UNKNOWN_TOPIC_OR_PARTITION);
    let again = admin.create("t", 1, &[]);
    assert_eq!(send(&mut admin, &again, id, 1), code::OUT_OF_ORDER_SEQUENCE);
    assert_eq!([1, 0, 1].map(send_as_librdkafka), [code::NOT_LEADER_OR_FOLLOWER, 0, 0]);
}

#[test]
fn a_connection_with_too_many_refusals_to_remember_is_closed_after_its_reply() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let batches: Vec<_> = (0..5000).map(|index| (index, numbered(7, 0).encode())).collect();
    let reply = client.call(&produce_request(&Topic::missing(), &batches), PRODUCE);
    assert_eq!(reply.responses[0].partition_responses.len(), batches.len());
    client.expect_closed("its next batches could overtake the refused ones");
}

#[test]
fn a_transaction_with_an_epoch_of_its_own_starts_at_0_where_its_producer_was_forgotten() {
    let broker = Broker::start(&[SOON_FORGOTTEN, "transaction.state.log.num.partitions=1"]);
    let mut client = broker.client();
    for (name, bumps) in [("bumps", true), ("keeps", false)] {
        let (topic, mut producer) = (client.create(name, 1, &[]), Transactor::start(&broker, name, bumps));
        producer.write(&topic, 0, "a");
        producer.end(true);
        await_forgotten(&mut client, &topic);
        if bumps {
            let [first, second] =
                ["b", "c"].map(|value| producer.produce_request(&topic, 0, Batch::of([value])));
            let errors = [&second, &first, &second].map(|request| producer.produce(request));
            assert_eq!(errors, [code::OUT_OF_ORDER_SEQUENCE, 0, 0]);
        } else {
            ["b", "c"].into_iter().for_each(|value| producer.write(&topic, 0, value));
        }
        producer.end(true);
        wait_until("it is committed", || client.read_committed(&topic, 0) == ["a", "b", "c"]);
    }
}

#[derive(Default)]
struct Failures(Mutex<Vec<String>>);

impl ClientContext for Failures {}

impl ProducerContext for Failures {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        if let Err((error, _)) = result {
            self.0.lock().unwrap().push(error.to_string());
        }
    }
}

/// An idempotent librdkafka that sends each record at once, in a batch of its own.
struct Librdkafka(BaseProducer<Failures>);

impl Librdkafka {
    fn new(broker: SocketAddr) -> Self {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", broker.to_string()).set("enable.idempotence", "true");
        config.set("linger.ms", "0").set("batch.num.messages", "1").set("retry.backoff.ms", "5");
        Self(config.create_with_context(Failures::default()).unwrap())
    }

    #[track_caller]
    fn deliver(&self, topic: &str, values: &[String]) {
        for value in values {
            self.0.send(BaseRecord::<(), _>::to(topic).partition(0).payload(value)).unwrap();
        }
        self.0.flush(PATIENCE).unwrap();
        assert_eq!(*self.0.context().0.lock().unwrap(), [""; 0]);
    }
}

/// Passes one connection on. Its first Produce request waits for the second, and then names a topic that the broker
/// lacks, as if that were not open yet.
fn relay_with_first_batch_refused(mut client: TcpStream, broker: SocketAddr) -> io::Result<()> {
    let mut upstream = TcpStream::connect(broker)?;
    let (mut replies, mut back) = (upstream.try_clone()?, client.try_clone()?);
    std::thread::spawn(move || io::copy(&mut replies, &mut back));
    let (mut produces, mut unsent) = (0, Vec::new());
    while produces < 2 {
        let mut size = [0; 4];
        client.read_exact(&mut size)?;
        let mut request = vec![0; u32::from_be_bytes(size) as usize];
        client.read_exact(&mut request)?;
        produces += usize::from(request.starts_with(&[0, 0]));
        if produces == 1 && unsent.is_empty() {
            let name = request.windows(7).position(|bytes| bytes == b"present").unwrap();
            request[name..name + 7].copy_from_slice(b"missing");
        }
        unsent.extend(framed(&request));
        if produces != 1 {
            upstream.write_all(&std::mem::take(&mut unsent))?;
        }
    }
    io::copy(&mut client, &mut upstream).map(drop)
}

#[test]
fn librdkafka_loses_nothing_when_its_first_batch_is_refused_and_the_second_is_on_its_way() {
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let broker =
        Broker::start(&[&format!("advertised.listeners=PLAINTEXT://{}", relay.local_addr().unwrap())]);
    let (address, topic) = (broker.address(), broker.client().create("present", 1, &[]));
    let producer = Librdkafka::new(relay.local_addr().unwrap());
    std::thread::spawn(move || {
        for client in relay.incoming().flatten() {
            std::thread::spawn(move || relay_with_first_batch_refused(client, address));
        }
    });
    producer.deliver("present", &numbers(50));
    assert!(broker.metric("spool_request_errors_total") > 0, "no batch was refused");
    assert_eq!(texts(broker.client().read_values(&topic, 0)), numbers(50));
}

#[test]
fn librdkafka_goes_on_after_it_has_expired_and_after_its_topic_was_made_anew() {
    let broker = Broker::start(&[SOON_FORGOTTEN, "auto.create.topics.enable=false"]);
    let (mut client, producer, values) = (broker.client(), Librdkafka::new(broker.address()), numbers(9));
    let topic = client.create("t", 1, &[]);
    producer.deliver("t", &values[..3]);
    await_forgotten(&mut client, &topic);
    producer.deliver("t", &values[3..6]);
    assert_eq!(texts(client.read_values(&topic, 0)), values[..6]);
    assert_eq!(client.delete(&topic), 0);
    let topic = client.create("t", 1, &[]);
    producer.deliver("t", &values[6..]);
    assert_eq!(texts(client.read_values(&topic, 0)), values[6..]);
}

#[test]
fn librdkafka_goes_on_in_a_log_that_a_loss_has_emptied() {
    for level in [1, 2] {
        let mut cluster = Cluster::apart(&[2, 3], &[&format!("spool.feature.level={level}")]);
        cluster.start_nodes(&[1, 2, 3]);
        let (topic, values) = (cluster.create("t", &[&[3]], &[]), numbers(6));
        let producer = Librdkafka::new(cluster.node(2).address());
        producer.deliver("t", &values[..3]);
        cluster.stop(3);
        cluster.wipe(3);
        cluster.start_nodes(&[3]);
        wait_until("the empty replica leads", || {
            cluster.client(2).elect(&topic, 0, true) == code::ELECTION_NOT_NEEDED
        });
        producer.deliver("t", &values[3..]);
        assert_eq!(texts(cluster.client(3).read_values(&topic, 0)), values[3..]);
    }
}
