//! Running the binary, and a broker to aim it at.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::processes::{self, Setup, freeze, spool_command};
pub use crate::processes::{PATIENCE, assert_says, wait_until};

/// A name that no other test or run has.
pub fn unique(stem: &str) -> String {
    format!("{stem}-{}", &uuid::Uuid::new_v4().simple().to_string()[..8])
}

pub fn numbers(range: std::ops::Range<usize>) -> String {
    range.map(|number| format!("{number}\n")).collect()
}

/// The cells of a table's rows, with one space between them.
pub fn rows(table: &str) -> Vec<String> {
    table.lines().skip(1).map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

/// A command that is killed if the test ends first.
pub struct Running(pub Child);

/// Starts `spool` with `words`, which are split at spaces.
pub fn spawn(words: &str) -> Running {
    let mut command = spool_command();
    command.args(words.split(' ').filter(|word| !word.is_empty()));
    Running(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
}

pub fn run(words: &str) -> Finished {
    spawn(words).finish(b"")
}

fn lines_of(pipe: impl std::io::Read + Send + 'static) -> Receiver<String> {
    let (sender, receiver) = mpsc::channel();
    let lines = BufReader::new(pipe).lines();
    thread::spawn(move || lines.map_while(Result::ok).try_for_each(|line| sender.send(line)));
    receiver
}

impl Running {
    /// A SIGSTOP returns once every thread has stopped.
    pub fn signal(&self, signal: Signal) {
        let pid = Pid::from_child(&self.0);
        if signal == Signal::STOP { freeze(pid) } else { kill_process(pid, signal).unwrap() }
    }

    pub fn type_in(&mut self, text: &str) {
        self.0.stdin.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
    }

    /// Its output, as it comes.
    pub fn lines(&mut self) -> Receiver<String> {
        lines_of(self.0.stdout.take().unwrap())
    }

    pub fn error_lines(&mut self) -> Receiver<String> {
        lines_of(self.0.stderr.take().unwrap())
    }

    pub fn wait(&mut self) {
        wait_until("the command ends", || self.0.try_wait().unwrap().is_some());
    }

    pub fn finish(mut self, input: &[u8]) -> Finished {
        fn drain(pipe: Option<impl std::io::Read + Send + 'static>) -> thread::JoinHandle<Vec<u8>> {
            thread::spawn(move || {
                let mut bytes = Vec::new();
                pipe.map(|mut pipe| pipe.read_to_end(&mut bytes).unwrap());
                bytes
            })
        }
        let (stdout, stderr) = (drain(self.0.stdout.take()), drain(self.0.stderr.take()));
        let (mut stdin, input) = (self.0.stdin.take().unwrap(), input.to_vec());
        thread::spawn(move || stdin.write_all(&input));
        self.wait();
        let errors = String::from_utf8(stderr.join().unwrap()).unwrap();
        Finished { code: self.0.wait().unwrap().code(), bytes: stdout.join().unwrap(), errors }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub struct Finished {
    pub code: Option<i32>,
    pub bytes: Vec<u8>,
    pub errors: String,
}

impl Finished {
    /// The output of a command that succeeded.
    #[track_caller]
    pub fn text(&self) -> String {
        let text = String::from_utf8_lossy(&self.bytes).into_owned();
        assert_eq!(self.code, Some(0), "{}{text}", self.errors);
        text
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text()).unwrap()
    }

    #[track_caller]
    pub fn json_lines(&self) -> Vec<Value> {
        self.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn fails(&self, code: i32, cause: &str) {
        assert_eq!(self.code, Some(code), "{}", self.errors);
        assert_says(&self.errors, cause);
    }
}

pub struct Broker {
    pub address: String,
    process: Option<processes::Broker>,
    /// Keeps the data directory after a stop.
    setup: Option<Setup>,
}

impl Broker {
    /// The broker that the environment names, or else a new one.
    pub fn any() -> Self {
        std::env::var("SPOOL_TEST_BROKER").map_or_else(|_| Self::own(""), Self::at)
    }

    pub fn at(address: String) -> Self {
        Self { address, process: None, setup: None }
    }

    /// `settings` has spaces between them.
    pub fn own(settings: &str) -> Self {
        let base = [
            "spool.cores=1",
            "offsets.topic.num.partitions=2",
            "group.initial.rebalance.delay.ms=0",
            "group.min.session.timeout.ms=100",
        ];
        let setup = settings.split_whitespace().fold(Setup::new(&base), Setup::set);
        let process = setup.start();
        Self { address: process.address().to_string(), process: Some(process), setup: Some(setup) }
    }

    pub fn freeze(&self) {
        self.process.as_ref().unwrap().freeze();
    }

    /// Stops the broker cleanly, and returns its data directory.
    pub fn stop(&mut self) -> PathBuf {
        self.process.take().unwrap().stop();
        self.setup.as_ref().unwrap().data()
    }

    pub fn spawn(&self, words: &str) -> Running {
        spawn(&format!("{words} --bootstrap-server {}", self.address))
    }

    pub fn run(&self, words: &str) -> Finished {
        self.spawn(words).finish(b"")
    }

    pub fn topic(&self, partitions: u32, flags: &str) -> String {
        let topic = unique("topic");
        self.run(&format!("topics create {topic} --partitions {partitions} {flags}")).text();
        topic
    }

    #[track_caller]
    pub fn produce(&self, words: &str, input: impl AsRef<[u8]>) {
        self.spawn(&format!("produce {words}")).finish(input.as_ref()).text();
    }

    /// Reads a topic from end to end.
    pub fn read(&self, words: &str) -> Finished {
        self.run(&format!("consume {words} --from-beginning --exit-at-end"))
    }

    /// `Null` while there is no such group.
    pub fn group(&self, group: &str) -> Value {
        let described = self.run(&format!("groups describe {group} --json"));
        if described.errors.contains("does not exist") { Value::Null } else { described.json()[0].take() }
    }

    /// One field of each of the group's partitions.
    pub fn offsets(&self, group: &str, field: &str) -> Vec<Option<i64>> {
        self.group(group)["offsets"].as_array().into_iter().flatten().map(|row| row[field].as_i64()).collect()
    }
}
