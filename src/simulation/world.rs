//! What the clients, the faults and the checks of one run share. Its threads take turns, so it needs no locks.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::BTreeSet;

use super::checks::{Rule, eventually};
use super::history::{History, LossScope, Partition, PermittedLoss, Topic};
use super::host::Host;
use super::io::{Machine, network, note, now, thread};
use super::plan::{NodeId, Plan, pick, up_to};
use crate::io::clock::Duration;

const SUPERVISION_INTERVAL: Duration = Duration::from_millis(40);
/// The longest pause of a client between two steps.
const CLIENT_PAUSE_MS: u64 = 300;

/// It is given the node that a client has just heard from, or is about to ask.
type Action = Box<dyn FnOnce(&World, NodeId)>;

pub struct World {
    pub plan: Plan,
    pub clients_machine: Machine,
    hosts: Vec<Host>,
    /// How many of the hosts are in the cluster by now.
    size: Cell<usize>,
    /// Whether some partition other than that of [`Topic::Sole`] may have a single replica.
    has_sole_replicas: Cell<bool>,
    history: RefCell<History>,
    /// The partitions of the topics that are never deleted.
    partitions: RefCell<Vec<Partition>>,
    heal_network_at: Cell<Option<Duration>>,
    are_loads_stopped: Cell<bool>,
    /// How many callers keep the clients from their next steps.
    pauses: Cell<usize>,
    /// How many clients are in the middle of a step.
    busy_clients: Cell<usize>,
    /// From when on every node has known of every loss, unless one may be unknown.
    settled_since: Cell<Option<Duration>>,
    at_acknowledgement: Cell<Option<Action>>,
    before_commit: Cell<Option<Action>>,
    /// The kinds of fault and of event that have occurred.
    coverage: RefCell<BTreeSet<&'static str>>,
}

impl World {
    pub fn new(plan: Plan) -> Self {
        let new_host = |(id, roles): (NodeId, &_)| Host::new("node", id, *roles, &plan.settings);
        let hosts: Vec<_> = (1..).zip(plan.roles()).map(new_host).collect();
        if plan.is_cluster() {
            hosts.iter().for_each(|host| host.name_voters(&hosts));
        }
        Self {
            size: Cell::new(if plan.is_cluster() { hosts.len() } else { 1 }),
            has_sole_replicas: Cell::new(!plan.is_cluster()),
            plan,
            hosts,
            history: RefCell::default(),
            partitions: RefCell::default(),
            heal_network_at: Cell::new(None),
            are_loads_stopped: Cell::new(false),
            pauses: Cell::new(0),
            busy_clients: Cell::new(0),
            before_commit: Cell::new(None),
            clients_machine: Machine::new("clients", 1),
            settled_since: Cell::new(Some(Duration::ZERO)),
            at_acknowledgement: Cell::new(None),

            coverage: RefCell::default(),
        }
    }

    pub fn hosts(&self) -> &[Host] {
        &self.hosts[..self.size.get()]
    }

    pub fn host(&self, id: NodeId) -> &Host {
        &self.hosts[id as usize - 1]
    }

    pub fn nodes(&self) -> Vec<NodeId> {
        self.hosts().iter().map(|host| host.id).collect()
    }

    pub fn brokers(&self) -> Vec<NodeId> {
        self.hosts().iter().filter(|host| host.is_broker()).map(|host| host.id).collect()
    }

    /// Takes the remaining hosts into the cluster. Returns whether there were any.
    pub fn grow(&self) -> bool {
        self.hosts.iter().for_each(|host| host.name_voters(&self.hosts));
        self.size.replace(self.hosts.len()) < self.hosts.len()
    }

    /// From now on, no promise covers what the host has not synced. That lasts `until` the fault has ended.
    pub fn permit_loss_of_unsynced(&self, host: &Host, until: Duration) {
        // The second that `acks=1` is promised assumes that the node's threads run.
        let from = if self.plan.has_stalls { Duration::ZERO } else { host.synced_before() };
        let scope =
            LossScope::Unsynced { node: host.id, had_only_sole_replicas: self.has_sole_replicas.get() };
        self.history().permitted_losses.push(PermittedLoss { scope, during: from..until });
        self.permit_loss_of(Topic::Background);
    }

    /// No promise covers what the topic has now, or gets until the cluster is whole again.
    pub fn permit_loss_of(&self, topic: Topic) {
        let loss = PermittedLoss { scope: LossScope::Topic(topic), during: Duration::ZERO..Duration::MAX };
        self.history().permitted_losses.push(loss);
        self.note_possible_loss();
    }

    /// Ends [`Self::permit_loss_of`] early.
    pub fn end_loss_of(&self, topic: Topic) {
        for loss in
            self.history().permitted_losses.iter_mut().filter(|loss| loss.scope == LossScope::Topic(topic))
        {
            loss.during.end = loss.during.end.min(now());
        }
    }

    /// The controller may record a loss for some partition, whether or not that has lost anything.
    pub fn note_possible_loss(&self) {
        self.settled_since.set(None);
    }

    /// Whether no partition can have had a loss since `time`, and all nodes knew of each earlier one by then.
    pub fn is_settled_since(&self, time: Duration) -> bool {
        self.settled_since.get().is_some_and(|since| since <= time)
    }

    /// Every node runs, and every replica is in sync.
    pub fn note_whole(&self) {
        self.has_sole_replicas.set(self.size.get() == 1);
        self.settled_since.set(self.settled_since.get().or(Some(now())));
        for loss in &mut self.history().permitted_losses {
            loss.during.end = loss.during.end.min(now());
        }
    }

    pub fn history(&self) -> RefMut<'_, History> {
        self.history.borrow_mut()
    }

    pub fn add_partitions(&self, partitions: &[Partition]) {
        self.partitions.borrow_mut().extend(partitions);
    }

    pub fn partitions(&self) -> Vec<Partition> {
        self.partitions.borrow().clone()
    }

    pub fn partitions_of(&self, topics: &[Topic]) -> Vec<Partition> {
        self.partitions
            .borrow()
            .iter()
            .copied()
            .filter(|partition| topics.contains(&partition.topic))
            .collect()
    }

    pub fn cover(&self, what: &'static str) {
        self.coverage.borrow_mut().insert(what);
    }

    pub fn coverage(&self) -> BTreeSet<&'static str> {
        self.coverage.borrow().clone()
    }

    /// A client has started, or with -1 has ended.
    pub fn count_client(&self, change: isize) {
        self.busy_clients.set(self.busy_clients.get().strict_add_signed(change));
    }

    /// A client's pause between two steps. Returns whether it is to take another.
    pub fn goes_on(&self) -> bool {
        self.count_client(-1);
        thread::sleep(up_to(CLIENT_PAUSE_MS));
        while self.pauses.get() > 0 {
            thread::sleep(Duration::from_millis(CLIENT_PAUSE_MS));
        }
        self.count_client(1);
        !self.are_loads_stopped.get()
    }

    /// No client begins a step during `work`.
    pub fn with_loads_paused<T>(&self, work: impl FnOnce() -> T) -> T {
        self.pauses.set(self.pauses.get() + 1);
        let outcome = work();
        self.pauses.set(self.pauses.get() - 1);
        outcome
    }

    /// The same, and each has finished its last step before. No fault may be in force.
    pub fn with_loads_idle<T>(&self, work: impl FnOnce() -> T) -> T {
        self.with_loads_paused(|| {
            let check =
                || (self.busy_clients.get() == 0).then_some(()).ok_or("a client cannot finish its step");
            eventually(Rule::ServesAgain, check);
            work()
        })
    }

    pub fn stop_loads(&self) {
        self.are_loads_stopped.set(true);
    }

    /// Runs `action` at the moment at which a client gets an acknowledgement, or after a second without one.
    pub fn at_next_acknowledgement(&self, action: impl FnOnce(&Self, NodeId) + 'static) {
        if let Some(action) = Self::offer(&self.at_acknowledgement, Box::new(action)) {
            action(self, pick(&self.nodes()));
        }
    }

    /// Runs `action` just before a producer asks to commit a transaction, if one does within a second.
    pub fn before_next_commit(&self, action: impl FnOnce(&Self, NodeId) + 'static) -> Option<()> {
        Self::offer(&self.before_commit, Box::new(action)).is_none().then_some(())
    }

    /// Returns the action if no client has taken it.
    fn offer(place: &Cell<Option<Action>>, mut action: Action) -> Option<Action> {
        for _ in 0..25 {
            place.set(Some(action));
            thread::sleep(SUPERVISION_INTERVAL);
            action = place.take()?;
        }
        Some(action)
    }

    pub fn note_acknowledgement(&self, node: NodeId) {
        if let Some(action) = self.at_acknowledgement.take() {
            action(self, node);
        }
    }

    /// Returns whether a fault has struck.
    pub fn note_commit(&self, coordinator: NodeId) -> bool {
        self.before_commit.take().map(|action| action(self, coordinator)).is_some()
    }

    /// The caller has cut or slowed some links. All links heal after `duration`.
    pub fn note_network_fault(&self, duration: Duration) {
        self.heal_network_at.set(Some(now() + duration));
    }

    /// Ends each timed fault now.
    pub fn heal(&self) {
        self.heal_network();
        self.hosts().iter().for_each(Host::heal);
    }

    fn heal_network(&self) {
        if self.heal_network_at.take().is_some() {
            note("heals the network");
            network::heal_all();
        }
    }

    pub fn supervise(&self) {
        loop {
            if self.heal_network_at.get().is_some_and(|at| at <= now()) {
                self.heal_network();
            }
            self.hosts().iter().for_each(Host::supervise);
            thread::sleep(SUPERVISION_INTERVAL);
        }
    }
}
