//! spool is a thread-per-core, io_uring message broker that speaks the Apache Kafka protocol.
//!
//! The product is the `spool` binary, and [`run`] is the library's whole interface.
//! `docs/architecture.md` describes the modules.

#![deny(unsafe_code)]
// The fuzzers' build leaves out all that they cannot reach.
#![cfg_attr(fuzzing, allow(unused))]

mod bench;
mod cli;
mod client;
mod cluster;
mod config;
mod console;
mod controller;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod group;
mod import;
mod log;
mod metadata;
mod metrics;
mod node;
mod partition;
mod protocol;
mod quorum;
mod runtime;
mod security;
mod server;
mod shard;
#[cfg(test)]
mod simulation;
mod transaction;
mod tune;

#[cfg(not(fuzzing))]
pub use cli::run;
