//! What runs on a shard: connections, request handlers, replicas and coordinators.

pub mod api;
pub mod coordinator;
pub mod network;
pub mod replica;
pub mod shard;
