//! The names that shards, partitions and sockets have within this process. None is stored or sent.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ShardId(pub u16);

impl ShardId {
    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// Names a partition within this process. A topic that is made again gets new keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PartitionKey(pub u64);

/// Where a partition's requests go.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub owner: ShardId,
    pub key: PartitionKey,
}

/// Unique on its shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub u64);

/// Whose socket a shard's poller reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    Client(ConnectionId),
    /// The connection that fetches from the broker with this id.
    Leader(i32),
    /// The connection of the marker channel with this number.
    MarkerChannel(u64),
}

impl Token {
    /// The poller keeps 64 bits for a socket. The lowest two say which kind it is.
    pub fn encode(self) -> u64 {
        match self {
            Self::Client(id) => id.0 << 2,
            Self::Leader(broker) => (broker as u64) << 2 | 1,
            Self::MarkerChannel(number) => number << 2 | 2,
        }
    }

    /// `None` for a ring or a mailbox, which the poller reports with all bits set.
    pub fn decode(token: u64) -> Option<Self> {
        match token & 3 {
            0 => Some(Self::Client(ConnectionId(token >> 2))),
            1 => Some(Self::Leader((token >> 2) as i32)),
            2 => Some(Self::MarkerChannel(token >> 2)),
            _ => None,
        }
    }
}
