//! Finds the listeners with SASL that nobody could log in to.

use super::{Users, scram};
use crate::config::{Offer, Protection, SecuritySettings};

/// An error if no listener admits anybody. If another one does, users can still be stored through it, as is usual
/// in a new cluster; then each closed listener gets a message.
pub fn check_listeners(settings: &SecuritySettings, stored: &Users) -> Result<Vec<String>, String> {
    let is_closed = |listener: &&Protection| {
        !listener.offers.is_empty() && !listener.offers.iter().any(|offer| admits_anybody(offer, stored))
    };
    let messages: Vec<_> = settings.listeners.iter().filter(is_closed).map(message).collect();
    if !messages.is_empty() && messages.len() == settings.listeners.len() {
        return Err(messages.join("; "));
    }
    Ok(messages.into_iter().map(|message| message + ", or store one with `spool users create`").collect())
}

fn admits_anybody(offer: &Offer, stored: &Users) -> bool {
    let Some(hash) = scram::hash_of(offer.mechanism) else {
        return offer.tokens.is_some() || !stored.is_empty() || !offer.users.is_empty();
    };
    // A stored user has no password from the settings, even if it has none for this mechanism.
    stored.values().any(|credentials| credentials.contains_key(&hash))
        || offer.users.keys().any(|user| !stored.contains_key(user.as_str()))
}

fn message(Protection { name, offers, .. }: &Protection) -> String {
    let mechanisms: Vec<_> = offers.iter().map(|offer| offer.mechanism.name()).collect();
    format!(
        "nobody can log in to the listener {name}, since neither the settings nor the cluster have a user for {}; \
         name one as user_NAME=\"password\" in listener.name.{}.{}.sasl.jaas.config or in a JAAS file",
        mechanisms.join(" or "),
        name.to_ascii_lowercase(),
        mechanisms[0].to_ascii_lowercase()
    )
}
