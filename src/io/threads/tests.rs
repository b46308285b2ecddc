//! What only this back end has to get right. The tests in `io/ring.rs` run on both.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use rustix::io::Errno;

use super::blocking::write_all;
use super::lane::MAX_THREADS;
use super::{PlainExecutor, ThreadRing};
use crate::io::{DataFile, FileOp, FileRange, Poller};

fn file(name: &str) -> Arc<DataFile> {
    DataFile::new(tempfile::tempfile().unwrap(), name.into(), 0)
}

fn write(file: &Arc<DataFile>, synced: bool) -> FileOp {
    FileOp::Write { file: file.clone(), position: 0, buffers: [Bytes::from_static(b"abc")].into(), synced }
}

/// Sleeps as a shard does, so a completion that wakes nobody fails the test.
fn complete(ring: &mut ThreadRing<&'static str>, poller: &mut Poller, count: usize) -> Vec<&'static str> {
    const PATIENCE: Duration = Duration::from_secs(50);
    let mut done = Vec::new();
    loop {
        done.extend(std::iter::from_fn(|| ring.next_completion()).map(|(token, ..)| token));
        if done.len() >= count {
            return done;
        }
        ring.submit();
        if !ring.needs_attention() {
            let limit = ring.longest_sleep();
            poller.sleep(limit.min(PATIENCE));
            assert!(limit < PATIENCE || poller.ready().count() > 0, "nothing woke the shard after {done:?}");
        }
    }
}

#[test]
fn operations_that_hang_hold_up_no_append_or_journal_write_before_or_behind_them() {
    static DISK: Mutex<()> = Mutex::new(());
    let mut ring = ThreadRing::performing(|op| {
        if !matches!(op, FileOp::Write { file, .. } if file.path().ends_with("quick")) {
            drop(DISK.lock());
        }
        Ok(0)
    })
    .unwrap();
    ring.leave_writes_to_threads();
    let mut poller = Poller::new().unwrap();
    poller.wake_on(&ring).unwrap();
    let (slow, quick, hung) = (file("slow"), file("quick"), DISK.lock());

    ring.start(write(&quick, false), "before");
    ring.start(write(&slow, false), "slow");
    assert_eq!(complete(&mut ring, &mut poller, 1), ["before"]);
    for _ in 0..2 * MAX_THREADS {
        ring.start(FileOp::SyncData(slow.clone()), "slow");
        ring.start(FileOp::Read(FileRange { file: slow.clone(), position: 0, len: 1 }, Vec::new()), "slow");
    }
    for synced in [false, true] {
        ring.start(write(&slow, synced), "slow");
        ring.start(write(&quick, synced), "behind");
    }
    assert_eq!(complete(&mut ring, &mut poller, 2), ["behind"; 2]);

    drop(hung);
    assert_eq!(complete(&mut ring, &mut poller, 4 * MAX_THREADS + 3), ["slow"; 4 * MAX_THREADS + 3]);
    assert!(!ring.is_busy() && ring.longest_sleep() == Duration::MAX);
}

#[test]
fn a_write_goes_on_after_a_short_one_or_a_signal_and_ends_at_an_error() {
    let buffers = [Bytes::from_static(b"abc"), Bytes::from_static(b"defg")];
    let run = |outcomes: &[Result<usize, Errno>]| {
        let (mut outcomes, mut calls) = (outcomes.iter(), Vec::new());
        let outcome = write_all(&buffers, 10, |slices, position| {
            calls.push((position, slices[0][0]));
            *outcomes.next().unwrap()
        });
        (outcome.map_err(|error| error.kind()), calls)
    };
    assert_eq!(run(&[Ok(4), Err(Errno::INTR), Ok(3)]), (Ok(7), vec![(10, b'a'), (14, b'e'), (14, b'e')]));
    assert_eq!(run(&[Ok(1), Err(Errno::NOSPC)]).0, Err(io::ErrorKind::StorageFull));
    assert_eq!(run(&[Ok(0)]).0, Err(io::ErrorKind::WriteZero));
}

#[test]
fn tasks_that_still_wait_are_dropped_with_the_main_task() {
    let (executor, held) = (PlainExecutor::default(), Arc::new(()));
    let kept = (executor.clone(), held.clone());
    executor.run(async {
        executor.spawn(async move {
            std::future::pending::<()>().await;
            drop(kept);
        });
        assert_eq!(Arc::strong_count(&held), 2);
    });
    assert_eq!(Arc::strong_count(&held), 1);
}
