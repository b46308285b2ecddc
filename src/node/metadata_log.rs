//! The thread that reads and writes the metadata log, so that the control thread never waits for a disk.

use std::path::PathBuf;
use std::sync::Arc;

use uuid::Uuid;

use super::{Milestone, NodeError};
use crate::cluster::membership::Event;
use crate::cluster::raft::{LogId, REJOIN_ADVICE, Store, Write};
use crate::io::channel::{Receiver, Sender, unbounded};
use crate::io::random;
use crate::storage::{DataDir, Disk, FrameFile, LogError, ShutdownRecord};

/// The quorum limits how many writes wait.
pub enum LogJob {
    Write(Write),
    Reload,
}

struct MetadataLog {
    path: PathBuf,
    disk: Arc<Disk>,
    directory_id: Uuid,
    /// `None` from a failed write until the next reload.
    file: Option<FrameFile>,
    /// What the file holds is unknown after a failure of the disk, until a restart.
    is_in_doubt: bool,
}

/// A node with `peers` stops after a failure of the disk, so that the others take over.
pub fn start(
    primary: &DataDir,
    events: Sender<Event>,
    peers: Option<Sender<Milestone>>,
) -> Result<(Store, Sender<LogJob>), NodeError> {
    let mut log = MetadataLog {
        path: primary.metadata_log(),
        disk: primary.disk.clone(),
        directory_id: primary.directory_id,
        file: None,
        is_in_doubt: false,
    };
    let store = log.load().map_err(|error| match error {
        LogError::Damaged { .. } => format!("cannot open the metadata log: {error}. Or, {REJOIN_ADVICE}"),
        _ => format!("cannot open the metadata log: {error}"),
    })?;
    let (jobs, queue) = unbounded();
    super::spawn("metadata", move || log.run(&queue, &events, peers))?;
    Ok((store, jobs))
}

impl MetadataLog {
    fn load(&mut self) -> Result<Store, LogError> {
        if self.is_in_doubt {
            return Err(LogError::Refused(
                "the metadata log cannot be written until a restart; see the earlier errors".into(),
            ));
        }
        let mut store = Store::default();
        let mut file = FrameFile::open(&self.path, |frame| store.replay(frame))?;
        match store.id() {
            None => {
                let raft_id = random::uuid().as_u64_pair().1;
                file.append(&store.start(LogId { raft_id, directory_id: self.directory_id }))?;
            }
            Some(id) if id.directory_id != self.directory_id => {
                return Err(LogError::damaged(&self.path, 0, "it belongs to another data directory"));
            }
            Some(_) => {}
        }
        self.file = Some(file);
        Ok(store)
    }

    fn run(mut self, jobs: &Receiver<LogJob>, events: &Sender<Event>, peers: Option<Sender<Milestone>>) {
        for job in jobs {
            let outcome = match (job, &mut self.file) {
                (LogJob::Reload, _) => self.load().map(|store| Event::Loaded(store.into())),
                (LogJob::Write(_), None) => continue,
                (LogJob::Write(Write { number, frames, replaces_all: true }), Some(file)) => {
                    self.disk.with_room(|| file.replace(&frames)).map(|()| Event::Written(number))
                }
                (LogJob::Write(Write { number, frames, .. }), Some(file)) => {
                    let append = |frame: &Vec<u8>| self.disk.with_room(|| file.append(frame));
                    frames.iter().try_for_each(append).map(|()| Event::Written(number))
                }
            };
            let _ = events.send(outcome.unwrap_or_else(|error| {
                tracing::error!(target: "spool::repeated", "{error}; the metadata cannot change on this node until it can be written");
                self.file = None;
                self.disk.note(&error);
                self.is_in_doubt |= error.is_disk_failure();
                if let Some(milestones) = peers.as_ref().filter(|_| self.is_in_doubt) {
                    ShutdownRecord::distrust_file(self.disk.dir());
                    let _ = milestones.send(Milestone::Failed(format!("{error}; check the disk, and restart")));
                }
                Event::WriteFailed
            }));
        }
    }
}
