//! The controller's thread: it decides one request at a time, and commits the records to the Raft log.

use std::path::PathBuf;
use std::sync::Arc;

use crossbeam::channel::{Receiver, Sender};

use super::hosting::Order;
use crate::config::Settings;
use crate::controller::Controller;
use crate::log::{DataDir, FrameFile, LogError};
use crate::metadata::{Image, Record, decode_records, encode_records};
use crate::protocol::{ApiError, ErrorCode};
use crate::quorum::{History, Quorum, Voter};
use crate::server::{Decision, Outcome};

pub struct MetadataLog {
    path: PathBuf,
    me: Voter,
    image: Arc<Image>,
    health: Health,
}

enum Health {
    Open(Box<(FrameFile, Quorum)>),
    /// A write has failed. The next change starts again from what the file holds.
    Closed,
    /// A sync has failed, so what the file holds is unknown until a restart.
    Failed,
}

impl MetadataLog {
    pub fn open(dir: &DataDir, node_id: i32) -> Result<Self, LogError> {
        let me = Voter { raft_id: 1, node_id, directory_id: dir.directory_id };
        let mut log = Self { path: dir.metadata_log(), me, image: Arc::default(), health: Health::Closed };
        match log.reopen() {
            Err(error) if error.is_full_disk() => {
                tracing::error!("{error}; topics cannot change until there is room")
            }
            outcome => outcome
                .map_err(|error| LogError::Refused(format!("cannot open the metadata log: {error}")))?,
        }
        Ok(log)
    }

    pub fn image(&self) -> &Arc<Image> {
        &self.image
    }

    fn reopen(&mut self) -> Result<(), LogError> {
        let mut history = History::default();
        let mut file = FrameFile::open(&self.path, |frame| history.replay(frame))?;
        if history.voters().is_empty() {
            file.append(&history.found(vec![self.me.clone()]))?;
        }
        if history.voters() != [self.me.clone()] {
            return Err(LogError::damaged(&self.path, 0, "it belongs to another data directory"));
        }
        // A lone voter commits all that it has stored, so a disk too full for its election still serves.
        let mut image = Image::default();
        for entry in history.stored() {
            let records = decode_records(entry)
                .map_err(|why| LogError::Refused(format!("{}: {why}", self.path.display())))?;
            records.into_iter().for_each(|record| image.apply(record));
        }
        self.image = Arc::new(image);
        let mut quorum = Quorum::restore(history, self.me.raft_id)
            .map_err(|error| LogError::damaged(&self.path, 0, error))?;
        quorum.advance(|frame| file.append(frame))?;
        self.health = Health::Open(Box::new((file, quorum)));
        Ok(())
    }

    /// Commits the records, and then applies them.
    fn commit(&mut self, records: Vec<Record>) -> Result<(), LogError> {
        let Health::Open(open) = &mut self.health else {
            return Err(LogError::Refused(
                "the metadata log cannot be written; see the earlier errors".into(),
            ));
        };
        let (file, quorum) = &mut **open;
        quorum
            .propose(encode_records(&records))
            .map_err(|error| LogError::Refused(format!("the metadata log refuses a record: {error}")))?;
        let mut is_stored = false;
        if let Err(error) = quorum.advance(|frame| file.append(frame).map(|()| is_stored = true)) {
            self.health = if error.is_failed_sync() { Health::Failed } else { Health::Closed };
            // Once the entry is stored it will take effect, whatever becomes of the frame after it.
            if !is_stored {
                return Err(error);
            }
            tracing::error!(target: "spool::repeated", "{error}");
        }
        records.into_iter().for_each(|record| Arc::make_mut(&mut self.image).apply(record));
        Ok(())
    }

    pub fn run(mut self, settings: &Arc<Settings>, decisions: &Receiver<Decision>, hosting: &Sender<Order>) {
        let mut controller = Controller::new(settings.clone());
        for decision in decisions {
            if matches!(self.health, Health::Closed)
                && let Err(error) = self.reopen()
            {
                tracing::error!(target: "spool::repeated", "{error}");
            }
            let Outcome { records, awaits_catalog, answer } = decision(&mut controller, &self.image);
            let committed = if records.is_empty() { Ok(()) } else { self.commit(records) };
            if let Err(error) = committed {
                tracing::error!(target: "spool::repeated", "{error}");
                controller = Controller::new(settings.clone());
                answer(Err(ApiError::new(
                    ErrorCode::KafkaStorageError,
                    "the broker cannot write its metadata; see its log",
                )));
            } else if awaits_catalog {
                // During a stop nobody takes the order, and the next start carries it out.
                let _ = hosting.send(Order::Follow(self.image.clone(), Box::new(move || answer(Ok(())))));
            } else {
                answer(Ok(()));
            }
        }
    }
}
