//! What the kernel says about this machine and its processes, and the control of CPUs and page cache.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use nix::time::ClockId;
use rustix::fs::Advice;
use rustix::process::Pid;
use rustix::thread::CpuSet;

use super::result::Host;
use super::{Context, Result, fail};

pub fn describe() -> Host {
    let uname = rustix::system::uname();
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    Host {
        name: uname.nodename().to_string_lossy().into_owned(),
        kernel: uname.release().to_string_lossy().into_owned(),
        cpu_model: field(&cpuinfo, "model name").unwrap_or(std::env::consts::ARCH).to_owned(),
        cpus: cpuinfo.lines().filter(|line| line.starts_with("processor")).count(),
        memory_bytes: number("/proc/meminfo", "MemTotal").unwrap_or(0) * 1024,
    }
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
}

fn number(path: &str, name: &str) -> Option<u64> {
    field(&fs::read_to_string(path).ok()?, name)?.split(' ').next()?.parse().ok()
}

#[derive(Clone, Copy)]
pub struct Process(pub u32);

impl Process {
    pub fn current() -> Self {
        Self(std::process::id())
    }

    /// The CPU time of all its threads, io_uring's workers and those that have exited included.
    pub fn cpu_seconds(self) -> Option<f64> {
        // The id that clock_getcpuclockid(3) makes. /proc/PID/stat has the same sum, but in steps of 10 ms.
        let time = ClockId::from_raw((!(self.0 as i32) << 3) | 2).now().ok()?;
        Some(time.tv_sec() as f64 + time.tv_nsec() as f64 / 1e9)
    }

    pub fn peak_memory_bytes(self) -> Option<u64> {
        number(&format!("/proc/{}/status", self.0), "VmHWM").map(|kibibytes| kibibytes * 1024)
    }

    pub fn disk_read_bytes(self) -> Option<u64> {
        number(&format!("/proc/{}/io", self.0), "read_bytes")
    }

    /// The CPUs on which its first thread may run.
    pub fn cpus(self) -> Option<Vec<usize>> {
        let set = rustix::thread::sched_getaffinity(Pid::from_raw(self.0 as i32)).ok()?;
        Some((0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect())
    }
}

/// Confines the calling thread, and the threads and processes that it starts from now on.
pub fn pin(cpus: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    rustix::thread::sched_setaffinity(None, &set).context(|| format!("cannot move to CPUs {cpus:?}"))
}

pub fn is_tmpfs(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|stat| stat.f_type == libc::TMPFS_MAGIC)
}

/// The segment files of some topics on this machine.
pub struct Segments(Vec<PathBuf>);

impl Segments {
    pub fn find(log_dirs: &[PathBuf], topics: &[String], partitions: u32) -> Result<Self> {
        let mut files = Vec::new();
        for name in
            topics.iter().flat_map(|topic| (0..partitions).map(move |index| format!("{topic}-{index}")))
        {
            let before = files.len();
            for folder in log_dirs.iter().filter_map(|dir| fs::read_dir(dir.join(&name)).ok()) {
                let paths = folder.flatten().map(|entry| entry.path());
                files.extend(
                    paths.filter(|path| path.extension().is_some_and(|extension| extension == "log")),
                );
            }
            if files.len() == before {
                fail!(
                    "found no segment of {name} in {log_dirs:?}; give --broker-log-dir for each of its log.dirs"
                );
            }
        }
        Ok(Self(files))
    }

    /// Drops these files, and no others, from the page cache. Only clean pages can go, hence the sync.
    pub fn evict(&self) -> Result<()> {
        self.sync_each("evict", |file| Ok(rustix::fs::fadvise(file, 0, None, Advice::DontNeed)?))
    }

    /// Brings them into the page cache, and leaves no write-back to disturb a measurement.
    pub fn cache(&self) -> Result<()> {
        let read = |file: &File| io::copy(&mut io::BufReader::with_capacity(1 << 20, file), &mut io::sink());
        self.sync_each("read", |file| read(file).map(drop))
    }

    fn sync_each(&self, verb: &str, then: impl Fn(&File) -> io::Result<()>) -> Result<()> {
        self.0.iter().try_for_each(|path| {
            let outcome = File::open(path).and_then(|file| file.sync_all().and_then(|()| then(&file)));
            // Retention may have deleted it.
            let outcome = outcome
                .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) });
            outcome.context(|| format!("cannot {verb} {}", path.display()))
        })
    }
}
