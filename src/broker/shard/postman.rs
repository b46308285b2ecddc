//! Sends a core's messages: one batch to each other core for each turn of the loop.

use std::io;
use std::sync::Arc;

use super::{Answer, Asker, Command, Message, PartitionRequest, ShardId, Target, Ticket};
use crate::io::Mailbox;

/// The mailbox of every shard.
#[derive(Clone)]
pub struct Mailboxes(Arc<[Mailbox<Message>]>);

impl Mailboxes {
    pub fn new(shards: usize) -> io::Result<Self> {
        (0..shards).map(|_| Mailbox::new()).collect::<Result<_, _>>().map(Self)
    }

    pub fn shards(&self) -> impl ExactSizeIterator<Item = ShardId> + use<> {
        (0..self.0.len() as u16).map(ShardId)
    }

    pub fn of(&self, shard: ShardId) -> &Mailbox<Message> {
        &self.0[shard.index()]
    }

    /// Waits for room, so it is not for reactors.
    pub fn post(&self, (shard, message): (ShardId, Message)) {
        self.of(shard).post(message);
    }
}

pub struct Postman {
    me: ShardId,
    mailboxes: Mailboxes,
    /// For each shard. This core's own never leaves it.
    outboxes: Vec<Vec<Message>>,
}

impl Postman {
    pub fn new(me: ShardId, mailboxes: Mailboxes) -> Self {
        Self { me, outboxes: mailboxes.shards().map(|_| Vec::new()).collect(), mailboxes }
    }

    pub fn send(&mut self, to: ShardId, message: Message) {
        self.outboxes[to.index()].push(message);
    }

    pub fn ask(&mut self, target: Target, request: PartitionRequest) {
        self.send(target.owner, Message::Command(Command::Partition(target.key, request)));
    }

    pub fn answer(&mut self, asker: Asker, answer: Answer) {
        self.send(asker.shard, Message::Answer(asker, answer));
    }

    pub fn redeem<T: Send + 'static>(&mut self, ticket: Ticket<T>, answer: T) {
        let (shard, message) = ticket.redeem(answer);
        self.send(shard, message);
    }

    pub fn has_local(&self) -> bool {
        !self.outboxes[self.me.index()].is_empty()
    }

    /// Exchanges this core's messages to itself for an empty vector.
    pub fn swap_local(&mut self, empty: &mut Vec<Message>) {
        std::mem::swap(&mut self.outboxes[self.me.index()], empty);
    }

    /// Posts the batches. Returns false if a full mailbox left one for a later turn.
    pub fn deliver(&mut self) -> bool {
        let mut all = true;
        for (shard, outbox) in self.mailboxes.shards().zip(&mut self.outboxes) {
            if shard != self.me
                && !outbox.is_empty()
                && let Err(refused) = self.mailboxes.of(shard).try_post(std::mem::take(outbox))
            {
                (*outbox, all) = (refused, false);
            }
        }
        all
    }
}
