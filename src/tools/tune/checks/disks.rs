//! The file systems of the data directories, and the disks under them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::{Broker, Finding, Host, or_skip};
use crate::tools::tune::finding::Change;

/// No real stack of partitions, volumes and arrays is deeper.
const MAX_LAYERS: usize = 8;

struct Mount {
    point: PathBuf,
    /// As `major:minor`.
    device: String,
    kind: String,
    source: String,
    /// Those of the mount and of the file system.
    options: Vec<String>,
}

fn parse_mount(line: &str) -> Option<Mount> {
    let (left, right) = line.split_once(" - ")?;
    let (left, right): (Vec<_>, Vec<_>) = (left.split(' ').collect(), right.split(' ').collect());
    let ([_, _, device, _, point, own, ..], [kind, source, shared, ..]) = (&left[..], &right[..]) else {
        return None;
    };
    let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
    Some(Mount {
        point: escapes.iter().fold(point.to_string(), |text, (code, plain)| text.replace(code, plain)).into(),
        device: device.to_string(),
        kind: kind.to_string(),
        source: source.to_string(),
        options: own.split(',').chain(shared.split(',')).map(str::to_owned).collect(),
    })
}

/// Each data directory with its mount. One that does not exist yet has the mount that it would be made on.
fn mounts(host: &Host, broker: &Broker) -> Vec<(PathBuf, Mount)> {
    let table = host.text("/proc/self/mountinfo").unwrap_or_default();
    let find = |dir: &PathBuf| {
        let dir = std::path::absolute(dir).ok()?;
        let real = dir
            .ancestors()
            .find_map(|above| Some(host.resolve(above)?.join(dir.strip_prefix(above).ok()?)))?;
        // Of several mounts at one path, the last hides the others.
        let above = table.lines().filter_map(parse_mount).filter(|mount| real.starts_with(&mount.point));
        Some((dir, above.max_by_key(|mount| mount.point.as_os_str().len())?))
    };
    broker.settings.log_dirs.iter().filter_map(find).collect()
}

pub fn file_system(host: &Host, broker: &Broker) -> Vec<Finding> {
    let findings = mounts(host, broker).into_iter().flat_map(|(dir, mount)| {
        let found = format!("{} is on {} at {}", dir.display(), mount.kind, mount.point.display());
        let mut findings = Vec::from_iter(judge_kind(&found, &mount.kind));
        findings.extend(judge_options(&found, &mount));
        if findings.is_empty() { vec![Finding::ok(found)] } else { findings }
    });
    or_skip(findings, "/proc/self/mountinfo does not show the data directories' mounts")
}

fn judge_kind(found: &str, kind: &str) -> Option<Finding> {
    let reason = match kind.split('.').next().unwrap_or(kind) {
        "xfs" | "ext4" => return None,
        "tmpfs" | "ramfs" => "it is memory, so every record is gone after a reboot",
        "overlay" => "a container's own layer is deleted with the container",
        "nfs" | "nfs4" | "cifs" | "smb3" | "ceph" | "9p" | "virtiofs" | "fuse" | "fuseblk" => {
            "spool relies on the locks, syncs and page cache of a local file system"
        }
        "btrfs" | "zfs" | "bcachefs" => {
            "copy-on-write fragments files that grow by small appends, and makes syncs slow"
        }
        _ => "spool is made for XFS and ext4",
    };
    Some(Finding::warn(found, reason, "set log.dirs to a local disk or volume with XFS or ext4"))
}

fn judge_options(found: &str, mount: &Mount) -> Vec<Finding> {
    let has = |option: &str| mount.options.iter().any(|own| own == option);
    let mut findings = Vec::new();
    if has("ro") {
        let remedy = "mount it for writing, or set log.dirs";
        findings.push(Finding::fail(format!("{found}, read-only"), "spool cannot write there", remedy));
    }
    for (option, reason) in [
        ("nobarrier", "a sync does not empty the disk's cache, so a power cut can take synced records"),
        ("barrier=0", "a sync does not empty the disk's cache, so a power cut can take synced records"),
        ("sync", "every append waits for the disk; spool syncs what it has to, for less"),
        ("data=journal", "every record is written twice"),
    ] {
        if has(option) {
            let remedy =
                format!("take {option} out of the mount's options in /etc/fstab, and mount it again");
            findings.push(Finding::warn(format!("{found}, with {option}"), reason, remedy));
        }
    }
    if !has("noatime") && !has("relatime") {
        findings.push(Finding::warn(
            format!("{found}, with strictatime"),
            "every fetch writes the file's access time",
            format!("mount -o remount,noatime {}, and add noatime in /etc/fstab", mount.point.display()),
        ));
    }
    findings
}

/// Adds the whole disks that a block device's folder in /sys stands on.
fn find_disks(host: &Host, device: &Path, layers: usize, disks: &mut BTreeSet<PathBuf>) {
    let Some(mut device) = host.resolve(device).filter(|_| layers > 0) else { return };
    if host.text(device.join("partition")).is_some() {
        device.pop();
    }
    let parts = host.list(device.join("slaves"));
    parts.iter().for_each(|part| find_disks(host, &device.join("slaves").join(part), layers - 1, disks));
    if parts.is_empty() {
        disks.insert(device);
    }
}

pub fn io_scheduler(host: &Host, broker: &Broker) -> Vec<Finding> {
    let mut disks = BTreeSet::new();
    for (_, mount) in mounts(host, broker) {
        // Btrfs has a made-up device number, and names its device only as the source.
        let by_name = || {
            Some(Path::new("/sys/class/block").join(host.resolve(&mount.source)?.strip_prefix("/dev").ok()?))
        };
        if let Some(device) = host.resolve(format!("/sys/dev/block/{}", mount.device)).or_else(by_name) {
            find_disks(host, &device, MAX_LAYERS, &mut disks);
        }
    }
    let judge = |disk: &PathBuf| {
        let (name, path) = (disk.file_name()?.display(), disk.join("queue/scheduler"));
        let (now, spins) = (host.value(&path)?, host.number(disk.join("queue/rotational")) == Some(1));
        // Virtual disks report themselves as rotational, so `none` is accepted for any disk.
        let (fitting, reason): (&[&str], _) = match spins {
            true => (&["mq-deadline", "none"], "it holds requests back for fairness, which delays syncs"),
            false => (
                &["none"],
                "a disk without seeks gains nothing from reordering, which costs CPU and delays syncs",
            ),
        };
        let better =
            fitting.iter().find(|choice| host.offers(&path, choice)).filter(|_| !fitting.contains(&&*now));
        let found = format!("{name} ({}) has {now}", if spins { "rotational" } else { "solid-state" });
        Some(Finding::unless(better.map(|choice| Change::new(path.to_string_lossy(), choice)), found, reason))
    };
    or_skip(disks.iter().filter_map(judge), "/sys shows no disk with a scheduler under the data directories")
}
