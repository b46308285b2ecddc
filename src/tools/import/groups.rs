//! The settings of Kafka's groups. They pass the checks that the controller would make.

use std::collections::BTreeMap;

use super::kraft::{Metadata, OF_GROUP};
use super::{Observer, some_of};
use crate::cluster::controller::{Alteration, Change, Controller, Resource};
use crate::cluster::metadata::{Image, Record};
use crate::config::{Edit, Level, Overrides, Settings, check_group_overrides};

pub fn settings(kafka: &Metadata, settings: &Settings, observer: &dyn Observer) -> Vec<Record> {
    let (records, remarks) = translate(kafka, settings);
    for (remark, groups) in remarks {
        observer.warn(&format!("{remark}; it concerns the groups {}", some_of(groups)));
    }
    records
}

/// Returns the records, and each warning with its groups. A value outside the broker's bounds is kept, since spool
/// may yet be started with Kafka's bounds.
fn translate(kafka: &Metadata, settings: &Settings) -> (Vec<Record>, BTreeMap<String, Vec<String>>) {
    let mut remarks = BTreeMap::<_, Vec<_>>::new();
    let mut remark = |text: String, group: &str| remarks.entry(text).or_default().push(format!("{group:?}"));
    let is_held_back = settings.cluster.held_level.is_some_and(|held| held < Level::GROUP_SETTINGS);
    let (mut groups, mut alterations) = (Vec::new(), Vec::new());
    for ((_, group), overrides) in kafka.settings.iter().filter(|((kind, _), _)| *kind == OF_GROUP) {
        let mut edits = Vec::new();
        for (key, value) in overrides {
            let alone = Overrides::from([(key.clone(), value.clone())]);
            match check_group_overrides(&alone) {
                _ if is_held_back => remark(
                    format!("NOT carried over: the setting {key} (spool.feature.level is too low)"),
                    group,
                ),
                Err(why) => remark(format!("NOT carried over: the setting {key} ({why})"), group),
                Ok(no_effect) => {
                    no_effect.iter().for_each(|setting| remark(setting.to_string(), group));
                    if let Some(problem) = settings.groups.out_of_bounds(key, &alone) {
                        remark(
                            format!("{problem}, so with these settings the nearer bound is in force"),
                            group,
                        );
                    }
                    edits.push((key.clone(), Edit::Set(value.clone())));
                }
            }
        }
        if !edits.is_empty() {
            groups.push(group);
            alterations.push(Alteration {
                resource: Resource::Group(group.clone()),
                replaces_all: true,
                edits,
            });
        }
    }
    let controller = Controller::new(settings.clone().into());
    let (records, verdicts) = controller.decide(&Image::default(), Change::AlterSettings(alterations));
    for (group, verdict) in groups.into_iter().zip(verdicts) {
        if let Err(error) = verdict {
            remark(format!("NOT carried over: all settings ({})", error.message.unwrap_or_default()), group);
        }
    }
    (records, remarks)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The names of the settings that the group has afterwards, and the remarks.
    fn carried(group: &str, own: &[(&str, &str)], settings: &[String]) -> (Vec<String>, Vec<String>) {
        let own = own.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        let kafka =
            Metadata { settings: [((OF_GROUP, group.to_owned()), own)].into(), ..Metadata::default() };
        let (records, remarks) = translate(&kafka, &crate::config::load(None, settings).unwrap().0);
        (
            Image::from_records(records).group_overrides(group).keys().cloned().collect(),
            remarks.into_keys().collect(),
        )
    }

    #[test]
    fn a_setting_that_cannot_be_carried_over_is_named_and_takes_no_other_with_it() {
        let valid = ("consumer.session.timeout.ms", "50000");
        let (keys, remarks) = carried("g", &[valid, ("of.a.later.kafka", "1")], &[]);
        assert_eq!((keys, remarks.len()), (vec![valid.0.to_owned()], 1));
        assert!(remarks[0].starts_with("NOT carried over: the setting of.a.later.kafka"));

        for (group, settings, why) in [
            ("g".repeat(513), vec![], "512 bytes"),
            ("g".into(), vec!["spool.feature.level=1".into()], "too low"),
        ] {
            let (keys, remarks) = carried(&group, &[valid], &settings);
            assert!(
                keys.is_empty() && remarks[0].starts_with("NOT") && remarks[0].contains(why),
                "{remarks:?}"
            );
        }
    }

    #[test]
    fn a_value_outside_the_bounds_is_kept_with_a_remark() {
        let (keys, remarks) = carried("g", &[("consumer.session.timeout.ms", "90000")], &[]);
        assert!(keys.len() == 1 && remarks[0].contains("60000 (group.consumer.max.session.timeout.ms)"));
    }
}
