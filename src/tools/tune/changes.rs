//! `apply` and `revert`. Either may be cut short at any point, and run again.

use std::io::{self, BufRead, Read};

use super::ApplyOptions;
use super::finding::{Change, Finding, Status};
use super::host::Host;
use super::record::{Record, Saved};
use crate::tools::console::{Error, Result, fail, print, table, warn};

/// Setting either sysctl of a pair makes the other 0, and setting that 0 does not bring the first back.
const PAIRS: [[&str; 2]; 2] = [
    ["/proc/sys/vm/dirty_bytes", "/proc/sys/vm/dirty_ratio"],
    ["/proc/sys/vm/dirty_background_bytes", "/proc/sys/vm/dirty_background_ratio"],
];

fn paired_sysctl(path: &str) -> Option<&'static str> {
    PAIRS.iter().find(|pair| pair.contains(&path))?.iter().copied().find(|other| *other != path)
}

/// Prints, and fails if the pipe is closed, since nothing has been changed yet.
fn show(text: String) -> Result {
    print(text).map_err(|error| Error::Failed(format!("{error}; nothing was changed")))
}

fn confirm(question: &str) -> Result {
    show(format!("{question} [y/N] "))?;
    let mut answer = String::new();
    let why = match io::stdin().lock().take(1024).read_line(&mut answer) {
        Ok(_) if ["y", "yes"].contains(&&*answer.trim().to_lowercase()) => return Ok(()),
        Ok(1..) => "",
        _ => ": there was no answer; add --yes to do without the question",
    };
    if !answer.ends_with('\n') {
        show("\n".into())?;
    }
    fail!("nothing was changed{why}")
}

pub fn apply(host: &Host, findings: &[(&str, Finding)], options: &ApplyOptions) -> Result {
    let is_left = |one: &Finding| matches!(one.status, Status::Warn | Status::Fail) && one.changes.is_empty();
    let mut by_hand = Vec::from_iter(findings.iter().filter(|(_, one)| is_left(one)).map(|(name, _)| *name));
    by_hand.dedup();
    let by_hand = match by_hand.join(", ") {
        names if names.is_empty() => names,
        names => format!("Left for you, with the remedies that `spool tune check` gives: {names}.\n"),
    };
    let changes: Vec<_> = findings
        .iter()
        .flat_map(|(name, finding)| finding.changes.iter().map(move |change| (name, change)))
        .collect();
    if changes.is_empty() {
        return print(format!("There is nothing to change.\n{by_hand}"));
    }
    let rows = changes.iter().map(|(name, Change { path, value })| {
        [name.to_string(), path.clone(), host.value(path).unwrap_or_default(), value.clone()]
    });
    let plan = format!("{}\n{by_hand}", table(["CHECK", "FILE", "NOW", "NEW"], rows));
    if options.dry_run {
        return print(plan + "Nothing was changed.\n");
    }
    show(plan)?;
    if !options.yes {
        confirm("Make these changes?")?;
    }

    let mut record = Record::open(host)?;
    for (_, Change { path, value }) in &changes {
        for (path, new) in
            [(&**path, &**value)].into_iter().chain(paired_sysctl(path).map(|other| (other, "0")))
        {
            let unreadable = || Error::Failed(format!("cannot read {path}; nothing was changed"));
            record.note(path, host.value(path).ok_or_else(unreadable)?, new);
        }
    }
    record.store().or_else(|error| fail!("{error}; run this as root; nothing was changed"))?;
    let made = changes.iter().filter(|(_, change)| set(host, &change.path, &change.value)).count();
    let shown = print(format!(
        "Changed {made} of {}, until the next reboot. The old values are in {}, for `spool tune revert`.\n",
        changes.len(),
        record.path.display()
    ));
    match changes.len() - made {
        0 => shown,
        failed => fail!(
            "{failed} could not be changed; run this as root and outside any container, or leave checks out with --skip"
        ),
    }
}

fn set(host: &Host, path: &str, value: &str) -> bool {
    host.set(path, value).inspect_err(|error| warn(&format!("cannot set {path} to {value}: {error}"))).is_ok()
}

pub fn revert(host: &Host, yes: bool) -> Result {
    if Record::path_on(host).try_exists().is_ok_and(|exists| !exists) {
        return print("There is nothing to revert.\n");
    }
    let mut record = Record::open(host)?;
    if record.was_stale {
        record.store()?;
        return print("There is nothing to revert: the host has restarted, which undid the changes.\n");
    }
    // Restoring the one of a pair that was in force restores the other too.
    record.saved.sort_by_key(|saved| saved.old == "0");
    let (mut rows, mut has_drifted) = (Vec::new(), false);
    for Saved { path, old, new } in &record.saved {
        match host.value(path) {
            Some(now) if now == *old => {}
            Some(now) => {
                has_drifted |= now != *new;
                let note = if now == *new { "" } else { "changed since" };
                rows.push([path.clone(), now, old.clone(), note.to_owned()]);
            }
            None if host.resolve(path).is_none() => warn(&format!("{path} is gone, and is left out")),
            None => rows.push([path.clone(), String::new(), old.clone(), "unreadable".to_owned()]),
        }
    }
    if !rows.is_empty() {
        show(table(["FILE", "NOW", "OLD", "NOTE"], rows) + "\n")?;
    }
    if has_drifted && !yes {
        confirm("Something else has changed some of these. Restore them all?")?;
    }
    record.saved.retain(|Saved { path, old, .. }| {
        host.resolve(path).is_some() && host.value(path).as_ref() != Some(old) && !set(host, path, old)
    });
    match record.saved.len() {
        0 => record.store().and_then(|()| print("The old values are back.\n")),
        left => {
            // If this fails, the record that is on disk still serves the next attempt.
            let _ = record.store();
            fail!("{left} could not be restored, and stay on record; run this again as root")
        }
    }
}
