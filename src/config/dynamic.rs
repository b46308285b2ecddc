//! The broker settings that may change while it runs, and the settings in force once they have.

use super::effect::NoEffect;
use super::given::Layer;
use super::level::Level;
use super::message::{Origin, closest, no_such_setting, quoted_name};
use super::settings::Settings;
use super::table::{self, Scope, Setting, TABLE, int, long};
use super::value::{Kind, Overrides, Value};
use super::{connections, ignored, security};

/// What Kafka lets change besides the defaults for topics. The table decides for a name that it has; the other names
/// have no effect here.
#[rustfmt::skip]
const CHANGEABLE: &[(Kind, &str)] = &[
    (int(0), "max.connections max.connections.per.ip max.connection.creation.rate log.cleaner.threads \
              log.cleaner.io.buffer.size group.consumer.assignment.interval.ms group.share.assignment.interval.ms \
              group.streams.assignment.interval.ms"),
    (int(1), "producer.id.expiration.ms num.recovery.threads.per.data.dir background.threads num.io.threads \
              num.network.threads num.replica.fetchers group.coordinator.cached.buffer.max.bytes \
              share.coordinator.cached.buffer.max.bytes remote.fetch.max.wait.ms remote.log.reader.threads \
              remote.log.manager.copier.thread.pool.size remote.log.manager.expiration.thread.pool.size \
              remote.log.manager.follower.thread.pool.size"),
    (long(0), "log.cleaner.backoff.ms log.cleaner.dedupe.buffer.size leader.replication.throttled.rate \
               follower.replication.throttled.rate replica.alter.log.dirs.io.max.bytes.per.second"),
    (long(1), "remote.list.offsets.request.timeout.ms remote.log.index.file.cache.total.size.bytes \
               remote.log.manager.copy.max.bytes.per.second remote.log.manager.fetch.max.bytes.per.second"),
    (Kind::Ratio, "log.cleaner.io.buffer.load.factor"),
    (Kind::Number, "log.cleaner.io.max.bytes.per.second"),
    (Kind::Bool, "transaction.partition.verification.enable follower.fetch.last.tiered.offset.enable \
                  errors.deadletterqueue.auto.create.topics.enable"),
    (Kind::Bool, OFFLOAD),
    (Kind::List, "config.providers cordoned.log.dirs metric.reporters"),
    (Kind::Text, "max.connections.per.ip.overrides errors.deadletterqueue.topic.name.prefix"),
];

/// Release 0.1.0 refuses these, and with one of them stored it refuses every other change too.
const OFFLOAD: &str = "group.consumer.assignor.offload.enable group.share.assignor.offload.enable group.streams.assignor.offload.enable";

/// The lowest feature level at which a change to the setting may be stored.
pub fn level_of_broker_setting(name: &str) -> Level {
    if OFFLOAD.split(' ').any(|listed| listed == name) { Level::GROUP_SETTINGS } else { Level::FIRST }
}

/// What may follow `listener.name.<name>.`. The rest of what Kafka takes there is TLS and SASL, which is fixed.
const FOR_A_LISTENER: [&str; 3] = ["max.connections", "max.connection.creation.rate", "num.network.threads"];

/// The most settings that one broker, or the cluster, may have changed. Only listeners' settings have an unbounded
/// number of names.
const MAX_CHANGED: usize = 256;

/// A broker setting that may change, as a row of the table.
pub(super) fn changeable(name: &str) -> Option<Setting> {
    let of_listener = name.strip_prefix("listener.name.").and_then(|rest| rest.split_once('.'));
    let plain = match of_listener {
        Some((_, plain)) if FOR_A_LISTENER.contains(&plain) && ignored::is_plain_name(name) => plain,
        _ => name,
    };
    let listed = CHANGEABLE.iter().find_map(|(kind, names)| {
        names.split_whitespace().find(|listed| *listed == plain).map(|name| (name, *kind))
    });
    if let Some(setting) = table::for_broker(plain).filter(|_| name == "config.providers") {
        let meaning = "it counts only at start, since a value in a request is never resolved";
        return Some(Setting { meaning, honoured: false, ..*setting });
    }
    if let Some(setting) = table::for_broker(plain) {
        return (listed.is_some() || matches!(setting.scope, Scope::Inherited(_))).then_some(*setting);
    }
    let ((plain, kind), meaning) = (listed?, ignored::reason(name).unwrap_or("spool lacks what it governs"));
    Some(Setting { name: plain, scope: Scope::Broker, kind, default: None, meaning, honoured: false })
}

/// Checks the changed settings of a broker or of the cluster. Gives those that have no effect
/// here, or the message for the refusal, which never repeats a secret.
pub fn check_broker_overrides(overrides: &Overrides) -> Result<Vec<NoEffect>, String> {
    if overrides.len() > MAX_CHANGED {
        return Err(format!("at most {MAX_CHANGED} settings of a broker may be changed"));
    }
    let (mut notes, mut is_closed, mut has_exceptions) = (Vec::new(), false, false);
    for (name, text) in overrides {
        let (setting, value) = check_override(name, text)?;
        is_closed |= name == connections::PER_IP && value.int::<i64>() == 0;
        has_exceptions |= name == connections::OVERRIDES && !connections::parse_overrides(text)?.is_empty();
        notes.extend(setting.no_effect(name));
    }
    if is_closed && !has_exceptions { Err(connections::NOBODY.into()) } else { Ok(notes) }
}

fn check_override(name: &str, text: &str) -> Result<(Setting, Value), String> {
    let setting = changeable(name).ok_or_else(|| why_fixed(name))?;
    let value = setting.kind.parse(text).map_err(|problem| format!("{name} {problem}"))?;
    if name == "log.retention.ms" && value.int::<i64>() == 0 {
        return Err(format!("{name} is 0, which would delete every record at once; -1 keeps them for ever"));
    }
    if name == connections::OVERRIDES {
        connections::parse_overrides(text)?;
    }
    Ok((setting, value))
}

fn why_fixed(name: &str) -> String {
    let shown = quoted_name(name);
    let refused =
        |why: &str| format!("Cannot update these configs dynamically: [{shown}]; {why}").replace('"', "");
    if let Some(setting) = table::for_broker(name).or(security::for_listener(name)) {
        return match setting.scope {
            _ if name.ends_with("store.location") => {
                refused("replace the file, which spool then reads again")
            }
            Scope::Fallback { of, .. } => refused(&format!("change {of} instead")),
            _ => refused("set it in server.properties and restart"),
        };
    }
    if let Some(reason) = ignored::reason(name) {
        return refused(reason);
    }
    // Kafka stores a name that it does not know as a secret, and spool stores none.
    let suggestion = table::for_topic(name)
        .and_then(Setting::broker_name)
        .or_else(|| closest(name, TABLE.iter().filter_map(Setting::broker_name).chain(ignored::names())));
    no_such_setting("broker", name, suggestion)
}

/// One that another release stored and this one cannot take is left out, so that the broker can still start.
fn layer(overrides: &Overrides) -> Layer {
    let read = |(name, text): (&String, &String)| {
        Some((name.clone(), (check_override(name, text).ok()?.1, Origin::Metadata)))
    };
    overrides.iter().filter_map(read).collect()
}

impl Settings {
    /// As [`changeable`], where a setting for a listener that this broker lacks has no effect.
    pub(super) fn changeable_here(&self, name: &str) -> Option<Setting> {
        let setting = changeable(name)?;
        let mut own = self.listeners.iter().map(|listener| security::prefixed(&listener.name, setting.name));
        if setting.honoured && name != setting.name && !own.any(|known| known == name) {
            let meaning = "the broker has no listener of that name for clients";
            return Some(Setting { honoured: false, meaning, ..setting });
        }
        Some(setting)
    }

    /// What the broker was told at start, under the cluster's defaults, under its own changed settings.
    pub fn with_overrides(&self, cluster: &Overrides, own: &Overrides) -> Self {
        self.with_overrides_or_reasons(cluster, own).0
    }

    /// The same, with the reason for each change that is left out. The controller checks each layer by
    /// itself, so a change can still conflict with another layer. The rest must hold all the same: falling
    /// back to a shorter retention would delete records.
    pub fn with_overrides_or_reasons(&self, cluster: &Overrides, own: &Overrides) -> (Self, Vec<NoEffect>) {
        if cluster.is_empty() && own.is_empty() && self.given.changed_names().next().is_none() {
            return (self.clone(), Vec::new());
        }
        let build =
            |[cluster, own]: [Layer; 2]| Self::build(self.given.with_changes(cluster, own), &mut Vec::new());
        let wanted = [layer(cluster), layer(own)];
        if let Ok(settings) = build(wanted.clone()) {
            return (settings, Vec::new());
        }
        let (mut settings, mut kept, mut reasons) = (self.clone(), [Layer::new(), Layer::new()], Vec::new());
        for (depth, changes) in wanted.into_iter().enumerate() {
            // Backwards, so that the exceptions to a limit come before the limit that needs them.
            for (name, value) in changes.into_iter().rev() {
                let mut tried = kept.clone();
                tried[depth].insert(name.clone(), value);
                match build(tried.clone()) {
                    Ok(built) => (settings, kept) = (built, tried),
                    Err(error) => reasons.push(NoEffect { name, reason: error.to_string() }),
                }
            }
        }
        (settings, reasons)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::tests::{overrides, read};

    #[test]
    fn every_changeable_number_is_put_in_force_at_both_ends() {
        let settings = read("").0;
        let listed = CHANGEABLE.iter().flat_map(|(_, names)| names.split_whitespace());
        for name in listed.chain(TABLE.iter().filter_map(Setting::broker_name)) {
            let Some(Setting { kind: Kind::Int { min, max }, .. }) = changeable(name) else { continue };
            for end in [min, max].map(|end| end.to_string()) {
                let own = [(connections::OVERRIDES.into(), "localhost:1".into())].into();
                let changed = settings.with_overrides(&[(name.into(), end.clone())].into(), &own);
                assert_eq!(changed.describe_cluster()[0].value, Some(end), "{name}");
            }
        }
    }

    #[test]
    fn no_change_keeps_every_address_out() {
        let mut changed = Overrides::from([(connections::PER_IP.into(), "0".into())]);
        assert_eq!(check_broker_overrides(&changed), Err(connections::NOBODY.into()));
        changed.insert(connections::OVERRIDES.into(), "localhost:1".into());
        assert_eq!(check_broker_overrides(&changed), Ok(Vec::new()));
    }

    #[test]
    fn a_change_that_conflicts_with_another_layer_is_the_only_one_left_out() {
        let cluster = overrides(&[
            ("log.retention.ms", "-1"),
            (connections::PER_IP, "0"),
            (connections::OVERRIDES, "a:1"),
        ]);
        let own = overrides(&[(connections::OVERRIDES, ""), ("max.connections", "7")]);
        let at_start = read("").0;
        let (changed, reasons) = at_start.with_overrides_or_reasons(&cluster, &own);
        assert_eq!(changed.given.value("log.retention.ms").int::<i64>(), -1);
        let limits = changed.connection_limits;
        assert_eq!((limits.in_all, limits.per_address, limits.per_host), (7, 0, vec![("a".into(), 1)]));
        assert_eq!(reasons.len(), 1);
        assert_eq!(reasons[0].name, connections::OVERRIDES);
    }

    #[test]
    fn a_stored_setting_that_is_not_understood_is_left_out() {
        let own = overrides(&[("max.connections", "7"), ("message.max.bytes", "many"), ("node.id", "9")]);
        let changed = read("").0.with_overrides(&Overrides::new(), &own);
        assert_eq!((changed.connection_limits.in_all, changed.node_id), (7, 1));
        assert_eq!(changed.topic(&Overrides::new()).max_message_bytes, 1_048_588);
    }
}
