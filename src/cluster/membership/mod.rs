//! One node's part in its cluster: its copy of the metadata log, its registration as a broker, the admin
//! requests that it forwards, and the work of the active controller while it is that.
//!
//! Events and the time go in, and effects come out. A node repeats each request to the controller until its image
//! shows it done, so any message may be lost, and a new controller needs nothing from the last.
//! Each part owns its state, and [`Node`] alone connects them.

mod active;
mod context;
mod envelope;
mod joining;
mod lifecycle;
mod logging;
mod outbox;
mod peers;
mod release;
mod requests;
mod stored_addresses;

use std::sync::Arc;

use uuid::Uuid;

pub use envelope::{Envelope, MAGIC, MemberState, QuorumState, Reply, Request};
pub use lifecycle::Report;
pub use peers::Route;
pub use release::Release;

use crate::cluster::controller::RegistrationRequest;
use crate::cluster::metadata::{Address, Image};
use crate::cluster::raft::{ELECTION_TICKS, LogId, Quorum, Store, Write};
use crate::config::Settings;
use crate::protocol::{ApiError, ErrorCode};
use active::{ActiveController, View};
use context::Context;
use envelope::{Body, ControlMessage, Hello, HelloReply, Identity};
use joining::{Joining, Parts};
use lifecycle::BrokerLifecycle;
use outbox::Outbox;
use peers::Peers;
use requests::Requests;
use stored_addresses::StoredAddresses;

/// Since the node's start, on a clock that never goes back.
pub type Millis = i64;

/// The most nodes in a cluster.
pub const MAX_MEMBERS: usize = 500;
/// How soon a log that could not be written is tried again.
const RELOAD_MS: Millis = 1000;
/// How soon admin requests are sent again after the link to the active controller has failed.
const REDIAL_MS: Millis = 100;

pub enum Event {
    Received(Route, Box<Envelope>),
    /// The link has closed, or could not be opened. What was sent on it may be lost.
    Closed(Route),
    /// An [`Effect::Probe`] found the port of this incarnation closed.
    Refused(Uuid),
    /// The metadata log's writes up to this number are durable.
    Written(u64),
    /// No later write is made before an [`Effect::Reload`].
    WriteFailed,
    Loaded(Box<Store>),
    /// The broker has opened its logs.
    Register(Box<RegistrationRequest>),
    Report(Report),
    /// An admin request. The caller gives each a higher number, which comes back in an [`Effect::Answer`].
    Ask(u64, Request),
    /// A shard is stuck (true) or all run again. Meanwhile the broker sends no heartbeats, and so is fenced.
    Stuck(bool),
    /// The process is about to stop: begin the controlled shutdown.
    Leave,
}

pub enum Effect {
    Send(Route, Box<Envelope>),
    Close(Route),
    /// Find out whether the `host:port` of this incarnation refuses connections.
    Probe(Uuid, String),
    Write(Write),
    /// After the writes so far, read the metadata log again.
    Reload,
    /// The reply to an [`Event::Ask`]. The node's image already has what the request changed.
    Answer(u64, Result<Reply, ApiError>),
    /// The node cannot go on, for this reason.
    Exit(String),
}

/// What a node starts with. The ids are new at each start.
pub struct Start {
    pub settings: Arc<Settings>,
    /// The node's controller listener.
    pub address: Option<Address>,
    pub incarnation: Uuid,
    /// Used only if this node founds a cluster.
    pub cluster_id: Uuid,
}

pub struct Node {
    cx: Context,
    /// `None` while the log cannot be written, or is being read again.
    quorum: Option<Quorum>,
    reload_at: Option<Millis>,
    leader_heard_at: Millis,
    /// The Raft id of the last active controller that this process knew.
    last_leader: Option<u64>,
    ticked_at: Millis,
    peers: Peers,
    addresses: StoredAddresses,
    joining: Joining,
    lifecycle: BrokerLifecycle,
    requests: Requests,
    /// Present exactly while `cx.controller` is this node, unless the quorum has been given up.
    active: Option<ActiveController>,
    outbox: Outbox,
}

impl Node {
    pub fn new(Start { settings, address, incarnation, cluster_id }: Start, store: Store) -> Self {
        let LogId { raft_id, directory_id } = store.id().expect("the log has started");
        let me = Identity { raft_id, node_id: settings.node_id, directory_id, incarnation };
        let (release, joining) =
            (Release::own(&settings.cluster), Joining::new(&settings.cluster, cluster_id));
        let (image, controller, chosen_cluster, now) = Default::default();
        let mut node = Self {
            cx: Context { settings, me, release, address, image, controller, chosen_cluster, now },
            quorum: None,
            reload_at: None,
            leader_heard_at: now,
            last_leader: None,
            ticked_at: now,
            peers: Peers::default(),
            addresses: StoredAddresses::default(),
            joining,
            lifecycle: BrokerLifecycle::default(),
            requests: Requests::default(),
            active: None,
            outbox: Outbox::default(),
        };
        node.restore(store);
        if let Some(quorum) = &node.quorum {
            node.addresses = StoredAddresses::new(&node.cx, quorum.image());
        }
        node
    }

    pub fn image(&self) -> &Arc<Image> {
        &self.cx.image
    }

    /// The node id of the active controller, while this node hears from it.
    pub fn active_controller(&self) -> Option<i32> {
        self.cx.image.member(self.cx.controller?.0).map(|member| member.node_id)
    }

    pub fn is_alone(&self) -> bool {
        self.cx.is_alone()
    }

    /// Whether the image has been current at some time since the node's start.
    pub fn is_caught_up(&self) -> bool {
        self.joining.is_caught_up()
    }

    /// The epoch under which the broker may lead and follow.
    pub fn broker_epoch(&self) -> Option<i64> {
        self.lifecycle.broker_epoch(&self.cx)
    }

    /// Whether the controlled shutdown has handed over all that it can.
    pub fn has_left(&self) -> bool {
        self.lifecycle.has_left(self.active.is_some(), &self.cx)
    }

    /// When [`Self::advance`] has work even without an event. An idle node that stands alone has none.
    pub fn next_wake(&self) -> Option<Millis> {
        let is_at_rest = self.is_alone() && self.peers.is_empty() && self.joining.has_no_seeds();
        (!(is_at_rest && self.active.is_some() && self.requests.is_empty())).then(|| self.next_tick())
    }

    pub fn handle(&mut self, event: Event, now: Millis) {
        self.set_time(now);
        match event {
            Event::Received(route, envelope) => {
                self.receive(route, *envelope).unwrap_or_else(|why| self.exit(&why))
            }
            Event::Closed(route) => self.link_closed(&route),
            Event::Refused(incarnation) => self.peers.refused(incarnation),
            Event::Written(number) => match &mut self.quorum {
                Some(quorum) => quorum.written(number),
                None if self.joining.is_founding() => self.outbox.push(Effect::Reload),
                None => {}
            },
            Event::WriteFailed => self.write_failed(),
            Event::Loaded(store) => self.restore(*store),
            Event::Register(mut request) => {
                request.is_rolled_back |= self.quorum.as_ref().is_some_and(Quorum::was_rolled_back);
                self.lifecycle.register(*request)
            }
            Event::Report(report) => self.lifecycle.handle_report(report),
            Event::Ask(number, request) if request.level() > self.cx.image.level() => {
                let (needed, level) = (request.level(), self.cx.image.level());
                let why = format!(
                    "that needs feature level {needed}, and the cluster is at {level}; see spool cluster status"
                );
                self.outbox
                    .push(Effect::Answer(number, Err(ApiError::new(ErrorCode::UnsupportedVersion, why))));
            }
            Event::Ask(number, request) => {
                // A full disk may have room again, so the request need not wait for the next retry.
                self.reload_at = self.reload_at.map(|_| now);
                self.requests.add(number, request, now);
            }
            Event::Stuck(is_stuck) => self.lifecycle.set_stuck(is_stuck),
            Event::Leave => self.lifecycle.leave(now),
        }
    }

    /// Does all that can be done now.
    pub fn advance(&mut self, now: Millis) -> Vec<Effect> {
        self.set_time(now);
        if now >= self.next_tick() {
            self.tick();
        }
        if self.reload_at.take_if(|at| *at <= now).is_some() {
            self.outbox.push(Effect::Reload);
        }
        loop {
            self.drive_quorum();
            let is_controller = self.active.is_some();
            self.with_joining(|joining, parts| joining.advance(is_controller, parts));
            self.send_to_controller();
            self.handle_own_messages();
            if !self.run_controller() && !self.quorum.as_ref().is_some_and(Quorum::has_work) {
                self.requests.answer(&self.cx, &mut self.outbox);
                return self.outbox.take_effects();
            }
        }
    }

    fn set_time(&mut self, now: Millis) {
        assert!(now >= self.cx.now, "the clock has gone back");
        self.cx.now = now;
    }

    fn next_tick(&self) -> Millis {
        self.ticked_at + self.cx.settings.cluster.election_timeout_ms / ELECTION_TICKS as Millis
    }

    fn with_joining<T>(&mut self, call: impl FnOnce(&mut Joining, &mut Parts) -> T) -> T {
        let Self { cx, quorum, peers, addresses, outbox, .. } = self;
        call(&mut self.joining, &mut Parts { cx, quorum, peers, addresses, outbox })
    }

    /// Missed ticks are not made up for: a node that was paused must not take that for the silence of others.
    fn tick(&mut self) {
        let (cx, missed) = (&self.cx, self.cx.now - self.next_tick());
        self.ticked_at = cx.now;
        if let Some(quorum) = &mut self.quorum {
            quorum.tick();
            if self.active.is_some()
                && quorum.is_stuck()
                && quorum.transfer_leadership(|id| self.peers.is_alive(id, cx))
            {
                tracing::warn!(target: "spool::repeated", "a write of the metadata log hangs, so another voter is to take over");
            }
        }
        if let Some(active) =
            self.active.as_mut().filter(|_| missed > cx.settings.cluster.election_timeout_ms / 4)
        {
            active.extend_deadlines(missed);
        }
        self.peers.prune(&cx.image, cx.now - cx.settings.cluster.session_timeout_ms);
    }

    fn restore(&mut self, store: Store) {
        let seed = self.cx.me.incarnation.as_u64_pair().1 ^ self.cx.now as u64;
        match Quorum::restore(store, self.cx.settings.cluster.snapshot_bytes, seed) {
            Ok(quorum) => self.quorum = Some(quorum),
            Err(why) => self.exit(&why),
        }
    }

    fn exit(&mut self, why: &str) {
        (self.quorum, self.active) = (None, None);
        self.outbox.push(Effect::Exit(format!("node {} cannot go on: {why}", self.cx.me.node_id)));
    }

    fn write_failed(&mut self) {
        // What was stored before the failure is committed, and must be answered as that.
        self.drive_quorum();
        self.run_controller();
        self.handle_own_messages();
        (self.quorum, self.active, self.reload_at) = (None, None, Some(self.cx.now + RELOAD_MS));
        // Writes handed out just now would come after the failure.
        self.outbox.cancel_writes();
        if self.is_alone() {
            self.lifecycle.keep_earlier_registration();
            self.requests.refuse_with_storage_error();
        }
    }

    fn drive_quorum(&mut self) {
        let Some(quorum) = &mut self.quorum else { return self.set_controller(None) };
        if quorum.leader().is_some_and(|leader| self.peers.has_ended(leader)) {
            quorum.forget_leader();
        }
        let output = match quorum.advance() {
            Ok(output) => output,
            Err(why) => return self.exit(&why),
        };
        let leader = quorum.leader().map(|leader| (leader, quorum.term()));
        if quorum.image().index > self.cx.image.index {
            let before = std::mem::replace(&mut self.cx.image, quorum.image().clone());
            self.lifecycle.handle_image(&self.cx);
            logging::level(&before, &self.cx.image);
            if self.is_caught_up() {
                logging::changes(&before, &self.cx.image);
            }
        }
        output.writes.into_iter().for_each(|write| self.outbox.push(Effect::Write(write)));
        for message in output.messages {
            self.send(message.to(), Uuid::nil(), Body::Raft(message));
        }
        let is_heard = self.leader_heard_at > self.cx.alive_since();
        self.set_controller(leader.filter(|(id, _)| *id == self.cx.me.raft_id || is_heard));
    }

    fn set_controller(&mut self, controller: Option<(u64, u64)>) {
        if std::mem::replace(&mut self.cx.controller, controller) == controller {
            return;
        }
        self.lifecycle.repeat_all();
        self.requests.repeat_at(0);
        self.active = None;
        let Some((leader, term)) = controller else { return };
        let predecessor = self.last_leader.replace(leader);
        self.joining.send_hellos_now();
        let mut node_id = self.peers.get(leader).map(|peer| peer.identity.node_id);
        if leader == self.cx.me.raft_id {
            node_id = Some(self.cx.me.node_id);
            self.active = Some(ActiveController::new(&self.cx, predecessor));
            self.probe_unlinked_brokers();
        }
        if let Some(node_id) = node_id.filter(|_| !self.is_alone()) {
            tracing::info!("node {node_id} is the active controller, in term {term}");
        }
    }

    fn send_to_controller(&mut self) {
        let Some((leader, _)) = self.cx.controller else { return };
        for message in self.lifecycle.poll(&self.cx).into_iter().chain(self.requests.poll(self.cx.now)) {
            self.send(leader, Uuid::nil(), Body::Control(message));
        }
        if self.lifecycle.should_resign(&self.cx)
            && let (Some(_), Some(quorum)) = (&self.active, &mut self.quorum)
            && quorum.transfer_leadership(|id| self.peers.is_alive(id, &self.cx))
        {
            self.lifecycle.note_resignation(self.cx.now);
        }
    }

    /// Returns whether the active controller has sent anything.
    fn run_controller(&mut self) -> bool {
        let (Some(active), Some(quorum)) = (&mut self.active, &mut self.quorum) else { return false };
        let corrections = self.addresses.corrections(quorum.image(), &self.cx);
        if !corrections.is_empty() && quorum.is_active() && quorum.is_settled() {
            quorum.propose(&corrections);
        }
        let (image, is_stuck) = (quorum.image().clone(), self.lifecycle.is_stuck());
        let messages = active.advance(quorum, &View { image, peers: &self.peers, cx: &self.cx, is_stuck });
        let has_sent = !messages.is_empty();
        for (to, message) in messages {
            self.send(to.raft_id, to.incarnation, Body::Control(message));
        }
        has_sent
    }

    /// An error says why the node cannot go on.
    fn receive(&mut self, route: Route, envelope: Envelope) -> Result<(), String> {
        let is_for_this_process = envelope.answers.is_nil() || envelope.answers == self.cx.me.incarnation;
        if !(is_for_this_process
            && self.with_joining(|joining, parts| joining.admit(&envelope, &route, parts))?)
        {
            return Ok(());
        }
        let Envelope { cluster_id, founding, sender, body, .. } = envelope;
        if let Body::Control(
            ControlMessage::Hello(Hello { release, .. })
            | ControlMessage::HelloReply(HelloReply { release, .. }),
        ) = &body
        {
            self.peers.note_release(sender.raft_id, release);
        }
        if let Some(broker) = self.cx.registration_of(sender) {
            self.addresses.confirm_broker(broker);
        }
        match (body, &mut self.quorum) {
            (Body::Control(ControlMessage::HelloReply(reply)), _) => {
                self.with_joining(|joining, parts| joining.handle_hello_reply(sender, route, reply, parts))
            }
            (Body::Control(ControlMessage::Hello(hello)), _) => {
                hello.address.iter().for_each(|address| self.addresses.confirm(&address.host_and_port()));
                self.with_joining(|joining, parts| joining.answer_hello(sender, route, parts));
                self.handle_message(sender, ControlMessage::Hello(hello));
            }
            // A controller that was restored from a backup names an index at which this node will have another entry.
            (Body::Control(ControlMessage::Answer { .. }), Some(quorum))
                if !quorum.trusts(sender.raft_id) => {}
            (Body::Control(message), _) => self.handle_message(sender, message),
            (Body::Raft(message), Some(quorum)) if message.to() == self.cx.me.raft_id => {
                if self.cx.chosen_cluster.0.is_nil() {
                    self.cx.chosen_cluster = (cluster_id, founding);
                }
                quorum.step(sender.raft_id, message)?;
                if quorum.leader() == Some(sender.raft_id) {
                    self.leader_heard_at = self.cx.now;
                }
            }
            (Body::Raft(_), _) => {}
        }
        Ok(())
    }

    fn handle_own_messages(&mut self) {
        while let Some(message) = self.outbox.next_to_self() {
            self.handle_message(self.cx.me, message);
        }
    }

    fn handle_message(&mut self, sender: Identity, message: ControlMessage) {
        match message {
            ControlMessage::InUse => {
                self.joining.handle_in_use(self.cx.now).unwrap_or_else(|why| self.exit(&why))
            }
            // The sender's replicas could fetch from a broker of the cluster that this node was copied from. It asks
            // again, and by then that broker has been heard from or is fenced.
            ControlMessage::Register { .. }
                if self.addresses.has_unconfirmed_broker(&self.cx.image, sender.node_id) => {}
            ControlMessage::Answer { number, index, mut reply } => {
                // A controller of release 0.1 does not report the members' releases.
                if let Ok(Reply::Quorum(quorum)) = &mut reply {
                    for state in quorum.members.iter_mut().filter(|state| state.release.is_none()) {
                        state.release = self.peers.release(state.member.raft_id, &self.cx).cloned();
                    }
                }
                self.requests.handle_answer(number, index, reply)
            }
            message => {
                if let Some(active) = &mut self.active {
                    active.handle_message(sender, message, &self.cx);
                }
            }
        }
    }

    fn link_closed(&mut self, route: &Route) {
        for member in self.cx.image.members().map(|member| member.raft_id) {
            if self.route_to(member).as_ref() == Some(route) {
                self.quorum.iter_mut().for_each(|quorum| quorum.link_failed(member));
                if self.cx.controller.is_some_and(|(leader, _)| leader == member) {
                    self.requests.repeat_at(self.cx.now + REDIAL_MS);
                }
            }
        }
        self.joining.link_closed(route);
        for peer in self.peers.closed(route) {
            self.probe(peer.node_id, peer.incarnation);
        }
    }

    /// A new controller finds out at once which brokers ended before its term.
    fn probe_unlinked_brokers(&mut self) {
        let image = self.cx.image.clone();
        for broker in image.brokers().filter(|broker| !broker.fenced) {
            if broker.id != self.cx.me.node_id && self.peers.linked_as(broker, &image).is_none() {
                self.probe(broker.id, broker.profile.incarnation);
            }
        }
    }

    fn probe(&mut self, node_id: i32, incarnation: Uuid) {
        let member = self.cx.image.member_of_node(node_id);
        let as_controller = member.and_then(|member| self.addresses.to_dial(member, &self.cx));
        let broker = self.cx.image.broker(node_id).filter(|broker| !self.addresses.is_unconfirmed(broker));
        if let Some(address) =
            as_controller.or_else(|| Some(broker?.profile.addresses.first()?.host_and_port()))
        {
            self.outbox.push(Effect::Probe(incarnation, address));
        }
    }

    fn route_to(&self, raft_id: u64) -> Option<Route> {
        let open = self.peers.get(raft_id).and_then(|peer| peer.route.clone());
        open.or_else(|| self.addresses.to_dial(self.cx.image.member(raft_id)?, &self.cx).map(Route::Dialled))
    }

    fn send(&mut self, raft_id: u64, answers: Uuid, body: Body) {
        match (body, self.route_to(raft_id)) {
            (Body::Control(message), _) if raft_id == self.cx.me.raft_id => self.outbox.send_to_self(message),
            (body, Some(route)) => self.outbox.send(route, answers, body, &self.cx),
            (_, None) => {}
        }
    }
}
