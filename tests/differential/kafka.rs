//! Apache Kafka on free ports, in a folder of its own.

use std::fs::{self, File};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use tempfile::TempDir;

/// A JVM starts slowly on a busy machine.
const START_LIMIT: Duration = Duration::from_secs(240);

pub struct Kafka {
    pub address: SocketAddr,
    process: Child,
    home: TempDir,
}

impl Kafka {
    pub fn start(settings: &[&str]) -> Self {
        let [address, controller] = [(); 2]
            .map(|()| TcpListener::bind("127.0.0.1:0").unwrap())
            .map(|port| port.local_addr().unwrap());
        let home = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let properties = format!(
            "process.roles=broker,controller\nnode.id=1\ncontroller.quorum.bootstrap.servers={controller}\n\
             listeners=PLAINTEXT://{address},CONTROLLER://{controller}\ncontroller.listener.names=CONTROLLER\n\
             log.dirs=data\noffsets.topic.replication.factor=1\n{}\n",
            settings.join("\n")
        );
        fs::write(home.path().join("server.properties"), properties).unwrap();
        let script = |action: &str, flags: &[&str]| {
            let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/kafka.sh"));
            let log = File::create(home.path().join("log")).unwrap();
            command
                .args([action, "server.properties"])
                .args(flags)
                .current_dir(home.path())
                .stdout(log.try_clone().unwrap())
                .stderr(log);
            command.env("KAFKA_OPTS", "-XX:TieredStopAtLevel=1").spawn().unwrap()
        };
        // Only such a quorum lets its voters change, as spool's always does.
        let is_formatted = script("format", &["--standalone"]).wait().unwrap().success();
        assert!(is_formatted, "{}", fs::read_to_string(home.path().join("log")).unwrap());
        let (mut kafka, limit) =
            (Self { address, process: script("server", &[]), home }, Instant::now() + START_LIMIT);
        while TcpStream::connect(address).is_err() {
            assert!(
                Instant::now() < limit && kafka.process.try_wait().unwrap().is_none(),
                "Kafka did not start"
            );
            std::thread::sleep(Duration::from_millis(100));
        }
        kafka
    }
}

impl Drop for Kafka {
    fn drop(&mut self) {
        let has_died = self.process.try_wait().is_ok_and(|status| status.is_some());
        let _ = self.process.kill();
        let _ = self.process.wait();
        if has_died {
            eprintln!(
                "Kafka's log:\n{}",
                fs::read_to_string(self.home.path().join("log")).unwrap_or_default()
            );
        }
    }
}
