//! Keys and certificates: from a keystore and a truststore to rustls's configurations.
//!
//! [`Stores`] holds the files' bytes, which are cheap to read and compare. Opening them costs a password's hashes.

mod asn1;
mod certificate;
mod jks;
mod own;
mod pem;
mod pkcs12;
mod pss;
mod restated;
mod store;
#[cfg(test)]
mod tests;
mod trust;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::server::NoServerSessionStorage;
use rustls::version::{TLS12, TLS13};
use rustls::{
    AlertDescription, CertificateError, ClientConfig, Error, ServerConfig, SupportedProtocolVersion,
};

use self::certificate::Role;
pub(super) use self::certificate::{check_replacement, date, expiry};
use self::own::OwnKeys;
use self::store::{Store, Truststore};
use self::trust::{ClientVerifier, ServerVerifier, Trust};
use crate::config::{ClientAuth, StoreSource, TlsSettings, java_truststore};
use crate::io::ThisHost;

/// Where Debian, Red Hat, SUSE and Alpine keep the authorities that the system trusts.
const SYSTEM_AUTHORITIES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// What the stores held when they were read.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Stores {
    keys: Option<Store>,
    trust: Option<Truststore>,
}

impl Stores {
    /// A client without a truststore goes by the one in Java's options, or else by the system's authorities.
    pub fn read(settings: &TlsSettings, is_client: bool) -> Result<Self, String> {
        let system = || {
            let named = std::env::var_os("SSL_CERT_FILE").map(PathBuf::from);
            let found =
                named.or(SYSTEM_AUTHORITIES.iter().map(Path::new).find(|path| path.exists()).map(Into::into));
            found
                .map(StoreSource::File)
                .ok_or("this system lists no authorities; set ssl.truststore.location")
        };
        let of_settings = |source| {
            Truststore::read(&source, settings.truststore_password.clone(), "ssl.truststore.password")
        };
        let trust = match &settings.truststore {
            Some(source) => Some(of_settings(source.clone())?),
            None if !is_client => None,
            None => Some(match java_truststore(&ThisHost) {
                Some((path, password)) => Truststore::read(
                    &StoreSource::File(path),
                    password,
                    "-Djavax.net.ssl.trustStorePassword",
                )?,
                None => of_settings(system()?)?,
            }),
        };
        Ok(Self {
            keys: settings.keystore.as_ref().map(|source| Store::read(source, "keystore")).transpose()?,
            trust,
        })
    }

    pub fn open<'a>(&'a self, settings: &'a TlsSettings) -> Result<Keys<'a>, String> {
        let provider = provider(settings)?;
        let own = self.keys.as_ref().map(|store| OwnKeys::open(store, settings, &provider)).transpose()?;
        Ok(Keys { settings, provider, own, truststore: self.trust.as_ref() })
    }

    pub fn client(&self, settings: &TlsSettings) -> Result<Arc<ClientConfig>, String> {
        self.open(settings)?.client()
    }
}

/// The stores, with the keystore opened.
pub(super) struct Keys<'a> {
    settings: &'a TlsSettings,
    provider: Arc<CryptoProvider>,
    own: Option<OwnKeys>,
    truststore: Option<&'a Truststore>,
}

impl Keys<'_> {
    /// The one that a listener shows by preference.
    pub fn server_certificate(&self) -> Option<CertificateDer<'static>> {
        Some(self.own.as_ref()?.for_role(Role::Server).first().clone())
    }

    /// The one that this process shows by preference when it dials.
    pub fn client_certificate(&self) -> Option<CertificateDer<'static>> {
        Some(self.own.as_ref()?.for_role(Role::Client).first().clone())
    }

    fn trust(&self) -> Result<Trust, String> {
        let store = self.truststore.ok_or("there is no truststore")?;
        let certificates = store.certificates()?;
        Trust::new(certificates, self.provider.signature_verification_algorithms)
            .ok_or_else(|| format!("{} has no certificate that can be read", store.name()))
    }

    /// Sessions are never resumed, so each new connection is checked against the current truststore.
    pub fn server(&self, client_auth: ClientAuth) -> Result<Arc<ServerConfig>, String> {
        let own = self.own.as_ref().ok_or("there is no keystore")?;
        let versions = versions(self.settings.allows_tls12, self.settings.allows_tls13);
        let builder = ServerConfig::builder_with_provider(self.provider.clone());
        let builder = builder.with_protocol_versions(&versions).map_err(no_suites)?;
        let builder = if client_auth == ClientAuth::None {
            builder.with_no_client_auth()
        } else {
            let verifier = ClientVerifier::new(self.trust()?, client_auth == ClientAuth::Required);
            builder.with_client_cert_verifier(Arc::new(verifier))
        };
        let mut config = builder.with_cert_resolver(Arc::new(own.for_role(Role::Server)));
        (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
        Ok(Arc::new(config))
    }

    pub fn client(&self) -> Result<Arc<ClientConfig>, String> {
        let verifier = ServerVerifier::new(self.trust()?, self.settings.checks_host);
        let versions = versions(self.settings.allows_tls12, self.settings.dials_tls13);
        let builder = ClientConfig::builder_with_provider(self.provider.clone());
        let builder = builder.with_protocol_versions(&versions).map_err(no_suites)?;
        let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match &self.own {
            Some(own) => builder.with_client_cert_resolver(Arc::new(own.for_role(Role::Client))),
            None => builder.with_no_client_auth(),
        };
        config.resumption = Resumption::disabled();
        Ok(Arc::new(config))
    }
}

fn versions(has_tls12: bool, has_tls13: bool) -> Vec<&'static SupportedProtocolVersion> {
    let all = [(has_tls13, &TLS13), (has_tls12, &TLS12)];
    all.into_iter().filter_map(|(is_allowed, version)| is_allowed.then_some(version)).collect()
}

fn provider(settings: &TlsSettings) -> Result<Arc<CryptoProvider>, String> {
    let (mut provider, wanted) = (rustls::crypto::aws_lc_rs::default_provider(), &settings.cipher_suites);
    let name =
        |suite: &rustls::SupportedCipherSuite| format!("{:?}", suite.suite()).replace("TLS13_", "TLS_");
    let all: Vec<_> = provider.cipher_suites.iter().map(name).collect();
    provider.cipher_suites.retain(|suite| wanted.is_empty() || wanted.contains(&name(suite)));
    if provider.cipher_suites.is_empty() {
        return Err(format!("ssl.cipher.suites has none of {}", all.join(", ")));
    }
    Ok(Arc::new(provider))
}

fn no_suites(_: Error) -> String {
    "ssl.cipher.suites has none for the versions in ssl.enabled.protocols".into()
}

/// What went wrong in a session, and where that is not plain, what to do.
pub(super) fn explain(error: &Error) -> String {
    let advice = match error {
        Error::InvalidMessage(_) => {
            return "the other end does not speak TLS; check security.protocol and the port".into();
        }
        Error::InvalidCertificate(CertificateError::Other(why)) => return why.to_string(),
        Error::InvalidCertificate(CertificateError::UnknownIssuer) => {
            "; no authority in the truststore has signed it"
        }
        Error::NoCertificatesPresented => {
            "; ssl.client.auth requires one, and Java sends none that has a DSA key or an authority outside the truststore"
        }
        Error::AlertReceived(AlertDescription::ProtocolVersion) => {
            "; the two ends share no version of TLS (ssl.enabled.protocols, ssl.protocol)"
        }
        Error::AlertReceived(_) => "; the other end has refused this one's certificate, or its lack of one",
        _ => "",
    };
    format!("{error}{advice}")
}
