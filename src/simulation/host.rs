//! One machine with its disk and its node, and the supervisor that restarts the node and ends timed faults.
//!
//! A node may exit only when it is told to, or after a fault of its disk.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};

use super::checks::{Rule, broken, eventually};
use super::io::disk::{Drive, Latency, Loss, Snapshot};
use super::io::{Exit, Machine, Node, note, now, with_log};
use super::plan::{NodeId, Roles, pick};
use crate::io::clock::Duration;

pub const DATA: &str = "/data";
pub const CLIENT_PORT: u16 = 9092;
const CONTROLLER_PORT: u16 = 9093;
/// How soon a write with `acks=1` is synced.
const SYNC_PROMISE: Duration = Duration::from_secs(1);
const NEVER: Duration = Duration::MAX;

pub fn folder(topic: &str, index: i32) -> PathBuf {
    Path::new(DATA).join(format!("{topic}-{index}"))
}

pub fn any_latency() -> Latency {
    let (typical, worst) = pick(&[(100, 1000), (100, 1000), (1000, 5000), (3000, 15_000)]);
    Latency { typical: Duration::from_micros(typical), worst: Duration::from_micros(worst) }
}

pub struct Host {
    pub id: NodeId,
    pub name: String,
    pub roles: Roles,
    pub machine: Machine,
    pub drive: Drive,
    settings: RefCell<Vec<String>>,
    /// `controller.quorum.voters`. A node without it stands alone.
    voters: RefCell<Option<String>>,
    node: RefCell<Option<Node>>,
    is_stopping: Cell<bool>,
    /// Its disk has had a fault since the node started.
    may_fail: Cell<bool>,
    start_at: Cell<Duration>,
    thaw_at: Cell<Duration>,
    mend_disk_at: Cell<Duration>,
    /// Its disk has failed, which only a restart ends.
    needs_restart: Cell<bool>,
    /// The cache may have pages that the disk has lost.
    may_have_failed_sync: Cell<bool>,
    undisturbed_since: Cell<Duration>,
    synced_before: Cell<Duration>,
}

impl Host {
    /// The node stays down until it is started.
    pub fn new(prefix: &str, id: NodeId, roles: Roles, settings: &[String]) -> Self {
        let name = format!("{prefix}{id}");
        let machine = Machine::new(&name, 4);
        let drive = machine.drive();
        drive.set_latency(any_latency());
        drive.set_cold_reads(pick(&[0, 0, 20]));
        drive.set_loss(pick(&[Loss::Random, Loss::Everything]));
        Self {
            id,
            name,
            roles,
            machine,
            drive,
            settings: RefCell::new(settings.to_vec()),
            voters: RefCell::new(None),
            node: RefCell::new(None),
            is_stopping: Cell::new(false),
            may_fail: Cell::new(false),
            start_at: Cell::new(NEVER),
            thaw_at: Cell::new(NEVER),
            mend_disk_at: Cell::new(NEVER),
            needs_restart: Cell::new(false),
            may_have_failed_sync: Cell::new(false),
            undisturbed_since: Cell::new(Duration::ZERO),
            synced_before: Cell::new(Duration::ZERO),
        }
    }

    pub fn is_broker(&self) -> bool {
        self.roles != Roles::Controller
    }

    pub fn is_controller(&self) -> bool {
        self.roles != Roles::Broker
    }

    /// From its next start on, the node's settings name the controllers among `hosts`.
    pub fn name_voters(&self, hosts: &[Self]) {
        let controllers = hosts.iter().filter(|host| host.is_controller());
        let voters = controllers.map(|host| format!("{}@{}:{CONTROLLER_PORT}", host.id, host.name));
        self.voters.replace(Some(Vec::from_iter(voters).join(",")));
    }

    /// Gives a setting a value, or none, from the next start on.
    pub fn set(&self, name: &str, value: Option<&str>) {
        let mut settings = self.settings.borrow_mut();
        settings.retain(|line| line.split_once('=').is_none_or(|(own, _)| own != name));
        settings.extend(value.map(|value| format!("{name}={value}")));
    }

    /// Each start has its own number of shards.
    pub fn properties(&self) -> String {
        let for_clients = format!("PLAINTEXT://{}:{CLIENT_PORT}", self.name);
        let for_nodes = format!("CONTROLLER://{}:{CONTROLLER_PORT}", self.name);
        let mut lines = self.settings.borrow().clone();
        lines.push(format!("node.id={}\nlog.dirs={DATA}\nspool.cores={}", self.id, pick(&[1, 1, 1, 2, 3])));
        let Some(voters) = self.voters.borrow().clone() else {
            return format!("{}\nlisteners={for_clients}", lines.join("\n"));
        };
        let (roles, listeners) = match self.roles {
            Roles::Both => ("broker,controller", format!("{for_clients},{for_nodes}")),
            Roles::Broker => ("broker", for_clients),
            Roles::Controller => ("controller", for_nodes),
        };
        lines.push(format!("process.roles={roles}\nlisteners={listeners}"));
        lines.push(format!("controller.listener.names=CONTROLLER\ncontroller.quorum.voters={voters}"));
        lines.join("\n")
    }

    pub fn is_running(&self) -> bool {
        self.node.borrow().as_ref().is_some_and(|node| node.exit().is_none())
    }

    fn is_ready(&self) -> bool {
        self.node.borrow().as_ref().is_some_and(Node::is_ready) && !self.is_stopping.get()
    }

    /// Whether the node serves, and no fault of its process or its disk is in force.
    pub fn is_healthy(&self) -> bool {
        self.is_ready() && self.thaw_at.get() == NEVER && self.mend_disk_at.get() == NEVER
    }

    pub fn await_ready(&self, rule: Rule) {
        eventually(rule, || {
            self.is_ready().then_some(()).ok_or_else(|| format!("{} is not ready", self.name))
        });
    }

    /// Whether the node has logged a line with these words since `time`.
    pub fn has_logged(&self, words: &str, time: Duration) -> bool {
        with_log(|lines| {
            let mut recent = lines.iter().rev().take_while(|line| line.at >= time);
            recent.any(|line| line.machine == self.name && line.text.contains(words))
        })
    }

    pub fn await_log(&self, rule: Rule, words: &str, time: Duration) {
        let silence = || format!("{} does not log \"{words}\"", self.name);
        eventually(rule, || self.has_logged(words, time).then_some(()).ok_or_else(silence));
    }

    /// What the node acknowledged before this time has had a second on a healthy node to be synced.
    pub fn synced_before(&self) -> Duration {
        self.synced_before.get()
    }

    /// The node starts after `delay`, or when it has stopped if that is later.
    pub fn start_in(&self, delay: Duration) {
        self.start_at.set(now() + delay);
    }

    /// The node must not be running.
    pub fn start(&self) {
        note(format!("starts {}", self.name));
        self.machine.power_on();
        // A node that has met a failure marks or removes this file. If the disk refused that too, or the node was killed
        // first, nothing tells the next one to distrust the cache, and the operator has to mount the disk again.
        if self.may_have_failed_sync.replace(self.needs_restart.get())
            && self.drive.modified(Path::new(DATA).join("spool.lineage")).is_some_and(|time| time > 0)
        {
            self.drive.remount();
        }
        self.start_at.set(now());
        self.may_fail.set(self.mend_disk_at.get() != NEVER);
        self.node.replace(Some(Node::start(self.machine, &self.properties())));
    }

    /// Starts the node, which must exit with `words` in its reason and never be ready.
    pub fn expect_refusal(&self, rule: Rule, words: &str) {
        note(format!("starts {}, in vain", self.name));
        self.machine.power_on();
        let node = Node::start(self.machine, &self.properties());
        let exit = eventually(rule, || match node.exit() {
            None if node.is_ready() => {
                broken(rule, format!("{} has started in spite of \"{words}\"", self.name))
            }
            exit => exit.ok_or_else(|| format!("{} does not stop with \"{words}\"", self.name)),
        });
        if !matches!(&exit, Exit::Failed(why) if why.contains(words)) {
            broken(rule, format!("{} ended with {exit:?}, which lacks \"{words}\"", self.name));
        }
    }

    /// `kill -9`. The node stays down until it is started.
    pub fn kill(&self) {
        note(format!("kills {}", self.name));
        if let Some(node) = self.take_node() {
            node.process().kill();
        }
    }

    /// As [`Self::kill`]. The machine gets its power back with the start.
    pub fn cut_power(&self) {
        note(format!("cuts the power of {}", self.name));
        self.take_node();
        self.machine.cut_power();
    }

    /// Keeps the metadata log, whose end would give the rollback away.
    pub fn roll_back_unnoticed(&self, snapshot: &Snapshot) {
        let path = Path::new(DATA).join("spool.metadata/raft.frames");
        let frames = self.drive.read(&path).expect("the node has run");
        self.drive.roll_back(snapshot);
        self.drive.write(&path, &frames);
    }

    /// SIGTERM, or `kill -9` for a node that is not ready. It stays down until it is started.
    pub fn terminate(&self) {
        if !self.is_ready() {
            return self.kill();
        }
        note(format!("stops {}", self.name));
        self.start_at.set(NEVER);
        self.is_stopping.set(true);
        self.node.borrow().iter().for_each(Node::terminate);
    }

    pub fn await_exit(&self) {
        let runs_on = || format!("{} does not stop", self.name);
        eventually(Rule::ServesAgain, || (!self.is_running()).then_some(()).ok_or_else(runs_on));
        self.check_exit();
    }

    /// Ends the node cleanly or by `kill -9`, and waits for that.
    pub fn stop_somehow(&self) {
        pick(&[Self::kill as fn(&Self), Self::terminate])(self);
        self.await_exit();
    }

    fn take_node(&self) -> Option<Node> {
        self.check_exit();
        self.start_at.set(NEVER);
        self.is_stopping.set(false);
        self.thaw_at.set(NEVER);
        self.undisturbed_since.set(now());
        self.node.take()
    }

    pub fn freeze(&self, duration: Duration) {
        if let Some(node) = &*self.node.borrow() {
            note(format!("freezes {} for {duration:?}", self.name));
            node.process().freeze();
            self.thaw_at.set(now() + duration);
            self.undisturbed_since.set(now());
        }
    }

    /// The caller has made the disk hang, fill up or fail. That ends after `duration`.
    pub fn note_disk_fault(&self, duration: Duration, needs_restart: bool) {
        self.mend_disk_at.set(now() + duration);
        self.may_fail.set(true);
        self.needs_restart.set(self.needs_restart.get() || needs_restart);
        self.may_have_failed_sync.set(self.may_have_failed_sync.get() || needs_restart);
        self.undisturbed_since.set(now());
    }

    /// Ends each timed fault now.
    pub fn heal(&self) {
        for deadline in [&self.thaw_at, &self.mend_disk_at, &self.start_at] {
            if deadline.get() != NEVER {
                deadline.set(now());
            }
        }
        self.supervise();
    }

    /// Does what is due.
    pub fn supervise(&self) {
        let time = now();
        if self.thaw_at.get() <= time {
            self.thaw_at.set(NEVER);
            self.node.borrow().iter().for_each(|node| node.process().thaw());
        }
        if self.mend_disk_at.get() <= time {
            self.mend_disk();
        }
        self.check_exit();
        if !self.is_running() && self.start_at.get() <= time {
            self.start();
        }
        if !self.is_healthy() {
            self.undisturbed_since.set(time);
        } else if time >= self.undisturbed_since.get() + SYNC_PROMISE {
            self.synced_before.set(time - SYNC_PROMISE);
        }
    }

    fn mend_disk(&self) {
        note(format!("mends the disk of {}", self.name));
        self.mend_disk_at.set(NEVER);
        self.drive.heal();
        if self.needs_restart.take() {
            let start_at = if self.is_stopping.get() { now() } else { self.start_at.get() };
            pick(&[Self::kill as fn(&Self), Self::cut_power])(self);
            self.start_at.set(start_at);
        }
    }

    fn check_exit(&self) {
        let Some(exit) = self.node.borrow().as_ref().and_then(Node::exit) else { return };
        match exit {
            Exit::Clean if self.is_stopping.get() => {}
            Exit::Failed(why) if self.may_fail.get() => {
                note(format!("{} has exited: {why}", self.name));
                self.start_at.set(self.start_at.get().max(now() + Duration::from_millis(500)));
            }
            exit => broken(Rule::NoExitWithoutCause, format!("{} ended with {exit:?}", self.name)),
        }
        self.node.take();
        self.is_stopping.set(false);
    }
}
