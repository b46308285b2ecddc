//! Runs seeds: each founds a cluster, starts its loads, inflicts its faults, audits every replica and checks the history.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tracing::Level;

use super::audit::audit_cluster;
use super::checks::{Rule, check_history, eventually};
use super::clients::Clients;
use super::io::{self, Options, Outcome, note, set_stalls, thread};
use super::operator::Operator;
use super::plan::{Plan, up_to};
use super::world::World;

/// Returns the kinds of fault and of event that occurred.
pub fn run_seed(seed: u64, log_level: Level) -> Outcome<Vec<&'static str>> {
    io::run(Options { log_level: Some(log_level), ..Options::new(seed) }, move || {
        let world = Rc::new(World::new(Plan::draw(seed)));
        note(format!("PLAN: {}", world.plan));
        set_stalls(world.plan.has_stalls);
        let supervised = world.clone();
        thread::spawn_local("supervisor", move || supervised.supervise());

        let mut operator = Operator::new(&world);
        operator.found_cluster();
        let clients = Clients::start(&world);
        operator.inflict_faults();
        thread::sleep(up_to(world.plan.fault_pause_ms));

        note("ends the faults and the loads");
        set_stalls(false);
        world.stop_loads();
        operator.await_whole();
        eventually(Rule::ServesAgain, || clients.check_stopped());
        audit_cluster(&mut operator);
        check_history(&world.history(), &world.plan);
        Vec::from_iter(world.coverage())
    })
}

#[derive(Default)]
pub struct Summary {
    pub seeds: u64,
    pub failures: BTreeMap<u64, String>,
    /// In how many seeds each kind of fault and of event occurred.
    pub coverage: BTreeMap<&'static str, u64>,
    virtual_time: Duration,
    turns: u64,
    real_time: Duration,
}

impl Summary {
    /// Runs the seeds on all cores, and prints each failure as it comes. With `stops_at_failure` it runs all seeds
    /// before the first that fails, and few after.
    pub fn of(seeds: Range<u64>, stops_at_failure: bool) -> Self {
        let (next, is_over) = (AtomicU64::new(seeds.start), AtomicBool::new(false));
        let (summary, began) = (Mutex::new(Self::default()), Instant::now());
        let work = || {
            while !is_over.load(Relaxed)
                && let seed = next.fetch_add(1, Relaxed)
                && seed < seeds.end
            {
                let outcome = run_seed(seed, Level::INFO);
                is_over.fetch_or(stops_at_failure && outcome.result.is_err(), Relaxed);
                summary.lock().expect("no worker panics").add(seed, outcome);
            }
        };
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        std::thread::scope(|scope| (0..cores).for_each(|_| drop(scope.spawn(work))));
        Self { real_time: began.elapsed(), ..summary.into_inner().expect("no worker panics") }
    }

    fn add(&mut self, seed: u64, outcome: Outcome<Vec<&'static str>>) {
        self.seeds += 1;
        self.virtual_time += outcome.elapsed;
        self.turns += outcome.turns;
        match outcome.result {
            Ok(kinds) => kinds.into_iter().for_each(|kind| *self.coverage.entry(kind).or_default() += 1),
            Err(why) => {
                println!("seed {seed} fails: {why}");
                self.failures.insert(seed, why);
            }
        }
    }
}

impl std::fmt::Display for Summary {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.coverage.iter().try_for_each(|(kind, count)| writeln!(out, "{count:>8}  {kind}"))?;
        let (seeds, failed, real) = (self.seeds, self.failures.len(), self.real_time.as_secs_f64());
        let (simulated, turns) = (self.virtual_time.as_secs_f64(), self.turns);
        write!(
            out,
            "{seeds} seeds in {real:.1} s, {failed} failed; {simulated:.0} s simulated, {turns} turns of threads"
        )
    }
}
