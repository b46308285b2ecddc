//! The groups and their offsets as metrics need them, read a little at a time.

use std::collections::BTreeMap;
use std::ops::Bound::{Included, Unbounded};
use std::sync::Arc;

use super::coordinator::{Group, Membership};
use super::rewind::losses_of;
use crate::broker::coordinator::state_machine::{GroupOutline, Outlines};
use crate::cluster::metadata::Image;
use crate::protocol::excerpt;

/// How many members' client ids an outline has, and how much of each.
const CLIENTS: usize = 3;
const CLIENT_BYTES: usize = 100;
/// What a group costs in steps, of which an offset is one.
const GROUP_STEPS: usize = 8;

/// Outlines the groups from the bookmark on, until it has used up `steps`. Returns whether there are more.
pub(super) fn outline(
    groups: &BTreeMap<Arc<str>, Group>,
    image: &Image,
    out: &mut Outlines,
    steps: &mut usize,
) -> bool {
    let from = std::mem::take(&mut out.bookmark);
    for (id, group) in groups.range::<str, _>((Included(&*from.0), Unbounded)) {
        let start = if *id == from.0 { (from.1.as_str(), from.2) } else { ("", 0) };
        if *steps == 0 {
            out.bookmark = (id.clone(), start.0.to_owned(), start.1);
            return true;
        }
        let mut outline = group.outline(id);
        let mut offsets = group.offsets.starting_at(start);
        let mut taken = 0;
        for (topic, index, committed) in offsets.by_ref().take(*steps) {
            let offset = committed.rewound(losses_of(image, topic, index)).unwrap_or(committed.offset);
            let topic = image.topic(topic).filter(|_| committed.is_of(topic, image));
            outline.offsets.extend(topic.map(|topic| ((topic.id, index), offset)));
            taken += 1;
        }
        *steps = steps.saturating_sub(taken + GROUP_STEPS + outline.members / 4);
        out.groups.push(outline);
        if let Some((topic, index, _)) = offsets.next() {
            out.bookmark = (id.clone(), topic.to_owned(), index);
            return true;
        }
    }
    false
}

impl Group {
    fn outline(&self, id: &Arc<str>) -> GroupOutline {
        let short = |client: &String| excerpt(client, CLIENT_BYTES).to_owned();
        let (state, members, clients) = match &self.membership {
            Membership::Classic(group) => {
                let clients = group.members.values().map(|member| short(&member.client_id));
                (format!("{:?}", group.state), group.members.len(), clients.take(CLIENTS).collect())
            }
            Membership::Consumers(group) => {
                let clients = group.members.values().map(|member| short(&member.profile.client_id));
                (group.state().to_owned(), group.members.len(), clients.take(CLIENTS).collect())
            }
        };
        GroupOutline { id: id.clone(), state, members, clients, offsets: Vec::new() }
    }
}
