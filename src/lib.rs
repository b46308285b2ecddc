//! spool is a thread-per-core, io_uring message broker that speaks the Apache Kafka protocol.
//!
//! The product is the `spool` binary, and [`run`] is the library's whole interface.
//! `docs/architecture.md` describes the modules.

#![deny(unsafe_code)]
// The fuzzers' build leaves out all that they cannot reach.
#![cfg_attr(fuzzing, allow(unused))]

mod broker;
mod client;
mod cluster;
mod config;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod io;
mod metrics;
mod node;
mod protocol;
mod security;
#[cfg(test)]
mod simulation;
mod storage;
mod tools;

#[cfg(not(fuzzing))]
pub use tools::cli::run;
