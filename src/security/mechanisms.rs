//! A listener's mechanisms, and which password counts for each user there.
//!
//! A stored user's credentials replace the password in the settings, whichever mechanism they are for.

use std::collections::BTreeMap;

use super::oauth::Validator;
use super::scram::{self, DEFAULT_ITERATIONS};
use super::{Credential, Credentials, ScramHash, Users};
use crate::config::{Login, Mechanism, Offer};

pub struct Mechanisms {
    pub(super) offered: Vec<Offered>,
}

pub(super) struct Offered {
    pub mechanism: Mechanism,
    pub session_ms: i64,
    pub max_frame_bytes: usize,
    pub validator: Option<Validator>,
    /// Those that the settings name.
    users: BTreeMap<String, Credential>,
    admits_stored_users: bool,
    /// The salt of a user who does not exist comes from this, and so is the same each time.
    decoy_key: Vec<u8>,
}

impl Mechanisms {
    /// Blocks until it has the keys for tokens, if it takes any. The error says what to do.
    pub fn new(offers: &[Offer]) -> Result<Self, String> {
        Ok(Self { offered: offers.iter().map(Offered::new).collect::<Result<_, _>>()? })
    }

    pub(super) fn validator(&self) -> Option<&Validator> {
        self.offered.iter().find_map(|offered| offered.validator.as_ref())
    }
}

impl Offered {
    fn new(offer: &Offer) -> Result<Self, String> {
        // PLAIN's never leave the process, whose settings have the passwords anyway.
        let (hash, iterations) =
            scram::hash_of(offer.mechanism).map_or((ScramHash::Sha256, 1), |hash| (hash, DEFAULT_ITERATIONS));
        let users = offer.users.iter().map(|(name, password)| {
            let salt = scram::random_bytes();
            let salted = scram::salted_password(hash, password.reveal(), &salt, iterations);
            (name.clone(), scram::credential(hash, &salted, salt, iterations))
        });
        Ok(Self {
            mechanism: offer.mechanism,
            session_ms: offer.session_ms,
            max_frame_bytes: offer.max_frame_bytes,
            validator: offer.tokens.as_ref().map(Validator::new).transpose()?,
            users: users.collect(),
            admits_stored_users: offer.admits_stored_users,
            decoy_key: scram::random_bytes(),
        })
    }

    fn decoy(&self, hash: ScramHash, user: &str) -> Credential {
        let salt = scram::sign(hash, &self.decoy_key, user.as_bytes())[..self.decoy_key.len()].to_vec();
        scram::credential(hash, &scram::random_bytes(), salt, DEFAULT_ITERATIONS)
    }

    fn stored<'a>(&self, user: &str, stored: &'a Users) -> Option<&'a Credentials> {
        stored
            .get(user)
            .filter(|_| self.admits_stored_users || self.users.contains_key(user))
            .map(|own| &**own)
    }

    /// For a user who has none, it is one that no password fits.
    pub fn scram_credential(&self, hash: ScramHash, user: &str, stored: &Users) -> Credential {
        let own =
            self.stored(user, stored).map_or(self.users.get(user), |credentials| credentials.get(&hash));
        own.cloned().unwrap_or_else(|| self.decoy(hash, user))
    }

    pub fn is_plain_password(&self, user: &str, password: &str, stored: &Users) -> bool {
        if let Some(credentials) = self.stored(user, stored) {
            return is_any_password(password, credentials);
        }
        let hash = ScramHash::Sha256;
        // The decoy makes a refusal take as long as that of a stored user.
        self.users.get(user).is_some_and(|named| scram::is_password(hash, password, named))
            || (!stored.is_empty() && scram::is_password(hash, password, &self.decoy(hash, user)))
    }
}

fn is_any_password(password: &str, credentials: &Credentials) -> bool {
    credentials.iter().any(|(hash, one)| scram::is_password(*hash, password, one))
}

/// Whether `login` succeeds once its user has these stored credentials. It takes milliseconds.
pub fn succeeds_against(login: &Login, credentials: &Credentials) -> bool {
    let password = login.password.reveal();
    match scram::hash_of(login.mechanism) {
        Some(hash) => credentials.get(&hash).is_some_and(|own| scram::is_password(hash, password, own)),
        None => is_any_password(password, credentials),
    }
}
