//! A metrics snapshot: gathers the state of replicas and groups from the shards, a slice at a time.

use std::borrow::Cow;
use std::path::Path;
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use crossbeam::queue::ArrayQueue;

use super::health::{ClusterView, Health};
use crate::broker::catalog::Catalog;
use crate::broker::coordinator::state_machine::GroupOutline;
use crate::broker::ids::{PartitionKey, ShardId};
use crate::broker::shard::{Command, Message, ReplicaOutline, SURVEY_STEPS, Survey};
use crate::cluster::controller::OFFSETS_TOPIC;
use crate::cluster::metadata::PartitionId;
use crate::io::clock::{Duration, Instant};
use crate::io::random::HashMap;
use crate::io::thread;
use crate::protocol::{excerpt, is_unprintable};
use crate::storage::disk_space;

/// How long a shard may take for one slice, and all shards together. Prometheus gives a scrape 10 s.
const SHARD_TIMEOUT: Duration = Duration::from_secs(2);
const TOTAL_TIMEOUT: Duration = Duration::from_secs(6);
/// Groups are left out once they take this much. Each group and each offset counts as its names and `LINE_BYTES`.
const MAX_GROUP_BYTES: usize = 16 << 20;
const LINE_BYTES: usize = 64;
const MAX_NAME_BYTES: usize = 255;
/// Comes before the hash that ends an altered name.
const ALTERED: &str = "…#";

#[derive(Default)]
pub struct Snapshot {
    pub view: Arc<ClusterView>,
    catalog: Option<Arc<Catalog>>,
    replicas: HashMap<PartitionKey, ReplicaOutline>,
    /// The groups that this broker coordinates.
    pub groups: Vec<GroupOutline>,
    group_bytes: usize,
    pub disks: Vec<DiskSpace>,
    /// A shard has not answered in time.
    pub lacks_a_shard: bool,
}

#[derive(serde::Serialize)]
pub struct DiskSpace {
    pub directory: String,
    pub size: u64,
    pub free: u64,
}

pub struct Collector {
    health: Arc<Health>,
    /// For each shard: the queue for its reply, and whether a reply is outstanding.
    replies: Vec<Arc<ArrayQueue<Box<Survey>>>>,
    is_pending: Vec<bool>,
}

impl Collector {
    pub fn new(health: Arc<Health>) -> Self {
        let shards = health.metrics.shards.len();
        let replies = (0..shards).map(|_| Arc::new(ArrayQueue::new(1))).collect();
        Self { health, replies, is_pending: vec![false; shards] }
    }

    pub fn collect(&mut self) -> Snapshot {
        let catalog = self.health.shards.as_ref().map(|shards| shards.catalog.load_full());
        let mut snapshot = Snapshot {
            view: self.health.view.load_full(),
            disks: self.health.disks.iter().filter_map(|it| disk(it.dir())).collect(),
            catalog: catalog.clone(),
            ..Snapshot::default()
        };
        let Some(catalog) = catalog else { return snapshot };
        let mut surveys: Vec<Box<Survey>> = self.replies.iter().map(|_| Box::default()).collect();
        for target in catalog.coordinators(OFFSETS_TOPIC) {
            surveys[target.owner.index()].coordinators.push(target.key);
        }
        for target in catalog.topics().flat_map(|local| local.targets.iter().flatten()) {
            surveys[target.owner.index()].keys.push(target.key);
        }
        snapshot.replicas.reserve(surveys.iter().map(|survey| survey.keys.len()).sum());
        let deadline = Instant::now() + TOTAL_TIMEOUT;
        for (shard, survey) in surveys.into_iter().enumerate() {
            snapshot.lacks_a_shard |= self.complete(shard, survey, deadline, &mut snapshot).is_none();
        }
        snapshot
    }

    fn complete(
        &mut self,
        shard: usize,
        mut survey: Box<Survey>,
        deadline: Instant,
        snapshot: &mut Snapshot,
    ) -> Option<()> {
        survey.replicas.reserve(SURVEY_STEPS);
        loop {
            if snapshot.lacks_groups() {
                survey.coordinators.clear();
            }
            if survey.coordinators.is_empty() && survey.keys.is_empty() {
                return Some(());
            }
            survey = self.ask(shard, survey, deadline.min(Instant::now() + SHARD_TIMEOUT))?;
            snapshot.replicas.extend(survey.replicas.drain(..));
            survey.outlines.groups.drain(..).for_each(|group| snapshot.add_group(group));
        }
    }

    /// A shard whose reply is outstanding is not asked again, so requests cannot pile up in its mailbox.
    fn ask(&mut self, shard: usize, survey: Box<Survey>, deadline: Instant) -> Option<Box<Survey>> {
        let (reply, is_pending) = (&self.replies[shard], &mut self.is_pending[shard]);
        *is_pending &= reply.pop().is_none();
        if *is_pending || Instant::now() >= deadline {
            return None;
        }
        let request = Message::Command(Command::Survey(survey, (reply.clone(), thread::current())));
        self.health.shards.as_ref()?.mailboxes.of(ShardId(shard as u16)).try_post(vec![request]).ok()?;
        *is_pending = true;
        loop {
            if let Some(answer) = reply.pop() {
                *is_pending = false;
                return Some(answer);
            }
            thread::park_timeout(deadline.checked_duration_since(Instant::now())?);
        }
    }
}

impl Snapshot {
    pub fn replica(&self, (topic, index): PartitionId) -> Option<&ReplicaOutline> {
        self.replicas.get(&self.catalog.as_ref()?.by_id(topic).ok()?.target(index).ok()?.key)
    }

    /// How far `offset` is behind the high watermark, if this broker has an in-sync replica.
    pub fn lag(&self, partition: PartitionId, offset: i64) -> Option<i64> {
        let replica = self.replica(partition).filter(|replica| replica.is_in_sync && offset >= 0)?;
        Some((replica.high_watermark - offset).max(0))
    }

    pub fn topic_name(&self, (topic, _): PartitionId) -> Option<&str> {
        self.view.image.topic_by_id(topic).map(|topic| topic.name.as_str())
    }

    pub fn lacks_groups(&self) -> bool {
        self.group_bytes >= MAX_GROUP_BYTES
    }

    fn add_group(&mut self, mut group: GroupOutline) {
        let line = LINE_BYTES + group.id.len().min(MAX_NAME_BYTES);
        let topics: usize =
            group.offsets.iter().filter_map(|(id, _)| self.topic_name(*id)).map(str::len).sum();
        let clients: usize = group.clients.iter().map(String::len).sum();
        self.group_bytes += line * (1 + group.offsets.len()) + topics + clients;
        match self.groups.last_mut() {
            Some(last) if last.id == group.id => last.offsets.append(&mut group.offsets),
            _ => self.groups.push(group),
        }
    }
}

fn disk(path: &Path) -> Option<DiskSpace> {
    let (size, free) = disk_space(path).ok()?;
    Some(DiskSpace { directory: path.display().to_string(), size, free })
}

/// A name that a client chose. One that is too long or would not print is altered, and ends in a hash of itself,
/// so that no two look the same.
pub fn presentable(name: &str) -> Cow<'_, str> {
    let would_not_print = |character| character != '\n' && is_unprintable(character);
    if name.len() <= MAX_NAME_BYTES && !name.contains(would_not_print) && !name.contains(ALTERED) {
        return name.into();
    }
    let printable = excerpt(name, MAX_NAME_BYTES).replace(would_not_print, "\u{fffd}");
    let hash = digest(&SHA256, name.as_bytes());
    let hash = u64::from_be_bytes(*hash.as_ref().first_chunk().expect("it has 32 bytes"));
    format!("{}{ALTERED}{hash:016x}", excerpt(&printable, MAX_NAME_BYTES - ALTERED.len() - 16)).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_short_printable_and_distinct() {
        for plain in ["", "billing", "<b>\"é\\\n", &"x".repeat(255)] {
            assert_eq!(presentable(plain), plain);
        }
        let long = "é".repeat(16_000);
        let names = [long.clone() + "a", long + "b", "a\0".into(), "a\x1b".into(), presentable("a\0").into()];
        let shown: std::collections::BTreeSet<_> = names.iter().map(|name| presentable(name)).collect();
        assert_eq!(shown.len(), names.len());
        assert!(shown.iter().all(|name| name.len() <= MAX_NAME_BYTES && !name.contains(is_unprintable)));
    }
}
