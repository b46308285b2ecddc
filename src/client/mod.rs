//! A small, blocking Kafka client: topics, settings, groups, users and the cluster, a producer, a fetcher and a group member.
//!
//! A [`Client`] keeps one connection to each broker that it has needed, and drops a connection that
//! fails, so the next call starts afresh. Each of its calls is one attempt: the caller knows how long
//! it can wait, [`Error::is_transient`] tells it whether waiting can help, and [`Client::retry`] waits.

mod acls;
pub mod assignor;
mod cluster;
mod configs;
mod connection;
mod error;
mod extension;
mod fetched;
mod fetcher;
mod groups;
mod member;
mod needs;
mod offsets;
mod producer;
mod profile;
mod replicas;
mod topics;
mod users;
mod waits;

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::thread;
use std::time::{Duration, Instant};

use indexmap::IndexSet;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{BrokerId, MetadataRequest, MetadataResponse, TopicName};
use kafka_protocol::protocol::{Request, StrBytes};
use rustix::event::{PollFd, PollFlags, Timespec};

pub use acls::{AclFilter, Matching};
pub use cluster::{Cluster, Quorum, QuorumMember};
pub use configs::{Resource, Setting};
pub use connection::{Connection, connect, secure};
pub use error::Error;
use error::{check, check_reply, leaderless, unanswered};
pub use extension::Unfinished;
pub use fetched::Fetched;
pub use fetcher::Fetcher;
pub use groups::{Group, GroupMember, Offsets};
pub use member::{Member, Timing};
pub use needs::{Need, Needing};
pub use offsets::{Isolation, LogEnd, Position};
pub use producer::{NewRecord, Producer};
pub use profile::{Profile, PropertyMap, read_properties};
pub use replicas::{Election, Move, Moves, TopicPartition};
pub use topics::{Health, NewTopic, Partition, Topic};
pub use users::{Iterations, QuotaFilter, mechanism_name};
use waits::{SHORT_WAIT, Waits};

use crate::config::join_host_port as host_port;

/// How long a wait may go without a look at the clock and the stop flag.
pub const TICK: Duration = Duration::from_millis(100);
/// However short the caller's timeout, a busy broker gets this long to answer.
pub const LEAST_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Client {
    bootstrap: Vec<String>,
    profile: Arc<Profile>,
    /// The broker that gave the latest metadata. It is asked again for as long as it answers, because another
    /// may not have heard of a change that this one has shown.
    preferred: Option<String>,
    /// The addresses whose last use failed without an answer, the latest last.
    silent: IndexSet<String>,
    /// The brokers in the latest metadata. They are asked too, in case the bootstrap servers are gone.
    brokers: Vec<(BrokerId, String)>,
    connections: HashMap<String, Connection>,
    /// The address of each group's coordinator, until a call to it fails.
    coordinators: HashMap<String, String>,
    /// For one connection attempt, or one reply.
    timeout: Duration,
    /// How long retries go on.
    retry_timeout: Duration,
    waits: Arc<Waits>,
}

impl Client {
    /// Takes `host:port` addresses, and connects when first used.
    pub fn new(bootstrap: Vec<String>, profile: Arc<Profile>, timeout: Duration) -> Self {
        assert!(!bootstrap.is_empty(), "a client needs a bootstrap server");
        Self {
            bootstrap,
            profile,
            preferred: None,
            silent: IndexSet::new(),
            brokers: Vec::new(),
            connections: HashMap::new(),
            coordinators: HashMap::new(),
            timeout,
            retry_timeout: timeout,
            waits: Arc::default(),
        }
    }

    /// Sets how long retries go on. No single reply is waited for much longer than that.
    pub fn set_retry_timeout(&mut self, retry_timeout: Duration) {
        (self.retry_timeout, self.timeout) =
            (retry_timeout, self.timeout.min(retry_timeout.max(LEAST_TIMEOUT)));
    }

    /// `notice` is told, once for each outage, why the client is waiting.
    pub fn with_notices(self, notice: fn(&str)) -> Self {
        self.waits.notice.get_or_init(|| notice);
        self
    }

    /// Once it is set, all waiting ends within a few seconds.
    pub fn stop_flag(&self) -> Arc<AtomicBool> {
        Arc::clone(&self.waits.stop)
    }

    pub fn is_stopping(&self) -> bool {
        self.waits.stopping_for().is_some()
    }

    /// Repeats `call` while an election or a restart explains its errors. Until some broker has
    /// answered, a failure more likely means a wrong address, and is returned at once.
    pub fn retry<T>(&mut self, mut call: impl FnMut(&mut Self) -> Result<T, Error>) -> Result<T, Error> {
        let (start, mut first_failure, mut pause) = (Instant::now(), None, Duration::from_millis(10));
        let mut has_told = false;
        loop {
            let error = match call(self) {
                Err(error) if error.is_transient() && !self.brokers.is_empty() => error,
                outcome => return outcome,
            };
            if self.waits.are_over()
                || first_failure.get_or_insert_with(Instant::now).elapsed() >= self.retry_timeout
            {
                return Err(error);
            }
            if start.elapsed() >= SHORT_WAIT {
                if !self.is_stopping() && !std::mem::replace(&mut has_told, true) {
                    self.waits.tell(&format!("retrying for up to {:?}: {error}", self.retry_timeout));
                }
                self.ask_another();
            }
            thread::sleep(pause);
            pause = (pause * 2).min(2 * TICK);
        }
    }

    /// As [`Self::retry`], but the retry timeout starts now, and also ends the wait for a reply.
    fn retry_in_time<T>(&mut self, call: impl FnMut(&mut Self) -> Result<T, Error>) -> Result<T, Error> {
        self.within(self.retry_timeout, |client| client.retry(call))
    }

    fn within<T>(&mut self, limit: Duration, call: impl FnOnce(&mut Self) -> T) -> T {
        let (outer, own) = (self.waits.set_deadline(None), Instant::now() + limit);
        self.waits.set_deadline(Some(outer.map_or(own, |outer| outer.min(own))));
        let outcome = call(self);
        self.waits.set_deadline(outer);
        outcome
    }

    /// Runs an optional call. In a cluster, a broker that does not answer delays it by a few seconds at most.
    pub fn briefly<T>(&mut self, call: impl FnOnce(&mut Self) -> T) -> T {
        if self.brokers.len() > 1 { self.within(LEAST_TIMEOUT, call) } else { call(self) }
    }

    /// Waits for as long as a quota keeps some broker from reading this client's requests, or until a stop.
    fn wait_for_throttles(&self) {
        while self.connections.values().any(Connection::is_throttled) && !self.is_stopping() {
            thread::sleep(TICK / 10);
        }
    }

    /// Whether the last use of `address` failed without an answer.
    pub fn is_silent(&self, address: &str) -> bool {
        self.silent.contains(address)
    }

    /// Runs `call` on the connection to `address`, and forgets that connection if the call fails
    /// for any reason but the broker's refusal.
    pub fn with_broker<T>(
        &mut self,
        address: &str,
        call: impl FnOnce(&mut Connection) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let connection = match self.connections.entry(address.to_owned()) {
            Entry::Occupied(entry) => Ok(entry.into_mut()),
            Entry::Vacant(entry) => Connection::open(address, &self.profile, self.timeout, &self.waits)
                .map(|new| entry.insert(new)),
        };
        let outcome = connection.and_then(call);
        self.silent.shift_remove(address);
        if outcome.as_ref().is_err_and(|error| error.code().is_none()) {
            self.connections.remove(address);
            self.silent.insert(address.to_owned());
        }
        outcome
    }

    /// Has the next Metadata request go to another broker, since one that is cut off has stale metadata.
    fn ask_another(&mut self) {
        let addresses = || self.live_addresses();
        let after = addresses().skip_while(|address| Some(*address) != self.preferred.as_ref()).skip(1);
        let next = after.chain(addresses()).find(|address| !self.is_silent(address)).cloned();
        self.preferred = next;
    }

    /// Describes the cluster and `topics`, from the first broker that answers. It creates no topic.
    pub fn metadata(&mut self, topics: &[&str]) -> Result<MetadataResponse, Error> {
        self.ask_metadata(Some(topics), false)
    }

    /// The ids of the live brokers, in order.
    pub fn broker_ids(&mut self) -> Result<Vec<i32>, Error> {
        let mut ids: Vec<i32> = self.metadata(&[])?.brokers.iter().map(|node| node.node_id.0).collect();
        ids.sort_unstable();
        Ok(ids)
    }

    /// The addresses of the live brokers, as of the latest metadata.
    pub fn live_addresses(&self) -> impl Iterator<Item = &String> {
        self.brokers.iter().map(|(_, address)| address)
    }

    /// `None` asks for every topic.
    fn ask_metadata(&mut self, topics: Option<&[&str]>, create: bool) -> Result<MetadataResponse, Error> {
        let named = |name: &&str| MetadataRequestTopic::default().with_name(Some(topic_name(name)));
        let request = MetadataRequest::default()
            .with_topics(topics.map(|names| names.iter().map(named).collect()))
            .with_allow_auto_topic_creation(create);
        let known = self.live_addresses();
        let mut candidates: IndexSet<String> =
            self.preferred.iter().chain(&self.bootstrap).chain(known).cloned().collect();
        candidates.sort_by_key(|address| self.silent.get_index_of(address));
        // Of several brokers, each first gets a short timeout, in case it is frozen, and only then the whole one.
        let mut attempts =
            VecDeque::from_iter(candidates.iter().map(|address| (address, candidates.len() > 1)));
        let mut failure = None;
        while let Some((address, is_brief)) = attempts.pop_front() {
            let ask = |client: &mut Self| client.call(address, &request);
            match if is_brief { self.within(LEAST_TIMEOUT, ask) } else { ask(self) } {
                Ok(reply) => {
                    let brokers = reply.brokers.iter();
                    self.brokers =
                        brokers.map(|node| (node.node_id, host_port(&node.host, node.port))).collect();
                    self.preferred = Some(address.clone());
                    return Ok(reply);
                }
                Err(error) if self.waits.are_over() || matches!(error, Error::Rejected { .. }) => {
                    return Err(error);
                }
                Err(error) => {
                    if is_brief && error.is_timeout() {
                        attempts.push_back((address, false));
                    }
                    failure = Some(error);
                }
            }
        }
        Err(failure.expect("there is a bootstrap server"))
    }

    fn call<R: Request>(&mut self, address: &str, request: &R) -> Result<R::Response, Error> {
        self.with_broker(address, |broker| broker.call(request))
    }

    fn call_controller<R: Request>(&mut self, request: &R) -> Result<R::Response, Error> {
        let controller = self.controller()?;
        self.call(&controller, request)
    }

    fn controller(&mut self) -> Result<String, Error> {
        let id = self.metadata(&[])?.controller_id;
        self.address_of(id).ok_or(Error::refused("find the controller", ResponseError::NotController, None))
    }

    fn address_of(&self, id: BrokerId) -> Option<String> {
        self.brokers.iter().find(|(known, _)| *known == id).map(|(_, address)| address.clone())
    }

    fn timeout_ms(&self) -> i32 {
        i32::try_from(self.timeout.as_millis()).unwrap_or(i32::MAX)
    }
}

/// Waits up to `timeout` for any of `files` to be ready for `interest`, and returns the events of each.
/// A signal ends the wait early.
pub fn poll(files: &[BorrowedFd], interest: PollFlags, timeout: Duration) -> Vec<PollFlags> {
    let mut polled: Vec<PollFd> = files.iter().map(|file| PollFd::new(file, interest)).collect();
    // A failure leaves every file without events, and each caller asks again.
    let _ = rustix::event::poll(&mut polled, Timespec::try_from(timeout).ok().as_ref());
    polled.iter().map(PollFd::revents).collect()
}

fn text(text: &str) -> StrBytes {
    text.to_owned().into()
}

fn topic_name(name: &str) -> TopicName {
    TopicName(text(name))
}

fn ids(brokers: &[BrokerId]) -> Vec<i32> {
    brokers.iter().map(|id| id.0).collect()
}
