//! zstd: frames of the present format, whose matches stay inside a window that Java allows.
//!
//! Java decodes as a stream, and keeps only a window of what it has produced. Decoding in one call is faster, but
//! lets a match reach back any distance. The two agree on a frame that fits its window.

use std::io::{self, Read};

use zstd::stream::read::Decoder;
use zstd::zstd_safe::{self, FrameHeaderStatus};

use crate::protocol::compression;

/// The library's default limit for a stream, which Java leaves as it is.
const MAX_WINDOW_BYTES: u64 = 1 << 27;

struct Windows {
    /// The smallest window among the frames whose contents may exceed their window.
    least: usize,
    /// Some frame says that it is larger than its window.
    is_exceeded: bool,
}

fn check_frames(mut data: &[u8]) -> io::Result<Windows> {
    let mut windows = Windows { least: usize::MAX, is_exceeded: false };
    while !data.is_empty() {
        // This knows no format older than zstd 0.8, unlike the decoder.
        let Ok(FrameHeaderStatus::Complete(header)) = zstd_safe::get_frame_header(data) else {
            return Err(io::Error::other("it has bytes that are no zstd frame"));
        };
        if header.windowSize > MAX_WINDOW_BYTES {
            return Err(io::Error::other(
                "its zstd window is over 128 MiB, which Java's consumer cannot read; use a smaller one",
            ));
        }
        // A skippable frame has no window, and an unknown size is the largest number.
        if (1..header.frameContentSize).contains(&header.windowSize) {
            windows.least = windows.least.min(header.windowSize as usize);
            windows.is_exceeded |= header.frameContentSize != u64::MAX;
        }
        let len = zstd_safe::find_frame_compressed_size(data).ok();
        data =
            len.and_then(|len| data.get(len..)).ok_or_else(|| io::Error::other("a zstd frame is broken"))?;
    }
    Ok(windows)
}

/// Decompresses into the room that `out` has. False if it takes [`Frames`] to judge the data.
pub fn in_one_call(data: &[u8], out: &mut Vec<u8>) -> io::Result<bool> {
    let windows = check_frames(data)?;
    Ok(!windows.is_exceeded && compression::zstd_in_one_call(data, out) && out.len() <= windows.least)
}

pub struct Frames<'a> {
    decoder: Decoder<'static, &'a [u8]>,
    /// Given room for a whole frame, the library would decode it in one call.
    most_at_once: usize,
}

impl<'a> Frames<'a> {
    pub fn new(data: &'a [u8]) -> io::Result<Self> {
        Ok(Self { most_at_once: check_frames(data)?.least, decoder: Decoder::with_buffer(data)? })
    }
}

impl Read for Frames<'_> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let len = buf.len().min(self.most_at_once);
        self.decoder.read(&mut buf[..len])
    }
}
