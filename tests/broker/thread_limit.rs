//! A moment at `ulimit -u`, in which neither the broker nor its file I/O can start a thread.

use std::io;

use kafka_protocol::messages::{FetchRequest, ProduceRequest};
use rustix::process::{Resource, Rlimit, Signal, Uid, getrlimit, getuid, prlimit};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::support::*;

const NOBODY: Uid = Uid::from_raw_unchecked(65534);

/// The limit does not bind root, so root's broker becomes another user, and keeps only its access to files.
pub fn leave_root() -> io::Result<()> {
    become_user(NOBODY)
}

pub fn become_user(user: Uid) -> io::Result<()> {
    if getuid().is_root() {
        let kept = CapabilitySet::DAC_OVERRIDE;
        thread::set_keep_capabilities(true)?;
        thread::set_thread_res_uid(user, user, user)?;
        thread::set_capabilities(
            None,
            CapabilitySets { effective: kept, permitted: kept, inheritable: kept },
        )?;
        thread::configure_capability_in_ambient_set(kept, true)?;
        // A change of user clears it.
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    }
    Ok(())
}

/// With one shard, which has no kernel worker yet.
fn setup(setting: &str) -> Setup {
    Setup::new(&[setting, "spool.cores=1"]).confined(leave_root)
}

/// On a thread that is the broker's user, since root in a container may not set another's limits.
fn limit_threads(broker: &Broker, limit: Rlimit) {
    let pid = broker.pid();
    let set = move || {
        if getuid().is_root() {
            thread::set_thread_res_uid(NOBODY, Uid::ROOT, Uid::ROOT).unwrap();
        }
        prlimit(Some(pid), Resource::Nproc, limit).unwrap();
    };
    std::thread::spawn(set).join().unwrap();
}

/// Has `ask` send a request that needs a worker, and lifts the limit once that has had to wait.
fn at_the_limit(broker: &Broker, ask: impl FnOnce()) {
    let usual = getrlimit(Resource::Nproc);
    limit_threads(broker, Rlimit { current: Some(1), ..usual });
    ask();
    broker.expect_log(&["WARN", "cannot start a worker", "ulimit -u"]);
    broker.client().ping();
    limit_threads(broker, usual);
}

#[test]
fn writes_and_syncs_wait_for_a_worker_and_the_directory_stays_online() {
    for path in ["uring", "pwrite"] {
        let broker = setup(&format!("spool.append.path={path}")).start();
        let mut client = broker.client();
        let topic = client.create("t", 1, &["flush.messages=1"]);
        let request = produce_request(&topic, &[(0, Batch::of(["v"]).encode())]);
        // A segment's first sync is not the ring's, so it may be the second request that waits.
        at_the_limit(&broker, || {
            client.send(&request, PRODUCE);
            wait_until("the first batch is written, or has to wait", || {
                broker.metric("spool_syncs_total") > 0 || broker.stderr().contains("cannot start a worker")
            });
            client.send(&request, PRODUCE);
        });
        for offset in 0..2 {
            let reply = client.receive::<ProduceRequest>(PRODUCE);
            let answer = &reply.responses[0].partition_responses[0];
            assert_eq!((answer.error_code, answer.base_offset), (0, offset), "{path}");
        }
        assert_eq!(client.produce(&topic, 0, &Batch::of(["v"])), 2);
        assert_eq!(client.read_values(&topic, 0), [b"v"; 3]);
        assert!(!broker.stderr().contains("ERROR"), "{}", broker.stderr());
    }
}

#[test]
fn a_fetch_waits_for_a_worker_and_keeps_its_connection() {
    let broker = setup("spool.fetch.path=splice").start();
    let topic = broker.client().create("t", 1, &[]);
    let sent = broker.client().fill(&topic, 0, 1, 50_000);
    let broker = broker.stop().start();
    let mut client = broker.client();
    at_the_limit(&broker, || client.send(&fetch_request(&topic, &[(0, 0)]), FETCH));
    assert_eq!(values(records(&partitions(client.receive::<FetchRequest>(FETCH))[0])), sent);
}

#[test]
fn links_that_could_not_get_their_threads_are_made_later() {
    let mut cluster = Cluster::apart(&[2], &["spool.cores=1"]);
    cluster.set_up(1, |setup| setup.confined(leave_root));
    cluster.start_nodes(&[1]);
    let usual = getrlimit(Resource::Nproc);
    limit_threads(cluster.node(1), Rlimit { current: Some(1), ..usual });
    cluster.launch(2);
    cluster.node(1).expect_log(&["WARN", "cannot start the peer-reader thread"]);
    limit_threads(cluster.node(1), usual);
    cluster.await_ready(2);
    let topic = cluster.create("t", &[&[2]], &[]);
    assert_eq!(cluster.client(2).produce(&topic, 0, &Batch::of(["v"])), 0);
}
