//! New data directories while an import fills them. Every call blocks.
//!
//! Each has a file that makes a broker refuse it, from before its first partition until all of them are synced.
//! Dropping them unfinished takes away all that was made.

use std::path::{Path, PathBuf};

use super::directories::DataDirs;
use super::directory::{DataDir, PartitionFolder};
use super::error::{Context, LogError, optional};
use super::files;
use super::frames::FrameFile;
use super::lock::LOCK_FILE;
use super::stored::{self, Format};
use crate::io::fs;

pub(super) const UNFINISHED_FILE: &str = "spool.importing";
const FORMAT: Format = Format { kind: *b"SPIM", version: 1 };

pub struct UnfinishedDirs {
    dirs: DataDirs,
    /// The directories that did not exist before, and the folders of partitions.
    new_dirs: Vec<PathBuf>,
    folders: Vec<PathBuf>,
    is_finished: bool,
}

impl UnfinishedDirs {
    pub fn check_empty(path: &Path) -> Result<(), LogError> {
        let Some(entries) = optional(fs::read_dir(path).doing("list", path))? else { return Ok(()) };
        let mut names = entries.flatten().map(|entry| entry.file_name());
        let why = match names.find(|name| name != "lost+found" && name != LOCK_FILE) {
            None => return Ok(()),
            Some(_) if fs::exists(path.join(UNFINISHED_FILE)) => {
                "it holds an import that is running, or did not finish; empty it, and import again".to_owned()
            }
            Some(name) => format!("it is not empty (it has {}); name a new directory", name.display()),
        };
        Err(LogError::Refused(format!("cannot import into {}: {why}", path.display())))
    }

    pub fn create(paths: &[PathBuf], node_id: i32) -> Result<Self, LogError> {
        paths.iter().try_for_each(|path| Self::check_empty(path))?;
        let new_dirs = paths.iter().filter(|path| !fs::exists(path)).cloned().collect();
        let made =
            Self { dirs: DataDirs::open(paths, node_id)?, new_dirs, folders: Vec::new(), is_finished: false };
        for dir in made.dirs.all() {
            stored::replace(&dir.path().join(UNFINISHED_FILE), &FORMAT.encode(|_| {}))?;
        }
        Ok(made)
    }

    pub fn all(&self) -> &[DataDir] {
        self.dirs.all()
    }

    pub fn primary(&self) -> &DataDir {
        self.dirs.primary()
    }

    /// Makes the folders in the directory with this index.
    pub fn create_folders(&mut self, index: usize, partitions: &[PartitionFolder]) -> Result<(), LogError> {
        let dir = &self.dirs.all()[index];
        self.folders.extend(partitions.iter().map(|partition| dir.folder(*partition)));
        dir.create_folders(partitions)
    }

    /// Stores the metadata log, and lets a broker have the directories.
    pub fn finish(mut self, frames: &[Vec<u8>]) -> Result<(), LogError> {
        FrameFile::open(&self.primary().metadata_log(), |_| Ok(()))?.replace(frames)?;
        // No broker starts without the directory that has the metadata log, so that one decides.
        let others = self.all().iter().filter(|dir| dir.directory_id != self.primary().directory_id);
        for dir in others.chain([self.primary()]) {
            files::remove_file(&dir.path().join(UNFINISHED_FILE))?;
            files::sync(dir.path())?;
        }
        self.is_finished = true;
        Ok(())
    }

    /// It ends at the first failure, so whatever stays still has its mark.
    fn remove(&self) -> Result<(), LogError> {
        let remove = |path: &Path| {
            let outcome = if fs::is_dir(path) { fs::remove_dir_all(path) } else { fs::remove_file(path) };
            optional(outcome.doing("remove", path)).map(drop)
        };
        self.folders.iter().try_for_each(|folder| remove(folder))?;
        for dir in self.all().iter().map(DataDir::path) {
            let names = files::list(dir)?.into_iter();
            let own = names.filter(|name| name.starts_with("spool.") && name != UNFINISHED_FILE);
            own.chain([UNFINISHED_FILE.to_owned()]).try_for_each(|name| remove(&dir.join(name)))?;
        }
        self.new_dirs.iter().try_for_each(|dir| fs::remove_dir(dir).doing("remove", dir))
    }
}

impl Drop for UnfinishedDirs {
    fn drop(&mut self) {
        if !self.is_finished {
            let _ = self.remove();
        }
    }
}
