//! Tests of the simulated machine itself, and of production nodes on it.

mod network;
mod nodes;
mod processes;
mod threads;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use super::{Options, run, set_stalls};

const MS: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);

/// Enough seeds to meet every mix of delays, latencies and windows. No thread stalls, so times have bounds.
fn for_each_seed(main: fn()) {
    for seed in 0..60 {
        let outcome = run(Options::new(seed), move || {
            set_stalls(false);
            main();
        });
        outcome.result.unwrap_or_else(|why| panic!("seed {seed}: {why}"));
    }
}

fn failure_of(main: fn()) -> String {
    run(Options::new(0), main).result.expect_err("the seed fails")
}

/// What threads have done, in order.
#[derive(Clone, Default)]
struct Trace(Rc<RefCell<String>>);

impl Trace {
    fn add(&self, step: char) {
        self.0.borrow_mut().push(step);
    }

    fn text(&self) -> String {
        self.0.borrow().clone()
    }
}

struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}
