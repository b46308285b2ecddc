//! lz4: exactly one frame of independent blocks, each of which ends as Java's decoder demands.
//!
//! `lz4_flex` does not check how a block ends. Finding that out takes a pass over the block which costs nearly as
//! much as decoding it, so the one pass here does both.

use std::hash::Hasher;
use std::io::{self, Read};

use twox_hash::XxHash32;

const MAGIC: &[u8] = b"\x04\x22\x4d\x18";

/// The frame's flags. The others are its version, which is 1, a reserved bit, and one for a dictionary.
const INDEPENDENT_BLOCKS: u8 = 0x20;
const BLOCK_CHECKSUMS: u8 = 0x10;
const CONTENT_SIZE: u8 = 0x08;
const CONTENT_CHECKSUM: u8 = 0x04;
const VERSION_1: u8 = 0x40;
/// In the size of a block.
const UNCOMPRESSED: u32 = 1 << 31;

/// A block that has a match ends in at least this many literals.
const LAST_LITERALS: usize = 5;
/// No match starts this close to the largest size of a block.
const NO_MATCH_BYTES: usize = 12;
/// The longest match whose length fits in its token.
const PIECE: usize = 18;

const BAD_END: &str =
    "an lz4 block ends in a match, which the format forbids and Java's consumer cannot read";
const CORRUPT: &str = "an lz4 block is corrupt";
const CUT_SHORT: &str = "the lz4 frame is cut short";

pub struct Frame<'a> {
    rest: &'a [u8],
    flags: u8,
    content_size: Option<u64>,
    decoded: u64,
    content_hash: XxHash32,
    /// The last block, in room for the largest.
    block: Vec<u8>,
    unread: std::ops::Range<usize>,
    has_ended: bool,
}

/// How large the frame's blocks may be.
pub fn declared_block_bytes(frame: &[u8]) -> Option<usize> {
    let sizes = *frame.get(MAGIC.len() + 1)?;
    matches!(sizes, 0x40 | 0x50 | 0x60 | 0x70).then(|| 256 << (2 * (sizes >> 4)))
}

fn take<const N: usize>(rest: &mut &[u8]) -> Result<[u8; N], &'static str> {
    let (head, tail) = rest.split_first_chunk().ok_or(CUT_SHORT)?;
    *rest = tail;
    Ok(*head)
}

fn expect_checksum(rest: &mut &[u8], checksum: u32) -> Result<(), &'static str> {
    if take(rest)? == checksum.to_le_bytes() { Ok(()) } else { Err("an lz4 checksum does not match") }
}

impl<'a> Frame<'a> {
    pub fn new(data: &'a [u8]) -> io::Result<Self> {
        Self::read_header(data).map_err(io::Error::other)
    }

    fn read_header(data: &'a [u8]) -> Result<Self, &'static str> {
        let descriptor = data.strip_prefix(MAGIC).ok_or("it does not begin as an lz4 frame")?;
        let mut rest = descriptor;
        let [flags, _] = take(&mut rest)?;
        if flags & !(INDEPENDENT_BLOCKS | BLOCK_CHECKSUMS | CONTENT_SIZE | CONTENT_CHECKSUM) != VERSION_1 {
            return Err("its lz4 frame has a dictionary, a reserved flag or an unknown version");
        }
        if flags & INDEPENDENT_BLOCKS == 0 {
            return Err(
                "its lz4 blocks are linked, which Java's consumer cannot read; have the producer write \
                        independent blocks, or use another codec",
            );
        }
        let block_bytes = declared_block_bytes(data).ok_or("its lz4 frame has an unknown block size")?;
        let content_size = (flags & CONTENT_SIZE != 0).then(|| take(&mut rest)).transpose()?;
        let checksum = XxHash32::oneshot(0, &descriptor[..descriptor.len() - rest.len()]);
        if take(&mut rest)? != [(checksum >> 8) as u8] {
            return Err("the checksum of its lz4 frame's header does not match");
        }
        Ok(Self {
            rest,
            flags,
            content_size: content_size.map(u64::from_le_bytes),
            decoded: 0,
            content_hash: XxHash32::with_seed(0),
            block: vec![0; block_bytes],
            unread: 0..0,
            has_ended: false,
        })
    }

    fn read_block(&mut self) -> Result<(), &'static str> {
        let size = u32::from_le_bytes(take(&mut self.rest)?);
        if size == 0 {
            return self.read_end();
        }
        let len = (size & !UNCOMPRESSED) as usize;
        if len > self.block.len() {
            return Err("an lz4 block is larger than its frame allows");
        }
        let packed = self.rest.split_off(..len).ok_or(CUT_SHORT)?;
        if self.flags & BLOCK_CHECKSUMS != 0 {
            expect_checksum(&mut self.rest, XxHash32::oneshot(0, packed))?;
        }
        let len = if size & UNCOMPRESSED == 0 {
            decode_block(packed, &mut self.block)?
        } else {
            self.block[..len].copy_from_slice(packed);
            len
        };
        if len == 0 {
            return Err("an lz4 block is empty, which Java's consumer takes for the end");
        }
        if self.flags & CONTENT_CHECKSUM != 0 {
            self.content_hash.write(&self.block[..len]);
        }
        (self.unread, self.decoded) = (0..len, self.decoded + len as u64);
        Ok(())
    }

    fn read_end(&mut self) -> Result<(), &'static str> {
        self.has_ended = true;
        if self.flags & CONTENT_CHECKSUM != 0 {
            expect_checksum(&mut self.rest, self.content_hash.finish_32())?;
        }
        if self.content_size.is_some_and(|size| size != self.decoded) {
            return Err("the lz4 frame has another size than it says");
        }
        if self.rest.is_empty() { Ok(()) } else { Err("the lz4 frame has bytes after its end") }
    }
}

impl Read for Frame<'_> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() && !self.has_ended {
            self.read_block().map_err(io::Error::other)?;
        }
        let len = (&self.block[self.unread.clone()]).read(buf)?;
        self.unread.start += len;
        Ok(len)
    }
}

/// A length begins in half of a token, and from 15 on continues in the bytes at `at`.
#[inline(always)]
fn length(half: u8, packed: &[u8], at: &mut usize) -> Result<usize, &'static str> {
    let (mut length, mut continues) = (usize::from(half), half == 15);
    while continues {
        let byte = *packed.get(*at).ok_or(CORRUPT)?;
        (length, continues, *at) = (length + usize::from(byte), byte == 255, *at + 1);
    }
    Ok(length)
}

/// A block is sequences of a token, literals and a match, of which the last has no match. Returns its size.
/// `out` has the largest size of a block.
#[inline(never)] // Inlined, it is a third slower.
fn decode_block(packed: &[u8], out: &mut [u8]) -> Result<usize, &'static str> {
    let (mut at, mut end, most) = (0, 0, out.len());
    loop {
        let token = *packed.get(at).ok_or(BAD_END)?;
        at += 1;
        // Most sequences are short and far from both ends, so they are copied in whole pieces.
        if token >> 4 < 15
            && token & 15 < 15
            && end + 2 * PIECE <= most
            && let Some(piece) = packed[at..].first_chunk::<PIECE>()
        {
            let (literals, len) = (usize::from(token >> 4), 4 + usize::from(token & 15));
            let offset = usize::from(u16::from_le_bytes([piece[literals], piece[literals + 1]]));
            if len <= offset && offset <= end + literals {
                out[end..end + 16].copy_from_slice(&piece[..16]);
                end += literals;
                out.copy_within(end - offset..end - offset + PIECE, end);
                (at, end) = (at + literals + 2, end + len);
                continue;
            }
        }
        let literals = length(token >> 4, packed, &mut at)?;
        let room = out.get_mut(end..end + literals).ok_or(CORRUPT)?;
        room.copy_from_slice(packed.get(at..at + literals).ok_or(CORRUPT)?);
        (at, end) = (at + literals, end + literals);
        let Some(offset) = packed[at..].first_chunk() else {
            return match at == packed.len() {
                true if literals >= LAST_LITERALS || literals == end => Ok(end),
                true => Err(BAD_END),
                false => Err(CORRUPT),
            };
        };
        at += 2;
        let (offset, len) =
            (usize::from(u16::from_le_bytes(*offset)), 4 + length(token & 15, packed, &mut at)?);
        if offset == 0 || offset > end || end + len > most {
            return Err(CORRUPT);
        }
        if end + NO_MATCH_BYTES > most {
            return Err(BAD_END);
        }
        let (from, until) = (end - offset, end + len);
        // A match that overlaps itself repeats its start, and each copy doubles what can be copied.
        while end < until {
            let step = (end - from).min(until - end);
            out.copy_within(from..from + step, end);
            end += step;
        }
    }
}
