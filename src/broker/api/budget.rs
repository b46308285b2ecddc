//! A core's share of `spool.memory.bytes`.
//!
//! Large frames take memory as their bytes arrive, so a length prefix alone takes none. Half-read
//! frames could fill the budget and wait for each other for ever; to prevent that, one frame in the
//! whole process may take the overdraft and grow to its full size outside the budget.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::config::Settings;

const DEFAULT_SHARE: usize = 64 << 20;

pub struct Budget {
    share: usize,
    requested: Cell<usize>,
    overdrawn: Cell<usize>,
    /// What connections hold of unsent replies.
    unsent: Cell<usize>,
    overdraft_taken: Arc<AtomicBool>,
}

/// Memory that is counted until this is dropped.
pub struct Lease {
    budget: Rc<Budget>,
    bytes: usize,
    account: Account,
}

#[derive(PartialEq, Eq)]
enum Account {
    Requests,
    Overdraft,
    Replies,
}

impl Budget {
    /// Each shard's share, in a cgroup that allows `limit` bytes. Unsent replies can take twice the budget, and the
    /// page cache counts against the limit too.
    pub fn choose_share(settings: &Settings, shards: usize, limit: usize) -> usize {
        // The overdraft is part of the total, as far as that leaves the shards half.
        let divide = |total: usize| (total - settings.socket_request_max_bytes.min(total / 2)) / shards;
        let Some(total) = settings.memory_bytes else { return DEFAULT_SHARE.min(divide(limit / 4)) };
        if total > limit / 2 {
            tracing::warn!(
                "spool.memory.bytes is {total}, and the cgroup allows {limit} bytes in all, so the kernel may kill \
                 the broker under load; remove the setting, or raise the limit to four times it"
            );
        }
        divide(total)
    }

    pub fn new(share: usize, overdraft_taken: Arc<AtomicBool>) -> Rc<Self> {
        let (requested, overdrawn, unsent) = Default::default();
        Rc::new(Self { share, requested, overdrawn, unsent, overdraft_taken })
    }

    /// Counts memory that is in use already, whether or not there is room for it.
    pub fn charge(self: &Rc<Self>, bytes: usize) -> Lease {
        self.requested.set(self.requested.get() + bytes);
        Lease { budget: self.clone(), bytes, account: Account::Requests }
    }

    /// An empty lease for a connection's unsent replies.
    pub fn for_replies(self: &Rc<Self>) -> Lease {
        Lease { budget: self.clone(), bytes: 0, account: Account::Replies }
    }

    fn within_share(&self) -> usize {
        self.requested.get() + self.unsent.get()
    }

    pub fn is_spent(&self) -> bool {
        self.within_share() >= self.share
    }

    /// Unread replies have taken so much that connections have to be closed.
    pub fn is_overrun(&self) -> bool {
        self.unsent.get() / 2 >= self.share
    }

    pub fn share(&self) -> usize {
        self.share
    }

    pub fn used(&self) -> usize {
        self.within_share() + self.overdrawn.get()
    }
}

impl Lease {
    fn account(&self) -> &Cell<usize> {
        match self.account {
            Account::Requests => &self.budget.requested,
            Account::Overdraft => &self.budget.overdrawn,
            Account::Replies => &self.budget.unsent,
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn has_overdraft(&self) -> bool {
        self.account == Account::Overdraft
    }

    /// Changes the amount, whether or not there is room.
    pub fn set(&mut self, bytes: usize) {
        self.account().set(self.account().get() - self.bytes + bytes);
        self.bytes = bytes;
    }

    /// Grows to `bytes` if the budget or the overdraft allows it.
    pub fn try_grow_to(&mut self, bytes: usize) -> bool {
        let budget = &self.budget;
        if !self.has_overdraft() && budget.within_share() - self.bytes + bytes > budget.share {
            if budget.overdraft_taken.swap(true, Ordering::AcqRel) {
                return false;
            }
            self.set(0);
            self.account = Account::Overdraft;
        }
        self.set(bytes);
        true
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.set(0);
        if self.has_overdraft() {
            self.budget.overdraft_taken.store(false, Ordering::Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_lease_in_the_process_may_exceed_the_budget_without_crowding_out_others() {
        let taken = Arc::default();
        let [one, two] = [(); 2].map(|()| Budget::new(DEFAULT_SHARE, Arc::clone(&taken)));
        let (mut first, mut second) = (one.charge(10), two.charge(0));
        assert!(first.try_grow_to(DEFAULT_SHARE + 1) && first.has_overdraft());
        assert!(!second.try_grow_to(DEFAULT_SHARE + 1));
        assert!(one.charge(0).try_grow_to(DEFAULT_SHARE));
        drop(first);
        assert_eq!(one.used(), 0);
        assert!(second.try_grow_to(DEFAULT_SHARE + 1));
    }

    #[test]
    fn only_unsent_replies_overrun_it() {
        let budget = Budget::new(DEFAULT_SHARE, Arc::default());
        let (_long_polls, mut replies) = (budget.charge(3 * DEFAULT_SHARE), budget.for_replies());
        assert!(budget.is_spent() && !budget.is_overrun());
        replies.set(2 * DEFAULT_SHARE);
        assert!(budget.is_overrun());
    }
}
