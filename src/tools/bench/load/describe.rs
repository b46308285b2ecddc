//! A load in one line, for reports.

use super::{Clients, Codec, Kind, Load, Pace};
use crate::config::choice_name;
use crate::tools::bench::units::{count, latency, plural, size};

impl Load {
    pub fn describe(&self) -> String {
        let parts = match &self.clients {
            Some(clients) => self.describe_clients(clients),
            None if self.kind == Kind::Commits => vec![
                format!("{} with one commit in flight", plural(self.groups(), "group")),
                plural(self.partitions, "partition"),
            ],
            None => self.describe_fixed(),
        };
        let idle = (self.idle_connections > 0).then(|| plural(self.idle_connections, "idle connection"));
        let parts: Vec<String> = parts.into_iter().chain(idle).collect();
        format!("{}: {}", choice_name(self.kind), parts.join(", "))
    }

    fn describe_fixed(&self) -> Vec<String> {
        let mut parts = vec![
            format!("{}, {} in a batch", self.describe_records(), self.fixed.batch_records),
            plural(self.partitions, "partition"),
        ];
        if self.kind == Kind::Consume {
            parts.push(self.describe_backlog());
        } else if self.kind == Kind::Transactions {
            parts.push(format!("{} in each", plural(self.request_records(), "record")));
            parts.push(plural(self.producers(), "producer"));
        } else {
            parts.push(format!(
                "{} with {} in flight",
                plural(self.producers(), "connection"),
                self.in_flight
            ));
            parts.extend([format!("acks={}", choice_name(self.acks)), self.describe_rate()]);
        }
        if self.kind.reads() {
            parts.push(plural(self.fixed.readers, "reader"));
        }
        parts
    }

    fn describe_clients(&self, clients: &Clients) -> Vec<String> {
        let mut parts = vec![self.describe_records()];
        if let Some(keys) = self.keys {
            let skewed = if clients.key_skew > 0.0 { "skewed key" } else { "key" };
            parts.push(plural(keys, skewed));
        }
        let each = if clients.topics > 1 { " on each" } else { "" };
        let producer = if self.is_idempotent() { "idempotent producer" } else { "producer" };
        parts.extend([
            format!("{} of {}", plural(clients.topics, "topic"), plural(self.partitions, "partition")),
            format!("{}{each}", plural(clients.producers, producer)),
            format!("batches of {} or {}", size(clients.batch_bytes), latency(clients.linger_seconds * 1e6)),
            format!("acks={}", choice_name(self.acks)),
            self.describe_rate(),
        ]);
        if self.kind.reads() {
            let (groups, consumers) =
                (plural(clients.groups, "group"), plural(clients.consumers, "consumer"));
            parts.push(format!("{groups} of {consumers}{each}"));
        }
        if self.kind == Kind::Backlog {
            parts.push(format!("{} for {}", self.describe_backlog(), plural(self.paused_groups(), "group")));
        }
        parts
    }

    fn describe_records(&self) -> String {
        let mut records = format!("{} records", size(self.record_bytes));
        if let Some(file) = self.payload_file.as_ref().or(self.payload_data.as_ref()) {
            records += &format!(" from {}", file.display());
        }
        if self.compression != Codec::None {
            records += &format!(" in {}", choice_name(self.compression));
        }
        records
    }

    fn describe_rate(&self) -> String {
        let pace = if self.pace == Pace::Random { " at random" } else { "" };
        self.rate.map_or("flat out".into(), |rate| format!("{} records/s{pace}", count(rate.into())))
    }

    fn describe_backlog(&self) -> String {
        format!("{} backlog of {}", if self.cold { "cold" } else { "cached" }, size(self.backlog_bytes))
    }
}
