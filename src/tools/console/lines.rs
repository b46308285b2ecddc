//! Lines of input as records: text in the format of Kafka's console producer, or JSON.

use std::borrow::Cow;

use memchr::memmem;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::format::{JsonBytes, JsonHeader};
use super::properties::Properties;
use super::{Result, usage};

type Field<'a> = Option<Cow<'a, [u8]>>;

#[derive(Default)]
pub struct Parsed<'a> {
    pub timestamp: Option<i64>,
    pub key: Field<'a>,
    pub value: Field<'a>,
    pub headers: Vec<(Cow<'a, [u8]>, Field<'a>)>,
}

pub enum Syntax {
    Json,
    Text(Text),
}

pub struct Text {
    /// What ends the key, if lines have one.
    key_separator: Option<String>,
    /// What ends the headers, if lines have them.
    headers_delimiter: Option<String>,
    header_separator: String,
    header_key_separator: String,
    null_marker: Option<String>,
    /// Whether a line may lack a separator, and so the part before it.
    is_lenient: bool,
}

impl Syntax {
    /// `key_separator` is the flag `--key-separator`, which turns keys on and sets `key.separator`.
    pub fn text(mut properties: Properties, key_separator: Option<&str>) -> Result<Self> {
        let has_key = properties.switch("parse.key")?.unwrap_or(key_separator.is_some());
        let has_headers = properties.switch("parse.headers")?.unwrap_or(false);
        if !has_key && properties.text("key.separator").is_some() {
            usage!("key.separator needs the property parse.key=true; --key-separator sets both");
        }
        let text = Text {
            key_separator: Some(properties.separator("key.separator", key_separator.unwrap_or("\t"))?)
                .filter(|_| has_key),
            headers_delimiter: Some(properties.separator("headers.delimiter", "\t")?).filter(|_| has_headers),
            header_separator: properties.separator("headers.separator", ",")?,
            header_key_separator: properties.separator("headers.key.separator", ":")?,
            null_marker: properties.text("null.marker"),
            is_lenient: properties.switch("ignore.error")?.unwrap_or(false),
        };
        properties.refuse_rest().map(|()| Self::Text(text))
    }

    /// `line` is without its newline. The error says what is wrong with it.
    pub fn parse<'a>(&self, line: &'a [u8]) -> Result<Parsed<'a>, String> {
        match self {
            Self::Json => parse_json(line),
            Self::Text(text) => text.parse(line),
        }
    }
}

impl Text {
    fn parse<'a>(&self, mut rest: &'a [u8]) -> Result<Parsed<'a>, String> {
        let mut parsed = Parsed::default();
        if let Some(delimiter) = &self.headers_delimiter {
            let mut list = self
                .cut(&mut rest, delimiter, "headers")?
                .filter(|list| !list.is_empty() && !self.is_null(list));
            while let Some(pairs) = list {
                let (mut pair, more) =
                    split(pairs, &self.header_separator).map_or((pairs, None), |(a, b)| (a, Some(b)));
                let header = match self.cut(&mut pair, &self.header_key_separator, "header's key")? {
                    Some(key) => (key.into(), self.field(pair)),
                    None => (pair.into(), None),
                };
                parsed.headers.push(header);
                list = more;
            }
        }
        if let Some(separator) = &self.key_separator {
            parsed.key = self.cut(&mut rest, separator, "key")?.and_then(|key| self.field(key));
        }
        parsed.value = self.field(rest);
        Ok(parsed)
    }

    /// Takes the part before `separator` off `rest`.
    fn cut<'a>(&self, rest: &mut &'a [u8], separator: &str, part: &str) -> Result<Option<&'a [u8]>, String> {
        match split(rest, separator) {
            Some((head, tail)) => {
                *rest = tail;
                Ok(Some(head))
            }
            None if self.is_lenient => Ok(None),
            None => Err(format!("it has no {separator:?} to end the {part}")),
        }
    }

    fn is_null(&self, bytes: &[u8]) -> bool {
        self.null_marker.as_ref().is_some_and(|marker| marker.as_bytes() == bytes)
    }

    fn field<'a>(&self, bytes: &'a [u8]) -> Field<'a> {
        (!self.is_null(bytes)).then_some(bytes.into())
    }
}

fn split<'a>(bytes: &'a [u8], separator: &str) -> Option<(&'a [u8], &'a [u8])> {
    memmem::find(bytes, separator.as_bytes()).map(|at| (&bytes[..at], &bytes[at + separator.len()..]))
}

/// What `consume --json` prints. Other fields are refused, or a document meant as a value would be lost.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct JsonLine {
    timestamp: Option<i64>,
    key: Option<JsonBytes<'static>>,
    /// Required, so that no tombstone is written by omission.
    #[serde(deserialize_with = "Option::deserialize")]
    value: Option<JsonBytes<'static>>,
    #[serde(default)]
    headers: Vec<JsonHeader<'static>>,
    #[serde(rename = "topic")]
    _topic: Option<IgnoredAny>,
    #[serde(rename = "partition")]
    _partition: Option<IgnoredAny>,
    #[serde(rename = "offset")]
    _offset: Option<IgnoredAny>,
}

fn parse_json(line: &[u8]) -> Result<Parsed<'static>, String> {
    let line: JsonLine =
        serde_json::from_slice(line).map_err(|error| error.to_string().replace(" line 1", ""))?;
    let field = |bytes: Option<JsonBytes>| bytes.map(|bytes| bytes.into_bytes().map(Cow::Owned)).transpose();
    let header = |header: JsonHeader| Ok((header.key.into_bytes()?.into(), field(header.value)?));
    Ok(Parsed {
        timestamp: line.timestamp,
        key: field(line.key)?,
        value: field(line.value)?,
        headers: line.headers.into_iter().map(header).collect::<Result<_, String>>()?,
    })
}
