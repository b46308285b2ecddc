//! Java's JKS format: a list of entries, then a SHA-1 of the password and the list.
//!
//! It is read here, since the `jks` crate aborts on a damaged count or key, and takes passwords for Latin-1.

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA1_OUTPUT_LEN, digest};
use bytes::Buf;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::asn1;
use super::store::{Fault, KeyEntry};

/// The format puts this between the password and the list.
const DIGEST_PHRASE: &[u8] = b"Mighty Aphrodite";
const KEY_ENTRY: u32 = 1;
const TRUSTED_ENTRY: u32 = 2;

struct Entry<'a> {
    encrypted_key: Option<&'a [u8]>,
    /// A key's own comes first. A trusted entry has one.
    certificates: Vec<CertificateDer<'static>>,
}

pub(super) fn keys(bytes: &[u8], password: &str, key_password: &str) -> Result<Vec<KeyEntry>, Fault> {
    let open = |Entry { encrypted_key, certificates }| {
        Some(decrypt(encrypted_key?, key_password).map(|key| KeyEntry { key, certificates }))
    };
    entries(bytes, Some(password))?.into_iter().filter_map(open).collect()
}

/// As in Java, the digest is checked only if there is a password.
pub(super) fn trusted(bytes: &[u8], password: Option<&str>) -> Result<Vec<CertificateDer<'static>>, Fault> {
    let entries = entries(bytes, password)?.into_iter();
    Ok(entries.filter_map(|entry| entry.certificates.into_iter().next()).collect())
}

fn damaged() -> Fault {
    Fault::other("is a JKS file that is cut short or damaged")
}

fn entries<'a>(bytes: &'a [u8], password: Option<&str>) -> Result<Vec<Entry<'a>>, Fault> {
    let mut rest = bytes;
    let entries = read_entries(&mut rest).ok_or_else(damaged)?;
    let (list, stored) =
        (&bytes[..bytes.len() - rest.len()], rest.get(..SHA1_OUTPUT_LEN).ok_or_else(damaged)?);
    match password {
        Some(password) if hash(password, &[DIGEST_PHRASE, list]) != stored => Err(Fault::StorePassword),
        _ => Ok(entries),
    }
}

fn read_entries<'a>(rest: &mut &'a [u8]) -> Option<Vec<Entry<'a>>> {
    let (_magic, version) = (rest.try_get_u32().ok()?, rest.try_get_u32().ok()?);
    let mut entries = Vec::new();
    for _ in 0..rest.try_get_u32().ok()? {
        let (kind, _alias, _created) = (rest.try_get_u32().ok()?, sized(rest, 2)?, rest.try_get_u64().ok()?);
        let (encrypted_key, count) = match kind {
            KEY_ENTRY => (Some(sized(rest, 4)?), rest.try_get_u32().ok()?),
            TRUSTED_ENTRY => (None, 1),
            _ => return None,
        };
        let mut certificates = Vec::new();
        for _ in 0..count {
            if version != 1 && sized(rest, 2)?.is_empty() {
                // The type of certificate, which is always X.509.
                return None;
            }
            certificates.push(sized(rest, 4)?.to_vec().into());
        }
        entries.push(Entry { encrypted_key, certificates });
    }
    Some(entries)
}

/// Bytes that follow their length, which is `width` bytes wide.
fn sized<'a>(rest: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let len = rest.try_get_uint(width).ok()?;
    rest.split_off(..len as usize)
}

fn hash(password: &str, parts: &[&[u8]]) -> Vec<u8> {
    let password = password.encode_utf16().flat_map(u16::to_be_bytes);
    let input: Vec<u8> = password.chain(parts.concat()).collect();
    digest(&SHA1_FOR_LEGACY_USE_ONLY, &input).as_ref().to_vec()
}

/// The key lies between a salt and a hash of itself, under a stream that is the salt hashed again and again.
fn decrypt(encrypted: &[u8], password: &str) -> Result<PrivateKeyDer<'static>, Fault> {
    let data = asn1::descendant(encrypted, &[1]).and_then(asn1::contents).map_err(|_| damaged())?;
    let (salt, rest) = data.split_first_chunk::<SHA1_OUTPUT_LEN>().ok_or_else(damaged)?;
    let (hidden, check) = rest.split_last_chunk::<SHA1_OUTPUT_LEN>().ok_or_else(damaged)?;
    let stream = std::iter::successors(Some(salt.to_vec()), |last| Some(hash(password, &[last]))).skip(1);
    let key: Vec<u8> = hidden.iter().zip(stream.flatten()).map(|(byte, mask)| byte ^ mask).collect();
    if hash(password, &[&key]) != check {
        return Err(Fault::KeyPassword);
    }
    Ok(PrivateKeyDer::Pkcs8(key.into()))
}
