//! Readiness of a shard's sockets, rings and mailbox, and the ways to wait for it.
//!
//! They all sit in one edge-triggered epoll set, so that a turn of the loop costs one system call
//! however many are ready. An idle shard parks in glommio's reactor, on that set.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use glommio::io::PollableFd;
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

/// Parking in glommio takes several system calls and interrupts the other cores, so a shard first
/// sleeps this long in `epoll_wait`.
const NAP: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
pub struct Readiness {
    pub token: u64,
    pub readable: bool,
    pub writable: bool,
    /// The peer will send nothing more.
    pub hung_up: bool,
}

pub struct Poller {
    epoll: PollableFd<OwnedFd>,
    events: Vec<epoll::Event>,
}

impl Poller {
    /// Call it on a shard's executor.
    pub fn new() -> io::Result<Self> {
        let epoll = PollableFd::new(epoll::create(epoll::CreateFlags::CLOEXEC)?)?;
        Ok(Self { epoll, events: Vec::with_capacity(256) })
    }

    /// Reports a socket under `token` until it is closed.
    pub fn watch_socket(&self, socket: impl AsFd, token: u64) -> io::Result<()> {
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET;
        Ok(epoll::add(self.epoll.get_ref(), socket, EventData::new_u64(token), flags)?)
    }

    /// For a socket that stays open, and goes to another core.
    pub fn unwatch_socket(&self, socket: impl AsFd) -> io::Result<()> {
        Ok(epoll::delete(self.epoll.get_ref(), socket)?)
    }

    /// Ends a wait whenever `source` becomes readable. It is reported under `u64::MAX`.
    pub fn wake_on(&self, source: impl AsFd) -> io::Result<()> {
        Ok(epoll::add(
            self.epoll.get_ref(),
            source,
            EventData::new_u64(u64::MAX),
            EventFlags::IN | EventFlags::ET,
        )?)
    }

    /// Collects what is ready now.
    pub fn poll(&mut self) {
        self.collect(Duration::ZERO);
    }

    /// Sleeps until something is ready, or for at most `limit`.
    pub async fn sleep(&mut self, limit: Duration) {
        let interrupted = !self.collect(limit.min(NAP));
        if interrupted || !self.events.is_empty() || limit <= NAP {
            return;
        }
        let ready = async { self.epoll.readable().await.expect("the reactor can poll an epoll set") };
        futures_lite::future::or(ready, glommio::timer::sleep(limit - NAP)).await;
        self.poll();
    }

    /// Returns false if the wait was interrupted, as a ring's completion does.
    fn collect(&mut self, limit: Duration) -> bool {
        self.events.clear();
        let limit = Timespec { tv_sec: 0, tv_nsec: limit.subsec_nanos().into() };
        match epoll::wait(self.epoll.get_ref(), spare_capacity(&mut self.events), Some(&limit)) {
            Ok(_) => true,
            Err(rustix::io::Errno::INTR) => false,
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
