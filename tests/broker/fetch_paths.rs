//! The five fetch paths carry the same bytes: cached, cold, and to a reader that is slow.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::path::Path;

use kafka_protocol::messages::FetchRequest;
use rustix::fs::Advice;

use crate::support::*;

const FETCHED: &str = "spool_fetch_bytes_total";

/// Asks the kernel to drop a file's pages, and tells whether it did: a tmpfs cannot.
fn evict(path: &Path) -> bool {
    let file = File::open(path).unwrap();
    file.sync_all().unwrap();
    rustix::fs::fadvise(&file, 0, None, Advice::DontNeed).unwrap();
    let length = file.metadata().unwrap().len() as usize;
    let mut resident = vec![0; length.div_ceil(rustix::param::page_size())];
    // SAFETY: the mapping is never read, and `resident` has a byte for each of its pages.
    unsafe {
        let mapping =
            libc::mmap(std::ptr::null_mut(), length, libc::PROT_READ, libc::MAP_SHARED, file.as_raw_fd(), 0);
        assert_eq!(libc::mincore(mapping, length, resident.as_mut_ptr()), 0);
        libc::munmap(mapping, length);
    }
    resident.iter().all(|page| page & 1 == 0)
}

/// Two partitions of several segments, with batches from a few bytes to most of a megabyte.
fn backlog(path: &str) -> (Broker, Topic) {
    let broker = Broker::start(&[&format!("spool.fetch.path={path}"), "log.segment.bytes=1500000"]);
    let mut client = broker.client();
    let topic = client.create("t", 2, &[]);
    for partition in 0..2 {
        for (count, size) in [(3, 1), (3, 900_000), (20, 4096), (3, 70_000), (3, 100)] {
            client.fill(&topic, partition, count, size);
        }
    }
    (broker, topic)
}

fn serves_the_bytes_on_disk(path: &str) {
    let (broker, topic) = backlog(path);
    let logs = [0, 1].map(|partition| log_bytes(&broker.setup.folder(&topic, partition)));
    let total = (logs[0].len() + logs[1].len()) as u64;
    let read_all = |broker: &Broker, state: &str| {
        // Connections alternate between the shards, so each partition is read from both.
        for mut client in [broker.client(), broker.client()] {
            for (partition, log) in logs.iter().enumerate() {
                assert!(
                    client.read_bytes(&topic, partition as i32) == *log,
                    "{state}: partition {partition} differs"
                );
            }
        }
    };

    read_all(&broker, "cached");
    wait_until("the bytes are counted", || broker.metric(FETCHED) >= 2 * total);
    if path == "auto" {
        assert!(broker.path_metric(FETCHED, "sendfile") + broker.path_metric(FETCHED, "splice") > total);
    } else {
        assert_eq!(broker.path_metric(FETCHED, path), broker.metric(FETCHED));
    }

    let broker = broker.stop().start();
    let segments = [0, 1].map(|partition| files(&broker.setup.folder(&topic, partition), "log")).concat();
    // Looking up a batch starts the kernel's readahead, which can bring the bytes in before they are sent.
    wait_until("a fetch finds its bytes on the disk alone", || {
        let evicted = segments.iter().filter(|segment| evict(segment)).count();
        read_all(&broker, "cold");
        evicted < segments.len() || broker.metric("spool_fetch_cold_bytes_total") > 0
    });
}

fn resumes_for_a_slow_reader(path: &str) {
    let (broker, topic) = backlog(path);
    let broker = broker.stop().set("socket.send.buffer.bytes=8192").start();
    let logs = [0, 1].map(|partition| log_bytes(&broker.setup.folder(&topic, partition)));
    let request = fetch_request(&topic, &[(0, 0), (1, 0)]);
    let (mut slow, mut leaver) = (broker.client(), broker.client());
    for client in [&mut slow, &mut leaver] {
        client.send(&request, FETCH);
        client.send(&request, FETCH);
        client.stream.peek(&mut [0]).unwrap();
    }
    // Both replies are now stuck on full sockets. One reader leaves in the middle of its own, and what it
    // left in a pipe or a buffer must not reach anyone else.
    leaver.stream.read_exact(&mut [0; 5000]).unwrap();
    drop(leaver);
    for mut other in [broker.client(), broker.client()] {
        assert!(other.read_bytes(&topic, 1) == logs[1]);
    }
    for _ in 0..2 {
        for (data, log) in partitions(slow.receive::<FetchRequest>(FETCH)).iter().zip(&logs) {
            assert!(records(data).len() > 900_000 && log.starts_with(records(data)));
        }
    }
}

fn follows_a_growing_log(path: &str) {
    let broker = Broker::start(&[&format!("spool.fetch.path={path}"), "log.segment.bytes=100000"]);
    let (mut producer, mut consumer) = (broker.client(), broker.client());
    let topic = producer.create("t", 1, &[]);
    let mut random = Random(2);
    for offset in 0..60 {
        let size = 1 << random.below(16);
        let sent = producer.fill(&topic, 0, 1, size);
        assert!(values(records(&consumer.fetch(&topic, 0, offset))) == sent, "offset {offset}");
    }
    assert!(broker.path_metric(FETCHED, if path == "auto" { "memory" } else { path }) > 0);
}

fn finishes_a_reply_whose_segment_is_deleted(path: &str) {
    let broker = Broker::start(&[
        &format!("spool.fetch.path={path}"),
        "log.segment.bytes=1000000",
        "log.retention.bytes=1500000",
        "log.retention.check.interval.ms=20",
        "log.segment.delete.delay.ms=0",
        "socket.send.buffer.bytes=8192",
    ]);
    let (mut producer, mut consumer) = (broker.client(), broker.client());
    let topic = producer.create("t", 1, &[]);
    let sent = producer.fill(&topic, 0, 1, 900_000);
    consumer.send(&fetch_request(&topic, &[(0, 0)]), FETCH);
    consumer.stream.peek(&mut [0]).unwrap();
    producer.fill(&topic, 0, 3, 900_000);
    let folder = broker.setup.folder(&topic, 0);
    wait_until("the first segment is gone", || {
        base_offset(&files(&folder, "log")[0]) > 0 && files(&folder, "deleted").is_empty()
    });
    assert!(values(records(&partitions(consumer.receive::<FetchRequest>(FETCH))[0])) == sent);
}

macro_rules! for_each_path {
    ($($path:ident),*) => {$(
        mod $path {
            #[test]
            fn serves_the_bytes_on_disk() {
                super::serves_the_bytes_on_disk(stringify!($path));
            }

            #[test]
            fn resumes_for_a_slow_reader() {
                super::resumes_for_a_slow_reader(stringify!($path));
            }

            #[test]
            fn follows_a_growing_log() {
                super::follows_a_growing_log(stringify!($path));
            }

            #[test]
            fn finishes_a_reply_whose_segment_is_deleted() {
                super::finishes_a_reply_whose_segment_is_deleted(stringify!($path));
            }
        }
    )*};
}

for_each_path!(auto, sendfile, splice, mmap, copy);
