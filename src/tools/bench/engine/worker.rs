//! One thread of load: an event loop over its clients.
//!
//! All kinds share the loop, so that on a single core a record is seen the moment it arrives, and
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
use super::batching::BatchingProducers;
use super::consumers::Consumers;
use super::fixed::FixedProducers;
use super::links::{Idle, Links, Role};
use super::members::Members;
use super::shared::{Clock, Shared};
use super::tally::{Tally, Window};
use super::transactors::Transactors;
use crate::client;
use crate::tools::bench::result::Check;
use crate::tools::bench::{Context, Result, noise};

/// The longest that a worker goes without looking at what the supervisor has changed.
const MAX_WAIT_NANOS: u64 = 10_000_000;
/// An epoll token has the role's index above this many bits, and the link's below.
const LINK_BITS: u32 = 32;

pub struct Worker<'a> {
    shared: &'a Shared<'a>,
    epoll: Arc<OwnedFd>,
    roles: Vec<(Box<dyn Role + 'a>, Links<'a>)>,
    routed: u64,
    pub tally: Tally,
    pub finished_at: u64,
    /// The share of the run in which the thread was ready, and another had its CPU.
    pub kept_from_cpu: Option<f64>,
}

/// Thread `index`'s share of the clients. They are dealt out in turn, the producers first.
fn roles<'a>(shared: &'a Shared<'a>, index: usize) -> Result<Vec<Box<dyn Role + 'a>>> {
    let (plan, load) = (shared.plan, shared.plan.load);
    let own = (0..plan.producers() + plan.consumers()).skip(index).step_by(plan.threads());
    let (producers, consumers): (Vec<u32>, Vec<u32>) = own.partition(|&number| number < plan.producers());
    let consumers: Vec<u32> = consumers.into_iter().map(|number| number - plan.producers()).collect();
    let mut roles: Vec<Box<dyn Role>> = Vec::new();
    if !consumers.is_empty() && !matches!(plan.job, Job::Commits) {
        roles.push(Box::new(Consumers::new(shared, &consumers)));
    }
    if !consumers.is_empty() && load.groups() > 0 {
        roles.push(Box::new(Members::new(shared, &consumers)));
    }
    if !producers.is_empty() {
        roles.push(match (&load.clients, plan.job) {
            (Some(clients), _) => Box::new(BatchingProducers::new(shared, clients, index, producers)?),
            (None, Job::Transactions) => Box::new(Transactors::new(shared, index, producers)?),
            (None, _) => Box::new(FixedProducers::new(shared, index, producers)?),
        });
    }
    if index == 0 && load.idle_connections > 0 {
        roles.push(Box::new(Idle { count: load.idle_connections as usize }));
    }
    Ok(roles)
}

impl<'a> Worker<'a> {
    pub fn connect(shared: &'a Shared<'a>, index: usize) -> Result<Self> {
        let epoll =
            Arc::new(epoll::create(CreateFlags::CLOEXEC).context(|| "cannot create an epoll".into())?);
        let roles = (0..).zip(roles(shared, index)?).map(|(index, role): (u64, _)| {
            let links = Links::new(shared, &epoll, index << LINK_BITS, role.activity());
            (role, links)
        });
        let (roles, tally) = (roles.collect(), Tally::default());
        let mut worker = Self { shared, epoll, roles, routed: 0, tally, finished_at: 0, kept_from_cpu: None };
        worker.route()?;
        Ok(worker)
    }

    fn route(&mut self) -> Result<(), client::Error> {
        let routing = self.shared.routing().clone();
        let outcomes = self.roles.iter_mut().map(|(role, links)| links.connect(role.as_mut(), &routing));
        outcomes.fold(Ok(()), Result::and)
    }

    /// Joins the groups. Nothing is measured.
    pub fn prepare(&mut self, clock: &Clock) -> Result<()> {
        self.tally.window = Window { start: u64::MAX, end: u64::MAX };
        let mut events = Vec::with_capacity(256);
        while self.roles.iter().any(|(role, _)| role.is_prepared() == Some(false)) && self.apply_routing()? {
            for (role, links) in self.roles.iter_mut().filter(|(role, _)| role.is_prepared().is_some()) {
                links.tell_of_losses(role.as_mut());
                role.send(links, clock, &mut self.tally)?;
            }
            self.take_events(&mut events, None, clock)?;
        }
        self.tally = self.shared.plan.new_tally();
        Ok(())
    }

    pub fn run(&mut self, clock: &Clock) -> Result<()> {
        // By default a timer may fire 50 µs late, which would count as the broker's latency.
        rustix::thread::set_current_timer_slack(NonZeroU64::new(1))
            .context(|| "cannot set the timer slack".into())?;
        let (mut events, queued_before) = (Vec::with_capacity(256), noise::nanos_kept_from_cpu());
        while self.apply_routing()? {
            self.tally.window.end = self.shared.end.load(Relaxed);
            self.tally.phases = self.shared.backlog.as_ref().map(|progress| progress.phases());
            let mut next_send = None;
            for (role, links) in &mut self.roles {
                links.tell_of_losses(role.as_mut());
                next_send = role.send(links, clock, &mut self.tally)?.into_iter().chain(next_send).min();
            }
            let now = clock.now();
            if self.roles.iter().all(|(role, _)| role.is_finished(now, &self.tally)) {
                break;
            }
            self.take_events(&mut events, next_send, clock)?;
        }
        self.finished_at = clock.now();
        self.tally.waited += self.tally.window.overlap(self.finished_at, u64::MAX);
        let queued = noise::nanos_kept_from_cpu().zip(queued_before).map(|(after, before)| after - before);
        self.kept_from_cpu = queued.map(|nanos| nanos as f64 / self.finished_at as f64);
        Ok(())
    }

    /// The counts of the check, for all that was read. The ledger must be complete.
    pub fn settle(&mut self) -> Check {
        let mut check = Check::default();
        self.roles.iter_mut().for_each(|(role, _)| check.add(role.settle()));
        check
    }

    /// Takes fresh routing, if there is any. Returns whether the load goes on.
    fn apply_routing(&mut self) -> Result<bool> {
        let version = self.shared.routing_version.load(Acquire);
        if std::mem::replace(&mut self.routed, version) != version
            && let Err(error) = self.route()
        {
            if !error.is_transient() {
                return Err(error.into());
            }
            self.shared.needs_coordinators.store(true, Relaxed);
            self.shared.report_trouble(error);
        }
        Ok(!self.shared.aborted.load(Relaxed))
    }

    fn take_events(&mut self, events: &mut Vec<Event>, next_send: Option<u64>, clock: &Clock) -> Result<()> {
        self.wait(events, next_send, clock).context(|| "cannot wait for the sockets".into())?;
        for event in events {
            let (role, links) = &mut self.roles[(event.data.u64() >> LINK_BITS) as usize];
            links.handle(
                role.as_mut(),
                event.data.u64() as u32 as usize,
                event.flags,
                clock,
                &mut self.tally,
            )?;
        }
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
        let last_send = self.roles.iter().map(|(role, _)| role.last_paced_send()).max().unwrap_or(0);
        let mut now = began;
        loop {
            if now >= last_send + spin && now + spin < due {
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
