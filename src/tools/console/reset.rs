//! Moving and deleting a group's offsets.

use std::collections::{BTreeMap, BTreeSet};

use clap::Args;
use serde::Serialize;

use super::output::{self, cell};
use super::{Result, fail, flags, time, warn};
use crate::client::{Client, Isolation, LogEnd, Offsets, Position};
use crate::io::wall_clock_ms;

#[derive(Args)]
#[group(multiple = false)]
pub struct Target {
    /// Reset to the start of each partition
    #[arg(long)]
    to_earliest: bool,
    /// Reset to the end of each partition
    #[arg(long)]
    to_latest: bool,
    /// Reset to this offset, or to the nearer end of the log if it is outside
    #[arg(long, value_name = "OFFSET", allow_negative_numbers = true)]
    to_offset: Option<i64>,
    /// Reset to the first record from this time on, as in 2025-01-31T12:00:00.000 (UTC)
    #[arg(long, value_name = "TIME", value_parser = time::parse)]
    to_datetime: Option<i64>,
    /// Move the offsets forwards, or backwards if N is negative
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    shift_by: Option<i64>,
    /// Reset to the first record from this long ago on, as in P1DT2H30M
    #[arg(long, value_name = "DURATION", value_parser = time::parse_duration)]
    by_duration: Option<i64>,
    /// Keep the offsets, and give a partition without one the end of its log
    #[arg(long)]
    to_current: bool,
}

impl Target {
    pub fn is_given(&self) -> bool {
        self.to_earliest
            || self.to_latest
            || self.to_current
            || self.to_offset.or(self.to_datetime).or(self.by_duration).or(self.shift_by).is_some()
    }
}

/// A topic, and some of its partitions or else all.
#[derive(Clone)]
pub struct Selection(String, Option<Vec<i32>>);

impl Selection {
    pub fn parse(text: &str) -> Result<Self, String> {
        let Some((topic, list)) = text.split_once(':') else { return Ok(Self(flags::name(text)?, None)) };
        let partitions = list.split(',').map(|index| index.trim().parse()).collect::<Result<_, _>>();
        Ok(Self(flags::name(topic)?, Some(partitions.map_err(|_| "expected TOPIC, or TOPIC:0,1,2")?)))
    }
}

/// The partitions that `selections` name, or if there are none, those in `committed`.
pub fn select(
    client: &mut Client,
    selections: &[Selection],
    committed: &Offsets,
) -> Result<BTreeMap<String, Vec<i32>>> {
    let mut selected: BTreeMap<String, BTreeSet<i32>> = BTreeMap::new();
    if selections.is_empty() {
        selected.extend(
            committed.iter().map(|(topic, offsets)| (topic.clone(), offsets.keys().copied().collect())),
        );
    }
    for Selection(name, partitions) in selections {
        let topic = client.retry(|client| client.topic(name))?;
        let partitions = partitions.clone().unwrap_or_else(|| topic.indexes().collect());
        partitions.iter().try_for_each(|&partition| topic.require(partition))?;
        selected.entry(name.clone()).or_default().extend(partitions);
    }
    Ok(selected.into_iter().map(|(topic, partitions)| (topic, Vec::from_iter(partitions))).collect())
}

#[derive(Serialize)]
pub struct Reset<'a> {
    group: &'a str,
    changed: bool,
    offsets: Vec<Move>,
}

#[derive(Serialize)]
struct Move {
    topic: String,
    partition: i32,
    old_offset: Option<i64>,
    new_offset: i64,
}

/// A group that does not exist is made, so that its first member starts where it should.
pub fn reset<'a>(
    client: &mut Client,
    group: &'a str,
    selections: &[Selection],
    target: &Target,
    execute: bool,
) -> Result<Reset<'a>> {
    let active = client.retry(|client| client.group(group))?.filter(|group| !group.members.is_empty());
    if let Some(state) = active.map(|active| active.state) {
        fail!("group {group} is {state}, and its members would overwrite the offsets; stop them first");
    }
    let committed = client.retry(|client| client.committed(group, Isolation::Committed))?;
    let time = target.to_datetime.or(target.by_duration.map(|ago| wall_clock_ms() - ago));
    let (mut moves, mut offsets) = (Vec::new(), Offsets::new());
    for (topic, partitions) in select(client, selections, &committed)? {
        let mut at = |position| {
            client.retry(|client| client.offsets_at(&topic, &partitions, position, Isolation::Uncommitted))
        };
        let (starts, ends) = (at(Position::End(LogEnd::Earliest))?, at(Position::End(LogEnd::Latest))?);
        let timed = time.map(|time| at(Position::Time(time))).transpose()?;
        for partition in partitions {
            let (start, end) = (starts[&partition], ends[&partition]);
            let old_offset = committed.get(&topic).and_then(|offsets| offsets.get(&partition)).copied();
            let wanted = match (target.shift_by, old_offset) {
                (Some(shift), Some(old_offset)) => old_offset.saturating_add(shift),
                (Some(_), None) => fail!("group {group} has no offset in {topic}-{partition} to shift"),
                (_, Some(old_offset)) if target.to_current => old_offset,
                _ if target.to_earliest => start,
                _ => timed.as_ref().map(|timed| timed[&partition]).or(target.to_offset).unwrap_or(end),
            };
            let new_offset = wanted.max(start).min(end);
            if new_offset != wanted {
                warn(&format!(
                    "{topic}-{partition} runs from {start} to {end}, so {wanted} becomes {new_offset}"
                ));
            }
            offsets.entry(topic.clone()).or_default().insert(partition, new_offset);
            moves.push(Move { topic: topic.clone(), partition, old_offset, new_offset });
        }
    }
    if moves.is_empty() {
        fail!("group {group} has no offsets; name a topic with --topic");
    }
    if execute {
        client.retry(|client| client.commit(group, &offsets))?;
    }
    Ok(Reset { group, changed: execute, offsets: moves })
}

pub fn show(resets: &[Reset], json: bool, is_dry_by_default: bool) -> Result {
    if is_dry_by_default {
        warn("this is a dry run; add --execute to commit the new offsets");
    }
    if json {
        return output::print_json(&resets);
    }
    let rows = resets.iter().flat_map(|reset| {
        reset.offsets.iter().map(|Move { topic, partition, old_offset, new_offset }| {
            let (old, new) = (cell(*old_offset), new_offset.to_string());
            [reset.group.to_owned(), topic.clone(), partition.to_string(), old, new]
        })
    });
    output::print(output::table(["GROUP", "TOPIC", "PARTITION", "OLD-OFFSET", "NEW-OFFSET"], rows))
}

/// Returns whether there was any offset to delete.
pub fn delete(client: &mut Client, group: &str, selections: &[Selection]) -> Result<bool> {
    if client.retry(|client| client.group(group))?.is_none() {
        fail!("group {group} does not exist");
    }
    let committed = client.retry(|client| client.committed(group, Isolation::Committed))?;
    let mut had_any = false;
    for (topic, partitions) in select(client, selections, &committed)? {
        client.retry(|client| client.delete_offsets(group, &topic, &partitions))?;
        had_any |= committed
            .get(&topic)
            .is_some_and(|offsets| partitions.iter().any(|index| offsets.contains_key(index)));
    }
    Ok(had_any)
}
