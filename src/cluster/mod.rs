//! The cluster's metadata, and how its nodes agree on it. Nothing here does I/O or reads a clock.

pub mod controller;
pub mod membership;
pub mod metadata;
pub mod raft;
