//! What passes between partitions and transaction coordinators, on any core of any broker.
//!
//! | File | Job |
//! |---|---|
//! | `gates.rs` | Holds a partition's transactional writes until they are vouched for, and lets markers in |
//! | `courier.rs` | Takes questions to coordinators and markers to partitions, and tries again |
//! | `lines.rs` | The core's connections to other brokers for that |
//! | `letters.rs` | The requests on those connections |

mod courier;
mod gates;
mod letters;
mod lines;

pub(super) use courier::Courier;
pub(super) use gates::Gates;
pub use gates::{Marking, Vouching, Write};
pub use letters::{MarkerProof, PROOF_TAG, encode_voucher};
