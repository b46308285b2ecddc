//! What an acknowledgement promises, under load and through real power cuts.
//!
//! No setting of the brokers bears on syncing or on replicas. `SPOOL_CUTS` is how often each fault strikes.
//! `SPOOL_OVERRIDES` adds settings and expects the same, so that with `spool.sync=background` the run must fail.

use std::fs;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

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
    /// It stops early in each round, so that no later request can prompt the sync.
    falls_idle: bool,
    /// For each fault: how much was acknowledged, and how much of that was lost where it may be.
    tally: [(usize, usize); 2],
}

impl Row {
    fn new(name: &'static str, load: impl Load + 'static) -> Self {
        Self { name, load: Box::new(load), falls_idle: false, tally: Default::default() }
    }
}

/// What the loads of a round go by.
struct Signals {
    has_power: AtomicBool,
    /// Only just before the fault, so that a long run fits its disks.
    is_flat_out: AtomicBool,
}

/// Each load takes so many steps before the time of a round counts.
const FIRST_STEPS: usize = 2;

struct Trial {
    cluster: Cluster,
    file_system: &'static str,
    /// Node `n` has the one at `n - 1`.
    volumes: Vec<Volume>,
    rows: Vec<Row>,
    random: Random,
}

impl Trial {
    fn new(nodes: i32, file_system: &'static str) -> Self {
        let overrides = std::env::var("SPOOL_OVERRIDES").unwrap_or_default();
        let mut settings = vec![
            "auto.leader.rebalance.enable=false",
            "spool.cores=1",
            "transaction.state.log.num.partitions=1",
            "offsets.topic.num.partitions=1",
            // So that cuts fall among rolls, checkpoints and snapshots.
            "log.segment.bytes=20000",
            "metadata.log.max.record.bytes.between.snapshots=20000",
        ];
        settings.extend(overrides.split_whitespace());
        let (mut cluster, ids) = (Cluster::new(&settings), Vec::from_iter(1..=nodes));
        let volumes: Vec<_> = ids.iter().map(|_| Volume::new(file_system, 4096)).collect();
        for (id, volume) in (1..).zip(&volumes) {
            cluster.add(id, "broker,controller", &[&cluster.voters(&ids), &volume.log_dirs()]);
        }
        cluster.start_nodes(&ids);
        let topic = |name, settings: &[&str]| cluster.any_client().create(name, 1, settings);
        // One segment, since a roll syncs the one before.
        const UNROLLED: &str = "segment.bytes=1000000000";
        let records = |name, acks| Records::new(topic(name, &[UNROLLED]), acks);
        let rows = vec![
            Row::new("acks=all", records("all", &[-1])),
            Row::new("acks=all, rolling", Records::new(topic("rolled", &[]), &[-1]).small()),
            Row::new("acks=1", records("one", &[1])),
            Row { falls_idle: true, ..Row::new("acks=1, then idle", records("idle", &[1])) },
            Row::new("acks=1 and acks=all in turns", records("mixed", &[1, 1, -1])),
            Row::new("acks=1, read by a group", Reader::new(topic("seen", &[UNROLLED]), false)),
            Row::new("the same, with leader epochs", Reader::new(topic("epochs", &[UNROLLED]), true)),
            Row::new("topics made, changed, deleted", Topics::default()),
            Row::new("DeleteRecords", Deletions(topic("trimmed", &[]), 0)),
            Row::new("offset commits", Offsets(topic("read", &[]), 0)),
            Row::new("transactions", Transactions::new(["x", "y"].map(|name| topic(name, &[])))),
            Row::new(
                "acks=all, spool.sync=background",
                Records::in_background(topic("background", &[UNROLLED, "spool.sync=background"])),
            ),
        ];
        Self { cluster, file_system, volumes, rows, random: Random(now_ms() as u64) }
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
        let Self { cluster, volumes, rows, random, .. } = self;
        let mut victims: Vec<_> = (1..=volumes.len() as i32).collect();
        victims.rotate_left(random.below(volumes.len()));
        let entry = cluster.node(victims[0]).address();
        victims.drain(..usize::from(fault == PowerCutOfAllButOne));
        let signals = &Signals { has_power: true.into(), is_flat_out: false.into() };
        let steps: Vec<_> = rows.iter().map(|_| AtomicUsize::new(0)).collect();
        let struck = std::thread::scope(|scope| {
            let start = |(row, steps): (_, _)| scope.spawn(move || drive(row, steps, entry, signals));
            let threads: Vec<_> = rows.iter_mut().zip(&steps).map(start).collect();
            let has_failed = || threads.iter().any(|thread| thread.is_finished());
            wait_until("every load is under way", || {
                has_failed() || steps.iter().all(|n| n.load(SeqCst) >= FIRST_STEPS)
            });
            // The cut falls anywhere between two timed syncs, and some records are old enough to be safe.
            std::thread::sleep(UNSYNCED_FOR + Duration::from_millis(random.below(1000) as u64));
            signals.is_flat_out.store(true, SeqCst);
            std::thread::sleep(Duration::from_millis(20 + random.below(100) as u64));
            if has_failed() {
                signals.has_power.store(false, SeqCst);
                panic!("a load failed before the fault");
            }
            let struck = Instant::now();
            strike(cluster, volumes, &victims, fault, &signals.has_power);
            struck
        });
        self.await_health();
        let mut broken = Vec::new();
        for (row, steps) in self.rows.iter_mut().zip(steps) {
            let Loss { forbidden, allowed } = row.load.lost(entry, (fault != Kill).then_some(struck));
            if forbidden > 0 {
                broken.push(format!("{}: {forbidden}", row.name));
            }
            row.tally[column] = (row.tally[column].0 + steps.into_inner(), row.tally[column].1 + allowed);
        }
        assert!(broken.is_empty(), "a {fault:?} on {} broke promises: {broken:#?}", self.file_system);
    }

    fn run(mut self, mild: Fault) {
        let cuts = std::env::var("SPOOL_CUTS").map_or(1, |count| count.parse().unwrap());
        for _ in 0..cuts {
            self.round(0, PowerCut);
            self.round(1, mild);
        }
        let (nodes, entry) = (self.volumes.len(), self.cluster.node(1).address());
        let mut report = format!(
            "\n{nodes} node(s) on {}, {cuts} times each, no promise broken. Lost as allowed, of acknowledged:\n",
            self.file_system
        );
        report += &format!("{:32}{:>22}{:>22}\n", "", "PowerCut", format!("{mild:?}"));
        for row in &mut self.rows {
            assert_eq!(row.load.lost_later(entry), 0, "{}: lost later", row.name);
            let [first, second] = row.tally.map(|(acknowledged, lost)| format!("{lost} of {acknowledged}"));
            report += &format!("{:32}{first:>22}{second:>22}\n", row.name);
        }
        // Past the test harness, which keeps back the panics of the loads.
        std::io::stderr().write_all(report.as_bytes()).unwrap();
        assert!(
            self.rows.iter().any(|row| row.tally[0].1 > 0),
            "the cuts lost nothing unsynced, so they prove nothing"
        );
    }
}

fn drive(row: &mut Row, steps: &AtomicUsize, entry: std::net::SocketAddr, signals: &Signals) {
    while signals.has_power.load(SeqCst) {
        let is_idle = row.falls_idle && steps.load(SeqCst) >= FIRST_STEPS;
        if !is_idle {
            let Ok(()) = catch_unwind(AssertUnwindSafe(|| row.load.step(entry))) else { return };
            steps.fetch_add(1, SeqCst);
        }
        if is_idle || !signals.is_flat_out.load(SeqCst) {
            std::thread::sleep(Duration::from_millis(20));
        }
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
fn ext4_one_node() {
    Trial::new(1, "ext4").run(Kill);
}

#[test]
#[ignore = "needs root: scripts/power-cuts.sh"]
fn ext4_three_nodes() {
    Trial::new(3, "ext4").run(PowerCutOfAllButOne);
}

#[test]
#[ignore = "needs root: scripts/power-cuts.sh"]
fn xfs_one_node() {
    Trial::new(1, "xfs").run(Kill);
}

#[test]
#[ignore = "needs root: scripts/power-cuts.sh"]
fn xfs_three_nodes() {
    Trial::new(3, "xfs").run(PowerCutOfAllButOne);
}
