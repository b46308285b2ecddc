//! Keeps the replicas' folders, the shards' partitions and the catalog in step with the metadata.
//!
//! It runs on a thread of its own and takes one change at a time. A partition is in its shard before
//! the catalog names it, and has left its shard before its folder goes. Each part owns its state, and
//! [`ReplicaManager`] alone connects them.

mod catalog_writer;
mod folders;
mod offline;
mod opening;
mod recovery;
mod settings_log;
mod shard_set;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;

use super::{NodeError, in_parallel, raise_level};
use crate::broker::catalog::Catalog;
use crate::broker::replica::StoredPartition;
use crate::broker::shard::Shared;
use crate::cluster::controller::RegistrationRequest;
use crate::cluster::metadata::{Image, Profile};
use crate::io::channel::{Receiver, RecvTimeoutError};
use crate::metrics::Metrics;
use crate::storage::{DataDirs, LogError, ShutdownRecord, Stop, journal};
use catalog_writer::{CatalogWriter, Removed};
use folders::Folders;
use offline::OfflineReplicas;
use opening::{Assigned, Opened, Place};
use recovery::{RecoveryReport, history_of};
use shard_set::ShardSet;

/// How soon folders that could not be made are tried again.
const RETRY: Duration = Duration::from_secs(1);

/// The node's image and the broker's epoch. They are not queued, so none pile up while a disk holds the manager up.
pub type Latest = Arc<ArcSwap<(Arc<Image>, Option<i64>)>>;

pub enum Update {
    /// Bring everything in step with the latest image, and then call back. The first follows the broker's registration.
    Follow { latest: Latest, then: Box<dyn FnOnce() + Send> },
    /// A data directory is offline, which the next start has to know however this process ends.
    DiskFailed,
    /// Close every partition cleanly.
    Stop,
}

pub struct ReplicaManager {
    node_id: i32,
    metrics: Arc<Metrics>,
    folders: Folders,
    catalog: CatalogWriter,
    shards: ShardSet,
    offline: OfflineReplicas,
}

impl ReplicaManager {
    pub fn new(
        dirs: DataDirs,
        record: ShutdownRecord,
        shared: &Shared,
        published: Arc<ArcSwap<Catalog>>,
    ) -> Self {
        let record = Arc::new(record);
        Self {
            node_id: shared.settings.node_id,
            metrics: shared.metrics.clone(),
            catalog: CatalogWriter::new(published, &dirs, record.clone()),
            folders: Folders::new(dirs, record, shared),
            shards: ShardSet::new(shared.mailboxes.clone()),
            offline: OfflineReplicas::new(shared.reports.clone()),
        }
    }

    /// Finishes what a crash interrupted, and opens every replica that has a folder. It makes none: the
    /// controller must first hear which are lost.
    pub fn recover(&mut self, image: &Arc<Image>, profile: Profile) -> Result<RegistrationRequest, LogError> {
        raise_level(self.folders.dirs(), image.level());
        self.catalog.set_image(image, None);
        let (present, record) = (self.folders.scan(image)?, self.folders.shutdown_record().clone());
        let (replicas, mut offline) = (self.catalog.unopened(image, &self.offline), BTreeSet::new());
        let held = record.folders().unwrap_or_else(|| replicas.iter().map(|it| (it.id(), None)).collect());
        let made: BTreeSet<_> = held.keys().chain(&present).copied().collect();
        let mut places = self.folders.find(&replicas, &made, &mut offline);
        let mut report = RecoveryReport::new(journal::replay(self.folders.dirs().all(), &mut offline)?);
        for (replica, place) in replicas.iter().zip(&mut places) {
            place.take_if(|_| offline.contains(&replica.id()));
        }
        self.offline.add(offline);
        self.catalog.set_missing_directories(self.folders.dirs().missing());

        let history = |it: Assigned| history_of(it, record.stop, held.get(&it.id()).copied().flatten());
        let (keys, settings) = (self.shards.new_keys(replicas.len()), &self.catalog.current().settings);
        let (opened, threads) =
            opening::open(self.folders.dirs(), settings, &replicas, &places, keys, history, false)?;
        let scanned: u64 = opened.iter().flatten().map(|(_, scanned)| scanned).sum();
        for (replica, opened) in replicas.iter().zip(&opened) {
            opened.iter().for_each(|(partition, _)| report.note(*replica, partition));
        }
        self.adopt(&replicas, places, opened);
        self.metrics.recovery_scanned_bytes.set(scanned as usize);
        self.metrics.recovery_threads.set(threads);
        tracing::info!(
            "opened {} partitions, and scanned {scanned} bytes of their logs",
            self.shards.partitions()
        );

        let offline = self.offline.until_restart().clone();
        let lost = &(&made - &present) - &offline;
        for &replica in replicas.iter().filter(|replica| lost.contains(&replica.id())) {
            report.note_lost(replica, history(replica));
        }
        self.offline.await_registration(profile.incarnation, report.short_partitions().chain(lost.clone()));
        // If this fails, the old file stays. It does not name this process, which errs on the safe side.
        record.add_folders(made.into_iter(), |_| true).unwrap_or_else(|error| tracing::warn!("{error}"));
        Ok(RegistrationRequest {
            profile,
            lost,
            offline,
            ..report.into_request(&record, self.catalog.current())
        })
    }

    pub fn run(mut self, updates: &Receiver<Update>) -> Result<(), NodeError> {
        let (mut wait, mut is_stopping) = (Duration::MAX, false);
        let mut followed = None;
        while !is_stopping {
            let first = match updates.recv_timeout(wait) {
                Err(RecvTimeoutError::Disconnected) => Some(Update::Stop),
                first => first.ok(),
            };
            let mut callbacks = Vec::new();
            for update in first.into_iter().chain(updates.try_iter().take(updates.len())) {
                match update {
                    Update::Follow { latest, then } => {
                        followed = Some(latest);
                        callbacks.push(then);
                    }
                    Update::DiskFailed => self.folders.record_failures(false),
                    Update::Stop => is_stopping = true,
                }
            }
            wait = Duration::MAX;
            if !is_stopping && let Some(latest) = &followed {
                let (image, broker_epoch) = &*latest.load_full();
                self.follow(image, *broker_epoch);
                if let Err(error) = self.open_new(image) {
                    tracing::error!(target: "spool::repeated", "{error}; trying again");
                    wait = RETRY;
                }
            }
            callbacks.into_iter().for_each(|then| then());
        }
        self.close()
    }

    fn close(mut self) -> Result<(), NodeError> {
        let catalog = self.catalog.current();
        let partitions =
            self.shards.release(catalog.topics().flat_map(|it| it.targets.iter().flatten().copied()));
        self.folders.record_failures(partitions.iter().any(StoredPartition::has_failed));
        let sound = partitions.iter().filter(|partition| !partition.has_failed());
        let held = sound.filter_map(|partition| Some((partition.id?, partition.held))).collect();
        let threads = (catalog.settings.recovery_threads * catalog.directories.len()).max(8);
        let (outcomes, _) = in_parallel(partitions, threads, StoredPartition::close);
        let errors =
            outcomes.into_iter().filter_map(Result::err).inspect(|error| tracing::error!("{error}")).count();
        if errors > 0 {
            return Err(format!("{errors} partitions did not close; the next start recovers them").into());
        }
        self.folders.shutdown_record().close(held).unwrap_or_else(|error| tracing::warn!("{error}"));
        Ok(())
    }

    /// Does all but open new replicas. Changes of leader are published first, since folders take time.
    fn follow(&mut self, image: &Arc<Image>, broker_epoch: Option<i64>) {
        let current = self.catalog.current();
        if (current.image.index, current.broker_epoch) == (image.index, broker_epoch) {
            return;
        }
        raise_level(self.folders.dirs(), image.level());
        let defaults_changed = self.catalog.set_image(image, broker_epoch);
        let unreported = self.offline.check_registration(image.broker(self.node_id));
        self.shards.release(unreported.into_iter().filter_map(|id| self.catalog.take_target(id)));
        let removed = self.catalog.remove_unassigned();
        removed.iter().for_each(|replica| self.offline.forget(replica.id()));
        self.shards.configure(self.catalog.update_topics(defaults_changed));
        self.catalog.add_partitions(&self.offline);
        self.catalog.publish(&self.shards);
        self.delete(removed, image);
        self.folders.clear_strays(image);
        self.close_vanished(image);
    }

    /// Makes the folders of the replicas that are new here, and opens them. A shortage leaves them all for the next
    /// attempt.
    fn open_new(&mut self, image: &Image) -> Result<(), LogError> {
        let replicas = self.catalog.unopened(image, &self.offline);
        if replicas.is_empty() {
            return Ok(());
        }
        let outcome = self.folders.create(&replicas, self.catalog.current()).and_then(|places| {
            let (keys, settings) = (self.shards.new_keys(replicas.len()), &self.catalog.current().settings);
            let history = |replica: Assigned| history_of(replica, Stop::Unknown, None);
            let (opened, _) =
                opening::open(self.folders.dirs(), settings, &replicas, &places, keys, history, true)?;
            self.adopt(&replicas, places, opened);
            Ok(())
        });
        let ids = replicas.iter().map(|replica| replica.id()).collect();
        let has_changed = match outcome {
            Ok(()) => {
                self.offline.report_opened(&ids);
                true
            }
            Err(_) => self.offline.report_without_folders(ids, image),
        };
        if has_changed {
            self.catalog.add_partitions(&self.offline);
            self.catalog.publish(&self.shards);
        }
        outcome
    }

    /// Gives the partitions to the shards and enters them in the catalog. One that did not open is offline.
    fn adopt(&mut self, replicas: &[Assigned], places: Vec<Place>, opened: Vec<Opened>) {
        assert!(places.len() == replicas.len() && opened.len() == replicas.len());
        let (mut results, mut adopted) = (opened.into_iter().zip(places), Vec::new());
        for replicas in replicas.chunk_by(|a, b| a.topic.id == b.topic.id) {
            let mut owners = self.shards.least_loaded_first().into_iter().cycle();
            self.catalog.edit_topic(replicas[0].topic, |local| {
                for ((replica, (opened, place)), owner) in replicas.iter().zip(&mut results).zip(&mut owners)
                {
                    local.directories[replica.index] = place;
                    if let Some((partition, _)) = opened {
                        local.targets[replica.index] = Some(self.shards.assign(owner, partition.key));
                        adopted.push((owner, partition));
                    } else if place.is_some() {
                        self.offline.add([replica.id()]);
                    }
                }
            });
        }
        self.shards.adopt(adopted);
    }

    /// Deletes a replica's folder only if the metadata shows that its topic was deleted or that it has moved.
    fn delete(&mut self, removed: Vec<Removed>, image: &Image) {
        let released = self.shards.release(removed.iter().filter_map(|replica| replica.target));
        let mut released: BTreeMap<_, _> =
            released.into_iter().filter_map(|partition| Some((partition.id?, partition))).collect();
        for replica in &removed {
            let (id, Removed { topic, index, .. }) = (replica.id(), replica);
            let epoch = topic.partitions[*index].partition_epoch;
            if image.partition(id).is_some_and(|now| now.partition_epoch > epoch)
                || image.was_deleted(topic.id)
            {
                self.folders.delete(Assigned { topic, index: *index });
                continue;
            }
            tracing::error!(target: "spool::changes", "the metadata no longer has {}-{index} on this broker, and no record of its deletion or move; its folder is left as it is", topic.name);
            if let Some(Err(error)) = released.remove(&id).map(StoredPartition::close) {
                tracing::warn!("{error}");
            }
        }
    }

    /// Closes the replicas whose folders were removed under them, so that they get new ones. Their partitions must
    /// no longer count on them, since an empty log would pass for what they had.
    fn close_vanished(&mut self, image: &Image) {
        let mut targets = Vec::new();
        for &id in image.broker(self.node_id).iter().flat_map(|broker| &broker.offline) {
            let Some((replica, directory)) = self.catalog.open_replica(id) else { continue };
            let is_spare =
                image.verifies_logs() && image.partition(id).is_some_and(|it| it.does_without(self.node_id));
            if is_spare && self.folders.dirs().all()[directory].has_lost_only(replica.folder()) {
                tracing::warn!(target: "spool::changes", "{replica} gets a new folder, and is copied from its leader");
                targets.extend(self.catalog.take_target(id));
                self.catalog.forget_directory(id);
                self.offline.note_vanished(id);
            }
        }
        if !targets.is_empty() {
            self.catalog.publish(&self.shards);
            self.shards.release(targets);
        }
    }
}
