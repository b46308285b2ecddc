//! Takes a coordinator's markers to their partitions, and a partition's verifications to their coordinator.
//!
//! Either goes to the leader of a partition: as a command if that is this broker, and else over a connection. A marker
//! is retried until it is written, and a verification for a second. There is at most one verification for each held
//! write, and one set of markers for each transactional id.

mod connections;
mod request;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

pub use request::{Api, MarkerTag, TRANSACTION_TAG, encode_verified};

use super::context::{Context, Event};
use super::state_machine::Markers;
use super::transaction::{self, AddPartitions};
use super::{Call, Command, MarkerWrite, Recipient};
use crate::broker::catalog::partition_of;
use crate::broker::ids::PartitionKey;
use crate::broker::peer::Dialled;
use crate::broker::reply::{Answer, ReplyTo};
use crate::cluster::controller::TRANSACTIONS_TOPIC;
use crate::cluster::metadata::{NO_LEADER, PartitionState};
use crate::io::{Poller, Readiness};
use crate::protocol::ErrorCode;
use connections::Connections;
use request::{Outcome, Request};

/// A marker that has been failing for this long is logged.
const WARN_AFTER_MS: i64 = 30_000;

struct Pending {
    request: Request,
    /// The partition that holds the write, or that stores the coordinator.
    sender: PartitionKey,
    failing_since: Option<i64>,
}

#[derive(Default)]
pub struct MarkerChannel {
    pending: BTreeMap<u64, Pending>,
    requests_made: u64,
    /// The requests to send, each from its time on.
    due: BTreeSet<(i64, u64)>,
    /// By transactional id and number, how many markers are not written yet.
    unwritten: BTreeMap<(Arc<str>, i64), usize>,
    connections: Connections,
}

impl MarkerChannel {
    fn add(&mut self, sender: PartitionKey, request: Request) {
        self.requests_made += 1;
        self.pending.insert(self.requests_made, Pending { request, sender, failing_since: None });
        self.due.insert((0, self.requests_made));
    }

    /// It ends in an [`Event::Verified`].
    pub fn verify(&mut self, sender: PartitionKey, request: AddPartitions) {
        assert_eq!(request.partitions.len(), 1, "a partition asks only about itself");
        self.add(sender, Request::Verify(request));
    }

    /// It ends in an [`Event::MarkersWritten`].
    pub fn write_markers(&mut self, sender: PartitionKey, markers: Markers, cx: &mut Context) {
        let Markers { id, number, marker, partitions } = markers;
        let count = partitions.values().map(BTreeSet::len).sum();
        if count == 0 {
            return cx.emit(Event::MarkersWritten(sender, id, number));
        }
        self.unwritten.insert((id.clone(), number), count);
        for (topic, indexes) in partitions {
            let (topic, tag) = (Arc::<str>::from(topic), MarkerTag { number, leader_epoch: -1 });
            for index in indexes {
                let request = Request::Marker { id: id.clone(), marker, tag, topic: topic.clone(), index };
                self.add(sender, request);
            }
        }
    }

    /// Forgets the requests of one kind from a partition that has stopped leading, or whose coordinator has closed.
    pub fn cancel(&mut self, sender: PartitionKey, api: Api) {
        let is_stale = |pending: &Pending| pending.sender == sender && pending.request.api() == api;
        for (_, pending) in self.pending.extract_if(.., |_, pending| is_stale(pending)) {
            if let Request::Marker { id, tag, .. } = pending.request {
                self.unwritten.remove(&(id, tag.number));
            }
        }
    }

    /// Ends every backoff, since the leaders may have changed.
    pub fn retry_now(&mut self) {
        self.due = std::mem::take(&mut self.due).into_iter().map(|(_, number)| (0, number)).collect();
    }

    pub fn note_readiness(&mut self, connection: u64, ready: Readiness) {
        self.connections.note_readiness(connection, ready);
    }

    pub fn resolved(&mut self, connection: u64, found: io::Result<Dialled>, poller: &Poller) {
        self.connections.resolved(connection, found, poller);
    }

    pub fn has_work(&self) -> bool {
        self.due.first().is_some_and(|(at, _)| *at == 0) || self.connections.has_work()
    }

    pub fn next_wake(&self) -> Option<i64> {
        self.due.first().map(|(at, _)| *at).into_iter().chain(self.connections.next_wake()).min()
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.due.is_empty() && self.connections.is_empty()
    }

    /// Takes in the replies of other brokers.
    pub fn receive(&mut self, cx: &mut Context) {
        for (number, outcome) in self.connections.receive(&cx.catalog().image, cx.now().steady_ms) {
            self.handle_outcome(number, outcome, cx);
        }
    }

    /// Sends the requests that are due.
    pub fn send(&mut self, poller: &Poller, cx: &mut Context) {
        while let Some(&(_, number)) = self.due.first().filter(|(at, _)| *at <= cx.now().steady_ms) {
            self.due.pop_first();
            if let Some(outcome) = self.dispatch(number, cx) {
                self.handle_outcome(number, outcome, cx);
            }
        }
        let request = |number| self.pending.get(&number).map(|pending| &pending.request);
        for number in self.connections.send(request, poller, cx) {
            self.handle_outcome(number, Err(ErrorCode::NetworkException), cx);
        }
    }

    /// Returns the outcome, if it is known at once.
    fn dispatch(&mut self, number: u64, cx: &mut Context) -> Option<Outcome> {
        let (catalog, unavailable) = (cx.catalog(), Some(Err(ErrorCode::CoordinatorNotAvailable)));
        let Pending { request, sender, .. } = self.pending.get_mut(&number)?;
        let (topic, index) = match &*request {
            Request::Marker { topic, index, .. } => (catalog.image.topic(topic), *index),
            Request::Verify(request) => match catalog.image.topic(TRANSACTIONS_TOPIC) {
                Some(topic) => (Some(topic), partition_of(&request.id, topic.partitions.len())),
                None => return unavailable,
            },
        };
        // The coordinator knew of the partition when it joined the transaction, so it has been deleted.
        let Some((topic, &PartitionState { leader, leader_epoch, .. })) =
            topic.and_then(|topic| Some((topic, topic.partition(index)?)))
        else {
            return Some(Ok(None));
        };
        if let Request::Marker { marker, tag, .. } = request {
            tag.leader_epoch = leader_epoch;
            // The coordinator may have gone on to a later epoch since it decided.
            if let Some(own) = cx.leader(*sender) {
                marker.coordinator_epoch = own.replication().leader_epoch();
            }
        }
        if leader == NO_LEADER {
            return unavailable;
        }
        if leader != cx.settings().node_id {
            self.connections.queue(leader, request.api(), number);
            return None;
        }
        let Ok(target) = catalog.by_id(topic.id).and_then(|local| local.target(index)) else {
            return unavailable;
        };
        let reply_to = ReplyTo::MarkerChannel { shard: cx.shard_id(), request: number };
        let command = match request {
            Request::Marker { marker, tag, .. } => {
                let write = MarkerWrite { reply_to, marker: *marker, tag: Some(*tag), bumps_epoch: false };
                Command::Marker(target.key, Box::new(write))
            }
            Request::Verify(request) => {
                let request = transaction::Request::AddPartitions(request.clone());
                let recipient = Some(Recipient::Answer(reply_to, None));
                Call::<transaction::Coordinator> { request, recipient }.into_command(target.key)
            }
        };
        cx.send(target.owner, command);
        None
    }

    /// Takes in an answer from a shard of this broker.
    pub fn handle_answer(&mut self, number: u64, answer: Answer, cx: &mut Context) {
        let outcome = match answer {
            Answer::Verified(outcome) => outcome.map(Some),
            Answer::Appended(outcome) => outcome.map(|_| None).map_err(|error| error.code),
            _ => unreachable!("the marker channel sends only verifications and markers"),
        };
        self.handle_outcome(number, outcome, cx);
    }

    fn handle_outcome(&mut self, number: u64, outcome: Outcome, cx: &mut Context) {
        let Some(pending) = self.pending.get_mut(&number) else { return };
        let now = cx.now().steady_ms;
        let failing_for = now - *pending.failing_since.get_or_insert(now);
        if let Err(code) = outcome
            && let Some(backoff) = pending.request.api().backoff_ms(code, failing_for)
        {
            if let (Request::Marker { topic, index, .. }, WARN_AFTER_MS..) = (&pending.request, failing_for) {
                tracing::warn!(target: "spool::repeated", "cannot write a transaction's marker to {topic}-{index}: {code}; trying again");
            }
            self.due.insert((now + backoff, number));
            return;
        }
        let Pending { request, sender, .. } = self.pending.remove(&number).expect("it was just found");
        match request {
            Request::Verify(request) => {
                let outcome = outcome.and_then(|verified| verified.ok_or(ErrorCode::CoordinatorNotAvailable));
                cx.emit(Event::Verified(sender, request.producer.id, outcome));
            }
            Request::Marker { id, tag, .. } => {
                let transaction = (id, tag.number);
                let Some(left) = self.unwritten.get_mut(&transaction) else { return };
                *left -= 1;
                if *left == 0 {
                    self.unwritten.remove(&transaction);
                    cx.emit(Event::MarkersWritten(sender, transaction.0, transaction.1));
                }
            }
        }
    }
}
