//! Stores in PKCS12, as Java sees them.
//!
//! A file is a list of safes, and a MAC over them. `p12-keystore` opens all of it with one password, so where Java
//! needs two, or none, each safe is handed to it as a file of its own.

use p12_keystore::error::Error;
use p12_keystore::{CertificateBag, Pkcs12Archive, PrivateKeyBag};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::asn1::{self, Tag, element, explicit};
use super::store::{Fault, KeyEntry};

/// keytool and openssl write two. Each may cost a second of hashing.
const MAX_SAFES: usize = 16;
const VERSION_3: &[u8] = b"\x02\x01\x03";
/// 1.2.840.113549.1.7.1 and 1.2.840.113549.1.12.10.1.2.
const DATA: &[u8] = b"\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x07\x01";
const ENCRYPTED_KEY_BAG: &[u8] = b"\x06\x0b\x2a\x86\x48\x86\xf7\x0d\x01\x0c\x0a\x01\x02";

pub(super) fn keys(bytes: &[u8], password: &str, key_password: &str) -> Result<Vec<KeyEntry>, Fault> {
    let (mut archive, locked) = open(bytes, Some(password))?;
    if key_password != password && !archive.keys.is_empty() {
        return Err(Fault::other(
            "has a key that ssl.key.password does not open; it has the store's password, so remove that setting",
        ));
    }
    for safe in locked {
        archive.keys.extend(open_safe(safe, key_password)?.ok_or(Fault::KeyPassword)?.keys);
    }
    let entry = |key: &PrivateKeyBag| {
        let id = key.local_key_id.as_ref().map(|id| &id.0);
        let mut bags: Vec<_> = archive.certs.iter().collect();
        bags.sort_by_key(|bag| bag.local_key_id.as_ref() != id);
        KeyEntry { key: private_key(key), certificates: bags.into_iter().map(certificate).collect() }
    };
    Ok(archive.keys.iter().map(entry).collect())
}

pub(super) fn trusted(bytes: &[u8], password: Option<&str>) -> Result<Vec<CertificateDer<'static>>, Fault> {
    let (archive, locked) = open(bytes, password)?;
    let has_keys = !archive.keys.is_empty() || !locked.is_empty();
    let is_trusted = |bag: &&CertificateBag| bag.trusted || (has_keys && bag.local_key_id.is_some());
    let trusted: Vec<_> = archive.certs.iter().filter(is_trusted).map(certificate).collect();
    match trusted[..] {
        [] if !locked.is_empty() => Err(Fault::StorePassword),
        [] if !archive.certs.is_empty() => Err(Fault::other(
            "has no certificate that is marked as trusted, and Java would trust none either; add them with \
             `keytool -importcert`, or name their PEM file",
        )),
        _ => Ok(trusted),
    }
}

/// Opens a key in encrypted PKCS #8. The `pkcs8` crate lacks the older encryption, the only one that Java 17 opens.
pub(super) fn decrypt_key(encrypted: &[u8], password: &str) -> Result<PrivateKeyDer<'static>, Fault> {
    let safe = element(explicit(0), &[encrypted])
        .and_then(|value| element(Tag::Sequence, &[ENCRYPTED_KEY_BAG, &value]))
        .and_then(|bag| data(&bag));
    let archive = open_safe(&safe.map_err(|error| fault(error.into()))?, password)?;
    archive.and_then(|archive| archive.keys.first().map(private_key)).ok_or(Fault::KeyPassword)
}

/// What the password opens, and the safes that it does not. As in Java, the MAC is checked only if there is one.
fn open<'a>(bytes: &'a [u8], password: Option<&str>) -> Result<(Pkcs12Archive, Vec<&'a [u8]>), Fault> {
    match Pkcs12Archive::from_pkcs12(bytes, password.unwrap_or_default()) {
        Ok(archive) => return Ok((archive, Vec::new())),
        Err(Error::MacError(_)) if password.is_none() => {}
        // Nothing is decrypted before the MAC has passed.
        Err(error) if is_wrong_password(&error) => {}
        Err(error) => return Err(fault(error)),
    }
    let safes = asn1::descendant(bytes, &[1, 1, 0, 0]).and_then(asn1::children);
    let safes = safes.map_err(|error| fault(error.into()))?;
    if safes.len() > MAX_SAFES {
        return Err(Fault::Other(format!(
            "has more than {MAX_SAFES} parts, and they have several passwords"
        )));
    }
    let (mut archive, mut locked) = (Pkcs12Archive::default(), Vec::new());
    for safe in safes {
        match open_safe(safe, password.unwrap_or_default())? {
            Some(opened) => {
                archive.keys.extend(opened.keys);
                archive.certs.extend(opened.certs);
            }
            None => locked.push(safe),
        }
    }
    if archive.certs.is_empty() && !locked.is_empty() {
        return Err(Fault::StorePassword);
    }
    Ok((archive, locked))
}

/// `None` if it has another password.
fn open_safe(safe: &[u8], password: &str) -> Result<Option<Pkcs12Archive>, Fault> {
    let file = data(safe).and_then(|safes| element(Tag::Sequence, &[VERSION_3, &safes]));
    match Pkcs12Archive::from_pkcs12(&file.map_err(|error| fault(error.into()))?, password) {
        Ok(archive) => Ok(Some(archive)),
        // Once in 256 times a wrong password gives noise with valid padding.
        Err(error) if is_wrong_password(&error) || matches!(error, Error::DerError(_)) => Ok(None),
        Err(error) => Err(fault(error)),
    }
}

/// A list of one item, as unencrypted content.
fn data(item: &[u8]) -> asn1::Result<Vec<u8>> {
    let content = element(Tag::OctetString, &[&element(Tag::Sequence, &[item])?])?;
    element(Tag::Sequence, &[DATA, &element(explicit(0), &[&content])?])
}

fn is_wrong_password(error: &Error) -> bool {
    matches!(error, Error::UnpadError | Error::Pkcs5Error(_) | Error::InvalidPrivateKey)
}

fn fault(error: Error) -> Fault {
    match error {
        Error::MacError(_) => Fault::StorePassword,
        Error::UnsupportedEncryptionScheme | Error::UnsupportedMacAlgorithm => Fault::other(
            "is protected in a way that spool lacks, such as RC4, single DES, MD5 or PBMAC1; it reads AES, 3DES and \
             40-bit RC2, with an HMAC of SHA-1 or SHA-2",
        ),
        Error::InvalidParameters => {
            Fault::other("is damaged, or hashes its password more than 1,000,000 times")
        }
        error => Fault::Other(format!("is a PKCS12 file that is cut short or damaged ({error})")),
    }
}

fn private_key(bag: &PrivateKeyBag) -> PrivateKeyDer<'static> {
    PrivateKeyDer::Pkcs8(bag.key.as_der().to_vec().into())
}

fn certificate(bag: &CertificateBag) -> CertificateDer<'static> {
    bag.cert.as_der().to_vec().into()
}
