//! The two kinds of coordinator, as a seat sees them.

#![expect(private_interfaces, reason = "the trait is public only as a bound of `Call`")]

use super::Recipient;
use crate::broker::coordinator::group::{self, Caller, Effects, Surroundings, Waiter};
use crate::broker::coordinator::transaction::{self, Around};
use crate::broker::ids::PartitionKey;
use crate::broker::reply::Answer;
use crate::broker::shard::services::Services;
use crate::broker::shard::{Command, Loaded};
use crate::cluster::controller::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use crate::config::Settings;
use crate::io::random;
use crate::metrics::{Counter, ShardMetrics};
use crate::protocol::ErrorCode;
use crate::protocol::batch::BatchHeader;
use crate::protocol::marker::Marker;
use crate::protocol::wire::Malformed;

pub trait Machine: Sized + Send + 'static {
    type Request;
    type Reply: Send + 'static;
    const TOPIC: &'static str;

    /// `epoch` is the leader epoch of its partition.
    fn new(settings: &Settings, epoch: i32) -> Self;
    fn take_epoch(&mut self, _: i32) {}
    /// The memory for all the coordinators of the topic, and the time between two sweeps.
    fn limits(settings: &Settings) -> (usize, i64);
    fn gauge(metrics: &ShardMetrics) -> &Counter;
    fn bytes(&self) -> usize;

    fn replay(
        &mut self,
        batch: &BatchHeader,
        key: &[u8],
        value: Option<&[u8]>,
        timestamp: i64,
    ) -> Result<(), Malformed>;
    fn replay_marker(&mut self, _: Marker) {}
    /// What carries a part of the load back to the seat with this number.
    fn loaded(key: PartitionKey, seat: u32, loaded: Box<Loaded<Self>>) -> Command;
    fn resume(&mut self, around: Surroundings, effects: &mut Effects<Self::Reply>);
    fn resign(self, effects: &mut Effects<Self::Reply>);
    /// The seat of this partition has given its coordinator up.
    fn closed(_: PartitionKey, _: &mut Services) {}

    fn handle(
        &mut self,
        request: Self::Request,
        waiter: Waiter,
        around: Surroundings,
        effects: &mut Effects<Self::Reply>,
    );
    fn next_wake(&self) -> Option<i64>;
    fn start_sweep(&mut self);
    fn advance(&mut self, around: Surroundings, effects: &mut Effects<Self::Reply>) -> bool;

    fn refuse(request: &Self::Request, code: ErrorCode) -> Self::Reply;
    /// The error that takes a reply's place.
    fn refused(reply: Self::Reply, code: ErrorCode) -> Self::Reply;
    /// Sends a reply of the seat of the partition `key`. One without an address is an order.
    fn deliver(
        reply: Self::Reply,
        to: Option<Recipient<Self::Reply>>,
        key: PartitionKey,
        services: &mut Services,
    );
}

impl Machine for group::Coordinator {
    type Request = (group::Request, Caller);
    type Reply = group::Reply;
    const TOPIC: &'static str = OFFSETS_TOPIC;

    fn new(_: &Settings, _: i32) -> Self {
        Self::new(random::uuid().as_u128())
    }

    fn limits(settings: &Settings) -> (usize, i64) {
        (settings.groups.memory_bytes, settings.groups.offsets_check_interval_ms)
    }

    fn gauge(metrics: &ShardMetrics) -> &Counter {
        &metrics.group_memory
    }

    fn bytes(&self) -> usize {
        self.bytes()
    }

    fn replay(
        &mut self,
        batch: &BatchHeader,
        key: &[u8],
        value: Option<&[u8]>,
        timestamp: i64,
    ) -> Result<(), Malformed> {
        if batch.is_transactional() {
            self.replay_pending(batch.producer_id, key, value)
        } else {
            self.replay(key, value, timestamp)
        }
    }

    fn replay_marker(&mut self, marker: Marker) {
        self.replay_marker(marker);
    }

    fn loaded(key: PartitionKey, seat: u32, loaded: Box<Loaded<Self>>) -> Command {
        Command::GroupsLoaded(key, seat, loaded)
    }

    fn resume(&mut self, around: Surroundings, effects: &mut Effects) {
        self.resume(around, effects);
    }

    fn resign(self, effects: &mut Effects) {
        self.resign(effects);
    }

    fn handle(
        &mut self,
        (request, caller): Self::Request,
        waiter: Waiter,
        around: Surroundings,
        effects: &mut Effects,
    ) {
        self.handle(&request, &caller, waiter, around, effects);
    }

    fn next_wake(&self) -> Option<i64> {
        self.next_wake()
    }

    fn start_sweep(&mut self) {
        self.start_sweep();
    }

    fn advance(&mut self, around: Surroundings, effects: &mut Effects) -> bool {
        self.advance(around, effects)
    }

    fn refuse((request, _): &Self::Request, code: ErrorCode) -> group::Reply {
        request.refuse(code)
    }

    fn refused(reply: group::Reply, code: ErrorCode) -> group::Reply {
        reply.refused(code)
    }

    fn deliver(
        reply: group::Reply,
        to: Option<Recipient<group::Reply>>,
        _: PartitionKey,
        services: &mut Services,
    ) {
        match (to.expect("a request gets one reply"), reply) {
            (Recipient::Connection(reply_to, header), reply) => {
                let frame =
                    reply.encode(header, |code| services.metrics.by_api.note_error(header.api.key, code));
                services.replies.send(reply_to, Answer::Reply(frame))
            }
            (Recipient::Task(oneshot), reply) => services.replies.complete(oneshot, reply),
            (Recipient::Partition(reply_to), group::Reply::Marker(outcome)) => services
                .replies
                .send(reply_to, Answer::Appended(outcome.map(|()| Default::default()).map_err(Into::into))),
            (Recipient::Partition(_), _) => unreachable!("only markers come from there"),
        }
    }
}

fn for_transactions(around: Surroundings) -> Around {
    Around { image: around.image, now: around.now, room: around.room }
}

impl Machine for transaction::Coordinator {
    type Request = transaction::Request;
    type Reply = transaction::Reply;
    const TOPIC: &'static str = TRANSACTIONS_TOPIC;

    fn new(settings: &Settings, epoch: i32) -> Self {
        Self::new(settings.transactions, epoch)
    }

    fn take_epoch(&mut self, epoch: i32) {
        self.take_epoch(epoch);
    }

    fn limits(settings: &Settings) -> (usize, i64) {
        (settings.transactions.memory_bytes, settings.transactions.expiry_interval_ms)
    }

    fn gauge(metrics: &ShardMetrics) -> &Counter {
        &metrics.transaction_memory
    }

    fn bytes(&self) -> usize {
        self.bytes()
    }

    fn replay(&mut self, _: &BatchHeader, key: &[u8], value: Option<&[u8]>, _: i64) -> Result<(), Malformed> {
        self.replay(key, value)
    }

    fn loaded(key: PartitionKey, seat: u32, loaded: Box<Loaded<Self>>) -> Command {
        Command::TransactionsLoaded(key, seat, loaded)
    }

    fn resume(&mut self, around: Surroundings, effects: &mut transaction::Effects) {
        self.resume(for_transactions(around), effects);
    }

    fn resign(self, effects: &mut transaction::Effects) {
        self.resign(effects);
    }

    fn closed(key: PartitionKey, services: &mut Services) {
        services.courier.drop_all_of(key);
    }

    fn handle(
        &mut self,
        request: Self::Request,
        waiter: Waiter,
        around: Surroundings,
        effects: &mut transaction::Effects,
    ) {
        self.handle(request, waiter, for_transactions(around), effects);
    }

    fn next_wake(&self) -> Option<i64> {
        self.next_wake()
    }

    fn start_sweep(&mut self) {
        self.start_sweep();
    }

    fn advance(&mut self, around: Surroundings, effects: &mut transaction::Effects) -> bool {
        self.advance(for_transactions(around), effects)
    }

    fn refuse(_: &Self::Request, code: ErrorCode) -> Self::Reply {
        Err(code)
    }

    fn refused(_: Self::Reply, code: ErrorCode) -> Self::Reply {
        Err(code)
    }

    fn deliver(
        reply: Self::Reply,
        to: Option<Recipient<Self::Reply>>,
        key: PartitionKey,
        services: &mut Services,
    ) {
        match (to, reply) {
            (Some(Recipient::Task(oneshot)), reply) => services.replies.complete(oneshot, reply),
            (Some(Recipient::Partition(reply_to)), Ok(transaction::Answer::Verified(voucher))) => {
                services.replies.send(reply_to, Answer::Verified(Ok(voucher)))
            }
            (Some(Recipient::Partition(reply_to)), Err(code)) => {
                services.replies.send(reply_to, Answer::Verified(Err(code)))
            }
            (None, Ok(transaction::Answer::Order(order))) => services.courier.take_order(key, *order),
            _ => {}
        }
    }
}
