//! The tasks of a shard. They run only when its loop lets them, and may wait only for what the loop answers.
//!
//! Long work has a lower priority: it runs in slices, one at a time and in the order asked for, with a turn of the
//! loop after each. The loop deals the slices out. glommio's task queues cannot, because they divide time by shares,
//! so that a loop with nothing to do would spin through its own.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::rc::Rc;
use std::task::{Poll, Waker};

use rustix::thread::{CpuSet, sched_setaffinity};

use super::clock::{Duration, Instant};
use super::threads::PlainExecutor;
use super::{Backend, uring};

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
    /// The tasks that wait for a slice, each at most once.
    waiting: RefCell<VecDeque<Waker>>,
    slices_given: Cell<usize>,
    /// Until then a loop that has work gives no slice.
    loop_share_ends: Cell<Instant>,
}

impl Tasks {
    fn new(plain: Option<PlainExecutor>) -> Rc<Self> {
        let (waiting, slices_given) = Default::default();
        Rc::new(Self { plain, waiting, slices_given, loop_share_ends: Cell::new(Instant::now()) })
    }

    /// Runs `task` at once until it waits, and from then on whenever it has been woken and the loop yields.
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        match &self.plain {
            Some(executor) => executor.spawn(task),
            None => uring::Executor::spawn(task),
        }
    }

    /// For a task: goes on at the lower priority.
    pub async fn slice(&self) -> Slice<'_> {
        let mut place = None;
        poll_fn(|task| {
            let place = *place.get_or_insert_with(|| {
                self.waiting.borrow_mut().push_back(task.waker().clone());
                self.slices_given.get() + self.waiting.borrow().len()
            });
            if self.slices_given.get() >= place { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        Slice { tasks: self, ends: Instant::now() + SLICE }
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
        !self.waiting.borrow().is_empty()
    }

    /// For the loop, after a turn: runs one slice if one is due, and returns whether it did.
    pub async fn run_slice(&self, loop_has_work: bool) -> bool {
        if !self.wants_slice() || (loop_has_work && Instant::now() < self.loop_share_ends.get()) {
            return false;
        }
        let started = Instant::now();
        self.slices_given.set(self.slices_given.get() + 1);
        self.waiting.borrow_mut().pop_front().expect("a task waits").wake();
        self.run_woken().await;
        self.loop_share_ends.set(started + started.elapsed() * (1 + LOOP_SHARE));
        true
    }
}

/// The time that a task of lower priority has been given.
pub struct Slice<'a> {
    tasks: &'a Tasks,
    ends: Instant,
}

impl Slice<'_> {
    /// Waits for the next slice if this one is over. Otherwise it costs a look at the clock.
    #[cfg_attr(not(test), expect(dead_code))]
    pub async fn yield_if_over(&mut self) {
        if Instant::now() >= self.ends {
            *self = self.tasks.slice().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_take_turns_with_each_other_and_with_the_loop() {
        for backend in Backend::all() {
            let order = Rc::new(RefCell::new(String::new()));
            let main = async |tasks: Rc<Tasks>| {
                for name in ['a', 'b'] {
                    let (own, order) = (tasks.clone(), order.clone());
                    tasks.spawn(async move {
                        let mut slice = own.slice().await;
                        order.borrow_mut().push(name);
                        slice.ends = Instant::now();
                        slice.yield_if_over().await;
                        order.borrow_mut().push(name);
                    });
                }
                tasks.loop_share_ends.set(Instant::now() + Duration::from_secs(3600));
                assert!(tasks.wants_slice() && !tasks.run_slice(true).await);
                while tasks.run_slice(false).await {
                    order.borrow_mut().push('.');
                }
            };
            run_on(None, &backend, main).unwrap();
            assert_eq!(*order.borrow(), "a.b.a.b.", "{backend}");
        }
    }
}
