//! Readiness of a shard's sockets, rings and mailbox, and the ways to wait for it.
//!
//! They all sit in one edge-triggered epoll set, so that a turn of the loop costs one system call
//! however many are ready. An idle shard sleeps on that set, and not in glommio's reactor.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

const LONGEST_SLEEP: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub struct Readiness {
    pub token: u64,
    pub readable: bool,
    pub writable: bool,
    /// The peer will send nothing more.
    pub hung_up: bool,
}

pub struct Poller {
    epoll: OwnedFd,
    events: Vec<epoll::Event>,
}

// SAFETY: an event's data can be a pointer, but here it is always a token.
unsafe impl Send for Poller {}

impl Poller {
    pub fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        Ok(Self { epoll, events: Vec::with_capacity(256) })
    }

    /// Reports a socket under `token` until it is closed.
    pub fn watch_socket(&self, socket: impl AsFd, token: u64) -> io::Result<()> {
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET;
        Ok(epoll::add(&self.epoll, socket, EventData::new_u64(token), flags)?)
    }

    /// For a socket that stays open, and goes to another core.
    pub fn unwatch_socket(&self, socket: impl AsFd) -> io::Result<()> {
        Ok(epoll::delete(&self.epoll, socket)?)
    }

    /// Ends a wait whenever `source` becomes readable. It is reported under `u64::MAX`.
    pub fn wake_on(&self, source: impl AsFd) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, source, EventData::new_u64(u64::MAX), EventFlags::IN | EventFlags::ET)?)
    }

    /// Collects what is ready now.
    pub fn poll(&mut self) {
        self.sleep(Duration::ZERO);
    }

    /// Sleeps until something is ready or a ring's completion interrupts it, and for at most `limit`.
    pub fn sleep(&mut self, limit: Duration) {
        self.events.clear();
        let limit = Timespec::try_from(limit.min(LONGEST_SLEEP)).expect("it is short");
        match epoll::wait(&self.epoll, spare_capacity(&mut self.events), Some(&limit)) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => panic!("epoll_wait failed: {error}"),
        }
    }

    /// What the last `poll` or `sleep` found.
    pub fn ready(&self) -> impl Iterator<Item = Readiness> {
        self.events.iter().map(|event| {
            let flags = event.flags;
            let hung_up = flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR);
            Readiness {
                token: event.data.u64(),
                readable: hung_up || flags.contains(EventFlags::IN),
                writable: hung_up || flags.contains(EventFlags::OUT),
                hung_up,
            }
        })
    }
}
