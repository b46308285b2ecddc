//! Which partitions `accept-loss` acts on, and what follows for their records and their readers.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Serialize;

use crate::client::{Client, Isolation, Partition, Topic, TopicPartition};
use crate::cluster::metadata::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use crate::protocol::extension::{Cause, ClusterReport, OutageReport};
use crate::tools::bench::units;
use crate::tools::console::cluster::diagnosis::{damage_of, damaged_in_all, offsets_text, outage_advice};
use crate::tools::console::output::joined;

const OF_GROUPS: &str = "A group whose commits are lost goes back to an older one or, with none left, starts as its \
    auto.offset.reset says. With latest, the default, it SKIPS every record that it has not read yet. Which groups \
    those are is lost too: stop the consumers, and set their offsets with `spool groups reset-offsets` before they \
    start again.";
const OF_TRANSACTIONS: &str = "Coordinators forget transactional ids, whose producers fail and must be restarted, and \
    an older instance of one may not be fenced. A transaction that was being committed may end up committed in some \
    partitions and aborted in others.";
const OF_READERS: &str = "New records reuse the lost offsets. Committed offsets beyond the loss go back by themselves. \
    Restart any consumer that is running, or keeps its offsets elsewhere, from that point: one that does not check \
    leader epochs may skip new records.";

#[derive(Serialize)]
pub struct Loss {
    #[serde(flatten)]
    at: TopicPartition,
    /// The log that is kept, if the partition has no leader.
    tail: Option<Tail>,
    /// Damaged offsets, which are given up unless a running replica has them.
    damaged: Vec<Range<i64>>,
}

#[derive(Serialize)]
struct Tail {
    broker: i32,
    end_offset: i64,
    /// Below `end_offset` if the log is from before an earlier loss.
    lost_from: i64,
    committed_offset: Option<i64>,
    /// The running brokers whose logs are truncated to the one that is kept.
    truncated: Vec<i32>,
}

/// A group whose offset is beyond the end of the log that is kept.
#[derive(Serialize)]
pub struct Rewind {
    group: String,
    #[serde(flatten)]
    at: TopicPartition,
    offset: i64,
    end_offset: i64,
}

#[derive(Default)]
pub struct Plan {
    pub losses: Vec<Loss>,
    pub rewinds: Vec<Rewind>,
    /// The partitions that stay offline, each with the reason.
    pub left: Vec<(TopicPartition, String)>,
    /// The partitions whose damaged records are not given up, since a replica outside the ISR may have them.
    spared: Vec<TopicPartition>,
    may_lack_groups: bool,
}

/// The replica whose log the partition continues from, or why there is none.
fn tail(
    outage: &OutageReport,
    partition: &Partition,
    is_named: bool,
    keep: Option<i32>,
) -> Result<Tail, String> {
    let is_decided = match outage.cause {
        Cause::Lost => true,
        Cause::Waiting => is_named,
        Cause::Diverged => keep.is_some(),
        Cause::Electing | Cause::Failed | Cause::Unknown => false,
    };
    let kept = outage.logs.iter().find(|log| keep.is_none_or(|keep| keep == log.broker));
    match (kept, keep) {
        (Some(kept), _) if is_decided => {
            let differing = outage.logs.iter().filter(|log| {
                log.end_offset > kept.end_offset
                    || (outage.cause == Cause::Diverged && log.broker != kept.broker)
            });
            Ok(Tail {
                broker: kept.broker,
                end_offset: kept.end_offset,
                lost_from: kept.kept_offset,
                committed_offset: outage.committed_offset,
                truncated: differing.map(|log| log.broker).collect(),
            })
        }
        (None, Some(keep)) => Err(format!("broker {keep} has no running replica of it")),
        _ => Err(outage_advice(partition, Some(outage))),
    }
}

impl Plan {
    /// Records that a stopped broker may have are given up only for partitions that the user has named.
    pub fn new(
        report: &ClusterReport,
        topics: &[Topic],
        is_selected: impl Fn(&TopicPartition) -> bool,
        is_named: bool,
        keep: Option<i32>,
    ) -> Self {
        let outages = report.outages.iter().flatten();
        let outages: BTreeMap<_, _> = outages.map(|one| ((one.topic.as_str(), one.partition), one)).collect();
        let mut plan = Self::default();
        for (at, partition) in topics.iter().flat_map(Topic::each_partition).filter(|(at, _)| is_selected(at))
        {
            let outage = outages.get(&(at.topic.as_str(), at.partition));
            let damage = damage_of(report, &at);
            let has_damage = damage.iter().any(|one| !one.given_up);
            let sources = if is_named { &partition.isr } else { &partition.replicas };
            match outage.map(|outage| tail(outage, partition, is_named, keep)) {
                Some(Ok(tail)) => {
                    let damaged = damaged_in_all(damage, &[tail.broker]);
                    plan.losses.push(Loss { at, tail: Some(tail), damaged });
                }
                Some(Err(why)) => plan.left.push((at, why)),
                None if has_damage && partition.leader.is_some() => {
                    let damaged = damaged_in_all(damage, sources);
                    if !damaged.is_empty() {
                        plan.losses.push(Loss { at, tail: None, damaged });
                    } else if !damaged_in_all(damage, &partition.isr).is_empty() {
                        plan.spared.push(at);
                    }
                }
                None => {}
            }
        }
        plan
    }

    pub fn partitions(&self) -> Vec<TopicPartition> {
        self.losses.iter().map(|loss| loss.at.clone()).collect()
    }

    /// Finds the groups whose offsets go back. A coordinator that does not answer promptly is left out.
    pub fn find_groups(&mut self, client: &mut Client) {
        let tails = self.losses.iter().filter_map(|loss| Some((&loss.at, loss.tail.as_ref()?.lost_from)));
        let ends: BTreeMap<_, _> = tails.collect();
        if ends.is_empty() {
            return;
        }
        let groups = client.briefly(Client::groups);
        self.may_lack_groups = groups.is_err();
        for group in groups.unwrap_or_default() {
            let offsets = client.briefly(|client| client.committed(&group.id, Isolation::Uncommitted));
            self.may_lack_groups |= offsets.is_err();
            for (topic, partitions) in offsets.unwrap_or_default() {
                for (partition, offset) in partitions {
                    let at = TopicPartition::new(&topic, partition);
                    if let Some(&end_offset) = ends.get(&at).filter(|end| **end < offset) {
                        self.rewinds.push(Rewind { group: group.id.clone(), at, offset, end_offset });
                    }
                }
            }
        }
    }

    /// What the user is told of the loss, as one sentence or paragraph for each consequence.
    pub fn consequences(&self) -> Vec<String> {
        let mut lines: Vec<_> = self.losses.iter().flat_map(Loss::consequences).collect();
        lines.extend(self.rewinds.iter().map(|Rewind { group, at, offset, end_offset }| {
            let bound = if *end_offset > 0 { ", or before" } else { "" };
            format!("{at}: group {group} goes back from offset {offset} to {end_offset}{bound}.")
        }));
        lines.extend(self.spared.iter().map(|at| format!("{at}: a replica outside the ISR may have the damaged records. If none has, give them up with \
                 --topic {}:{}.", at.topic, at.partition)));
        if self.may_lack_groups {
            lines.push("Some groups could not be asked for their offsets, and may go back too.".to_owned());
        }
        if self.losses.iter().any(|loss| loss.tail.is_some()) {
            lines.push(OF_READERS.to_owned());
        }
        for (topic, meaning) in [(OFFSETS_TOPIC, OF_GROUPS), (TRANSACTIONS_TOPIC, OF_TRANSACTIONS)] {
            if self.losses.iter().any(|loss| loss.at.topic == topic) {
                lines.push(format!("{topic} loses records. {meaning}"));
            }
        }
        lines
    }

    pub fn error_message(&self) -> Option<String> {
        let ((at, why), rest) = self.left.split_first()?;
        let more =
            format!("; `spool cluster status` explains {}", units::plural(rest.len(), "more partition"));
        Some(format!("{at} stays offline: {why}{}", if rest.is_empty() { "" } else { &more }))
    }
}

impl Loss {
    fn consequences(&self) -> Vec<String> {
        let (at, mut lines) = (&self.at, Vec::new());
        if let Some(Tail { broker, end_offset, lost_from, committed_offset, truncated }) = &self.tail {
            let mut line = format!(
                "{at}: goes on from the log of broker {broker}. Every record from offset {lost_from} on is lost"
            );
            if lost_from < end_offset {
                line += &format!(
                    ": that log is from before an earlier loss, and its records {lost_from}-{}, which were given \
                     up then, come back",
                    end_offset - 1
                );
            }
            if let Some(committed) = committed_offset.filter(|committed| committed > end_offset) {
                line +=
                    &format!(", and those up to offset {} are known to have been committed", committed - 1);
            }
            if !truncated.is_empty() {
                line += &format!(". The brokers {} drop the records in which they differ", joined(truncated));
            }
            lines.push(line + ".");
        }
        if !self.damaged.is_empty() {
            lines.push(format!(
                "{at}: the damaged records at offsets {} are lost unless a running replica has them, and readers \
                 pass over them.",
                offsets_text(&self.damaged)
            ));
        }
        lines
    }
}
