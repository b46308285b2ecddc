//! Starts, watches and stops `spool serve`, for every test that is written in Rust.
//!
//! `SPOOL_TEST_IO=threads` or `uring` chooses the back end of each broker whose test does not set `spool.io`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;

use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};
use tempfile::{NamedTempFile, TempDir};

use super::{Client, PATIENCE, Topic, wait_until};

/// `spool`, without the settings that the caller's environment may hold.
pub fn spool_command() -> Command {
    let is_setting = |name: &str| name == "CLUSTER_ID" || name.starts_with("KAFKA_");
    let mut command = Command::new(env!("CARGO_BIN_EXE_spool"));
    command.env_clear().envs(std::env::vars_os().filter(|(name, _)| !is_setting(&name.to_string_lossy())));
    command
}

/// The value of `spool.io` that the whole test run is to use.
pub fn back_end() -> Option<String> {
    std::env::var("SPOOL_TEST_IO").ok().filter(|name| !name.is_empty())
}

/// A data directory and the way to start a broker on it. Clones share the directory.
#[derive(Clone)]
pub struct Setup {
    home: Arc<TempDir>,
    overrides: BTreeMap<String, String>,
    file: Option<PathBuf>,
    variables: BTreeMap<String, String>,
    confinement: Option<fn() -> io::Result<()>>,
}

impl Setup {
    /// Two shards on free ports, with `settings` (each `key=value`) on top.
    pub fn new(settings: &[&str]) -> Self {
        // Not the system's temporary folder, which is often a tmpfs and then has no cold pages.
        let home = Arc::new(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        let base =
            ["listeners=PLAINTEXT://127.0.0.1:0", "spool.metrics.listener=127.0.0.1:0", "spool.cores=2"];
        let empty = Self {
            home,
            overrides: BTreeMap::new(),
            file: None,
            variables: BTreeMap::new(),
            confinement: None,
        };
        let back_end = back_end().map(|name| format!("spool.io={name}"));
        base.into_iter().chain(back_end.as_deref()).chain(settings.iter().copied()).fold(empty, Self::set)
    }

    pub fn set(mut self, setting: &str) -> Self {
        let (key, value) = setting.split_once('=').unwrap();
        self.overrides.insert(key.to_owned(), value.to_owned());
        self
    }

    pub fn unset(mut self, key: &str) -> Self {
        self.overrides.remove(key);
        self
    }

    /// Sets an environment variable, as `NAME=value`.
    pub fn variable(mut self, variable: &str) -> Self {
        let (name, value) = variable.split_once('=').unwrap();
        self.variables.insert(name.to_owned(), value.to_owned());
        self
    }

    pub fn setting(&self, key: &str) -> &str {
        &self.overrides[key]
    }

    /// Starts from a `server.properties` with this content.
    pub fn file(self, content: impl AsRef<[u8]>) -> Self {
        let path = self.home().join("server.properties");
        fs::write(&path, content).unwrap();
        Self { file: Some(path), ..self }
    }

    /// Runs `confine` in the child just before `exec`. It may make system calls, but must not allocate.
    pub fn confined(self, confine: fn() -> io::Result<()>) -> Self {
        Self { confinement: Some(confine), ..self }
    }

    /// The broker's working directory.
    pub fn home(&self) -> PathBuf {
        self.home.path().to_owned()
    }

    pub fn data(&self) -> PathBuf {
        self.home().join("spool-data")
    }

    pub fn folder(&self, topic: &Topic, partition: i32) -> PathBuf {
        self.data().join(format!("{}-{partition}", topic.name))
    }

    #[track_caller]
    pub fn start(&self) -> Broker {
        self.try_start().unwrap_or_else(|stderr| panic!("the broker did not start:\n{stderr}"))
    }

    /// The standard error of a broker that is expected to refuse to start.
    #[track_caller]
    pub fn refusal(&self) -> String {
        self.try_start().err().expect("the broker started")
    }

    /// A broker that is ready, or the standard error of one that exited with status 1.
    #[track_caller]
    pub fn try_start(&self) -> Result<Broker, String> {
        self.launch().ready()
    }

    /// Starts the process, and does not wait for it.
    pub fn launch(&self) -> Broker {
        let output = || NamedTempFile::new_in(self.home()).unwrap();
        let (stdout, stderr) = (output(), output());
        let child = self.command(stdout.reopen().unwrap(), stderr.reopen().unwrap()).spawn().unwrap();
        Broker { child, ended: false, stdout, stderr, setup: self.clone() }
    }

    fn command(&self, stdout: File, stderr: File) -> Command {
        let mut command = spool_command();
        command.envs(&self.variables);
        command.arg("serve").args(&self.file).current_dir(self.home());
        for (key, value) in &self.overrides {
            command.arg("--override").arg(format!("{key}={value}"));
        }
        command.stdin(Stdio::null()).stdout(stdout).stderr(stderr);
        let confinement = self.confinement;
        let prepare = move || {
            // Leaves no broker behind when the test run is killed.
            rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
            confinement.map_or(Ok(()), |confine| confine())
        };
        // SAFETY: `prepare` only makes system calls, which is allowed between fork and exec.
        unsafe { command.pre_exec(prepare) };
        command
    }
}

/// Sends SIGSTOP, and returns once every thread has stopped, since those on other cores run on for a moment.
pub fn freeze(pid: Pid) {
    rustix::process::kill_process(pid, Signal::STOP).unwrap();
    wait_until("the process is frozen", || {
        thread_status(pid, "State").iter().all(|state| state.starts_with(['T', 'Z', 'X']))
    });
}

fn thread_status(pid: Pid, field: &str) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{}/task", pid.as_raw_nonzero())).unwrap();
    let value = |status: String| {
        status.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim().to_owned()))
    };
    threads.filter_map(|thread| value(fs::read_to_string(thread.ok()?.path().join("status")).ok()?)).collect()
}

/// A running broker. Dropping it kills it, and fails the test if it had died by itself.
pub struct Broker {
    child: Child,
    ended: bool,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
    pub setup: Setup,
}

impl Broker {
    #[track_caller]
    pub fn start(settings: &[&str]) -> Self {
        Setup::new(settings).start()
    }

    /// As [`Setup::try_start`].
    #[track_caller]
    pub fn ready(mut self) -> Result<Self, String> {
        let mut exit = None;
        wait_until("the broker is ready", || {
            exit = self.child.try_wait().unwrap();
            exit.is_some() || self.stdout().lines().any(|line| line == "ready")
        });
        let Some(status) = exit else { return Ok(self) };
        self.ended = true;
        assert_eq!(status.code(), Some(1), "a failed start ended with {status}");
        Err(self.stderr())
    }

    /// Its log, which can still be read after it has gone.
    pub fn log_file(&self) -> File {
        self.stderr.reopen().unwrap()
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// SIGSTOP.
    pub fn freeze(&self) {
        freeze(self.pid());
    }

    /// Limits the size of each file that it writes, to imitate a full disk. `None` lifts the limit.
    #[track_caller]
    pub fn limit_files(&self, bytes: Option<u64>) {
        prlimit(Some(self.pid()), Resource::Fsize, Rlimit { current: bytes, maximum: None }).unwrap();
    }

    pub fn address(&self) -> SocketAddr {
        self.printed_address("listening on ")
    }

    pub fn metrics_address(&self) -> SocketAddr {
        self.printed_address("metrics on ")
    }

    pub fn client(&self) -> Client {
        Client::connect(self.address())
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stdout).unwrap()).into_owned()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap()).into_owned()
    }

    /// Waits for one line of the log that has all these words.
    #[track_caller]
    pub fn expect_log(&self, words: &[&str]) {
        wait_until(&format!("the log has a line with {words:?}"), || {
            self.stderr().lines().any(|line| words.iter().all(|word| line.contains(word)))
        });
    }

    /// Stops it with SIGTERM.
    #[track_caller]
    pub fn stop(mut self) -> Setup {
        let status = self.end(Signal::TERM);
        assert!(status.success(), "SIGTERM ended the broker with {status}");
        self.setup.clone()
    }

    /// Stops it, and returns its whole log. That of a running broker may lack lines that are on their way.
    #[track_caller]
    pub fn stop_for_log(mut self) -> String {
        assert!(self.end(Signal::TERM).success());
        self.stderr()
    }

    /// Stops it with `kill -9`.
    #[track_caller]
    pub fn kill(mut self) -> Setup {
        self.end(Signal::KILL);
        self.setup.clone()
    }

    /// Kills it, unless it has stopped by itself.
    pub fn switch_off(mut self) {
        self.ended = true;
    }

    /// Waits until it exits with status 1, and returns its log.
    #[track_caller]
    pub fn await_failure(mut self) -> String {
        wait_until("the broker exits", || self.child.try_wait().unwrap().is_some());
        self.ended = true;
        assert_eq!(self.child.wait().unwrap().code(), Some(1));
        self.stderr()
    }

    #[track_caller]
    fn end(&mut self, signal: Signal) -> ExitStatus {
        assert_eq!(self.child.try_wait().unwrap(), None, "the broker had died");
        rustix::process::kill_process(self.pid(), signal).unwrap();
        wait_until("the broker exits", || self.child.try_wait().unwrap().is_some());
        self.ended = true;
        self.child.wait().unwrap()
    }

    /// The value of each series of a metric whose labels contain `label`, which may be empty.
    #[track_caller]
    pub fn series(&self, name: &str, label: &str) -> Vec<u64> {
        let mut stream = TcpStream::connect(self.metrics_address()).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n").unwrap();
        let mut page = String::new();
        stream.read_to_string(&mut page).unwrap();
        let values: Vec<u64> = page
            .lines()
            .filter_map(|line| line.strip_prefix(name)?.rsplit_once(' '))
            .filter(|(labels, _)| (labels.is_empty() || labels.starts_with('{')) && labels.contains(label))
            .map(|(_, value)| value.parse().unwrap())
            .collect();
        assert!(!values.is_empty(), "no {name} with {label:?} in:\n{page}");
        values
    }

    /// A metric, summed over its series.
    #[track_caller]
    pub fn metric(&self, name: &str) -> u64 {
        self.series(name, "").iter().sum()
    }

    /// A metric for one fetch or append path, summed over the shards.
    #[track_caller]
    pub fn path_metric(&self, name: &str, path: &str) -> u64 {
        self.series(name, &format!("path=\"{path}\"")).iter().sum()
    }

    /// A field of `/proc/<pid>/task/*/status`, for each thread.
    pub fn thread_status(&self, field: &str) -> Vec<String> {
        thread_status(self.pid(), field)
    }

    /// The memory that the process has really touched, the page cache aside.
    pub fn resident_bytes(&self) -> usize {
        self.thread_status("RssAnon")[0].trim_end_matches(" kB").parse::<usize>().unwrap() * 1024
    }

    fn printed_address(&self, prefix: &str) -> SocketAddr {
        let stdout = self.stdout();
        let rest = stdout.lines().find_map(|line| line.strip_prefix(prefix));
        let address = rest.and_then(|rest| rest.split(' ').next()?.parse::<SocketAddr>().ok());
        let address = address.unwrap_or_else(|| panic!("no {prefix:?} in:\n{stdout}"));
        if address.ip().is_unspecified() {
            SocketAddr::from(([127, 0, 0, 1], address.port()))
        } else {
            address
        }
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        let died = self.child.try_wait().ok().flatten().filter(|_| !self.ended);
        let _ = self.child.kill();
        let _ = self.child.wait();
        let log = self.stderr();
        if std::thread::panicking() {
            let tail: Vec<_> = log.lines().rev().take(30).collect();
            eprintln!("the end of the broker's log (exit: {died:?}):");
            tail.iter().rev().for_each(|line| eprintln!("  {line}"));
        } else {
            assert!(died.is_none() && !log.contains("panicked"), "the broker failed ({died:?}):\n{log}");
        }
    }
}
