//! The coordinators of one core: one for each partition of `__consumer_offsets` and of `__transaction_state` that
//! it leads.
//!
//! A coordinator is a client of its own partition. It reads and appends through the same messages as
//! a connection does.

mod load;
mod machines;
mod seat;

use std::sync::Arc;

pub use load::Loaded;
pub use machines::Machine;

use super::millis;
use super::replica::Replica;
use super::services::Services;
use crate::broker::catalog::Catalog;
use crate::broker::coordinator::group::{self, Clock, Surroundings};
use crate::broker::ids::PartitionKey;
use crate::broker::reply::{Answer, Oneshot, ReplyTo};
use crate::cluster::metadata::{Image, Topic};
use crate::config::GroupSettings;
use crate::io::clock::Instant;
use crate::io::random::HashMap;
use crate::protocol::ErrorCode;
use crate::protocol::frame::RequestHeader;
use seat::Seat;

pub struct Call<M: Machine> {
    pub request: M::Request,
    pub reply_to: Option<Recipient<M::Reply>>,
}

pub type GroupCall = Call<group::Coordinator>;

pub enum Recipient<R> {
    /// The request is a whole one, so its reply goes straight to the connection.
    Connection(ReplyTo, RequestHeader),
    Task(Oneshot<R>),
    /// As a partition answers.
    Partition(ReplyTo),
}

impl<M: Machine> Call<M> {
    pub(super) fn refuse(self, code: ErrorCode, key: PartitionKey, services: &mut Services) {
        M::deliver(M::refuse(&self.request, code), self.reply_to, key, services);
    }
}

pub(super) struct Coordinators<M: Machine> {
    seats: HashMap<PartitionKey, Seat<M>>,
    seats_made: u32,
    /// Seats that may have a batch to write at the end of this turn.
    touched: Vec<PartitionKey>,
    settings: GroupSettings,
    image: Arc<Image>,
    image_version: u64,
    /// Where the coordinators' steady clock starts.
    origin: Instant,
    /// No seat has anything to do before this, by that clock.
    wake_at: i64,
    next_sweep: i64,
    bytes: usize,
    /// This core's part of the memory that they may take.
    share: usize,
}

impl<M: Machine> Coordinators<M> {
    pub fn new(services: &Services) -> Self {
        let (settings, origin) = (services.settings.groups.clone(), services.now.instant);
        let (seats, touched, image) = Default::default();
        Self {
            seats,
            seats_made: 0,
            touched,
            settings,
            image,
            image_version: 0,
            origin,
            wake_at: i64::MAX,
            next_sweep: 0,
            bytes: 0,
            share: 0,
        }
    }

    /// Takes the seats that the catalog gives this core, and gives up the others.
    pub fn follow(&mut self, catalog: &Catalog, services: &mut Services) {
        let partitions = catalog.by_name(M::TOPIC.as_bytes()).map_or(0, |topic| topic.targets.len());
        let own: HashMap<_, _> =
            catalog.coordinators(M::TOPIC).filter(|t| t.owner == services.id).map(|t| (t.key, t)).collect();
        for (_, mut seat) in self.seats.extract_if(|key, _| !own.contains_key(key)) {
            self.bytes -= seat.bytes();
            seat.close(services);
        }
        for (key, target) in own {
            self.seats.entry(key).and_modify(Seat::end_long_rest).or_insert_with(|| {
                self.seats_made = self.seats_made.wrapping_add(1);
                Seat::new(target, self.seats_made)
            });
        }
        self.share = M::limits(&services.settings).0 / partitions.max(1) * self.seats.len();
        if !self.seats.is_empty() {
            self.wake_at = 0;
            if self.image.topics().any(|topic| catalog.image.topic_by_id(topic.id).is_none()) {
                self.next_sweep = 0;
            }
        }
        let outline = |topic: &Arc<Topic>| (topic.id, topic.partitions.len());
        self.image_version += u64::from(
            !Arc::ptr_eq(self.image.acls(), catalog.image.acls())
                || self.image.topics().map(outline).ne(catalog.image.topics().map(outline)),
        );
        self.image = catalog.image.clone();
        self.settings = catalog.settings.groups.clone();
        M::gauge(&services.metrics).set(self.bytes);
    }

    fn steady_ms(&self, services: &Services) -> i64 {
        (services.now.instant - self.origin).as_millis() as i64
    }

    /// Lets `act` work on a seat, and keeps the books. Hands `input` back if there is no such seat.
    fn with_seat<T>(
        &mut self,
        key: PartitionKey,
        input: T,
        services: &mut Services,
        act: impl FnOnce(&mut Seat<M>, T, Surroundings, &mut Services),
    ) -> Option<T> {
        let now = Clock { steady_ms: self.steady_ms(services), wall_ms: services.now.wall_ms };
        let Some(seat) = self.seats.get_mut(&key) else { return Some(input) };
        let room = self.share as isize - self.bytes as isize;
        let around = Surroundings {
            settings: &self.settings,
            image: &self.image,
            image_version: self.image_version,
            identity: None,
            now,
            room,
        };
        self.bytes -= seat.bytes();
        act(seat, input, around, services);
        self.bytes += seat.bytes();
        M::gauge(&services.metrics).set(self.bytes);
        self.wake_at = self.wake_at.min(seat.next_wake());
        if seat.has_batch_to_write() && !self.touched.contains(&key) {
            self.touched.push(key);
        }
        None
    }

    pub fn handle(&mut self, key: PartitionKey, call: Call<M>, services: &mut Services) {
        if let Some(call) = self.with_seat(key, call, services, Seat::handle) {
            call.refuse(ErrorCode::NotCoordinator, key, services);
        }
    }

    pub fn serving(&self, key: PartitionKey) -> Option<&M> {
        self.seats.get(&key)?.serving()
    }

    pub fn has_seat(&self, key: PartitionKey) -> bool {
        self.seats.contains_key(&key)
    }

    /// Takes in what a partition answers its coordinator.
    pub fn absorb(&mut self, key: PartitionKey, instance: u32, answer: Answer, services: &mut Services) {
        if self.is_current(key, instance) {
            self.with_seat(key, answer, services, Seat::absorb);
        }
    }

    pub fn loaded(&mut self, key: PartitionKey, seat: u32, loaded: Loaded<M>, services: &mut Services) {
        if self.is_current(key, seat) {
            self.with_seat(key, loaded, services, Seat::loaded);
        }
    }

    /// Leadership may have gone and come back since a seat asked.
    fn is_current(&self, key: PartitionKey, number: u32) -> bool {
        self.seats.get(&key).is_some_and(|seat| seat.number == number)
    }

    pub fn has_work(&self) -> bool {
        !self.touched.is_empty()
    }

    pub fn next_timer(&self) -> Option<Instant> {
        (!self.seats.is_empty()).then(|| self.origin + millis(self.wake_at))
    }

    /// Does the work that is due, and then writes the records of this turn.
    pub fn end_turn(&mut self, replicas: &HashMap<PartitionKey, Box<Replica>>, services: &mut Services) {
        if self.next_timer().is_some_and(|at| at <= services.now.instant) {
            let now = self.steady_ms(services);
            if self.next_sweep <= now {
                self.next_sweep = now.saturating_add(M::limits(&services.settings).1);
                self.seats.values_mut().for_each(Seat::start_sweep);
            }
            self.wake_at = self.next_sweep;
            for key in self.seats.keys().copied().collect::<Vec<_>>() {
                let start = replicas.get(&key).map_or((0, -1), |replica| {
                    (replica.log.start_offset(), replica.replication.leader_epoch())
                });
                self.with_seat(key, start, services, Seat::advance);
            }
        }
        for key in self.touched.drain(..) {
            if let Some(seat) = self.seats.get_mut(&key) {
                seat.write(services);
            }
        }
    }
}
