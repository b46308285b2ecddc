//! Fetches committed batches from a partition's other replicas, whatever their roles. It blocks.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use crate::cluster::metadata::PartitionId;
use crate::io::net::{TcpStream, ToSocketAddrs};
use crate::protocol::ErrorCode;
use crate::protocol::batch::{self, BatchHeader, HEADER_LEN};
use crate::protocol::replica_fetch::{
    FOR_REPAIR, PartitionFetch, PartitionReply, ReplicaFetch, ReplicaReply,
};
use crate::security::{Guard, Stream};
use crate::storage::Compacted;

const TIMEOUT: Duration = Duration::from_secs(5);
const FETCH_BYTES: i32 = 4 << 20;

pub struct Peers {
    partition: PartitionId,
    node_id: i32,
    guard: Arc<Guard>,
    /// In the order in which they are asked.
    all: Vec<Peer>,
}

struct Peer {
    id: i32,
    address: String,
    stream: Option<Stream>,
}

/// At least one batch, each with its body, of which the first is the first that ends after the offset asked for.
pub struct Fetched {
    pub peer: i32,
    pub compacted: Compacted,
    pub batches: Vec<(BatchHeader, Bytes)>,
}

pub enum Miss {
    /// Retention or DeleteRecords has removed the records before this offset.
    Deleted(i64),
    Damaged,
    /// It is running, and so may have the records.
    Unreachable(String),
    Other(String),
}

impl Peers {
    pub fn new(
        partition: PartitionId,
        node_id: i32,
        addresses: impl Iterator<Item = (i32, String)>,
        guard: Arc<Guard>,
    ) -> Self {
        Self {
            partition,
            node_id,
            guard,
            all: addresses.map(|(id, address)| Peer { id, address, stream: None }).collect(),
        }
    }

    /// Asks each peer, or `only` that one, until one has batches that are `fit`.
    pub fn fetch(
        &mut self,
        offset: i64,
        only: Option<i32>,
        is_fit: impl Fn(&BatchHeader) -> bool,
    ) -> Result<Fetched, Miss> {
        let mut miss = Miss::Other("no other replica is running".to_owned());
        for index in 0..self.all.len() {
            if only.is_some_and(|only| only != self.all[index].id) {
                continue;
            }
            match self.fetch_from(index, offset, &is_fit) {
                Ok(fetched) => return Ok(fetched),
                Err(_) if matches!(miss, Miss::Deleted(_) | Miss::Unreachable(_)) => {}
                Err(another) => miss = another,
            }
        }
        Err(miss)
    }

    fn fetch_from(
        &mut self,
        index: usize,
        offset: i64,
        is_fit: impl Fn(&BatchHeader) -> bool,
    ) -> Result<Fetched, Miss> {
        let id = self.all[index].id;
        let failed = |why: &dyn std::fmt::Display| Miss::Other(format!("broker {id}: {why}"));
        let frame = self
            .call(index, offset, false)
            .map_err(|error| Miss::Unreachable(format!("broker {id}: {error}")))?;
        let mut found = None;
        let reply =
            ReplicaReply::parse(&frame).and_then(|reply| reply.each_partition(|part| found = Some(part)));
        let PartitionReply { error_code, high_watermark, log_start, provenance, records, .. } = reply
            .map(|()| found)
            .map_err(|why| failed(&why))?
            .ok_or_else(|| failed(&"it does not answer for the partition"))?;
        match ErrorCode::try_from_code(error_code) {
            Some(ErrorCode::OffsetOutOfRange) if log_start > offset => return Err(Miss::Deleted(log_start)),
            Some(ErrorCode::KafkaStorageError) => return Err(Miss::Damaged),
            Some(code) => return Err(failed(&code)),
            None => {}
        }
        let provenance = provenance.ok_or_else(|| failed(&"it tells nothing of its log"))?;
        let (mut batches, mut next, mut is_damaged) = (Vec::new(), offset, true);
        for (header, bytes) in batch::batches(records).map_while(Result::ok) {
            let follows = header.base_offset == next
                || (next..provenance.compacted_before).contains(&header.base_offset)
                || (batches.is_empty() && (header.base_offset..header.next_offset()).contains(&offset));
            let has_its_epoch =
                provenance.epoch_at(header.base_offset).is_none_or(|due| due == header.leader_epoch);
            is_damaged = !(follows
                && has_its_epoch
                && header.last_offset_delta >= 0
                && batch::crc_matches(&header, bytes));
            if is_damaged || header.next_offset() > high_watermark || !is_fit(&header) {
                break;
            }
            next = header.next_offset();
            batches.push((header, frame.slice_ref(&bytes[HEADER_LEN..])));
        }
        if batches.is_empty() && is_damaged {
            // It may not know.
            let _ = self.call(index, offset, true);
            return Err(Miss::Damaged);
        } else if batches.is_empty() {
            return Err(failed(&"its records there are not committed, or are of another leader epoch"));
        }
        let compacted =
            Compacted { gaps_before: provenance.compacted_before, purged_before: provenance.purged_before };
        Ok(Fetched { peer: id, compacted, batches })
    }

    fn call(&mut self, index: usize, offset: i64, found_damage: bool) -> io::Result<Bytes> {
        let (partition, mut request) = (self.partition, Vec::new());
        ReplicaFetch {
            correlation_id: 0,
            replica_id: self.node_id,
            broker_epoch: -1,
            max_wait_ms: 0,
            min_bytes: 0,
            max_bytes: FETCH_BYTES,
            partition_max_bytes: FETCH_BYTES,
            session_id: 0,
            session_epoch: 0,
            partitions: &[PartitionFetch {
                partition,
                leader_epoch: FOR_REPAIR,
                offset,
                last_epoch: -1,
                log_start: -1,
                found_damage,
            }],
        }
        .write(&mut request);
        let peer = &mut self.all[index];
        let open = peer.stream.take().filter(|stream| !stream.is_expiring());
        let mut stream = open.map_or_else(|| connect(&peer.address, &self.guard), Ok)?;
        let (mut size, mut frame) = ([0; 4], Vec::new());
        stream
            .write_all(&request)
            .and_then(|()| stream.flush())
            .and_then(|()| stream.read_exact(&mut size))?;
        // Memory is taken only as the bytes arrive.
        let size = u64::from(u32::from_be_bytes(size));
        if (Read::by_ref(&mut stream).take(size).read_to_end(&mut frame)? as u64) < size {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        peer.stream = Some(stream);
        Ok(frame.into())
    }
}

fn connect(name: &str, guard: &Guard) -> io::Result<Stream> {
    let mut outcome = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in name.to_socket_addrs()? {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, TIMEOUT));
    }
    let stream = guard.dialer.secure(outcome?, name, TIMEOUT)?;
    stream.socket().set_read_timeout(Some(TIMEOUT))?;
    stream.socket().set_write_timeout(Some(TIMEOUT)).map(|()| stream)
}
