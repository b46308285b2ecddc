//! Records as lines of text, in the format of Kafka's console consumer, or as lines of JSON.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};

use super::properties::Properties;
use super::{Result, output};
use crate::protocol::contents::StoredRecord;

/// Bytes in JSON: a string if they are UTF-8, and otherwise an object that no string can be taken for.
#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a string, null or {\"base64\": \"...\"}")]
pub enum JsonBytes<'a> {
    Text(Cow<'a, str>),
    Binary { base64: String },
}

impl<'a> JsonBytes<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        str::from_utf8(bytes)
            .map_or_else(|_| Self::Binary { base64: STANDARD.encode(bytes) }, |text| Self::Text(text.into()))
    }

    pub fn into_bytes(self) -> Result<Vec<u8>, String> {
        match self {
            Self::Text(text) => Ok(text.into_owned().into_bytes()),
            Self::Binary { base64 } => {
                STANDARD.decode(base64).map_err(|error| format!("its base64 is wrong: {error}"))
            }
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct JsonHeader<'a> {
    pub key: JsonBytes<'a>,
    pub value: Option<JsonBytes<'a>>,
}

#[derive(Serialize)]
pub struct JsonRecord<'a> {
    offset: i64,
    timestamp: i64,
    key: Option<JsonBytes<'a>>,
    value: Option<JsonBytes<'a>>,
    headers: Vec<JsonHeader<'a>>,
}

impl<'a> JsonRecord<'a> {
    pub fn new(record: &StoredRecord<'a>) -> Self {
        let header = |(key, value): (_, Option<_>)| JsonHeader {
            key: JsonBytes::new(key),
            value: value.map(JsonBytes::new),
        };
        Self {
            offset: record.offset,
            timestamp: record.timestamp,
            key: record.key.map(JsonBytes::new),
            value: record.value.map(JsonBytes::new),
            headers: record.headers().map(header).collect(),
        }
    }
}

pub enum Format {
    Json,
    Text(Text),
}

pub struct Text {
    timestamp: bool,
    partition: bool,
    offset: bool,
    headers: bool,
    key: bool,
    value: bool,
    field_separator: String,
    header_separator: String,
    line_separator: String,
    null: String,
}

impl Format {
    /// `key_separator` is the flag `--key-separator`, which turns keys on and sets `key.separator`.
    pub fn text(mut properties: Properties, key_separator: Option<&str>) -> Result<Self> {
        let text = Text {
            timestamp: properties.switch("print.timestamp")?.unwrap_or(false),
            partition: properties.switch("print.partition")?.unwrap_or(false),
            offset: properties.switch("print.offset")?.unwrap_or(false),
            headers: properties.switch("print.headers")?.unwrap_or(false),
            key: properties.switch("print.key")?.unwrap_or(key_separator.is_some()),
            value: properties.switch("print.value")?.unwrap_or(true),
            field_separator: properties.text("key.separator").unwrap_or(key_separator.unwrap_or("\t").into()),
            header_separator: properties.text("headers.separator").unwrap_or(",".into()),
            line_separator: properties.text("line.separator").unwrap_or("\n".into()),
            null: properties.text("null.literal").unwrap_or("null".into()),
        };
        for key in ["key.deserializer", "value.deserializer", "headers.deserializer"] {
            properties.allow(key, &["org.apache.kafka.common.serialization.StringDeserializer"]);
        }
        properties.refuse_rest().map(|()| Self::Text(text))
    }

    pub fn write(&self, out: &mut Vec<u8>, topic: &str, partition: i32, record: &StoredRecord) {
        #[derive(Serialize)]
        struct Line<'a> {
            topic: &'a str,
            partition: i32,
            #[serde(flatten)]
            record: JsonRecord<'a>,
        }
        match self {
            Self::Json => {
                output::write_json(out, &Line { topic, partition, record: JsonRecord::new(record) })
            }
            Self::Text(text) => text.write(out, partition, record),
        }
    }
}

impl Text {
    fn write(&self, out: &mut Vec<u8>, partition: i32, record: &StoredRecord) {
        let mut separator = "";
        let mut field = |bytes: &[u8]| {
            out.extend_from_slice(std::mem::replace(&mut separator, &self.field_separator).as_bytes());
            out.extend_from_slice(bytes);
        };
        let null = self.null.as_bytes();
        if self.timestamp {
            let kind = if record.has_log_append_time { "LogAppendTime" } else { "CreateTime" };
            field(format!("{kind}:{}", record.timestamp).as_bytes());
        }
        if self.partition {
            field(format!("Partition:{partition}").as_bytes());
        }
        if self.offset {
            field(format!("Offset:{}", record.offset).as_bytes());
        }
        if self.headers {
            let pairs: Vec<_> =
                record.headers().map(|(key, value)| [key, b":", value.unwrap_or(null)].concat()).collect();
            let joined = pairs.join(self.header_separator.as_bytes());
            field(if pairs.is_empty() { b"NO_HEADERS" } else { &joined });
        }
        if self.key {
            field(record.key.unwrap_or(null));
        }
        if self.value {
            field(record.value.unwrap_or(null));
        }
        out.extend_from_slice(self.line_separator.as_bytes());
    }
}
