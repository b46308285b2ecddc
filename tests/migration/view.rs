//! All that clients see of a cluster, whichever broker it runs.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use kafka_protocol::messages::ListGroupsRequest;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::Headers;
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use serde_json::{Value, json};

use crate::command::console;
use crate::support::*;

/// Lines of text, by what they are about.
#[derive(PartialEq)]
pub struct View(pub BTreeMap<String, Vec<String>>);

/// The topics with their ids, settings and bounds. Coordinators write to theirs at any time.
pub fn topics(address: SocketAddr) -> Vec<Value> {
    let mut topics: Vec<Value> = serde_json::from_str(&console(address, "topics describe --json")).unwrap();
    topics.retain(|topic| topic["internal"] == false && topic["topic"] != "abandoned");
    for topic in &mut topics {
        // Only spool has settings without effect.
        topic.as_object_mut().unwrap().remove("no_effect");
        // The import sets it, to keep this topic's old records.
        if topic["topic"] == "ancient" {
            topic["configs"].as_object_mut().unwrap().remove("retention.ms");
        }
        for partition in topic["partitions"].as_array_mut().unwrap() {
            *partition = json!([partition["start_offset"], partition["end_offset"]]);
        }
    }
    topics
}

impl View {
    pub fn of(address: SocketAddr) -> Self {
        let mut view = Self(BTreeMap::new());
        let all = Client::connect(address).call(&metadata_request(&[], false), METADATA);
        view.note("cluster", format!("{:?}", all.cluster_id));
        let topics = topics(address);
        topics.iter().for_each(|topic| view.note("topics", topic.to_string()));
        std::thread::scope(|scope| {
            let read = |isolation| topics.iter().map(move |topic| move || consume(address, topic, isolation));
            let readers = read("read_committed").chain(read("read_uncommitted"));
            let readers: Vec<_> = readers.map(|reader| scope.spawn(reader)).collect();
            readers.into_iter().for_each(|reader| view.0.extend(reader.join().unwrap().0));
        });
        for broker in all.brokers {
            view.note_groups(format!("{}:{}", broker.host, broker.port).parse().unwrap());
        }
        view
    }

    fn note(&mut self, about: &str, line: String) {
        self.0.entry(about.to_owned()).or_default().push(line);
    }

    fn note_groups(&mut self, broker: SocketAddr) {
        let mut groups = Vec::new();
        let code = persist(|| {
            let reply = Client::connect(broker).call(&ListGroupsRequest::default(), 5);
            groups = reply.groups;
            reply.error_code
        });
        assert_eq!(code, 0);
        for group in groups {
            let about = format!("group {}", *group.group_id);
            self.note(&about, format!("{} {} {}", group.group_type, group.protocol_type, group.group_state));
            let request = offset_fetch_request(&group.group_id, None, 9).with_require_stable(true);
            for topic in Client::connect(broker).call(&request, 9).groups.remove(0).topics {
                topic.partitions.iter().for_each(|one| self.note(&about, format!("{} {one:?}", *topic.name)));
            }
            self.0.get_mut(&about).unwrap().sort();
        }
    }

    #[track_caller]
    pub fn assert_same(&self, expected: &Self) {
        for about in expected.0.keys().chain(self.0.keys()) {
            let [found, expected] =
                [self, expected].map(|view| view.0.get(about).cloned().unwrap_or_default());
            found.iter().zip(&expected).for_each(|(found, expected)| assert_eq!(found, expected, "{about}"));
            assert_eq!(found.len(), expected.len(), "{about}");
        }
    }
}

/// What librdkafka gets of a topic, and where it finds a few times.
fn consume(address: SocketAddr, topic: &Value, isolation: &str) -> View {
    let (name, count) = (topic["topic"].as_str().unwrap(), topic["partitions"].as_array().unwrap().len());
    let consumer: BaseConsumer = ClientConfig::new()
        .set("bootstrap.servers", address.to_string())
        .set("group.id", "reader")
        .set("isolation.level", isolation)
        .set("enable.auto.commit", "false")
        .set("enable.partition.eof", "true")
        .set("check.crcs", "true")
        .set("fetch.wait.max.ms", "10")
        .create()
        .unwrap();
    let all_at = |offset| {
        let mut list = TopicPartitionList::new();
        (0..count as i32).for_each(|index| list.add_partition_offset(name, index, offset).unwrap());
        list
    };
    consumer.assign(&all_at(Offset::Beginning)).unwrap();
    let (mut view, mut ended, mut times) = (View(BTreeMap::new()), BTreeSet::new(), vec![0]);
    let deadline = Instant::now() + PATIENCE;
    while ended.len() < count {
        assert!(Instant::now() < deadline, "{name} is not read to its end with {isolation}");
        match consumer.poll(Duration::from_millis(100)) {
            Some(Ok(record)) => {
                let headers: Vec<_> = record.headers().into_iter().flat_map(Headers::iter).collect();
                let [key, value] =
                    [record.key(), record.payload()].map(|field| field.map(String::from_utf8_lossy));
                let line =
                    format!("{} {:?} {key:?} {value:?} {headers:?}", record.offset(), record.timestamp());
                view.note(&format!("{name}-{} {isolation}", record.partition()), line);
                times.extend(record.timestamp().to_millis());
            }
            Some(Err(KafkaError::PartitionEOF(index))) => _ = ended.insert(index),
            // A broker that is down, for one. A fault that lasts keeps the consumer from the end.
            Some(Err(KafkaError::MessageConsumption(_))) | None => {}
            Some(Err(error)) => panic!("reading {name}: {error}"),
        }
    }
    // Until it has deleted the segments before the log's start, Kafka searches only one of those, and finds nothing.
    if name == "trimmed" {
        return view;
    }
    times.sort_unstable();
    for time in [0, times[times.len() / 2], times[times.len() - 1]] {
        for found in consumer.offsets_for_times(all_at(Offset::Offset(time)), PATIENCE).unwrap().elements() {
            view.note(&format!("{name} times {isolation}"), format!("{time} {:?}", found.offset()));
        }
    }
    view
}
