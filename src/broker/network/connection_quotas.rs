//! Counts open connections against their limits. Only the listeners' threads lock it: a connection gives
//! its place back by dropping its [`ConnectionPermit`].

use std::sync::Arc;

use crate::broker::shard::ConnectionPermit;
use crate::config::Settings;
use crate::io::machine;
use crate::io::net::{IpAddr, ToSocketAddrs};
use crate::io::random::HashMap;

pub struct ConnectionQuotas {
    by_listener: Vec<Arc<()>>,
    by_address: HashMap<IpAddr, Arc<()>>,
    /// The size at which addresses without connections are forgotten.
    prune_at: usize,
    /// `max.connections.per.ip.overrides` as it was when its names were looked up, and their addresses.
    per_host: (Vec<(String, usize)>, HashMap<IpAddr, usize>),
    descriptors: usize,
}

fn open_connections(count: &Arc<()>) -> usize {
    Arc::strong_count(count) - 1
}

impl ConnectionQuotas {
    pub fn new(listeners: usize) -> Self {
        // Segments have half of the descriptors, and some are kept for rings, pipes and checkpoints, so
        // that a flood of connections harms nothing but later connections.
        let descriptors = machine::descriptor_limit() / 8 * 3;
        let (by_listener, by_address) =
            ((0..listeners).map(|_| Arc::default()).collect(), HashMap::default());
        Self { by_listener, by_address, prune_at: 0, per_host: Default::default(), descriptors }
    }

    pub fn permit(
        &mut self,
        listener: usize,
        address: IpAddr,
        settings: &Settings,
    ) -> Result<ConnectionPermit, String> {
        let (limits, open) =
            (&settings.connection_limits, self.by_listener.iter().map(open_connections).sum::<usize>());
        // Clients must not be able to lock followers out.
        let limit = match self.by_listener.len() {
            1 => limits.in_all.min(self.descriptors),
            _ if listener == settings.inter_broker_listener => self.descriptors,
            _ => limits.in_all.min(self.descriptors - self.descriptors / 8),
        };
        if open >= limit {
            return Err(format!("{open} are open; raise max.connections or `ulimit -n`"));
        }
        let of_listener = self.by_listener[listener].clone();
        if open_connections(&of_listener) > limits.per_listener[listener] {
            return Err(format!(
                "the listener {} is at its own max.connections",
                settings.listeners[listener].name
            ));
        }
        if self.per_host.0 != limits.per_host {
            self.per_host = (limits.per_host.clone(), limits.per_host.iter().flat_map(resolve).collect());
        }
        if self.by_address.len() >= self.prune_at {
            self.by_address.retain(|_, count| open_connections(count) > 0);
            self.prune_at = 2 * self.by_address.len() + 64;
        }
        let limit = self.per_host.1.get(&address).copied().unwrap_or(limits.per_address);
        let of_address = self.by_address.entry(address).or_default().clone();
        if open_connections(&of_address) > limit {
            return Err(format!(
                "that address has {limit} open; raise max.connections.per.ip or its overrides"
            ));
        }
        Ok(Some([of_listener, of_address]))
    }
}

fn resolve((host, limit): &(String, usize)) -> impl Iterator<Item = (IpAddr, usize)> {
    let found = (host.as_str(), 0).to_socket_addrs().inspect_err(|error| {
        tracing::warn!("max.connections.per.ip.overrides has {host:?}, which cannot be resolved: {error}");
    });
    found.into_iter().flatten().map(|address| (address.ip().to_canonical(), *limit))
}
