//! This process's keys, each with its chain, and which of them it shows to a peer.

use std::sync::Arc;

use rustls::SignatureScheme;
use rustls::client::ResolvesClientCert;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use x509_parser::prelude::X509Certificate;

use super::certificate::{self, Role, named};
use super::store::{KeyEntry, Store};
use crate::config::TlsSettings;

const MAX_CHAIN: usize = 10;

/// Never empty, and no chain is.
#[derive(Debug)]
pub(super) struct OwnKeys(Vec<Arc<CertifiedKey>>);

impl OwnKeys {
    /// An entry that cannot be used is an error only if no other can.
    pub fn open(store: &Store, settings: &TlsSettings, provider: &CryptoProvider) -> Result<Self, String> {
        let (mut keys, mut problems) = (Vec::new(), Vec::new());
        for entry in store.keys(settings)? {
            match certify(entry, provider) {
                Ok(key) => keys.push(Arc::new(key)),
                Err(problem) => problems.push(problem),
            }
        }
        if keys.is_empty() {
            return Err(format!("cannot use {}: {}", store.name(), problems.join("; ")));
        }
        problems
            .iter()
            .for_each(|problem| tracing::warn!("a key in {} is not used: {problem}", store.name()));
        Ok(Self(keys))
    }

    /// In order of preference: meant for this role, valid now, no authority's, and first in the store.
    pub fn for_role(&self, role: Role) -> Self {
        let (mut keys, now) = (self.0.clone(), UnixTime::now());
        keys.sort_by_cached_key(|key| {
            let own = certificate::parse(&key.cert[0]).ok()?;
            let is_unfit = certificate::check_usage(&own, role).is_err();
            Some((is_unfit, certificate::check_dates(&own, now).is_err(), own.is_ca()))
        });
        Self(keys)
    }

    pub fn first(&self) -> &CertificateDer<'static> {
        &self.0[0].cert[0]
    }

    fn that_sign(&self, schemes: &[SignatureScheme]) -> impl Iterator<Item = &Arc<CertifiedKey>> {
        self.0.iter().filter(|own| own.key.choose_scheme(schemes).is_some())
    }
}

/// Finds the key's certificate, and puts the chain in order.
fn certify(entry: KeyEntry, provider: &CryptoProvider) -> Result<CertifiedKey, String> {
    let parsed = entry.certificates.iter().map(|der| certificate::parse(der));
    let mut rest =
        parsed.collect::<Result<Vec<_>, _>>().map_err(|problem| format!("a certificate {problem}"))?;
    let describe = |certificate: &X509Certificate, problem| format!("its {} {problem}", named(certificate));
    let Ok(key) = provider.key_provider.load_private_key(entry.key) else {
        rest.iter()
            .try_for_each(|one| certificate::check_key(one).map_err(|problem| describe(one, problem)))?;
        return Err("its key is damaged, or of a kind that spool lacks".into());
    };
    let public = key.public_key();
    let own = rest.iter().position(|one| Some(one.public_key().raw) == public.as_deref());
    let mut chain = vec![rest.remove(own.ok_or("its key does not belong to any of its certificates")?)];
    while let Some(last) = chain.last().filter(|last| !certificate::is_self_issued(last))
        && let Some(issuer) = rest.iter().position(|one| certificate::names_as_issuer(last, one))
        && chain.len() < MAX_CHAIN
    {
        chain.push(rest.remove(issuer));
    }
    // A peer may trust any of the authorities directly, and then checks no signature on it.
    certificate::check_signature_hash(&chain[0]).map_err(|problem| describe(&chain[0], problem))?;
    let chain = chain.iter().map(|one| one.as_raw().to_vec().into()).collect();
    Ok(CertifiedKey::new(chain, key.clone()))
}

impl ResolvesServerCert for OwnKeys {
    fn resolve(&self, hello: ClientHello) -> Option<Arc<CertifiedKey>> {
        // With none that fits, rustls says what the two ends lack.
        self.that_sign(hello.signature_schemes()).next().or(self.0.first()).cloned()
    }
}

impl ResolvesClientCert for OwnKeys {
    fn resolve(&self, authorities: &[&[u8]], schemes: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        let is_asked_for = |own: &&Arc<CertifiedKey>| {
            let mut chain = own.cert.iter().filter_map(|der| certificate::parse(der).ok());
            chain.any(|one| authorities.contains(&one.issuer().as_raw()))
        };
        // Any other is better than none: the server can then say what is wrong with it.
        self.that_sign(schemes).find(is_asked_for).or(self.that_sign(schemes).next()).cloned()
    }

    fn has_certs(&self) -> bool {
        true
    }
}
