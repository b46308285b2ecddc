//! crossbeam's channels, for simulated threads and real ones. A channel without room holds one message here.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

pub use crossbeam::channel::{RecvError, RecvTimeoutError, SendError, TryRecvError, TrySendError};

use super::clock::Instant;
use super::thread::{self, Thread};
use super::{is_dead, is_simulated, random, scheduler};

struct State<T> {
    messages: VecDeque<T>,
    capacity: usize,
    senders: usize,
    receivers: usize,
    waiting_senders: Vec<Thread>,
    waiting_receivers: Vec<Thread>,
}

struct Channel<T>(Mutex<State<T>>);

impl<T> Channel<T> {
    fn state(&self) -> MutexGuard<'_, State<T>> {
        self.0.lock().expect("nothing panics with it")
    }
}

pub struct Sender<T>(Arc<Channel<T>>);
pub struct Receiver<T>(Arc<Channel<T>>);

pub fn bounded<T>(capacity: usize) -> (Sender<T>, Receiver<T>) {
    let channel = Arc::new(Channel(Mutex::new(State {
        messages: VecDeque::new(),
        capacity: capacity.max(1),
        senders: 1,
        receivers: 1,
        waiting_senders: Vec::new(),
        waiting_receivers: Vec::new(),
    })));
    (Sender(channel.clone()), Receiver(channel))
}

pub fn unbounded<T>() -> (Sender<T>, Receiver<T>) {
    bounded(usize::MAX)
}

pub fn never<T>() -> Receiver<T> {
    let (_, receiver) = unbounded();
    receiver.0.state().senders = 1;
    receiver
}

/// Leaves a simulated thread's token for `park` alone.
fn wake(thread: Thread) {
    match thread {
        Thread::Real(thread) => thread.unpark(),
        Thread::Simulated(id) => scheduler::wake(id),
    }
}

/// Returns false if the time is up, or the caller cannot wait.
fn wait(deadline: Option<Instant>) -> bool {
    match deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
        Some(Duration::ZERO) => return false,
        left if is_simulated() => return scheduler::wait(left.map(scheduler::deadline_in)),
        Some(left) => std::thread::park_timeout(left),
        None => std::thread::park(),
    }
    true
}

impl<T> Sender<T> {
    pub fn is_empty(&self) -> bool {
        self.0.state().messages.is_empty()
    }

    /// What a dead process sends is dropped without an error, which its destructors would not expect.
    pub fn try_send(&self, message: T) -> Result<(), TrySendError<T>> {
        if is_dead() {
            return Ok(());
        }
        let mut state = self.0.state();
        if state.receivers == 0 {
            return Err(TrySendError::Disconnected(message));
        }
        if state.messages.len() >= state.capacity {
            return Err(TrySendError::Full(message));
        }
        state.messages.push_back(message);
        if let waiting @ 1.. = state.waiting_receivers.len() {
            wake(state.waiting_receivers.swap_remove(random::below(waiting as u64) as usize));
        }
        Ok(())
    }

    pub fn send(&self, mut message: T) -> Result<(), SendError<T>> {
        loop {
            match self.try_send(message) {
                Ok(()) => break,
                Err(TrySendError::Disconnected(message)) => return Err(SendError(message)),
                Err(TrySendError::Full(refused)) => message = refused,
            }
            let mut state = self.0.state();
            if state.receivers > 0 && state.messages.len() >= state.capacity {
                state.waiting_senders.push(thread::current());
                drop(state);
                wait(None);
            }
        }
        if is_simulated() && !is_dead() {
            scheduler::maybe_preempt();
        }
        Ok(())
    }
}

impl<T> Receiver<T> {
    pub fn try_recv(&self) -> Result<T, TryRecvError> {
        let mut state = self.0.state();
        let Some(message) = state.messages.pop_front() else {
            return Err(if state.senders == 0 { TryRecvError::Disconnected } else { TryRecvError::Empty });
        };
        state.waiting_senders.drain(..).for_each(wake);
        Ok(message)
    }

    pub fn recv(&self) -> Result<T, RecvError> {
        self.recv_timeout(Duration::MAX).map_err(|_| RecvError)
    }

    pub fn recv_timeout(&self, limit: Duration) -> Result<T, RecvTimeoutError> {
        let deadline = deadline_in(limit);
        loop {
            match self.try_recv() {
                Ok(message) => return Ok(message),
                Err(TryRecvError::Disconnected) => return Err(RecvTimeoutError::Disconnected),
                Err(TryRecvError::Empty) => {
                    first_ready(&[self], deadline).ok_or(RecvTimeoutError::Timeout)?
                }
            };
        }
    }

    pub fn recv_deadline(&self, deadline: Instant) -> Result<T, RecvTimeoutError> {
        self.recv_timeout(deadline.saturating_duration_since(Instant::now()))
    }

    pub fn len(&self) -> usize {
        self.0.state().messages.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = T> {
        self.into_iter()
    }

    pub fn try_iter(&self) -> impl Iterator<Item = T> {
        std::iter::from_fn(|| self.try_recv().ok())
    }
}

pub struct Iter<'a, T>(&'a Receiver<T>);

impl<T> Iterator for Iter<'_, T> {
    type Item = T;

    fn next(&mut self) -> Option<T> {
        self.0.recv().ok()
    }
}

impl<'a, T> IntoIterator for &'a Receiver<T> {
    type Item = T;
    type IntoIter = Iter<'a, T>;

    fn into_iter(self) -> Iter<'a, T> {
        Iter(self)
    }
}

/// A receiver of any kind of message.
pub trait Source {
    /// Whether `recv` would return at once.
    fn is_ready(&self) -> bool;
    fn set_waiting(&self, thread: &Thread, is_waiting: bool);
}

impl<T> Source for Receiver<T> {
    fn is_ready(&self) -> bool {
        let state = self.0.state();
        !state.messages.is_empty() || state.senders == 0
    }

    fn set_waiting(&self, thread: &Thread, is_waiting: bool) {
        let waiting = &mut self.0.state().waiting_receivers;
        if is_waiting { waiting.push(thread.clone()) } else { waiting.retain(|other| other != thread) }
    }
}

pub fn deadline_in(limit: Duration) -> Option<Instant> {
    if limit == Duration::MAX { None } else { Instant::now().checked_add(limit) }
}

/// Waits until one of the sources is ready, and returns the position of the first that is.
pub fn first_ready(sources: &[&dyn Source], deadline: Option<Instant>) -> Option<usize> {
    let find = || sources.iter().position(|source| source.is_ready());
    let mut may_wait = !is_dead();
    loop {
        let found = find();
        if found.is_some() || !may_wait {
            return found;
        }
        let me = thread::current();
        sources.iter().for_each(|source| source.set_waiting(&me, true));
        // A real thread may have sent something since the last look.
        may_wait = (!is_simulated() && find().is_some()) || wait(deadline);
        sources.iter().for_each(|source| source.set_waiting(&me, false));
    }
}

/// For channels that have one receiver each.
macro_rules! select_biased {
    ($(recv($receiver:expr) -> $message:pat => $body:expr,)+ default($limit:expr) => $default:expr $(,)?) => {{
        use $crate::simulation::io::channel::{Receiver, deadline_in, first_ready};
        let ready = first_ready(&[$({ let receiver: &Receiver<_> = &$receiver; receiver }),+], deadline_in($limit));
        let mut positions = 0..;
        $(if ready == positions.next() {
            let $message = $receiver.recv();
            $body
        } else)+ {
            $default
        }
    }};
}
pub(crate) use select_biased;

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        self.0.state().senders += 1;
        Self(self.0.clone())
    }
}

impl<T> Clone for Receiver<T> {
    fn clone(&self) -> Self {
        self.0.state().receivers += 1;
        Self(self.0.clone())
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        let mut state = self.0.state();
        state.senders -= 1;
        if state.senders == 0 {
            state.waiting_receivers.drain(..).for_each(wake);
        }
    }
}

impl<T> Drop for Receiver<T> {
    fn drop(&mut self) {
        let mut state = self.0.state();
        state.receivers -= 1;
        if state.receivers == 0 {
            state.waiting_senders.drain(..).for_each(wake);
            // A message may hold a sender of this channel.
            let unread = std::mem::take(&mut state.messages);
            drop(state);
            drop(unread);
        }
    }
}

impl<T> std::fmt::Debug for Sender<T> {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("Sender")
    }
}
