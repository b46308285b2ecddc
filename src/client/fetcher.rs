//! Reads partitions of one topic from their leaders.
//!
//! Each leader has a connection of its own with one fetch in flight, so a quiet leader does not hold
//! back a busy one, and the caller is never kept waiting for a long poll. A partition that cannot be read
//! blocks no other. Fetches name the topic by id, so a new topic of the same name is never read.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use rustix::event::PollFlags;

use super::{
    Client, Connection, Error, Fetched, Isolation, Need, Needing, SHORT_WAIT, TICK, Topic, check, leaderless,
    poll, topic_name,
};
use crate::security::Operation;

const MAX_WAIT_MS: i32 = 500;
const MAX_BYTES: i32 = 16 << 20;
const PARTITION_MAX_BYTES: i32 = 1 << 20;
const METADATA_MAX_AGE: Duration = Duration::from_secs(5);

pub struct Fetcher {
    topic: Topic,
    isolation: Isolation,
    refresh_at: Instant,
    /// The next offset of each partition that is being read.
    positions: BTreeMap<i32, i64>,
    /// The partitions to be read whose first offset is not known yet.
    unplaced: BTreeSet<i32>,
    /// The partitions whose last fetch failed, and since when they have been failing.
    failing: BTreeMap<i32, Instant>,
    last_failure: Option<Error>,
    /// The failing partitions that the user has been told of.
    told: BTreeSet<i32>,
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
            unplaced: BTreeSet::new(),
            last_failure: None,
            told: BTreeSet::new(),
            links: HashMap::new(),
            rounds: 0,
        }
    }

    /// The topic, as of a few seconds ago at most.
    pub fn topic(&self) -> &Topic {
        &self.topic
    }

    pub fn is_idle(&self) -> bool {
        self.positions.is_empty() && self.unplaced.is_empty()
    }

    /// Whether a fetch has gone unanswered for longer than a broker holds one.
    pub fn is_overdue(&self) -> bool {
        self.links.values().any(|link| !link.asked.is_empty() && link.sent.elapsed() > SHORT_WAIT)
    }

    /// Whether a quota holds back some partition.
    pub fn is_throttled(&self) -> bool {
        self.links.values().any(|link| link.connection.is_throttled())
    }

    /// Adds partitions whose first offsets [`Self::locate`] is to find.
    pub fn add(&mut self, partitions: impl IntoIterator<Item = i32>) {
        self.unplaced.extend(partitions);
    }

    /// Runs `look_up` once for the added partitions of each leader, and returns what it found. Those for
    /// which it fails wait for a later call.
    pub fn locate<T>(
        &mut self,
        client: &mut Client,
        mut look_up: impl FnMut(&mut Client, &[i32]) -> Result<T, Error>,
    ) -> Result<Vec<T>, Error> {
        let mut by_leader = self.topic.by_leader(self.unplaced.iter().copied());
        if by_leader.remove(&None).is_some() {
            self.refresh_at = self.refresh_at.min(Instant::now() + TICK);
        }
        let (mut groups, mut found) = (Vec::from_iter(by_leader.into_values()), Vec::new());
        while let Some(group) = groups.pop() {
            match look_up(client, &group) {
                Ok(offsets) => {
                    found.push(offsets);
                    for partition in &group {
                        self.unplaced.remove(partition);
                        self.failing.remove(partition);
                    }
                }
                // A refusal may be for one partition alone.
                Err(error) if error.code().is_some() && group.len() > 1 => {
                    groups.extend(group.into_iter().map(|partition| vec![partition]));
                }
                Err(error) => self.fail(client, group, error)?,
            }
        }
        Ok(found)
    }

    /// Starts reading `partition`, or moves on in it. Only this changes a position.
    pub fn seek(&mut self, partition: i32, offset: i64) {
        self.positions.insert(partition, offset);
    }

    /// Stops reading the partitions that are not `wanted`.
    pub fn retain(&mut self, wanted: impl Fn(i32) -> bool) {
        self.positions.retain(|&partition, _| wanted(partition));
        self.unplaced.retain(|&partition| wanted(partition));
        self.failing.retain(|&partition, _| wanted(partition));
    }

    /// What cannot be read at present, if anything, and the latest reason.
    pub fn failure(&self) -> Option<String> {
        let error = self.last_failure.as_ref().filter(|_| !self.failing.is_empty())?;
        let partitions = Vec::from_iter(self.failing.keys().map(i32::to_string)).join(",");
        let noun = if self.failing.len() == 1 { "partition" } else { "partitions" };
        Some(format!("{noun} {partitions} of topic {} could not be read: {error}", self.topic.name))
    }

    /// Waits up to a [`TICK`] for replies. A transient error is returned only once every partition has been
    /// failing for the client's retry timeout.
    pub fn poll(&mut self, client: &mut Client) -> Result<Vec<Fetched>, Error> {
        let has_unnoticed = self.without_leader().any(|partition| !self.failing.contains_key(&partition));
        if has_unnoticed || Instant::now() >= self.refresh_at {
            self.refresh(client)?;
        }
        self.tell_of_failures(client);
        self.send(client)?;
        let waiting = || self.links.iter().filter(|(_, link)| !link.asked.is_empty());
        let sockets: Vec<_> = waiting().map(|(_, link)| link.connection.as_fd()).collect();
        // Each reply is read to its end, so TLS has no buffered bytes that `poll` would miss.
        let due: Vec<(String, bool)> = waiting()
            .zip(poll(&sockets, PollFlags::IN, TICK))
            .filter(|((_, link), events)| !events.is_empty() || link.sent.elapsed() > client.timeout)
            .map(|((address, _), events)| (address.clone(), !events.is_empty()))
            .collect();
        let mut fetched = Vec::new();
        for (address, has_answered) in due {
            let mut link = self.links.remove(&address).expect("it was listed above");
            let mut asked = std::mem::take(&mut link.asked);
            // The caller may have changed a position, or dropped a partition, since the fetch was sent.
            asked.retain(|partition, offset| self.positions.get(partition) == Some(offset));
            let reply = if has_answered {
                link.connection.receive::<FetchRequest>()
            } else {
                Err(link.connection.timed_out())
            };
            let action = || format!("read topic {}", self.topic.name);
            match reply.and_then(|reply| check(reply.error_code, None, action).map(|()| reply)) {
                Ok(reply) => {
                    link.connection.throttle(reply.throttle_time_ms);
                    self.links.insert(address, link);
                    for data in reply.responses.into_iter().flat_map(|topic| topic.partitions) {
                        if let Some(offset) = asked.remove(&data.partition_index) {
                            fetched.extend(self.accept(client, offset, data)?);
                        }
                    }
                }
                // A broker also closes a connection whose SASL session has expired, so try a new one first.
                Err(Error::Io { .. }) if has_answered && link.connection.has_served() => {}
                Err(error) => self.fail(client, asked.into_keys(), error)?,
            }
        }
        Ok(fetched)
    }

    fn wanted(&self) -> impl Iterator<Item = i32> {
        self.positions.keys().chain(&self.unplaced).copied()
    }

    fn without_leader(&self) -> impl Iterator<Item = i32> {
        self.wanted().filter(|&partition| self.topic.leader_of(partition).is_none())
    }

    fn tell_of_failures(&mut self, client: &Client) {
        self.told.retain(|partition| self.failing.contains_key(partition));
        let is_untold = |(partition, since): (_, &Instant)| {
            since.elapsed() > SHORT_WAIT && !self.told.contains(partition)
        };
        if self.failing.iter().any(is_untold)
            && let Some(failure) = self.failure()
        {
            self.told.extend(self.failing.keys());
            client.waits.tell(&format!("still trying, but {failure}"));
        }
    }

    fn refresh(&mut self, client: &mut Client) -> Result<(), Error> {
        self.refresh_at = Instant::now() + METADATA_MAX_AGE;
        if self.failing.values().any(|since| since.elapsed() > SHORT_WAIT) {
            client.ask_another();
        }
        let outcome = client.same_topic(&self.topic).map(|topic| self.topic = topic);
        // Drop the connections to brokers that lead none of the partitions, since one may be frozen.
        let leads =
            |address: &String| self.topic.indexes().any(|index| self.topic.leader_of(index) == Some(address));
        self.links.retain(|address, _| leads(address));
        let lost: Vec<i32> = self.without_leader().collect();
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
        let by_leader = self.topic.by_leader(self.positions.keys().copied()).into_iter();
        for (leader, led) in Vec::from_iter(by_leader.map(|(leader, led)| (leader.map(str::to_owned), led))) {
            let Some(leader) = leader else {
                self.refresh_at = self.refresh_at.min(Instant::now() + TICK);
                continue;
            };
            let is_free = |link: &Link| link.asked.is_empty() && !link.connection.is_throttled();
            if self.links.get(&leader).is_none_or(is_free)
                && let Err(error) = self.ask(client, &leader, &led)
            {
                self.links.remove(&leader);
                self.fail(client, led, error)?;
            }
        }
        Ok(())
    }

    fn ask(&mut self, client: &Client, leader: &str, led: &[i32]) -> Result<(), Error> {
        let positions =
            BTreeMap::from_iter(led.iter().map(|partition| (*partition, self.positions[partition])));
        let partitions = positions.iter().map(|(&partition, &offset)| {
            FetchPartition::default()
                .with_partition(partition)
                .with_fetch_offset(offset)
                .with_partition_max_bytes(PARTITION_MAX_BYTES)
        });
        let mut partitions: Vec<_> = partitions.collect();
        // Only the first partition with data may exceed the byte limits, so each has to be first in turn.
        self.rounds += 1;
        partitions.rotate_left(self.rounds % positions.len());
        let topic = FetchTopic::default()
            .with_topic(topic_name(&self.topic.name))
            .with_topic_id(self.topic.uuid)
            .with_partitions(partitions);
        let request = FetchRequest::default()
            .with_max_wait_ms(MAX_WAIT_MS)
            .with_min_bytes(1)
            .with_max_bytes(MAX_BYTES)
            .with_isolation_level(self.isolation as i8)
            .with_topics(vec![topic]);
        let link = match self.links.entry(leader.to_owned()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let connection = Connection::open(leader, &client.profile, client.timeout, &client.waits)?;
                entry.insert(Link { connection, asked: BTreeMap::new(), sent: Instant::now() })
            }
        };
        (link.asked, link.sent) = (positions, Instant::now());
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
        let needs = [Need::Topic(Operation::Read, &self.topic.name)];
        if !is_out_of_range && let Err(error) = check(data.error_code, None, action).needing(&needs) {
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

    /// Stops fetching `partitions` until fresh metadata names their leaders.
    fn fail(
        &mut self,
        client: &Client,
        partitions: impl IntoIterator<Item = i32>,
        error: Error,
    ) -> Result<(), Error> {
        for partition in partitions {
            self.failing.entry(partition).or_insert_with(Instant::now);
            if let Some(described) = self.topic.partitions.get_mut(partition as usize) {
                described.leader_address = None;
            }
        }
        let is_given_up = |partition| {
            self.failing.get(&partition).is_some_and(|since| since.elapsed() > client.retry_timeout)
        };
        if !error.is_transient() || (!self.is_idle() && self.wanted().all(is_given_up)) {
            return Err(error);
        }
        self.last_failure = Some(error);
        Ok(())
    }
}
