//! `spool log import`, on directories that Apache Kafka has just written. It needs what `scripts/kafka.sh` needs:
//!
//!     cargo test --test migration -- --ignored one_broker
//!     cargo test --test migration -- --ignored stops
//!     cargo test --test migration -- --ignored three_brokers

mod access;
mod command;
mod group_settings;
#[path = "../differential/kafka.rs"]
mod kafka;
mod mishaps;
mod one_broker;
mod stops;
#[allow(dead_code, unused_imports)]
#[path = "../broker/support/mod.rs"]
mod support;
mod three_brokers;
mod view;
mod workload;
