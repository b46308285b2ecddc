//! The control thread: it runs the node's part in the cluster, and carries out the effects.
//!
//! It waits for no disk, no socket and no shard, so nothing that those do can delay an election.

use std::collections::BTreeMap;
use std::sync::Arc;

use arc_swap::ArcSwap;

use super::links::Links;
use super::metadata_log::{self, LogJob};
use super::monitor::Watchdog;
use super::replica_manager::{Latest, Update};
use super::{Milestone, NodeError, logger};
use crate::broker::api::{Answerer, ControllerRequest};
use crate::broker::replica::millis;
use crate::cluster::membership::{Effect, Event, Millis, Node, Report, Start};
use crate::config::Level;
use crate::io::channel::{Receiver, Sender, bounded, never, select_biased};
use crate::io::clock::{Duration, Instant};
use crate::io::net::TcpListener;
use crate::security::Guard;
use crate::storage::DataDir;

/// Threads that find this many events waiting wait too.
const QUEUED_EVENTS: usize = 256;

/// The channels to and from the rest of the process. Their senders must not wait, so they have no bound of their own.
/// A connection has one request or its answer in them, and a replica reports only a change or on a timer.
pub struct Wiring {
    pub requests: Receiver<ControllerRequest>,
    pub reports: Receiver<Report>,
    pub updates: Sender<Update>,
    pub milestones: Sender<Milestone>,
    pub watchdog: Watchdog,
    /// Gets each new feature level, on a node that is no broker and so has no replica manager.
    pub levels: Option<Sender<Level>>,
}

struct Control {
    node: Node,
    started: Instant,
    links: Links,
    disk: Sender<LogJob>,
    wiring: Wiring,
    answerers: BTreeMap<u64, Answerer>,
    last_request: u64,
    /// `None` before the first update.
    latest: Option<Latest>,
    is_caught_up: bool,
    level: Level,
    has_left: bool,
}

/// Returns where to send the thread its events.
pub fn start(
    start: Start,
    primary: &DataDir,
    (listener, guard): (Option<TcpListener>, Arc<Guard>),
    wiring: Wiring,
) -> Result<Sender<Event>, NodeError> {
    let (events, inbox) = bounded(QUEUED_EVENTS);
    let is_open_to_peers = start.settings.cluster.is_open_to_peers();
    let (store, disk) =
        metadata_log::start(primary, events.clone(), is_open_to_peers.then(|| wiring.milestones.clone()))?;
    let links = Links::start(listener, guard, &start.settings.security, events.clone())?;
    let control = Control {
        node: Node::new(start, store),
        started: Instant::now(),
        links,
        disk,
        wiring,
        answerers: BTreeMap::new(),
        last_request: 0,
        latest: None,
        is_caught_up: false,
        level: Level::FIRST,
        has_left: false,
    };
    super::spawn("control", move || control.run(&inbox))?;
    Ok(events)
}

impl Control {
    fn now(&self) -> Millis {
        self.started.elapsed().as_millis() as Millis
    }

    fn run(mut self, inbox: &Receiver<Event>) {
        logger::never_block_this_thread();
        loop {
            if let Some(event) = self.wiring.watchdog.poll() {
                self.node.handle(event, self.now());
            }
            let effects = self.node.advance(self.now());
            self.wiring.watchdog.publish(&self.node);
            effects.into_iter().for_each(|effect| self.carry_out(effect));
            self.report_progress();
            let mut wait = self.node.next_wake().map_or(Duration::MAX, |at| millis(at - self.now()));
            // Queued events are handled before the next tick, which would otherwise take their senders for silent.
            for _ in 0..4 * QUEUED_EVENTS {
                let Some(event) = self.next_event(inbox, std::mem::take(&mut wait)) else { break };
                self.node.handle(event, self.now());
            }
        }
    }

    fn next_event(&mut self, inbox: &Receiver<Event>, wait: Duration) -> Option<Event> {
        select_biased! {
            recv(inbox) -> event => event.ok(),
            recv(self.wiring.reports) -> report => {
                report.inspect_err(|_| self.wiring.reports = never()).ok().map(Event::Report)
            },
            recv(self.wiring.requests) -> request => {
                let ControllerRequest { request, answer } =
                    request.inspect_err(|_| self.wiring.requests = never()).ok()?;
                self.last_request += 1;
                self.answerers.insert(self.last_request, answer);
                Some(Event::Ask(self.last_request, request))
            },
            default(wait) => None,
        }
    }

    /// A failed send is ignored: a thread ends only when it needs nothing more.
    fn carry_out(&mut self, effect: Effect) {
        match effect {
            Effect::Send(route, envelope) => self.links.send(route, *envelope),
            Effect::Close(route) => self.links.close(&route),
            Effect::Probe(incarnation, address) => self.links.probe(incarnation, address),
            Effect::Write(write) => drop(self.disk.send(LogJob::Write(write))),
            Effect::Reload => drop(self.disk.send(LogJob::Reload)),
            Effect::Answer(number, reply) => {
                let Some(answer) = self.answerers.remove(&number) else { return };
                self.send_update(Box::new(move || answer(reply)));
            }
            Effect::Exit(why) => drop(self.wiring.milestones.send(Milestone::Failed(why))),
        }
    }

    /// Has the replica manager follow the present image, and then call back.
    fn send_update(&mut self, then: Box<dyn FnOnce() + Send>) {
        let latest = self.store_latest();
        let _ = self.wiring.updates.send(Update::Follow { latest, then });
    }

    fn store_latest(&mut self) -> Latest {
        let present = Arc::new((self.node.image().clone(), self.node.broker_epoch()));
        let latest = self.latest.get_or_insert_with(|| Arc::new(ArcSwap::new(present.clone())));
        latest.store(present);
        latest.clone()
    }

    fn report_progress(&mut self) {
        let (milestones, broker_epoch) = (self.wiring.milestones.clone(), self.node.broker_epoch());
        if std::mem::replace(&mut self.level, self.node.image().level()) < self.level {
            self.wiring.levels.iter().for_each(|levels| _ = levels.send(self.level));
        }
        if self.node.is_caught_up() && !std::mem::replace(&mut self.is_caught_up, true) {
            let _ = milestones.send(Milestone::CaughtUp(Arc::clone(self.node.image())));
        }
        if self.node.has_left() && !std::mem::replace(&mut self.has_left, true) {
            match self.latest {
                Some(_) => self.send_update(Box::new(move || drop(milestones.send(Milestone::Left)))),
                None => drop(milestones.send(Milestone::Left)),
            }
        } else if self.latest.is_none() && broker_epoch.is_some() {
            self.send_update(Box::new(move || drop(milestones.send(Milestone::Serving))));
        } else if let Some(last) = self.latest.as_ref().map(|latest| latest.load_full())
            && (last.0.index, last.1) != (self.node.image().index, broker_epoch)
        {
            let latest = self.store_latest();
            // Any update that still waits makes the replica manager look.
            if self.wiring.updates.is_empty() {
                let _ = self.wiring.updates.send(Update::Follow { latest, then: Box::new(|| {}) });
            }
        }
    }
}
