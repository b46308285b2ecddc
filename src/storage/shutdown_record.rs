//! What a broker knows of its own past, so that it can tell the controller what it may have lost.
//!
//! Its logs have all that an earlier process wrote if that process closed them, or if the machine has not
//! restarted and the disks have stayed mounted since, because the page cache outlives a process. Otherwise they
//! have what was synced. A folder that it once made and no longer finds is lost, whereas one that it never made
//! held nothing. And a folder with less than it held a few seconds before the stop is an older copy.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use uuid::Uuid;

use super::directories::DataDirs;
use super::directory::METADATA_DIR;
use super::disk::Disk;
use super::error::LogError;
use super::files;
use super::stored::{self, Format};
use crate::config::Level;
use crate::io::fs;
use crate::io::thread::{Mutex, MutexGuard};
use crate::protocol::wire::{Malformed, Reader, layout};

pub(super) const FILE: &str = "spool.lineage";
/// Version 2 goes on where version 1 ends: the mounts, every start with its trust, and what each folder holds.
pub(super) const FORMAT: Format = Format { kind: *b"SPLN", version: 2 };
/// Only the last process that registered matters, and starts may fail before they do.
const REMEMBERED_STARTS: usize = 32;
const INCOMPLETE: &str = "the broker's replicas count as perhaps incomplete until they have caught up";

type PartitionId = (Uuid, i32);

/// How the last process ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stop {
    Closed,
    /// Without closing its logs, whose writes the page cache has kept.
    Killed,
    /// Perhaps in a power cut, or after a failed sync.
    #[default]
    Unknown,
}

/// The committed records that a folder has synced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SyncedRange {
    pub start_offset: i64,
    pub end_offset: i64,
    /// That of the last of them, or -1.
    pub last_epoch: i32,
}

layout!(SyncedRange { start_offset: i64, end_offset: i64, last_epoch: i32 });

/// Is stored for a folder whose range is unknown.
const NO_RANGE: SyncedRange = SyncedRange { start_offset: -1, end_offset: -1, last_epoch: -1 };

/// How much of a process's writes the logs are sure to have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trust {
    Nothing,
    Synced,
    All,
}

pub struct ShutdownRecord {
    path: PathBuf,
    disk: Arc<Disk>,
    boot_id: Uuid,
    /// Differs in a copy of the directory.
    original: u64,
    /// Differs once a disk has been mounted again.
    mounts: u64,
    pub stop: Stop,
    /// The directory is from before the process that registered last.
    pub is_rolled_back: bool,
    /// No reactor takes this lock.
    contents: Mutex<Contents>,
}

#[derive(Default)]
struct Contents {
    /// This one is the last.
    starts: Vec<(Uuid, Trust)>,
    /// The partitions that have had a folder here. `None` if that is unknown.
    folders: Option<BTreeMap<PartitionId, Option<SyncedRange>>>,
    is_closed: bool,
}

impl ShutdownRecord {
    /// `boot_id` is nil if it is unknown. `registered` is the last process that the cluster has heard of.
    pub fn read(
        dirs: &DataDirs,
        boot_id: Uuid,
        registered: Option<Uuid>,
        incarnation: Uuid,
    ) -> Result<Self, LogError> {
        let home = dirs.primary();
        let (inode, born) = files::identity(&home.path().join(METADATA_DIR))?;
        let mut record = Self {
            path: home.path().join(FILE),
            disk: home.disk.clone(),
            boot_id,
            original: inode ^ born as u64,
            mounts: dirs.all().iter().map(|dir| fs::mount_id(dir.path())).fold(0, u64::wrapping_add),
            stop: Stop::Unknown,
            is_rolled_back: false,
            contents: Mutex::default(),
        };
        let mut contents =
            match FORMAT.read(&record.path.clone(), |reader| record.parse(reader, dirs, registered)) {
                Err(error @ LogError::Damaged { .. }) => {
                    tracing::warn!("{error}; {INCOMPLETE}");
                    Contents::default()
                }
                stored => stored?.unwrap_or_default(),
            };
        if let Some(last) = registered
            .filter(|last| !record.is_rolled_back && contents.starts.iter().all(|(id, _)| id != last))
        {
            contents.starts.insert(0, (last, Trust::Nothing));
        }
        let oldest_kept = contents.starts.len().saturating_sub(REMEMBERED_STARTS);
        contents.starts.extract_if(..oldest_kept, |(id, _)| Some(*id) != registered).for_each(drop);
        contents.starts.push((incarnation, Trust::All));
        record.contents = Mutex::new(contents);
        Ok(record)
    }

    fn parse(
        &mut self,
        reader: &mut Reader,
        dirs: &DataDirs,
        registered: Option<Uuid>,
    ) -> Result<Contents, Malformed> {
        let is_same_boot = reader.uuid()? == self.boot_id && !self.boot_id.is_nil();
        let (is_original, was_closed) = (reader.u64()? == self.original, reader.u8()? == 1);
        let mut starts: Vec<_> = reader.array(|reader| Ok((reader.uuid()?, Trust::All)))?;
        let mut folders: BTreeMap<_, _> =
            reader.array(|reader| Ok(((reader.uuid()?, reader.i32()?), None)))?;
        // A process that wrote version 1 may not have synced what it committed.
        let (mut is_still_cached, mut after_power_cut) = (is_same_boot, Trust::Nothing);
        if !reader.rest().is_empty() {
            (is_still_cached, after_power_cut) =
                (reader.u64()? == self.mounts && is_same_boot, Trust::Synced);
            starts = reader.array(read_start)?;
            for held in folders.values_mut() {
                *held = Some(SyncedRange::read(reader)?).filter(|stored| stored.start_offset >= 0);
            }
            self.is_rolled_back = registered.is_some_and(|last| starts.iter().all(|(id, _)| *id != last));
        }
        let most = match (is_original, was_closed, is_still_cached) {
            (false, ..) => Trust::Nothing,
            (true, ..) if matches!(files::stat(&self.path), Ok((_, 0))) => Trust::Nothing,
            (true, false, _) if self.has_replaced_folder(dirs, &folders) => Trust::Nothing,
            (true, false, false) => after_power_cut,
            (true, ..) => Trust::All,
        };
        starts.iter_mut().for_each(|(_, trust)| *trust = most.min(*trust));
        if starts.last().is_some_and(|(_, trust)| *trust == Trust::All) {
            self.stop = if was_closed { Stop::Closed } else { Stop::Killed };
        }
        Ok(Contents { starts, folders: Some(folders), is_closed: false })
    }

    /// A folder is made before the record lists it, so one that is younger than the record is a copy. Without a clean
    /// stop nothing tells whether that has the last records. A birth in the future shows only a clock that was set back.
    fn has_replaced_folder<T>(&self, dirs: &DataDirs, listed: &BTreeMap<PartitionId, T>) -> bool {
        let Ok((_, written)) = files::stat(&self.path) else { return true };
        let since = written + 1..files::now() + 1_000_000;
        let is_new = |folder: &Path| files::identity(folder).is_ok_and(|(_, born)| since.contains(&born));
        let mut claims = dirs.all().iter().flat_map(|dir| dir.claimed_folders().unwrap_or_default());
        let Some((folder, _)) = claims.find(|(folder, id)| listed.contains_key(id) && is_new(folder)) else {
            return false;
        };
        tracing::warn!("{} is a copy, and the last stop was not clean; {INCOMPLETE}", folder.display());
        true
    }

    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().expect("a panic ends the process")
    }

    /// The processes that have at least this trust, this one included.
    pub fn incarnations(&self, least: Trust) -> Vec<Uuid> {
        self.contents().starts.iter().filter(|(_, trust)| *trust >= least).map(|(id, _)| *id).collect()
    }

    /// The partitions that have had a folder, unless that is unknown.
    pub fn folders(&self) -> Option<BTreeMap<PartitionId, Option<SyncedRange>>> {
        self.contents().folders.clone()
    }

    /// Stores that these partitions have had a folder, and forgets those that no longer count.
    pub fn add_folders(
        &self,
        new: impl Iterator<Item = PartitionId>,
        counts: impl Fn(PartitionId) -> bool,
    ) -> Result<(), LogError> {
        let mut contents = self.contents();
        let folders = contents.folders.get_or_insert_default();
        folders.retain(|id, _| counts(*id));
        for id in new {
            folders.entry(id).or_default();
        }
        self.store(&contents)
    }

    /// Stores what these folders hold now. A folder that was made anew holds nothing.
    pub fn note(
        &self,
        held: impl IntoIterator<Item = (PartitionId, Option<SyncedRange>)>,
    ) -> Result<(), LogError> {
        let mut contents = self.contents();
        if contents.is_closed {
            return Ok(());
        }
        contents.update(held);
        self.store(&contents)
    }

    /// Call it once every log has been synced, and will not be written again.
    pub fn close(&self, held: Vec<(PartitionId, Option<SyncedRange>)>) -> Result<(), LogError> {
        let mut contents = self.contents();
        contents.update(held);
        contents.is_closed = true;
        self.store(&contents)
    }

    /// A disk has failed, so the logs may lack their tails even in this boot. If the file cannot be written, a
    /// modification time of 0 says so, and keeps the list of folders.
    pub fn distrust_unsynced(&self) {
        let mut contents = self.contents();
        contents.starts.iter_mut().for_each(|(_, trust)| *trust = Trust::Nothing);
        if self.store(&contents).is_err()
            && mark_failed(&self.path).is_err()
            && fs::remove_file(&self.path).is_ok()
        {
            // The disk takes changes again. Without the list, a folder that was never made would count as lost.
            let _ = self.write(&contents);
        }
    }

    /// The same for a node that stops on a failure of the disk with the file, which it may be unable to write.
    pub fn distrust_file(home: &Path) {
        let path = home.join(FILE);
        // If this fails too, the disk has to be mounted again, and the next start notices that.
        let _ = mark_failed(&path).or_else(|_| fs::remove_file(&path));
    }

    fn store(&self, contents: &Contents) -> Result<(), LogError> {
        self.disk.check_online().and_then(|()| self.write(contents))
    }

    fn write(&self, contents: &Contents) -> Result<(), LogError> {
        let has_all = self.disk.level() >= Level::VERIFIED_LOGS;
        let whole: Vec<_> = contents.starts.iter().filter(|(_, trust)| *trust == Trust::All).collect();
        let folders = contents.folders.as_ref().unwrap_or(const { &BTreeMap::new() });
        let bytes = FORMAT.at_version(if has_all { 2 } else { 1 }).encode(|writer| {
            writer.uuid(self.boot_id);
            writer.u64(self.original);
            writer.bool(contents.is_closed);
            writer.array(whole.iter(), |(id, _), writer| writer.uuid(*id));
            writer.array(folders.keys(), |(topic_id, index), writer| {
                writer.uuid(*topic_id);
                writer.i32(*index);
            });
            if has_all {
                writer.u64(self.mounts);
                writer.array(contents.starts.iter(), |&(id, trust), writer| {
                    writer.uuid(id);
                    writer.raw(&[trust as u8]);
                });
                folders.values().for_each(|held| held.unwrap_or(NO_RANGE).write(writer));
            }
        });
        self.disk.with_room(|| stored::replace(&self.path, &bytes)).inspect_err(|error| self.disk.note(error))
    }
}

impl Contents {
    fn update(&mut self, held: impl IntoIterator<Item = (PartitionId, Option<SyncedRange>)>) {
        for (id, held) in held {
            if let Some(stored) = self.folders.as_mut().and_then(|folders| folders.get_mut(&id)) {
                *stored = held;
            }
        }
    }
}

fn mark_failed(path: &Path) -> std::io::Result<()> {
    fs::File::open(path)?.set_modified(std::time::UNIX_EPOCH)
}

fn read_start(reader: &mut Reader) -> Result<(Uuid, Trust), Malformed> {
    let (id, trusts) = (reader.uuid()?, [Trust::Nothing, Trust::Synced, Trust::All]);
    Ok((id, *trusts.get(usize::from(reader.u8()?)).ok_or(Malformed("a start's trust is unknown"))?))
}
