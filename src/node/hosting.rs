//! Keeps the folders, the shards' partitions and the catalog in step with the metadata.
//!
//! It runs on a thread of its own and takes one change at a time. A partition is in its shard before
//! the catalog names it, and has left its shard before its folder goes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use uuid::Uuid;

use super::findings::{self, Findings};
use super::opening::{self, Place, Slot, folder_of};
use super::parallel::in_parallel;
use super::settings_log::{log_changes, log_groups, log_topics};
use super::{NodeError, raise_level, wait_for_all};
use crate::broker::catalog::{Catalog, LocalTopic};
use crate::broker::ids::{PartitionKey, Target};
use crate::broker::shard::{Command, Message, Report, Shared, StoredPartition};
use crate::cluster::controller::RegistrationRequest;
use crate::cluster::metadata::{Image, PartitionId, Profile, Topic};
use crate::config::{check_broker_overrides, check_topic_overrides};
use crate::io::channel::{Receiver, RecvTimeoutError, unbounded};
use crate::io::fs;
use crate::storage::{Condition, DataDirs, LogError, LogHistory, ShutdownRecord, Stop, journal};

/// How soon folders that could not be made are tried again.
const RETRY: Duration = Duration::from_secs(1);

pub enum Order {
    /// Bring everything in step with this image, and then call back. The first has the broker's registration.
    Follow { image: Arc<Image>, broker_epoch: Option<i64>, then: Box<dyn FnOnce() + Send> },
    /// Close every partition cleanly.
    Stop,
}

pub struct Hosting {
    dirs: DataDirs,
    lineage: Arc<ShutdownRecord>,
    shared: Shared,
    published: Arc<ArcSwap<Catalog>>,
    catalog: Catalog,
    /// Replicas that stay closed until a restart.
    offline: BTreeSet<PartitionId>,
    /// Replicas whose folders could not be made or have vanished, as the controller has been told.
    unmade: BTreeSet<PartitionId>,
    /// Folders found at start that are no replica's by the image of then, which may have been behind.
    strays: Vec<(usize, PathBuf, PartitionId)>,
    /// This process, and the replicas that it has found to lack records, until the controller has heard of them.
    unconfirmed: Option<(Uuid, BTreeSet<PartitionId>)>,
    /// How many partitions each shard has.
    load: Vec<usize>,
    keys_made: u64,
}

impl Hosting {
    pub fn new(
        dirs: DataDirs,
        lineage: ShutdownRecord,
        shared: Shared,
        published: Arc<ArcSwap<Catalog>>,
    ) -> Self {
        let (load, mut catalog) =
            (vec![0; shared.mailboxes.shards().len()], Catalog::clone(&published.load()));
        catalog.directories = dirs.all().iter().map(|dir| dir.disk.clone()).collect();
        let lineage = catalog.lineage.insert(Arc::new(lineage)).clone();
        let (offline, unmade, strays) = Default::default();
        Self {
            dirs,
            lineage,
            shared,
            published,
            catalog,
            offline,
            unmade,
            strays,
            unconfirmed: None,
            load,
            keys_made: 0,
        }
    }

    /// Finishes what a crash interrupted, and opens every replica that has a folder. It makes none: the
    /// controller must first hear which are lost.
    pub fn recover(&mut self, image: &Arc<Image>, profile: Profile) -> Result<RegistrationRequest, LogError> {
        self.take_image(image);
        let mut present = BTreeSet::new();
        for (index, dir) in self.dirs.all().iter().enumerate() {
            for (folder, partition) in dir.claimed_folders()? {
                if image.topic_by_id(partition.0).is_none() && image.was_deleted(partition.0) {
                    self.discard(index, &folder, partition.0);
                    continue;
                }
                present.insert(partition);
                if !self.is_assigned(partition) {
                    self.strays.push((index, folder, partition));
                }
            }
        }
        let slots = self.unserved(image);
        let held =
            self.lineage.folders().unwrap_or_else(|| slots.iter().map(|slot| (slot.id(), None)).collect());
        let made: BTreeSet<_> = held.keys().chain(&present).copied().collect();
        let mut places = opening::find_at_start(&mut self.dirs, &slots, &made, &mut self.offline);
        let short = journal::replay(self.dirs.all(), &mut self.offline)?;
        for (slot, place) in slots.iter().zip(&mut places) {
            place.take_if(|_| self.offline.contains(&slot.id()));
        }
        self.catalog.missing_directories = self.dirs.missing();
        let (mut findings, stop) = (Findings::new(short), self.lineage.stop);
        let past = |slot: Slot| findings::past_of(slot, stop, held.get(&slot.id()).copied().flatten());
        let (scanned, threads) = self.add(&slots, places, past, Some(&mut findings))?;
        self.shared.metrics.recovery_scanned_bytes.set(scanned as usize);
        self.shared.metrics.recovery_threads.set(threads);
        tracing::info!(
            "opened {} partitions, and scanned {scanned} bytes of their logs",
            self.load.iter().sum::<usize>()
        );
        let lost: BTreeSet<_> =
            made.difference(&present).filter(|id| !self.offline.contains(id)).copied().collect();
        for &slot in slots.iter().filter(|slot| lost.contains(&slot.id())) {
            findings.note_lost(slot, past(slot));
        }
        self.unconfirmed =
            Some((profile.incarnation, findings.short_partitions().chain(lost.iter().copied()).collect()));
        // The file that stays does not name this process, which errs on the safe side.
        self.lineage
            .add_folders(made.into_iter(), |_| true)
            .unwrap_or_else(|error| tracing::warn!("{error}"));
        Ok(RegistrationRequest {
            profile,
            lost,
            offline: self.offline.clone(),
            ..findings.into_candidate(&self.lineage, &self.catalog)
        })
    }

    pub fn run(mut self, orders: &Receiver<Order>) -> Result<(), NodeError> {
        let (mut wait, mut is_stopping) = (Duration::MAX, false);
        while !is_stopping {
            let first = match orders.recv_timeout(wait) {
                Err(RecvTimeoutError::Disconnected) => Some(Order::Stop),
                first => first.ok(),
            };
            // Only the last of the images that have come matters.
            let (mut latest, mut callbacks) =
                ((self.catalog.image.clone(), self.catalog.broker_epoch), Vec::new());
            for order in first.into_iter().chain(orders.try_iter().take(orders.len())) {
                match order {
                    Order::Follow { image, broker_epoch, then } => {
                        latest = (image, broker_epoch);
                        callbacks.push(then);
                    }
                    Order::Stop => is_stopping = true,
                }
            }
            wait = Duration::MAX;
            if !is_stopping && let Err(error) = self.follow(&latest.0, latest.1) {
                tracing::error!(target: "spool::repeated", "{error}; trying again");
                wait = RETRY;
            }
            callbacks.into_iter().for_each(|then| then());
        }
        self.close()
    }

    fn close(mut self) -> Result<(), NodeError> {
        let partitions = self.release(
            self.catalog.topics().flat_map(|local| local.targets.iter().flatten().copied()).collect(),
        );
        // The controller may not have heard of a failure.
        let has_failed = self.dirs.all().iter().any(|dir| dir.disk.condition() == Condition::Offline);
        if (has_failed || partitions.iter().any(StoredPartition::has_failed))
            && self.lineage.distrust_unsynced().is_err()
        {
            ShutdownRecord::discard(self.dirs.primary().path());
        }
        let sound = partitions.iter().filter(|partition| !partition.has_failed());
        let held = sound.filter_map(|partition| Some((partition.id?, partition.held))).collect();
        let threads = (self.catalog.settings.recovery_threads * self.dirs.all().len()).max(8);
        let (outcomes, _) = in_parallel(partitions, threads, StoredPartition::close);
        let errors =
            outcomes.into_iter().filter_map(Result::err).inspect(|error| tracing::error!("{error}")).count();
        if errors > 0 {
            return Err(format!("{errors} partitions did not close; the next start recovers them").into());
        }
        self.lineage.close(held).unwrap_or_else(|error| tracing::warn!("{error}"));
        Ok(())
    }

    /// Changes of leader are published first, since folders take time.
    fn follow(&mut self, image: &Arc<Image>, broker_epoch: Option<i64>) -> Result<(), LogError> {
        if (self.catalog.image.index, self.catalog.broker_epoch) != (image.index, broker_epoch) {
            self.catalog.broker_epoch = broker_epoch;
            let defaults_changed = self.take_image(image);
            self.stop_unconfirmed(image);
            let unwanted = self.take_out_unwanted(image);
            self.reconfigure(image, defaults_changed);
            self.name_partitions(image);
            self.publish();
            self.remove(unwanted);
            self.clear_strays(image);
            self.close_vanished(image);
        }
        let slots = self.unserved(image);
        if slots.is_empty() {
            return Ok(());
        }
        let ids: BTreeSet<_> = slots.iter().map(|slot| slot.id()).collect();
        let outcome = self.make_folders(&slots).and_then(|places| {
            self.add(&slots, places, |slot| findings::past_of(slot, Stop::Unknown, None), None)
        });
        let before = std::mem::take(&mut self.unmade);
        let reports: Vec<_> = match outcome {
            // Nobody could take over.
            Err(error) if image.brokers().count() == 1 => return Err(error),
            Err(_) if ids == before => {
                self.unmade = ids;
                return outcome.map(drop);
            }
            Err(_) => {
                self.unmade = ids;
                self.unmade.iter().copied().map(Report::Failed).collect()
            }
            Ok(_) => {
                let opened = before.difference(&self.offline).copied().map(Report::Opened);
                opened.chain(ids.intersection(&self.offline).copied().map(Report::Failed)).collect()
            }
        };
        reports.into_iter().for_each(|report| drop(self.shared.reports.send(report)));
        self.name_partitions(image);
        self.publish();
        outcome.map(drop)
    }

    /// The lineage has each folder before the folder has a record.
    fn make_folders(&mut self, slots: &[Slot]) -> Result<Vec<Place>, LogError> {
        let taken = self.catalog.topics().flat_map(|local| local.directories.iter().flatten().copied());
        let places = opening::find_or_create(&self.dirs, slots, taken)?;
        let made: BTreeSet<_> = slots.iter().map(|slot| slot.id()).collect();
        // What an earlier folder held says nothing of a new one.
        match self.lineage.add_folders(made.iter().copied(), |id| self.is_assigned(id) && !made.contains(&id))
        {
            // A node that stands alone goes on without that directory, and has nobody to tell of a loss.
            Err(_)
                if self.dirs.primary().disk.condition() == Condition::Offline
                    && !self.shared.settings.cluster.is_open_to_peers() =>
            {
                Ok(places)
            }
            outcome => outcome.map(|()| places),
        }
    }

    /// A node that stands alone serves without a new registration while it has no room for one. Replicas that lack
    /// records then stay offline, since nothing would record their loss.
    fn stop_unconfirmed(&mut self, image: &Image) {
        let Some((incarnation, lacking)) = self.unconfirmed.take() else { return };
        let own = image.broker(self.shared.settings.node_id);
        if own.is_some_and(|broker| broker.profile.incarnation == incarnation) {
            return;
        }
        for (topic_id, index) in lacking {
            self.offline.insert((topic_id, index));
            let Ok(mut local) = self.catalog.by_id(topic_id).map(|local| LocalTopic::clone(local)) else {
                continue;
            };
            let target = local.targets.get_mut(index as usize).and_then(Option::take);
            self.catalog.insert(local);
            self.release(Vec::from_iter(target));
        }
    }

    fn is_assigned(&self, partition: PartitionId) -> bool {
        self.catalog
            .image
            .partition(partition)
            .is_some_and(|state| state.replicas.contains(&self.shared.settings.node_id))
    }

    /// Returns whether the broker's settings have changed.
    fn take_image(&mut self, image: &Arc<Image>) -> bool {
        raise_level(&self.dirs, image.level());
        let before = std::mem::replace(&mut self.catalog.image, image.clone());
        if before.index > 0 {
            log_topics(&before, image);
        }
        log_groups(&before, image, &self.shared.settings.groups);
        let own = Some(self.shared.settings.node_id);
        let mut has_changed = false;
        for (node, owner) in [(None, "every broker"), (own, "this broker")] {
            let (before, after) = (before.broker_overrides(node), image.broker_overrides(node));
            log_changes(owner, before, after, check_broker_overrides);
            has_changed |= before != after;
        }
        if has_changed {
            let (cluster, own) = (image.broker_overrides(None), image.broker_overrides(own));
            let (settings, reasons) = self.shared.settings.with_overrides_or_reasons(cluster, own);
            reasons.iter().for_each(|reason| tracing::warn!("{reason}"));
            self.catalog.settings = Arc::new(settings);
        }
        has_changed
    }

    /// Takes deleted topics, and replicas that have moved away, out of the catalog.
    fn take_out_unwanted(&mut self, image: &Image) -> Vec<(Arc<Topic>, usize, Option<Target>)> {
        let has_changed = |local: &&Arc<LocalTopic>| {
            image.topic_by_id(local.topic.id).is_none_or(|topic| !Arc::ptr_eq(topic, &local.topic))
        };
        let mut unwanted = Vec::new();
        for local in self.catalog.topics().filter(has_changed).cloned().collect::<Vec<_>>() {
            let mut local = LocalTopic::clone(&local);
            for (id, state) in local.topic.each_partition() {
                if state.replicas.contains(&local.node_id) && !self.is_assigned(id) {
                    let index = id.1 as usize;
                    local.directories.get_mut(index).map(Option::take);
                    unwanted.push((
                        local.topic.clone(),
                        index,
                        local.targets.get_mut(index).and_then(Option::take),
                    ));
                    self.offline.remove(&id);
                }
            }
            match image.topic_by_id(local.topic.id) {
                Some(_) => self.catalog.insert(local),
                None => self.catalog.remove(&local.topic),
            }
        }
        unwanted
    }

    fn remove(&mut self, unwanted: Vec<(Arc<Topic>, usize, Option<Target>)>) {
        let released = self.release(unwanted.iter().filter_map(|(_, _, target)| *target).collect());
        let mut released: BTreeMap<_, _> =
            released.into_iter().filter_map(|partition| Some((partition.id?, partition))).collect();
        for (topic, index, _) in unwanted {
            let (id, image) = ((topic.id, index as i32), &self.catalog.image);
            let has_moved = image
                .partition(id)
                .is_some_and(|state| state.partition_epoch > topic.partitions[index].partition_epoch);
            if !(has_moved || image.was_deleted(topic.id)) {
                tracing::error!(target: "spool::changes", "the metadata no longer has {}-{index} on this broker, and no record of its deletion or move; its folder is left as it is", topic.name);
                released
                    .remove(&id)
                    .map_or(Ok(()), StoredPartition::close)
                    .unwrap_or_else(|error| tracing::warn!("{error}"));
                continue;
            }
            // Every directory is searched, since an offline partition may be in two.
            for (directory, dir) in self.dirs.all().iter().enumerate() {
                self.discard(directory, &dir.folder(folder_of(&topic, index)), topic.id);
            }
        }
    }

    /// Closes the replicas whose folders were removed under them, so that they get new ones. Their partitions must
    /// no longer count on them, since an empty log would pass for what they had.
    fn close_vanished(&mut self, image: &Image) {
        let node_id = self.shared.settings.node_id;
        let mut targets = Vec::new();
        for &id in image.broker(node_id).iter().flat_map(|broker| &broker.offline) {
            let Ok(local) = self.catalog.by_id(id.0) else { continue };
            let index = id.1 as usize;
            let (Some(&Some(target)), Some(&Some(directory))) =
                (local.targets.get(index), local.directories.get(index))
            else {
                continue;
            };
            let is_spare =
                image.verifies_logs() && image.partition(id).is_some_and(|state| state.does_without(node_id));
            if is_spare && self.dirs.all()[directory].has_lost_only(folder_of(&local.topic, index)) {
                let name = &local.topic.name;
                tracing::warn!(target: "spool::changes", "{name}-{index} gets a new folder, and is copied from its leader");
                let mut local = LocalTopic::clone(local);
                (local.targets[index], local.directories[index]) = (None, None);
                self.catalog.insert(local);
                self.unmade.insert(id);
                targets.push(target);
            }
        }
        if !targets.is_empty() {
            self.publish();
            self.release(targets);
        }
    }

    /// Call it with an image that has this process's registration, and so all that its earlier selves saw.
    fn clear_strays(&mut self, image: &Image) {
        for (directory, folder, (topic_id, index)) in std::mem::take(&mut self.strays) {
            let topic = image.topic_by_id(topic_id).filter(|topic| topic.partition(index).is_some());
            let own_folder =
                topic.map(|topic| self.dirs.all()[directory].folder(folder_of(topic, index as usize)));
            match own_folder {
                _ if self.is_assigned((topic_id, index)) => {}
                Some(own) if own == folder => self.discard(directory, &folder, topic_id),
                None if image.was_deleted(topic_id) => self.discard(directory, &folder, topic_id),
                _ => tracing::warn!(
                    "{} belongs to no topic in the metadata, and is left as it is",
                    folder.display()
                ),
            }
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
            let settings = topic.settings(&self.catalog.settings);
            for target in local.targets.iter().flatten().filter(|_| settings != local.settings) {
                lists[target.owner.index()].push((target.key, settings));
            }
            self.catalog.insert(LocalTopic { topic, settings, ..LocalTopic::clone(&local) });
        }
        wait_for_all(|done| self.command_each(lists, |list| Command::Configure(list, done.clone())));
    }

    /// The topic's replicas that belong here, and have yet to be opened.
    fn unserved_of<'a>(&self, topic: &'a Arc<Topic>) -> impl Iterator<Item = Slot<'a>> {
        let targets = self.catalog.by_id(topic.id).map_or(&[][..], |local| &local.targets);
        let is_own =
            |slot: &Slot| slot.topic.partitions[slot.index].replicas.contains(&self.shared.settings.node_id);
        let slots = (0..topic.partitions.len()).map(move |index| Slot { topic, index });
        slots.filter(move |slot| {
            targets.get(slot.index).is_none_or(Option::is_none)
                && is_own(slot)
                && !self.offline.contains(&slot.id())
        })
    }

    fn unserved<'a>(&self, image: &'a Image) -> Vec<Slot<'a>> {
        image.topics().flat_map(|topic| self.unserved_of(topic)).collect()
    }

    /// A copy of the topic's entry in the catalog, or a new one, with room for every partition.
    fn entry_for(&self, topic: &Arc<Topic>) -> LocalTopic {
        let new = || LocalTopic {
            topic: topic.clone(),
            settings: topic.settings(&self.catalog.settings),
            targets: Vec::new(),
            directories: Vec::new(),
            node_id: self.shared.settings.node_id,
        };
        let mut local = self.catalog.by_id(topic.id).map_or_else(|_| new(), |local| LocalTopic::clone(local));
        local.targets.resize(topic.partitions.len(), None);
        local.directories.resize(topic.partitions.len(), None);
        local
    }

    /// Puts new topics and partitions into the catalog, unless they wait for folders here.
    fn name_partitions(&mut self, image: &Image) {
        for topic in image.topics() {
            let named = self.catalog.by_id(topic.id).map_or(0, |local| local.targets.len());
            if named < topic.partitions.len()
                && self.unserved_of(topic).all(|slot| slot.index < named || self.unmade.contains(&slot.id()))
            {
                self.catalog.insert(self.entry_for(topic));
            }
        }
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

    fn discard(&self, directory: usize, folder: &Path, topic_id: Uuid) {
        match self.dirs.all()[directory].discard_folder(folder, topic_id) {
            // Whatever stays is removed at the next start.
            Ok(Some(discarded)) => self.shared.workers.background.run(|| drop(fs::remove_dir_all(discarded))),
            Ok(None) => {}
            Err(error) => {
                self.dirs.all()[directory].disk.note(&error);
                tracing::warn!(target: "spool::repeated", "{error}; the next start removes the folder");
            }
        }
    }

    /// Opens the partitions and gives them to the shards. Returns the bytes scanned and the threads used.
    /// After the start, which alone has `findings`, a shortage leaves them all for the next attempt, and none offline.
    fn add(
        &mut self,
        slots: &[Slot],
        places: Vec<Place>,
        past: impl Fn(Slot) -> LogHistory + Sync,
        mut findings: Option<&mut Findings>,
    ) -> Result<(u64, usize), LogError> {
        let first_key = PartitionKey(self.keys_made + 1);
        self.keys_made += slots.len() as u64;
        let (opened, threads) = opening::open(
            &self.dirs,
            &self.catalog.settings,
            slots,
            &places,
            first_key,
            past,
            findings.is_none(),
        )?;
        let scanned = opened.iter().flatten().map(|(_, scanned)| scanned).sum();

        let mut opened = opened.into_iter().zip(places);
        let mut adopted: Vec<Vec<_>> = self.load.iter().map(|_| Vec::new()).collect();
        for slots in slots.chunk_by(|a, b| a.topic.id == b.topic.id) {
            let mut local = self.entry_for(slots[0].topic);
            // Dealing from the least loaded shard on keeps both the topic and the total even.
            let mut shards: Vec<_> = self.shared.mailboxes.shards().collect();
            shards.sort_by_key(|shard| self.load[shard.index()]);
            for ((slot, (opened, place)), &owner) in
                slots.iter().zip(opened.by_ref()).zip(shards.iter().cycle())
            {
                self.offline.extend((place.is_some() && opened.is_none()).then(|| slot.id()));
                local.directories[slot.index] = place;
                local.targets[slot.index] = opened.map(|(partition, _)| {
                    findings.iter_mut().for_each(|findings| findings.note(*slot, &partition));
                    let key = partition.key;
                    self.load[owner.index()] += 1;
                    adopted[owner.index()].push(partition);
                    Target { owner, key }
                });
            }
            self.catalog.insert(local);
        }
        wait_for_all(|done| {
            self.command_each(adopted, |partitions| Command::Adopt(partitions, done.clone()))
        });
        Ok((scanned, threads))
    }

    /// Takes partitions from their shards, once their I/O has finished.
    fn release(&mut self, targets: Vec<Target>) -> Vec<StoredPartition> {
        let mut keys: Vec<Vec<_>> = self.load.iter().map(|_| Vec::new()).collect();
        for target in targets {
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
