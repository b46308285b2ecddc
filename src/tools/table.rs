//! The table of every command: columns that two spaces separate, with no borders and no wrapping.

use comfy_table::{CellAlignment, presets};

use super::terminal::printable;

/// Text beyond this overflows its column, so that one long cell does not push every line apart.
const MAX_TEXT_WIDTH: usize = 80;
/// Stands for the overflow while the columns are laid out. It has no width, and no printable text has it.
const OVERFLOW: char = '\u{202a}';

/// The first row is the header, and a row of one cell is a heading for those below it.
pub struct Table {
    rows: Vec<Vec<String>>,
    /// The columns that align left. The others hold numbers, and align right.
    text_columns: Vec<usize>,
}

impl Table {
    pub fn new<S: ToString>(header: impl IntoIterator<Item = S>, text_columns: &[usize]) -> Self {
        let header = header.into_iter().map(|cell| cell.to_string()).collect();
        Self { rows: vec![header], text_columns: text_columns.to_vec() }
    }

    pub fn row(&mut self, label: &str, cells: impl IntoIterator<Item = String>) {
        self.rows.push(std::iter::once(label.to_owned()).chain(cells).collect());
    }

    pub fn rows(&self) -> &[Vec<String>] {
        &self.rows
    }

    pub fn is_text(&self, column: usize) -> bool {
        self.text_columns.contains(&column)
    }

    /// With `indent` before every line but the headings, and with control characters spelt out.
    pub fn text(&self, indent: &str) -> String {
        let (mut grid, mut overflows) = (comfy_table::Table::new(), Vec::new());
        for row in self.rows.iter().filter(|row| row.len() > 1) {
            let mut cells: Vec<String> = row.iter().map(|cell| printable(cell)).collect();
            for (_, cell) in cells.iter_mut().enumerate().filter(|(column, _)| self.is_text(*column)) {
                if let Some((at, _)) = cell.char_indices().nth(MAX_TEXT_WIDTH) {
                    overflows.push(cell.split_off(at));
                    cell.push(OVERFLOW);
                }
            }
            grid.add_row(cells);
        }
        for (index, column) in grid.load_style(presets::NOTHING).column_iter_mut().enumerate() {
            // comfy-table gives even an empty column a width of one.
            let is_empty = self.rows.iter().all(|row| row.get(index).is_none_or(String::is_empty));
            let alignment = if self.is_text(index) { CellAlignment::Left } else { CellAlignment::Right };
            column.set_padding((0, if is_empty { 1 } else { 2 })).set_cell_alignment(alignment);
        }
        let mut lines = grid.lines();
        let laid_out = self.rows.iter().map(|row| match &row[..] {
            [heading] => printable(heading) + "\n",
            _ => format!("{indent}{}\n", lines.next().expect("each row is one line").trim_end()),
        });
        let (laid_out, mut overflows) = (laid_out.collect::<String>(), overflows.into_iter());
        laid_out.split(OVERFLOW).map(|part| part.to_owned() + &overflows.next().unwrap_or_default()).collect()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn headings_and_long_text_widen_no_column() {
        let (mut table, long) = (super::Table::new(["a", "", "n"], &[0]), "x".repeat(90));
        table.row(&"heading".repeat(20), []);
        table.row(&long, ["", "10"].map(String::from));
        table.row("\n", ["", "2"].map(String::from));
        let expected = format!(" {:84} n\n{}\n {long}    10\n {:84} 2\n", "a", "heading".repeat(20), "\\n");
        assert_eq!(table.text(" "), expected);
    }
}
