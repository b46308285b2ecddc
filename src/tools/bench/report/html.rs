//! One HTML page that needs nothing else: no script, font or image is fetched.

use super::Table;
use super::plot::{self, Series};

const STYLE: &str = "
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; background: #fff; max-width: 1320px;
       margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.6rem; margin-bottom: .4rem }
h2 { font-size: 1.15rem; margin: 2rem 0 .5rem }
p { margin: .25rem 0; color: #4a5468 }
.warning { color: #6b4300; background: #fff5dd; border-left: 3px solid #e69f00; padding: .3rem .7rem }
.scroll { overflow-x: auto; margin: 1rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { text-align: right; padding: .2rem .9rem; border-bottom: 1px solid #e6e9ef }
.words, .heading { text-align: left }
.heading { background: #f3f5f9 }
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(400px, 100%), 1fr)); gap: 1rem }
svg { width: 100%; max-width: 720px; height: auto }
";

pub fn escape(text: &str) -> String {
    let entities = [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("\"", "&quot;"), ("'", "&#39;")];
    // XML has no way to write most control characters.
    let text = text.replace(char::is_control, " ");
    entities.iter().fold(text, |text, (plain, entity)| text.replace(plain, entity))
}

/// Every method escapes the text that it is given.
pub struct Page(String);

impl Page {
    pub fn new(title: &str) -> Self {
        let title = escape(title);
        Self(format!(
            "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             <title>{title}</title>\n<style>{STYLE}</style>\n<h1>{title}</h1>\n"
        ))
    }

    pub fn heading(&mut self, text: &str) {
        self.0 += &format!("<h2>{}</h2>\n", escape(text));
    }

    pub fn paragraph(&mut self, text: &str) {
        self.0 += &format!("<p>{}</p>\n", escape(text));
    }

    pub fn warning(&mut self, text: &str) {
        self.0 += &format!("<p class=\"warning\">{}</p>\n", escape(text));
    }

    pub fn table(&mut self, table: &Table) {
        self.0 += "<div class=\"scroll\"><table>\n";
        for (index, row) in table.rows().iter().enumerate() {
            let tag = if index == 0 { "th" } else { "td" };
            let cells =
                row.iter().map(|cell| escape(cell)).enumerate().map(|(column, cell)| match row.len() {
                    1 => format!("<th class=\"heading\" colspan=\"{}\">{cell}</th>", table.rows()[0].len()),
                    _ if table.is_text(column) => format!("<{tag} class=\"words\">{cell}</{tag}>"),
                    _ => format!("<{tag}>{cell}</{tag}>"),
                });
            self.0 += &format!("<tr>{}</tr>\n", cells.collect::<String>());
        }
        self.0 += "</table></div>\n";
    }

    /// The percentile curves and histograms of `series` if they have latencies, and with `timeline`
    /// their throughput over time.
    pub fn plots(&mut self, measure: Option<&str>, series: &[Series], timeline: bool) {
        self.0 += "<div class=\"plots\">\n";
        if let Some(measure) = measure {
            self.0 += &plot::percentiles(measure, series);
            self.0 += &plot::histograms(measure, series);
        }
        if timeline {
            self.0 += &plot::throughput(series);
        }
        self.0 += "</div>\n";
    }

    pub fn finish(self) -> String {
        self.0 + "</html>\n"
    }
}
