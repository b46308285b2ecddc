//! Kafka's `ssl.*` settings, which a listener and a client share.

use std::path::PathBuf;

use super::message::quoted;
use super::secret::Secret;
use super::value::list_items;

/// The name of the setting at fault, and the rest of a sentence that starts with it.
pub(super) type Fault = (&'static str, String);
/// Gives the text of a setting, unless it is unset.
pub(super) type Lookup<'a> = &'a mut dyn FnMut(&'static str) -> Option<String>;

/// The settings that choose parts of Java's TLS, each with the choices that ask for no more than spool does.
const JAVA_PARTS: [(&str, &[&str]); 6] = [
    (
        "ssl.engine.factory.class",
        &[
            "org.apache.kafka.common.security.ssl.DefaultSslEngineFactory",
            "org.apache.kafka.common.security.ssl.CommonNameLoggingSslEngineFactory",
        ],
    ),
    ("ssl.provider", &["SunJSSE"]),
    ("ssl.keymanager.algorithm", &["SunX509", "NewSunX509", "PKIX"]),
    ("ssl.trustmanager.algorithm", &["PKIX", "SunPKIX", "SunX509", "X509", "X.509"]),
    (
        "ssl.secure.random.implementation",
        &["SHA1PRNG", "DRBG", "NativePRNG", "NativePRNGBlocking", "NativePRNGNonBlocking"],
    ),
    ("security.providers", &[]),
];

#[derive(Clone, Debug)]
pub enum StoreSource {
    /// In JKS, PKCS12 or PEM.
    File(PathBuf),
    /// In PEM.
    Inline(Secret),
}

#[derive(Clone, Debug)]
pub struct TlsSettings {
    pub keystore: Option<StoreSource>,
    pub truststore: Option<StoreSource>,
    /// None of the three is empty.
    pub keystore_password: Option<Secret>,
    pub key_password: Option<Secret>,
    pub truststore_password: Option<Secret>,
    pub allows_tls12: bool,
    pub allows_tls13: bool,
    /// `ssl.protocol` can rule it out for the connections that this process makes.
    pub dials_tls13: bool,
    /// By their IANA names. Empty for all.
    pub cipher_suites: Vec<String>,
    /// Whether a server's certificate must name the host that was dialled.
    pub checks_host: bool,
    /// Whether a certificate that replaces another may have another subject, and lack one of its alternative names.
    pub allows_dn_changes: bool,
    pub allows_san_changes: bool,
}

/// Refuses a plug-in for Java's TLS, which may check what spool does not. `key` may have a listener's prefix.
pub(super) fn check_java_part(key: &str, value: &str) -> Result<(), String> {
    let (key, value) = (key.to_ascii_lowercase(), value.trim());
    match JAVA_PARTS.iter().find(|(name, _)| key.ends_with(name)) {
        Some((_, usual)) if !value.is_empty() && !usual.iter().any(|one| one.eq_ignore_ascii_case(value)) => {
            Err("cannot be honoured: spool runs no plug-ins, so keys and certificates would not be handled as it \
                 asks; remove the setting to run without"
                .into())
        }
        _ => Ok(()),
    }
}

impl TlsSettings {
    pub(super) fn read(get: Lookup) -> Result<Self, Fault> {
        let host_check = get("ssl.endpoint.identification.algorithm");
        let get: Lookup =
            &mut |name| get(name).map(|text| text.trim().to_owned()).filter(|text| !text.is_empty());
        for (name, _) in JAVA_PARTS {
            check_java_part(name, &get(name).unwrap_or_default()).map_err(|problem| (name, problem))?;
        }
        let (key, chain) = ("ssl.keystore.key", "ssl.keystore.certificate.chain");
        let inline = match (get(key), get(chain)) {
            (Some(key), Some(chain)) => Some(format!("{key}\n{chain}")),
            (None, None) => None,
            (Some(_), None) => return Err((key, format!("needs {chain}"))),
            (None, Some(_)) => return Err((chain, format!("needs {key}"))),
        };
        let keystore = store(get, ["ssl.keystore.type", "ssl.keystore.location"], inline)?;
        let inline = get("ssl.truststore.certificates");
        let truststore = store(get, ["ssl.truststore.type", "ssl.truststore.location"], inline)?;
        let versions = get("ssl.enabled.protocols");
        let allows =
            |name| versions.as_ref().is_none_or(|versions| list_items(versions).any(|one| one == name));
        if !allows("TLSv1.2") && !allows("TLSv1.3") {
            return Err(("ssl.enabled.protocols", "must have TLSv1.2 or TLSv1.3".into()));
        }
        let prefers_tls12 = match get("ssl.protocol") {
            Some(name) if name.eq_ignore_ascii_case("TLSv1.2") => true,
            Some(name) if !["TLSv1.3", "TLS", "SSL"].iter().any(|one| one.eq_ignore_ascii_case(&name)) => {
                let problem = format!("is {}, but must be TLSv1.3 or TLSv1.2", quoted(&name));
                return Err(("ssl.protocol", problem));
            }
            _ => false,
        };
        let checks_host = match host_check.as_deref().map(str::trim) {
            Some(name) if !name.is_empty() && !name.eq_ignore_ascii_case("https") && name != "none" => {
                let problem = format!("is {}, but must be https, or empty", quoted(name));
                return Err(("ssl.endpoint.identification.algorithm", problem));
            }
            name => name.is_none_or(|name| name.eq_ignore_ascii_case("https")),
        };
        Ok(Self {
            keystore,
            truststore,
            keystore_password: get("ssl.keystore.password").map(Secret::new),
            key_password: get("ssl.key.password").map(Secret::new),
            truststore_password: get("ssl.truststore.password").map(Secret::new),
            allows_tls12: allows("TLSv1.2"),
            allows_tls13: allows("TLSv1.3"),
            dials_tls13: allows("TLSv1.3") && !(prefers_tls12 && allows("TLSv1.2")),
            cipher_suites: list_items(&get("ssl.cipher.suites").unwrap_or_default())
                .map(Into::into)
                .collect(),
            checks_host,
            allows_dn_changes: get("ssl.allow.dn.changes").as_deref() != Some("false"),
            allows_san_changes: get("ssl.allow.san.changes").as_deref() != Some("false"),
        })
    }
}

/// A file's own bytes say which of the three types it has, as they do in Java for the first two.
fn store(
    get: Lookup,
    [kind, location]: [&'static str; 2],
    inline: Option<String>,
) -> Result<Option<StoreSource>, Fault> {
    let is_read = |format: &str| ["JKS", "PKCS12", "PEM"].iter().any(|one| one.eq_ignore_ascii_case(format));
    if let Some(format) = get(kind).filter(|format| !is_read(format)) {
        return Err((kind, format!("is {}, but spool reads only JKS, PKCS12 and PEM", quoted(&format))));
    }
    match (get(location), inline) {
        (Some(_), Some(_)) => Err((location, "is set, and so is the same in PEM text; remove one".into())),
        (Some(file), None) => Ok(Some(StoreSource::File(file.into()))),
        (None, inline) => Ok(inline.map(|text| StoreSource::Inline(Secret::new(text)))),
    }
}
