//! Runs threads as coroutines, one at a time, in the order of a queue of events in virtual time.
//!
//! A thread that is woken runs after a random delay, which is now and then a long one. That is what varies the
//! order of threads. A wait may end early, so whoever waits looks at its condition again.
//!
//! No borrow of the scheduler lasts while other code runs, destructors included.

use std::cell::{Cell, RefCell};
use std::panic::{self, AssertUnwindSafe};
use std::ptr::NonNull;
use std::sync::Once;
use std::time::Duration;

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};
use tracing::Level;

use super::clock::{self, nanos, now_ns};
use super::process::{self, ProcessId};
use super::{LogLine, Machine, log, machine, network, random, tcp, this_machine};

/// As for a real thread. Only the pages that are used take memory.
const STACK_BYTES: usize = 2 << 20;

thread_local! {
    static IS_SIMULATED: Cell<bool> = const { Cell::new(false) };
    static SCHEDULER: RefCell<Scheduler> = RefCell::default();
    /// `None` while an event runs that is no thread's turn.
    static CURRENT: Cell<Option<ThreadId>> = const { Cell::new(None) };
    static FAILURE: RefCell<Option<String>> = const { RefCell::new(None) };
    static LAST_PANIC: RefCell<String> = const { RefCell::new(String::new()) };
    static SEED: Cell<u64> = const { Cell::new(0) };
    static HASH: Cell<u64> = const { Cell::new(0) };
    /// They outlast a simulation, since mapping a stack costs more than most threads do.
    static SPARE_STACKS: RefCell<Vec<DefaultStack>> = const { RefCell::new(Vec::new()) };
}

pub struct Options {
    pub seed: u64,
    /// Of the lines that are kept. It has no effect on what happens.
    pub log_level: Option<Level>,
    /// In virtual time.
    pub time_limit: Duration,
}

impl Options {
    pub fn new(seed: u64) -> Self {
        Self { seed, log_level: Some(Level::INFO), time_limit: Duration::from_secs(3600) }
    }
}

pub struct Outcome<T> {
    /// The error is a panic in any thread, a deadlock, or the time limit.
    pub result: Result<T, String>,
    pub log: Vec<LogLine>,
    /// Of every thread's turn and every byte sent.
    pub hash: u64,
    pub elapsed: Duration,
    pub turns: u64,
}

pub fn is_simulated() -> bool {
    IS_SIMULATED.get()
}

/// Runs `main` on a machine named `operator`. When it returns, every process is killed.
pub fn run<T: 'static>(options: Options, main: impl FnOnce() -> T + 'static) -> Outcome<T> {
    assert!(!IS_SIMULATED.replace(true), "simulations do not nest");
    record_panics();
    random::start(options.seed);
    clock::begin_turn(0);
    log::start(options.log_level);
    SEED.set(options.seed);
    HASH.set(0);
    SCHEDULER.set(Scheduler { delays: Delays::draw(), ..Scheduler::default() });
    network::start();

    let operator = Machine::new("operator", 1).spawn("main", main);
    set_stalls(true);
    while operator.is_running() && FAILURE.with_borrow(Option::is_none) {
        match next_event() {
            None => fail("every thread waits, and nothing is due".into()),
            Some(Event::Turn(thread)) => give_turn(thread),
            Some(Event::Call(call)) => catch_failure(call),
        }
        if clock::now() > options.time_limit {
            fail("the time limit has passed".into());
        }
    }
    let (value, hash, elapsed) = (operator.take_result(), HASH.get(), clock::now());
    process::kill_all();
    let turns = SCHEDULER.take().turns;
    machine::finish();
    process::finish();
    tcp::finish();
    network::finish();
    IS_SIMULATED.set(false);
    let result = FAILURE.take().map_or_else(|| value.ok_or("the operator was killed".into()), Err);
    Outcome { result, log: log::finish(), hash, elapsed, turns }
}

/// Whether a thread may now and then wait milliseconds for its turn, or most of a second. At first it may.
pub fn set_stalls(are_allowed: bool) {
    SCHEDULER.with_borrow_mut(|scheduler| scheduler.delays.may_stall = are_allowed);
}

pub(super) fn add_to_hash(value: u64) {
    HASH.set((HASH.get().rotate_left(23) ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15));
}

fn fail(why: String) {
    FAILURE.with_borrow_mut(|failure| _ = failure.get_or_insert(why));
}

/// Only the hook learns where a panic happened. `RUST_BACKTRACE` has it printed as well.
fn record_panics() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let report = panic::take_hook();
        let wants_backtrace = std::env::var_os("RUST_BACKTRACE").is_some_and(|value| value != "0");
        panic::set_hook(Box::new(move |panic| {
            if is_simulated() {
                LAST_PANIC.set(panic.to_string().replace('\n', " "));
            }
            // A panic in a destructor of a killed process aborts, and so has no other report.
            if process::is_killed() {
                eprintln!("seed {}:", SEED.get());
            }
            if !is_simulated() || process::is_killed() || wants_backtrace {
                report(panic);
            }
        }));
    });
}

/// What a thread unwinds with when it is ended from outside.
struct Ended;

fn catch_failure(work: impl FnOnce()) {
    if panic::catch_unwind(AssertUnwindSafe(work)).is_err_and(|payload| !payload.is::<Ended>()) {
        fail_on_panic();
    }
}

fn fail_on_panic() {
    let name = CURRENT.get().map_or("a timer".into(), |id| with_thread(id, |thread| thread.name.clone()));
    let machine = this_machine().map(Machine::name).unwrap_or_default();
    fail(format!("{name} on {machine} {}", LAST_PANIC.take()));
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThreadId(usize);

/// The time of an event, and a number that keeps those of one time in order.
type Place = (u64, u64);

enum Event {
    Turn(ThreadId),
    Call(Box<dyn FnOnce()>),
}

#[derive(Default)]
struct Scheduler {
    /// The latest first. They are few, and most that are added are due soon.
    events: Vec<(Place, Event)>,
    events_made: u64,
    threads: Vec<Thread>,
    delays: Delays,
    turns: u64,
}

struct Thread {
    name: String,
    process: ProcessId,
    /// `None` during its turn, and once it has ended.
    coroutine: Option<Coroutine<(), (), ()>>,
    /// It lives on the coroutine's stack.
    yielder: Option<NonNull<Yielder<(), ()>>>,
    next_turn: Option<Place>,
    is_waiting: bool,
    is_unparked: bool,
    must_end: bool,
    has_ended: bool,
    /// It is as if it shared its CPU with a busy program.
    is_slow: bool,
    joiners: Vec<ThreadId>,
}

/// How long threads wait for their turn. Each seed has its own mix.
#[derive(Default)]
struct Delays {
    usual_ns: u64,
    /// Of up to 5 ms.
    pause_chance: f64,
    /// Of up to 800 ms.
    stall_chance: f64,
    slow_thread_chance: f64,
    preemption_chance: f64,
    may_stall: bool,
}

impl Delays {
    fn draw() -> Self {
        Self {
            usual_ns: random::one_of(&[5_000, 50_000, 300_000]),
            pause_chance: random::one_of(&[0.0, 0.002, 0.03]),
            stall_chance: random::one_of(&[0.0, 0.0, 0.0001, 0.001]),
            slow_thread_chance: random::one_of(&[0.0, 0.0, 0.1]),
            preemption_chance: random::one_of(&[0.0, 0.05, 0.5]),
            may_stall: false,
        }
    }

    fn next_ns(&self, is_slow: bool) -> u64 {
        let weight = if is_slow { 20.0 } else { 1.0 };
        let most = if self.may_stall && random::chance(self.stall_chance) {
            800_000_000 >> random::below(5)
        } else if self.may_stall && random::chance(weight * self.pause_chance) {
            5_000_000
        } else {
            self.usual_ns
        };
        1000 + random::below(most)
    }
}

impl Scheduler {
    fn add(&mut self, at_ns: u64, event: Event) -> Place {
        self.events_made += 1;
        let place = (at_ns, self.events_made);
        self.events.insert(self.position_of(place), (place, event));
        place
    }

    fn position_of(&self, place: Place) -> usize {
        self.events.partition_point(|(other, _)| *other > place)
    }

    fn cancel_turn(&mut self, id: ThreadId) {
        if let Some(place) = self.threads[id.0].next_turn.take() {
            self.events.remove(self.position_of(place));
        }
    }

    fn schedule_turn(&mut self, id: ThreadId, from_ns: u64) {
        let at_ns = from_ns + self.delays.next_ns(self.threads[id.0].is_slow);
        if self.threads[id.0].next_turn.is_none_or(|(due_ns, _)| at_ns < due_ns) {
            self.cancel_turn(id);
            self.threads[id.0].next_turn = Some(self.add(at_ns, Event::Turn(id)));
        }
    }
}

fn with_thread<T>(id: ThreadId, act: impl FnOnce(&mut Thread) -> T) -> T {
    SCHEDULER.with_borrow_mut(|scheduler| act(&mut scheduler.threads[id.0]))
}

fn next_event() -> Option<Event> {
    let ((at_ns, _), event) = SCHEDULER.with_borrow_mut(|scheduler| scheduler.events.pop())?;
    clock::begin_turn(at_ns.max(now_ns()));
    Some(event)
}

/// `call` runs in no thread and no process, and must not block.
pub(super) fn call_at(at_ns: u64, call: impl FnOnce() + 'static) {
    SCHEDULER.with_borrow_mut(|scheduler| scheduler.add(at_ns, Event::Call(Box::new(call))));
}

pub(super) fn spawn(process: ProcessId, name: String, main: Box<dyn FnOnce()>) -> ThreadId {
    let stack = SPARE_STACKS.with_borrow_mut(Vec::pop);
    let stack = stack.unwrap_or_else(|| DefaultStack::new(STACK_BYTES).expect("there is address space"));
    let coroutine = Coroutine::with_stack(stack, move |yielder: &Yielder<(), ()>, ()| {
        let must_end = with_thread(current(), |thread| {
            thread.yielder = Some(yielder.into());
            thread.must_end
        });
        if !must_end {
            catch_failure(main);
        }
    });
    let id = SCHEDULER.with_borrow_mut(|scheduler| {
        let id = ThreadId(scheduler.threads.len());
        scheduler.threads.push(Thread {
            name,
            process,
            coroutine: Some(coroutine),
            yielder: None,
            next_turn: None,
            is_waiting: false,
            is_unparked: false,
            must_end: false,
            has_ended: false,
            is_slow: random::chance(scheduler.delays.slow_thread_chance),
            joiners: Vec::new(),
        });
        scheduler.schedule_turn(id, now_ns());
        id
    });
    process.add_thread(id);
    id
}

fn give_turn(id: ThreadId) {
    let process = SCHEDULER.with_borrow_mut(|scheduler| {
        scheduler.turns += 1;
        let thread = &mut scheduler.threads[id.0];
        (thread.next_turn, thread.is_waiting) = (None, false);
        thread.process
    });
    add_to_hash(now_ns() ^ (id.0 as u64) << 48);
    if !process.defers_turn(id) {
        resume(id);
    }
}

/// For a thread whose turn came while its process was frozen.
pub(super) fn make_runnable(id: ThreadId) {
    SCHEDULER.with_borrow_mut(|scheduler| scheduler.schedule_turn(id, now_ns()));
}

fn resume(id: ThreadId) {
    let (coroutine, process) = with_thread(id, |thread| (thread.coroutine.take(), thread.process));
    let Some(mut coroutine) = coroutine else { return };
    let outer = CURRENT.replace(Some(id));
    let outcome = process.enter(|| coroutine.resume(()));
    CURRENT.set(outer);
    if let CoroutineResult::Yield(()) = outcome {
        return with_thread(id, |thread| thread.coroutine = Some(coroutine));
    }
    SPARE_STACKS.with_borrow_mut(|stacks| stacks.push(coroutine.into_stack()));
    let joiners = with_thread(id, |thread| {
        thread.has_ended = true;
        std::mem::take(&mut thread.joiners)
    });
    joiners.into_iter().for_each(wake);
    process.note_end_of(id);
}

/// Unwinds a thread at once, up to its end or to [`give_way`].
pub(super) fn end(id: ThreadId) {
    SCHEDULER.with_borrow_mut(|scheduler| {
        scheduler.cancel_turn(id);
        let thread = &mut scheduler.threads[id.0];
        (thread.must_end, thread.is_waiting) = (true, false);
    });
    resume(id);
}

/// For a thread that is being unwound and needs another of its process to end first. That one may be the holder of
/// a lock, or borrow from the caller's stack. If the cause is a panic, the seed fails now, and all threads end.
pub(super) fn give_way() {
    let (yielder, must_end) = with_thread(current(), |thread| (thread.yielder, thread.must_end));
    if !must_end {
        fail_on_panic();
    }
    // SAFETY: the yielder is the current coroutine's, and lives as long as that does.
    unsafe { yielder.expect("the thread has begun").as_ref() }.suspend(());
}

pub(super) fn current() -> ThreadId {
    CURRENT.get().expect("a timer must not block")
}

pub(super) fn has_turn(process: ProcessId) -> bool {
    CURRENT.get().is_some_and(|id| with_thread(id, |thread| thread.process == process))
}

/// Runs `act` as if no thread had its turn, so that it cannot block.
pub(super) fn outside_threads(act: impl FnOnce()) {
    let outer = CURRENT.take();
    act();
    CURRENT.set(outer);
}

pub(super) fn deadline_in(time: Duration) -> u64 {
    now_ns() + nanos(time)
}

/// Waits for a [`wake`]. Returns false, without waiting, if the deadline has passed or the caller cannot wait: it
/// is a destructor of a thread that is being unwound, or of a process that has been killed.
pub(super) fn wait(deadline_ns: Option<u64>) -> bool {
    if deadline_ns.is_some_and(|deadline_ns| deadline_ns <= now_ns()) {
        return false;
    }
    suspend(|scheduler, id| {
        scheduler.threads[id.0].is_waiting = true;
        deadline_ns.into_iter().for_each(|deadline_ns| scheduler.schedule_turn(id, deadline_ns));
    })
}

/// Lets others run, and some time pass.
pub(super) fn yield_turn() {
    suspend(|scheduler, id| scheduler.schedule_turn(id, now_ns()));
}

/// The kernel may take the CPU from a thread at any point. This is one at which that matters.
pub(super) fn maybe_preempt() {
    if CURRENT.get().is_some()
        && random::chance(SCHEDULER.with_borrow(|scheduler| scheduler.delays.preemption_chance))
    {
        yield_turn();
    }
}

fn suspend(prepare: impl FnOnce(&mut Scheduler, ThreadId)) -> bool {
    if std::thread::panicking() || (CURRENT.get().is_none() && process::is_killed()) {
        return false;
    }
    let id = current();
    if let Some(yielder) = with_thread(id, |thread| thread.yielder.filter(|_| !thread.must_end)) {
        SCHEDULER.with_borrow_mut(|scheduler| prepare(scheduler, id));
        // SAFETY: the yielder is the current coroutine's, and lives as long as that does.
        unsafe { yielder.as_ref() }.suspend(());
    }
    if with_thread(id, |thread| thread.must_end) {
        panic::resume_unwind(Box::new(Ended));
    }
    true
}

pub(super) fn wake(id: ThreadId) {
    SCHEDULER.with_borrow_mut(|scheduler| {
        if scheduler.threads.get_mut(id.0).is_some_and(|thread| std::mem::take(&mut thread.is_waiting)) {
            scheduler.schedule_turn(id, now_ns());
        }
    });
}

pub(super) fn park(deadline_ns: Option<u64>) {
    while !with_thread(current(), |thread| std::mem::take(&mut thread.is_unparked)) && wait(deadline_ns) {}
}

pub(super) fn unpark(id: ThreadId) {
    with_thread(id, |thread| thread.is_unparked = true);
    wake(id);
}

pub(super) fn has_ended(id: ThreadId) -> bool {
    with_thread(id, |thread| thread.has_ended)
}

/// Returns whether the thread has ended.
pub(super) fn join(id: ThreadId, deadline_ns: Option<u64>) -> bool {
    while !has_ended(id) {
        with_thread(id, |thread| thread.joiners.extend(CURRENT.get()));
        if !wait(deadline_ns) {
            return false;
        }
    }
    true
}
