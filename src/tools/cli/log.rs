//! `spool log`.

use super::serve::ServeArgs;
use crate::tools::console::{self, Error};

#[derive(clap::Subcommand)]
pub enum Command {
    #[command(flatten)]
    Inspect(console::log::Command),
    /// Copy the data directories of a stopped Kafka into new ones for spool
    Import(console::import::Options),
}

pub fn run(command: &Command) -> console::Result {
    match command {
        Command::Inspect(command) => console::log::run(command),
        Command::Import(options) => {
            let settings = ServeArgs { file: options.config.clone(), overrides: options.overrides() }.load();
            let (settings, warnings) = settings.map_err(|error| Error::Failed(error.to_string()))?;
            // A file that is valid only with its overrides has no known log.dirs, so it does not count as Kafka's.
            let dirs_in_file = options.config.clone().map(|file| {
                let alone = ServeArgs { file: Some(file), overrides: Vec::new() }.load();
                alone.map_or(Vec::new(), |(settings, _)| settings.log_dirs)
            });
            console::import::run(options, &settings, &warnings, dirs_in_file)
        }
    }
}
