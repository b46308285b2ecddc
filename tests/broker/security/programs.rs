//! Programs that log in: spool's commands, and a librdkafka producer that keeps writing.

use std::io::Write;
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::Duration;

use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer, ProducerContext};
use rdkafka::{ClientConfig, ClientContext};

use super::*;

pub fn password_login(mechanism: &str, user: &str, password: &str) -> String {
    format!(
        "sasl.mechanism={mechanism}\nsasl.jaas.config={PLAIN_MODULE} username={user} password=\"{password}\";"
    )
}

/// Starts `spool` with `words`. `login` has lines of a client's properties.
pub fn spawn_command(broker: &Broker, login: &str, words: &str) -> Child {
    let file = tempfile::NamedTempFile::new_in(broker.setup.home()).unwrap().keep().unwrap().1;
    std::fs::write(&file, format!("security.protocol=SASL_PLAINTEXT\n{login}\n")).unwrap();
    let mut command = spool_command();
    command.args(words.split_whitespace()).current_dir(broker.setup.home());
    command.args(["--bootstrap-server", &broker.address().to_string(), "--command-config"]).arg(file);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// All that a command prints, as an error if it fails.
pub fn finish(mut command: Child, input: &str) -> Result<String, String> {
    let _ = command.stdin.take().unwrap().write_all(input.as_bytes());
    let output = command.wait_with_output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if output.status.success() { Ok(text) } else { Err(text) }
}

pub fn run_command(broker: &Broker, login: &str, words: &str) -> Result<String, String> {
    finish(spawn_command(broker, login, words), "")
}

/// Runs each of `spool bench`'s kinds of connection, which check their own records, for this many seconds.
#[track_caller]
pub fn run_loads(broker: &Broker, login: &str, seconds: u32, flags: &str) {
    let common = format!("--warmup 0 --duration {seconds}s --partitions 3 --max-disk 2GiB {flags}");
    let loads = ["end-to-end --rate 300 --spin 0", "transactions --connections 1"]
        .map(|load| spawn_command(broker, login, &format!("bench {load} {common}")));
    for load in loads {
        finish(load, "").unwrap();
    }
}

struct Deliveries(Arc<AtomicUsize>);

impl ClientContext for Deliveries {}

impl ProducerContext for Deliveries {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult, (): ()) {
        self.0.fetch_add(usize::from(result.is_ok()), SeqCst);
    }
}

/// Writes 0, 1, 2 and so on to partition 0 as alice, with several requests in flight.
pub struct Writer {
    acknowledged: Arc<AtomicUsize>,
    stopping: Arc<AtomicBool>,
    thread: JoinHandle<usize>,
}

impl Writer {
    pub fn start(brokers: &[&Broker], topic: &Topic, settings: &[(&str, &str)]) -> Self {
        let servers: Vec<_> = brokers.iter().map(|broker| broker.address().to_string()).collect();
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", servers.join(",")).set("security.protocol", "SASL_PLAINTEXT");
        config
            .set("sasl.mechanism", "PLAIN")
            .set("sasl.username", "alice")
            .set("sasl.password", "alice-s3cret");
        for (key, value) in settings {
            config.set(*key, *value);
        }
        let (acknowledged, stopping) = (Arc::<AtomicUsize>::default(), Arc::<AtomicBool>::default());
        let producer: BaseProducer<_> = config.create_with_context(Deliveries(acknowledged.clone())).unwrap();
        let (topic, its_stopping) = (topic.name.clone(), stopping.clone());
        let thread = std::thread::spawn(move || {
            let mut sent = 0;
            while !its_stopping.load(SeqCst) {
                let value = sent.to_string();
                sent += usize::from(
                    producer.send(BaseRecord::<(), _>::to(&topic).partition(0).payload(&value)).is_ok(),
                );
                producer.poll(Duration::ZERO);
                std::thread::sleep(Duration::from_micros(500));
            }
            producer.flush(PATIENCE).unwrap();
            sent
        });
        Self { acknowledged, stopping, thread }
    }

    #[track_caller]
    pub fn await_progress(&self) {
        let before = self.acknowledged.load(SeqCst);
        wait_until("more records are acknowledged", || self.acknowledged.load(SeqCst) > before + 20);
    }

    /// The values that it has written, all of which must have been acknowledged.
    #[track_caller]
    pub fn stop(self) -> Vec<Vec<u8>> {
        self.stopping.store(true, SeqCst);
        let sent = self.thread.join().unwrap();
        assert_eq!(self.acknowledged.load(SeqCst), sent);
        (0..sent).map(|number| number.to_string().into_bytes()).collect()
    }
}
