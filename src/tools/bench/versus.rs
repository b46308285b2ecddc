//! `spool bench compare`: repeated runs of several contenders, which take turns.

use std::path::PathBuf;

use clap::Args;
use indicatif::ProgressBar;

use super::contenders::ContenderFlags;
use super::load::{LoadFlags, from_one_to};
use super::options::Machine;
use super::result::FORMAT_VERSION;
use super::run::require_passed;
use super::saved::{Column, Comparison, Output};
use super::{Result, fail, progress_bar, report};

#[derive(Args)]
pub struct VersusOptions {
    /// Runs of each
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = from_one_to(1_000))]
    repeats: u32,
    /// Where to save the results; the page goes beside them as .html [default: in spool-results/]
    #[arg(long, short, value_name = "FILE.json")]
    output: Option<PathBuf>,
    #[command(flatten)]
    contenders: ContenderFlags,
    #[command(flatten)]
    load: LoadFlags,
    #[command(flatten)]
    machine: Machine,
}

/// The index of each contender in the order of running. It rotates, so that none always goes first.
pub fn turns(contenders: usize, repeats: u32) -> impl Iterator<Item = usize> {
    (0..repeats as usize)
        .flat_map(move |repeat| (0..contenders).map(move |step| (repeat + step) % contenders))
}

/// After an error or a signal, the runs that were finished are still printed and saved.
pub fn versus(options: &VersusOptions) -> Result<()> {
    let contenders = options.contenders.resolve(&options.load, &options.machine)?;
    if options.machine.spin.is_some() && contenders.iter().all(|contender| contender.load.rate.is_none()) {
        fail!("--spin has no effect without a --rate");
    }
    let output = Output::choose(options.output.as_ref(), "compare")?;
    super::prepare_process()?;

    let column = |name: &String| Column { name: name.clone(), runs: Vec::new() };
    let mut columns: Vec<Column> = contenders.iter().map(|contender| column(&contender.name)).collect();
    let bar = progress_bar(contenders.len() as u64 * u64::from(options.repeats));
    let outcome = turns(contenders.len(), options.repeats).try_for_each(|index| {
        let (contender, runs) = (&contenders[index], &mut columns[index].runs);
        bar.set_message(format!("{}, run {}", contender.name, runs.len() + 1));
        let run = contender.run(&contender.load, &ProgressBar::hidden())?;
        let passed = require_passed(&run);
        runs.push(run);
        bar.inc(1);
        passed
    });
    bar.finish_and_clear();
    columns.retain(|column| !column.runs.is_empty());
    if !columns.is_empty() {
        report::tell_apart(&mut columns);
        let comparison = Comparison { format_version: FORMAT_VERSION, columns };
        output.publish(&comparison, &report::columns::report(&comparison.columns), None)?;
    }
    outcome
}
