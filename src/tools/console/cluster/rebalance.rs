//! `spool cluster rebalance` and `drain`: making a plan, and carrying it out.
//!
//! The cluster holds all the state. A plan starts from where the moves in progress will end, so a second run
//! takes up what an interrupted one left.

use std::collections::{BTreeMap, BTreeSet};
use std::thread;
use std::time::Instant;

use clap::{Args, Subcommand, value_parser};
use serde::Serialize;
use serde_json::json;

use super::moving::{Backlog, Progress, Sizes};
use super::planner::{Layout, Requirement};
use super::snapshot::Snapshot;
use super::{leaders, throttle};
use crate::client::{Client, Election, LEAST_TIMEOUT, Move, Moves, TICK, TopicPartition};
use crate::tools::bench::units::{self, plural};
use crate::tools::console::output::{self, joined};
use crate::tools::console::{Result, fail, flags, stop_on_signals, warn};

/// The most partitions that move at once. It keeps a topic's list of throttled replicas within a setting's size.
const WAVE: usize = 500;

#[derive(Args)]
pub struct MoveOptions {
    /// Only show the plan
    #[arg(long)]
    dry_run: bool,
    /// The most bytes a second that a broker sends, and fetches, for the moves; or none
    #[arg(long, value_name = "SIZE", default_value = "50MiB", value_parser = rate)]
    throttle: Rate,
}

#[derive(Clone, Copy)]
struct Rate(Option<u64>);

fn rate(text: &str) -> Result<Rate, String> {
    let size = || units::parse_size(text.trim_end_matches("/s")).map_err(|advice| advice + ", or none");
    if text == "none" { Ok(Rate(None)) } else { size().map(|bytes| Rate(Some(bytes))) }
}

#[derive(Subcommand)]
pub enum Goal {
    /// Spread replicas and leaders evenly over the brokers, with the fewest moves
    Rebalance {
        /// Spread only this topic; may be repeated
        #[arg(long, short, value_parser = flags::name)]
        topic: Vec<String>,
        /// Give each --topic this many replicas or, without one, every topic at least this many
        #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
        replication_factor: Option<u16>,
        #[command(flatten)]
        pace: MoveOptions,
    },
    /// Move every replica off some brokers, running or not, and move nothing else
    Drain {
        /// Their node.id
        #[arg(value_name = "BROKER", required = true, value_parser = value_parser!(i32).range(0..))]
        drained: Vec<i32>,
        /// Drop the replicas for which no broker is left
        #[arg(long)]
        reduce_replicas: bool,
        #[command(flatten)]
        pace: MoveOptions,
    },
}

impl Goal {
    fn covers(&self, name: &String) -> bool {
        match self {
            Self::Rebalance { topic, .. } => topic.is_empty() || topic.contains(name),
            Self::Drain { .. } => true,
        }
    }

    fn drains(&self, broker: i32) -> bool {
        matches!(self, Self::Drain { drained, .. } if drained.contains(&broker))
    }

    /// How many replicas a partition is to have, if it `has` so many and `room` brokers can hold them.
    fn count(&self, topic: &str, has: usize, room: usize) -> Result<usize> {
        match self {
            Self::Rebalance { topic: named, replication_factor, .. } => {
                match replication_factor.map(usize::from) {
                    Some(count) if count > room => {
                        fail!("{count} replicas need {count} live brokers, and the cluster has {room}")
                    }
                    Some(count) if named.is_empty() => Ok(count.max(has)),
                    count => Ok(count.unwrap_or(has)),
                }
            }
            Self::Drain { .. } if room == 0 => fail!("no live broker would be left; start another first"),
            Self::Drain { reduce_replicas: false, .. } if has > room => fail!(
                "topic {topic} has {has} replicas, and only {} would be left; start another broker, or give \
                 --reduce-replicas",
                plural(room, "live broker")
            ),
            Self::Drain { .. } => Ok(has.min(room)),
        }
    }
}

#[derive(Serialize)]
struct Step {
    #[serde(flatten)]
    at: TopicPartition,
    from: Vec<i32>,
    to: Vec<i32>,
    /// The bytes to copy, for all its new replicas together.
    bytes: u64,
}

impl Step {
    fn as_move(&self) -> Move {
        let lacking =
            |all: &[i32], some: &[i32]| all.iter().copied().filter(|id| !some.contains(id)).collect();
        let (adding, removing): (Vec<i32>, Vec<i32>) =
            (lacking(&self.to, &self.from), lacking(&self.from, &self.to));
        Move { replicas: [&self.to[..], &removing].concat(), adding, removing }
    }
}

pub fn run(client: &mut Client, goal: &Goal, json: bool) -> Result {
    let (Goal::Rebalance { pace: options, .. } | Goal::Drain { pace: options, .. }) = goal;
    let snapshot = Snapshot::take(client)?;
    let steps = plan(&snapshot, &Sizes::measure(client), goal)?;
    if !json {
        output::print(describe(&steps, &snapshot, options))?;
    }
    let mut elected = Vec::new();
    if !options.dry_run {
        stop_on_signals(&client.stop_flag())?;
        carry_out(client, &snapshot.moves, &steps, options.throttle).or_else(|error| {
            fail!(
                "{error}; moves that have begun go on, under their throttle; run the command again to finish, \
                 or `spool cluster cancel` to undo them"
            )
        })?;
        let outcome = leaders::elect(client, Election::Preferred, |at| goal.covers(&at.topic))?;
        if let Some(error_message) = outcome.error_message() {
            warn(&format!("{error_message}; run `spool cluster elect` once the replicas are in sync"));
        }
        elected = outcome.elected;
    }
    let changed = !options.dry_run && steps.len() + snapshot.moves.len() + elected.len() > 0;
    let sentence = match (options.dry_run, changed) {
        (true, _) => "Nothing was changed, as this is a dry run.".to_owned(),
        (_, false) => "Nothing was changed.".to_owned(),
        (_, true) => format!("Done. The final election changed {}.", plural(elected.len(), "leader")),
    };
    output::confirm(json, &sentence, &json!({"moves": steps, "elected": elected, "changed": changed}))
}

fn plan(snapshot: &Snapshot, sizes: &Sizes, goal: &Goal) -> Result<Vec<Step>> {
    check_names(snapshot, goal)?;
    // Interleave the topics, so that whichever partitions move, each topic has its share of them.
    let (mut ranked, mut other_loads) = (Vec::new(), BTreeMap::<i32, usize>::new());
    for topic in &snapshot.topics {
        for (at, partition) in topic.each_partition() {
            let replicas = snapshot.target(&at, partition);
            if goal.covers(&topic.name) {
                let rank = (f64::from(at.partition) + 0.5) / topic.partitions.len() as f64;
                ranked.push((rank, at, replicas, partition.leader));
            } else {
                replicas.iter().for_each(|&broker| *other_loads.entry(broker).or_default() += 1);
            }
        }
    }
    ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut brokers: Vec<i32> = snapshot.cluster.brokers.keys().copied().collect();
    brokers.retain(|&id| snapshot.is_live(id) && !goal.drains(id));
    brokers.sort_by_key(|id| other_loads.get(id));

    let mut requirements = Vec::new();
    for (_, at, replicas, leader) in &ranked {
        if let Some(down) = replicas.iter().find(|&&id| !snapshot.is_live(id) && !goal.drains(id)) {
            fail!(
                "broker {down} is down, and has a replica of {at}; start it or, if it is gone for good, name it \
                 to `spool cluster drain`"
            );
        }
        if leader.is_none() {
            fail!(
                "{at} has no leader to copy from; start one of its brokers {}, or see `spool cluster elect \
                 --unclean`, or delete the topic",
                joined(replicas)
            );
        }
        let count = goal.count(&at.topic, replicas.len(), brokers.len())?;
        requirements.push(Requirement { replicas: replicas.clone(), count });
    }
    let layout = Layout {
        brokers: &brokers,
        racks: &snapshot.racks(),
        evens_out: matches!(goal, Goal::Rebalance { .. }),
    };
    let planned =
        ranked.into_iter().zip(layout.plan(&requirements)).filter(|((_, _, from, _), to)| from != to);
    let mut steps = Vec::from_iter(planned.map(|((_, at, from, _), to)| {
        let bytes = sizes.of(&at) * to.iter().filter(|id| !from.contains(id)).count() as u64;
        Step { at, from, to, bytes }
    }));
    steps.sort_by(|a, b| a.at.cmp(&b.at));
    Ok(steps)
}

fn check_names(snapshot: &Snapshot, goal: &Goal) -> Result {
    for (at, moving) in &snapshot.moves {
        if let Some(down) = moving.adding.iter().find(|&&id| !snapshot.is_live(id)) {
            fail!("{at} is moving to broker {down}, which is down; start it, or run `spool cluster cancel`");
        }
    }
    match goal {
        Goal::Rebalance { topic: topics, .. } => {
            let known: BTreeSet<&String> = snapshot.topics.iter().map(|topic| &topic.name).collect();
            let unknown = topics.iter().find(|name| !known.contains(name));
            unknown.map_or(Ok(()), |name| fail!("topic {name} does not exist"))
        }
        Goal::Drain { drained, .. } => {
            let known = &snapshot.cluster.brokers;
            match drained.iter().find(|&&id| !known.contains_key(&id) && snapshot.replicas_on(id) == 0) {
                Some(id) => fail!("there is no broker {id}; the brokers are {}", joined(known.keys())),
                None => Ok(()),
            }
        }
    }
}

fn describe(steps: &[Step], snapshot: &Snapshot, options: &MoveOptions) -> String {
    let earlier = match snapshot.moves.len() {
        0 => String::new(),
        count => format!("The moves in progress, of {}, come first.\n", plural(count, "partition")),
    };
    if steps.is_empty() {
        return earlier + "No replica needs a new place.\n";
    }
    let rows = steps.iter().map(|step| {
        let copied = if step.as_move().adding.is_empty() { String::new() } else { units::size(step.bytes) };
        [step.at.to_string(), joined(&step.from), joined(&step.to), copied]
    });
    let copies: usize = steps.iter().map(|step| step.as_move().adding.len()).sum();
    let pace = options.throttle.0.map(|rate| format!("at {}/s a broker", units::size(rate)));
    let pace = pace.as_deref().unwrap_or("with no throttle");
    format!(
        "{earlier}{}\nThe plan changes {} and copies {} of {} in all, {pace}.\n",
        output::table(["PARTITION", "FROM", "TO", "COPY"], rows),
        plural(steps.len(), "partition"),
        plural(copies, "replica"),
        units::size(steps.iter().map(|step| step.bytes).sum()),
    )
}

fn carry_out(client: &mut Client, in_progress: &Moves, mut steps: &[Step], Rate(rate): Rate) -> Result {
    let backlog =
        |steps: &[Step]| Backlog { partitions: steps.len(), bytes: steps.iter().map(|s| s.bytes).sum() };
    let mut progress = Progress::new();
    match rate {
        Some(rate) => throttle::apply(client, in_progress, rate)?,
        None => drop(throttle::lift(client)?),
    }
    progress.wait(client, backlog(steps))?;
    while let Some(wave) = steps.split_off(..steps.len().min(WAVE)).filter(|wave| !wave.is_empty()) {
        if client.is_stopping() {
            fail!("interrupted");
        }
        if let Some(rate) = rate {
            let moves = wave.iter().map(|step| (step.at.clone(), step.as_move())).collect();
            throttle::apply(client, &moves, rate)?;
        }
        let targets = Vec::from_iter(wave.iter().map(|step| (&step.at, Some(&step.to[..]))));
        client.retry(|client| client.reassign(&targets))?;
        progress.wait(client, backlog(steps))?;
        check_arrival(client, wave)?;
    }
    throttle::lift(client).map(drop)
}

/// Checks that the moves reached their targets, and were not cancelled. A broker's metadata may lag for a moment.
fn check_arrival(client: &mut Client, wave: &[Step]) -> Result {
    let start = Instant::now();
    loop {
        let snapshot = Snapshot::take(client)?;
        let found: BTreeMap<_, _> = snapshot.partitions().collect();
        let is_off_target =
            |step: &&Step| found.get(&step.at).is_some_and(|now| snapshot.target(&step.at, now) != step.to);
        let Some(step) = wave.iter().find(is_off_target) else { return Ok(()) };
        if start.elapsed() > LEAST_TIMEOUT {
            fail!("the move of {} was cancelled or changed by another command", step.at);
        }
        thread::sleep(TICK);
    }
}
