//! The cluster's metadata: the records that change it, and the image that they build.
//!
//! Only applying a committed record changes an image, at start and afterwards alike.

mod acls;
mod hosts;
mod image;
mod internal;
mod losses;
mod nodes;
mod partition;
mod quotas;
mod record;
mod users;

pub use acls::{
    Acl, Acls, CLUSTER, EVERY_USER, Operation, Pattern, Permission, ResourceType, Rule, Rules, WILDCARD,
};
pub use hosts::Hosts;
pub use image::Image;
pub use internal::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
pub use losses::{LogPoint, Losses, Reset, damaged_in_each};
pub use nodes::{Address, Damage, Founding, Member, Profile, Registration, Suffrage};
pub use partition::{FormerDisk, IsrProposal, LogReport, NO_LEADER, PartitionId, PartitionState};
pub use quotas::{AppliedQuota, Party, Quota, QuotaEntity, QuotaKind, Quotas, Rate};
pub use record::{Record, Topic, decode_records, encode_records};
pub use users::{Credential, Credentials, ScramHash, Users};

/// An id as Kafka prints it.
pub fn id_text(id: uuid::Uuid) -> String {
    use base64::Engine;
    base64::engine::general_purpose::URL_SAFE_NO_PAD.encode(id)
}
