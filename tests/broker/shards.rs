//! Thread-per-core: any connection reaches any partition, work spreads evenly, and rest is rest.

use std::collections::BTreeSet;
use std::os::unix::process::CommandExt;
use std::time::Duration;

use kafka_protocol::messages::ProduceRequest;

use crate::support::*;

fn is_even(counts: &[u64], shards: usize, total: u64) -> bool {
    let spread = counts.iter().max().unwrap() - counts.iter().min().unwrap();
    counts.len() == shards && counts.iter().sum::<u64>() == total && spread <= 1
}

#[test]
fn any_connection_reaches_any_partition_under_any_number_of_shards() {
    const PARTITIONS: i32 = 11;
    let mut setup = Setup::new(&["log.segment.bytes=1024"]);
    let topic = setup.start().client().create("t", PARTITIONS, &[]);
    let from_the_start: Vec<_> = (0..PARTITIONS).map(|partition| (partition, 0)).collect();
    let mut rounds = 0;
    let value = |partition: i32, round: u64| noise(round * 100 + partition as u64, 30);
    for (cores, end) in [1, 8, 2, 8, 1].into_iter().zip([Broker::stop, Broker::kill].into_iter().cycle()) {
        let broker = setup.set(&format!("spool.cores={cores}")).start();
        let mut clients: Vec<_> = (0..cores).map(|_| broker.client()).collect();
        for client in &mut clients {
            let batches: Vec<_> =
                (0..PARTITIONS).map(|index| (index, Batch::of([value(index, rounds)]).encode())).collect();
            let results = client
                .call(&produce_request(&topic, &batches), PRODUCE)
                .responses
                .remove(0)
                .partition_responses;
            let offsets: Vec<_> =
                results.iter().map(|result| (result.error_code, result.base_offset)).collect();
            assert_eq!(offsets, [(0, rounds as i64); PARTITIONS as usize], "{cores} shards");
            rounds += 1;
        }
        for client in &mut clients {
            for data in partitions(client.call(&fetch_request(&topic, &from_the_start), FETCH)) {
                assert_eq!(values(records(&data))[0], value(data.partition_index, 0));
            }
        }
        for partition in 0..PARTITIONS {
            let expected: Vec<_> = (0..rounds).map(|round| value(partition, round)).collect();
            assert_eq!(clients[0].read_values(&topic, partition), expected, "{cores} shards");
        }
        setup = end(broker);
    }
}

#[test]
fn producers_on_different_shards_share_a_partition_without_loss() {
    let broker = Broker::start(&["spool.cores=8", "log.segment.bytes=20000"]);
    let topic = &broker.client().create("t", 1, &[]);
    let mut acknowledged: Vec<_> = std::thread::scope(|scope| {
        let writers: Vec<_> = (0..8_u8)
            .map(|writer| {
                let mut client = broker.client();
                let write = move |round| {
                    (client.produce(topic, 0, &Batch::of([[writer, round]])), vec![writer, round])
                };
                scope.spawn(move || (0..60).map(write).collect::<Vec<_>>())
            })
            .collect();
        writers.into_iter().flat_map(|writer| writer.join().unwrap()).collect()
    });
    acknowledged.sort();
    assert_eq!((0..).zip(broker.client().read_values(topic, 0)).collect::<Vec<_>>(), acknowledged);
}

#[test]
fn partitions_spread_evenly_whatever_the_topics() {
    let broker = Broker::start(&["spool.cores=4"]);
    let mut client = broker.client();
    for (index, partitions) in [1, 1, 1, 1, 1, 3, 2, 8].into_iter().enumerate() {
        client.create(&format!("t{index}"), partitions, &[]);
    }
    wait_until("four shards share them", || is_even(&broker.series("spool_partitions", ""), 4, 18));
    let broker = broker.stop().set("spool.cores=3").start();
    wait_until("three shards share them", || is_even(&broker.series("spool_partitions", ""), 3, 18));
}

#[test]
fn connections_spread_evenly() {
    let broker = Broker::start(&["spool.cores=4"]);
    let mut clients: Vec<_> = (0..18).map(|_| broker.client()).collect();
    clients.iter_mut().for_each(Client::ping);
    let counts = broker.series("spool_connections", "");
    assert!(is_even(&counts, 4, 18), "{counts:?}");
    drop(clients);
    wait_until("all are closed", || broker.metric("spool_connections") == 0);
}

#[test]
fn connections_move_to_their_partition_with_their_order_and_their_fetch_sessions() {
    let broker = Broker::start(&["spool.cores=3"]);
    let mut clients: Vec<_> = (0..3).map(|_| broker.client()).collect();
    let topic = clients[0].create("t", 1, &[]);
    let owner = broker.series("spool_partitions", "").iter().position(|count| *count == 1).unwrap();
    let fetch = |offset, id, epoch| {
        fetch_request(&topic, &[(0, offset)]).with_session_id(id).with_session_epoch(epoch)
    };
    let sessions: Vec<_> = clients.iter_mut().map(|c| c.call(&fetch(0, 0, 0), FETCH).session_id).collect();
    let (mut offset, mut epoch) = (0, 0);
    let mut round = || {
        epoch += 1;
        for (client, session) in clients.iter_mut().zip(&sessions) {
            let request = produce_request(&topic, &[(0, Batch::of(["v"]).encode())]);
            (0..5).for_each(|_| client.send(&request, PRODUCE));
            for _ in 0..5 {
                let reply = client.receive::<ProduceRequest>(PRODUCE);
                assert_eq!(reply.responses[0].partition_responses[0].base_offset, offset);
                offset += 1;
            }
            let reply = client.call(&fetch(offset - 5, *session, epoch), FETCH);
            assert_eq!((reply.error_code, reply.session_id), (0, *session));
            assert_eq!(values(records(&partitions(reply)[0])).len(), 5);
        }
    };
    wait_until("all are on the partition's shard", || {
        (0..10).for_each(|_| round());
        broker.series("spool_connections", "")[owner] == 3
    });
    round();
    assert_eq!(broker.metric("spool_connections_moved_total"), 2);
}

#[test]
fn each_shard_is_pinned_to_a_cpu_of_its_own() {
    let cpus = std::thread::available_parallelism().unwrap().get().min(4);
    let is_rationed = std::thread::available_parallelism().unwrap().get() < allowed_cpus();
    let pin = if is_rationed { "spool.pin=true" } else { "spool.pin=auto" };
    let broker = Broker::start(&[&format!("spool.cores={cpus}"), pin]);
    let masks = broker.thread_status("Cpus_allowed_list");
    let pinned: BTreeSet<u32> = masks.iter().filter_map(|mask| mask.parse().ok()).collect();
    assert_eq!(pinned.len(), cpus, "{masks:?}");
}

fn allowed_cpus() -> usize {
    rustix::thread::sched_getaffinity(None).unwrap().count() as usize
}

fn pinned_threads(broker: &Broker) -> usize {
    broker.thread_status("Cpus_allowed_list").iter().filter(|mask| mask.parse::<u32>().is_ok()).count()
}

/// Shows the process `./cgroup` as its cgroups, in a mount namespace of its own.
fn see_made_up_cgroups() -> std::io::Result<()> {
    let none = std::ptr::null();
    // SAFETY: the calls take flags, and strings that are static.
    let failed = unsafe {
        libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNS) != 0
            || libc::mount(c"cgroup".as_ptr(), c"/sys/fs/cgroup".as_ptr(), none, libc::MS_BIND, none.cast())
                != 0
    };
    if failed { Err(std::io::Error::last_os_error()) } else { Ok(()) }
}

#[test]
fn under_a_cpu_quota_shards_neither_pin_nor_poll_unless_told_to() {
    let setup = Setup::new(&[]).unset("spool.cores").confined(see_made_up_cgroups);
    for line in std::fs::read_to_string("/proc/self/cgroup").unwrap().lines() {
        let group = line.splitn(3, ':').last().unwrap();
        let files =
            [("cpu.max", "150000 100000"), ("cpu.cfs_quota_us", "150000"), ("cpu.cfs_period_us", "100000")];
        for folder in ["cgroup", "cgroup/cpu"].map(|mount| setup.home().join(format!("{mount}{group}"))) {
            std::fs::create_dir_all(&folder).unwrap();
            std::fs::write(folder.join("cgroup.controllers"), "cpu").unwrap();
            files.iter().for_each(|(name, text)| std::fs::write(folder.join(name), text).unwrap());
        }
    }
    let mut probe = spool_command();
    // SAFETY: it only makes system calls, which is allowed between fork and exec.
    unsafe { probe.current_dir(setup.home()).pre_exec(see_made_up_cgroups) };
    if allowed_cpus() == 1 || probe.output().is_err() {
        return skip("needs two CPUs, and user namespaces");
    }
    let broker = setup.start();
    assert!(broker.stdout().contains("cores: 1 (not pinned, not polling)"), "{}", broker.stdout());
    let topic = broker.client().create("t", 1, &[]);
    broker.client().fill(&topic, 0, 3, 10);
    assert_eq!(pinned_threads(&broker), 0);

    let broker = broker.stop().set("spool.pin=true").set("spool.spin.us=300").start();
    assert!(pinned_threads(&broker) > 0 && !broker.stdout().contains("not polling"), "{}", broker.stdout());
}

#[test]
fn pinning_can_be_switched_off() {
    let broker = Broker::start(&["spool.pin=false"]);
    assert!(broker.stdout().contains("cores: 2 (not pinned"), "{}", broker.stdout());
    assert!(allowed_cpus() == 1 || pinned_threads(&broker) == 0);
}

#[test]
fn by_default_there_is_a_shard_for_each_cpu_in_the_affinity_mask() {
    let one_cpu = || {
        let mut mask = rustix::thread::CpuSet::new();
        mask.set(rustix::thread::sched_getcpu());
        Ok(rustix::thread::sched_setaffinity(None, &mask)?)
    };
    let broker = Setup::new(&[]).unset("spool.cores").confined(one_cpu).start();
    assert_eq!(broker.series("spool_partitions", ""), [0]);
}

#[test]
fn an_idle_broker_neither_wakes_nor_spins() {
    let broker = Broker::start(&[]);
    let (mut producer, mut consumer) = (broker.client(), broker.client());
    let topic = producer.create("t", 4, &[]);
    producer.fill(&topic, 0, 10, 100);
    consumer.send(&fetch_request(&topic, &[(0, 10), (1, 0)]).with_max_wait_ms(FOR_EVER_MS), FETCH);

    let switches = || -> i64 {
        let counts = ["voluntary_ctxt_switches", "nonvoluntary_ctxt_switches"]
            .map(|field| broker.thread_status(field));
        counts.concat().iter().map(|count| count.parse::<i64>().unwrap()).sum()
    };
    wait_until("two seconds pass in sleep", || {
        let before = switches();
        std::thread::sleep(Duration::from_secs(2));
        (0..=20).contains(&(switches() - before))
            && broker.thread_status("State").iter().all(|state| !state.starts_with('R'))
    });
}
