//! `spool topics`.

use std::collections::BTreeMap;

use clap::{Args, value_parser};
use serde::Serialize;
use serde_json::json;

use super::flags::{self, Brokers};
use super::output::{self, cell, joined, printable};
use super::{Result, fail, usage, warn};
use crate::client::Position::End;
use crate::client::{self, Client, Health, Isolation, LogEnd, Moves, NewTopic, Resource, Setting, Topic};
use crate::config::NoEffect;
use crate::protocol::ErrorCode;

flags::actions! {
    /// Make a topic
    Create create,
    /// Print the names of the topics
    List list,
    /// Show the settings, leaders, replicas and offsets of one topic, or of all
    Describe describe,
    /// Add partitions, or change settings
    Alter alter,
    /// Delete a topic and its records
    Delete delete,
}

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    action: GivenAction,
    /// The same as --topic
    #[arg(value_name = "TOPIC", conflicts_with = "topic", value_parser = flags::name)]
    name: Option<String>,
    /// The topic's exact name
    #[arg(long, short, value_parser = flags::name)]
    topic: Option<String>,
    /// How many partitions it should have [default: the broker's]
    #[arg(long, value_name = "N", value_parser = value_parser!(i32).range(1..))]
    partitions: Option<i32>,
    /// How many replicas each partition has [default: the broker's]
    #[arg(long, value_name = "N", value_parser = value_parser!(i16).range(1..))]
    replication_factor: Option<i16>,
    /// A setting of the topic; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = flags::key_value)]
    config: Vec<(String, String)>,
    /// Have the broker check the new topic or the change, and do not make it
    #[arg(long)]
    dry_run: bool,
    /// Succeed if the topic is there already
    #[arg(long)]
    if_not_exists: bool,
    /// Succeed if there is no such topic
    #[arg(long)]
    if_exists: bool,
    /// Leave out the broker's own topics
    #[arg(long)]
    exclude_internal: bool,
    /// Describe only the partitions with a replica that is not in sync
    #[arg(long)]
    under_replicated_partitions: bool,
    /// Describe only the partitions with fewer replicas in sync than min.insync.replicas
    #[arg(long)]
    under_min_isr_partitions: bool,
    /// Describe only the partitions with exactly that many
    #[arg(long)]
    at_min_isr_partitions: bool,
    /// Describe only the partitions without a leader
    #[arg(long)]
    unavailable_partitions: bool,
    /// Describe only the topics that have settings of their own
    #[arg(long)]
    topics_with_overrides: bool,
    #[arg(long, hide = true, num_args = 0..=1, default_missing_value = "",
          value_parser = flags::instead("use spool configs alter --topic TOPIC --delete-config KEY"))]
    delete_config: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    brokers: Brokers,
}

pub fn run(options: &Options) -> Result {
    use Action::{Alter, Create, Delete, Describe, List};
    let action = options.action.one()?;
    flags::only_with(
        action,
        &[
            ("--partitions", options.partitions.is_some(), &[Create, Alter]),
            ("--replication-factor", options.replication_factor.is_some(), &[Create]),
            ("--config", !options.config.is_empty(), &[Create, Alter]),
            ("--dry-run", options.dry_run, &[Create, Alter]),
            ("--if-not-exists", options.if_not_exists, &[Create]),
            ("--if-exists", options.if_exists, &[Describe, Alter, Delete]),
            ("--exclude-internal", options.exclude_internal, &[List, Describe]),
            ("--under-replicated-partitions", options.under_replicated_partitions, &[Describe]),
            ("--under-min-isr-partitions", options.under_min_isr_partitions, &[Describe]),
            ("--at-min-isr-partitions", options.at_min_isr_partitions, &[Describe]),
            ("--unavailable-partitions", options.unavailable_partitions, &[Describe]),
            ("--topics-with-overrides", options.topics_with_overrides, &[Describe]),
        ],
    )?;
    let client = &mut options.brokers.client()?;
    match (action, options.topic.as_deref().or(options.name.as_deref())) {
        (List, name) => list(&select(client, options, name)?, options),
        (Describe, name) => {
            let topics = select(client, options, name)?;
            describe(client, &topics, options)
        }
        (_, None) => usage!("name the topic with --topic"),
        (Create, Some(name)) => create(client, options, name),
        (Alter, _) if options.partitions.is_none() && options.config.is_empty() => {
            usage!("--alter needs --partitions or --config")
        }
        (_, Some(name)) if select(client, options, Some(name))?.is_empty() => unchanged(options, name),
        (Alter, Some(name)) => alter(client, options, name),
        (Delete, Some(name)) => delete(client, options, name),
    }
}

fn select(client: &mut Client, options: &Options, name: Option<&str>) -> Result<Vec<Topic>> {
    let mut topics = match name.map(|name| client.retry(|client| client.topic(name))) {
        None => client.retry(Client::topics)?,
        Some(Err(client::Error::Absent(_))) if options.if_exists => Vec::new(),
        Some(Err(error)) if error.code() == Some(ErrorCode::InvalidTopicException) => fail!(
            "no topic can be named {}; give one exact name of letters, digits, '.', '_' and '-', not a \
             list or a pattern",
            name.unwrap_or_default()
        ),
        Some(topic) => vec![topic?],
    };
    topics.retain(|topic| !(topic.internal && options.exclude_internal));
    Ok(topics)
}

fn changed(options: &Options, verb: &str, name: &str, no_effect: &[NoEffect]) -> Result {
    let entry = json!({"topic": name, "changed": !options.dry_run});
    output::confirm_settings(options.json, &format!("{verb} topic {name}."), entry, no_effect)
}

fn unchanged(options: &Options, name: &str) -> Result {
    if options.json { output::print_json(&json!({"topic": name, "changed": false})) } else { Ok(()) }
}

/// Retries a change. An attempt that timed out may have taken effect, so a retry's error that `is_ours` is success.
/// The reply was lost then, and this returns `None`.
pub(super) fn retry_change<T>(
    client: &mut Client,
    is_ours: impl Fn(ErrorCode) -> bool,
    mut change: impl FnMut(&mut Client) -> Result<T, client::Error>,
) -> Result<Option<T>, client::Error> {
    let mut is_retry = false;
    client.retry(|client| match (std::mem::replace(&mut is_retry, true), change(client)) {
        (true, Err(error)) if error.code().is_some_and(&is_ours) => Ok(None),
        (_, outcome) => outcome.map(Some),
    })
}

fn create(client: &mut Client, options: &Options, name: &str) -> Result {
    let topic = NewTopic {
        name: name.to_owned(),
        partitions: options.partitions.unwrap_or(-1),
        replicas: options.replication_factor.unwrap_or(-1),
        settings: options.config.clone(),
    };
    let is_new = matches!(client.retry(|client| client.topic(name)), Err(client::Error::Absent(_)));
    let is_ours = |code| is_new && code == ErrorCode::TopicAlreadyExists;
    let no_effect = match retry_change(client, is_ours, |client| client.create_topic(&topic, options.dry_run))
    {
        Err(error) if options.if_not_exists && error.code() == Some(ErrorCode::TopicAlreadyExists) => {
            return unchanged(options, name);
        }
        outcome => outcome?,
    };
    if options.dry_run {
        return changed(options, "Would create", name, &no_effect.unwrap_or_default());
    }
    // Brokers learn of a topic a moment after the controller, and the next command should find it.
    if let Err(error) = client.retry(|client| client.offsets(name, LogEnd::Latest)) {
        warn(&format!("the topic is not served yet: {error}"));
    }
    // If the reply was lost, the topic's description also names the settings without effect.
    let no_effect = no_effect.unwrap_or_else(|| {
        let settings = client.settings(&Resource::Topic(name.to_owned())).unwrap_or_default();
        own_without_effect(&settings)
    });
    changed(options, "Created", name, &no_effect)
}

fn own_without_effect(settings: &[Setting]) -> Vec<NoEffect> {
    settings.iter().filter(|setting| setting.is_own).filter_map(|setting| setting.no_effect.clone()).collect()
}

fn alter(client: &mut Client, options: &Options, name: &str) -> Result {
    let resource = Resource::Topic(name.to_owned());
    let changes: Vec<_> =
        options.config.iter().map(|(key, value)| (key.clone(), Some(value.clone()))).collect();
    // Partitions cannot be taken away again, so both changes are checked before either is made.
    let mut no_effect = Vec::new();
    for &validate_only in if options.dry_run { &[true][..] } else { &[true, false] } {
        if !changes.is_empty() {
            no_effect = client.retry(|client| client.alter_settings(&resource, &changes, validate_only))?;
        }
        if let Some(count) = options.partitions {
            let is_ours = |code| !validate_only && code == ErrorCode::InvalidPartitions;
            retry_change(client, is_ours, |client| client.grow_topic(name, count, validate_only))?;
        }
    }
    changed(options, if options.dry_run { "Would alter" } else { "Altered" }, name, &no_effect)
}

fn delete(client: &mut Client, options: &Options, name: &str) -> Result {
    let is_gone = |code| code == ErrorCode::UnknownTopicOrPartition;
    retry_change(client, is_gone, |client| client.delete_topic(name))?;
    changed(options, "Deleted", name, &[])
}

fn list(topics: &[Topic], options: &Options) -> Result {
    if options.json {
        let entry = |topic: &Topic| json!({"topic": topic.name, "internal": topic.internal});
        return output::print_json(&topics.iter().map(entry).collect::<Vec<_>>());
    }
    output::print(output::list(topics.iter().map(|topic| topic.name.as_str())))
}

#[derive(Serialize)]
struct Description<'a> {
    topic: &'a str,
    id: &'a str,
    internal: bool,
    configs: BTreeMap<String, Option<String>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    no_effect: Vec<NoEffect>,
    #[serde(skip)]
    partition_count: usize,
    partitions: Vec<PartitionRow<'a>>,
}

#[derive(Serialize)]
struct PartitionRow<'a> {
    partition: i32,
    #[serde(flatten)]
    state: &'a client::Partition,
    start_offset: Option<i64>,
    end_offset: Option<i64>,
    #[serde(skip)]
    health: Health,
}

fn describe(client: &mut Client, topics: &[Topic], options: &Options) -> Result {
    // A move is in progress only where a replica is not in sync. Without a quorum, moves cannot be listed.
    let is_short =
        topics.iter().flat_map(|topic| &topic.partitions).any(|one| one.isr.len() < one.replicas.len());
    let moves = if is_short { client.moves().unwrap_or_default() } else { Moves::new() };
    let mut described =
        topics.iter().map(|topic| description(client, topic, &moves)).collect::<Result<Vec<_>>>()?;
    described.retain(|topic| !(options.topics_with_overrides && topic.configs.is_empty()));
    type Filter = fn(&PartitionRow) -> bool;
    let filters: [(bool, Filter); 4] = [
        (options.under_replicated_partitions, |row| row.health.is_under_replicated),
        (options.under_min_isr_partitions, |row| row.health.is_under_min_isr),
        (options.at_min_isr_partitions, |row| row.health.is_at_min_isr),
        (options.unavailable_partitions, |row| row.state.leader.is_none()),
    ];
    if filters.iter().any(|(is_asked, _)| *is_asked) {
        for topic in &mut described {
            topic.partitions.retain(|row| filters.iter().any(|(is_asked, holds)| *is_asked && holds(row)));
        }
        described.retain(|topic| !topic.partitions.is_empty());
    }
    for topic in &described {
        topic.no_effect.iter().for_each(|setting| warn(&format!("topic {}: {setting}", topic.topic)));
    }
    if options.json {
        return output::print_json(&described);
    }
    let text = |topic: &Description| {
        let heading = format!(
            "Topic: {}  TopicId: {}  PartitionCount: {}  ReplicationFactor: {}  Configs: {}",
            topic.topic,
            topic.id,
            topic.partition_count,
            topic.partitions.first().map_or(0, |row| row.health.replication_factor),
            joined(topic.configs.iter().map(|(key, value)| format!("{key}={}", cell(value.as_ref())))),
        );
        let rows = topic.partitions.iter().map(|row| {
            let client::Partition { leader, replicas, isr, .. } = row.state;
            let (start, end) = (cell(row.start_offset), cell(row.end_offset));
            [row.partition.to_string(), cell(*leader), joined(replicas), joined(isr), start, end]
        });
        let header = ["PARTITION", "LEADER", "REPLICAS", "ISR", "START-OFFSET", "END-OFFSET"];
        format!("{}\n{}", printable(heading.trim_end()), output::table(header, rows))
    };
    output::print(described.iter().map(text).collect::<Vec<_>>().join("\n"))
}

fn description<'a>(client: &mut Client, topic: &'a Topic, moves: &Moves) -> Result<Description<'a>> {
    let settings = match client.retry(|client| client.settings(&Resource::Topic(topic.name.clone()))) {
        Err(error) if error.is_denial() => {
            super::warn(&format!("the settings of {} are left out, for lack of DescribeConfigs", topic.name));
            Vec::new()
        }
        settings => settings?,
    };
    let starts = reachable_offsets(client, topic, LogEnd::Earliest);
    let ends = reachable_offsets(client, topic, LogEnd::Latest);
    let min_isr = settings.iter().find(|setting| setting.name == "min.insync.replicas");
    let min_isr = min_isr.and_then(|setting| setting.as_min_isr());
    let rows = topic.each_partition().map(|(at, partition)| PartitionRow {
        partition: at.partition,
        state: partition,
        start_offset: starts.get(&at.partition).copied(),
        end_offset: ends.get(&at.partition).copied(),
        health: partition.health(moves.get(&at), min_isr),
    });
    Ok(Description {
        topic: &topic.name,
        id: &topic.id,
        internal: topic.internal,
        no_effect: own_without_effect(&settings),
        configs: settings.into_iter().filter(|s| s.is_own).map(|s| (s.name, s.value)).collect(),
        partition_count: topic.partitions.len(),
        partitions: rows.collect(),
    })
}

/// The offsets from the leaders that answer promptly, so that a description works while a broker is down.
pub(super) fn reachable_offsets(client: &mut Client, topic: &Topic, end: LogEnd) -> BTreeMap<i32, i64> {
    let (mut by_leader, mut offsets) = (topic.by_leader(topic.indexes()), BTreeMap::new());
    by_leader.retain(|leader, _| leader.is_some_and(|leader| !client.is_silent(leader)));
    for led in by_leader.values() {
        let ask = |client: &mut Client| client.offsets_at(&topic.name, led, End(end), Isolation::Uncommitted);
        match client.briefly(ask) {
            Ok(found) => offsets.extend(found),
            Err(error) => warn(&error.to_string()),
        }
    }
    offsets
}
