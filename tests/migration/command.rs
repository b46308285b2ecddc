//! Running `spool`, and the directories that an import reads and writes.

use std::ffi::OsStr;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Setup, assert_says, spool_command};

pub const AUTHORIZER: &str = "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer";

pub fn spool(words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
    let mut command = spool_command();
    command.args(words).env_clear().stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// The output of a console command that succeeds. `words` are split at spaces.
#[track_caller]
pub fn console(address: SocketAddr, words: &str) -> String {
    let output = spool(words.split(' ')).args(["--bootstrap-server", &address.to_string()]).output().unwrap();
    assert!(output.status.success(), "{words}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// An import that is running.
pub struct Import {
    pub process: Child,
    pub target: Setup,
}

/// Into the data directory of `target`. `flags` are split at spaces.
pub fn import_into(target: &Setup, sources: &[&Path], flags: &str) -> Import {
    let mut command = spool(["log", "import", "--json"]);
    command.args(sources).args(flags.split_whitespace()).current_dir(target.home());
    Import { process: command.spawn().unwrap(), target: target.clone() }
}

/// The flags for those of Kafka's settings without which an import stops.
pub fn as_in_kafka() -> String {
    format!("--override {AUTHORIZER} --override log.retention.ms=-1")
}

pub fn import(sources: &[&Path], flags: &str) -> Import {
    let flags = format!("{} {flags}", as_in_kafka());
    import_into(&Setup::new(&["log.retention.ms=-1", "spool.spin.us=0"]), sources, &flags)
}

pub struct Imported {
    pub report: Value,
    /// Standard error.
    pub remarks: String,
    pub target: Setup,
}

impl Import {
    #[track_caller]
    pub fn succeeds(self) -> Imported {
        let output = self.process.wait_with_output().unwrap();
        let remarks = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{remarks}");
        Imported { report: serde_json::from_slice(&output.stdout).unwrap(), remarks, target: self.target }
    }

    /// Expects the import to fail with an error that has each of `words`.
    #[track_caller]
    pub fn fails(self, words: &[&str]) -> Setup {
        let output = self.process.wait_with_output().unwrap();
        let remarks = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1), "{remarks}");
        words.iter().for_each(|word| assert_says(remarks.lines().last().unwrap(), word));
        self.target
    }

    /// The same, and expects that it leaves no files behind.
    #[track_caller]
    pub fn gets_refused(self, words: &[&str]) {
        assert!(!self.fails(words).data().exists());
    }
}

/// A copy of a directory of Kafka, for a test to spoil.
pub struct Replica(TempDir);

impl Replica {
    pub fn of(dir: &Path) -> Self {
        let copy = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        assert!(Command::new("cp").arg("-aT").args([dir, copy.path()]).status().unwrap().success());
        Self(copy)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn at(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    pub fn import(&self, flags: &str) -> Import {
        import(&[self.path()], flags)
    }
}
