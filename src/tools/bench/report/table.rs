//! A table that can be shown on a terminal or in a page.

use super::html::escape;

/// The first row is the header, and a row of one cell is a heading for those below it.
pub struct Table {
    rows: Vec<Vec<String>>,
    /// The columns that hold words, which align left. The others align right.
    words: Vec<usize>,
}

impl Table {
    pub fn new<S: ToString>(header: impl IntoIterator<Item = S>, words: &[usize]) -> Self {
        let mut table = Self { rows: Vec::new(), words: words.to_vec() };
        table.rows.push(header.into_iter().map(|cell| cell.to_string()).collect());
        table
    }

    pub fn row(&mut self, label: &str, cells: impl IntoIterator<Item = String>) {
        self.rows.push(std::iter::once(label.to_owned()).chain(cells).collect());
    }

    pub fn heading(&mut self, text: &str) {
        self.row(text, []);
    }

    pub fn text(&self) -> String {
        let width = |column: usize| {
            let cells = self.rows.iter().filter(|row| row.len() > 1).filter_map(|row| row.get(column));
            cells.map(|cell| cell.chars().count()).max().unwrap_or(0)
        };
        let widths: Vec<usize> = (0..self.rows[0].len()).map(width).collect();
        let mut text = String::new();
        for row in &self.rows {
            if let [heading] = row.as_slice() {
                text += &format!("{heading}\n");
                continue;
            }
            let pad = |(column, (cell, &width)): (usize, (&String, &usize))| {
                if self.words.contains(&column) {
                    format!("  {cell:<width$}")
                } else {
                    format!("  {cell:>width$}")
                }
            };
            text += row.iter().zip(&widths).enumerate().map(pad).collect::<String>().trim_end();
            text.push('\n');
        }
        text
    }

    pub fn html(&self) -> String {
        let mut html = String::from("<div class=\"scroll\"><table>\n");
        for (index, row) in self.rows.iter().enumerate() {
            html += "<tr>";
            if let [heading] = row.as_slice() {
                html += &format!(
                    "<th class=\"heading\" colspan=\"{}\">{}</th>",
                    self.rows[0].len(),
                    escape(heading)
                );
            } else {
                for (column, cell) in row.iter().enumerate() {
                    let tag = if index == 0 { "th" } else { "td" };
                    let class = if self.words.contains(&column) { " class=\"words\"" } else { "" };
                    html += &format!("<{tag}{class}>{}</{tag}>", escape(cell));
                }
            }
            html += "</tr>\n";
        }
        html + "</table></div>\n"
    }
}
