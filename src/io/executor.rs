//! The tasks of a shard. They run only when its loop lets them, and may wait only for what the loop answers.
//!
//! Long work has a lower priority: one job at a time runs in slices, with a turn of the loop after each. The loop deals
//! the slices out. glommio's task queues cannot, because they divide time by shares among the queues that can run: the
//! loop never waits in glommio, so it would spin through its share when it has nothing to do.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;

use rustix::thread::{CpuSet, sched_setaffinity};

use super::clock::{Duration, Instant};
use super::threads::PlainExecutor;
use super::{Backend, uring};
use crate::protocol::steps::{Job, step};

/// About the most that long work adds to a request's latency.
const SLICE: Duration = Duration::from_micros(200);
/// While the loop has work of its own, it gets this many times what long work gets.
const LOOP_SHARE: u32 = 3;

/// Runs `main` in the calling thread, which is first pinned to `cpu` if there is one.
pub fn run_on<T>(
    cpu: Option<usize>,
    backend: &Backend,
    main: impl AsyncFnOnce(Rc<Tasks>) -> T,
) -> io::Result<T> {
    if let Some(cpu) = cpu {
        let mut only = CpuSet::new();
        only.set(cpu);
        sched_setaffinity(None, &only)?;
    }
    // glommio needs locked memory of its own. A shard that is refused it keeps its file rings.
    if matches!(backend, Backend::Uring(_))
        && let Some(executor) = uring::Executor::new()
    {
        return Ok(executor.run(main(Tasks::new(None))));
    }
    let executor = PlainExecutor::default();
    Ok(executor.run(main(Tasks::new(Some(executor.clone())))))
}

pub struct Tasks {
    /// `None` if glommio runs them.
    plain: Option<PlainExecutor>,
    /// Callers bound it: a connection has one job at a time, and so has a group.
    jobs: RefCell<VecDeque<Job>>,
    /// Until then a loop that has work gives no slice.
    loop_share_ends: Cell<Instant>,
}

impl Tasks {
    fn new(plain: Option<PlainExecutor>) -> Rc<Self> {
        Rc::new(Self { plain, jobs: RefCell::default(), loop_share_ends: Cell::new(Instant::now()) })
    }

    /// Runs `task` at once until it waits, and from then on whenever it has been woken and the loop yields.
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        match &self.plain {
            Some(executor) => executor.spawn(task),
            None => uring::Executor::spawn(task),
        }
    }

    /// Runs `job` at the lower priority, after those before it.
    pub fn spawn_sliced(&self, job: Job) {
        self.jobs.borrow_mut().push_back(job);
    }

    /// For the loop: runs the tasks that have been woken.
    pub async fn run_woken(&self) {
        match &self.plain {
            Some(executor) => executor.run_woken(),
            None => futures_lite::future::yield_now().await,
        }
    }

    /// The loop must not sleep while this holds.
    pub fn wants_slice(&self) -> bool {
        !self.jobs.borrow().is_empty()
    }

    /// For the loop, after a turn: runs one slice if one is due.
    pub fn run_slice(&self, loop_has_work: bool) {
        if !self.wants_slice() || (loop_has_work && Instant::now() < self.loop_share_ends.get()) {
            return;
        }
        let (started, mut job) = (Instant::now(), self.jobs.borrow_mut().pop_front().expect("a job waits"));
        while step(job.as_mut()).is_pending() {
            if started.elapsed() >= SLICE {
                self.jobs.borrow_mut().push_front(job);
                break;
            }
        }
        self.loop_share_ends.set(started + started.elapsed() * (1 + LOOP_SHARE));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::steps::pause;

    #[test]
    fn jobs_run_one_after_another_and_take_turns_with_the_loop() {
        let (tasks, order) = (Tasks::new(None), Rc::new(RefCell::new(String::new())));
        for name in ['a', 'b'] {
            let order = order.clone();
            tasks.spawn_sliced(Box::pin(async move {
                order.borrow_mut().push(name);
                std::thread::sleep(SLICE);
                pause().await;
                order.borrow_mut().push(name);
            }));
        }
        tasks.loop_share_ends.set(Instant::now() + Duration::from_secs(3600));
        tasks.run_slice(true);
        assert!(order.borrow().is_empty());
        while tasks.wants_slice() {
            tasks.run_slice(false);
            order.borrow_mut().push('.');
        }
        assert_eq!(*order.borrow(), "a.a.b.b.");
    }
}
