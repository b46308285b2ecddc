//! The loop of one core.
//!
//! A turn takes in readiness, mail and finished file I/O, serves the connections that these concern,
//! and then submits all of the turn's appends at once. Between turns the core polls for a while,
//! then sleeps.

use std::io;
use std::os::fd::AsFd;
use std::rc::Rc;

use super::connection::{Connection, SHORT_STALL_DIVISOR, Wants};
use super::inbound::SCRATCH_BYTES;
use super::spin::Spin;
use crate::broker::api::{BrokerHandle, HandlerContext, RequestId};
use crate::broker::ids::{ConnectionId, ShardId, Token};
use crate::broker::replica::{Now, millis};
use crate::broker::reply::{Answer, Reply, ReplyTo};
use crate::broker::shard::{Accepted, Command, Mailboxes, Message, Shard, WaitGuard};
use crate::io::clock::{Duration, Instant};
use crate::io::random::HashMap;
use crate::io::{Poller, Tasks};

/// How soon a connection that waits for memory, or a batch that met a full mailbox, tries again.
const RETRY: Duration = Duration::from_millis(1);
/// How long a stop waits for requests in flight, and for clients to read their replies.
const DRAIN_LIMIT: Duration = Duration::from_secs(2);

pub struct EventLoop {
    id: ShardId,
    mailboxes: Mailboxes,
    shard: Shard,
    poller: Poller,
    cx: HandlerContext,
    connections: HashMap<ConnectionId, Box<Connection>>,
    connections_made: u64,
    to_serve: Vec<ConnectionId>,
    short_of_memory: Vec<ConnectionId>,
    next_memory_retry: Instant,
    next_timeout_check: Instant,
    spin: Spin,
    /// Small requests are read through it.
    scratch: Box<[u8]>,
    draining: Option<(Option<WaitGuard>, Instant)>,
    /// Kept between turns for their capacity.
    spare_messages: Vec<Message>,
    spare_ids: Vec<ConnectionId>,
}

impl EventLoop {
    /// Call it on the core's executor.
    pub fn new(id: ShardId, broker: BrokerHandle, spin: Duration, tasks: Rc<Tasks>) -> io::Result<Self> {
        let (mailboxes, shard) =
            (broker.shared.mailboxes.clone(), Shard::new(id, &broker.shared, tasks.clone())?);
        let (poller, mut cx) = (Poller::new()?, HandlerContext::new(id, broker, tasks)?);
        poller.wake_on(mailboxes.of(id))?;
        poller.wake_on(shard.ring())?;
        poller.wake_on(cx.sender.ring().as_fd())?;
        Ok(Self {
            id,
            mailboxes,
            shard,
            poller,
            connections: HashMap::default(),
            connections_made: 0,
            to_serve: Vec::new(),
            short_of_memory: Vec::new(),
            next_memory_retry: cx.now.instant,
            next_timeout_check: cx.now.instant,
            spin: Spin::new(spin, cx.now.instant),
            cx,
            scratch: vec![0; SCRATCH_BYTES].into(),
            draining: None,
            spare_messages: Vec::new(),
            spare_ids: Vec::new(),
        })
    }

    /// Serves until the process ends.
    pub async fn run(mut self) {
        let tasks = self.cx.tasks.tasks.clone();
        loop {
            let worked = self.turn();
            tasks.run_slice(worked);
            if self.cx.tasks.take_runnable() {
                tasks.run_woken().await;
                for (shard, message) in self.cx.tasks.take_outgoing() {
                    self.shard.outbox().send(shard, message);
                }
            }
            let delivered = self.shard.outbox().deliver();
            let now = self.cx.now.instant;
            if worked {
                self.spin.note_work(now);
            }
            let has_work = self.has_work() || tasks.wants_slice();
            if has_work || self.should_spin(now) {
                if !has_work && !worked {
                    self.cx.stopwatch.only_polled();
                    self.spin.offer_cpu();
                }
                self.poller.poll();
                continue;
            }
            let limit = if delivered { self.next_deadline().saturating_duration_since(now) } else { RETRY };
            let limit =
                limit.min(self.shard.ring().longest_sleep()).min(self.cx.sender.ring().longest_sleep());
            let mailbox = self.mailboxes.of(self.id);
            if mailbox.prepare_to_sleep() {
                self.cx.stopwatch.fall_asleep(Instant::now(), limit);
                self.poller.sleep(limit);
            } else {
                self.poller.poll();
            }
            mailbox.woke();
        }
    }

    fn has_work(&mut self) -> bool {
        !self.to_serve.is_empty()
            || self.cx.tasks.is_runnable()
            || self.shard.has_work()
            || self.cx.sender.ring().needs_attention()
    }

    /// Polling spares the next small request the wait for a sleeping core. It would take the core
    /// from the kernel's workers while they have our I/O, and bulk transfers gain nothing from it.
    fn should_spin(&mut self, now: Instant) -> bool {
        self.spin.is_due(now)
            && !self.shard.awaits_io()
            && !self.cx.sender.ring().is_busy()
            && !self.cx.is_in_bulk()
    }

    fn next_deadline(&self) -> Instant {
        let deadlines = [
            self.shard.next_timer(),
            self.cx.deadlines.first().map(|(at, _)| *at),
            (!self.connections.is_empty()).then_some(self.next_timeout_check),
            (!self.short_of_memory.is_empty()).then_some(self.next_memory_retry),
            self.draining.as_ref().filter(|(done, _)| done.is_some()).map(|(_, limit)| *limit),
        ];
        deadlines.into_iter().flatten().min().unwrap_or(self.cx.now.instant + Duration::from_secs(3600))
    }

    /// Returns whether it did anything for a client.
    fn turn(&mut self) -> bool {
        let now = Now::read();
        self.cx.now = now;
        self.cx.stopwatch.begin_turn(now.instant);
        self.shard.begin_turn(now);
        let (mailboxes, mut worked) = (self.mailboxes.clone(), self.handle_local_messages());
        for message in mailboxes.of(self.id).drain() {
            worked = true;
            self.handle(message);
        }
        self.handle_local_messages();
        self.take_readiness();
        self.take_loaded_ranges();
        self.check_deadlines(now.instant);

        worked |= !self.to_serve.is_empty();
        self.serve_connections();
        self.handle_local_messages();
        let replicated = self.shard.end_turn(&self.poller);
        self.cx.note_transfer(replicated);
        worked |= replicated > 0;
        self.cx.sender.ring().submit();
        if worked {
            self.cx.metrics.memory_used.set(self.cx.budget.used());
        }
        if let Some((done, limit)) = &mut self.draining
            && (self.connections.is_empty() || now.instant >= *limit)
        {
            *done = None;
        }
        worked
    }

    /// Lets `act` change a connection, and serves the connection if `act` says so.
    fn with_connection(
        &mut self,
        id: ConnectionId,
        act: impl FnOnce(&mut Connection, &mut HandlerContext, &mut Shard) -> bool,
    ) {
        if let Some(connection) = self.connections.get_mut(&id)
            && act(connection, &mut self.cx, &mut self.shard)
        {
            enqueue(&mut self.to_serve, id, connection);
        }
    }

    fn handle_local_messages(&mut self) -> bool {
        let any = self.shard.outbox().has_local();
        while self.shard.outbox().has_local() {
            let mut messages = std::mem::take(&mut self.spare_messages);
            self.shard.outbox().swap_local(&mut messages);
            messages.drain(..).for_each(|message| self.handle(message));
            messages.shrink_to(4096);
            self.spare_messages = messages;
        }
        any
    }

    fn handle(&mut self, message: Message) {
        match message {
            Message::Command(command) => {
                if let Command::Follow(catalog, _) = &command {
                    self.cx.newest = catalog.clone();
                }
                self.shard.handle(command, &self.poller)
            }
            Message::Reply(Reply::Answer(to, answer)) => self.handle_answer(to, answer),
            Message::Reply(Reply::Oneshot(number, value)) => self.cx.tasks.complete(number, value),
            Message::Connection(accepted) => self.add_connection(*accepted),
            Message::Moved(accepted, session) => {
                session.into_iter().for_each(|session| self.cx.sessions.unpack(session));
                self.cx.metrics.connections_moved_in.add(1);
                self.add_connection(*accepted);
            }
            Message::Drain(done) => {
                self.draining = Some((Some(done), self.cx.now.instant + DRAIN_LIMIT));
                for (id, connection) in &mut self.connections {
                    connection.finish();
                    enqueue(&mut self.to_serve, *id, connection);
                }
            }
        }
    }

    fn handle_answer(&mut self, to: ReplyTo, answer: Answer) {
        match to {
            ReplyTo::Connection { shard, connection, request, part } => {
                let id = RequestId { shard, connection, number: request };
                self.with_connection(connection, |connection, cx, shard| {
                    connection.absorb((id, part), answer, cx, shard.outbox())
                })
            }
            ReplyTo::Coordinator { key, instance, .. } => {
                self.shard.answer_coordinator(key, instance, answer)
            }
            ReplyTo::MarkerChannel { request, .. } => self.shard.answer_marker_channel(request, answer),
            ReplyTo::Task { oneshot, .. } => self.cx.tasks.complete(oneshot, Box::new(answer)),
        }
    }

    fn add_connection(&mut self, accepted: Accepted) {
        self.connections_made += 1;
        let id = ConnectionId(self.connections_made);
        tracing::debug!("shard {} serves the connection from {}", self.id.0, accepted.peer);
        match self.poller.watch_socket(&accepted.socket, Token::Client(id).encode()) {
            Ok(()) => {
                let mut connection = Box::new(Connection::new(id, accepted, &self.cx));
                // It was between two cores when the stop began.
                if self.draining.is_some() {
                    connection.finish();
                }
                self.connections.insert(id, connection);
            }
            Err(error) => {
                tracing::warn!(target: "spool::repeated", "cannot serve the connection from {}: {error}", accepted.peer);
                self.cx.metrics.connections_closed.add(1);
            }
        }
    }

    fn take_readiness(&mut self) {
        for ready in self.poller.ready() {
            match Token::decode(ready.token) {
                Some(Token::Client(id)) => {
                    let Some(connection) = self.connections.get_mut(&id) else { continue };
                    connection.note_readiness(ready);
                    enqueue(&mut self.to_serve, id, connection);
                }
                Some(Token::Leader(leader)) => self.shard.note_leader_readiness(leader, ready),
                Some(Token::MarkerChannel(number)) => self.shard.note_marker_readiness(number, ready),
                None => {}
            }
        }
    }

    fn take_loaded_ranges(&mut self) {
        while let Some((id, loaded)) = self.cx.sender.next_loaded() {
            self.with_connection(id, |connection, cx, _| {
                if connection.is_open()
                    && let Err(error) = cx.sender.resume(&mut connection.outbound, loaded)
                {
                    connection.send_failed(&error);
                }
                true
            });
        }
    }

    fn check_deadlines(&mut self, now: Instant) {
        while let Some(&(_, id)) = self.cx.deadlines.first().filter(|(at, _)| *at <= now) {
            self.cx.deadlines.pop_first();
            self.with_connection(id, |connection, _, _| {
                connection.stop_waiting();
                true
            });
        }
        if now >= self.next_timeout_check {
            let settings = &self.cx.settings;
            let idle = if settings.connections_max_idle_ms < 0 {
                i64::MAX
            } else {
                settings.connections_max_idle_ms
            };
            let interval = millis(settings.stall_timeout_ms.min(idle)) / (2 * SHORT_STALL_DIVISOR);
            self.next_timeout_check = now + interval.clamp(Duration::from_millis(10), Duration::from_secs(5));
            let memory_is_short = !self.short_of_memory.is_empty() || self.cx.budget.is_spent();
            for (id, connection) in &mut self.connections {
                if connection.check_timeouts(&self.cx, memory_is_short) {
                    enqueue(&mut self.to_serve, *id, connection);
                }
            }
        }
        if !self.short_of_memory.is_empty() && now >= self.next_memory_retry {
            self.next_memory_retry = now + RETRY;
            for id in std::mem::take(&mut self.short_of_memory) {
                self.with_connection(id, |_, _, _| true);
            }
        }
    }

    fn serve_connections(&mut self) {
        let mut ids = std::mem::replace(&mut self.to_serve, std::mem::take(&mut self.spare_ids));
        for id in ids.drain(..) {
            let Some(connection) = self.connections.get_mut(&id) else { continue };
            connection.queued = false;
            let wants = connection.serve(&mut self.scratch, &mut self.cx, self.shard.outbox());
            let has_excess = connection.excess_bytes() > 0;
            match wants {
                Wants::Event => {}
                Wants::AnotherTurn => enqueue(&mut self.to_serve, id, connection),
                Wants::Memory => self.short_of_memory.push(id),
                Wants::Move(core) => self.move_connection(id, core),
                Wants::Removal => {
                    self.connections.remove(&id);
                    self.cx.metrics.connections_closed.add(1);
                }
            }
            if has_excess && self.cx.budget.is_overrun() {
                self.shed_unread_replies();
            }
        }
        self.spare_ids = ids;
    }

    fn move_connection(&mut self, id: ConnectionId, core: ShardId) {
        self.cx.metrics.connections_closed.add(1);
        let Some(connection) = self.connections.remove(&id) else { return };
        let session = self.cx.sessions.pack(connection.fetch_session);
        if let Some(accepted) =
            connection.into_accepted().filter(|accepted| self.poller.unwatch_socket(&accepted.socket).is_ok())
        {
            self.shard.outbox().send(core, Message::Moved(Box::new(accepted), session));
        }
    }

    /// Closes the connection with the most unsent replies. A reply's size is known only once it is made, so nothing
    /// else bounds their sum.
    fn shed_unread_replies(&mut self) {
        let largest = self.connections.iter_mut().max_by_key(|(_, connection)| connection.excess_bytes());
        if let Some((id, connection)) = largest {
            connection.abort("it does not read its replies, and memory is short (spool.memory.bytes)");
            enqueue(&mut self.to_serve, *id, connection);
        }
    }
}

fn enqueue(to_serve: &mut Vec<ConnectionId>, id: ConnectionId, connection: &mut Connection) {
    if !std::mem::replace(&mut connection.queued, true) {
        to_serve.push(id);
    }
}
