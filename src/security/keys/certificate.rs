//! What one certificate says of itself. Each problem is the rest of a sentence that starts with the certificate.

use std::time::Duration;

use rustls::pki_types::UnixTime;
use x509_parser::extensions::{GeneralName, ParsedExtension};
use x509_parser::num_bigint::BigUint;
use x509_parser::prelude::{ASN1Time, X509Certificate, X509Version};

use super::{asn1, pss};
use crate::config::TlsSettings;
use crate::protocol::excerpt;
use crate::security::subject::distinguished_name;

const RSA_BITS: std::ops::RangeInclusive<u64> = 2048..=8192;
const SOUND_KEYS: &str = "spool takes RSA of 2048 to 8192 bits, EC on P-256, P-384 or P-521, and Ed25519";

/// The end of a connection at which a certificate is shown.
#[derive(Clone, Copy, Debug)]
pub(super) enum Role {
    Server,
    Client,
}

pub(super) fn parse(der: &[u8]) -> Result<X509Certificate<'_>, String> {
    let parsed = x509_parser::parse_x509_certificate(der);
    parsed.map(|(_, certificate)| certificate).map_err(|error| format!("cannot be read ({error})"))
}

/// For messages.
pub(super) fn named(certificate: &X509Certificate) -> String {
    format!("certificate {:?}", excerpt(&distinguished_name(certificate.subject()), 200))
}

/// In seconds since 1970.
pub fn expiry(der: &[u8]) -> Option<u64> {
    Some(seconds(parse(der).ok()?.validity().not_after))
}

fn seconds(time: ASN1Time) -> u64 {
    time.timestamp().try_into().unwrap_or(0)
}

/// Formats seconds since 1970. A certificate may end on 9999-12-31, which is beyond a `jiff::Timestamp`.
pub fn date(seconds: u64) -> String {
    format!(
        "{:.0}Z",
        jiff::civil::datetime(1970, 1, 1, 0, 0, 0, 0).saturating_add(Duration::from_secs(seconds))
    )
}

pub(super) fn is_self_issued(certificate: &X509Certificate) -> bool {
    certificate.subject().as_raw() == certificate.issuer().as_raw()
}

/// Whether, in a truststore, it may sign other certificates. Version 1 cannot say so itself. Java then lets it; here it
/// must be a root, so that no client's or broker's can.
pub(super) fn is_authority(certificate: &X509Certificate) -> bool {
    if certificate.version() == X509Version::V1 {
        return is_self_issued(certificate);
    }
    let may_sign =
        certificate.key_usage().is_ok_and(|usage| usage.is_none_or(|usage| usage.value.key_cert_sign()));
    certificate.is_ca() && may_sign
}

/// Goes by names and key ids, which is enough to put a chain in order. It proves nothing.
pub(super) fn names_as_issuer(certificate: &X509Certificate, issuer: &X509Certificate) -> bool {
    let wanted = certificate.iter_extensions().find_map(|extension| match extension.parsed_extension() {
        ParsedExtension::AuthorityKeyIdentifier(authority) => Some(authority.key_identifier.as_ref()?.0),
        _ => None,
    });
    let own = issuer.iter_extensions().find_map(|extension| match extension.parsed_extension() {
        ParsedExtension::SubjectKeyIdentifier(id) => Some(id.0),
        _ => None,
    });
    wanted.zip(own).is_none_or(|(wanted, own)| wanted == own)
        && distinguished_name(certificate.issuer())
            .eq_ignore_ascii_case(&distinguished_name(issuer.subject()))
}

pub(super) fn check_dates(certificate: &X509Certificate, now: UnixTime) -> Result<(), String> {
    let time = |time| UnixTime::since_unix_epoch(Duration::from_secs(seconds(time)));
    let (start, end) = (time(certificate.validity().not_before), time(certificate.validity().not_after));
    if now < start {
        return Err(format!("is not valid before {}; check the clocks", date(start.as_secs())));
    }
    if now > end {
        return Err(format!("expired at {}", date(end.as_secs())));
    }
    Ok(())
}

/// Java's rules. A certificate that lists no usages has them all.
pub(super) fn check_usage(certificate: &X509Certificate, role: Role) -> Result<(), String> {
    let unreadable = |error| format!("has key usages that cannot be read ({error})");
    if certificate.key_usage().map_err(unreadable)?.is_some_and(|usage| !usage.value.digital_signature()) {
        return Err("lacks the key usage digitalSignature".into());
    }
    let Some(usage) = certificate.extended_key_usage().map_err(unreadable)? else { return Ok(()) };
    let (is_listed, name) = match role {
        Role::Server => (usage.value.server_auth, "serverAuth"),
        Role::Client => (usage.value.client_auth, "clientAuth"),
    };
    if is_listed || usage.value.any { Ok(()) } else { Err(format!("lacks the extended key usage {name}")) }
}

/// Names a kind of key that rustls would refuse without a reason.
pub(super) fn check_key(certificate: &X509Certificate) -> Result<(), String> {
    let key = certificate.public_key();
    let kind = match key.algorithm.algorithm.to_id_string().as_str() {
        "1.2.840.113549.1.1.1" => return check_rsa_key(certificate),
        "1.2.840.10045.2.1" => {
            let curve = key
                .algorithm
                .parameters
                .as_ref()
                .filter(|curve| curve.tag() == x509_parser::asn1_rs::Tag::Oid);
            match curve.and_then(|curve| curve.as_oid().ok()).map(|curve| curve.to_id_string()).as_deref() {
                Some("1.2.840.10045.3.1.7" | "1.3.132.0.34" | "1.3.132.0.35") => return Ok(()),
                Some("1.3.132.0.10") => "an EC key on the curve secp256k1".into(),
                Some("1.3.132.0.33") => "an EC key on the curve P-224".into(),
                Some(other) if other.starts_with("1.3.36.3.3.2.8.") => {
                    "an EC key on a Brainpool curve".into()
                }
                Some(other) => format!("an EC key on the curve {}", excerpt(other, 40)),
                None => "an EC key whose curve is spelt out and not named".into(),
            }
        }
        "1.2.840.10040.4.1" => "a DSA key".into(),
        "1.2.840.113549.1.1.10" => "a key that is only for RSASSA-PSS".into(),
        "1.3.101.113" => "an Ed448 key".into(),
        // Ed25519, or one that rustls is left to judge.
        _ => return Ok(()),
    };
    Err(format!("has {kind}; {SOUND_KEYS}"))
}

/// An authority's key takes no part in a handshake, and so may be only for PSS, unless it is bound to parameters.
pub(super) fn check_key_of_authority(certificate: &X509Certificate) -> Result<(), String> {
    match asn1::descendant(certificate.public_key().raw, &[0]).and_then(asn1::contents) {
        Ok(pss::PSS) => check_rsa_key(certificate),
        _ => check_key(certificate),
    }
}

fn check_rsa_key(certificate: &X509Certificate) -> Result<(), String> {
    let modulus =
        asn1::descendant(&certificate.public_key().subject_public_key.data, &[0]).and_then(asn1::contents);
    match BigUint::from_bytes_be(modulus.map_err(|_| "has a damaged RSA key")?).bits() {
        bits if RSA_BITS.contains(&bits) => Ok(()),
        bits => Err(format!("has an RSA key of {bits} bits; {SOUND_KEYS}")),
    }
}

/// Refuses a signature that could be forged. Nobody relies on the one that a certificate has from itself.
pub(super) fn check_signature_hash(certificate: &X509Certificate) -> Result<(), String> {
    let hash = match certificate.signature_algorithm.algorithm.to_id_string().as_str() {
        _ if is_self_issued(certificate) => return Ok(()),
        "1.2.840.113549.1.1.2" => "MD2",
        "1.2.840.113549.1.1.4" => "MD5",
        "1.2.840.113549.1.1.5" | "1.3.14.3.2.29" | "1.2.840.10045.4.1" | "1.2.840.10040.4.3" => "SHA-1",
        _ => return Ok(()),
    };
    Err(format!("is signed with {hash}, which can be forged; have it signed with SHA-256"))
}

/// What to say of a signature for which rustls has no algorithm.
pub(super) fn unknown_signature(certificate: &X509Certificate) -> String {
    match certificate.signature_algorithm.algorithm.to_id_string().as_str() {
        "1.2.840.113549.1.1.10" => {
            "is signed with RSA-PSS, which spool takes only with SHA-256, SHA-384 or SHA-512, and a salt that is as \
             long as the hash or as the key allows (`openssl -sigopt rsa_pss_saltlen:digest`)"
                .into()
        }
        other => format!(
            "is signed with the algorithm {}; spool takes RSA and ECDSA with SHA-256, SHA-384 or SHA-512, and Ed25519",
            excerpt(other, 40)
        ),
    }
}

pub(super) fn alternative_names<'a>(certificate: &'a X509Certificate) -> &'a [GeneralName<'a>] {
    certificate.subject_alternative_name().ok().flatten().map_or(&[], |names| &names.value.general_names)
}

/// Checks a new certificate against `ssl.allow.dn.changes` and `ssl.allow.san.changes`.
pub fn check_replacement(old: &[u8], new: &[u8], settings: &TlsSettings) -> Result<(), String> {
    let (old, new) = (parse(old)?, parse(new)?);
    if !settings.allows_dn_changes && distinguished_name(old.subject()) != distinguished_name(new.subject()) {
        return Err(format!(
            "the new {} has another subject, and ssl.allow.dn.changes is false",
            named(&new)
        ));
    }
    let kept = alternative_names(&new);
    match alternative_names(&old).iter().find(|name| !kept.contains(name)) {
        Some(lost) if !settings.allows_san_changes => Err(format!(
            "the new {} lacks the name {:?}, and ssl.allow.san.changes is false",
            named(&new),
            lost.to_string()
        )),
        _ => Ok(()),
    }
}
