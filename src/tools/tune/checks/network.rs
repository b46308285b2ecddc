//! The way from the page cache to the wire: socket buffers, and the pipes that fetches are spliced through.

use super::{Broker, Finding, Host, or_skip};
use crate::io::{MAX_PIPES, PIPE_CAPACITY};
use crate::tools::tune::finding::{Change, size};

/// What is in flight at 10 Gbit/s over a round trip of 13 ms.
const LARGE_BUFFER: u64 = 16 << 20;
/// A fixed buffer below this holds less than a fetch of one partition.
const SMALL_BUFFER: usize = 1 << 20;

pub fn socket_buffers(host: &Host, broker: &Broker) -> Vec<Finding> {
    let settings = broker.settings;
    let follower =
        settings.replication.socket_receive_buffer_bytes.filter(|_| settings.cluster.is_open_to_peers());
    let fixed = [
        ("socket.send.buffer.bytes", settings.socket_send_buffer_bytes),
        ("socket.receive.buffer.bytes", settings.socket_receive_buffer_bytes),
        ("replica.socket.receive.buffer.bytes", follower),
    ];
    let mut findings = Vec::from_iter(tuned_buffers(host));

    // The kernel cuts what a process asks for down to these, and does not say so.
    let caps = [
        ("wmem_max", fixed[0].1),
        ("rmem_max", fixed[1].1.max(follower)),
        ("somaxconn", usize::try_from(settings.socket_listen_backlog).ok()),
    ];
    findings.extend(caps.into_iter().filter_map(|(name, asked)| {
        let (path, asked) = (format!("/proc/sys/net/core/{name}"), asked? as u64);
        let cap = host.number(&path).filter(|cap| *cap < asked)?;
        Some(Finding::unless(
            [Change::new(path, asked)],
            format!("net.core.{name} is {cap}, and the broker's settings ask for {asked}"),
            "the kernel lowers the broker's setting in silence",
        ))
    }));

    let is_small = |(_, bytes): &&(_, Option<usize>)| bytes.is_some_and(|bytes| bytes < SMALL_BUFFER);
    let small: Vec<_> = fixed.iter().filter(is_small).map(|(name, _)| *name).collect();
    if !small.is_empty() {
        findings.push(Finding::warn(
            format!("fixed below {}: {}", size(SMALL_BUFFER as u64), small.join(", ")),
            "a connection carries one buffer for each round trip, and the kernel does not grow a fixed one",
            "set each to -1 in the broker's settings, and give this command the same settings file",
        ));
    }
    or_skip(findings, "/proc/sys/net does not show them")
}

fn tuned_buffers(host: &Host) -> Option<Finding> {
    let (mut largest, mut changes) = (Vec::new(), Vec::new());
    for path in ["/proc/sys/net/ipv4/tcp_wmem", "/proc/sys/net/ipv4/tcp_rmem"] {
        let value = host.value(path)?;
        let (others, most) = value.rsplit_once(' ')?;
        let most = most.parse().ok()?;
        largest.push(size(most));
        if most < LARGE_BUFFER {
            changes.push(Change::new(path, format!("{others} {LARGE_BUFFER}")));
        }
    }
    Some(Finding::unless(
        changes,
        format!("TCP grows them to {} for sending and {} for receiving", largest[0], largest[1]),
        "a fast link to a distant client or replica needs 16 MiB in flight",
    ))
}

pub fn pipes(host: &Host, broker: &Broker) -> Vec<Finding> {
    let (capacity, page) = (PIPE_CAPACITY as u64, rustix::param::page_size() as u64);
    // One shard's worth more, for the user's other pipes.
    let pages = (broker.shards + 1) * MAX_PIPES as u64 * capacity / page;
    let judge = |largest: u64| {
        let mut changes = Vec::new();
        if largest < capacity {
            changes.push(Change::new("/proc/sys/fs/pipe-max-size", capacity));
        }
        let mut total = u64::MAX;
        for path in ["/proc/sys/fs/pipe-user-pages-hard", "/proc/sys/fs/pipe-user-pages-soft"] {
            let Some(limit) = host.number(path).filter(|limit| *limit != 0) else { continue };
            total = total.min(limit.saturating_mul(page));
            if limit < pages {
                changes.push(Change::new(path, pages));
            }
        }
        let needs = format!("spool.cores={} needs {}", broker.shards, size(pages * page));
        let found = format!("{} each and {} for a user; {needs}", size(largest), size(total));
        let reason = "without pipes of 1 MiB, large fetches cost more CPU, and cold ones are copied";
        Finding::unless(changes, found, reason)
    };
    or_skip(host.number("/proc/sys/fs/pipe-max-size").map(judge), "/proc/sys/fs does not show their limits")
}
