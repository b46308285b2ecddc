//! Runs `spool bench` and `spool compare` as a user does, with tiny loads.

mod answers;
mod clients;
mod faults;
mod files;
mod loads;
#[allow(dead_code, unused_imports)]
#[path = "../broker/support/mod.rs"]
mod processes;
mod proxy;
mod reports;
mod support;
