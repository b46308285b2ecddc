//! The real machine's files, clock, randomness, threads, channels and sockets. The simulation has items of the
//! same names, and the parent module chooses between the two.

pub mod fs;
pub mod machine;
pub mod net;
mod page_cache;
mod poller;

pub use poller::{Poller, Readiness};

#[cfg(not(test))]
pub mod channel {
    pub use crossbeam::channel::*;
}

#[cfg(not(test))]
pub mod clock {
    pub use std::time::{Duration, Instant};

    pub fn wall_now() -> std::time::SystemTime {
        std::time::SystemTime::now()
    }
}

#[cfg(not(test))]
pub mod random {
    /// For keys that a client could choose so that they collide.
    pub use std::hash::RandomState as KeyedState;

    pub use foldhash::fast::RandomState as FastState;
    pub use foldhash::{HashMap, HashSet};

    pub fn uuid() -> uuid::Uuid {
        uuid::Uuid::new_v4()
    }

    pub fn fill_secret(bytes: &mut [u8]) {
        aws_lc_rs::rand::fill(bytes).expect("the kernel has random numbers");
    }
}

#[cfg(not(test))]
pub mod thread {
    pub use std::sync::{Condvar, Mutex, MutexGuard};
    pub use std::thread::*;

    pub use crate::io::background::run_when_idle;
    pub use crate::io::host::make_thread_patient;
}
