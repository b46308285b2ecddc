//! Moves in progress: waiting for them while showing how far they are, and cancelling them.

use std::collections::{BTreeMap, BTreeSet};
use std::thread;
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use serde_json::json;

use super::status::move_rows;
use super::throttle;
use crate::client::{Client, Moves, TICK, TopicPartition};
use crate::tools::bench::units;
use crate::tools::console::{Result, fail, output, remark, warn};
use crate::tools::terminal::progress_bar;

/// How often the brokers are asked for sizes, and how often a line is written where there is no terminal.
const MEASURE_INTERVAL: Duration = Duration::from_secs(1);
const LINE_INTERVAL: Duration = Duration::from_secs(10);

/// The bytes of each replica, by broker.
pub struct Sizes(BTreeMap<i32, BTreeMap<TopicPartition, u64>>);

impl Sizes {
    pub fn measure(client: &mut Client) -> Self {
        Self(client.replica_sizes())
    }

    /// The size of a partition's largest replica.
    pub fn of(&self, at: &TopicPartition) -> u64 {
        self.0.values().filter_map(|sizes| sizes.get(at).copied()).max().unwrap_or(0)
    }

    fn left_to_copy(&self, moves: &Moves) -> u64 {
        let copied = |at, broker| self.0.get(broker).and_then(|sizes| sizes.get(at).copied()).unwrap_or(0);
        let copies = moves.iter().flat_map(|(at, moving)| moving.adding.iter().map(move |to| (at, to)));
        copies.map(|(at, to)| self.of(at) - copied(at, to)).sum()
    }
}

/// The moves that have not been started yet.
#[derive(Clone, Copy, Default)]
pub struct Backlog {
    pub partitions: usize,
    pub bytes: u64,
}

pub struct Progress {
    bar: ProgressBar,
    last_line: Option<Instant>,
    /// The brokers that the user has been told are down.
    missed: BTreeSet<i32>,
}

impl Progress {
    pub fn new() -> Self {
        Self { bar: progress_bar(1), last_line: None, missed: BTreeSet::new() }
    }

    /// Returns when no move is in progress.
    pub fn wait(&mut self, client: &mut Client, later: Backlog) -> Result {
        let (mut measured, mut pause) = (None::<Instant>, TICK / 4);
        loop {
            let moves = client.retry(Client::moves)?;
            if moves.is_empty() {
                return Ok(());
            }
            if measured.is_none_or(|at| at.elapsed() >= MEASURE_INTERVAL) {
                self.show(client, &moves, later)?;
                measured = Some(Instant::now());
            }
            thread::sleep(pause);
            pause = (pause * 2).min(5 * TICK);
            if client.is_stopping() {
                fail!("interrupted");
            }
        }
    }

    fn show(&mut self, client: &mut Client, moves: &Moves, later: Backlog) -> Result {
        let live = client.retry(Client::broker_ids)?;
        let down = moves.values().flat_map(|moving| &moving.adding).filter(|id| !live.contains(id));
        let down: BTreeSet<i32> = down.copied().collect();
        for broker in down.difference(&self.missed) {
            self.bar.suspend(|| warn(&format!("broker {broker} is down, and the moves to it wait for it")));
        }
        self.missed = down;

        let bytes = Sizes::measure(client).left_to_copy(moves) + later.bytes;
        let partitions = units::plural(moves.len() + later.partitions, "partition");
        let text = format!("{partitions} and {} to go", units::size(bytes));
        let total = self.bar.length().unwrap_or(1).max(bytes);
        self.bar.set_length(total);
        self.bar.set_position(total - bytes);
        if self.bar.is_hidden() && self.last_line.is_none_or(|at| at.elapsed() >= LINE_INTERVAL) {
            self.last_line = Some(Instant::now());
            remark("moving", &text);
        }
        self.bar.set_message(text);
        Ok(())
    }
}

pub fn cancel(client: &mut Client, json: bool) -> Result {
    let moves = client.retry(Client::moves)?;
    if !moves.is_empty() {
        let undone = Vec::from_iter(moves.keys().map(|at| (at, None)));
        client.retry(|client| client.reassign(&undone))?;
    }
    let was_throttled = throttle::lift(client)?;
    let mut sentence = match moves.len() {
        0 => "No move is in progress.".to_owned(),
        count => format!("Cancelled the moves of {}.", units::plural(count, "partition")),
    };
    sentence += if was_throttled { " Removed the throttle." } else { "" };
    let document = json!({"cancelled": move_rows(&moves), "throttle_removed": was_throttled});
    output::confirm(json, &sentence, &document)
}
