//! Compresses records for storage, in the framings that Java reads, as a stream and up to a limit.

use std::io::{self, Read, Write};

use super::compression::{Codec, XERIAL_MAGIC};
use crate::config::Compression;

/// Records up to this size are measured first, so that zstd sizes its tables for them.
const MEASURED_BYTES: u64 = 256 << 10;
/// Beyond level 19, zstd would take hundreds of megabytes for a stream of unknown length.
const ZSTD_WINDOW_LOG: u32 = 21;
const XERIAL_BLOCK_BYTES: u64 = 32 << 10;

/// The codec that a topic stores and its level, unless the topic takes what it is sent.
pub fn target(compression: Compression) -> Option<(Codec, Option<i32>)> {
    match compression {
        Compression::Producer => None,
        Compression::Uncompressed => Some((Codec::None, None)),
        Compression::Gzip { level } => Some((Codec::Gzip, Some(level))),
        Compression::Snappy => Some((Codec::Snappy, None)),
        Compression::Lz4 => Some((Codec::Lz4, None)),
        Compression::Zstd { level } => Some((Codec::Zstd, Some(level))),
    }
}

/// Roughly what compressing `len` bytes costs, in bytes that could be decompressed in the same time.
pub fn cost(codec: Codec, level: Option<i32>, len: usize) -> usize {
    let (setup, per_byte) = match (codec, level) {
        (Codec::None, _) => (0, 1),
        (Codec::Snappy | Codec::Lz4, _) => (16 << 10, 4),
        (Codec::Zstd, None | Some(..=3)) => (64 << 10, 16),
        (Codec::Gzip, _) | (Codec::Zstd, Some(..=9)) => (128 << 10, 128),
        (Codec::Zstd, _) => (256 << 10, 2048),
    };
    len.saturating_mul(per_byte).saturating_add(setup)
}

/// Appends `plain` to `out`, compressed. Fails with `FileTooLarge` before `out` passes `limit` bytes.
pub fn pack(
    codec: Codec,
    level: Option<i32>,
    mut plain: impl Read,
    out: &mut Vec<u8>,
    limit: usize,
) -> io::Result<()> {
    let mut out = Limited { out, limit };
    match codec {
        Codec::None => io::copy(&mut plain, &mut out).map(drop),
        Codec::Gzip => {
            let level = level.and_then(|level| u32::try_from(level).ok()).map(flate2::Compression::new);
            let mut encoder = flate2::write::GzEncoder::new(out, level.unwrap_or_default());
            io::copy(&mut plain, &mut encoder)?;
            encoder.finish().map(drop)
        }
        Codec::Snappy => pack_xerial(plain, out),
        Codec::Lz4 => {
            let blocks = lz4_flex::frame::FrameInfo::new().block_size(lz4_flex::frame::BlockSize::Max64KB);
            let mut encoder = lz4_flex::frame::FrameEncoder::with_frame_info(blocks, out);
            io::copy(&mut plain, &mut encoder)?;
            Ok(encoder.finish().map(drop)?)
        }
        Codec::Zstd => {
            let mut head = Vec::new();
            let len = plain.by_ref().take(MEASURED_BYTES).read_to_end(&mut head)? as u64;
            let mut encoder = zstd::stream::write::Encoder::new(out, level.unwrap_or(3))?;
            encoder.window_log(ZSTD_WINDOW_LOG)?;
            encoder.set_pledged_src_size((len < MEASURED_BYTES).then_some(len))?;
            io::copy(&mut head.chain(plain), &mut encoder)?;
            encoder.finish().map(drop)
        }
    }
}

fn pack_xerial(mut plain: impl Read, mut out: Limited) -> io::Result<()> {
    out.write_all(XERIAL_MAGIC)?;
    out.write_all(&[0, 0, 0, 1, 0, 0, 0, 1])?;
    let (mut encoder, mut block) = (snap::raw::Encoder::new(), Vec::new());
    while plain.by_ref().take(XERIAL_BLOCK_BYTES).read_to_end(&mut block)? > 0 {
        let packed = encoder.compress_vec(&block)?;
        out.write_all(&(packed.len() as u32).to_be_bytes())?;
        out.write_all(&packed)?;
        block.clear();
    }
    Ok(())
}

struct Limited<'a> {
    out: &'a mut Vec<u8>,
    limit: usize,
}

impl Write for Limited<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.out.len() + bytes.len() > self.limit {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.out.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::compression::decompress;

    #[test]
    fn each_codec_round_trips_and_stops_at_the_limit() {
        for data in [b"spool".to_vec(), b"spool ".repeat(60_000)] {
            for codec in (0..5).filter_map(Codec::from_id) {
                let (mut packed, mut out) = (Vec::new(), Vec::new());
                pack(codec, None, &data[..], &mut packed, usize::MAX).unwrap();
                decompress(codec, &packed, &mut out, data.len()).unwrap();
                assert!(out == data, "{codec:?}");
                let refused = pack(codec, None, &data[..], &mut Vec::new(), packed.len() - 1);
                assert_eq!(refused.unwrap_err().kind(), io::ErrorKind::FileTooLarge, "{codec:?}");
            }
        }
    }
}
