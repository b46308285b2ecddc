//! Which member holds each static instance id. The rules are the same in both protocols.

use std::collections::BTreeMap;

use crate::protocol::ErrorCode;

/// Member ids by instance id.
pub type Instances = BTreeMap<String, String>;

/// Refuses the member `id` if it claims an instance id that nobody has, or that a newer member has.
pub fn check(instances: &Instances, id: &str, instance_id: Option<&str>) -> Result<(), ErrorCode> {
    match instance_id.map(|instance| instances.get(instance)) {
        Some(None) => Err(ErrorCode::UnknownMemberId),
        Some(Some(holder)) if holder != id => Err(ErrorCode::FencedInstanceId),
        _ => Ok(()),
    }
}

/// The member that a LeaveGroup names. An empty `id` is an operator's way to go by the instance id alone.
pub fn leaver(instances: &Instances, id: &str, instance_id: Option<&str>) -> String {
    let holder = instance_id.filter(|_| id.is_empty()).and_then(|instance| instances.get(instance));
    holder.map_or(id, String::as_str).to_owned()
}
