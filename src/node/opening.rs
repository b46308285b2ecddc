//! Finds or makes the folders of partitions, and opens them. Each that stays offline is reported here.

use std::sync::Arc;

use super::parallel::in_parallel;
use crate::config::Settings;
use crate::log::{DataDirs, LogError, PartitionFolder};
use crate::metadata::Topic;
use crate::shard::{PartitionKey, StoredPartition};

/// One partition of a topic.
#[derive(Clone, Copy)]
pub struct Slot<'a> {
    pub topic: &'a Arc<Topic>,
    pub index: usize,
}

/// The index of the data directory that has a partition's folder.
pub type Place = Option<usize>;

pub fn folder_of(topic: &Topic, index: usize) -> PartitionFolder<'_> {
    PartitionFolder { topic: &topic.name, topic_id: topic.id, index: index as i32 }
}

impl<'a> Slot<'a> {
    fn folder(self) -> PartitionFolder<'a> {
        folder_of(self.topic, self.index)
    }

    fn report_offline(self, cause: impl std::fmt::Display, remedy: &str) {
        tracing::error!("partition {}-{} is offline: {cause}. {remedy}", self.topic.name, self.index);
    }
}

/// A partition without a folder gets an empty one, unless a directory that may have its records is missing.
pub fn find_at_start(dirs: &mut DataDirs, slots: &[Slot]) -> Vec<Place> {
    let (mut places, mut absent) = (Vec::new(), Vec::new());
    for (position, slot) in slots.iter().enumerate() {
        let found = dirs.locate(slot.folder());
        match &found {
            Ok(None) => absent.push(position),
            Ok(Some(_)) => {}
            Err(error) => slot.report_offline(error, "Remove the cause and restart"),
        }
        places.push(found.unwrap_or_default());
    }
    let missing: Vec<_> = dirs.missing().iter().map(|path| path.display().to_string()).collect();
    if missing.is_empty() {
        for slot in absent.iter().map(|&position| slots[position]) {
            let (name, index) = (&slot.topic.name, slot.index);
            tracing::warn!("the folder {name}-{index} is missing, so the partition starts empty");
        }
        let taken: Vec<_> = places.iter().flatten().copied().collect();
        if let Err(error) = create(dirs, slots, &absent, &mut places, taken) {
            tracing::error!("{error}; partitions without a folder are offline until the next start");
        }
    } else if places.iter().all(Option::is_some) {
        tracing::info!("{} is gone, and no partition with it", missing.join(", "));
        dirs.forget_missing().unwrap_or_else(|error| tracing::warn!("{error}"));
    } else {
        let cause = format!("its folder was not found, and neither was {}", missing.join(", "));
        let remedy = format!(
            "Put that data directory back in log.dirs and restart; or, to give up its records, delete {} and restart",
            dirs.roster_path().display()
        );
        absent.iter().for_each(|&position| slots[position].report_offline(&cause, &remedy));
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
    let mut places: Vec<_> =
        slots.iter().map(|slot| dirs.locate(slot.folder()).unwrap_or_default()).collect();
    let absent: Vec<_> = (0..slots.len()).filter(|&position| places[position].is_none()).collect();
    let taken = taken.chain(places.iter().flatten().copied()).collect();
    create(dirs, slots, &absent, &mut places, taken).map(|()| places)
}

/// Makes folders for the slots at the positions in `absent`.
fn create(
    dirs: &DataDirs,
    slots: &[Slot],
    absent: &[usize],
    places: &mut [Place],
    taken: Vec<usize>,
) -> Result<(), LogError> {
    let mut counts = vec![0; dirs.all().len()];
    taken.into_iter().for_each(|directory| counts[directory] += 1);
    let folders: Vec<_> = absent.iter().map(|&position| slots[position].folder()).collect();
    for (&position, directory) in absent.iter().zip(dirs.create_folders(&folders, counts)?) {
        places[position] = Some(directory);
    }
    Ok(())
}

/// Opens each slot that has a place, under consecutive keys, and says how many bytes that scanned. Each
/// directory has threads of its own. Also returns how many threads ran.
pub fn open(
    dirs: &DataDirs,
    settings: &Settings,
    slots: &[Slot],
    places: &[Place],
    first_key: PartitionKey,
) -> (Vec<Option<(StoredPartition, u64)>>, usize) {
    let (mut queues, mut positions) = (vec![Vec::new(); dirs.all().len()], 0..);
    for slots in slots.chunk_by(|a, b| a.topic.id == b.topic.id) {
        let topic_settings = settings.topic(&slots[0].topic.overrides);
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
            let leader_epoch = slot.topic.partitions[slot.index].leader_epoch;
            let opened = StoredPartition::open(&dir.folder(slot.folder()), key, topic_settings, leader_epoch);
            (position, opened.inspect_err(|error| slot.report_offline(error, remedy(error))).ok())
        })
    });
    let mut opened: Vec<_> = slots.iter().map(|_| None).collect();
    let threads = by_directory.iter().map(|(_, threads)| threads).sum();
    for (position, partition) in by_directory.into_iter().flat_map(|(partitions, _)| partitions) {
        opened[position] = partition;
    }
    (opened, threads)
}

fn remedy(error: &LogError) -> &'static str {
    match error {
        LogError::Damaged { .. } => {
            "Nothing was cut. Restore the file and restart; or, to give up every record from the damage on, \
             delete spool.checkpoint in its folder and restart"
        }
        _ => "Remove the cause and restart",
    }
}
