//! `spool cluster status`. It matters most when something is down, so it shows whatever it can get.

use serde::Serialize;
use serde_json::{Value, json};

use super::survey::Survey;
use super::voters;
use crate::bench::units;
use crate::client::{Client, Move, Moves, Quorum, QuorumMember, TopicPartition};
use crate::console::Result;
use crate::console::output::{self, cell, joined, printable};
use crate::metadata::id_text;

/// A table is cut after this many rows. The JSON has them all.
const MOST_ROWS: usize = 20;

#[derive(Serialize)]
struct Status<'a> {
    cluster_id: &'a str,
    quorum: Option<Value>,
    brokers: Vec<BrokerRow<'a>>,
    topic_count: usize,
    partition_count: usize,
    under_replicated: Vec<Trouble<'a>>,
    under_min_isr: Vec<Trouble<'a>>,
    offline: Vec<Trouble<'a>>,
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
struct Trouble<'a> {
    #[serde(flatten)]
    at: TopicPartition,
    leader: Option<i32>,
    replicas: &'a [i32],
    isr: &'a [i32],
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
    // An address that is no broker's is an error, and not one more thing that is down.
    client.retry(Client::broker_ids)?;
    let quorum = client.quorum();
    // Only the active controller lists the moves.
    let survey =
        if quorum.is_ok() { Survey::take(client) } else { Survey::with_moves(client, Moves::new()) }?;
    let status = Status {
        quorum: quorum.as_ref().ok().map(quorum_json),
        moves: quorum.is_ok().then(|| move_rows(&survey.moves)),
        ..Status::of(client, &survey)?
    };
    if json { output::print_json(&status) } else { output::print(status.text(quorum.as_ref().ok())) }?;
    voters::warn_of_two(&quorum?);
    Ok(())
}

impl<'a> Status<'a> {
    fn of(client: &mut Client, survey: &'a Survey) -> Result<Self> {
        let sizes = client.replica_sizes();
        let partitions = || survey.topics.iter().flat_map(|topic| &topic.partitions);
        let brokers = survey.cluster.brokers.iter().map(|(&id, broker)| BrokerRow {
            id,
            address: &broker.address,
            rack: broker.rack.as_deref(),
            fenced: broker.is_fenced,
            leaders: partitions().filter(|partition| partition.leader == Some(id)).count(),
            replicas: survey.replicas_on(id),
            bytes: sizes.get(&id).map(|sizes| sizes.values().sum()),
        });
        let mut status = Self {
            cluster_id: &survey.cluster.id,
            quorum: None,
            brokers: brokers.collect(),
            topic_count: survey.topics.len(),
            partition_count: partitions().count(),
            under_replicated: Vec::new(),
            under_min_isr: Vec::new(),
            offline: Vec::new(),
            moves: None,
        };
        let minimums = client.retry(|client| client.min_isrs(&survey.topics))?;
        for (at, partition) in survey.partitions() {
            let health = partition.health(survey.moves.get(&at), minimums.get(&at.topic).copied());
            let row =
                Trouble { at, leader: partition.leader, replicas: &partition.replicas, isr: &partition.isr };
            status.under_replicated.extend(health.is_under_replicated.then(|| row.clone()));
            status.under_min_isr.extend(health.is_under_min_isr.then(|| row.clone()));
            status.offline.extend(partition.leader.is_none().then_some(row));
        }
        Ok(status)
    }

    fn text(&self, quorum: Option<&Quorum>) -> String {
        let controller = quorum.map_or("unknown".to_owned(), |q| format!("{} (epoch {})", q.leader, q.epoch));
        let mut parts =
            vec![format!("Cluster: {}  Active controller: {controller}\n", printable(self.cluster_id))];
        parts.extend(quorum.map(quorum_table));
        let brokers = self.brokers.iter().map(|row| {
            let (state, size) =
                (if row.fenced { "fenced" } else { "live" }, cell(row.bytes.map(units::size)));
            let (id, leaders, replicas) =
                (row.id.to_string(), row.leaders.to_string(), row.replicas.to_string());
            [id, row.address.to_owned(), cell(row.rack), state.to_owned(), leaders, replicas, size]
        });
        parts.push(output::table(
            ["BROKER", "ADDRESS", "RACK", "STATE", "LEADERS", "REPLICAS", "SIZE"],
            brokers,
        ));
        parts.push(format!(
            "Topics: {}  Partitions: {}  Under-replicated: {}  Under min ISR: {}  Offline: {}  Moving: {}\n",
            self.topic_count,
            self.partition_count,
            self.under_replicated.len(),
            self.under_min_isr.len(),
            self.offline.len(),
            self.moves.as_ref().map_or("unknown".to_owned(), |moves| moves.len().to_string()),
        ));
        // Each partition once, under its gravest trouble.
        let kinds = [
            ("offline", &self.offline),
            ("under-min-isr", &self.under_min_isr),
            ("under-replicated", &self.under_replicated),
        ];
        let mut seen = std::collections::BTreeSet::new();
        let troubles = kinds.iter().flat_map(|(kind, rows)| rows.iter().map(move |row| (kind, row)));
        let troubles = troubles.filter(|(_, row)| seen.insert(&row.at)).map(|(kind, row)| {
            [row.at.to_string(), kind.to_string(), cell(row.leader), joined(row.replicas), joined(row.isr)]
        });
        parts.extend(cut_table(["PARTITION", "TROUBLE", "LEADER", "REPLICAS", "ISR"], troubles.collect()));
        let moves = self.moves.iter().flatten().map(|MoveRow { at, moving }| {
            [at.to_string(), joined(moving.target()), joined(&moving.adding), joined(&moving.removing)]
        });
        parts.extend(cut_table(["MOVING", "TO", "ADDING", "REMOVING"], moves.collect()));
        parts.join("\n")
    }
}

fn cut_table<const N: usize>(header: [&str; N], rows: Vec<[String; N]>) -> Option<String> {
    let rest = match rows.len().saturating_sub(MOST_ROWS) {
        0 => String::new(),
        more => format!("and {more} more, which --json lists\n"),
    };
    (!rows.is_empty()).then(|| output::table(header, rows.into_iter().take(MOST_ROWS)) + &rest)
}

fn quorum_table(quorum: &Quorum) -> String {
    let voters =
        quorum.voters.iter().map(|one| (one, if one.id == quorum.leader { "active" } else { "voter" }));
    let rows = voters.chain(quorum.observers.iter().map(|one| (one, "observer"))).map(|(member, role)| {
        let heard = cell(member.silent_ms.map(|silence| format!("{:.1}s", silence as f64 / 1e3)));
        let (id, directory) = (member.id.to_string(), id_text(member.directory));
        [id, role.to_owned(), directory, cell(member.endpoint()), cell(member.lag), heard]
    });
    output::table(["NODE", "ROLE", "DIRECTORY", "ENDPOINT", "LAG", "SILENT"], rows)
}

fn quorum_json(quorum: &Quorum) -> Value {
    let member = |member: &QuorumMember| {
        json!({
            "id": member.id,
            "directory_id": id_text(member.directory),
            "endpoint": member.endpoint(),
            "lag": member.lag,
            "silent_ms": member.silent_ms,
        })
    };
    json!({
        "leader": quorum.leader,
        "epoch": quorum.epoch,
        "high_watermark": quorum.high_watermark,
        "voters": Vec::from_iter(quorum.voters.iter().map(member)),
        "observers": Vec::from_iter(quorum.observers.iter().map(member)),
    })
}
