//! What the broker's process is allowed: io_uring, locked memory and descriptors.

use super::{Broker, Finding, Host, or_skip};
use crate::io::host::{memlock_needed, try_ring};
use crate::tools::tune::finding::size;

/// Segments get a quarter of the limit and connections 3/8, so this leaves 25,000 and 37,500.
const ENOUGH_DESCRIPTORS: u64 = 100_000;

pub fn io_uring(host: &Host, broker: &Broker) -> Vec<Finding> {
    const NEED: &str = "spool does its file I/O through io_uring, and does not start without it";
    // That is a decision about security, so `apply` leaves it to the operator.
    const ALLOW: &str = "sysctl -w kernel.io_uring_disabled=0; or set it to 1, and kernel.io_uring_group to the id \
                         of the broker's group";
    let release = host.value("/proc/sys/kernel/osrelease").unwrap_or_default();
    let version: Vec<u32> =
        release.split(|c: char| !c.is_ascii_digit()).take(2).map_while(|n| n.parse().ok()).collect();
    let disabled = host.number("/proc/sys/kernel/io_uring_disabled");
    let group = host.number("/proc/sys/kernel/io_uring_group");
    let probe = (host.is_own() && !broker.is_running).then(try_ring).and_then(Result::err);
    vec![match (disabled, group, probe) {
        _ if version.len() == 2 && version[..] < [5, 15][..] => Finding::fail(
            format!("Linux {release}"),
            "spool needs the io_uring of Linux 5.15 or later",
            "install a newer kernel",
        ),
        (Some(2), ..) => Finding::fail("kernel.io_uring_disabled is 2", NEED, ALLOW),
        (Some(1), _, Some(error)) => {
            Finding::fail(format!("kernel.io_uring_disabled is 1, and this user gets: {error}"), NEED, ALLOW)
        }
        (_, _, Some(error)) => Finding::fail(
            format!("this process cannot use a ring: {error}"),
            NEED,
            match error.kind() {
                std::io::ErrorKind::OutOfMemory => "raise the memlock limit",
                _ => {
                    "in a container, use tuning/seccomp.json; under systemd, allow @aio in SystemCallFilter=; \
                      otherwise, use a kernel that was built with CONFIG_IO_URING"
                }
            },
        ),
        (Some(1), None, _) => {
            Finding::warn("kernel.io_uring_disabled is 1, so only root may use it", NEED, ALLOW)
        }
        (Some(1), Some(group), _) => Finding::ok(format!("allowed for group {group}, on Linux {release}")),
        _ if version.len() < 2 => Finding::skip("/proc/sys/kernel/osrelease names no version"),
        _ => Finding::ok(format!("allowed, on Linux {release}")),
    }]
}

pub fn memlock(host: &Host, broker: &Broker) -> Vec<Finding> {
    const REMEDY: &str = "LimitMEMLOCK=infinity in a systemd unit, --ulimit memlock=-1 in Docker, or a memlock line \
                          in /etc/security/limits.conf";
    let judge = |limit| {
        let needed = memlock_needed(broker.shards);
        let (owner, shards) = (broker.owner(), broker.shards);
        let found = format!("{} for {owner}; spool.cores={shards} needs {}", size(limit), size(needed));
        if limit < memlock_needed(1) {
            Finding::fail(found, "rings are locked memory, and spool does not start with less", REMEDY)
        } else if limit < needed {
            Finding::warn(found, "most kernels count rings against the limit, unless root makes them", REMEDY)
        } else {
            Finding::ok(found)
        }
    };
    or_skip(broker.limit(host, "Max locked memory").map(judge), "/proc does not show the limit")
}

pub fn descriptors(host: &Host, broker: &Broker) -> Vec<Finding> {
    let judge = |limit: u64| {
        let found = format!("{limit} for {}", broker.owner());
        if limit >= ENOUGH_DESCRIPTORS {
            return Finding::ok(found);
        }
        Finding::warn(
            found,
            format!(
                "spool refuses connections beyond {}, and keeps closing and opening segments beyond {} of their files",
                limit * 3 / 8,
                limit / 2
            ),
            format!(
                "{ENOUGH_DESCRIPTORS} or more: LimitNOFILE= in a systemd unit, --ulimit nofile= in Docker, or a nofile \
                 line in /etc/security/limits.conf"
            ),
        )
    };
    or_skip(broker.limit(host, "Max open files").map(judge), "/proc does not show the limit")
}
