//! Load files: YAML with one value for each key, or a list or a map for `topic-config`.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use saphyr_parser::{Event, Parser, ScalarStyle, StrInput};

use super::named::NAMED;
use crate::tools::bench::{Context, Error, Result};

const MAX_FILE_BYTES: u64 = 1 << 20;
const SHAPE: &str = "a load file has one `key: value` on each line";
/// The one key with several values.
pub const SETTINGS: &str = "topic-config";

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
        let mut file = Self { path: path.to_owned(), entries: Vec::new() };
        let (mut events, mut has_begun, mut key) =
            (Parser::new_from_str(text), false, None::<(usize, String)>);
        while let Some((event, line)) = file.next_event(&mut events)? {
            match (&event, key.take()) {
                (Event::MappingStart(..), _) if !has_begun => has_begun = true,
                (Event::Scalar(name, ..), None) if has_begun => key = Some((line, name.to_string())),
                (Event::SequenceStart(..) | Event::MappingStart(..), Some((_, name))) if name == SETTINGS => {
                    file.read_settings(&mut events, matches!(event, Event::MappingStart(..)))?;
                }
                (Event::Scalar(value, ScalarStyle::Plain, ..), Some(_))
                    if ["", "~", "null"].contains(&&**value) => {}
                (Event::Scalar(value, ..), Some((line, key))) => {
                    file.add(Entry { line, key, value: value.to_string() })?;
                }
                (Event::MappingStart(..) | Event::SequenceStart(..) | Event::Alias(_), Some((line, key))) => {
                    return Err(file.error(
                        line,
                        format!(
                            "spool bench cannot honour {key} with several values; only {SETTINGS} has them"
                        ),
                    ));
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

    /// With its line.
    fn next_event<'a>(&self, events: &mut Parser<'a, StrInput<'a>>) -> Result<Option<(Event<'a>, usize)>> {
        let event = events.next().transpose();
        let event =
            event.map_err(|error| self.error(error.marker().line(), format!("{}; {SHAPE}", error.info())))?;
        Ok(event.map(|(event, span)| (event, span.start.line())))
    }

    /// Up to the end of a map, or of a list of `key=value`.
    fn read_settings<'a>(&mut self, events: &mut Parser<'a, StrInput<'a>>, is_map: bool) -> Result<()> {
        let mut prefix = None;
        while let Some((event, line)) = self.next_event(events)? {
            match event {
                Event::Scalar(name, ..) if is_map && prefix.is_none() => prefix = Some(format!("{name}=")),
                Event::Scalar(value, ..) => {
                    let value = prefix.take().unwrap_or_default() + &value;
                    self.entries.push(Entry { line, key: SETTINGS.to_owned(), value });
                }
                Event::SequenceEnd | Event::MappingEnd => break,
                _ => {
                    return Err(self.error(
                        line,
                        format!("{SETTINGS} takes a map of plain values, or a list of key=value"),
                    ));
                }
            }
        }
        Ok(())
    }

    fn add(&mut self, entry: Entry) -> Result<()> {
        match self.entries.iter().find(|earlier| earlier.key == entry.key && entry.key != SETTINGS) {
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
