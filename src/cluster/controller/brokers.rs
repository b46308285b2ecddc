//! Brokers that register, are fenced, come back and leave, and what that means for their partitions.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::partition_change::{PartitionChange, without};
use super::{COORDINATOR_TOPICS, Controller, invalid_request};
use crate::cluster::metadata::{
    Damage, Image, LogPoint, PartitionId, PartitionState, Profile, Record, Registration, Topic, VoterState,
};
use crate::protocol::{ApiError, ErrorCode};

/// A broker that has opened its logs, and asks to be registered.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RegistrationRequest {
    pub profile: Profile,
    /// The broker's earlier processes whose every write its disks are sure to have.
    #[serde(rename = "lineage")]
    pub intact_incarnations: Vec<Uuid>,
    /// Those whose every synced write they have. These may have ended in a power cut.
    #[serde(default, rename = "synced_lineage")]
    pub synced_incarnations: Vec<Uuid>,
    /// Its clean-shutdown record or its metadata log is known to be older than one that it has had.
    #[serde(default)]
    pub is_rolled_back: bool,
    /// The topics whose committed records it does not sync.
    #[serde(default)]
    pub unsynced_topics: BTreeSet<Uuid>,
    /// Replicas whose folders it no longer has.
    pub lost: BTreeSet<PartitionId>,
    /// Replicas that end too soon or are lost, each with what it is known to have had of the committed records.
    #[serde(default)]
    pub short: Vec<(PartitionId, Option<LogPoint>)>,
    /// The log end offsets of the partitions whose only replica it has.
    #[serde(default)]
    pub ends: Vec<(PartitionId, i64)>,
    pub offline: BTreeSet<PartitionId>,
    #[serde(default)]
    pub damage: Damage,
    /// The replication factors that its settings give the coordinators' topics.
    pub internal_replicas: [usize; 2],
}

/// What a broker's restart means for each of its replicas.
struct Assessment<'a> {
    request: &'a RegistrationRequest,
    /// The process that was registered before this one.
    last: Option<Uuid>,
    short: BTreeMap<PartitionId, Option<LogPoint>>,
    ends: BTreeMap<PartitionId, i64>,
}

impl<'a> Assessment<'a> {
    fn new(request: &'a RegistrationRequest, before: Option<&Registration>) -> Self {
        Self {
            request,
            last: before.map(|before| before.profile.incarnation),
            short: request.short.iter().copied().collect(),
            ends: request.ends.iter().copied().collect(),
        }
    }

    fn apply(&self, change: &mut PartitionChange, broker: i32) {
        let (request, verifies) = (self.request, change.image.verifies_logs());
        // Only an import makes a broker eligible before its first registration.
        let is_imported = self.last.is_none() && change.state().eligible.contains(&broker);
        let returned = change.readmit(broker, &request.synced_incarnations);
        let has_all_of = |known: &[Uuid]| returned.or(self.last).is_some_and(|last| known.contains(&last));
        let (is_intact, has_synced) =
            (has_all_of(&request.intact_incarnations), has_all_of(&request.synced_incarnations));
        let (is_sole, is_lost) = (change.state().replicas.len() == 1, request.lost.contains(&change.id));
        // A sole replica commits what it has not synced, if the producer does not ask for more.
        let keeps_committed = verifies && !is_sole && !request.unsynced_topics.contains(&change.id.0);
        match self.short.get(&change.id) {
            _ if (is_lost || request.is_rolled_back) && !has_synced => {
                change.await_former_disk(broker, self.last)
            }
            // The committed point is kept, so that the right folder is recognised if it is put back.
            Some(committed @ Some(_)) if is_sole && verifies => change.mark_unverified(broker, *committed),
            _ if is_lost => change.mark_empty(broker),
            Some(None) if is_sole => change.mark_empty(broker),
            Some(committed) => change.mark_unverified(broker, *committed),
            // The metadata log has lost synced writes of the last process, so its disk may have lost others.
            None if request.is_rolled_back && returned.is_none() => change.mark_unverified(broker, None),
            None if is_intact && is_sole => {}
            // This moves the partition's epoch, so that no ISR proposal of the previous process takes effect.
            None if is_intact || (has_synced && keeps_committed) => change.leave_isr(broker),
            None if has_synced => change.mark_doubtful(broker),
            None => change.mark_unverified(broker, None),
        }
        // No other log could be compared with a sole one, so it need not wait for its report.
        let is_best = verifies && is_sole && change.state().doubtful == [broker];
        if let Some(end) = self.ends.get(&change.id).filter(|_| is_best && change.state().committed.is_none())
        {
            if !has_synced && !is_imported {
                tracing::warn!(
                    target: "spool::changes",
                    "{change} goes on from offset {end} of its only log, though broker {broker} cannot prove that it is whole: \
                     its directory is a copy, or its disk has failed"
                );
            }
            change.lead_after_loss(broker, *end, None);
        }
    }
}

impl Controller {
    pub fn register(&self, image: &Image, id: i32, request: RegistrationRequest) -> Vec<Record> {
        let before = image.broker(id);
        let assessment = Assessment::new(&request, before);
        let broker = Registration {
            id,
            epoch: image.next_broker_epoch(),
            profile: request.profile.clone(),
            fenced: false,
            offline: request.offline.clone(),
            damage: if image.verifies_logs() { request.damage.clone() } else { Damage::default() },
        };
        // A topic that was made while the cluster was smaller gains a replica on each new broker.
        let wanted_replicas = |topic: &Topic| {
            let internal = COORDINATOR_TOPICS.iter().position(|name| *name == topic.name);
            internal
                .map(|index| request.internal_replicas[index])
                .or(topic.grows_to)
                .filter(|_| before.is_none())
        };
        let concerned = |topic: &Topic, state: &PartitionState| {
            state.replicas.contains(&id) || wanted_replicas(topic).is_some()
        };
        self.with_consequences(image, vec![Record::BrokerChanged(broker)], concerned, |change| {
            if !change.state().replicas.contains(&id) {
                return gain_replica(change, id, wanted_replicas(change.topic).unwrap_or(0));
            }
            assessment.apply(change, id)
        })
    }

    /// Takes in new states of registered brokers: fenced or not, and with other replicas offline.
    pub fn update_brokers(&self, image: &Image, brokers: Vec<Registration>) -> Vec<Record> {
        let ids: Vec<_> = brokers.iter().map(|broker| broker.id).collect();
        let mut reopened = BTreeSet::<PartitionId>::new();
        for broker in &brokers {
            let before = image.broker(broker.id).into_iter();
            reopened.extend(before.flat_map(|before| before.offline.difference(&broker.offline)));
        }
        let records = brokers.into_iter().map(Record::BrokerChanged).collect();
        let concerned = |_: &_, state: &PartitionState| state.replicas.iter().any(|id| ids.contains(id));
        self.with_consequences(image, records, concerned, |change| {
            // The replica's folder may be new, so its earlier fetches must not get it into the ISR.
            if reopened.contains(&change.id) && image.verifies_logs() {
                change.begin_new_epoch();
            }
        })
    }

    pub(super) fn unregister(&self, image: &Image, id: i32) -> Result<Vec<Record>, ApiError> {
        let unknown =
            || ApiError::new(ErrorCode::BrokerIdNotRegistered, format!("broker {id} is not registered"));
        if !image.broker(id).ok_or_else(unknown)?.fenced {
            return Err(invalid_request(format!("broker {id} is running; stop it first")));
        }
        let members =
            image.members().filter(|member| member.node_id == id && member.voter_state != VoterState::Voter);
        let records = members.map(|member| Record::MemberRemoved { raft_id: member.raft_id });
        let records = records.chain([Record::BrokerRemoved { id }]).collect();
        let concerned = |_: &_, state: &PartitionState| state.replicas.contains(&id);
        // The broker may yet return with its disk, but no election waits for it.
        Ok(self.with_consequences(image, records, concerned, |change| {
            if image.verifies_logs() { change.mark_unverified(id, None) } else { change.mark_empty(id) }
        }))
    }
}

fn gain_replica(change: &mut PartitionChange, broker: i32, wanted: usize) {
    let mut target = without(&change.state().replicas, &change.state().removing);
    if target.len() < wanted {
        // The new broker becomes the preferred leader of an even share of the partitions.
        let (index, count) = (change.id.1 as usize, target.len() + 1);
        target.insert(if index % count == count - 1 { 0 } else { count - 1 }, broker);
        change.start_move(target);
    }
}
