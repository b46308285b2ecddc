//! The scheduler, the clock, and what threads wait on.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::*;
use crate::io::channel::{RecvTimeoutError, bounded, select_biased, unbounded};
use crate::io::clock::{Instant, wall_now};
use crate::io::thread::{self, Condvar, Mutex};
use crate::io::{Mailbox, Poller, WorkerPool, random};
use crate::simulation::io::{Machine, now};

#[test]
fn a_sleep_takes_its_time_and_little_more() {
    for_each_seed(|| {
        let started = Instant::now();
        thread::sleep(600 * SECOND);
        assert!((600 * SECOND..600 * SECOND + MS).contains(&started.elapsed()));
    });
}

#[test]
fn the_seed_decides_the_order_of_threads_and_of_maps() {
    let orders = |seed| {
        let race = || {
            let trace = Trace::default();
            let threads = ['a', 'b', 'c'].map(|name| {
                let trace = trace.clone();
                thread::spawn_local("racer", move || trace.add(name))
            });
            threads.into_iter().for_each(|thread| thread.join().unwrap());
            (trace.text(), ('a'..='z').collect::<random::HashSet<_>>().into_iter().collect::<String>())
        };
        run(Options::new(seed), race).result.unwrap()
    };
    assert!((0..60).all(|seed| orders(seed) == orders(seed)));
    let (of_threads, of_maps): (BTreeSet<_>, BTreeSet<_>) = (0..60).map(orders).unzip();
    assert_eq!((of_threads.len(), of_maps.len()), (6, 60));
}

#[test]
fn an_offset_moves_one_wall_clock_and_no_other() {
    for_each_seed(|| {
        let machine = Machine::new("late", 1);
        machine.set_clock_offset_ms(-5000);
        let (wall, instant) = machine.call(|| (wall_now(), Instant::now()));
        assert_eq!(wall_now().duration_since(wall).unwrap(), instant.elapsed() + 5 * SECOND);
    });
}

#[test]
fn a_thread_that_spins_on_the_clock_gets_to_its_end() {
    for_each_seed(|| {
        let started = Instant::now();
        while started.elapsed() < MS {}
        assert!(now() < 2 * MS);
    });
}

#[test]
fn a_full_channel_holds_its_sender_back_and_keeps_the_order() {
    for_each_seed(|| {
        let (sender, receiver) = bounded(2);
        let sending = thread::spawn(move || (0..20).for_each(|number| sender.send(number).unwrap()));
        thread::sleep(SECOND);
        assert!(receiver.len() == 2 && !sending.is_finished());
        assert!(receiver.iter().eq(0..20));
    });
}

#[test]
fn a_receiver_tells_a_timeout_from_the_end_and_select_prefers_its_first_channel() {
    for_each_seed(|| {
        let ((to_first, first), (to_second, second)) = (unbounded(), unbounded());
        let next = || {
            select_biased! {
                recv(first) -> message => message.ok(),
                recv(second) -> message => message.ok(),
                default(SECOND) => None,
            }
        };
        to_second.send(2).unwrap();
        to_first.send(1).unwrap();
        assert_eq!([next(), next(), next()], [Some(1), Some(2), None]);
        assert!(now() >= SECOND);
        thread::spawn(move || to_second.send(3));
        assert_eq!(next(), Some(3));
        assert_eq!(first.recv_timeout(SECOND), Err(RecvTimeoutError::Timeout));
        assert_eq!(second.recv_timeout(SECOND), Err(RecvTimeoutError::Disconnected));
    });
}

#[test]
fn a_pool_runs_as_many_jobs_at_once_as_it_has_threads() {
    for_each_seed(|| {
        let (pool, (done, all_done)) = (WorkerPool::eager("pool", 3).unwrap(), unbounded());
        for done in vec![done; 7] {
            pool.run(move || {
                thread::sleep(SECOND);
                done.send(now().as_secs()).unwrap();
            });
        }
        assert_eq!(all_done.iter().collect::<Vec<_>>(), [1, 1, 1, 2, 2, 2, 3]);
    });
}

#[test]
fn a_mutex_excludes_while_its_holder_waits() {
    for_each_seed(|| {
        let count = Mutex::new(0);
        let add_one = || {
            let mut count = count.lock().unwrap();
            let before = *count;
            thread::sleep(MS);
            *count = before + 1;
        };
        thread::scope(|scope| {
            (0..5).for_each(|_| thread::Builder::new().spawn_scoped(scope, add_one).unwrap())
        });
        assert_eq!(*count.lock().unwrap(), 5);
    });
}

#[test]
fn a_notification_ends_a_wait_and_an_unpark_is_kept_for_the_next() {
    for_each_seed(|| {
        let shared = Arc::new((Mutex::new(false), Condvar::default()));
        let (its_shared, main) = (shared.clone(), thread::current());
        let mut is_set = shared.0.lock().unwrap();
        thread::spawn(move || {
            main.unpark();
            *its_shared.0.lock().unwrap() = true;
            its_shared.1.notify_all();
        });
        while !*is_set {
            is_set = shared.1.wait_timeout(is_set, SECOND).unwrap().0;
        }
        thread::park();
        assert!(now() < SECOND);
        thread::park_timeout(SECOND);
        assert!(now() >= SECOND);
    });
}

#[test]
fn mail_wakes_a_shard_that_sleeps() {
    for_each_seed(|| {
        let (mailbox, mut poller) = (Arc::new(Mailbox::new().unwrap()), Poller::new().unwrap());
        poller.wake_on(&mailbox).unwrap();
        poller.poll();
        for round in 1..=3 {
            let its_mailbox = mailbox.clone();
            thread::spawn(move || {
                thread::sleep(SECOND);
                its_mailbox.post(round);
            });
            assert!(mailbox.prepare_to_sleep());
            poller.sleep(60 * SECOND);
            assert!(now().as_secs() == round && mailbox.drain().eq([round]));
        }
    });
}

#[test]
fn a_deadlock_and_a_run_without_end_fail_the_seed() {
    assert_eq!(failure_of(thread::park), "every thread waits, and nothing is due");
    let endless = || loop {
        thread::sleep(100 * SECOND);
    };
    assert_eq!(failure_of(endless), "the time limit has passed");
}
