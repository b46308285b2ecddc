//! Latency over time, as heat maps that share their axes and colours.

use super::svg::{Axis, Chart, logarithm};
use crate::tools::bench::result::{HeatMap, Measure, RunResult};

/// Each shade, and the least share of a step's samples that has it.
const SHADES: [(&str, f64, &str); 5] = [
    ("#9ecae1", 0.0, "<0.3%"),
    ("#6baed6", 0.003, "<3%"),
    ("#3182bd", 0.03, "<10%"),
    ("#08519c", 0.1, "<30%"),
    ("#081d58", 0.3, "more"),
];

/// Each bin that has samples, as its step, its number, and its share of the step's samples.
fn cells(map: &HeatMap) -> impl Iterator<Item = (f64, usize, f64)> {
    (0..).zip(&map.steps).flat_map(|(index, step)| {
        let total: f64 = step.counts.iter().map(|count| *count as f64).sum();
        let bins = (step.first_bin..HeatMap::BINS).zip(&step.counts).filter(|(_, count)| **count > 0);
        bins.map(move |(bin, count)| (f64::from(index), bin, *count as f64 / total))
    })
}

/// One for each of these named runs that has one.
pub fn heat_maps(runs: &[(&str, &RunResult)], measure: Measure) -> Vec<String> {
    let maps = runs
        .iter()
        .filter_map(|(name, run)| Some((name, run, run.latency.get(&measure)?.heat_map.as_ref()?)));
    let edge = |bin| logarithm(HeatMap::edge(bin));
    let plots = maps.clone().map(|(name, run, map)| {
        let ends = maps
            .clone()
            .map(|(_, run, map)| run.measured_seconds.min(map.step_seconds * map.steps.len() as f64));
        let edges =
            maps.clone().flat_map(|(.., map)| cells(map)).flat_map(|(_, bin, _)| [edge(bin), edge(bin + 1)]);
        let mut chart = Chart::new(Axis::linear(ends, " s"), Axis::latency(edges));
        let mut paths = [const { String::new() }; SHADES.len()];
        for (step, bin, share) in cells(map) {
            let (left, bottom) = chart.place((step * map.step_seconds, edge(bin)));
            let (right, top) =
                chart.place((run.measured_seconds.min((step + 1.0) * map.step_seconds), edge(bin + 1)));
            let shade = SHADES.iter().rposition(|(_, least, _)| share >= *least).unwrap_or(0);
            paths[shade] += &format!("M{left:.1} {bottom:.1}H{right:.1}V{top:.1}H{left:.1}z");
        }
        for ((colour, _, words), path) in SHADES.iter().zip(paths) {
            chart.draw(&format!("<path d=\"{path}\" fill=\"{colour}\" shape-rendering=\"crispEdges\"/>\n"));
            chart.legend(&format!("stroke=\"{colour}\" stroke-width=\"12\""), words);
        }
        if let Some(backlog) = &run.backlog {
            let resumed = backlog.steady_seconds + backlog.paused_seconds;
            chart.moment(backlog.steady_seconds, "paused", 0);
            chart.moment(resumed, "resumed", 1);
            backlog.drain_seconds.inspect(|seconds| chart.moment(resumed + seconds, "drained", 2));
        }
        chart.finish(name)
    });
    plots.collect()
}

pub fn heading(measure: Measure) -> String {
    format!("Latency over time: {}, shaded by the share of each moment's records", measure.title())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_latency_lies_between_the_edges_of_its_bin() {
        for nanos in (0..2_000).map(|step| (1_024.0 * 1.009_f64.powi(step)) as u64) {
            let bin = HeatMap::bin_of(nanos);
            assert!((HeatMap::edge(bin)..HeatMap::edge(bin + 1)).contains(&nanos), "{nanos}");
        }
        assert_eq!([0, u64::MAX].map(HeatMap::bin_of), [0, HeatMap::BINS - 1]);
    }
}
