//! The shapes of the requests of consumer groups.

use super::{I8, I32, I64, PARTITIONS, UUID, always, between, since};
use crate::protocol::guard::Kind::{Array, Bytes, Struct, Text};
use crate::protocol::guard::{Field, Kind};

const NAMED_BYTES: Kind = Array(&Struct(&[always(Text), always(Bytes)]));

pub const OFFSET_COMMIT: &[Field] = &[
    always(Text),       // group
    always(I32),        // generation
    always(Text),       // member
    since(7, Text),     // instance
    between(2, 4, I64), // retention
    always(Array(&Struct(&[
        between(0, 9, Text),
        since(10, UUID),
        always(Array(&Struct(&[always(I32), always(I64), since(6, I32), always(Text)]))),
    ]))),
];

const WANTED_OFFSETS: Kind = Array(&Struct(&[between(0, 9, Text), since(10, UUID), always(Array(&I32))]));

pub const OFFSET_FETCH: &[Field] = &[
    between(0, 7, Text),
    between(0, 7, PARTITIONS),
    since(8, Array(&Struct(&[always(Text), since(9, Text), since(9, I32), always(WANTED_OFFSETS)]))),
    since(7, I8), // require stable
];

pub const JOIN_GROUP: &[Field] = &[
    always(Text),        // group
    always(I32),         // session timeout
    since(1, I32),       // rebalance timeout
    always(Text),        // member
    since(5, Text),      // instance
    always(Text),        // protocol type
    always(NAMED_BYTES), // protocols
    since(8, Text),      // reason
];

pub const HEARTBEAT: &[Field] = &[always(Text), always(I32), always(Text), since(3, Text)];

pub const LEAVE_GROUP: &[Field] = &[
    always(Text),
    between(0, 2, Text),
    since(3, Array(&Struct(&[always(Text), always(Text), since(5, Text)]))),
];

pub const SYNC_GROUP: &[Field] = &[
    always(Text),        // group
    always(I32),         // generation
    always(Text),        // member
    since(3, Text),      // instance
    since(5, Text),      // protocol type
    since(5, Text),      // protocol
    always(NAMED_BYTES), // assignments
];

pub const DESCRIBE_GROUPS: &[Field] = &[always(Array(&Text)), since(3, I8)];

pub const LIST_GROUPS: &[Field] = &[since(4, Array(&Text)), since(5, Array(&Text))];

pub const DELETE_GROUPS: &[Field] = &[always(Array(&Text))];

pub const OFFSET_DELETE: &[Field] = &[always(Text), always(PARTITIONS)];

pub const CONSUMER_GROUP_HEARTBEAT: &[Field] = &[
    always(Text),         // group
    always(Text),         // member
    always(I32),          // epoch
    always(Text),         // instance
    always(Text),         // rack
    always(I32),          // rebalance timeout
    always(Array(&Text)), // topics
    since(1, Text),       // pattern
    always(Text),         // assignor
    always(Array(&Struct(&[always(UUID), always(Array(&I32))]))),
];

pub const CONSUMER_GROUP_DESCRIBE: &[Field] = &[always(Array(&Text)), always(I8)];
