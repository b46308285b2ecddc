//! Prometheus's text format.

use std::fmt::{self, Display, Write};

/// The writer yields its CPU after this much text, in case a shard is waiting for it.
const STRIDE_BYTES: usize = 8 << 10;

type Labels<'a> = &'a [(&'a str, &'a dyn Display)];

#[derive(Default)]
pub struct Exposition {
    text: String,
    /// The family that samples now go to.
    name: &'static str,
    yielded_at: usize,
}

impl Exposition {
    /// Starts a counter or a gauge, as its name says.
    pub fn family(&mut self, name: &'static str, help: &str) {
        self.start(name, help, if name.ends_with("_total") { "counter" } else { "gauge" });
    }

    /// A family whose only sample has no labels.
    pub fn single(&mut self, name: &'static str, help: &str, value: impl Display) {
        self.family(name, help);
        self.sample(&[], value);
    }

    /// A family with a sample for each value of one label.
    pub fn by_label(
        &mut self,
        name: &'static str,
        help: &str,
        label: &str,
        samples: impl Iterator<Item = (impl Display, impl Display)>,
    ) {
        self.family(name, help);
        samples.for_each(|(key, value)| self.sample(&[(label, &key)], value));
    }

    pub fn histogram(&mut self, name: &'static str, help: &str) {
        self.start(name, help, "histogram");
    }

    fn start(&mut self, name: &'static str, help: &str, kind: &str) {
        self.name = name;
        let _ = writeln!(self.text, "# HELP {name} {help}\n# TYPE {name} {kind}");
    }

    pub fn sample(&mut self, labels: Labels, value: impl Display) {
        self.part("", labels, value);
    }

    /// A sample whose name is the family's and `suffix`.
    pub fn part(&mut self, suffix: &str, labels: Labels, value: impl Display) {
        self.text.extend([self.name, suffix]);
        for (index, (label, value)) in labels.iter().enumerate() {
            self.text.extend([if index == 0 { "{" } else { "," }, label, "=\""]);
            let _ = write!(Escaping(&mut self.text), "{value}");
            self.text.push_str(if index + 1 == labels.len() { "\"}" } else { "\"" });
        }
        let _ = writeln!(self.text, " {value}");
        if self.text.len() >= self.yielded_at + STRIDE_BYTES {
            self.yielded_at = self.text.len();
            std::thread::yield_now();
        }
    }

    pub fn finish(self) -> String {
        self.text
    }
}

struct Escaping<'a>(&'a mut String);

impl Write for Escaping<'_> {
    fn write_str(&mut self, mut text: &str) -> fmt::Result {
        while let Some(at) = memchr::memchr3(b'\\', b'"', b'\n', text.as_bytes()) {
            let special = &text[at..=at];
            self.0.extend([&text[..at], "\\", if special == "\n" { "n" } else { special }]);
            text = &text[at + 1..];
        }
        self.0.write_str(text)
    }
}

pub fn seconds(ns: u64) -> f64 {
    ns as f64 / 1e9
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_cannot_end_its_value_or_its_line() {
        let mut out = Exposition::default();
        out.family("a", "B.");
        out.sample(&[("x", &"é\"} 1\nc{d=\"\\"), ("y", &2)], 3);
        out.sample(&[], 0.5);
        let samples = concat!(r#"a{x="é\"} 1\nc{d=\"\\",y="2"} 3"#, "\na 0.5\n");
        assert_eq!(out.finish(), format!("# HELP a B.\n# TYPE a gauge\n{samples}"));
    }
}
