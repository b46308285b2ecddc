//! `spool serve`, and the arguments by which other commands take a broker's settings too.

use std::path::{Path, PathBuf};

use super::terminal::{self, warn};
use crate::config::{self, Host};
use crate::io::ThisHost;
use crate::node::{self, NodeError};

#[derive(clap::Args)]
pub struct ServeArgs {
    /// A Kafka properties file. Without one, the broker listens on 127.0.0.1:9092 and keeps its data in ./spool-data
    #[arg(value_name = "server.properties")]
    pub file: Option<PathBuf>,
    /// A setting that takes the place of the file's, and of a KAFKA_* variable's. May be repeated
    #[arg(long = "override", value_name = "key=value")]
    pub overrides: Vec<String>,
}

impl ServeArgs {
    /// The settings of the file, the environment and the flags, and the warnings about them.
    pub fn load(&self) -> Result<(config::Settings, Vec<String>), NodeError> {
        let file = self.file.as_deref().map(|path| read(path).map(|bytes| (path.to_string_lossy(), bytes)));
        let file = file.transpose()?;
        let file = file.as_ref().map(|(name, bytes)| (&**name, &bytes[..]));
        Ok(config::load_all(file, &ThisHost, &self.overrides)?)
    }

    /// The same for a command other than `serve`. It prints the warnings.
    pub fn load_and_warn(&self) -> terminal::Result<config::Settings> {
        let (settings, warnings) = self.load().map_err(|error| terminal::Error::Failed(error.to_string()))?;
        warnings.iter().for_each(|warning| warn(warning));
        Ok(settings)
    }
}

pub fn run(args: &ServeArgs) -> Result<(), NodeError> {
    let (settings, warnings) = args.load()?;
    node::logger::install(settings.logging);
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    if let names @ [_, ..] = &settings.variables()[..] {
        tracing::info!("settings from the environment: {}", names.join(", "));
    }
    node::serve(settings.clone()).map_err(|error| settings.hide_resolved(&error.to_string()).into())
}

fn read(path: &Path) -> Result<Vec<u8>, String> {
    match ThisHost.read(path) {
        Ok(bytes) => Ok(bytes),
        Err(error) if path.to_string_lossy().contains('=') => {
            Err(format!("cannot read {0}: {error}; for a setting, write --override {0}", path.display()))
        }
        Err(error) => Err(format!("cannot read the settings file {}: {error}", path.display())),
    }
}
