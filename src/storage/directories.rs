//! All the data directories of a broker. Every call blocks.
//!
//! One of them holds the metadata log, and beside it a list of the others. A directory is on the list
//! before it gets a partition, so the loss of one never passes for partitions that were not made yet.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use uuid::Uuid;

use super::directory::{DataDir, IDENTITY_FILE, Locked, PartitionFolder};
use super::error::LogError;
use super::mounts::Mounts;
use super::stored::{self, Format};
use crate::io::fs;
use crate::protocol::wire::Reader;

pub(super) const LIST_FILE: &str = "spool.directories";
pub(super) const LIST: Format = Format { kind: *b"SPDR", version: 1 };

/// Each directory's id, and where it was last seen.
type DirList = Vec<(Uuid, PathBuf)>;

pub struct DataDirs {
    /// In the order of `log.dirs`.
    dirs: Vec<DataDir>,
    /// Which of them has the metadata log.
    home: usize,
    /// On the list, and not among `dirs`.
    missing: DirList,
}

impl DataDirs {
    /// Locks the directories, and makes the new ones spool's. A refusal leaves them all as they were.
    pub fn open(paths: &[PathBuf], node_id: i32) -> Result<Self, LogError> {
        let mounts = Mounts::read();
        paths.iter().try_for_each(|path| check_mounted(path, &mounts))?;
        let mut locked: Vec<Locked> = Vec::new();
        for path in paths {
            let next = Locked::take(path, node_id, &locked)?;
            locked.iter().try_for_each(|earlier| check_pair(earlier, &next))?;
            locked.push(next);
        }
        let home = find_home(&locked)?;
        let list_path = locked[home].path.join(LIST_FILE);
        let list = read_list(&list_path)?;
        let is_here = |id| locked.iter().any(|dir| dir.identity.is_some_and(|(_, own)| own == id));
        let missing: DirList = list.iter().filter(|(id, _)| !is_here(*id)).cloned().collect();
        // New partitions would go there first, and vanish under the disk when it is mounted again.
        let was_used = |dir: &&Locked| missing.iter().any(|(_, path)| *path == dir.path);
        if let Some(blank) = locked.iter().filter(|dir| dir.identity.is_none()).find(was_used) {
            let why = format!(
                "it was a data directory, and is empty now; mount its disk, or take it out of log.dirs to serve \
                 the other partitions, or delete {} to go on without its replicas",
                list_path.display()
            );
            return Err(blank.refusal(&why));
        }

        locked.iter_mut().try_for_each(|dir| dir.lock_for_other_hosts(node_id))?;
        let first = locked.remove(home).into_home(node_id)?;
        let join = |dir: Locked| dir.into_member(first.set_id, node_id);
        let mut dirs = locked.into_iter().map(join).collect::<Result<Vec<_>, _>>()?;
        dirs.insert(home, first);
        let opened = Self { dirs, home, missing };
        if opened.list() != list {
            opened.store_list()?;
        }
        Ok(opened)
    }

    pub fn all(&self) -> &[DataDir] {
        &self.dirs
    }

    /// The directory with the metadata log.
    pub fn primary(&self) -> &DataDir {
        &self.dirs[self.home]
    }

    /// Where the directories that are gone were last seen.
    pub fn missing(&self) -> Vec<PathBuf> {
        self.missing.iter().map(|(_, path)| path.clone()).collect()
    }

    /// For when no partition is without its folder, so that the missing directories held nothing of use.
    pub fn forget_missing(&mut self) -> Result<(), LogError> {
        if std::mem::take(&mut self.missing).is_empty() { Ok(()) } else { self.store_list() }
    }

    /// The file to delete in order to give the missing directories up.
    pub fn list_path(&self) -> PathBuf {
        self.primary().path().join(LIST_FILE)
    }

    /// The index of the directory that has the partition's folder. It is an error if two have it, or if
    /// none does and a folder of its name is not provably another's.
    pub fn locate(&self, partition: PartitionFolder) -> Result<Option<usize>, LogError> {
        let (mut found, mut doubt) = (None::<usize>, None);
        for (index, dir) in self.dirs.iter().enumerate() {
            match (dir.has_folder(partition), found) {
                (Ok(true), Some(first)) => {
                    return Err(LogError::Refused(format!(
                        "it is both in {} and in {}; keep the folder that has the right records, and move the \
                         other away",
                        self.dirs[first].path().display(),
                        dir.path().display()
                    )));
                }
                (Ok(true), None) => found = Some(index),
                (Ok(false), _) => {}
                (Err(error), _) if error.is_shortage() => return Err(error),
                (Err(error), _) => doubt = Some(error),
            }
        }
        doubt.filter(|_| found.is_none()).map_or(Ok(found), Err)
    }

    /// Makes each partition's folder in the directory that has the fewest by then, and says which that was.
    /// `counts` is how many each has to begin with. Another directory stands in for one that fails,
    /// is offline or is full.
    pub fn create_folders(
        &self,
        partitions: &[PartitionFolder],
        counts: Vec<usize>,
    ) -> Result<Vec<usize>, LogError> {
        let (mut counts, mut places): (BTreeMap<_, _>, _) =
            (counts.into_iter().enumerate().collect(), vec![0; partitions.len()]);
        let mut unplaced: Vec<_> = (0..partitions.len()).collect();
        while !unplaced.is_empty() {
            let mut shares = vec![Vec::new(); self.dirs.len()];
            for position in unplaced.drain(..) {
                let rank = |index: usize, count| (self.dirs[index].disk.condition(), count);
                let best = counts.iter_mut().min_by_key(|(index, count)| rank(**index, **count));
                let (&fewest, count) = best.expect("there is a directory");
                (places[position], *count) = (fewest, *count + 1);
                shares[fewest].push(position);
            }
            for ((index, dir), share) in
                self.dirs.iter().enumerate().zip(shares).filter(|(_, share)| !share.is_empty())
            {
                let own: Vec<_> = share.iter().map(|position| partitions[*position]).collect();
                let Err(error) = dir.create_folders(&own) else { continue };
                counts.remove(&index);
                // No partition may end up in two.
                if counts.is_empty()
                    || own.iter().any(|partition| dir.has_folder(*partition).is_ok_and(|has| has))
                {
                    return Err(error);
                }
                tracing::error!(target: "spool::repeated", "{error}; using another data directory");
                unplaced.extend(share);
            }
        }
        Ok(places)
    }

    /// In order of id, so that another order of `log.dirs` needs no write.
    fn list(&self) -> DirList {
        let others = self.dirs.iter().filter(|dir| dir.directory_id != self.primary().directory_id);
        let mut list: DirList = others.map(|dir| (dir.directory_id, dir.path().into())).collect();
        list.extend_from_slice(&self.missing);
        list.sort();
        list
    }

    fn store_list(&self) -> Result<(), LogError> {
        let list = self.list();
        let bytes = LIST.encode(|writer| {
            writer.array(list.iter(), |(id, path), writer| {
                writer.uuid(*id);
                writer.string(path.as_os_str().as_bytes());
            })
        });
        stored::replace(&self.list_path(), &bytes)
    }
}

fn read_list(path: &Path) -> Result<DirList, LogError> {
    let entry = |reader: &mut Reader| Ok((reader.uuid()?, OsStr::from_bytes(reader.string()?).into()));
    LIST.read(path, |reader| reader.array(entry)).map(Option::unwrap_or_default)
}

/// A node that started there would look wiped, and what it wrote would vanish under the disk once that is mounted.
fn check_mounted(path: &Path, mounts: &Mounts) -> Result<(), LogError> {
    let Some(point) = mounts.absent_under(path) else { return Ok(()) };
    let (shown, point) = (path.display(), point.display());
    if !fs::exists(path.join(IDENTITY_FILE)) {
        return Err(LogError::Refused(format!(
            "cannot use {shown}: it has no data, and belongs on {point}, which /etc/fstab names and which is not \
             mounted; mount it, or change log.dirs, or take the line out of /etc/fstab if the disk is gone for good"
        )));
    }
    tracing::warn!(
        "{shown} belongs on {point}, which /etc/fstab names and which is not mounted; mounting it would hide the data \
         that is there now, so move the data to that disk, or take the line out of /etc/fstab"
    );
    Ok(())
}

fn check_pair(earlier: &Locked, later: &Locked) -> Result<(), LogError> {
    let other = earlier.path.display();
    let why = match (earlier.identity, later.identity) {
        (Some((ours, _)), Some((theirs, _))) if ours != theirs => {
            format!("it belongs to another cluster or node than {other}; take either out of log.dirs")
        }
        (Some(ours), Some(theirs)) if ours == theirs => {
            format!("it is a copy of {other}; take either out of log.dirs")
        }
        _ if earlier.has_metadata && later.has_metadata => {
            format!("it has a metadata log, and so has {other}; take either out of log.dirs")
        }
        _ => return Ok(()),
    };
    Err(later.refusal(&why))
}

/// The directory that has the metadata log, or is to get it.
fn find_home(locked: &[Locked]) -> Result<usize, LogError> {
    let home = locked.iter().position(|dir| dir.has_metadata);
    match locked.iter().find(|dir| dir.identity.is_some()) {
        Some(used) if home.is_none_or(|home| locked[home].identity.is_none()) => Err(used.refusal(
            "it is part of a cluster whose metadata log is in none of log.dirs; add the directory that has \
             spool.metadata and spool.identity, or restore them",
        )),
        _ => Ok(home.unwrap_or(0)),
    }
}
