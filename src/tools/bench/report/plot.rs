//! The three plots, each a self-contained SVG.

use std::collections::BTreeMap;

use super::html::escape;
use crate::tools::bench::result::{Histogram, Throughput};

/// Okabe and Ito's palette, which people with colour blindness can tell apart.
const COLOURS: [&str; 7] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"];
const WIDTH: f64 = 600.0;
const LEFT: f64 = 76.0;
const RIGHT: f64 = WIDTH - 32.0;
const TOP: f64 = 40.0;
const BOTTOM: f64 = 300.0;
const LEGEND_TOP: f64 = BOTTOM + 46.0;
const MAX_LEGEND_CHARS: usize = 64;
const BINS_PER_DECADE: f64 = 24.0;

/// One run. It keeps its colour in every plot, even where it has nothing to show.
pub struct Series<'a> {
    pub name: &'a str,
    pub histogram: Option<&'a Histogram>,
    pub throughput: Option<&'a Throughput>,
}

type Line = Vec<(f64, f64)>;

/// Labelled positions in ascending order. The first and the last are the ends of the axis.
struct Axis(Vec<(f64, String)>);

impl Axis {
    /// From zero, in steps of 1, 2 or 5 times a power of ten.
    fn linear(values: impl Iterator<Item = f64>, unit: &str) -> Self {
        let most = values.filter(|value| value.is_finite()).fold(0.001, f64::max);
        let power = 10_f64.powf((most / 6.0).log10().floor());
        let step =
            [1.0, 2.0, 5.0].into_iter().find(|step| step * power * 6.0 >= most).unwrap_or(10.0) * power;
        let label = |value: f64| match value {
            1e6.. => format!("{}M{unit}", (value / 1e3).round() / 1e3),
            1e3.. => format!("{}k{unit}", value.round() / 1e3),
            _ => format!("{}{unit}", (value * 1e4).round() / 1e4),
        };
        let ticks = (0..=(most / step - 1e-9).ceil() as u32).map(|index| f64::from(index) * step);
        Self(ticks.map(|value| (value, label(value))).collect())
    }

    /// For the base-10 logarithms of nanoseconds.
    fn latency(logarithms: impl Iterator<Item = f64>) -> Self {
        let (least, most) = logarithms.fold((12.0, 0.0), |(least, most), at| (at.min(least), at.max(most)));
        let multiples: &[u64] = if most - least < 2.0 { &[1, 2, 5] } else { &[1] };
        let round =
            (0..14).flat_map(|power| multiples.iter().map(move |multiple| multiple * 10_u64.pow(power)));
        let ticks: Vec<_> = round.map(|nanos| ((nanos as f64).log10(), round_latency(nanos))).collect();
        let first = ticks.iter().rposition(|(at, _)| *at <= least).unwrap_or(0);
        let last = ticks.iter().position(|(at, _)| *at >= most).unwrap_or(ticks.len() - 1);
        Self(ticks[first..=last.max(first + 1)].to_vec())
    }

    fn place(&self, value: f64, from: f64, to: f64) -> f64 {
        let (first, last) = (self.0[0].0, self.0[self.0.len() - 1].0);
        from + (to - from) * (value - first) / (last - first)
    }
}

fn round_latency(nanos: u64) -> String {
    match nanos {
        1_000_000_000.. => format!("{} s", nanos / 1_000_000_000),
        1_000_000.. => format!("{} ms", nanos / 1_000_000),
        1_000.. => format!("{} µs", nanos / 1_000),
        _ => format!("{nanos} ns"),
    }
}

fn logarithm(nanos: u64) -> f64 {
    (nanos.max(1) as f64).log10()
}

fn xs(lines: &[Line]) -> impl Iterator<Item = f64> {
    lines.iter().flatten().map(|point| point.0)
}

fn ys(lines: &[Line]) -> impl Iterator<Item = f64> {
    lines.iter().flatten().map(|point| point.1)
}

/// Latency against the number of nines in the percentile, as far as there are samples to show it.
pub fn percentiles(measure: &str, series: &[Series]) -> String {
    const LABELS: [&str; 6] = ["0%", "90%", "99%", "99.9%", "99.99%", "99.999%"];
    let curve = |histogram: &Histogram| -> Line {
        let most = logarithm(histogram.len()).clamp(1.0, 5.0);
        let nines = (0..=160).map(|step| most * f64::from(step) / 160.0);
        nines
            .map(|nines| (nines, logarithm(histogram.value_at_quantile(1.0 - 10_f64.powf(-nines)))))
            .collect()
    };
    let lines: Vec<Line> = series.iter().map(|one| one.histogram.map(curve).unwrap_or_default()).collect();
    let mut ticks: Vec<_> =
        (0..).zip(LABELS).map(|(nines, label)| (f64::from(nines), label.to_owned())).collect();
    ticks.truncate(xs(&lines).fold(1.0, f64::max).ceil() as usize + 1);
    ticks.insert(1, (2_f64.log10(), "50%".to_owned()));
    ticks[0].1.clear();
    let (x, y) = (Axis(ticks), Axis::latency(ys(&lines)));
    draw(&format!("Latency by percentile: {measure}"), &x, &y, series, &lines)
}

/// The share of the samples in bins that are equally wide on a logarithmic axis.
pub fn histograms(measure: &str, series: &[Series]) -> String {
    let outline = |histogram: &Histogram| -> Line {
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
    let lines: Vec<Line> = series.iter().map(|one| one.histogram.map(outline).unwrap_or_default()).collect();
    let (x, y) = (Axis::latency(xs(&lines)), Axis::linear(ys(&lines), "%"));
    draw(&format!("Latency histogram: {measure}"), &x, &y, series, &lines)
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
    draw("Records a second over time", &x, &y, series, &lines)
}

fn draw(title: &str, x: &Axis, y: &Axis, series: &[Series], lines: &[Line]) -> String {
    let title = escape(title);
    let mut body =
        format!("<text x=\"{LEFT}\" y=\"22\" font-size=\"16\" font-weight=\"600\">{title}</text>\n");
    for (value, label) in &x.0 {
        let (at, below) = (x.place(*value, LEFT, RIGHT), BOTTOM + 20.0);
        body += &format!("<path d=\"M{at:.1} {TOP}V{BOTTOM}\" stroke=\"#dfe3ea\"/>");
        body += &format!("<text x=\"{at:.1}\" y=\"{below}\" text-anchor=\"middle\">{label}</text>\n");
    }
    for (value, label) in &y.0 {
        let (at, beside) = (y.place(*value, BOTTOM, TOP), LEFT - 8.0);
        body += &format!("<path d=\"M{LEFT} {at:.1}H{RIGHT}\" stroke=\"#dfe3ea\"/>");
        body += &format!("<text x=\"{beside}\" y=\"{at:.1}\" dy=\"4\" text-anchor=\"end\">{label}</text>\n");
    }
    let (mut legend_x, mut legend_y) = (LEFT, LEGEND_TOP);
    for (index, (one, line)) in series.iter().zip(lines).enumerate().filter(|(_, (_, line))| !line.is_empty())
    {
        let dashes = if index < COLOURS.len() { "none" } else { "6 3" };
        let colour = COLOURS[index % COLOURS.len()];
        let stroke =
            format!("fill=\"none\" stroke=\"{colour}\" stroke-width=\"2\" stroke-dasharray=\"{dashes}\"");
        let point = |&(along, up): &(f64, f64)| {
            format!("{:.1},{:.1} ", x.place(along, LEFT, RIGHT), y.place(up, BOTTOM, TOP))
        };
        let points: String = line.iter().map(point).collect();
        body += &format!("<polyline points=\"{points}\" {stroke} stroke-linejoin=\"round\"/>\n");

        let name = console::truncate_str(one.name, MAX_LEGEND_CHARS, "…");
        // An SVG cannot measure its text, so this allows a generous width for each character.
        let width = 56.0 + 8.0 * name.chars().count() as f64;
        if legend_x > LEFT && legend_x + width > WIDTH {
            (legend_x, legend_y) = (LEFT, legend_y + 20.0);
        }
        body += &format!("<path d=\"M{legend_x} {legend_y}h20\" {stroke}/>");
        body +=
            &format!("<text x=\"{legend_x}\" y=\"{legend_y}\" dx=\"26\" dy=\"4\">{}</text>\n", escape(&name));
        legend_x += width;
    }
    let height = legend_y + 18.0;
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {WIDTH} {height}\" width=\"{WIDTH}\" \
         height=\"{height}\" role=\"img\" aria-label=\"{title}\" font-family=\"system-ui, sans-serif\" \
         font-size=\"14\" fill=\"#1c2330\">\n<rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n{body}</svg>\n"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(axis: Axis) -> Vec<String> {
        axis.0.into_iter().map(|(_, label)| label).collect()
    }

    #[test]
    fn axes_end_on_round_numbers_around_the_data() {
        assert_eq!(labels(Axis::linear([170_000.0].into_iter(), "")), ["0", "50k", "100k", "150k", "200k"]);
        assert_eq!(
            labels(Axis::latency([22_000, 90_000].map(logarithm).into_iter())),
            ["20 µs", "50 µs", "100 µs"]
        );
    }

    #[test]
    fn an_axis_has_a_length_even_with_one_value_or_none() {
        assert_eq!(labels(Axis::latency([3.0].into_iter())), ["1 µs", "2 µs"]);
        assert!(labels(Axis::latency([].into_iter())).len() >= 2);
        assert!(labels(Axis::linear([].into_iter(), "")).len() >= 2);
    }
}
