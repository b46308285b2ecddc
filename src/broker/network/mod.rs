//! Listeners, connections and admission. `api/` has a file for each family of requests.
//!
//! On one connection only Produce requests overlap: any other waits for those before it and holds
//! back those after it. Replies leave in request order.

mod acceptor;
pub(super) mod affinity;
pub(super) mod budget;
mod census;
mod connection;
mod connection_rates;
pub(super) mod context;
mod core_loop;
mod door;
pub(super) mod inbound;
mod linger;
mod reauth;
mod spin;
mod visitor;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use arc_swap::ArcSwap;
use uuid::Uuid;

pub use acceptor::{Acceptor, Endpoint, bind, listen};
pub use context::{Answerer, ControllerRequest};
pub use core_loop::CoreLoop;
pub use door::{Door, Host};

use crate::broker::catalog::Catalog;
use crate::broker::shard::Shared;
use crate::io::channel::Sender;

/// What every core needs in order to serve.
#[derive(Clone)]
pub struct Broker {
    pub shared: Shared,
    /// New at each start of the process.
    pub incarnation: Uuid,
    pub producer_ids_made: Arc<AtomicU64>,
    /// For each listener.
    pub endpoints: Arc<[Endpoint]>,
    pub catalog: Arc<ArcSwap<Catalog>>,
    /// Each connection has at most one request in it.
    pub controller: Sender<ControllerRequest>,
    /// Whether some core has the one request that may exceed the memory budget.
    pub overdraft: Arc<AtomicBool>,
    pub meters: crate::broker::api::SharedMeters,
}
