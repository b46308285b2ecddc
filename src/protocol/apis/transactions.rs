//! The shapes of the requests of transactions.

use super::{I8, I16, I32, I64, PARTITIONS, UUID, always, between, since};
use crate::protocol::guard::Field;
use crate::protocol::guard::Kind::{Array, Struct, Text};

pub const ADD_PARTITIONS: &[Field] = &[
    since(4, Array(&Struct(&[always(Text), always(I64), always(I16), always(I8), always(PARTITIONS)]))),
    between(0, 3, Text),
    between(0, 3, I64),
    between(0, 3, I16),
    between(0, 3, PARTITIONS),
];

pub const ADD_OFFSETS: &[Field] = &[always(Text), always(I64), always(I16), always(Text)];

pub const END: &[Field] = &[always(Text), always(I64), always(I16), always(I8)];

pub const WRITE_MARKERS: &[Field] = &[always(Array(&Struct(&[
    always(I64),
    always(I16),
    always(I8),
    always(PARTITIONS),
    always(I32),
    since(2, I8),
])))];

pub const COMMIT_OFFSETS: &[Field] = &[
    always(Text), // transactional id
    always(Text), // group
    always(I64),
    always(I16),
    since(3, I32),  // generation
    since(3, Text), // member
    since(3, Text), // instance
    always(Array(&Struct(&[
        between(0, 5, Text),
        since(6, UUID),
        always(Array(&Struct(&[always(I32), always(I64), since(2, I32), always(Text)]))),
    ]))),
];

pub const DESCRIBE: &[Field] = &[always(Array(&Text))];

pub const LIST: &[Field] = &[always(Array(&Text)), always(Array(&I64)), since(1, I64), since(2, Text)];
