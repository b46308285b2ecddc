//! Spreads the opening and closing of partitions over threads that last only as long.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::io::channel::unbounded;
use crate::io::thread;

/// Maps the items, in order, on up to `most` threads, this one included. Also returns how many ran.
pub fn in_parallel<T: Send, R: Send>(
    items: Vec<T>,
    most: usize,
    work: impl Fn(T) -> R + Sync,
) -> (Vec<R>, usize) {
    let (helpers, threads) = (most.min(items.len()).saturating_sub(1), AtomicUsize::new(0));
    let ((sender, queue), (report, reports)) = (unbounded(), unbounded());
    items.into_iter().enumerate().for_each(move |item| drop(sender.send(item)));
    let drain = || {
        threads.fetch_add(1, Ordering::Relaxed);
        queue.iter().for_each(|(index, item)| drop(report.send((index, work(item)))));
    };
    thread::scope(|scope| {
        // A thread that cannot start leaves its share to the others.
        (0..helpers)
            .for_each(|_| drop(thread::Builder::new().name("recovery".into()).spawn_scoped(scope, drain)));
        drain();
    });
    let mut results: Vec<(usize, R)> = reports.try_iter().collect();
    results.sort_unstable_by_key(|(index, _)| *index);
    (results.into_iter().map(|(_, result)| result).collect(), threads.into_inner())
}
