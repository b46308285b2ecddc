//! What a partition does when its disk is full or has failed.

use super::replica::Replica;
use super::services::Services;
use super::{Report, Shard};
use crate::protocol::batch::BatchHeader;
use crate::storage::{Condition, LogError};

impl Shard {
    /// Stops the replicas of every directory that is offline.
    pub(super) fn fail_replicas_of_offline_disks(&mut self) {
        for replica in self.replicas.values_mut() {
            if replica.log.disk.condition() == Condition::Offline {
                replica.failed = true;
                replica.report_failure(&mut self.services);
                Self::touch(&mut self.touched, replica);
            }
        }
    }
}

impl Replica {
    /// Stops taking writes until the next start. If the disk is to blame, so does its whole directory.
    pub(super) fn fail(&mut self, error: &LogError) {
        self.log.disk.note(error);
        if !std::mem::replace(&mut self.failed, true) && self.log.disk.condition() != Condition::Offline {
            tracing::error!("{error}; {} takes no more writes until a restart", self.log.dir().display());
        }
    }

    /// Takes in a failed write that has left nothing in doubt, and logs it with `outlook`.
    pub(super) fn note_failure(&mut self, error: &LogError, outlook: &str) {
        if error.is_disk_failure() {
            self.fail(error);
        } else {
            self.suspect(error);
            self.log.disk.note(error);
            tracing::error!(target: "spool::repeated", "{error}; {outlook}");
        }
    }

    pub(super) fn report_failure(&mut self, services: &mut Services) {
        self.advance_compaction(services);
        if let Some(id) = self.duties.id.filter(|_| !self.failure_is_reported) {
            self.failure_is_reported = true;
            services.report(Report::Failed(id));
        }
    }

    /// Consumers go on committing on a full disk, and transactions end, while its reserve lasts.
    pub(super) fn has_room_for(&self, batch: &BatchHeader) -> bool {
        match self.log.disk.condition() {
            Condition::Healthy => true,
            Condition::Full => self.duties.is_internal || batch.is_control(),
            Condition::Exhausted | Condition::Offline => false,
        }
    }
}
