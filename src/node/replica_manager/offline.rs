//! The replicas that this broker should have and does not serve, and what the controller is told of them.

use std::collections::BTreeSet;

use uuid::Uuid;

use crate::cluster::membership::Report;
use crate::cluster::metadata::{Image, PartitionId, Registration};
use crate::io::channel::Sender;

pub struct OfflineReplicas {
    reports: Sender<Report>,
    until_restart: BTreeSet<PartitionId>,
    /// Their folders could not be made or have vanished, and the controller has been told. They are tried again.
    without_folders: BTreeSet<PartitionId>,
    /// This process, and the replicas that it has found to lack records, until its first image.
    unregistered: Option<(Uuid, BTreeSet<PartitionId>)>,
}

impl OfflineReplicas {
    pub fn new(reports: Sender<Report>) -> Self {
        Self { reports, until_restart: BTreeSet::new(), without_folders: BTreeSet::new(), unregistered: None }
    }

    pub fn until_restart(&self) -> &BTreeSet<PartitionId> {
        &self.until_restart
    }

    pub fn has_no_folder(&self, id: PartitionId) -> bool {
        self.without_folders.contains(&id)
    }

    /// These stay closed until a restart.
    pub fn add(&mut self, ids: impl IntoIterator<Item = PartitionId>) {
        self.until_restart.extend(ids);
    }

    /// The replica no longer belongs here.
    pub fn forget(&mut self, id: PartitionId) {
        self.until_restart.remove(&id);
    }

    pub fn note_vanished(&mut self, id: PartitionId) {
        self.without_folders.insert(id);
    }

    pub fn await_registration(&mut self, incarnation: Uuid, lacking: impl Iterator<Item = PartitionId>) {
        self.unregistered = Some((incarnation, lacking.collect()));
    }

    /// A single node serves without a new registration while its disk has no room for one. Replicas that lack
    /// records then stay offline, since nothing would record their loss. Returns those, which must be closed.
    pub fn check_registration(&mut self, own: Option<&Registration>) -> BTreeSet<PartitionId> {
        let Some((incarnation, lacking)) = self.unregistered.take() else { return BTreeSet::new() };
        if own.is_some_and(|broker| broker.profile.incarnation == incarnation) {
            return BTreeSet::new();
        }
        self.until_restart.extend(&lacking);
        lacking
    }

    /// Each of `ids` has a folder now, and is either open or closed until a restart.
    pub fn report_opened(&mut self, ids: &BTreeSet<PartitionId>) {
        let waiting = std::mem::take(&mut self.without_folders);
        let opened = waiting.difference(&self.until_restart).copied().map(Report::Opened);
        let failed = ids.intersection(&self.until_restart).copied().map(Report::Failed);
        opened.chain(failed).for_each(|report| drop(self.reports.send(report)));
    }

    /// Returns whether the controller was told. The only broker tells nothing, since nobody could take over.
    pub fn report_without_folders(&mut self, ids: BTreeSet<PartitionId>, image: &Image) -> bool {
        if image.brokers().count() == 1 {
            self.without_folders.clear();
            return false;
        }
        if ids == self.without_folders {
            return false;
        }
        ids.iter().for_each(|id| drop(self.reports.send(Report::Failed(*id))));
        self.without_folders = ids;
        true
    }
}
