//! What the handlers of requests off the data path have to work with.
//!
//! Such a handler is a task on its connection's core. It reaches other cores, the controller and the
//! worker threads by sending a oneshot and awaiting its answer.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Poll, Waker};

use super::{BrokerHandle, ControllerRequest, TimeMeter};
use crate::broker::catalog::Catalog;
use crate::broker::coordinator::{self, Call, Kind, MarkerTag, MarkerWrite, Recipient};
use crate::broker::ids::{ShardId, Target};
use crate::broker::replica::{OffsetQuery, OffsetRequest, PartitionRequest};
use crate::broker::reply::{Answer, Oneshot, Reply, ReplyTo};
use crate::broker::shard::{Command, Message};
use crate::cluster::controller::{Change, Verdict};
use crate::cluster::membership;
use crate::io::Tasks;
use crate::io::random::HashMap;
use crate::protocol::marker::Marker;
use crate::protocol::{ApiError, ErrorCode};
use crate::storage::TimedOffset;

enum Slot {
    Awaited(Option<Waker>),
    Answered(Box<dyn Any + Send>),
}

pub struct TaskContext {
    pub broker: BrokerHandle,
    pub shard: ShardId,
    pub tasks: Rc<Tasks>,
    slots: RefCell<HashMap<u64, Slot>>,
    oneshots_made: Cell<u64>,
    /// What tasks have sent, for the core's loop to deliver.
    outgoing: RefCell<Vec<(ShardId, Message)>>,
    /// A task has been started or woken since the loop last yielded.
    runnable: Cell<bool>,
    /// The tasks that wait to enter `alone`. `None` while no task is inside.
    queue: RefCell<Option<VecDeque<Oneshot<()>>>>,
    /// That of the client whose task is being polled, if it has a `request_percentage`.
    time_meter: RefCell<Option<TimeMeter>>,
}

/// The outcomes of `asked`, in order. Taking an item from it sends a request, and `window` are taken at a time.
pub async fn in_windows<T, E>(
    window: usize,
    mut asked: impl Iterator<Item = Result<impl Future<Output = T>, E>>,
) -> Vec<Result<T, E>> {
    let mut outcomes = Vec::new();
    loop {
        let sent: Vec<_> = asked.by_ref().take(window).collect();
        if sent.is_empty() {
            return outcomes;
        }
        for answer in sent {
            outcomes.push(async { Ok(answer?.await) }.await);
        }
    }
}

impl TaskContext {
    pub fn new(broker: BrokerHandle, shard: ShardId, tasks: Rc<Tasks>) -> Rc<Self> {
        let (slots, oneshots_made, outgoing, runnable, queue, time_meter) = Default::default();
        Rc::new(Self { broker, shard, tasks, slots, oneshots_made, outgoing, runnable, queue, time_meter })
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.broker.catalog.load_full()
    }

    /// Runs `task`, and sends its answer to `reply_to`.
    pub fn spawn(
        self: &Rc<Self>,
        reply_to: ReplyTo,
        time_meter: Option<TimeMeter>,
        task: impl Future<Output = Answer> + 'static,
    ) {
        let context = self.clone();
        self.runnable.set(true);
        self.tasks.spawn(async move {
            let mut task = pin!(task);
            let measured = poll_fn(|waker| {
                context.time_meter.replace(time_meter.clone());
                let progress = TimeMeter::measure(time_meter.as_ref(), || task.as_mut().poll(waker));
                context.time_meter.take();
                progress
            });
            let reply = Reply::Answer(reply_to, measured.await);
            context.outgoing.borrow_mut().push((context.shard, reply.into()));
        });
    }

    /// Whether the loop should yield to tasks now.
    pub fn take_runnable(&self) -> bool {
        self.runnable.replace(false)
    }

    pub fn is_runnable(&self) -> bool {
        self.runnable.get()
    }

    pub fn take_outgoing(&self) -> Vec<(ShardId, Message)> {
        self.outgoing.take()
    }

    pub fn complete(&self, number: u64, answer: Box<dyn Any + Send>) {
        let slot = self.slots.borrow_mut().insert(number, Slot::Answered(answer));
        if let Some(Slot::Awaited(Some(waker))) = slot {
            self.runnable.set(true);
            waker.wake();
        }
    }

    /// A oneshot, and its answer. Every oneshot is completed, and every answer must be awaited.
    fn oneshot<T: Send + 'static>(&self) -> (Oneshot<T>, impl Future<Output = T>) {
        let number = self.oneshots_made.replace(self.oneshots_made.get() + 1);
        self.slots.borrow_mut().insert(number, Slot::Awaited(None));
        let answer = poll_fn(move |task| {
            let mut slots = self.slots.borrow_mut();
            if let Some(Slot::Answered(answer)) = slots.remove(&number) {
                return Poll::Ready(*answer.downcast().expect("a oneshot has the type of its answer"));
            }
            slots.insert(number, Slot::Awaited(Some(task.waker().clone())));
            Poll::Pending
        });
        (Oneshot::new(self.shard, number), answer)
    }

    /// Sends a request to a partition at once, so that several can be on their way.
    pub fn ask<T: Send + 'static, F>(
        &self,
        target: Target,
        request: F,
    ) -> impl Future<Output = T> + use<'_, T, F>
    where
        F: FnOnce(Oneshot<T>) -> PartitionRequest,
    {
        self.command(target.owner, move |oneshot| Command::Partition(target.key, request(oneshot)))
    }

    pub fn find_offset(
        &self,
        target: Target,
        query: OffsetQuery,
        leader_epoch: i32,
        reads_committed: bool,
    ) -> impl Future<Output = Result<Option<TimedOffset>, ErrorCode>> {
        let request = move |oneshot| OffsetRequest { query, reads_committed, leader_epoch, oneshot };
        self.ask(target, move |oneshot| PartitionRequest::FindOffset(request(oneshot)))
    }

    /// Sends a command to a shard at once.
    pub fn command<T: Send + 'static, C: Into<Message>, F: FnOnce(Oneshot<T>) -> C>(
        &self,
        owner: ShardId,
        command: F,
    ) -> impl Future<Output = T> + use<'_, T, C, F> {
        let (oneshot, answer) = self.oneshot();
        self.outgoing.borrow_mut().push((owner, command(oneshot).into()));
        answer
    }

    pub fn ask_coordinator<M: Kind>(
        &self,
        target: Target,
        request: M::Request,
    ) -> impl Future<Output = M::Reply> {
        self.command(target.owner, move |oneshot| {
            Call::<M> { request, recipient: Some(Recipient::Task(oneshot)) }.into_command(target.key)
        })
    }

    pub fn write_marker(
        &self,
        target: Target,
        marker: Marker,
        tag: Option<MarkerTag>,
        bumps_epoch: bool,
    ) -> impl Future<Output = Result<(), ErrorCode>> {
        let answer = self.command(target.owner, move |oneshot: Oneshot<Answer>| {
            let write = MarkerWrite { reply_to: oneshot.into(), marker, tag, bumps_epoch };
            coordinator::Command::Marker(target.key, Box::new(write))
        });
        async move {
            let Answer::Appended(outcome) = answer.await else {
                unreachable!("a marker is answered as an append")
            };
            outcome.map(drop).map_err(|error| error.code)
        }
    }

    /// A producer id is the broker's epoch, which is unique in the cluster, followed by a count. So it costs no
    /// write, and needs no quorum.
    pub fn new_producer_id(&self) -> Result<i64, ErrorCode> {
        let (broker, catalog) = (&self.broker, self.catalog());
        let own = catalog
            .image
            .broker(broker.shared.settings.node_id)
            .filter(|own| own.profile.incarnation == broker.incarnation);
        let epoch = own.ok_or(ErrorCode::CoordinatorLoadInProgress)?.epoch;
        let count = u32::try_from(broker.producer_ids_made.fetch_add(1, Ordering::Relaxed)).map_err(|_| {
            tracing::error!(target: "spool::repeated", "this process has given out all of its 2^32 producer ids; restart it");
            ErrorCode::CoordinatorNotAvailable
        })?;
        Ok(epoch << 32 | i64::from(count))
    }

    /// Runs `work` once no other task of this shard is inside `alone`. It is for replies that may be far larger than
    /// their request, and that no budget counts until they are made.
    pub async fn alone<T>(&self, work: impl Future<Output = T>) -> T {
        let turn = self.queue.borrow_mut().as_mut().map(|queue| {
            let (oneshot, turn) = self.oneshot();
            queue.push_back(oneshot);
            turn
        });
        match turn {
            Some(turn) => turn.await,
            None => *self.queue.borrow_mut() = Some(VecDeque::new()),
        }
        let outcome = work.await;
        let next = self.queue.borrow_mut().as_mut().and_then(VecDeque::pop_front);
        match next {
            Some(oneshot) => self.outgoing.borrow_mut().push((self.shard, oneshot.complete(()).1.into())),
            None => *self.queue.borrow_mut() = None,
        }
        outcome
    }

    /// Runs long work on this shard, at a lower priority. It must [pause](crate::protocol::steps) often.
    pub async fn in_slices<T: Send + 'static>(self: &Rc<Self>, work: impl Future<Output = T> + 'static) -> T {
        let ((oneshot, answer), context) = (self.oneshot(), Rc::downgrade(self));
        let time_meter = self.time_meter.borrow().clone();
        self.tasks.spawn_sliced(Box::pin(async move {
            let mut work = pin!(work);
            let outcome =
                poll_fn(|job| TimeMeter::measure(time_meter.as_ref(), || work.as_mut().poll(job))).await;
            if let (Some(context), (_, Reply::Oneshot(number, value))) =
                (context.upgrade(), oneshot.complete(outcome))
            {
                context.complete(number, value);
            }
        }));
        answer.await
    }

    /// Runs long work that cannot pause, on a worker.
    pub async fn compute<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let ((oneshot, answer), mailboxes) = (self.oneshot(), self.broker.shared.mailboxes.clone());
        let time_meter = self.time_meter.borrow().clone();
        let measured = move || TimeMeter::measure(time_meter.as_ref(), work);
        self.broker.shared.workers.compute.run(move || mailboxes.post(oneshot.complete(measured())));
        answer.await
    }

    /// Asks the active controller, wherever it is.
    pub async fn control(&self, request: membership::Request) -> Result<membership::Reply, ApiError> {
        let ((oneshot, reply), mailboxes) = (self.oneshot(), self.broker.shared.mailboxes.clone());
        let answer = Box::new(move |reply| mailboxes.post(oneshot.complete(reply)));
        // The control thread lasts as long as the process.
        let _ = self.broker.controller.send(ControllerRequest { request, answer });
        reply.await
    }

    /// One verdict for each item of the change, also when the whole of it fails.
    pub async fn change(&self, change: Change, validate_only: bool) -> Vec<Verdict> {
        let items = change.items();
        match self.control(membership::Request::Change { change, validate_only }).await {
            Ok(membership::Reply::Verdicts(verdicts)) if verdicts.len() == items => verdicts,
            Ok(_) => vec![Err(ErrorCode::UnknownServerError.into()); items],
            Err(error) => vec![Err(error); items],
        }
    }

    /// The same for those of the items that have not been refused already. The verdicts are for all, in order.
    pub async fn change_valid<T>(
        &self,
        items: Vec<Result<T, ApiError>>,
        change: impl FnOnce(Vec<T>) -> Change,
        validate_only: bool,
    ) -> Vec<Verdict> {
        let mut valid = Vec::new();
        let refusals: Vec<_> =
            items.into_iter().map(|item| item.map(|item| valid.push(item)).err()).collect();
        let verdicts =
            if valid.is_empty() { Vec::new() } else { self.change(change(valid), validate_only).await };
        let mut verdicts = verdicts.into_iter();
        refusals.into_iter().filter_map(|refusal| refusal.map(Err).or_else(|| verdicts.next())).collect()
    }
}
