//! A small HTTP server for GET and HEAD: one thread, one request for each connection, and no waiting for any
//! client. When it is full, a newcomer takes the place of an old connection.

use std::borrow::Cow;
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use crossbeam::channel::{Receiver, Sender, bounded};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

pub const OK: &str = "200 OK";
pub const UNAVAILABLE: &str = "503 Service Unavailable";

const MAX_CONNECTIONS: usize = 128;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const MAX_HEADERS: usize = 100;
/// Of replies that are being read, besides the newest.
const MAX_UNREAD_BYTES: usize = 64 << 20;
/// The time for each state of a connection.
const TO_ASK: Duration = Duration::from_secs(5);
const TO_BUILD: Duration = Duration::from_secs(30);
const TO_READ: Duration = Duration::from_secs(30);
const TO_HANG_UP: Duration = Duration::from_secs(1);
/// After an error such as a lack of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct Response {
    pub status: &'static str,
    pub content_type: &'static str,
    /// What the Content-Security-Policy allows. All else is forbidden.
    pub allows: Cow<'static, str>,
    pub body: Bytes,
}

impl Response {
    pub fn ok(content_type: &'static str, body: impl Into<Bytes>) -> Self {
        Self { status: OK, content_type, allows: "".into(), body: body.into() }
    }

    pub fn text(status: &'static str, line: &str) -> Self {
        Self { status, ..Self::ok("text/plain; charset=utf-8", format!("{line}\n")) }
    }

    fn head(&self) -> String {
        let Self { status, content_type, allows, body } = self;
        format!(
            "HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {}\r\nAllow: GET, HEAD\r\n\
             Content-Security-Policy: default-src 'none'; base-uri 'none'; form-action 'none'; \
             frame-ancestors 'none'{allows}\r\n\
             X-Content-Type-Options: nosniff\r\nCache-Control: no-store\r\nConnection: close\r\n\r\n",
            body.len()
        )
    }
}

pub enum Route<D> {
    Ready(Response),
    /// A document that another thread builds. All who wait for it when that starts get the same.
    Order(D),
}

/// The builder's end of the server.
pub struct Desk<D> {
    orders: Receiver<D>,
    built: Sender<Response>,
    bell: Arc<OwnedFd>,
}

impl<D> Desk<D> {
    /// Each wants one [`Self::deliver`].
    pub fn orders(&self) -> impl Iterator<Item = D> {
        self.orders.iter()
    }

    pub fn deliver(&self, response: Response) {
        let _ = self.built.send(response);
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }
}

enum State<D> {
    Asking(Vec<u8>),
    Waiting(D),
    /// The document that is being built is its own.
    Ordered,
    Reading {
        head: Bytes,
        body: Bytes,
        sent: usize,
    },
    /// Closing with unread bytes would reset the connection, and could cost the client its reply.
    HangingUp,
    Closed,
}

struct Connection<D> {
    socket: TcpStream,
    state: State<D>,
    wants_body: bool,
    deadline: Instant,
}

pub struct Server<D> {
    listener: TcpListener,
    /// The oldest first.
    connections: Vec<Connection<D>>,
    most: usize,
    orders: Sender<D>,
    built: Receiver<Response>,
    is_building: bool,
    bell: Arc<OwnedFd>,
}

impl<D: Copy + Eq> Server<D> {
    pub fn new(listener: TcpListener) -> io::Result<(Self, Desk<D>)> {
        listener.set_nonblocking(true)?;
        rustix::net::listen(&listener, 1024)?;
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let ((orders, to_build), (deliver, built)) = (bounded(1), bounded(1));
        let desk = Desk { orders: to_build, built: deliver, bell: bell.clone() };
        let most = (crate::io::machine::descriptor_limit() / 32).clamp(2, MAX_CONNECTIONS);
        Ok((Self { listener, connections: Vec::new(), most, orders, built, is_building: false, bell }, desk))
    }

    pub fn run(mut self, route: impl Fn(&str) -> Route<D>) {
        loop {
            let ready = self.wait();
            for (connection, _) in self.connections.iter_mut().zip(&ready[2..]).filter(|(_, is)| **is) {
                connection.advance(&route);
            }
            if ready[1] {
                let _ = rustix::io::read(&self.bell, &mut [0; 8]);
                self.hand_out(&route);
            }
            let now = Instant::now();
            self.connections.retain(|it| it.deadline > now && !matches!(it.state, State::Closed));
            if ready[0] {
                self.accept(&route);
            }
            self.order();
        }
    }

    /// Returns which are ready: the listener, the bell, and each connection.
    fn wait(&self) -> Vec<bool> {
        let mut all =
            vec![PollFd::new(&self.listener, PollFlags::IN), PollFd::new(&self.bell, PollFlags::IN)];
        all.extend(self.connections.iter().map(|it| PollFd::new(&it.socket, it.interest())));
        let limit = self.connections.iter().map(|it| it.deadline).min();
        let limit =
            limit.and_then(|at| Timespec::try_from(at.saturating_duration_since(Instant::now())).ok());
        if poll(&mut all, limit.as_ref()).is_err() {
            std::thread::sleep(ACCEPT_PAUSE);
        }
        all.iter().map(|one| !one.revents().is_empty()).collect()
    }

    /// Takes few enough that each gets some turns before it can be the oldest.
    fn accept(&mut self, route: &impl Fn(&str) -> Route<D>) {
        for _ in 0..self.most.div_ceil(16) {
            let socket = match self.listener.accept() {
                Ok((socket, _)) => socket,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) => {
                    tracing::warn!(target: "spool::repeated", "cannot accept a connection for metrics: {error}");
                    return std::thread::sleep(ACCEPT_PAUSE);
                }
            };
            if socket.set_nonblocking(true).and(socket.set_nodelay(true)).is_err() {
                continue;
            }
            if self.connections.len() >= self.most {
                self.make_room();
            }
            let (state, deadline) = (State::Asking(Vec::new()), Instant::now() + TO_ASK);
            let mut connection = Connection { socket, state, wants_body: true, deadline };
            connection.advance(route);
            self.connections.push(connection);
        }
    }

    /// Closes the oldest of the larger side: those that are owed a reply, or those that are not. So neither
    /// silent clients nor slow readers can push out the others.
    fn make_room(&mut self) {
        let is_owed = |it: &Connection<D>| {
            matches!(it.state, State::Waiting(_) | State::Ordered | State::Reading { .. })
        };
        let most_are_owed = 2 * self.connections.iter().filter(|it| is_owed(it)).count() > self.most;
        let oldest = self.connections.iter().position(|it| is_owed(it) == most_are_owed);
        tracing::debug!("closing a connection for metrics, since there are {}", self.most);
        self.connections.remove(oldest.unwrap_or(0));
    }

    fn order(&mut self) {
        let wanted =
            |it: &Connection<D>| if let State::Waiting(document) = it.state { Some(document) } else { None };
        let Some(document) = self.connections.iter().find_map(wanted).filter(|_| !self.is_building) else {
            return;
        };
        self.is_building = self.orders.send(document).is_ok();
        for connection in self.connections.iter_mut().filter(|it| wanted(it) == Some(document)) {
            connection.state = State::Ordered;
        }
    }

    fn hand_out(&mut self, route: &impl Fn(&str) -> Route<D>) {
        let Ok(response) = self.built.try_recv() else { return };
        self.is_building = false;
        let (mut documents, mut unread) = (Vec::new(), 0);
        for connection in self.connections.iter_mut().rev() {
            match &connection.state {
                State::Ordered => {
                    connection.respond(response.clone());
                    connection.advance(route);
                }
                State::Reading { body, .. } if documents.contains(&body.as_ptr()) => {}
                State::Reading { body, .. } if unread + body.len() > MAX_UNREAD_BYTES => {
                    connection.state = State::Closed
                }
                State::Reading { body, .. } => {
                    documents.push(body.as_ptr());
                    unread += body.len();
                }
                _ => {}
            }
        }
    }
}

impl<D> Connection<D> {
    fn interest(&self) -> PollFlags {
        match self.state {
            State::Asking(_) | State::HangingUp => PollFlags::IN,
            State::Reading { .. } => PollFlags::OUT,
            State::Waiting(_) | State::Ordered | State::Closed => PollFlags::empty(),
        }
    }

    fn enter(&mut self, state: State<D>, time: Duration) {
        (self.state, self.deadline) = (state, Instant::now() + time);
    }

    fn respond(&mut self, response: Response) {
        let (head, body) =
            (response.head().into(), if self.wants_body { response.body } else { Bytes::new() });
        self.enter(State::Reading { head, body, sent: 0 }, TO_READ);
    }

    /// Makes at most one read and one write.
    fn advance(&mut self, route: &impl Fn(&str) -> Route<D>) {
        match self.read(route).and_then(|()| self.write()) {
            Err(error) if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                self.state = State::Closed
            }
            _ => {}
        }
    }

    fn read(&mut self, route: &impl Fn(&str) -> Route<D>) -> io::Result<()> {
        let mut buffer = [0; 4096];
        let len = match self.state {
            State::Reading { .. } => return Ok(()),
            State::Asking(_) | State::HangingUp => self.socket.read(&mut buffer)?,
            // It had no interest, so its socket has failed.
            State::Waiting(_) | State::Ordered | State::Closed => 0,
        };
        if len == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let State::Asking(bytes) = &mut self.state else { return Ok(()) };
        bytes.extend_from_slice(&buffer[..len]);
        let routed = match parse(bytes) {
            Ok(None) => return Ok(()),
            Ok(Some((path, wants_body))) => {
                self.wants_body = wants_body;
                route(path)
            }
            Err(refusal) => Route::Ready(refusal),
        };
        match routed {
            Route::Ready(response) => self.respond(response),
            Route::Order(document) => self.enter(State::Waiting(document), TO_BUILD),
        }
        Ok(())
    }

    fn write(&mut self) -> io::Result<()> {
        let State::Reading { head, body, sent } = &mut self.state else { return Ok(()) };
        let written = self.socket.write_vectored(&[IoSlice::new(head), IoSlice::new(&body[*sent..])])?;
        *sent += written.saturating_sub(head.len());
        head.advance(written.min(head.len()));
        if head.is_empty() && *sent == body.len() {
            self.enter(State::HangingUp, TO_HANG_UP);
            self.socket.shutdown(Shutdown::Write)?;
        }
        Ok(())
    }
}

/// The path and whether a body is wanted, once the whole request is there.
fn parse(bytes: &[u8]) -> Result<Option<(&str, bool)>, Response> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    match request.parse(&bytes[..bytes.len().min(MAX_REQUEST_BYTES)]) {
        Ok(httparse::Status::Complete(_)) => match request.method.zip(request.path) {
            Some((method @ ("GET" | "HEAD"), target)) => {
                Ok(Some((target.split_once('?').map_or(target, |(path, _)| path), method == "GET")))
            }
            _ => Err(Response::text("405 Method Not Allowed", "All here is read-only: use GET.")),
        },
        Ok(httparse::Status::Partial) if bytes.len() < MAX_REQUEST_BYTES => Ok(None),
        Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => Err(Response::text(
            "431 Request Header Fields Too Large",
            "A request may have 16 KiB, and 100 headers.",
        )),
        Err(error) => {
            tracing::debug!("refused a request for metrics: {error}");
            Err(Response::text("400 Bad Request", &format!("This port speaks plain HTTP/1: {error}.")))
        }
    }
}
