//! The console commands, run as a user runs them.
//!
//! Each test starts a broker of its own. With `SPOOL_TEST_BROKER=HOST:PORT`, those that need only the
//! protocol use that broker instead, which may be Apache Kafka. They leave their topics there.

mod access;
mod consume;
mod failover;
mod groups;
mod log;
mod losses;
mod moves;
mod nodes;
mod outages;
#[allow(dead_code, unused_imports)]
#[path = "../broker/support/mod.rs"]
mod processes;
mod produce;
mod settings;
mod status;
mod support;
mod topics;
mod usage;
mod voters;
