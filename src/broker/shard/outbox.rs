//! Sends a shard's messages: one batch to each other shard for each turn of the loop.

use std::io;
use std::sync::Arc;

use super::message::{Command, Message};
use crate::broker::ids::{ShardId, Target};
use crate::broker::replica::PartitionRequest;
use crate::broker::reply::{MailSender, Replies};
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
    pub fn post(&self, (shard, message): (ShardId, impl Into<Message>)) {
        self.of(shard).post(message.into());
    }

    /// For code that knows only its own kind of mail, which `wrap` makes a message of.
    pub fn sender<T>(&self, wrap: impl Fn(T) -> Message + Send + Sync + 'static) -> MailSender<T> {
        let mailboxes = self.clone();
        MailSender::new(move |shard, mail| mailboxes.post((shard, wrap(mail))))
    }
}

pub struct Outbox {
    me: ShardId,
    mailboxes: Mailboxes,
    /// For each shard. This core's own never leaves it.
    batches: Vec<Vec<Message>>,
}

impl Outbox {
    pub fn new(me: ShardId, mailboxes: Mailboxes) -> Self {
        Self { me, batches: mailboxes.shards().map(|_| Vec::new()).collect(), mailboxes }
    }

    pub fn send(&mut self, to: ShardId, message: Message) {
        self.batches[to.index()].push(message);
    }

    pub fn ask(&mut self, target: Target, request: PartitionRequest) {
        self.send(target.owner, Message::Command(Command::Partition(target.key, request)));
    }

    #[inline]
    pub fn send_replies(&mut self, replies: &mut Replies) {
        if !replies.is_empty() {
            replies.drain(|shard, reply| self.send(shard, Message::Reply(reply)));
        }
    }

    /// For a worker to post the result of its job to this shard.
    pub(super) fn return_address(&self) -> impl FnOnce(Command) + Send + use<> {
        let (me, mailboxes) = (self.me, self.mailboxes.clone());
        move |command| mailboxes.post((me, command))
    }

    pub fn has_local(&self) -> bool {
        !self.batches[self.me.index()].is_empty()
    }

    /// Exchanges this core's messages to itself for an empty vector.
    pub fn swap_local(&mut self, empty: &mut Vec<Message>) {
        std::mem::swap(&mut self.batches[self.me.index()], empty);
    }

    /// Posts the batches. Returns false if a full mailbox left one for a later turn.
    pub fn deliver(&mut self) -> bool {
        let mut all = true;
        for (shard, batch) in self.mailboxes.shards().zip(&mut self.batches) {
            if shard != self.me
                && !batch.is_empty()
                && let Err(refused) = self.mailboxes.of(shard).try_post(std::mem::take(batch))
            {
                (*batch, all) = (refused, false);
            }
        }
        all
    }
}
