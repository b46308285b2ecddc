//! Prints the reference tables of `docs/settings.md`, and checks that the page has them.

use std::fmt::Write;

use super::group_table::{GROUP_TABLE, GroupSetting};
use super::ignored::FAMILIES;
use super::table::{Scope, Setting, TABLE};

const MARKER: &str =
    "<!-- The rest is generated from src/config: UPDATE_DOCS=1 cargo test --lib config -->\n";

fn code(text: Option<&str>) -> String {
    text.filter(|text| !text.is_empty()).map(|text| format!("`{text}`")).unwrap_or_default()
}

fn default(setting: &Setting) -> String {
    match setting.default {
        // What these are when unset depends on the cluster, and the meaning says how.
        _ if ["default.replication.factor", "min.insync.replicas"].contains(&setting.name) => String::new(),
        Some("9223372036854775807") => "2^63 - 1".to_owned(),
        other => code(other),
    }
}

fn section(page: &mut String, title: &str, columns: &[&str], rows: impl Iterator<Item = Vec<String>>) {
    writeln!(page, "\n## {title}\n\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len())).unwrap();
    for row in rows {
        writeln!(page, "| {} |", row.join(" | ")).unwrap();
    }
}

fn tables() -> String {
    let details = |setting: &Setting| {
        // The others without effect have tables of their own.
        let is_marked = !setting.honoured && setting.scope == Scope::Broker;
        let meaning =
            if is_marked { format!("No effect: {}.", setting.meaning) } else { setting.meaning.to_owned() };
        [setting.kind.to_string(), default(setting), meaning]
    };
    let broker_row = |setting: &Setting| [&[code(setting.broker_name())][..], &details(setting)].concat();
    let topic_row = |setting: &Setting| [vec![code(setting.topic_name())], broker_row(setting)].concat();
    let broker = |own: bool| {
        TABLE.iter().filter(move |setting| {
            setting.scope == Scope::Broker && setting.name.starts_with("spool.") == own
        })
    };
    let topic = |honoured: bool| {
        TABLE.iter().filter(move |setting| setting.scope != Scope::Broker && setting.honoured == honoured)
    };
    let group = |honoured: bool| GROUP_TABLE.iter().filter(move |row| row.setting.honoured == honoured);
    let group_row = |row: &GroupSetting| {
        [&[code(Some(row.setting.name)), code(row.inherits)][..], &details(&row.setting)].concat()
    };
    let families = FAMILIES.iter().map(|family| {
        let names: Vec<_> = family.patterns().map(|name| code(Some(name))).collect();
        vec![names.join(", "), family.reason.to_owned()]
    });

    let mut page = String::new();
    let columns = ["Setting", "Values", "Default", "Meaning"];
    section(&mut page, "spool's own settings", &columns, broker(true).map(broker_row));
    section(&mut page, "Broker settings", &columns, broker(false).map(broker_row));
    let columns = ["On a topic", "On the broker", "Values", "Default", "Meaning"];
    section(&mut page, "Topic settings", &columns, topic(true).map(topic_row));
    let columns = ["On a topic", "On the broker", "Values", "Default", "Why"];
    section(&mut page, "Topic settings that have no effect", &columns, topic(false).map(topic_row));
    let columns = ["On a group", "On the broker", "Values", "Default", "Meaning"];
    section(&mut page, "Group settings", &columns, group(true).map(group_row));
    let columns = ["On a group", "On the broker", "Values", "Default", "Why"];
    section(&mut page, "Group settings that have no effect", &columns, group(false).map(group_row));
    section(&mut page, "Broker settings that are ignored", &["Settings", "Why"], families);
    page
}

#[test]
fn the_page_matches_the_table() {
    let page = include_str!("../../docs/settings.md");
    let (prose, _) = page.split_once(MARKER).expect("docs/settings.md has lost its marker");
    let fresh = format!("{prose}{MARKER}{}", tables());
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/settings.md"), fresh).unwrap();
    } else {
        assert!(page == fresh, "docs/settings.md is stale; run UPDATE_DOCS=1 cargo test --lib config");
    }
}
