//! The brokers' side of transactions: the production coordinator, gates and producer state on the simulated
//! replicas. The first partition holds the coordinator's records among its own.

mod apps;
mod verdicts;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use uuid::Uuid;

use super::replicas::Traffic;
use super::{Mistake, Outcome, PARTITIONS, TOPIC, World};
use crate::broker::coordinator::group::{Clock, Waiter};
use crate::broker::coordinator::transaction::{
    Answer, Around, Coordinator, Delivery, Effects, Enlistment, Gate, Order, Passage, Reply, Request,
};
use crate::broker::replica::{Admission, Producers};
use crate::cluster::membership::Millis;
use crate::cluster::metadata::PartitionId;
use crate::protocol::ErrorCode::{self, *};
use crate::protocol::batch::BatchHeader;
use crate::protocol::marker::{Aborted, Marker, Producer};
pub use apps::App;
pub use verdicts::Verdicts;

const COORDINATED: PartitionId = PARTITIONS[0];
const RETRY_MS: Millis = 150;

/// What a batch holds, if it is more than a number.
#[derive(Clone)]
pub enum Payload {
    Write(Write),
    Marker(Marker),
    State(Vec<(Vec<u8>, Option<Vec<u8>>)>),
}

#[derive(Clone, Debug)]
pub struct Write {
    id: Arc<str>,
    producer: Producer,
    sequence: i32,
    adds_partition: bool,
    /// Which of the applications' transactions it is part of.
    attempt: u64,
    value: u64,
}

#[derive(Clone, Debug)]
pub enum Ask {
    Coordinate(Request),
    Write(PartitionId, Write),
    /// With the transaction's number.
    Mark(PartitionId, Marker, i64),
}

/// The machine, the process and the errand that a reply is for.
type Sender = (usize, Uuid, u64);

#[derive(Clone)]
pub enum Letter {
    /// With the leader epoch that it is meant for.
    Ask(Sender, Ask, i32),
    Reply(u64, Reply),
}

#[derive(Clone, PartialEq)]
enum Purpose {
    App,
    /// Of the gate of this partition, about this producer id.
    Question(PartitionId, i64),
    /// Of the order with this id and number.
    Marker(Arc<str>, i64),
}

/// A request that is sent again and again until it has a final reply.
pub struct Errand {
    purpose: Purpose,
    ask: Ask,
    send_at: Millis,
    failing_since: Option<Millis>,
}

/// What a replica knows of transactions.
#[derive(Default)]
pub struct Ledger {
    producers: Producers,
    aborted: Vec<Aborted>,
    /// How far the verdicts have seen it.
    judged: i64,
    lead: Option<Lead>,
}

struct Lead {
    epoch: i32,
    gate: Gate<(Sender, Write)>,
    coordinator: Option<Coordinator>,
    /// Each leaves once the log is committed up to its offset. An order has no sender.
    replies: VecDeque<(i64, Option<Sender>, Reply)>,
    waiters: BTreeMap<u64, Sender>,
}

impl Payload {
    fn header(&self, base_offset: i64) -> Option<BatchHeader> {
        let (producer, base_sequence) = match self {
            Self::Write(write) => (write.producer, write.sequence),
            Self::Marker(marker) => (marker.producer, -1),
            Self::State(_) => return None,
        };
        let mut header =
            BatchHeader { base_offset, base_sequence, record_count: 1, ..BatchHeader::default() };
        header.set_transaction(producer, base_sequence < 0);
        Some(header)
    }
}

impl Ledger {
    /// Takes in the batch at `offset`.
    pub fn record(&mut self, offset: i64, payload: Option<&Payload>) {
        let marker = if let Some(Payload::Marker(marker)) = payload { Some(*marker) } else { None };
        let header = payload.and_then(|payload| payload.header(offset));
        self.aborted.extend(header.and_then(|header| self.producers.record(&header, marker, 0)));
    }

    /// Returns false if it has to be built from the log again.
    pub fn truncate(&mut self, end: i64) -> bool {
        self.judged = self.judged.min(end);
        self.aborted.retain(|aborted| aborted.marker_offset < end);
        self.producers.can_truncate(end) && (self.producers.truncate(end), true).1
    }

    pub fn stable_offset(&self, high_watermark: i64) -> i64 {
        self.producers.stable_offset(high_watermark)
    }
}

impl World {
    fn lead(&mut self, at: usize, id: PartitionId) -> Option<&mut Lead> {
        self.replica(at, id)?.0.ledger.lead.as_mut()
    }

    fn start_errand(&mut self, at: usize, purpose: Purpose, ask: Ask) {
        let number = self.new_id();
        self.machines[at]
            .process()
            .errands
            .insert(number, Errand { purpose, ask, send_at: 0, failing_since: None });
        self.run_errands(at);
    }

    pub(super) fn run_errands(&mut self, at: usize) {
        let (now, Some(process)) = (self.now, &mut self.machines[at].process) else { return };
        let mut letters = Vec::new();
        for (number, errand) in process.errands.iter_mut().filter(|(_, errand)| errand.send_at <= now) {
            errand.send_at = now + RETRY_MS;
            let partition =
                if let Ask::Write(id, _) | Ask::Mark(id, ..) = errand.ask { id } else { COORDINATED };
            if let Some(state) = process.hosted.0.partition(partition).filter(|state| state.leader >= 0) {
                let sender = (at, process.incarnation, *number);
                letters.push((state.leader, Letter::Ask(sender, errand.ask.clone(), state.leader_epoch)));
            }
        }
        letters
            .into_iter()
            .for_each(|(to, letter)| self.transmit(at, to as usize, &Traffic::Letter(letter.into())));
    }

    fn is_awaited(&self, (machine, incarnation, number): Sender) -> bool {
        let process = self.machines[machine].process.as_ref();
        process.is_some_and(|process| {
            process.incarnation == incarnation && process.errands.contains_key(&number)
        })
    }

    fn reply(&mut self, at: usize, sender: Sender, reply: Reply) {
        self.transmit(at, sender.0, &Traffic::Letter(Letter::Reply(sender.2, reply).into()));
    }

    /// Replies once all that the log has now is committed.
    fn reply_later(&mut self, at: usize, id: PartitionId, sender: Option<Sender>, reply: Reply) {
        let is_early = sender.is_none() && self.mistake == Some(Mistake::MarkBeforeTheDecisionIsCommitted);
        let (replica, log) = self.replica(at, id).expect("it leads");
        let (replies, end) =
            (&mut replica.ledger.lead.as_mut().expect("it leads").replies, log.batches.len());
        if is_early {
            replies.push_front((0, sender, reply))
        } else {
            replies.push_back((end as i64, sender, reply))
        }
    }

    pub(super) fn take_letter(&mut self, at: usize, letter: Letter) -> Outcome {
        let (sender, ask, leader_epoch) = match letter {
            Letter::Ask(sender, ask, leader_epoch) => (sender, ask, leader_epoch),
            Letter::Reply(number, reply) => return self.take_reply(at, number, reply),
        };
        let id = if let Ask::Write(id, _) | Ask::Mark(id, ..) = ask { id } else { COORDINATED };
        let Some((replica, _)) = self.replica(at, id).filter(|(replica, _)| replica.ledger.lead.is_some())
        else {
            return Ok(());
        };
        match ask {
            Ask::Mark(_, marker, number) => {
                let Ledger { producers, lead: Some(lead), .. } = &mut replica.ledger else { return Ok(()) };
                let is_due =
                    lead.gate.judge_marker(&marker, (Some(number), leader_epoch), &replica.state, producers);
                if is_due == Ok(true) {
                    self.append_payload(at, id, Payload::Marker(marker));
                }
                self.reply_later(at, id, Some(sender), is_due.map(|_| Answer::Done));
            }
            Ask::Write(_, write) if self.mistake == Some(Mistake::WriteUnvouched) => {
                self.write(at, id, sender, write)
            }
            Ask::Write(_, write) => {
                let producer = write.producer;
                let passage = self.lead(at, id).and_then(|lead| lead.gate.offer(producer, (sender, write)));
                passage.into_iter().for_each(|passage| self.take_passage(at, id, producer.id, passage));
            }
            // The older protocol cannot tell a late EndTxn from the next.
            Ask::Coordinate(Request::End { bumps: false, .. }) if !self.is_awaited(sender) => {}
            Ask::Coordinate(request) => {
                let waiter = self.new_id();
                self.lead(at, id).expect("it leads").waiters.insert(waiter, sender);
                self.coordinate(at, |coordinator, around, effects| {
                    coordinator.handle(request, Waiter(waiter), around, effects)
                });
            }
        }
        self.settle(at, id)
    }

    fn take_passage(
        &mut self,
        at: usize,
        id: PartitionId,
        producer_id: i64,
        passage: Passage<(Sender, Write)>,
    ) {
        match passage {
            Passage::Pass((sender, write)) => self.write(at, id, sender, write),
            Passage::Refuse((sender, _), code) => self.reply(at, sender, Err(code)),
            Passage::Ask => {
                let (_, write) =
                    self.lead(at, id).and_then(|lead| lead.gate.first_held(producer_id)).expect("held");
                let enlistment = Enlistment {
                    id: write.id.clone(),
                    producer: write.producer,
                    partitions: vec![("t".into(), id.1)],
                    verify_only: !write.adds_partition,
                };
                self.start_errand(
                    at,
                    Purpose::Question(id, producer_id),
                    Ask::Coordinate(Request::Enlist(enlistment)),
                );
            }
        }
    }

    fn write(&mut self, at: usize, id: PartitionId, sender: Sender, write: Write) {
        let starts_at_zero = write.adds_partition;
        let (payload, replica) = (Payload::Write(write), self.replica(at, id).expect("it leads").0);
        let admission = replica.ledger.producers.admit(&payload.header(0).expect("it is a producer's"));
        if starts_at_zero && admission == Ok(Admission::Midway) {
            return self.reply_later(at, id, Some(sender), Err(ErrorCode::OutOfOrderSequenceNumber));
        }
        if matches!(admission, Ok(Admission::New | Admission::Midway)) {
            self.append_payload(at, id, payload);
        }
        self.reply_later(at, id, Some(sender), admission.map(|_| Answer::Done).map_err(|error| error.code));
    }

    fn coordinate(&mut self, at: usize, act: impl FnOnce(&mut Coordinator, Around, &mut Effects)) {
        let (image, mut effects) = (self.machines[at].process().hosted.0.clone(), Effects::default());
        let around =
            Around { image: &image, now: Clock { steady_ms: self.now, wall_ms: self.now }, room: 1 << 20 };
        let Some(Lead { coordinator: Some(coordinator), .. }) = self.lead(at, COORDINATED) else { return };
        act(coordinator, around, &mut effects);
        if !effects.records.is_empty() {
            self.append_payload(at, COORDINATED, Payload::State(effects.records));
        }
        for (waiter, reply) in effects.replies {
            let sender = self.lead(at, COORDINATED).and_then(|lead| lead.waiters.remove(&waiter.0));
            self.reply_later(at, COORDINATED, sender, reply);
        }
    }

    fn take_reply(&mut self, at: usize, number: u64, reply: Reply) -> Outcome {
        let (now, errands) = (self.now, &mut self.machines[at].process().errands);
        // An errand goes again at its own pace, since no connection tells it of a loss.
        let is_final = |errand: &mut Errand| {
            let Err(code) = reply else { return true };
            let failing_for = now - *errand.failing_since.get_or_insert(now);
            match errand.purpose {
                Purpose::App => {
                    !matches!(code, ConcurrentTransactions | NotCoordinator | UnknownTopicOrPartition)
                }
                Purpose::Question(..) => Delivery::Question.pause_after(code, failing_for).is_none(),
                Purpose::Marker(..) => Delivery::Marker.pause_after(code, failing_for).is_none(),
            }
        };
        let Some((_, errand)) = errands.extract_if(number..=number, |_, errand| is_final(errand)).next()
        else {
            return Ok(());
        };
        let is_last = errands.values().all(|other| other.purpose != errand.purpose);
        match errand.purpose {
            Purpose::App => self.step_app(at, Some((errand.ask, reply)))?,
            Purpose::Question(id, producer_id) => self.vouched(at, id, producer_id, reply),
            Purpose::Marker(id, number) if is_last => self.marked(at, id, number),
            Purpose::Marker(..) => {}
        }
        PARTITIONS.into_iter().try_for_each(|id| self.settle(at, id))
    }

    fn vouched(&mut self, at: usize, id: PartitionId, producer_id: i64, reply: Reply) {
        let Some((replica, _)) = self.replica(at, id) else { return };
        let Ledger { producers, lead: Some(lead), .. } = &mut replica.ledger else { return };
        let voucher =
            reply.map(|answer| if let Answer::Voucher(voucher) = answer { voucher } else { unreachable!() });
        for passage in lead.gate.answered(producer_id, voucher, producers.coordinator_epoch(producer_id)) {
            self.take_passage(at, id, producer_id, passage);
        }
    }

    fn marked(&mut self, at: usize, id: Arc<str>, number: i64) {
        self.coordinate(at, |coordinator, around, effects| {
            coordinator.handle(Request::Marked { id, number }, Waiter(u64::MAX), around, effects)
        });
    }

    fn take_order(&mut self, at: usize, Order { id, number, marker, partitions }: Order) {
        if partitions.is_empty() {
            self.marked(at, id.clone(), number);
        }
        for index in partitions.into_values().flatten() {
            self.start_errand(
                at,
                Purpose::Marker(id.clone(), number),
                Ask::Mark((TOPIC, index), marker, number),
            );
        }
    }

    /// Gives a new leader its gate and its coordinator, and takes them from an old one.
    fn take_role(&mut self, at: usize, id: PartitionId) -> Outcome {
        let machine = &mut self.machines[at];
        let (Some(process), Some(log)) = (&mut machine.process, machine.disk.logs.get(&id)) else {
            return Ok(());
        };
        let Some(replica) = process.replicas.get_mut(&id) else { return Ok(()) };
        let epoch = replica.state.is_leader().then(|| replica.state.leader_epoch());
        if replica.ledger.lead.as_ref().map(|lead| lead.epoch) == epoch {
            return Ok(());
        }
        replica.ledger.lead = None;
        process.errands.retain(|_, errand| match errand.purpose {
            Purpose::App => true,
            Purpose::Question(asker, _) => asker != id,
            Purpose::Marker(..) => id != COORDINATED,
        });
        let Some(epoch) = epoch else { return Ok(()) };
        let mut coordinator =
            (id == COORDINATED).then(|| Coordinator::new(machine.settings.transactions, epoch));
        if let Some(coordinator) = &mut coordinator {
            let stored = log.batches.iter().flat_map(|batch| match self.payloads.get(&batch.value) {
                Some(Payload::State(records)) => &records[..],
                _ => &[],
            });
            for (key, value) in [apps::worn_id()].iter().chain(stored) {
                coordinator.replay(key, value.as_deref()).map_err(|why| why.to_string())?;
            }
        }
        let (gate, replies, waiters) = Default::default();
        replica.ledger.lead = Some(Lead { epoch, gate, coordinator, replies, waiters });
        if id == COORDINATED {
            self.coordinate(at, |coordinator, around, effects| coordinator.resume(around, effects));
        }
        Ok(())
    }

    /// What follows any change of a replica.
    pub(super) fn settle_transactions(&mut self, at: usize, id: PartitionId) -> Outcome {
        self.take_role(at, id)?;
        if id == COORDINATED {
            self.coordinate(at, |coordinator, around, effects| _ = coordinator.advance(around, effects));
        }
        while let Some((replica, _)) = self.replica(at, id)
            && let (watermark, Some(lead)) = (replica.state.high_watermark(), &mut replica.ledger.lead)
            && let Some((_, sender, reply)) = lead.replies.pop_front_if(|(end, ..)| *end <= watermark)
        {
            match (sender, reply) {
                (Some(sender), reply) => self.reply(at, sender, reply),
                (None, Ok(Answer::Order(order))) => self.take_order(at, *order),
                (None, _) => {}
            }
        }
        self.judge(at, id)
    }
}

fn is_fencing(code: ErrorCode) -> bool {
    matches!(code, ProducerFenced | InvalidProducerEpoch | InvalidProducerIdMapping)
}
