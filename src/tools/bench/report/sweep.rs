//! The report of sweeps: the highest rate of each, and latency against throughput.

use super::columns::spread;
use super::svg::{self, Axis, Chart, logarithm};
use super::{
    Block, Report, Table, UNKNOWN, distinct, distrust, durabilities, faults, heat, host, plots,
    too_few_samples, warnings_of,
};
use crate::tools::bench::load::Load;
use crate::tools::bench::result::{Latency, RunResult};
use crate::tools::bench::saved::Sweep;
use crate::tools::bench::spread::Repeats;
use crate::tools::bench::summary::{GENERATOR_LIMITED, NOT_HELD};
use crate::tools::bench::sweep::{self, search};
use crate::tools::bench::trust;
use crate::tools::bench::units::{count, figure, latency, percent, plural, ratio};

/// A sweep's runs at one rate.
struct Point<'a> {
    rate: u32,
    votes: search::Votes,
    runs: Vec<&'a RunResult>,
}

impl Point<'_> {
    fn median(&self, of: impl Fn(&RunResult) -> Option<f64>) -> Option<f64> {
        Repeats::of(self.runs.iter().copied(), of).map(|repeats| repeats.median())
    }

    fn latency(&self, of: fn(&Latency) -> Option<f64>) -> Option<Repeats> {
        Repeats::of(self.runs.iter().copied(), |run| of(run.main_latency()?.1))
    }

    fn reached(&self) -> f64 {
        self.median(|run| Some(run.produced.as_ref()?.records_per_second)).unwrap_or(0.0)
    }
}

/// By rate.
fn points(sweep: &Sweep) -> Vec<Point<'_>> {
    let at = |rate| sweep.runs.iter().filter(|run| run.load.rate == Some(rate)).collect();
    let votes = search::votes(&sweep::steps(sweep));
    votes.into_iter().map(|(rate, votes)| Point { rate, votes, runs: at(rate) }).collect()
}

/// The point of the highest rate, and the one above it.
fn edge<'a, 'b>(sweep: &Sweep, points: &'b [Point<'a>]) -> [Option<&'b Point<'a>>; 2] {
    let best = points.iter().position(|point| Some(point.rate) == sweep.highest_rate);
    [best.map(|at| &points[at]), points.get(best.map_or(0, |at| at + 1))]
}

pub fn report(sweeps: &[Sweep]) -> Report {
    let all: Vec<Vec<Point>> = sweeps.iter().map(points).collect();
    let mut conclusion: Vec<String> =
        sweeps.iter().zip(&all).map(|(sweep, points)| answer(sweep, points)).collect();
    conclusion.extend(
        (1..sweeps.len()).filter_map(|index| difference([0, index].map(|at| (&sweeps[at], &all[at][..])))),
    );
    let (durability, unlike) = durabilities(sweeps.iter().map(|sweep| (sweep.name.as_str(), &sweep.runs[0])));
    let deciding = sweeps.iter().zip(&all).flat_map(|(sweep, points)| edge(sweep, points)).flatten();
    let deciding: Vec<&RunResult> = deciding.flat_map(|point| point.runs.iter().copied()).collect();
    let doubt = distrust(&deciding, "runs that decide this", trust::doubts);
    conclusion.extend([durability].into_iter().chain(doubt));

    let mut report = Report::new("Latency against throughput".to_owned(), conclusion);
    let flat_out = sweeps.iter().map(|sweep| &sweep.runs[0]);
    let loads = distinct(flat_out.clone().map(|run| Load::describe(&run.load).replace(", flat out", "")));
    let hosts = distinct(flat_out.map(|run| host(&run.host)));
    let mut warnings = Vec::from_iter(unlike);
    if hosts.len() > 1 {
        warnings.push("these sweeps ran on different hosts".to_owned());
    }
    for (sweep, points) in sweeps.iter().zip(&all) {
        let deciding = edge(sweep, points).into_iter().flatten().flat_map(|point| &point.runs);
        // The conclusion and the table have these two.
        let is_news = |warning: &String| !warning.contains(NOT_HELD) && !warning.contains(GENERATOR_LIMITED);
        warnings.extend(warnings_of(&sweep.name, deciding.copied()).into_iter().filter(is_news));
    }
    report.add(Block::Warnings(warnings));
    report.add(Block::Notes([loads, hosts].concat()));
    report.main_plot = Some(plot(sweeps, &all));
    report.add(Block::Plots(String::new(), Vec::from_iter(report.main_plot.clone())));
    report.add(Block::Table(table(sweeps, &all)));
    let mut notes =
        vec!["Medians of the runs at each rate. A run holds if it keeps the rate and the bound.".to_owned()];
    if all.iter().flatten().any(|point| point.latency(Latency::p99).is_none()) {
        notes.push(too_few_samples() + " Without a p99, the maximum has to hold the bound.");
    }
    report.add(Block::Notes(notes));
    add_heat_maps(&mut report, sweeps, &all);
    report
}

fn answer(sweep: &Sweep, points: &[Point]) -> String {
    let (name, bound, [best, above]) = (&sweep.name, latency(sweep.p99_bound_us), edge(sweep, points));
    if let Some(run) = sweep.runs.iter().find(|run| !run.check.passed()) {
        return format!("{name} did not keep what it acknowledged: {}.", faults(run));
    }
    let mut text = match best {
        Some(best) => {
            let megabytes = figure(f64::from(best.rate) * sweep.runs[0].load.payload_bytes() as f64 / 1e6);
            format!(
                "{name} holds a p99 of {bound} up to {} records/s ({megabytes} MB/s).",
                count(best.rate.into())
            )
        }
        None if points.is_empty() => format!("{name} has no answer: only its flat-out run was made."),
        None => format!("{name} held a p99 of {bound} at no rate that was tried."),
    };
    if let Some(point) = above {
        let (at, is_kept) =
            (count(point.rate.into()), point.runs.iter().all(|run| run.rate_held == Some(true)));
        text += &match point.latency(Latency::p99).filter(|p99| p99.median() > sweep.p99_bound_us) {
            Some(p99) => format!(" At {at} its p99 is {}.", latency(p99.median())),
            None if is_kept => format!(" It fails at {at}."),
            None => format!(" At {at} it falls behind."),
        };
        if point.runs.iter().any(|run| trust::reached_disk_cap(run)) {
            text += " There a run reached --max-disk, so the broker may do better; see the warning.";
        }
        if point.runs.iter().all(|run| run.generator.limited_the_run) {
            text += " There the load generator was at its limit, so the broker may do better; add --threads and CPUs.";
        }
    }
    let linger_us = sweep.runs[0].load.clients.as_ref().map_or(0.0, |clients| clients.linger_seconds * 1e6);
    if linger_us >= sweep.p99_bound_us {
        text += &format!(" The load's own --linger of {} is beyond the bound.", latency(linger_us));
    }
    let mut lower_failures =
        points.iter().filter(|point| point.votes.fails() && Some(point.rate) < sweep.highest_rate);
    if let Some(point) = lower_failures.next_back() {
        text += &format!(
            " It also failed at {}, so the bound is within this host's noise.",
            count(point.rate.into())
        );
    }
    if !sweep.is_complete {
        text += " The search was cut short, by --time-limit or before it, so this is rough.";
    }
    text
}

/// The answer lies between the rate that holds and the next that fails, so two differ if those intervals are apart.
fn difference([(first, first_points), (other, other_points)]: [(&Sweep, &[Point]); 2]) -> Option<String> {
    let interval = |sweep: &Sweep, points: &[Point]| {
        let mixed = Vec::from_iter(
            points.iter().filter(|it| it.votes.failed > 0 && it.votes.held > 0).map(|it| it.rate),
        );
        let (best, above) =
            (sweep.highest_rate?, edge(sweep, points)[1].map_or(u32::MAX, |point| point.rate));
        Some((mixed.iter().copied().fold(best, u32::min), mixed.iter().copied().fold(above, u32::max)))
    };
    let (theirs, own) = (interval(first, first_points)?, interval(other, other_points)?);
    let verdict = if own.0 > theirs.1 || own.1 < theirs.0 { "exceeds" } else { "is within" };
    let times = ratio(f64::from(other.highest_rate?) / f64::from(first.highest_rate?));
    let line = format!(
        "{} holds {times} the rate of {}, which {verdict} the spread of the runs.",
        other.name, first.name
    );
    (first.p99_bound_us == other.p99_bound_us).then_some(line)
}

fn table(sweeps: &[Sweep], all: &[Vec<Point>]) -> Table {
    let header = ["records/s", "reached", "p50", "p99", "max", "broker CPU", "generator busy", "held"];
    let mut table = Table::new(header, &[7]);
    for (sweep, points) in sweeps.iter().zip(all) {
        table.row(&sweep.name, []);
        let flat_out = Point { rate: 0, votes: search::Votes::default(), runs: vec![&sweep.runs[0]] };
        for point in points.iter().chain([&flat_out]) {
            let is_paced = point.rate > 0;
            let time = |of| point.latency(of).filter(|_| is_paced);
            let share = |share: Option<f64>| share.map_or(UNKNOWN.to_owned(), percent);
            let held = format!("{} of {}", point.votes.held, plural(point.runs.len(), "run"));
            let cells = [
                figure(point.reached()),
                time(Latency::p50).map_or(UNKNOWN.to_owned(), |it| latency(it.median())),
                time(Latency::p99).map_or(UNKNOWN.to_owned(), |it| latency(it.median()) + &spread(&it)),
                time(|it| Some(it.max_us)).map_or(UNKNOWN.to_owned(), |it| latency(it.median())),
                share(point.median(|run| Some(run.broker.cpu_seconds? / run.measured_seconds))),
                share(point.median(|run| Some(run.generator.busy))),
                if is_paced { held } else { String::new() },
            ];
            table.row(&if is_paced { count(point.rate.into()) } else { "flat out".to_owned() }, cells);
        }
    }
    table
}

fn plot(sweeps: &[Sweep], all: &[Vec<Point>]) -> String {
    let height = |micros: f64| logarithm((micros * 1e3) as u64);
    let line = |points: &[Point], of| -> Vec<(f64, f64)> {
        points
            .iter()
            .filter_map(|point| Some((point.reached(), height(point.latency(of)?.median()))))
            .collect()
    };
    let lines: Vec<_> =
        all.iter().map(|points| [line(points, Latency::p99), line(points, Latency::p50)]).collect();
    let (drawn, bounds) =
        (lines.iter().flatten().flatten(), sweeps.iter().map(|sweep| height(sweep.p99_bound_us)));
    let y =
        Axis::latency(drawn.clone().map(|(_, up)| *up).chain(bounds.flat_map(|bound| [bound, bound + 0.1])));
    let mut chart = Chart::new(Axis::linear(drawn.map(|(along, _)| *along), "/s"), y);
    for (index, (sweep, [p99, p50])) in sweeps.iter().zip(&lines).enumerate() {
        if sweeps[..index].iter().all(|earlier| earlier.p99_bound_us != sweep.p99_bound_us) {
            chart.level(height(sweep.p99_bound_us), &format!("bound: {}", latency(sweep.p99_bound_us)));
        }
        let colour = svg::colour(index);
        chart.line(p50, &format!("stroke=\"{colour}\" stroke-dasharray=\"2 3\" stroke-width=\"1.5\""));
        chart.line(p99, &Chart::stroke(index));
        for (x, y) in Vec::from_iter(p99.iter().map(|point| chart.place(*point))) {
            chart.draw(&format!("<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"3\" fill=\"{colour}\"/>"));
        }
        chart.legend(&Chart::stroke(index), &sweep.name);
    }
    let measure = sweeps[0].runs[0].main_latency().map_or("latency", |(measure, _)| measure.title());
    chart.finish(&format!("p99 and p50 (dotted), {measure}, by records a second"))
}

/// At the highest rate of each, and at the one above.
fn add_heat_maps(report: &mut Report, sweeps: &[Sweep], all: &[Vec<Point>]) {
    let mut runs = Vec::new();
    for (sweep, points) in sweeps.iter().zip(all) {
        for point in edge(sweep, points).into_iter().flatten() {
            let name = format!("{} at {} records/s", sweep.name, count(point.rate.into()));
            runs.push((name, plots::typical(point.runs.iter().copied())));
        }
    }
    if let Some((measure, _)) = sweeps[0].runs[0].main_latency() {
        let runs = Vec::from_iter(runs.iter().map(|(name, run)| (name.as_str(), *run)));
        report.add(Block::Plots(heat::heading(measure), heat::heat_maps(&runs, measure)));
    }
}
