//! Whole clusters of production nodes on simulated machines, under seeded faults.
//!
//! | Module | Has |
//! |---|---|
//! | `io` | The machines: threads, a network, disks and clocks |
//! | `plan` | What a seed picks |
//! | `clients` | The loads, as encoded Kafka requests |
//! | `faults` | What goes wrong, and what the `operator` does |
//! | `history` | All that the clients were told, and what the `audit` finds in every replica at the end |
//! | `checks` | The rules |
//! | `storage` | Tests of storage alone, with a power cut at each of its steps |

mod audit;
mod checks;
mod clients;
mod faults;
mod history;
mod host;
pub mod io;
mod operator;
mod plan;
mod seeds;
mod storage;
mod world;

use std::env;

use tracing::Level;

use seeds::{Summary, run_seed};

/// They aim at every kind of fault at least twice.
const USUAL_SEEDS: std::ops::Range<u64> = 0..112;

/// What the clients must have met in the usual seeds, besides every fault and every load.
const EVENTS: [&str; 10] = [
    "group deleted",
    "read from a follower",
    "records deleted",
    "second batch refused before the first",
    "topic deleted",
    "transaction abandoned",
    "transaction aborted",
    "transaction fenced",
    "transaction of KIP-890",
    "transaction of the older protocol",
];

/// `SPOOL_SEEDS=from..to` picks other seeds, and `SPOOL_FIRST_FAILURE` ends at the first that fails. `SPOOL_TRACE`
/// prints the log of the first seed, with the value `debug` in more detail.
#[test]
fn holds() {
    let chosen = env::var("SPOOL_SEEDS").ok().map(|text| {
        let range = text.split_once("..").and_then(|(from, to)| Some(from.parse().ok()?..to.parse().ok()?));
        range.expect("SPOOL_SEEDS is from..to")
    });
    let seeds = chosen.clone().unwrap_or(USUAL_SEEDS);
    if let Ok(detail) = env::var("SPOOL_TRACE") {
        let outcome = run_seed(seeds.start, if detail == "debug" { Level::DEBUG } else { Level::INFO });
        outcome.log.iter().for_each(|line| println!("{line}"));
        return assert_eq!(outcome.result.err(), None, "seed {}", seeds.start);
    }
    let summary = Summary::of(seeds, env::var_os("SPOOL_FIRST_FAILURE").is_some());
    println!("{summary}");
    assert!(summary.failures.is_empty(), "these seeds fail: {:?}", summary.failures.keys());
    if chosen.is_none() {
        let kinds = faults::all().map(|fault| fault.name).chain(clients::Load::ALL.map(clients::Load::name));
        let missing = Vec::from_iter(kinds.chain(EVENTS).filter(|kind| !summary.coverage.contains_key(kind)));
        assert!(missing.is_empty(), "these have not occurred: {missing:?}");
    }
}
