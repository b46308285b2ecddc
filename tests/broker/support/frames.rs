//! Batches that try each codec's framing flag by flag, and the records' own encoding.
//!
//! The differential test checks each verdict against Java's decoder.

use std::io::Write;

use twox_hash::XxHash32;

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Taken,
    /// Refused, because Java's consumer cannot read it.
    Unreadable,
    /// Refused, though Java's consumer passes over the fault. No client writes it.
    Malformed,
}

use Verdict::*;

pub struct Frame {
    pub name: String,
    pub verdict: Verdict,
    pub batch: Vec<u8>,
}

type Cases = Vec<(&'static str, Verdict, Vec<u8>)>;

/// Each batch has one record.
pub fn frames() -> Vec<Frame> {
    let mut all = Vec::new();
    let mut add = |codec: Codec, cases: Cases| {
        all.extend(cases.into_iter().map(|(name, verdict, body)| {
            let batch = Batch::of([""]).compressed(codec).wrap(&body);
            Frame { name: format!("{codec:?}: {name}"), verdict, batch }
        }));
    };
    add(Codec::Gzip, gzip());
    add(Codec::Snappy, snappy());
    add(Codec::Lz4, lz4_frames());
    add(Codec::Lz4, lz4_blocks());
    add(Codec::Zstd, zstd());
    for codec in [Codec::None].into_iter().chain(Codec::COMPRESSING) {
        let pack = |(name, verdict, plain): (_, _, Vec<u8>)| (name, verdict, codec.compress(&plain));
        add(codec, encodings().into_iter().map(pack).collect());
    }
    all
}

fn record(value: &[u8]) -> Vec<u8> {
    Batch::of([value]).plain_records()
}

fn text_record() -> Vec<u8> {
    record(&b"a record of spool, ".repeat(9))
}

fn with(mut bytes: Vec<u8>, position: usize, byte: u8) -> Vec<u8> {
    bytes[position] = byte;
    bytes
}

fn last_flipped(mut bytes: Vec<u8>) -> Vec<u8> {
    *bytes.last_mut().unwrap() ^= 1;
    bytes
}

fn cut(bytes: &[u8], count: usize) -> Vec<u8> {
    bytes[..bytes.len() - count].to_vec()
}

fn gzip() -> Cases {
    let (plain, pack) = (text_record(), |plain: &[u8]| Codec::Gzip.compress(plain));
    let (whole, empty) = (pack(&plain), pack(&[]));
    let flagged = |flags: u8, fields: &[u8], crc_error: u16| {
        let mut header = [&with(whole[..10].into(), 3, flags), fields].concat();
        let mut crc = flate2::Crc::new();
        crc.update(&header);
        if flags & 2 != 0 {
            header.extend((crc.sum() as u16 ^ crc_error).to_le_bytes());
        }
        [&header, &whole[10..]].concat()
    };
    let mut zlib = flate2::write::ZlibEncoder::new(Vec::new(), Default::default());
    zlib.write_all(&plain).unwrap();
    vec![
        ("every header field", Taken, flagged(0x1f, b"\x02\0xyname\0comment\0", 0)),
        ("wrong header checksum", Unreadable, flagged(2, b"", 1)),
        ("reserved flag", Malformed, flagged(0x80, b"", 0)),
        ("unknown method", Unreadable, with(whole.clone(), 2, 7)),
        ("zlib's framing", Unreadable, zlib.finish().unwrap()),
        ("two members", Taken, [pack(&plain[..9]), pack(&plain[9..])].concat()),
        ("a last member of one byte", Taken, [pack(&cut(&plain, 1)), pack(&[0])].concat()),
        ("1023 empty members first", Taken, [empty.repeat(1023), whole.clone()].concat()),
        ("40000 empty members first", Unreadable, [empty.repeat(40_000), whole.clone()].concat()),
        ("a member after the records", Unreadable, whole.repeat(2)),
        ("zeros after the end", Malformed, [&whole, &[0; 30][..]].concat()),
        ("wrong size", Unreadable, last_flipped(whole.clone())),
        ("no trailer", Unreadable, cut(&whole, 8)),
        ("nothing", Unreadable, Vec::new()),
    ]
}

fn snappy() -> Cases {
    let (plain, raw) = (text_record(), |plain: &[u8]| Codec::Snappy.compress(plain));
    let (whole, header) = (Codec::Xerial.compress(&plain), Codec::Xerial.compress(&[]));
    let blocks = |blocks: &[&[u8]]| {
        let sized = blocks.iter().flat_map(|block| [&(block.len() as u32).to_be_bytes(), *block].concat());
        header.iter().copied().chain(sized).collect::<Vec<_>>()
    };
    let short = raw(&record(b"v"));
    let padded_length = |zeros| [&[short[0] | 0x80][..], &vec![0x80; zeros], &[0], &short[1..]].concat();
    let mut official = snap::write::FrameEncoder::new(Vec::new());
    official.write_all(&plain).unwrap();
    vec![
        ("a length of five bytes", Taken, padded_length(3)),
        ("a length of six bytes", Unreadable, padded_length(4)),
        ("a byte after a raw block", Unreadable, [raw(&plain), vec![0]].concat()),
        ("snappy's own framing", Unreadable, official.into_inner().unwrap()),
        // Some clients write the versions in the wrong byte order.
        ("other versions", Taken, [&whole[..8], &[1, 0, 0, 0, 0, 0, 0, 0], &whole[16..]].concat()),
        ("a block of nothing", Taken, blocks(&[&raw(&plain[..9]), &raw(&[]), &raw(&plain[9..])])),
        ("a block of no bytes", Unreadable, blocks(&[&[], &raw(&plain)])),
        ("a large block", Taken, blocks(&[&raw(&record(&[7; 900_000]))])),
        ("a second header", Malformed, [&header[..], &whole].concat()),
        ("three bytes after the end", Malformed, [&whole, &[0; 3][..]].concat()),
        ("cut short", Unreadable, cut(&whole, 1)),
        ("only a header", Unreadable, header.clone()),
        ("nothing", Unreadable, Vec::new()),
    ]
}

/// `fields` follow the flags and the block size.
fn lz4_header(flags: u8, sizes: u8, fields: &[u8]) -> Vec<u8> {
    let descriptor = [&[flags, sizes], fields].concat();
    [&b"\x04\x22\x4d\x18"[..], &descriptor, &[(XxHash32::oneshot(0, &descriptor) >> 8) as u8]].concat()
}

fn lz4_block(packed: &[u8]) -> Vec<u8> {
    [&(packed.len() as u32).to_le_bytes(), packed].concat()
}

fn lz4_stored_block(plain: &[u8]) -> Vec<u8> {
    [&(plain.len() as u32 | 1 << 31).to_le_bytes(), plain].concat()
}

const LZ4_END: &[u8] = &[0; 4];

/// As some clients write it, and release 0.1.0 has stored it. It is as long as [`Codec::Lz4`] makes it.
pub fn lz4_linked(plain: &[u8]) -> Vec<u8> {
    [&lz4_header(0x40, 0x40, &[]), &Codec::Lz4.compress(plain)[7..]].concat()
}

fn lz4_frames() -> Cases {
    let plain = text_record();
    let packed = lz4_flex::block::compress(&plain);
    let (block, size) = (lz4_block(&packed), (plain.len() as u64).to_le_bytes());
    let frame = |flags, sizes, fields: &[u8]| [&lz4_header(flags, sizes, fields), &block, LZ4_END].concat();
    let of = |flags, parts: &[&[u8]]| [lz4_header(flags, 0x40, &[]), parts.concat()].concat();
    let (whole, sum) = (frame(0x60, 0x40, &[]), |bytes| XxHash32::oneshot(0, bytes).to_le_bytes());
    let (head, tail) = (lz4_stored_block(&plain[..9]), lz4_stored_block(&plain[9..]));
    vec![
        ("linked blocks", Unreadable, lz4_linked(&plain)),
        ("linked blocks of 4 MiB with a size", Unreadable, frame(0x48, 0x70, &size)),
        ("blocks of 256 KiB", Taken, frame(0x60, 0x50, &[])),
        ("blocks of 4 MiB", Taken, frame(0x60, 0x70, &[])),
        ("unknown block size", Unreadable, frame(0x60, 0x30, &[])),
        ("reserved bit in the block size", Unreadable, frame(0x60, 0x41, &[])),
        ("reserved flag", Unreadable, frame(0x62, 0x40, &[])),
        ("version 2", Unreadable, frame(0xa0, 0x40, &[])),
        ("dictionary", Unreadable, frame(0x61, 0x40, &[0; 4])),
        ("content size", Taken, frame(0x68, 0x40, &size)),
        ("wrong content size", Malformed, frame(0x68, 0x40, &[1, 0, 0, 0, 0, 0, 0, 0])),
        ("wrong header checksum", Unreadable, with(whole.clone(), 6, !whole[6])),
        ("both checksums", Taken, of(0x74, &[&block, &sum(&packed), LZ4_END, &sum(&plain)])),
        ("wrong block checksum", Unreadable, of(0x70, &[&block, &sum(&plain), LZ4_END])),
        ("wrong content checksum", Malformed, of(0x64, &[&block, LZ4_END, &sum(&packed)])),
        ("missing content checksum", Unreadable, of(0x64, &[&block, LZ4_END])),
        ("uncompressed blocks", Taken, of(0x60, &[&head, &tail, LZ4_END])),
        (
            "an empty uncompressed block",
            Unreadable,
            of(0x60, &[&head, &lz4_stored_block(&[]), &tail, LZ4_END]),
        ),
        ("an empty compressed block", Unreadable, of(0x60, &[&head, &lz4_block(&[0]), &tail, LZ4_END])),
        ("an empty block for an end", Unreadable, of(0x64, &[&block, &lz4_stored_block(&[])])),
        ("too large a block", Unreadable, of(0x60, &[&lz4_stored_block(&record(&[7; 65_536])), LZ4_END])),
        ("no end", Unreadable, cut(&whole, 4)),
        ("a byte after the end", Malformed, [&whole, &[0][..]].concat()),
        ("two frames", Unreadable, [of(0x60, &[&head, LZ4_END]), of(0x60, &[&tail, LZ4_END])].concat()),
        ("a skippable frame first", Unreadable, [b"\x50\x2a\x4d\x18\0\0\0\0", &whole[..]].concat()),
        ("the legacy format", Unreadable, [b"\x02\x21\x4c\x18", &block[..], LZ4_END].concat()),
        ("nothing", Unreadable, Vec::new()),
    ]
}

/// One block, of a record of zeros. It ends in a match of `last_match` bytes, and then in `last_literals`.
fn lz4_ending(size: usize, offset: u16, last_match: u8, last_literals: u8) -> Vec<u8> {
    let plain = (size - 12..size).map(|length| record(&vec![0; length])).find(|plain| plain.len() == size);
    let more = size - 14 - 19 - usize::from(last_match + last_literals);
    let sequences = [
        &[0xef][..],
        &plain.unwrap()[..14],
        &[1, 0],
        &vec![255; more / 255],
        &[(more % 255) as u8, last_match - 4],
        &offset.to_le_bytes(),
        &[last_literals << 4],
        &vec![0; last_literals.into()],
    ];
    [&lz4_header(0x60, 0x40, &[]), &lz4_block(&sequences.concat()), LZ4_END].concat()
}

fn lz4_blocks() -> Cases {
    vec![
        ("five last literals", Taken, lz4_ending(1000, 1, 7, 5)),
        ("four last literals", Unreadable, lz4_ending(1000, 1, 8, 4)),
        ("no last literals", Unreadable, lz4_ending(1000, 1, 12, 0)),
        ("a late match in a small block", Taken, lz4_ending(1000, 1, 4, 5)),
        ("the latest match in a full block", Taken, lz4_ending(65_536, 1, 7, 5)),
        ("a late match in a full block", Unreadable, lz4_ending(65_536, 1, 6, 5)),
        ("a block that expands too far", Unreadable, lz4_ending(65_537, 1, 8, 5)),
        ("a match before the block", Unreadable, lz4_ending(1000, 999, 7, 5)),
        ("a match at no distance", Malformed, lz4_ending(1000, 0, 7, 5)),
    ]
}

/// A frame of one uncompressed block. The window is 1 KiB, doubled `window >> 3` times.
fn zstd_frame(flags: u8, window: u8, fields: &[u8], plain: &[u8]) -> Vec<u8> {
    let block = ((plain.len() as u32) << 3 | 1).to_le_bytes();
    [&b"\x28\xb5\x2f\xfd"[..], &[flags, window], fields, &block[..3], plain].concat()
}

/// Java's consumer cannot read it, and release 0.1.0 has stored it.
pub fn zstd_with_a_huge_window(plain: &[u8]) -> Vec<u8> {
    zstd_frame(0, 18 << 3, &[], plain)
}

fn zstd() -> Cases {
    let (plain, pack) = (text_record(), |plain: &[u8]| Codec::Zstd.compress(plain));
    let (whole, skippable) = (pack(&plain), &b"\x5f\x2a\x4d\x18\x02\0\0\0xy"[..]);
    let streamed = |plain: &[u8], is_sized: bool| {
        let mut encoder = zstd::Encoder::new(Vec::new(), 3).unwrap();
        encoder.window_log(20).and(encoder.include_checksum(true)).unwrap();
        encoder.set_pledged_src_size(is_sized.then_some(plain.len() as u64)).unwrap();
        encoder.write_all(plain).unwrap();
        encoder.finish().unwrap()
    };
    // Its second half is a match from 700 kB before.
    let distant = record(&[noise(1, 2000), vec![0; 700_000]].concat().repeat(2));
    let legacy = [&b"\x27\xb5\x2f\xfd\0\x38\x40\0"[..], &[plain.len() as u8], &plain, b"\xc0\0\0"].concat();
    vec![
        ("its size", Taken, zstd::bulk::compress(&plain, 3).unwrap()),
        ("wrong size", Unreadable, zstd_frame(0x80, 0, &[1, 1, 0, 0], &plain)),
        ("checksum", Taken, streamed(&plain, false)),
        ("wrong checksum", Unreadable, last_flipped(streamed(&plain, false))),
        ("a window of 128 MiB", Taken, zstd_frame(0, 17 << 3, &[], &plain)),
        ("a window of 144 MiB", Unreadable, zstd_frame(0, 17 << 3 | 1, &[], &plain)),
        ("a window of 256 MiB", Unreadable, zstd_with_a_huge_window(&plain)),
        ("a block beyond its window", Unreadable, zstd_frame(0, 0, &[], &record(&[7; 2000]))),
        ("more than its window", Taken, streamed(&distant, false)),
        ("more than its window, with its size", Taken, streamed(&distant, true)),
        ("a match beyond its window", Unreadable, with(streamed(&distant, false), 5, 7 << 3)),
        ("a match beyond its window, with its size", Unreadable, with(streamed(&distant, true), 5, 7 << 3)),
        ("dictionary 0", Taken, zstd_frame(1, 0, &[0], &plain)),
        ("a dictionary", Unreadable, zstd_frame(1, 0, &[7], &plain)),
        ("reserved flag", Unreadable, zstd_frame(8, 0, &[], &plain)),
        ("three frames", Taken, [pack(&plain[..9]), pack(&[]), pack(&plain[9..])].concat()),
        (
            "a huge window later",
            Unreadable,
            [pack(&plain[..9]), zstd_with_a_huge_window(&plain[9..])].concat(),
        ),
        ("skippable frames", Taken, [skippable, &whole, skippable].concat()),
        ("the format of zstd 0.7", Unreadable, legacy),
        ("bytes after the end", Unreadable, [&whole, &[0; 8][..]].concat()),
        ("cut short", Unreadable, cut(&whole, 1)),
        ("nothing", Unreadable, Vec::new()),
    ]
}

/// A record is its length, attributes, time, offset, key, value and headers. Numbers are doubled, and 1 is null.
fn encodings() -> Cases {
    let sized = |fields: &[u8]| [&[2 * fields.len() as u8], fields].concat();
    let zero = |bytes: usize| [vec![0x80; bytes - 1], vec![0]].concat();
    let plain = sized(b"\0\0\0\x01\x02v\0");
    vec![
        ("an ordinary record", Taken, plain.clone()),
        ("unknown attributes", Taken, sized(b"\xff\0\0\x01\x02v\0")),
        ("a time of ten bytes", Taken, sized(&[b"\0", &zero(10)[..], b"\0\x01\x01\0"].concat())),
        ("a time of eleven bytes", Unreadable, sized(&[b"\0", &zero(11)[..], b"\0\x01\x01\0"].concat())),
        ("an offset of five bytes", Taken, sized(&[b"\0\0", &zero(5)[..], b"\x01\x01\0"].concat())),
        ("an offset of six bytes", Unreadable, sized(&[b"\0\0", &zero(6)[..], b"\x01\x01\0"].concat())),
        ("a key of length -2", Malformed, sized(b"\0\0\0\x03\x01\0")),
        ("a value beyond its record", Unreadable, sized(b"\0\0\0\x01\x08v\0")),
        ("a header that is no text, and null", Taken, sized(b"\0\0\0\x01\x01\x02\x02\xff\x01")),
        ("a null header key", Unreadable, sized(b"\0\0\0\x01\x01\x02\x01\x01")),
        ("a negative count of headers", Unreadable, sized(b"\0\0\0\x01\x01\x01")),
        ("a huge count of headers", Unreadable, sized(b"\0\0\0\x01\x01\xfe\xff\xff\xff\x0f")),
        ("no count of headers", Unreadable, sized(b"\0\0\0\x01\x01")),
        ("a byte after the headers", Unreadable, sized(b"\0\0\0\x01\x01\0\0")),
        ("too short a length", Unreadable, with(plain.clone(), 0, plain[0] - 2)),
        ("a negative length", Unreadable, with(plain.clone(), 0, 1)),
        ("a byte after the records", Unreadable, [&plain, &[0][..]].concat()),
    ]
}
