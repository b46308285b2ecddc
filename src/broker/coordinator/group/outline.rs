//! The groups and their offsets as metrics need them, read a little at a time.

use std::ops::Bound::{Included, Unbounded};
use std::sync::Arc;

use super::coordinator::{Coordinator, Group, Membership};
use super::rewind::losses_of;
use crate::cluster::metadata::{Image, PartitionId};
use crate::protocol::excerpt;

/// How many members' client ids an outline has, and how much of each.
const CLIENTS: usize = 3;
const CLIENT_BYTES: usize = 100;
/// What a group costs in steps, of which an offset is one.
const GROUP_STEPS: usize = 8;

pub struct GroupOutline {
    pub id: Arc<str>,
    pub state: String,
    pub members: usize,
    pub clients: Vec<String>,
    /// Those that were not in an earlier outline.
    pub offsets: Vec<(PartitionId, i64)>,
}

/// The group, topic and partition to go on with.
#[derive(Default)]
pub struct Bookmark(Arc<str>, String, i32);

impl Coordinator {
    /// Outlines the groups from `from` on, until it has used up `steps`. Returns where to go on, if it must.
    pub fn outline(
        &self,
        from: Bookmark,
        image: &Image,
        steps: &mut usize,
        out: &mut Vec<GroupOutline>,
    ) -> Option<Bookmark> {
        for (id, group) in self.groups.range::<str, _>((Included(&*from.0), Unbounded)) {
            let start = if *id == from.0 { (from.1.as_str(), from.2) } else { ("", 0) };
            if *steps == 0 {
                return Some(Bookmark(id.clone(), start.0.to_owned(), start.1));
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
            out.push(outline);
            if let Some((topic, index, _)) = offsets.next() {
                return Some(Bookmark(id.clone(), topic.to_owned(), index));
            }
        }
        None
    }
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
