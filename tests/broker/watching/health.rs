//! `/healthz` and `/readyz`, and what becomes of a broker with a stuck shard.

use std::fs;
use std::time::Duration;

use super::*;

/// One thread of a broker, held still as a debugger holds it.
struct Held(libc::pid_t);

impl Held {
    #[track_caller]
    fn shard(broker: &Broker, name: &str) -> Self {
        let threads = fs::read_dir(format!("/proc/{}/task", broker.pid().as_raw_nonzero())).unwrap();
        let is_it = |path: &std::path::PathBuf| {
            fs::read_to_string(path.join("comm")).is_ok_and(|it| it.trim() == name)
        };
        // Threads that it starts may inherit its name, and come after it.
        let path = threads.map(|entry| entry.unwrap().path()).find(is_it).unwrap();
        let (thread, none) = (file_name(&path).parse::<i32>().unwrap(), std::ptr::null_mut::<libc::c_void>());
        // In its sleep it holds no lock of the allocator's, which other threads would then wait for.
        loop {
            // SAFETY: the calls take no pointer but null, and the thread is of a child of this process.
            let is_held = unsafe {
                libc::ptrace(libc::PTRACE_SEIZE, thread, none, none) == 0
                    && libc::ptrace(libc::PTRACE_INTERRUPT, thread, none, none) == 0
                    && libc::waitpid(thread, none.cast(), libc::__WALL) == thread
            };
            assert!(is_held, "cannot hold {name}: {}", io::Error::last_os_error());
            let (held, call) = (Self(thread), fs::read_to_string(path.join("syscall")).unwrap());
            let call: libc::c_long = call.split(' ').next().unwrap().parse().unwrap();
            if [libc::SYS_epoll_pwait, libc::SYS_epoll_pwait2].contains(&call) {
                return held;
            }
        }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let none = std::ptr::null_mut::<libc::c_void>();
        // SAFETY: the call takes no pointer but null.
        unsafe { libc::ptrace(libc::PTRACE_DETACH, self.0, none, none) };
    }
}

#[track_caller]
fn await_answer(address: SocketAddr, path: &str, status: u16, words: &str) {
    wait_until(&format!("{path} answers {status} with {words:?}"), || {
        exchange(address, &request_for(path)).is_ok_and(|it| it.status == status && it.body.contains(words))
    });
}

#[test]
fn a_shard_that_sleeps_is_healthy_until_it_has_work_that_it_does_not_do() {
    let broker = Broker::start(&["spool.shard.timeout.ms=300", "log.cleaner.backoff.ms=3600000"]);
    let address = broker.metrics_address();
    // Just after its start it may be caught polling, or get mail, and then rightly owes a turn.
    wait_until("it is healthy while it is held asleep", || {
        let _held = Held::shard(&broker, "shard-1");
        std::thread::sleep(Duration::from_millis(600));
        get(&broker, "/readyz").status == 200
    });
    broker.client().create("t", 4, &[]);
    let held = Held::shard(&broker, "shard-1");

    // A scrape is work, and is answered without the shard.
    let scrape = Scrape::parse(&get(&broker, "/metrics").body);
    assert_eq!(scrape.sum("spool_scrape_incomplete{reason=\"silent_shard\"}"), 1.0);
    assert!(scrape.values("spool_replica_log_end_offset").len() <= 2);
    await_answer(address, "/healthz", 503, "shard 1 has work, and has made no turn");
    await_answer(address, "/readyz", 503, "shard 1");
    assert_eq!(Scrape::parse(&get(&broker, "/metrics").body).sum("spool_shard_stuck{shard=\"1\"}"), 1.0);

    drop(held);
    await_answer(address, "/healthz", 200, "ok");
    assert_eq!(Scrape::of(&broker).values("spool_replica_log_end_offset").len(), 4);
}

#[test]
fn a_broker_with_a_stuck_shard_loses_its_partitions_also_as_the_active_controller() {
    let timeouts =
        ["spool.shard.timeout.ms=1000", "broker.session.timeout.ms=1500", "broker.heartbeat.interval.ms=100"];
    let cluster = Cluster::start(&[&timeouts[..], &["spool.cores=1"]].concat());
    for as_controller in [true, false] {
        let active = cluster.active_controller();
        let stuck = if as_controller { active } else { active % 3 + 1 };
        let others: Vec<_> = (1..=3).filter(|id| *id != stuck).collect();
        let topic = cluster.create(&format!("t-{as_controller}"), &[&[stuck, others[0], others[1]]], &[]);
        cluster.await_isr(&topic, 0, &[1, 2, 3]);

        let held = Held::shard(cluster.node(stuck), "shard-0");
        wait_until("another broker leads, and takes a write", || {
            let placement = cluster.client(others[0]).placement(&topic, 0).unwrap();
            let write = |id| cluster.client(id).try_produce(&topic, 0, &Batch::of(["x"]).encode());
            placement.isr == others && write(placement.leader).error_code == 0
        });
        cluster.node(stuck).expect_log(&["ERROR", "shard 0 has work", "heartbeats stop"]);
        assert_eq!(get(cluster.node(stuck), "/healthz").status, 503);

        drop(held);
        cluster.await_isr(&topic, 0, &[1, 2, 3]);
        cluster.node(stuck).expect_log(&["heartbeats resume"]);
        (1..=3).for_each(|id| await_answer(cluster.node(id).metrics_address(), "/readyz", 200, "ok"));
    }
}

#[test]
fn a_broker_is_ready_only_in_a_cluster_and_with_its_replicas_in_sync() {
    let mut cluster = Cluster::new(&[
        "spool.cores=1",
        "broker.session.timeout.ms=3000",
        "broker.heartbeat.interval.ms=200",
    ]);
    let voters = cluster.voters(&[1]);
    let address: SocketAddr = cluster.controller_address(50).parse().unwrap();
    cluster.add(1, "controller", &[&voters]);
    cluster.add(2, "broker", &[&voters]);
    let slow = ["follower.replication.throttled.rate=1", "replica.fetch.max.bytes=1000"];
    cluster.add(3, "broker", &[&voters, &format!("spool.metrics.listener={address}"), slow[0], slow[1]]);
    cluster.launch(3);
    await_answer(address, "/readyz", 503, "waits for its cluster");
    await_answer(address, "/healthz", 200, "ok");
    await_answer(address, "/metrics", 200, "\nspool_ready 0\n");
    cluster.start_nodes(&[1, 2]);
    cluster.await_ready(3);
    await_answer(address, "/readyz", 200, "ok");
    await_answer(cluster.node(1).metrics_address(), "/readyz", 200, "ok");
    assert_eq!(Scrape::of(cluster.node(1)).sum("spool_active_controller"), 1.0);

    let topic = cluster.create("t", &[&[2, 3]], &["follower.replication.throttled.replicas=*"]);
    cluster.kill(3);
    cluster.await_isr(&topic, 0, &[2]);
    cluster.client(2).fill(&topic, 0, 10, 1000);
    cluster.start_nodes(&[3]);
    await_answer(address, "/readyz", 503, "the replica t-0 has not caught up");
    await_answer(address, "/healthz", 200, "ok");

    cluster.kill(3);
    cluster.set_up(3, |setup| setup.unset("follower.replication.throttled.rate"));
    cluster.launch(3);
    await_answer(address, "/readyz", 200, "ok");
    assert_eq!(Scrape::of(cluster.node(3)).sum("spool_replica_log_end_offset"), 10.0);

    cluster.freeze(1);
    await_answer(address, "/readyz", 503, "no active controller");
    cluster.thaw(1);
    await_answer(address, "/readyz", 200, "ok");
}
