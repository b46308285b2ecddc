//! Holds a connection to its quotas. Without any in the cluster it costs a request one comparison.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use super::Resources;
use crate::metadata::{Direction, Quotas};
use crate::protocol::frame::RequestHeader;
use crate::security::{Allowance, Identity, Meters};

/// Those of the process, which are made when the first is needed.
pub type SharedMeters = Arc<OnceLock<Meters>>;

/// What applied to a connection's last request, which nearly always applies to its next.
pub struct Allowances {
    quotas: Arc<Quotas>,
    client_id: Bytes,
    by_direction: [Option<Allowance>; 2],
}

impl Resources {
    fn meters(&self) -> &Meters {
        self.context.broker.meters.get_or_init(|| Meters::new(self.settings.quota_burst_seconds))
    }

    #[inline]
    pub(super) fn allowance(
        &mut self,
        known: &mut Option<Box<Allowances>>,
        identity: &Identity,
        frame: &[u8],
        direction: Direction,
    ) -> Option<Allowance> {
        let quotas = self.catalog.load().image.quotas();
        if quotas.is_empty() {
            return None;
        }
        let client_id = RequestHeader::client_id(frame);
        if !known
            .as_ref()
            .is_some_and(|known| Arc::ptr_eq(&known.quotas, quotas) && known.client_id == client_id)
        {
            let (quotas, name) = (quotas.clone(), String::from_utf8_lossy(client_id));
            let by_direction =
                Direction::ALL.map(|one| self.meters().allowance(&quotas, identity.user(), &name, one));
            *known = Some(Box::new(Allowances {
                quotas,
                client_id: Bytes::copy_from_slice(client_id),
                by_direction,
            }));
        }
        known.as_ref()?.by_direction[direction as usize]
    }

    /// Returns the milliseconds for which the connection is to pause.
    pub(super) fn charge(&self, allowance: Allowance, bytes: usize) -> i32 {
        let pause_ms = self.meters().charge(allowance, bytes, self.now.instant);
        if pause_ms > 0 && bytes > 0 {
            self.context.broker.shared.metrics.security.throttled_requests.add(1);
        }
        pause_ms
    }

    /// The most that a Fetch reply may have, or `None` for a client that has not sat out its pause, as
    /// by connecting anew.
    pub(super) fn fetch_room(&self, allowance: Allowance) -> Option<usize> {
        (self.charge(allowance, 0) == 0).then(|| self.meters().burst_bytes(allowance))
    }
}
