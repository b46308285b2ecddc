//! How many shards there are, where they run, and their start.

use std::fmt;
use std::time::Duration;

use super::{NodeError, logger};
use crate::broker::api::BrokerHandle;
use crate::broker::network::EventLoop;
use crate::config::Settings;
use crate::io::channel::bounded;
use crate::io::{machine, run_on, thread};

pub struct Layout {
    /// For each shard. `None` if it is not pinned.
    cpus: Vec<Option<usize>>,
    spin: Duration,
}

impl Layout {
    pub fn choose(settings: &Settings) -> Result<Self, NodeError> {
        let allowed =
            machine::allowed_cpus().map_err(|error| format!("cannot read the CPU affinity: {error}"))?;
        // This counts the cgroup's quota as well as the affinity mask.
        let usable = thread::available_parallelism().map_or(allowed.len(), usize::from);
        let shards = settings.cores.unwrap_or(usable);
        let mut spin = Duration::from_micros(settings.spin_us);
        if shards > usable && !spin.is_zero() {
            tracing::warn!(
                "spool.cores is {shards}, and there are {usable} CPUs; shards share them, and do not poll"
            );
            spin = Duration::ZERO;
        }
        // Under a quota the CPUs are shared, and every process that pinned would choose the same first few.
        // And polling would use the quota up, whereupon the kernel stops every thread for a while.
        let has_quota = usable < allowed.len();
        if has_quota {
            tracing::info!("a cgroup quota allows {usable} of the {} CPUs", allowed.len());
            spin = if settings.is_spin_set { spin } else { Duration::ZERO };
        }
        let pins = settings.pins(has_quota);
        Ok(Self {
            cpus: allowed.into_iter().cycle().take(shards).map(|cpu| pins.then_some(cpu)).collect(),
            spin,
        })
    }

    pub fn shards(&self) -> usize {
        self.cpus.len()
    }

    /// Returns once every shard runs. They start one by one, since each locks some memory for a moment.
    pub fn start(&self, broker: &BrokerHandle) -> Result<(), NodeError> {
        let (report, reports) = bounded(1);
        for (id, &cpu) in broker.shared.mailboxes.shards().zip(&self.cpus) {
            let (broker, report, spin) = (broker.clone(), report.clone(), self.spin);
            super::spawn(&format!("shard-{}", id.0), move || {
                logger::never_block_this_thread();
                let backend = broker.shared.backend.clone();
                let serve = async |tasks| {
                    let core = EventLoop::new(id, broker, spin, tasks)?;
                    let _ = report.send(Ok(()));
                    core.run().await;
                    Ok(())
                };
                let _ = report.send(run_on(cpu, &backend, serve).flatten());
            })?;
            reports.recv()?.map_err(|error| {
                format!("cannot start shard {}: {error}; raise `ulimit -n` or lower spool.cores", id.0)
            })?;
        }
        Ok(())
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let cpus: Vec<_> = self.cpus.iter().flatten().map(usize::to_string).collect();
        let place =
            if cpus.is_empty() { "not pinned".into() } else { format!("pinned to CPU {}", cpus.join(", ")) };
        write!(out, "{} ({place}{})", self.shards(), if self.spin.is_zero() { ", not polling" } else { "" })
    }
}
