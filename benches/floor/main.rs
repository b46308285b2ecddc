//! The floor: the least that any broker has to do, to show how far from the hardware the real ones are.
//!
//!     floor PORT [POLL_MICROSECONDS]
//!
//! On one thread it receives, checks each batch's CRC, writes and answers, or calls `sendfile`. For a topic
//! with `flush.messages` it also syncs one journal for each turn of its loop. It blocks wherever that is
//! cheapest, trusts its client, and has no recovery. It takes only the requests of `spool bench`, on loopback,
//! and keeps its records in unnamed files in the current directory.

mod log;
mod setup;

use std::collections::HashMap;
use std::error::Error;
use std::fs::File;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use bytes::{Buf, BufMut};
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::net::{RecvFlags, SendFlags};

use log::Topic;

type Result<T> = std::result::Result<T, Box<dyn Error>>;
type Topics = HashMap<Vec<u8>, Topic>;

const BUFFER_BYTES: usize = 4 << 20;
const JOURNAL_BYTES: u64 = 32 << 20;
/// A range up to this size is copied, to leave in one write with its header.
const SMALL_RANGE: usize = 16 << 10;
const LONGEST_WAIT: Duration = Duration::from_millis(100);

struct Connection {
    socket: TcpStream,
    received: Vec<u8>,
    replies: Vec<u8>,
    /// A fetch at the end of the log, and when it came.
    waiting: Option<(Vec<u8>, Instant)>,
}

fn take<'a>(bytes: &mut &'a [u8], len: usize) -> &'a [u8] {
    bytes.split_off(..len).expect("the request is whole")
}

fn string<'a>(bytes: &mut &'a [u8]) -> &'a [u8] {
    let len = bytes.get_i16().max(0);
    take(bytes, len as usize)
}

/// Returns the correlation id and the body.
fn split_header(mut frame: &[u8]) -> (i32, &[u8]) {
    frame.advance(4);
    let correlation_id = frame.get_i32();
    string(&mut frame);
    (correlation_id, frame)
}

fn set_size(replies: &mut [u8], start: usize, more: usize) {
    let size = (replies.len() - start - 4 + more) as u32;
    replies[start..start + 4].copy_from_slice(&size.to_be_bytes());
}

/// Produce 7, for one topic.
fn produce(frame: &[u8], topics: &mut Topics, replies: &mut Vec<u8>, journal: &mut Vec<u8>) -> Result<()> {
    let ((correlation_id, mut body), start) = (split_header(frame), replies.len());
    body.advance(2 + 2 + 4 + 4);
    let (name, partitions) = (string(&mut body), body.get_u32());
    let topic = topics.get_mut(name).ok_or("no such topic")?;
    [0, correlation_id, 1].into_iter().for_each(|field| replies.put_i32(field));
    replies.put_i16(name.len() as i16);
    replies.put_slice(name);
    replies.put_u32(partitions);
    for _ in 0..partitions {
        let (index, len) = (body.get_u32(), body.get_u32());
        let batch = take(&mut body, len as usize);
        if crc32c::crc32c(&batch[21..]) != (&batch[17..]).get_u32() {
            return Err("a batch's CRC does not match".into());
        }
        journal.extend_from_slice(if topic.is_durable { batch } else { &[] });
        let base_offset = topic.append(index as usize, batch)?;
        replies.put_u32(index);
        replies.put_i16(0);
        [base_offset, -1, 0].into_iter().for_each(|field| replies.put_i64(field));
    }
    replies.put_i32(0);
    set_size(replies, start, 0);
    Ok(())
}

/// Fetch 10, for one partition. Returns false, having sent nothing, if it `may_wait` and there are no records.
fn fetch(frame: &[u8], topics: &Topics, mut socket: &TcpStream, may_wait: bool) -> Result<bool> {
    let (correlation_id, mut body) = split_header(frame);
    body.advance(4 * 4 + 1 + 4 + 4 + 4);
    let name = string(&mut body);
    let (1, index, _, offset, _, max_bytes) =
        (body.get_u32(), body.get_u32(), body.get_i32(), body.get_i64(), body.get_i64(), body.get_u32())
    else {
        return Err("the floor fetches one partition at a time".into());
    };
    let partition = &topics.get(name).ok_or("no such topic")?.partitions[index as usize];
    let range = partition.find(offset, max_bytes as usize);
    if range.is_none() && may_wait {
        return Ok(false);
    }
    let (mut reply, len) = (Vec::with_capacity(SMALL_RANGE + 512), range.map_or(0, |(_, _, len)| len));
    [0, correlation_id, 0].into_iter().for_each(|field| reply.put_i32(field));
    reply.put_slice(&[0, 0, 0, 0, 0, 0, 0, 0, 0, 1]);
    reply.put_i16(name.len() as i16);
    reply.put_slice(name);
    [1, index].into_iter().for_each(|field| reply.put_u32(field));
    reply.put_i16(0);
    [partition.end, partition.end, partition.start()].into_iter().for_each(|field| reply.put_i64(field));
    [0, len as u32].into_iter().for_each(|field| reply.put_u32(field));
    set_size(&mut reply, 0, len);
    match range {
        Some((file, mut position, len)) if len > SMALL_RANGE => {
            rustix::net::send(socket, &reply, SendFlags::MORE)?;
            let end = position + len as u64;
            while let left @ 1.. = end - position {
                rustix::fs::sendfile(socket, file, Some(&mut position), left as usize)?;
            }
        }
        _ => {
            let head = reply.len();
            reply.resize(head + len, 0);
            range.map(|(file, position, _)| file.read_exact_at(&mut reply[head..], position)).transpose()?;
            socket.write_all(&reply)?;
        }
    }
    Ok(true)
}

impl Connection {
    /// Returns false once the client has gone.
    fn receive(&mut self, topics: &mut Topics, journal: &mut Vec<u8>) -> Result<bool> {
        // A large frame is read to its end and no further, so that nothing of the next has to be moved.
        let Self { socket, received, replies, waiting } = self;
        let missing =
            received.first_chunk().map(|size| 4 + u32::from_be_bytes(*size) as usize - received.len());
        let room = &mut received.spare_capacity_mut()[..missing.unwrap_or(0).max(64 << 10)];
        let Ok(((bytes @ [_, ..], _), _)) = rustix::net::recv(&*socket, room, RecvFlags::empty()) else {
            return Ok(false);
        };
        let len = bytes.len() + received.len();
        // SAFETY: `recv` has just filled that much of the spare capacity.
        unsafe { received.set_len(len) };
        let mut rest = &received[..];
        while let Some((size, after)) = rest.split_first_chunk()
            && let Some((frame, after)) = after.split_at_checked(u32::from_be_bytes(*size) as usize)
        {
            match (&frame[..]).get_i16() {
                0 => produce(frame, topics, replies, journal)?,
                1 => *waiting = Some((frame.to_vec(), Instant::now())),
                _ => setup::answer(frame, topics, socket.local_addr()?.port(), replies)?,
            }
            rest = after;
        }
        received.drain(..len - rest.len());
        Ok(true)
    }
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let port: u16 = arguments.next().ok_or("usage: floor PORT [POLL_MICROSECONDS]")?.parse()?;
    let poll_for = Duration::from_micros(arguments.next().map_or(Ok(0), |text| text.parse())?);
    let (listener, poller) =
        (TcpListener::bind(("127.0.0.1", port))?, epoll::create(epoll::CreateFlags::empty())?);
    epoll::add(&poller, &listener, EventData::new_u64(0), EventFlags::IN)?;
    let (mut connections, mut topics, mut made) = (HashMap::<u64, Connection>::new(), Topics::new(), 0);
    let (journal_file, mut journal, mut journal_end): (File, _, _) =
        (tempfile::tempfile_in(".")?, Vec::new(), 0);
    let (mut events, mut last_event) = (Vec::with_capacity(256), Instant::now());
    loop {
        let wait = if last_event.elapsed() < poll_for { Duration::ZERO } else { LONGEST_WAIT };
        events.clear();
        epoll::wait(&poller, spare_capacity(&mut events), Some(&Timespec::try_from(wait)?))?;
        for token in events.iter().map(|event| event.data.u64()) {
            last_event = Instant::now();
            if let Some(connection) = connections.get_mut(&token) {
                if !connection.receive(&mut topics, &mut journal)? {
                    connections.remove(&token);
                }
                continue;
            }
            let (socket, received) = (listener.accept()?.0, Vec::with_capacity(BUFFER_BYTES));
            made += 1;
            socket.set_nodelay(true)?;
            epoll::add(&poller, &socket, EventData::new_u64(made), EventFlags::IN)?;
            connections.insert(made, Connection { socket, received, replies: Vec::new(), waiting: None });
        }
        topics.values_mut().try_for_each(Topic::write_staged)?;
        if !journal.is_empty() {
            journal_file.write_all_at(&journal, journal_end).and_then(|()| journal_file.sync_data())?;
            journal_end = (journal_end + journal.len() as u64).next_multiple_of(4096) % JOURNAL_BYTES;
            journal.clear();
        }
        // Readers first. A client that has gone is noticed by the next `receive`.
        for Connection { socket, waiting, .. } in connections.values_mut() {
            waiting.take_if(|(frame, since)| {
                fetch(frame, &topics, socket, since.elapsed() < LONGEST_WAIT).unwrap_or_else(|error| {
                    eprintln!("{error}");
                    socket.shutdown(std::net::Shutdown::Both).is_ok()
                })
            });
        }
        for Connection { socket, replies, .. } in connections.values_mut() {
            let _ = socket.write_all(replies);
            replies.clear();
        }
    }
}
