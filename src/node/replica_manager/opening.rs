//! Opens the logs of replicas in parallel, and logs each that stays offline.

use std::fmt;
use std::sync::Arc;

use crate::broker::ids::PartitionKey;
use crate::broker::replica::StoredPartition;
use crate::cluster::metadata::{PartitionId, PartitionState, Topic};
use crate::config::Settings;
use crate::node::in_parallel;
use crate::storage::{DataDirs, LogError, LogHistory, PartitionFolder};

/// A replica that the metadata assigns to this broker.
#[derive(Clone, Copy)]
pub struct Assigned<'a> {
    pub topic: &'a Arc<Topic>,
    pub index: usize,
}

/// The index of the data directory that has a partition's folder.
pub type Place = Option<usize>;

/// A partition and the bytes that opening it scanned, unless it is offline.
pub type Opened = Option<(StoredPartition, u64)>;

impl<'a> Assigned<'a> {
    pub fn id(self) -> PartitionId {
        (self.topic.id, self.index as i32)
    }

    pub fn state(self) -> &'a PartitionState {
        &self.topic.partitions[self.index]
    }

    pub fn folder(self) -> PartitionFolder<'a> {
        PartitionFolder { topic: &self.topic.name, topic_id: self.topic.id, index: self.index as i32 }
    }

    pub fn report_offline(self, cause: impl fmt::Display, remedy: &str) {
        tracing::error!("partition {self} is offline: {cause}. {remedy}");
    }
}

impl fmt::Display for Assigned<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}-{}", self.topic.name, self.index)
    }
}

/// Opens each replica that has a place, under consecutive keys, and says how many bytes that scanned. Each
/// directory has threads of its own. Also returns how many threads ran. A shortage is an error if the caller
/// `may_retry`.
pub fn open(
    dirs: &DataDirs,
    settings: &Settings,
    replicas: &[Assigned],
    places: &[Place],
    first_key: PartitionKey,
    history: impl Fn(Assigned) -> LogHistory + Sync,
    may_retry: bool,
) -> Result<(Vec<Opened>, usize), LogError> {
    let (mut queues, mut positions) = (vec![Vec::new(); dirs.all().len()], 0..);
    for replicas in replicas.chunk_by(|a, b| a.topic.id == b.topic.id) {
        let topic_settings = replicas[0].topic.settings(settings);
        for position in positions.by_ref().take(replicas.len()) {
            if let Some(directory) = places[position] {
                queues[directory].push((position, topic_settings));
            }
        }
    }
    let work: Vec<_> = dirs.all().iter().zip(queues).filter(|(_, queue)| !queue.is_empty()).collect();
    let (by_directory, _) = in_parallel(work, dirs.all().len(), |(dir, queue)| {
        in_parallel(queue, settings.recovery_threads, |(position, topic_settings): (usize, _)| {
            let (replica, key) = (replicas[position], PartitionKey(first_key.0 + position as u64));
            let opened =
                StoredPartition::open(&dir.folder(replica.folder()), key, topic_settings, history(replica));
            (position, opened.map(|(partition, scanned)| (partition.on_disk(dir.disk.clone()), scanned)))
        })
    });
    let mut opened: Vec<_> = replicas.iter().map(|_| None).collect();
    let threads = by_directory.iter().map(|(_, threads)| threads).sum();
    for (position, partition) in by_directory.into_iter().flat_map(|(partitions, _)| partitions) {
        match partition {
            Ok(partition) => opened[position] = Some(partition),
            Err(error) if may_retry && error.is_shortage() => return Err(error),
            Err(error) => replicas[position].report_offline(&error, remedy(&error)),
        }
    }
    Ok((opened, threads))
}

fn remedy(error: &LogError) -> &'static str {
    match error {
        LogError::Damaged { .. } => {
            "Nothing was truncated. Restore the folder and restart; or move it away, and the replica copies another or waits \
             for spool cluster accept-loss"
        }
        _ => "Remove the cause and restart",
    }
}
