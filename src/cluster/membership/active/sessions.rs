//! Which brokers are running, as far as the active controller can tell.
//!
//! A heartbeat counts only if its sender has the entries that were committed at its last one, so a
//! broker that can send but not receive is fenced too. A wrong judgement here costs availability, never records.

use std::collections::{BTreeMap, BTreeSet};

use uuid::Uuid;

use super::View;
use crate::cluster::membership::envelope::Heartbeat;
use crate::cluster::membership::{Identity, Millis};
use crate::cluster::metadata::{Damage, PartitionId, Registration};

struct Session {
    epoch: i64,
    /// When the session expires. `None` while the broker is fenced.
    until: Option<Millis>,
    /// The entry that the broker must have applied for its next heartbeat to count.
    due: u64,
    is_leaving: bool,
    /// It has had a heartbeat in this term.
    is_heard: bool,
    offline: BTreeSet<PartitionId>,
    damage: Damage,
}

pub(super) struct Sessions {
    timeout: Millis,
    /// The last active controller, whose silence began before this one's term.
    predecessor: Option<u64>,
    /// The latest unprocessed heartbeat of each broker, with its sender's incarnation.
    heartbeats: BTreeMap<i32, (Uuid, Heartbeat)>,
    sessions: BTreeMap<i32, Session>,
    /// This node has known no earlier controller, and has yet to learn of some broker whether it runs.
    is_starting: bool,
}

impl Sessions {
    pub fn new(timeout: Millis, predecessor: Option<u64>) -> Self {
        Self {
            timeout,
            predecessor,
            heartbeats: BTreeMap::new(),
            sessions: BTreeMap::new(),
            is_starting: predecessor.is_none(),
        }
    }

    pub fn handle_message(&mut self, sender: Identity, heartbeat: Heartbeat) {
        self.heartbeats.insert(sender.node_id, (sender.incarnation, heartbeat));
    }

    pub fn extend(&mut self, by: Millis) {
        for until in self.sessions.values_mut().filter_map(|session| session.until.as_mut()) {
            *until += by;
        }
    }

    /// Gives each registration a session, and takes in the heartbeats.
    pub fn renew(&mut self, view: &View) {
        let (image, predecessor) = (&view.image, self.predecessor.take());
        self.sessions
            .retain(|id, session| image.broker(*id).is_some_and(|broker| broker.epoch == session.epoch));
        let predecessor = predecessor.and_then(|id| view.peers.get(id));
        for broker in image.brokers() {
            let session = self.sessions.entry(broker.id).or_insert_with(|| {
                let heard = predecessor
                    .filter(|peer| peer.identity.node_id == broker.id)
                    .map_or(view.cx.now, |peer| peer.heard);
                // After a long time without a quorum it gets a moment to be heard, like the rest.
                let until = (heard + self.timeout)
                    .max(view.cx.now + view.cx.settings.cluster.election_timeout_ms.min(self.timeout));
                Session {
                    epoch: broker.epoch,
                    until: Some(until).filter(|_| !broker.fenced),
                    due: if broker.fenced { image.index } else { 0 },
                    is_leaving: false,
                    is_heard: false,
                    offline: broker.offline.clone(),
                    damage: broker.damage.clone(),
                }
            });
            let Some((incarnation, heartbeat)) = self.heartbeats.remove(&broker.id) else { continue };
            if (incarnation, heartbeat.epoch) == (broker.profile.incarnation, broker.epoch) {
                session.is_leaving |= heartbeat.is_leaving;
                session.is_heard = true;
                session.offline =
                    heartbeat.offline.into_iter().filter(|id| image.partition(*id).is_some()).collect();
                session.damage = heartbeat.damage;
                session.damage.retain(|id| image.verifies_logs() && image.partition(id).is_some());
                if heartbeat.applied >= session.due {
                    (session.until, session.due) = (Some(view.cx.now + self.timeout), image.index);
                }
            }
        }
        self.heartbeats.clear();
        let is_unknown = |broker: &Registration| {
            !(broker.fenced || self.sessions[&broker.id].is_heard) && self.absence(broker, view).is_none()
        };
        self.is_starting = self.is_starting && image.brokers().any(is_unknown);
    }

    /// Nobody is fenced or registered while this is true. After a power cut of all nodes, the brokers have to leave
    /// each ISR together, so that all stay eligible: one that left first would be taken to lack later records.
    pub fn is_starting(&self) -> bool {
        self.is_starting
    }

    /// Why the broker is not taken to be running, if it is not.
    pub fn absence(&self, broker: &Registration, view: &View) -> Option<&'static str> {
        let (session, incarnation) = (self.sessions.get(&broker.id)?, broker.profile.incarnation);
        let is_this_node = broker.id == view.cx.me.node_id;
        let running = if is_this_node {
            Some(view.cx.me.incarnation)
        } else {
            view.peers.linked_as(broker, &view.image)
        };
        if session.is_leaving {
            Some("it is stopping")
        } else if view.peers.is_gone(incarnation) || running.is_some_and(|running| running != incarnation) {
            Some("its process has ended")
        } else if (!is_this_node || view.is_stuck) && session.until.is_none_or(|until| until <= view.cx.now) {
            Some("it has been silent for broker.session.timeout.ms")
        } else {
            None
        }
    }

    /// The registrations that are to change. The only broker is never fenced: nobody could take over.
    pub fn changes(&mut self, view: &View) -> Vec<Registration> {
        let (mut changed, is_sole) = (Vec::new(), view.image.brokers().count() == 1);
        for broker in view.image.brokers() {
            let absence = self.absence(broker, view).filter(|_| broker.fenced || !is_sole);
            let Some(session) = self.sessions.get_mut(&broker.id) else { continue };
            if let Some(why) = absence.filter(|_| !broker.fenced) {
                tracing::info!("fencing broker {}: {why}", broker.id);
                (session.until, session.due) = (None, view.image.index + 1);
            }
            if absence.is_some() != broker.fenced
                || session.offline != broker.offline
                || session.damage != broker.damage
            {
                changed.push(Registration {
                    fenced: absence.is_some(),
                    offline: session.offline.clone(),
                    damage: session.damage.clone(),
                    ..broker.clone()
                });
            }
        }
        changed
    }
}
