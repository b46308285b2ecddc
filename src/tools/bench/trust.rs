//! What a reader has to know before believing a run: how durable its records were, and what disturbed it.

use std::collections::BTreeMap;

use super::load::{Acks, Load};
use super::result::RunResult;
use super::units::{percent, plural};

pub const DEBUG_BUILD: &str = "this is a debug build; measure with `cargo build --release`";
pub const REACHED_DISK_CAP: &str = "the topic reached --max-disk";
/// From these shares of the CPUs' time on, a run's figures are the host's as much as the broker's.
const MUCH_STEAL: f64 = 0.05;
const MUCH_OTHER_LOAD: f64 = 0.1;
/// Other load is counted in clock ticks, so a run has to last this long for one share to mean anything.
const LEAST_SECONDS: f64 = 0.3;

/// By a topic's settings: spool's, Kafka's or Redpanda's. `None` if they do not tell.
pub fn syncs_before_ack(settings: &BTreeMap<String, String>, load: &Load) -> Option<bool> {
    let has = |key: &str, value: &str| settings.get(key).map(|set| set == value);
    let with_acks_all = has("spool.sync", "acks-all").or(has("write.caching", "false"));

    match (has("flush.messages", "1"), with_acks_all) {
        _ if load.acks == Acks::None => Some(false),
        (Some(true), _) => Some(true),
        (_, Some(syncs)) => Some(syncs && load.acks == Acks::All),
        (flushes, None) => flushes,
    }
}

/// Whether the run's broker synced before it acknowledged. For an older result, that follows from other fields.
pub fn syncs(result: &RunResult) -> Option<bool> {
    let broker = &result.broker;
    broker.syncs_before_ack.or_else(|| {
        let sync = broker.sync.clone().map(|value| ("spool.sync".to_owned(), value));
        // A broker of the run's own that lacks the setting synced as Kafka does.
        let own = broker.settings.as_ref().map(|_| ("spool.sync".to_owned(), "background".to_owned()));
        syncs_before_ack(
            &own.into_iter().chain(sync).chain(broker.topic_config.clone()).collect(),
            &result.load,
        )
    })
}

/// What an acknowledgement meant, in words that follow "a record is".
pub fn durability(result: &RunResult) -> String {
    let load = &result.load;
    let holders = match load.acks {
        Acks::None => return "not acknowledged at all".to_owned(),
        Acks::Leader if load.replicas > 1 => "the leader alone".to_owned(),
        _ => plural(load.replicas, "replica"),
    };
    match syncs(result) {
        Some(true) => format!("acknowledged once synced to disk, by {holders}"),
        Some(false) => format!("acknowledged from memory, before any sync, by {holders}"),
        None => format!("acknowledged by {holders}, whose settings do not say whether they sync"),
    }
}

/// How the host disturbed the run, if it did.
pub fn disturbances(result: &RunResult) -> Vec<String> {
    let is_long_enough = result.load.warmup_seconds + result.measured_seconds >= LEAST_SECONDS;
    let Some(noise) = result.noise.as_ref().filter(|_| is_long_enough) else { return Vec::new() };
    let mut found = Vec::new();
    if noise.steal >= MUCH_STEAL {
        found.push(format!("the hypervisor took {} of the CPUs' time", percent(noise.steal)));
    }
    match (noise.other_load, noise.load_kept_from_cpu) {
        (Some(share @ MUCH_OTHER_LOAD..), _) => {
            let chiefly = noise.busiest_process.as_ref().map(|name| format!(", chiefly {name},"));
            found.push(format!(
                "other processes{} took {} of the CPUs' time",
                chiefly.unwrap_or_default(),
                percent(share)
            ));
        }
        (None, Some(share @ MUCH_OTHER_LOAD..)) => {
            found.push(format!("the load generator waited for a CPU for {} of the time", percent(share)));
        }
        _ => {}
    }
    found
}

pub fn reached_disk_cap(result: &RunResult) -> bool {
    result.warnings.iter().any(|warning| warning.starts_with(REACHED_DISK_CAP))
}

/// Why the run's figures may not be the broker's.
pub fn doubts(result: &RunResult) -> Vec<String> {
    let mut doubts = disturbances(result);
    // Producers wait at the cap, so what was due then is late.
    if result.load.rate.is_some() && reached_disk_cap(result) {
        doubts.push("the load reached --max-disk".to_owned());
    }
    if result.generator.limited_the_run {
        doubts.push("the load generator was at its limit".to_owned());
    }
    if result.warnings.iter().any(|warning| warning == DEBUG_BUILD) {
        doubts.push("this is a debug build".to_owned());
    }
    doubts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whether_a_broker_syncs_follows_from_its_settings_and_the_acks() {
        const KAFKA: (&str, &str) = ("flush.messages", "9223372036854775807");
        for (settings, with_all, with_one) in [
            (&[KAFKA][..], Some(false), Some(false)),
            (&[("flush.messages", "1")], Some(true), Some(true)),
            (&[KAFKA, ("spool.sync", "acks-all")], Some(true), Some(false)),
            (&[KAFKA, ("spool.sync", "background")], Some(false), Some(false)),
            (&[("write.caching", "false")], Some(true), Some(false)),
            (&[], None, None),
        ] {
            let settings = settings.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
            let syncs = |acks| syncs_before_ack(&settings, &Load { acks, ..Load::plain() });
            assert_eq!([Acks::All, Acks::Leader, Acks::None].map(syncs), [with_all, with_one, Some(false)]);
        }
    }
}
