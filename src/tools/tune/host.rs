//! The files of /proc and /sys, under a root. Paths here are as the host itself sees them.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use crate::tools::bench::units::parse_cpus;
use crate::tools::console::{Result, fail};

/// The mount table of a host full of containers stays below this.
const MAX_FILE_BYTES: u64 = 16 << 20;

pub struct Host {
    root: PathBuf,
}

impl Host {
    pub fn at(root: &Path) -> Result<Self> {
        let found = fs::canonicalize(root).ok().filter(|root| root.join("proc/sys").is_dir());
        let Some(root) = found else {
            fail!("{} has no proc/sys; mount /proc there, or give another --root", root.display())
        };
        Ok(Self { root })
    }

    /// Whether this process runs on that host, and not beside a copy of its files.
    pub fn is_own(&self) -> bool {
        self.root == Path::new("/")
    }

    /// Where this process finds the path.
    pub fn locate(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.join(path.as_ref().strip_prefix("/").unwrap_or(path.as_ref()))
    }

    /// The path without its links, if it exists and they stay under the root.
    pub fn resolve(&self, path: impl AsRef<Path>) -> Option<PathBuf> {
        Some(Path::new("/").join(fs::canonicalize(self.locate(path)).ok()?.strip_prefix(&self.root).ok()?))
    }

    pub fn text(&self, path: impl AsRef<Path>) -> Option<String> {
        let mut bytes = Vec::new();
        File::open(self.locate(path)).ok()?.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// A setting in the form in which it is written: of `one [two] three`, the choice in brackets.
    pub fn value(&self, path: impl AsRef<Path>) -> Option<String> {
        let text = self.text(path)?;
        let chosen = text.split_whitespace().find_map(|word| word.strip_prefix('[')?.strip_suffix(']'));
        Some(chosen.map_or_else(|| text.split_whitespace().collect::<Vec<_>>().join(" "), str::to_owned))
    }

    pub fn offers(&self, path: impl AsRef<Path>, choice: &str) -> bool {
        self.text(path).is_some_and(|text| text.split([' ', '\n', '[', ']']).any(|word| word == choice))
    }

    pub fn number(&self, path: impl AsRef<Path>) -> Option<u64> {
        self.value(path)?.parse().ok()
    }

    pub fn cpus(&self, path: impl AsRef<Path>) -> Option<Vec<usize>> {
        cpu_list(&self.value(path)?)
    }

    /// The rest of the line that starts with `label`.
    pub fn field(&self, path: impl AsRef<Path>, label: &str) -> Option<String> {
        self.text(path)?.lines().find_map(|line| Some(line.strip_prefix(label)?.trim().to_owned()))
    }

    /// The names in a folder, in order. None if it is missing.
    pub fn list(&self, path: impl AsRef<Path>) -> Vec<String> {
        let entries = fs::read_dir(self.locate(path)).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.sort();
        names
    }

    /// Whether the kernel lets anybody at all change it.
    pub fn is_changeable(&self, path: &str) -> bool {
        fs::metadata(self.locate(path)).is_ok_and(|file| !file.permissions().readonly())
    }

    /// Changes a setting of the kernel, and no other file. The kernel may round or ignore a value without an
    /// error, so it is read back.
    pub fn set(&self, path: &str, value: &str) -> io::Result<()> {
        let is_setting =
            |real: &PathBuf| ["/proc/sys", "/proc/irq", "/sys"].iter().any(|top| real.starts_with(top));
        let real = self.resolve(path).filter(is_setting);
        let real = real.ok_or_else(|| io::Error::other("it leads to no setting of this host"))?;
        let mut file = OpenOptions::new().write(true).truncate(true).open(self.locate(real))?;
        file.write_all(format!("{value}\n").as_bytes())?;
        match self.value(path).unwrap_or_default() {
            now if now == value => Ok(()),
            now => Err(io::Error::other(format!("it reads {now:?} afterwards"))),
        }
    }
}

pub fn cpu_list(text: &str) -> Option<Vec<usize>> {
    parse_cpus(text).ok().map(|list| list.0)
}
