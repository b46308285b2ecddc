//! How often clients are refused, and for how long the certificates last.
//! Any thread may count, with an atomic instruction: none of these is on the hot path.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::Exposition;

#[derive(Default)]
pub struct SharedCounter(AtomicU64);

impl SharedCounter {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }
}

#[derive(Default)]
pub struct SecurityMetrics {
    pub refused_connections: SharedCounter,
    pub failed_logins: SharedCounter,
    pub reauthentications: SharedCounter,
    pub expired_sessions: SharedCounter,
    pub failed_key_fetches: SharedCounter,
    pub own_login_is_refused: AtomicBool,
    pub denials: SharedCounter,
    pub throttled_requests: SharedCounter,
    pub throttled_connections: SharedCounter,
    /// In seconds since 1970, or 0.
    pub certificate_expiry: AtomicU64,
}

impl SecurityMetrics {
    pub(super) fn render(&self, out: &mut Exposition) {
        for (name, help, counter) in [
            (
                "spool_connections_refused_total",
                "Connections closed for a limit, or for the quota of their address.",
                &self.refused_connections,
            ),
            (
                "spool_authentication_failures_total",
                "Connections that failed in TLS or SASL.",
                &self.failed_logins,
            ),
            (
                "spool_reauthentications_total",
                "Logins that renewed a connection's session.",
                &self.reauthentications,
            ),
            (
                "spool_sessions_expired_total",
                "Connections closed for a request after their session's end.",
                &self.expired_sessions,
            ),
            (
                "spool_jwks_fetch_failures_total",
                "Failed attempts to read the keys that sign tokens.",
                &self.failed_key_fetches,
            ),
            ("spool_authorization_denials_total", "Operations that ACLs refused.", &self.denials),
            (
                "spool_throttled_requests_total",
                "Requests after which a quota made a client pause.",
                &self.throttled_requests,
            ),
            (
                "spool_throttled_connections_total",
                "Connections after which max.connection.creation.rate made a listener pause.",
                &self.throttled_connections,
            ),
        ] {
            out.single(name, help, counter.0.load(Relaxed));
        }
        out.single(
            "spool_node_login_refused",
            "1 if a stored password keeps this node from logging in to other brokers.",
            u64::from(self.own_login_is_refused.load(Relaxed)),
        );
        out.single(
            "spool_certificate_expiry_time_seconds",
            "When the first of this node's certificates expires, since 1970, or 0.",
            self.certificate_expiry.load(Relaxed),
        );
    }
}
