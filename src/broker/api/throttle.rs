//! Holds a connection to its quotas of bytes and of request time. Without any quota in the cluster that costs a
//! request one comparison, and no clock is read for a client without a `request_percentage`.
//!
//! Request time is what a core spends on the connection and on its tasks, and what workers spend for it. Waiting
//! is free, and so is the work of the cores that own its partitions and groups.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use super::{BrokerHandle, Call, HandlerContext, Pending};
use crate::io::clock::{Duration, Instant};
use crate::protocol::apis::ApiKey;
use crate::protocol::frame::RequestHeader;
use crate::protocol::throttle::raise_throttle_time;
use crate::security::{Allowance, Identity, Meters, QuotaKind, Quotas};

/// The quota meters of the process. They are made at first use.
pub type SharedMeters = Arc<OnceLock<Meters>>;

impl BrokerHandle {
    pub fn meters(&self) -> &Meters {
        self.meters.get_or_init(|| Meters::new(self.shared.settings.quota_windows))
    }
}

/// Charges time to a client's `request_percentage`, on any thread.
#[derive(Clone)]
pub struct TimeMeter {
    meters: SharedMeters,
    allowance: Allowance,
}

impl TimeMeter {
    /// Runs `work`, at the cost of the client that has a meter.
    pub fn measure<T>(meter: Option<&Self>, work: impl FnOnce() -> T) -> T {
        let Some(meter) = meter else { return work() };
        let (start, outcome) = (Instant::now(), work());
        meter.charge(start, Instant::now());
        outcome
    }

    /// Returns for how long the client is to pause.
    fn charge(&self, start: Instant, end: Instant) -> Duration {
        let meters = self.meters.get().expect("an allowance comes from the meters");
        meters.charge_time(self.allowance, end - start, end)
    }
}

/// What applied to a connection's last request, which nearly always applies to its next.
pub struct Allowances {
    quotas: Arc<Quotas>,
    client_id: Bytes,
    pub(super) produce: Option<Allowance>,
    pub(super) fetch: Option<Allowance>,
    request_time: Option<TimeMeter>,
    /// The header of the last request, unless it is exempt from `request_percentage`. Any other request than Produce is
    /// alone in flight.
    timed: Option<RequestHeader>,
    /// Since when the core has been working for the connection without charging it.
    working_since: Option<Instant>,
}

impl Allowances {
    pub(super) fn time_meter(&self) -> Option<&TimeMeter> {
        self.timed.and(self.request_time.as_ref())
    }

    /// The last request is a part of replication, of another broker's transactions, or of a login.
    pub fn exempt(&mut self) {
        (self.timed, self.working_since) = (None, None);
    }

    /// Call it when the shard begins to serve the connection.
    pub fn begin_work(&mut self) {
        if self.time_meter().is_some() {
            self.working_since.get_or_insert_with(Instant::now);
        }
    }

    /// Returns for how long the client is to pause.
    pub fn end_work(&mut self) -> Duration {
        let work = self.working_since.take().zip(self.request_time.as_ref());
        work.map_or(Duration::ZERO, |(start, meter)| meter.charge(start, Instant::now()))
    }

    /// Puts the pause for request time into the reply of a request that is ready. Returns the milliseconds for which
    /// the connection is to pause, for that or for `controller_mutation_rate`.
    pub fn throttle(&mut self, pending: &mut Pending) -> i32 {
        let pause_ms = whole_millis(self.end_work());
        self.begin_work();
        match (pending, self.timed) {
            (Pending::Produce(produce), _) => produce.throttle(pause_ms),
            (Pending::Fetch(fetch), _) => fetch.throttle(pause_ms),
            (Pending::Task(Some(Ok(frame))), Some(header)) => raise_throttle_time(header, frame, pause_ms),
            _ => 0,
        }
    }
}

fn whole_millis(pause: Duration) -> i32 {
    pause.as_millis().try_into().unwrap_or(i32::MAX)
}

impl HandlerContext {
    /// Brings the connection's allowances up to date for a request that starts.
    #[inline]
    pub(super) fn find_allowances(&mut self, call: &mut Call, header: RequestHeader, frame: &[u8]) {
        if call.allowances.is_some() || !self.catalog.load().image.quotas().is_empty() {
            self.renew_allowances(call.allowances, call.identity, header, frame);
        }
    }

    fn renew_allowances(
        &mut self,
        known: &mut Option<Box<Allowances>>,
        identity: &Identity,
        header: RequestHeader,
        frame: &[u8],
    ) {
        let (image, broker) = (&self.catalog.load().image, &self.tasks.broker);
        let (quotas, client_id) = (image.quotas(), RequestHeader::client_id(frame));
        if let Some(mut stale) =
            known.take_if(|known| !Arc::ptr_eq(&known.quotas, quotas) || known.client_id != client_id)
        {
            stale.end_work();
        }
        if quotas.is_empty() {
            return;
        }
        let allowances = known.get_or_insert_with(|| {
            let name = String::from_utf8_lossy(client_id);
            let find = |kind| broker.meters().of_client(quotas, identity.user(), &name, kind);
            Box::new(Allowances {
                quotas: quotas.clone(),
                client_id: Bytes::copy_from_slice(client_id),
                produce: find(QuotaKind::Produce),
                fetch: find(QuotaKind::Fetch),
                request_time: find(QuotaKind::RequestTime)
                    .map(|allowance| TimeMeter { meters: broker.meters.clone(), allowance }),
                timed: None,
                working_since: None,
            })
        });
        let is_exempt = match header.api.key {
            ApiKey::SaslHandshake | ApiKey::SaslAuthenticate => true,
            ApiKey::WriteTxnMarkers => identity.may_act_as_node(image.acls()),
            ApiKey::AddPartitionsToTxn => header.version >= 4 && identity.may_act_as_node(image.acls()),
            _ => false,
        };
        if is_exempt {
            allowances.exempt();
        } else {
            allowances.timed = Some(header);
            allowances.begin_work();
        }
    }

    /// Returns the milliseconds for which the connection is to pause.
    pub(super) fn charge(&self, allowance: Allowance, bytes: usize) -> i32 {
        whole_millis(self.tasks.broker.meters().charge_bytes(allowance, bytes, self.now.instant))
    }

    /// The most that a Fetch reply may have, or `None` for a client that has not waited out its pause, for example
    /// by connecting anew.
    pub(super) fn fetch_room(&self, allowance: Allowance) -> Option<usize> {
        (self.charge(allowance, 0) == 0).then(|| self.tasks.broker.meters().burst_bytes(allowance))
    }
}
