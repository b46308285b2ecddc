//! The shards as the replica manager sees them: how many partitions each has, and the commands that change those.
//!
//! Each call returns once the shards have carried it out.

use std::sync::Arc;

use crate::broker::catalog::Catalog;
use crate::broker::ids::{PartitionKey, ShardId, Target};
use crate::broker::replica::StoredPartition;
use crate::broker::shard::{Command, Mailboxes, Message};
use crate::config::TopicSettings;
use crate::io::channel::unbounded;
use crate::node::{broadcast, wait_for_all};

pub struct ShardSet {
    mailboxes: Mailboxes,
    /// The number of partitions on each shard.
    load: Vec<usize>,
    last_key: u64,
}

impl ShardSet {
    pub fn new(mailboxes: Mailboxes) -> Self {
        Self { load: vec![0; mailboxes.shards().len()], mailboxes, last_key: 0 }
    }

    pub fn partitions(&self) -> usize {
        self.load.iter().sum()
    }

    /// Returns the first of `count` consecutive keys that were never used.
    pub fn new_keys(&mut self, count: usize) -> PartitionKey {
        let first = PartitionKey(self.last_key + 1);
        self.last_key += count as u64;
        first
    }

    /// Assigning a topic's partitions round-robin in this order keeps both the topic and the total even.
    pub fn least_loaded_first(&self) -> Vec<ShardId> {
        let mut shards: Vec<_> = self.mailboxes.shards().collect();
        shards.sort_by_key(|shard| self.load[shard.index()]);
        shards
    }

    /// Counts a partition that [`Self::adopt`] will give to `owner`.
    pub fn assign(&mut self, owner: ShardId, key: PartitionKey) -> Target {
        self.load[owner.index()] += 1;
        Target { owner, key }
    }

    pub fn adopt(&self, partitions: Vec<(ShardId, StoredPartition)>) {
        wait_for_all(|done| self.post_each(partitions, |list| Command::Adopt(list, done.clone())));
    }

    /// Takes partitions from their shards, once their I/O has finished.
    pub fn release(&mut self, targets: impl IntoIterator<Item = Target>) -> Vec<StoredPartition> {
        let keys: Vec<_> = targets.into_iter().map(|target| (target.owner, target.key)).collect();
        for (owner, _) in &keys {
            assert!(self.load[owner.index()] > 0, "a partition is released twice");
            self.load[owner.index()] -= 1;
        }
        let (sender, released) = unbounded();
        self.post_each(keys, move |keys| Command::Release(keys, sender.clone()));
        released.iter().collect()
    }

    pub fn configure(&self, changes: Vec<(Target, TopicSettings)>) {
        let changes = changes.into_iter().map(|(target, settings)| (target.owner, (target.key, settings)));
        wait_for_all(|done| self.post_each(changes, |list| Command::Configure(list, done.clone())));
    }

    pub fn follow(&self, catalog: &Arc<Catalog>) {
        broadcast(&self.mailboxes, |done| Message::Command(Command::Follow(catalog.clone(), done)));
    }

    /// Sends one command to each shard that has any of the items.
    fn post_each<T>(
        &self,
        items: impl IntoIterator<Item = (ShardId, T)>,
        command: impl Fn(Vec<T>) -> Command,
    ) {
        let mut lists: Vec<Vec<T>> = self.load.iter().map(|_| Vec::new()).collect();
        items.into_iter().for_each(|(shard, item)| lists[shard.index()].push(item));
        for (shard, list) in self.mailboxes.shards().zip(lists).filter(|(_, list)| !list.is_empty()) {
            self.mailboxes.post((shard, Message::Command(command(list))));
        }
    }
}
