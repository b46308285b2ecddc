//! The cluster's metadata: the records that change it, and the image that they build.
//!
//! Only applying a committed record changes an image, at start and afterwards alike.

mod image;
mod internal;
mod losses;
mod nodes;
mod partition;
mod record;

pub use image::Image;
pub use internal::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
pub use losses::{LogPoint, Losses, Reset, damaged_in_each};
pub use nodes::{Address, Damage, Founding, Member, Profile, Registration, VoterState};
pub use partition::{FormerDisk, IsrProposal, LogReport, NO_LEADER, PartitionId, PartitionState};
pub use record::{Record, Topic, decode_records, encode_records};

/// An id as Kafka prints it.
pub fn id_text(id: uuid::Uuid) -> String {
    use base64::Engine;
    base64::engine::general_purpose::URL_SAFE_NO_PAD.encode(id)
}
