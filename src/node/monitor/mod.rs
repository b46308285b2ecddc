//! What `spool.metrics.listener` serves: metrics, health checks, and a page.
//!
//! One thread speaks HTTP, and answers what it can from counters. Another builds the documents that need the
//! shards' partitions and groups, so a slow scrape never delays a health check.

mod health;
mod http;
mod page;
mod scrape;
mod snapshot;

use std::sync::Arc;
use std::time::Duration;

pub use health::{Health, Phase, Watchdog};

use super::{NodeError, logger};
use crate::broker::network;
use crate::io::net::{self, SocketAddr};
use crate::io::{host, thread};
use http::{BuildQueue, Document, Response, Route, StatusCode};
use snapshot::Collector;

const BACKLOG: i32 = 1024;
/// After a document the builder rests this many times as long as it worked, so that however often it is asked,
/// it takes a fifth of a CPU.
const REST_PER_WORK: u32 = 4;
const LONGEST_REST: Duration = Duration::from_secs(2);

pub fn start((host, port): &(String, u16), health: Arc<Health>) -> Result<SocketAddr, NodeError> {
    let socket = network::open_socket(host, *port, None, None)
        .and_then(|socket| net::listen(&socket, BACKLOG).map(|()| socket))
        .map_err(|error| format!("cannot listen on {host}:{port}: {error}; change spool.metrics.listener"))?;
    let address = socket.local_addr()?;
    if !address.ip().is_loopback() {
        tracing::warn!(
            "spool.metrics.listener shows the names of topics, groups and clients to whoever reaches {address}; \
             keep it on a private network"
        );
    }
    let (queue, its_health, page) = (Arc::<BuildQueue>::default(), health.clone(), page::page());
    let server = http::server(socket, queue.clone(), move |path| route(path, &its_health, &page))?;
    super::spawn("metrics", move || build_documents(&queue, &health))?;
    super::spawn("http", move || {
        logger::never_block_this_thread();
        thread::make_thread_patient();
        server()
    })?;
    Ok(address)
}

fn route(path: &str, health: &Health, page: &Response) -> Route {
    let verdict = |outcome: Result<(), String>| match outcome {
        Ok(()) => Response::text(StatusCode::OK, "ok"),
        Err(why) => Response::text(StatusCode::SERVICE_UNAVAILABLE, &why),
    };
    Route::Ready(match path {
        "/metrics" => return Route::Build(Document::Metrics),
        "/tables.json" => return Route::Build(Document::Tables),
        "/healthz" => verdict(health.check()),
        "/readyz" => verdict(health.check_readiness()),
        "/live.json" => page::live(health),
        "/" => page.clone(),
        _ => Response::text(StatusCode::NOT_FOUND, "There are /, /metrics, /healthz and /readyz."),
    })
}

fn build_documents(queue: &BuildQueue, health: &Arc<Health>) {
    thread::make_thread_patient();
    let mut collector = Collector::new(health.clone());
    loop {
        let before = host::thread_cpu_time();
        queue.serve_next(|document| match document {
            Document::Metrics => scrape::render(health, &collector.collect()),
            Document::Tables => page::tables(&collector.collect()),
        });
        thread::sleep(LONGEST_REST.min((host::thread_cpu_time() - before) * REST_PER_WORK));
    }
}
