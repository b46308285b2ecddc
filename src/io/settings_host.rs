//! The variables and files from which settings are read.

use std::ffi::OsString;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::config::Host;

/// No file of settings or secrets comes near this, so a larger one is some other file.
const MAX_FILE_BYTES: u64 = 4 << 20;

pub struct ThisHost;

impl Host for ThisHost {
    fn variables(&self) -> Vec<(OsString, OsString)> {
        std::env::vars_os().collect()
    }

    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64
            > MAX_FILE_BYTES
        {
            return Err(io::Error::other("it is over 4 MiB, so it is no settings file"));
        }
        Ok(bytes)
    }

    fn real_path(&self, path: &Path) -> io::Result<PathBuf> {
        path.canonicalize()
    }
}
