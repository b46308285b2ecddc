//! `spool tune`.

use super::serve::ServeArgs;
use crate::config::Settings;
use crate::tools::console::{Error, Result, warn};
use crate::tools::tune;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Report what would slow or stop a broker with these settings, with the reason and the remedy
    Check {
        #[command(flatten)]
        settings: ServeArgs,
        #[command(flatten)]
        options: tune::CheckOptions,
    },
    /// Show the changes to /proc and /sys that mend the warnings, ask, record the old values, and make them
    Apply {
        #[command(flatten)]
        settings: ServeArgs,
        #[command(flatten)]
        options: tune::ApplyOptions,
    },
    /// Restore the values from before the first apply
    Revert(tune::RevertOptions),
}

pub fn run(command: &Command) -> Result {
    match command {
        Command::Check { settings, options } => tune::check(options, &load(settings)?),
        Command::Apply { settings, options } => tune::apply(options, &load(settings)?),
        Command::Revert(options) => tune::revert(options),
    }
}

fn load(args: &ServeArgs) -> Result<Settings> {
    let (settings, warnings) = args.load().map_err(|error| Error::Failed(error.to_string()))?;
    warnings.iter().for_each(|warning| warn(warning));
    Ok(settings)
}
