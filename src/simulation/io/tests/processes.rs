//! How processes end, and what is left of them.

use std::sync::Arc;

use super::*;
use crate::io::thread::{self, Mutex};
use crate::io::{WorkerPool, machine};
use crate::simulation::io::{Machine, after, is_dead, note, process_local};

/// Adds `step` once a second, from a second on.
fn ticking(trace: &Trace, step: char) -> impl FnOnce() + use<> {
    let trace = trace.clone();
    move || {
        loop {
            thread::sleep(SECOND);
            trace.add(step);
        }
    }
}

#[test]
fn a_panic_in_any_thread_fails_the_seed_with_its_place_and_its_message() {
    let why = failure_of(|| {
        Machine::new("node1", 1).spawn("main", || {
            WorkerPool::eager("syncer", 1).unwrap().run(|| assert_eq!(1 + 1, 3, "the sum is wrong"));
            thread::park();
        });
        thread::sleep(60 * SECOND);
    });
    assert!(why.starts_with(&format!("syncer on node1 panicked at {}:", file!())), "{why}");
    assert!(why.contains("the sum is wrong"), "{why}");
}

#[test]
fn a_panic_under_a_lock_that_destructors_want_fails_the_seed() {
    let why = failure_of(|| {
        let lock = Arc::new(Mutex::new(()));
        let its_lock = lock.clone();
        thread::spawn(move || {
            let _wants = OnDrop(|| drop(its_lock.lock()));
            thread::sleep(SECOND);
            panic!("it is broken");
        });
        let _held = lock.lock();
        thread::park();
    });
    assert!(why.contains("it is broken"), "{why}");
}

#[test]
fn a_kill_ends_threads_and_timers_and_frees_what_they_hold() {
    for_each_seed(|| {
        let trace = Trace::default();
        let (own, tick) = (trace.clone(), ticking(&trace, 't'));
        let process = Machine::new("node", 1).spawn("main", move || {
            let its_trace = own.clone();
            after(3 * SECOND, move || its_trace.add('a'));
            process_local(|| own.clone());
            thread::spawn_local("ticker", tick);
            let _destructor = OnDrop(|| {
                thread::sleep(SECOND);
                own.add(if is_dead() { 'd' } else { 'l' });
            });
            thread::park();
        });
        thread::sleep(2500 * MS);
        process.kill();
        assert_eq!(Rc::strong_count(&trace.0), 1);
        thread::sleep(10 * SECOND);
        assert_eq!((trace.text(), process.is_running(), process.join()), ("ttd".into(), false, None));
    });
}

#[test]
fn a_kill_ends_threads_that_borrow_from_each_other_and_wait_for_a_lock() {
    for_each_seed(|| {
        let held = Arc::new(());
        let its_held = held.clone();
        let process = Machine::new("node", 1).spawn("main", move || {
            let lock = Mutex::new(its_held);
            let hold = || {
                let _wants = OnDrop(|| drop(lock.lock()));
                let _held = lock.lock();
                thread::park();
            };
            thread::scope(|scope| {
                (0..3).for_each(|_| thread::Builder::new().spawn_scoped(scope, hold).unwrap());
                hold();
            });
        });
        thread::sleep(SECOND);
        process.kill();
        assert_eq!(Arc::strong_count(&held), 1);
    });
}

#[test]
fn a_process_ends_with_its_first_thread() {
    for_each_seed(|| {
        let trace = Trace::default();
        let tick = ticking(&trace, 't');
        let process = Machine::new("node", 1).spawn("main", move || {
            thread::spawn_local("ticker", tick);
            thread::sleep(1500 * MS);
            7
        });
        assert!(!process.wait(SECOND) && process.wait(SECOND));
        thread::sleep(10 * SECOND);
        assert_eq!((trace.text(), process.result()), ("t".into(), Some(7)));
    });
}

#[test]
fn a_frozen_process_runs_only_the_work_of_its_kernel() {
    for_each_seed(|| {
        let trace = Trace::default();
        let (own, tick) = (trace.clone(), ticking(&trace, 't'));
        let process = Machine::new("node", 1).spawn("main", move || {
            after(3 * SECOND, move || own.add('k'));
            tick();
        });
        thread::sleep(1500 * MS);
        process.freeze();
        thread::sleep(10 * SECOND);
        process.thaw();
        thread::sleep(500 * MS);
        assert_eq!(trace.text(), "tkt");
    });
}

#[test]
fn a_machine_has_its_own_facts_and_a_new_boot_id_after_a_power_cut() {
    for_each_seed(|| {
        let node = Machine::new("node", 3);
        let facts = || (machine::host_name(), machine::allowed_cpus().unwrap());
        assert_eq!(node.call(facts), ("node".into(), vec![0, 1, 2]));
        let (boot_id, process) = (node.call(machine::boot_id), node.spawn("main", thread::park));
        assert_eq!(node.call(machine::boot_id), boot_id);
        node.cut_power();
        node.power_on();
        assert!(!process.is_running() && node.call(machine::boot_id) != boot_id);
    });
}

#[test]
fn the_log_has_the_lines_of_its_level_and_none_of_a_killed_process() {
    let outcome = run(Options::new(0), || {
        let process = Machine::new("node", 1).spawn("main", || {
            let _destructor = OnDrop(|| tracing::error!("dead"));
            tracing::debug!("detail");
            tracing::warn!("{} alive", 1);
            thread::park();
        });
        thread::sleep(5 * SECOND);
        process.kill();
        note("killed");
    });
    let lines: Vec<_> = outcome.log.iter().map(|line| format!("{}: {}", line.machine, line.text)).collect();
    assert_eq!(lines, ["node: 1 alive", "operator: killed"]);
}
