//! A thread for each data directory, which acts on the condition of its disk. It sleeps while the disk is healthy.

use std::sync::Arc;
use std::time::Duration;

use super::replica_manager::Update;
use super::{Milestone, NodeError, broadcast, spawn};
use crate::broker::shard::{Command, Mailboxes, Message};
use crate::config::Settings;
use crate::io::channel::Sender;
use crate::io::thread;
use crate::storage::{Condition, DataDirs, Disk, ShutdownRecord};

/// How often a full disk is checked.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

struct DiskMonitor {
    disk: Arc<Disk>,
    mailboxes: Option<Mailboxes>,
    updates: Sender<Update>,
    /// Set if the node has to stop when this disk fails.
    milestones: Option<Sender<Milestone>>,
}

pub fn start(
    dirs: &DataDirs,
    settings: &Settings,
    mailboxes: Option<&Mailboxes>,
    updates: &Sender<Update>,
    milestones: &Sender<Milestone>,
) -> Result<(), NodeError> {
    for dir in dirs.all() {
        if let Err(error) = dir.disk.open_reserve(settings.disk_reserve_bytes) {
            tracing::warn!("{error}; should that disk fill up, room may have to be made by hand");
        }
        let stops_node =
            dir.directory_id == dirs.primary().directory_id && settings.cluster.is_open_to_peers();
        let monitor = DiskMonitor {
            disk: dir.disk.clone(),
            mailboxes: mailboxes.cloned(),
            updates: updates.clone(),
            milestones: stops_node.then(|| milestones.clone()),
        };
        let condition = monitor.announce(Condition::Healthy);
        let thread = spawn("disk", move || monitor.run(condition))?.thread().clone();
        dir.disk.set_watcher(thread);
    }
    Ok(())
}

impl DiskMonitor {
    fn run(self, mut condition: Condition) {
        while condition != Condition::Offline {
            if condition == Condition::Healthy {
                thread::park()
            } else {
                thread::park_timeout(CHECK_INTERVAL)
            }
            self.disk.adjust_reserve();
            condition = self.announce(condition);
        }
        if let Some(mailboxes) = &self.mailboxes {
            let _ = self.updates.send(Update::DiskFailed);
            broadcast(mailboxes, |done| Message::Command(Command::DiskFailed(done)));
        }
        if let Some(milestones) = self.milestones {
            let why = format!("{}, which has the metadata log, is offline", self.disk.dir().display());
            ShutdownRecord::distrust_file(self.disk.dir());
            let _ = milestones.send(Milestone::DiskFailed(format!("{why}; check the disk, and restart")));
        }
    }

    /// Logs a change, and returns the present condition.
    fn announce(&self, before: Condition) -> Condition {
        let (condition, dir) = (self.disk.condition(), self.disk.dir().display());
        match condition {
            _ if condition == before => {}
            Condition::Healthy => {
                tracing::info!(target: "spool::repeated", "{dir} has room again, and takes records")
            }
            Condition::Full => tracing::error!(
                target: "spool::repeated",
                "{dir} is full, and refuses records until it has room; delete topics or records, lower retention, or grow the disk"
            ),
            Condition::Exhausted => tracing::error!(
                target: "spool::repeated",
                "{dir} is full, and has used its reserve too, so it refuses offset commits and transactions as well as records"
            ),
            Condition::Offline => {}
        }
        condition
    }
}
