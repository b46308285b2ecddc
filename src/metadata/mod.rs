//! The cluster's metadata: the records that change it, and the image that they build.
//!
//! Only applying a committed record changes an image, at start and afterwards alike.

mod image;
mod nodes;
mod partition;
mod record;

pub use image::Image;
pub use nodes::{Address, Member, Profile, Registration, Suffrage};
pub use partition::{IsrProposal, NO_LEADER, PartitionId, PartitionState};
pub use record::{Record, Topic, decode_records, encode_records};

/// An id as Kafka prints it.
pub fn id_text(id: uuid::Uuid) -> String {
    use base64::Engine;
    base64::engine::general_purpose::URL_SAFE_NO_PAD.encode(id)
}
