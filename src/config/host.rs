//! What settings are read from, besides their own file: variables, and the files that settings name.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

/// The machine, as far as settings look at it.
pub trait Host {
    fn variables(&self) -> Vec<(OsString, OsString)>;
    fn read(&self, path: &Path) -> io::Result<Vec<u8>>;
    /// With every link followed. An error if nothing is there.
    fn real_path(&self, path: &Path) -> io::Result<PathBuf>;
}

/// UTF-8, or UTF-16 after a byte order mark. What does not decode becomes U+FFFD, which does no harm in a comment.
pub(super) fn decode(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.into_owned()
}

pub(super) const NOT_UTF8: &str = "this is not UTF-8; save the file as UTF-8";

impl dyn Host + '_ {
    pub(super) fn variable(&self, name: &str) -> Option<OsString> {
        self.variables().into_iter().find(|(key, _)| key == name).map(|(_, value)| value)
    }

    pub(super) fn read_bytes(&self, path: &Path) -> Result<Vec<u8>, String> {
        self.read(path).map_err(|error| format!("cannot read {path:?}: {error}"))
    }

    /// A file that holds one value. The line break that editors and `echo` add is no part of it.
    pub(super) fn read_value(&self, path: &Path) -> Result<String, String> {
        match decode(&self.read_bytes(path)?) {
            text if text.contains(['\u{fffd}', '\0']) => Err(format!("{path:?}: {NOT_UTF8}")),
            text => Ok(text.trim_end_matches(['\n', '\r']).to_owned()),
        }
    }
}

/// Each variable is `NAME=value`, and each file a path with its contents.
#[cfg(any(test, fuzzing))]
#[derive(Default)]
pub(super) struct FakeHost<'a> {
    pub variables: &'a [&'a str],
    pub files: &'a [(&'a str, &'a str)],
}

#[cfg(any(test, fuzzing))]
impl Host for FakeHost<'_> {
    fn variables(&self) -> Vec<(OsString, OsString)> {
        let pairs = self.variables.iter().filter_map(|line| line.split_once('='));
        pairs.map(|(name, value)| (name.into(), value.into())).collect()
    }

    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        let file = self.files.iter().find(|(name, _)| Path::new(name) == path);
        file.map(|(_, text)| text.as_bytes().to_vec()).ok_or(io::ErrorKind::NotFound.into())
    }

    fn real_path(&self, path: &Path) -> io::Result<PathBuf> {
        let exists = self.files.iter().any(|(name, _)| Path::new(name).starts_with(path));
        exists.then(|| path.to_owned()).ok_or(io::ErrorKind::NotFound.into())
    }
}
