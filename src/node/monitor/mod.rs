//! What `spool.metrics.listener` serves: metrics, health checks, and a page.
//!
//! One thread speaks HTTP, and answers what it can from counters. Another builds the documents that need the
//! shards' partitions and groups, so a slow scrape never delays a health check.

mod census;
mod health;
mod http;
mod page;
mod scrape;

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

pub use health::{Health, Phase, Shards, Watchdog};

use super::{NodeError, logger};
use crate::io::host;
use census::CensusTaker;
use http::{Response, Route, Server};

/// After a document the builder rests this many times as long as it worked, so that however often it is asked,
/// it takes a fifth of a CPU.
const REST_PER_WORK: u32 = 4;
const LONGEST_REST: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Document {
    Metrics,
    Tables,
}

pub fn start((host, port): &(String, u16), health: Arc<Health>) -> Result<SocketAddr, NodeError> {
    let host = if host.is_empty() { "0.0.0.0" } else { host };
    let listener = TcpListener::bind((host, *port))
        .map_err(|error| format!("cannot listen on {host}:{port}: {error}; change spool.metrics.listener"))?;
    let address = listener.local_addr()?;
    if !address.ip().is_loopback() {
        tracing::warn!(
            "spool.metrics.listener shows the names of topics, groups and clients to whoever reaches {address}; \
             keep it on a private network"
        );
    }
    let ((server, desk), mut taker) = (Server::new(listener)?, CensusTaker::new(health.clone()));
    let its_health = health.clone();
    super::spawn("census", move || {
        host::make_thread_patient();
        for document in desk.orders() {
            let (before, census) = (cpu_time(), taker.take());
            desk.deliver(match document {
                Document::Metrics => scrape::render(&its_health, &census),
                Document::Tables => page::tables(&census),
            });
            drop(census);
            std::thread::sleep(LONGEST_REST.min((cpu_time() - before) * REST_PER_WORK));
        }
    })?;
    super::spawn("http", move || {
        logger::never_block_this_thread();
        host::make_thread_patient();
        let page = page::page();
        server.run(|path| match path {
            "/metrics" => Route::Order(Document::Metrics),
            "/tables.json" => Route::Order(Document::Tables),
            "/healthz" => Route::Ready(verdict(health.check())),
            "/readyz" => Route::Ready(verdict(health.check_readiness())),
            "/live.json" => Route::Ready(page::live(&health)),
            "/" => Route::Ready(page.clone()),
            _ => {
                Route::Ready(Response::text("404 Not Found", "There are /, /metrics, /healthz and /readyz."))
            }
        })
    })?;
    Ok(address)
}

fn verdict(outcome: Result<(), String>) -> Response {
    match outcome {
        Ok(()) => Response::text(http::OK, "ok"),
        Err(why) => Response::text(http::UNAVAILABLE, &why),
    }
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
