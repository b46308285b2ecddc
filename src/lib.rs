//! spool is a thread-per-core, io_uring message broker that speaks the Apache Kafka protocol.
//!
//! The product is the `spool` binary, and [`run`] is the library's whole interface.
//! `docs/architecture.md` describes the modules.

#![deny(unsafe_code)]

mod bench;
mod cli;
mod client;
mod config;
mod protocol;

pub use cli::run;
