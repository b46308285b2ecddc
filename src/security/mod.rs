//! TLS, SASL, ACLs and quotas.
//!
//! A connection proves who it is before a shard sees it. From then on it carries an [`Identity`], and each
//! request is checked against the ACLs in the image of that moment.

mod admission;
mod dialer;
mod guard;
mod identity;
mod keys;
mod mechanisms;
mod meters;
mod oauth;
mod principal;
pub mod sasl;
pub mod scram;
mod session;
mod stream;
mod subject;
mod tables;
mod tls;

pub use admission::check_listeners;
pub use dialer::{Dialer, interpret};
pub use guard::{Guard, Security};
pub use identity::{Identity, Rights};
pub use mechanisms::succeeds_against;
pub use meters::{Allowance, Meters};
pub use session::{ReauthQueue, ReauthReply, ReauthRequest, Session};
pub use stream::{Half, Stream};
pub use tables::*;
pub use tls::Tls;

/// The user of a connection that has not said who it is.
const ANONYMOUS: &str = "ANONYMOUS";
