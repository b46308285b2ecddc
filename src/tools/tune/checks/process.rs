//! What the broker's process is allowed: io_uring, locked memory and descriptors.

use super::{Broker, Finding, Host, or_skip};
use crate::config::IoChoice;
use crate::io::{Backend, LOCKED_PER_SHARD, RAISE_MEMLOCK};
use crate::tools::tune::finding::size;

/// Segments get a quarter of the limit and connections 3/8, so this leaves 25,000 and 37,500.
const ENOUGH_DESCRIPTORS: u64 = 100_000;
const SLOWER: &str = "without io_uring, spool does its file I/O on threads, which costs more CPU";

/// Allowing io_uring is a decision about security, so `apply` leaves it to the operator.
pub fn io_uring(host: &Host, broker: &Broker) -> Vec<Finding> {
    const ALLOW: &str = "sysctl -w kernel.io_uring_disabled=0; or set it to 1, and kernel.io_uring_group to the id \
                         of the broker's group";
    let release = host.value("/proc/sys/kernel/osrelease").unwrap_or_default();
    let disabled = host.number("/proc/sys/kernel/io_uring_disabled");
    let group = host.number("/proc/sys/kernel/io_uring_group");
    let probe =
        || if host.is_own() && !broker.is_running { Backend::refusal(broker.shards as usize) } else { None };
    vec![match (kernel_version(host), disabled, group) {
        (Some(version), ..) if version < (5, 15) => Finding::fail(
            format!("Linux {release}"),
            "spool needs Linux 5.15 or later",
            "install a newer kernel",
        ),
        _ if broker.settings.io == IoChoice::Threads => Finding::ok("not used, since spool.io is threads"),
        (_, Some(2), _) => refused(broker, "kernel.io_uring_disabled is 2".into(), ALLOW),
        (version, ..) => match (probe(), disabled, group) {
            (Some((error, remedy)), ..) => {
                refused(broker, format!("this process is refused: {error}"), remedy)
            }
            (_, Some(1), None) => {
                Finding::warn("kernel.io_uring_disabled is 1, so only root may use it", SLOWER, ALLOW)
            }
            (_, Some(1), Some(group)) => {
                Finding::ok(format!("allowed for group {group}, on Linux {release}"))
            }
            _ if version.is_none() => Finding::skip("/proc/sys/kernel/osrelease names no version"),
            _ => Finding::ok(format!("allowed, on Linux {release}")),
        },
    }]
}

fn refused(broker: &Broker, found: String, remedy: &str) -> Finding {
    match broker.settings.io {
        IoChoice::Uring => {
            Finding::fail(found, "with spool.io=uring, spool does not start without it", remedy)
        }
        _ => Finding::warn(found, SLOWER, remedy),
    }
}

fn kernel_version(host: &Host) -> Option<(u32, u32)> {
    let release = host.value("/proc/sys/kernel/osrelease")?;
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().ok());
    Some((numbers.next()??, numbers.next()??))
}

pub fn memlock(host: &Host, broker: &Broker) -> Vec<Finding> {
    let charges_rings = kernel_version(host).is_none_or(|version| ((6, 14)..=(7, 2)).contains(&version));
    let needed = broker.shards * LOCKED_PER_SHARD;
    let judge = |limit| {
        let found = format!("{} for {}", size(limit), broker.owner());
        if limit >= needed || !charges_rings || broker.settings.io == IoChoice::Threads {
            return Finding::ok(found);
        }
        let found = format!("{found}; io_uring needs {} with spool.cores={}", size(needed), broker.shards);
        Finding::warn(found, "this kernel refuses an ordinary user io_uring beyond the limit", RAISE_MEMLOCK)
    };
    or_skip(broker.limit(host, "Max locked memory").map(judge), "/proc does not show the limit")
}

pub fn descriptors(host: &Host, broker: &Broker) -> Vec<Finding> {
    let judge = |limit: u64| {
        let found = format!("{limit} for {}", broker.owner());
        if limit >= ENOUGH_DESCRIPTORS {
            return Finding::ok(found);
        }
        let (connections, files) = (limit * 3 / 8, limit / 2);
        let reason = format!(
            "spool refuses connections beyond {connections}, and keeps closing and opening segments beyond {files} of \
             their files"
        );
        let means = "LimitNOFILE= in a systemd unit, --ulimit nofile= in Docker, or a nofile line in \
                     /etc/security/limits.conf";
        Finding::warn(found, reason, format!("{ENOUGH_DESCRIPTORS} or more: {means}"))
    };
    or_skip(broker.limit(host, "Max open files").map(judge), "/proc does not show the limit")
}
