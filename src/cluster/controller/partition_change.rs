//! The next state of one partition: who is in sync, who may still be elected, and who leads.
//!
//! | A replica that | goes |
//! |---|---|
//! | leaves an ISR that keeps its minimum | nowhere: the watermark moves on without it |
//! | leaves an ISR that falls under its minimum | to `eligible`: the watermark now stands still |
//! | may have lost its tail | from either to `doubtful`, while the ISR is under its minimum |
//! | has lost its disk | out of the ISR, `eligible` and `doubtful` |
//! | has started on another disk | out of all three, and back with its own, unless there has been a leader since |
//!
//! A leader comes from the ISR. Where that is empty, `verification.rs` compares the replicas' logs. At the first
//! feature level, which has no such reports, it comes from `eligible`, or from `doubtful` if that is empty.

use std::collections::BTreeMap;

use uuid::Uuid;

use super::{Controller, Decided, unknown_topic};
use crate::cluster::metadata::{
    FormerDisk, Image, LogPoint, Losses, NO_LEADER, PartitionId, PartitionState, Record, Reset, Topic,
};
use crate::config::{MinIsr, Settings, TopicSettings};
use crate::protocol::{ApiError, ErrorCode};

/// Collects the changes to partitions of one decision, against an image that already has its other records.
pub(super) struct PartitionChanges<'a> {
    image: &'a Image,
    defaults: Settings,
    settings: BTreeMap<Uuid, TopicSettings>,
    records: Vec<Record>,
}

/// Builds one partition's next state, like Kafka's PartitionChangeBuilder.
pub(super) struct PartitionChange<'a> {
    pub id: PartitionId,
    state: PartitionState,
    must_record: bool,
    pub allows_unclean: bool,
    pub topic: &'a Topic,
    pub image: &'a Image,
    min_insync_replicas: MinIsr,
    needs_new_epoch: bool,
}

impl Controller {
    pub(super) fn partition_changes<'a>(&self, image: &'a Image) -> PartitionChanges<'a> {
        let defaults = self.settings.with_overrides(image.broker_overrides(None), &Default::default());
        PartitionChanges { image, defaults, settings: BTreeMap::new(), records: Vec::new() }
    }

    /// Returns `records`, and then the changes that they and `edit` cause in each partition that is `concerned`.
    pub(super) fn with_consequences(
        &self,
        image: &Image,
        mut records: Vec<Record>,
        concerned: impl Fn(&Topic, &PartitionState) -> bool,
        mut edit: impl FnMut(&mut PartitionChange),
    ) -> Vec<Record> {
        let mut after = image.clone();
        records.iter().for_each(|record| after.apply(record.clone()));
        let mut changes = self.partition_changes(&after);
        for topic in after.topics() {
            for (id, _) in topic.each_partition().filter(|(_, state)| concerned(topic, state)) {
                changes.edit(id, &mut edit);
            }
        }
        records.append(&mut changes.records);
        records
    }
}

impl<'a> PartitionChanges<'a> {
    pub fn into_records(self) -> Vec<Record> {
        self.records
    }

    /// Does nothing if there is no such partition. Call it at most once for each.
    pub fn edit(&mut self, (topic_id, index): PartitionId, edit: impl FnOnce(&mut PartitionChange<'a>)) {
        let Some(topic) = self.image.topic_by_id(topic_id) else { return };
        let _ = self.change(topic, index, |change| {
            edit(change);
            Ok(())
        });
    }

    /// An error leaves the partition as it is.
    fn change(
        &mut self,
        topic: &'a Topic,
        index: i32,
        edit: impl FnOnce(&mut PartitionChange<'a>) -> Result<(), ApiError>,
    ) -> Result<(), ApiError> {
        let missing = || ApiError::new(ErrorCode::UnknownTopicOrPartition, "there is no such partition");
        let before = topic.partition(index).ok_or_else(missing)?;
        let settings = self.settings.entry(topic.id).or_insert_with(|| topic.settings(&self.defaults));
        let mut change = PartitionChange {
            id: (topic.id, index),
            state: before.clone(),
            must_record: false,
            allows_unclean: settings.unclean_election,
            topic,
            image: self.image,
            min_insync_replicas: settings.min_insync_replicas,
            needs_new_epoch: false,
        };
        edit(&mut change)?;
        change.normalize();
        assert!(
            change.state.isr.iter().all(|id| change.can_serve(*id)),
            "a fenced or offline replica is in an ISR"
        );
        let PartitionChange { id, mut state, must_record, needs_new_epoch, .. } = change;
        state.leader_epoch += i32::from(needs_new_epoch || state.leader != before.leader);
        if must_record || state != *before {
            state.partition_epoch += 1;
            self.records.push(Record::PartitionChanged { partition: id, state });
        }
        Ok(())
    }

    /// Changes each of the partitions, which a client names, and answers for each. `edit` gets its position.
    pub fn change_each<'b>(
        mut self,
        partitions: impl IntoIterator<Item = (&'b String, i32)>,
        mut edit: impl FnMut(usize, &mut PartitionChange) -> Result<(), ApiError>,
    ) -> Decided<()> {
        let answers = partitions.into_iter().enumerate().map(|(position, (topic, index))| {
            let topic = self.image.topic(topic).ok_or_else(unknown_topic)?;
            self.change(topic, index, |change| edit(position, change))
        });
        let answers = answers.collect();
        (self.records, answers)
    }
}

impl PartitionChange<'_> {
    pub fn state(&self) -> &PartitionState {
        &self.state
    }

    pub fn can_serve(&self, broker: i32) -> bool {
        self.image.can_serve(broker, self.id, &self.state)
    }

    pub fn min_isr(&self) -> usize {
        self.state.min_isr(self.min_insync_replicas)
    }

    pub fn set_isr(&mut self, isr: Vec<i32>) {
        let (min_isr, state) = (self.min_isr(), &mut self.state);
        state.eligible.append(&mut state.isr);
        for former in [&mut state.eligible, &mut state.doubtful] {
            former.retain(|id| isr.len() < min_isr && !isr.contains(id));
        }
        if isr.len() >= min_isr {
            (state.awaits_all, state.committed) = (false, None);
        }
        if state.leader != NO_LEADER && !isr.contains(&state.leader) {
            state.last_leader = Some(std::mem::replace(&mut state.leader, NO_LEADER));
            self.needs_new_epoch = true;
        }
        state.isr = isr;
    }

    /// The broker has stopped, if only for a moment.
    pub fn leave_isr(&mut self, broker: i32) {
        self.set_isr(without(&self.state.isr, &[broker]));
    }

    /// The broker may lack some of what it once had.
    pub fn mark_doubtful(&mut self, broker: i32) {
        self.leave_isr(broker);
        let state = &mut self.state;
        state.doubtful.extend(state.eligible.extract_if(.., |id| *id == broker));
    }

    /// The broker may lack records for another reason than a power cut. It is known to have had `committed`.
    pub fn mark_unverified(&mut self, broker: i32, committed: Option<LogPoint>) {
        self.mark_doubtful(broker);
        if self.image.verifies_logs() && self.state.doubtful.contains(&broker) {
            (self.state.awaits_all, self.state.committed) = (true, self.state.committed.max(committed));
        }
    }

    /// The broker has nothing of what it once had.
    pub fn mark_empty(&mut self, broker: i32) {
        self.mark_doubtful(broker);
        self.state.doubtful.retain(|id| *id != broker);
    }

    /// The broker has started on another disk than its process `incarnation` had, and counts as empty meanwhile.
    pub fn await_former_disk(&mut self, broker: i32, incarnation: Option<Uuid>) {
        self.leave_isr(broker);
        let state = &mut self.state;
        let was_eligible = state.eligible.contains(&broker);
        let is_needed = state.isr.is_empty() && (was_eligible || state.doubtful.contains(&broker));
        if let Some(incarnation) = incarnation.filter(|_| is_needed && self.image.verifies_logs()) {
            state.on_former_disks.push(FormerDisk { broker, incarnation, was_eligible });
        }
        self.mark_empty(broker);
    }

    /// Undoes [`Self::await_former_disk`] if that process is among the `incarnations` of the disk, and returns it.
    pub fn readmit(&mut self, broker: i32, incarnations: &[Uuid]) -> Option<Uuid> {
        let state = &mut self.state;
        let is_back =
            |disk: &mut FormerDisk| disk.broker == broker && incarnations.contains(&disk.incarnation);
        let disk = state.on_former_disks.extract_if(.., is_back).next()?;
        if disk.was_eligible { &mut state.eligible } else { &mut state.doubtful }.push(broker);
        Some(disk.incarnation)
    }

    /// A new leader epoch fences the fetches of removed replicas, which may have deleted their logs if they return.
    fn set_replicas(&mut self, replicas: Vec<i32>) {
        let gone = without(&self.state.replicas, &replicas);
        self.state.replicas = replicas;
        self.state.on_former_disks.retain(|disk| !gone.contains(&disk.broker));
        self.needs_new_epoch |= !gone.is_empty();
        gone.into_iter().for_each(|broker| self.mark_empty(broker));
    }

    pub fn start_move(&mut self, target: Vec<i32>) {
        let original = without(&self.state.replicas, &self.state.adding);
        (self.state.adding, self.state.removing) = (without(&target, &original), without(&original, &target));
        self.set_replicas([target, self.state.removing.clone()].concat());
    }

    pub fn losses_mut(&mut self) -> &mut Losses {
        &mut self.state.losses
    }

    /// Moves the partition's epoch even if nothing else changes.
    pub fn force_record(&mut self) {
        self.must_record = true;
    }

    pub fn begin_new_epoch(&mut self) {
        self.needs_new_epoch = true;
    }

    /// Restores every rule of a partition's state.
    pub fn normalize(&mut self) {
        self.set_isr(self.state.isr.iter().copied().filter(|id| self.can_serve(*id)).collect());
        for broker in self.state.eligible.clone() {
            if self.image.broker(broker).is_some_and(|broker| broker.offline.contains(&self.id)) {
                self.mark_unverified(broker, None);
            }
        }
        let brokers = self.state.replicas.iter().filter_map(|id| self.image.broker(*id));
        self.state.losses.keep_given_up(brokers.flat_map(|broker| broker.damage.of(self.id)));
        self.finish_move();
        if self.state.leader == NO_LEADER || self.is_damaged(self.state.leader) {
            self.elect();
        }
    }

    pub fn is_damaged(&self, broker: i32) -> bool {
        self.image.is_damaged(self.id, broker)
    }

    fn finish_move(&mut self) {
        let state = &self.state;
        let (target, isr) = (without(&state.replicas, &state.removing), without(&state.isr, &state.removing));
        // A move must not cost the partition copies that it has now and is meant to keep.
        let enough = state.isr.len().saturating_sub(state.adding.len()).max(self.min_isr()).min(target.len());
        let awaits_repair = !state.removing.is_empty() && target.iter().any(|id| self.is_damaged(*id));
        let has_arrived = state.adding.iter().all(|id| isr.contains(id)) && isr.len() >= enough;
        if state.is_moving() && has_arrived && !awaits_repair {
            (self.state.adding, self.state.removing) = Default::default();
            self.set_replicas(target);
        }
    }

    fn elect(&mut self) {
        let state = &self.state;
        let in_sync = state.replicas.iter().copied().filter(|id| state.isr.contains(id));
        // A damaged leader gives way only to an undamaged replica.
        if let Some(leader) = in_sync.min_by_key(|id| (self.is_damaged(*id), *id != state.leader)) {
            return self.lead(leader);
        }
        match state.replicas[..] {
            _ if !self.image.verifies_logs() => self.elect_unverified(),
            [sole] if state.eligible == [sole] && self.can_serve(sole) => {
                self.set_isr(vec![sole]);
                self.lead(sole);
            }
            _ => {}
        }
    }

    fn elect_unverified(&mut self) {
        let state = &self.state;
        let first_of =
            |ids: &[i32]| state.replicas.iter().copied().find(|id| ids.contains(id) && self.can_serve(*id));
        if let Some(leader) = first_of(&state.eligible) {
            self.set_isr(vec![leader]);
            return self.lead(leader);
        }
        // The last leader's log was the longest, so it is the likeliest to have everything.
        let last = state.last_leader.filter(|id| state.doubtful.contains(id));
        let best = match &state.replicas[..] {
            [sole] => first_of(&[*sole]),
            _ if state.eligible.is_empty() => {
                last.map_or_else(|| first_of(&state.doubtful), |id| first_of(&[id]))
            }
            _ => None,
        };
        // A last leader that is not even doubtful has lost its disk.
        let with_records = without(&state.replicas, state.last_leader.as_slice());
        let any =
            || [&state.doubtful, &with_records, &state.replicas].into_iter().find_map(|ids| first_of(ids));
        let Some(leader) = best.or_else(|| any().filter(|_| self.allows_unclean)) else { return };
        if state.replicas.len() > 1 {
            let why = if best.is_some() { "may have lost its tail" } else { "was not in sync" };
            tracing::warn!(
                target: "spool::repeated",
                "{self} may lose records: broker {leader} {why}, and is elected for want of a better one"
            );
        }
        (self.state.isr, self.state.eligible, self.state.doubtful) = (vec![leader], Vec::new(), Vec::new());
        self.lead(leader);
    }

    /// Elects a replica that has every committed record.
    pub fn lead_without_loss(&mut self, broker: i32) {
        self.set_isr(vec![broker]);
        (self.state.awaits_all, self.state.committed) = (false, None);
        self.lead(broker);
    }

    /// Elects a replica that may lack committed records, from `rewind_to` on. With `end`, what others have
    /// beyond that is given up.
    pub fn lead_after_loss(&mut self, broker: i32, rewind_to: i64, end: Option<LogPoint>) {
        let (leader_epoch, state) = (self.state.leader_epoch + 1, &mut self.state);
        (state.isr, state.eligible, state.doubtful) = (vec![broker], Vec::new(), Vec::new());
        (state.awaits_all, state.committed) = (false, None);
        state.losses.record_lost_tail(leader_epoch, rewind_to);
        if let Some(end) = end {
            state.losses.record_reset(Reset { leader_epoch, end });
        }
        self.needs_new_epoch = true;
        self.lead(broker);
    }

    pub fn lead(&mut self, broker: i32) {
        (self.state.leader, self.state.last_leader) = (broker, None);
        self.state.on_former_disks.clear();
    }
}

impl std::fmt::Display for PartitionChange<'_> {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{}-{}", self.topic.name, self.id.1)
    }
}

pub(super) fn without(ids: &[i32], others: &[i32]) -> Vec<i32> {
    ids.iter().copied().filter(|id| !others.contains(id)).collect()
}
