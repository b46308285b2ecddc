//! `spool produce`.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use rdkafka::ClientConfig;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use serde_json::{Value, json};

use crate::support::{Broker, PATIENCE, assert_says, numbers, spawn, unique};

#[test]
fn any_bytes_come_back_under_every_codec() {
    let broker = Broker::any();
    let input =
        [b"\n\xff\0\x1b[31m\r\n", numbers(0..3000).as_bytes(), &[b'x'; 100_000], b"\nno newline"].concat();
    for codec in ["none", "gzip", "snappy", "lz4", "zstd"] {
        let topic = broker.topic(1, "");
        broker.produce(&format!("--topic {topic} --compression-codec {codec}"), &input);
        assert!(broker.read(&topic).bytes == [&input[..], b"\n"].concat(), "{codec}");
    }
}

#[test]
fn keys_go_where_java_puts_them_and_the_rest_is_spread_evenly() {
    let broker = Broker::any();
    let topic = broker.topic(7, "");
    let keys: Vec<String> = (0..40).map(|n| format!("{}{n}", "é".repeat(n % 5))).collect();
    broker.produce(
        &format!("{topic} --key-separator :"),
        keys.iter().map(|key| format!("{key}:ours\n")).collect::<String>(),
    );
    let mut config = ClientConfig::new();
    let peer: BaseProducer =
        config.set("bootstrap.servers", &broker.address).set("partitioner", "murmur2").create().unwrap();
    keys.iter().for_each(|key| peer.send(BaseRecord::to(&topic).key(key).payload("theirs")).unwrap());
    peer.flush(PATIENCE).unwrap();
    broker.produce(&topic, "keyless\n".repeat(70));

    let records = broker.read(&format!("{topic} --json")).json_lines();
    let partitions = |field: &str, text: &str| -> Vec<&Value> {
        records.iter().filter(|record| record[field] == text).map(|record| &record["partition"]).collect()
    };
    for key in &keys {
        assert!(matches!(partitions("key", key)[..], [ours, theirs] if ours == theirs), "{key}");
    }
    for partition in 0..7 {
        assert_eq!(partitions("value", "keyless").into_iter().filter(|p| **p == partition).count(), 10);
    }
}

#[test]
fn kafkas_properties_give_keys_headers_and_nulls() {
    let broker = Broker::any();
    let topic = broker.topic(1, "");
    let reader = "--property parse.key=true --reader-property key.separator=:: --property parse.headers=true";
    let words = format!("{topic} {reader} --property null.marker=NIL --header by=test");
    broker.produce(&words, "a:1,a:NIL\tk::v::w\nNIL\tNIL::NIL\n");
    let shown = ["partition", "offset", "headers", "key"]
        .map(|part| format!("--property print.{part}=true"))
        .join(" ");
    assert_eq!(
        broker.read(&format!("{topic} {shown} --formatter-property key.separator=|")).text(),
        "Partition:0|Offset:0|a:1,a:null,by:test|k|v::w\nPartition:0|Offset:1|by:test|null|null\n"
    );
    let tuned = broker.spawn(&format!("produce {topic} --producer-property linger.ms=5")).finish(b"");
    assert_eq!(
        (tuned.code, &*tuned.errors),
        (Some(0), "warning: the property linger.ms has no effect here\n")
    );
}

#[test]
fn json_lines_copy_a_topic_without_loss() {
    let broker = Broker::any();
    let (from, to) =
        (broker.topic(1, "--config retention.ms=-1"), broker.topic(1, "--config retention.ms=-1"));
    let mut record = json!({
        "timestamp": 1234,
        "key": {"base64": "/wA="},
        "value": "two\nlines",
        "headers": [{"key": "h", "value": null}, {"key": "h", "value": {"base64": "gA=="}}],
    });
    broker.produce(&format!("{from} --json"), format!("{record}\n{{\"value\":null}}"));
    broker.produce(&format!("{to} --json"), broker.read(&format!("{from} --json")).bytes);
    let copied = broker.read(&format!("{to} --json")).json_lines();
    (record["topic"], record["partition"], record["offset"]) = (json!(to), json!(0), json!(0));
    assert_eq!((&copied[0], &copied[1]["value"]), (&record, &Value::Null));
    assert!(broker.read(&format!("{to} --key-separator =")).bytes.starts_with(b"\xff\0=two\nlines\n"));
    for (line, cause) in [(r#"{"id": 7}"#, "unknown field `id`"), ("{}", "missing field `value`")] {
        broker.spawn(&format!("produce {to} --json")).finish(line.as_bytes()).fails(1, cause);
    }
}

#[test]
fn a_blank_line_is_passed_over_unless_it_is_a_record() {
    let broker = Broker::any();
    let topic = broker.topic(1, "");
    broker.produce(&format!("{topic} --key-separator :"), "\na:1\n \t\r\n\nb:2\n\n");
    broker.produce(&format!("{topic} --json"), "\n{\"key\":\"c\",\"value\":\"3\"}\n\r\n");
    broker.produce(&format!("{topic} --property parse.key=true"), "\n\t\n");
    broker.produce(&topic, "\n");
    let failed = broker.spawn(&format!("produce {topic} --key-separator :")).finish(b"d:4\n\nno key\n");
    failed.fails(1, "1 of the 3 lines read were acknowledged, and 1 blank; not acknowledged: line 3");
    assert_eq!(broker.read(&format!("{topic} --key-separator =")).text(), "a=1\nb=2\nc=3\n=\nnull=\nd=4\n");
}

#[test]
fn a_typed_line_leaves_at_once_and_makes_its_topic() {
    let (broker, topic) = (Broker::any(), unique("typed"));
    broker.produce(&topic, "first\n");
    let mut producer = broker.spawn(&format!("produce {topic}"));
    let mut consumer = broker.spawn(&format!("consume {topic} --from-beginning"));
    let lines = consumer.lines();
    for (typed, expected) in [("", "first"), ("second\nthi", "second"), ("rd\n", "third")] {
        producer.type_in(typed);
        assert_eq!(lines.recv_timeout(PATIENCE).unwrap(), expected);
    }
    producer.finish(b"").text();
}

#[test]
fn a_failure_says_how_far_the_input_got() {
    let broker = Broker::any();
    let topic = broker.topic(1, "--config max.message.bytes=2000");
    let failed =
        broker.spawn(&format!("produce {topic} --key-separator :")).finish(b"a:1\nb:2\nno key\nc:3\n");
    failed.fails(
        1,
        "line 3 is no record: it has no \":\" to end the key; 2 of the 3 lines read were acknowledged",
    );
    // Batches shrink to what the topic takes, and only the line that cannot fit is refused.
    let input = format!("{}{}\nlate\n", numbers(3..2000), "x".repeat(3000));
    let failed = broker.spawn(&format!("produce {topic}")).finish(input.as_bytes());
    failed.fails(1, "MessageTooLarge");
    assert_says(&failed.errors, "; 1997 of the");
    assert_eq!(broker.read(&topic).text(), numbers(1..2000));
    broker.run(&format!("produce {topic} --partition 1")).fails(1, "which has 0 to 0, does not exist");
}

/// Relays to `broker`, and hangs up on every other Produce request once the broker has written it.
fn lossy_proxy(broker: &str, produced: Arc<AtomicUsize>) -> SocketAddr {
    fn frame(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
        let mut length = [0; 4];
        stream.read_exact(&mut length)?;
        let mut frame = length.to_vec();
        stream.take(u32::from_be_bytes(length).into()).read_to_end(&mut frame)?;
        Ok(frame)
    }
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, broker) = (listener.local_addr().unwrap(), broker.parse::<SocketAddr>().unwrap());
    let advertised = |of: SocketAddr| [&b"127.0.0.1\0\0"[..], &of.port().to_be_bytes()].concat();
    let relay = move |mut client: TcpStream| -> io::Result<()> {
        let mut upstream = TcpStream::connect(broker)?;
        loop {
            let request = frame(&mut client)?;
            upstream.write_all(&request)?;
            let mut reply = frame(&mut upstream)?;
            if request[5] == 0 && produced.fetch_add(1, Ordering::SeqCst).is_multiple_of(2) {
                return Ok(());
            }
            if let Some(at) = memchr::memmem::find(&reply, &advertised(broker)) {
                reply[at..at + 13].copy_from_slice(&advertised(address));
            }
            client.write_all(&reply)?;
        }
    };
    thread::spawn(move || listener.incoming().flatten().for_each(|client| drop(relay(client))));
    address
}

#[test]
fn a_lost_acknowledgement_neither_duplicates_nor_reorders() {
    let (broker, produced) = (Broker::own(""), Arc::default());
    let topic = broker.topic(1, "");
    let proxy = lossy_proxy(&broker.address, Arc::clone(&produced));
    let input = numbers(0..100_000);
    spawn(&format!("produce {topic} --broker-list {proxy}")).finish(input.as_bytes()).text();
    assert!(produced.load(Ordering::SeqCst) >= 6);
    assert!(broker.read(&topic).text() == input);
}

#[test]
fn a_broker_that_stays_away_fails_both_commands() {
    let mut broker = Broker::own("");
    let topic = broker.topic(1, "");
    let mut producer = broker.spawn(&format!("produce {topic} --command-property delivery.timeout.ms=3000"));
    let mut consumer = broker
        .spawn(&format!("consume {topic} --from-beginning --command-property default.api.timeout.ms=200"));
    let lines = consumer.lines();
    producer.type_in("kept\n");
    lines.recv_timeout(PATIENCE).unwrap();
    broker.stop();
    producer.finish(b"lost\n").fails(1, "lines read were acknowledged");
    consumer.finish(b"").fails(1, &broker.address);
}
