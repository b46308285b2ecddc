//! Clients that stall, or send without reading, are held back, timed out, and starve no one.

use std::io::Write;
use std::time::Duration;

use kafka_protocol::messages::{FetchRequest, ProduceRequest};

use crate::support::*;

/// One shard, so that the well-behaved client shares a core with the others.
fn start(settings: &[&str]) -> (Broker, Client, Topic) {
    let broker = Broker::start(&[&["spool.cores=1"], settings].concat());
    let mut client = broker.client();
    let topic = client.create("t", 2, &[]);
    (broker, client, topic)
}

#[test]
fn a_stalled_frame_times_out_and_an_idle_connection_does_not() {
    let (broker, mut idle, _) = start(&["spool.stall.timeout.ms=300"]);
    let beginnings: [&[u8]; 4] =
        [&[0, 0], &[0, 0, 0, 50], &[0, 0, 0, 50, 0, 3, 0], &[0, 0x80, 0, 0, 0, 0, 0, 9]];
    let mut stalled = beginnings.map(|bytes| {
        let mut client = broker.client();
        client.offer(bytes);
        client
    });
    for (client, bytes) in stalled.iter_mut().zip(beginnings) {
        client.expect_closed(&format!("stalled after {bytes:?}"));
    }
    idle.ping();
}

#[test]
fn a_trickle_does_not_keep_a_frame_alive() {
    let (broker, _, _) = start(&["spool.stall.timeout.ms=300"]);
    let mut client = broker.client();
    client.offer(&[0, 0x80, 0, 0, 0, 0, 0, 9]);
    wait_until("the broker hangs up", || client.stream.write_all(&[0]).is_err());
}

#[test]
fn a_trickle_loses_scarce_memory_long_before_the_timeout() {
    // The whole timeout is longer than the test's patience, and a tenth of it is not.
    let (broker, _, _) = start(&["spool.stall.timeout.ms=70000", "spool.memory.bytes=4194304"]);
    let mut client = broker.client();
    client.offer(&[&9_000_000_i32.to_be_bytes()[..], &vec![0; 3_000_000]].concat());
    wait_until("the broker hangs up", || client.stream.write_all(&[0]).is_err());
}

#[test]
fn a_long_poll_ends_with_its_connection() {
    let (broker, client, topic) = start(&[]);
    drop(client);
    let poll = framed(&encode(&fetch_request(&topic, &[(0, 0)]).with_max_wait_ms(FOR_EVER_MS), FETCH, 1));
    (0..20).for_each(|_| broker.client().offer(&poll));
    broker.client().ping();
    wait_until("the connections are gone", || broker.metric("spool_connections") == 0);
}

#[test]
fn a_fetch_of_more_partitions_than_descriptors_gets_them_all_in_turn() {
    let limit = || {
        let limit = rustix::process::Rlimit { current: Some(128), maximum: Some(128) };
        Ok(rustix::process::setrlimit(rustix::process::Resource::Nofile, limit)?)
    };
    let broker = Setup::new(&["spool.cores=1"]).confined(limit).start();
    let mut client = broker.client();
    let topic = client.create("t", 150, &[]);
    (0..150).for_each(|partition| drop(client.fill(&topic, partition, 1, 10)));
    let mut unread: Vec<_> = (0..150).map(|partition| (partition, 0)).collect();
    wait_until("every partition is read", || {
        for data in partitions(client.call(&fetch_request(&topic, &unread), FETCH)) {
            unread.retain(|(partition, _)| *partition != data.partition_index || records(&data).is_empty());
        }
        unread.is_empty()
    });
}

#[test]
fn a_long_poll_is_not_a_stall() {
    let (_broker, mut client, topic) = start(&["spool.stall.timeout.ms=200"]);
    let request = fetch_request(&topic, &[(0, 0)]).with_max_wait_ms(500);
    let frames = [(); 2].map(|()| client.frame(&request, FETCH));
    client.offer(&frames.concat());
    for _ in frames {
        assert_eq!(partitions(client.receive::<FetchRequest>(FETCH))[0].error_code, 0);
    }
}

#[test]
fn stalled_frames_that_claim_the_whole_budget_give_way_to_a_large_request() {
    let (broker, mut client, topic) = start(&[
        "spool.stall.timeout.ms=2000",
        "spool.memory.bytes=16000000",
        "socket.request.max.bytes=8000000",
    ]);
    let mut stalled: Vec<_> = (0..3).map(|_| broker.client()).collect();
    for client in &mut stalled {
        client.ping();
        client.offer(&[&7_900_000_i32.to_be_bytes()[..], &header::<ProduceRequest>(PRODUCE, 1)].concat());
    }
    let sent = client.fill(&topic, 0, 1, 900_000);
    assert!(client.read_values(&topic, 0) == sent);
    stalled.iter_mut().for_each(|client| client.expect_closed("a stalled frame"));
}

#[test]
fn producers_that_together_exceed_the_budget_all_finish() {
    let (broker, mut client, topic) =
        start(&["spool.memory.bytes=4194304", "socket.request.max.bytes=1100000"]);
    let request = &produce_request(&topic, &[(0, Batch::of([noise(0, 900_000)]).encode())]);
    std::thread::scope(|scope| {
        for mut producer in (0..12).map(|_| broker.client()) {
            scope.spawn(move || {
                (0..4).for_each(|_| producer.send(request, PRODUCE));
                for _ in 0..4 {
                    assert_eq!(
                        producer.receive::<ProduceRequest>(PRODUCE).responses[0].partition_responses[0]
                            .error_code,
                        0
                    );
                }
            });
        }
    });
    assert_eq!(client.offset(&topic, 0, LATEST), 48);
    assert!(broker.metric("spool_memory_used_bytes") <= 4_194_304);
}

/// Sends `frame` over and over, reading nothing, until the broker stops taking it.
fn flood(client: &mut Client, frame: &[u8]) {
    const MORE_THAN_ANY_BUFFERS: usize = 64 << 20;
    let burst = frame.repeat(1000);
    client.stream.set_write_timeout(Some(Duration::from_millis(500))).unwrap();
    let held_back =
        (0..MORE_THAN_ANY_BUFFERS / burst.len()).any(|_| client.stream.write_all(&burst).is_err());
    assert!(held_back, "the broker kept reading from a client that reads nothing");
}

#[test]
fn clients_that_never_read_are_held_back_and_others_are_served() {
    for path in ["auto", "copy"] {
        let (broker, mut client, topic) =
            start(&["spool.stall.timeout.ms=600000", &format!("spool.fetch.path={path}")]);
        let sent = client.fill(&topic, 0, 1, 900_000);
        let before = broker.resident_bytes();
        let frames = [
            encode(&fetch_request(&topic, &[(0, 0)]), FETCH, 1),
            encode(&metadata_request(&["t"], false), METADATA, 1),
            encode(&produce_request(&topic, &[(1, Batch::of(["x"]).encode())]), PRODUCE, 1),
        ];
        let mut deaf = [(); 3].map(|()| broker.client());
        std::thread::scope(|scope| {
            for (client, frame) in deaf.iter_mut().zip(&frames) {
                rustix::net::sockopt::set_socket_send_buffer_size(&client.stream, 65_536).unwrap();
                scope.spawn(move || flood(client, &framed(frame)));
            }
        });
        assert!(client.read_values(&topic, 0) == sent);
        client.fill(&topic, 0, 1, 900_000);
        let growth = broker.resident_bytes().saturating_sub(before);
        assert!(growth < 64 << 20, "{path}: three deaf clients took {growth} bytes");
    }
}

#[test]
fn a_reply_left_unread_times_out_on_every_path() {
    for path in ["auto", "sendfile", "splice", "mmap", "copy"] {
        let (broker, mut client, topic) = start(&[&format!("spool.fetch.path={path}")]);
        client.fill(&topic, 0, 1, 900_000);
        let broker = broker.stop().set("spool.stall.timeout.ms=300").start();
        let mut deaf = broker.client();
        deaf.offer(&framed(&encode(&fetch_request(&topic, &[(0, 0)]), FETCH, 1)).repeat(20));
        let _ = deaf.stream.peek(&mut [0]);
        wait_until(&format!("{path} gives up on the client"), || broker.metric("spool_connections") == 0);
        broker.client().ping();
    }
}

#[test]
fn running_out_of_descriptors_turns_clients_away_without_harm() {
    let limit = || {
        let limit = rustix::process::Rlimit { current: Some(100), maximum: Some(100) };
        Ok(rustix::process::setrlimit(rustix::process::Resource::Nofile, limit)?)
    };
    let broker = Setup::new(&["spool.cores=1", "socket.listen.backlog.size=128"]).confined(limit).start();
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let mut sent = client.fill(&topic, 0, 1, 10);
    let mut crowd: Vec<_> = (0..110).map(|_| broker.client()).collect();
    crowd.last_mut().unwrap().expect_closed("no descriptor is left");
    sent.extend(client.fill(&topic, 0, 1, 10));
    drop(crowd);
    wait_until("a new client is served", || {
        let mut newcomer = broker.client();
        newcomer.offer(&framed(&encode(&metadata_request(&[], false), METADATA, 1)));
        newcomer.read_frame().is_ok()
    });
    assert_eq!(client.read_values(&topic, 0), sent);
}
