//! Stores in PEM. Text around the blocks is passed over.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::pkcs12;
use super::store::{Fault, KeyEntry};

/// Each block's label and contents. A value in a properties file has lost its line breaks, which PEM libraries
/// insist on.
fn blocks(bytes: &[u8]) -> Result<Vec<(String, Vec<u8>)>, Fault> {
    let text = String::from_utf8_lossy(bytes);
    let block = |rest| {
        let (label, rest) = str::split_once(rest, "-----")?;
        let (body, _) = rest.split_once("-----END")?;
        Some((label.to_owned(), STANDARD.decode(body.split_whitespace().collect::<String>()).ok()?))
    };
    let advice = if text.contains("Proc-Type") {
        "an encrypted key must be PKCS #8, which `openssl pkcs8 -topk8` makes"
    } else {
        "it may be cut short"
    };
    let blocks: Option<_> = text.split("-----BEGIN ").skip(1).map(block).collect();
    blocks.ok_or_else(|| Fault::Other(format!("has a PEM block that cannot be read; {advice}")))
}

pub(super) fn certificates(bytes: &[u8]) -> Result<Vec<CertificateDer<'static>>, Fault> {
    let blocks = blocks(bytes)?.into_iter().filter(|(label, _)| label == "CERTIFICATE");
    let certificates: Vec<_> = blocks.map(|(_, der)| der.into()).collect();
    if certificates.is_empty() {
        return Err(Fault::other(
            "has no certificate (-----BEGIN CERTIFICATE-----), and is neither JKS nor PKCS12",
        ));
    }
    Ok(certificates)
}

/// Only the first key counts.
pub(super) fn keys(bytes: &[u8], password: Option<&str>) -> Result<Vec<KeyEntry>, Fault> {
    let certificates = certificates(bytes)?;
    let block = blocks(bytes)?.into_iter().find(|(label, _)| label.ends_with("PRIVATE KEY"));
    let (label, der) =
        block.ok_or(Fault::other("has no private key; put the key and its certificate in one file"))?;
    let key = match label.as_str() {
        "RSA PRIVATE KEY" => PrivateKeyDer::Pkcs1(der.into()),
        "EC PRIVATE KEY" => PrivateKeyDer::Sec1(der.into()),
        "ENCRYPTED PRIVATE KEY" => pkcs12::decrypt_key(&der, password.unwrap_or_default())?,
        _ => PrivateKeyDer::Pkcs8(der.into()),
    };
    Ok(vec![KeyEntry { key, certificates }])
}
