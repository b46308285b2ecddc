//! Finding the cluster: founding it, joining it, catching up with it, and being turned away.
//!
//! A node says hello to every controller that it knows of until it has a link to each, and again whenever
//! it has no leader. Seeds found a cluster only when each of them is empty and names the same founders.

use std::collections::{BTreeMap, BTreeSet};

use uuid::Uuid;

use super::envelope::{Body, ControlMessage, Envelope, Hello, HelloReply};
use super::release::common_level;
use super::{Effect, Identity, Millis, Node, Route};
use crate::cluster::metadata::{Address, Founding, Member, Record, VoterState, id_text};
use crate::cluster::raft::{LogId, Quorum, Write};
use crate::config::{ClusterId, ClusterSettings, Level, is_loopback_address};

const HELLO_MS: Millis = 250;
/// A seed of another cluster is the end of a start only if no node of its own is heard this long.
const FOREIGN_MS: Millis = 1000;
/// An id must be in use this long, since its earlier process may only just have ended.
/// Late messages of its last process can keep a restarted node out for half of that.
const IN_USE_MS: Millis = 6000;
const WARNING_MS: Millis = 5000;
const MAX_HINTS: usize = 16;
const ANOTHER_FOUNDING: &str = "its cluster has the same id as this one, but was founded apart from it, as when \
    the controllers have lost their disks; give the controllers their earlier directories back";

pub(super) struct Joining {
    /// The other seeds by address, each with the founders that it named last.
    seeds: BTreeMap<String, Vec<Member>>,
    is_seed: bool,
    /// The id of a cluster that it would found, and that of one which it has begun to hear from.
    fresh_id: Uuid,
    chosen_id: Uuid,
    chosen_founding: Option<Founding>,
    /// It has written the first image of a cluster, and has yet to stand for election.
    pub is_founder: bool,
    /// Voters that other nodes have named.
    hints: Vec<String>,
    /// The addresses that have greeted it on a link that is still open.
    linked: BTreeSet<String>,
    started: Millis,
    hello_at: Millis,
    warn_at: Millis,
    /// What the active controller had committed at some time after this node's start.
    target: Option<u64>,
    is_caught_up: bool,
    has_met_own_cluster: bool,
    foreign_since: Option<Millis>,
    /// The first and the last of a run of refusals.
    in_use: Option<(Millis, Millis)>,
    pub last_leader: Option<u64>,
}

impl Joining {
    pub fn new(settings: &ClusterSettings, fresh_id: Uuid, now: Millis) -> Self {
        Self {
            seeds: settings.seeds.iter().map(|seed| (seed.address.clone(), Vec::new())).collect(),
            is_seed: settings.is_seed,
            fresh_id,
            chosen_id: Uuid::nil(),
            chosen_founding: None,
            is_founder: false,
            hints: Vec::new(),
            linked: BTreeSet::new(),
            started: now,
            hello_at: now,
            warn_at: now + WARNING_MS,
            target: None,
            is_caught_up: false,
            has_met_own_cluster: false,
            foreign_since: None,
            in_use: None,
            last_leader: None,
        }
    }

    pub fn has_no_seeds(&self) -> bool {
        self.seeds.is_empty()
    }

    /// An empty node takes Raft's messages from one cluster only.
    pub fn choose_cluster(&mut self, cluster_id: Uuid, founding: Option<Founding>) {
        if self.chosen_id.is_nil() {
            (self.chosen_id, self.chosen_founding) = (cluster_id, founding);
        }
    }

    pub fn take_leader(&mut self, leader: u64) {
        (self.last_leader, self.hello_at) = (Some(leader), self.started);
    }

    pub fn link_closed(&mut self, route: &Route) {
        if let Route::Dialled(address) = route {
            self.linked.remove(address);
            self.seeds.get_mut(address).into_iter().for_each(Vec::clear);
        }
    }
}

impl Node {
    /// Whether its image has been current at some time since its start.
    pub fn is_caught_up(&self) -> bool {
        self.joining.is_caught_up
    }

    pub(super) fn cluster_id(&self) -> Uuid {
        Some(self.image.cluster_id()).filter(|id| !id.is_nil()).unwrap_or(self.joining.chosen_id)
    }

    /// What it tells others. With `spool.cluster.id`, even an empty node is foreign to every other cluster.
    pub(super) fn claimed_cluster_id(&self) -> Uuid {
        let wanted = self.settings.cluster.id.as_ref().map(|id| id.uuid);
        Some(self.cluster_id()).filter(|id| !id.is_nil()).or(wanted).unwrap_or_default()
    }

    /// Only its own cluster's name is known to a node.
    fn cluster_text(&self, id: Uuid) -> String {
        match &self.settings.cluster.id {
            _ if id == self.image.cluster_id() => self.image.cluster_id_text(),
            Some(wanted) if id == wanted.uuid => wanted.text.clone(),
            _ => id_text(id),
        }
    }

    pub(super) fn founding(&self) -> Option<Founding> {
        if self.image.index == 0 { self.joining.chosen_founding } else { self.image.founding() }
    }

    /// Whether the sender's cluster, though it has this one's id, was founded apart from it.
    fn is_of_another_founding(&self, envelope: &Envelope) -> bool {
        match (self.founding(), envelope.founding) {
            (Some(ours), Some(theirs)) => ours != theirs,
            (None, Some(theirs)) => self.image.index > 0 && !theirs.is_from_upgrade,
            // A node of this cluster that has yet to hear of the founding is either empty or a member.
            (Some(_), None) => {
                let is_member = self.image.index == 0 || self.image.member(envelope.sender.raft_id).is_some();
                !is_member
                    && matches!(
                        envelope.body,
                        Body::Raft(_)
                            | Body::Control(ControlMessage::HelloReply(HelloReply { commit: Some(_), .. }))
                    )
            }
            (None, None) => false,
        }
    }

    /// Whether a message is from another node of this cluster, or from one that may join it.
    pub(super) fn admit(&mut self, envelope: &Envelope, route: &Route) -> bool {
        let &Envelope { cluster_id, sender, ref body, .. } = envelope;
        let (own, is_hello) =
            (self.claimed_cluster_id(), matches!(body, Body::Control(ControlMessage::Hello(_))));
        let has_other_id = !own.is_nil() && !cluster_id.is_nil() && own != cluster_id;
        let is_foreign = has_other_id || self.is_of_another_founding(envelope);
        let is_this_process = sender.incarnation == self.me.incarnation;
        if is_foreign || is_this_process {
            match route {
                _ if is_hello => self.answer_hello(sender, route.clone()),
                Route::Dialled(address) if is_foreign => self.met_other_cluster(address, cluster_id),
                Route::Dialled(address) => self.met_itself(address),
                Route::Accepted(_) => {}
            }
            let (node, theirs, ours) =
                (sender.node_id, self.cluster_text(cluster_id), self.cluster_text(own));
            if has_other_id {
                tracing::warn!(target: "spool::repeated", "refused node {node}: it is of cluster {theirs}, and this is {ours}");
            } else if is_foreign {
                tracing::error!(target: "spool::repeated", "refused node {node}: {ANOTHER_FOUNDING}");
            }
            return false;
        }
        let is_another = self
            .peers
            .get(sender.raft_id)
            .is_some_and(|peer| peer.identity.incarnation != sender.incarnation);
        // It runs on a copy of a running node's directory.
        if sender.raft_id == self.me.raft_id
            || (is_another && self.peers.is_alive(sender.raft_id, self.alive_since()))
        {
            if is_hello {
                self.send_on(route.clone(), sender.incarnation, Body::Control(ControlMessage::InUse));
            }
            if matches!(body, Body::Control(ControlMessage::InUse)) && !self.is_caught_up() {
                self.told_in_use();
            }
            return false;
        }
        if is_another {
            self.quorum.iter_mut().for_each(|quorum| quorum.member_restarted(sender.raft_id));
        }
        self.joining.has_met_own_cluster |= cluster_id == own;
        self.peers.heard(sender, route.clone(), self.now, &self.image)
    }

    /// The settings name this node in a way that it could not tell for its own. A sole name may stand for all
    /// the controllers, each of which would found a cluster if it took that for its own.
    fn met_itself(&mut self, address: &str) {
        let joining = &mut self.joining;
        if joining.seeds.len() > 1 || is_loopback_address(address) {
            joining.is_seed |= joining.seeds.remove(address).is_some();
        } else if self.image.index == 0 {
            tracing::warn!(
                target: "spool::repeated",
                "{address} leads to this node, and perhaps to others; to found a cluster, name each controller as it advertises itself"
            );
        }
        self.effects.push(Effect::Close(Route::Dialled(address.to_owned())));
    }

    fn met_other_cluster(&mut self, address: &str, theirs: Uuid) {
        let since = *self.joining.foreign_since.get_or_insert(self.now);
        if !self.joining.is_caught_up && !self.joining.has_met_own_cluster && self.now - since >= FOREIGN_MS {
            let (ours, theirs) = (self.cluster_text(self.claimed_cluster_id()), self.cluster_text(theirs));
            self.give_up(&if ours == theirs {
                format!(
                    "it cannot join the controller at {address}: {ANOTHER_FOUNDING}, or set log.dirs to an empty \
                     directory"
                )
            } else if self.cluster_id().is_nil() {
                format!(
                    "CLUSTER_ID or spool.cluster.id is {ours}, and the controller at {address} belongs to cluster \
                     {theirs}; give all nodes the same id, or name the controllers of its own cluster"
                )
            } else {
                format!(
                    "its data belongs to cluster {ours}, and the controller at {address} to cluster {theirs}; name the \
                     controllers of its own cluster, or set log.dirs to an empty directory to join that one"
                )
            });
        }
    }

    pub(super) fn told_in_use(&mut self) {
        let run = self.joining.in_use.filter(|(_, last)| self.now - last < IN_USE_MS / 4);
        let (first, _) = *self.joining.in_use.insert((run.map_or(self.now, |(first, _)| first), self.now));
        if self.now - first >= IN_USE_MS {
            self.give_up("its id is in use by a running node of the cluster; stop that one, or give this one another node.id and an empty directory");
        }
    }

    pub(super) fn answer_hello(&mut self, to: Identity, route: Route) {
        let voters = self.image.voters().filter_map(|voter| self.stored_addresses.address_of(voter));
        let is_active = self.quorum.as_ref().is_some_and(Quorum::is_active);
        let reply = HelloReply {
            founders: self.founders(),
            voters: voters.collect(),
            commit: is_active.then_some(self.image.index),
            release: self.release.clone(),
        };
        self.send_on(route, to.incarnation, Body::Control(ControlMessage::HelloReply(reply)));
    }

    pub(super) fn handle_hello_reply(&mut self, sender: Identity, route: Option<Route>, reply: HelloReply) {
        let (joining, Some(Route::Dialled(address))) = (&mut self.joining, route) else { return };
        joining.target = joining.target.or(reply.commit);
        reply.voters.iter().for_each(|voter| self.stored_addresses.confirm(voter));
        if !reply.voters.is_empty() && (reply.commit.is_some() || self.controller.is_none()) {
            joining.hints = reply.voters.into_iter().take(MAX_HINTS).collect();
        }
        let named = self
            .settings
            .cluster
            .seeds
            .iter()
            .find(|seed| seed.address == address)
            .and_then(|seed| seed.node_id);
        let is_sender =
            |founder: &Member| (founder.raft_id, founder.node_id) == (sender.raft_id, sender.node_id);
        if let Some(named) = named.filter(|named| *named != sender.node_id) {
            tracing::warn!(
                target: "spool::repeated",
                "controller.quorum.voters has node {named} at {address}, but node {} answers there",
                sender.node_id
            );
        } else if let Some(founders) = joining.seeds.get_mut(&address) {
            *founders =
                Some(reply.founders).filter(|all| all.first().is_some_and(is_sender)).unwrap_or_default();
        }
        joining.linked.insert(address);
    }

    /// This node first. Empty unless it could found a cluster.
    fn founders(&self) -> Vec<Member> {
        let Identity { raft_id, node_id, directory_id, .. } = self.me;
        let is_empty =
            self.cluster_id().is_nil() && self.quorum.as_ref().is_some_and(|quorum| quorum.term() == 0);
        if !(is_empty && self.joining.is_seed && self.settings.cluster.is_controller) {
            return Vec::new();
        }
        let me = Member {
            raft_id,
            node_id,
            directory_id,
            address: self.address.clone(),
            voter_state: VoterState::Voter,
        };
        [me].into_iter()
            .chain(self.joining.seeds.values().filter_map(|founders| founders.first().cloned()))
            .collect()
    }

    fn found(&mut self) {
        let ids =
            |founders: &[Member]| founders.iter().map(|m| (m.node_id, m.raft_id)).collect::<BTreeMap<_, _>>();
        let (founders, seeds) = (self.founders(), &self.joining.seeds);
        let own = ids(&founders);
        let is_unanimous = own.len() == seeds.len() + 1
            && seeds.values().all(|named| named.len() == own.len() && ids(named) == own);
        if !is_unanimous || own.keys().next() != Some(&self.me.node_id) {
            return;
        }
        let others = founders[1..].iter().map(|founder| self.peers.release(founder.raft_id));
        let level = common_level(others.chain([Some(&self.release)]));
        let mut records = vec![Record::Cluster { id: self.joining.fresh_id, next_broker_epoch: 0 }];
        if level >= Level::VERIFIED_LOGS {
            let founding = Founding { id: self.me.incarnation, is_from_upgrade: false };
            records.extend([Record::LevelRaised { level }, Record::Founded(founding)]);
        }
        if level >= Level::NAMED_CLUSTERS {
            let name = self.settings.cluster.id.as_ref().and_then(ClusterId::name);
            records.extend(name.map(|name| Record::ClusterNamed { name: name.into() }));
        }
        tracing::info!(
            "founding a new, empty cluster {} with the voters {:?}, since none of them has any metadata",
            self.cluster_text(self.joining.fresh_id),
            Vec::from_iter(own.keys())
        );
        let voters = founders
            .into_iter()
            .map(|founder| Record::MemberChanged(Member { voter_state: VoterState::Voter, ..founder }));
        let log = LogId { raft_id: self.me.raft_id, directory_id: self.me.directory_id };
        let frames = Quorum::founding_frames(log, records.into_iter().chain(voters).collect());
        self.effects.push(Effect::Write(Write { number: 0, frames, replaces_all: true }));
        (self.quorum, self.joining.is_founder) = (None, true);
    }

    pub(super) fn join(&mut self) {
        self.found();
        if let Some(quorum) = self.quorum.as_mut().filter(|_| self.joining.is_founder) {
            self.joining.is_founder = false;
            if quorum.leader().is_none() {
                quorum.campaign();
            }
        }
        self.check_progress();
        if self.now < self.joining.hello_at {
            return;
        }
        self.joining.hello_at = self.now + HELLO_MS;
        let is_as_recorded =
            self.image.member(self.me.raft_id).is_some_and(|member| member.address == self.address);
        let hello = ControlMessage::Hello(Hello {
            address: self.address.clone(),
            asks_to_vote: self.settings.cluster.asks_to_vote,
            release: self.release.clone(),
        });
        if !is_as_recorded && self.active.is_some() {
            self.inbox.push_back(hello.clone());
        }
        let has_joined = is_as_recorded && self.controller.is_some() && self.joining.is_caught_up;
        let others = self.image.voters().filter(|voter| voter.node_id != self.me.node_id);
        let mut addresses: BTreeSet<_> = others.filter_map(|voter| self.address_of(voter.raft_id)).collect();
        if !has_joined {
            addresses.extend(self.joining.seeds.keys().chain(&self.joining.hints).cloned());
        }
        let own = self
            .address
            .as_ref()
            .map(Address::host_and_port)
            .filter(|own| !self.joining.seeds.contains_key(own));
        addresses.retain(|address| {
            Some(address) != own.as_ref() && !(has_joined && self.joining.linked.contains(address))
        });
        for address in addresses {
            self.send_on(Route::Dialled(address), Uuid::nil(), Body::Control(hello.clone()));
        }
    }

    fn check_progress(&mut self) {
        let (is_alone, joining) = (self.is_alone(), &mut self.joining);
        if self.quorum.as_ref().is_some_and(Quorum::is_active) {
            joining.target = joining.target.or(Some(self.image.index));
        }
        // A node that stood alone until now first looks whether its new seeds have a cluster of their own.
        let is_due = if is_alone {
            let has_looked = joining.foreign_since.is_none() && self.now - joining.started >= 2 * HELLO_MS;
            joining.seeds.is_empty() || joining.has_met_own_cluster || has_looked
        } else {
            joining.target.is_some_and(|target| self.image.index >= target)
                && self.image.member(self.me.raft_id).is_some()
        };
        if is_due && !std::mem::replace(&mut joining.is_caught_up, true) {
            super::logging::voters(&self.image);
        }
        if self.controller.is_some() || is_alone {
            joining.warn_at = self.now + WARNING_MS;
        } else if self.now >= joining.warn_at {
            joining.warn_at = self.now + 6 * WARNING_MS;
            let silent: Vec<_> =
                joining.seeds.keys().filter(|seed| !joining.linked.contains(*seed)).cloned().collect();
            let withheld = self.stored_addresses.withheld_voters(&self.image).join(", ");
            let need = if self.image.index == 0 {
                "a new cluster needs all of its controllers, empty and with the same list of each other, and a running one most of its voters".to_owned()
            } else if withheld.is_empty() {
                "most of the voters must be running".to_owned()
            } else {
                // One name may stand for several controllers, and lead to another next time.
                if let [alias] = &self.settings.cluster.seeds[..] {
                    self.effects.push(Effect::Close(Route::Dialled(alias.address.clone())));
                }
                format!(
                    "this node's data has voters at {withheld}, which its settings do not name, so it dials only the \
                     controllers in its settings; it waits until most of the voters run there, each with its own data"
                )
            };
            let silent = if silent.is_empty() {
                String::new()
            } else {
                format!("; no answer from {}", silent.join(", "))
            };
            tracing::warn!("there is no active controller: {need}{silent}");
        }
    }
}
