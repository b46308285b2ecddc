//! Listeners, connections, and the event loop that serves them on each shard.
//!
//! On one connection only Produce requests overlap: any other waits for those before it and holds
//! back those after it. Replies leave in request order.

mod acceptor;
mod connection;
mod connection_quotas;
mod connection_rates;
mod event_loop;
mod graceful_close;
mod handshake;
mod inbound;
mod listeners;
mod reauth;
mod spin;

pub use acceptor::{AcceptHandler, Acceptor};
pub use event_loop::EventLoop;
pub use listeners::{Listeners, bind, listen, open_socket};
