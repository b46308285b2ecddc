//! The broker under load: one that is already running, or this binary started in a temporary directory.
//!
//! Dropping an [`OwnBroker`] stops its process, and dropping its [`Workspace`] deletes the directory.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};
use tempfile::TempDir;

use super::host::{self, Process};
use super::options::{Machine, Remote};
use super::{Context, Error, Result, check_interrupt, fail, units};
use crate::client::Profile;

/// The settings of the run's own broker. Frequent retention keeps a fast producer under the disk cap.
pub const DEFAULT_SETTINGS: [(&str, &str); 7] = [
    ("listeners", "PLAINTEXT://127.0.0.1:0"),
    ("spool.metrics.listener", "127.0.0.1:0"),
    ("log.retention.check.interval.ms", "100"),
    ("log.segment.delete.delay.ms", "0"),
    ("group.initial.rebalance.delay.ms", "0"),
    ("socket.send.buffer.bytes", "-1"),
    ("socket.receive.buffer.bytes", "-1"),
];

/// Before a line of the log of the run's own broker, among the warnings.
pub const BROKER_SAYS: &str = "the broker says: ";

/// How to reach and watch a broker.
pub struct Target {
    pub bootstrap: Vec<String>,
    pub profile: Arc<Profile>,
    /// On this machine, as far as they are known.
    pub processes: Vec<Process>,
    pub cpus: Option<Vec<usize>>,
    pub metrics: Option<String>,
    pub log_dirs: Vec<PathBuf>,
    /// Known only for the run's own broker.
    pub settings: Option<BTreeMap<String, String>>,
}

impl Target {
    pub fn remote(remote: &Remote, machine: &Machine) -> Result<Self> {
        let processes: Vec<Process> = remote.broker_pid.iter().copied().map(Process).collect();
        if let Some(Process(pid)) = processes.iter().find(|process| process.cpu_seconds().is_none()) {
            fail!("there is no process {pid} on this machine; give the broker's process id as --broker-pid");
        }
        let cpus: BTreeSet<usize> = processes.iter().filter_map(|process| process.cpus()).flatten().collect();
        let has_port =
            |address: &&String| address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        if let Some(address) = remote.bootstrap_server.iter().find(|address| !has_port(address)) {
            fail!("--bootstrap-server {address} has no port; write it as HOST:PORT, such as localhost:9092");
        }
        Ok(Self {
            bootstrap: remote.bootstrap_server.clone(),
            profile: machine.profile(true)?,
            cpus: (!cpus.is_empty()).then(|| cpus.into_iter().collect()),
            processes,
            metrics: remote.broker_metrics.clone(),
            log_dirs: remote.broker_log_dir.clone(),
            settings: None,
        })
    }

    /// A figure of its processes together.
    pub fn total<T: std::iter::Sum>(&self, of: fn(Process) -> Option<T>) -> Option<T> {
        self.processes.first().and(self.processes.iter().copied().map(of).sum())
    }

    /// Fails if the run's own broker has exited, so that nothing waits for it. The child is not reaped.
    pub fn check_alive(&self) -> Result<()> {
        let child = self
            .settings
            .as_ref()
            .and(self.processes.first())
            .and_then(|process| Pid::from_raw(process.0 as i32));
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        match child.map(|pid| rustix::process::waitid(WaitId::Pid(pid), options)) {
            Some(Ok(Some(_))) => fail!("the broker exited during the run"),
            _ => Ok(()),
        }
    }
}

/// The directory and CPUs of the run's own broker, which outlast its restarts.
pub struct Workspace {
    dir: TempDir,
    broker_cpus: Vec<usize>,
    load_cpus: Vec<usize>,
    pub shares_cpus: bool,
    machine: Machine,
    profile: Arc<Profile>,
    pub warnings: Vec<String>,
}

impl Workspace {
    pub fn prepare(machine: &Machine, threads: u32) -> Result<Self> {
        if machine.overrides.iter().any(|(key, _)| key == "log.dirs" || key == "log.dir") {
            fail!("the run's broker keeps its data in a temporary directory; choose where with --dir");
        }
        let (broker_cpus, load_cpus) = share_cpus(machine, threads as usize, allowed_cpus(machine)?);
        let profile = machine.profile(false)?;
        let parent = machine.dir.clone().unwrap_or_else(std::env::temp_dir);
        let dir = tempfile::Builder::new().prefix("spool-bench-").tempdir_in(&parent).context(|| {
            format!("cannot make a directory in {}; choose another with --dir", parent.display())
        })?;
        let (parent, mut machine, mut warnings) = (parent.display(), machine.clone(), Vec::new());
        if host::is_tmpfs(dir.path()) {
            warnings.push(format!("{parent} is a tmpfs, so no disk is measured; choose one with --dir"));
        }
        let shares_cpus = load_cpus.iter().any(|cpu| broker_cpus.contains(cpu));
        if shares_cpus {
            warnings.push("the broker and the load share a CPU, so each slows the other".to_owned());
        }
        let free = crate::storage::disk_space(dir.path()).ok().map(|(_, free)| free);
        machine.room = Some(free.map_or(machine.usual_disk(), |free| free / 2));
        if let Some(free) = free.filter(|free| free / 2 < machine.usual_disk()) {
            machine.max_disk = Some(free / 2);
            let free = units::size(free);
            warnings.push(format!("{parent} has only {free} free, so --max-disk is lowered to half of that"));
        }
        Ok(Self { dir, broker_cpus, load_cpus, shares_cpus, machine, profile, warnings })
    }

    /// The flags, with the disk cap lowered to what the file system can spare.
    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    pub fn on_tmpfs(&self) -> bool {
        host::is_tmpfs(self.dir.path())
    }

    /// Starts a broker with `extra` settings, and leaves the calling thread on the load's CPUs.
    pub fn start(&self, extra: &[(&str, &str)]) -> Result<OwnBroker> {
        let owned = |(key, value): &(&str, &str)| (key.to_string(), value.to_string());
        let mut settings: BTreeMap<_, _> = DEFAULT_SETTINGS.iter().map(owned).collect();
        settings.extend(self.machine.overrides.iter().cloned().chain(extra.iter().map(owned)));
        let log = self.dir.path().join("broker.log");
        let mut command = Command::new(std::env::current_exe().context(|| "cannot find this binary".into())?);
        // A relative path, because a comma in the directory's name would split log.dirs.
        command.current_dir(self.dir.path()).args(["serve", "--override", "log.dirs=data"]);
        for (key, value) in &settings {
            command.arg("--override").arg(format!("{key}={value}"));
        }
        // A result names every setting of its broker.
        command
            .env_clear()
            .envs(std::env::vars_os().filter(|(name, _)| !crate::config::is_broker_variable(name)));
        let stderr = File::create(&log).context(|| format!("cannot write {}", log.display()))?;
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(stderr);

        host::pin(&self.broker_cpus)?;
        let child = command.spawn().context(|| "cannot start the broker".into())?;
        let target = Target {
            bootstrap: Vec::new(),
            profile: Arc::clone(&self.profile),
            processes: vec![Process(child.id())],
            cpus: Some(self.broker_cpus.clone()),
            metrics: None,
            log_dirs: vec![self.dir.path().join("data")],
            settings: Some(settings),
        };
        let mut broker = OwnBroker { child, log, target };
        host::pin(&self.load_cpus)?;
        broker.await_ready(self.machine.timeout).map_err(|error| broker.explain(error))?;
        Ok(broker)
    }
}

/// The CPUs that this process may use, after checking that the flags name no others.
pub fn allowed_cpus(machine: &Machine) -> Result<Vec<usize>> {
    /// As at the start, since each run confines the calling thread.
    static ALLOWED: LazyLock<Option<Vec<usize>>> = LazyLock::new(|| Process::current().cpus());
    let Some(allowed) = ALLOWED.clone() else { fail!("cannot read this process's CPU affinity") };
    let mut asked = machine.broker_cpus.iter().chain(&machine.load_cpus).flat_map(|list| &list.0);
    if let Some(cpu) = asked.find(|cpu| !allowed.contains(cpu)) {
        fail!("CPU {cpu} is not available; choose --broker-cpus and --load-cpus from {allowed:?}");
    }
    Ok(allowed)
}

/// Returns the broker's CPUs and the load's, apart if there are enough.
fn share_cpus(machine: &Machine, threads: usize, allowed: Vec<usize>) -> (Vec<usize>, Vec<usize>) {
    let all_but = |taken: &[usize]| {
        let rest: Vec<usize> = allowed.iter().copied().filter(|cpu| !taken.contains(cpu)).collect();
        if rest.is_empty() { allowed.clone() } else { rest }
    };
    let load = match (&machine.load_cpus, &machine.broker_cpus) {
        (Some(load), _) => load.0.clone(),
        (None, Some(broker)) => all_but(&broker.0),
        (None, None) => allowed[allowed.len() - threads.min(allowed.len() / 2).max(1)..].to_vec(),
    };
    (machine.broker_cpus.as_ref().map_or_else(|| all_but(&load), |broker| broker.0.clone()), load)
}

pub struct OwnBroker {
    child: Child,
    log: PathBuf,
    pub target: Target,
}

impl OwnBroker {
    fn await_ready(&mut self, timeout: Duration) -> Result<()> {
        let stdout = BufReader::new(self.child.stdout.take().expect("stdout is piped"));
        let (sender, lines) = mpsc::channel();
        // It reads to the end, so that the broker never meets a closed or full pipe.
        thread::spawn(move || stdout.lines().map_while(Result::ok).for_each(|line| drop(sender.send(line))));
        let deadline = Instant::now() + timeout;
        while Instant::now() < deadline {
            check_interrupt()?;
            let line = match lines.recv_timeout(Duration::from_millis(100)) {
                Ok(line) => line,
                Err(RecvTimeoutError::Timeout) => continue,
                Err(RecvTimeoutError::Disconnected) => fail!("the broker did not start"),
            };
            let address = |prefix| line.strip_prefix(prefix)?.split(' ').next().map(str::to_owned);
            self.target.bootstrap.extend(address("listening on "));
            self.target.metrics = address("metrics on ").or(self.target.metrics.take());
            // A result names the back end that the broker fell back to, as if it had been asked for.
            if line.starts_with("file I/O: threads") {
                self.target.settings.get_or_insert_default().insert("spool.io".into(), "threads".into());
            }
            if line == "ready" && !self.target.bootstrap.is_empty() {
                return Ok(());
            }
        }
        fail!("the broker was not ready after {timeout:?}; raise --timeout")
    }

    /// Adds the end of the broker's log, which is about to be deleted, to an error.
    pub fn explain(&self, error: Error) -> Error {
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        let lines: Vec<&str> = log.lines().collect();
        match &lines[lines.len().saturating_sub(8)..] {
            [] => error,
            tail => Error::Failed(format!("{error}\nthe broker's log ends:\n  {}", tail.join("\n  "))),
        }
    }

    /// Its last warning, which may say why it closed a connection.
    pub fn last_warning(&self) -> Option<String> {
        let log = fs::read_to_string(&self.log).ok()?;
        log.lines().rfind(|line| line.contains("WARN")).map(|line| format!("{BROKER_SAYS}{line}"))
    }

    /// The broker's warnings about the settings that it was given, such as a misspelt key.
    pub fn setting_warnings(&self, machine: &Machine) -> Vec<String> {
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        let about_override = |line: &&str| {
            line.to_lowercase().contains("warn")
                && machine.overrides.iter().any(|(key, _)| line.contains(key))
        };
        log.lines().filter(about_override).map(|line| format!("{BROKER_SAYS}{line}")).collect()
    }
}

impl Drop for OwnBroker {
    fn drop(&mut self) {
        // Each of these fails only if the process has already gone.
        let _ = rustix::process::kill_process(Pid::from_child(&self.child), Signal::TERM);
        let deadline = Instant::now() + Duration::from_secs(20);
        while matches!(self.child.try_wait(), Ok(None)) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(2));
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::tools::bench::units::CpuList;

    #[test]
    fn the_broker_and_the_load_get_different_cpus_when_there_are_two() {
        let mut machine = Machine::parse_from(["bench"]);
        assert_eq!(share_cpus(&machine, 1, vec![3]), (vec![3], vec![3]));
        assert_eq!(share_cpus(&machine, 4, vec![0, 1]), (vec![0], vec![1]));
        assert_eq!(share_cpus(&machine, 1, vec![0, 1, 2, 3]), (vec![0, 1, 2], vec![3]));
        machine.broker_cpus = Some(CpuList(vec![2]));
        assert_eq!(share_cpus(&machine, 1, vec![0, 1, 2]), (vec![2], vec![0, 1]));
    }
}
