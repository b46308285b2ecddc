//! The loop of `spool consume`.
//!
//! One thread fetches, writes and keeps the group's heartbeat, and no step waits for long. Only what the
//! sink has written out is ever committed, so a record may be printed twice but is never passed over.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::format::Format;
use super::sink::Sink;
use super::{Error, Result, fail, warn};
use crate::client::{Client, Fetched, Fetcher, Isolation, LogEnd, Member, Need, Needing, Position};
use crate::security::Operation;

const COMMIT_INTERVAL: Duration = Duration::from_secs(1);
/// How much is formatted ahead of the output, besides the rest of a batch.
const AHEAD_BYTES: usize = 256 << 10;
/// How long a stop waits for the reader to take the rest of a record.
const LAST_WRITE: Duration = Duration::from_secs(1);

pub struct Plan {
    pub topic: String,
    pub partition: Option<i32>,
    pub start: Position,
    pub isolation: Isolation,
    pub max_messages: u64,
    pub idle_timeout: Option<Duration>,
    pub exit_at_end: bool,
    pub format: Format,
}

struct Reading<'a> {
    plan: &'a Plan,
    client: Client,
    member: Option<Member>,
    fetcher: Fetcher,
    backlog: VecDeque<Fetched>,
    sink: Sink,
    scratch: Vec<u8>,
    /// How many partitions the topic had at the start, and how many it is known to have now.
    first_count: i32,
    count: i32,
    /// Where each partition stops, under `exit_at_end`.
    ends: BTreeMap<i32, i64>,
    /// How many more records may be queued.
    remaining: u64,
    /// When a record last came, or was last waiting to be written or for a quota.
    busy: Instant,
    committed: BTreeMap<i32, i64>,
    last_commit: Instant,
}

pub fn read(mut client: Client, member: Option<Member>, plan: &Plan) -> Result {
    let topic = client
        .retry(|client| client.topic(&plan.topic))
        .needing(&[Need::Topic(Operation::Read, &plan.topic)])?;
    plan.partition.map_or(Ok(()), |partition| topic.require(partition))?;
    let partitions: Vec<i32> = plan.partition.map_or_else(|| topic.indexes().collect(), |only| vec![only]);
    let count = topic.indexes().end;
    let mut reading = Reading {
        first_count: count,
        count,
        plan,
        client,
        member,
        fetcher: Fetcher::new(topic, plan.isolation),
        backlog: VecDeque::new(),
        sink: Sink::new(),
        scratch: Vec::new(),
        ends: BTreeMap::new(),
        remaining: plan.max_messages,
        busy: Instant::now(),
        committed: BTreeMap::new(),
        last_commit: Instant::now(),
    };
    if reading.member.is_none() {
        reading.begin(partitions)?;
    }
    let outcome = reading.run();
    match (outcome, reading.finish()) {
        (Ok(()) | Err(Error::Closed), finished) => finished,
        (Err(failure), Err(also)) if also.to_string() != failure.to_string() => {
            warn(&also.to_string());
            Err(failure)
        }
        (failure, _) => failure,
    }
}

impl Reading<'_> {
    fn run(&mut self) -> Result {
        // The records before a damaged batch are written out before it is reported.
        let mut damage = None;
        while !self.client.is_stopping() {
            self.keep_membership()?;
            if !self.sink.is_drained() {
                self.sink.write()?;
                self.busy = Instant::now();
            } else if let Some(damage) = damage {
                return Err(damage);
            } else if self.remaining == 0 || (self.plan.exit_at_end && self.fetcher.is_idle()) {
                break;
            } else if !self.backlog.is_empty() {
                damage = self.format_backlog().err();
            } else if !self.fetch()? {
                break;
            }
        }
        // A partition that could not be read may have had records, so that is a failure.
        match self.fetcher.failure() {
            Some(failure) if self.remaining > 0 => fail!("{failure}"),
            _ => Ok(()),
        }
    }

    /// It returns `false` once nothing has come for the idle timeout.
    fn fetch(&mut self) -> Result<bool> {
        self.sink.write()?;
        self.backlog = self.fetcher.poll(&mut self.client)?.into();
        if self.member.is_none() && self.plan.partition.is_none() && !self.plan.exit_at_end {
            let count = self.fetcher.topic().indexes().end.max(self.count);
            self.fetcher.add(std::mem::replace(&mut self.count, count)..count);
        }
        self.place()?;
        if self.fetcher.is_throttled() {
            self.busy = Instant::now();
        }
        let is_quiet = self.backlog.is_empty()
            && self.plan.idle_timeout.is_some_and(|timeout| self.busy.elapsed() >= timeout);
        // While a fetch is overdue, it is not known whether the log has no new records or the broker hangs.
        Ok(!is_quiet || (self.fetcher.is_overdue() && self.fetcher.failure().is_none()))
    }

    fn format_backlog(&mut self) -> Result {
        while self.sink.pending_bytes() < AHEAD_BYTES
            && self.remaining > 0
            && let Some(fetched) = self.backlog.front_mut()
        {
            let (partition, offset) = (fetched.partition, fetched.offset);
            if fetched.is_out_of_range {
                self.backlog.pop_front();
                return self.recover(partition, offset);
            }
            let end = self.ends.get(&partition).copied().unwrap_or(i64::MAX);
            let has_read = fetched.read_batch(&mut self.scratch, |record| {
                if self.remaining > 0 && record.offset < end {
                    self.remaining -= 1;
                    let write =
                        |out: &mut _| self.plan.format.write(out, &self.plan.topic, partition, &record);
                    self.sink.push(partition, record.offset.saturating_add(1), write);
                }
            })?;
            let reached = fetched.offset.min(end);
            if self.remaining > 0 {
                // Markers and gaps count as read, or a group's lag would never come down to zero.
                self.sink.push(partition, reached, |_| ());
            }
            if !has_read || reached == end {
                self.backlog.pop_front();
                self.seek(partition, reached);
            }
        }
        Ok(())
    }

    fn seek(&mut self, partition: i32, offset: i64) {
        if self.ends.get(&partition).is_some_and(|end| offset >= *end) {
            self.fetcher.retain(|other| other != partition);
        } else {
            self.fetcher.seek(partition, offset);
        }
    }

    fn begin(&mut self, partitions: impl IntoIterator<Item = i32>) -> Result {
        self.ends.clear();
        self.fetcher.add(partitions);
        self.busy = Instant::now();
        self.place()
    }

    /// Starts on the added partitions that can be reached: at the group's offsets, or else as planned.
    fn place(&mut self) -> Result {
        let (plan, committed) = (self.plan, &self.committed);
        // Without a group, a partition that was added during the read is read from its start.
        let first_new = if self.member.is_none() { self.first_count } else { i32::MAX };
        let found = self.fetcher.locate(&mut self.client, |client, partitions| {
            let (old, new): (Vec<i32>, Vec<i32>) = (partitions.iter())
                .filter(|partition| !committed.contains_key(partition))
                .partition(|partition| **partition < first_new);
            let mut look_up = |some: &[i32], at| client.offsets_at(&plan.topic, some, at, plan.isolation);
            let mut offsets = look_up(&old, plan.start)?;
            offsets.extend(look_up(&new, Position::End(LogEnd::Earliest))?);
            offsets.extend(committed.iter().filter(|(partition, _)| partitions.contains(partition)));
            let ending = if plan.exit_at_end { partitions } else { &[] };
            Ok((offsets, look_up(ending, Position::End(LogEnd::Latest))?))
        })?;
        for (offsets, ends) in found {
            self.ends.extend(ends);
            for (partition, offset) in offsets {
                self.sink.positions.insert(partition, offset);
                match self.ends.get(&partition) {
                    // Only the broker can tell whether an offset past the end is out of range.
                    Some(end) if offset > *end => self.fetcher.seek(partition, offset),
                    _ => self.seek(partition, offset),
                }
            }
            self.busy = Instant::now();
        }
        Ok(())
    }

    fn resolve(&mut self, partition: i32, at: Position) -> Result<i64> {
        let Plan { topic, isolation, .. } = self.plan;
        Ok(self.client.retry(|client| client.offsets_at(topic, &[partition], at, *isolation))?[&partition])
    }

    /// The log does not hold `offset`: retention has overtaken it, or the log was truncated.
    fn recover(&mut self, partition: i32, offset: i64) -> Result {
        let name = format!("{}-{partition}", self.plan.topic);
        let first = self.resolve(partition, Position::End(LogEnd::Earliest))?;
        let resumed = match self.plan.start {
            _ if offset < first => first,
            Position::Offset(_) => {
                let end = self.resolve(partition, Position::End(LogEnd::Latest))?;
                fail!("{name} has no offset {offset}; it runs from {first} to {end}")
            }
            start => self.resolve(partition, start)?,
        };
        warn(&format!("{name} has no offset {offset}; going on from {resumed}"));
        self.sink.push(partition, resumed, |_| ());
        self.seek(partition, resumed);
        Ok(())
    }

    fn keep_membership(&mut self) -> Result {
        let Some(member) = &mut self.member else { return Ok(()) };
        if member.must_join(&mut self.client)? {
            return self.rejoin();
        }
        if self.last_commit.elapsed() >= COMMIT_INTERVAL {
            self.last_commit = Instant::now();
            // The next heartbeat or commit deals with a coordinator that has moved.
            match member.commit(&mut self.client, self.fetcher.topic(), &unsaved(&self.sink, &self.committed))
            {
                Ok(true) => self.committed.extend(&self.sink.positions),
                Err(error) if !error.is_transient() => return Err(error.into()),
                _ => {}
            }
        }
        Ok(())
    }

    fn rejoin(&mut self) -> Result {
        self.remaining = self.remaining.saturating_add(self.sink.discard());
        self.backlog.clear();
        self.fetcher.retain(|_| false);
        if !self.commit()? {
            warn("the group went on without this member, so its last records will be read again");
        }
        self.sink.forget_positions();
        let member = self.member.as_mut().expect("only a member joins");
        let Some(partitions) = member.join(&mut self.client)? else { return Ok(()) };
        let mut committed =
            self.client.retry(|client| client.committed(member.group(), Isolation::Committed))?;
        self.committed = committed.remove(&self.plan.topic).unwrap_or_default();
        self.begin(partitions)
    }

    /// It returns `false` if the group refuses this member's offsets.
    fn commit(&mut self) -> Result<bool> {
        let Some(member) = &mut self.member else { return Ok(true) };
        let offsets = unsaved(&self.sink, &self.committed);
        match self.client.retry(|client| member.commit(client, self.fetcher.topic(), &offsets)) {
            Err(error) if error.is_transient() => {
                fail!("gave up the last commit, so the last records will be read again: {error}")
            }
            outcome => Ok(outcome?),
        }
    }

    fn finish(&mut self) -> Result {
        self.sink.discard();
        let start = Instant::now();
        while !self.sink.is_drained() && start.elapsed() < LAST_WRITE && self.sink.write().is_ok() {}
        let committed = self.commit();
        if let Some(Err(error)) = self.member.as_mut().map(|member| member.leave(&mut self.client)) {
            warn(&format!("gave up leaving the group, which will wait out the session timeout: {error}"));
        }
        if !committed? {
            fail!("the group went on without this member, so its last records are not committed");
        }
        Ok(())
    }
}

/// The positions that have moved since they were committed.
fn unsaved(sink: &Sink, committed: &BTreeMap<i32, i64>) -> BTreeMap<i32, i64> {
    let moved = sink.positions.iter().filter(|(partition, offset)| committed.get(partition) != Some(offset));
    moved.map(|(&partition, &offset)| (partition, offset)).collect()
}
