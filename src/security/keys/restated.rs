//! A peer's own certificate, restated in the form that webpki takes.
//!
//! webpki follows the rules of the web. Java also takes a certificate of version 1, one that is an authority's, and
//! one with its host only in the CN. So webpki is given a copy that says the same in its terms, and builds and checks
//! the whole path for that. Where it checks the signature on the copy, the check runs on the original's bytes.
//!
//! Only the first certificate of a chain is restated, and its copy is never an authority's.

use pkcs8::der::{AnyRef, Decode, TagNumber, Tagged};
use rustls::pki_types::{
    AlgorithmIdentifier, CertificateDer, InvalidSignature, SignatureVerificationAlgorithm,
};
use x509_parser::extensions::GeneralName;
use x509_parser::prelude::X509Certificate;

use super::asn1::{self, Tag, children, element, explicit};
use super::certificate::alternative_names;

const VERSION_3: &[u8] = b"\xa0\x03\x02\x01\x02";
/// From the serial number to the public key.
const VERSION_1_FIELDS: usize = 6;
const EXTENSIONS_TAG: u8 = 0xa3;
const DNS_NAME: Tag = Tag::ContextSpecific { constructed: false, number: TagNumber(2) };

const ALTERNATIVE_NAMES: &[u8] = b"\x06\x03\x55\x1d\x11";
const BASIC_CONSTRAINTS: &[u8] = b"\x06\x03\x55\x1d\x13";
const POLICIES: &[u8] = b"\x06\x03\x55\x1d\x20";
const EXTENDED_KEY_USAGE: &[u8] = b"\x06\x03\x55\x1d\x25";

#[derive(Debug)]
pub(super) struct Restated<'a> {
    copy: CertificateDer<'static>,
    /// The part that the signature is for, in the copy and in the original.
    copied_body: Vec<u8>,
    signed_body: &'a [u8],
}

impl<'a> Restated<'a> {
    /// The copy lacks the extended key usages, which the caller checks, and the policies, of which Kafka asks for
    /// none. `host` becomes one more alternative name, so that an authority's name constraints hold for it too.
    pub fn new(original: &'a [u8], host: Option<&str>) -> asn1::Result<Self> {
        let [signed_body, algorithm, signature] = children(original)?[..] else {
            return Err(Tag::Sequence.length_error().into());
        };
        AnyRef::from_der(original)?.tag().assert_eq(Tag::Sequence)?;
        let mut fields = children(signed_body)?;
        if fields.len() == VERSION_1_FIELDS {
            fields.insert(0, VERSION_3);
        }
        let list = fields.pop_if(|last| last.first() == Some(&EXTENSIONS_TAG));
        let list = list.map(|list| children(asn1::contents(list)?)).transpose()?.unwrap_or_default();
        let (mut extensions, mut names) = (Vec::new(), Vec::new());
        for extension in list {
            match children(extension)?[..] {
                [BASIC_CONSTRAINTS | POLICIES | EXTENDED_KEY_USAGE, ..] => {}
                [ALTERNATIVE_NAMES, .., value] if host.is_some() => names = children(asn1::contents(value)?)?,
                _ => extensions.extend_from_slice(extension),
            }
        }
        if let Some(host) = host {
            let names = element(Tag::Sequence, &[&names.concat(), &element(DNS_NAME, &[host.as_bytes()])?])?;
            let value = element(Tag::OctetString, &[&names])?;
            extensions.extend(element(Tag::Sequence, &[ALTERNATIVE_NAMES, &value])?);
        }
        let extensions = element(explicit(3), &[&element(Tag::Sequence, &[&extensions])?])?;
        let copied_body = element(Tag::Sequence, &[&fields.concat(), &extensions])?;
        let copy = element(Tag::Sequence, &[&copied_body, algorithm, signature])?.into();
        Ok(Self { copy, copied_body, signed_body })
    }

    pub fn copy(&self) -> &CertificateDer<'static> {
        &self.copy
    }

    pub fn algorithm(&self, inner: &'static dyn SignatureVerificationAlgorithm) -> OnOriginal<'_> {
        OnOriginal { inner, restated: self }
    }
}

/// The host that Java reads from the subject: the last CN, unless an alternative name is a DNS name.
pub(super) fn host_in_subject<'a>(certificate: &'a X509Certificate) -> Option<&'a str> {
    if alternative_names(certificate).iter().any(|name| matches!(name, GeneralName::DNSName(_))) {
        return None;
    }
    certificate.subject().iter_common_name().last()?.as_str().ok()
}

/// An algorithm that checks the copy's signature against what was really signed.
#[derive(Debug)]
pub(super) struct OnOriginal<'a> {
    inner: &'static dyn SignatureVerificationAlgorithm,
    restated: &'a Restated<'a>,
}

impl SignatureVerificationAlgorithm for OnOriginal<'_> {
    fn verify_signature(&self, key: &[u8], message: &[u8], signature: &[u8]) -> Result<(), InvalidSignature> {
        let message = if message == self.restated.copied_body { self.restated.signed_body } else { message };
        self.inner.verify_signature(key, message, signature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.inner.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.inner.signature_alg_id()
    }
}
