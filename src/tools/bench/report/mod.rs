//! Results as people read them. A report opens with its conclusion, and is the same on a terminal and on its page,
//! except that only the page has plots.

pub mod columns;
mod figures;
mod heat;
mod html;
mod names;
pub mod paths;
mod plots;
pub mod run;
mod svg;
pub mod sweep;

use std::collections::BTreeSet;

pub use self::names::tell_apart;
use super::load::Kind;
use super::result::{Host, Latency, RunResult};
use super::trust;
use super::units::{count, list, plural, size};
use crate::tools::table::Table;
use crate::tools::terminal::printable;

/// Before each row of a table.
const INDENT: &str = "  ";
/// In place of a figure that is not known, or that the samples cannot support.
const UNKNOWN: &str = "-";

enum Block {
    Title(String),
    /// One sentence or a few to each line.
    Conclusion(Vec<String>),
    Warnings(Vec<String>),
    Notes(Vec<String>),
    Table(Table),
    /// Labelled lines of text.
    Facts(Vec<(&'static str, String)>),
    /// With a heading, which may be empty.
    Plots(String, Vec<String>),
}

pub struct Report {
    /// The first is the title.
    blocks: Vec<Block>,
    main_plot: Option<String>,
}

impl Report {
    fn new(title: String, conclusion: Vec<String>) -> Self {
        Self { blocks: vec![Block::Title(title), Block::Conclusion(conclusion)], main_plot: None }
    }

    fn add(&mut self, block: Block) {
        match &block {
            Block::Warnings(items) | Block::Notes(items) | Block::Plots(_, items) if items.is_empty() => {}
            _ => self.blocks.push(block),
        }
    }

    /// With `more` after its title.
    pub fn titled(mut self, more: &str) -> Self {
        if let Some(Block::Title(title)) = self.blocks.first_mut() {
            *title += &format!(": {more}");
        }
        self
    }

    pub fn followed_by(mut self, next: Self) -> Self {
        self.blocks.extend(next.blocks);
        Self { main_plot: self.main_plot.or(next.main_plot), ..self }
    }

    pub fn main_plot(&self) -> Option<&str> {
        self.main_plot.as_deref()
    }

    pub fn text(&self) -> String {
        let lines = |prefix, lines: &[String]| {
            lines.iter().map(|it| format!("{prefix}{}\n", printable(it))).collect()
        };
        let parts = self.blocks.iter().skip(1).filter_map(|block| match block {
            Block::Title(title) => Some(format!("== {}\n", printable(title))),
            Block::Conclusion(all) | Block::Notes(all) => Some(lines("", all)),
            Block::Warnings(all) => Some(lines("warning: ", all)),
            Block::Table(table) => Some(table.text(INDENT)),
            Block::Facts(all) => Some(lines(
                INDENT,
                &Vec::from_iter(all.iter().map(|(label, it)| format!("{label:<15}  {it}"))),
            )),
            Block::Plots(..) => None,
        });
        parts.collect::<Vec<String>>().join("\n")
    }

    pub fn html(&self) -> String {
        html::page(&self.blocks)
    }
}

pub fn faults(run: &RunResult) -> String {
    let check = &run.check;
    let [lost, duplicated, out_of_order, corrupt] =
        [check.lost, check.duplicated, check.out_of_order, check.corrupt].map(count);
    let mut text =
        format!("{lost} lost, {duplicated} duplicated, {out_of_order} out of order, {corrupt} corrupt");
    if run.load.subscriptions() > 1 {
        let kind = if run.load.clients.is_some() { "groups" } else { "readers" };
        text += &format!(" (each record counts once for each of {} {kind})", run.load.subscriptions());
    }
    if check.lost_commits > 0 {
        text += &format!(", and {} lost", plural(check.lost_commits, "committed offset"));
    }
    text
}

fn host(host: &Host) -> String {
    let Host { name, kernel, cpu_model, cpus, memory_bytes } = host;
    format!("{name}: {cpus} × {cpu_model}, {}, Linux {kernel}", size(*memory_bytes))
}

fn distinct(texts: impl Iterator<Item = String>) -> Vec<String> {
    let mut seen = BTreeSet::new();
    texts.filter(|text| seen.insert(text.clone())).collect()
}

fn too_few_samples() -> String {
    format!(
        "{UNKNOWN} marks a percentile with fewer than {} replies beyond it; a longer run shows it.",
        Latency::LEAST_BEYOND
    )
}

/// A sentence on the runs that `doubts` finds fault with, if there are any. It gives the worst one's reasons.
fn distrust(runs: &[&RunResult], noun: &str, doubts: fn(&RunResult) -> Vec<String>) -> Option<String> {
    let doubted: Vec<_> = runs.iter().filter(|run| !doubts(run).is_empty()).collect();
    let noise =
        |run: &RunResult| run.noise.as_ref().map_or(0.0, |it| it.steal + it.other_load.unwrap_or(0.0));
    let worst = doubted
        .iter()
        .max_by(|a, b| doubts(a).len().cmp(&doubts(b).len()).then(noise(a).total_cmp(&noise(b))))?;
    let reasons = list(&doubts(worst));
    Some(match (doubted.len(), runs.len()) {
        (_, 1) => format!("This run cannot be trusted: {reasons}."),
        (1, all) => format!("1 of the {all} {noun}, of {}, cannot be trusted: {reasons}.", worst.name),
        (some, all) => format!(
            "{some} of the {all} {noun} cannot be trusted. In the worst, of {}, {reasons}.",
            worst.name
        ),
    })
}

/// What an acknowledgement meant to each of these, and a warning if that differs.
fn durabilities<'a>(all: impl Iterator<Item = (&'a str, &'a RunResult)> + Clone) -> (String, Option<String>) {
    let kinds = distinct(all.clone().map(|(_, run)| trust::durability(run)));
    if let [only] = &kinds[..] {
        let is_of_commits = all.clone().all(|(_, run)| run.load.kind == Kind::Commits);
        return (format!("A {} is {only}.", if is_of_commits { "commit" } else { "record" }), None);
    }
    let sentences = kinds.iter().map(|kind| {
        let names =
            all.clone().filter(|(_, run)| trust::durability(run) == *kind).map(|(name, _)| name.to_owned());
        format!("With {}, a record is {kind}.", list(&distinct(names)))
    });
    let is_known = |run: &RunResult| trust::syncs(run).is_some();
    let known = distinct(all.clone().filter(|(_, run)| is_known(run)).map(|(_, run)| trust::durability(run)));
    let warning = match known.len() {
        0 | 1 => "the durability may differ, since a broker's settings do not tell it",
        _ => "the durability differs, so these figures do not measure the same promise",
    };
    (sentences.collect::<Vec<_>>().join(" "), Some(warning.to_owned()))
}

/// Each kind of warning once, since those of repeated runs differ only in their numbers.
fn warnings_of<'a>(name: &str, runs: impl IntoIterator<Item = &'a RunResult>) -> Vec<String> {
    let runs = Vec::from_iter(runs);
    let kind = |warning: &str| warning.replace(|c: char| c.is_ascii_digit() || c == ',' || c == '.', "");
    let all: Vec<&String> =
        runs.iter().flat_map(|run| &run.warnings).filter(|it| *it != trust::DEBUG_BUILD).collect();
    let kinds = distinct(all.iter().map(|warning| kind(warning)));
    let once = kinds.iter().filter_map(|wanted| {
        let mut same = all.iter().filter(|warning| kind(warning) == *wanted);
        let (first, times) = (same.next()?, 1 + same.count());
        let among =
            if times < runs.len() { format!(", in {times} of {} runs", runs.len()) } else { String::new() };
        Some(format!("{name}{among}: {first}"))
    });
    once.collect()
}
