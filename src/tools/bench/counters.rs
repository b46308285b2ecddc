//! Reads a spool broker's counters, which show the path that carried each byte.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::time::Duration;

use super::result::Counters;
use super::{Context, Result, fail};
use crate::client;

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_PAGE_BYTES: u64 = 64 << 20;

impl Counters {
    pub fn scrape(address: &str) -> Result<Self> {
        let mut stream = client::connect(address, TIMEOUT)?;
        let request = format!("GET /metrics HTTP/1.0\r\nHost: {address}\r\nConnection: close\r\n\r\n");
        let mut page = String::new();
        stream
            .set_read_timeout(Some(TIMEOUT))
            .and_then(|()| stream.write_all(request.as_bytes()))
            .and_then(|()| stream.take(MAX_PAGE_BYTES).read_to_string(&mut page))
            .context(|| format!("cannot read the metrics at {address}"))?;
        if !page.contains("spool_fetch_bytes_total") {
            fail!("{address} does not serve spool's metrics; give the broker's spool.metrics.listener");
        }
        Ok(Self::parse(&page))
    }

    fn parse(page: &str) -> Self {
        let mut counters = Self::default();
        for (series, value) in page.lines().filter_map(|line| line.rsplit_once(' ')) {
            let Ok(value) = value.parse::<f64>() else { continue };
            let (name, labels) = series.split_once('{').unwrap_or((series, ""));
            let path =
                labels.split(',').find_map(|label| label.trim().strip_prefix("path=\"")?.split('"').next());
            let total = match (name, path) {
                ("spool_fetch_bytes_total", Some(path)) => {
                    counters.fetch_bytes.entry(path.into()).or_default()
                }
                ("spool_append_bytes_total", Some(path)) => {
                    counters.append_bytes.entry(path.into()).or_default()
                }
                ("spool_fetch_cold_bytes_total", _) => &mut counters.fetch_cold_bytes,
                ("spool_append_writes_total", _) => &mut counters.append_writes,
                _ => continue,
            };
            *total += value as u64;
        }
        counters
    }

    /// What was counted after `earlier`, without the paths that carried nothing.
    pub fn since(&self, earlier: &Self) -> Self {
        let subtract = |now: &BTreeMap<String, u64>, then: &BTreeMap<String, u64>| {
            let earlier = |path| then.get(path).copied().unwrap_or(0);
            let changes = now.iter().map(|(path, bytes)| (path.clone(), bytes.saturating_sub(earlier(path))));
            changes.filter(|(_, bytes)| *bytes > 0).collect()
        };
        Self {
            fetch_bytes: subtract(&self.fetch_bytes, &earlier.fetch_bytes),
            fetch_cold_bytes: self.fetch_cold_bytes.saturating_sub(earlier.fetch_cold_bytes),
            append_bytes: subtract(&self.append_bytes, &earlier.append_bytes),
            append_writes: self.append_writes.saturating_sub(earlier.append_writes),
        }
    }
}

/// For example `sendfile 98%, memory 2%`.
pub fn shares(bytes_by_path: &BTreeMap<String, u64>) -> String {
    let total: u64 = bytes_by_path.values().sum();
    let mut paths: Vec<_> = bytes_by_path.iter().collect();
    paths.sort_by_key(|(_, bytes)| std::cmp::Reverse(**bytes));
    let share = |(path, bytes): (&String, &u64)| match *bytes as f64 * 100.0 / total.max(1) as f64 {
        ..0.5 => format!("{path} <1%"),
        percent => format!("{path} {percent:.0}%"),
    };
    paths.into_iter().map(share).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_are_summed_and_earlier_counts_are_taken_off() {
        let earlier = Counters::parse("spool_fetch_bytes_total{shard=\"0\",path=\"copy\"} 7\n");
        let now = Counters::parse(
            "# HELP spool_fetch_bytes_total Bytes by path 1\n\
             spool_fetch_bytes_total{shard=\"0\",path=\"copy\"} 7\n\
             spool_fetch_bytes_total{shard=\"0\",path=\"mmap\"} 10\n\
             spool_fetch_bytes_total{path=\"mmap\",shard=\"1\"} 20\n\
             spool_fetch_bytes_total{shard=\"1\",path=\"memory\"} 10\n\
             spool_fetch_cold_bytes_total{shard=\"1\"} 5\n",
        );
        let change = now.since(&earlier);
        assert_eq!(shares(&change.fetch_bytes), "mmap 75%, memory 25%");
        assert_eq!(change.fetch_cold_bytes, 5);
    }
}
