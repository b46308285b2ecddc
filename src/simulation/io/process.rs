//! A simulated process: threads and sockets that end together, when its first thread ends or it is killed.
//!
//! The threads of a killed process are unwound, so that it leaks nothing. Their destructors change nothing on a
//! disk or in the network, because both ask [`is_dead`].

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use super::scheduler::{self, ThreadId, deadline_in};
use super::{Machine, is_simulated, tcp};

thread_local! {
    static PROCESSES: RefCell<Vec<State>> = const { RefCell::new(Vec::new()) };
    static CURRENT: Cell<Option<ProcessId>> = const { Cell::new(None) };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ProcessId(usize);

struct State {
    machine: Machine,
    /// Those that have not ended, in the order of their start.
    threads: Vec<ThreadId>,
    /// While it is frozen, the threads whose turn has come.
    deferred: Option<Vec<ThreadId>>,
    is_dead: bool,
    locals: Vec<Rc<dyn Any>>,
    timers: BTreeMap<u64, Box<dyn FnOnce()>>,
    timers_made: u64,
}

impl ProcessId {
    pub fn current() -> Option<Self> {
        CURRENT.get()
    }

    pub fn calling() -> Self {
        CURRENT.get().expect("a simulated process calls this")
    }

    fn with<T>(self, act: impl FnOnce(&mut State) -> T) -> T {
        PROCESSES.with_borrow_mut(|all| act(&mut all[self.0]))
    }

    pub fn machine(self) -> Machine {
        self.with(|state| state.machine)
    }

    pub fn enter<T>(self, act: impl FnOnce() -> T) -> T {
        let outer = CURRENT.replace(Some(self));
        let outcome = act();
        CURRENT.set(outer);
        outcome
    }

    pub fn add_thread(self, thread: ThreadId) {
        self.with(|state| state.threads.push(thread));
    }

    pub fn note_end_of(self, thread: ThreadId) {
        let was_first = self.with(|state| {
            let was_first = state.threads.first() == Some(&thread);
            state.threads.retain(|other| *other != thread);
            was_first
        });
        if was_first {
            self.kill();
        }
    }

    pub fn defers_turn(self, thread: ThreadId) -> bool {
        self.with(|state| state.deferred.as_mut().map(|deferred| deferred.push(thread)).is_some())
    }

    /// Returns whether it was alive.
    fn mark_dead(self) -> bool {
        self.with(|state| {
            state.deferred = None;
            !std::mem::replace(&mut state.is_dead, true)
        })
    }

    fn kill(self) {
        if self.mark_dead() {
            assert!(!scheduler::has_turn(self), "a thread kills its own process through `after`");
            tcp::close_all_of(self);
            self.unwind();
        }
    }

    /// The youngest thread goes first, since it may borrow from an older one. Those that give way go on in the next
    /// round, and each round ends at least one.
    fn unwind(self) {
        let threads = || self.with(|state| state.threads.clone());
        for _ in 0..=threads().len() {
            threads().into_iter().rev().for_each(scheduler::end);
        }
        assert!(threads().is_empty(), "the destructors of a killed process wait for each other");
        let remains =
            self.with(|state| (std::mem::take(&mut state.timers), std::mem::take(&mut state.locals)));
        scheduler::outside_threads(|| self.enter(|| drop(remains)));
    }
}

fn all() -> impl DoubleEndedIterator<Item = ProcessId> {
    (0..PROCESSES.with_borrow(Vec::len)).map(ProcessId)
}

pub(super) fn kill_all() {
    all().rev().for_each(ProcessId::kill);
}

pub(super) fn kill_all_on(machine: Machine) {
    all().filter(|process| process.machine() == machine).for_each(ProcessId::kill);
}

pub(super) fn finish() {
    drop(PROCESSES.take());
}

pub(super) fn is_killed() -> bool {
    let is_dead = |id: ProcessId| PROCESSES.with(|all| all.try_borrow().is_ok_and(|all| all[id.0].is_dead));
    CURRENT.get().is_some_and(is_dead)
}

/// Whether the caller is a destructor of a process that has been killed, or is ending on a panic.
pub fn is_dead() -> bool {
    is_killed() || (is_simulated() && std::thread::panicking())
}

/// What a static is to a real process.
pub fn process_local<T: 'static>(make: impl FnOnce() -> T) -> Rc<T> {
    let process = ProcessId::calling();
    let found = process.with(|state| state.locals.iter().find_map(|local| local.clone().downcast().ok()));
    found.unwrap_or_else(|| {
        let made = Rc::new(make());
        process.with(|state| state.locals.push(made.clone()));
        made
    })
}

/// Work of the kernel for the calling process: it goes on while that is frozen, and not once it is dead.
/// `call` must not block.
pub fn after(time: Duration, call: impl FnOnce() + 'static) {
    if is_dead() {
        return;
    }
    let process = ProcessId::calling();
    let number = process.with(|state| {
        state.timers_made += 1;
        state.timers.insert(state.timers_made, Box::new(call));
        state.timers_made
    });
    scheduler::call_at(deadline_in(time), move || {
        if let Some(call) = process.with(|state| state.timers.remove(&number)) {
            process.enter(call);
        }
    });
}

/// Dropping it leaves the process running.
pub struct Process<T> {
    id: ProcessId,
    first_thread: ThreadId,
    result: Rc<RefCell<Option<T>>>,
}

impl<T: 'static> Process<T> {
    pub(super) fn start(machine: Machine, name: &str, main: impl FnOnce() -> T + 'static) -> Self {
        let id = PROCESSES.with_borrow_mut(|all| {
            let (threads, locals, timers) = Default::default();
            all.push(State {
                machine,
                threads,
                deferred: None,
                is_dead: false,
                locals,
                timers,
                timers_made: 0,
            });
            ProcessId(all.len() - 1)
        });
        let result = Rc::new(RefCell::new(None));
        let its_result = result.clone();
        let main = move || drop(its_result.replace(Some(main())));
        let first_thread = scheduler::spawn(id, name.into(), Box::new(main));
        Self { id, first_thread, result }
    }

    pub fn is_running(&self) -> bool {
        self.id.with(|state| !state.is_dead)
    }

    /// As `kill -9`.
    pub fn kill(&self) {
        self.id.kill();
    }

    /// As SIGSTOP: its kernel goes on accepting connections and bytes.
    pub fn freeze(&self) {
        self.id.with(|state| _ = state.deferred.get_or_insert_default());
    }

    pub fn thaw(&self) {
        let deferred = self.id.with(|state| state.deferred.take());
        deferred.into_iter().flatten().for_each(scheduler::make_runnable);
    }

    /// Returns whether it has ended.
    pub fn wait(&self, limit: Duration) -> bool {
        scheduler::join(self.first_thread, Some(deadline_in(limit)))
    }

    /// `None` if it was killed.
    pub fn join(self) -> Option<T> {
        scheduler::join(self.first_thread, None);
        self.take_result()
    }

    pub(super) fn take_result(&self) -> Option<T> {
        self.result.take()
    }

    /// `None` unless it has ended by itself.
    pub fn result(&self) -> Option<T>
    where
        T: Clone,
    {
        self.result.borrow().clone()
    }
}
