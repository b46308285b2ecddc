//! Long computations as futures that wait for nothing and only [`pause`], so that a reactor can run them in slices.

use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

pub use futures_lite::future::yield_now as pause;

pub type Job = Pin<Box<dyn Future<Output = ()>>>;

/// Runs `work` up to its next pause.
pub fn step<T>(work: Pin<&mut (impl Future<Output = T> + ?Sized)>) -> Poll<T> {
    work.poll(&mut Context::from_waker(Waker::noop()))
}

pub fn run_to_end<T>(work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    loop {
        if let Poll::Ready(outcome) = step(work.as_mut()) {
            return outcome;
        }
    }
}

/// For a loop whose rounds are too short to pause after each.
pub async fn pause_at_times(round: usize) {
    if round % 128 == 127 {
        pause().await;
    }
}
