//! The clients that the power is cut under. Each notes what was acknowledged, and looks for it afterwards.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use crate::configs::{alter, describe};
use crate::delete_records::delete_at;
use crate::support::*;

/// How long after its acknowledgement a power cut may take a record with `acks=1`.
pub const UNSYNCED_FOR: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default)]
pub struct Loss {
    /// In breach of a promise.
    pub forbidden: usize,
    pub allowed: usize,
}

impl Loss {
    fn forbidden(count: usize) -> Self {
        Self { forbidden: count, allowed: 0 }
    }
}

pub trait Load: Send {
    /// Has one more thing acknowledged. It panics if that fails, as it will at a cut.
    fn step(&mut self, entry: SocketAddr);
    /// How many of the things that were acknowledged since the last call are gone. `cut` is when power was lost, if it was.
    fn lost(&mut self, entry: SocketAddr, cut: Option<Instant>) -> Loss;
    /// How many are gone of all that have been found since the beginning.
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

/// Writes one record, and returns its offset.
fn write(entry: SocketAddr, topic: &Topic, acks: i16, value: &[u8]) -> i64 {
    let request = produce_request(topic, &[(0, Batch::of([value]).encode())]).with_acks(acks);
    let reply = Client::connect(leader(entry, topic)).call(&request, PRODUCE);
    let answer = &reply.responses[0].partition_responses[0];
    assert_eq!(answer.error_code, 0);
    answer.base_offset
}

fn commit_offset(entry: SocketAddr, group: &str, topic: &Topic, offset: i64, leader_epoch: i32) {
    let mut request = commit_request(group, topic, &[(0, offset, "")]);
    request.topics[0].partitions[0].committed_leader_epoch = leader_epoch;
    assert_eq!(
        persist(|| coordinator(entry, 0, group).call(&request, 8).topics[0].partitions[0].error_code),
        0
    );
}

struct Acknowledged {
    offset: i64,
    value: Vec<u8>,
    at: Instant,
    /// It, or a later record, was acknowledged with `acks=all`.
    is_synced: bool,
}

pub struct Records {
    topic: Topic,
    /// The `acks` of its requests, round and round.
    acks: &'static [i16],
    /// The topic has `spool.sync=background`.
    is_in_background: bool,
    /// The most bytes in the occasional large record, which takes another way to the disk.
    largest: usize,
    made: u64,
    acknowledged: Vec<Acknowledged>,
    /// The first so many have been found after a fault.
    found: usize,
}

impl Records {
    pub fn new(topic: Topic, acks: &'static [i16]) -> Self {
        Self {
            topic,
            acks,
            is_in_background: false,
            largest: 600_000,
            made: 0,
            acknowledged: Vec::new(),
            found: 0,
        }
    }

    pub fn in_background(topic: Topic) -> Self {
        Self { is_in_background: true, ..Self::new(topic, &[-1]) }
    }

    /// For a topic with small segments.
    pub fn small(self) -> Self {
        Self { largest: 10_000, ..self }
    }

    /// Takes out those from `first` on that the log lacks.
    fn take_missing(&mut self, entry: SocketAddr, first: usize) -> Vec<Acknowledged> {
        let (end, wanted) = (settle(entry, &self.topic), self.acknowledged.split_off(first));
        let (mut client, mut log) = (Client::connect(leader(entry, &self.topic)), Vec::new());
        let start = wanted.iter().map(|record| record.offset).min().unwrap_or(end);
        while start + (log.len() as i64) < end {
            let more = values(records(&client.fetch(&self.topic, 0, start + log.len() as i64)));
            assert!(!more.is_empty(), "{} cannot be read", self.topic.name);
            log.extend(more);
        }
        let is_there =
            |record: &Acknowledged| log.get((record.offset - start) as usize) == Some(&record.value);
        let (there, missing): (Vec<_>, _) = wanted.into_iter().partition(is_there);
        self.acknowledged.extend(there);
        self.found = self.acknowledged.len();
        missing
    }
}

impl Load for Records {
    fn step(&mut self, entry: SocketAddr) {
        self.made += 1;
        let mut random = Random(self.made);
        let largest = if random.below(100) == 0 { self.largest } else { 3000 };
        let (value, acks) =
            (noise(self.made, 8 + random.below(largest)), self.acks[self.made as usize % self.acks.len()]);
        let offset = write(entry, &self.topic, acks, &value);
        self.acknowledged.push(Acknowledged { offset, value, at: Instant::now(), is_synced: false });
        if acks == -1 {
            let unsynced = self.acknowledged.iter_mut().rev().take_while(|record| !record.is_synced);
            unsynced.for_each(|record| record.is_synced = true);
        }
    }

    fn lost(&mut self, entry: SocketAddr, cut: Option<Instant>) -> Loss {
        let missing = self.take_missing(entry, self.found);
        let may_go = |record: &&Acknowledged| {
            cut.is_some_and(|cut| {
                self.is_in_background || (!record.is_synced && cut < record.at + UNSYNCED_FOR)
            })
        };
        let allowed = missing.iter().filter(may_go).count();
        Loss { forbidden: missing.len() - allowed, allowed }
    }

    fn lost_later(&mut self, entry: SocketAddr) -> usize {
        if self.is_in_background { 0 } else { self.take_missing(entry, 0).len() }
    }
}

/// A group that reads each record as soon as it is written with `acks=1`, and commits the offset after it.
pub struct Reader {
    topic: Topic,
    /// Its commits have the leader epoch of what it read, as those of newer clients do.
    knows_epochs: bool,
    committed: i64,
}

impl Reader {
    pub fn new(topic: Topic, knows_epochs: bool) -> Self {
        Self { topic, knows_epochs, committed: 0 }
    }
}

impl Load for Reader {
    fn step(&mut self, entry: SocketAddr) {
        let offset = write(entry, &self.topic, 1, b"read");
        let request = fetch_request(&self.topic, &[(0, offset)]).with_max_wait_ms(10_000);
        let read = partitions(Client::connect(leader(entry, &self.topic)).call(&request, FETCH)).remove(0);
        let epoch = i32::from_be_bytes(records(&read)[12..16].try_into().unwrap());
        commit_offset(
            entry,
            &self.topic.name,
            &self.topic,
            offset + 1,
            if self.knows_epochs { epoch } else { -1 },
        );
        self.committed = offset + 1;
    }

    /// Counts the new records that the group would skip, and the old ones that it would read again. Those that it had
    /// read may be gone.
    fn lost(&mut self, entry: SocketAddr, _: Option<Instant>) -> Loss {
        // They reach beyond the commit before the group is back, so that no fetch would be out of range.
        let (batch, mut first_new) = (Batch::of(["new"; 2000]).encode(), 0);
        let code = persist(|| {
            let reply = Client::connect(leader(entry, &self.topic)).try_produce(&self.topic, 0, &batch);
            first_new = reply.base_offset;
            reply.error_code
        });
        let (fetch_code, found) = stable_commit(entry, &self.topic.name, &self.topic, true);
        assert_eq!((code, fetch_code), (0, 0));
        let (skipped, repeated) = (found - first_new, self.committed.min(first_new) - found.max(0));
        let allowed = (self.committed - first_new).max(0) as usize;
        self.committed = found;
        Loss { forbidden: skipped.max(repeated).max(0) as usize, allowed }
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

    fn lost(&mut self, entry: SocketAddr, _: Option<Instant>) -> Loss {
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
        Loss::forbidden(
            self.acknowledged.iter_mut().enumerate().map(is_lost).filter(|is_lost| *is_lost).count(),
        )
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

    fn lost(&mut self, entry: SocketAddr, _: Option<Instant>) -> Loss {
        let Self(topic, start) = self;
        settle(entry, topic);
        let found = Client::connect(leader(entry, topic)).offset(topic, 0, EARLIEST);
        Loss::forbidden((std::mem::replace(start, found) - found).max(0) as usize)
    }
}

/// Commits the offset after a record that it has just written with `acks=all`.
pub struct Offsets(pub Topic, pub i64);

impl Load for Offsets {
    fn step(&mut self, entry: SocketAddr) {
        let end = settle(entry, &self.0);
        commit_offset(entry, "g", &self.0, end, -1);
        self.1 = end;
    }

    fn lost(&mut self, entry: SocketAddr, _: Option<Instant>) -> Loss {
        let found = stable_commit(entry, "g", &self.0, true).1.max(0);
        Loss::forbidden((std::mem::replace(&mut self.1, found) - found).max(0) as usize)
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
    fn lost(&mut self, entry: SocketAddr, _: Option<Instant>) -> Loss {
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
        Loss::forbidden(
            missing.max(usize::from(found.iter().any(|all| *all != expected) || offset != (0, last))),
        )
    }
}
