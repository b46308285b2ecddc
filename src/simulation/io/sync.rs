//! A mutex that a simulated thread can hold while it waits, and its condition variable.

use std::ops::{Deref, DerefMut};
use std::sync::{self, LockResult, PoisonError, TryLockError};
use std::time::Duration;

use super::is_simulated;
use super::scheduler::{self, ThreadId, deadline_in};

#[derive(Debug, Default)]
struct Waiters(sync::Mutex<Vec<ThreadId>>);

impl Waiters {
    fn list(&self) -> sync::MutexGuard<'_, Vec<ThreadId>> {
        self.0.lock().expect("nothing panics with it")
    }

    fn wait(&self, deadline_ns: Option<u64>) -> bool {
        !super::is_dead() && {
            self.list().push(scheduler::current());
            scheduler::wait(deadline_ns)
        }
    }

    fn wake_all(&self) {
        if is_simulated() {
            self.list().drain(..).for_each(scheduler::wake);
        }
    }
}

/// It is never poisoned, since a kill unwinds threads that have done nothing wrong.
#[derive(Debug, Default)]
pub struct Mutex<T> {
    inner: sync::Mutex<T>,
    waiters: Waiters,
}

pub struct MutexGuard<'a, T> {
    inner: sync::MutexGuard<'a, T>,
    release: Release<'a, T>,
}

struct Release<'a, T>(&'a Mutex<T>);

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self { inner: sync::Mutex::new(value), waiters: Waiters(sync::Mutex::new(Vec::new())) }
    }

    pub fn lock(&self) -> LockResult<MutexGuard<'_, T>> {
        let inner = loop {
            match self.inner.try_lock() {
                Ok(inner) => break inner,
                Err(TryLockError::Poisoned(poisoned)) => break poisoned.into_inner(),
                Err(_) if !is_simulated() => break self.inner.lock().unwrap_or_else(PoisonError::into_inner),
                Err(_) if self.waiters.wait(None) => {}
                // The process is ending, and the holder has yet to.
                Err(_) => scheduler::give_way(),
            }
        };
        Ok(MutexGuard { inner, release: Release(self) })
    }
}

impl<T> Drop for Release<'_, T> {
    fn drop(&mut self) {
        self.0.waiters.wake_all();
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.inner
    }
}

#[derive(Default)]
pub struct Condvar {
    inner: sync::Condvar,
    waiters: Waiters,
}

impl Condvar {
    /// It does not tell whether the time ran out.
    pub fn wait_timeout<'a, T>(
        &self,
        MutexGuard { inner, release }: MutexGuard<'a, T>,
        limit: Duration,
    ) -> LockResult<(MutexGuard<'a, T>, ())> {
        if !is_simulated() {
            let (inner, _) = self.inner.wait_timeout(inner, limit).unwrap_or_else(PoisonError::into_inner);
            return Ok((MutexGuard { inner, release }, ()));
        }
        let mutex = release.0;
        drop((inner, release));
        self.waiters.wait(Some(deadline_in(limit)));
        Ok((mutex.lock().unwrap_or_else(PoisonError::into_inner), ()))
    }

    pub fn notify_all(&self) {
        self.inner.notify_all();
        self.waiters.wake_all();
    }
}
