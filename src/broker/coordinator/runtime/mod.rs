//! Runs one kind of coordinator on one shard: an [`Instance`] for each partition of its topic that the shard leads.
//!
//! A coordinator is a client of its own partition. It reads and appends with the same requests as a connection.

mod instance;
mod load;

use std::sync::Arc;

use super::Command;
use super::context::Context;
use super::state_machine::{Environment, Outlines, StateMachine};
use crate::broker::catalog::Catalog;
use crate::broker::ids::PartitionKey;
use crate::broker::reply::{Answer, Oneshot, ReplyTo};
use crate::cluster::metadata::{Image, Topic};
use crate::config::Settings;
use crate::io::random::{HashMap, HashSet};
use crate::protocol::ErrorCode;
use crate::protocol::frame::RequestHeader;
use instance::Instance;
use load::Loaded;

/// A state machine that is listed among the kinds of coordinator. The list implements it.
pub trait Kind: StateMachine {
    fn command(key: PartitionKey, input: Input<Self>) -> Command;
}

pub enum Input<M: StateMachine> {
    Call(Call<M>),
    /// A worker has replayed a part of the log for the instance with this number.
    Loaded(u32, Loaded<M>),
}

pub struct Call<M: StateMachine> {
    pub request: M::Request,
    pub recipient: Option<Recipient<M::Reply>>,
}

pub enum Recipient<R> {
    Task(Oneshot<R>),
    /// It gets [`StateMachine::answer`]. A client's request comes with its header.
    Answer(ReplyTo, Option<RequestHeader>),
}

impl<M: Kind> Call<M> {
    /// For the shard that owns the coordinator's partition `key`.
    pub fn into_command(self, key: PartitionKey) -> Command {
        M::command(key, Input::Call(self))
    }

    pub(super) fn refuse(self, code: ErrorCode, cx: &mut Context) {
        if let Some(recipient) = self.recipient {
            deliver::<M>(M::refuse(&self.request, code), recipient, cx);
        }
    }
}

fn deliver<M: Kind>(reply: M::Reply, recipient: Recipient<M::Reply>, cx: &mut Context) {
    match recipient {
        Recipient::Task(oneshot) => cx.replies().complete(oneshot, reply),
        Recipient::Answer(to, header) => {
            let answer = M::answer(reply, header, cx.metrics());
            cx.replies().send(to, answer)
        }
    }
}

pub struct Runtime<M: Kind> {
    instances: HashMap<PartitionKey, Instance<M>>,
    instances_made: u32,
    /// Instances that may have a batch to write at the end of this turn.
    touched: Vec<PartitionKey>,
    /// These two are from the last catalog. There is no instance before the first.
    settings: Option<Arc<Settings>>,
    image: Arc<Image>,
    image_version: u64,
    /// No instance has anything to do before this, by the steady clock.
    wake_at: i64,
    next_sweep: i64,
    /// The sum over the instances, and this shard's part of the memory that they may take.
    bytes: usize,
    share: usize,
}

impl<M: Kind> Default for Runtime<M> {
    fn default() -> Self {
        let (instances, instances_made, touched, settings, image, image_version) = Default::default();
        let (wake_at, next_sweep, bytes, share) = (i64::MAX, 0, 0, 0);
        Self {
            instances,
            instances_made,
            touched,
            settings,
            image,
            image_version,
            wake_at,
            next_sweep,
            bytes,
            share,
        }
    }
}

impl<M: Kind> Runtime<M> {
    /// Starts an instance for each partition that the catalog has this shard lead, and closes the others.
    pub fn follow(&mut self, catalog: &Catalog, cx: &mut Context) {
        let own = catalog.coordinators(M::TOPIC).filter(|target| target.owner == cx.shard_id());
        let own: HashSet<_> = own.map(|target| target.key).collect();
        for (_, mut instance) in self.instances.extract_if(|key, _| !own.contains(key)) {
            self.bytes -= instance.bytes();
            instance.close(cx);
        }
        assert!(self.bytes == 0 || !self.instances.is_empty(), "memory is counted for no coordinator");
        for key in own {
            self.instances.entry(key).and_modify(Instance::retry_failed_load).or_insert_with(|| {
                self.instances_made = self.instances_made.wrapping_add(1);
                Instance::new(key, self.instances_made)
            });
        }
        let partitions = catalog.by_name(M::TOPIC.as_bytes()).map_or(0, |topic| topic.targets.len());
        self.share = M::limits(&catalog.settings).memory_bytes / partitions.max(1) * self.instances.len();
        if !self.instances.is_empty() {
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
        (self.image, self.settings) = (catalog.image.clone(), Some(catalog.settings.clone()));
        M::memory_gauge(cx.metrics()).set(self.bytes);
    }

    /// Lets `act` work on an instance, and keeps track of its memory, its next wake and its batches. Hands `input`
    /// back if there is no such instance.
    fn with_instance<T>(
        &mut self,
        key: PartitionKey,
        input: T,
        cx: &mut Context,
        act: impl FnOnce(&mut Instance<M>, T, Environment, &mut Context),
    ) -> Option<T> {
        let (Some(instance), Some(settings)) = (self.instances.get_mut(&key), &self.settings) else {
            return Some(input);
        };
        let env = Environment {
            settings: &settings.groups,
            image: &self.image,
            image_version: self.image_version,
            identity: None,
            now: cx.now(),
            room: self.share as isize - self.bytes as isize,
        };
        self.bytes -= instance.bytes();
        act(instance, input, env, cx);
        self.bytes += instance.bytes();
        M::memory_gauge(cx.metrics()).set(self.bytes);
        self.wake_at = self.wake_at.min(instance.next_wake());
        if instance.has_batch_to_write() && !self.touched.contains(&key) {
            self.touched.push(key);
        }
        None
    }

    #[inline]
    pub fn handle(&mut self, key: PartitionKey, input: Input<M>, cx: &mut Context) {
        match input {
            Input::Call(call) => {
                if let Some(call) = self.with_instance(key, call, cx, Instance::handle) {
                    call.refuse(ErrorCode::NotCoordinator, cx);
                }
            }
            Input::Loaded(number, loaded) if self.is_current(key, number) => {
                self.with_instance(key, loaded, cx, Instance::handle_loaded);
            }
            Input::Loaded(..) => {}
        }
    }

    /// Leadership may have gone and come back since the instance with this number asked for something.
    pub fn is_current(&self, key: PartitionKey, number: u32) -> bool {
        self.instances.get(&key).is_some_and(|instance| instance.number() == number)
    }

    /// Takes in what a partition answers its current instance.
    pub fn handle_answer(&mut self, key: PartitionKey, answer: Answer, cx: &mut Context) {
        self.with_instance(key, answer, cx, Instance::handle_answer);
    }

    pub fn outline(&self, key: PartitionKey, out: &mut Outlines, steps: &mut usize) -> bool {
        let machine = self.instances.get(&key).and_then(Instance::active);
        machine.is_some_and(|machine| machine.outline(&self.image, out, steps))
    }

    pub fn has_work(&self) -> bool {
        !self.touched.is_empty()
    }

    pub fn next_wake(&self) -> Option<i64> {
        (!self.instances.is_empty()).then_some(self.wake_at)
    }

    /// Does the work that is due, and then writes the records of this turn.
    pub fn end_turn(&mut self, cx: &mut Context) {
        if self.next_wake().is_some_and(|at| at <= cx.now().steady_ms) {
            let now = cx.now().steady_ms;
            if self.next_sweep <= now {
                self.next_sweep = now.saturating_add(M::limits(cx.settings()).sweep_interval_ms);
                self.instances.values_mut().for_each(Instance::start_sweep);
            }
            self.wake_at = self.next_sweep;
            for key in self.instances.keys().copied().collect::<Vec<_>>() {
                self.with_instance(key, (), cx, |instance, (), env, cx| instance.advance(env, cx));
            }
        }
        for key in self.touched.drain(..) {
            if let Some(instance) = self.instances.get_mut(&key) {
                instance.write(cx);
            }
        }
    }
}
