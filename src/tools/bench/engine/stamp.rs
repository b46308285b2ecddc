//! The first bytes of every value, which say who wrote the record, in what order, and when it was due.

pub const STAMP_BYTES: usize = 16;
/// A stream is what one producer writes to one partition: the unit in which Kafka keeps order.
pub const MAX_STREAMS: u64 = 1 << 24;
const SEQUENCE_BITS: u32 = 40;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp {
    /// `producer * partitions + partition`
    pub stream: u32,
    pub sequence: u64,
    /// Nanoseconds since the load began.
    pub due: u64,
}

impl Stamp {
    pub fn write(self, value: &mut [u8]) {
        let identity = u64::from(self.stream) << SEQUENCE_BITS | self.sequence;
        value[..8].copy_from_slice(&identity.to_be_bytes());
        value[8..STAMP_BYTES].copy_from_slice(&self.due.to_be_bytes());
    }

    pub fn read(value: &[u8]) -> Option<Self> {
        let (identity, rest) = value.split_first_chunk()?;
        let identity = u64::from_be_bytes(*identity);
        Some(Self {
            stream: (identity >> SEQUENCE_BITS) as u32,
            sequence: identity & ((1 << SEQUENCE_BITS) - 1),
            due: u64::from_be_bytes(*rest.first_chunk()?),
        })
    }
}
