//! How a node founds its cluster or joins it, knows that it has caught up, and refuses nodes that do not belong.
//!
//! A node sends a hello to every controller that it knows of until it has a link to each, and again whenever it has
//! no active controller. The seeds are the controllers that its settings name. They found a cluster only when each
//! of them is empty and names the same founders.

use std::collections::{BTreeMap, BTreeSet};

use uuid::Uuid;

use super::envelope::{Body, ControlMessage, Envelope, Hello, HelloReply};
use super::release::common_level;
use super::{Context, Effect, Identity, Millis, Outbox, Peers, Route, StoredAddresses, logging};
use crate::cluster::metadata::{Address, Founding, Member, Record, VoterState};
use crate::cluster::raft::{LogId, Quorum, Write};
use crate::config::{ClusterId, ClusterSettings, Level, is_loopback_address};

const HELLO_MS: Millis = 250;
/// A starting node that meets a seed of another cluster exits, unless it hears from its own cluster this soon.
const OTHER_CLUSTER_MS: Millis = 1000;
/// A node exits once it has been told for this long that its id is in use. Late messages of its own previous
/// process can cause that answer for half as long.
const IN_USE_MS: Millis = 6000;
const WARNING_MS: Millis = 5000;
const MAX_HINTS: usize = 16;
const ANOTHER_FOUNDING: &str = "its cluster has the same id as this one, but was founded apart from it, as when \
    the controllers have lost their disks; give the controllers their earlier directories back";

/// The other parts of the node that joining acts on.
pub(super) struct Parts<'a> {
    pub cx: &'a Context,
    pub quorum: &'a mut Option<Quorum>,
    pub peers: &'a mut Peers,
    pub addresses: &'a mut StoredAddresses,
    pub outbox: &'a mut Outbox,
}

/// An error from a method says why the node cannot go on.
#[derive(Default)]
pub(super) struct Joining {
    /// The other seeds by address, each with the founders that it named last.
    seeds: BTreeMap<String, Vec<Member>>,
    is_seed: bool,
    /// The id that a cluster founded by this node would get.
    fresh_id: Uuid,
    is_founding: bool,
    /// Addresses of voters, as other nodes have named them.
    hints: Vec<String>,
    /// The addresses that have answered a hello on a link that is still open.
    linked: BTreeSet<String>,
    hello_at: Millis,
    warn_at: Millis,
    /// The commit index of the active controller at some time after this node's start.
    target: Option<u64>,
    is_caught_up: bool,
    has_met_own_cluster: bool,
    other_cluster_since: Option<Millis>,
    /// The times of the first and the last of a run of `InUse` answers.
    in_use: Option<(Millis, Millis)>,
}

impl Joining {
    pub fn new(settings: &ClusterSettings, fresh_id: Uuid) -> Self {
        Self {
            seeds: settings.seeds.iter().map(|seed| (seed.address.clone(), Vec::new())).collect(),
            is_seed: settings.is_seed,
            fresh_id,
            warn_at: WARNING_MS,
            ..Self::default()
        }
    }

    pub fn has_no_seeds(&self) -> bool {
        self.seeds.is_empty()
    }

    pub fn is_caught_up(&self) -> bool {
        self.is_caught_up
    }

    /// Whether this node is writing the first image of a cluster, and has yet to campaign.
    pub fn is_founding(&self) -> bool {
        self.is_founding
    }

    pub fn send_hellos_now(&mut self) {
        self.hello_at = 0;
    }

    pub fn link_closed(&mut self, route: &Route) {
        if let Route::Dialled(address) = route {
            self.linked.remove(address);
            self.seeds.get_mut(address).into_iter().for_each(Vec::clear);
        }
    }

    /// Whether a message is from another node of this cluster, or from one that may join it.
    pub fn admit(&mut self, envelope: &Envelope, route: &Route, parts: &mut Parts) -> Result<bool, String> {
        let (&Envelope { cluster_id, sender, ref body, .. }, cx) = (envelope, parts.cx);
        let (own, is_hello) =
            (cx.claimed_cluster_id(), matches!(body, Body::Control(ControlMessage::Hello(_))));
        let has_other_id = !own.is_nil() && !cluster_id.is_nil() && own != cluster_id;
        let is_foreign = has_other_id || is_of_another_founding(envelope, cx);
        if is_foreign || sender.incarnation == cx.me.incarnation {
            let (node, theirs, ours) = (sender.node_id, cx.cluster_text(cluster_id), cx.cluster_text(own));
            if has_other_id {
                tracing::warn!(target: "spool::repeated", "refused node {node}: it is of cluster {theirs}, and this is {ours}");
            } else if is_foreign {
                tracing::error!(target: "spool::repeated", "refused node {node}: {ANOTHER_FOUNDING}");
            }
            match route {
                _ if is_hello => self.answer_hello(sender, route.clone(), parts),
                Route::Dialled(address) if is_foreign => {
                    self.met_other_cluster(address, &ours, &theirs, cx)?
                }
                Route::Dialled(address) => self.met_itself(address, parts),
                Route::Accepted(_) => {}
            }
            return Ok(false);
        }
        let is_new_process = parts
            .peers
            .get(sender.raft_id)
            .is_some_and(|peer| peer.identity.incarnation != sender.incarnation);
        // Two running processes with one Raft id: one of them runs on a copy of the other's directory.
        if sender.raft_id == cx.me.raft_id || (is_new_process && parts.peers.is_alive(sender.raft_id, cx)) {
            if is_hello {
                let in_use = Body::Control(ControlMessage::InUse);
                parts.outbox.send(route.clone(), sender.incarnation, in_use, cx);
            }
            if matches!(body, Body::Control(ControlMessage::InUse)) && !self.is_caught_up {
                self.handle_in_use(cx.now)?;
            }
            return Ok(false);
        }
        if let Some(quorum) = parts.quorum.as_mut().filter(|_| is_new_process) {
            quorum.member_restarted(sender.raft_id);
        }
        // Without a founding, the sender may be of a cluster that only has the same id.
        self.has_met_own_cluster |=
            cluster_id == own && (envelope.founding.is_some() || cx.founding().is_none());
        Ok(parts.peers.heard(sender, route.clone(), cx))
    }

    /// A seed's address has turned out to be this node's own. If it is the only seed, the name may resolve to all
    /// the controllers, each of which would found a cluster of one if it counted itself as that seed.
    fn met_itself(&mut self, address: &str, parts: &mut Parts) {
        if self.seeds.len() > 1 || is_loopback_address(address) {
            self.is_seed |= self.seeds.remove(address).is_some();
        } else if parts.cx.image.index == 0 {
            tracing::warn!(
                target: "spool::repeated",
                "{address} leads to this node, and perhaps to others; to found a cluster, name each controller as it advertises itself"
            );
        }
        parts.outbox.push(Effect::Close(Route::Dialled(address.to_owned())));
    }

    fn met_other_cluster(
        &mut self,
        address: &str,
        ours: &str,
        theirs: &str,
        cx: &Context,
    ) -> Result<(), String> {
        let since = *self.other_cluster_since.get_or_insert(cx.now);
        if self.is_caught_up || self.has_met_own_cluster || cx.now - since < OTHER_CLUSTER_MS {
            Ok(())
        } else if ours == theirs {
            Err(format!(
                "it cannot join the controller at {address}: {ANOTHER_FOUNDING}, or set log.dirs to an empty directory"
            ))
        } else if cx.cluster_id().is_nil() {
            Err(format!(
                "CLUSTER_ID or spool.cluster.id is {ours}, and the controller at {address} belongs to cluster \
                 {theirs}; give all nodes the same id, or name the controllers of its own cluster"
            ))
        } else {
            Err(format!(
                "its data belongs to cluster {ours}, and the controller at {address} to cluster {theirs}; name the \
                 controllers of its own cluster, or set log.dirs to an empty directory to join that one"
            ))
        }
    }

    pub fn handle_in_use(&mut self, now: Millis) -> Result<(), String> {
        let first =
            self.in_use.filter(|(_, last)| now - last < IN_USE_MS / 4).map_or(now, |(first, _)| first);
        self.in_use = Some((first, now));
        if now - first >= IN_USE_MS {
            return Err("its id is in use by a running node of the cluster; stop that one, or give this one another node.id and an empty directory".into());
        }
        Ok(())
    }

    pub fn answer_hello(&self, to: Identity, route: Route, parts: &mut Parts) {
        let (cx, is_active) = (parts.cx, parts.quorum.as_ref().is_some_and(Quorum::is_active));
        let reply = HelloReply {
            founders: self.founders(parts),
            voters: cx.image.voters().filter_map(|voter| parts.addresses.confirmed(voter)).collect(),
            commit: is_active.then_some(cx.image.index),
            release: cx.release.clone(),
        };
        parts.outbox.send(route, to.incarnation, Body::Control(ControlMessage::HelloReply(reply)), cx);
    }

    pub fn handle_hello_reply(
        &mut self,
        sender: Identity,
        route: Route,
        reply: HelloReply,
        parts: &mut Parts,
    ) {
        let Route::Dialled(address) = route else { return };
        self.target = self.target.or(reply.commit);
        reply.voters.iter().for_each(|voter| parts.addresses.confirm(voter));
        if !reply.voters.is_empty() && (reply.commit.is_some() || parts.cx.controller.is_none()) {
            self.hints = reply.voters.into_iter().take(MAX_HINTS).collect();
        }
        let seed = parts.cx.settings.cluster.seeds.iter().find(|seed| seed.address == address);
        let is_sender =
            |founder: &Member| (founder.raft_id, founder.node_id) == (sender.raft_id, sender.node_id);
        if let Some(named) = seed.and_then(|seed| seed.node_id).filter(|named| *named != sender.node_id) {
            tracing::warn!(
                target: "spool::repeated",
                "controller.quorum.voters has node {named} at {address}, but node {} answers there",
                sender.node_id
            );
        } else if let Some(founders) = self.seeds.get_mut(&address) {
            *founders =
                if reply.founders.first().is_some_and(is_sender) { reply.founders } else { Vec::new() };
        }
        self.linked.insert(address);
    }

    /// This node, and then the empty seeds that it has heard from. Empty unless this node could found a cluster.
    fn founders(&self, Parts { cx, quorum, .. }: &Parts) -> Vec<Member> {
        let is_empty = cx.cluster_id().is_nil() && quorum.as_ref().is_some_and(|quorum| quorum.term() == 0);
        if !(is_empty && self.is_seed && cx.settings.cluster.is_controller) {
            return Vec::new();
        }
        let me = cx.me.as_member(cx.address.clone(), VoterState::Voter);
        [me].into_iter().chain(self.seeds.values().filter_map(|founders| founders.first().cloned())).collect()
    }

    /// Once all seeds agree on the founders, the one with the lowest node id writes the cluster's first image.
    fn try_to_found(&mut self, parts: &mut Parts) {
        let ids = |founders: &[Member]| BTreeMap::from_iter(founders.iter().map(|m| (m.node_id, m.raft_id)));
        let (cx, founders) = (parts.cx, self.founders(parts));
        let own = ids(&founders);
        let is_unanimous = own.len() == self.seeds.len() + 1
            && self.seeds.values().all(|named| named.len() == own.len() && ids(named) == own);
        if !is_unanimous || own.keys().next() != Some(&cx.me.node_id) {
            return;
        }
        let level = common_level(founders.iter().map(|founder| parts.peers.release(founder.raft_id, cx)));
        let mut records = vec![Record::Cluster { id: self.fresh_id, next_broker_epoch: 0 }];
        if level >= Level::VERIFIED_LOGS {
            let founding = Founding { id: cx.me.incarnation, is_from_upgrade: false };
            records.extend([Record::LevelRaised { level }, Record::Founded(founding)]);
        }
        if level >= Level::NAMED_CLUSTERS
            && let Some(name) = cx.settings.cluster.id.as_ref().and_then(ClusterId::name)
        {
            records.push(Record::ClusterNamed { name: name.into() });
        }
        tracing::info!(
            "founding a new, empty cluster {} with the voters {:?}, since none of them has any metadata",
            cx.cluster_text(self.fresh_id),
            Vec::from_iter(own.keys())
        );
        for founder in founders {
            records.push(Record::MemberChanged(Member { voter_state: VoterState::Voter, ..founder }));
        }
        let log = LogId { raft_id: cx.me.raft_id, directory_id: cx.me.directory_id };
        let frames = Quorum::founding_frames(log, records);
        parts.outbox.push(Effect::Write(Write { number: 0, frames, replaces_all: true }));
        (*parts.quorum, self.is_founding) = (None, true);
    }

    pub fn advance(&mut self, is_active_controller: bool, parts: &mut Parts) {
        self.try_to_found(parts);
        if let Some(quorum) = parts.quorum
            && std::mem::take(&mut self.is_founding)
            && quorum.leader().is_none()
        {
            quorum.campaign();
        }
        self.check_caught_up(parts);
        self.warn_without_controller(parts);
        if parts.cx.now >= self.hello_at {
            self.hello_at = parts.cx.now + HELLO_MS;
            self.send_hellos(is_active_controller, parts);
        }
    }

    fn send_hellos(&self, is_active_controller: bool, Parts { cx, addresses, outbox, .. }: &mut Parts) {
        let is_as_recorded =
            cx.image.member(cx.me.raft_id).is_some_and(|member| member.address == cx.address);
        let hello = ControlMessage::Hello(Hello {
            address: cx.address.clone(),
            asks_to_vote: cx.settings.cluster.asks_to_vote,
            release: cx.release.clone(),
        });
        if !is_as_recorded && is_active_controller {
            outbox.send_to_self(hello.clone());
        }
        let has_joined = is_as_recorded && cx.controller.is_some() && self.is_caught_up;
        let others = cx.image.voters().filter(|voter| voter.node_id != cx.me.node_id);
        let mut targets: BTreeSet<_> = others.filter_map(|voter| addresses.to_dial(voter, cx)).collect();
        if has_joined {
            targets.retain(|address| !self.linked.contains(address));
        } else {
            targets.extend(self.seeds.keys().chain(&self.hints).cloned());
        }
        let own = cx.address.as_ref().map(Address::host_and_port).filter(|own| !self.seeds.contains_key(own));
        for address in targets.into_iter().filter(|address| Some(address) != own.as_ref()) {
            outbox.send(Route::Dialled(address), Uuid::nil(), Body::Control(hello.clone()), cx);
        }
    }

    fn check_caught_up(&mut self, Parts { cx, quorum, .. }: &Parts) {
        if quorum.as_ref().is_some_and(Quorum::is_active) {
            self.target.get_or_insert(cx.image.index);
        }
        // A single node that has been given seeds first looks whether they belong to another cluster.
        let is_caught_up = if cx.is_alone() {
            let has_looked = self.other_cluster_since.is_none() && cx.now >= 2 * HELLO_MS;
            self.seeds.is_empty() || self.has_met_own_cluster || has_looked
        } else {
            self.target.is_some_and(|target| cx.image.index >= target)
                && cx.image.member(cx.me.raft_id).is_some()
        };
        if is_caught_up && !std::mem::replace(&mut self.is_caught_up, true) {
            logging::voters(&cx.image);
        }
    }

    fn warn_without_controller(&mut self, Parts { cx, addresses, outbox, .. }: &mut Parts) {
        if cx.controller.is_some() || cx.is_alone() {
            self.warn_at = cx.now + WARNING_MS;
        }
        if cx.now < self.warn_at {
            return;
        }
        self.warn_at = cx.now + 6 * WARNING_MS;
        let withheld = addresses.unconfirmed_voters(&cx.image).join(", ");
        let mut why = if cx.image.index == 0 {
            "a new cluster needs all of its controllers, empty and with the same list of each other, and a running one most of its voters".to_owned()
        } else if withheld.is_empty() {
            "most of the voters must be running".to_owned()
        } else {
            // One name may resolve to several controllers, so dialling again may reach another.
            if let [alias] = &cx.settings.cluster.seeds[..] {
                outbox.push(Effect::Close(Route::Dialled(alias.address.clone())));
            }
            format!(
                "this node's data has voters at {withheld}, which its settings do not name, so it dials only the \
                 controllers in its settings; it waits until most of the voters run there, each with its own data"
            )
        };
        let silent: Vec<_> = self.seeds.keys().filter(|seed| !self.linked.contains(*seed)).cloned().collect();
        if !silent.is_empty() {
            why += &format!("; no answer from {}", silent.join(", "));
        }
        tracing::warn!("there is no active controller: {why}");
    }
}

/// Whether the sender's cluster, though it has this one's id, was founded apart from it.
fn is_of_another_founding(envelope: &Envelope, cx: &Context) -> bool {
    match (cx.founding(), envelope.founding) {
        (Some(ours), Some(theirs)) => ours != theirs,
        (None, Some(theirs)) => cx.image.index > 0 && !theirs.is_from_upgrade,
        // A node of this cluster that has yet to hear of the founding is either empty or a member.
        (Some(_), None) => {
            let is_member = cx.image.index == 0 || cx.image.member(envelope.sender.raft_id).is_some();
            let has_metadata = match &envelope.body {
                Body::Control(ControlMessage::HelloReply(reply)) => reply.commit.is_some(),
                body => matches!(body, Body::Raft(_)),
            };
            has_metadata && !is_member
        }
        (None, None) => false,
    }
}
