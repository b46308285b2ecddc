//! The condition of each data directory.

use std::fmt::Write;

use super::{Counter, describe};

/// Written by the thread that keeps the directory.
#[derive(Default)]
pub struct DirectoryMetrics {
    pub path: String,
    pub is_offline: Counter,
    pub is_full: Counter,
}

pub(super) fn render(directories: &[DirectoryMetrics], out: &mut String) {
    let mut family = |name, help, read: fn(&DirectoryMetrics) -> u64| {
        describe(out, name, help);
        for directory in directories {
            let path = directory.path.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            let _ = writeln!(out, "{name}{{directory=\"{path}\"}} {}", read(directory));
        }
    };
    family("spool_log_directory_offline", "1 if the data directory has failed.", |d| d.is_offline.get());
    family("spool_log_directory_full", "1 while the data directory has no room.", |d| d.is_full.get());
}
