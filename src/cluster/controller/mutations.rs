//! `controller_mutation_rate` (KIP-599): a token bucket for the partitions that a client creates and deletes.
//!
//! The active controller has the buckets, so the rate is for the whole cluster. They are full after a failover.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Change, Controller};
use crate::cluster::metadata::Image;
use crate::protocol::excerpt;
use crate::security::{AppliedQuota, QuotaKind, Rate};

/// The most buckets that are not full. Clients beyond them share one.
const MAX_BUCKETS: usize = 16_384;
/// Longer names that start alike share a bucket.
const MAX_NAME_BYTES: usize = 512;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MutatingClient {
    pub user: String,
    pub client_id: String,
    /// The client knows THROTTLING_QUOTA_EXCEEDED. An older one gets all that it asks for, and then pauses.
    pub is_strict: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Admission {
    /// The positions of the items that are over the quota, in order.
    pub refused: Vec<usize>,
    pub throttle_ms: i32,
}

type Owner = [Option<String>; 2];

#[derive(Default)]
pub(super) struct TokenBuckets {
    /// With its rate, and the millisecond at which each is full again.
    by_owner: BTreeMap<Owner, (Rate, f64)>,
    /// When full buckets were last forgotten.
    pruned_at: i64,
}

impl TokenBuckets {
    /// `costs` are in partitions. An item passes while the bucket is not overdrawn, however large it is.
    fn take(
        &mut self,
        quota: AppliedQuota,
        burst: Duration,
        costs: &[usize],
        is_strict: bool,
        now: i64,
    ) -> Admission {
        if now - self.pruned_at >= 1000 {
            self.by_owner.retain(|_, (_, full_at)| *full_at > now as f64);
            self.pruned_at = now;
        }
        let mut owner =
            quota.shared_by.map(|name| name.map(|name| excerpt(name, MAX_NAME_BYTES).to_string()));
        let is_shared = self.by_owner.len() >= MAX_BUCKETS && !self.by_owner.contains_key(&owner);
        if is_shared {
            owner = Owner::default();
        }
        let (rate, full_at) = self.by_owner.entry(owner).or_insert((quota.rate, f64::MIN));
        // A new quota does not inherit the debts of the old one.
        if std::mem::replace(rate, quota.rate) != quota.rate && !is_shared {
            *full_at = f64::MIN;
        }
        let (now, mut refused) = (now as f64, Vec::new());
        let overdrawn_ms = |full_at: f64| (full_at - now - burst.as_millis() as f64).max(0.0);
        for (position, &cost) in costs.iter().enumerate().filter(|(_, cost)| **cost > 0) {
            if is_strict && overdrawn_ms(*full_at) > 0.0 {
                refused.push(position);
            } else {
                *full_at = full_at.max(now) + cost as f64 * 1000.0 / quota.rate.0;
            }
        }
        let is_throttled = if is_strict { !refused.is_empty() } else { costs.iter().any(|cost| *cost > 0) };
        let throttle_ms = if is_throttled { overdrawn_ms(*full_at).ceil() as i32 } else { 0 };
        Admission { refused, throttle_ms }
    }
}

impl Controller {
    /// Charges the client for a change that it is about to ask for. An item that would fail costs nothing.
    pub fn charge_mutations(
        &mut self,
        image: &Image,
        change: Change,
        client: &MutatingClient,
        now: i64,
    ) -> Admission {
        let quota = AppliedQuota::find(image.quotas(), &client.user, &client.client_id, QuotaKind::Mutations);
        let Some(quota) = quota else { return Admission::default() };
        let costs: Vec<usize> = match change {
            Change::CreatePartitions(requests) => {
                let (_, answers) = self.create_partitions(image, &requests);
                let added = requests.iter().zip(answers).map(|(request, answer)| {
                    let topic = image.topic(&request.topic).filter(|_| answer.is_ok());
                    topic.map_or(0, |topic| request.count as usize - topic.partitions.len())
                });
                added.collect()
            }
            change => {
                let topics = self.decide(image, change).1.into_iter().map(|verdict| verdict.ok().flatten());
                topics.map(|topic| topic.map_or(0, |topic| topic.partitions)).collect()
            }
        };
        self.buckets.take(quota, self.settings.controller_quota_windows.all(), &costs, client.is_strict, now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of two partitions a second, and so ten at once.
    fn take(
        buckets: &mut TokenBuckets,
        user: &str,
        costs: &[usize],
        is_strict: bool,
        now: i64,
    ) -> (Vec<usize>, i32) {
        let quota = AppliedQuota { rate: Rate(2.0), shared_by: [Some(user), None] };
        let admission = buckets.take(quota, Duration::from_secs(5), costs, is_strict, now);
        (admission.refused, admission.throttle_ms)
    }

    #[test]
    fn one_item_may_overdraw_the_bucket_and_the_next_waits_until_that_is_paid() {
        let buckets = &mut TokenBuckets::default();
        assert_eq!(take(buckets, "a", &[10, 6], true, 0), (vec![], 0));
        assert_eq!(take(buckets, "a", &[1, 0, 1], true, 1000), (vec![0, 2], 2000));
        assert_eq!(take(buckets, "b", &[1], true, 1000), (vec![], 0));
        assert_eq!(take(buckets, "a", &[1, 1], true, 3000), (vec![1], 500));
        assert_eq!(take(buckets, "a", &[11, 1], true, 1_000_000), (vec![1], 500));
    }

    #[test]
    fn an_older_client_gets_everything_and_pauses() {
        let buckets = &mut TokenBuckets::default();
        assert_eq!(take(buckets, "a", &[16, 4], false, 0), (vec![], 5000));
        assert_eq!(take(buckets, "a", &[0], false, 0), (vec![], 0));
    }

    #[test]
    fn clients_beyond_the_limit_share_one_bucket_and_full_ones_are_forgotten() {
        let buckets = &mut TokenBuckets::default();
        let passed =
            (0..2 * MAX_BUCKETS).filter(|user| take(buckets, &user.to_string(), &[11], true, 0).1 == 0);
        assert_eq!(passed.count(), MAX_BUCKETS + 1);
        take(buckets, "late", &[1], true, 10_000);
        assert_eq!(buckets.by_owner.len(), 1);
    }
}
