//! Decompresses a batch that a producer has sent, and refuses what Java's consumer could not read.
//!
//! The libraries behind [`compression`] read more than Java's do. A batch that only they read would stop every
//! Java consumer at its offset. Batches in a log are still read by those, since older releases have stored some.

mod gzip;
mod lz4;
mod zstd;

use std::io::{self, Read};

use super::compression::{self, Codec, ExpandError};

/// As [`compression::decompress`].
pub fn decompress(codec: Codec, data: &[u8], out: &mut Vec<u8>, limit: usize) -> Result<(), ExpandError> {
    out.clear();
    if codec == Codec::Zstd && zstd::in_one_call(data, out)? && out.len() <= limit {
        return Ok(());
    }
    compression::read_all(stream(codec, data, limit)?, out, limit)
}

/// As [`compression::stream`].
pub fn stream<'a>(codec: Codec, data: &'a [u8], block_limit: usize) -> io::Result<Box<dyn Read + 'a>> {
    Ok(match codec {
        Codec::Gzip => Box::new(gzip::Members::new(data)),
        Codec::Lz4 => Box::new(lz4::Frame::new(data)?),
        Codec::Zstd => Box::new(zstd::Frames::new(data)?),
        // Java reads all the snappy that spool does.
        Codec::None | Codec::Snappy => compression::stream(codec, data, block_limit)?,
    })
}

/// What starting a decoder on `data` costs, in bytes that could be decompressed in the same time.
pub fn setup_cost(codec: Codec, data: &[u8]) -> usize {
    let cleared = if codec == Codec::Lz4 { lz4::declared_block_bytes(data).unwrap_or(0) } else { 0 };
    1024 + cleared / 16
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn no_codec_takes_a_stream_that_is_cut_short_or_has_more_after_it() {
        compression::tests::assert_only_whole_streams_pass(decompress);
    }

    proptest! {
        #![proptest_config(crate::protocol::seeded_cases(300))]

        #[test]
        fn whatever_is_taken_reads_the_same_from_a_log(
            runs in vec((vec(0..4u8, 1..40), 1..200usize), 1..40),
            codec in 1..5i16,
            edit in proptest::option::of((any::<usize>(), any::<u8>())),
        ) {
            let plain: Vec<u8> = runs.iter().flat_map(|(run, times)| run.repeat(*times)).collect();
            let (codec, mut packed) = (Codec::from_id(codec).unwrap(), Vec::new());
            compression::compress(codec, &plain, &mut packed).unwrap();
            if let Some((at, byte)) = edit {
                let at = at % packed.len();
                packed[at] = byte;
            }
            let (mut taken, mut stored) = (Vec::new(), Vec::new());
            let is_taken = decompress(codec, &packed, &mut taken, 1 << 20).is_ok();
            prop_assert!(edit.is_some() || is_taken && taken == plain);
            if is_taken {
                compression::decompress(codec, &packed, &mut stored, 1 << 20).unwrap();
                prop_assert!(taken == stored);
            }
        }
    }
}
