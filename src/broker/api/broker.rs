//! What the request handlers of all shards share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use arc_swap::ArcSwap;
use uuid::Uuid;

use super::SharedMeters;
use crate::broker::catalog::Catalog;
use crate::broker::shard::Shared;
use crate::cluster::membership;
use crate::cluster::metadata::Address;
use crate::io::channel::Sender;
use crate::io::net::SocketAddr;
use crate::protocol::ApiError;

/// What every core needs in order to serve.
#[derive(Clone)]
pub struct BrokerHandle {
    pub shared: Shared,
    /// New at each start of the process.
    pub incarnation: Uuid,
    pub producer_ids_made: Arc<AtomicU64>,
    /// For each listener.
    pub endpoints: Arc<[Endpoint]>,
    pub catalog: Arc<ArcSwap<Catalog>>,
    /// Each connection has at most one request in it.
    pub controller: Sender<ControllerRequest>,
    /// Each shard's part of the memory budget.
    pub memory_share: usize,
    /// Whether some core has the one request that may exceed the memory budget.
    pub overdraft: Arc<AtomicBool>,
    pub meters: SharedMeters,
}

/// A bound listener, and the address that its clients are told.
#[derive(Clone)]
pub struct Endpoint {
    pub name: String,
    pub bound: SocketAddr,
    pub host: String,
    pub port: u16,
}

impl Endpoint {
    pub fn address(&self) -> Address {
        Address { listener: self.name.clone(), host: self.host.clone(), port: self.port }
    }
}

/// A request for the active controller, which the control thread passes on.
pub struct ControllerRequest {
    pub request: membership::Request,
    pub answer: Answerer,
}

/// Is called once the catalog has what the request changed.
pub type Answerer = Box<dyn FnOnce(Result<membership::Reply, ApiError>) + Send>;
