//! `spool cluster status`. It matters most when something is down, so it shows whatever it can get.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::{Value, json};

use super::diagnosis::{self, LevelBlocker};
use super::snapshot::Snapshot;
use super::voters;
use crate::client::{Client, Move, Moves, Partition, Quorum, Topic, TopicPartition};
use crate::protocol::extension::{Cause, ClusterReport, DamageReport, NodeReport, ReplicaLog};
use crate::tools::bench::units;
use crate::tools::console::output::{self, cell, joined, printable};
use crate::tools::console::{Result, warn};

/// A table is truncated after this many rows. The JSON has them all.
const MOST_ROWS: usize = 20;

#[derive(Default, Serialize)]
struct Status<'a> {
    cluster_id: &'a str,
    quorum: Option<Value>,
    feature_level: Option<u16>,
    nodes: Option<&'a [NodeReport]>,
    level_held_by: Option<Vec<LevelBlocker>>,
    brokers: Vec<BrokerRow<'a>>,
    topic_count: usize,
    partition_count: usize,
    under_replicated: Vec<PartitionState<'a>>,
    under_min_isr: Vec<PartitionState<'a>>,
    offline: Vec<Offline<'a>>,
    damaged: Option<Vec<Damaged<'a>>>,
    /// The topics of which some partition has one replica.
    single_copy_topics: BTreeSet<String>,
    moves: Option<Vec<MoveRow<'a>>>,
}

#[derive(Serialize)]
struct BrokerRow<'a> {
    id: i32,
    address: &'a str,
    rack: Option<&'a str>,
    fenced: bool,
    leaders: usize,
    replicas: usize,
    bytes: Option<u64>,
}

#[derive(Clone, Serialize)]
struct PartitionState<'a> {
    #[serde(flatten)]
    at: TopicPartition,
    #[serde(flatten)]
    partition: &'a Partition,
}

#[derive(Serialize)]
struct Offline<'a> {
    #[serde(flatten)]
    state: PartitionState<'a>,
    cause: Option<Cause>,
    awaited: Option<&'a [i32]>,
    logs: Option<&'a [ReplicaLog]>,
    advice: String,
}

#[derive(Serialize)]
struct Damaged<'a> {
    #[serde(flatten)]
    report: &'a DamageReport,
    advice: &'static str,
}

#[derive(Serialize)]
pub struct MoveRow<'a> {
    #[serde(flatten)]
    at: &'a TopicPartition,
    #[serde(flatten)]
    moving: &'a Move,
}

pub fn move_rows(moves: &Moves) -> Vec<MoveRow<'_>> {
    moves.iter().map(|(at, moving)| MoveRow { at, moving }).collect()
}

pub fn run(client: &mut Client, json: bool) -> Result {
    // Fail at once if no broker answers at the bootstrap address.
    client.retry(Client::broker_ids)?;
    let outcome = client.quorum();
    let quorum = outcome.as_ref().ok();
    // Only the active controller lists the moves.
    let snapshot =
        if quorum.is_some() { Snapshot::take(client) } else { Snapshot::with_moves(client, Moves::new()) }?;
    let report = quorum.map_or(Ok(None), |_| client.cluster_report()).unwrap_or_else(|error| {
        warn(&format!("versions, damage and the causes of outages are not shown: {error}"));
        None
    });
    let mut status = Status::of(client, &snapshot, report.as_ref())?;
    if let Some(quorum) = quorum {
        status.quorum = Some(json!(quorum));
        status.level_held_by = report.as_ref().map(|report| diagnosis::level_blockers(report, quorum));
        status.moves = Some(move_rows(&snapshot.moves));
    }
    if json { output::print_json(&status) } else { output::print(status.text(quorum)) }?;
    voters::warn_of_two(&outcome?);
    Ok(())
}

impl<'a> Status<'a> {
    fn of(client: &mut Client, snapshot: &'a Snapshot, report: Option<&'a ClusterReport>) -> Result<Self> {
        let sizes = client.replica_sizes();
        let partitions = || snapshot.topics.iter().flat_map(|topic| &topic.partitions);
        let brokers = snapshot.cluster.brokers.iter().map(|(&id, broker)| BrokerRow {
            id,
            address: &broker.address,
            rack: broker.rack.as_deref(),
            fenced: broker.is_fenced,
            leaders: partitions().filter(|partition| partition.leader == Some(id)).count(),
            replicas: snapshot.replicas_on(id),
            bytes: sizes.get(&id).map(|sizes| sizes.values().sum()),
        });
        let mut status = Self {
            cluster_id: &snapshot.cluster.id,
            feature_level: report.map(|report| report.feature_level),
            nodes: report.map(|report| &report.nodes[..]),
            brokers: brokers.collect(),
            topic_count: snapshot.topics.len(),
            partition_count: partitions().count(),
            damaged: report.map(|report| damaged(report, snapshot)),
            ..Self::default()
        };
        let minimums = client.retry(|client| client.min_isrs(&snapshot.topics))?;
        let outages = report.iter().flat_map(|report| report.outages.iter().flatten());
        let outages: BTreeMap<_, _> =
            outages.map(|one| (TopicPartition::new(&one.topic, one.partition), one)).collect();
        // Users' topics come first: a table may be cut short, and the internal topics have many partitions.
        let (internal, of_users): (Vec<_>, Vec<_>) = snapshot.topics.iter().partition(|topic| topic.internal);
        for (at, partition) in of_users.into_iter().chain(internal).flat_map(Topic::each_partition) {
            let health = partition.health(snapshot.moves.get(&at), minimums.get(&at.topic).copied());
            let row = PartitionState { at, partition };
            if health.replication_factor == 1 {
                status.single_copy_topics.insert(row.at.topic.clone());
            }
            if health.is_under_replicated {
                status.under_replicated.push(row.clone());
            }
            if health.is_under_min_isr {
                status.under_min_isr.push(row.clone());
            }
            let outage = outages.get(&row.at).copied();
            if partition.leader.is_none() || outage.is_some_and(|outage| outage.cause == Cause::Failed) {
                status.offline.push(Offline {
                    state: row,
                    cause: outage.map(|outage| outage.cause),
                    awaited: outage.map(|outage| &outage.awaited[..]),
                    logs: outage.map(|outage| &outage.logs[..]),
                    advice: diagnosis::outage_advice(partition, outage),
                });
            }
        }
        Ok(status)
    }

    fn text(&self, quorum: Option<&Quorum>) -> String {
        let controller = quorum.map_or("unknown".to_owned(), |q| format!("{} (epoch {})", q.leader, q.epoch));
        let level = self.feature_level.map(|level| format!("  Feature level: {level}")).unwrap_or_default();
        let id = printable(self.cluster_id);
        let mut parts = vec![format!("Cluster: {id}  Active controller: {controller}{level}\n")];
        parts.extend(quorum.map(|quorum| quorum_table(quorum, self.nodes.unwrap_or_default())));
        let level_blockers = self.level_held_by.iter().flatten();
        let level_blockers = level_blockers
            .map(|one| format!("Node {} holds the feature level back: it {}", one.node, one.advice));
        parts.extend(cut_lines(level_blockers.collect()));
        let brokers = self.brokers.iter().map(|row| {
            let (state, size) =
                (if row.fenced { "fenced" } else { "live" }, cell(row.bytes.map(units::size)));
            let (id, leaders, replicas) =
                (row.id.to_string(), row.leaders.to_string(), row.replicas.to_string());
            [id, row.address.to_owned(), cell(row.rack), state.to_owned(), leaders, replicas, size]
        });
        let header = ["BROKER", "ADDRESS", "RACK", "STATE", "LEADERS", "REPLICAS", "SIZE"];
        parts.push(output::table(header, brokers));
        parts.push(format!(
            "Topics: {}  Partitions: {}  Under-replicated: {}  Under min ISR: {}  Offline: {}  Moving: {}\n",
            self.topic_count,
            self.partition_count,
            self.under_replicated.len(),
            self.under_min_isr.len(),
            self.offline.len(),
            self.moves.as_ref().map_or("unknown".to_owned(), |moves| moves.len().to_string()),
        ));
        // Each partition is listed once, under its most serious state.
        let kinds = [
            ("offline", Vec::from_iter(self.offline.iter().map(|row| &row.state))),
            ("under-min-isr", Vec::from_iter(&self.under_min_isr)),
            ("under-replicated", Vec::from_iter(&self.under_replicated)),
        ];
        let mut seen = BTreeSet::new();
        let troubles = kinds.iter().flat_map(|(kind, rows)| rows.iter().map(move |row| (kind, row)));
        let troubles = troubles.filter(|(_, row)| seen.insert(&row.at)).map(|(kind, row)| {
            let Partition { leader, replicas, isr, .. } = row.partition;
            [row.at.to_string(), kind.to_string(), cell(*leader), joined(replicas), joined(isr)]
        });
        parts.extend(cut_table(["PARTITION", "TROUBLE", "LEADER", "REPLICAS", "ISR"], troubles.collect()));
        let offline = self.offline.iter().map(|row| format!("{} is offline: {}", row.state.at, row.advice));
        parts.extend(cut_lines(offline.collect()));
        let damaged = self.damaged.iter().flatten().map(|Damaged { report, advice }| {
            let DamageReport { topic, partition, broker, .. } = report;
            let offsets = diagnosis::offsets_text(&report.offsets);
            format!("{topic}-{partition} is damaged on broker {broker}, at offsets {offsets}: {advice}")
        });
        parts.extend(cut_lines(damaged.collect()));
        if !self.single_copy_topics.is_empty() {
            let advice = match self.brokers.len() {
                ..2 => "",
                _ => "`spool cluster rebalance --replication-factor N` gives them more.\n",
            };
            let topics = printable(&Vec::from_iter(self.single_copy_topics.iter().cloned()).join(", "));
            parts.push(format!("Topics with one copy: {topics}\n{advice}"));
        }
        let moves = self.moves.iter().flatten().map(|MoveRow { at, moving }| {
            [at.to_string(), joined(moving.target()), joined(&moving.adding), joined(&moving.removing)]
        });
        parts.extend(cut_table(["MOVING", "TO", "ADDING", "REMOVING"], moves.collect()));
        parts.join("\n")
    }
}

fn damaged<'a>(report: &'a ClusterReport, snapshot: &Snapshot) -> Vec<Damaged<'a>> {
    let mut rows = Vec::new();
    for (at, partition) in snapshot.partitions() {
        let damage = diagnosis::damage_of(report, &at);
        let is_in_all = |replicas| !diagnosis::damaged_in_all(damage, replicas).is_empty();
        rows.extend(damage.iter().map(|report| {
            let advice = if report.given_up {
                "the loss has been accepted, and the replica is about to drop them"
            } else if is_in_all(&partition.replicas) {
                "no replica has them all; go on without them with `spool cluster accept-loss`"
            } else if is_in_all(&partition.isr) {
                "only a replica outside the ISR may have them; start any that is stopped, and if this stays, give \
                 them up with `spool cluster accept-loss --topic TOPIC`"
            } else {
                "it is repaired from another replica, with no command"
            };
            Damaged { report, advice }
        }));
    }
    rows
}

/// The line that says how many rows are not shown.
fn rest_of(rows: usize) -> String {
    match rows.saturating_sub(MOST_ROWS) {
        0 => String::new(),
        more => format!("and {more} more, which --json lists\n"),
    }
}

fn cut_lines(lines: Vec<String>) -> Option<String> {
    let shown = output::list(lines.iter().take(MOST_ROWS).map(String::as_str));
    (!lines.is_empty()).then(|| shown + &rest_of(lines.len()))
}

fn cut_table<const N: usize>(header: [&str; N], rows: Vec<[String; N]>) -> Option<String> {
    let rest = rest_of(rows.len());
    (!rows.is_empty()).then(|| output::table(header, rows.into_iter().take(MOST_ROWS)) + &rest)
}

fn quorum_table(quorum: &Quorum, nodes: &[NodeReport]) -> String {
    let voters =
        quorum.voters.iter().map(|one| (one, if one.id == quorum.leader { "active" } else { "voter" }));
    let rows = voters.chain(quorum.observers.iter().map(|one| (one, "observer"))).map(|(member, role)| {
        let heard = cell(member.silent_ms.map(|silence| format!("{:.1}s", silence as f64 / 1e3)));
        let (id, directory) = (member.id.to_string(), member.directory_id.clone());
        let version = nodes.iter().find(|node| node.id == member.id).and_then(|node| node.version.as_ref());
        [
            id,
            role.to_owned(),
            directory,
            cell(member.endpoint.as_ref()),
            cell(member.lag),
            heard,
            cell(version),
        ]
    });
    output::table(["NODE", "ROLE", "DIRECTORY", "ENDPOINT", "LAG", "SILENT", "VERSION"], rows)
}
