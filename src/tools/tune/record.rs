//! The values from before `apply`, on disk. They hold until the host restarts, as the changes do.

use std::fs::{self, File};
use std::path::PathBuf;

use super::host::Host;
use crate::protocol::wire::Reader;
use crate::storage::stored::{self, Format};
use crate::tools::console::{Error, Result};

const FOLDER: &str = "/var/lib/spool-tune";
const FORMAT: Format = Format { kind: *b"SPTN", version: 1 };

pub struct Saved {
    pub path: String,
    /// The value from before the first `apply`.
    pub old: String,
    /// The value that the last `apply` set.
    pub new: String,
}

pub struct Record {
    pub path: PathBuf,
    boot_id: String,
    pub saved: Vec<Saved>,
    /// What was on disk dates from before the host restarted, and has been left out.
    pub was_stale: bool,
    _lock: File,
}

impl Record {
    pub fn path_on(host: &Host) -> PathBuf {
        host.locate(FOLDER).join("record")
    }

    /// Keeps every other `apply` and `revert` out until it is dropped.
    pub fn open(host: &Host) -> Result<Self> {
        let (folder, path) = (host.locate(FOLDER), Self::path_on(host));
        let refusal = |why: String| Error::Failed(format!("{why}; nothing was changed"));
        let lock = fs::create_dir_all(&folder).and_then(|()| File::open(&folder)).map_err(|error| {
            refusal(format!("cannot keep the old values in {}: {error}; run this as root", folder.display()))
        })?;
        lock.try_lock().map_err(|error| match error {
            fs::TryLockError::WouldBlock => refusal("another `spool tune` is at work; wait for it".into()),
            error => refusal(format!("cannot lock {}: {error}", folder.display())),
        })?;
        let read_saved = |reader: &mut Reader| {
            let [path, old, new] = [reader.text()?, reader.text()?, reader.text()?].map(str::to_owned);
            Ok(Saved { path, old, new })
        };
        let stored = FORMAT.read(&path, |reader| Ok((reader.text()?.to_owned(), reader.array(read_saved)?)));
        let stored = stored.map_err(|error| {
            refusal(format!(
                "{error}; to give up the old values, delete that file (a reboot brings them back)"
            ))
        })?;
        let boot_id = host.value("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let was_stale = stored.as_ref().is_some_and(|(then, _)| *then != boot_id);
        let saved: Vec<_> = stored.filter(|_| !was_stale).map(|(_, saved)| saved).unwrap_or_default();
        Ok(Self { path, boot_id, saved, was_stale, _lock: lock })
    }

    /// Notes that `path` is about to go from `old` to `new`. An `old` that was noted earlier is kept.
    pub fn note(&mut self, path: &str, old: String, new: &str) {
        match self.saved.iter_mut().find(|saved| saved.path == path) {
            Some(saved) => saved.new = new.to_owned(),
            None => self.saved.push(Saved { path: path.to_owned(), old, new: new.to_owned() }),
        }
    }

    /// Writes the record, or deletes its file if it is empty.
    pub fn store(&self) -> Result {
        if self.saved.is_empty() {
            return fs::remove_file(&self.path)
                .map_err(|error| Error::Failed(format!("cannot delete {}: {error}", self.path.display())));
        }
        let bytes = FORMAT.encode(|writer| {
            writer.string(self.boot_id.as_bytes());
            writer.array_len(self.saved.len());
            for Saved { path, old, new } in &self.saved {
                [path, old, new].into_iter().for_each(|text| writer.string(text.as_bytes()));
            }
        });
        Ok(stored::replace(&self.path, &bytes)?)
    }
}
