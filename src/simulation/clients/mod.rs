//! Kafka clients, which reach the nodes only by encoded requests over simulated sockets. They note in the history
//! what they ask and what they are told.

mod admin;
mod client;
mod connection;
mod consumer;
mod groups;
mod loads;
mod producer;
mod topics;
mod transactions;

pub use client::{Client, Coordinator, Placement};
pub use groups::READING_GROUP;
pub use loads::{Clients, Load, write_once};
pub use producer::Producer;
pub use transactions::TransactionalProducer;
