//! The checks. Each reads the host, and says what it found, why that matters and what fixes it.

mod cpus;
mod disks;
mod memory;
mod network;
mod process;

use super::broker::Broker;
use super::finding::Finding;
use super::host::Host;

/// A check, which returns one finding or more.
pub type Check = fn(&Host, &Broker) -> Vec<Finding>;

pub const ALL: [(&str, Check); 12] = [
    ("io_uring", process::io_uring),
    ("memlock", process::memlock),
    ("descriptors", process::descriptors),
    ("socket-buffers", network::socket_buffers),
    ("pipes", network::pipes),
    ("dirty-pages", memory::dirty_pages),
    ("swap", memory::swap),
    ("huge-pages", memory::huge_pages),
    ("file-system", disks::file_system),
    ("io-scheduler", disks::io_scheduler),
    ("cpu-governor", cpus::governor),
    ("irq-affinity", cpus::irq_affinity),
];

/// The findings that could be made, or else one that says what is `missing`.
fn or_skip(findings: impl IntoIterator<Item = Finding>, missing: &str) -> Vec<Finding> {
    let findings: Vec<_> = findings.into_iter().collect();
    if findings.is_empty() { vec![Finding::skip(missing)] } else { findings }
}
