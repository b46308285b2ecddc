//! A keystore or a truststore. Its first bytes say which format it has, whatever its type in the settings.

use std::io::Read;

use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::{certificate, jks, pem, pkcs12};
use crate::config::{Secret, StoreSource, TlsSettings};

const MAX_FILE_BYTES: u64 = 8 << 20;

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Store {
    /// For messages.
    name: String,
    bytes: Vec<u8>,
}

pub(super) struct KeyEntry {
    pub key: PrivateKeyDer<'static>,
    /// The key's own and its chain are among these, in any order.
    pub certificates: Vec<CertificateDer<'static>>,
}

/// Why a store does not open.
#[derive(Debug, PartialEq)]
pub(super) enum Fault {
    StorePassword,
    KeyPassword,
    /// The rest of a sentence that starts with the store's name.
    Other(String),
}

impl Fault {
    pub fn other(problem: &str) -> Self {
        Self::Other(problem.into())
    }
}

enum Format {
    Pem,
    Jks,
    Pkcs12,
}

impl Store {
    pub fn read(source: &StoreSource, what: &str) -> Result<Self, String> {
        let path = match source {
            StoreSource::File(path) => path,
            StoreSource::Inline(text) => {
                return Ok(Self { name: format!("the {what} in the settings"), bytes: text.reveal().into() });
            }
        };
        let (name, mut bytes) = (format!("the {what} {}", path.display()), Vec::new());
        let read =
            std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
        if read.map_err(|error| format!("cannot read {name}: {error}"))? as u64 > MAX_FILE_BYTES {
            return Err(format!("{name} is larger than 8 MiB"));
        }
        Ok(Self { name, bytes })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    fn format(&self) -> Result<Format, Fault> {
        let kind = match self.bytes[..] {
            [] => return Err(Fault::other("is empty")),
            [0xfe, 0xed, 0xfe, 0xed, ..] => return Ok(Format::Jks),
            [0xce, 0xce, 0xce, 0xce, ..] => "a JCEKS file",
            [0x30, 0x80, ..] => "PKCS12 in the BER encoding of Bouncy Castle or NSS",
            // A sequence that starts with the version, 3.
            [0x30, 0..=0x7f, 2, 1, 3, ..]
            | [0x30, 0x81, _, 2, 1, 3, ..]
            | [0x30, 0x82, _, _, 2, 1, 3, ..]
            | [0x30, 0x83, _, _, _, 2, 1, 3, ..] => return Ok(Format::Pkcs12),
            [0x30, 0x81..=0x84, ..] if certificate::parse(&self.bytes).is_ok() => "a certificate in DER",
            [0x30, 0x81..=0x84, ..] => "a BCFKS file, or a key in DER",
            _ => return Ok(Format::Pem),
        };
        Err(Fault::Other(format!(
            "is {kind}, but spool reads JKS, PEM, and PKCS12 as keytool and openssl write it"
        )))
    }

    /// There is at least one.
    pub fn keys(&self, settings: &TlsSettings) -> Result<Vec<KeyEntry>, String> {
        let (password, key_password) = (reveal(&settings.keystore_password), reveal(&settings.key_password));
        let store_password = password.unwrap_or_default();
        let keys = self.format().and_then(|format| match format {
            Format::Pem => {
                self.warn_if_set("ssl.keystore.password", password);
                pem::keys(&self.bytes, key_password)
            }
            Format::Jks => jks::keys(&self.bytes, store_password, key_password.unwrap_or(store_password)),
            Format::Pkcs12 => {
                pkcs12::keys(&self.bytes, store_password, key_password.unwrap_or(store_password))
            }
        });
        let name = &self.name;
        match keys {
            Ok(keys) if keys.is_empty() => Err(format!("{name} has no private key; is it a truststore?")),
            Ok(keys) => Ok(keys),
            Err(Fault::KeyPassword) if key_password.is_none() => {
                Err(format!("the key in {name} has a password of its own; set ssl.key.password"))
            }
            Err(fault) => Err(self.describe(fault, "ssl.keystore.password", password)),
        }
    }

    fn warn_if_set(&self, setting: &str, password: Option<&str>) {
        if password.is_some() {
            tracing::warn!("{setting} is ignored for {}: PEM has no such password", self.name);
        }
    }

    fn describe(&self, fault: Fault, setting: &str, password: Option<&str>) -> String {
        let name = &self.name;
        match fault {
            Fault::StorePassword if password.is_none() => format!("{name} has a password; set {setting}"),
            Fault::StorePassword => {
                format!("{setting} does not open {name}: it is wrong, or the file is damaged")
            }
            Fault::KeyPassword => format!("ssl.key.password does not open the key in {name}"),
            Fault::Other(problem) => format!("{name} {problem}"),
        }
    }
}

/// A store whose certificates are trusted.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Truststore {
    store: Store,
    password: Option<Secret>,
    /// What gives the password, for messages.
    setting: &'static str,
}

impl Truststore {
    pub fn read(
        source: &StoreSource,
        password: Option<Secret>,
        setting: &'static str,
    ) -> Result<Self, String> {
        Ok(Self { store: Store::read(source, "truststore")?, password, setting })
    }

    pub fn name(&self) -> &str {
        self.store.name()
    }

    /// What Java would trust: the trusted entries, and the certificate of each key without its chain.
    pub fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, String> {
        let (store, password) = (&self.store, reveal(&self.password));
        let trusted = store.format().and_then(|format| match format {
            Format::Pem => {
                store.warn_if_set(self.setting, password);
                pem::certificates(&store.bytes)
            }
            Format::Jks => jks::trusted(&store.bytes, password),
            Format::Pkcs12 => pkcs12::trusted(&store.bytes, password),
        });
        trusted.map_err(|fault| store.describe(fault, self.setting, password))
    }
}

fn reveal(password: &Option<Secret>) -> Option<&str> {
    password.as_ref().map(Secret::reveal)
}
