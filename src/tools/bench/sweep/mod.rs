//! `spool bench sweep`: runs a load at one rate after another, to find the highest that holds a bound on p99.

pub mod search;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Args;
use indicatif::ProgressBar;

use super::contenders::{Contender, ContenderFlags};
use super::load::{Acks, Kind, Load, LoadFlags};
use super::options::Machine;
use super::result::{FORMAT_VERSION, RunResult};
use super::run::require_passed;
use super::saved::{Output, Sweep, Sweeps};
use super::units::{count, parse_duration, parse_with_unit};
use super::{Result, fail, progress_bar, report};

/// Of each run, unless the command line says otherwise.
const DEFAULTS: [(&str, &str); 2] = [("warmup", "1s"), ("duration", "5s")];
const NEEDS: &str =
    "a sweep needs end-to-end, or produce with acknowledgements; name one of them after `sweep`";

#[derive(Args)]
#[command(after_help = "Each run has --warmup 1s and --duration 5s, unless the command line gives others.")]
pub struct SweepOptions {
    /// The bound, on the time from producer to consumer, or for produce to the acknowledgement
    #[arg(long, value_name = "TIME", value_parser = parse_with_unit)]
    p99: f64,
    /// The most time to spend on each broker or variant
    #[arg(long, value_name = "TIME", default_value = "170s", value_parser = parse_duration)]
    time_limit: Duration,
    /// Where to save the results; the page and the plot go beside them [default: in spool-results/]
    #[arg(long, short, value_name = "FILE.json")]
    output: Option<PathBuf>,
    #[command(flatten)]
    contenders: ContenderFlags,
    #[command(flatten)]
    load: LoadFlags,
    #[command(flatten)]
    machine: Machine,
}

/// A run with too few samples for a p99 has to hold the bound with all of them.
pub fn holds(run: &RunResult, bound_us: f64) -> bool {
    let is_within = run.main_latency().is_some_and(|(_, it)| it.p99().unwrap_or(it.max_us) <= bound_us);
    is_within && run.rate_held == Some(true) && run.check.expired == 0 && run.check.passed()
}

pub fn steps(sweep: &Sweep) -> Vec<search::Step> {
    let step =
        |run: &RunResult| Some(search::Step { rate: run.load.rate?, held: holds(run, sweep.p99_bound_us) });
    sweep.runs.iter().filter_map(step).collect()
}

struct Search<'a> {
    contender: &'a Contender,
    sweep: Sweep,
    spent: Duration,
    longest_run: Duration,
}

impl Search<'_> {
    /// Makes the next run, and returns whether there was one to make.
    fn advance(&mut self, time_limit: Duration, bar: &ProgressBar) -> Result<bool> {
        let ceiling = self.sweep.runs.first().and_then(|run| run.produced.as_ref());
        let rate = ceiling.and_then(|flow| search::next_rate(flow.records_per_second, &steps(&self.sweep)));
        self.sweep.is_complete = ceiling.is_some() && rate.is_none();
        if self.sweep.is_complete || self.spent + self.longest_run > time_limit {
            return Ok(false);
        }
        let pace = rate.map_or("flat out".to_owned(), |rate| format!("{} records/s", count(rate.into())));
        bar.set_message(format!("{}, {pace}", self.sweep.name));
        let began = Instant::now();
        let run =
            self.contender.run(&Load { rate, ..self.contender.load.clone() }, &ProgressBar::hidden())?;
        (self.spent, self.longest_run) =
            (self.spent + began.elapsed(), self.longest_run.max(began.elapsed()));
        bar.inc(began.elapsed().as_millis() as u64);
        let passed = require_passed(&run);
        self.sweep.runs.push(run);
        self.sweep.highest_rate = search::highest_rate(&steps(&self.sweep));
        passed.map(|()| true)
    }
}

/// After an error or a signal, the runs that were finished are still printed and saved.
pub fn sweep(options: &SweepOptions) -> Result<()> {
    if options.p99 == 0.0 {
        fail!("--p99 must be above zero");
    }
    if options.load.has("rate") {
        fail!("a sweep chooses the rates; drop --rate");
    }
    if options.load.kind().is_some_and(|kind| !matches!(kind, Kind::EndToEnd | Kind::Produce)) {
        fail!("{NEEDS}");
    }
    // Any rate will do here, to show that the load can have one.
    let mut flags = options.load.with("rate", "1")?;
    for (name, value) in DEFAULTS.into_iter().filter(|(name, _)| !options.load.has(name)) {
        flags = flags.with(name, value)?;
    }
    let contenders = options.contenders.resolve(&flags, &options.machine)?;
    for Contender { load, .. } in &contenders {
        if load.kind != Kind::EndToEnd && (load.kind != Kind::Produce || load.acks == Acks::None) {
            fail!("{NEEDS}");
        }
    }
    let output = Output::choose(options.output.as_ref(), "sweep")?;
    super::prepare_process()?;

    let p99_bound_us = options.p99 * 1e6;
    let searches = contenders.iter().map(|contender| {
        let (name, runs) = (contender.name.clone(), Vec::new());
        let sweep = Sweep { name, p99_bound_us, highest_rate: None, is_complete: false, runs };
        Search { contender, sweep, spent: Duration::ZERO, longest_run: Duration::ZERO }
    });
    let mut searches: Vec<Search> = searches.collect();
    let bar = progress_bar(options.time_limit.as_millis() as u64 * searches.len() as u64);
    let outcome = loop {
        match searches
            .iter_mut()
            .try_fold(false, |any, search| Ok(search.advance(options.time_limit, &bar)? || any))
        {
            Ok(true) => {}
            outcome => break outcome.map(drop),
        }
    };
    bar.finish_and_clear();
    let sweeps: Vec<Sweep> =
        searches.into_iter().map(|it| it.sweep).filter(|it| !it.runs.is_empty()).collect();
    if !sweeps.is_empty() {
        let report = report::sweep::report(&sweeps);
        let plot = report.main_plot().map(|svg| ("svg", svg.as_bytes()));
        output.publish(&Sweeps { format_version: FORMAT_VERSION, sweeps }, &report, plot)?;
    }
    outcome
}
