//! What a broker knows of its own past, so that it can tell the controller what it may have lost.
//!
//! Its logs have all that an earlier process wrote if that process closed them, or if the machine has not
//! restarted since, because the page cache outlives a process. A folder that it once made and no longer
//! finds is lost, whereas one that it never made held nothing.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use uuid::Uuid;

use super::directory::{DataDir, METADATA_DIR};
use super::disk::Disk;
use super::error::{Context, LogError, optional};
use super::stored::{self, Format};

pub(super) const LINEAGE_FILE: &str = "spool.lineage";
pub(super) const LINEAGE: Format = Format { kind: *b"SPLN", version: 1 };
/// Only the last process that registered matters, and starts may fail before they do.
const REMEMBERED_STARTS: usize = 32;

pub struct Lineage {
    path: PathBuf,
    disk: Arc<Disk>,
    boot_id: Uuid,
    /// Differs in a copy of the directory.
    original: u64,
    /// The processes of whose writes nothing is missing. This one is the last.
    pub incarnations: Vec<Uuid>,
    /// The partitions that have had a folder here, by topic id and index. `None` if that is unknown.
    pub folders: Option<BTreeSet<(Uuid, i32)>>,
}

impl Lineage {
    /// `boot_id` is nil if it is unknown.
    pub fn read(home: &DataDir, boot_id: Uuid, incarnation: Uuid) -> Result<Self, LogError> {
        let (path, folder) = (home.path().join(LINEAGE_FILE), home.path().join(METADATA_DIR));
        let folder = std::fs::metadata(&folder).doing("inspect", &folder)?;
        let born =
            folder.created().ok().and_then(|at| at.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
        let original = folder.ino() ^ born.as_nanos() as u64;
        let stored = LINEAGE.read(&path, |reader| {
            let (earlier_boot, is_original, was_closed) =
                (reader.uuid()?, reader.u64()? == original, reader.u8()? == 1);
            let mut incarnations =
                (0..reader.array_len()?).map(|_| reader.uuid()).collect::<Result<Vec<_>, _>>()?;
            let folders = (0..reader.array_len()?)
                .map(|_| Ok((reader.uuid()?, reader.i32()?)))
                .collect::<Result<_, _>>()?;
            let is_whole = is_original && (was_closed || (earlier_boot == boot_id && !boot_id.is_nil()));
            incarnations
                .drain(..incarnations.len().saturating_sub(if is_whole { REMEMBERED_STARTS } else { 0 }));
            Ok((incarnations, Some(folders)))
        });
        let (mut incarnations, folders) = match stored {
            Err(error @ LogError::Damaged { .. }) => {
                tracing::warn!(
                    "{error}; the broker's replicas count as perhaps incomplete until they have caught up"
                );
                Default::default()
            }
            stored => stored?.unwrap_or_default(),
        };
        incarnations.push(incarnation);
        Ok(Self { path, disk: home.disk.clone(), boot_id, original, incarnations, folders })
    }

    /// For a node that stops on a failure of its disk, whose logs may lack their tails even in this boot.
    /// Returns what is left for the operator to do.
    pub fn discard(home: &Path) -> String {
        let path = home.join(LINEAGE_FILE);
        match optional(std::fs::remove_file(&path).doing("remove", &path)) {
            Ok(_) => "check the disk, and restart".into(),
            Err(_) => format!("delete {} once you can, check the disk, and restart", path.display()),
        }
    }

    /// `is_closed` says that every log has been synced, and will not be written again.
    pub fn store(&self, is_closed: bool) -> Result<(), LogError> {
        let bytes = LINEAGE.encode(|writer| {
            writer.uuid(self.boot_id);
            writer.u64(self.original);
            writer.raw(&[is_closed.into()]);
            writer.array_len(self.incarnations.len());
            self.incarnations.iter().for_each(|id| writer.uuid(*id));
            writer.array_len(self.folders.as_ref().map_or(0, BTreeSet::len));
            for (topic_id, index) in self.folders.iter().flatten() {
                writer.uuid(*topic_id);
                writer.i32(*index);
            }
        });
        self.disk.with_room(|| stored::replace(&self.path, &bytes)).inspect_err(|error| self.disk.note(error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::log::DataDirs;

    #[test]
    fn earlier_processes_count_only_after_a_clean_stop_or_in_the_same_boot() {
        let temporary = tempfile::tempdir().unwrap();
        let dirs = DataDirs::open(&[temporary.path().into()], 1).unwrap();
        let start = |boot, incarnation, is_closed| {
            let lineage =
                Lineage::read(dirs.home(), Uuid::from_u128(boot), Uuid::from_u128(incarnation)).unwrap();
            lineage.store(is_closed).unwrap();
            lineage.incarnations.iter().map(Uuid::as_u128).collect::<Vec<_>>()
        };
        assert_eq!(start(1, 1, false), [1]);
        assert_eq!(start(1, 2, true), [1, 2]);
        assert_eq!(start(2, 3, false), [1, 2, 3]);
        assert_eq!(start(0, 4, false), [4]);
        assert_eq!(start(0, 5, true), [5]);
        std::fs::write(temporary.path().join(LINEAGE_FILE), "damaged").unwrap();
        assert_eq!(start(0, 6, true), [6]);
        let metadata = temporary.path().join(METADATA_DIR);
        std::fs::rename(&metadata, temporary.path().join("original"))
            .and_then(|()| std::fs::create_dir(&metadata))
            .unwrap();
        assert_eq!(start(0, 7, false), [7]);
        assert_eq!(start(1, 8, false), [8]);
        Lineage::discard(temporary.path());
        assert_eq!(start(1, 9, false), [9]);
    }
}
