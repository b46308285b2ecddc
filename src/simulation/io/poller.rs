//! The edge-triggered poller, over epoll or over simulated descriptors. Each poll lets virtual time pass.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use super::tcp::Fd;
use super::{is_simulated, random, scheduler};
use crate::io::{Readiness, real};

pub struct Poller {
    kind: Kind,
    ready: Vec<Readiness>,
}

enum Kind {
    Real(real::Poller),
    Simulated(Fd),
}

fn simulated(source: impl AsFd) -> Fd {
    Fd::of(source).expect("a simulated process has no real descriptor")
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        let kind =
            if is_simulated() { Kind::Simulated(Fd::poller()) } else { Kind::Real(real::Poller::new()?) };
        Ok(Self { kind, ready: Vec::new() })
    }

    pub fn watch_socket(&self, socket: impl AsFd, token: u64) -> io::Result<()> {
        match &self.kind {
            Kind::Real(poller) => poller.watch_socket(socket, token)?,
            Kind::Simulated(poller) => poller.watch(simulated(socket), token),
        }
        Ok(())
    }

    pub fn unwatch_socket(&self, socket: impl AsFd) -> io::Result<()> {
        match &self.kind {
            Kind::Real(poller) => poller.unwatch_socket(socket)?,
            Kind::Simulated(poller) => poller.unwatch(simulated(socket)),
        }
        Ok(())
    }

    pub fn wake_on(&self, source: impl AsFd) -> io::Result<()> {
        match &self.kind {
            Kind::Real(poller) => poller.wake_on(source),
            Kind::Simulated(_) => self.watch_socket(source, u64::MAX),
        }
    }

    pub fn poll(&mut self) {
        match &mut self.kind {
            Kind::Real(poller) => {
                poller.poll();
                self.ready = poller.ready().collect();
            }
            Kind::Simulated(_) => self.sleep(Duration::ZERO),
        }
    }

    pub fn sleep(&mut self, limit: Duration) {
        self.ready.clear();
        match &mut self.kind {
            Kind::Real(poller) => {
                poller.sleep(limit);
                self.ready.extend(poller.ready());
            }
            Kind::Simulated(poller) => {
                if poller.has_edges() || !poller.wait(Some(scheduler::deadline_in(limit))) {
                    scheduler::yield_turn();
                }
                poller.take_edges(&mut self.ready);
                let first = random::below(self.ready.len() as u64);
                self.ready.rotate_left(first as usize);
            }
        }
    }

    pub fn ready(&self) -> impl Iterator<Item = Readiness> {
        self.ready.iter().copied()
    }
}
