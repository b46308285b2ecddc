//! Runs `spool bench` and `spool compare` as a user does, with tiny loads.

mod faults;
mod loads;
mod proxy;
mod reports;
mod support;
