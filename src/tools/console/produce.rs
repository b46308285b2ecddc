//! `spool produce`.

use std::io::{self, BufRead, BufReader, IsTerminal, Stdin};
use std::os::fd::AsFd;
use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, ValueEnum, value_parser};
use rustix::event::PollFlags;

use super::flags::{self, Brokers};
use super::lines::Syntax;
use super::properties::Properties;
use super::ranges::ranges;
use super::{Error, Result, fail, stop_on_signals};
use crate::client::{self, Client, NewRecord, Producer, TICK};
use crate::config::choice_name;
use crate::io::wall_clock_ms;
use crate::protocol::compression::Codec;

/// Kafka's default `delivery.timeout.ms`.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(120);
/// How much is gathered before it is sent, while more input is ready.
const FLUSH_BYTES: usize = 1 << 20;
/// Under the default `socket.request.max.bytes`, past which a broker closes the connection with no error.
const MAX_LINE_BYTES: usize = 96 << 20;

#[derive(Args)]
pub struct Options {
    /// The same as --topic
    #[arg(value_name = "TOPIC", value_parser = flags::name, conflicts_with = "topic")]
    name: Option<String>,
    /// The topic to write to
    #[arg(long, short, value_parser = flags::name, required_unless_present = "name")]
    topic: Option<String>,
    /// Write to this partition [default: by the key, as Java does, and evenly without one]
    #[arg(long, short, value_name = "N", value_parser = value_parser!(i32).range(0..))]
    partition: Option<i32>,
    /// Each line is a key, this text, and a value
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    key_separator: Option<String>,
    /// A header for every record; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = flags::key_value)]
    header: Vec<(String, String)>,
    /// Compress the batches; gzip if no codec is named
    #[arg(long, value_name = "CODEC", num_args = 0..=1, default_missing_value = "gzip")]
    compression_codec: Option<Codec>,
    /// Each line is a record as `consume --json` prints it
    #[arg(long, conflicts_with_all = ["key_separator", "reader_property"])]
    json: bool,
    /// parse.key, key.separator, parse.headers, headers.delimiter, headers.separator,
    /// headers.key.separator, null.marker or ignore.error
    #[arg(long, visible_alias = "property", value_name = "KEY=VALUE", value_parser = flags::key_value)]
    reader_property: Vec<(String, String)>,
    /// compression.type, delivery.timeout.ms, or any that --command-config takes
    #[arg(long, visible_alias = "producer-property", value_name = "KEY=VALUE", value_parser = flags::key_value)]
    command_property: Vec<(String, String)>,
    #[arg(long, hide = true, num_args = 0..=1, default_missing_value = "",
          value_parser = flags::instead("leave it out: order is always kept, and the exit code is 0 only \
           once every line is acknowledged"))]
    sync: Option<String>,
    #[arg(long, hide = true, num_args = 0..=1, default_missing_value = "", allow_negative_numbers = true,
          value_parser = flags::instead("leave it out: the producer always waits for all in-sync replicas, \
           as with acks=all"))]
    request_required_acks: Option<String>,
    #[command(flatten)]
    brokers: Brokers,
}

pub fn run(options: &Options) -> Result {
    let syntax = match options.json {
        true => Syntax::Json,
        false => Syntax::text(Properties::new(&options.reader_property), options.key_separator.as_deref())?,
    };
    let mut properties = options.brokers.properties(&options.command_property);
    let codecs: Vec<_> = Codec::value_variants().iter().map(|&codec| (choice_name(codec), codec)).collect();
    let codec = options.compression_codec.or(properties.choice("compression.type", &codecs)?);
    let timeout = properties.millis("delivery.timeout.ms")?.unwrap_or(DELIVERY_TIMEOUT);
    properties.allow("acks", &["all", "-1"]);
    properties.allow("enable.idempotence", &["true"]);
    let mut client = options.brokers.client_with(properties)?;
    client.set_retry_timeout(timeout);

    let topic = options.topic.as_ref().or(options.name.as_ref()).expect("clap requires one");
    let producer = Producer::new(&mut client, topic, codec.unwrap_or(Codec::None))?;
    options.partition.map_or(Ok(()), |partition| producer.topic().require(partition))?;
    stop_on_signals(&client.stop_flag())?;
    let mut lines =
        Input { options, syntax, client, producer, lines: 0, pushed: 0, blank: 0, is_at_end: false };
    let outcome = match lines.read_all(BufReader::with_capacity(FLUSH_BYTES, io::stdin())) {
        Err(error @ Error::Client(_)) => Err(error),
        // The lines before a bad one are sent, so that the user knows where to take up again.
        read => lines.producer.flush(&mut lines.client).map_err(Error::from).and(read),
    };
    match outcome {
        Err(error @ Error::Client(_)) if lines.client.is_stopping() => {
            fail!("interrupted: {error}; {}", lines.account())
        }
        outcome => outcome.or_else(|error| fail!("{error}; {}", lines.account())),
    }
}

struct Input<'a> {
    options: &'a Options,
    syntax: Syntax,
    client: Client,
    producer: Producer,
    /// How many lines were read, and how many of them reached the producer.
    lines: u64,
    pushed: u64,
    /// The blank lines that were skipped, since a record in this syntax cannot be blank.
    blank: u64,
    is_at_end: bool,
}

impl Input<'_> {
    fn read_all(&mut self, mut input: BufReader<Stdin>) -> Result {
        // The start of a line whose end has not come yet.
        let mut started = Vec::new();
        loop {
            // Whatever is queued leaves before a read that would wait.
            let is_ready =
                |wait| !client::poll(&[input.get_ref().as_fd()], PollFlags::IN, wait)[0].is_empty();
            if self.producer.queued_bytes() >= FLUSH_BYTES || !is_ready(Duration::ZERO) {
                self.producer.flush(&mut self.client)?;
            }
            while !self.client.is_stopping() && !is_ready(TICK) {}
            if self.client.is_stopping() {
                // At a terminal, Ctrl-C is the normal way to end the input.
                if input.get_ref().is_terminal() && started.is_empty() && !is_ready(Duration::ZERO) {
                    return Ok(());
                }
                fail!("interrupted");
            }
            let chunk = match input.fill_buf() {
                Ok([]) => {
                    self.is_at_end = true;
                    return if started.is_empty() { Ok(()) } else { self.push(&started, wall_clock_ms()) };
                }
                Ok(chunk) => chunk,
                Err(error) => fail!("cannot read standard input: {error}"),
            };
            let (now, mut from, len) = (wall_clock_ms(), 0, chunk.len());
            for end in memchr::memchr_iter(b'\n', chunk) {
                started.extend_from_slice(&chunk[from..end]);
                self.push(&started, now)?;
                started.clear();
                from = end + 1;
            }
            started.extend_from_slice(&chunk[from..]);
            input.consume(len);
            if started.len() > MAX_LINE_BYTES {
                self.lines += 1;
                fail!("line {} is longer than {} MiB", self.lines, MAX_LINE_BYTES >> 20);
            }
        }
    }

    fn push(&mut self, line: &[u8], now: i64) -> Result {
        self.lines += 1;
        let parsed = match self.syntax.parse(line) {
            Ok(parsed) => parsed,
            Err(_) if line.trim_ascii().is_empty() => {
                (self.pushed, self.blank) = (self.lines, self.blank + 1);
                return Ok(());
            }
            Err(why) => fail!("line {} is no record: {why}", self.lines),
        };
        let fixed = self.options.header.iter().map(|(key, value)| (key.as_bytes(), Some(value.as_bytes())));
        let own = parsed.headers.iter().map(|(key, value)| (&**key, value.as_deref()));
        let record = NewRecord {
            number: self.lines,
            timestamp: parsed.timestamp.unwrap_or(now),
            key: parsed.key.as_deref(),
            value: parsed.value.as_deref(),
            headers: &own.chain(fixed).collect::<Vec<_>>(),
        };
        self.producer.push(&mut self.client, self.options.partition, &record)?;
        self.pushed = self.lines;
        Ok(())
    }

    /// Says exactly which lines have to be sent again.
    fn account(&self) -> String {
        let (lines, mut missing) = (self.lines, self.producer.unacknowledged());
        missing.extend(self.pushed + 1..=lines);
        let acknowledged = lines - self.blank - missing.len() as u64;
        let mut account = format!("{acknowledged} of the {lines} lines read were acknowledged");
        if self.blank > 0 {
            account += &format!(", and {} blank", self.blank);
        }
        if !missing.is_empty() {
            let noun = if missing.len() == 1 { "line" } else { "lines" };
            account += &format!("; not acknowledged: {noun} {}", ranges(&missing));
        }
        if !self.is_at_end {
            account += &format!("; any input after line {lines} was not sent");
        }
        account
    }
}
