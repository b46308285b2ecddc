//! The plots of runs side by side.

use std::collections::BTreeMap;

use super::svg::{self, Axis, Chart, WIDTH, logarithm};
use crate::tools::bench::result::{Latency, Measure, RunResult, Throughput};
use crate::tools::bench::spread::Repeats;
use crate::tools::bench::units::figure;

const BINS_PER_DECADE: f64 = 24.0;

/// The runs of one contender. It keeps its colour in every plot, even where it has nothing to show.
pub struct Series<'a> {
    name: &'a str,
    /// Of all the runs together.
    latency: Option<Latency>,
    throughput: Option<&'a Throughput>,
}

impl<'a> Series<'a> {
    pub fn new(name: &'a str, runs: &'a [RunResult], measure: Measure) -> Self {
        let latency = Latency::merge(runs.iter().filter_map(|run| run.latency.get(&measure)));
        Self { name, latency, throughput: typical(runs).delivered() }
    }
}

/// The run with the median tail, for the plots over time.
pub fn typical<'a>(runs: impl IntoIterator<Item = &'a RunResult>) -> &'a RunResult {
    let tail = |run: &RunResult| run.main_latency().map_or(0.0, |(_, latency)| latency.p99_us);
    let mut sorted: Vec<&RunResult> = runs.into_iter().collect();
    sorted.sort_by(|a, b| tail(a).total_cmp(&tail(b)));
    sorted[sorted.len() / 2]
}

type Line = Vec<(f64, f64)>;

fn xs(lines: &[Line]) -> impl Iterator<Item = f64> {
    lines.iter().flatten().map(|point| point.0)
}

fn ys(lines: &[Line]) -> impl Iterator<Item = f64> {
    lines.iter().flatten().map(|point| point.1)
}

/// Latency against the number of nines in the percentile, as far as there are samples to show it.
pub fn percentiles(measure: &str, series: &[Series]) -> String {
    const LABELS: [&str; 6] = ["0%", "90%", "99%", "99.9%", "99.99%", "99.999%"];
    let curve = |latency: &Latency| -> Line {
        let (histogram, most) =
            (&latency.histogram, logarithm(latency.samples() / Latency::LEAST_BEYOND).min(5.0));
        let nines = (0..=160).map(|step| most * f64::from(step) / 160.0);
        nines
            .map(|nines| (nines, logarithm(histogram.value_at_quantile(1.0 - 10_f64.powf(-nines)))))
            .collect()
    };
    let lines: Vec<Line> =
        series.iter().map(|one| one.latency.as_ref().map(curve).unwrap_or_default()).collect();
    let mut ticks: Vec<_> =
        (0..).zip(LABELS).map(|(nines, label)| (f64::from(nines), label.to_owned())).collect();
    ticks.truncate(xs(&lines).fold(1.0, f64::max).ceil() as usize + 1);
    ticks.insert(1, (2_f64.log10(), "50%".to_owned()));
    ticks[0].1.clear();
    let (x, y) = (Axis(ticks), Axis::latency(ys(&lines)));
    draw(&format!("Latency by percentile: {measure}"), x, y, series, &lines)
}

/// The share of the samples in bins that are equally wide on a logarithmic axis.
pub fn histograms(measure: &str, series: &[Series]) -> String {
    let outline = |Latency { histogram, .. }: &Latency| -> Line {
        let mut bins: BTreeMap<u32, f64> = BTreeMap::new();
        for value in histogram.iter_recorded() {
            let bin = (logarithm(value.value_iterated_to()) * BINS_PER_DECADE) as u32;
            *bins.entry(bin).or_default() += value.count_at_value() as f64 * 100.0 / histogram.len() as f64;
        }
        let edge = |bin: u32| f64::from(bin) / BINS_PER_DECADE;
        let mut line = Line::new();
        for (&bin, &share) in &bins {
            if !bins.contains_key(&bin.wrapping_sub(1)) {
                line.push((edge(bin), 0.0));
            }
            line.extend([(edge(bin), share), (edge(bin + 1), share)]);
            if !bins.contains_key(&(bin + 1)) {
                line.push((edge(bin + 1), 0.0));
            }
        }
        line
    };
    let lines: Vec<Line> =
        series.iter().map(|one| one.latency.as_ref().map(outline).unwrap_or_default()).collect();
    let (x, y) = (Axis::latency(xs(&lines)), Axis::linear(ys(&lines), "%"));
    draw(&format!("Latency histogram: {measure}"), x, y, series, &lines)
}

pub fn throughput(series: &[Series]) -> String {
    let timeline = |flow: &Throughput| -> Line {
        let step = flow.timeline_step_seconds;
        let steps = (0..).zip(&flow.timeline_records).flat_map(|(index, &records)| {
            [index, index + 1].map(|edge| (f64::from(edge) * step, records as f64 / step))
        });
        steps.collect()
    };
    let lines: Vec<Line> =
        series.iter().map(|one| one.throughput.map(timeline).unwrap_or_default()).collect();
    let (x, y) = (Axis::linear(xs(&lines), " s"), Axis::linear(ys(&lines), ""));
    draw("Records a second over time", x, y, series, &lines)
}

fn draw(title: &str, x: Axis, y: Axis, series: &[Series], lines: &[Line]) -> String {
    let mut chart = Chart::new(x, y);
    for (index, (one, line)) in series.iter().zip(lines).enumerate().filter(|(_, (_, line))| !line.is_empty())
    {
        chart.line(line, &Chart::stroke(index));
        chart.legend(&Chart::stroke(index), one.name);
    }
    chart.finish(title)
}

/// A bar for the broker's CPU seconds for each GB in each of `columns`, with the range of its runs.
pub fn cpu_bars(title: &str, columns: &[(&str, &[RunResult])]) -> Option<String> {
    const ROW: f64 = 28.0;
    let costs: Vec<_> =
        columns.iter().map(|(_, runs)| Repeats::of(*runs, |run| run.broker.cpu_seconds_per_gb)).collect();
    let most =
        costs.iter().flatten().map(|cost| cost.range().1).reduce(f64::max).filter(|most| *most > 0.0)?;
    let longest = columns.iter().map(|(name, _)| name.chars().count()).max()?.min(30);
    let (left, mut body) = (28.0 + 8.0 * longest as f64, String::new());
    let place = |cost: f64| left + (WIDTH - 70.0 - left) * cost / most;
    for (index, ((name, _), cost)) in columns.iter().zip(&costs).enumerate() {
        let (y, name, colour) = (52.0 + ROW * index as f64, svg::label(name, longest), svg::colour(index));
        body += &format!("<text x=\"{left}\" y=\"{y}\" dx=\"-8\" dy=\"5\" text-anchor=\"end\">{name}</text>");
        let Some(cost) = cost else { continue };
        let (end, least, most) = (place(cost.median()), place(cost.range().0), place(cost.range().1));
        body += &format!("<path d=\"M{left} {y}H{end:.1}\" stroke=\"{colour}\" stroke-width=\"20\"/>");
        body += &format!("<path d=\"M{least:.1} {y}m0 -5v10m0 -5H{most:.1}m0 -5v10\" stroke=\"#1c2330\"/>");
        body +=
            &format!("<text x=\"{most:.1}\" y=\"{y}\" dx=\"8\" dy=\"5\">{}</text>\n", figure(cost.median()));
    }
    Some(svg::document(title, &body, 46.0 + ROW * columns.len() as f64))
}
