//! What an acknowledgement promises, under load and through real power cuts.
//!
//! `SPOOL_CUTS` is how often each fault strikes. `SPOOL_NO_FLUSH` leaves `flush.messages` unset and expects
//! the same, so that the run must fail.

use std::fs;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use rustix::process::{Signal, kill_process};

use super::loads::*;
use super::volume::Volume;
use crate::support::*;
use Fault::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    /// `kill -9` of every node.
    Kill,
    PowerCut,
    PowerCutOfAllButOne,
}

struct Row {
    name: &'static str,
    load: Box<dyn Load>,
    /// The fault that it is not promised to survive.
    fears: Option<Fault>,
    /// For each fault: how much was acknowledged, and how much of that was lost.
    tally: [(usize, usize); 2],
}

struct Trial {
    cluster: Cluster,
    /// Node `n` has the one at `n - 1`.
    volumes: Vec<Volume>,
    rows: Vec<Row>,
    random: Random,
}

impl Trial {
    fn new(nodes: i32) -> Self {
        let unflushed = format!("flush.messages={}", i64::MAX);
        let flush = if std::env::var_os("SPOOL_NO_FLUSH").is_some() { i64::MAX } else { 1 };
        let mut cluster = Cluster::new(&[
            &format!("log.flush.interval.messages={flush}"),
            &format!("default.replication.factor={nodes}"),
            &format!("min.insync.replicas={}", nodes.min(2)),
            "auto.leader.rebalance.enable=false",
            "spool.cores=1",
            "transaction.state.log.num.partitions=1",
            "offsets.topic.num.partitions=1",
            // So that cuts fall among rolls, checkpoints and snapshots.
            "log.segment.bytes=20000",
            "metadata.log.max.record.bytes.between.snapshots=20000",
        ]);
        let ids: Vec<_> = (1..=nodes).collect();
        let volumes: Vec<_> = ids.iter().map(|_| Volume::new("ext4", 1024)).collect();
        for (id, volume) in (1..).zip(&volumes) {
            cluster.add(id, "broker,controller", &[&cluster.voters(&ids), &volume.log_dirs()]);
        }
        cluster.start_nodes(&ids);
        let topic = |name, settings: &[&str]| cluster.any_client().create(name, 1, settings);
        let row = |name, fears, load| Row { name, load, fears, tally: Default::default() };
        let records = |name, acks, settings: &[&str]| Box::new(Records::new(topic(name, settings), acks));
        // One segment, since a roll syncs the one before.
        let loose = [&unflushed, "segment.bytes=1000000000"];
        let mut rows = vec![
            row("acks=all, flush.messages=1", None, records("all-flushed", -1, &[]) as Box<dyn Load>),
            row("acks=all", Some(PowerCut), records("all", -1, &loose)),
            row("topics made, changed, deleted", None, Box::<Topics>::default()),
            row("DeleteRecords", None, Box::new(Deletions(topic("trimmed", &[]), 0))),
            row("offsets, flush.messages=1", None, Box::new(Offsets(topic("read", &[]), 0))),
            row(
                "transactions, flush.messages=1",
                None,
                Box::new(Transactions::new(["x", "y"].map(|n| topic(n, &[])))),
            ),
        ];
        // Among several replicas another may take over, and then `acks=1` promises nothing.
        if nodes == 1 {
            rows.insert(0, row("acks=1", Some(PowerCut), records("one", 1, &loose)));
            rows.insert(0, row("acks=1, flush.messages=1", None, records("one-flushed", 1, &[])));
        }
        Self { cluster, volumes, rows, random: Random(now_ms() as u64) }
    }

    /// Waits until every ISR is whole, and every broker knows it.
    fn await_health(&self) {
        let request = kafka_protocol::messages::MetadataRequest::default().with_topics(None);
        for mut client in self.cluster.brokers().into_iter().map(|id| self.cluster.client(id)) {
            wait_until("every ISR is whole", || {
                let reply = client.call(&request, METADATA);
                let mut partitions = reply.topics.iter().flat_map(|topic| &topic.partitions);
                partitions.all(|p| p.error_code == 0 && p.isr_nodes.len() == self.volumes.len())
            });
        }
    }

    fn round(&mut self, column: usize, fault: Fault) {
        self.await_health();
        let Self { cluster, volumes, rows, random } = self;
        let mut victims: Vec<_> = (1..=volumes.len() as i32).collect();
        victims.rotate_left(random.below(volumes.len()));
        let entry = cluster.node(victims[0]).address();
        victims.drain(..usize::from(fault == PowerCutOfAllButOne));
        let (power, steps): (_, Vec<_>) =
            (&AtomicBool::new(true), rows.iter().map(|_| AtomicUsize::new(0)).collect());
        std::thread::scope(|scope| {
            let start = |(row, steps): (_, _)| scope.spawn(move || drive(row, steps, entry, power));
            let threads: Vec<_> = rows.iter_mut().zip(&steps).map(start).collect();
            let has_failed = || threads.iter().any(|thread| thread.is_finished());
            wait_until("every load is under way", || {
                has_failed() || steps.iter().all(|n| n.load(SeqCst) >= 2)
            });
            std::thread::sleep(Duration::from_millis(random.below(100) as u64));
            if has_failed() {
                power.store(false, SeqCst);
                panic!("a load failed before the fault");
            }
            strike(cluster, volumes, &victims, fault, power);
        });
        self.await_health();
        for (row, steps) in self.rows.iter_mut().zip(steps) {
            let lost = row.load.lost(entry);
            assert!(lost == 0 || row.fears == Some(fault), "{}: {lost} lost to a {fault:?}", row.name);
            row.tally[column] = (row.tally[column].0 + steps.into_inner(), row.tally[column].1 + lost);
        }
    }

    /// `mild` is a fault that every row must survive.
    fn run(mut self, mild: Fault) {
        let cuts = std::env::var("SPOOL_CUTS").map_or(1, |count| count.parse().unwrap());
        for _ in 0..cuts {
            self.round(0, PowerCut);
            self.round(1, mild);
        }
        let (nodes, entry) = (self.volumes.len(), self.cluster.node(1).address());
        let mut report = format!("\n{nodes} node(s), {cuts} times each: lost of acknowledged\n");
        report += &format!("{:32}{:>22}{:>22}\n", "", "PowerCut", format!("{mild:?}"));
        for row in &mut self.rows {
            assert!(row.fears.is_some() || row.load.lost_later(entry) == 0, "{}: lost later", row.name);
            let [first, second] = row.tally.map(|(acknowledged, lost)| format!("{lost} of {acknowledged}"));
            report += &format!("{:32}{first:>22}{second:>22}\n", row.name);
        }
        // Past the test harness, which keeps back the panics of the loads.
        std::io::stderr().write_all(report.as_bytes()).unwrap();
        let mut unflushed = self.rows.iter().filter(|row| row.fears.is_some());
        assert!(
            unflushed.any(|row| row.tally[0].1 > 0),
            "the cuts lost nothing unsynced, so they prove nothing"
        );
    }
}

fn drive(row: &mut Row, steps: &AtomicUsize, entry: std::net::SocketAddr, power: &AtomicBool) {
    while power.load(SeqCst) && catch_unwind(AssertUnwindSafe(|| row.load.step(entry))).is_ok() {
        steps.fetch_add(1, SeqCst);
    }
}

/// A process is killed microseconds before its disk stops, with its writes and syncs still in flight. It must not
/// outlive the disk: `fdatasync` can succeed without effect while ext4 shuts down, and it would tell clients and peers.
fn strike(cluster: &mut Cluster, volumes: &[Volume], victims: &[i32], fault: Fault, power: &AtomicBool) {
    let cut: Vec<_> = victims.iter().filter(|_| fault != Kill).map(|id| &volumes[*id as usize - 1]).collect();
    std::thread::scope(|scope| {
        for (pid, volume) in victims.iter().map(|id| cluster.node(*id).pid()).zip(&cut) {
            scope.spawn(move || {
                // Or the dying threads would take the CPU in between.
                // SAFETY: the parameter is plain data, and lives across the call.
                unsafe {
                    libc::sched_setscheduler(0, libc::SCHED_FIFO, &libc::sched_param { sched_priority: 1 })
                };
                volume.cut_off_after(|| kill_process(pid, Signal::KILL).unwrap())
            });
        }
    });
    victims.iter().for_each(|id| cluster.switch_off(*id));
    power.store(false, SeqCst);
    for volume in cut {
        volume.mount_again();
        pretend_a_reboot(volume);
    }
    cluster.start_nodes(victims);
}

/// A broker tells a power cut from `kill -9` by the kernel's boot id, which it keeps in this file.
fn pretend_a_reboot(volume: &Volume) {
    let path = volume.data().join("spool.lineage");
    let mut bytes = fs::read(&path).unwrap();
    bytes[6] = bytes[6].wrapping_add(1);
    let (covered, crc) = bytes.split_last_chunk_mut().unwrap();
    *crc = crc32c::crc32c(covered).to_be_bytes();
    fs::write(path, bytes).unwrap();
}

#[test]
#[ignore = "needs root: scripts/power-cuts.sh"]
fn one_node() {
    Trial::new(1).run(Kill);
}

#[test]
#[ignore = "needs root: scripts/power-cuts.sh"]
fn three_nodes() {
    Trial::new(3).run(PowerCutOfAllButOne);
}
