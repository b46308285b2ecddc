//! The checks between a load's flags. Each error names the flags at fault, by which a file's lines are found.

use std::time::Duration;

use super::{Acks, Clients, DEFAULT_IN_FLIGHT, KeyOrder, Kind, Load};
use crate::tools::bench::engine::{MAX_PRODUCERS, STAMP_BYTES};
use crate::tools::bench::options::Machine;
use crate::tools::bench::units::{count, size};
use crate::tools::bench::{Result, fail};

/// Kafka's default `socket.request.max.bytes`.
const MAX_REQUEST_BYTES: u64 = 100 << 20;
const MAX_PARTITIONS: u32 = 1_000_000;
const MAX_CONSUMERS: u32 = 100_000;
/// Each subscription has a position in each partition.
const MAX_POSITIONS: u64 = 1 << 24;
/// A stamp holds no longer time from a batch's first record to its last.
const MAX_LINGER_SECONDS: f64 = 4.0;

impl Load {
    pub fn validate(&self, machine: &Machine) -> Result<()> {
        self.validate_flags(machine).map_err(|error| self.origin.cite(error))
    }

    fn validate_flags(&self, machine: &Machine) -> Result<()> {
        if self.record_bytes < STAMP_BYTES as u64 {
            fail!(
                "--record-size must be at least {STAMP_BYTES}: a batch's first value has its number and time"
            );
        }
        if self.fetch_bytes > MAX_REQUEST_BYTES {
            fail!("--fetch-size can be at most {}", size(MAX_REQUEST_BYTES));
        }
        if self.duration_seconds < 0.001 || machine.timeout < Duration::from_millis(1) {
            fail!("--duration and --timeout must be at least 1ms");
        }
        match &self.clients {
            Some(clients) => self.validate_clients(clients)?,
            None => self.validate_fixed()?,
        }
        if u64::from(self.all_partitions()) * u64::from(self.subscriptions()) > MAX_POSITIONS {
            fail!("all --partitions times --groups or --readers can be at most {}", count(MAX_POSITIONS));
        }
        let producers = if self.kind == Kind::Consume { 0 } else { self.producers() };
        if self.threads > producers + self.consumers() {
            fail!(
                "some of {} threads would be idle; lower --threads, or add producers or consumers",
                self.threads
            );
        }
        self.validate_kind()?;
        self.validate_disk(machine)
    }

    fn validate_fixed(&self) -> Result<()> {
        let fixed = &self.fixed;
        let request_bytes = self.batch_bound().saturating_mul(fixed.request_batches.into());
        if request_bytes > MAX_REQUEST_BYTES {
            fail!(
                "a request would be {}, and brokers take {}; lower --record-size, --batch-records or --request-batches",
                size(request_bytes),
                size(MAX_REQUEST_BYTES)
            );
        }
        if fixed.request_batches > self.partitions {
            fail!(
                "a request holds one batch for a partition; raise --partitions to {}",
                fixed.request_batches
            );
        }
        if fixed
            .producer_partitions
            .is_some_and(|own| !(fixed.request_batches..=self.partitions).contains(&own))
        {
            fail!("--producer-partitions must lie between --request-batches and --partitions");
        }
        if self.keys.is_some_and(|keys| keys < self.partitions) {
            fail!("every partition needs a key of its own; raise --keys to {}", self.partitions);
        }
        Ok(())
    }

    fn validate_clients(&self, clients: &Clients) -> Result<()> {
        if self.batch_bound() > MAX_REQUEST_BYTES / 2 {
            fail!(
                "a batch can be at most {}; lower --record-size or --batch-size",
                size(MAX_REQUEST_BYTES / 2)
            );
        }
        for (total, most, flags) in [
            (self.all_partitions(), MAX_PARTITIONS, "--partitions"),
            (self.producers(), MAX_PRODUCERS, "--producers"),
            (self.consumers(), MAX_CONSUMERS, "--groups times --consumers"),
        ] {
            if total > most {
                fail!("--topics times {flags} can be at most {}", count(most.into()));
            }
        }
        if self.is_idempotent() && (self.acks != Acks::All || self.in_flight > DEFAULT_IN_FLIGHT) {
            fail!(
                "an idempotent producer needs --acks all and at most 5 --in-flight; or give --idempotence false"
            );
        }
        if clients.linger_seconds > MAX_LINGER_SECONDS {
            fail!("--linger can be at most 4s");
        }
        if clients.key_skew > 0.0 && clients.key_order == KeyOrder::RoundRobin {
            fail!("keys that take turns cannot be skewed; drop --key-skew or --key-order");
        }
        if self.paused_groups() > clients.groups {
            fail!("--paused-groups cannot be more than --groups");
        }
        Ok(())
    }

    fn validate_kind(&self) -> Result<()> {
        let compacts = |(key, value): &(String, String)| key == "cleanup.policy" && value.contains("compact");
        match self.kind {
            Kind::Consume if self.rate.is_some() => fail!(
                "--rate paces producers, and a backlog is read flat out; drop it, or run `spool bench end-to-end`"
            ),
            Kind::Backlog if self.rate.is_none() => {
                fail!("consumers cannot catch up with producers that run flat out; give a --rate")
            }
            Kind::Transactions | Kind::Commits
                if self.rate.is_some() || self.acks != Acks::All || self.in_flight != DEFAULT_IN_FLIGHT =>
            {
                fail!(
                    "a client commits, and then begins again, with acks=all; drop --rate, --acks and --in-flight"
                )
            }
            Kind::Consume | Kind::Backlog => {}
            _ if self.cold => {
                fail!(
                    "--cold applies to a backlog; run `spool bench consume --cold` or `spool bench backlog --cold`"
                )
            }
            _ => {}
        }
        if self.kind.reads() && self.topic_config.iter().any(compacts) {
            fail!(
                "--topic-config: compaction removes records, which would count as lost; run `spool bench produce`"
            );
        }
        Ok(())
    }

    fn validate_disk(&self, machine: &Machine) -> Result<()> {
        let request = self.batch_bound().saturating_mul(self.fixed.request_batches.into());
        let (stored, flags) = match self.kind {
            Kind::Consume => {
                (self.backlog_records().div_ceil(self.request_records()).saturating_mul(request), "--backlog")
            }
            // Retention keeps twice the backlog, and the producers go on between its checks.
            Kind::Backlog => (self.backlog_bytes.saturating_mul(3), "--backlog"),
            _ => (request, "the size of a batch"),
        };
        let stored = stored.saturating_mul(self.replicas.into());
        if stored > machine.disk_cap(self) {
            let (stored, most) = (size(stored), size(machine.disk_cap(self)));
            fail!("the load needs {stored} of disk, and --max-disk is {most}; raise it, or lower {flags}");
        }
        Ok(())
    }
}
