//! The coordinators of one shard, and what passes between them and the partitions of transactions.
//!
//! [`Coordinators`] alone connects the parts. Each owns its state, and reaches another only by an [`Event`].
//!
//! | Part | Job |
//! |---|---|
//! | `group/`, `transaction/` | The kinds of coordinator. Each is a `StateMachine`, which does no I/O |
//! | `runtime/` | Runs one kind: loads it from its partitions, writes its records, and sends its replies |
//! | `verification/` | Holds a transactional write until its coordinator has confirmed the transaction |
//! | `marker_channel/` | Takes markers to partitions and verifications to coordinators, on any broker |

mod context;
pub mod group;
mod marker_channel;
mod runtime;
pub mod state_machine;
pub mod transaction;
mod verification;

use std::io;
use std::rc::Rc;

pub use marker_channel::{MarkerTag, TRANSACTION_TAG, encode_verified};
pub use runtime::{Call, Kind, Recipient};
pub use verification::{MarkerWrite, TransactionalWrite, Write};

use super::catalog::Catalog;
use super::ids::{PartitionKey, ShardId};
use super::peer::Dialled;
use super::replica::{self, Replicas};
use super::reply::{Answer, MailSender};
use crate::io::{Poller, Readiness, Tasks};
use context::{Context, Event, Outputs};
use marker_channel::{Api, MarkerChannel};
use runtime::{Input, Runtime};
use state_machine::Outlines;
use verification::Verification;

/// Defines a [`Runtime`] for each kind of coordinator, and the static dispatch over them.
macro_rules! kinds {
    ($($field:ident: $variant:ident($machine:ty),)*) => {
        pub enum AnyInput {
            $($variant(Box<Input<$machine>>),)*
        }

        $(impl Kind for $machine {
            fn command(key: PartitionKey, input: Input<Self>) -> Command {
                Command::Runtime(key, AnyInput::$variant(Box::new(input)))
            }
        })*

        #[derive(Default)]
        struct Runtimes {
            $($field: Runtime<$machine>,)*
        }

        impl Runtimes {
            fn handle(&mut self, key: PartitionKey, input: AnyInput, cx: &mut Context) {
                match input {
                    $(AnyInput::$variant(input) => self.$field.handle(key, *input, cx),)*
                }
            }

            fn handle_answer(&mut self, key: PartitionKey, instance: u32, answer: Answer, cx: &mut Context) {
                $(if self.$field.is_current(key, instance) {
                    return self.$field.handle_answer(key, answer, cx);
                })*
            }

            fn follow(&mut self, catalog: &Catalog, cx: &mut Context) {
                $(self.$field.follow(catalog, cx);)*
            }

            fn end_turn(&mut self, cx: &mut Context) {
                $(self.$field.end_turn(cx);)*
            }

            fn has_work(&self) -> bool {
                $(self.$field.has_work())||*
            }

            fn next_wake(&self) -> Option<i64> {
                [$(self.$field.next_wake()),*].into_iter().flatten().min()
            }

            fn outline(&self, key: PartitionKey, out: &mut Outlines, steps: &mut usize) -> bool {
                $(self.$field.outline(key, out, steps))||*
            }
        }
    };
}

// A new kind of coordinator implements `StateMachine`, and gets a line here. Its handlers then reach it with a `Call`.
kinds! {
    groups: Group(group::Coordinator),
    transactions: Transaction(transaction::Coordinator),
}

/// For the shard that owns the partition.
pub enum Command {
    /// For the coordinator that keeps its records in the partition. See [`Call::into_command`].
    Runtime(PartitionKey, AnyInput),
    Write(PartitionKey, Box<TransactionalWrite>),
    Marker(PartitionKey, Box<MarkerWrite>),
    /// A worker has looked up the broker for the marker channel's connection with this number.
    Resolved(u64, io::Result<Dialled>),
}

pub struct Coordinators {
    parts: Parts,
    outputs: Outputs,
}

#[derive(Default)]
struct Parts {
    runtimes: Runtimes,
    verification: Verification,
    channel: MarkerChannel,
}

/// What the shard lends its coordinators for one call.
pub type Lent<'a> = (&'a mut Replicas, &'a mut replica::Context);

impl Coordinators {
    /// Workers post their results with `mail`.
    pub fn new(mail: MailSender<Command>, tasks: Rc<Tasks>) -> Self {
        Self { parts: Parts::default(), outputs: Outputs::new(mail, tasks) }
    }

    /// Runs `act`, and then hands each event that has come of it to its part.
    #[inline]
    fn step(&mut self, shard: Lent, act: impl FnOnce(&mut Parts, &mut Context)) {
        let cx = &mut Context::new(shard, &mut self.outputs);
        act(&mut self.parts, cx);
        self.parts.route_events(cx);
    }

    pub fn handle(&mut self, command: Command, poller: &Poller, shard: Lent) {
        self.step(shard, |parts, cx| match command {
            Command::Runtime(key, input) => parts.runtimes.handle(key, input, cx),
            Command::Write(key, write) => parts.verification.handle_write(key, write, cx),
            Command::Marker(key, marker) => parts.verification.handle_marker(key, *marker, cx),
            Command::Resolved(connection, found) => parts.channel.resolved(connection, found, poller),
        });
    }

    /// Takes in what the partition `key` answers the coordinator that it stores.
    pub fn answer_coordinator(&mut self, key: PartitionKey, instance: u32, answer: Answer, shard: Lent) {
        self.step(shard, |parts, cx| parts.runtimes.handle_answer(key, instance, answer, cx));
    }

    pub fn answer_marker_channel(&mut self, request: u64, answer: Answer, shard: Lent) {
        self.step(shard, |parts, cx| parts.channel.handle_answer(request, answer, cx));
    }

    pub fn note_readiness(&mut self, connection: u64, ready: Readiness) {
        self.parts.channel.note_readiness(connection, ready);
    }

    /// Call it once the replicas have taken their roles from `catalog`.
    pub fn follow(&mut self, catalog: &Catalog, shard: Lent) {
        self.step(shard, |parts, cx| {
            parts.verification.drop_former_leaders(cx);
            parts.runtimes.follow(catalog, cx);
            parts.channel.retry_now();
        });
    }

    /// Call it once replicas have begun to leave the shard.
    pub fn drop_former_leaders(&mut self, shard: Lent) {
        self.step(shard, |parts, cx| parts.verification.drop_former_leaders(cx));
    }

    /// Does the work that is due, and hands the turn's records to the replicas. Call it before their own end of turn.
    pub fn end_turn(&mut self, poller: &Poller, shard: Lent) {
        let (parts, cx) = (&mut self.parts, &mut Context::new(shard, &mut self.outputs));
        if !parts.channel.is_idle() {
            parts.channel.receive(cx);
            parts.route_events(cx);
        }
        parts.runtimes.end_turn(cx);
        parts.route_events(cx);
        if !parts.channel.is_idle() {
            parts.channel.send(poller, cx);
            parts.route_events(cx);
        }
    }

    /// The next of the commands that `end_turn` has made for shards of this broker.
    pub fn next_command(&mut self) -> Option<(ShardId, Command)> {
        self.outputs.next_command()
    }

    pub fn has_work(&self) -> bool {
        self.parts.runtimes.has_work() || self.parts.channel.has_work()
    }

    /// By the shard's steady clock.
    pub fn next_wake(&self) -> Option<i64> {
        self.parts.runtimes.next_wake().into_iter().chain(self.parts.channel.next_wake()).min()
    }

    /// Outlines groups of the partition `key` until `steps` are used up. Returns whether it has more.
    pub fn outline(&self, key: PartitionKey, out: &mut Outlines, steps: &mut usize) -> bool {
        let has_more = self.parts.runtimes.outline(key, out, steps);
        if !has_more {
            out.bookmark = Default::default();
        }
        has_more
    }
}

impl Parts {
    #[inline]
    fn route_events(&mut self, cx: &mut Context) {
        while let Some(event) = cx.next_event() {
            self.route(event, cx);
        }
    }

    fn route(&mut self, event: Event, cx: &mut Context) {
        match event {
            Event::Verify(key, request) => self.channel.verify(key, request),
            Event::Verified(key, producer_id, outcome) => {
                self.verification.handle_verified(key, producer_id, outcome, cx)
            }
            Event::CancelVerifications(key) => self.channel.cancel(key, Api::AddPartitionsToTxn),
            Event::WriteMarkers(key, markers) => self.channel.write_markers(key, markers, cx),
            Event::MarkersWritten(key, id, number) => {
                let request = transaction::Request::MarkersWritten { id, number };
                self.runtimes.transactions.handle(key, Input::Call(Call { request, recipient: None }), cx)
            }
            Event::CancelMarkers(key) => self.channel.cancel(key, Api::WriteTxnMarkers),
            Event::Offsets(key, call) => self.runtimes.groups.handle(key, Input::Call(*call), cx),
        }
    }
}
