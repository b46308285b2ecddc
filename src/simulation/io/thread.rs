//! The standard library's threads, which in a simulation are coroutines of the calling process.

use std::marker::PhantomData;
use std::num::NonZero;
use std::ops::ControlFlow;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread as real};

use super::process::ProcessId;
use super::scheduler::{self, ThreadId, deadline_in};
pub use super::sync::{Condvar, Mutex, MutexGuard};
use super::{is_dead, is_simulated, machine, random};

#[derive(Clone, Debug)]
pub enum Thread {
    Real(real::Thread),
    Simulated(ThreadId),
}

impl Thread {
    /// Threads compare as their ids do.
    pub fn id(&self) -> &Self {
        self
    }

    pub fn unpark(&self) {
        match self {
            Self::Real(thread) => thread.unpark(),
            Self::Simulated(id) => scheduler::unpark(*id),
        }
    }
}

impl PartialEq for Thread {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Real(own), Self::Real(other)) => own.id() == other.id(),
            (Self::Simulated(own), Self::Simulated(other)) => own == other,
            _ => false,
        }
    }
}

pub fn current() -> Thread {
    if is_simulated() { Thread::Simulated(scheduler::current()) } else { Thread::Real(real::current()) }
}

pub fn park() {
    if is_simulated() { scheduler::park(None) } else { real::park() }
}

pub fn park_timeout(limit: Duration) {
    if is_simulated() { scheduler::park(Some(deadline_in(limit))) } else { real::park_timeout(limit) }
}

pub fn sleep(time: Duration) {
    if !is_simulated() {
        return real::sleep(time);
    }
    let deadline_ns = deadline_in(time);
    while scheduler::wait(Some(deadline_ns)) {}
}

pub fn yield_now() {
    if is_simulated() { scheduler::yield_turn() } else { real::yield_now() }
}

pub fn available_parallelism() -> io::Result<NonZero<usize>> {
    if !is_simulated() {
        return real::available_parallelism();
    }
    Ok(NonZero::new(machine::allowed_cpus()?.len()).expect("a machine has a CPU"))
}

pub fn make_thread_patient() {
    if !is_simulated() {
        crate::io::host::make_thread_patient();
    }
}

pub fn run_when_idle<T: Send>(name: &str, mut step: impl FnMut() -> ControlFlow<T> + Send) -> T {
    if !is_simulated() {
        return crate::io::background::run_when_idle(name, step);
    }
    loop {
        if let ControlFlow::Break(outcome) = step() {
            return outcome;
        }
        if random::chance(0.25) {
            scheduler::yield_turn();
        }
    }
}

pub struct JoinHandle<T> {
    thread: Thread,
    real: Option<real::JoinHandle<()>>,
    result: Arc<std::sync::Mutex<Option<T>>>,
}

impl<T> JoinHandle<T> {
    pub fn thread(&self) -> &Thread {
        &self.thread
    }

    pub fn is_finished(&self) -> bool {
        match self.thread {
            Thread::Real(_) => self.real.as_ref().is_some_and(real::JoinHandle::is_finished),
            Thread::Simulated(id) => scheduler::has_ended(id),
        }
    }

    pub fn join(mut self) -> real::Result<T> {
        self.wait()?;
        let result = self.result.lock().expect("nothing panics with it").take();
        result.ok_or(Box::new("the thread was killed"))
    }

    fn wait(&mut self) -> real::Result<()> {
        if let Thread::Simulated(id) = self.thread {
            scheduler::join(id, None);
        }
        self.real.take().map_or(Ok(()), real::JoinHandle::join)
    }
}

pub fn spawn<T: Send + 'static>(main: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    Builder::new().spawn(main).expect("a thread can start")
}

/// Only for a simulation, where threads can share an `Rc`.
pub fn spawn_local<T: 'static>(name: &str, main: impl FnOnce() -> T + 'static) -> JoinHandle<T> {
    let result = Arc::new(std::sync::Mutex::new(None));
    let id = scheduler::spawn(ProcessId::calling(), name.into(), Box::new(storing_in(result.clone(), main)));
    JoinHandle { thread: Thread::Simulated(id), real: None, result }
}

fn storing_in<T>(result: Arc<std::sync::Mutex<Option<T>>>, main: impl FnOnce() -> T) -> impl FnOnce() {
    move || {
        let value = main();
        *result.lock().expect("nothing panics with it") = Some(value);
    }
}

pub struct Builder {
    name: String,
}

impl Builder {
    pub fn new() -> Self {
        Self { name: "a thread".into() }
    }

    pub fn name(self, name: String) -> Self {
        Self { name }
    }

    /// In tests every thread has the default stack.
    pub fn stack_size(self, _bytes: usize) -> Self {
        self
    }

    pub fn spawn<T: Send + 'static>(
        self,
        main: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<JoinHandle<T>> {
        if is_dead() {
            return Err(io::Error::other("the process has been killed"));
        }
        if is_simulated() {
            return Ok(spawn_local(&self.name, main));
        }
        let result = Arc::new(std::sync::Mutex::new(None));
        let real = real::Builder::new().name(self.name).spawn(storing_in(result.clone(), main))?;
        Ok(JoinHandle { thread: Thread::Real(real.thread().clone()), real: Some(real), result })
    }

    /// The scope joins the thread.
    pub fn spawn_scoped<'env>(
        self,
        scope: &Scope<'env>,
        main: impl FnOnce() + Send + 'env,
    ) -> io::Result<()> {
        let main: Box<dyn FnOnce() + Send + 'env> = Box::new(main);
        // SAFETY: only the lifetime changes, and `scope` does not return or unwind before the thread has ended.
        let main: Box<dyn FnOnce() + Send> = unsafe { std::mem::transmute(main) };
        let thread = self.spawn(main)?;
        scope.threads.borrow_mut().push(thread);
        Ok(())
    }
}

pub struct Scope<'env> {
    threads: std::cell::RefCell<Vec<JoinHandle<()>>>,
    invariant: PhantomData<&'env mut &'env ()>,
}

pub fn scope<'env, T>(body: impl FnOnce(&Scope<'env>) -> T) -> T {
    let scope = Scope { threads: Default::default(), invariant: PhantomData };
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
        let value = body(&scope);
        for thread in scope.threads.borrow_mut().iter_mut() {
            thread.wait().unwrap_or_else(|payload| panic::resume_unwind(payload));
        }
        value
    }));
    for mut thread in scope.threads.take() {
        match thread.thread {
            Thread::Real(_) => drop(thread.wait()),
            Thread::Simulated(id) => {
                while !scheduler::has_ended(id) {
                    scheduler::give_way();
                }
            }
        }
    }
    outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))
}
