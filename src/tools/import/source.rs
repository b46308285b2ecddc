//! One of Kafka's data directories: whose it is, how its broker stopped, and which partitions it has.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use rustix::fs::FlockOperation;
use rustix::io::Errno;
use uuid::Uuid;

use super::segments::MAX_OFFSET;
use super::{Result, names_in, refuse, unreadable};
use crate::config::parse_id;

pub const METADATA_FOLDER: &str = "__cluster_metadata-0";
/// Room for the offsets of 200,000 partitions with the longest names.
const MAX_TEXT_BYTES: u64 = 64 << 20;

pub struct Source {
    pub path: PathBuf,
    pub cluster_id: String,
    pub node_id: i32,
    pub directory_id: Option<Uuid>,
    /// Its broker closed every log, so none has a torn tail.
    pub is_clean: bool,
    pub folders: Vec<Folder>,
    pub log_starts: Offsets,
    /// The offset up to which each partition was synced.
    pub recovery_points: Offsets,
    pub high_watermarks: Offsets,
    /// How far each partition has been compacted.
    pub cleaned: Offsets,
    /// A lock on Kafka's `.lock`, so that Kafka cannot start meanwhile. After a clean stop there is no such file.
    _lock: Option<File>,
}

pub struct Folder {
    pub path: PathBuf,
    /// The name may be cut short in a future folder.
    pub topic: String,
    pub topic_id: Option<Uuid>,
    pub index: i32,
    /// It is the copy that a move between two directories of one broker was making.
    pub is_future: bool,
}

/// One of Kafka's checkpoint files, by the name of each partition's folder.
#[derive(Default)]
pub struct Offsets(BTreeMap<String, i64>);

impl Offsets {
    pub fn of(&self, topic: &str, index: i32) -> i64 {
        self.0.get(&format!("{topic}-{index}")).copied().unwrap_or(0)
    }

    /// The lines are a version, a count, and that many entries.
    fn read(path: &Path) -> Result<Self> {
        let text = read_text(path)?.unwrap_or_default();
        let parse = |offset: &str| offset.parse().ok().filter(|offset| *offset <= MAX_OFFSET);
        let entry = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [topic, index, offset] => Some((format!("{topic}-{index}"), parse(offset)?)),
            _ => None,
        };
        let mut lines = text.lines();
        let entries = match (lines.next(), lines.next().and_then(|count| count.parse::<usize>().ok())) {
            (None, _) => Some(BTreeMap::new()),
            (Some("0"), Some(count)) => {
                lines.map(entry).collect::<Option<BTreeMap<_, _>>>().filter(|all| all.len() == count)
            }
            _ => None,
        };
        entries.map(Self).ok_or_else(|| super::damaged(path, 0, "it is no list of offsets"))
    }
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        let (shown, names) = (path.display(), names_in(path)?);
        let has = |wanted: &str| names.iter().any(|name| name == wanted);
        let Some(properties) = read_text(&path.join("meta.properties"))? else {
            if has("spool.identity") {
                refuse!("{shown} is a directory of spool, not of Kafka; name the new directory with --to");
            }
            refuse!(
                "{shown} is no data directory of Kafka, as it has no meta.properties; name one of Kafka's log.dirs"
            );
        };
        let property = |name| field(&properties, name, '=');
        let node_id = property("node.id").and_then(|id| id.parse().ok());
        let (cluster_id, node_id) = match (property("version"), property("cluster.id"), node_id) {
            (Some("0") | None, ..) if property("broker.id").is_some() => refuse!(
                "{shown} belongs to a Kafka that keeps its topics and settings in ZooKeeper, which spool cannot \
                 read; migrate that cluster to KRaft first, or copy it with MirrorMaker"
            ),
            (Some("1"), Some(cluster_id), Some(node_id)) => (cluster_id, node_id),
            _ => refuse!(
                "{shown}/meta.properties is not of version 1 with a cluster.id and a node.id; restore it"
            ),
        };
        let lock = lock(path)?;
        let folders = names.iter().filter_map(|name| Folder::at(path, name).transpose());
        Ok(Self {
            path: path.into(),
            cluster_id: cluster_id.to_owned(),
            node_id,
            directory_id: property("directory.id").and_then(parse_id),
            is_clean: has(".kafka_cleanshutdown"),
            folders: folders.collect::<Result<_>>()?,
            log_starts: Offsets::read(&path.join("log-start-offset-checkpoint"))?,
            recovery_points: Offsets::read(&path.join("recovery-point-offset-checkpoint"))?,
            high_watermarks: Offsets::read(&path.join("replication-offset-checkpoint"))?,
            cleaned: Offsets::read(&path.join("cleaner-offset-checkpoint"))?,
            _lock: lock,
        })
    }

    pub fn check_still_stopped(&self) -> Result {
        lock(&self.path).map(drop)
    }
}

/// Java's file locks are those of `fcntl`. A shared one needs no right to write.
fn lock(dir: &Path) -> Result<Option<File>> {
    let path = dir.join(".lock");
    let file = match File::open(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        file => file.map_err(unreadable("open", &path))?,
    };
    match rustix::fs::fcntl_lock(&file, FlockOperation::NonBlockingLockShared) {
        Ok(()) => Ok(Some(file)),
        Err(Errno::AGAIN | Errno::ACCESS) => {
            refuse!("Kafka is running on {}, which it has locked; stop it first", dir.display())
        }
        Err(error) => Err(unreadable("lock", &path)(error.into())),
    }
}

impl Folder {
    /// `None` for whatever is not a replica's folder, such as the folders that end in `-delete` or `-stray`.
    fn at(dir: &Path, name: &str) -> Result<Option<Self>> {
        let future = name.strip_suffix("-future").and_then(|rest| Some(rest.rsplit_once('.')?.0));
        let parts = future.unwrap_or(name).rsplit_once('-');
        let (path, parts) =
            (dir.join(name), parts.and_then(|(topic, index)| Some((topic, index.parse().ok()?))));
        let Some((topic, index)) = parts.filter(|_| name != METADATA_FOLDER && path.is_dir()) else {
            return Ok(None);
        };
        // Kafka writes the id before the first record, and not with the folder.
        let owner = read_text(&path.join("partition.metadata"))?.unwrap_or_default();
        let topic_id = field(&owner, "topic_id", ':').and_then(parse_id);
        Ok(Some(Self { path, topic: topic.to_owned(), topic_id, index, is_future: future.is_some() }))
    }
}

fn field<'a>(text: &'a str, name: &str, separator: char) -> Option<&'a str> {
    let mut fields = text.lines().filter_map(|line| line.split_once(separator));
    fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
}

fn read_text(path: &Path) -> Result<Option<String>> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(MAX_TEXT_BYTES).read_to_end(&mut bytes)) {
        Ok(_) => Ok(Some(String::from_utf8_lossy(&bytes).into_owned())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(unreadable("read", path)(error)),
    }
}
