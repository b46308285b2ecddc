//! Apache Kafka on free ports, in a folder of its own.

use std::fs::{self, File};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// A JVM starts slowly on a busy machine.
const START_LIMIT: Duration = Duration::from_secs(240);

pub struct Kafka {
    pub address: SocketAddr,
    controller: SocketAddr,
    /// `None` once it has been stopped.
    process: Option<Child>,
    home: TempDir,
}

fn script(home: &Path, action: &str, flags: &[&str]) -> Child {
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/kafka.sh"));
    let log = File::create(home.join("log")).unwrap();
    command.args([action, "server.properties"]).args(flags).current_dir(home);
    command.stdout(log.try_clone().unwrap()).stderr(log);
    command.env("KAFKA_OPTS", "-XX:TieredStopAtLevel=1").spawn().unwrap()
}

impl Kafka {
    /// Node 1, a broker and the only controller.
    pub fn start(settings: &[&str]) -> Self {
        Self::start_node(1, None, settings)
    }

    /// A further broker of its cluster.
    pub fn start_broker(&self, id: i32, settings: &[&str]) -> Self {
        Self::start_node(id, Some(self.controller), settings)
    }

    fn start_node(id: i32, joins: Option<SocketAddr>, settings: &[&str]) -> Self {
        let [address, own] = [(); 2]
            .map(|()| TcpListener::bind("127.0.0.1:0").unwrap())
            .map(|port| port.local_addr().unwrap());
        let (home, controller) =
            (TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap(), joins.unwrap_or(own));
        // Only a standalone quorum lets its voters change, as spool's always does.
        let (role, listener, flag) = match joins {
            None => (",controller", format!(",CONTROLLER://{own}"), "--standalone"),
            Some(_) => ("", String::new(), "--no-initial-controllers"),
        };
        let properties = format!(
            "process.roles=broker{role}\nnode.id={id}\ncontroller.quorum.bootstrap.servers={controller}\n\
             listeners=PLAINTEXT://{address}{listener}\ncontroller.listener.names=CONTROLLER\n\
             log.dirs=data\noffsets.topic.replication.factor=1\n{}\n",
            settings.join("\n")
        );
        fs::write(home.path().join("server.properties"), properties).unwrap();
        let is_formatted = script(home.path(), "format", &[flag]).wait().unwrap().success();
        assert!(is_formatted, "{}", fs::read_to_string(home.path().join("log")).unwrap());
        let mut kafka = Self { address, controller, process: Some(script(home.path(), "server", &[])), home };
        let limit = Instant::now() + START_LIMIT;
        while TcpStream::connect(address).is_err() {
            let is_running = kafka.process.as_mut().unwrap().try_wait().unwrap().is_none();
            assert!(Instant::now() < limit && is_running, "Kafka did not start");
            std::thread::sleep(Duration::from_millis(100));
        }
        kafka
    }

    pub fn stop(&mut self, signal: Signal) {
        let mut process = self.process.take().unwrap();
        kill_process(Pid::from_child(&process), signal).unwrap();
        process.wait().unwrap();
    }

    /// A directory that its settings name.
    pub fn dir(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }
}

impl Drop for Kafka {
    fn drop(&mut self) {
        let Some(process) = &mut self.process else { return };
        let has_died = process.try_wait().is_ok_and(|status| status.is_some());
        let _ = process.kill();
        let _ = process.wait();
        if has_died {
            eprintln!(
                "Kafka's log:\n{}",
                fs::read_to_string(self.home.path().join("log")).unwrap_or_default()
            );
        }
    }
}
