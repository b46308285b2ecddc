//! spool is a thread-per-core, io_uring message broker that speaks the Apache Kafka protocol.
//!
//! The product is the `spool` binary, and [`run`] is the library's whole interface.
//! `docs/architecture.md` describes the modules.

#![deny(unsafe_code)]

mod bench;
mod cli;
mod client;
mod cluster;
mod config;
mod console;
mod controller;
mod group;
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

pub use cli::run;
