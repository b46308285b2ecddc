//! Finds or makes the folders of partitions, and opens them. Each that stays offline is reported here.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::parallel::in_parallel;
use crate::broker::ids::PartitionKey;
use crate::broker::shard::StoredPartition;
use crate::cluster::metadata::{PartitionId, Topic};
use crate::config::Settings;
use crate::storage::{DataDirs, LogError, LogHistory, PartitionFolder};

/// One partition of a topic.
#[derive(Clone, Copy)]
pub struct Slot<'a> {
    pub topic: &'a Arc<Topic>,
    pub index: usize,
}

/// The index of the data directory that has a partition's folder.
pub type Place = Option<usize>;

/// A partition and the bytes that opening it scanned, unless it is offline.
type Opened = Option<(StoredPartition, u64)>;

pub fn folder_of(topic: &Topic, index: usize) -> PartitionFolder<'_> {
    PartitionFolder { topic: &topic.name, topic_id: topic.id, index: index as i32 }
}

impl<'a> Slot<'a> {
    pub fn id(self) -> PartitionId {
        (self.topic.id, self.index as i32)
    }

    fn folder(self) -> PartitionFolder<'a> {
        folder_of(self.topic, self.index)
    }

    fn report_offline(self, cause: impl std::fmt::Display, remedy: &str) {
        tracing::error!("partition {}-{} is offline: {cause}. {remedy}", self.topic.name, self.index);
    }
}

/// Finds the folders of the slots, and adds to `offline` those that must not get an empty one: because theirs
/// is in doubt, or because it was `made` and may be in a directory that is missing.
pub fn find_at_start(
    dirs: &mut DataDirs,
    slots: &[Slot],
    made: &BTreeSet<PartitionId>,
    offline: &mut BTreeSet<PartitionId>,
) -> Vec<Place> {
    let (mut places, mut absent) = (Vec::new(), Vec::new());
    for slot in slots {
        let found = dirs.locate(slot.folder());
        match &found {
            Ok(None) if made.contains(&slot.id()) => absent.push(slot),
            Ok(_) => {}
            Err(error) => {
                slot.report_offline(error, "Remove the cause and restart");
                offline.insert(slot.id());
            }
        }
        places.push(found.unwrap_or_default());
    }
    let missing: Vec<_> = dirs.missing().iter().map(|path| path.display().to_string()).collect();
    if missing.is_empty() {
        for Slot { topic, index } in absent {
            tracing::error!(target: "spool::changes", "the folder {}-{index} is missing, so this replica has lost its records; it copies them from another, if there is one", topic.name);
        }
    } else if absent.is_empty() && offline.is_empty() {
        tracing::info!("{} is gone, and no partition with it", missing.join(", "));
        dirs.forget_missing().unwrap_or_else(|error| tracing::warn!("{error}"));
    } else {
        let cause = format!("its folder was not found, and neither was {}", missing.join(", "));
        let remedy = format!(
            "Put that data directory back in log.dirs and restart; or, to go on without it, delete {} and restart",
            dirs.list_path().display()
        );
        absent.iter().for_each(|slot| slot.report_offline(&cause, &remedy));
        offline.extend(absent.iter().map(|slot| slot.id()));
    }
    places
}

/// For new partitions, of which an attempt that failed may have made some. `taken` has the place of each
/// partition that the broker has already.
pub fn find_or_create(
    dirs: &DataDirs,
    slots: &[Slot],
    taken: impl Iterator<Item = usize>,
) -> Result<Vec<Place>, LogError> {
    let locate = |slot: &Slot| match dirs.locate(slot.folder()) {
        Err(error) if error.is_shortage() => Err(error),
        found => Ok(found.unwrap_or_default()),
    };
    let mut places: Vec<_> = slots.iter().map(locate).collect::<Result<_, _>>()?;
    let absent: Vec<_> = (0..slots.len()).filter(|&position| places[position].is_none()).collect();
    let mut counts = vec![0; dirs.all().len()];
    taken.chain(places.iter().flatten().copied()).for_each(|directory| counts[directory] += 1);
    let folders: Vec<_> = absent.iter().map(|&position| slots[position].folder()).collect();
    for (&position, directory) in absent.iter().zip(dirs.create_folders(&folders, counts)?) {
        places[position] = Some(directory);
    }
    Ok(places)
}

/// Opens each slot that has a place, under consecutive keys, and says how many bytes that scanned. Each
/// directory has threads of its own. Also returns how many threads ran. A shortage is an error if the caller
/// `may_retry`.
pub fn open(
    dirs: &DataDirs,
    settings: &Settings,
    slots: &[Slot],
    places: &[Place],
    first_key: PartitionKey,
    past: impl Fn(Slot) -> LogHistory + Sync,
    may_retry: bool,
) -> Result<(Vec<Opened>, usize), LogError> {
    let (mut queues, mut positions) = (vec![Vec::new(); dirs.all().len()], 0..);
    for slots in slots.chunk_by(|a, b| a.topic.id == b.topic.id) {
        let topic_settings = slots[0].topic.settings(settings);
        for position in positions.by_ref().take(slots.len()) {
            if let Some(directory) = places[position] {
                queues[directory].push((position, topic_settings));
            }
        }
    }
    let work: Vec<_> = dirs.all().iter().zip(queues).filter(|(_, queue)| !queue.is_empty()).collect();
    let (by_directory, _) = in_parallel(work, dirs.all().len(), |(dir, queue)| {
        in_parallel(queue, settings.recovery_threads, |(position, topic_settings): (usize, _)| {
            let (slot, key) = (slots[position], PartitionKey(first_key.0 + position as u64));

            let opened = StoredPartition::open(&dir.folder(slot.folder()), key, topic_settings, past(slot));
            (position, opened.map(|(partition, scanned)| (partition.on_disk(dir.disk.clone()), scanned)))
        })
    });
    let mut opened: Vec<_> = slots.iter().map(|_| None).collect();
    let threads = by_directory.iter().map(|(_, threads)| threads).sum();
    for (position, partition) in by_directory.into_iter().flat_map(|(partitions, _)| partitions) {
        match partition {
            Ok(partition) => opened[position] = Some(partition),
            Err(error) if may_retry && error.is_shortage() => return Err(error),
            Err(error) => slots[position].report_offline(&error, remedy(&error)),
        }
    }
    Ok((opened, threads))
}

fn remedy(error: &LogError) -> &'static str {
    match error {
        LogError::Damaged { .. } => {
            "Nothing was cut. Restore the folder and restart; or move it away, and the replica copies another or waits \
             for spool cluster accept-loss"
        }
        _ => "Remove the cause and restart",
    }
}
