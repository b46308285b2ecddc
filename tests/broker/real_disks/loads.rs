//! The clients that the power is cut under. Each notes what was acknowledged, and looks for it afterwards.

use std::net::SocketAddr;

use crate::configs::{alter, describe};
use crate::delete_records::delete_at;
use crate::support::*;

pub trait Load: Send {
    /// Has one more thing acknowledged. It panics if that fails, as it will at a cut.
    fn step(&mut self, entry: SocketAddr);
    /// How many of the things that were acknowledged since the last call are gone.
    fn lost(&mut self, entry: SocketAddr) -> usize;
    /// The same for all that has been found since the beginning.
    fn lost_later(&mut self, _: SocketAddr) -> usize {
        0
    }
}

fn leader(entry: SocketAddr, topic: &Topic) -> SocketAddr {
    let (mut client, mut found) = (Client::connect(entry), None);
    wait_until("the topic has a leader", || {
        let reply = client.call(&metadata_request(&[&topic.name], false), METADATA);
        let leader = reply.topics[0].partitions.first().map(|partition| partition.leader_id);
        let broker = reply.brokers.iter().find(|broker| Some(broker.node_id) == leader);
        found = broker.map(|broker| format!("{}:{}", broker.host, broker.port).parse().unwrap());
        found.is_some()
    });
    found.unwrap()
}

/// Writes a record with `acks=all`, after which all before it can be read. Returns the end of the log.
fn settle(entry: SocketAddr, topic: &Topic) -> i64 {
    let mut end = 0;
    let code = persist(|| {
        let reply = Client::connect(leader(entry, topic)).try_produce(topic, 0, &Batch::of(["-"]).encode());
        end = reply.base_offset + 1;
        reply.error_code
    });
    assert_eq!(code, 0);
    end
}

pub struct Records {
    topic: Topic,
    acks: i16,
    made: u64,
    acknowledged: Vec<(i64, Vec<u8>)>,
    /// The first so many have been found after a fault.
    found: usize,
}

impl Records {
    pub fn new(topic: Topic, acks: i16) -> Self {
        Self { topic, acks, made: 0, acknowledged: Vec::new(), found: 0 }
    }

    fn keep_those_in_the_log(&mut self, entry: SocketAddr, first: usize) -> usize {
        let (end, wanted) = (settle(entry, &self.topic), self.acknowledged.split_off(first));
        let (mut client, mut log) = (Client::connect(leader(entry, &self.topic)), Vec::new());
        let start = wanted.first().map_or(end, |(offset, _)| *offset);
        while start + (log.len() as i64) < end {
            let more = values(records(&client.fetch(&self.topic, 0, start + log.len() as i64)));
            assert!(!more.is_empty(), "{} cannot be read", self.topic.name);
            log.extend(more);
        }
        let count = first + wanted.len();
        let is_there = |(offset, value): &(i64, _)| log.get((offset - start) as usize) == Some(value);
        self.acknowledged.extend(wanted.into_iter().filter(is_there));
        self.found = self.acknowledged.len();
        count - self.found
    }
}

impl Load for Records {
    fn step(&mut self, entry: SocketAddr) {
        self.made += 1;
        let value = noise(self.made, 8 + Random(self.made).below(3000));
        let request = produce_request(&self.topic, &[(0, Batch::of([&value]).encode())]).with_acks(self.acks);
        let reply = Client::connect(leader(entry, &self.topic)).call(&request, PRODUCE);
        let answer = &reply.responses[0].partition_responses[0];
        assert_eq!(answer.error_code, 0);
        self.acknowledged.push((answer.base_offset, value));
    }

    fn lost(&mut self, entry: SocketAddr) -> usize {
        self.keep_those_in_the_log(entry, self.found)
    }

    fn lost_later(&mut self, entry: SocketAddr) -> usize {
        self.keep_those_in_the_log(entry, 0)
    }
}

/// Takes a few topics round and round through their creation, a change of setting and their deletion.
#[derive(Default)]
pub struct Topics {
    /// The `retention.ms` of each, if it exists.
    acknowledged: [Option<u64>; 3],
    in_doubt: Option<(usize, Option<u64>)>,
    made: u64,
}

impl Load for Topics {
    fn step(&mut self, entry: SocketAddr) {
        self.made += 1;
        let index = Random(self.made).below(self.acknowledged.len());
        let (mut client, name, before) =
            (Client::connect(entry), format!("m{index}"), self.acknowledged[index]);
        // A topic is made with an even value, and changed to an odd one.
        let after = before.map_or(Some(2 * self.made), |value| value.is_multiple_of(2).then_some(value + 1));
        self.in_doubt = Some((index, after));
        match (before, after.map(|value| format!("retention.ms={value}"))) {
            (None, Some(setting)) => drop(client.create(&name, 1, &[&setting])),
            (Some(_), Some(setting)) => alter(&mut client, (2, &name), &[&setting]),
            (_, None) => assert_eq!(client.delete(&Topic { name, ..Topic::missing() }), 0),
        }
        (self.acknowledged[index], self.in_doubt) = (after, None);
    }

    fn lost(&mut self, entry: SocketAddr) -> usize {
        let mut client = Client::connect(entry);
        // After a change of its own, a broker shows all the earlier ones.
        self.made += 1;
        alter(&mut client, (4, ""), &[&format!("log.retention.bytes={}", (1 << 40) + self.made)]);
        let (names, in_doubt) = (client.topic_names(), self.in_doubt.take());
        let is_lost = |(index, expected): (usize, &mut Option<u64>)| {
            let name = format!("m{index}");
            let value = || describe(&mut client, (2, &name), &["retention.ms"]).remove(0).value.unwrap();
            let found = names.contains(&name).then(value).map(|value| value.parse().unwrap());
            std::mem::replace(expected, found) != found && in_doubt != Some((index, found))
        };
        self.acknowledged.iter_mut().enumerate().map(is_lost).filter(|is_lost| *is_lost).count()
    }
}

/// DeleteRecords, up to the record that it has just written.
pub struct Deletions(pub Topic, pub i64);

impl Load for Deletions {
    fn step(&mut self, entry: SocketAddr) {
        let Self(topic, start) = self;
        let end = settle(entry, topic);
        assert_eq!(delete_at(&mut Client::connect(leader(entry, topic)), 2, topic, 0, end), (0, end));
        *start = end;
    }

    fn lost(&mut self, entry: SocketAddr) -> usize {
        let Self(topic, start) = self;
        settle(entry, topic);
        let found = Client::connect(leader(entry, topic)).offset(topic, 0, EARLIEST);
        (std::mem::replace(start, found) - found).max(0) as usize
    }
}

/// Commits 1, 2, 3 and so on.
pub struct Offsets(pub Topic, pub i64);

impl Load for Offsets {
    fn step(&mut self, entry: SocketAddr) {
        let request = commit_request("g", &self.0, &[(0, self.1 + 1, "")]);
        assert_eq!(
            persist(|| coordinator(entry, 0, "g").call(&request, 8).topics[0].partitions[0].error_code),
            0
        );
        self.1 += 1;
    }

    fn lost(&mut self, entry: SocketAddr) -> usize {
        let found = stable_commit(entry, "g", &self.0, true).1.max(0);
        (std::mem::replace(&mut self.1, found) - found).max(0) as usize
    }
}

/// Each transaction writes its number to two topics, and commits it as a group's offset. Every third aborts.
pub struct Transactions {
    topics: [Topic; 2],
    producer: Option<Transactor>,
    made: i64,
    /// Since the last look, which ended at these offsets, and found this offset committed.
    committed: Vec<i64>,
    in_doubt: Option<i64>,
    looked: ([i64; 2], i64),
}

impl Transactions {
    pub fn new(topics: [Topic; 2]) -> Self {
        Self { topics, producer: None, made: 0, committed: Vec::new(), in_doubt: None, looked: ([0; 2], -1) }
    }

    /// It ends what its predecessor left open.
    fn successor(entry: SocketAddr) -> Transactor {
        let mut producer = Transactor::at(entry, "tx", true);
        assert_eq!(producer.init(), 0);
        producer
    }
}

impl Load for Transactions {
    fn step(&mut self, entry: SocketAddr) {
        let producer = self.producer.get_or_insert_with(|| Self::successor(entry));
        self.made += 1;
        for topic in &self.topics {
            producer.entry = leader(entry, topic);
            producer.write(topic, 0, &self.made.to_string());
        }
        producer.commit_offset("copier", &self.topics[0], self.made);
        self.in_doubt = Some(self.made).filter(|number| number % 3 != 0);
        assert_eq!(producer.try_end(self.in_doubt.is_some()), 0);
        self.committed.extend(self.in_doubt.take());
    }

    /// Also counts a transaction that is there in part, or that was never committed.
    fn lost(&mut self, entry: SocketAddr) -> usize {
        self.producer = Some(Self::successor(entry));
        let found = [0, 1].map(|index| {
            let (topic, from) = (&self.topics[index], &mut self.looked.0[index]);
            let (end, mut client) = (settle(entry, topic), Client::connect(leader(entry, topic)));
            let values = client.read_committed_from(topic, 0, std::mem::replace(from, end).min(end));
            values.iter().filter_map(|value| value.parse().ok()).collect::<Vec<i64>>()
        });
        let (mut expected, offset) =
            (std::mem::take(&mut self.committed), stable_commit(entry, "copier", &self.topics[0], true));
        expected.extend(self.in_doubt.take().filter(|number| found[0].contains(number)));
        let last = expected.last().copied().unwrap_or(std::mem::replace(&mut self.looked.1, offset.1));
        let missing = expected.iter().filter(|number| found.iter().any(|all| !all.contains(number))).count();
        missing.max(usize::from(found.iter().any(|all| *all != expected) || offset != (0, last)))
    }
}
