//! Keeps the folders, the shards' partitions and the catalog in step with the metadata.
//!
//! It runs on a thread of its own and takes one change at a time. A partition is in its shard before
//! the catalog names it, and has left its shard before its folder goes.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;
use crossbeam::channel::{Receiver, unbounded};

use super::{NodeError, wait_for_all};
use crate::config::{TopicSettings, check_topic_overrides};
use crate::log::{DataDir, LogError, PartitionFolder};
use crate::metadata::{Image, Topic};
use crate::shard::{
    Catalog, Command, LocalTopic, Message, PartitionKey, ShardId, Shared, StoredPartition, Target,
};

/// How soon folders that could not be made are tried again.
const RETRY: Duration = Duration::from_secs(1);

pub enum Order {
    /// Bring everything in step with this image, and then call back.
    Follow(Arc<Image>, Box<dyn FnOnce() + Send>),
    /// Close every partition cleanly.
    Stop,
}

pub struct Hosting {
    dir: DataDir,
    shared: Shared,
    published: Arc<ArcSwap<Catalog>>,
    catalog: Catalog,
    /// How many partitions each shard has.
    load: Vec<usize>,
    keys_made: u64,
}

/// A partition that is about to be opened.
struct Opening<'a> {
    folder: PartitionFolder<'a>,
    key: PartitionKey,
    settings: TopicSettings,
    leader_epoch: i32,
}

fn folders(topic: &Topic) -> impl Iterator<Item = PartitionFolder<'_>> {
    (0..topic.partitions.len() as i32).map(|index| PartitionFolder {
        topic: &topic.name,
        topic_id: topic.id,
        index,
    })
}

impl Hosting {
    pub fn new(dir: DataDir, shared: Shared, published: Arc<ArcSwap<Catalog>>) -> Self {
        let load = vec![0; shared.mailboxes.shards().len()];
        Self { dir, shared, published, catalog: Catalog::default(), load, keys_made: 0 }
    }

    /// Finishes what a crash interrupted, and opens every partition.
    pub fn recover(&mut self, image: &Arc<Image>) -> Result<(), LogError> {
        self.catalog.image = image.clone();
        for (folder, topic_id) in self.dir.claimed_folders()? {
            if image.topic_by_id(topic_id).is_some() {
                continue;
            }
            if image.was_deleted(topic_id) {
                self.discard(&folder, topic_id);
            } else {
                tracing::warn!(
                    "{} belongs to no topic in the metadata, and is left as it is",
                    folder.display()
                );
            }
        }
        let topics: Vec<_> = image.topics().cloned().collect();
        let is_missing = |folder: &PartitionFolder| matches!(self.dir.has_folder(*folder), Ok(false));
        let missing: Vec<_> = topics.iter().flat_map(|topic| folders(topic)).filter(is_missing).collect();
        for folder in &missing {
            tracing::warn!(
                "{} is missing, so the partition starts empty",
                self.dir.folder(*folder).display()
            );
        }
        // Partitions without a folder fail to open, and stay offline until the next start.
        if !missing.is_empty()
            && let Err(error) = self.dir.create_folders(&missing)
        {
            tracing::error!("{error}");
        }
        let (scanned, threads) = self.add(&topics);
        self.shared.metrics.recovery_scanned_bytes.set(scanned as usize);
        self.shared.metrics.recovery_threads.set(threads);
        tracing::info!(
            "opened {} partitions, and scanned {scanned} bytes of their logs",
            self.load.iter().sum::<usize>()
        );
        Ok(())
    }

    pub fn run(mut self, orders: &Receiver<Order>) -> Result<(), NodeError> {
        let mut unfinished: Option<Arc<Image>> = None;
        loop {
            let order = match &unfinished {
                Some(image) => {
                    orders.recv_timeout(RETRY).or(Ok(Order::Follow(image.clone(), Box::new(|| {}))))
                }
                None => orders.recv(),
            };
            let Ok(Order::Follow(image, then)) = order else { break };
            let outcome = self.follow(&image);
            unfinished = outcome
                .inspect_err(|error| tracing::error!(target: "spool::repeated", "{error}; trying again"))
                .err()
                .map(|_| image);
            then();
        }
        let partitions = self.release(&self.catalog.topics().cloned().collect::<Vec<_>>());
        let (outcomes, _) =
            in_parallel(partitions, self.shared.settings.recovery_threads.max(8), StoredPartition::close);
        let errors =
            outcomes.into_iter().filter_map(Result::err).inspect(|error| tracing::error!("{error}")).count();
        if errors == 0 {
            Ok(())
        } else {
            Err(format!("{errors} partitions did not close; the next start recovers them").into())
        }
    }

    fn follow(&mut self, image: &Arc<Image>) -> Result<(), LogError> {
        self.catalog.image = image.clone();
        let gone: Vec<_> = self
            .catalog
            .topics()
            .filter(|local| image.topic_by_id(local.topic.id).is_none())
            .cloned()
            .collect();
        if !gone.is_empty() {
            gone.iter().for_each(|local| self.catalog.remove(&local.topic));
            self.publish();
            self.release(&gone);
            for local in gone {
                folders(&local.topic)
                    .for_each(|folder| self.discard(&self.dir.folder(folder), folder.topic_id));
                tracing::info!("deleted the topic {}", local.topic.name);
            }
        }
        let new: Vec<_> =
            image.topics().filter(|topic| self.catalog.by_id(topic.id).is_err()).cloned().collect();
        if !new.is_empty() {
            let is_missing = |folder: &PartitionFolder| !matches!(self.dir.has_folder(*folder), Ok(true));
            self.dir.create_folders(
                &new.iter().flat_map(|topic| folders(topic)).filter(is_missing).collect::<Vec<_>>(),
            )?;
            self.add(&new);
            for topic in new {
                tracing::info!("created the topic {} with {} partitions", topic.name, topic.partitions.len());
                for note in check_topic_overrides(&topic.overrides).unwrap_or_default() {
                    tracing::warn!("topic {}: {note}", topic.name);
                }
            }
        }
        Ok(())
    }

    /// The shards hear of a catalog before any client can act on it.
    fn publish(&self) {
        let (catalog, mailboxes) = (Arc::new(self.catalog.clone()), &self.shared.mailboxes);
        wait_for_all(|done| {
            let follow = || Message::Command(Command::Follow(catalog.clone(), done.clone()));
            mailboxes.shards().for_each(|shard| mailboxes.post((shard, follow())));
        });
        self.published.store(catalog);
    }

    fn discard(&self, folder: &std::path::Path, topic_id: uuid::Uuid) {
        match self.dir.discard_folder(folder, topic_id) {
            // Whatever stays is removed at the next start.
            Ok(Some(discarded)) => {
                self.shared.workers.background.run(|| drop(std::fs::remove_dir_all(discarded)))
            }
            Ok(None) => {}
            Err(error) => tracing::warn!("{error}"),
        }
    }

    /// Opens the topics' partitions and serves them. Returns the bytes scanned and the threads used.
    fn add(&mut self, topics: &[Arc<Topic>]) -> (u64, usize) {
        let mut openings = Vec::new();
        for topic in topics {
            let settings = self.shared.settings.topic(&topic.overrides);
            for (folder, state) in folders(topic).zip(&topic.partitions) {
                self.keys_made += 1;
                openings.push(Opening {
                    folder,
                    key: PartitionKey(self.keys_made),
                    settings,
                    leader_epoch: state.leader_epoch,
                });
            }
        }
        let (opened, threads) =
            in_parallel(openings, self.shared.settings.recovery_threads, |opening| self.open(&opening));
        let scanned = opened.iter().flatten().map(|(_, scanned)| scanned).sum();

        let mut opened = opened.into_iter();
        let mut adopted: Vec<Vec<_>> = self.load.iter().map(|_| Vec::new()).collect();
        for topic in topics {
            // Dealing from the least loaded shard on keeps both the topic and the total even.
            let mut shards: Vec<_> = self.shared.mailboxes.shards().collect();
            shards.sort_by_key(|shard| self.load[shard.index()]);
            let deal = |(owner, opened): (&ShardId, Option<(StoredPartition, u64)>)| {
                let (partition, _) = opened?;
                let target = Target { owner: *owner, key: partition.key };
                self.load[owner.index()] += 1;
                adopted[owner.index()].push(partition);
                Some(target)
            };
            let targets =
                shards.iter().cycle().zip(opened.by_ref().take(topic.partitions.len())).map(deal).collect();
            self.catalog.insert(LocalTopic {
                topic: topic.clone(),
                settings: self.shared.settings.topic(&topic.overrides),
                targets,
            });
        }
        wait_for_all(|done| {
            self.command_each(adopted, |partitions| Command::Adopt(partitions, done.clone()))
        });
        self.publish();
        (scanned, threads)
    }

    fn open(&self, opening: &Opening) -> Option<(StoredPartition, u64)> {
        let (folder, path) = (opening.folder, self.dir.folder(opening.folder));
        let open = |_| StoredPartition::open(&path, opening.key, opening.settings, opening.leader_epoch);
        let report = |error: &LogError| {
            let remedy = match error {
                LogError::Damaged { .. } => {
                    "Nothing was cut. Restore the file and restart; or, to give up every record from the damage on, \
                     delete spool.checkpoint in its folder and restart"
                }
                _ => "Remove the cause and restart",
            };
            tracing::error!("partition {}-{} is offline: {error}. {remedy}", folder.topic, folder.index);
        };
        self.dir.has_folder(folder).and_then(open).inspect_err(report).ok()
    }

    /// Takes the topics' partitions from their shards, once their I/O has finished.
    fn release(&mut self, topics: &[Arc<LocalTopic>]) -> Vec<StoredPartition> {
        let mut keys: Vec<Vec<_>> = self.load.iter().map(|_| Vec::new()).collect();
        for target in topics.iter().flat_map(|topic| topic.targets.iter().flatten()) {
            keys[target.owner.index()].push(target.key);
            self.load[target.owner.index()] -= 1;
        }
        let (sender, released) = unbounded();
        self.command_each(keys, move |keys| Command::Release(keys, sender.clone()));
        released.iter().collect()
    }

    /// Sends each shard a command with its own list, unless that is empty.
    fn command_each<T>(&self, lists: Vec<Vec<T>>, command: impl Fn(Vec<T>) -> Command) {
        for (shard, list) in self.shared.mailboxes.shards().zip(lists).filter(|(_, list)| !list.is_empty()) {
            self.shared.mailboxes.post((shard, Message::Command(command(list))));
        }
    }
}

/// Maps the items, in order, on up to `most` threads, this one included. Also returns how many ran.
fn in_parallel<T: Send, R: Send>(
    items: Vec<T>,
    most: usize,
    work: impl Fn(T) -> R + Sync,
) -> (Vec<R>, usize) {
    let (helpers, threads) = (most.min(items.len()).saturating_sub(1), AtomicUsize::new(0));
    let ((sender, queue), (report, reports)) = (unbounded(), unbounded());
    items.into_iter().enumerate().for_each(move |item| drop(sender.send(item)));
    let drain = || {
        threads.fetch_add(1, Ordering::Relaxed);
        queue.iter().for_each(|(index, item)| drop(report.send((index, work(item)))));
    };
    std::thread::scope(|scope| {
        // A thread that cannot start leaves its share to the others.
        (0..helpers).for_each(|_| {
            drop(std::thread::Builder::new().name("recovery".into()).spawn_scoped(scope, drain))
        });
        drain();
    });
    let mut results: Vec<(usize, R)> = reports.try_iter().collect();
    results.sort_unstable_by_key(|(index, _)| *index);
    (results.into_iter().map(|(_, result)| result).collect(), threads.into_inner())
}
