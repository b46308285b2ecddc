//! Thread-per-core: any connection reaches any partition, work spreads evenly, and rest is rest.

use std::collections::BTreeSet;
use std::time::Duration;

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
fn each_shard_is_pinned_to_a_cpu_of_its_own() {
    let cpus = std::thread::available_parallelism().unwrap().get().min(4);
    let broker = Broker::start(&[&format!("spool.cores={cpus}")]);
    let masks = broker.thread_status("Cpus_allowed_list");
    let pinned: BTreeSet<u32> = masks.iter().filter_map(|mask| mask.parse().ok()).collect();
    assert_eq!(pinned.len(), cpus, "{masks:?}");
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
