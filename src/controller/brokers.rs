//! Brokers that register, are fenced, come back and leave, and what that means for their partitions.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::draft::{Draft, without};
use super::{COORDINATOR_TOPICS, Controller};
use crate::metadata::{Image, PartitionId, PartitionState, Profile, Record, Registration, Suffrage, Topic};
use crate::protocol::{ApiError, ErrorCode};

/// A broker that has opened its logs, and asks to be registered.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Candidate {
    pub profile: Profile,
    /// The incarnations of whose writes it is sure to have every byte.
    pub lineage: Vec<Uuid>,
    /// Replicas whose folders it no longer has.
    pub lost: BTreeSet<PartitionId>,
    pub offline: BTreeSet<PartitionId>,
    /// The replication factors that its settings give the coordinators' topics.
    pub internal_replicas: [usize; 2],
}

impl Controller {
    pub fn register(&self, image: &Image, id: i32, candidate: Candidate) -> Vec<Record> {
        let Candidate { profile, lineage, lost, offline, internal_replicas } = candidate;
        let before = image.broker(id);
        let is_intact = before.is_some_and(|before| lineage.contains(&before.profile.incarnation));
        let broker = Registration { id, epoch: image.next_broker_epoch(), profile, fenced: false, offline };
        // A topic that was made while the cluster was smaller gains a replica on each new broker.
        let internal = COORDINATOR_TOPICS.into_iter().zip(internal_replicas).filter(|_| before.is_none());
        let growing: BTreeMap<_, _> =
            internal.filter_map(|(name, wanted)| Some((image.topic(name)?.id, wanted))).collect();
        let concerned = |topic: &Topic, state: &PartitionState| {
            state.replicas.contains(&id) || growing.contains_key(&topic.id)
        };
        self.with_consequences(image, vec![Record::BrokerChanged(broker)], concerned, |draft| {
            if !draft.state.replicas.contains(&id) {
                gain_replica(draft, id, growing[&draft.id.0]);
            } else if lost.contains(&draft.id) {
                draft.disown(id);
            } else if !is_intact {
                draft.doubt(id);
            } else if draft.state.replicas.len() > 1 {
                // Its earlier self's requests for another ISR must come to nothing.
                draft.step_down(id);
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
            |draft| draft.disown(id),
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
