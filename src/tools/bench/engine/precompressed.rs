//! Puts a few bytes in front of data that is compressed already, as a stored block of the same frame.
//!
//! So a producer can use the compressed records of one batch again with a new stamp, and a consumer can read that
//! stamp without decompressing. Compressing each batch would cost the load several times what it costs the broker.

use std::io;

use zstd::zstd_safe::CParameter;

use crate::protocol::compression::Codec;
use crate::protocol::recompress::pack;

/// The most that snappy's shortest form of a literal holds.
const MAX_PREFIX_BYTES: usize = 60;
const GZIP_TRAILER_BYTES: usize = 8;
const LZ4_STORED: u32 = 1 << 31;

/// The bytes of a frame before its first block. No frame here has a length or a checksum in them.
fn header_len(codec: Codec) -> usize {
    match codec {
        Codec::None => 0,
        Codec::Gzip => 10,
        Codec::Snappy => 16,
        Codec::Lz4 => 7,
        Codec::Zstd => 6,
    }
}

/// What precedes `len` stored bytes in a block that is not the frame's last.
fn block_header(codec: Codec, len: u8) -> smallvec::SmallVec<[u8; 6]> {
    match codec {
        Codec::None => [][..].into(),
        Codec::Gzip => [0, len, 0, !len, 0xff][..].into(),
        Codec::Snappy => [0, 0, 0, len + 2, len, (len - 1) << 2][..].into(),
        Codec::Lz4 => (LZ4_STORED | u32::from(len)).to_le_bytes()[..].into(),
        Codec::Zstd => (u32::from(len) << 3).to_le_bytes()[..3].into(),
    }
}

pub struct Compressor {
    codec: Codec,
    zstd: Option<zstd::bulk::Compressor<'static>>,
}

/// A whole frame, which is still to get its prefix.
pub struct Suffix {
    frame: Vec<u8>,
    /// Of the plain bytes, for gzip's trailer.
    crc: flate2::Crc,
}

impl Compressor {
    pub fn new(codec: Codec) -> io::Result<Self> {
        let mut zstd = (codec == Codec::Zstd).then(|| zstd::bulk::Compressor::new(3)).transpose()?;
        if let Some(zstd) = &mut zstd {
            zstd.set_parameter(CParameter::ContentSizeFlag(false))?;
        }
        Ok(Self { codec, zstd })
    }

    pub fn compress(&mut self, plain: &[u8]) -> io::Result<Suffix> {
        let mut suffix = Suffix { frame: Vec::new(), crc: flate2::Crc::new() };
        match &mut self.zstd {
            Some(zstd) => suffix.frame = zstd.compress(plain)?,
            None => pack(self.codec, None, plain, &mut suffix.frame, usize::MAX)?,
        }
        if self.codec == Codec::Gzip {
            suffix.crc.update(plain);
        }
        suffix.frame.shrink_to_fit();
        Ok(suffix)
    }
}

impl Suffix {
    pub fn len(&self) -> usize {
        self.frame.len()
    }

    /// Appends a frame that decompresses to `prefix` and then this suffix.
    pub fn after_prefix(&self, codec: Codec, prefix: &[u8], out: &mut Vec<u8>) {
        assert!((1..=MAX_PREFIX_BYTES).contains(&prefix.len()));
        let (header, blocks) = self.frame.split_at(header_len(codec));
        for part in [header, &block_header(codec, prefix.len() as u8), prefix, blocks] {
            out.extend_from_slice(part);
        }
        if codec == Codec::Gzip {
            let mut crc = flate2::Crc::new();
            crc.update(prefix);
            crc.combine(&self.crc);
            out.truncate(out.len() - GZIP_TRAILER_BYTES);
            out.extend([crc.sum(), crc.amount()].iter().flat_map(|field| field.to_le_bytes()));
        }
    }
}

/// The prefix of a frame that [`Suffix::after_prefix`] made. A broker that compresses batches anew leaves none.
pub fn prefix(codec: Codec, frame: &[u8]) -> Option<&[u8]> {
    let block = frame.get(header_len(codec)..)?;
    let len = match codec {
        Codec::None => return None,
        Codec::Gzip => *block.get(1)?,
        Codec::Snappy => *block.get(4)?,
        Codec::Lz4 => *block.first()?,
        Codec::Zstd => (u16::from_le_bytes(*block.first_chunk()?) >> 3) as u8,
    };
    let len = Some(len).filter(|len| (1..=MAX_PREFIX_BYTES as u8).contains(len))?;
    block.strip_prefix(&block_header(codec, len)[..])?.get(..len.into())
}
