//! `spool log`: its subcommands, and the work of `dump` and `verify`.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use serde::Serialize;
use serde_json::json;

use super::format::JsonRecord;
use super::output::{self, printable};
use super::{Error, Result, fail, flags, import, remark, warn};
use crate::protocol::batch::BatchHeader;
use crate::protocol::contents::StoredRecord;
use crate::storage::LogError;
use crate::storage::inspect::{self, Event};

/// How much output is gathered for one write.
const WRITE_BYTES: usize = 64 << 10;

#[derive(Subcommand)]
pub enum Command {
    /// Print each batch, and its records if asked
    Dump {
        #[command(flatten)]
        source: Source,
        /// Print the records too
        #[arg(long, visible_alias = "print-data-log", alias = "deep-iteration")]
        records: bool,
        #[arg(long, hide = true, num_args = 0..=1, default_missing_value = "",
              value_parser = flags::instead("use spool groups describe for a group's offsets, or --records \
               for the raw records"))]
        offsets_decoder: Option<String>,
    },
    /// Check CRCs, records, the order of offsets, the indexes and spool's own files
    Verify(Source),
    /// Copy the data directories of a stopped Kafka into new ones for spool
    Import(import::Options),
}

#[derive(Args)]
pub struct Source {
    /// A segment, a partition's folder or a data directory, of spool or of Kafka
    #[arg(value_name = "PATH", required_unless_present = "files")]
    paths: Vec<PathBuf>,
    /// The same, with commas between
    #[arg(long, value_name = "PATH,...", value_delimiter = ',')]
    files: Vec<PathBuf>,
    /// Print lines of JSON
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
#[serde(tag = "type", rename = "summary")]
struct Tally {
    segments: u64,
    batches: u64,
    records: u64,
    faults: u64,
}

pub fn run(command: &Command) -> Result {
    let mut tally = Tally::default();
    let outcome = match command {
        Command::Dump { source, records, .. } => {
            walk(source, &mut tally, |out, event| dump(out, event, source.json, *records))
        }
        Command::Verify(source) => verify(source, &mut tally),
        Command::Import(options) => import::run(options),
    };
    match outcome {
        Ok(()) | Err(Error::Closed) if tally.faults > 0 => {
            fail!("the log is damaged; faults found: {}", tally.faults)
        }
        outcome => outcome,
    }
}

/// `show` appends what is to be printed for each event.
fn walk(source: &Source, tally: &mut Tally, mut show: impl FnMut(&mut Vec<u8>, Event)) -> Result {
    let mut folders = Vec::new();
    for path in source.paths.iter().chain(&source.files) {
        folders.extend(inspect::folders(path)?);
    }
    let (mut out, mut outcome) = (Vec::new(), Ok(()));
    let mut visit = |event: Event| {
        let is_fault = matches!(event, Event::Fault(_));
        match event {
            Event::Segment(_) => tally.segments += 1,
            Event::Batch { .. } => tally.batches += 1,
            Event::Record(_) => tally.records += 1,
            Event::Fault(_) => tally.faults += 1,
            Event::MissingIndex(_) | Event::TornTail { .. } => {}
        }
        // What goes to standard error has to come after the lines that led up to it.
        if is_fault || out.len() >= WRITE_BYTES {
            outcome = output::print(std::mem::take(&mut out));
        }
        show(&mut out, event);
        if outcome.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    };
    let _ = folders.iter().try_for_each(|folder| folder.walk(&mut visit));
    outcome.and_then(|()| output::print(out))
}

fn verify(source: &Source, tally: &mut Tally) -> Result {
    walk(source, tally, |out, event| match event {
        Event::Fault(fault) if source.json => write_fault(out, &fault),
        Event::Fault(fault) => write_line(out, &fault.to_string()),
        Event::MissingIndex(path) => {
            warn(&format!("{} is missing; a broker builds it at start", path.display()))
        }
        Event::TornTail { path, position } => warn(&format!(
            "{} ends in a torn or damaged record at position {position}; a broker cuts it at start",
            path.display()
        )),
        _ => {}
    })?;
    let Tally { segments, batches, records, faults } = tally;
    let sentence = format!("segments: {segments}  batches: {batches}  records: {records}  faults: {faults}");
    output::confirm(source.json, &sentence, tally)
}

fn dump(out: &mut Vec<u8>, event: Event, json: bool, with_records: bool) {
    match event {
        Event::Segment(path) if json => {
            output::write_json(out, &json!({"type": "segment", "file": name(path)}))
        }
        Event::Segment(path) => write_line(out, &format!("Dumping {}", path.display())),
        Event::Batch { position, header, crc_matches } => {
            write_batch(out, position, header, crc_matches, json)
        }
        Event::Record(record) if with_records => write_record(out, &record, json),
        Event::Fault(fault) if json => write_fault(out, &fault),
        Event::Fault(fault) => remark("error", &fault.to_string()),
        _ => {}
    }
}

fn name(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

fn write_line(out: &mut Vec<u8>, text: &str) {
    out.extend_from_slice(printable(text).as_bytes());
    out.push(b'\n');
}

fn write_fault(out: &mut Vec<u8>, fault: &LogError) {
    let (file, position, reason) = match fault {
        LogError::Damaged { path, position, reason } => (Some(name(path)), Some(*position), reason.clone()),
        LogError::Io { path, .. } | LogError::Newer { path, .. } => {
            (Some(name(path)), None, fault.to_string())
        }
        _ => (None, None, fault.to_string()),
    };
    output::write_json(out, &json!({"type": "fault", "file": file, "position": position, "reason": reason}));
}

fn write_batch(out: &mut Vec<u8>, position: u64, header: &BatchHeader, crc_matches: bool, json: bool) {
    let fields = [
        ("base_offset", json!(header.base_offset)),
        ("last_offset", json!(header.last_offset())),
        ("count", json!(header.record_count)),
        ("position", json!(position)),
        ("size", json!(header.size)),
        ("max_timestamp", json!(header.max_timestamp)),
        ("codec", json!(header.codec())),
        ("leader_epoch", json!(header.leader_epoch)),
        ("producer_id", json!(header.producer_id)),
        ("producer_epoch", json!(header.producer_epoch)),
        ("base_sequence", json!(header.base_sequence)),
        ("transactional", json!(header.is_transactional())),
        ("control", json!(header.is_control())),
        ("crc_matches", json!(crc_matches)),
    ];
    if json {
        let fields = fields.into_iter().chain([("type", json!("batch"))]);
        output::write_json(out, &fields.collect::<serde_json::Value>());
    } else {
        write_line(out, &fields.map(|(name, value)| format!("{name}: {value}").replace('"', "")).join(" "));
    }
}

fn write_record(out: &mut Vec<u8>, record: &StoredRecord, json: bool) {
    #[derive(Serialize)]
    #[serde(tag = "type", rename = "record")]
    struct Line<'a> {
        #[serde(flatten)]
        record: JsonRecord<'a>,
    }
    if json {
        return output::write_json(out, &Line { record: JsonRecord::new(record) });
    }
    let shown = |bytes: Option<&[u8]>| match bytes.map(|bytes| (bytes, str::from_utf8(bytes))) {
        None => "null".to_owned(),
        Some((_, Ok(text))) => format!("{text:?}"),
        Some((bytes, Err(_))) => format!("\"{}\"", bytes.escape_ascii()),
    };
    let headers =
        output::joined(record.headers().map(|(key, value)| format!("{}={}", shown(Some(key)), shown(value))));
    let fields = format!("headers: [{headers}] key: {} value: {}", shown(record.key), shown(record.value));
    write_line(out, &format!("| offset: {} timestamp: {} {fields}", record.offset, record.timestamp));
}
