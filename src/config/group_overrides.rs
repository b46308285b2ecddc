//! A single group's settings: its own overrides, within the broker's bounds, on top of the broker's defaults.

use std::collections::BTreeMap;

use super::effect::NoEffect;
use super::given::Given;
use super::group_table::{self, ASSIGNMENT_INTERVAL, GROUP_TABLE, HEARTBEAT_INTERVAL, SESSION_TIMEOUT};
use super::groups::GroupSettings;
use super::message::{ConfigError, closest, no_such_setting};
use super::value::Overrides;

/// For all the values of one group together.
const MAX_VALUE_BYTES: usize = 1024;

/// What is in force for one group of the consumer protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConsumerTiming {
    pub session_timeout_ms: i32,
    /// Below the session timeout.
    pub heartbeat_interval_ms: i32,
    pub assignment_interval_ms: i32,
}

/// The broker's side of a number that a group may set.
#[derive(Clone, Debug)]
pub(super) struct Bounded {
    inherited: i32,
    least: i32,
    most: i32,
}

/// By the group's name for each setting that has bounds.
pub(super) type Bounds = BTreeMap<&'static str, Bounded>;

/// A bound that is unset widens to take in the other bound and the value that the broker started with, so a file that
/// sets only `group.consumer.session.timeout.ms` needs no more.
pub(super) fn read_bounds(given: &Given) -> Result<Bounds, ConfigError> {
    let at_start = given.with_changes(Default::default(), Default::default());
    let mut all = Bounds::new();
    for row in GROUP_TABLE {
        let (Some(inherits), Some([low, high])) = (row.inherits, row.bounds) else { continue };
        let [own, least, most] = [inherits, low, high].map(|name| at_start.value(name).int::<i32>());
        let (least, most) = match (given.get(low), given.get(high)) {
            (Some(_), Some(_)) => given.ordered(low, high, 0)?,
            (Some(_), None) => (least, most.max(own).max(least)),
            (None, Some(_)) => (least.min(own).min(most), most),
            (None, None) => (least.min(own), most.max(own)),
        };
        all.insert(row.setting.name, Bounded { inherited: given.value(inherits).int(), least, most });
    }
    Ok(all)
}

fn own_number(overrides: &Overrides, name: &str) -> Option<i32> {
    overrides.get(name)?.trim().parse().ok()
}

impl GroupSettings {
    /// A stored value can be out of bounds if those have changed since, or differ between brokers. It then counts as
    /// the nearer bound, as in Kafka.
    fn number(&self, name: &str, overrides: &Overrides) -> i32 {
        let Bounded { inherited, least, most } = self.bounds[name];
        own_number(overrides, name).map_or(inherited, |own| own.clamp(least, most))
    }

    pub fn timing(&self, overrides: &Overrides) -> ConsumerTiming {
        let [session, heartbeat, assignment] = [SESSION_TIMEOUT, HEARTBEAT_INTERVAL, ASSIGNMENT_INTERVAL]
            .map(|name| self.number(name, overrides));
        ConsumerTiming {
            session_timeout_ms: session,
            // The broker's values may have changed since. Members with a heartbeat interval above the session timeout
            // would be expelled.
            heartbeat_interval_ms: if heartbeat < session { heartbeat } else { session / 3 },
            assignment_interval_ms: assignment,
        }
    }

    /// Why the group's own value of `name` is not one that the broker allows.
    pub fn out_of_bounds(&self, name: &str, overrides: &Overrides) -> Option<String> {
        self.check_bounds(name, name, own_number(overrides, name)?).err()
    }

    fn check_bounds(&self, name: &str, shown: &str, value: i32) -> Result<(), String> {
        match (self.bounds.get(name), group_table::find(name).and_then(|row| row.bounds)) {
            (Some(Bounded { least, most, .. }), Some([low, high])) if value < *least || value > *most => {
                Err(format!("{shown} is {value}, but must be from {least} ({low}) to {most} ({high})"))
            }
            _ => Ok(()),
        }
    }

    /// Checks what differs between a group's overrides against the broker's bounds.
    pub fn check_group_change(&self, before: &Overrides, after: &Overrides) -> Result<(), String> {
        let has_changed = |name: &&str| before.get(*name) != after.get(*name);
        let mut changed = self.bounds.keys().copied().filter(has_changed);
        if let Some(problem) = changed.find_map(|name| self.out_of_bounds(name, after)) {
            return Err(problem);
        }
        let pair = [SESSION_TIMEOUT, HEARTBEAT_INTERVAL];
        let [session, heartbeat] = pair.map(|name| self.number(name, after));
        if pair.iter().any(has_changed) && session <= heartbeat {
            return Err(format!(
                "{SESSION_TIMEOUT} would be {session}, and must be above {HEARTBEAT_INTERVAL}, which would be {heartbeat}"
            ));
        }
        Ok(())
    }

    /// The same for a broker's overrides, among which are defaults for groups.
    pub fn check_broker_change(&self, before: &Overrides, after: &Overrides) -> Result<(), String> {
        GROUP_TABLE.iter().try_for_each(|row| {
            let changed = row.inherits.filter(|name| before.get(*name) != after.get(*name));
            match changed.and_then(|name| Some((name, own_number(after, name)?))) {
                Some((name, value)) => self.check_bounds(row.setting.name, name, value),
                None => Ok(()),
            }
        })
    }
}

/// Checks the names and the types of a group's settings. Gives those that have no effect here, or the message for
/// `INVALID_CONFIG`.
pub fn check_group_overrides(overrides: &Overrides) -> Result<Vec<NoEffect>, String> {
    let mut notes = Vec::new();
    for (name, text) in overrides {
        let setting = group_table::find(name).ok_or_else(|| unknown(name))?.setting;
        setting.kind.parse(text).map_err(|problem| format!("{name} {problem}"))?;
        notes.extend(setting.no_effect(name));
    }
    if overrides.values().map(String::len).sum::<usize>() > MAX_VALUE_BYTES {
        return Err(format!("the values of a group's settings may have {MAX_VALUE_BYTES} bytes in all"));
    }
    Ok(notes)
}

fn unknown(name: &str) -> String {
    let names = || GROUP_TABLE.iter().map(|row| row.setting.name);
    let suggestion = closest(name.strip_prefix("group.").unwrap_or(name), names())
        .or_else(|| names().find(|known| known.strip_prefix("consumer.") == Some(name)));
    no_such_setting("group", name, suggestion)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{load, table};

    fn broker(settings: &[&str]) -> Result<GroupSettings, String> {
        let settings = Vec::from_iter(settings.iter().map(|setting| format!("group.consumer.{setting}")));
        load(None, &settings).map(|loaded| loaded.0.groups).map_err(|error| error.to_string())
    }

    fn own(name: &str, value: &str) -> Overrides {
        [(name.to_owned(), value.to_owned())].into()
    }

    #[test]
    fn a_row_with_effect_has_the_type_and_the_default_of_the_brokers_setting() {
        for row in GROUP_TABLE {
            assert_eq!(row.setting.default_value().unwrap().to_string(), row.setting.default.unwrap());
            if let Some(inherits) = row.inherits.filter(|_| row.setting.honoured) {
                let of_broker = table::for_broker(inherits).unwrap();
                assert_eq!(of_broker.default, row.setting.default);
                assert_eq!(of_broker.kind.to_string(), row.setting.kind.to_string());
            }
        }
    }

    #[test]
    fn only_an_unset_bound_widens() {
        for (settings, expected) in [
            (&[][..], (45_000, 60_000)),
            (&["session.timeout.ms=6000"], (6000, 60_000)),
            (&["session.timeout.ms=90000"], (45_000, 90_000)),
            (&["session.timeout.ms=6000", "min.session.timeout.ms=10000"], (10_000, 60_000)),
            (&["min.session.timeout.ms=70000"], (70_000, 70_000)),
            (&["max.session.timeout.ms=30000"], (30_000, 30_000)),
        ] {
            let bounded = &broker(settings).unwrap().bounds[SESSION_TIMEOUT];
            assert_eq!((bounded.least, bounded.most), expected, "{settings:?}");
        }
        let crossed = broker(&["min.session.timeout.ms=2", "max.session.timeout.ms=1"]);
        assert!(crossed.unwrap_err().contains("too high"));
    }

    #[test]
    fn stored_values_yield_to_bounds_that_have_changed_and_members_can_still_stay() {
        let timing = broker(&[]).unwrap().timing(&own(SESSION_TIMEOUT, "100"));
        assert_eq!((timing.session_timeout_ms, timing.heartbeat_interval_ms), (45_000, 5000));
        let timing = broker(&["session.timeout.ms=6000"]).unwrap().timing(&own(HEARTBEAT_INTERVAL, " 9000"));
        assert_eq!((timing.session_timeout_ms, timing.heartbeat_interval_ms), (6000, 2000));

        let stale = own(SESSION_TIMEOUT, "100");
        let more = stale.clone().into_iter().chain(own(ASSIGNMENT_INTERVAL, "5")).collect();
        assert_eq!(broker(&[]).unwrap().check_group_change(&stale, &more), Ok(()));
    }

    #[test]
    fn an_offset_reset_is_an_end_or_a_duration() {
        let is_taken = |value: &str| check_group_overrides(&own("share.auto.offset.reset", value)).is_ok();
        let durations = |all: &'static str| all.split(' ').map(|text| format!("by_duration:{text}"));
        assert!(is_taken("earliest") && durations("PT1H P2D p1dt2h3m4.5s PT0S").all(|text| is_taken(&text)));
        assert!(!is_taken("none") && !is_taken("EARLIEST"));
        assert!(!durations(" P PT P1DT 1H P1M -PT1H PT1S2M").any(|text| is_taken(&text)));
    }
}
