//! The replicas' folders in the data directories, and the clean-shutdown record that lists them.
//!
//! The record has each folder before the folder has a record. A folder is deleted only if the metadata shows that its
//! topic was deleted or that its replica belongs elsewhere.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use uuid::Uuid;

use super::opening::{Assigned, Place};
use crate::broker::catalog::Catalog;
use crate::broker::shard::Shared;
use crate::cluster::metadata::{Image, PartitionId};
use crate::io::WorkerPool;
use crate::storage::{Condition, DataDirs, LogError, ShutdownRecord};

pub struct Folders {
    dirs: DataDirs,
    record: Arc<ShutdownRecord>,
    node_id: i32,
    has_peers: bool,
    background: WorkerPool,
    /// Folders found at start that the image of then did not assign here, each with the index of its directory. That
    /// image may have been behind.
    strays: Vec<(usize, PathBuf, PartitionId)>,
}

impl Folders {
    pub fn new(dirs: DataDirs, record: Arc<ShutdownRecord>, shared: &Shared) -> Self {
        let (node_id, has_peers) = (shared.settings.node_id, shared.settings.cluster.is_open_to_peers());
        let background = shared.workers.background.clone();
        Self { dirs, record, node_id, has_peers, background, strays: Vec::new() }
    }

    pub fn dirs(&self) -> &DataDirs {
        &self.dirs
    }

    pub fn shutdown_record(&self) -> &Arc<ShutdownRecord> {
        &self.record
    }

    /// Finishes the deletions that a crash interrupted, and returns the partitions that have a folder.
    pub fn scan(&mut self, image: &Image) -> Result<BTreeSet<PartitionId>, LogError> {
        let mut present = BTreeSet::new();
        for (index, dir) in self.dirs.all().iter().enumerate() {
            for (folder, partition) in dir.claimed_folders()? {
                if image.topic_by_id(partition.0).is_none() && image.was_deleted(partition.0) {
                    self.discard(index, &folder, partition.0);
                    continue;
                }
                present.insert(partition);
                if !image.is_assigned(partition, self.node_id) {
                    self.strays.push((index, folder, partition));
                }
            }
        }
        Ok(present)
    }

    /// At a start, finds the folders of the replicas, and adds to `offline` those that must not get an empty one: because theirs
    /// is in doubt, or because it was `made` and may be in a directory that is missing.
    pub fn find(
        &mut self,
        replicas: &[Assigned],
        made: &BTreeSet<PartitionId>,
        offline: &mut BTreeSet<PartitionId>,
    ) -> Vec<Place> {
        let (mut places, mut absent) = (Vec::new(), Vec::new());
        for replica in replicas {
            let found = self.dirs.locate(replica.folder());
            match &found {
                Ok(None) if made.contains(&replica.id()) => absent.push(replica),
                Ok(_) => {}
                Err(error) => {
                    replica.report_offline(error, "Remove the cause and restart");
                    offline.insert(replica.id());
                }
            }
            places.push(found.unwrap_or_default());
        }
        let missing: Vec<_> = self.dirs.missing().iter().map(|path| path.display().to_string()).collect();
        if missing.is_empty() {
            for replica in absent {
                tracing::error!(target: "spool::changes", "the folder {replica} is missing, so this replica has lost its records; it copies them from another, if there is one");
            }
        } else if absent.is_empty() && offline.is_empty() {
            tracing::info!("{} is gone, and no partition with it", missing.join(", "));
            self.dirs.forget_missing().unwrap_or_else(|error| tracing::warn!("{error}"));
        } else {
            let cause = format!("its folder was not found, and neither was {}", missing.join(", "));
            let remedy = format!(
                "Put that data directory back in log.dirs and restart; or, to go on without it, delete {} and restart",
                self.dirs.list_path().display()
            );
            absent.iter().for_each(|replica| replica.report_offline(&cause, &remedy));
            offline.extend(absent.iter().map(|replica| replica.id()));
        }
        places
    }

    /// Makes the folders of new replicas, of which a failed attempt may have made some.
    pub fn create(&self, replicas: &[Assigned], catalog: &Catalog) -> Result<Vec<Place>, LogError> {
        let locate = |replica: &Assigned| match self.dirs.locate(replica.folder()) {
            Err(error) if error.is_shortage() => Err(error),
            found => Ok(found.unwrap_or_default()),
        };
        let mut places: Vec<_> = replicas.iter().map(locate).collect::<Result<_, _>>()?;
        let absent: Vec<_> = (0..replicas.len()).filter(|&position| places[position].is_none()).collect();
        let mut counts = vec![0; self.dirs.all().len()];
        let taken = catalog.topics().flat_map(|local| &local.directories);
        taken.chain(&places).flatten().for_each(|directory| counts[*directory] += 1);
        let folders: Vec<_> = absent.iter().map(|&position| replicas[position].folder()).collect();
        for (&position, directory) in absent.iter().zip(self.dirs.create_folders(&folders, counts)?) {
            places[position] = Some(directory);
        }
        let made: BTreeSet<_> = replicas.iter().map(|replica| replica.id()).collect();
        // What an earlier folder held says nothing of a new one.
        let keeps = |id| catalog.image.is_assigned(id, self.node_id) && !made.contains(&id);
        match self.record.add_folders(made.iter().copied(), keeps) {
            // A single node goes on without the record's directory, and has nobody to tell of a loss.
            Err(_) if self.dirs.primary().disk.condition() == Condition::Offline && !self.has_peers => {
                Ok(places)
            }
            outcome => outcome.map(|()| places),
        }
    }

    /// Every directory is searched, since an offline partition may be in two.
    pub fn delete(&self, replica: Assigned) {
        for (directory, dir) in self.dirs.all().iter().enumerate() {
            self.discard(directory, &dir.folder(replica.folder()), replica.topic.id);
        }
    }

    /// Call it with an image that has this process's registration, and so all that earlier processes saw.
    pub fn clear_strays(&mut self, image: &Image) {
        for (directory, folder, id @ (topic_id, index)) in std::mem::take(&mut self.strays) {
            let topic = image.topic_by_id(topic_id).filter(|topic| topic.partition(index).is_some());
            let replica = topic.map(|topic| Assigned { topic, index: index as usize });
            match replica.map(|replica| self.dirs.all()[directory].folder(replica.folder())) {
                _ if image.is_assigned(id, self.node_id) => {}
                Some(own) if own == folder => self.discard(directory, &folder, topic_id),
                None if image.was_deleted(topic_id) => self.discard(directory, &folder, topic_id),
                _ => tracing::warn!(
                    "{} belongs to no topic in the metadata, and is left as it is",
                    folder.display()
                ),
            }
        }
    }

    /// Records that a disk or a replica has failed, since the controller may not have heard of it.
    pub fn record_failures(&self, has_failed_replica: bool) {
        let has_failed_disk = self.dirs.all().iter().any(|dir| dir.disk.condition() == Condition::Offline);
        if has_failed_disk || has_failed_replica {
            self.record.distrust_unsynced();
        }
    }

    fn discard(&self, directory: usize, folder: &Path, topic_id: Uuid) {
        match self.dirs.all()[directory].discard_folder(folder, topic_id) {
            Ok(Some(remove)) => self.background.run(remove),
            Ok(None) => {}
            Err(error) => {
                self.dirs.all()[directory].disk.note(&error);
                tracing::warn!(target: "spool::repeated", "{error}; the next start removes the folder");
            }
        }
    }
}
