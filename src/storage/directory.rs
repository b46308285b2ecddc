//! One data directory: its lock, its identity, and the folders of partitions. Every call blocks.
//!
//! A folder is deleted only if it says, in a file of spool's own, that it belongs to a topic whose
//! deletion, or whose move to other brokers, the caller has on record.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use uuid::Uuid;

use super::disk::{Condition, Disk};
use super::error::{Context, LogError, optional};
use super::files;
use super::lock::DirLock;
use super::stored::{self, Format};
use crate::config::Level;
use crate::io::fs::{self, File, OpenOptionsExt};
use crate::io::random;

pub(super) const IDENTITY_FILE: &str = "spool.identity";
/// Its version is the feature level that the directory's files may have, so an older release refuses it first.
pub(super) const IDENTITY: Format = Format { kind: *b"SPID", version: Level::LATEST.0 };
pub(super) const OWNER_FILE: &str = "spool.partition";
pub(super) const OWNER: Format = Format { kind: *b"SPPT", version: 1 };
pub(super) const METADATA_DIR: &str = "spool.metadata";
pub(super) const METADATA_LOG: &str = "raft.frames";
/// Folders on their way in or out. It is emptied at start.
const SCRATCH_DIR: &str = "spool.scratch";
/// Unknown folders that stood where a new partition belongs.
const STRAY_DIR: &str = "spool.stray";
const KAFKA_FILES: [&str; 4] = [
    "meta.properties",
    ".kafka_cleanshutdown",
    "recovery-point-offset-checkpoint",
    "replication-offset-checkpoint",
];

pub struct DataDir {
    path: PathBuf,
    /// The same in all the directories of one node.
    pub(super) set_id: Uuid,
    pub directory_id: Uuid,
    node_id: i32,
    pub disk: Arc<Disk>,
    _lock: DirLock,
}

pub type Claim = (PathBuf, (Uuid, i32));

/// Names the folder of a partition.
#[derive(Clone, Copy)]
pub struct PartitionFolder<'a> {
    pub topic: &'a str,
    pub topic_id: Uuid,
    pub index: i32,
}

/// A directory that this process has locked and looked at, and has not yet written to.
pub(super) struct Locked {
    pub path: PathBuf,
    /// The id of its node's set of directories, and its own, unless it is new.
    pub identity: Option<(Uuid, Uuid)>,
    pub has_metadata: bool,
    real_path: PathBuf,
    lock: DirLock,
}

fn advise(error: LogError) -> LogError {
    LogError::Refused(format!("{error}; set log.dirs to a directory that spool may write"))
}

impl Locked {
    /// `earlier` are the broker's other directories so far.
    pub fn take(path: &Path, node_id: i32, earlier: &[Self]) -> Result<Self, LogError> {
        let path = std::path::absolute(path).doing("find", path).map_err(advise)?;
        fs::create_dir_all(&path).doing("create", &path).map_err(advise)?;
        let real_path = fs::canonicalize(&path).doing("find", &path).map_err(advise)?;
        let lock = DirLock::open(&path).map_err(advise)?;
        let mut dir = Self { path, identity: None, has_metadata: false, real_path, lock };
        let overlaps = |other: &&Self| {
            other.real_path.starts_with(&dir.real_path) || dir.real_path.starts_with(&other.real_path)
        };
        if let Some(other) = earlier.iter().find(overlaps) {
            let other = other.path.display();
            return Err(dir.refusal(&format!("it overlaps {other}; take either out of log.dirs")));
        }
        dir.lock.take()?;
        dir.identity = dir.read_identity(node_id)?;
        dir.has_metadata = fs::exists(dir.path.join(METADATA_DIR).join(METADATA_LOG));
        Ok(dir)
    }

    /// Completes the lock, which may be the first write. Call it once the directory has passed every check.
    pub fn lock_for_other_hosts(&mut self, node_id: i32) -> Result<(), LogError> {
        match self.lock.create_file() {
            // A broker must start on such a disk, to make room or to serve its other directories.
            Err(error) if self.identity.is_some() && (error.is_out_of_space() || error.is_disk_failure()) => {
                tracing::warn!(
                    "{error}; until a start can make it, the directory is locked on this host only"
                );
            }
            Err(error @ LogError::Io { .. }) => return Err(advise(error)),
            outcome => outcome?,
        }
        if self.read_identity(node_id)? != self.identity {
            return Err(
                self.refusal("another spool process has just begun to use it; set log.dirs to another")
            );
        }
        Ok(())
    }

    pub fn refusal(&self, why: &str) -> LogError {
        LogError::Refused(format!("cannot use {}: {why}", self.path.display()))
    }

    fn read_identity(&self, node_id: i32) -> Result<Option<(Uuid, Uuid)>, LogError> {
        let (path, refuse) = (&self.path, |why: String| Err(self.refusal(&why)));
        let names = files::list(path)?;
        if let Some(name) = KAFKA_FILES.iter().find(|name| names.iter().any(|present| present == *name)) {
            return refuse(format!(
                "Apache Kafka wrote it (it has {name}); set log.dirs to a new directory, which \
                 spool log import can fill from this one"
            ));
        }
        if names.iter().any(|name| name == super::unfinished::UNFINISHED_FILE) {
            return refuse("an import into it did not finish; empty it, and import again".to_owned());
        }
        let identity = IDENTITY.read(&path.join(IDENTITY_FILE), |r| Ok((r.uuid()?, r.uuid()?, r.i32()?)));
        if let Err(error @ LogError::Damaged { .. }) = &identity {
            return refuse(format!(
                "{error}; restore that one file from a backup of this directory. Or, if its partitions have replicas \
                 on other brokers, move the directory aside and keep it until they are copied back"
            ));
        }
        match identity? {
            Some((_, _, stored)) if stored != node_id => {
                refuse(format!("it belongs to node {stored}, and node.id is {node_id}; set node.id={stored}"))
            }
            Some((set_id, directory_id, _)) => Ok(Some((set_id, directory_id))),
            None => match names.iter().find(|name| *name != "lost+found" && holds_segments(&path.join(name)))
            {
                Some(name) => refuse(format!(
                    "it has the partition {name} and no {IDENTITY_FILE}, as if Apache Kafka wrote it; \
                     restore that file, or set log.dirs to a new directory"
                )),
                None => Ok(None),
            },
        }
    }

    /// Opens the directory with the metadata log. A new one gets the log and then its identity,
    /// so that a node with an identity has both.
    pub fn into_home(self, node_id: i32) -> Result<DataDir, LogError> {
        if self.identity.is_none() {
            create_metadata_log(&self.path).map_err(advise)?;
        }
        self.into_member(random::uuid(), node_id)
    }

    /// Opens the directory. A new one joins `set_id`.
    pub fn into_member(self, set_id: Uuid, node_id: i32) -> Result<DataDir, LogError> {
        let Self { path, identity, lock, .. } = self;
        let (set_id, directory_id) = match identity {
            Some(identity) => identity,
            None => (set_id, create_identity(&path, set_id, node_id).map_err(advise)?),
        };
        // A killed process may have left new folders unsynced. A disk that fails here is met again by the first write.
        let _ = files::sync(&path);
        let scratch = path.join(SCRATCH_DIR);
        for name in optional(files::list(&scratch))?.unwrap_or_default() {
            remove_scratch(&path, &scratch.join(name))?;
        }
        fs::create_dir_all(&scratch).doing("create", &scratch)?;
        let level = Level(IDENTITY.version_of(&path.join(IDENTITY_FILE))?);
        Ok(DataDir { disk: Disk::new(&path, level).into(), path, set_id, directory_id, node_id, _lock: lock })
    }
}

impl DataDir {
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Lets its files have the formats of `level`. From then on a release without that level refuses it.
    pub fn raise_level(&self, level: Level) -> Result<(), LogError> {
        if self.disk.level() < level {
            let store = || store_identity(&self.path, (self.set_id, self.directory_id), self.node_id, level);
            self.disk.with_room(store).inspect_err(|error| self.disk.note(error))?;
            self.disk.raise_level(level);
        }
        Ok(())
    }

    pub fn metadata_log(&self) -> PathBuf {
        self.path.join(METADATA_DIR).join(METADATA_LOG)
    }

    pub fn folder(&self, partition: PartitionFolder) -> PathBuf {
        self.path.join(format!("{}-{}", partition.topic, partition.index))
    }

    /// The folders that claim to be partitions, each with its topic's id and its index.
    pub fn claimed_folders(&self) -> Result<Vec<Claim>, LogError> {
        let folders = files::list(&self.path)?.into_iter().map(|name| self.path.join(name));
        let claim = |folder: PathBuf| read_owner(&folder).ok().flatten().map(|owner| (folder, owner));
        Ok(folders.filter_map(claim).collect())
    }

    /// Whether the partition's folder exists. One that is not provably its own is an error.
    pub(super) fn has_folder(&self, partition: PartitionFolder) -> Result<bool, LogError> {
        let folder = self.folder(partition);
        match read_owner(&folder)? {
            Some(owner) if owner == (partition.topic_id, partition.index) => Ok(true),
            None if optional(fs::symlink_metadata(&folder).doing("inspect", &folder))?.is_none() => Ok(false),
            _ => Err(LogError::Refused(format!(
                "{} is missing or names another partition; restore it, or move the folder away to go on without this replica",
                folder.join(OWNER_FILE).display()
            ))),
        }
    }

    /// Whether the partition's folder is gone, while the directory itself is in order.
    pub fn has_lost_only(&self, partition: PartitionFolder) -> bool {
        self.disk.condition() != Condition::Offline
            && fs::is_file(self.path.join(IDENTITY_FILE))
            && self.has_folder(partition).is_ok_and(|has| !has)
    }

    /// Makes empty folders, each of which appears whole or not at all.
    pub(super) fn create_folders(&self, partitions: &[PartitionFolder]) -> Result<(), LogError> {
        let create = || {
            self.disk.check_online()?;
            if self.disk.condition() == Condition::Exhausted {
                return Err(rustix::io::Errno::NOSPC).doing("make folders in", &self.path);
            }
            // An earlier attempt may have got some into place.
            let missing =
                partitions.iter().filter(|partition| !self.has_folder(**partition).is_ok_and(|has| has));
            let (missing, drafts): (Vec<_>, Vec<_>) = missing.map(|one| (*one, self.scratch_name())).unzip();
            let outcome = self.build_and_move(&missing, &drafts);
            outcome.inspect_err(|_| drafts.iter().for_each(|draft| drop(fs::remove_dir_all(draft))))
        };
        self.disk.with_room(create).inspect_err(|error| self.disk.note(error))
    }

    fn build_and_move(&self, partitions: &[PartitionFolder], drafts: &[PathBuf]) -> Result<(), LogError> {
        for (partition, draft) in partitions.iter().zip(drafts) {
            fs::create_dir(draft).doing("create", draft)?;
            files::create(draft, 0)?;
            let owner = OWNER.encode(|writer| {
                writer.uuid(partition.topic_id);
                writer.i32(partition.index);
            });
            let path = draft.join(OWNER_FILE);
            fs::write(&path, owner).doing("write", &path)?;
            // This starts the write-out, so that the syncs below share one commit of the journal.
            let _ = File::open(&path).map(|file| fs::fadvise(file, 0, None, fs::Advice::DontNeed));
        }
        for draft in drafts {
            files::sync(&draft.join(OWNER_FILE))?;
            files::sync(draft)?;
        }
        for (partition, draft) in partitions.iter().zip(drafts) {
            let folder = self.folder(*partition);
            self.move_aside(&folder)?;
            fs::rename(draft, &folder).doing("create", &folder)?;
        }
        files::sync(&self.path)
    }

    fn move_aside(&self, folder: &Path) -> Result<(), LogError> {
        if let (Ok(_), Some(name)) = (fs::symlink_metadata(folder), folder.file_name()) {
            let aside = self.path.join(STRAY_DIR).join(random::uuid().to_string());
            fs::create_dir_all(&aside).doing("create", &aside)?;
            fs::rename(folder, aside.join(name)).doing("move", folder)?;
            tracing::warn!(
                "moved {}, which a new partition needs, into {}",
                folder.display(),
                aside.display()
            );
        }
        Ok(())
    }

    /// Takes a folder of the topic `topic_id` out of the way. Returns the job that removes it.
    pub fn discard_folder(
        &self,
        folder: &Path,
        topic_id: Uuid,
    ) -> Result<Option<impl FnOnce() + use<>>, LogError> {
        if read_owner(folder)?.is_none_or(|(owner, _)| owner != topic_id) {
            return Ok(None);
        }
        let discarded = self.scratch_name();
        self.disk.with_room(|| fs::rename(folder, &discarded).doing("delete", folder))?;
        let disk = self.disk.clone();
        // Whatever stays is removed at the next start.
        Ok(Some(move || drop(remove_scratch(disk.dir(), &discarded))))
    }

    fn scratch_name(&self) -> PathBuf {
        self.path.join(SCRATCH_DIR).join(random::uuid().to_string())
    }
}

/// The sync comes first, so that no power cut puts the folder back into `dir` without some of its files.
fn remove_scratch(dir: &Path, folder: &Path) -> Result<(), LogError> {
    files::sync(dir)?;
    fs::remove_dir_all(folder).doing("remove", folder)
}

fn create_metadata_log(path: &Path) -> Result<(), LogError> {
    let metadata = path.join(METADATA_DIR);
    fs::create_dir_all(&metadata).doing("create", &metadata)?;
    // It has SCRAM credentials.
    let file = File::options().append(true).create(true).mode(0o600).open(metadata.join(METADATA_LOG));
    file.doing("create", &metadata)?;
    files::sync(&metadata)?;
    files::sync(path)
}

/// Returns the directory's id.
fn create_identity(path: &Path, set_id: Uuid, node_id: i32) -> Result<Uuid, LogError> {
    // A parent that may not be read cannot be synced, and did not get its entry just now.
    path.parent().map(files::sync);
    let directory_id = random::uuid();
    store_identity(path, (set_id, directory_id), node_id, Level::FIRST).map(|()| directory_id)
}

fn store_identity(
    path: &Path,
    (set_id, directory_id): (Uuid, Uuid),
    node_id: i32,
    level: Level,
) -> Result<(), LogError> {
    let identity = IDENTITY.at_version(level.0).encode(|writer| {
        writer.uuid(set_id);
        writer.uuid(directory_id);
        writer.i32(node_id);
    });
    stored::replace(&path.join(IDENTITY_FILE), &identity)
}

fn holds_segments(folder: &Path) -> bool {
    files::list(folder)
        .is_ok_and(|names| names.iter().any(|name| matches!(files::parse_name(name), Some((_, files::LOG)))))
}

fn read_owner(folder: &Path) -> Result<Option<(Uuid, i32)>, LogError> {
    OWNER.read(&folder.join(OWNER_FILE), |reader| Ok((reader.uuid()?, reader.i32()?)))
}
