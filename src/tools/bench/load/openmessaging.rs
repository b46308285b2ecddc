//! The keys of OpenMessaging Benchmark's workload files, as the flags that do the same.

use std::str::FromStr;

use super::file::{Entry, LoadFile};
use super::flags::Flag;
use crate::tools::bench::Result;

pub const KEYS: [&str; 15] = [
    "partitionsPerTopic",
    "keyDistributor",
    "messageSize",
    "useRandomizedPayloads",
    "randomBytesRatio",
    "randomizedPayloadPoolSize",
    "payloadFile",
    "subscriptionsPerTopic",
    "producersPerTopic",
    "consumerPerSubscription",
    "producerRate",
    "consumerBacklogSizeGB",
    "backlogDrainRatio",
    "testDurationMinutes",
    "warmupDurationMinutes",
];
/// Both of its distributors draw on this many.
const DISTINCT_KEYS: &str = "10000";

/// What such a file has unless it says otherwise. `topics` is there to choose clients like Java's.
pub const DEFAULTS: [(&str, &str); 2] = [("warmup", "1m"), ("topics", "1")];

fn parse<T: FromStr>(file: &LoadFile, entry: &Entry, expected: &str) -> Result<T> {
    let value = entry.value.to_lowercase().replace('_', "");
    value.parse().map_err(|_| file.error(entry.line, format!("{} must be {expected}", entry.key)))
}

fn percent(file: &LoadFile, entry: &Entry) -> Result<f64> {
    match parse(file, entry, "a number from 0 to 1")? {
        ratio @ 0.0..=1.0 => Ok(f64::round(ratio * 100.0)),
        _ => Err(file.error(entry.line, format!("{} must be a number from 0 to 1", entry.key))),
    }
}

/// A key that the workload's other keys switch off gives no flag, as it has no effect there either.
pub fn translate(file: &LoadFile, entry: &Entry) -> Result<Vec<Flag>> {
    let whole = |entry: &Entry| parse::<u64>(file, entry, "a whole number");
    let other = |key| file.find(key).map(whole).transpose();
    let switch = file.find("useRandomizedPayloads").map(|switch| parse(file, switch, "true or false"));
    let is_randomized = switch.transpose()?.unwrap_or(false);
    let (subscriptions, backlog) =
        (other("subscriptionsPerTopic")?, other("consumerBacklogSizeGB")?.unwrap_or(0));
    let has_consumers = subscriptions != Some(0) && other("consumerPerSubscription")? != Some(0);

    let flags: Vec<(&str, String)> = match entry.key.as_str() {
        "partitionsPerTopic" => vec![("partitions", whole(entry)?.to_string())],
        "messageSize" => vec![("record-size", whole(entry)?.to_string())],
        "producersPerTopic" => vec![("producers", whole(entry)?.to_string())],
        "subscriptionsPerTopic" | "consumerPerSubscription" if !has_consumers => {
            vec![("load", "produce".into())]
        }
        "subscriptionsPerTopic" => vec![("groups", whole(entry)?.to_string())],
        "consumerPerSubscription" => vec![("consumers", whole(entry)?.to_string())],
        "producerRate" if whole(entry)? == 0 => vec![("rate", "max".into())],
        "producerRate" => vec![("rate", whole(entry)?.to_string())],
        "testDurationMinutes" => vec![("duration", format!("{}m", entry.value))],
        "warmupDurationMinutes" => vec![("warmup", format!("{}m", entry.value))],
        "keyDistributor" => match entry.value.as_str() {
            "NO_KEY" => vec![],
            "KEY_ROUND_ROBIN" => vec![("keys", DISTINCT_KEYS.into()), ("key-order", "round-robin".into())],
            "RANDOM_NANO" => vec![("keys", DISTINCT_KEYS.into())],
            _ => {
                return Err(
                    file.error(entry.line, "keyDistributor must be NO_KEY, KEY_ROUND_ROBIN or RANDOM_NANO")
                );
            }
        },
        "useRandomizedPayloads" if is_randomized && file.find("randomBytesRatio").is_none() => {
            vec![("compressible", "100".into())]
        }
        "randomBytesRatio" if is_randomized => {
            vec![("compressible", (100.0 - percent(file, entry)?).to_string())]
        }
        "randomizedPayloadPoolSize" if is_randomized => vec![("payload-count", whole(entry)?.to_string())],
        "payloadFile" if !is_randomized => vec![("payload-data", entry.value.clone())],
        "consumerBacklogSizeGB" if backlog > 0 && !has_consumers => {
            return Err(file.error(entry.line, "consumerBacklogSizeGB needs consumers to drain it"));
        }
        // It counts a record once for each subscription.
        "consumerBacklogSizeGB" if backlog > 0 => {
            let bytes = backlog.saturating_mul(1 << 30) / subscriptions.unwrap_or(1);
            vec![("load", "backlog".into()), ("backlog", bytes.to_string())]
        }
        "backlogDrainRatio" if backlog > 0 => vec![("drain", percent(file, entry)?.max(1.0).to_string())],
        _ => vec![],
    };
    Ok(flags.into_iter().map(|(name, value)| Flag::from_entry(name, value, entry)).collect())
}
