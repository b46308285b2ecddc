//! What a check found, and how that is shown.

use std::fmt::Write;

use serde::Serialize;

use crate::tools::console::printable;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// The host does not have the thing, or hides it.
    Skip,
    Warn,
    /// A broker would not start.
    Fail,
}

#[derive(Serialize)]
pub struct Finding {
    pub status: Status,
    pub found: String,
    pub reason: Option<String>,
    pub remedy: Option<String>,
    /// What `apply` does about it.
    pub changes: Vec<Change>,
}

#[derive(Serialize)]
pub struct Change {
    pub path: String,
    pub value: String,
}

impl Change {
    pub fn new(path: impl Into<String>, value: impl ToString) -> Self {
        Self { path: path.into(), value: value.to_string() }
    }

    fn command(&self) -> String {
        let value = if self.value.contains(' ') { format!("'{}'", self.value) } else { self.value.clone() };
        match self.path.strip_prefix("/proc/sys/") {
            Some(name) => format!("sysctl -w {}={value}", name.replace('/', ".")),
            None => format!("echo {value} > {}", self.path),
        }
    }
}

impl Finding {
    pub fn ok(found: impl Into<String>) -> Self {
        Self { status: Status::Ok, found: found.into(), reason: None, remedy: None, changes: Vec::new() }
    }

    pub fn skip(found: impl Into<String>) -> Self {
        Self { status: Status::Skip, ..Self::ok(found) }
    }

    pub fn warn(found: impl Into<String>, reason: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            status: Status::Warn,
            reason: Some(reason.into()),
            remedy: Some(remedy.into()),
            ..Self::ok(found)
        }
    }

    pub fn fail(found: impl Into<String>, reason: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { status: Status::Fail, ..Self::warn(found, reason, remedy) }
    }

    /// A warning that `apply` fixes with `changes`, or no warning if there are none.
    pub fn unless(changes: impl IntoIterator<Item = Change>, found: impl Into<String>, reason: &str) -> Self {
        let changes: Vec<_> = changes.into_iter().collect();
        let commands: Vec<_> = changes.iter().take(2).map(Change::command).collect();
        let remedy = match changes.len() {
            0 => return Self::ok(found),
            1 | 2 => format!("spool tune apply, or {}", commands.join("; ")),
            count => format!("spool tune apply, or {} and {} more like it", commands[0], count - 1),
        };
        Self { changes, ..Self::warn(found, reason, remedy) }
    }
}

pub fn json(findings: &[(&str, Finding)]) -> impl Serialize {
    #[derive(Serialize)]
    struct Named<'a> {
        check: &'a str,
        #[serde(flatten)]
        finding: &'a Finding,
    }
    findings.iter().map(|(check, finding)| Named { check, finding }).collect::<Vec<_>>()
}

pub fn text(findings: &[(&str, Finding)]) -> String {
    const LABELS: [(Status, &str); 4] =
        [(Status::Ok, "ok"), (Status::Warn, "warn"), (Status::Fail, "FAIL"), (Status::Skip, "skip")];
    let mut text = String::new();
    for (name, finding) in findings {
        let label =
            LABELS.iter().find(|(status, _)| *status == finding.status).map_or("", |(_, label)| label);
        let _ = writeln!(text, "{label:<5} {name:<15} {}", printable(&finding.found));
        for (title, line) in [("reason:", &finding.reason), ("remedy:", &finding.remedy)] {
            if let Some(line) = line {
                let _ = writeln!(text, "{title:>21} {}", printable(line));
            }
        }
    }
    let [ok, warn, fail, skip] =
        LABELS.map(|(status, _)| findings.iter().filter(|(_, f)| f.status == status).count());
    text + &format!("\n{ok} ok, {warn} with a warning, {fail} failed, {skip} skipped\n")
}

/// Bytes in the kernel's units, which are powers of two.
pub fn size(bytes: u64) -> String {
    match [(30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter().find(|(shift, _)| bytes >> shift > 0) {
        _ if bytes == u64::MAX => "unlimited".to_owned(),
        Some((shift, unit)) => {
            format!("{} {unit}", (bytes as f64 / (1u64 << shift) as f64 * 10.0).round() / 10.0)
        }
        None => format!("{bytes} bytes"),
    }
}
