//! A core's connections to other brokers for questions and markers.
//!
//! A line has one request in flight, with all the letters that waited. There are a few to each broker, so that a
//! partition whose followers are slow does not hold up the others.

use std::collections::{BTreeMap, VecDeque};
use std::io;

use super::letters::{Kind, Letter, Receipt};
use crate::broker::ids::Token;
use crate::broker::peer::{Dialled, PeerConnection};
use crate::cluster::metadata::{Address, Image};
use crate::io::{Poller, Readiness};
use crate::protocol::ErrorCode;

const LINES_TO_A_BROKER: usize = 4;
/// A request takes no further letter at this size, and so never waits for the other broker's memory.
const REQUEST_BYTES: usize = 24 << 10;
const MAX_REPLY_BYTES: usize = 1 << 20;
/// Longer than a marker waits for its followers.
const TIMEOUT_MS: i64 = 8000;

struct Line {
    broker: i32,
    /// That of the registration whose address was dialled.
    broker_epoch: i64,
    kind: Kind,
    /// `None` while the broker's name is looked up.
    wire: Option<io::Result<PeerConnection>>,
    unsent: Vec<u8>,
    /// The parcels of the request in flight, and when it counts as lost.
    parcels: Vec<u64>,
    deadline: i64,
}

#[derive(Default)]
pub(super) struct Lines {
    lines: BTreeMap<u64, Line>,
    lines_made: u64,
    waiting: BTreeMap<(i32, Kind), VecDeque<u64>>,
    scratch: Vec<u8>,
    /// The last request got no reply.
    pub has_failed: bool,
}

impl Lines {
    pub fn is_empty(&self) -> bool {
        self.lines.is_empty() && self.waiting.is_empty()
    }

    pub fn has_work(&self) -> bool {
        self.lines.values().any(|line| {
            line.wire.as_ref().is_some_and(|wire| wire.as_ref().map_or(true, PeerConnection::is_readable))
        })
    }

    pub fn next_wake(&self) -> Option<i64> {
        self.lines.values().filter(|line| !line.parcels.is_empty()).map(|line| line.deadline).min()
    }

    pub fn queue(&mut self, broker: i32, kind: Kind, parcel: u64) {
        self.waiting.entry((broker, kind)).or_default().push_back(parcel);
    }

    pub fn note_readiness(&mut self, number: u64, ready: Readiness) {
        if let Some(Line { wire: Some(Ok(wire)), .. }) = self.lines.get_mut(&number) {
            wire.note_readiness(ready);
        }
    }

    pub fn resolved(&mut self, number: u64, found: io::Result<Dialled>, poller: &Poller) {
        if let Some(line) = self.lines.get_mut(&number) {
            line.wire = Some(found.and_then(|address| {
                PeerConnection::dial(address, None, Token::MarkerChannel(number), poller)
            }));
        }
    }

    /// The receipts that have come, and errors for the parcels of lines that have failed.
    pub fn receive(&mut self, image: &Image, now: i64) -> Vec<(u64, Receipt)> {
        let mut receipts = Vec::new();
        self.lines.retain(|_, line| {
            let is_wanted = image
                .broker(line.broker)
                .is_some_and(|broker| broker.epoch == line.broker_epoch && !broker.fenced);
            let reply = match &mut line.wire {
                _ if !is_wanted || (!line.parcels.is_empty() && now >= line.deadline) => None,
                None => return true,
                Some(Err(_)) => None,
                Some(Ok(wire)) => match wire.next_frame(&mut self.scratch, MAX_REPLY_BYTES, &mut 0) {
                    Ok(None) => return true,
                    frame => frame
                        .ok()
                        .flatten()
                        .and_then(|frame| line.kind.read_reply(&frame, line.parcels.len()).ok()),
                },
            };
            self.has_failed = reply.is_none() && !line.parcels.is_empty();
            let is_open = reply.is_some() && !line.parcels.is_empty();
            let outcomes =
                reply.into_iter().flatten().chain(std::iter::repeat(Err(ErrorCode::NetworkException)));
            receipts.extend(line.parcels.drain(..).zip(outcomes));
            is_open
        });
        receipts
    }

    /// Puts waiting parcels on the lines that are free, and opens more. Returns those that cannot be sent.
    pub fn send<'a>(
        &mut self,
        letter: impl Fn(u64) -> Option<&'a Letter>,
        image: &Image,
        now: i64,
        poller: &Poller,
        mut resolve: impl FnMut(u64, &Address) -> Option<Dialled>,
    ) -> Vec<u64> {
        let is_expiring = |line: &Line| matches!(&line.wire, Some(Ok(wire)) if wire.is_expiring());
        self.lines.retain(|_, line| !line.parcels.is_empty() || !is_expiring(line));
        let (mut failed, mut waiting) = (Vec::new(), std::mem::take(&mut self.waiting));
        waiting.retain(|&(broker, kind), queue| {
            let running = image.broker(broker).filter(|broker| !broker.fenced);
            let Some((address, epoch)) =
                running.and_then(|broker| Some((broker.profile.addresses.first()?, broker.epoch)))
            else {
                failed.extend(queue.drain(..));
                return false;
            };
            while !queue.is_empty()
                && let Some(line) = self.free_line(broker, epoch, kind, address, poller, &mut resolve)
            {
                let mut entries = Vec::new();
                while entries.len() < REQUEST_BYTES
                    && let Some(parcel) = queue.pop_front()
                {
                    if let Some(letter) = letter(parcel) {
                        letter.write(&mut entries);
                        line.parcels.push(parcel);
                    }
                }
                if !line.parcels.is_empty() {
                    kind.write_request(&entries, line.parcels.len(), &mut line.unsent);
                    line.deadline = now + TIMEOUT_MS;
                }
            }
            !queue.is_empty()
        });
        self.waiting = waiting;
        for line in self.lines.values_mut() {
            let Some(Ok(wire)) = &mut line.wire else { continue };
            wire.unsent.append(&mut line.unsent);
            if let Err(error) = wire.flush() {
                line.wire = Some(Err(error));
            }
        }
        failed
    }

    fn free_line(
        &mut self,
        broker: i32,
        broker_epoch: i64,
        kind: Kind,
        address: &Address,
        poller: &Poller,
        resolve: &mut impl FnMut(u64, &Address) -> Option<Dialled>,
    ) -> Option<&mut Line> {
        let ours = || self.lines.iter().filter(|(_, line)| (line.broker, line.kind) == (broker, kind));
        if let Some((&number, _)) = ours().find(|(_, line)| line.parcels.is_empty()) {
            return self.lines.get_mut(&number);
        }
        if ours().count() >= LINES_TO_A_BROKER {
            return None;
        }
        self.lines_made += 1;
        let (number, (unsent, parcels)) = (self.lines_made, Default::default());
        self.lines
            .insert(number, Line { broker, broker_epoch, kind, wire: None, unsent, parcels, deadline: 0 });
        if let Some(dialled) = resolve(number, address) {
            self.resolved(number, Ok(dialled), poller);
        }
        self.lines.get_mut(&number)
    }
}
