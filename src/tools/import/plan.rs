//! Decides which replica of each partition is copied, and into which directory.
//!
//! Only a replica that Kafka could elect has every committed record. Of those the one with the latest epoch, and
//! then the longest, has all that any of them has and that Kafka would keep.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;

use super::kraft::{Metadata, OF_TOPIC, Partition};
use super::segments::{self, SegmentFile};
use super::source::{Folder, Source};
use super::{Error, Observer, Options, Result, refuse, some_of};
use crate::cluster::metadata::Topic;
use crate::config::{Settings, TopicSettings};
use crate::storage::{DataDir, LogError, PartitionFolder, disk_space};

pub struct Replica<'a> {
    pub source: &'a Source,
    pub folder: &'a Folder,
    pub segments: Vec<SegmentFile>,
}

/// One partition to copy.
pub struct Job<'a> {
    pub partition: PartitionFolder<'a>,
    pub settings: TopicSettings,
    /// Never empty.
    pub replicas: Vec<Replica<'a>>,
    /// The log start offset in Kafka's checkpoint files. A replica may start later.
    pub log_start: i64,
}

impl Job<'_> {
    pub fn name(&self) -> String {
        format!("{}-{}", self.partition.topic, self.partition.index)
    }

    /// The size of its largest replica.
    fn measure(&self, size: fn(&SegmentFile) -> u64) -> u64 {
        let bytes = |replica: &Replica| {
            segments::from_offset(&replica.segments, self.log_start).iter().map(size).sum()
        };
        self.replicas.iter().map(bytes).max().unwrap_or(0)
    }

    pub fn bytes(&self) -> u64 {
        self.measure(|segment| segment.size)
    }

    /// The replicas, with the most complete first. It reads the last segment of each, if there is a choice.
    pub fn ranked(&self) -> Vec<&Replica<'_>> {
        let mut replicas: Vec<_> = self.replicas.iter().collect();
        if replicas.len() > 1 {
            replicas.sort_by_cached_key(|replica| {
                let last = replica.segments.iter().rposition(|segment| segment.size > 0).unwrap_or(0);
                // One that cannot be read may be the best. It is tried first, so that its damage is reported.
                let tail = segments::walk(&replica.segments[last..], 0, |_| Ok(()));
                Reverse(tail.map_or((i32::MAX, 0), |tail| (tail.leader_epoch, tail.end_offset)))
            });
        }
        replicas
    }
}

/// The brokers that may be elected without loss, or failing those, the ones that Kafka would turn to.
fn electable(partition: &Partition) -> Vec<i32> {
    let complete = [&partition.isr[..], &partition.eligible].concat();
    let sets = [&complete, &partition.last_known_eligible, &partition.replicas];
    sets.into_iter().find(|set| !set.is_empty()).cloned().unwrap_or_default()
}

type Found<'a> = Vec<(&'a Source, &'a Folder)>;

/// The folders of each partition that Kafka's metadata has.
fn find_folders<'a>(
    sources: &'a [Source],
    kafka: &'a Metadata,
    observer: &dyn Observer,
) -> BTreeMap<(&'a str, i32), Found<'a>> {
    let by_name: BTreeMap<_, _> = kafka.topics.values().map(|topic| (topic.name.as_str(), topic)).collect();
    let (mut found, mut strays) = (BTreeMap::<_, Found>::new(), Vec::new());
    for (source, folder) in sources.iter().flat_map(|source| source.folders.iter().map(move |f| (source, f)))
    {
        let topic = match folder.topic_id {
            Some(id) => kafka.topics.get(&id),
            None => by_name.get(folder.topic.as_str()).copied(),
        };
        match topic.filter(|topic| topic.partitions.contains_key(&folder.index)) {
            Some(topic) => {
                found.entry((topic.name.as_str(), folder.index)).or_default().push((source, folder))
            }
            None => strays.push(folder.path.display()),
        }
    }
    if !strays.is_empty() {
        observer.warn(&format!("left out, since Kafka's metadata has no such topic: {}", some_of(strays)));
    }
    found
}

/// The folders that Kafka would serve the partition from.
fn replicas_of<'a>(partition: &Partition, found: &Found<'a>) -> Found<'a> {
    let counts = |(source, folder): &(&Source, &Folder)| {
        let Some(position) = partition.replicas.iter().position(|id| *id == source.node_id) else {
            return false;
        };
        // A future folder is whole only once the metadata names its directory, and needed only if the broker
        // stopped between taking the old folder away and renaming this one.
        let has_old =
            found.iter().any(|(other, folder)| other.node_id == source.node_id && !folder.is_future);
        let is_assigned =
            source.directory_id.is_some_and(|id| partition.directories.get(position) == Some(&id));
        !folder.is_future || (is_assigned && !has_old)
    };
    found.iter().copied().filter(counts).collect()
}

pub fn jobs<'a>(
    options: &Options,
    sources: &'a [Source],
    kafka: &'a Metadata,
    topics: &'a [Topic],
    settings: &Settings,
    observer: &dyn Observer,
) -> Result<Vec<Job<'a>>> {
    let found = find_folders(sources, kafka, observer);
    let (mut jobs, mut missing, mut behind, mut wanted) =
        (Vec::new(), Vec::new(), Vec::new(), BTreeSet::new());
    for topic in topics {
        let topic_settings = settings.topic(&topic.overrides);
        for (&index, partition) in &kafka.topics[&topic.id].partitions {
            let all =
                found.get(&(topic.name.as_str(), index)).map_or_else(Vec::new, |f| replicas_of(partition, f));
            let (name, electable) = (format!("{}-{index}", topic.name), electable(partition));
            let mut chosen: Found =
                all.iter().copied().filter(|(source, _)| electable.contains(&source.node_id)).collect();
            if chosen.is_empty() {
                if all.is_empty() { &mut missing } else { &mut behind }.push(name);
                wanted.extend(electable);
                chosen.clone_from(&all);
            }
            chosen.sort_by_key(|(source, _)| source.node_id != partition.leader);
            let log_start =
                chosen.iter().map(|(source, _)| source.log_starts.of(&topic.name, index)).fold(0, i64::max);
            let replicas = chosen.into_iter().map(|(source, folder)| {
                segments::list(&folder.path).map(|segments| Replica { source, folder, segments })
            });
            jobs.push(Job {
                partition: PartitionFolder { topic: &topic.name, topic_id: topic.id, index },
                settings: topic_settings,
                replicas: replicas.collect::<Result<_>>()?,
                log_start,
            });
        }
    }
    let add = format!("add every data directory of broker {}", some_of(wanted));
    if !missing.is_empty() {
        refuse!(
            "no directory has these partitions: {}; {add}, or leave their topics out with --exclude",
            some_of(missing)
        );
    }
    if !behind.is_empty() {
        let problem = format!("the directories have no replica that was in sync of {}", some_of(behind));
        if !options.unclean {
            refuse!("{problem}; {add}, or pass --unclean to give up the records that the others lack");
        }
        observer.warn(&format!("{problem}, so their last records may be missing"));
    }
    check_all_is_local(&jobs, kafka)?;
    warn_of_absent_brokers(sources, kafka, observer);
    // The large ones first, so that the threads end together and the directories fill evenly.
    jobs.sort_by_cached_key(|job| Reverse(job.bytes()));
    Ok(jobs)
}

fn check_all_is_local(jobs: &[Job], kafka: &Metadata) -> Result {
    let is_partly_remote = |job: &&Job| {
        let starts_late =
            |replica: &Replica| replica.segments.first().is_some_and(|s| s.base_offset > job.log_start);
        let settings = kafka.settings_of(OF_TOPIC, job.partition.topic);
        settings.get("remote.storage.enable").is_some_and(|value| value.trim().eq_ignore_ascii_case("true"))
            && job.replicas.iter().any(starts_late)
    };
    let remote: BTreeSet<_> = jobs.iter().filter(is_partly_remote).map(|job| job.partition.topic).collect();
    if !remote.is_empty() {
        refuse!(
            "the older records of {} are in tiered storage, which spool cannot read; leave these topics out with \
             --exclude, and copy them with MirrorMaker",
            some_of(remote)
        );
    }
    Ok(())
}

fn warn_of_absent_brokers(sources: &[Source], kafka: &Metadata, observer: &dyn Observer) {
    let partitions = kafka.topics.values().flat_map(|topic| topic.partitions.values());
    let mut absent: BTreeSet<_> =
        partitions.flat_map(|partition| partition.replicas.iter().copied()).collect();
    absent.retain(|id| sources.iter().all(|source| source.node_id != *id));
    if !absent.is_empty() {
        observer.warn(&format!(
            "no directory of broker {} is given; if Kafka ran there for longer, what it took last is missing",
            some_of(absent)
        ));
    }
}

/// The index of the directory for each job: the one with the most room left by then.
pub fn place(jobs: &[Job], dirs: &[DataDir]) -> Result<Vec<usize>> {
    let (mut room, mut shares) = (BTreeMap::new(), Vec::new());
    for path in dirs.iter().map(DataDir::path) {
        let inspect = || Ok((std::fs::metadata(path)?.dev(), disk_space(path)?.1));
        let (device, free) = inspect()
            .map_err(|source| Error::Target(LogError::Io { action: "inspect", path: path.into(), source }))?;
        room.insert(device, free);
        shares.push((device, 0, 0));
    }
    let free: u64 = room.values().sum();
    let needs: Vec<_> = jobs.iter().map(|job| job.measure(|segment| segment.disk_bytes)).collect();
    let mut places = Vec::new();
    for (job, need) in jobs.iter().zip(&needs) {
        let (index, (device, bytes, count)) = (shares.iter_mut().enumerate())
            .min_by_key(|(_, (device, bytes, count))| (Reverse(room[device]), *bytes, *count))
            .expect("there is a directory");
        let Some(left) = room[&*device].checked_sub(*need) else {
            refuse!(
                "there is no room for {}: the logs take {} MiB, and the new directories have {} MiB free; add a \
                 directory on another disk to --to",
                job.name(),
                needs.iter().sum::<u64>().div_ceil(1 << 20),
                free >> 20
            );
        };
        room.insert(*device, left);
        (*bytes, *count) = (*bytes + need, *count + 1);
        places.push(index);
    }
    Ok(places)
}
