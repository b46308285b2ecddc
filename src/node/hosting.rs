//! Keeps the folders, the shards' partitions and the catalog in step with the metadata.
//!
//! It runs on a thread of its own and takes one change at a time. A partition is in its shard before
//! the catalog names it, and has left its shard before its folder goes.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use crossbeam::channel::{Receiver, unbounded};

use super::opening::{self, Place, Slot, folder_of};
use super::parallel::in_parallel;
use super::{NodeError, wait_for_all};
use crate::config::{Overrides, check_broker_overrides, check_topic_overrides};
use crate::log::{DataDirs, LogError};
use crate::metadata::{Image, Topic};
use crate::protocol::excerpt;
use crate::shard::{Catalog, Command, LocalTopic, Message, PartitionKey, Shared, StoredPartition, Target};

/// How soon folders that could not be made are tried again.
const RETRY: Duration = Duration::from_secs(1);

pub enum Order {
    /// Bring everything in step with this image, and then call back.
    Follow(Arc<Image>, Box<dyn FnOnce() + Send>),
    /// Close every partition cleanly.
    Stop,
}

pub struct Hosting {
    dirs: DataDirs,
    shared: Shared,
    published: Arc<ArcSwap<Catalog>>,
    catalog: Catalog,
    /// How many partitions each shard has.
    load: Vec<usize>,
    keys_made: u64,
}

impl Hosting {
    pub fn new(dirs: DataDirs, shared: Shared, published: Arc<ArcSwap<Catalog>>) -> Self {
        let (load, mut catalog) =
            (vec![0; shared.mailboxes.shards().len()], Catalog::clone(&published.load()));
        catalog.directories = dirs.all().iter().map(|dir| dir.path().to_owned()).collect();
        Self { dirs, shared, published, catalog, load, keys_made: 0 }
    }

    /// Finishes what a crash interrupted, and opens every partition.
    pub fn recover(&mut self, image: &Arc<Image>) -> Result<(), LogError> {
        self.take_image(image);
        for (index, dir) in self.dirs.all().iter().enumerate() {
            for (folder, topic_id) in dir.claimed_folders()? {
                if image.topic_by_id(topic_id).is_some() {
                    continue;
                }
                if image.was_deleted(topic_id) {
                    self.discard(index, &folder, topic_id);
                } else {
                    let folder = folder.display();
                    tracing::warn!("{folder} belongs to no topic in the metadata, and is left as it is");
                }
            }
        }
        let slots = self.unserved(image);
        let places = opening::find_at_start(&mut self.dirs, &slots);
        self.catalog.missing_directories = self.dirs.missing();
        let (scanned, threads) = self.add(&slots, places);
        self.publish();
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
        let threads = (self.catalog.settings.recovery_threads * self.dirs.all().len()).max(8);
        let (outcomes, _) = in_parallel(partitions, threads, StoredPartition::close);
        let errors =
            outcomes.into_iter().filter_map(Result::err).inspect(|error| tracing::error!("{error}")).count();
        if errors == 0 {
            Ok(())
        } else {
            Err(format!("{errors} partitions did not close; the next start recovers them").into())
        }
    }

    fn follow(&mut self, image: &Arc<Image>) -> Result<(), LogError> {
        let is_news = !Arc::ptr_eq(&self.catalog.image, image);
        if is_news {
            let defaults_changed = self.take_image(image);
            self.remove_deleted(image);
            self.reconfigure(image, defaults_changed);
        }
        let slots = self.unserved(image);
        let outcome = if slots.is_empty() { Ok(()) } else { self.create(&slots) };
        if is_news || (outcome.is_ok() && !slots.is_empty()) {
            self.publish();
        }
        outcome
    }

    /// Returns whether the broker's settings have changed.
    fn take_image(&mut self, image: &Arc<Image>) -> bool {
        let before = std::mem::replace(&mut self.catalog.image, image.clone());
        self.catalog.broker_epoch = Some(0);
        let own = Some(self.shared.settings.node_id);
        let mut has_changed = false;
        for (node, owner) in [(None, "every broker"), (own, "this broker")] {
            let (before, after) = (before.broker_overrides(node), image.broker_overrides(node));
            log_changes(owner, before, after, check_broker_overrides);
            has_changed |= before != after;
        }
        if has_changed {
            let (cluster, own) = (image.broker_overrides(None), image.broker_overrides(own));
            self.catalog.settings = Arc::new(self.shared.settings.with_overrides(cluster, own));
        }
        has_changed
    }

    fn remove_deleted(&mut self, image: &Image) {
        let is_gone = |local: &&Arc<LocalTopic>| image.topic_by_id(local.topic.id).is_none();
        let gone: Vec<_> = self.catalog.topics().filter(is_gone).cloned().collect();
        if gone.is_empty() {
            return;
        }
        gone.iter().for_each(|local| self.catalog.remove(&local.topic));
        self.publish();
        self.release(&gone);
        for LocalTopic { topic, .. } in gone.iter().map(|local| &**local) {
            // Every directory is searched, since an offline partition may be in two.
            for (directory, dir) in self.dirs.all().iter().enumerate() {
                for index in 0..topic.partitions.len() {
                    self.discard(directory, &dir.folder(folder_of(topic, index)), topic.id);
                }
            }
            tracing::info!("deleted the topic {}", topic.name);
        }
    }

    /// Gives the topics that are served their new metadata, and their partitions their new settings.
    fn reconfigure(&mut self, image: &Image, defaults_changed: bool) {
        let changed = |local: &Arc<LocalTopic>| {
            let topic = image.topic_by_id(local.topic.id)?;
            (defaults_changed || !Arc::ptr_eq(topic, &local.topic)).then(|| (local.clone(), topic.clone()))
        };
        let mut lists: Vec<Vec<_>> = self.load.iter().map(|_| Vec::new()).collect();
        for (local, topic) in self.catalog.topics().filter_map(changed).collect::<Vec<_>>() {
            let owner = format!("topic {}", topic.name);
            log_changes(&owner, &local.topic.overrides, &topic.overrides, check_topic_overrides);
            let settings = self.catalog.settings.topic(&topic.overrides);
            for target in local.targets.iter().flatten().filter(|_| settings != local.settings) {
                lists[target.owner.index()].push((target.key, settings));
            }
            self.catalog.insert(LocalTopic { topic, settings, ..LocalTopic::clone(&local) });
        }
        wait_for_all(|done| self.command_each(lists, |list| Command::Configure(list, done.clone())));
    }

    /// The partitions that the metadata has and the catalog lacks, topic by topic.
    fn unserved<'a>(&self, image: &'a Image) -> Vec<Slot<'a>> {
        let of_topic = |topic: &'a Arc<Topic>| {
            let served = self.catalog.by_id(topic.id).map_or(0, |local| local.targets.len());
            (served..topic.partitions.len()).map(move |index| Slot { topic, index })
        };
        image.topics().flat_map(of_topic).collect()
    }

    fn create(&mut self, slots: &[Slot]) -> Result<(), LogError> {
        let taken = self.catalog.topics().flat_map(|local| local.directories.iter().flatten().copied());
        let places = opening::find_or_create(&self.dirs, slots, taken)?;
        self.add(slots, places);
        for slots in slots.chunk_by(|a, b| a.topic.id == b.topic.id) {
            let Slot { topic, index } = slots[0];
            let (name, count) = (&topic.name, topic.partitions.len());
            if index > 0 {
                tracing::info!("the topic {name} has grown to {count} partitions");
                continue;
            }
            tracing::info!("created the topic {name} with {count} partitions");
            for note in check_topic_overrides(&topic.overrides).unwrap_or_default() {
                tracing::warn!("topic {name}: {note}");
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

    fn discard(&self, directory: usize, folder: &std::path::Path, topic_id: uuid::Uuid) {
        match self.dirs.all()[directory].discard_folder(folder, topic_id) {
            // Whatever stays is removed at the next start.
            Ok(Some(discarded)) => {
                self.shared.workers.background.run(|| drop(std::fs::remove_dir_all(discarded)))
            }
            Ok(None) => {}
            Err(error) => tracing::warn!("{error}"),
        }
    }

    /// Opens the partitions and gives them to the shards. Returns the bytes scanned and the threads used.
    fn add(&mut self, slots: &[Slot], places: Vec<Place>) -> (u64, usize) {
        let first_key = PartitionKey(self.keys_made + 1);
        self.keys_made += slots.len() as u64;
        let (opened, threads) = opening::open(&self.dirs, &self.catalog.settings, slots, &places, first_key);
        let scanned = opened.iter().flatten().map(|(_, scanned)| scanned).sum();

        let mut opened = opened.into_iter().zip(places);
        let mut adopted: Vec<Vec<_>> = self.load.iter().map(|_| Vec::new()).collect();
        for slots in slots.chunk_by(|a, b| a.topic.id == b.topic.id) {
            let topic = slots[0].topic;
            let mut local = match self.catalog.by_id(topic.id) {
                Ok(local) => LocalTopic::clone(local),
                Err(_) => LocalTopic {
                    topic: topic.clone(),
                    settings: self.catalog.settings.topic(&topic.overrides),
                    targets: Vec::new(),
                    directories: Vec::new(),
                    node_id: self.shared.settings.node_id,
                },
            };
            // Dealing from the least loaded shard on keeps both the topic and the total even.
            let mut shards: Vec<_> = self.shared.mailboxes.shards().collect();
            shards.sort_by_key(|shard| self.load[shard.index()]);
            for (&owner, (opened, place)) in shards.iter().cycle().zip(opened.by_ref().take(slots.len())) {
                local.directories.push(place);
                local.targets.push(opened.map(|(partition, _)| {
                    let key = partition.key;
                    self.load[owner.index()] += 1;
                    adopted[owner.index()].push(partition);
                    Target { owner, key }
                }));
            }
            self.catalog.insert(local);
        }
        wait_for_all(|done| {
            self.command_each(adopted, |partitions| Command::Adopt(partitions, done.clone()))
        });
        (scanned, threads)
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

/// Names each setting that differs, and says which of them do less than in Kafka.
fn log_changes(
    owner: &str,
    before: &Overrides,
    after: &Overrides,
    check: fn(&Overrides) -> Result<Vec<String>, String>,
) {
    for name in before.keys().filter(|name| !after.contains_key(*name)) {
        tracing::info!("{owner}: {name} is back at its default");
    }
    for (name, value) in after.iter().filter(|(name, value)| before.get(*name) != Some(value)) {
        match check(&[(name.clone(), value.clone())].into()) {
            Ok(notes) if notes.is_empty() => {
                tracing::info!("{owner}: {name} is set to {:?}", excerpt(value, 120))
            }
            Ok(notes) => notes.iter().for_each(|note| tracing::warn!("{owner}: {note}")),
            Err(problem) => tracing::warn!("{owner}: a stored setting is left out: {problem}"),
        }
    }
}
