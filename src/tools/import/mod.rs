//! Copies the data directories of a stopped Kafka into new ones for one node of spool.
//!
//! It only reads the sources. It refuses what it can before it copies anything, and the new directories are
//! either whole or refused by a broker. Each thread holds one batch in memory, and the check of offsets holds the
//! groups of one partition. `docs/migration.md` is the manual.

mod access;
mod copy;
mod groups;
mod kraft;
mod metadata_log;
mod offsets;
mod plan;
mod retention;
mod segments;
mod source;
mod transactions;
mod translation;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use serde::Serialize;
use uuid::Uuid;

use crate::cluster::controller::{COORDINATOR_TOPICS, TRANSACTIONS_TOPIC};
use crate::cluster::metadata::{Founding, Member, PartitionId, Record, Topic, VoterState};
use crate::cluster::raft::{LogId, Quorum};
use crate::config::ClusterId;
use crate::config::{Level, Overrides, Settings};
use crate::node::in_parallel;
use crate::protocol::contents::{self, StoredRecord};
use crate::protocol::wire::Malformed;
use crate::storage::{LogError, UnfinishedDirs};
use copy::{Copied, Copier};
use plan::Job;
use retention::{Defaults, Retention};
use segments::{Batch, SegmentFile};
use source::Source;
use transactions::Transactions;

/// How many names a message lists.
const NAMED: usize = 10;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Kafka's data directories: every one of log.dirs and metadata.log.dir, of every node
    #[arg(value_name = "KAFKA_DIR", required = true, value_delimiter = ',')]
    sources: Vec<PathBuf>,
    /// Topics to leave out
    #[arg(long, value_name = "TOPIC,...", value_delimiter = ',')]
    exclude: Vec<String>,
    /// Take a replica that was not in sync where there is no other, and give up the records that it lacks
    #[arg(long)]
    unclean: bool,
    /// Leave behind the denials, quotas and settings that cannot be carried over, and let clients do more than in Kafka
    #[arg(long)]
    accept_wider_access: bool,
    /// Let retention delete records that Kafka's settings might have kept
    #[arg(long)]
    accept_expiry: bool,
    /// How many partitions are copied at once
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u8).range(1..=64))]
    threads: u8,
}

/// Takes an import's warnings and progress. It is called from several threads.
pub trait Observer: Sync {
    fn warn(&self, text: &str);
    fn begin(&self, bytes: u64, partitions: usize);
    fn advance(&self, bytes: u64, partitions: usize);
    fn is_stopping(&self) -> bool;
}

/// What was imported. Only `bytes` includes `__consumer_offsets` and `__transaction_state`.
#[derive(Default, Serialize)]
pub struct Report {
    pub cluster_id: String,
    pub topics: usize,
    pub partitions: usize,
    pub records: u64,
    pub bytes: u64,
    /// Changed while Kafka ran, so they come before those of a settings file.
    pub broker_settings: Overrides,
    #[serde(flatten)]
    pub access: access::Counts,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// One of Kafka's files cannot be read. Another replica may be readable.
    #[error(transparent)]
    Unreadable(LogError),
    #[error(transparent)]
    Target(#[from] LogError),
    /// The import must not go on. The message says what to do.
    #[error("{0}")]
    Refused(String),
    #[error("interrupted")]
    Interrupted,
}

type Result<T = (), E = Error> = std::result::Result<T, E>;

macro_rules! refuse {
    ($($message:tt)*) => { return Err($crate::tools::import::Error::Refused(format!($($message)*))) };
}
use refuse;

/// Fills the `log.dirs` of `settings`. `dirs_in_file` are those of the settings file alone, if one is given.
pub fn run(
    options: &Options,
    settings: &Settings,
    dirs_in_file: Option<&[PathBuf]>,
    observer: &dyn Observer,
) -> Result<Report> {
    let sources = open_sources(&options.sources)?;
    check_target(settings, &sources)?;
    let metadata_copies = metadata_log::list(&sources)?;
    let kafka = metadata_log::read_newest(&metadata_copies, observer)?;

    let cluster_id = ClusterId::parse(&sources[0].cluster_id)
        .or_else(|problem| refuse!("the cluster.id in meta.properties {problem}; restore that file"))?;
    let mut records = translation::cluster_records(&cluster_id, &kafka)?;
    if let Some(held) =
        settings.cluster.held_level.filter(|held| records.iter().any(|one| one.level() > *held))
    {
        refuse!(
            "the cluster id {:?} needs a feature level above {held}; remove spool.feature.level",
            cluster_id.text
        );
    }
    let [for_all, own] = translation::broker_settings(&kafka, observer);
    let in_force = settings.with_overrides(&for_all, &own);
    let mut topics = translation::topics(&kafka, options, settings, observer)?;
    let (access, mut wider_access) =
        access::carry_over(&kafka, settings, &mut records, &mut |text| observer.warn(text));
    wider_access.extend(access::other_wider_access(&kafka, settings, [&for_all, &own]));
    records.extend(groups::settings(&kafka, settings, observer));
    if let count @ 1.. = kafka.tokens.len() {
        observer.warn(&format!("NOT carried over: delegation tokens, which spool lacks ({count})"));
    }
    let jobs = plan::jobs(options, &sources, &kafka, &topics, &in_force, observer)?;
    let retention =
        Retention { kafka: &kafka, settings: &in_force, defaults: defaults(options, dirs_in_file) };
    let mut expiries = retention.problems(&topics, &jobs, observer);
    if retention.defaults != Defaults::Kafkas {
        expiries.extend(offsets::problem(&topics, &jobs, &in_force, observer)?);
    }
    let access_flag = "--accept-wider-access to let clients do more than in Kafka";
    let expiry = (expiries, options.accept_expiry, "--accept-expiry to give those records up");
    stop_unless_accepted([(wider_access, options.accept_wider_access, access_flag), expiry], observer)?;

    let mut dirs = UnfinishedDirs::create(&settings.log_dirs, settings.node_id)?;
    let copied = copy_all(&jobs, &mut dirs, options.threads.into(), observer)?;
    sources.iter().try_for_each(Source::check_still_stopped)?;
    metadata_copies.iter().try_for_each(|(folder, segments)| check_unchanged(folder, segments))?;
    for replica in jobs.iter().flat_map(|job| &job.replicas) {
        check_unchanged(&replica.folder.path, &replica.segments)?;
    }

    let broker_settings = for_all.clone().into_iter().chain(own.clone()).collect();
    let report = Report { cluster_id: cluster_id.text, broker_settings, access, ..tally(&topics, &copied) };
    raise_epochs(&mut topics, &copied);
    records.extend(topics.into_iter().map(Record::TopicCreated));
    for (node, overrides) in [(None, for_all), (Some(settings.node_id), own)] {
        if !overrides.is_empty() {
            records.push(Record::BrokerSettingsChanged { node, overrides });
        }
    }
    found_cluster(dirs, settings.node_id, records)?;
    Ok(report)
}

fn defaults(options: &Options, dirs_in_file: Option<&[PathBuf]>) -> Defaults {
    let is_imported = |dir: &PathBuf| options.sources.iter().any(|source| resolved(source) == resolved(dir));
    match dirs_in_file {
        None => Defaults::Unknown,
        Some(dirs) if dirs.iter().any(is_imported) => Defaults::Kafkas,
        Some(_) => Defaults::Uncertain,
    }
}

/// Each of `losses` is a list of problems, whether the operator has accepted them, and the flag for that. One error
/// names them all, so that no flag is passed for one problem and hides another.
fn stop_unless_accepted(losses: [(Vec<String>, bool, &str); 2], observer: &dyn Observer) -> Result {
    let mut stops = Vec::new();
    for (problems, is_accepted, flag) in losses.into_iter().filter(|(problems, ..)| !problems.is_empty()) {
        if is_accepted {
            problems.iter().for_each(|problem| observer.warn(problem));
        } else {
            stops.push(format!("{}; or pass {flag}", problems.join(". Also, ")));
        }
    }
    if stops.is_empty() { Ok(()) } else { Err(Error::Refused(stops.join(". Also, "))) }
}

fn open_sources(paths: &[PathBuf]) -> Result<Vec<Source>> {
    let mut sources: Vec<Source> = Vec::new();
    for path in paths {
        let (source, shown) = (Source::open(path)?, path.display());
        for other in &sources {
            let is_same = source.directory_id.is_some_and(|id| other.directory_id == Some(id));
            if is_same || resolved(path) == resolved(&other.path) {
                refuse!("{shown} is {}, or a copy of it; name each directory once", other.path.display());
            }
            if other.cluster_id != source.cluster_id {
                refuse!(
                    "{shown} and {} belong to different clusters; import one at a time",
                    other.path.display()
                );
            }
        }
        sources.push(source);
    }
    Ok(sources)
}

fn check_target(settings: &Settings, sources: &[Source]) -> Result {
    if !(settings.cluster.is_broker && settings.cluster.is_controller) {
        refuse!(
            "an import founds a cluster on the node that gets the records; set process.roles=broker,controller"
        );
    }
    for target in &settings.log_dirs {
        if let Some(source) =
            sources.iter().find(|source| resolved(target).starts_with(resolved(&source.path)))
        {
            refuse!(
                "cannot import into {}: that would change Kafka's directory {}; name a new directory with --to",
                target.display(),
                source.path.display()
            );
        }
        UnfinishedDirs::check_empty(target)?;
    }
    Ok(())
}

/// Where `path` leads, or would once it is made.
fn resolved(path: &Path) -> PathBuf {
    let mut real = PathBuf::new();
    for part in std::path::absolute(path).unwrap_or_else(|_| path.into()).components() {
        if part == std::path::Component::ParentDir {
            real.pop();
        } else {
            real.push(part);
            real = real.canonicalize().unwrap_or(real);
        }
    }
    real
}

fn copy_all(
    jobs: &[Job],
    dirs: &mut UnfinishedDirs,
    threads: usize,
    observer: &dyn Observer,
) -> Result<BTreeMap<PartitionId, Copied>> {
    let places = plan::place(jobs, dirs.all())?;
    let placed = || jobs.iter().zip(places.iter().copied());
    for index in 0..dirs.all().len() {
        let own = placed().filter(|(_, place)| *place == index).map(|(job, _)| job.partition);
        dirs.create_folders(index, &own.collect::<Vec<_>>())?;
    }
    observer.begin(jobs.iter().map(Job::bytes).sum(), jobs.len());
    let (mut all, mut transactions) = (BTreeMap::new(), Transactions::default());
    // `__transaction_state` comes first, since it decides what becomes of the others' open transactions.
    let (first, rest): (Vec<_>, _) = placed().partition(|(job, _)| job.partition.topic == TRANSACTIONS_TOPIC);
    for phase in [first, rest] {
        let has_failed = AtomicBool::new(false);
        let is_stopping = &|| has_failed.load(Ordering::Relaxed) || observer.is_stopping();
        let (outcomes, _) = in_parallel(phase, threads, |(job, place): (&Job, usize)| {
            if is_stopping() {
                return Err(Error::Interrupted);
            }
            let folder = &dirs.all()[place].folder(job.partition);
            let outcome = Copier { job, folder, transactions: &transactions, observer, is_stopping }.run();
            has_failed.fetch_or(outcome.is_err(), Ordering::Relaxed);
            outcome.map(|copied| ((job.partition.topic_id, job.partition.index), copied))
        });
        // A failure interrupts the other threads, and is the one to report.
        let (interrupted, ended): (Vec<_>, Vec<_>) =
            outcomes.into_iter().partition(|outcome| matches!(outcome, Err(Error::Interrupted)));
        for outcome in ended.into_iter().chain(interrupted) {
            let (partition, mut copied) = outcome?;
            transactions.merge(std::mem::take(&mut copied.transactions));
            all.insert(partition, copied);
        }
    }
    if let open @ [_, ..] = &transactions.open()[..] {
        observer.warn(&format!(
            "these transactional ids have a transaction open: {}; each stays open in spool until its producer ends \
             it or is replaced, or its timeout passes, which counts from its start in Kafka",
            some_of(open)
        ));
    }
    Ok(all)
}

fn check_unchanged(folder: &Path, before: &[SegmentFile]) -> Result {
    let now = segments::list(folder)?;
    if now.len() != before.len() || !now.iter().zip(before).all(|(now, before)| now.is_same_as(before)) {
        refuse!("{} has changed during the import; keep Kafka stopped, and import again", folder.display());
    }
    Ok(())
}

fn tally(topics: &[Topic], copied: &BTreeMap<PartitionId, Copied>) -> Report {
    let mut report = Report { bytes: copied.values().map(|one| one.bytes).sum(), ..Report::default() };
    for topic in topics.iter().filter(|topic| !COORDINATOR_TOPICS.contains(&topic.name.as_str())) {
        report.topics += 1;
        report.partitions += topic.partitions.len();
        report.records += topic.each_partition().map(|(id, _)| copied[&id].records).sum::<u64>();
    }
    report
}

/// Raises leader epochs to the highest in the logs, since clients and followers refuse an older leader epoch, and
/// partitions an older coordinator epoch. The first election raises each epoch once more.
fn raise_epochs(topics: &mut [Topic], copied: &BTreeMap<PartitionId, Copied>) {
    let coordinator_epoch = copied.values().map(|one| one.coordinator_epoch).fold(0, i32::max);
    for topic in topics {
        let least =
            if topic.name == TRANSACTIONS_TOPIC { coordinator_epoch.min(segments::MAX_EPOCH) } else { 0 };
        for (index, state) in (0..).zip(&mut topic.partitions) {
            state.leader_epoch = state.leader_epoch.max(copied[&(topic.id, index)].leader_epoch).max(least);
        }
    }
}

/// Writes the metadata log with this node as the only voter, as its first start would. Others can then join.
fn found_cluster(dirs: UnfinishedDirs, node_id: i32, mut records: Vec<Record>) -> Result {
    let (raft_id, directory_id) = (Uuid::new_v4().as_u64_pair().1, dirs.primary().directory_id);
    // Otherwise the first start raises the level, unless the settings hold it.
    if let Some(level) = records.iter().map(Record::level).max().filter(|level| *level > Level::FIRST) {
        let founding = Founding { id: Uuid::new_v4(), is_from_upgrade: false };
        records.extend([Record::LevelRaised { level }, Record::Founded(founding)]);
    }
    records.push(Record::MemberChanged(Member {
        raft_id,
        node_id,
        directory_id,
        address: None,
        voter_state: VoterState::Voter,
    }));
    Ok(dirs.finish(&Quorum::founding_frames(LogId { raft_id, directory_id }, records))?)
}

fn damaged(path: &Path, position: u64, reason: impl ToString) -> Error {
    Error::Unreadable(LogError::damaged(path, position, reason))
}

fn unreadable<'a>(action: &'static str, path: &'a Path) -> impl Fn(std::io::Error) -> Error + 'a {
    move |source| Error::Unreadable(LogError::Io { action, path: path.into(), source })
}

/// The names in `dir`, sorted. Those that are not UTF-8 are not Kafka's, and are left out.
fn names_in(dir: &Path) -> Result<Vec<String>> {
    crate::storage::list_names(dir).map_err(Error::Unreadable)
}

/// Visits a batch's records. One that cannot be read, or that `visit` refuses, is reported as damage.
fn visit_records(batch: &Batch, mut visit: impl FnMut(StoredRecord) -> Result<(), Malformed>) -> Result {
    let mut outcome = Ok(());
    contents::visit(&batch.header, batch.bytes, &mut Vec::new(), |record| {
        outcome = outcome.and_then(|()| visit(record))
    })
    .map_err(|error| batch.damaged(error))?;
    outcome.map_err(|error| batch.damaged(error))
}

fn some_of(names: impl IntoIterator<Item = impl Display>) -> String {
    let mut names = names.into_iter();
    let first = names.by_ref().take(NAMED).map(|name| name.to_string()).collect::<Vec<_>>().join(", ");
    match names.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}
