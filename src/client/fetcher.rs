//! Reads partitions of one topic from their leaders.
//!
//! Each leader has a connection of its own with one fetch in flight, so a quiet leader does not hold
//! back a busy one, and the caller is never kept waiting for a long poll.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use rustix::event::PollFlags;

use super::{Client, Connection, Error, Isolation, TICK, Topic, check, leaderless, poll, topic_name};
use crate::protocol::batch::{self, BatchHeader};
use crate::protocol::contents::{self, StoredRecord};

const MAX_WAIT_MS: i32 = 500;
const MAX_BYTES: i32 = 16 << 20;
const PARTITION_MAX_BYTES: i32 = 1 << 20;
const METADATA_MAX_AGE: Duration = Duration::from_secs(5);
/// The type in the key of a control record that ends an aborted transaction.
const ABORT_MARKER: [u8; 2] = [0, 0];

pub struct Fetcher {
    topic: Topic,
    isolation: Isolation,
    refresh_at: Instant,
    /// The next offset of each partition that is being read.
    positions: BTreeMap<i32, i64>,
    /// The partitions whose last fetch failed, and since when they have been failing.
    failing: BTreeMap<i32, Instant>,
    last_failure: Option<Error>,
    links: HashMap<String, Link>,
    rounds: usize,
}

struct Link {
    connection: Connection,
    /// The positions in the fetch that is in flight; empty if there is none.
    asked: BTreeMap<i32, i64>,
    sent: Instant,
}

impl Fetcher {
    pub fn new(topic: Topic, isolation: Isolation) -> Self {
        Self {
            topic,
            isolation,
            refresh_at: Instant::now() + METADATA_MAX_AGE,
            positions: BTreeMap::new(),
            failing: BTreeMap::new(),
            last_failure: None,
            links: HashMap::new(),
            rounds: 0,
        }
    }

    /// The topic, as of a few seconds ago at most.
    pub fn topic(&self) -> &Topic {
        &self.topic
    }

    pub fn is_idle(&self) -> bool {
        self.positions.is_empty()
    }

    /// Starts reading `partition`, or moves on in it. Only this changes a position.
    pub fn seek(&mut self, partition: i32, offset: i64) {
        self.positions.insert(partition, offset);
    }

    /// Stops reading the partitions that are not `wanted`.
    pub fn retain(&mut self, wanted: impl Fn(i32) -> bool) {
        self.positions.retain(|&partition, _| wanted(partition));
        self.failing.retain(|&partition, _| wanted(partition));
    }

    /// The latest error, if some partition cannot be read at present.
    pub fn take_failure(&mut self) -> Option<Error> {
        self.last_failure.take().filter(|_| !self.failing.is_empty())
    }

    /// Waits up to a [`TICK`] for replies. A transient error is returned only once a partition has been
    /// failing for the client's patience.
    pub fn poll(&mut self, client: &mut Client) -> Result<Vec<Fetched>, Error> {
        if Instant::now() >= self.refresh_at {
            self.refresh(client)?;
        }
        self.send(client)?;
        let waiting = || self.links.iter().filter(|(_, link)| !link.asked.is_empty());
        let sockets: Vec<_> = waiting().map(|(_, link)| link.connection.as_fd()).collect();
        let due: Vec<(String, bool)> = waiting()
            .zip(poll(&sockets, PollFlags::IN, TICK))
            .filter(|((_, link), events)| !events.is_empty() || link.sent.elapsed() > client.timeout)
            .map(|((address, _), events)| (address.clone(), !events.is_empty()))
            .collect();
        let mut fetched = Vec::new();
        for (address, has_answered) in due {
            let mut link = self.links.remove(&address).expect("it was listed above");
            let mut asked = std::mem::take(&mut link.asked);
            // The caller may have moved on or let go since the fetch was sent.
            asked.retain(|partition, offset| self.positions.get(partition) == Some(offset));
            let reply = if has_answered {
                link.connection.receive::<FetchRequest>()
            } else {
                Err(link.connection.timed_out())
            };
            let action = || format!("read topic {}", self.topic.name);
            match reply.and_then(|reply| check(reply.error_code, None, action).map(|()| reply)) {
                Ok(reply) => {
                    self.links.insert(address, link);
                    for data in reply.responses.into_iter().flat_map(|topic| topic.partitions) {
                        if let Some(offset) = asked.remove(&data.partition_index) {
                            fetched.extend(self.accept(client, offset, data)?);
                        }
                    }
                }
                Err(error) => self.fail(client, asked.into_keys(), error)?,
            }
        }
        Ok(fetched)
    }

    fn refresh(&mut self, client: &mut Client) -> Result<(), Error> {
        self.refresh_at = Instant::now() + METADATA_MAX_AGE;
        let outcome = client.topic(&self.topic.name).map(|topic| self.topic = topic);
        let lost: Vec<i32> = self
            .positions
            .keys()
            .copied()
            .filter(|&partition| self.topic.leader_of(partition).is_none())
            .collect();
        match (outcome, lost.first()) {
            (Err(error), _) => self.fail(client, lost, error),
            (Ok(()), Some(first)) => {
                let error = leaderless(format!("read {}-{first}", self.topic.name));
                self.fail(client, lost, error)
            }
            (Ok(()), None) => Ok(()),
        }
    }

    fn send(&mut self, client: &Client) -> Result<(), Error> {
        let mut by_leader: HashMap<String, BTreeMap<i32, i64>> = HashMap::new();
        for (&partition, &offset) in &self.positions {
            match self.topic.leader_of(partition) {
                Some(leader) => {
                    by_leader.entry(leader.to_owned()).or_default().insert(partition, offset);
                }
                None => self.refresh_at = self.refresh_at.min(Instant::now() + TICK),
            }
        }
        for (leader, positions) in by_leader {
            if self.links.get(&leader).is_none_or(|link| link.asked.is_empty())
                && let Err(error) = self.ask(client, &leader, &positions)
            {
                self.links.remove(&leader);
                self.fail(client, positions.into_keys(), error)?;
            }
        }
        Ok(())
    }

    fn ask(&mut self, client: &Client, leader: &str, positions: &BTreeMap<i32, i64>) -> Result<(), Error> {
        let partitions = positions.iter().map(|(&partition, &offset)| {
            FetchPartition::default()
                .with_partition(partition)
                .with_fetch_offset(offset)
                .with_partition_max_bytes(PARTITION_MAX_BYTES)
        });
        let mut partitions: Vec<_> = partitions.collect();
        // Only the first partition with data may exceed the limits, so each has to be first in turn.
        self.rounds += 1;
        partitions.rotate_left(self.rounds % positions.len());
        let topic =
            FetchTopic::default().with_topic(topic_name(&self.topic.name)).with_partitions(partitions);
        let request = FetchRequest::default()
            .with_max_wait_ms(MAX_WAIT_MS)
            .with_min_bytes(1)
            .with_max_bytes(MAX_BYTES)
            .with_isolation_level(self.isolation as i8)
            .with_topics(vec![topic]);
        let link = match self.links.entry(leader.to_owned()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let connection = Connection::open(leader, client.timeout)?;
                entry.insert(Link { connection, asked: BTreeMap::new(), sent: Instant::now() })
            }
        };
        (link.asked, link.sent) = (positions.clone(), Instant::now());
        link.connection.send(&request)
    }

    fn accept(
        &mut self,
        client: &Client,
        offset: i64,
        data: PartitionData,
    ) -> Result<Option<Fetched>, Error> {
        let partition = data.partition_index;
        let is_out_of_range = data.error_code == ResponseError::OffsetOutOfRange.code();
        let action = || format!("read {}-{partition} at offset {offset}", self.topic.name);
        if !is_out_of_range && let Err(error) = check(data.error_code, None, action) {
            return self.fail(client, [partition], error).map(|()| None);
        }
        self.failing.remove(&partition);
        let aborted =
            data.aborted_transactions.iter().flatten().filter(|_| self.isolation == Isolation::Committed);
        let mut aborted: Vec<_> =
            aborted.map(|aborted| (aborted.first_offset, aborted.producer_id.0)).collect();
        aborted.sort_unstable_by(|a, b| b.cmp(a));
        let batches = data.records.unwrap_or_default();
        let fetched =
            Fetched { partition, offset, is_out_of_range, batches, aborted, aborting: HashSet::new() };
        Ok(Some(fetched).filter(|fetched| is_out_of_range || !fetched.batches.is_empty()))
    }

    /// Lets `partitions` rest until fresh metadata names their leaders.
    fn fail(
        &mut self,
        client: &Client,
        partitions: impl IntoIterator<Item = i32>,
        error: Error,
    ) -> Result<(), Error> {
        let mut is_final = !error.is_transient();
        for partition in partitions {
            is_final |=
                self.failing.entry(partition).or_insert_with(Instant::now).elapsed() > client.patience;
            if let Some(described) = self.topic.partitions.get_mut(partition as usize) {
                described.leader_address = None;
            }
        }
        if is_final {
            return Err(error);
        }
        self.last_failure = Some(error);
        Ok(())
    }
}

/// What one fetch brought for one partition.
pub struct Fetched {
    pub partition: i32,
    /// Everything before this offset has been read.
    pub offset: i64,
    /// The log does not hold `offset`, and there are no batches.
    pub is_out_of_range: bool,
    batches: Bytes,
    /// The first offset and the producer of each aborted transaction still ahead, the nearest last.
    aborted: Vec<(i64, i64)>,
    /// The producers that are inside an aborted transaction.
    aborting: HashSet<i64>,
}

impl Fetched {
    /// Passes the next batch's records to `visit`, less those before `offset`, control records and
    /// aborted ones. It returns `false` if no whole batch is left.
    pub fn read_batch(
        &mut self,
        scratch: &mut Vec<u8>,
        mut visit: impl FnMut(StoredRecord),
    ) -> Result<bool, Error> {
        let (partition, from) = (self.partition, self.offset);
        let damaged =
            |why: String| Error::Data(format!("partition {partition} is damaged at offset {from}: {why}"));
        let Some(next) = batch::batches(&self.batches).next() else { return Ok(false) };
        let (header, _) = next.map_err(|error| damaged(error.to_string()))?;
        let bytes = self.batches.split_to(header.size);
        if !batch::crc_matches(&header, &bytes) {
            return Err(damaged("the batch's CRC does not match".into()));
        }
        let is_aborted = self.is_aborted(&header);
        contents::visit(&header, &bytes, scratch, |record| {
            if header.is_control() {
                if record.key.and_then(|key| key.get(2..4)) == Some(&ABORT_MARKER) {
                    self.aborting.remove(&header.producer_id);
                }
            } else if !is_aborted && record.offset >= from {
                visit(record);
            }
        })
        .map_err(|error| damaged(error.to_string()))?;
        // Compaction keeps a batch's last offset, even when that record is gone.
        self.offset = from.max(header.next_offset());
        Ok(true)
    }

    fn is_aborted(&mut self, header: &BatchHeader) -> bool {
        while let Some((_, producer)) = self.aborted.pop_if(|(first, _)| *first <= header.last_offset()) {
            self.aborting.insert(producer);
        }
        header.is_transactional() && self.aborting.contains(&header.producer_id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::batch::HEADER_LEN;
    use crate::protocol::compression::Codec;
    use crate::protocol::records::BatchBuilder;

    const TRANSACTIONAL: i16 = 0x10;
    const CONTROL: i16 = 0x30;
    const DELETE_HORIZON: i16 = 0x40;

    fn batch(offsets: std::ops::Range<i64>, attributes: i16, keys: &[&[u8]]) -> Vec<u8> {
        let (mut builder, mut bytes) = (BatchBuilder::default(), Vec::new());
        keys.iter().for_each(|key| builder.push(5, Some(key), None));
        let mut header = builder.finish(Codec::None, &mut bytes).unwrap();
        (header.base_offset, header.last_offset_delta) =
            (offsets.start, (offsets.end - offsets.start - 1) as i32);
        (header.attributes, header.producer_id) = (attributes, 7);
        header.crc = header.checksum(&bytes[HEADER_LEN..]);
        [&header.encode(), &bytes[HEADER_LEN..]].concat()
    }

    #[test]
    fn gaps_markers_and_aborted_records_are_passed_over() {
        let log = [
            batch(0..4, DELETE_HORIZON, &[b"early", b"kept"]),
            batch(10..12, Codec::Gzip as i16, &[]),
            batch(12..13, TRANSACTIONAL, &[b"aborted"]),
            batch(13..14, CONTROL, &[&[0, 0, 0, 0]]),
            batch(14..15, TRANSACTIONAL, &[b"committed"]),
            batch(15..16, CONTROL, &[&[0, 0, 0, 1]]),
            batch(16..17, 0, &[b"cut short"])[..HEADER_LEN + 2].to_vec(),
        ];
        let (batches, aborted, aborting) = (log.concat().into(), vec![(12, 7)], HashSet::new());
        let mut fetched =
            Fetched { partition: 0, offset: 1, is_out_of_range: false, batches, aborted, aborting };
        let mut seen = Vec::new();
        let mut note = |record: StoredRecord| seen.push((record.offset, record.key.unwrap().to_vec()));
        while fetched.read_batch(&mut Vec::new(), &mut note).unwrap() {}
        assert_eq!(seen, [(1, b"kept".to_vec()), (14, b"committed".to_vec())]);
        assert_eq!(fetched.offset, 16);
    }
}
