//! What runs on a shard: connections, request handlers, replicas and coordinators.

pub mod api;
pub mod catalog;
pub mod coordinator;
pub mod ids;
pub mod network;
mod peer;
pub mod replica;
pub mod reply;
pub mod shard;
