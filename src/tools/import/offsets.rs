//! Finds the groups whose committed offsets spool would expire, and Kafka might have kept.
//!
//! Their consumers would start over, or skip to the end. A coordinator's own rules decide: each partition of
//! `__consumer_offsets` is loaded into one, which then looks for expired offsets as it would after the start.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::plan::{Job, Replica};
use super::retention::UNTIL_START_MS;
use super::segments::{self, Step};
use super::{Error, Observer, Result, some_of, visit_records};
use crate::broker::coordinator::group::Coordinator;
use crate::broker::coordinator::state_machine::{
    Effects, Environment, Outlines, StateMachine, StoredRecord, Time,
};
use crate::cluster::controller::OFFSETS_TOPIC;
use crate::cluster::metadata::{Image, Record, Topic};
use crate::config::Settings;
use crate::io::wall_clock_ms;
use crate::protocol::batch::HEADER_LEN;
use crate::protocol::marker::Marker;
use crate::protocol::wire::Malformed;

const RETENTION: &str = "offsets.retention.minutes";

/// The message that names the groups whose offsets would expire, and the remedy. `None` if there are none.
pub fn problem(
    topics: &[Topic],
    jobs: &[Job],
    settings: &Settings,
    observer: &dyn Observer,
) -> Result<Option<String>> {
    if settings.describe_broker().iter().any(|setting| setting.name == RETENTION && !setting.is_default()) {
        return Ok(None);
    }
    let env = Environment {
        settings: &settings.groups,
        image: &Image::from_records(topics.iter().cloned().map(Record::TopicCreated).collect()),
        image_version: 0,
        now: Time { steady_ms: 0, wall_ms: wall_clock_ms() + UNTIL_START_MS },
        room: isize::MAX,
        identity: None,
    };
    let mut at_risk = BTreeSet::new();
    for job in jobs.iter().filter(|job| job.partition.topic == OFFSETS_TOPIC) {
        for replica in job.ranked() {
            match load(replica, job.log_start, observer) {
                // The copy of the partition reports the damage.
                Err(Error::Unreadable(_)) => continue,
                loaded => at_risk.extend(losing_offsets(loaded?, env)),
            }
            break;
        }
    }
    Ok((!at_risk.is_empty()).then(|| {
        format!(
            "retention would delete offsets of the groups {}: the default is 7 days, and Kafka's retention is not \
             among its data; give Kafka's own server.properties with --config, or its {RETENTION} with --override, \
             here and to spool serve",
            some_of(at_risk.iter().map(|group| format!("{group:?}")))
        )
    }))
}

fn load(replica: &Replica, log_start: i64, observer: &dyn Observer) -> Result<Coordinator> {
    let mut coordinator = Coordinator::new(0);
    segments::walk(&replica.segments, log_start, |step| match step {
        _ if observer.is_stopping() => Err(Error::Interrupted),
        Step::Segment(_) => Ok(()),
        Step::Batch(batch) if batch.header.is_control() => {
            let marker = Marker::parse(&batch.header, &batch.bytes[HEADER_LEN..]);
            marker.into_iter().for_each(|marker| coordinator.replay_marker(marker));
            Ok(())
        }
        Step::Batch(batch) => visit_records(&batch, |record| {
            let key = record.key.ok_or(Malformed("a coordinator's record has no key"))?;
            let transaction = batch.header.is_transactional().then_some(batch.header.producer_id);
            coordinator.replay(StoredRecord {
                key,
                value: record.value,
                timestamp: record.timestamp,
                transaction,
            })
        }),
    })?;
    Ok(coordinator)
}

fn losing_offsets(mut coordinator: Coordinator, env: Environment) -> impl Iterator<Item = Arc<str>> {
    coordinator.resume(env, &mut Effects::default());
    let before = count_offsets(&coordinator, env.image);
    coordinator.start_sweep();
    while coordinator.advance(env, &mut Effects::default()) {}
    let after = count_offsets(&coordinator, env.image);
    before.into_iter().filter(move |(id, count)| after.get(id).unwrap_or(&0) < count).map(|(id, _)| id)
}

/// How many offsets each group has in the topics that are imported.
fn count_offsets(coordinator: &Coordinator, image: &Image) -> BTreeMap<Arc<str>, usize> {
    let (mut outlines, mut steps) = (Outlines::default(), usize::MAX);
    coordinator.outline(image, &mut outlines, &mut steps);
    outlines.groups.into_iter().map(|group| (group.id, group.offsets.len())).collect()
}
