//! The next catalog. Nobody sees a change to it before [`CatalogWriter::publish`].

use std::path::PathBuf;
use std::sync::Arc;

use arc_swap::ArcSwap;

use super::opening::Assigned;
use super::settings_log::{log_changes, log_groups, log_topics};
use super::{OfflineReplicas, ShardSet};
use crate::broker::catalog::{Catalog, LocalTopic};
use crate::broker::ids::Target;
use crate::cluster::metadata::{Image, PartitionId, Topic};
use crate::config::{Settings, TopicSettings, check_broker_overrides, check_topic_overrides};
use crate::storage::{DataDirs, ShutdownRecord};

pub struct CatalogWriter {
    catalog: Catalog,
    published: Arc<ArcSwap<Catalog>>,
    /// The settings of the start, without the overrides in the metadata.
    settings: Arc<Settings>,
}

/// A replica that no longer belongs here, with its topic as it was before.
pub struct Removed {
    pub topic: Arc<Topic>,
    pub index: usize,
    /// `None` if it was not open.
    pub target: Option<Target>,
}

impl Removed {
    pub fn id(&self) -> PartitionId {
        (self.topic.id, self.index as i32)
    }
}

impl CatalogWriter {
    pub fn new(published: Arc<ArcSwap<Catalog>>, dirs: &DataDirs, record: Arc<ShutdownRecord>) -> Self {
        let mut catalog = Catalog::clone(&published.load());
        assert_eq!(catalog.image.index, 0, "the catalog has one writer");
        catalog.directories = dirs.all().iter().map(|dir| dir.disk.clone()).collect();
        catalog.shutdown_record = Some(record);
        Self { settings: catalog.settings.clone(), catalog, published }
    }

    pub fn current(&self) -> &Catalog {
        &self.catalog
    }

    /// The shards get a catalog before any client can act on it.
    pub fn publish(&self, shards: &ShardSet) {
        let catalog = Arc::new(self.catalog.clone());
        shards.follow(&catalog);
        self.published.store(catalog);
    }

    pub fn set_missing_directories(&mut self, missing: Vec<PathBuf>) {
        self.catalog.missing_directories = missing;
    }

    /// Leaves the topics as they are. Returns whether the broker's settings have changed.
    pub fn set_image(&mut self, image: &Arc<Image>, broker_epoch: Option<i64>) -> bool {
        self.catalog.broker_epoch = broker_epoch;
        let before = std::mem::replace(&mut self.catalog.image, image.clone());
        assert!(image.index >= before.index, "the metadata has gone back");
        if before.index > 0 {
            log_topics(&before, image);
        }
        log_groups(&before, image, &self.settings.groups);
        let (own, mut has_changed) = (Some(self.settings.node_id), false);
        for (node, owner) in [(None, "every broker"), (own, "this broker")] {
            let (before, after) = (before.broker_overrides(node), image.broker_overrides(node));
            log_changes(owner, before, after, check_broker_overrides);
            has_changed |= before != after;
        }
        if has_changed {
            let (cluster, own) = (image.broker_overrides(None), image.broker_overrides(own));
            let (settings, reasons) = self.settings.with_overrides_or_reasons(cluster, own);
            reasons.iter().for_each(|reason| tracing::warn!("{reason}"));
            self.catalog.settings = Arc::new(settings);
        }
        has_changed
    }

    /// Takes out deleted topics, and replicas that have moved away.
    pub fn remove_unassigned(&mut self) -> Vec<Removed> {
        let (image, mut removed) = (self.catalog.image.clone(), Vec::new());
        let has_changed = |local: &&Arc<LocalTopic>| {
            image.topic_by_id(local.topic.id).is_none_or(|topic| !Arc::ptr_eq(topic, &local.topic))
        };
        for local in self.catalog.topics().filter(has_changed).cloned().collect::<Vec<_>>() {
            let mut local = LocalTopic::clone(&local);
            for (index, (id, state)) in local.topic.each_partition().enumerate() {
                if state.replicas.contains(&local.node_id) && !image.is_assigned(id, local.node_id) {
                    local.directories.get_mut(index).map(Option::take);
                    let target = local.targets.get_mut(index).and_then(Option::take);
                    removed.push(Removed { topic: local.topic.clone(), index, target });
                }
            }
            match image.topic_by_id(local.topic.id) {
                Some(_) => self.catalog.insert(local),
                None => self.catalog.remove(&local.topic),
            }
        }
        removed
    }

    /// Gives the topics their new metadata. Returns the open replicas whose settings change.
    pub fn update_topics(&mut self, defaults_changed: bool) -> Vec<(Target, TopicSettings)> {
        let changed = |local: &Arc<LocalTopic>| {
            let topic = self.catalog.image.topic_by_id(local.topic.id)?;
            (defaults_changed || !Arc::ptr_eq(topic, &local.topic)).then(|| (local.clone(), topic.clone()))
        };
        let mut changes = Vec::new();
        for (local, topic) in self.catalog.topics().filter_map(changed).collect::<Vec<_>>() {
            let owner = format!("topic {}", topic.name);
            log_changes(&owner, &local.topic.overrides, &topic.overrides, check_topic_overrides);
            let settings = topic.settings(&self.catalog.settings);
            if settings != local.settings {
                changes.extend(local.targets.iter().flatten().map(|target| (*target, settings)));
            }
            self.catalog.insert(LocalTopic { topic, settings, ..LocalTopic::clone(&local) });
        }
        changes
    }

    /// Enters new topics and partitions, unless they wait for folders here.
    pub fn add_partitions(&mut self, offline: &OfflineReplicas) {
        for topic in self.catalog.image.clone().topics() {
            let entered = self.catalog.by_id(topic.id).map_or(0, |local| local.targets.len());
            if entered < topic.partitions.len()
                && self
                    .unopened_of(topic, offline)
                    .all(|it| it.index < entered || offline.has_no_folder(it.id()))
            {
                self.edit_topic(topic, |_| {});
            }
        }
    }

    /// Edits the topic's entry, or a new one, which has a place for every partition.
    pub fn edit_topic(&mut self, topic: &Arc<Topic>, edit: impl FnOnce(&mut LocalTopic)) {
        let new = || LocalTopic {
            topic: topic.clone(),
            settings: topic.settings(&self.catalog.settings),
            targets: Vec::new(),
            directories: Vec::new(),
            node_id: self.settings.node_id,
        };
        let mut local = self.catalog.by_id(topic.id).map_or_else(|_| new(), |local| LocalTopic::clone(local));
        local.targets.resize(topic.partitions.len(), None);
        local.directories.resize(topic.partitions.len(), None);
        edit(&mut local);
        self.catalog.insert(local);
    }

    /// The replica and the index of its data directory, if it is open.
    pub fn open_replica(&self, (topic_id, index): PartitionId) -> Option<(Assigned<'_>, usize)> {
        let (local, index) = (self.catalog.by_id(topic_id).ok()?, index as usize);
        (*local.targets.get(index)?)?;
        Some((Assigned { topic: &local.topic, index }, local.directories[index]?))
    }

    /// Marks the replica as closed, and returns where it was if it was open.
    pub fn take_target(&mut self, (topic_id, index): PartitionId) -> Option<Target> {
        let mut local = LocalTopic::clone(self.catalog.by_id(topic_id).ok()?);
        let target = local.targets.get_mut(index as usize)?.take();
        self.catalog.insert(local);
        target
    }

    pub fn forget_directory(&mut self, (topic_id, index): PartitionId) {
        let mut local = LocalTopic::clone(self.catalog.by_id(topic_id).expect("the replica was open"));
        local.directories[index as usize] = None;
        self.catalog.insert(local);
    }

    /// The replicas that belong here and have yet to be opened, each topic's together.
    pub fn unopened<'a>(&self, image: &'a Image, offline: &OfflineReplicas) -> Vec<Assigned<'a>> {
        image.topics().flat_map(|topic| self.unopened_of(topic, offline)).collect()
    }

    fn unopened_of<'a>(
        &self,
        topic: &'a Arc<Topic>,
        offline: &OfflineReplicas,
    ) -> impl Iterator<Item = Assigned<'a>> {
        let targets = self.catalog.by_id(topic.id).map_or(&[][..], |local| &local.targets);
        (0..topic.partitions.len()).map(move |index| Assigned { topic, index }).filter(move |replica| {
            targets.get(replica.index).is_none_or(Option::is_none)
                && replica.state().replicas.contains(&self.settings.node_id)
                && !offline.until_restart().contains(&replica.id())
        })
    }
}
