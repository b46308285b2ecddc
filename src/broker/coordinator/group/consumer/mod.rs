//! A group of the consumer protocol (KIP-848), in which the broker assigns.
//!
//! Any change of members, subscriptions or topics starts a new group epoch, for which the assignor
//! makes a target. Each member moves to its target at its own heartbeats: it first gives up what is
//! no longer its own, and gets a partition only once the last owner has let go of it.

mod assignor;
mod classic_members;
mod heartbeat;
mod reconcile;
mod topics;

use std::collections::{BTreeMap, BTreeSet};

pub use topics::compile as compile_pattern;

use uuid::Uuid;

pub(super) use heartbeat::check_request;

use super::classic::Offer;
use super::instances::{self, Instances};
use super::record::Change;
use super::step::Step;
use crate::protocol::ErrorCode;

/// The epoch of a member that leaves, and of a static member that will come back.
const LEFT: i32 = -1;
const AWAY: i32 = -2;

/// Partitions, each as its topic's id and its index.
pub(super) type Assignment = BTreeSet<(Uuid, i32)>;

pub(super) fn by_topic(partitions: &Assignment) -> impl Iterator<Item = (Uuid, Vec<i32>)> {
    let mut rest = partitions.iter().peekable();
    std::iter::from_fn(move || {
        let topic = rest.peek()?.0;
        let indexes = std::iter::from_fn(|| rest.next_if(|next| next.0 == topic));
        Some((topic, indexes.map(|next| next.1).collect()))
    })
}

/// What a member has said of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Profile {
    pub instance_id: Option<String>,
    pub rack_id: Option<String>,
    pub client_id: String,
    pub client_host: String,
    pub topics: BTreeSet<String>,
    /// Empty for none.
    pub pattern: String,
    pub rebalance_timeout_ms: i32,
    pub assignor: Option<String>,
    /// Present if it speaks the classic protocol.
    pub classic: Option<Offer>,
}

/// The numbers are those of the stored record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Stage {
    #[default]
    Stable = 0,
    /// It has to give up partitions before it gets a newer epoch.
    Revoking = 1,
    /// It waits for others to give up partitions of its target.
    Waiting = 2,
}

/// How far a member is on the way to its target.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Progress {
    pub epoch: i32,
    pub previous_epoch: i32,
    pub stage: Stage,
    pub assigned: Assignment,
    pub revoking: Assignment,
}

#[derive(Default)]
pub(super) struct Member {
    pub profile: Profile,
    pub progress: Progress,
    pub target: Assignment,
    /// The epoch at which it got each partition that it holds. It is not stored: without an entry, it is the member's.
    held_since: BTreeMap<(Uuid, i32), i32>,
    /// Its place in the assignor's run, if it is part of one.
    position: Option<usize>,
    /// The memory that `profile` takes.
    profile_bytes: usize,
    /// It has not reported owning the assignment that it was last sent, so the reply may have been lost.
    is_unconfirmed: bool,
    session_deadline: i64,
    /// By when it has to have revoked; or, if it is classic, to have joined or synced.
    rebalance_deadline: Option<i64>,
}

#[derive(Default)]
pub(super) struct Consumers {
    pub epoch: i32,
    /// The group epoch that the targets were made for.
    pub target_epoch: i32,
    pub members: BTreeMap<String, Member>,
    /// When the epoch last changed, by the wall clock.
    pub changed_at: i64,
    instances: Instances,
    /// The partitions that some member is assigned, or has yet to give up.
    taken: Assignment,
    topics: topics::Topics,
    /// No targets are made for an interval after this, so that many joins share one run of the assignor.
    assigned_at: Option<i64>,
    run: Option<assignor::Run>,
}

impl Profile {
    fn bytes(&self) -> usize {
        let names = [&self.instance_id, &self.rack_id, &self.assignor].into_iter().flatten();
        let strings = names.chain([&self.client_id, &self.pattern]).chain(&self.topics);
        400 + strings.map(|text| 48 + text.len()).sum::<usize>()
            + self.classic.as_ref().map_or(0, Offer::bytes)
    }
}

impl Progress {
    fn held(&self) -> impl Iterator<Item = &(Uuid, i32)> {
        self.assigned.iter().chain(&self.revoking)
    }
}

impl Member {
    pub fn new(profile: Profile, progress: Progress) -> Self {
        Self { profile, target: progress.assigned.clone(), progress, ..Self::default() }
    }

    pub fn is_classic(&self) -> bool {
        self.profile.classic.is_some()
    }

    fn renew_session(&mut self, step: &mut Step) {
        let own = self.profile.classic.as_ref().map(|offer| offer.session_timeout_ms);
        self.session_deadline = step.deadline(own.unwrap_or_else(|| step.timing().session_timeout_ms));
    }

    fn start_rebalance_timeout(&mut self, step: &mut Step) {
        self.rebalance_deadline = Some(step.deadline(self.profile.rebalance_timeout_ms));
    }

    fn deadline(&self) -> i64 {
        self.session_deadline.min(self.rebalance_deadline.unwrap_or(i64::MAX))
    }

    fn store(&self, id: &str, step: &mut Step) {
        step.store_profile(id, Some(&self.profile));
        step.store_target(id, Some(&self.target));
        step.store_progress(id, Some(&self.progress));
    }
}

impl Consumers {
    /// A group that was classic, with every member at its target.
    pub fn converted(epoch: i32, members: BTreeMap<String, Member>, step: &mut Step) -> Self {
        let mut group =
            Self { epoch, target_epoch: epoch, members, changed_at: step.env.now.wall_ms, ..Self::default() };
        step.store_epoch(Some((epoch, group.topics.hash)));
        step.store_target_epoch(Some(epoch));
        group.members.iter().for_each(|(id, member)| member.store(id, step));
        group.resume(step);
        group
    }

    pub fn replay(&mut self, change: Change, timestamp: i64) {
        match change {
            Change::Epoch(stored) => {
                (self.epoch, self.topics.hash) = stored.unwrap_or_default();
                self.changed_at = timestamp;
            }
            Change::TargetEpoch(epoch) => self.target_epoch = epoch.unwrap_or(0),
            Change::Profile(id, Some(profile)) => self.members.entry(id).or_default().profile = profile,
            Change::Target(id, Some(target)) => self.members.entry(id).or_default().target = target,
            Change::Progress(id, Some(progress)) => self.members.entry(id).or_default().progress = progress,
            // A member's three tombstones are written together.
            Change::Profile(id, None) | Change::Target(id, None) | Change::Progress(id, None) => {
                drop(self.members.remove(&id))
            }
        }
    }

    /// Works out what is not stored.
    pub fn resume(&mut self, step: &mut Step) {
        for (id, member) in &mut self.members {
            self.instances.extend(member.profile.instance_id.clone().map(|instance| (instance, id.clone())));
            self.taken.extend(member.progress.held());
            member.profile_bytes = member.profile.bytes();
            member.renew_session(step);
            if member.progress.stage == Stage::Revoking {
                member.start_rebalance_timeout(step);
            }
        }
    }

    pub fn store_tombstones(&self, step: &mut Step) {
        self.members.keys().for_each(|id| store_member_tombstones(id, step));
        step.store_target_epoch(None);
        step.store_epoch(None);
    }

    pub fn bytes(&self, group: &str) -> usize {
        let member = |(id, member): (&String, &Member)| {
            let partitions =
                member.target.len() + 3 * (member.progress.assigned.len() + member.progress.revoking.len());
            3 * (group.len() + id.len()) + member.profile_bytes + 32 * partitions
        };
        self.members.iter().map(member).sum::<usize>() + self.topics.bytes()
    }

    /// Checks the member that commits or fetches offsets.
    pub fn check_offset_epoch(&self, id: &str, epoch: i32, version: i16) -> Result<(), ErrorCode> {
        let member = self.members.get(id).ok_or(ErrorCode::UnknownMemberId)?;
        match (member.is_classic(), epoch == member.progress.epoch) {
            (false, _) if version < 9 => Err(ErrorCode::UnsupportedVersion),
            (_, true) => Ok(()),
            (true, false) => Err(ErrorCode::IllegalGeneration),
            (false, false) => Err(ErrorCode::StaleMemberEpoch),
        }
    }

    /// A commit may have crossed a heartbeat, which is harmless if the member has had these partitions all along.
    pub fn has_held_since(
        &self,
        id: &str,
        epoch: i32,
        mut partitions: impl Iterator<Item = (Uuid, i32)>,
    ) -> bool {
        self.members.get(id).filter(|member| epoch < member.progress.epoch).is_some_and(|member| {
            partitions.all(|partition| member.held_since.get(&partition).is_some_and(|since| *since <= epoch))
        })
    }

    /// The member, unless a newer one has its instance id.
    fn member(&mut self, id: &str, instance_id: Option<&str>) -> Result<&mut Member, ErrorCode> {
        instances::check(&self.instances, id, instance_id)?;
        self.members.get_mut(id).ok_or(ErrorCode::UnknownMemberId)
    }

    /// Admits `profile` for the member `known`, or for a new one.
    fn check_room(&self, known: Option<&str>, profile: &Profile, step: &mut Step) -> Result<(), ErrorCode> {
        let known = known.and_then(|id| self.members.get(id));
        if known.is_none()
            && self.members.len() >= step.env.settings.consumer_max_size.min(super::MAX_MEMBERS)
        {
            return Err(ErrorCode::GroupMaxSizeReached);
        }
        if known.is_none_or(|member| member.profile.pattern != profile.pattern)
            && !topics::Topics::admits(&profile.pattern, &self.members)
        {
            return Err(ErrorCode::GroupMaxSizeReached);
        }
        step.check_room(profile.bytes(), known.map_or(0, |member| member.profile_bytes))
    }

    /// Moves a static member, with its partitions, to the member id under which it has come back.
    fn rename(&mut self, old_id: &str, id: &str, step: &mut Step) {
        let mut member = self.members.remove(old_id).expect("an instance is a member");
        store_member_tombstones(old_id, step);
        (member.progress.epoch, member.progress.previous_epoch) = (0, 0);
        member.store(id, step);
        self.instances.extend(member.profile.instance_id.clone().map(|instance| (instance, id.to_owned())));
        self.members.insert(id.to_owned(), member);
    }

    /// Adds or updates a member, and starts an epoch if that or the topics call for one.
    fn update(&mut self, id: &str, profile: Option<Profile>, step: &mut Step) {
        let mut is_changed = !self.members.contains_key(id);
        if let Some(profile) = profile {
            let member = self.members.entry(id.to_owned()).or_default();
            let old = std::mem::replace(&mut member.profile, profile);
            let new = &member.profile;
            member.profile_bytes = new.bytes();
            is_changed |=
                (&old.topics, &old.pattern, &old.assignor) != (&new.topics, &new.pattern, &new.assignor);
            if old != *new {
                step.store_profile(id, Some(new));
            }
            self.instances.extend(new.instance_id.clone().map(|instance| (instance, id.to_owned())));
        }
        if self.topics.refresh(&self.members, is_changed, step) || is_changed {
            self.start_epoch(step);
        }
        self.store_targets(step);
        let is_due = |last| step.is_past(last + i64::from(step.timing().assignment_interval_ms));
        if self.target_epoch != self.epoch && self.run.is_none() && self.assigned_at.is_none_or(is_due) {
            self.start_assignor(step);
        }
    }

    fn start_epoch(&mut self, step: &mut Step) {
        (self.epoch, self.changed_at) = (self.epoch.checked_add(1).unwrap_or(1), step.env.now.wall_ms);
        step.store_epoch(Some((self.epoch, self.topics.hash)));
    }

    fn remove(&mut self, id: &str, why: &str, step: &mut Step) {
        let Some(member) = self.members.remove(id) else { return };
        member.progress.held().for_each(|partition| _ = self.taken.remove(partition));
        member.profile.instance_id.and_then(|instance| self.instances.remove(&instance));
        store_member_tombstones(id, step);
        step.note(format_args!("{:?} {why}", crate::protocol::excerpt(id, 300)));
        self.topics.mark_stale();
        self.start_epoch(step);
        if self.members.is_empty() {
            self.target_epoch = self.epoch;
            (self.assigned_at, self.run) = (None, None);
            step.store_target_epoch(Some(self.epoch));
        }
    }

    /// Returns whether it removed a member.
    pub fn handle_timeouts(&mut self, step: &mut Step) -> bool {
        let late = self.members.iter().filter(|(_, member)| step.is_past(member.deadline()));
        let late: Vec<_> =
            late.map(|(id, member)| (id.clone(), step.is_past(member.session_deadline))).collect();
        for (id, is_silent) in &late {
            let why = if *is_silent { "missed its session timeout" } else { "missed its rebalance timeout" };
            self.remove(id, why, step);
        }
        !late.is_empty()
    }

    pub fn next_deadline(&self) -> Option<i64> {
        self.members.values().map(Member::deadline).min()
    }

    pub fn state(&self) -> &'static str {
        let is_settled = |member: &Member| {
            member.progress.stage == Stage::Stable && member.progress.epoch == self.target_epoch
        };
        match () {
            () if self.members.is_empty() => "Empty",
            () if self.epoch != self.target_epoch => "Assigning",
            () if self.members.values().all(is_settled) => "Stable",
            () => "Reconciling",
        }
    }
}

fn store_member_tombstones(id: &str, step: &mut Step) {
    step.store_progress(id, None);
    step.store_target(id, None);
    step.store_profile(id, None);
}
