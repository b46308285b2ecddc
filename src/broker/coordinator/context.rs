//! All that the parts of the coordinators can see and do outside themselves.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use super::state_machine::{Markers, Time};
use super::transaction::AddPartitions;
use super::{Call, Command, Lent, group};
use crate::broker::catalog::Catalog;
use crate::broker::ids::{PartitionKey, ShardId};
use crate::broker::peer::{self, Dialled};
use crate::broker::replica::{self, PartitionRequest, Replica, Replicas};
use crate::broker::reply::{Answer, MailSender, Replies, ReplyTo, Verified};
use crate::cluster::metadata::Address;
use crate::config::Settings;
use crate::io::Tasks;
use crate::metrics::ShardMetrics;
use crate::protocol::batch::BatchHeader;
use crate::protocol::steps::Job;
use crate::protocol::{ApiError, ErrorCode};

/// From one part to another. The key is that of the partition that is written to, or that stores the coordinator.
pub enum Event {
    /// Ask the coordinator whether the partition is part of a transaction.
    Verify(PartitionKey, AddPartitions),
    /// Its answer for this producer id.
    Verified(PartitionKey, i64, Result<Verified, ErrorCode>),
    CancelVerifications(PartitionKey),
    WriteMarkers(PartitionKey, Markers),
    /// For this transactional id, and its transaction with this number.
    MarkersWritten(PartitionKey, Arc<str>, i64),
    CancelMarkers(PartitionKey),
    /// A transaction's offsets or marker have passed verification, and go to the group coordinator.
    Offsets(PartitionKey, Box<Call<group::Coordinator>>),
}

/// Events are taken before the shard's call returns, and commands at the end of the turn.
pub struct Outputs {
    events: VecDeque<Event>,
    commands: VecDeque<(ShardId, Command)>,
    mail: MailSender<Command>,
    tasks: Rc<Tasks>,
}

impl Outputs {
    pub fn new(mail: MailSender<Command>, tasks: Rc<Tasks>) -> Self {
        Self { events: VecDeque::new(), commands: VecDeque::new(), mail, tasks }
    }

    pub fn next_command(&mut self) -> Option<(ShardId, Command)> {
        self.commands.pop_front()
    }
}

pub struct Context<'a> {
    replicas: &'a mut Replicas,
    shard: &'a mut replica::Context,
    outputs: &'a mut Outputs,
}

impl<'a> Context<'a> {
    pub fn new((replicas, shard): Lent<'a>, outputs: &'a mut Outputs) -> Self {
        Self { replicas, shard, outputs }
    }

    pub fn shard_id(&self) -> ShardId {
        self.shard.jobs.shard()
    }

    pub fn now(&self) -> Time {
        let clock = &self.shard.broker.clock;
        Time { steady_ms: clock.steady_ms(), wall_ms: clock.wall_ms() }
    }

    pub fn settings(&self) -> &Settings {
        &self.shard.broker.settings
    }

    pub fn catalog(&self) -> &Catalog {
        &self.shard.broker.catalog
    }

    pub fn metrics(&self) -> &ShardMetrics {
        &self.shard.broker.metrics
    }

    pub fn replica(&self, key: PartitionKey) -> Option<&Replica> {
        self.replicas.get(key)
    }

    /// The replica, if it leads.
    pub fn leader(&self, key: PartitionKey) -> Option<&Replica> {
        self.replica(key).filter(|replica| replica.replication().is_leader())
    }

    /// Hands a request to a replica of this shard. Its answer comes as a message.
    pub fn ask(&mut self, key: PartitionKey, request: PartitionRequest) {
        self.replicas.handle(key, request, self.shard);
    }

    /// Refuses a batch that its producer will send again, so that the replica lets no later one overtake it.
    pub fn refuse_append(&mut self, key: PartitionKey, to: ReplyTo, batch: &BatchHeader, error: ApiError) {
        match self.replicas.get_mut(key) {
            Some(replica) => replica.refuse_append(to, batch, error, self.shard),
            None => self.replies().send(to, Answer::Appended(Err(error))),
        }
    }

    pub fn replies(&mut self) -> &mut Replies {
        &mut self.shard.replies
    }

    pub fn emit(&mut self, event: Event) {
        self.outputs.events.push_back(event);
    }

    pub fn next_event(&mut self) -> Option<Event> {
        self.outputs.events.pop_front()
    }

    pub fn send(&mut self, to: ShardId, command: Command) {
        self.outputs.commands.push_back((to, command));
    }

    pub fn spawn_sliced(&self, job: Job) {
        self.outputs.tasks.spawn_sliced(job);
    }

    /// Runs `job` on a worker. Its command comes back to this shard.
    pub fn compute(&self, job: impl FnOnce() -> Command + Send + 'static) {
        let (shard, mail) = (self.shard_id(), self.outputs.mail.clone());
        self.shard.jobs.workers().compute.run(move || mail.post((shard, job())));
    }

    /// Prepares the marker channel's connection with this number. `None` if a worker has to, whose result comes as
    /// a [`Command::Resolved`].
    pub fn dial(&self, connection: u64, address: &Address, is_retry: bool) -> Option<Dialled> {
        let guard = &self.shard.broker.guard;
        let dialled = Dialled::at_once(address, guard);
        if dialled.is_none() {
            let (shard, mail) = (self.shard_id(), self.outputs.mail.clone());
            let answer = move |found| mail.post((shard, Command::Resolved(connection, found)));
            let resolver = &self.shard.jobs.workers().resolver;
            peer::resolve(resolver, guard.clone(), address.host_and_port(), is_retry, answer);
        }
        dialled
    }
}
