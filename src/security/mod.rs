//! TLS, SASL, ACLs and quotas.
//!
//! A connection proves who it is before a shard sees it. From then on it carries an [`Identity`], and each
//! request is checked against the ACLs in the image of that moment.

mod admission;
mod dialer;
mod guard;
mod identity;
mod keys;
mod meters;
mod principal;
pub mod sasl;
pub mod scram;
mod stream;
mod subject;
mod tls;

pub use admission::check_listeners;
pub use dialer::{Dialer, interpret};
pub use guard::{Guard, Security};
pub use identity::{Identity, Rights};
pub use meters::{Allowance, Meters};
pub use stream::{Half, Stream};
pub use tls::Tls;

/// The user of a connection that has not said who it is.
const ANONYMOUS: &str = "ANONYMOUS";
