//! An identity provider's public keys (RFC 7517), kept fresh by a thread of their own.
//!
//! A login only ever reads the keys at hand. One that needs others asks for a fetch, and comes back after it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use arc_swap::ArcSwap;
use jsonwebtoken::jwk::{Jwk, KeyOperations, PublicKeyUse};
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey};
use serde::Deserialize;
use serde_json::Value;

use super::http;
use crate::config::{JWKS_URL, Location, TokenValidation};
use crate::io::channel::{Receiver, Sender, bounded};
use crate::io::clock::{Duration, Instant};
use crate::io::thread;
use crate::metrics::SecurityMetrics;

const MAX_KEYS: usize = 256;
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);
/// Between two fetches, however many tokens of unknown keys come. A file is read this often.
const MIN_PAUSE: Duration = Duration::from_secs(1);

pub struct Key {
    pub id: Option<String>,
    pub public: DecodingKey,
    /// The only algorithm that the key is for, if it names one.
    algorithm: Option<String>,
}

pub struct Jwks {
    settings: TokenValidation,
    keys: ArcSwap<Vec<Key>>,
    /// Counts of fetches, successful or not.
    begun: AtomicU64,
    ended: AtomicU64,
    /// Holds one pending request for a fetch.
    refresh_requests: (Sender<()>, Receiver<()>),
}

impl Key {
    pub fn is_for(&self, algorithm: Algorithm) -> bool {
        self.public.family().algorithms().contains(&algorithm)
            && self.algorithm.as_ref().is_none_or(|own| own.parse().ok() == Some(algorithm))
    }

    /// `None` for one that is not for signatures, or of a kind that spool lacks. A shared secret is no public key.
    fn parse(entry: &Value) -> Option<Self> {
        let jwk = Jwk::deserialize(entry).ok()?;
        let public = DecodingKey::from_jwk(&jwk).ok().filter(|key| key.family() != AlgorithmFamily::Hmac)?;
        let verifies = jwk.common.public_key_use.is_none_or(|usage| usage == PublicKeyUse::Signature)
            && jwk.common.key_operations.is_none_or(|all| all.contains(&KeyOperations::Verify));
        let algorithm = entry["alg"].as_str().map(Into::into);
        verifies.then_some(Self { id: jwk.common.key_id, public, algorithm })
    }
}

fn parse(bytes: &[u8]) -> Result<Vec<Key>, String> {
    let set: Value = serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes))
        .map_err(|error| format!("it is not JSON ({error})"))?;
    match set["keys"].as_array() {
        Some(entries) if entries.len() > MAX_KEYS => Err(format!("it has more than {MAX_KEYS} keys")),
        Some(entries) => Ok(entries.iter().filter_map(Key::parse).collect()),
        None if set["jwks_uri"].is_string() => {
            Err("it describes the provider; use the jwks_uri in it".into())
        }
        None => Err("it is no JWKS, which has the form {\"keys\": [...]}".into()),
    }
}

fn fetch(location: &Location) -> Result<Vec<Key>, String> {
    let endpoint = match location {
        Location::File(path) => return parse(&http::read_file(path)?),
        Location::Http(endpoint) => endpoint,
    };
    let reply = http::call(endpoint, ureq::http::Request::builder(), (), FETCH_TIMEOUT);
    match reply.map_err(|error| error.to_string())? {
        reply if reply.status.is_success() => parse(&reply.body),
        reply => Err(format!("it answers {}", reply.status)),
    }
}

impl Jwks {
    /// Blocks until it has keys. The error says what to do.
    pub fn load(settings: &TokenValidation) -> Result<Self, String> {
        let (start, mut pause) = (Instant::now(), settings.backoff.max(Duration::from_millis(10)));
        let may_come = matches!(settings.jwks, Location::Http(_));
        let keys = loop {
            match fetch(&settings.jwks) {
                Err(_) if may_come && start.elapsed().saturating_add(pause) < settings.max_backoff => {}
                outcome => {
                    break outcome.map_err(|why| format!("cannot read the keys at {JWKS_URL}: {why}"))?;
                }
            }
            thread::sleep(pause);
            pause = pause.saturating_mul(2);
        };
        if keys.is_empty() {
            return Err(format!(
                "{JWKS_URL} has no public key for signatures; it needs one of RSA, EC or Ed25519"
            ));
        }
        let (begun, ended) = Default::default();
        Ok(Self {
            settings: settings.clone(),
            keys: ArcSwap::from_pointee(keys),
            begun,
            ended,
            refresh_requests: bounded(1),
        })
    }

    pub fn keys(&self) -> Arc<Vec<Key>> {
        self.keys.load_full()
    }

    /// Returns the number of a fetch that will begin after this call.
    pub fn ask_for_fetch(&self) -> u64 {
        let next = self.begun.load(SeqCst) + 1;
        // If the channel is full, a fetch has been requested already.
        let _ = self.refresh_requests.0.try_send(());
        next
    }

    pub fn has_ended(&self, fetch: u64) -> bool {
        self.ended.load(SeqCst) >= fetch
    }

    /// The work of the thread, which calls `after_fetch` whether or not one has succeeded.
    pub fn refresh_for_ever(&self, listener: &str, metrics: &SecurityMetrics, after_fetch: impl Fn()) -> ! {
        let TokenValidation { jwks: location, refresh, backoff, max_backoff, .. } = &self.settings;
        let interval = if let Location::File(_) = location { MIN_PAUSE } else { *refresh };
        let (mut failure, mut failures) = (None, 0);
        loop {
            if failures == 0 {
                thread::sleep(MIN_PAUSE);
                let _ = self.refresh_requests.1.recv_timeout(interval.saturating_sub(MIN_PAUSE));
            } else {
                let pause = backoff.saturating_mul(2u32.saturating_pow(failures - 1));
                thread::sleep(pause.min(*max_backoff).max(MIN_PAUSE));
                let _ = self.refresh_requests.1.try_recv();
            }
            self.begun.fetch_add(1, SeqCst);
            match fetch(location) {
                Ok(keys) => {
                    self.replace(keys, listener, failure.take().is_some());
                    failures = 0;
                }
                Err(why) => {
                    metrics.failed_key_fetches.add(1);
                    failures = failures.saturating_add(1);
                    if failure.as_ref() != Some(&why) {
                        tracing::error!(
                            target: "spool::repeated",
                            "the listener {listener} keeps its old keys for tokens, since it cannot read {JWKS_URL}: {why}"
                        );
                    }
                    failure = Some(why);
                }
            }
            self.ended.fetch_add(1, SeqCst);
            after_fetch();
        }
    }

    /// A set without keys counts too: that is how a provider withdraws its last.
    fn replace(&self, keys: Vec<Key>, listener: &str, has_recovered: bool) {
        let (old, new) = (self.keys(), Arc::new(keys));
        self.keys.store(new.clone());
        if has_recovered || !old.iter().map(|key| &key.id).eq(new.iter().map(|key| &key.id)) {
            tracing::info!(
                "the listener {listener} has read the keys for tokens again, and has {}",
                new.len()
            );
        }
    }
}
