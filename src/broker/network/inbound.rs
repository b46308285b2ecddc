//! Cuts a connection's bytes into frames.
//!
//! Small frames are read many at a time through the core's scratch buffer, and never wait for
//! memory. A large frame is read straight into a buffer of its own, which is never much larger than
//! what the connection has really sent.

use std::io::{self, ErrorKind, Write};
use std::rc::Rc;

use bytes::{Buf, Bytes};

use crate::broker::api::budget::{Budget, Lease};
use crate::io::clock::Instant;
use crate::io::net::{TcpStream, recv, recv_spare};
use crate::protocol::frame::{self, FrameError, PREFIX_LEN};
use crate::security::Tls;

/// The size of a core's scratch buffer, and of the largest small frame.
pub const SCRATCH_BYTES: usize = 64 << 10;
/// After a large frame another is likely, and what is read of it through the scratch gets copied.
const PEEK_BYTES: usize = 1 << 10;
/// The most that a frame's buffer is ahead of the bytes that have arrived.
const MAX_GROWTH: usize = 16 << 20;

/// A request less its size prefix, and the memory that it holds.
pub struct Frame {
    pub bytes: Bytes,
    pub lease: Lease,
}

pub enum Next {
    Frame(Frame),
    /// The socket has no more for now.
    Drained,
    /// The socket has more, which is for a later turn.
    TurnOver,
    NeedsMemory,
    /// The peer has closed its end, or reset the connection.
    Ended,
}

struct LargeFrame {
    size: usize,
    bytes: Vec<u8>,
    lease: Lease,
}

/// What reading borrows from the core.
pub struct Source<'a> {
    pub socket: &'a TcpStream,
    pub tls: Option<&'a mut Tls>,
    pub scratch: &'a mut [u8],
    pub budget: &'a Rc<Budget>,
    pub max_request_bytes: usize,
    /// The bytes that may still be read in this turn.
    pub quota: &'a mut usize,
}

#[derive(Default)]
pub struct Inbound {
    /// The socket may have bytes.
    pub readable: bool,
    /// The stream ends after those bytes, and the poller will not report that again.
    pub hung_up: bool,
    /// Since when the rest of a frame has been awaited.
    pub waiting_since: Option<Instant>,
    buffered: Bytes,
    large: Option<LargeFrame>,
    /// The largest frame that has arrived whole. A frame of up to twice that size gets its buffer at once.
    largest: usize,
    last_was_large: bool,
}

impl Inbound {
    pub fn is_mid_frame(&self) -> bool {
        self.large.is_some() || !self.buffered.is_empty()
    }

    /// The memory of the large frame that is being read.
    pub fn lease(&self) -> Option<&Lease> {
        self.large.as_ref().map(|large| &large.lease)
    }

    /// Which twentieth of a large frame is arriving. A client that sends slowly stays in one for long.
    pub fn twentieth(&self) -> Option<usize> {
        self.large.as_ref().map(|large| large.bytes.len() / (large.size / 20))
    }

    pub fn next(&mut self, source: Source) -> Result<Next, FrameError> {
        let Source { socket, mut tls, scratch, budget, max_request_bytes, quota } = source;
        loop {
            if self.large.is_none() {
                match frame::announced_size(&self.buffered, max_request_bytes)? {
                    Some(size) if self.buffered.len() >= PREFIX_LEN + size => {
                        return Ok(Next::Frame(Frame {
                            bytes: self.take_buffered(size),
                            lease: budget.charge(size),
                        }));
                    }
                    Some(size) if size > SCRATCH_BYTES => {
                        let bytes = std::mem::take(&mut self.buffered)[PREFIX_LEN..].to_vec();
                        self.large = Some(LargeFrame { size, lease: budget.charge(bytes.len()), bytes });
                    }
                    _ => {}
                }
            }
            if !self.readable {
                return Ok(Next::Drained);
            }
            if *quota == 0 {
                return Ok(Next::TurnOver);
            }
            let (room, received) = match &mut self.large {
                Some(large) => {
                    if !large.make_room(self.largest)? {
                        return Ok(Next::NeedsMemory);
                    }
                    let room = large.bytes.capacity() - large.bytes.len();
                    let received = match &mut tls {
                        Some(tls) => tls.receive(socket, room, |plain| large.bytes.extend_from_slice(plain)),
                        None => some_or_end(recv_spare(socket, &mut large.bytes)),
                    };
                    (room, received)
                }
                None => {
                    let room = if self.last_was_large { PEEK_BYTES } else { scratch.len() };
                    let mut into = &mut scratch[..room];
                    let received = match &mut tls {
                        Some(tls) => tls.receive(socket, room, |plain| drop(into.write(plain))),
                        None => some_or_end(recv(socket, into)),
                    };
                    if let Ok(len) = received {
                        self.buffered = [&self.buffered[..], &scratch[..len]].concat().into();
                        self.last_was_large = false;
                    }
                    (room, received)
                }
            };
            match received {
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.readable = false,
                Err(_) => return Ok(Next::Ended),
                Ok(len) => {
                    // A short read has emptied the socket, which saves the call that would say so.
                    self.readable = tls.as_ref().map_or(len == room, |tls| tls.has_more()) || self.hung_up;
                    // Records that are mostly padding take time too.
                    *quota = quota.saturating_sub(if tls.is_some() { len.max(4096) } else { len });
                }
            }
            if let Some(LargeFrame { size, bytes, lease }) =
                self.large.take_if(|large| large.bytes.len() == large.size)
            {
                (self.largest, self.last_was_large) = (self.largest.max(size), true);
                return Ok(Next::Frame(Frame { bytes: bytes.into(), lease }));
            }
        }
    }

    fn take_buffered(&mut self, size: usize) -> Bytes {
        self.buffered.advance(PREFIX_LEN);
        if self.buffered.len() == size {
            std::mem::take(&mut self.buffered)
        } else {
            self.buffered.split_to(size)
        }
    }
}

#[inline]
fn some_or_end(received: io::Result<usize>) -> io::Result<usize> {
    Some(received?).filter(|len| *len > 0).ok_or(ErrorKind::UnexpectedEof.into())
}

impl LargeFrame {
    /// Grows a full buffer, never past the frame's end. Returns false if it has to wait for memory.
    fn make_room(&mut self, largest_so_far: usize) -> Result<bool, FrameError> {
        let len = self.bytes.len();
        if len < self.bytes.capacity() {
            return Ok(true);
        }
        let capacity = (len + (3 * len).min(MAX_GROWTH)).max(PEEK_BYTES);
        let capacity = capacity.max(MAX_GROWTH.min(2 * largest_so_far)).min(self.size);
        if !self.lease.try_grow_to(capacity) {
            return Ok(false);
        }
        self.bytes.try_reserve_exact(capacity - len).map_err(|_| FrameError::NoMemory(self.size))?;
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use crate::io::net::TcpListener;
    use std::io::Write;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::protocol::seeded_cases(40))]

        #[test]
        fn frames_come_out_whole_however_the_bytes_arrive(
            sizes in vec(prop_oneof![0..40usize, 65_000..66_000usize, 0..400_000usize], 1..6),
            steps in vec(prop_oneof![1..9usize, 1..60_000usize], 1..8),
        ) {
            let frames: Vec<Vec<u8>> = sizes.iter().map(|size| (0..*size).map(|n| (n % 251) as u8).collect()).collect();
            let stream: Vec<u8> = frames.iter().flat_map(|f| [&(f.len() as u32).to_be_bytes()[..], f].concat()).collect();
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let (socket, _) = listener.accept().unwrap();
            let writer = std::thread::spawn(move || {
                client.set_nodelay(true).unwrap();
                let mut rest = &stream[..];
                for step in steps.iter().cycle().take(200) {
                    client.write_all(rest.split_off(..rest.len().min(*step)).unwrap()).unwrap();
                }
                client.write_all(rest).unwrap();
            });

            let budget = Budget::new(64 << 20, Default::default());
            let (mut inbound, mut scratch, mut seen) = (Inbound::default(), vec![0; SCRATCH_BYTES], Vec::new());
            loop {
                inbound.readable = true;
                let quota = &mut 100_000;
                let source = Source { socket: &socket, tls: None, scratch: &mut scratch, budget: &budget, max_request_bytes: 1 << 20, quota };
                match inbound.next(source).unwrap() {
                    Next::Frame(frame) => seen.push(frame.bytes.to_vec()),
                    Next::Ended => break,
                    _ => {}
                }
            }
            writer.join().unwrap();
            prop_assert!(seen == frames);
            prop_assert_eq!(budget.used(), 0);
        }
    }
}
