//! An executor that needs nothing of the kernel and keeps nothing in the thread, so it also runs in the simulation.
//!
//! It never waits. The main task sleeps in its poller, and runs the other tasks itself.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use crossbeam::queue::SegQueue;

#[derive(Clone, Default)]
pub struct PlainExecutor(Rc<State>);

#[derive(Default)]
struct State {
    /// Those that wait, by their numbers. A task is taken out while it is polled, so that it can spawn others.
    tasks: RefCell<BTreeMap<u64, Task>>,
    tasks_made: Cell<u64>,
    /// A number for each wake-up since the loop last yielded.
    woken: Arc<SegQueue<u64>>,
}

struct Task {
    future: Pin<Box<dyn Future<Output = ()>>>,
    waker: Waker,
}

struct TaskWaker {
    number: u64,
    woken: Arc<SegQueue<u64>>,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.woken.push(self.number);
    }
}

/// Tasks hold handles to their executor, so they would keep each other alive.
struct DropTasks<'a>(&'a State);

impl Drop for DropTasks<'_> {
    fn drop(&mut self) {
        drop(self.0.tasks.take());
    }
}

impl PlainExecutor {
    /// Runs `main`, which may wait only for the other tasks. Those that remain at its end are dropped.
    pub fn run<T>(&self, main: impl Future<Output = T>) -> T {
        let _drop_tasks = DropTasks(&self.0);
        let mut main = pin!(main);
        loop {
            if let Poll::Ready(outcome) = main.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                return outcome;
            }
            assert!(!self.0.woken.is_empty(), "the main task waits, and no other task can run");
            self.run_woken();
        }
    }

    /// Polls it at once, as glommio does.
    pub fn spawn(&self, future: impl Future<Output = ()> + 'static) {
        let number = self.0.tasks_made.replace(self.0.tasks_made.get() + 1);
        let waker = Arc::new(TaskWaker { number, woken: self.0.woken.clone() }).into();
        self.poll(number, Task { future: Box::pin(future), waker });
    }

    /// Polls the tasks that have been woken so far, and no later ones, so that a turn of the loop ends.
    pub fn run_woken(&self) {
        for number in (0..self.0.woken.len()).filter_map(|_| self.0.woken.pop()) {
            let task = self.0.tasks.borrow_mut().remove(&number);
            if let Some(task) = task {
                self.poll(number, task);
            }
        }
    }

    fn poll(&self, number: u64, mut task: Task) {
        if task.future.as_mut().poll(&mut Context::from_waker(&task.waker)).is_pending() {
            self.0.tasks.borrow_mut().insert(number, task);
        }
    }
}
