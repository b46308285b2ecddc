//! The first bytes of a batch's first value, which say who wrote its records, in what order, and when they were due.

pub const STAMP_BYTES: usize = 16;
/// Each later value of the batch begins with its record's index instead.
pub const INDEX_BYTES: usize = 4;
/// The first byte of a stamp, and of no index.
const STAMP_MARK: u8 = 0xff;
pub const MAX_PRODUCERS: u32 = 100_000;

const PRODUCER_BITS: u32 = 20;
const SEQUENCE_BITS: u32 = 36;
/// In steps of 4 ns, so it wraps around after 19 hours, and no longer latency can be measured.
const DUE_BITS: u32 = 44;
const DUE_SHIFT: u32 = 2;
/// In steps of 4 µs, up to 4 s.
const SPAN_BITS: u32 = 20;
const SPAN_SHIFT: u32 = 12;

const fn mask(bits: u32) -> u64 {
    (1 << bits) - 1
}

/// When the records of a batch were due, in nanoseconds since the load began.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Due {
    pub first: u64,
    pub last: u64,
}

impl Due {
    pub fn at(time: u64) -> Self {
        Self { first: time, last: time }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp {
    pub producer: u32,
    /// Of the first record, among those that the producer's thread sends to the partition. A stamp has only
    /// its low bits: see [`unwrap_sequence`].
    pub sequence: u64,
    pub due: Due,
}

/// Differs between partitions and runs. A stamp that is read in the wrong place names no producer of the load.
#[derive(Clone, Copy)]
pub struct Salt(u64);

impl Salt {
    pub fn new(run: u32, partition: u32) -> Self {
        let mixed = (u64::from(partition) << 32 | u64::from(run)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Self(mixed >> (64 - PRODUCER_BITS - SEQUENCE_BITS))
    }
}

/// The sequence number with these low bits that is nearest to `expected`.
pub fn unwrap_sequence(low_bits: u64, expected: u64) -> u64 {
    const SPARE_BITS: u32 = 64 - SEQUENCE_BITS;
    let distance = (low_bits.wrapping_sub(expected) << SPARE_BITS) as i64 >> SPARE_BITS;
    expected.checked_add_signed(distance).unwrap_or(low_bits)
}

impl Stamp {
    pub fn encode(self, salt: Salt) -> [u8; STAMP_BYTES] {
        let identity =
            (u64::from(self.producer) << SEQUENCE_BITS | self.sequence & mask(SEQUENCE_BITS)) ^ salt.0;
        let span = ((self.due.last - self.due.first) >> SPAN_SHIFT).min(mask(SPAN_BITS));
        let times = (self.due.first >> DUE_SHIFT) << SPAN_BITS | span;
        let mut bytes = (u128::from(identity) << 64 | u128::from(times)).to_be_bytes();
        bytes[0] = STAMP_MARK;
        bytes
    }

    /// `now` is when the value was read, which is after it was due.
    pub fn decode(value: &[u8], salt: Salt, now: u64) -> Option<Self> {
        let bits = u128::from_be_bytes(*value.first_chunk().filter(|bytes| bytes[0] == STAMP_MARK)?);
        let (identity, times) = ((bits >> 64) as u64 ^ salt.0, bits as u64);
        let age = (now >> DUE_SHIFT).wrapping_sub(times >> SPAN_BITS) & mask(DUE_BITS);
        let first = (now >> DUE_SHIFT).saturating_sub(age) << DUE_SHIFT;
        Some(Self {
            producer: (identity >> SEQUENCE_BITS & mask(PRODUCER_BITS)) as u32,
            sequence: identity & mask(SEQUENCE_BITS),
            due: Due { first, last: first + ((times & mask(SPAN_BITS)) << SPAN_SHIFT) },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sequence_number_is_found_again_beyond_its_bits() {
        for sequence in [0, 5, (1 << 36) - 1, 1 << 36, (3 << 36) + 2] {
            let bytes = Stamp { producer: 1, sequence, due: Due::at(0) }.encode(Salt::new(1, 1));
            let stamp = Stamp::decode(&bytes, Salt::new(1, 1), 0).unwrap();
            for expected in [sequence.saturating_sub(9), sequence + 9] {
                assert_eq!((stamp.producer, unwrap_sequence(stamp.sequence, expected)), (1, sequence));
            }
        }
    }

    #[test]

    fn a_stamp_survives_its_clock_wrapping_and_is_void_in_another_partition() {
        for first in [0, 1 << 20, (1 << 46) - 4096, 400 << 46] {
            let stamp = Stamp { producer: 3, sequence: 1 << 35, due: Due { first, last: first + 8192 } };
            let (bytes, now) = (stamp.encode(Salt::new(7, 0)), first + 1_000_000);
            assert_eq!(Stamp::decode(&bytes, Salt::new(7, 0), now), Some(stamp));
            for elsewhere in [Salt::new(7, 1), Salt::new(8, 0)] {
                assert!(Stamp::decode(&bytes, elsewhere, now).unwrap().producer > 1_000);
            }
        }
    }
}
