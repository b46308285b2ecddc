//! What all plots share: axes, colours, a legend, and the self-contained SVG around them.

use super::html::escape;

/// Okabe and Ito's palette, which people with colour blindness can tell apart.
const COLOURS: [&str; 7] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"];
pub const WIDTH: f64 = 600.0;
const LEFT: f64 = 76.0;
const RIGHT: f64 = WIDTH - 32.0;
const TOP: f64 = 40.0;
const BOTTOM: f64 = 300.0;
const MAX_TEXT_CHARS: usize = 60;

pub fn colour(index: usize) -> &'static str {
    COLOURS[index % COLOURS.len()]
}

/// A name as it fits in a plot. Its end is kept as well, since names tend to differ there.
pub fn label(text: &str, most: usize) -> String {
    let chars: Vec<char> = text.chars().collect();
    match chars.len().checked_sub(most).filter(|over| *over > 0) {
        Some(over) => escape(&String::from_iter(
            chars[..most / 3].iter().chain(&['…']).chain(&chars[most / 3 + over + 1..]),
        )),
        None => escape(text),
    }
}

pub fn document(title: &str, body: &str, height: f64) -> String {
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {WIDTH} {height}\" width=\"{WIDTH}\" \
         height=\"{height}\" role=\"img\" aria-label=\"{}\" font-family=\"system-ui, sans-serif\" \
         font-size=\"14\" fill=\"#1c2330\">\n<rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n\
         <text x=\"12\" y=\"22\" font-size=\"16\" font-weight=\"600\">{}</text>\n{body}</svg>\n",
        escape(title),
        label(title, MAX_TEXT_CHARS)
    )
}

/// Labelled positions in ascending order. The first and the last are the ends of the axis.
pub struct Axis(pub Vec<(f64, String)>);

impl Axis {
    /// From zero, in steps of 1, 2 or 5 times a power of ten.
    pub fn linear(values: impl Iterator<Item = f64>, unit: &str) -> Self {
        let most = values.filter(|value| *value < 1e15).fold(0.001, f64::max);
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
    pub fn latency(logarithms: impl Iterator<Item = f64>) -> Self {
        let (least, most) = logarithms.fold((12.0, 0.0), |(least, most), at| (at.min(least), at.max(most)));
        let multiples: &[u64] = if most - least < 2.0 { &[1, 2, 5] } else { &[1] };
        let round =
            (0..14).flat_map(|power| multiples.iter().map(move |multiple| multiple * 10_u64.pow(power)));
        let ticks: Vec<_> = round.map(|nanos| ((nanos as f64).log10(), round_latency(nanos))).collect();
        let first = ticks.iter().rposition(|(at, _)| *at <= least).unwrap_or(0);
        let last = ticks.iter().position(|(at, _)| *at >= most).unwrap_or(ticks.len() - 1);
        Self(ticks[first.min(ticks.len() - 2)..=last.max(first + 1).min(ticks.len() - 1)].to_vec())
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

pub fn logarithm(nanos: u64) -> f64 {
    (nanos.max(1) as f64).log10()
}

/// A plot with two axes, while it is drawn.
pub struct Chart {
    x: Axis,
    y: Axis,
    body: String,
    /// Where the legend's next entry goes.
    legend: (f64, f64),
}

impl Chart {
    pub fn new(x: Axis, y: Axis) -> Self {
        let mut body = String::new();
        for (value, label) in &x.0 {
            let (at, below) = (x.place(*value, LEFT, RIGHT), BOTTOM + 20.0);
            body += &format!("<path d=\"M{at:.1} {TOP}V{BOTTOM}\" stroke=\"#dfe3ea\"/>");
            body += &format!("<text x=\"{at:.1}\" y=\"{below}\" text-anchor=\"middle\">{label}</text>\n");
        }
        for (value, label) in &y.0 {
            let (at, beside) = (y.place(*value, BOTTOM, TOP), LEFT - 8.0);
            body += &format!("<path d=\"M{LEFT} {at:.1}H{RIGHT}\" stroke=\"#dfe3ea\"/>");
            body +=
                &format!("<text x=\"{beside}\" y=\"{at:.1}\" dy=\"4\" text-anchor=\"end\">{label}</text>\n");
        }
        Self { x, y, body, legend: (LEFT, BOTTOM + 46.0) }
    }

    pub fn place(&self, (along, up): (f64, f64)) -> (f64, f64) {
        (self.x.place(along, LEFT, RIGHT), self.y.place(up, BOTTOM, TOP))
    }

    pub fn draw(&mut self, element: &str) {
        self.body += element;
    }

    /// The attributes of the line of series `index`. Once the colours are used up, lines are dashed.
    pub fn stroke(index: usize) -> String {
        let dashes = if index < COLOURS.len() { "" } else { " stroke-dasharray=\"8 3\"" };
        format!("stroke=\"{}\" stroke-width=\"2\"{dashes}", colour(index))
    }

    pub fn line(&mut self, points: &[(f64, f64)], stroke: &str) {
        let points: String = points
            .iter()
            .filter(|(x, y)| (x + y).is_finite())
            .map(|at| self.place(*at))
            .map(|(x, y)| format!("{x:.1},{y:.1} "))
            .collect();
        self.body +=
            &format!("<polyline points=\"{points}\" fill=\"none\" {stroke} stroke-linejoin=\"round\"/>\n");
    }

    /// A labelled line across the plot, at a value of the y axis.
    pub fn level(&mut self, up: f64, text: &str) {
        let (at, text) = (self.y.place(up, BOTTOM, TOP), escape(text));
        self.body +=
            &format!("<path d=\"M{LEFT} {at:.1}H{RIGHT}\" stroke=\"#4a5468\" stroke-dasharray=\"6 4\"/>");
        self.body +=
            &format!("<text x=\"{RIGHT}\" y=\"{at:.1}\" dy=\"-5\" text-anchor=\"end\">{text}</text>\n");
    }

    /// The same at a value of the x axis. Each `row` has its label lower, so that close ones do not collide.
    pub fn moment(&mut self, along: f64, text: &str, row: u8) {
        let (at, y) = (self.x.place(along, LEFT, RIGHT), TOP + 14.0 + 16.0 * f64::from(row));
        self.body +=
            &format!("<path d=\"M{at:.1} {TOP}V{BOTTOM}\" stroke=\"#d55e00\" stroke-dasharray=\"6 4\"/>");
        self.body +=
            &format!("<text x=\"{at:.1}\" y=\"{y}\" dx=\"-4\" text-anchor=\"end\">{}</text>\n", escape(text));
    }

    /// An entry of the legend: a short line with `stroke`, and a name.
    pub fn legend(&mut self, stroke: &str, name: &str) {
        // An SVG cannot measure its text, so this allows a generous width for each character.
        let width = 44.0 + 8.0 * name.chars().count().min(MAX_TEXT_CHARS) as f64;
        if self.legend.0 > LEFT && self.legend.0 + width > WIDTH {
            self.legend = (LEFT, self.legend.1 + 20.0);
        }
        let ((x, y), name) = (self.legend, label(name, MAX_TEXT_CHARS));
        self.body += &format!(
            "<path d=\"M{x} {y}h20\" {stroke}/><text x=\"{x}\" y=\"{y}\" dx=\"26\" dy=\"4\">{name}</text>\n"
        );
        self.legend.0 += width;
    }

    pub fn finish(self, title: &str) -> String {
        document(title, &self.body, self.legend.1 + 18.0)
    }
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
