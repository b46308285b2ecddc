//! The shapes of the requests for ACLs, users and quotas.

use super::{I8, I32, I64, always};
use crate::protocol::guard::Kind::{Array, Bytes, Struct, Text};
use crate::protocol::guard::{Field, Kind};

pub const SASL_HANDSHAKE: &[Field] = &[always(Text)];
pub const SASL_AUTHENTICATE: &[Field] = &[always(Bytes)];

/// Resource type, name and pattern type; principal, host, operation and permission.
pub const DESCRIBE_ACLS: &[Field] =
    &[always(I8), always(Text), always(I8), always(Text), always(Text), always(I8), always(I8)];
pub const CHANGE_ACLS: &[Field] = &[always(Array(&Struct(DESCRIBE_ACLS)))];

pub const DESCRIBE_USERS: &[Field] = &[always(Array(&Struct(&[always(Text)])))];
pub const ALTER_USERS: &[Field] = &[
    always(Array(&Struct(&[always(Text), always(I8)]))),
    always(Array(&Struct(&[always(Text), always(I8), always(I32), always(Bytes), always(Bytes)]))),
];

const ENTITY: Kind = Array(&Struct(&[always(Text), always(Text)]));
const EDITS: Kind = Array(&Struct(&[always(Text), always(I64), always(I8)]));

pub const DESCRIBE_QUOTAS: &[Field] =
    &[always(Array(&Struct(&[always(Text), always(I8), always(Text)]))), always(I8)];
pub const ALTER_QUOTAS: &[Field] = &[always(Array(&Struct(&[always(ENTITY), always(EDITS)]))), always(I8)];
