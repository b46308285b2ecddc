//! What the console commands write to standard output: sentences, tables and JSON.

use std::io::{self, Write};

use serde::Serialize;

use super::{Error, Result, warn};
use crate::config::NoEffect;
use crate::tools::table::Table;
pub use crate::tools::terminal::printable;

pub fn failed_write(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::BrokenPipe => Error::Closed,
        _ => Error::Failed(format!("cannot write to standard output: {error}")),
    }
}

pub fn print(bytes: impl AsRef<[u8]>) -> Result {
    let mut out = io::stdout().lock();
    out.write_all(bytes.as_ref()).and_then(|()| out.flush()).map_err(failed_write)
}

/// Appends `value` as one line.
pub fn write_json(out: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(&mut *out, value).expect("every map in the output has text keys");
    out.push(b'\n');
}

pub fn print_json(value: &impl Serialize) -> Result {
    let mut line = Vec::new();
    write_json(&mut line, value);
    print(line)
}

/// Reports a change that was made, as a sentence or as `value`.
pub fn confirm(json: bool, sentence: &str, value: &impl Serialize) -> Result {
    if json { print_json(value) } else { print(printable(sentence) + "\n") }
}

/// The same for a change of settings, of which some may have no effect.
pub fn confirm_settings(
    json: bool,
    sentence: &str,
    mut value: serde_json::Value,
    no_effect: &[NoEffect],
) -> Result {
    no_effect.iter().for_each(|setting| warn(&setting.to_string()));
    if !no_effect.is_empty() {
        value["no_effect"] = serde_json::json!(no_effect);
    }
    confirm(json, sentence, &value)
}

/// One name a line.
pub fn list<'a>(names: impl Iterator<Item = &'a str>) -> String {
    names.map(|name| printable(name) + "\n").collect()
}

/// Aligned columns. An empty cell shows as `-`, so that each line has the same number of fields.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new(header, &Vec::from_iter(0..N));
    for row in rows {
        let mut cells = row.into_iter().map(|cell| if cell.is_empty() { "-".to_owned() } else { cell });
        table.row(&cells.next().expect("a table has columns"), cells);
    }
    table.text("")
}

pub fn cell(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

pub fn joined(values: impl IntoIterator<Item = impl ToString>) -> String {
    values.into_iter().map(|value| value.to_string()).collect::<Vec<_>>().join(",")
}
