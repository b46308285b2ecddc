//! Keys and certificates: from PEM to rustls's configurations, and again whenever a file changes.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, WebPkiServerVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::version::{TLS12, TLS13};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, ServerConfig,
    SignatureScheme, SupportedProtocolVersion,
};

use crate::config::{ClientAuth, Pem, TlsSettings, conversion_advice};

const MAX_FILE_BYTES: u64 = 8 << 20;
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
    trust: Option<Store>,
}

#[derive(Clone, PartialEq, Eq)]
struct Store {
    /// For messages.
    name: String,
    text: String,
}

impl Store {
    fn read(pem: &Pem, is_keystore: bool) -> Result<Self, String> {
        let what = if is_keystore { "keystore" } else { "truststore" };
        let path = match pem {
            Pem::File(path) => path,
            Pem::Inline(text) => {
                return Ok(Self { name: format!("the {what} in the settings"), text: text.reveal().into() });
            }
        };
        let (name, mut bytes) = (format!("the {what} {}", path.display()), Vec::new());
        let read =
            std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes));
        read.map_err(|error| format!("cannot read {name}: {error}"))?;
        let format = match bytes[..] {
            [0xfe, 0xed, 0xfe, 0xed, ..] | [0xce, 0xce, 0xce, 0xce, ..] => "a JKS file",
            [0x30, 0x80..=0x84, ..] => "PKCS12 or DER",
            _ => return Ok(Self { name, text: String::from_utf8_lossy(&bytes).into_owned() }),
        };
        Err(format!("{name} is {format}, but {}", conversion_advice(is_keystore, &path.to_string_lossy())))
    }

    /// Each block's label and contents. A value in a properties file has lost its line breaks, which PEM
    /// libraries insist on.
    fn blocks(&self) -> Result<Vec<(&str, Vec<u8>)>, String> {
        let block = |rest| {
            let (label, rest) = str::split_once(rest, "-----")?;
            let (body, _) = rest.split_once("-----END")?;
            Some((label, STANDARD.decode(body.split_whitespace().collect::<String>()).ok()?))
        };
        let advice = if self.text.contains("Proc-Type") {
            "an encrypted key must be PKCS #8, which `openssl pkcs8 -topk8` makes"
        } else {
            "it may be cut short"
        };
        let blocks: Option<_> = self.text.split("-----BEGIN ").skip(1).map(block).collect();
        blocks.ok_or_else(|| format!("{} has a PEM block that cannot be read; {advice}", self.name))
    }

    fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, String> {
        let blocks = self.blocks()?.into_iter().filter(|(label, _)| *label == "CERTIFICATE");
        let certificates = Some(blocks.map(|(_, der)| der.into()).collect::<Vec<_>>());
        let missing = || format!("{} has no certificate (-----BEGIN CERTIFICATE-----)", self.name);
        certificates.filter(|all| !all.is_empty()).ok_or_else(missing)
    }

    fn key(&self, settings: &TlsSettings) -> Result<PrivateKeyDer<'static>, String> {
        let name = &self.name;
        let block = self.blocks()?.into_iter().find(|(label, _)| label.ends_with("PRIVATE KEY"));
        let missing = || format!("{name} has no private key; put the key and its certificate in one file");
        Ok(match block.ok_or_else(missing)? {
            ("RSA PRIVATE KEY", der) => PrivateKeyDer::Pkcs1(der.into()),
            ("EC PRIVATE KEY", der) => PrivateKeyDer::Sec1(der.into()),
            ("ENCRYPTED PRIVATE KEY", der) => {
                let unset = || format!("the key in {name} is encrypted; set ssl.key.password");
                let password = settings.key_password.as_ref().ok_or_else(unset)?;
                let sealed = pkcs8::EncryptedPrivateKeyInfoRef::try_from(&der[..]).map_err(|_| {
                    format!("the key in {name} has an old kind of encryption; renew that with `openssl pkcs8 -topk8 -v2 aes256`")
                })?;
                let key = sealed.decrypt(password.reveal());
                let key = key.map_err(|_| format!("ssl.key.password does not open the key in {name}"))?;
                PrivateKeyDer::Pkcs8(key.as_bytes().to_vec().into())
            }
            (_, der) => PrivateKeyDer::Pkcs8(der.into()),
        })
    }

    fn roots(&self) -> Result<Arc<RootCertStore>, String> {
        let mut roots = RootCertStore::empty();
        match roots.add_parsable_certificates(self.certificates()?) {
            (0, _) => Err(format!("{} has no certificate that can be read", self.name)),
            _ => Ok(Arc::new(roots)),
        }
    }

    fn unusable(&self, error: &Error) -> String {
        match error {
            Error::InconsistentKeys(_) => {
                format!("the key in {} is not that of its first certificate", self.name)
            }
            _ => format!("cannot use {}: {}", self.name, explain(error)),
        }
    }
}

impl Stores {
    /// A client without a truststore goes by the system's authorities.
    pub fn read(settings: &TlsSettings, is_client: bool) -> Result<Self, String> {
        let system = || {
            let named = std::env::var_os("SSL_CERT_FILE").map(PathBuf::from);
            let found =
                named.or(SYSTEM_AUTHORITIES.iter().map(Path::new).find(|path| path.exists()).map(Into::into));
            found.map(Pem::File).ok_or("this system lists no authorities; set ssl.truststore.location")
        };
        let trust = match &settings.truststore {
            None if is_client => Some(system()?),
            given => given.clone(),
        };
        Ok(Self {
            keys: settings.keystore.as_ref().map(|pem| Store::read(pem, true)).transpose()?,
            trust: trust.map(|pem| Store::read(&pem, false)).transpose()?,
        })
    }

    pub fn own_certificate(&self) -> Option<CertificateDer<'static>> {
        self.keys.as_ref()?.certificates().ok()?.into_iter().next()
    }

    /// Sessions are never resumed, so each connection is judged by the truststore of its time.
    pub fn server(
        &self,
        settings: &TlsSettings,
        client_auth: ClientAuth,
    ) -> Result<Arc<ServerConfig>, String> {
        let (provider, keys) = (provider(settings)?, self.keys.as_ref().ok_or("there is no keystore")?);
        let verifier = match self.trust.as_ref().filter(|_| client_auth != ClientAuth::None) {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(trust) => {
                let builder = WebPkiClientVerifier::builder_with_provider(trust.roots()?, provider.clone());
                let is_optional = client_auth == ClientAuth::Requested;
                if is_optional { builder.allow_unauthenticated() } else { builder }
                    .build()
                    .map_err(|error| error.to_string())?
            }
        };
        let builder =
            ServerConfig::builder_with_provider(provider).with_protocol_versions(&versions(settings));
        let builder = builder.map_err(no_suites)?.with_client_cert_verifier(verifier);
        let config = builder.with_single_cert(keys.certificates()?, keys.key(settings)?);
        let mut config = config.map_err(|error| keys.unusable(&error))?;
        (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
        Ok(Arc::new(config))
    }

    pub fn client(&self, settings: &TlsSettings) -> Result<Arc<ClientConfig>, String> {
        let (provider, trust) = (provider(settings)?, self.trust.as_ref().ok_or("there is no truststore")?);
        let strict = WebPkiServerVerifier::builder_with_provider(trust.roots()?, provider.clone()).build();
        let strict = strict.map_err(|error| error.to_string())?;
        let builder =
            ClientConfig::builder_with_provider(provider).with_protocol_versions(&versions(settings));
        let builder = match builder.map_err(no_suites)? {
            builder if settings.checks_host => builder.with_webpki_verifier(strict),
            builder => builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyHost(strict))),
        };
        let mut config = match &self.keys {
            Some(keys) => builder
                .with_client_auth_cert(keys.certificates()?, keys.key(settings)?)
                .map_err(|error| keys.unusable(&error))?,
            None => builder.with_no_client_auth(),
        };
        config.resumption = Resumption::disabled();
        Ok(Arc::new(config))
    }
}

fn versions(settings: &TlsSettings) -> Vec<&'static SupportedProtocolVersion> {
    let all = [(settings.allows_tls13, &TLS13), (settings.allows_tls12, &TLS12)];
    all.into_iter().filter_map(|(is_allowed, version)| is_allowed.then_some(version)).collect()
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, as docs/security.md says")]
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

/// What went wrong, and where that is not plain, what to do.
pub(super) fn explain(error: &Error) -> String {
    let advice = match error {
        Error::InvalidMessage(_) => {
            return "the other end does not speak TLS; check security.protocol and the port".into();
        }
        Error::NoCertificatesPresented => "; ssl.client.auth requires one",
        Error::InvalidCertificate(CertificateError::UnknownIssuer) => {
            "; no authority in the truststore has signed it"
        }
        Error::InvalidCertificate(
            CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
        ) => {
            "; the host must be among its subject alternative names, unless ssl.endpoint.identification.algorithm is empty"
        }
        Error::InvalidCertificate(other) if format!("{other:?}").contains("UnsupportedCertVersion") => {
            "; it must be X.509 version 3, which `openssl x509 -req` makes when it is given -extfile"
        }
        Error::InvalidCertificate(other) if format!("{other:?}").contains("CaUsedAsEndEntity") => {
            "; it is an authority's (CA:TRUE), so sign another one with it"
        }
        Error::AlertReceived(_) => "; the other end has refused this one's certificate, or its lack of one",
        _ => "",
    };
    format!("{error}{advice}")
}

/// Checks all but the name.
#[derive(Debug)]
struct AnyHost(Arc<WebPkiServerVerifier>);

impl ServerCertVerifier for AnyHost {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        use CertificateError::{NotValidForName, NotValidForNameContext};
        // The name is what it checks last.
        match self.0.verify_server_cert(certificate, chain, name, ocsp, now) {
            Err(Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. })) => {
                Ok(ServerCertVerified::assertion())
            }
            outcome => outcome,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls12_signature(message, certificate, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls13_signature(message, certificate, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
