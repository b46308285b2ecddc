//! The control thread: it runs the node's part in the cluster, and carries out the effects.
//!
//! It waits for no disk, no socket and no shard, so nothing that those do can delay an election.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::hosting::Order;
use super::links::Links;
use super::metadata_log::{self, Chore};
use super::monitor::Watchdog;
use super::{Milestone, NodeError, logger};
use crate::broker::api::{Answerer, ControllerRequest};
use crate::broker::shard::Report;
use crate::cluster::membership::{Effect, Event, Millis, Node, Start};
use crate::config::Level;
use crate::io::channel::{Receiver, Sender, bounded, never, select_biased};
use crate::io::clock::{Duration, Instant};
use crate::io::net::TcpListener;
use crate::security::Guard;
use crate::storage::DataDir;

/// Threads that find this many events waiting wait too.
const QUEUED_EVENTS: usize = 256;

/// The channels to and from the rest of the process.
pub struct Wiring {
    pub errands: Receiver<ControllerRequest>,
    pub reports: Receiver<Report>,
    pub orders: Sender<Order>,
    pub milestones: Sender<Milestone>,
    pub watchdog: Watchdog,
    /// Is told of each feature level, on a node that is no broker and so gets no orders.
    pub levels: Option<Sender<Level>>,
}

struct Control {
    node: Node,
    started: Instant,
    links: Links,
    disk: Sender<Chore>,
    wiring: Wiring,
    answerers: BTreeMap<u64, Answerer>,
    errands_made: u64,
    /// The image's index and the broker's epoch in the last order.
    ordered: Option<(u64, Option<i64>)>,
    is_caught_up: bool,
    level: Level,
    has_left: bool,
}

/// Returns where to send the thread its events.
pub fn start(
    start: Start,
    home: &DataDir,
    (listener, guard): (Option<TcpListener>, Arc<Guard>),
    wiring: Wiring,
) -> Result<Sender<Event>, NodeError> {
    let (events, inbox) = bounded(QUEUED_EVENTS);
    let is_open_to_peers = start.settings.cluster.is_open_to_peers();
    let (store, disk) =
        metadata_log::start(home, events.clone(), is_open_to_peers.then(|| wiring.milestones.clone()))?;
    let links = Links::start(listener, guard, &start.settings.security, events.clone())?;
    let control = Control {
        node: Node::new(start, store, 0),
        started: Instant::now(),
        links,
        disk,
        wiring,
        answerers: BTreeMap::new(),
        errands_made: 0,
        ordered: None,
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
            self.tell_progress();
            let mut wait = self
                .node
                .next_wake()
                .map_or(Duration::MAX, |at| crate::broker::shard::millis(at - self.now()));
            // All that has come is taken in before the next tick, which must not mistake it for silence.
            for _ in 0..4 * QUEUED_EVENTS {
                let Some(event) = self.next_event(inbox, std::mem::take(&mut wait)) else { break };
                self.node.handle(event, self.now());
            }
        }
    }

    fn next_event(&mut self, inbox: &Receiver<Event>, wait: Duration) -> Option<Event> {
        select_biased! {
                    recv(inbox) -> event => event.ok(),
                    recv(self.wiring.reports) -> report => match report {
                        Ok(Report::Isr(proposal)) => Some(Event::Propose(proposal)),
                        Ok(Report::Log(report)) => Some(Event::Log(report)),
        Ok(Report::Damaged(partition, offsets)) => Some(Event::Damaged(partition, offsets)),
        Ok(Report::Failed(partition)) => Some(Event::Offline(partition, true)),
                        Ok(Report::Opened(partition)) => Some(Event::Offline(partition, false)),
                        Err(_) => {
                            self.wiring.reports = never();
                            None
                        }
                    },
                    recv(self.wiring.errands) -> errand => match errand {
                        Ok(ControllerRequest { request, answer }) => {
                            self.errands_made += 1;
                            self.answerers.insert(self.errands_made, answer);
                            Some(Event::Ask(self.errands_made, request))
                        }
                        Err(_) => {
                            self.wiring.errands = never();
                            None
                        }
                    },
                    default(wait) => None,
                }
    }

    /// The other threads last as long as the process, or have no more use for what is sent.
    fn carry_out(&mut self, effect: Effect) {
        match effect {
            Effect::Send(route, envelope) => self.links.send(route, *envelope),
            Effect::Close(route) => self.links.close(&route),
            Effect::Probe(incarnation, address) => self.links.probe(incarnation, address),
            Effect::Write(write) => drop(self.disk.send(Chore::Write(write))),
            Effect::Reload => drop(self.disk.send(Chore::Reload)),
            Effect::Answer(number, reply) => {
                let Some(answer) = self.answerers.remove(&number) else { return };
                self.order(Box::new(move || answer(reply)));
            }
            Effect::Exit(why) => drop(self.wiring.milestones.send(Milestone::Failed(why))),
        }
    }

    /// Has the broker follow the present image, and then call back.
    fn order(&mut self, then: Box<dyn FnOnce() + Send>) {
        let (image, broker_epoch) = (self.node.image().clone(), self.node.broker_epoch());
        self.ordered = Some((image.index, broker_epoch));
        let _ = self.wiring.orders.send(Order::Follow { image, broker_epoch, then });
    }

    fn tell_progress(&mut self) {
        let (milestones, broker_epoch) = (self.wiring.milestones.clone(), self.node.broker_epoch());
        if std::mem::replace(&mut self.level, self.node.image().level()) < self.level {
            self.wiring.levels.iter().for_each(|levels| _ = levels.send(self.level));
        }
        if self.node.is_caught_up() && !std::mem::replace(&mut self.is_caught_up, true) {
            let _ = milestones.send(Milestone::CaughtUp(Arc::clone(self.node.image())));
        }
        if self.node.has_left() && !std::mem::replace(&mut self.has_left, true) {
            match self.ordered {
                Some(_) => self.order(Box::new(move || drop(milestones.send(Milestone::Left)))),
                None => drop(milestones.send(Milestone::Left)),
            }
        } else if self.ordered.is_none() && broker_epoch.is_some() {
            self.order(Box::new(move || drop(milestones.send(Milestone::Serving))));
        } else if self.ordered.is_some_and(|ordered| ordered != (self.node.image().index, broker_epoch)) {
            self.order(Box::new(|| {}));
        }
    }
}
