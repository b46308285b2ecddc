//! One HTML page that needs nothing else: no script, font or image is fetched.

use super::{Block, Table};

const STYLE: &str = "
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; background: #fff; max-width: 1320px;
       margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.6rem; margin-bottom: .4rem }
h2 { font-size: 1.15rem; margin: 2rem 0 .5rem }
p { margin: .25rem 0; color: #4a5468; max-width: 62rem }
.conclusion { margin: 1rem 0 }
.conclusion p { font-size: 1.1rem; color: #1c2330; margin: .5rem 0 }
.warning { color: #6b4300; background: #fff5dd; border-left: 3px solid #e69f00; padding: .3rem .7rem }
.scroll { overflow-x: auto; margin: 1rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: right; padding: .2rem .6rem; border-bottom: 1px solid #e6e9ef }
td { white-space: pre }
th { vertical-align: bottom; overflow-wrap: normal }
.words, .heading { text-align: left }
.heading { background: #f3f5f9 }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .1rem 1rem; color: #4a5468 }
dd { margin: 0 }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(400px, 100%), 1fr)); gap: 1rem;
         margin: 1rem 0 }
.plots.few { grid-template-columns: repeat(auto-fill, minmax(min(560px, 100%), 1fr)) }
svg { width: 100%; height: auto }
";

pub fn escape(text: &str) -> String {
    let entities = [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("\"", "&quot;"), ("'", "&#39;")];
    // XML has no way to write most control characters.
    let text = text.replace(char::is_control, " ");
    entities.iter().fold(text, |text, (plain, entity)| text.replace(plain, entity))
}

fn paragraphs(class: &str, lines: &[String]) -> String {
    lines.iter().map(|line| format!("<p{class}>{}</p>\n", escape(line))).collect()
}

fn table(table: &Table) -> String {
    let rows = table.rows().iter().enumerate().map(|(index, row)| {
        let tag = if index == 0 { "th" } else { "td" };
        let cells = row.iter().map(|cell| escape(cell)).enumerate().map(|(column, cell)| match row.len() {
            1 => format!("<th class=\"heading\" colspan=\"{}\">{cell}</th>", table.rows()[0].len()),
            _ if table.is_text(column) => format!("<{tag} class=\"words\">{cell}</{tag}>"),
            // A long setting may break after its name.
            _ if index == 0 => format!("<th>{}</th>", cell.replace('=', "=<wbr>")),
            _ => format!("<td>{cell}</td>"),
        });
        format!("<tr>{}</tr>\n", cells.collect::<String>())
    });
    format!("<div class=\"scroll\"><table>\n{}</table></div>\n", rows.collect::<String>())
}

/// All text is escaped here. The plots have escaped theirs.
pub(super) fn page(blocks: &[Block]) -> String {
    let title = if let Some(Block::Title(title)) = blocks.first() { escape(title) } else { String::new() };
    let body = blocks.iter().map(|block| match block {
        Block::Title(title) => format!("<h1>{}</h1>\n", escape(title)),
        Block::Conclusion(lines) => format!("<div class=\"conclusion\">\n{}</div>\n", paragraphs("", lines)),
        Block::Warnings(lines) => paragraphs(" class=\"warning\"", lines),
        Block::Notes(lines) => paragraphs("", lines),
        Block::Table(rows) => table(rows),
        Block::Facts(facts) => {
            let facts =
                facts.iter().map(|(label, fact)| format!("<dt>{label}</dt><dd>{}</dd>\n", escape(fact)));
            format!("<dl>\n{}</dl>\n", facts.collect::<String>())
        }
        Block::Plots(heading, plots) => {
            let heading =
                if heading.is_empty() { String::new() } else { format!("<h2>{}</h2>\n", escape(heading)) };
            let few = if matches!(plots.len(), 1 | 2 | 4) { " few" } else { "" };
            format!("{heading}<div class=\"plots{few}\">\n{}</div>\n", plots.concat())
        }
    });
    format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>{title}</title>\n<style>{STYLE}</style>\n{}</html>\n",
        body.collect::<String>()
    )
}
