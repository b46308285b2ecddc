//! The commands of the `spool` binary.

mod bench;
pub mod cli;
mod console;
mod import;
mod serve;
mod table;
mod terminal;
mod tune;
