//! Links that lose, delay, repeat and reorder messages, and machines that are cut off from each other.

use std::collections::{BTreeMap, BTreeSet};

use uuid::Uuid;

use super::{Due, World};
use crate::cluster::membership::{Envelope, Event, Millis, Route};

#[derive(Default)]
pub struct Network {
    /// Each from one machine to another.
    pub cuts: BTreeSet<(usize, usize)>,
    /// One message in this many is lost, one repeated and one late. 0 for none.
    pub odds: usize,
    /// The machine that dialled, and the one that accepted, by the link's number.
    links: BTreeMap<u64, (usize, usize)>,
}

/// Machine `n` has the host name `n`.
fn machine_at(address: &str) -> usize {
    address.split(':').next().and_then(|host| host.parse().ok()).expect("the address is a machine's")
}

fn controller_route(machine: usize) -> Route {
    Route::Dialled(format!("{machine}:9093"))
}

impl World {
    /// When each copy of a message arrives.
    pub(super) fn delays(&mut self, from: usize, to: usize) -> impl Iterator<Item = Millis> + use<> {
        let delay = 1 + self.within(3);
        let delays = match self.random.below(self.network.odds.max(1)) {
            _ if self.network.cuts.contains(&(from, to)) => [None, None],
            _ if self.network.odds == 0 => [Some(delay), None],
            0 => [None, None],
            1 => [Some(delay), Some(self.within(1500))],
            2 => [Some(self.within(1500)), None],
            _ => [Some(delay), None],
        };
        delays.into_iter().flatten()
    }

    pub(super) fn send(&mut self, from: usize, route: Route, mut envelope: Envelope) {
        let far_end = match &route {
            Route::Accepted(link) => {
                self.network.links.get(link).map(|(dialler, _)| (*dialler, controller_route(from)))
            }
            Route::Dialled(address) => {
                self.dial(from, machine_at(address)).map(|link| (machine_at(address), Route::Accepted(link)))
            }
        };
        let Some((to, route)) = far_end else {
            return self.schedule(from, 1, Due::Event(Event::Closed(route)));
        };
        if self.random.one_in(16) {
            let mut bytes = Vec::new();
            envelope.encode(&mut bytes);
            envelope = Envelope::decode(&bytes).expect("a node's message can be read");
        }
        for delay in self.delays(from, to) {
            self.schedule(to, delay, Due::Event(Event::Received(route.clone(), envelope.clone().into())));
        }
    }

    fn dial(&mut self, from: usize, to: usize) -> Option<u64> {
        let open = self.network.links.iter().find(|(_, ends)| **ends == (from, to)).map(|(link, _)| *link);
        if open.is_some() || self.machines[to].process.is_none() || self.network.cuts.contains(&(from, to)) {
            return open;
        }
        let link = self.new_id();
        self.network.links.insert(link, (from, to));
        Some(link)
    }

    /// Unless they are `told`, the ends find out when they next send.
    pub(super) fn close_links_of(&mut self, machine: usize, told: bool) {
        let closed: Vec<_> =
            self.network.links.extract_if(.., |_, (a, b)| *a == machine || *b == machine).collect();
        for (link, (dialler, acceptor)) in closed.into_iter().filter(|_| told) {
            self.schedule(dialler, 5, Due::Event(Event::Closed(controller_route(acceptor))));
            self.schedule(acceptor, 5, Due::Event(Event::Closed(Route::Accepted(link))));
        }
    }

    /// A firewall may refuse for a running process too.
    pub(super) fn probe(&mut self, from: usize, incarnation: Uuid, address: &str) {
        let is_down = self.machines[machine_at(address)].process.is_none();
        if is_down != (self.network.odds > 0 && self.random.one_in(4)) {
            self.schedule(from, 2, Due::Event(Event::Refused(incarnation)));
        }
    }
}
