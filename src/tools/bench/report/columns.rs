//! The report of runs side by side, with ratios to the first column, and whether each is more than the spread.

use super::figures::{self, Figure};
use super::plots::{self, Series};
use super::{
    Block, Report, Table, UNKNOWN, distinct, distrust, durabilities, faults, heat, host, names, warnings_of,
};
use crate::tools::bench::result::{Latency, Measure, RunResult};
use crate::tools::bench::saved::Column;
use crate::tools::bench::spread::{Difference, LEAST_RUNS, Repeats};
use crate::tools::bench::units::{list, percent, plural, ratio};
use crate::tools::bench::{load, trust};

/// Marks a ratio that is within the spread of the runs.
pub const WITHIN_SPREAD: &str = "≈";

pub fn report(columns: &[Column]) -> Report {
    let runs: Vec<&RunResult> = columns.iter().flat_map(|column| &column.runs).collect();
    let (durability, unlike) = durabilities(runs.iter().map(|run| (run.name.as_str(), *run)));
    let failed = runs.iter().filter(|run| !run.check.passed());
    let mut conclusion: Vec<String> = failed
        .map(|run| format!("{} did not keep what it acknowledged: {}.", run.name, faults(run)))
        .collect();
    conclusion.extend(differences(columns));
    conclusion.extend([durability].into_iter().chain(distrust(&runs, "runs", trust::doubts)));

    let names: Vec<&str> = columns.iter().map(|column| column.name.as_str()).collect();
    let mut report = Report::new(title(&names), conclusion);
    report.add(Block::Warnings(unlike.into_iter().chain(warnings(columns)).collect()));
    let unexplained = columns[1..].iter().filter(|column| !load_differences(column, &columns[0]).is_empty());
    let described: Vec<&Column> = [&columns[0]].into_iter().chain(unexplained).collect();
    let loads = described.iter().map(|column| match column.runs[0].load.describe() {
        load if described.len() > 1 => format!("{} is {load}", column.name),
        load => load,
    });
    let loads: Vec<String> = loads.collect();
    report.add(Block::Notes([loads, distinct(runs.iter().map(|run| host(&run.host)))].concat()));
    report.add(Block::Table(table(columns)));
    report.add(Block::Notes(legend(columns)));
    add_plots(&mut report, columns);
    report
}

fn title(names: &[&str]) -> String {
    const MOST_CHARS: usize = 80;
    let all = Some(names.join(" vs ")).filter(|all| all.chars().count() <= MOST_CHARS || names.len() < 3);
    all.unwrap_or_else(|| format!("{} vs {} others", names[0], names.len() - 1))
}

/// A line for each column after the first, or the figures of the only one.
fn differences(columns: &[Column]) -> Vec<String> {
    let (first, chief) = (&columns[0], figures::chief());
    // Where every run held the same rate, the throughput is the load's.
    let is_paced = columns
        .iter()
        .flat_map(|it| &it.runs)
        .all(|run| run.rate_held == Some(true) && run.load.rate == first.runs[0].load.rate);
    let chief = || chief.iter().filter(|figure| !is_paced || figure.label != "throughput");
    if columns.len() == 1 {
        let medians = chief().filter_map(|figure| {
            let repeats = Repeats::of(&first.runs, &figure.of)?;
            Some(format!(
                "the {} is {}{}",
                figure.label,
                with_unit(figure, &repeats, first),
                spread(&repeats)
            ))
        });
        return vec![format!(
            "Over {} of {}, {}.",
            plural(first.runs.len(), "run"),
            first.name,
            list(&Vec::from_iter(medians))
        )];
    }
    let mut lines = Vec::new();
    for column in &columns[1..] {
        if column.runs[0].load.kind != first.runs[0].load.kind {
            lines.push(format!(
                "{} is another kind of load than {}; the table has the figures that both have.",
                column.name, first.name
            ));
            continue;
        }
        let compared = chief().filter_map(|figure| {
            let (own, baseline) =
                (Repeats::of(&column.runs, &figure.of)?, Repeats::of(&first.runs, &figure.of)?);
            let (value, difference) = own.against(&baseline)?;
            let both =
                format!("{} against {}", with_unit(figure, &own, column), (figure.show)(baseline.median()));
            Some((
                difference,
                match difference {
                    Difference::WithinSpread => format!("the {} ({})", figure.label, ratio(value)),
                    _ => format!("{} the {} ({both})", ratio(value), figure.label),
                },
            ))
        });
        let (within, shown): (Vec<_>, Vec<_>) = compared.partition(|(it, _)| *it == Difference::WithinSpread);
        let is_beyond = shown.iter().any(|(difference, _)| *difference == Difference::BeyondSpread);
        let [within, shown] =
            [within, shown].map(|all| list(&Vec::from_iter(all.into_iter().map(|(_, words)| words))));
        let (name, baseline) = (&column.name, &first.name);
        lines.push(match (shown.is_empty(), within.is_empty()) {
            (true, true) => format!("{name} and {baseline} have no figure in common."),
            (true, false) => format!("Against {baseline}, {name} shows no difference that exceeds the spread of the runs, in {within}."),
            (false, true) if !is_beyond => format!("Against {baseline}, {name} had {shown}."),
            (false, true) => format!("Against {baseline}, {name} has {shown}. That exceeds the spread of the runs."),
            (false, false) => format!(
                "Against {baseline}, {name} has {shown}. That exceeds the spread of the runs; the difference in {within} does not."
            ),
        });
    }
    if let Some(fewest) =
        columns.iter().map(|column| column.runs.len()).min().filter(|runs| *runs < LEAST_RUNS)
    {
        lines.push(format!(
            "With {} in a column, any difference may be noise. It takes {LEAST_RUNS} of each to tell, and `spool bench compare` makes 5.",
            plural(fewest, "run")
        ));
    }
    lines
}

fn with_unit(figure: &Figure, repeats: &Repeats, column: &Column) -> String {
    let unit = if figure.label == "throughput" {
        format!(" {}/s", figures::unit(&column.runs[0]))
    } else {
        String::new()
    };
    (figure.show)(repeats.median()) + &unit
}

pub fn spread(repeats: &Repeats) -> String {
    repeats.spread().map(|share| format!(" ±{}", percent(share))).unwrap_or_default()
}

pub fn ratio_cell(own: Option<&Repeats>, baseline: Option<&Repeats>) -> String {
    match own.zip(baseline).and_then(|(own, baseline)| own.against(baseline)) {
        Some((value, Difference::WithinSpread)) => format!("{WITHIN_SPREAD}{}", ratio(value)),
        Some((value, _)) => ratio(value),
        None => String::new(),
    }
}

fn table(columns: &[Column]) -> Table {
    let others = columns[1..].iter().flat_map(|column| [column.name.as_str(), "ratio"]);
    let mut table = Table::new(["", &columns[0].name].into_iter().chain(others), &[0]);
    let mut add = |heading: &str,
                   figures: &[Figure],
                   cell: &dyn Fn(&Figure, &Repeats) -> String,
                   has_ratios: bool| {
        let rows = figures.iter().map(|figure| {
            (figure, Vec::from_iter(columns.iter().map(|it| Repeats::of(&it.runs, &figure.of))))
        });
        for (position, (figure, all)) in rows.filter(|(_, all)| all.iter().any(Option::is_some)).enumerate() {
            if position == 0 {
                table.row(heading, []);
            }
            let cells = all.iter().enumerate().flat_map(|(index, repeats)| {
                let ratio = ratio_cell(repeats.as_ref().filter(|_| has_ratios), all[0].as_ref());
                let value = repeats.as_ref().map_or(UNKNOWN.to_owned(), |repeats| cell(figure, repeats));
                [value].into_iter().chain((index > 0).then_some(ratio))
            });
            table.row(&figure.label, cells);
        }
    };
    for (heading, figures) in figures::sections() {
        add(&heading, &figures, &|figure, repeats| (figure.show)(repeats.median()) + &spread(repeats), true);
    }
    add(
        "in the worst run",
        &figures::conditions(),
        &|figure, repeats| (figure.show)(repeats.range().1),
        false,
    );
    table
}

fn legend(columns: &[Column]) -> Vec<String> {
    let counts = distinct(columns.iter().map(|column| column.runs.len().to_string()));
    let mut lines = Vec::new();
    if counts != ["1"] {
        lines.push(format!(
            "Medians of {} runs, with half their range. {WITHIN_SPREAD} marks a ratio within the spread: the ranges overlap.",
            counts.join(" or ")
        ));
    }
    let mut latencies = columns.iter().flat_map(|column| &column.runs).flat_map(|run| run.latency.values());
    if latencies.any(|latency| latency.percentiles().contains(&None)) {
        lines.push(format!(
            "A percentile is left out unless every run has {} replies beyond it.",
            Latency::LEAST_BEYOND
        ));
    }
    lines
}

/// Less those that the column's name states, since they are what is being compared.
fn load_differences(column: &Column, first: &Column) -> Vec<String> {
    let loads = [&first.runs[0], &column.runs[0]].map(names::load_fields);
    let value = |at: usize, key: &String| loads[at].get(key).map_or("none", String::as_str);
    let keys = names::differing(&loads);
    let states = |word: &str| column.name.split(' ').any(|part| part.split('=').next() == Some(word));
    let unstated = keys.iter().filter(|key| !states(key) && !load::flag_of(key).is_some_and(states));
    unstated.map(|key| format!("{key} is {} against {}", value(1, key), value(0, key))).collect()
}

fn warnings(columns: &[Column]) -> Vec<String> {
    let (first, mut warnings) = (&columns[0], Vec::new());
    for column in columns {
        let differences = load_differences(column, first);
        if !differences.is_empty() {
            warnings.push(format!(
                "the loads of {} and {} differ: {}",
                column.name,
                first.name,
                differences.join(", ")
            ));
        }
        if names::differing(&Vec::from_iter(column.runs.iter().map(names::load_fields)))
            .iter()
            .next()
            .is_some()
        {
            warnings.push(format!("the runs of {} do not all have the same load", column.name));
        }
        if host(&column.runs[0].host) != host(&first.runs[0].host) {
            warnings.push(format!("{} and {} ran on different hosts", column.name, first.name));
        }
    }
    warnings.extend(columns.iter().flat_map(|column| warnings_of(&column.name, &column.runs)));
    warnings
}

fn add_plots(report: &mut Report, columns: &[Column]) {
    let series = |measure| Vec::from_iter(columns.iter().map(|it| Series::new(&it.name, &it.runs, measure)));
    let typical =
        Vec::from_iter(columns.iter().map(|column| (column.name.as_str(), plots::typical(&column.runs))));
    let bars = Vec::from_iter(columns.iter().map(|column| (column.name.as_str(), &column.runs[..])));
    let bars = plots::cpu_bars("Broker CPU seconds for each GB", &bars);
    let mut rest =
        Some([plots::throughput(&series(Measure::Ack))].into_iter().chain(bars).collect::<Vec<_>>());
    for measure in
        Measure::ALL.into_iter().filter(|it| typical.iter().any(|(_, run)| run.latency.contains_key(it)))
    {
        let (series, title) = (series(measure), measure.title());
        let curves = plots::percentiles(title, &series);
        report.main_plot.get_or_insert_with(|| curves.clone());
        let all =
            [curves, plots::histograms(title, &series)].into_iter().chain(rest.take().into_iter().flatten());
        report.add(Block::Plots(String::new(), all.collect()));
        report.add(Block::Plots(heat::heading(measure), heat::heat_maps(&typical, measure)));
    }
    report.add(Block::Plots(String::new(), rest.unwrap_or_default()));
}
