//! Takes a gate's question to the transaction's coordinator, and a coordinator's markers to their partitions.
//!
//! Either goes to the leader of a partition: by message if that is this broker, and else over a line. A marker is
//! tried until it is written, and a question for a moment. There is a question for each held write at most, and
//! an order for each transactional id.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::Marking;
use super::letters::{Letter, MarkerProof, Receipt};
use super::lines::Lines;
use crate::broker::catalog::partition_of;
use crate::broker::coordinator::transaction::{Delivery, Enlistment, Order, Request};
use crate::broker::ids::PartitionKey;
use crate::broker::peer::Dialled;
use crate::broker::reply::{Answer, ReplyTo};
use crate::broker::shard::{Call, Command, Message, Recipient, Shard};
use crate::cluster::controller::TRANSACTIONS_TOPIC;
use crate::cluster::metadata::{NO_LEADER, PartitionState};
use crate::io::{Poller, Readiness};
use crate::protocol::ErrorCode;

struct Parcel {
    letter: Letter,
    /// The partition of the gate or of the coordinator.
    sender: PartitionKey,
    failing_since: Option<i64>,
}

#[derive(Default)]
pub struct Courier {
    parcels: BTreeMap<u64, Parcel>,
    parcels_made: u64,
    /// Those to send, each from its time on.
    due: BTreeSet<(i64, u64)>,
    /// For each order, how many of its markers are not written yet.
    orders: BTreeMap<(Arc<str>, i64), usize>,
    /// Orders without a marker to wait for.
    finished: Vec<(PartitionKey, Arc<str>, i64)>,
    lines: Lines,
}

impl Courier {
    fn take(&mut self, sender: PartitionKey, letter: Letter) {
        self.parcels_made += 1;
        self.parcels.insert(self.parcels_made, Parcel { letter, sender, failing_since: None });
        self.due.insert((0, self.parcels_made));
    }

    pub(super) fn take_question(&mut self, gate: PartitionKey, enlistment: Enlistment) {
        self.take(gate, Letter::Question(enlistment));
    }

    pub fn take_order(&mut self, coordinator: PartitionKey, Order { id, number, marker, partitions }: Order) {
        let count = partitions.values().map(BTreeSet::len).sum();
        if count == 0 {
            return self.finished.push((coordinator, id, number));
        }
        self.orders.insert((id.clone(), number), count);
        for (topic, indexes) in partitions {
            let (topic, proof) = (Arc::<str>::from(topic), MarkerProof { number, leader_epoch: -1 });
            for index in indexes {
                self.take(
                    coordinator,
                    Letter::Marker { id: id.clone(), marker, proof, topic: topic.clone(), index },
                );
            }
        }
    }

    /// For a gate or a coordinator that has closed.
    pub fn drop_all_of(&mut self, sender: PartitionKey) {
        for (_, parcel) in self.parcels.extract_if(.., |_, parcel| parcel.sender == sender) {
            if let Letter::Marker { id, proof, .. } = parcel.letter {
                self.orders.remove(&(id, proof.number));
            }
        }
    }

    /// The leaders may have changed, so nothing waits any longer for the old ones.
    pub fn hurry(&mut self) {
        self.due = std::mem::take(&mut self.due).into_iter().map(|(_, number)| (0, number)).collect();
    }

    pub fn note_readiness(&mut self, line: u64, ready: Readiness) {
        self.lines.note_readiness(line, ready);
    }

    pub fn has_work(&self) -> bool {
        self.due.first().is_some_and(|(at, _)| *at == 0) || !self.finished.is_empty() || self.lines.has_work()
    }

    pub fn next_wake(&self) -> Option<i64> {
        self.due.first().map(|(at, _)| *at).into_iter().chain(self.lines.next_wake()).min()
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.due.is_empty() && self.finished.is_empty() && self.lines.is_empty()
    }
}

impl Shard {
    /// Takes in the replies of other brokers.
    pub(in crate::broker::shard) fn collect_receipts(&mut self) {
        let (now, image) = (self.services.steady_ms(), self.services.catalog.image.clone());
        for (number, receipt) in self.services.courier.lines.receive(&image, now) {
            self.take_receipt(number, receipt);
        }
        for (key, id, number) in std::mem::take(&mut self.services.courier.finished) {
            self.transactions.handle(
                key,
                Call { request: Request::Marked { id, number }, reply_to: None },
                &mut self.services,
            );
        }
    }

    /// Sends the parcels that are due.
    pub(in crate::broker::shard) fn send_parcels(&mut self, poller: &Poller) {
        let now = self.services.steady_ms();
        while let Some(&(_, number)) = self.services.courier.due.first().filter(|(at, _)| *at <= now) {
            self.services.courier.due.pop_first();
            if let Some(receipt) = self.dispatch(number) {
                self.take_receipt(number, receipt);
            }
        }
        let services = &mut self.services;
        let Courier { lines, parcels, .. } = &mut services.courier;
        let (letter, mut unresolved) =
            (|number| parcels.get(&number).map(|parcel| &parcel.letter), Vec::new());
        let failed = lines.send(letter, &services.catalog.image, now, poller, |line, address| {
            let dialled = Dialled::at_once(address, &services.guard);
            unresolved.extend(dialled.is_none().then(|| (line, address.host_and_port())));
            dialled
        });
        for (line, name) in unresolved {
            services.resolve(name, services.courier.lines.has_failed, move |found| {
                Command::LineResolved(line, found)
            });
        }
        failed.into_iter().for_each(|number| self.take_receipt(number, Err(ErrorCode::NetworkException)));
    }

    pub(in crate::broker::shard) fn line_resolved(
        &mut self,
        dial: u64,
        found: std::io::Result<Dialled>,
        poller: &Poller,
    ) {
        self.services.courier.lines.resolved(dial, found, poller);
    }

    /// Returns the outcome, if it is known at once.
    fn dispatch(&mut self, number: u64) -> Option<Receipt> {
        let (services, unavailable) = (&mut self.services, Some(Err(ErrorCode::CoordinatorNotAvailable)));
        let (catalog, Parcel { letter, sender, .. }) =
            (&services.catalog, services.courier.parcels.get_mut(&number)?);
        let (topic, index) = match &*letter {
            Letter::Marker { topic, index, .. } => (catalog.image.topic(topic), *index),
            Letter::Question(enlistment) => match catalog.image.topic(TRANSACTIONS_TOPIC) {
                Some(topic) => (Some(topic), partition_of(&enlistment.id, topic.partitions.len())),
                None => return unavailable,
            },
        };
        // The coordinator knew of the partition when it joined the transaction, so it has been deleted.
        let Some((topic, &PartitionState { leader, leader_epoch, .. })) =
            topic.and_then(|topic| Some((topic, topic.partition(index)?)))
        else {
            return Some(Ok(None));
        };
        if let Letter::Marker { marker, proof, .. } = letter {
            proof.leader_epoch = leader_epoch;
            // The coordinator may have gone on to a later epoch since its order.
            if let Some(own) = self.replicas.get(sender).filter(|own| own.replication.is_leader()) {
                marker.coordinator_epoch = own.replication.leader_epoch();
            }
        }
        if leader != services.settings.node_id && leader != NO_LEADER {
            services.courier.lines.queue(leader, letter.kind(), number);
            return None;
        }
        let target = catalog
            .by_id(topic.id)
            .and_then(|local| local.target(index))
            .ok()
            .filter(|_| leader != NO_LEADER);
        let Some(target) = target else { return unavailable };
        let reply_to = ReplyTo::MarkerChannel { shard: services.id, request: number };
        let command = match letter {
            Letter::Marker { marker, proof, .. } => Command::Mark(
                target.key,
                Box::new(Marking { reply_to, marker: *marker, proof: Some(*proof), bumps_epoch: false }),
            ),
            Letter::Question(enlistment) => Command::Transaction(
                target.key,
                Box::new(Call {
                    request: Request::Enlist(enlistment.clone()),
                    reply_to: Some(Recipient::Partition(reply_to)),
                }),
            ),
        };
        services.outbox().send(target.owner, Message::Command(command));
        None
    }

    pub fn answer_marker_channel(&mut self, request: u64, answer: Answer) {
        let receipt = match answer {
            Answer::Verified(voucher) => voucher.map(Some),
            Answer::Appended(outcome) => outcome.map(|_| None).map_err(|error| error.code),
            _ => unreachable!("a courier only asks and marks"),
        };
        self.take_receipt(request, receipt);
    }

    fn take_receipt(&mut self, number: u64, receipt: Receipt) {
        let (now, courier) = (self.services.steady_ms(), &mut self.services.courier);
        let Some(parcel) = courier.parcels.get_mut(&number) else { return };
        let failing_for = now - *parcel.failing_since.get_or_insert(now);
        let delivery =
            if let Letter::Question(_) = parcel.letter { Delivery::Question } else { Delivery::Marker };
        if let Some(pause) = receipt.err().and_then(|code| delivery.pause_after(code, failing_for)) {
            if let (Letter::Marker { topic, index, .. }, Err(code)) = (&parcel.letter, receipt)
                && failing_for >= 30_000
            {
                tracing::warn!(target: "spool::repeated", "cannot write a transaction's marker to {topic}-{index}: {code}; trying again");
            }
            courier.due.insert((now + pause, number));
            return;
        }
        let Parcel { letter, sender, .. } = courier.parcels.remove(&number).expect("it was just found");
        match letter {
            Letter::Question(enlistment) => self.vouched(
                sender,
                enlistment.producer.id,
                receipt.and_then(|voucher| voucher.ok_or(ErrorCode::CoordinatorNotAvailable)),
            ),
            Letter::Marker { id, proof, .. } => {
                let order = (id, proof.number);
                let Some(left) = courier.orders.get_mut(&order) else { return };
                *left -= 1;
                if *left == 0 {
                    courier.orders.remove(&order);
                    let request = Request::Marked { id: order.0, number: order.1 };
                    self.transactions.handle(sender, Call { request, reply_to: None }, &mut self.services);
                }
            }
        }
    }
}
