//! One node's part in its cluster: its copy of the metadata log, its registration as a broker, the admin
//! requests that it passes on, and the work of the active controller while it is that.
//!
//! Events and the time go in, and effects come out. What a node wants of the controller it says again
//! until its image shows it done, so no message needs to arrive and no controller needs a memory.

mod active;
mod envelope;
mod joining;
mod lifecycle;
mod logging;
mod peers;
mod release;
mod requests;
mod stored_addresses;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use uuid::Uuid;

pub use envelope::{Envelope, Identity, MAGIC, MemberState, Reply, Request};
pub use peers::Route;
pub use release::Release;

use crate::cluster::controller::RegistrationRequest;
use crate::cluster::metadata::{Address, Image, IsrProposal, LogReport, PartitionId};
use crate::cluster::raft::{ELECTION_TICKS, Output, Quorum, Store, Write};
use crate::config::Settings;
use crate::protocol::{ApiError, ErrorCode};
use active::{ActiveController, View};
use envelope::{Body, ControlMessage, Hello, HelloReply};
use joining::Joining;
use lifecycle::BrokerLifecycle;
use peers::Peers;
use requests::Requests;
use stored_addresses::StoredAddresses;

/// On a clock that never goes back.
pub type Millis = i64;

/// The most nodes in a cluster.
pub const MAX_MEMBERS: usize = 500;
/// How soon a log that could not be written is tried again.
const RELOAD_MS: Millis = 1000;

pub enum Event {
    Received(Route, Box<Envelope>),
    /// Also when it could not be opened. What was sent on it may be lost.
    Closed(Route),
    /// The outcome of an [`Effect::Probe`] that was refused.
    Refused(Uuid),
    Written(u64),
    /// No later write is made before an [`Effect::Reload`].
    WriteFailed,
    Loaded(Box<Store>),
    /// The broker has opened its logs.
    Register(Box<RegistrationRequest>),
    Propose(IsrProposal),
    Log(LogReport),
    /// The offsets that a replica cannot read.
    Damaged(PartitionId, Vec<Range<i64>>),
    /// Whether the replica is.
    Offline(PartitionId, bool),
    /// Its number is the caller's, and comes back in an [`Effect::Answer`].
    Ask(u64, Request),
    /// Whether a shard is. The broker is silent meanwhile, and so loses its partitions.
    Stuck(bool),
    /// The process is about to stop.
    Leave,
}

pub enum Effect {
    Send(Route, Box<Envelope>),
    Close(Route),
    /// Find out whether the `host:port` of this incarnation refuses connections.
    Probe(Uuid, String),
    Write(Write),
    /// After the writes so far, read the log again.
    Reload,
    /// The node's image has what the request changed.
    Answer(u64, Result<Reply, ApiError>),
    /// The node cannot go on, for this reason.
    Exit(String),
}

/// What a process brings along. Its ids are new at each start.
pub struct Start {
    pub settings: Arc<Settings>,
    /// Its controller listener.
    pub address: Option<Address>,
    pub incarnation: Uuid,
    /// For the cluster, if it comes to found one.
    pub cluster_id: Uuid,
}

pub struct Node {
    settings: Arc<Settings>,
    me: Identity,
    release: Release,
    address: Option<Address>,
    /// `None` while the log cannot be written, or is being read again.
    quorum: Option<Quorum>,
    reload_at: Option<Millis>,
    /// Never goes back, as the quorum's may when it is read again.
    image: Arc<Image>,
    /// The Raft id and the term of the leader, while it is heard from.
    controller: Option<(u64, u64)>,
    leader_heard: Millis,
    peers: Peers,
    joining: Joining,
    stored_addresses: StoredAddresses,
    lifecycle: BrokerLifecycle,
    requests: Requests,
    active: Option<ActiveController>,
    /// What it has said to itself.
    inbox: VecDeque<ControlMessage>,
    effects: Vec<Effect>,
    now: Millis,
    ticked: Millis,
}

impl Node {
    pub fn new(start: Start, store: Store, now: Millis) -> Self {
        let (Start { settings, address, incarnation, cluster_id }, log) =
            (start, store.id().expect("the log has started"));
        let mut node = Self {
            me: Identity {
                raft_id: log.raft_id,
                node_id: settings.node_id,
                directory_id: log.directory_id,
                incarnation,
            },
            release: Release::own(&settings.cluster),
            joining: Joining::new(&settings.cluster, cluster_id, now),
            stored_addresses: StoredAddresses::default(),
            settings,
            address,
            quorum: None,
            reload_at: None,
            image: Arc::default(),
            controller: None,
            leader_heard: now,
            peers: Peers::default(),
            lifecycle: BrokerLifecycle::default(),
            requests: Requests::default(),
            active: None,
            inbox: VecDeque::new(),
            effects: Vec::new(),
            now,
            ticked: now,
        };
        node.restore(store);
        if let Some(quorum) = &node.quorum {
            node.stored_addresses = StoredAddresses::new(
                &node.settings.cluster,
                node.me.node_id,
                node.address.as_ref(),
                quorum.image(),
            );
        }
        node
    }

    pub fn image(&self) -> &Arc<Image> {
        &self.image
    }

    /// When [`Self::advance`] has work even without an event. A node that stands alone has none.
    pub fn next_wake(&self) -> Option<Millis> {
        let is_at_rest = self.is_alone() && self.peers.is_empty() && self.joining.has_no_seeds();
        (!(is_at_rest && self.active.is_some() && self.requests.is_empty()))
            .then(|| self.ticked + self.tick_ms())
    }

    pub fn handle(&mut self, event: Event, now: Millis) {
        self.now = now;
        match event {
            Event::Received(route, envelope) => self.receive(route, *envelope),
            Event::Closed(route) => self.link_closed(&route),
            Event::Refused(incarnation) => self.peers.refused(incarnation),
            Event::Written(_) if self.joining.is_founder && self.quorum.is_none() => {
                self.effects.push(Effect::Reload)
            }
            Event::Written(number) => self.quorum.iter_mut().for_each(|quorum| quorum.written(number)),
            Event::WriteFailed => self.write_failed(),
            Event::Loaded(store) => self.restore(*store),
            Event::Register(mut candidate) => {
                candidate.is_rolled_back |=
                    self.quorum.as_ref().is_some_and(|quorum| quorum.was_rolled_back());
                self.lifecycle.register(*candidate)
            }
            Event::Log(report) => self.lifecycle.report_log(report),
            Event::Damaged(partition, ranges) => self.lifecycle.set_damage(partition, &ranges),
            Event::Propose(proposal) => self.lifecycle.propose(proposal),
            Event::Offline(partition, is_offline) => self.lifecycle.set_offline(partition, is_offline),
            Event::Ask(number, request) if request.level() > self.image.level() => {
                let why = format!(
                    "that needs feature level {}, and the cluster is at {}; see spool cluster status",
                    request.level(),
                    self.image.level()
                );
                self.effects
                    .push(Effect::Answer(number, Err(ApiError::new(ErrorCode::UnsupportedVersion, why))));
            }
            Event::Ask(number, request) => {
                // There may be room by now.
                self.reload_at = self.reload_at.map(|_| now);
                self.requests.add(number, request, now);
            }
            Event::Stuck(is_stuck) => self.lifecycle.set_stuck(is_stuck),
            Event::Leave => self.lifecycle.leave(now),
        }
    }

    /// Does all that can be done now.
    pub fn advance(&mut self, now: Millis) -> Vec<Effect> {
        self.now = now;
        if now >= self.ticked + self.tick_ms() {
            self.tick();
        }
        if self.reload_at.take_if(|at| *at <= now).is_some() {
            self.effects.push(Effect::Reload);
        }
        loop {
            self.drive_quorum();
            self.join();
            self.report();
            self.pass_requests_on();
            while let Some(message) = self.inbox.pop_front() {
                self.handle_message(self.me, None, message);
            }
            if !self.run_controller() && !self.quorum.as_ref().is_some_and(Quorum::has_work) {
                self.answer_requests();
                return std::mem::take(&mut self.effects);
            }
        }
    }

    /// Its node id, while it is heard from.
    pub fn active_controller(&self) -> Option<i32> {
        self.image.member(self.controller?.0).map(|member| member.node_id)
    }

    pub fn is_alone(&self) -> bool {
        self.image.members().map(|member| member.raft_id).eq([self.me.raft_id])
    }

    fn tick_ms(&self) -> Millis {
        self.settings.cluster.election_timeout_ms / ELECTION_TICKS as Millis
    }

    /// Whoever has been heard since then is taken to be running.
    fn alive_since(&self) -> Millis {
        self.now - self.settings.cluster.election_timeout_ms
    }

    /// Ticks that were missed are not made up for: the silence was this node's own.
    fn tick(&mut self) {
        let missed = self.now - self.ticked - self.tick_ms();
        self.ticked = self.now;
        let alive_since = self.alive_since();
        if let Some(quorum) = &mut self.quorum {
            quorum.tick();
            if self.active.is_some()
                && quorum.is_stuck()
                && quorum.transfer_leadership(|voter| self.peers.is_alive(voter, alive_since))
            {
                tracing::warn!(target: "spool::repeated", "a write of the metadata log hangs, so another voter is to take over");
            }
        }
        if let Some(active) =
            self.active.as_mut().filter(|_| missed > self.settings.cluster.election_timeout_ms / 4)
        {
            active.extend_deadlines(missed);
        }
        self.peers.prune(&self.image, self.now - self.settings.cluster.session_timeout_ms);
    }

    fn restore(&mut self, store: Store) {
        let seed = self.me.incarnation.as_u64_pair().1 ^ self.now as u64;
        match Quorum::restore(store, self.settings.cluster.snapshot_bytes, seed) {
            Ok(quorum) => self.quorum = Some(quorum),
            Err(why) => self.give_up(&why),
        }
    }

    fn give_up(&mut self, why: &str) {
        (self.quorum, self.active) = (None, None);
        self.effects.push(Effect::Exit(format!("node {} cannot go on: {why}", self.me.node_id)));
    }

    fn write_failed(&mut self) {
        // What was stored before the failure is committed, and must be answered as that.
        self.drive_quorum();
        self.run_controller();
        while let Some(message) = self.inbox.pop_front() {
            self.handle_message(self.me, None, message);
        }
        (self.quorum, self.active, self.reload_at) = (None, None, Some(self.now + RELOAD_MS));
        // Writes handed out just now would come after the failure.
        self.effects.retain(|effect| !matches!(effect, Effect::Write(_)));
        if self.is_alone() {
            self.lifecycle.do_without_registration();
            self.refuse_requests_for_want_of_a_disk();
        }
    }

    fn drive_quorum(&mut self) {
        let mut output = Output::default();
        let Some(quorum) = &mut self.quorum else { return self.take_controller(None) };
        let leader = quorum.leader().and_then(|leader| self.peers.get(leader));
        if leader.is_some_and(|leader| self.peers.is_gone(leader.identity.incarnation)) {
            quorum.forget_leader();
        }
        if let Err(why) = quorum.advance(&mut output) {
            return self.give_up(&why);
        }
        let leader = quorum.leader().map(|leader| (leader, quorum.term()));
        if quorum.image().index > self.image.index {
            let before = std::mem::replace(&mut self.image, quorum.image().clone());
            self.lifecycle.take_image(&self.image, self.me.node_id);
            if before.index > 0 && before.level() < self.image.level() {
                tracing::info!(
                    "the cluster's feature level is now {}; no earlier release opens its data any more",
                    self.image.level()
                );
            }
            if self.is_caught_up() {
                logging::changes(&before, &self.image);
            }
        }
        self.effects.extend(output.writes.into_iter().map(Effect::Write));
        output
            .messages
            .into_iter()
            .for_each(|message| self.send(message.to(), Uuid::nil(), Body::Raft(message)));
        self.take_controller(
            leader.filter(|(id, _)| *id == self.me.raft_id || self.leader_heard > self.alive_since()),
        );
    }

    fn take_controller(&mut self, controller: Option<(u64, u64)>) {
        if std::mem::replace(&mut self.controller, controller) == controller {
            return;
        }
        self.lifecycle.repeat_all();
        self.requests.repeat_all();
        self.active = None;
        let Some((leader, term)) = controller else { return };
        if leader == self.me.raft_id {
            self.active =
                Some(ActiveController::new(self.settings.clone(), self.joining.last_leader, self.now));
            self.probe_unlinked_brokers();
        }
        self.joining.take_leader(leader);
        let node_id = if leader == self.me.raft_id {
            Some(self.me.node_id)
        } else {
            self.peers.get(leader).map(|peer| peer.identity.node_id)
        };
        if let Some(node_id) = node_id.filter(|_| !self.is_alone()) {
            tracing::info!("node {node_id} is the active controller, in term {term}");
        }
    }

    /// Returns whether the office did anything.
    fn run_controller(&mut self) -> bool {
        let alive_since = self.alive_since();
        let (Some(active), Some(quorum)) = (&mut self.active, &mut self.quorum) else { return false };
        let corrections =
            self.stored_addresses.corrections(quorum.image(), self.me.raft_id, self.address.as_ref());
        if !corrections.is_empty() && quorum.is_active() && quorum.is_settled() {
            quorum.propose(&corrections);
        }
        let view = View {
            image: quorum.image().clone(),
            peers: &self.peers,
            me: self.me,
            release: &self.release,
            is_stuck: self.lifecycle.is_stuck,
            now: self.now,
            alive_since,
        };
        let outbox = active.work(quorum, &view);
        let has_spoken = !outbox.is_empty();
        outbox
            .into_iter()
            .for_each(|(to, message)| self.send(to.raft_id, to.incarnation, Body::Control(message)));
        has_spoken
    }

    fn receive(&mut self, route: Route, envelope: Envelope) {
        let is_for_this_process = envelope.answers.is_nil() || envelope.answers == self.me.incarnation;
        if !(is_for_this_process && self.admit(&envelope, &route)) {
            return;
        }
        let Envelope { cluster_id, founding, sender, body, .. } = envelope;
        if let Body::Control(
            ControlMessage::Hello(Hello { release, .. })
            | ControlMessage::HelloReply(HelloReply { release, .. }),
        ) = &body
        {
            self.peers.note_release(sender.raft_id, release);
        }
        if let Body::Control(ControlMessage::Hello(Hello { address: Some(address), .. })) = &body {
            self.stored_addresses.confirm(&address.host_and_port());
        }
        if let Some(broker) = self.image.broker(sender.node_id)
            && broker.profile.incarnation == sender.incarnation
        {
            self.stored_addresses.hear_from(broker);
        }
        match (body, &mut self.quorum) {
            (Body::Control(message), _) => self.handle_message(sender, Some(route), message),
            (Body::Raft(message), Some(quorum)) if message.to() == self.me.raft_id => {
                self.joining.choose_cluster(cluster_id, founding);
                match quorum.step(sender.raft_id, message) {
                    Ok(()) if quorum.leader() == Some(sender.raft_id) => self.leader_heard = self.now,
                    Ok(()) => {}
                    Err(why) => self.give_up(&why),
                }
            }
            (Body::Raft(_), _) => {}
        }
    }

    /// Without a route, it is from this node.
    fn handle_message(&mut self, sender: Identity, route: Option<Route>, message: ControlMessage) {
        match message {
            ControlMessage::HelloReply(reply) => self.handle_hello_reply(sender, route, reply),
            ControlMessage::InUse => self.told_in_use(),
            // Its replicas would fetch from such a broker. It asks again, and that one is heard or fenced by then.
            ControlMessage::Register { .. } if self.doubts_a_broker_but(sender.node_id) => {}
            ControlMessage::Answer { number, index, mut reply } => {
                // A controller of the first release knows of no releases.
                if let Ok(Reply::Quorum(quorum)) = &mut reply {
                    for state in quorum.members.iter_mut().filter(|state| state.release.is_none()) {
                        let raft_id = state.member.raft_id;
                        state.release = if raft_id == self.me.raft_id {
                            Some(&self.release)
                        } else {
                            self.peers.release(raft_id)
                        }
                        .cloned();
                    }
                }
                self.requests.answered(number, index, reply)
            }
            message => {
                if let (ControlMessage::Hello(_), Some(route)) = (&message, route) {
                    self.answer_hello(sender, route);
                }
                self.active
                    .iter_mut()
                    .for_each(|active| active.handle_message(sender, message.clone(), &self.image, self.now));
            }
        }
    }

    fn doubts_a_broker_but(&self, node_id: i32) -> bool {
        self.image.brokers().any(|broker| {
            broker.id != node_id && !broker.fenced && self.stored_addresses.is_unconfirmed(broker)
        })
    }

    fn link_closed(&mut self, route: &Route) {
        let members = self.image.members().map(|member| member.raft_id);
        for member in members.filter(|id| self.route_to(*id).as_ref() == Some(route)).collect::<Vec<_>>() {
            self.quorum.iter_mut().for_each(|quorum| quorum.link_failed(member));
            if self.controller.is_some_and(|(leader, _)| leader == member) {
                self.requests.repeat_later(self.now);
            }
        }
        self.joining.link_closed(route);
        for peer in self.peers.closed(route) {
            self.probe(peer.node_id, peer.incarnation);
        }
    }

    /// A new controller finds out at once which brokers ended before its time.
    fn probe_unlinked_brokers(&mut self) {
        let image = self.image.clone();
        for broker in image
            .brokers()
            .filter(|broker| !broker.fenced && broker.id != self.me.node_id)
            .collect::<Vec<_>>()
        {
            if self.peers.linked_as(broker, &image).is_none() {
                self.probe(broker.id, broker.profile.incarnation);
            }
        }
    }

    fn probe(&mut self, node_id: i32, incarnation: Uuid) {
        let as_controller =
            self.image.member_of_node(node_id).and_then(|member| self.address_of(member.raft_id));
        let broker =
            self.image.broker(node_id).filter(|broker| !self.stored_addresses.is_unconfirmed(broker));
        let as_broker = || Some(broker?.profile.addresses.first()?.host_and_port());
        self.effects
            .extend(as_controller.or_else(as_broker).map(|address| Effect::Probe(incarnation, address)));
    }

    /// The settings come before the image, so that they can tell of a controller that has moved.
    fn address_of(&self, raft_id: u64) -> Option<String> {
        let member = self.image.member(raft_id)?;
        let seed = self.settings.cluster.seeds.iter().find(|seed| seed.node_id == Some(member.node_id));
        seed.map(|seed| seed.address.clone()).or_else(|| self.stored_addresses.address_of(member))
    }

    fn route_to(&self, raft_id: u64) -> Option<Route> {
        let open = self.peers.get(raft_id).and_then(|peer| peer.route.clone());
        open.or_else(|| self.address_of(raft_id).map(Route::Dialled))
    }

    fn send(&mut self, raft_id: u64, answers: Uuid, body: Body) {
        match (body, self.route_to(raft_id)) {
            (Body::Control(message), _) if raft_id == self.me.raft_id => self.inbox.push_back(message),
            (body, Some(route)) => self.send_on(route, answers, body),
            (_, None) => {}
        }
    }

    fn send_on(&mut self, route: Route, answers: Uuid, body: Body) {
        let (cluster_id, founding) = (self.claimed_cluster_id(), self.founding());
        let envelope = Envelope { cluster_id, founding, sender: self.me, answers, body };
        self.effects.push(Effect::Send(route, envelope.into()));
    }

    fn tell_controller(&mut self, message: ControlMessage) {
        if let Some((leader, _)) = self.controller {
            self.send(leader, Uuid::nil(), Body::Control(message));
        }
    }
}
