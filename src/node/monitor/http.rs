//! The HTTP server: hyper on one tokio thread, for GET and HEAD, with one request for each connection.
//!
//! No client can hold up another. Each stage of a connection has a time limit, and when the server is full, a new
//! connection takes the place of an old one.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::AsFd;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::{Arc, Condvar, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_lite::FutureExt;
use http_body_util::Full;
pub use hyper::StatusCode;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::{self, JoinHandle, LocalSet};
use tokio::time::{Instant, sleep, sleep_until, timeout};

const MAX_CONNECTIONS: usize = 128;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const MAX_HEADERS: usize = 100;
/// Of documents that clients have yet to read, besides the newest.
const MAX_UNREAD_BYTES: usize = 64 << 20;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// For building a document, and again for sending a reply.
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// After an error such as a lack of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct Response {
    pub status: StatusCode,
    pub content_type: &'static str,
    /// What the Content-Security-Policy allows. All else is forbidden.
    pub allows: Cow<'static, str>,
    pub body: Bytes,
}

impl Response {
    pub fn ok(content_type: &'static str, body: impl Into<Bytes>) -> Self {
        Self { status: StatusCode::OK, content_type, allows: "".into(), body: body.into() }
    }

    pub fn text(status: StatusCode, line: &str) -> Self {
        Self { status, ..Self::ok("text/plain; charset=utf-8", format!("{line}\n")) }
    }

    fn headers(&self) -> [(&'static str, String); 7] {
        let policy = "default-src 'none'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
        [
            ("Content-Type", self.content_type.into()),
            ("Content-Length", self.body.len().to_string()),
            ("Allow", "GET, HEAD".into()),
            ("Content-Security-Policy", format!("{policy}{}", self.allows)),
            ("X-Content-Type-Options", "nosniff".into()),
            ("Cache-Control", "no-store".into()),
            ("Connection", "close".into()),
        ]
    }
}

/// A reply that takes long, and so is built on another thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Document {
    Metrics,
    Tables,
}

pub enum Route {
    Ready(Response),
    Build(Document),
}

/// The requests that wait for a document, the oldest first. Each open connection has at most one.
#[derive(Default)]
pub struct BuildQueue {
    waiting: Mutex<Vec<(Document, oneshot::Sender<Response>)>>,
    has_work: Condvar,
}

impl BuildQueue {
    fn push(&self, document: Document) -> oneshot::Receiver<Response> {
        let ((sender, receiver), mut waiting) = (oneshot::channel(), self.waiting.lock().unwrap());
        waiting.retain(|(_, sender)| !sender.is_closed());
        waiting.push((document, sender));
        self.has_work.notify_one();
        receiver
    }

    /// Waits for a request, and gives one document to all that are then waiting for the same.
    pub fn serve_next(&self, build: impl FnOnce(Document) -> Response) {
        let mut waiting = self.has_work.wait_while(self.waiting.lock().unwrap(), |it| it.is_empty()).unwrap();
        let document = waiting[0].0;
        let served: Vec<_> = waiting.extract_if(.., |(wanted, _)| *wanted == document).collect();
        drop(waiting);
        let response = build(document);
        served.into_iter().for_each(|(_, sender)| drop(sender.send(response.clone())));
    }
}

/// Returns the main function of the server's thread. `socket` is non-blocking, and listens.
pub fn server(
    socket: impl AsFd,
    queue: Arc<BuildQueue>,
    route: impl Fn(&str) -> Route + Send + 'static,
) -> io::Result<impl FnOnce() + Send> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build()?;
    let listener = {
        let _context = runtime.enter();
        TcpListener::from_std(socket.as_fd().try_clone_to_owned()?.into())?
    };
    Ok(move || {
        let server = Rc::new(Server { route: Box::new(route), queue, connections: RefCell::default() });
        LocalSet::new().block_on(&runtime, server.accept(listener))
    })
}

struct Server {
    route: Box<dyn Fn(&str) -> Route>,
    queue: Arc<BuildQueue>,
    /// The oldest first.
    connections: RefCell<Vec<(Rc<Connection>, JoinHandle<()>)>>,
}

struct Connection {
    /// It only moves later.
    deadline: Cell<Instant>,
    /// From the end of its request until its reply is sent.
    is_owed_reply: Cell<bool>,
    /// The document that is being sent to it.
    document: RefCell<Bytes>,
}

impl Server {
    async fn accept(self: Rc<Self>, listener: TcpListener) {
        let most = (crate::io::machine::descriptor_limit() / 32).clamp(2, MAX_CONNECTIONS);
        loop {
            let socket = match listener.accept().await {
                Ok((socket, _)) => socket,
                Err(error) => {
                    tracing::warn!(target: "spool::repeated", "cannot accept a connection for metrics: {error}");
                    sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            };
            self.make_room(most);
            let deadline = Cell::new(Instant::now() + REQUEST_TIMEOUT);
            let connection =
                Rc::new(Connection { deadline, is_owed_reply: false.into(), document: RefCell::default() });
            let task = task::spawn_local(self.clone().serve(socket, connection.clone()));
            self.connections.borrow_mut().push((connection, task));
            // Lets each connection run several times before it can be the oldest.
            task::yield_now().await;
        }
    }

    /// Closes the oldest connection of the larger group: those that are owed a reply, or those that are not. So
    /// neither silent clients nor slow readers can push out the others.
    fn make_room(&self, most: usize) {
        let mut connections = self.connections.borrow_mut();
        connections.retain(|(_, task)| !task.is_finished());
        if connections.len() >= most {
            let most_are_owed =
                2 * connections.iter().filter(|(it, _)| it.is_owed_reply.get()).count() > most;
            let oldest = connections.iter().position(|(it, _)| it.is_owed_reply.get() == most_are_owed);
            tracing::debug!("closing a connection for metrics, since there are {most}");
            connections.remove(oldest.unwrap_or(0)).1.abort();
        }
    }

    /// Closes the oldest readers of documents other than `newest`, as far as those exceed [`MAX_UNREAD_BYTES`].
    fn limit_unread(&self, newest: &Bytes) {
        let (mut counted, mut unread) = (vec![newest.as_ptr()], 0);
        for (connection, task) in self.connections.borrow().iter().rev() {
            let mut document = connection.document.borrow_mut();
            if counted.contains(&document.as_ptr()) {
                continue;
            }
            if unread + document.len() > MAX_UNREAD_BYTES {
                *document = Bytes::new();
                task.abort();
            } else {
                counted.push(document.as_ptr());
                unread += document.len();
            }
        }
    }

    async fn serve(self: Rc<Self>, mut socket: TcpStream, connection: Rc<Connection>) {
        let exchange = http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            // Otherwise hyper would copy each document for each connection.
            .writev(true)
            .title_case_headers(true)
            .auto_date_header(false)
            .max_headers(MAX_HEADERS)
            .max_header_size(MAX_REQUEST_BYTES)
            .serve_connection(
                TokioIo::new(Transport { socket: &mut socket, connection: &connection }),
                hyper::service::service_fn(|request| self.respond(request, &connection)),
            );
        let expiry = async {
            while Instant::now() < connection.deadline.get() {
                sleep_until(connection.deadline.get()).await;
            }
            None
        };
        let outcome = async { Some(exchange.await) }.or(expiry).await;
        connection.document.take();
        connection.is_owed_reply.set(false);
        if let Some(outcome) = outcome {
            let _ = timeout(CLOSE_TIMEOUT, close(socket, outcome.err().filter(hyper::Error::is_parse))).await;
        }
    }

    async fn respond(
        &self,
        request: Request<Incoming>,
        connection: &Connection,
    ) -> hyper::http::Result<hyper::Response<Full<Bytes>>> {
        connection.is_owed_reply.set(true);
        connection.deadline.set(Instant::now() + REPLY_TIMEOUT);
        let route = match *request.method() {
            Method::GET | Method::HEAD => (self.route)(request.uri().path()),
            _ => Route::Ready(Response::text(
                StatusCode::METHOD_NOT_ALLOWED,
                "All here is read-only: use GET.",
            )),
        };
        let response = match route {
            Route::Ready(response) => response,
            Route::Build(document) => {
                let response = self.queue.push(document).await.expect("the builder answers every request");
                connection.deadline.set(Instant::now() + REPLY_TIMEOUT);
                connection.document.replace(response.body.clone());
                self.limit_unread(&response.body);
                response
            }
        };
        let (head, headers) = (hyper::Response::builder().status(response.status), response.headers());
        headers
            .into_iter()
            .fold(head, |head, (name, value)| head.header(name, value))
            .body(response.body.into())
    }
}

/// Answers a `malformed` request, and waits for the client to close. Closing with unread bytes would reset the
/// connection, and could cost the client its reply.
async fn close(socket: TcpStream, malformed: Option<hyper::Error>) -> io::Result<()> {
    if let Some(error) = malformed {
        tracing::debug!("refused a request for metrics: {error}");
        let response = if error.is_parse_too_large() {
            let limits = "A request may have 16 KiB, and 100 headers.";
            Response::text(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, limits)
        } else {
            Response::text(StatusCode::BAD_REQUEST, &format!("This port speaks plain HTTP/1: {error}."))
        };
        let headers = response.headers().map(|(name, value)| format!("{name}: {value}\r\n")).concat();
        let head = format!("HTTP/1.1 {}\r\n{headers}\r\n", response.status);
        socket.writable().await?;
        socket.try_write(&[head.as_bytes(), &response.body].concat())?;
    }
    rustix::net::shutdown(&socket, rustix::net::Shutdown::Write)?;
    loop {
        task::coop::consume_budget().await;
        socket.readable().await?;
        match socket.try_read(&mut [0; 4096]) {
            Ok(0) => return Ok(()),
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            _ => {}
        }
    }
}

/// The socket as hyper sees it. It drops hyper's own reply to a malformed request, which gives no reason, and leaves
/// the shutdown to [`close`].
struct Transport<'a> {
    socket: &'a mut TcpStream,
    connection: &'a Connection,
}

impl AsyncRead for Transport<'_> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, into: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(cx, into)
    }
}

impl AsyncWrite for Transport<'_> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if !self.connection.is_owed_reply.get() {
            return Poll::Ready(Ok(bytes.len()));
        }
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
