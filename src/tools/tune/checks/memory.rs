//! The page cache, which holds every record, and what competes with it.

use super::{Broker, Finding, Host, or_skip};
use crate::tools::tune::finding::{Change, size};

/// A disk writes this in about a second or less, so no sync waits longer behind it.
const BACKGROUND_BYTES: u64 = 256 << 20;
/// The kernel's defaults, which some hosts have moved the wrong way.
const DIRTY_PERCENT: u64 = 20;
const EXPIRE_CENTISECONDS: u64 = 3000;

fn meminfo(host: &Host, label: &str) -> Option<u64> {
    match host.field("/proc/meminfo", label)?.split_once(' ') {
        Some((kibibytes, _)) => kibibytes.parse::<u64>().ok()?.checked_mul(1024),
        None => host.field("/proc/meminfo", label)?.parse().ok(),
    }
}

pub fn dirty_pages(host: &Host, _: &Broker) -> Vec<Finding> {
    let path = |name: &str| format!("/proc/sys/vm/dirty_{name}");
    let memory = meminfo(host, "MemTotal:");
    let threshold = |prefix: &str| match host.number(path(&format!("{prefix}bytes")))? {
        0 => (memory? / 100).checked_mul(host.number(path(&format!("{prefix}ratio")))?),
        bytes => Some(bytes),
    };
    let background = threshold("background_").map(|bytes| {
        Finding::unless(
            (bytes > BACKGROUND_BYTES).then(|| Change::new(path("background_bytes"), BACKGROUND_BYTES)),
            format!("writeback starts at {}", size(bytes)),
            "the disk then gets it all in one burst, and syncs and cold reads wait behind that",
        )
    });
    let limit = threshold("").zip(memory).map(|(bytes, memory)| {
        let is_low = bytes < (memory / 100 * DIRTY_PERCENT).min(8 * BACKGROUND_BYTES);
        Finding::unless(
            is_low.then(|| Change::new(path("ratio"), DIRTY_PERCENT)),
            format!("writers are stopped at {}", size(bytes)),
            "appends are slowed from half of that on, so a short burst already holds producers up",
        )
    });
    let age = host.number(path("expire_centisecs")).map(|age| {
        Finding::unless(
            (age > EXPIRE_CENTISECONDS).then(|| Change::new(path("expire_centisecs"), EXPIRE_CENTISECONDS)),
            format!("a page stays unwritten for up to {} s", age / 100),
            "a power cut takes that much from a quiet partition with spool.sync=background",
        )
    });
    or_skip([background, limit, age].into_iter().flatten(), "/proc/sys/vm does not show the limits")
}

pub fn swap(host: &Host, _: &Broker) -> Vec<Finding> {
    const PATH: &str = "/proc/sys/vm/swappiness";
    let judge = |(bytes, swappiness)| match bytes {
        0 => Finding::ok("there is none"),
        _ => Finding::unless(
            (swappiness > 10).then(|| Change::new(PATH, 1)),
            format!("{}, and vm.swappiness is {swappiness}", size(bytes)),
            "records fill the page cache, which pushes the broker out; a shard then waits for the disk",
        ),
    };
    or_skip(meminfo(host, "SwapTotal:").zip(host.number(PATH)).map(judge), "/proc does not show it")
}

pub fn huge_pages(host: &Host, _: &Broker) -> Vec<Finding> {
    let [enabled, defrag] =
        ["enabled", "defrag"].map(|name| format!("/sys/kernel/mm/transparent_hugepage/{name}"));
    let transparent = host.value(&enabled).map(|mode| {
        let effort = host.value(&defrag).filter(|_| mode != "never");
        let changes = [(enabled, Some(mode.as_str())), (defrag, effort.as_deref())]
            .into_iter()
            .filter(|(_, value)| *value == Some("always"))
            .map(|(path, _)| Change::new(path, "madvise"));
        let detail = effort.as_ref().map(|effort| format!(", defrag: {effort}")).unwrap_or_default();
        Finding::unless(
            changes,
            format!("transparent: {mode}{detail}"),
            "with memory full of page cache, the kernel must compact it to find a huge page, which stalls shards",
        )
    });
    let idle = || {
        let pages =
            meminfo(host, "HugePages_Free:")?.saturating_sub(meminfo(host, "HugePages_Rsvd:").unwrap_or(0));
        pages.checked_mul(meminfo(host, "Hugepagesize:")?).filter(|bytes| *bytes > 0)
    };
    let reserved = idle().map(|bytes| {
        Finding::warn(
            format!("{} are set aside and unused", size(bytes)),
            "spool uses none, and the page cache cannot have that memory",
            "lower vm.nr_hugepages, unless another program is going to need them",
        )
    });
    or_skip(transparent.into_iter().chain(reserved), "the kernel has none, or /sys does not show them")
}
