//! The signatures in RSA-PSS that webpki has no entry for. aws-lc-rs checks them.
//!
//! webpki knows only a salt as long as the hash, by a key for all uses of RSA. openssl 3.0 signs with the longest salt
//! that the key has room for, and `openssl req -newkey rsa-pss` makes an authority whose key is only for PSS.

use std::sync::LazyLock;

use aws_lc_rs::signature::{
    RSA_PSS_2048_8192_SHA256, RSA_PSS_2048_8192_SHA384, RSA_PSS_2048_8192_SHA512, RsaParameters,
    RsaPssSaltLength, VerificationAlgorithm,
};
use pkcs8::der::Encode;
use rustls::pki_types::{AlgorithmIdentifier, InvalidSignature, SignatureVerificationAlgorithm, alg_id};

use super::asn1::{self, Tag, element, explicit};

/// 1.2.840.113549.1.1.10. Without parameters, it is also the algorithm of a key that is only for PSS.
pub(super) const PSS: &[u8] = b"\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x01\x0a";

#[derive(Debug)]
struct Pss {
    key: AlgorithmIdentifier,
    /// It has the hash and the salt's length.
    signature: AlgorithmIdentifier,
    parameters: RsaParameters,
}

static ALL: LazyLock<Vec<Pss>> = LazyLock::new(|| {
    let mut all = Vec::new();
    for (usual, parameters, hash_bytes) in [
        (alg_id::RSA_PSS_SHA256, &RSA_PSS_2048_8192_SHA256, 32),
        (alg_id::RSA_PSS_SHA384, &RSA_PSS_2048_8192_SHA384, 48),
        (alg_id::RSA_PSS_SHA512, &RSA_PSS_2048_8192_SHA512, 64),
    ] {
        let longest = (2048..=8192).step_by(1024).map(|key_bits: u16| key_bits / 8 - hash_bytes - 2);
        for salt_bytes in longest.chain([hash_bytes]) {
            let identifier = with_salt(&usual, salt_bytes).expect("rustls's identifiers are DER");
            let signature = AlgorithmIdentifier::from_slice(identifier.leak());
            all.extend([alg_id::RSA_ENCRYPTION, AlgorithmIdentifier::from_slice(PSS)].map(|key| Pss {
                key,
                signature,
                parameters: parameters.copy_with_pss_salt_length(RsaPssSaltLength::Custom(salt_bytes)),
            }));
        }
    }
    all
});

pub(super) fn algorithms() -> impl Iterator<Item = &'static dyn SignatureVerificationAlgorithm> {
    ALL.iter().map(|one| one as &dyn SignatureVerificationAlgorithm)
}

/// The same identifier with another length of salt, which is its last parameter.
fn with_salt(identifier: &[u8], salt_bytes: u16) -> asn1::Result<Vec<u8>> {
    let mut parameters = asn1::children(&identifier[PSS.len()..])?;
    let salt = element(explicit(2), &[&salt_bytes.to_der()?])?;
    parameters.pop();
    parameters.push(&salt);
    Ok([PSS, &element(Tag::Sequence, &parameters)?].concat())
}

impl SignatureVerificationAlgorithm for Pss {
    fn verify_signature(&self, key: &[u8], message: &[u8], signature: &[u8]) -> Result<(), InvalidSignature> {
        self.parameters.verify_sig(key, message, signature).map_err(|_| InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.key
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.signature
    }
}
