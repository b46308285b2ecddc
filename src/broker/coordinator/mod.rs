//! Coordinators: state machines whose state is the replay of one partition of an internal topic.

pub mod group;
pub mod transaction;
