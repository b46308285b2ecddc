//! How fast connections are accepted (KIP-612).
//!
//! Beyond the rate of the broker or of a listener, that listener accepts nothing for a while, and clients wait in
//! its backlog. A connection beyond the quota of its address is closed, after a delay that slows its client's retries.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use crate::broker::api::BrokerHandle;
use crate::io::clock::{Duration, Instant};
use crate::io::machine;
use crate::io::net::{IpAddr, TcpStream};
use crate::io::random::HashMap;
use crate::security::{Party, QuotaKind, Quotas};

/// The most connections of one listener that wait to be closed. Beyond it, the one that is due first is closed early.
const MAX_REFUSED: usize = 1024;

/// What the rates say of a new connection.
pub enum Pace {
    /// It is accepted, and the listener then pauses for this long.
    Accept(Duration),
    /// It is closed after this long.
    Refuse(Duration),
}

/// The rates of all listeners. Their threads share it under a lock.
#[derive(Default)]
pub struct ConnectionRates {
    /// The quotas that the next two fields were read from.
    quotas: Arc<Quotas>,
    by_address: HashMap<IpAddr, f64>,
    by_default: Option<f64>,
}

impl ConnectionRates {
    pub fn charge(&mut self, listener: usize, address: IpAddr, broker: &BrokerHandle) -> Pace {
        let (catalog, now) = (broker.catalog.load(), Instant::now());
        if !Arc::ptr_eq(&self.quotas, catalog.image.quotas()) {
            *self = Self::read(catalog.image.quotas());
        }
        if let Some(rate) = self.by_address.get(&address).copied().or(self.by_default)
            && let Err(delay) = broker.meters().try_charge(broker.meters().allowance(address, rate), now)
        {
            return Pace::Refuse(delay);
        }
        let (settings, limits) = (&catalog.settings, &catalog.settings.connection_limits);
        // Clients must not be able to keep followers waiting.
        let is_exempt = settings.listeners.len() > 1 && listener == settings.inter_broker_listener;
        let rates = [
            (None, limits.rate.filter(|_| !is_exempt)),
            (Some(listener), limits.rate_per_listener[listener]),
        ];
        let pauses = rates.into_iter().filter_map(|(owner, rate)| {
            let per_second = f64::from(rate?);
            let allowance = broker.meters().allowance(("listener", owner), per_second);
            Some(broker.meters().charge_briefly(allowance, 1.0, now))
        });
        Pace::Accept(pauses.max().unwrap_or_default())
    }

    fn read(quotas: &Arc<Quotas>) -> Self {
        let mut rates = Self { quotas: quotas.clone(), ..Self::default() };
        for (entity, quota) in quotas.iter() {
            let Some(rate) = quota.get(&QuotaKind::Connections).map(|rate| rate.0) else { continue };
            match &entity.ip {
                Party::Named(name) => {
                    let Ok(address) = name.parse::<IpAddr>() else { continue };
                    // An address has several spellings, and the lowest of their quotas holds.
                    let lowest = rates.by_address.entry(address.to_canonical()).or_insert(rate);
                    *lowest = lowest.min(rate);
                }
                _ => rates.by_default = Some(rate),
            }
        }
        rates
    }
}

/// What one listener's thread waits for because of the rates.
#[derive(Default)]
pub struct Delays {
    accepts_at: Option<Instant>,
    refused: BTreeMap<(Instant, RawFd), TcpStream>,
}

impl Delays {
    pub fn is_paused(&self) -> bool {
        self.accepts_at.is_some()
    }

    pub fn pause(&mut self, time: Duration) {
        self.accepts_at = Some(Instant::now() + time);
    }

    pub fn close_later(&mut self, socket: TcpStream, delay: Duration) {
        self.refused.insert((Instant::now() + delay, socket.as_raw_fd()), socket);
        if self.refused.len() > MAX_REFUSED.min(machine::descriptor_limit() / 64) {
            self.refused.pop_first();
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.refused.keys().next().map(|(at, _)| *at).into_iter().chain(self.accepts_at).min()
    }

    pub fn expire(&mut self, now: Instant) {
        self.accepts_at.take_if(|at| *at <= now);
        while let Some(due) = self.refused.first_entry().filter(|first| first.key().0 <= now) {
            due.remove();
        }
    }
}
