//! An append-only file of checksummed frames, each synced before the next is written.
//!
//! A frame is its size and then a [`Format`] envelope. Because of the syncs only the last frame can
//! be torn: a bad frame with a good one anywhere after it is damage.

use std::io::Read;
use std::path::{Path, PathBuf};

use super::error::{Context, LogError};
use super::files;
use super::stored::{self, Format};
use crate::io::fs::{File, FileExt};

const FORMAT: Format = Format { kind: *b"SPFR", version: 1 };
const SIZE_LEN: usize = 4;

pub struct FrameFile {
    file: File,
    path: PathBuf,
    size: u64,
}

impl FrameFile {
    /// Shows each frame to `visit`, in order, and truncates a torn tail.
    pub fn open(path: &Path, visit: impl FnMut(&[u8]) -> Result<(), String>) -> Result<Self, LogError> {
        files::evict_clean_pages(path);
        let mut file = files::open_for_writing(path)?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).doing("read", path)?;
        let position = walk(&bytes, path, visit)?;
        if position < bytes.len() {
            tracing::warn!(
                "truncated a torn tail of {} bytes from {} at position {position}",
                bytes.len() - position,
                path.display()
            );
            file.set_len(position as u64).doing("truncate", path)?;
        }
        // A frame that a killed process wrote may not be on the disk yet, nor the name that it gave the file.
        file.sync_data().doing("sync", path)?;
        path.parent().map_or(Ok(()), files::sync)?;
        Ok(Self { file, path: path.into(), size: position as u64 })
    }

    /// Returns once the frame is on the disk.
    pub fn append(&mut self, contents: &[u8]) -> Result<(), LogError> {
        let frame = frame_of(contents);
        if let Err(error) = self.file.write_all_at(&frame, self.size) {
            // If this fails too, the next frame overwrites the remains, or the next start truncates them.
            let _ = self.file.set_len(self.size);
            return Err(error).doing("write", &self.path);
        }
        self.file.sync_data().doing("sync", &self.path)?;
        self.size += frame.len() as u64;
        Ok(())
    }

    /// Puts these frames in the place of all others, so that a power cut leaves the old or the new.
    pub fn replace(&mut self, contents: &[Vec<u8>]) -> Result<(), LogError> {
        let bytes: Vec<_> = contents.iter().flat_map(|contents| frame_of(contents)).collect();
        stored::replace(&self.path, &bytes)?;
        (self.file, self.size) = (files::open_for_writing(&self.path)?, bytes.len() as u64);
        Ok(())
    }
}

fn frame_of(contents: &[u8]) -> Vec<u8> {
    let envelope = FORMAT.encode(|writer| writer.raw(contents));
    [&(envelope.len() as u32).to_be_bytes()[..], &envelope].concat()
}

/// Shows each frame to `visit`, and returns where the good ones end. What follows is a torn tail.
pub(super) fn walk(
    bytes: &[u8],
    path: &Path,
    mut visit: impl FnMut(&[u8]) -> Result<(), String>,
) -> Result<usize, LogError> {
    let mut position = 0;
    while let Some((contents, len)) = frame_at(&bytes[position..], path)? {
        visit(contents).map_err(|reason| LogError::damaged(path, position as u64, reason))?;
        position += len;
    }
    if (position + 1..bytes.len()).any(|later| !matches!(frame_at(&bytes[later..], path), Ok(None))) {
        return Err(LogError::damaged(
            path,
            position as u64,
            "a record fails its checksum; restore the file",
        ));
    }
    Ok(position)
}

/// The contents and the whole length of the frame that starts `bytes`, if a good one does.
fn frame_at<'a>(bytes: &'a [u8], path: &Path) -> Result<Option<(&'a [u8], usize)>, LogError> {
    let envelope =
        bytes.split_first_chunk().and_then(|(size, rest)| rest.get(..u32::from_be_bytes(*size) as usize));
    let Some(envelope) = envelope.filter(|envelope| envelope.starts_with(&FORMAT.kind)) else {
        return Ok(None);
    };
    match FORMAT.decode(envelope, path) {
        Ok(reader) => Ok(Some((reader.rest(), SIZE_LEN + envelope.len()))),
        Err(LogError::Damaged { .. }) => Ok(None),
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(path: &Path) -> Result<Vec<Vec<u8>>, LogError> {
        let mut frames = Vec::new();
        FrameFile::open(path, |frame| {
            frames.push(frame.to_vec());
            Ok(())
        })?;
        Ok(frames)
    }

    #[test]
    fn a_torn_last_frame_is_truncated_and_an_earlier_bad_one_is_damage() {
        let temporary = tempfile::NamedTempFile::new().unwrap();
        let path = temporary.path();
        let mut file = FrameFile::open(path, |_| Ok(())).unwrap();
        file.append(b"one").unwrap();
        file.append(b"two").unwrap();
        let whole = std::fs::read(path).unwrap();
        let first_len = whole.len() / 2;
        assert_eq!(read(path).unwrap(), [b"one", b"two"]);

        for len in first_len..whole.len() {
            std::fs::write(path, &whole[..len]).unwrap();
            assert_eq!(read(path).unwrap(), [b"one"]);
            assert_eq!(std::fs::read(path).unwrap(), whole[..first_len]);
        }
        for at in 0..first_len {
            let mut damaged = whole.clone();
            damaged[at] ^= 1;
            std::fs::write(path, &damaged).unwrap();
            assert!(matches!(read(path), Err(LogError::Damaged { position: 0, .. })));
            assert_eq!(std::fs::read(path).unwrap(), damaged);
        }
    }
}
