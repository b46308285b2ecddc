//! Small files of spool's own: a four-byte kind, a format version, the contents, and a CRC-32C of
//! all that precedes it. Numbers are big-endian.

use std::io::{Read, Write};
use std::path::Path;

use super::error::{Context, LogError, optional};
use super::files;
use crate::io::fs::{self, File, OpenOptionsExt};
use crate::protocol::wire::{Malformed, Reader, Writer};

/// No file of this sort comes near it.
const MAX_FILE_BYTES: u64 = 256 << 20;

pub struct Format {
    pub kind: [u8; 4],
    pub version: u16,
}

impl Format {
    /// For writing a file that an earlier release must be able to read.
    pub const fn at_version(&self, version: u16) -> Self {
        Self { kind: self.kind, version }
    }

    /// The version of a file that has been read before.
    pub fn version_of(&self, path: &Path) -> Result<u16, LogError> {
        let mut start = [0; 6];
        File::open(path).and_then(|mut file| file.read_exact(&mut start)).doing("read", path)?;
        Ok(u16::from_be_bytes([start[4], start[5]]))
    }

    pub fn encode(&self, contents: impl FnOnce(&mut Writer)) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.encode_into(&mut bytes, contents);
        bytes
    }

    /// The same, after what `bytes` has already.
    pub fn encode_into(&self, bytes: &mut Vec<u8>, contents: impl FnOnce(&mut Writer)) {
        let start = bytes.len();
        bytes.extend(self.kind.into_iter().chain(self.version.to_be_bytes()));
        contents(&mut Writer::new(bytes, false));
        bytes.extend(crc32c::crc32c(&bytes[start..]).to_be_bytes());
    }

    /// Checks what `encode` made, and returns a reader of the contents.
    pub fn decode<'a>(&self, bytes: &'a [u8], path: &Path) -> Result<Reader<'a>, LogError> {
        let intact =
            bytes.split_last_chunk().filter(|(covered, crc)| crc32c::crc32c(covered).to_be_bytes() == **crc);
        let (covered, _) = intact.ok_or_else(|| LogError::damaged(path, 0, "its checksum does not match"))?;
        let of_kind = covered.strip_prefix(&self.kind).and_then(<[u8]>::split_first_chunk);
        let (version, contents) =
            of_kind.ok_or_else(|| LogError::damaged(path, 0, "it is another kind of file"))?;
        match u16::from_be_bytes(*version) {
            version if version > self.version => Err(LogError::Newer { path: path.into(), version }),
            _ => Ok(Reader::new(contents, false)),
        }
    }

    /// `None` if there is no such file.
    pub fn read<T>(
        &self,
        path: &Path,
        contents: impl FnOnce(&mut Reader) -> Result<T, Malformed>,
    ) -> Result<Option<T>, LogError> {
        let Some(bytes) = read(path)? else { return Ok(None) };
        contents(&mut self.decode(&bytes, path)?).map(Some).map_err(|error| LogError::damaged(path, 0, error))
    }
}

/// `None` if there is no such file.
pub fn read(path: &Path) -> Result<Option<Vec<u8>>, LogError> {
    let Some(file) = optional(File::open(path).doing("open", path))? else { return Ok(None) };
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES).read_to_end(&mut bytes).doing("read", path)?;
    Ok(Some(bytes))
}

/// Puts `bytes` at `path` so that a power cut leaves the old contents or the new.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<(), LogError> {
    let sync_dir = files::open_to_sync(path.parent().unwrap_or(path))?;
    put(path, bytes)?;
    sync_dir()
}

/// As [`replace`], but a power cut may undo it until the directory has been synced.
pub fn put(path: &Path, bytes: &[u8]) -> Result<(), LogError> {
    let draft = path.with_added_extension("draft");
    // The metadata log has SCRAM credentials.
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft);
    // Part of a draft would keep the room that it took.
    let written = file.and_then(|mut file| file.write_all(bytes).inspect_err(|_| drop(file.set_len(0))));
    written.doing("write", &draft)?;
    files::sync(&draft)?;
    fs::rename(&draft, path).doing("replace", path)
}
