//! Brokers that register, are fenced, come back and leave, and what that means for their partitions.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::draft::{Draft, without};
use super::{COORDINATOR_TOPICS, Controller};
use crate::metadata::{
    Damage, Image, LogPoint, PartitionId, PartitionState, Profile, Record, Registration, Suffrage, Topic,
};
use crate::protocol::{ApiError, ErrorCode};

/// A broker that has opened its logs, and asks to be registered.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Candidate {
    pub profile: Profile,
    /// The incarnations of whose writes it is sure to have every byte.
    pub lineage: Vec<Uuid>,
    /// Those of which it has all that was synced. They may have ended in a power cut.
    #[serde(default)]
    pub synced_lineage: Vec<Uuid>,
    /// Its directory is from before the incarnation that last registered.
    #[serde(default)]
    pub is_rolled_back: bool,
    /// The topics whose committed records it does not sync.
    #[serde(default)]
    pub unsynced_topics: BTreeSet<Uuid>,
    /// Replicas whose folders it no longer has.
    pub lost: BTreeSet<PartitionId>,
    /// Replicas that end too soon, each with what it is known to have had of the committed records.
    #[serde(default)]
    pub short: Vec<(PartitionId, Option<LogPoint>)>,
    /// Where the logs end of which it has the only replica.
    #[serde(default)]
    pub ends: Vec<(PartitionId, i64)>,
    pub offline: BTreeSet<PartitionId>,
    #[serde(default)]
    pub damage: Damage,
    /// The replication factors that its settings give the coordinators' topics.
    pub internal_replicas: [usize; 2],
}

impl Controller {
    pub fn register(&self, image: &Image, id: i32, candidate: Candidate) -> Vec<Record> {
        let before = image.broker(id);
        let has_all_of =
            |lineage: &[Uuid]| before.is_some_and(|before| lineage.contains(&before.profile.incarnation));
        let is_intact = has_all_of(&candidate.lineage);
        let had_power_cut = !is_intact && has_all_of(&candidate.synced_lineage);
        let (short, ends) = (BTreeMap::from_iter(candidate.short), BTreeMap::from_iter(candidate.ends));
        let broker = Registration {
            id,
            epoch: image.next_broker_epoch(),
            profile: candidate.profile,
            fenced: false,
            offline: candidate.offline,
            damage: if image.verifies_logs() { candidate.damage } else { Damage::default() },
        };
        // A topic that was made while the cluster was smaller gains a replica on each new broker.
        let wanted_replicas = |topic: &Topic| {
            let internal = COORDINATOR_TOPICS.iter().position(|name| *name == topic.name);
            internal
                .map(|index| candidate.internal_replicas[index])
                .or(topic.grows_to)
                .filter(|_| before.is_none())
        };
        let concerned = |topic: &Topic, state: &PartitionState| {
            state.replicas.contains(&id) || wanted_replicas(topic).is_some()
        };
        self.with_consequences(image, vec![Record::BrokerChanged(broker)], concerned, |draft| {
            if !draft.state.replicas.contains(&id) {
                return gain_replica(draft, id, wanted_replicas(draft.topic).unwrap_or(0));
            }
            let is_sole = draft.state.replicas.len() == 1;
            // A sole replica commits what it has not synced, if the producer does not ask for more.
            let keeps_committed =
                image.verifies_logs() && !is_sole && !candidate.unsynced_topics.contains(&draft.id.0);
            match short.get(&draft.id) {
                _ if candidate.lost.contains(&draft.id) => draft.disown(id),
                Some(None) if is_sole => draft.disown(id),
                _ if is_sole && candidate.is_rolled_back => draft.disown(id),
                Some(committed) => draft.distrust(id, *committed),
                None if is_intact && is_sole => {}
                // Its earlier self's requests for another ISR must come to nothing.
                None if is_intact || (had_power_cut && keeps_committed) => draft.step_down(id),
                None if had_power_cut => draft.doubt(id),
                None => draft.distrust(id, None),
            }
            // No other log could be compared with a sole one, so it need not wait for its report.
            let is_best = image.verifies_logs() && is_sole && draft.state.doubtful == [id];
            if let Some(end) = ends.get(&draft.id).filter(|_| is_best && draft.state.committed.is_none()) {
                draft.lead_after_loss(id, *end, None);
            }
        })
    }

    /// Takes in new states of registered brokers: fenced or not, and with other replicas offline.
    pub fn update_brokers(&self, image: &Image, brokers: Vec<Registration>) -> Vec<Record> {
        let ids: Vec<_> = brokers.iter().map(|broker| broker.id).collect();
        let records = brokers.into_iter().map(Record::BrokerChanged).collect();
        self.with_consequences(
            image,
            records,
            |_, state| state.replicas.iter().any(|id| ids.contains(id)),
            |_| {},
        )
    }

    pub(super) fn unregister(&self, image: &Image, id: i32) -> Result<Vec<Record>, ApiError> {
        let unknown =
            || ApiError::new(ErrorCode::BrokerIdNotRegistered, format!("broker {id} is not registered"));
        if !image.broker(id).ok_or_else(unknown)?.fenced {
            return Err(ApiError::new(
                ErrorCode::InvalidRequest,
                format!("broker {id} is running; stop it first"),
            ));
        }
        let members =
            image.members().filter(|member| member.node_id == id && member.suffrage != Suffrage::Voter);
        let records = members.map(|member| Record::MemberRemoved { raft_id: member.raft_id });
        let records = records.chain([Record::BrokerRemoved { id }]).collect();
        Ok(self.with_consequences(
            image,
            records,
            |_, state| state.replicas.contains(&id),
            // It may yet return with its disk, but is not waited for.
            |draft| if image.verifies_logs() { draft.distrust(id, None) } else { draft.disown(id) },
        ))
    }
}

fn gain_replica(draft: &mut Draft, broker: i32, wanted: usize) {
    let mut target = without(&draft.state.replicas, &draft.state.removing);
    if target.len() < wanted {
        // It becomes the preferred leader of its share.
        let (index, count) = (draft.id.1 as usize, target.len() + 1);
        target.insert(if index % count == count - 1 { 0 } else { count - 1 }, broker);
        draft.start_move(target);
    }
}
