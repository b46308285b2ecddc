//! Writes to very many partitions of any Kafka broker over very many connections, and prints the requests a second.
//!
//!     crowd_load HOST:PORT TOPIC PARTITIONS CONNECTIONS BUSY RECORDS WARMUP_SECONDS AMOUNT
//!
//! The topic must exist. Each connection has its own share of the partitions, and first writes once to each of
//! them, again and again until the broker takes it; that is all with an amount of `0s`. Then the first `BUSY`
//! connections send five requests at a time, to one of their partitions after another, while the rest idle. A
//! request has `RECORDS` records of 1 KiB. The amount is in seconds, as `3s`, or in bytes. Every reply is checked.
//!
//! `spool bench` keeps a ledger for each pair of a producer and a partition, which a crowd would make too large.

mod wire;

use std::io::{BufReader, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use kafka_protocol::records::{Compression, Record, RecordBatchEncoder, RecordEncodeOptions, TimestampType};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};

use wire::{Result, frame, receive, string};

const IN_FLIGHT: usize = 5;
/// How long the broker may take to serve every partition.
const PATIENCE: Duration = Duration::from_secs(900);

fn batch(records: i64) -> Result<BytesMut> {
    let timestamp = std::time::UNIX_EPOCH.elapsed()?.as_millis() as i64;
    let record = |offset| Record {
        transactional: false,
        control: false,
        delete_horizon: false,
        partition_leader_epoch: -1,
        producer_id: -1,
        producer_epoch: -1,
        timestamp_type: TimestampType::Creation,
        offset,
        // The encoder starts a new batch wherever offset and sequence part.
        sequence: offset as i32 - 1,
        timestamp,
        key: None,
        value: Some(Bytes::from_static(&[b'v'; 1024])),
        headers: Default::default(),
    };
    let (mut bytes, options) =
        (BytesMut::new(), RecordEncodeOptions { version: 2, compression: Compression::None });
    RecordBatchEncoder::encode(&mut bytes, &(0..records).map(record).collect::<Vec<_>>(), &options)?;
    Ok(bytes)
}

struct Producer {
    socket: BufReader<TcpStream>,
    partitions: std::iter::Cycle<std::iter::StepBy<std::ops::Range<usize>>>,
    unanswered: usize,
}

struct Crowd {
    producers: Vec<Producer>,
    /// `IN_FLIGHT` times Produce 7, each with its partition at `partition_at`.
    requests: Vec<u8>,
    partition_at: usize,
    reply: Vec<u8>,
}

impl Crowd {
    fn send(&mut self, producer: usize, partition: usize, count: usize) -> Result<()> {
        let len = self.requests.len() / IN_FLIGHT;
        for request in self.requests.chunks_mut(len) {
            request[self.partition_at..][..4].copy_from_slice(&(partition as u32).to_be_bytes());
        }
        self.producers[producer].unanswered = count;
        Ok(self.producers[producer].socket.get_mut().write_all(&self.requests[..count * len])?)
    }

    fn send_next(&mut self, producer: usize) -> Result<()> {
        let partition = self.producers[producer].partitions.next().ok_or("a connection has no partition")?;
        self.send(producer, partition, IN_FLIGHT)
    }

    /// Returns the error code, which three offsets and the throttle time follow.
    fn receive(&mut self, producer: usize) -> Result<i16> {
        self.producers[producer].unanswered -= 1;
        let reply = receive(&mut self.producers[producer].socket, &mut self.reply)?;
        let tail: &[u8; 30] = reply.last_chunk().ok_or("a reply is too short")?;
        Ok(i16::from_be_bytes([tail[0], tail[1]]))
    }

    fn touch_all(&mut self, partitions: usize) -> Result<()> {
        let (limit, count) = (Instant::now() + PATIENCE, self.producers.len());
        for first in (0..partitions).step_by(count) {
            let mut left: Vec<_> = (first..partitions.min(first + count)).collect();
            while !left.is_empty() {
                left.iter().try_for_each(|partition| self.send(partition % count, *partition, 1))?;
                for partition in std::mem::take(&mut left) {
                    match self.receive(partition % count)? {
                        0 => {}
                        _ if Instant::now() < limit => left.push(partition),
                        code => return Err(format!("partition {partition} has error {code}").into()),
                    }
                }
                std::thread::sleep(Duration::from_millis(if left.is_empty() { 0 } else { 10 }));
            }
        }
        Ok(())
    }

    /// Returns the requests a second, until `is_over` with the time and the count of requests so far.
    fn run(&mut self, poller: &impl std::os::fd::AsFd, is_over: impl Fn(f64, usize) -> bool) -> Result<f64> {
        let (started, mut answered, mut events) = (Instant::now(), 0, Vec::with_capacity(256));
        while !is_over(started.elapsed().as_secs_f64(), answered) {
            events.clear();
            epoll::wait(poller, spare_capacity(&mut events), None)?;
            for producer in events.iter().map(|event| event.data.u64() as usize) {
                loop {
                    let code = self.receive(producer)?;
                    if code != 0 {
                        return Err(format!("a request failed with error {code}").into());
                    }
                    answered += 1;
                    if self.producers[producer].socket.buffer().is_empty() {
                        break;
                    }
                }
                if self.producers[producer].unanswered == 0 {
                    self.send_next(producer)?;
                }
            }
        }
        Ok(answered as f64 / started.elapsed().as_secs_f64())
    }
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [address, topic, partitions, connections, busy, records, warmup, amount] = &arguments[..] else {
        return Err(
            "usage: crowd_load HOST:PORT TOPIC PARTITIONS CONNECTIONS BUSY RECORDS WARMUP_SECONDS AMOUNT"
                .into(),
        );
    };
    let (partitions, connections, busy): (usize, usize, usize) =
        (partitions.parse()?, connections.parse()?, busy.parse()?);
    let (batch, one) = (batch(records.parse()?)?, 1i32.to_be_bytes());
    let (no_transaction_and_all_acks, timeout_ms) = ([0xff; 4], 120_000i32.to_be_bytes());
    let size = (batch.len() as i32).to_be_bytes();
    let request = frame(
        0,
        7,
        &[&no_transaction_and_all_acks, &timeout_ms, &one, &string(topic), &one, &[0; 4], &size, &batch],
    );
    let connect = |number| {
        let socket = TcpStream::connect(address)?;
        socket.set_nodelay(true).and(socket.set_read_timeout(Some(PATIENCE)))?;
        let partitions = (number..partitions).step_by(connections).cycle();
        Ok(Producer { socket: BufReader::with_capacity(1024, socket), partitions, unanswered: 0 })
    };
    let mut crowd = Crowd {
        producers: (0..connections).map(connect).collect::<Result<_>>()?,
        requests: request.repeat(IN_FLIGHT),
        partition_at: request.len() - batch.len() - 8,
        reply: Vec::new(),
    };
    crowd.touch_all(partitions)?;
    if amount == "0s" {
        return Ok(());
    }

    let poller = epoll::create(epoll::CreateFlags::empty())?;
    for producer in 0..busy {
        let socket = crowd.producers[producer].socket.get_ref();
        epoll::add(&poller, socket, EventData::new_u64(producer as u64), EventFlags::IN)?;
        crowd.send_next(producer)?;
    }
    let (warmup, limit): (f64, f64) = (warmup.parse()?, amount.trim_end_matches('s').parse()?);
    crowd.run(&poller, |seconds, _| seconds >= warmup)?;
    let done =
        |seconds, requests| if amount.ends_with('s') { seconds } else { (requests * batch.len()) as f64 };
    println!("{:.0}", crowd.run(&poller, |seconds, requests| done(seconds, requests) >= limit)?);
    Ok(())
}
