//! Whether a directory is on the file system that `/etc/fstab` means it to be on. Every call blocks.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};

use crate::io::fs;

/// The most symbolic links, or bind mounts, that one path is followed through.
const MAX_HOPS: usize = 40;

/// A line of `/etc/fstab`.
struct Planned {
    point: PathBuf,
    /// The directory that a bind mount shows.
    bound: Option<PathBuf>,
    /// It shows a part of a file system, which may be the very directory that it covers.
    is_partial: bool,
}

/// A line of `/proc/self/mountinfo`.
struct Mounted {
    point: PathBuf,
    device: Vec<u8>,
    /// The directory of the device's file system that it shows.
    root: PathBuf,
}

pub(super) struct Mounts {
    planned: Vec<Planned>,
    mounted: Vec<Mounted>,
}

impl Mounts {
    /// Without either table, as in many containers, no mount counts as absent.
    pub fn read() -> Self {
        match (fs::read("/etc/fstab"), fs::read("/proc/self/mountinfo")) {
            (Ok(fstab), Ok(mountinfo)) => Self::parse(&fstab, &mountinfo),
            _ => Self::parse(b"", b""),
        }
    }

    fn parse(fstab: &[u8], mountinfo: &[u8]) -> Self {
        Self {
            planned: rows(fstab).filter_map(|fields| parse_planned(&fields)).collect(),
            mounted: rows(mountinfo).filter_map(|fields| parse_mounted(&fields)).collect(),
        }
    }

    /// The mount point that should hold `path`, which need not exist, if nothing is mounted there.
    pub fn absent_under(&self, path: &Path) -> Option<PathBuf> {
        let mut path = std::path::absolute(path).ok()?;
        for _ in 0..MAX_HOPS {
            path = resolve(&path);
            let points = self.planned.iter().map(|planned| (self.real_point(planned), planned));
            let (point, planned) =
                points.filter(|(point, _)| path.starts_with(point)).max_by_key(|(point, _)| depth(point))?;
            let mut below = path.ancestors().take_while(|above| *above != point);
            if below.any(|above| self.has_own_mount(above)) || point == Path::new("/") {
                return None;
            }
            let is_mounted =
                if planned.is_partial { self.has_mount(&point) } else { self.has_own_mount(&point) };
            if !is_mounted {
                return Some(point);
            }
            // A bind mount succeeds even if the disk that it should show is absent.
            path = planned.bound.as_ref()?.join(path.strip_prefix(&point).ok()?);
        }
        None
    }

    /// One that is mounted as it is written has no links, and a look at it could hang on another's dead server.
    fn real_point(&self, planned: &Planned) -> PathBuf {
        if self.has_mount(&planned.point) { planned.point.clone() } else { resolve(&planned.point) }
    }

    fn has_mount(&self, point: &Path) -> bool {
        self.mounted.iter().any(|mounted| mounted.point == point)
    }

    /// A directory that is bound onto itself does not count: systemd does that for `ReadWritePaths=`.
    fn has_own_mount(&self, point: &Path) -> bool {
        let above =
            self.mounted.iter().filter(|other| other.point != point && point.starts_with(&other.point));
        let covered = above.max_by_key(|other| depth(&other.point)).and_then(|parent| {
            Some((&parent.device, parent.root.join(point.strip_prefix(&parent.point).ok()?)))
        });
        let mut here = self.mounted.iter().filter(|mounted| mounted.point == point);
        here.any(|mounted| covered != Some((&mounted.device, mounted.root.clone())))
    }
}

fn depth(path: &Path) -> usize {
    path.components().count()
}

/// The fields of each line that is no comment.
fn rows(table: &[u8]) -> impl Iterator<Item = Vec<&[u8]>> {
    let lines = table.split(|byte| *byte == b'\n').filter(|line| !line.trim_ascii_start().starts_with(b"#"));
    lines.map(|line| line.split(u8::is_ascii_whitespace).filter(|field| !field.is_empty()).collect())
}

fn parse_planned(fields: &[&[u8]]) -> Option<Planned> {
    let [source, point, rest @ ..] = fields else { return None };
    let kind = rest.first().copied().unwrap_or_default();
    if !point.starts_with(b"/") || matches!(kind, b"swap" | b"ignore") {
        return None;
    }
    let mut options = rest.get(1).copied().unwrap_or_default().split(|byte| *byte == b',');
    let is_bind = options.clone().any(|option| matches!(option, b"bind" | b"rbind"));
    Some(Planned {
        point: unescape(point),
        bound: (is_bind && source.starts_with(b"/")).then(|| unescape(source)),
        is_partial: is_bind || options.any(|option| option.starts_with(b"subvol")),
    })
}

fn parse_mounted(fields: &[&[u8]]) -> Option<Mounted> {
    let [_, _, device, root, point, ..] = fields else { return None };
    Some(Mounted { point: unescape(point), device: device.to_vec(), root: unescape(root) })
}

/// Both tables write a space as `\040`, and so on.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::new();
    loop {
        let (byte, rest) = match field {
            [b'\\', high @ b'0'..=b'3', middle @ b'0'..=b'7', low @ b'0'..=b'7', rest @ ..] => {
                ((high - b'0') << 6 | (middle - b'0') << 3 | (low - b'0'), rest)
            }
            [byte, rest @ ..] => (*byte, rest),
            [] => return OsString::from_vec(bytes).into(),
        };
        bytes.push(byte);
        field = rest;
    }
}

/// An absolute path without symbolic links. Unlike `canonicalize`, it follows those that lead to nothing.
fn resolve(path: &Path) -> PathBuf {
    follow_links(path, &mut 0)
}

fn follow_links(path: &Path, hops: &mut usize) -> PathBuf {
    let mut real = PathBuf::new();
    for component in path.components() {
        if component == Component::ParentDir {
            real.pop();
            continue;
        }
        let next = real.join(component);
        real = match fs::read_link(&next) {
            Ok(target) if *hops < MAX_HOPS => {
                *hops += 1;
                follow_links(&real.join(target), hops)
            }
            _ => next,
        };
    }
    real
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    const ROOT: &str = "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n";

    /// Each of `mounted` is a device, the directory of it that is shown, and the mount point.
    fn absent(fstab: &str, mounted: &[&str], path: &str) -> Option<String> {
        let lines = mounted.iter().map(|mounted| format!("30 20 {mounted} rw - ext4 /dev/x rw\n"));
        let mounts =
            Mounts::parse(fstab.as_bytes(), (ROOT.to_owned() + &lines.collect::<String>()).as_bytes());
        mounts.absent_under(Path::new(path)).map(|point| point.display().to_string())
    }

    #[test]
    fn only_the_mount_that_should_hold_the_path_counts() {
        let fstab =
            "UUID=1 / ext4 defaults 0 1\nUUID=2\t/no/a/  xfs nofail\r\nUUID=3 /no/a/b xfs noauto 0 0\n";
        for (mounted, path, expected) in [
            (&[][..], "/no/a", Some("/no/a")),
            (&[], "/no/x/../a/data", Some("/no/a")),
            (&[], "/no/ab/data", None),
            (&["8:2 / /no/a"], "/no/a/data", None),
            (&["8:2 / /no/a"], "/no/a/b/data", Some("/no/a/b")),
            (&["8:3 / /no/a/b"], "/no/a/b/data", None),
            (&["8:4 / /no/a/data"], "/no/a/data/1", None),
            (&["8:4 / /no"], "/no/a/data", Some("/no/a")),
        ] {
            assert_eq!(absent(fstab, mounted, path).as_deref(), expected, "{path} with {mounted:?}");
        }
    }

    #[test]
    fn comments_swap_and_broken_lines_name_no_mount() {
        let fstab = " #UUID=2 /no xfs defaults\n/no/file none swap sw\n/dev/b /no swap sw\n/dev/c /no ignore\n\
                     /no\n\n\\ \\4\n/dev/d no xfs\n";
        assert_eq!(absent(fstab, &[], "/no/data"), None);
    }

    #[test]
    fn escapes_are_read_in_both_tables() {
        let fstab = "LABEL=a\\040b /no/my\\040disk\\134 xfs";
        assert_eq!(absent(fstab, &[], "/no/my disk\\/data").as_deref(), Some("/no/my disk\\"));
        assert_eq!(absent(fstab, &["8:2 / /no/my\\040disk\\134"], "/no/my disk\\/data"), None);
    }

    #[test]
    fn a_bind_mount_needs_its_source_too() {
        let fstab =
            "/dev/b /no/disk xfs defaults\n/no/disk/spool /no/lib none rw,bind\n/no/own /no/own none bind";
        assert_eq!(absent(fstab, &["8:2 / /no/disk"], "/no/lib/data").as_deref(), Some("/no/lib"));
        assert_eq!(
            absent(fstab, &["8:1 /no/disk/spool /no/lib"], "/no/lib/data").as_deref(),
            Some("/no/disk")
        );
        assert_eq!(absent(fstab, &["8:2 / /no/disk", "8:2 /spool /no/lib"], "/no/lib/data"), None);
        assert_eq!(absent(fstab, &["8:1 /no/own /no/own"], "/no/own/data"), None);
    }

    #[test]
    fn a_directory_that_systemd_binds_onto_itself_is_not_its_disk() {
        let fstab = "/dev/b /no/disk xfs nofail\n/dev/sda1 /no/part btrfs subvol=no/part";
        for bound in ["8:1 /no/disk /no/disk", "8:1 /no/disk/data /no/disk/data"] {
            assert_eq!(absent(fstab, &[bound], "/no/disk/data").as_deref(), Some("/no/disk"));
        }
        assert_eq!(absent(fstab, &["8:2 / /no/disk", "8:2 /data /no/disk/data"], "/no/disk/data"), None);
        assert_eq!(absent(fstab, &["8:1 /no/part /no/part"], "/no/part/data"), None);
    }

    #[test]
    fn links_are_followed_in_the_path_and_in_the_table_even_to_nothing() {
        let temporary = tempfile::tempdir().unwrap();
        let home = temporary.path().canonicalize().unwrap();
        fs::create_dir(home.join("etc")).unwrap();
        for (link, target) in [("data", "disk/spool"), ("etc/alias", "../disk"), ("loop", "loop")] {
            symlink(target, home.join(link)).unwrap();
        }
        let home = home.display();
        for named in ["disk", "etc/alias"] {
            let fstab = format!("/dev/b {home}/{named} xfs");
            assert_eq!(absent(&fstab, &[], &format!("{home}/data/1")), Some(format!("{home}/disk")));
            assert_eq!(absent(&fstab, &[&format!("8:2 / {home}/disk")], &format!("{home}/data/1")), None);
            assert_eq!(absent(&fstab, &[], &format!("{home}/loop/1")), None);
        }
    }
}
