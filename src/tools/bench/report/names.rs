//! Says how runs differ, and names columns by that.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::tools::bench::broker::DEFAULT_SETTINGS;
use crate::tools::bench::result::RunResult;
use crate::tools::bench::saved::Column;

type Fields = BTreeMap<String, String>;

/// The load's fields as in its JSON, with those of nested objects among them.
pub fn load_fields(run: &RunResult) -> Fields {
    let mut pending =
        vec![(String::new(), serde_json::to_value(&run.load).expect("a load has only plain fields"))];
    let mut fields = Fields::new();
    while let Some((key, value)) = pending.pop() {
        match value {
            Value::Object(inner) => pending.extend(inner),
            Value::Null => {}
            Value::String(text) => _ = fields.insert(key, text),
            other => _ = fields.insert(key, other.to_string()),
        }
    }
    fields
}

/// The keys in which `all` are not the same.
pub fn differing(all: &[Fields]) -> BTreeSet<&String> {
    let keys = all.iter().flat_map(Fields::keys);
    keys.filter(|key| all.iter().any(|fields| fields.get(*key) != all[0].get(*key))).collect()
}

fn all_fields(run: &RunResult) -> Fields {
    let mut fields = load_fields(run);
    match &run.broker.settings {
        Some(settings) => {
            let is_chosen = |(key, value): &(String, String)| !DEFAULT_SETTINGS.contains(&(key, value));
            fields.extend(settings.clone().into_iter().filter(is_chosen));
        }
        None => _ = fields.insert("broker".to_owned(), run.broker.bootstrap_servers.join(",")),
    }
    fields.extend([
        ("host".to_owned(), run.host.name.clone()),
        ("version".to_owned(), run.spool_version.clone()),
    ]);
    fields
}

/// Names the columns that share a name by what differs between them, or else numbers them.
pub fn tell_apart(columns: &mut [Column]) {
    /// More than this many differences make no name.
    const MOST_KEYS: usize = 3;
    let names: Vec<String> = columns.iter().map(|column| column.name.clone()).collect();
    for name in BTreeSet::from_iter(&names) {
        let same: Vec<usize> = (0..names.len()).filter(|index| names[*index] == *name).collect();
        let mut all: Vec<Fields> = same.iter().map(|index| all_fields(&columns[*index].runs[0])).collect();
        // A running broker's settings are not known, so those of the run's own are no difference from it.
        if all.iter().any(|fields| fields.contains_key("broker")) {
            all.iter_mut().for_each(|fields| fields.retain(|key, _| !key.contains('.')));
        }
        let keys = differing(&all);
        for (index, fields) in same.iter().zip(&all).filter(|_| (1..=MOST_KEYS).contains(&keys.len())) {
            let value =
                |key: &&String| format!("{key}={}", fields.get(*key).map_or("default", String::as_str));
            let parts =
                (same.len() < names.len()).then(|| name.clone()).into_iter().chain(keys.iter().map(value));
            columns[*index].name = parts.collect::<Vec<_>>().join(" ");
        }
    }
    let names: Vec<String> = columns.iter().map(|column| column.name.clone()).collect();
    for (position, column) in (1..).zip(columns) {
        if names.iter().filter(|name| **name == column.name).count() > 1 {
            column.name += &format!(" #{position}");
        }
        column.runs.iter_mut().for_each(|run| run.name.clone_from(&column.name));
    }
}
