//! `spool consume`: its flags, and the plan that they make.

use std::time::Duration;

use clap::{Args, value_parser};

use super::flags::{self, Brokers};
use super::format::Format;
use super::properties::Properties;
use super::reading::{self, Plan};
use super::{Result, stop_on_signals, time, usage};
use crate::client::{Isolation, LEAST_TIMEOUT, LogEnd, Member, Position, Timing};

const ENDS: [(&str, Position); 2] =
    [("earliest", Position::End(LogEnd::Earliest)), ("latest", Position::End(LogEnd::Latest))];
const ISOLATIONS: [(&str, Isolation); 2] =
    [("read_uncommitted", Isolation::Uncommitted), ("read_committed", Isolation::Committed)];
/// The default of `default.api.timeout.ms`. It is long enough for a broker to restart.
const API_TIMEOUT: Duration = Duration::from_secs(120);
const SESSION_TIMEOUT: Duration = Duration::from_secs(45);
/// Shorter than Java's, so that this member never holds up a rebalance for long.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Options {
    /// The same as --topic
    #[arg(value_name = "TOPIC", value_parser = flags::name, conflicts_with = "topic")]
    name: Option<String>,
    /// The topic to read
    #[arg(long, short, value_parser = flags::name, required_unless_present = "name")]
    topic: Option<String>,
    /// Read only this partition
    #[arg(long, short, value_name = "N", value_parser = value_parser!(i32).range(0..))]
    partition: Option<i32>,
    /// Share the topic with this consumer group, and start from its offsets where it has any
    #[arg(long, short, value_parser = flags::name)]
    group: Option<String>,
    /// Start at the oldest record, and not at the end
    #[arg(long, group = "start")]
    from_beginning: bool,
    /// Start at this offset, or at earliest or latest
    #[arg(long, group = "start", value_parser = offset)]
    offset: Option<Position>,
    /// Start at the first record from this time on, as in 2025-01-31T12:00:00.000 (UTC)
    #[arg(long, group = "start", value_name = "TIME", value_parser = time::parse)]
    from_datetime: Option<i64>,
    /// Stop after this many records
    #[arg(long, value_name = "N")]
    max_messages: Option<u64>,
    /// Stop when no record has come for this long
    #[arg(long, value_name = "MS")]
    timeout_ms: Option<u64>,
    /// Stop where the log ended when reading began
    #[arg(long)]
    exit_at_end: bool,
    /// Whether to leave out open and aborted transactions [default: read_uncommitted]
    #[arg(long, value_name = "LEVEL", value_parser = ISOLATIONS.map(|(name, _)| name))]
    isolation_level: Option<String>,
    /// Print each record's key and this text before its value
    #[arg(long, value_name = "TEXT")]
    key_separator: Option<String>,
    /// Print each record as a line of JSON
    #[arg(long, conflicts_with_all = ["key_separator", "formatter_property"])]
    json: bool,
    /// print.timestamp, print.partition, print.offset, print.headers, print.key, print.value,
    /// key.separator, headers.separator, line.separator or null.literal
    #[arg(long, visible_alias = "property", value_name = "KEY=VALUE", value_parser = flags::key_value)]
    formatter_property: Vec<(String, String)>,
    /// group.id, auto.offset.reset, isolation.level, session.timeout.ms, heartbeat.interval.ms,
    /// default.api.timeout.ms, or any that --command-config takes
    #[arg(long, visible_alias = "consumer-property", value_name = "KEY=VALUE", value_parser = flags::key_value)]
    command_property: Vec<(String, String)>,
    #[arg(long, hide = true, alias = "whitelist", num_args = 0..=1, default_missing_value = "",
          value_parser = flags::instead("patterns are not offered; name one topic with --topic, and run a \
           consumer for each"))]
    include: Option<String>,
    #[command(flatten)]
    brokers: Brokers,
}

fn offset(text: &str) -> Result<Position, String> {
    let number = text.parse().ok().filter(|offset| *offset >= 0).map(Position::Offset);
    let end = ENDS.iter().find(|(name, _)| *name == text).map(|(_, start)| *start);
    number.or(end).ok_or_else(|| "expected an offset, earliest or latest".into())
}

pub fn run(options: &Options) -> Result {
    let format = match options.json {
        true => Format::Json,
        false => {
            Format::text(Properties::new(&options.formatter_property), options.key_separator.as_deref())?
        }
    };
    let mut properties = options.brokers.properties(&options.command_property);
    let start = (options.from_beginning.then_some(Position::End(LogEnd::Earliest)))
        .or(options.offset)
        .or(options.from_datetime.map(Position::Time));
    let isolation = ISOLATIONS.iter().find(|(name, _)| Some(*name) == options.isolation_level.as_deref());
    let isolation = isolation.map(|(_, isolation)| *isolation);
    let plan = Plan {
        topic: options.topic.clone().or(options.name.clone()).expect("clap requires one"),
        partition: options.partition,
        start: agree("auto.offset.reset", start, properties.choice("auto.offset.reset", &ENDS)?)?
            .unwrap_or(Position::End(LogEnd::Latest)),
        isolation: agree("isolation.level", isolation, properties.choice("isolation.level", &ISOLATIONS)?)?
            .unwrap_or(Isolation::Uncommitted),
        max_messages: options.max_messages.unwrap_or(u64::MAX),
        idle_timeout: options.timeout_ms.map(Duration::from_millis),
        exit_at_end: options.exit_at_end,
        format,
    };
    let group = agree("group.id", options.group.clone(), properties.text("group.id"))?;
    let member = group.map(|group| member(&group, &plan, &mut properties)).transpose()?;
    let timeout = properties.millis("default.api.timeout.ms")?.unwrap_or(API_TIMEOUT);
    let mut client = options.brokers.client_with(properties)?;
    client.set_retry_timeout(plan.idle_timeout.map_or(timeout, |idle| timeout.min(idle.max(LEAST_TIMEOUT))));
    if member.is_some() {
        stop_on_signals(&client.stop_flag())?;
    }
    reading::read(client, member, &plan)
}

fn agree<T: PartialEq>(key: &str, flag: Option<T>, property: Option<T>) -> Result<Option<T>> {
    match (flag, property) {
        (Some(flag), Some(property)) if flag != property => usage!("the property {key} contradicts a flag"),
        (flag, property) => Ok(flag.or(property)),
    }
}

fn member(group: &str, plan: &Plan, properties: &mut Properties) -> Result<Member> {
    if plan.partition.is_some() || matches!(plan.start, Position::Offset(_)) {
        usage!(
            "a group chooses the partitions and the offsets; to move it, use spool groups --reset-offsets"
        );
    }
    let session = properties.millis("session.timeout.ms")?.unwrap_or(SESSION_TIMEOUT);
    let heartbeat =
        properties.millis("heartbeat.interval.ms")?.unwrap_or(HEARTBEAT_INTERVAL.min(session / 3));
    if heartbeat >= session {
        usage!("heartbeat.interval.ms must be less than session.timeout.ms");
    }
    properties.allow("group.protocol", &["classic"]);
    // Ignoring the property would move the offsets of a group that the user only wants to look at.
    if properties.switch("enable.auto.commit")? == Some(false) {
        usage!("a member of a group always commits; leave out the group to read without committing");
    }
    Ok(Member::new(group, &plan.topic, Timing { session, heartbeat }))
}
