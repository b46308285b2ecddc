//! The broker that the host is judged for: a running one, or the one that this command's caller would start.

use std::collections::BTreeMap;

use super::host::{Host, cpu_list};
use crate::config::Settings;
use crate::tools::console::{Result, fail};

pub struct Broker<'a> {
    pub settings: &'a Settings,
    pub is_running: bool,
    /// Its folder in /proc.
    process: String,
    pub shards: u64,
    /// Those that shards run on, in order.
    pub cpus: Vec<usize>,
}

impl<'a> Broker<'a> {
    pub fn find(host: &Host, pid: Option<u32>, settings: &'a Settings) -> Result<Self> {
        let process = pid.map_or("/proc/self".to_owned(), |pid| format!("/proc/{pid}"));
        let allowed = |task: &str| cpu_list(&host.field(format!("{task}/status"), "Cpus_allowed_list:")?);
        let (shards, mut cpus) = if let Some(pid) = pid {
            let tasks =
                host.list(format!("{process}/task")).into_iter().map(|id| format!("{process}/task/{id}"));
            // Keyed by name, so that a shard counts once: its io_uring workers have its name too.
            let shard = |task: String| {
                Some((host.field(format!("{task}/status"), "Name:\tshard-")?, allowed(&task)?))
            };
            let masks = Vec::from_iter(tasks.filter_map(shard).collect::<BTreeMap<_, _>>().into_values());
            if masks.is_empty() {
                fail!(
                    "process {pid} is no running broker; give the id of a `spool serve` that is ready, or leave out --pid"
                );
            }
            (masks.len(), masks.concat())
        } else {
            let cpus = allowed(&process).or_else(|| host.cpus("/sys/devices/system/cpu/online"));
            let mut cpus = cpus.unwrap_or(vec![0]);
            let usable = std::thread::available_parallelism().ok().filter(|_| host.is_own());
            let usable = usable.map_or(cpus.len(), usize::from);
            let shards = settings.cores.unwrap_or(usable);
            if settings.pins(usable < cpus.len()) {
                cpus.truncate(shards);
            }
            (shards, cpus)
        };
        cpus.sort_unstable();
        cpus.dedup();
        Ok(Self { settings, is_running: pid.is_some(), process, shards: shards as u64, cpus })
    }

    /// A hard limit, which a broker raises its soft one to. `u64::MAX` if it is unlimited.
    pub fn limit(&self, host: &Host, label: &str) -> Option<u64> {
        match host.field(format!("{}/limits", self.process), label)?.split_whitespace().nth(1)? {
            "unlimited" => Some(u64::MAX),
            number => number.parse().ok(),
        }
    }

    /// Whose limits [`Self::limit`] reads, in words.
    pub fn owner(&self) -> &'static str {
        if self.is_running { "the broker" } else { "this shell" }
    }
}
