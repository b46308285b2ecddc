//! How many shards there are, where they run, and their start.

use std::fmt;
use std::time::Duration;

use crossbeam::channel::bounded;

use super::{NodeError, logger};
use crate::config::Settings;
use crate::runtime::{host, run_pinned};
use crate::server::{Broker, CoreLoop};

pub struct Layout {
    /// For each shard.
    cpus: Vec<usize>,
    spin: Duration,
}

impl Layout {
    pub fn choose(settings: &Settings) -> Result<Self, NodeError> {
        let allowed =
            host::allowed_cpus().map_err(|error| format!("cannot read the CPU affinity: {error}"))?;
        // This counts the cgroup's quota as well as the affinity mask.
        let usable = std::thread::available_parallelism().map_or(allowed.len(), usize::from);
        let shards = settings.cores.unwrap_or(usable);
        let mut spin = Duration::from_micros(settings.spin_us);
        if shards > usable && !spin.is_zero() {
            tracing::warn!(
                "spool.cores is {shards}, and there are {usable} CPUs; shards share them, and do not poll"
            );
            spin = Duration::ZERO;
        }
        Ok(Self { cpus: allowed.into_iter().cycle().take(shards).collect(), spin })
    }

    pub fn shards(&self) -> usize {
        self.cpus.len()
    }

    /// Returns once every shard runs.
    pub fn start(&self, broker: &Broker) -> Result<(), NodeError> {
        let (report, reports) = bounded(self.shards());
        for (id, &cpu) in broker.shared.mailboxes.shards().zip(&self.cpus) {
            let (broker, report, spin) = (broker.clone(), report.clone(), self.spin);
            super::spawn(&format!("shard-{}", id.0), move || {
                logger::never_block_this_thread();
                let serve = async {
                    let core = CoreLoop::new(id, broker, spin)?;
                    let _ = report.send(Ok(()));
                    core.run().await;
                    Ok(())
                };
                let _ = report.send(run_pinned(cpu, serve).flatten());
            })?;
        }
        reports
            .iter()
            .take(self.shards())
            .try_for_each(|outcome| outcome.map_err(|e| host::explain_ring_failure(&e).into()))
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let cpus: Vec<_> = self.cpus.iter().map(usize::to_string).collect();
        write!(out, "{} (pinned to CPU {})", self.shards(), cpus.join(", "))
    }
}
