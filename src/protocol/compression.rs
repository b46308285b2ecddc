//! Kafka's four codecs. Decompression always has a limit on what it produces.
//!
//! This reads whatever any release has stored. A new batch has to pass [`super::produced`], which is stricter.

use std::borrow::Cow;
use std::cell::RefCell;
use std::io::{self, Read};

use lz4_flex::frame::FrameDecoder;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Codec {
    None = 0,
    Gzip = 1,
    Snappy = 2,
    Lz4 = 3,
    Zstd = 4,
}

impl Codec {
    pub fn from_id(id: i16) -> Option<Self> {
        [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd]
            .into_iter()
            .find(|codec| *codec as i16 == id)
    }
}

/// The most that one batch may expand to.
pub const MAX_EXPANDED_BYTES: usize = 128 << 20;
/// The same for a batch in a log. A delete horizon can add nine bytes to a record of seven.
pub const MAX_STORED_EXPANDED_BYTES: usize = 3 * MAX_EXPANDED_BYTES;

/// The largest that zstd has. Only as much of a window is touched as the batch expands to.
const MAX_STORED_WINDOW_LOG: u32 = 31;
/// A window of 4 MiB, as a frame's header has it. Release 0.1.0 decoded up to that much in one call, and so took
/// matches from beyond the window that a frame declares.
const LEAST_STORED_WINDOW: u8 = (22 - 10) << 3;

/// Java's snappy library frames its blocks: this magic, two version numbers, then sized blocks.
pub(super) const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
const XERIAL_HEADER_LEN: usize = 16;

#[derive(Debug, thiserror::Error)]
pub enum ExpandError {
    #[error("the batch expands to more than the limit")]
    TooLarge,
    #[error("the batch cannot be decompressed: {0}")]
    Corrupt(io::Error),
}

impl From<io::Error> for ExpandError {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::OutOfMemory { Self::TooLarge } else { Self::Corrupt(error) }
    }
}

/// Appends `data` to `out`, compressed.
pub fn compress(codec: Codec, data: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
    match codec {
        Codec::None => out.extend_from_slice(data),
        Codec::Gzip | Codec::Lz4 => super::recompress::pack(codec, None, data, out, usize::MAX)?,
        Codec::Snappy => out.extend(snap::raw::Encoder::new().compress_vec(data)?),
        Codec::Zstd => out.extend(zstd::bulk::compress(data, 3)?),
    }
    Ok(())
}

/// Replaces the contents of `out` with `data` decompressed, which may be at most `limit` bytes.
pub fn decompress(codec: Codec, data: &[u8], out: &mut Vec<u8>, limit: usize) -> Result<(), ExpandError> {
    out.clear();
    if codec == Codec::Zstd && zstd_in_one_call(data, out) && out.len() <= limit {
        return Ok(());
    }
    read_all(stream(codec, data, limit)?, out, limit)
}

pub(super) fn read_all(stream: impl Read, out: &mut Vec<u8>, limit: usize) -> Result<(), ExpandError> {
    out.clear();
    stream.take(limit as u64 + 1).read_to_end(out)?;
    if out.len() > limit { Err(ExpandError::TooLarge) } else { Ok(()) }
}

/// Decompresses into the room that `out` has, without the context and window that a stream allocates.
pub(super) fn zstd_in_one_call(data: &[u8], out: &mut Vec<u8>) -> bool {
    thread_local! {
        static CONTEXT: RefCell<Option<zstd::zstd_safe::DCtx<'static>>> =
            RefCell::new(zstd::zstd_safe::DCtx::try_create());
    }
    CONTEXT.with_borrow_mut(|context| {
        context.as_mut().is_some_and(|context| context.decompress(out, data).is_ok())
    })
}

/// Decompresses as it is read. The caller limits how much it reads; `block_limit` is for snappy,
/// which has to expand a block at a time.
pub fn stream<'a>(codec: Codec, data: &'a [u8], block_limit: usize) -> io::Result<Box<dyn Read + 'a>> {
    Ok(match codec {
        Codec::None => Box::new(data),
        Codec::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(data)),
        Codec::Snappy => Box::new(Snappy::new(data, block_limit)),
        Codec::Lz4 => {
            Box::new(Lz4 { decoder: FrameDecoder::new(EofIsError(data)), has_ended: data.is_empty() })
        }
        Codec::Zstd => {
            let mut decoder = zstd::stream::read::Decoder::with_buffer(io::Cursor::new(widen_windows(data)))?;
            decoder.window_log_max(MAX_STORED_WINDOW_LOG)?;
            Box::new(decoder)
        }
    })
}

/// Gives each zstd frame at least [`LEAST_STORED_WINDOW`]. At a match from beyond its window, a stream fails or
/// yields other bytes. No checksum covers the header, and what is no frame is left for the decoder to judge.
fn widen_windows(data: &[u8]) -> Cow<'_, [u8]> {
    /// A frame with this flag has its size for a window.
    const SINGLE_SEGMENT: u8 = 0x20;
    let (mut widened, mut at) = (Cow::Borrowed(data), 0);
    while let Ok(len @ 1..) = zstd::zstd_safe::find_frame_compressed_size(&data[at..]) {
        if let [0x28, 0xb5, 0x2f, 0xfd, flags, window, ..] = data[at..]
            && flags & SINGLE_SEGMENT == 0
            && window < LEAST_STORED_WINDOW
        {
            widened.to_mut()[at + 5] = LEAST_STORED_WINDOW;
        }
        at = data.len().min(at + len);
    }
    widened
}

/// Exactly one whole frame. The decoder alone takes one that is cut short or has bytes after it, which some
/// consumers cannot read.
struct Lz4<'a> {
    decoder: FrameDecoder<EofIsError<'a>>,
    has_ended: bool,
}

/// Input whose end is an error, so that the decoder cannot take a truncated frame for a whole one.
struct EofIsError<'a>(&'a [u8]);

impl Read for EofIsError<'_> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        if self.0.is_empty() && !buf.is_empty() {
            return Err(io::Error::other("the lz4 frame is cut short"));
        }
        self.0.read(buf)
    }
}

impl Read for Lz4<'_> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        if buf.is_empty() {
            return Ok(0);
        }
        let len = if self.has_ended { 0 } else { self.decoder.read(buf)? };
        self.has_ended = len == 0;
        if self.has_ended && !self.decoder.get_ref().0.is_empty() {
            return Err(io::Error::other("the lz4 frame has bytes after its end"));
        }
        Ok(len)
    }
}

/// Snappy, as one raw block or in xerial framing.
struct Snappy<'a> {
    input: &'a [u8],
    framed: bool,
    block: io::Cursor<Vec<u8>>,
    block_limit: usize,
}

impl<'a> Snappy<'a> {
    fn new(data: &'a [u8], block_limit: usize) -> Self {
        let framed = data.len() >= XERIAL_HEADER_LEN && data.starts_with(XERIAL_MAGIC);
        let input = if framed { &data[XERIAL_HEADER_LEN..] } else { data };
        Self { input, framed, block: io::Cursor::default(), block_limit }
    }

    fn expand_next_block(&mut self) -> io::Result<()> {
        let mut len = self.input.len();
        if self.framed {
            let mut prefix = [0; 4];
            self.input.read_exact(&mut prefix)?;
            len = u32::from_be_bytes(prefix) as usize;
        }
        let compressed = self.input.split_off(..len).ok_or(io::ErrorKind::UnexpectedEof)?;
        let expanded = snap::raw::decompress_len(compressed)?;
        // Three bytes of snappy make at most 64, so a larger claim is false and gets no memory.
        if expanded / 22 > compressed.len() {
            return Err(io::Error::other("a snappy block claims more than it can hold"));
        }
        let block = self.block.get_mut();
        block.clear();
        if expanded > self.block_limit || block.try_reserve(expanded).is_err() {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        block.resize(expanded, 0);
        snap::raw::Decoder::new().decompress(compressed, block)?;
        self.block.set_position(0);
        Ok(())
    }
}

impl Read for Snappy<'_> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        while self.block.position() == self.block.get_ref().len() as u64 && !self.input.is_empty() {
            self.expand_next_block()?;
        }
        self.block.read(buf)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn each_codec_round_trips_and_stops_at_the_limit() {
        let data = b"spool ".repeat(50_000);
        for codec in (0..5).filter_map(Codec::from_id) {
            let (mut packed, mut out) = (Vec::new(), Vec::new());
            compress(codec, &data, &mut packed).unwrap();
            for _ in 0..2 {
                decompress(codec, &packed, &mut out, data.len()).unwrap();
                assert_eq!(out, data, "{codec:?}");
            }
            let refused = decompress(codec, &packed, &mut out, data.len() - 1);
            assert!(matches!(refused, Err(ExpandError::TooLarge)), "{codec:?}");
        }
    }

    #[test]
    fn no_codec_takes_a_stream_that_is_cut_short_or_has_more_after_it() {
        assert_only_whole_streams_pass(decompress);
    }

    pub fn assert_only_whole_streams_pass(
        decompress: impl Fn(Codec, &[u8], &mut Vec<u8>, usize) -> Result<(), ExpandError>,
    ) {
        for codec in (1..5).filter_map(Codec::from_id) {
            let mut packed = Vec::new();
            compress(codec, b"spool", &mut packed).unwrap();
            let cut = (1..packed.len()).map(|len| packed[..len].to_vec());
            for wrong in cut.chain([[&packed[..], &[0]].concat()]) {
                assert!(decompress(codec, &wrong, &mut Vec::new(), 100).is_err(), "{codec:?}: {wrong:?}");
            }
        }
    }

    #[test]
    fn a_stored_zstd_match_beyond_its_window_reads_the_same_in_any_room() {
        let noise = Vec::from_iter((0..500u32).flat_map(|n| crc32c::crc32c(&n.to_be_bytes()).to_be_bytes()));
        for distance in [300_000, 700_000, 2_000_000] {
            let plain = [&noise[..], &vec![0; distance]].concat().repeat(2);
            let mut encoder = zstd::Encoder::new(Vec::new(), 3).unwrap();
            encoder.window_log(22).and(encoder.write_all(&plain)).unwrap();
            let mut frame = encoder.finish().unwrap();
            frame[5] = 7 << 3; // 128 KiB
            let skippable = b"\x50\x2a\x4d\x18\x02\0\0\0\0\0";
            let (packed, plain) = ([&frame[..], skippable, &frame].concat(), plain.repeat(2));
            for room in [plain.len(), 0] {
                let mut out = Vec::with_capacity(room);
                decompress(Codec::Zstd, &packed, &mut out, plain.len()).unwrap();
                assert!(out == plain, "{distance} bytes back, with room for {room}");
            }
        }
    }

    #[test]
    fn xerial_blocks_are_joined() {
        let mut framed = [XERIAL_MAGIC, &[0, 0, 0, 1, 0, 0, 0, 1]].concat();
        for part in [&b"one"[..], b"", b"two"] {
            let block = snap::raw::Encoder::new().compress_vec(part).unwrap();
            framed.extend((block.len() as u32).to_be_bytes());
            framed.extend(block);
        }
        let mut out = Vec::new();
        decompress(Codec::Snappy, &framed, &mut out, 100).unwrap();
        assert_eq!(out, b"onetwo");
    }

    #[test]
    fn a_snappy_length_that_cannot_be_true_is_corrupt() {
        let refused =
            decompress(Codec::Snappy, &[0xff, 0xff, 0xff, 0x0f, 0], &mut Vec::new(), usize::MAX - 1);
        assert!(matches!(refused, Err(ExpandError::Corrupt(_))));
    }
}
