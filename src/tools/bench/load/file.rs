//! Load files: YAML with one value for each key, or a list of them for `topic-config`. The named loads are such files.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use saphyr_parser::{Event, Parser, ScalarStyle};

use crate::tools::bench::{Context, Error, Result};

const MAX_FILE_BYTES: u64 = 1 << 20;
pub const NAMED: [(&str, &str); 4] = [
    ("logs", include_str!("named/logs.yaml")),
    ("events", include_str!("named/events.yaml")),
    ("many-producers", include_str!("named/many-producers.yaml")),
    ("many-partitions", include_str!("named/many-partitions.yaml")),
];

#[derive(Clone, Debug)]
pub struct Entry {
    pub line: usize,
    pub key: String,
    pub value: String,
}

pub struct LoadFile {
    /// As the user gave it.
    pub path: PathBuf,
    pub entries: Vec<Entry>,
}

impl LoadFile {
    pub fn open(name: &str) -> Result<Self> {
        if let Some((_, text)) = NAMED.iter().find(|(known, _)| *known == name) {
            return Self::parse(name.as_ref(), text);
        }
        let mut bytes = Vec::new();
        let outcome = File::open(name).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
        outcome.context(|| format!("cannot read {name}"))?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(Error::Failed(format!("{name} is over 1 MiB, so it is no load file")));
        }
        Self::parse(name.as_ref(), &encoding_rs::UTF_8.decode(&bytes).0)
    }

    fn parse(path: &Path, text: &str) -> Result<Self> {
        const SHAPE: &str = "a load file has one `key: value` on each line";
        let mut file = Self { path: path.to_owned(), entries: Vec::new() };
        let (mut has_begun, mut is_in_list, mut key) = (false, false, None::<(usize, String)>);
        for event in Parser::new_from_str(text) {
            let (event, span) = event
                .map_err(|error| file.error(error.marker().line(), format!("{}; {SHAPE}", error.info())))?;
            let line = span.start.line();
            match (event, key.take()) {
                (Event::MappingStart(..), _) if !has_begun => has_begun = true,
                (Event::Scalar(name, ..), None) if has_begun => key = Some((line, name.into_owned())),
                (Event::SequenceStart(..), Some(list)) if list.1 == "topic-config" && !is_in_list => {
                    (is_in_list, key) = (true, Some(list));
                }
                (Event::Scalar(value, ..), Some(list)) if is_in_list => {
                    file.entries.push(Entry { line, key: list.1.clone(), value: value.into_owned() });
                    key = Some(list);
                }
                (Event::SequenceEnd, _) => is_in_list = false,
                (Event::Scalar(value, ScalarStyle::Plain, ..), Some(_))
                    if ["", "~", "null"].contains(&&*value) => {}
                (Event::Scalar(value, ..), Some((line, key))) => {
                    file.add(Entry { line, key, value: value.into_owned() })?;
                }
                (Event::MappingStart(..) | Event::SequenceStart(..) | Event::Alias(_), Some((line, key))) => {
                    let list = if key == "topic-config" { ", or a list of key=value" } else { "" };
                    return Err(file.error(line, format!("{key} takes one plain value{list}")));
                }
                (
                    Event::Scalar(..) | Event::MappingStart(..) | Event::SequenceStart(..) | Event::Alias(_),
                    _,
                ) => {
                    return Err(
                        file.error(line, format!("{SHAPE}, with a space after the colon, for one load"))
                    );
                }
                _ => {}
            }
        }
        if file.entries.is_empty() {
            return Err(file.error(1, format!("it sets nothing; {SHAPE}")));
        }
        Ok(file)
    }

    fn add(&mut self, entry: Entry) -> Result<()> {
        match self.entries.iter().find(|earlier| earlier.key == entry.key && entry.key != "topic-config") {
            Some(earlier) if earlier.value != entry.value => {
                Err(self
                    .error(entry.line, format!("{} has another value on line {}", entry.key, earlier.line)))
            }
            _ => {
                self.entries.push(entry);
                Ok(())
            }
        }
    }

    pub fn find(&self, key: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.key == key)
    }

    pub fn error(&self, line: usize, what: impl Display) -> Error {
        Error::Failed(format!("{}:{line}: {what}", self.path.display()))
    }

    /// A file that an entry names: beside this one, above it as in OpenMessaging's tree, or in the working directory.
    pub fn locate(&self, entry: &Entry) -> Result<String> {
        let folder = self.path.parent().unwrap_or(Path::new(""));
        let places =
            [folder.join(&entry.value), folder.join("..").join(&entry.value), PathBuf::from(&entry.value)];
        let found = places.into_iter().find(|place| place.exists()).ok_or_else(|| {
            let Entry { key, value, .. } = entry;
            self.error(
                entry.line,
                format!("{key}: {value} is not beside this file, above it, or in this directory"),
            )
        })?;
        Ok(found.display().to_string())
    }
}
