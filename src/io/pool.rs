//! Threads for work that would block a reactor.

use std::io;

use super::channel::{Sender, unbounded};
use super::thread;

type Job = Box<dyn FnOnce() + Send>;

/// Runs jobs in the order given. Callers bound the queue: a partition has one job of each kind at a
/// time, and a request is admitted before it makes any.
#[derive(Clone)]
pub struct WorkerPool {
    jobs: Sender<Job>,
}

impl WorkerPool {
    /// For jobs that a client waits for.
    pub fn eager(name: &str, threads: usize) -> io::Result<Self> {
        Self::start(name, threads, || {})
    }

    /// For jobs that should not interrupt a shard.
    pub fn patient(name: &str, threads: usize) -> io::Result<Self> {
        Self::start(name, threads, thread::make_thread_patient)
    }

    fn start(name: &str, threads: usize, prepare: fn()) -> io::Result<Self> {
        let (jobs, queue) = unbounded::<Job>();
        for _ in 0..threads {
            let queue = queue.clone();
            thread::Builder::new().name(name.into()).spawn(move || {
                prepare();
                queue.iter().for_each(|job| job());
            })?;
        }
        Ok(Self { jobs })
    }

    pub fn run(&self, job: impl FnOnce() + Send + 'static) {
        self.jobs.send(Box::new(job)).expect("workers run as long as their pool has a handle");
    }
}
