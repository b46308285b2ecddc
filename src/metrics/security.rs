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

/// Declares each counter once: its field, its name and its help.
macro_rules! security_metrics {
    ($($field:ident => $name:literal, $help:literal;)*) => {
        #[derive(Default)]
        pub struct SecurityMetrics {
            $(#[doc = $help] pub $field: SharedCounter,)*
            pub own_login_is_refused: AtomicBool,
            /// In seconds since 1970, or 0.
            pub certificate_expiry: AtomicU64,
        }

        fn render_counters(metrics: &SecurityMetrics, out: &mut Exposition) {
            $(out.single($name, $help, metrics.$field.0.load(Relaxed));)*
        }
    };
}

security_metrics! {
    refused_connections => "spool_connections_refused_total",
        "Connections closed for a limit, or for the quota of their address.";
    failed_logins => "spool_authentication_failures_total", "Connections that failed in TLS or SASL.";
    reauthentications => "spool_reauthentications_total", "Logins that renewed a connection's session.";
    expired_sessions => "spool_sessions_expired_total", "Connections closed for a request after their session's end.";
    failed_key_fetches => "spool_jwks_fetch_failures_total", "Failed attempts to read the keys that sign tokens.";
    denials => "spool_authorization_denials_total", "Operations that ACLs refused.";
    throttled_requests => "spool_throttled_requests_total", "Requests after which a quota made a client pause.";
    throttled_connections => "spool_throttled_connections_total",
        "Connections after which max.connection.creation.rate made a listener pause.";
}

impl SecurityMetrics {
    pub(super) fn render(&self, out: &mut Exposition) {
        render_counters(self, out);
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
