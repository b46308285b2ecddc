//! `spool groups`.

use std::collections::{BTreeMap, BTreeSet};

use clap::Args;
use serde::Serialize;
use serde_json::{Value, json};

use super::flags::{self, Brokers};
use super::output::{self, cell, joined};
use super::reset::{self, Selection};
use super::topics::reachable_offsets;
use super::{Error, Result, fail, remark, usage};
use crate::client::{self, Client, Group, GroupMember, Isolation, LogEnd};

const STATES: [&str; 7] =
    ["Stable", "Empty", "PreparingRebalance", "CompletingRebalance", "Assigning", "Reconciling", "Dead"];

flags::actions! {
    /// Print the ids of the consumer groups
    List list,
    /// Show each partition's offset, lag and owner
    Describe describe,
    /// Move the offsets of a group that has no members; a dry run unless --execute is given
    ResetOffsets reset_offsets,
    /// Delete a group that has no members, and its offsets
    Delete delete,
    /// Delete a group's offsets in a topic
    DeleteOffsets delete_offsets,
}

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    action: GivenAction,
    /// The same as --group
    #[arg(value_name = "GROUP", value_parser = flags::name, conflicts_with = "all_groups")]
    names: Vec<String>,
    /// The group's id; may be repeated
    #[arg(long, short, value_parser = flags::name, conflicts_with = "all_groups")]
    group: Vec<String>,
    /// Every consumer group
    #[arg(long)]
    all_groups: bool,
    /// Describe the offsets, as is the default
    #[arg(long, group = "view")]
    offsets: bool,
    /// Describe the members and their partitions
    #[arg(long, group = "view")]
    members: bool,
    /// Describe or list the state of each group; list only those in the given states, if any
    #[arg(long, group = "view", value_name = "STATE,...", num_args = 0..=1, default_missing_value = "")]
    state: Option<String>,
    /// Accepted for Kafka's sake: the members' partitions are always shown
    #[arg(long, hide = true, requires = "members")]
    verbose: bool,
    /// The topic whose offsets to reset or delete, or some of its partitions; may be repeated
    #[arg(long, short, value_name = "TOPIC[:0,1,...]", value_parser = Selection::parse)]
    topic: Vec<Selection>,
    /// Every topic in which the group has offsets
    #[arg(long, conflicts_with = "topic")]
    all_topics: bool,
    #[command(flatten)]
    target: reset::Target,
    /// Commit the new offsets
    #[arg(long)]
    execute: bool,
    /// Only show the new offsets, as is the default
    #[arg(long, conflicts_with = "execute")]
    dry_run: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    brokers: Brokers,
}

pub fn run(options: &Options) -> Result {
    use Action::{Delete, DeleteOffsets, Describe, List, ResetOffsets};
    let action = options.action.one()?;
    let mut groups: BTreeSet<String> = options.names.iter().chain(&options.group).cloned().collect();
    // Only `list` takes states, so in `describe --state billing` the word is a group.
    groups.extend(options.state.clone().filter(|word| action == Describe && !word.is_empty()));
    let has_topics = !options.topic.is_empty() || options.all_topics;
    flags::only_with(
        action,
        &[
            ("--group", !groups.is_empty(), &[Describe, ResetOffsets, Delete, DeleteOffsets]),
            ("--offsets", options.offsets, &[Describe]),
            ("--members", options.members, &[Describe]),
            ("--state", options.state.is_some(), &[List, Describe]),
            ("--topic", !options.topic.is_empty(), &[ResetOffsets, DeleteOffsets]),
            ("--all-topics", options.all_topics, &[ResetOffsets, DeleteOffsets]),
            ("a new offset", options.target.is_given(), &[ResetOffsets]),
            ("--execute", options.execute, &[ResetOffsets]),
            ("--dry-run", options.dry_run, &[ResetOffsets]),
        ],
    )?;
    if action != List && groups.is_empty() && !options.all_groups {
        usage!("name the group with --group, or give --all-groups");
    }
    if matches!(action, ResetOffsets | DeleteOffsets) && !has_topics {
        usage!("name the topic with --topic, or give --all-topics");
    }
    if action == ResetOffsets && !options.target.is_given() {
        usage!(
            "give one of --to-earliest, --to-latest, --to-offset, --to-datetime, --by-duration, \
             --shift-by, --to-current"
        );
    }
    let client = &mut options.brokers.client()?;
    if options.all_groups {
        let listed = client.retry(Client::groups)?;
        groups.extend(listed.into_iter().filter(|group| group.is_of_consumers).map(|group| group.id));
    }
    match action {
        List => list(client, options),
        Describe => for_each(&groups, |group| describe(client, group), |all| show(all, options)),
        ResetOffsets => for_each(
            &groups,
            |group| reset::reset(client, group, &options.topic, &options.target, options.execute),
            |all| reset::show(all, options.json, !options.execute && !options.dry_run),
        ),
        Delete => for_each(
            &groups,
            |group| Ok(client.retry(|client| client.delete_group(group)).map(|()| (group, true))?),
            |all| confirm(all, "Deleted group", options),
        ),
        DeleteOffsets => for_each(
            &groups,
            |group| reset::delete(client, group, &options.topic).map(|changed| (group, changed)),
            |all| confirm(all, "Deleted offsets of group", options),
        ),
    }
}

/// One group's failure does not stop the others, and what succeeded is still shown.
fn for_each<'a, T>(
    groups: &'a BTreeSet<String>,
    mut act: impl FnMut(&'a str) -> Result<T>,
    show: impl FnOnce(&[T]) -> Result,
) -> Result {
    let (mut done, mut failure) = (Vec::new(), None::<Error>);
    for group in groups {
        match act(group) {
            Ok(outcome) => done.push(outcome),
            Err(error) => {
                failure.replace(error).iter().for_each(|earlier| remark("error", &earlier.to_string()))
            }
        }
    }
    let shown = if done.is_empty() && failure.is_some() { Ok(()) } else { show(&done) };
    failure.map_or(shown, Err)
}

/// Reports deletions. Each of `groups` is an id, and whether that group had anything to delete.
fn confirm(groups: &[(&str, bool)], what: &str, options: &Options) -> Result {
    if options.json {
        let entries: Vec<Value> =
            groups.iter().map(|(group, changed)| json!({"group": group, "changed": changed})).collect();
        return output::print_json(&entries);
    }
    let sentence = |&(group, changed): &(&str, bool)| {
        let what = if changed { what } else { "No offsets to delete in group" };
        format!("{what} {}.\n", output::printable(group))
    };
    output::print(groups.iter().map(sentence).collect::<String>())
}

fn list(client: &mut Client, options: &Options) -> Result {
    let states: Vec<&str> =
        options.state.iter().flat_map(|list| list.split_terminator(',')).map(str::trim).collect();
    let is_among = |states: &[&str], state: &str| states.iter().any(|one| one.eq_ignore_ascii_case(state));
    if let Some(unknown) = states.iter().find(|state| !is_among(&STATES, state)) {
        usage!("--state takes {}, not {unknown}", STATES.join(", "));
    }
    let mut groups = client.retry(Client::groups)?;
    groups.retain(|group| group.is_of_consumers && (states.is_empty() || is_among(&states, &group.state)));
    if options.json {
        let entries = groups.iter().map(|g| json!({"group": g.id, "protocol": g.protocol, "state": g.state}));
        output::print_json(&entries.collect::<Vec<_>>())
    } else if options.state.is_some() {
        let rows = groups.into_iter().map(|group| [group.id, group.protocol, group.state]);
        output::print(output::table(["GROUP", "PROTOCOL", "STATE"], rows))
    } else {
        output::print(output::list(groups.iter().map(|group| group.id.as_str())))
    }
}

#[derive(Serialize)]
struct Description<'a> {
    #[serde(rename = "group")]
    id: &'a str,
    #[serde(flatten)]
    group: Group,
    offsets: Vec<OffsetRow>,
}

#[derive(Serialize)]
struct OffsetRow {
    topic: String,
    partition: i32,
    offset: Option<i64>,
    end_offset: Option<i64>,
    lag: Option<i64>,
    member_id: Option<String>,
}

fn describe<'a>(client: &mut Client, id: &'a str) -> Result<Description<'a>> {
    let Some(group) = client.retry(|client| client.group(id))? else { fail!("group {id} does not exist") };
    // A partition is listed if it has an offset or an owner.
    type Facts<'a> = (Option<i64>, Option<&'a GroupMember>);
    let mut known: BTreeMap<String, BTreeMap<i32, Facts>> = BTreeMap::new();
    for (topic, offsets) in client.retry(|client| client.committed(id, Isolation::Committed))? {
        let facts = offsets.into_iter().map(|(partition, offset)| (partition, (Some(offset), None)));
        known.insert(topic, facts.collect());
    }
    for member in &group.members {
        for (topic, partitions) in &member.assignment {
            let of_topic = known.entry(topic.clone()).or_default();
            partitions.iter().for_each(|&partition| of_topic.entry(partition).or_default().1 = Some(member));
        }
    }
    let mut offsets = Vec::new();
    for (topic, partitions) in known {
        let ends = match client.retry(|client| client.topic(&topic)) {
            Err(client::Error::Absent(_)) => BTreeMap::new(),
            described => reachable_offsets(client, &described?, LogEnd::Latest),
        };
        offsets.extend(partitions.into_iter().map(|(partition, (offset, owner))| OffsetRow {
            topic: topic.clone(),
            partition,
            offset,
            end_offset: ends.get(&partition).copied(),
            lag: ends.get(&partition).zip(offset).map(|(end, offset)| end.saturating_sub(offset)),
            member_id: owner.map(|member| member.id.clone()),
        }));
    }
    Ok(Description { id, group, offsets })
}

fn show(all: &[Description], options: &Options) -> Result {
    if options.json {
        return output::print_json(&json!(all));
    }
    output::print(if options.state.is_some() {
        let rows = all.iter().map(|Description { id, group, .. }| {
            let members = group.members.len().to_string();
            [id, group.protocol, &group.state, &group.assignor, &members, &group.coordinator]
                .map(str::to_owned)
        });
        output::table(["GROUP", "PROTOCOL", "STATE", "ASSIGNOR", "MEMBERS", "COORDINATOR"], rows)
    } else if options.members {
        let rows =
            all.iter().flat_map(|one| one.group.members.iter().map(|member| member_row(one.id, member)));
        output::table(["GROUP", "CONSUMER-ID", "INSTANCE-ID", "HOST", "CLIENT-ID", "ASSIGNMENT"], rows)
    } else {
        let rows = all.iter().flat_map(|one| one.offsets.iter().map(move |row| offset_row(one, row)));
        let header = [
            "GROUP",
            "TOPIC",
            "PARTITION",
            "CURRENT-OFFSET",
            "LOG-END-OFFSET",
            "LAG",
            "CONSUMER-ID",
            "HOST",
            "CLIENT-ID",
        ];
        output::table(header, rows)
    })
}

fn member_row(group: &str, member: &GroupMember) -> [String; 6] {
    let topics =
        member.assignment.iter().map(|(topic, partitions)| format!("{topic}:{}", joined(partitions)));
    let (instance, assignment) = (cell(member.instance_id.as_ref()), topics.collect::<Vec<_>>().join(";"));
    [group, &member.id, &instance, &member.host, &member.client_id, &assignment].map(str::to_owned)
}

fn offset_row(of: &Description, row: &OffsetRow) -> [String; 9] {
    let owner = of.group.members.iter().find(|member| Some(&member.id) == row.member_id.as_ref());
    [
        of.id.to_owned(),
        row.topic.clone(),
        row.partition.to_string(),
        cell(row.offset),
        cell(row.end_offset),
        cell(row.lag),
        cell(row.member_id.as_ref()),
        cell(owner.map(|member| &member.host)),
        cell(owner.map(|member| &member.client_id)),
    ]
}
