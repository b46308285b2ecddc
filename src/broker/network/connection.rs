//! One client's connection: its requests in flight, in order, and its back-pressure.

use std::collections::VecDeque;
use std::fmt::Display;
use std::io::{self, Write};

use super::graceful_close::GracefulClose;
use super::inbound::{Frame, Inbound, Next, Source};
use crate::broker::api::affinity::{self, Affinity};
use crate::broker::api::budget::Lease;
use crate::broker::api::{self, Allowances, FollowerSession, HandlerContext, Pending, Refusals, RequestId};
use crate::broker::ids::{ConnectionId, ShardId};
use crate::broker::replica::millis;
use crate::broker::reply::{Answer, Reply};
use crate::broker::shard::{Accepted, Admission, Outbox};
use crate::io::clock::{Duration, Instant};
use crate::io::net::{SocketAddr, TcpStream};
use crate::io::{Flushed, Outbound, Readiness};
use crate::metrics::Timing;
use crate::protocol::apis::ApiKey;
use crate::protocol::frame::FrameError;
use crate::security::sasl::{Exchange, Verdict};
use crate::security::{ReauthReply, ReauthRequest, Session, Tls};

/// The most Produce requests that a connection has in flight.
const MAX_IN_FLIGHT: usize = 128;
/// No further request is started while this much of the replies is unsent.
const MAX_UNSENT: usize = 64 << 10;
/// What one connection may read, and decompress, before the others have their turn.
const READ_QUOTA: usize = 1 << 20;
const EXPANSION_QUOTA: usize = 4 << 20;
/// When memory is short, a client that makes no progress gets `spool.stall.timeout.ms` divided by this.
pub const SHORT_STALL_DIVISOR: u32 = 10;

struct InFlight {
    pending: Pending,
    lease: Lease,
    timing: Timing,
}

/// What a connection needs after it has been served.
#[derive(PartialEq, Eq)]
pub enum Wants {
    /// An event on its socket, or an answer.
    Event,
    AnotherTurn,
    Memory,
    /// It has nothing in flight, and that core has most of its partitions' traffic.
    Move(ShardId),
    /// It is closed, and nothing refers to it any more.
    Removal,
}

pub struct Connection {
    id: ConnectionId,
    /// `None` once it is closed. Requests in flight still hold their memory until they are answered.
    socket: Option<TcpStream>,
    peer: SocketAddr,
    listener: usize,
    tls: Option<Box<Tls>>,
    admission: Admission,
    /// The state of a re-authentication, between its requests.
    reauth: Option<Box<Exchange>>,
    /// Set once its session has ended, or its re-authentication has failed.
    linger: Option<GracefulClose>,
    allowances: Option<Box<Allowances>>,
    /// It is over a quota, and starts no request until then.
    paused_until: Option<Instant>,
    inbound: Inbound,
    /// A request that waits for those before it.
    held: Option<Frame>,
    in_flight: VecDeque<InFlight>,
    /// The number of the first request in flight.
    first_request: u64,
    /// A follower's session. During one of its requests, `in_flight` has it instead.
    follower: Option<Box<FollowerSession>>,
    affinity: Affinity,
    refusals: Refusals,
    pub fetch_session: i32,
    pub outbound: Outbound,
    outbound_lease: Lease,
    writable: bool,
    /// It takes no more requests, and closes when the earlier ones are answered.
    finishing: bool,
    /// When bytes last moved, either way. A large frame makes progress only with each twentieth of it.
    last_progress: Instant,
    /// It is on the core's list of connections to serve.
    pub queued: bool,
}

impl Connection {
    pub fn new(
        id: ConnectionId,
        Accepted { socket, peer, listener, tls, admission }: Accepted,
        cx: &HandlerContext,
    ) -> Self {
        let mut inbound = Inbound::default();
        // What came with the end of the handshake has left the socket.
        inbound.readable = tls.is_some();
        Self {
            id,
            socket: Some(socket),
            peer,
            listener,
            tls,
            admission,
            reauth: None,
            linger: None,
            allowances: None,
            paused_until: None,
            inbound,
            held: None,
            in_flight: VecDeque::new(),
            first_request: 0,
            follower: None,
            affinity: Affinity::new(cx.now.instant),
            refusals: Refusals::default(),
            fetch_session: 0,
            outbound: Outbound::default(),
            outbound_lease: cx.budget.for_replies(),
            writable: true,
            finishing: false,
            last_progress: cx.now.instant,
            queued: false,
        }
    }

    pub fn note_readiness(&mut self, ready: Readiness) {
        self.inbound.readable |= ready.readable;
        self.inbound.hung_up |= ready.hung_up;
        self.writable |= ready.writable;
    }

    /// Takes in an answer. Returns whether a reply may now be ready.
    pub fn absorb(
        &mut self,
        (id, part): (RequestId, u32),
        answer: Answer,
        cx: &mut HandlerContext,
        outbox: &mut Outbox,
    ) -> bool {
        if let Answer::Follower(key, news) = answer {
            let session = match self.in_flight.front_mut() {
                Some(InFlight { pending: Pending::Follower(session), .. }) => Some(session),
                _ => self.follower.as_mut(),
            };
            let Some(session) = session else { return false };
            session.absorb((id.number, part), key, news);
            return session.is_ready();
        }
        let answer = match answer {
            Answer::Reauth(reply) => self.absorb_reauth(*reply),
            other => other,
        };
        // A watched partition may answer once more after its fetch has been replied to.
        let index = id.number.checked_sub(self.first_request);
        let Some(request) = index.and_then(|index| self.in_flight.get_mut(index as usize)) else {
            return false;
        };
        let is_ready = request.pending.absorb((id, part), answer, self.socket.is_none(), cx, outbox);
        if let Pending::Produce(produce) = &mut request.pending {
            produce.hand_over_refusals(&mut self.refusals, id.number);
        }
        is_ready
    }

    fn absorb_reauth(&mut self, ReauthReply { exchange, frame, verdict }: ReauthReply) -> Answer {
        match verdict {
            Verdict::Continue | Verdict::AwaitKeys => self.reauth = Some(Box::new(exchange)),
            Verdict::Admit(_, session) => self.admission.session = session,
            Verdict::Refuse(_) => self.finish_and_linger(),
        }
        Answer::Reply(Ok(frame))
    }

    /// Whether a request is part of a re-authentication.
    fn is_reauth(&self, frame: &Frame) -> bool {
        is_request(frame, ApiKey::SaslHandshake)
            || (self.reauth.is_some() && is_request(frame, ApiKey::SaslAuthenticate))
    }

    /// Hashes and signatures are work for the listener's thread.
    fn start_reauth(&mut self, frame: Frame, session: Session, id: RequestId, cx: &mut HandlerContext) {
        let exchange = match self.reauth.take() {
            Some(begun) => *begun,
            None => Exchange::again(session.mechanism, self.admission.identity.user()),
        };
        if let Some(allowances) = &mut self.allowances {
            allowances.exempt();
        }
        cx.metrics.requests.add(1);
        let timing = cx.stopwatch.start_request(&frame.bytes);
        let shared = &cx.tasks.broker.shared;
        let mailboxes = shared.mailboxes.clone();
        let answer = Box::new(move |reply| {
            mailboxes.post((id.shard, Reply::Answer(id.reply_to(0), Answer::Reauth(Box::new(reply)))))
        });
        let request = ReauthRequest { exchange, frame: frame.bytes, peer: self.peer, answer };
        shared.security.listeners[self.listener].reauths.push(request);
        self.in_flight.push_back(InFlight { pending: Pending::Task(None), lease: frame.lease, timing });
    }

    fn finish_and_linger(&mut self) {
        self.finish();
        self.linger = Some(GracefulClose::default());
    }

    /// Ends the wait of a long poll.
    pub fn stop_waiting(&mut self) {
        if let Some(request) = self.in_flight.front_mut() {
            request.pending.stop_waiting();
        }
    }

    /// Stops taking requests.
    pub fn finish(&mut self) {
        self.finishing = true;
        (self.inbound, self.held) = (Inbound::default(), None);
        self.stop_waiting();
        self.in_flight.iter_mut().for_each(|request| request.pending.abandon());
    }

    /// Closes at once, with whatever is unsent.
    pub fn abort(&mut self, reason: impl Display) {
        if self.socket.is_some() {
            self.report(reason);
            self.close();
        }
    }

    fn report(&self, reason: impl Display) {
        tracing::warn!(target: "spool::repeated", "closing the connection from {}: {reason}", self.peer);
    }

    fn close(&mut self) {
        self.finish();
        if let (Some(mut socket), Some(mut tls), true) =
            (self.socket.take(), self.tls.take(), self.outbound.is_empty())
        {
            let _ = socket.write(&tls.close_notify());
        }
        self.outbound = Outbound::default();
        self.outbound_lease.set(0);
    }

    fn is_rebalancing(&self) -> bool {
        self.in_flight.front().is_some_and(|request| matches!(request.pending, Pending::Rebalance))
    }

    pub fn is_open(&self) -> bool {
        self.socket.is_some()
    }

    /// The memory of replies that the client is not reading, beyond what every connection may have, and
    /// that of a follower's session.
    pub fn excess_bytes(&self) -> usize {
        let unread = if self.writable { 0 } else { self.outbound_lease.bytes() };
        let session = match self.in_flight.front() {
            Some(InFlight { pending: Pending::Follower(session), .. }) => Some(session),
            _ => self.follower.as_ref(),
        };
        (unread + session.map_or(0, |session| session.memory())).saturating_sub(MAX_UNSENT)
    }

    /// The socket of a connection that [`Wants::Move`].
    pub fn into_accepted(self) -> Option<Accepted> {
        Some(Accepted {
            socket: self.socket?,
            peer: self.peer,
            listener: self.listener,
            tls: self.tls,
            admission: self.admission,
        })
    }

    /// Sends the replies that are ready, and starts the requests that may start.
    pub fn serve(&mut self, scratch: &mut [u8], cx: &mut HandlerContext, outbox: &mut Outbox) -> Wants {
        if let Some(allowances) = &mut self.allowances {
            allowances.begin_work();
        }
        let wants = self.take_turn(scratch, cx, outbox);
        if let Some(allowances) = &mut self.allowances {
            allowances.end_work();
        }
        wants
    }

    #[inline]
    fn take_turn(&mut self, scratch: &mut [u8], cx: &mut HandlerContext, outbox: &mut Outbox) -> Wants {
        self.queue_replies(cx, outbox);
        let more_to_send = self.flush(cx);
        if let Some(core) = self.better_core(cx) {
            return Wants::Move(core);
        }
        let wants = self.start_requests(scratch, cx, outbox).unwrap_or_else(|error| {
            self.report(error);
            self.finish();
            Wants::Event
        });
        // A follower sends another request when it has more to say than the one that waits.
        if (self.inbound.readable || self.inbound.is_mid_frame())
            && let Some(InFlight { pending: Pending::Follower(session), .. }) = self.in_flight.front_mut()
        {
            session.stop_waiting();
        }
        if self.inbound.hung_up {
            self.stop_waiting();
            if self.is_rebalancing() {
                self.finish();
            }
        }
        if self.finishing && self.in_flight.is_empty() && self.outbound.is_empty() {
            if let (Some(linger), Some(socket)) = (&mut self.linger, &self.socket)
                && let Some(wants) = linger.advance(socket, self.tls.take(), scratch, cx.now.instant)
            {
                return wants;
            }
            self.close();
            self.pause_until(None, cx);
            return Wants::Removal;
        }
        let reply_is_ready = self.in_flight.front().is_some_and(|request| request.pending.is_ready());
        if more_to_send || reply_is_ready { Wants::AnotherTurn } else { wants }
    }

    /// Only a connection that leaves nothing behind can move.
    fn better_core(&mut self, cx: &HandlerContext) -> Option<ShardId> {
        let is_busy = !self.in_flight.is_empty() || !self.outbound.is_empty() || self.held.is_some();
        let now = cx.now.instant;
        if is_busy
            || self.finishing
            || self.reauth.is_some()
            || !self.refusals.is_empty()
            || self.inbound.is_mid_frame()
            || self.paused_until.is_some_and(|end| end >= now)
        {
            return None;
        }
        let affinity = self.follower.as_mut().map_or(&mut self.affinity, |session| &mut session.affinity);
        let core = affinity.better_core(cx.tasks.shard, now)?;
        let cores = &cx.tasks.broker.shared.metrics.shards;
        let all = cores.iter().map(|core| core.connections()).sum();
        let has_room = affinity::has_room(cores[core.index()].connections(), all, cores.len());
        (has_room || self.follower.is_some()).then_some(core)
    }

    fn queue_replies(&mut self, cx: &mut HandlerContext, outbox: &mut Outbox) {
        while let Some(mut request) = self.in_flight.pop_front_if(|request| request.pending.is_ready()) {
            self.first_request += 1;
            request.pending.note_answered(request.timing, cx);
            self.last_progress = cx.now.instant;
            let least_ms = self.allowances.as_mut().map_or(0, |known| known.throttle(&mut request.pending));
            let replied = request.pending.reply(&mut self.outbound, &mut self.follower, cx, outbox);
            match replied.map(|pause_ms| pause_ms.max(least_ms)) {
                Ok(0) => {}
                Ok(pause_ms) => {
                    cx.tasks.broker.shared.metrics.security.throttled_requests.add(1);
                    self.pause_until(Some(cx.now.instant + millis(pause_ms.into())), cx)
                }
                Err(reason) => self.abort(reason),
            }
        }
        if self.socket.is_none() {
            self.outbound = Outbound::default();
        }
    }

    fn pause_until(&mut self, end: Option<Instant>, cx: &mut HandlerContext) {
        if let Some(earlier) = std::mem::replace(&mut self.paused_until, end) {
            cx.deadlines.remove(&(earlier, self.id));
        }
        cx.deadlines.extend(end.map(|end| (end, self.id)));
    }

    /// Returns whether there is more to send in the next turn.
    fn flush(&mut self, cx: &mut HandlerContext) -> bool {
        let mut flushed = Flushed::Everything;
        if let Some(socket) = self.socket.as_ref().filter(|_| self.writable && !self.outbound.is_empty()) {
            let before = cx.sender.sent();
            let outcome = match &mut self.tls {
                Some(tls) => cx.sender.flush_encrypted(socket, &mut **tls, &mut self.outbound, self.id),
                None => cx.sender.flush(socket, &mut self.outbound, self.id),
            };
            match outcome {
                Ok(outcome) => flushed = outcome,
                Err(error) => self.send_failed(&error),
            }
            self.writable = flushed != Flushed::SocketFull;
            if cx.sender.sent() > before {
                self.last_progress = cx.now.instant;
                let sent = (cx.sender.sent() - before) as usize;
                cx.note_transfer(sent);
                self.affinity.note_transfer(sent);
            }
        }
        self.outbound_lease.set(self.outbound.memory());
        flushed == Flushed::TurnOver
    }

    pub fn send_failed(&mut self, error: &io::Error) {
        match error.kind() {
            io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => self.close(),
            _ => self.abort(error),
        }
    }

    fn may_start_request(&self, cx: &HandlerContext) -> bool {
        let room = match self.in_flight.back() {
            // A connection with nothing in flight may always start a request, however short memory is.
            None => true,
            Some(last) => {
                last.pending.allows_overlap() && self.in_flight.len() < MAX_IN_FLIGHT && !cx.budget.is_spent()
            }
        };
        room && self.paused_until.is_none_or(|end| end <= cx.now.instant)
            && !self.finishing
            && !self.outbound.has_backlog()
            && self.outbound.memory() < MAX_UNSENT
    }

    fn start_requests(
        &mut self,
        scratch: &mut [u8],
        cx: &mut HandlerContext,
        outbox: &mut Outbox,
    ) -> Result<Wants, FrameError> {
        let (mut read_quota, mut expansion_quota) = (READ_QUOTA, EXPANSION_QUOTA);
        while self.may_start_request(cx) {
            if expansion_quota < EXPANSION_QUOTA / 2 {
                return Ok(Wants::AnotherTurn);
            }
            if self.refusals.is_full() {
                self.report("so many of its batches were refused that their order cannot be kept");
                self.finish();
                break;
            }
            let mut frame = match self.next_frame(scratch, cx, &mut read_quota)? {
                Next::Frame(frame) => frame,
                Next::Drained => {
                    if self.inbound.is_mid_frame() {
                        self.inbound.waiting_since.get_or_insert(cx.now.instant);
                    }
                    return Ok(Wants::Event);
                }
                Next::TurnOver => return Ok(Wants::AnotherTurn),
                Next::NeedsMemory => {
                    self.inbound.waiting_since = None;
                    return Ok(Wants::Memory);
                }
                Next::Ended => {
                    self.finish();
                    break;
                }
            };
            self.inbound.waiting_since = None;
            if !self.in_flight.is_empty() && !is_request(&frame, ApiKey::Produce) {
                self.held = Some(frame);
                break;
            }
            let request = self.first_request + self.in_flight.len() as u64;
            let id = RequestId { shard: cx.tasks.shard, connection: self.id, number: request };
            self.refusals.expire(request);
            if let Some(session) = self.admission.session {
                if self.is_reauth(&frame) {
                    self.start_reauth(frame, session, id, cx);
                    continue;
                }
                if session.end <= cx.now.instant {
                    cx.tasks.broker.shared.metrics.security.expired_sessions.add(1);
                    self.report("its session has ended, and it has not logged in again");
                    self.finish_and_linger();
                    break;
                }
            }
            let call = api::Call {
                id,
                listener: self.listener,
                host: self.peer.ip(),
                identity: &self.admission.identity,
                allowances: &mut self.allowances,
                lease: &mut frame.lease,
                expansion_quota: &mut expansion_quota,
                affinity: &mut self.affinity,
                refusals: &mut self.refusals,
                fetch_session: &mut self.fetch_session,
                follower: &mut self.follower,
            };
            let timing = cx.stopwatch.start_request(&frame.bytes);
            let pending = api::start(frame.bytes, call, cx, outbox)?;
            self.in_flight.push_back(InFlight { pending, lease: frame.lease, timing });
        }
        // It is the broker that is not reading, so the client is not late.
        self.inbound.waiting_since = None;
        Ok(Wants::Event)
    }

    fn next_frame(
        &mut self,
        scratch: &mut [u8],
        cx: &mut HandlerContext,
        quota: &mut usize,
    ) -> Result<Next, FrameError> {
        if let Some(frame) = self.held.take() {
            return Ok(Next::Frame(frame));
        }
        let Some(socket) = &self.socket else { return Ok(Next::Ended) };
        let (before, max_request_bytes) = (*quota, cx.settings.socket_request_max_bytes);
        let source = Source {
            socket,
            tls: self.tls.as_deref_mut(),
            scratch,
            budget: &cx.budget,
            max_request_bytes,
            quota,
        };
        let twentieth = self.inbound.twentieth();
        let next = self.inbound.next(source);
        if *quota < before {
            if twentieth.is_none() || twentieth != self.inbound.twentieth() {
                self.last_progress = cx.now.instant;
            }
            self.affinity.note_transfer(before - *quota);
            cx.note_transfer(self.inbound.lease().map_or(before - *quota, Lease::bytes));
        }
        next
    }

    /// Closes the connection if its client has stalled or is idle. Returns whether it needs serving.
    pub fn check_timeouts(&mut self, cx: &HandlerContext, memory_is_short: bool) -> bool {
        let (now, settings) = (cx.now.instant, &cx.settings);
        let (silence, timeout) = (now - self.last_progress, millis(settings.stall_timeout_ms));
        let is_costly =
            |lease: &Lease| lease.has_overdraft() || (memory_is_short && lease.bytes() > MAX_UNSENT);
        let has_stalled = |waited: Duration, lease: Option<&Lease>| {
            waited > timeout
                || (silence.min(waited) > timeout / SHORT_STALL_DIVISOR && lease.is_some_and(is_costly))
        };
        if self.inbound.waiting_since.is_some_and(|since| has_stalled(now - since, self.inbound.lease())) {
            self.abort("it stalled in the middle of a request (spool.stall.timeout.ms)");
        } else if !self.writable
            && !self.outbound.is_empty()
            && has_stalled(silence, Some(&self.outbound_lease))
        {
            self.abort("it does not read its replies (spool.stall.timeout.ms)");
        } else if self.linger.as_ref().is_some_and(|linger| linger.is_over(now)) {
            self.close();
        } else if let Some(request) = self.in_flight.front_mut() {
            if !is_costly(&request.lease) {
                // A long poll must not deliver records for long after its session.
                let has_expired = self.admission.session.is_some_and(|session| session.end <= now);
                if has_expired {
                    request.pending.stop_waiting();
                }
                return has_expired;
            }
            request.pending.stop_waiting();
            if self.is_rebalancing() {
                self.abort("its request waits for a rebalance, and memory is short (spool.memory.bytes)");
            }
        } else if settings.connections_max_idle_ms >= 0 && silence > millis(settings.connections_max_idle_ms)
        {
            self.close();
        } else {
            return false;
        }
        true
    }
}

#[inline]
fn is_request(frame: &Frame, key: ApiKey) -> bool {
    frame.bytes.starts_with(&(key as i16).to_be_bytes())
}
