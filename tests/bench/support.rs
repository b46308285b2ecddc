//! A folder to run the binary in, and a broker for `--bootstrap-server`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use crate::processes::spool_command;
pub use crate::processes::{Broker, assert_says, wait_until};

pub fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// A working directory, whose `tmp` is where the runs make their brokers. It is under `target`,
/// because /tmp may be a tmpfs, where nothing can be cold.
pub struct Workspace(TempDir);

impl Workspace {
    pub fn new() -> Self {
        let workspace = Self(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        fs::create_dir(workspace.path("tmp")).unwrap();
        workspace
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.read(name)).unwrap()
    }

    pub fn command(&self, words: &str) -> Command {
        let mut command = spool_command();
        command.args(words.split_whitespace()).current_dir(self.0.path()).env("TMPDIR", self.path("tmp"));
        // No broker would start with these, so the runs' own brokers must not see them.
        command.env("KAFKA_NODE_ID", "none").env("CLUSTER_ID", "none");
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// However the command ends, it must leave no broker's directory behind.
    pub fn run(&self, words: &str) -> Finished {
        let finished = Finished::from(self.command(words).output().unwrap());
        assert_eq!(entries(&self.path("tmp")), Vec::<PathBuf>::new(), "{}", finished.text);
        finished
    }

    /// Runs a load for a second, expects `code`, and returns the saved result and what was printed.
    pub fn bench(&self, flags: &str, code: i32) -> (Value, String) {
        let text = self.run(&format!("bench {flags} --warmup 0 --duration 1s -o run.json")).expect(code);
        (self.json("run.json"), text)
    }
}

pub struct Finished {
    code: Option<i32>,
    text: String,
}

impl From<Output> for Finished {
    fn from(output: Output) -> Self {
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        Self { code: output.status.code(), text }
    }
}

impl Finished {
    #[track_caller]
    pub fn expect(self, code: i32) -> String {
        assert_eq!(self.code, Some(code), "{}", self.text);
        self.text
    }
}

pub fn number(result: &Value, pointer: &str) -> f64 {
    result.pointer(pointer).and_then(Value::as_f64).unwrap_or_else(|| panic!("no {pointer} in {result}"))
}

pub fn start_broker() -> Broker {
    Broker::start(&["spool.cores=1", "log.segment.delete.delay.ms=0", "group.initial.rebalance.delay.ms=0"])
}

/// The partition folders that load generators have in a data directory.
pub fn bench_partitions(data: &Path) -> Vec<PathBuf> {
    let is_bench = |path: &PathBuf| path.file_name().unwrap().to_string_lossy().starts_with("spool-bench-");
    entries(data).into_iter().filter(is_bench).collect()
}
