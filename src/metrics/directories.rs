//! The condition of each data directory.

use super::{Counter, Exposition};

/// Written by the directory's monitor thread.
#[derive(Default)]
pub struct DirectoryMetrics {
    pub path: String,
    pub is_offline: Counter,
    pub is_full: Counter,
}

pub(super) fn render(directories: &[DirectoryMetrics], out: &mut Exposition) {
    let mut family = |name, help, read: fn(&DirectoryMetrics) -> u64| {
        out.family(name, help);
        for directory in directories {
            out.sample(&[("directory", &directory.path)], read(directory));
        }
    };
    family("spool_log_directory_offline", "1 if the data directory has failed.", |d| d.is_offline.get());
    family("spool_log_directory_full", "1 while the data directory has no room.", |d| d.is_full.get());
}
