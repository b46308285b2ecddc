//! Kafka's `ssl.*` settings, which a listener and a client share.

use std::path::PathBuf;

use super::message::quoted;
use super::secret::Secret;
use super::value::list_items;

/// The name of the setting at fault, and the rest of a sentence that starts with it.
pub(super) type Fault = (&'static str, String);
/// Gives the text of a setting, unless it is unset.
pub(super) type Lookup<'a> = &'a mut dyn FnMut(&'static str) -> Option<String>;

/// Where PEM blocks are.
#[derive(Clone, Debug)]
pub enum Pem {
    File(PathBuf),
    Inline(Secret),
}

#[derive(Clone, Debug)]
pub struct TlsSettings {
    /// The private key, and the certificate followed by its chain.
    pub keystore: Option<Pem>,
    pub key_password: Option<Secret>,
    pub truststore: Option<Pem>,
    pub allows_tls12: bool,
    pub allows_tls13: bool,
    /// By their IANA names. Empty for all.
    pub cipher_suites: Vec<String>,
    /// Whether a server's certificate must name the host that was dialled.
    pub checks_host: bool,
}

/// What to do about a store in one of Java's formats.
pub fn conversion_advice(is_keystore: bool, file: &str) -> String {
    let (store, only) = if is_keystore { ("keystore", "-nodes") } else { ("truststore", "-nokeys") };
    format!(
        "spool reads only PEM. Convert it with `keytool -importkeystore -srckeystore {file} -destkeystore \
         {store}.p12 -deststoretype PKCS12 && openssl pkcs12 -in {store}.p12 {only} -out {store}.pem`, and set \
         ssl.{store}.type=PEM and ssl.{store}.location={store}.pem"
    )
}

impl TlsSettings {
    pub(super) fn read(get: Lookup) -> Result<Self, Fault> {
        let inline = match (get("ssl.keystore.key"), get("ssl.keystore.certificate.chain")) {
            (Some(key), Some(chain)) => Some(format!("{key}\n{chain}")),
            (None, None) => None,
            (Some(_), None) => {
                return Err(("ssl.keystore.key", "needs ssl.keystore.certificate.chain".into()));
            }
            (None, Some(_)) => {
                return Err(("ssl.keystore.certificate.chain", "needs ssl.keystore.key".into()));
            }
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
        let checks_host = match get("ssl.endpoint.identification.algorithm") {
            Some(name) if !name.is_empty() && !name.eq_ignore_ascii_case("https") && name != "none" => {
                let problem = format!("is {}, but must be https, or empty", quoted(&name));
                return Err(("ssl.endpoint.identification.algorithm", problem));
            }
            name => name.is_none_or(|name| name.eq_ignore_ascii_case("https")),
        };
        Ok(Self {
            keystore,
            key_password: get("ssl.key.password").map(Secret::new),
            truststore,
            allows_tls12: allows("TLSv1.2"),
            allows_tls13: allows("TLSv1.3"),
            cipher_suites: list_items(&get("ssl.cipher.suites").unwrap_or_default())
                .map(Into::into)
                .collect(),
            checks_host,
        })
    }
}

fn store(
    get: Lookup,
    [kind, location]: [&'static str; 2],
    inline: Option<String>,
) -> Result<Option<Pem>, Fault> {
    let (format, file) = (get(kind), get(location).filter(|file| !file.is_empty()));
    match (file, inline) {
        (Some(_), Some(_)) => Err((location, "is set, and so is the same in PEM text; remove one".into())),
        (Some(file), None) => match format
            .filter(|format| !format.is_empty() && !format.eq_ignore_ascii_case("PEM"))
        {
            Some(format) => {
                let advice = conversion_advice(kind.contains("keystore"), &file.escape_debug().to_string());
                Err((kind, format!("is {}, but {advice}", quoted(&format))))
            }
            None => Ok(Some(Pem::File(file.into()))),
        },
        (None, inline) => Ok(inline.map(|text| Pem::Inline(Secret::new(text)))),
    }
}
