//! What a node knows of the machine that it runs on.

use std::io;
use std::path::Path;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CpuSet, sched_getaffinity};

/// The CPUs in this thread's affinity mask.
pub fn allowed_cpus() -> io::Result<Vec<usize>> {
    let mask = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|cpu| mask.is_set(*cpu)).collect())
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The same until the machine restarts, and with it the page cache. Nil if it is unknown.
pub fn boot_id() -> uuid::Uuid {
    let text = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    text.trim().parse().unwrap_or_default()
}

/// How many descriptors the process may have open.
pub fn descriptor_limit() -> usize {
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}

/// The lowest limit on memory of the process's cgroup and of those above it, in version 1 or 2.
pub fn memory_limit() -> Option<usize> {
    let read = |path: &Path| std::fs::read_to_string(path).unwrap_or_default();
    let (groups, mut limits) = (read("/proc/self/cgroup".as_ref()), Vec::new());
    for mount in read("/proc/self/mountinfo".as_ref()).lines() {
        // In a container the root of the mount is often the container's own group.
        let (controller, root, folder) = match mount.split(' ').collect::<Vec<_>>()[..] {
            [_, _, _, root, folder, .., "cgroup2", _, _] => ("", root, folder),
            [_, _, _, root, folder, .., "cgroup", _, _] => ("memory", root, folder),
            _ => continue,
        };
        let own = groups.lines().find_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
            Path::new(group)
                .strip_prefix(root)
                .ok()
                .filter(|_| controllers.split(',').any(|it| it == controller))
        });
        for group in own.unwrap_or("".as_ref()).ancestors() {
            for file in ["memory.max", "memory.high", "memory.limit_in_bytes"] {
                limits.extend(read(&Path::new(folder).join(group).join(file)).trim().parse::<usize>());
            }
        }
    }
    limits.into_iter().min()
}
