//! One thread of load: an event loop over its producers and its readers.
//!
//! Both kinds share the loop, so that on a single core a record is seen the moment it arrives, and
//! not after a switch between threads.

use std::num::NonZeroU64;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, Event};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use super::Job;
use super::producers::Producers;
use super::readers::{READER_TOKEN, Readers};
use super::shared::{Clock, Shared};
use super::socket::Links;
use super::tally::Tally;
use super::transactors::{TRANSACTOR_TOKEN, Transactors};
use crate::client;
use crate::tools::bench::{Context, Result};

/// The longest that a worker goes without looking at what the supervisor has changed.
const MAX_WAIT_NANOS: u64 = 10_000_000;

pub struct Worker<'a> {
    shared: &'a Shared<'a>,
    epoll: Arc<OwnedFd>,
    producers: Producers<'a>,
    transactors: Transactors<'a>,
    pub readers: Readers<'a>,
    pub tally: Tally,
    pub finished_at: u64,
}

impl<'a> Worker<'a> {
    /// Connects thread `index`'s share of the producers and readers, which are assigned round-robin.
    pub fn connect(shared: &'a Shared<'a>, index: usize) -> Result<Self> {
        let plan = shared.plan;
        let own = (0..plan.producers() + plan.readers()).skip(index).step_by(plan.threads());
        let (producers, readers): (Vec<u32>, Vec<u32>) = own.partition(|&id| id < plan.producers());
        let (transactors, producers) =
            producers.into_iter().partition(|_| matches!(plan.job, Job::Transactions));
        let mut worker = Self {
            shared,
            epoll: Arc::new(epoll::create(CreateFlags::CLOEXEC).context(|| "cannot create an epoll".into())?),
            producers: Producers::new(shared, producers),
            transactors: Transactors::new(shared, transactors),
            readers: Readers::new(shared, readers.len()),
            tally: Tally::new(plan.window(), plan.measures()),
            finished_at: 0,
        };
        worker.route()?;
        Ok(worker)
    }

    fn route(&mut self) -> Result<(), client::Error> {
        let routing = self.shared.routing().clone();
        let producers =
            self.producers.route(&routing, &self.epoll).and(self.transactors.route(&routing, &self.epoll));
        self.readers.route(&routing, &self.epoll).and(producers)
    }

    pub fn run(&mut self, clock: &Clock) -> Result<()> {
        // By default a timer may fire 50 µs late, which would count as the broker's latency.
        rustix::thread::set_current_timer_slack(NonZeroU64::new(1))
            .context(|| "cannot set the timer slack".into())?;
        let mut routed = 0;
        let mut events = Vec::with_capacity(256);
        while !self.shared.aborted.load(Relaxed) {
            let generation = self.shared.generation.load(Acquire);
            if std::mem::replace(&mut routed, generation) != generation
                && let Err(error) = self.route()
            {
                if !error.is_transient() {
                    return Err(error.into());
                }
                self.shared.report_trouble(error);
            }
            self.tally.window.end = self.shared.end.load(Relaxed);
            self.readers.send(clock);
            let next_send =
                self.producers.send(clock, &mut self.tally)?.or(self.transactors.send(clock, &self.tally)?);
            if self.producers.is_finished()
                && self.transactors.is_finished()
                && self.readers.is_finished(clock.now(), &self.tally)
            {
                break;
            }
            self.wait(&mut events, next_send, clock).context(|| "cannot wait for the sockets".into())?;
            for event in &events {
                let (token, flags) = (event.data.u64(), event.flags);
                if token & TRANSACTOR_TOKEN != 0 {
                    self.transactors.handle(token ^ TRANSACTOR_TOKEN, flags, clock, &mut self.tally)?;
                } else if token & READER_TOKEN == 0 {
                    self.producers.handle(token as usize, flags, clock, &mut self.tally)?;
                } else {
                    self.readers.handle((token ^ READER_TOKEN) as usize, flags, clock, &mut self.tally)?;
                }
            }
        }
        self.finished_at = clock.now();
        self.tally.waited += self.tally.window.overlap(self.finished_at, u64::MAX);
        Ok(())
    }

    /// Fills `events`, or returns without any at `next_send`.
    ///
    /// A sleeping CPU wakes late, a virtual one by up to milliseconds. So at a fixed rate the thread
    /// polls just before a send is due, and just after it, when the replies come.
    fn wait(
        &mut self,
        events: &mut Vec<Event>,
        next_send: Option<u64>,
        clock: &Clock,
    ) -> rustix::io::Result<()> {
        // This first look counts as work. Only the time after it counts as waiting.
        self.collect(events, 0)?;
        let (began, spin) = (clock.now(), self.shared.plan.spin);
        if !events.is_empty() || next_send.is_some_and(|due| due <= began) {
            return Ok(());
        }
        let Some(due) = next_send else {
            self.collect(events, MAX_WAIT_NANOS)?;
            self.tally.waited += self.tally.window.overlap(began, clock.now());
            return Ok(());
        };
        let limit = due.min(began + MAX_WAIT_NANOS);
        let mut now = began;
        loop {
            if now >= self.producers.last_send + spin && now + spin < due {
                // Unlike epoll_wait, ppoll takes its timeout in nanoseconds.
                let timeout = timespec(limit.min(due - spin) - now);
                let slept =
                    rustix::event::poll(&mut [PollFd::new(&self.epoll, PollFlags::IN)], Some(&timeout));
                ignore_interruption(slept)?;
            }
            self.collect(events, 0)?;
            now = clock.now();
            if !events.is_empty() || now >= limit {
                break;
            }
        }
        self.tally.waited += self.tally.window.overlap(began, now);
        Ok(())
    }

    fn collect(&self, events: &mut Vec<Event>, timeout_nanos: u64) -> rustix::io::Result<()> {
        events.clear();
        ignore_interruption(epoll::wait(&self.epoll, spare_capacity(events), Some(&timespec(timeout_nanos))))
    }
}

fn timespec(nanos: u64) -> Timespec {
    Duration::from_nanos(nanos).try_into().expect("a wait is short")
}

fn ignore_interruption(result: rustix::io::Result<usize>) -> rustix::io::Result<()> {
    match result {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(error) => Err(error),
    }
}
