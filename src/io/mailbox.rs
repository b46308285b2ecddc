//! The bounded queue through which other threads reach a shard.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::time::Duration;

use crossbeam::queue::ArrayQueue;

use super::net::EventFd;

/// The most batches that wait in a mailbox.
const CAPACITY: usize = 1024;

/// Takes batches of messages, never drops one, and makes a system call only to wake a sleeper.
pub struct Mailbox<M> {
    queue: ArrayQueue<Vec<M>>,
    sleeping: AtomicBool,
    event: EventFd,
}

impl<M> Mailbox<M> {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            queue: ArrayQueue::new(CAPACITY),
            sleeping: AtomicBool::new(false),
            event: EventFd::new()?,
        })
    }

    /// Hands the batch back if the mailbox is full.
    pub fn try_post(&self, batch: Vec<M>) -> Result<(), Vec<M>> {
        self.queue.push(batch)?;
        // With the fence in `prepare_to_sleep`: the owner sees the batch, or this sees it asleep.
        fence(Ordering::SeqCst);
        if self.sleeping.load(Ordering::Relaxed) && self.sleeping.swap(false, Ordering::Relaxed) {
            self.event.notify();
        }
        Ok(())
    }

    /// Waits for room, so it is not for reactors.
    pub fn post(&self, message: M) {
        let mut batch = vec![message];
        while let Err(refused) = self.try_post(batch) {
            batch = refused;
            super::thread::sleep(Duration::from_micros(200));
        }
    }

    /// The batches that are here now, and no later ones, so that a turn of the loop ends.
    pub fn drain(&self) -> impl Iterator<Item = M> {
        (0..self.queue.len()).filter_map(|_| self.queue.pop()).flatten()
    }

    pub fn has_mail(&self) -> bool {
        !self.queue.is_empty()
    }

    /// Asks to be woken by the next post. Returns false if there is mail already.
    pub fn prepare_to_sleep(&self) -> bool {
        self.sleeping.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        self.queue.is_empty()
    }

    pub fn woke(&self) {
        self.sleeping.store(false, Ordering::Relaxed);
    }
}

impl<M> AsFd for Mailbox<M> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_mailbox_hands_the_batch_back_and_keeps_the_order() {
        let mailbox = Mailbox::new().unwrap();
        (0..CAPACITY).for_each(|n| mailbox.try_post(vec![n]).unwrap());
        assert_eq!(mailbox.try_post(vec![7, 8]), Err(vec![7, 8]));
        assert!(!mailbox.prepare_to_sleep());
        assert!(mailbox.drain().eq(0..CAPACITY));
    }

    #[test]
    fn a_post_wakes_once_and_only_a_sleeper() {
        let mailbox = Mailbox::new().unwrap();
        let mut rings = [0; 8];
        mailbox.post(1);
        assert!(rustix::io::read(&mailbox, &mut rings).is_err());
        mailbox.drain().for_each(drop);
        assert!(mailbox.prepare_to_sleep());
        mailbox.post(2);
        mailbox.post(3);
        rustix::io::read(&mailbox, &mut rings).unwrap();
        assert_eq!(u64::from_ne_bytes(rings), 1);
    }
}
