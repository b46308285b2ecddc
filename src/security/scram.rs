//! SCRAM (RFC 5802), from both ends. As in Kafka, names and passwords are not normalised, and there is no
//! channel binding.

use std::num::NonZeroU32;

use aws_lc_rs::{digest, hmac, pbkdf2};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::{Credential, ScramHash};
use crate::config::Mechanism;

/// The fewest that Kafka takes.
pub const DEFAULT_ITERATIONS: u32 = 4096;
/// The most that a client computes, whatever the server asks for.
const MAX_ITERATIONS: u32 = 1 << 20;

pub fn hash_of(mechanism: Mechanism) -> Option<ScramHash> {
    match mechanism {
        Mechanism::Plain | Mechanism::OAuthBearer => None,
        Mechanism::ScramSha256 => Some(ScramHash::Sha256),
        Mechanism::ScramSha512 => Some(ScramHash::Sha512),
    }
}

fn algorithms(hash: ScramHash) -> (hmac::Algorithm, pbkdf2::Algorithm) {
    match hash {
        ScramHash::Sha256 => (hmac::HMAC_SHA256, pbkdf2::PBKDF2_HMAC_SHA256),
        ScramHash::Sha512 => (hmac::HMAC_SHA512, pbkdf2::PBKDF2_HMAC_SHA512),
    }
}

pub(super) fn sign(hash: ScramHash, key: &[u8], message: &[u8]) -> Vec<u8> {
    hmac::sign(&hmac::Key::new(algorithms(hash).0, key), message).as_ref().to_vec()
}

fn digest(hash: ScramHash, bytes: &[u8]) -> Vec<u8> {
    digest::digest(algorithms(hash).0.digest_algorithm(), bytes).as_ref().to_vec()
}

/// Compares in constant time.
pub(super) fn are_equal(a: &[u8], b: &[u8]) -> bool {
    let key = hmac::Key::new(hmac::HMAC_SHA256, &[]);
    hmac::verify(&key, a, hmac::sign(&key, b).as_ref()).is_ok()
}

fn xor(a: &[u8], b: &[u8]) -> Vec<u8> {
    a.iter().zip(b).map(|(a, b)| a ^ b).collect()
}

/// For a salt, a nonce or a key.
pub fn random_bytes() -> Vec<u8> {
    let mut bytes = vec![0; 24];
    crate::io::random::fill_secret(&mut bytes);
    bytes
}

pub(super) fn new_nonce() -> String {
    STANDARD.encode(random_bytes())
}

/// What AlterUserScramCredentials carries in place of a password. It takes milliseconds.
pub fn salted_password(hash: ScramHash, password: &str, salt: &[u8], iterations: u32) -> Vec<u8> {
    let ((hmac, pbkdf2), iterations) =
        (algorithms(hash), NonZeroU32::new(iterations).unwrap_or(NonZeroU32::MIN));
    let mut salted = vec![0; hmac.digest_algorithm().output_len()];
    pbkdf2::derive(pbkdf2, iterations, salt, password.as_bytes(), &mut salted);
    salted
}

pub fn credential(hash: ScramHash, salted_password: &[u8], salt: Vec<u8>, iterations: u32) -> Credential {
    let stored_key = digest(hash, &sign(hash, salted_password, b"Client Key"));
    Credential { iterations, salt, stored_key, server_key: sign(hash, salted_password, b"Server Key") }
}

pub(super) fn is_password(hash: ScramHash, password: &str, stored: &Credential) -> bool {
    let salted = salted_password(hash, password, &stored.salt, stored.iterations);
    are_equal(&credential(hash, &salted, Vec::new(), 0).stored_key, &stored.stored_key)
}

/// The next of a message's parts, if it has this name.
fn attribute<'a>(parts: &mut impl Iterator<Item = &'a str>, name: char) -> Option<&'a str> {
    parts.next()?.strip_prefix(name)?.strip_prefix('=')
}

pub(super) fn unescape(name: &str) -> Option<String> {
    let is_sound = name.split('=').skip(1).all(|rest| rest.starts_with("2C") || rest.starts_with("3D"));
    (is_sound && !name.is_empty()).then(|| name.replace("=2C", ",").replace("=3D", "="))
}

/// A client's first message.
pub(super) struct Opening<'a> {
    pub user: String,
    header: &'a str,
    bare: &'a str,
    nonce: &'a str,
}

/// The server's end, between its two messages.
pub(super) struct Challenge {
    hash: ScramHash,
    credential: Credential,
    header: String,
    nonce: String,
    transcript: String,
}

impl<'a> Opening<'a> {
    /// `None` also if the client wants to act as another user, or has a delegation token.
    pub fn parse(message: &'a str) -> Option<Self> {
        let [binding, acts_as, bare] = message.splitn(3, ',').collect::<Vec<_>>()[..] else { return None };
        let parts = &mut bare.split(',');
        let (name, nonce) = (attribute(parts, 'n')?, attribute(parts, 'r')?);
        let is_sound = matches!(binding, "n" | "y")
            && (acts_as.is_empty() || acts_as.strip_prefix("a=") == Some(name))
            && !nonce.is_empty()
            && parts.all(|extension| extension != "tokenauth=true");
        let header = &message[..message.len() - bare.len()];
        Some(Self { user: unescape(name).filter(|_| is_sound)?, header, bare, nonce })
    }

    pub fn challenge(&self, hash: ScramHash, credential: Credential, own_nonce: &str) -> (String, Challenge) {
        let nonce = format!("{}{own_nonce}", self.nonce);
        let message =
            format!("r={nonce},s={},i={}", STANDARD.encode(&credential.salt), credential.iterations);
        let (header, transcript) = (STANDARD.encode(self.header), format!("{},{message}", self.bare));
        (message, Challenge { hash, credential, header, nonce, transcript })
    }
}

impl Challenge {
    /// Whether it is for the credential that `current` gives for its hash.
    pub fn is_for(&self, current: impl FnOnce(ScramHash) -> Credential) -> bool {
        self.credential == current(self.hash)
    }

    /// The server's last message, if the client has shown that it has the password.
    pub fn verify(&self, message: &str) -> Option<String> {
        let ((unsigned, proof), hash) = (message.rsplit_once(",p=")?, self.hash);
        let parts = &mut unsigned.split(',');
        // librdkafka before 2.6.1 puts its own nonce in front once more.
        if attribute(parts, 'c')? != self.header || !attribute(parts, 'r')?.ends_with(&self.nonce) {
            return None;
        }
        let (transcript, stored_key) =
            (format!("{},{unsigned}", self.transcript), &self.credential.stored_key);
        let proof = STANDARD.decode(proof).ok().filter(|proof| proof.len() == stored_key.len())?;
        let client_key = xor(&proof, &sign(hash, stored_key, transcript.as_bytes()));
        let signature = sign(hash, &self.credential.server_key, transcript.as_bytes());
        are_equal(&digest(hash, &client_key), stored_key).then(|| format!("v={}", STANDARD.encode(signature)))
    }
}

/// The client's end.
pub(super) struct Claim {
    hash: ScramHash,
    nonce: String,
    bare: String,
}

impl Claim {
    pub fn open(hash: ScramHash, user: &str, nonce: String) -> (String, Self) {
        let bare = format!("n={},r={nonce}", user.replace('=', "=3D").replace(',', "=2C"));
        (format!("n,,{bare}"), Self { hash, nonce, bare })
    }

    /// The client's last message, and what a server that has the credential answers.
    pub fn prove(&self, challenge: &str, password: &str) -> Option<(String, String)> {
        let (parts, hash) = (&mut challenge.split(','), self.hash);
        let nonce = attribute(parts, 'r').filter(|nonce| nonce.starts_with(&self.nonce))?;
        let salt = STANDARD.decode(attribute(parts, 's')?).ok()?;
        let allowed = DEFAULT_ITERATIONS..=MAX_ITERATIONS;
        let iterations = attribute(parts, 'i')?.parse().ok().filter(|count| allowed.contains(count))?;
        let salted = salted_password(hash, password, &salt, iterations);
        let Credential { stored_key, server_key, .. } = credential(hash, &salted, salt, iterations);
        let unsigned = format!("c=biws,r={nonce}");
        let transcript = format!("{},{challenge},{unsigned}", self.bare);
        let proof = xor(&sign(hash, &salted, b"Client Key"), &sign(hash, &stored_key, transcript.as_bytes()));
        let signature = sign(hash, &server_key, transcript.as_bytes());
        let (proof, signature) = (STANDARD.encode(proof), STANDARD.encode(signature));
        Some((format!("{unsigned},p={proof}"), format!("v={signature}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HASH: ScramHash = ScramHash::Sha256;

    fn challenge(first: &str) -> (String, Challenge) {
        let salt = STANDARD.decode("W22ZaJ0SNY7soEsUEjb6gQ==").unwrap();
        let stored = credential(HASH, &salted_password(HASH, "pencil", &salt, 4096), salt, 4096);
        assert!(is_password(HASH, "pencil", &stored) && !is_password(HASH, "pen", &stored));
        Opening::parse(first).unwrap().challenge(HASH, stored, "%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0")
    }

    #[test]
    fn both_ends_give_the_exchange_of_rfc_7677() {
        let (first, claim) = Claim::open(HASH, "user", "rOprNGfwEbeRWgbNEkqO".into());
        let (second, challenge) = challenge(&first);
        let (third, expected) = claim.prove(&second, "pencil").unwrap();
        assert!(third.ends_with(",p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ="), "{third}");
        assert_eq!(expected, "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");
        assert_eq!(challenge.verify(&third), Some(expected));
        assert_eq!(challenge.verify(&claim.prove(&second, "pen").unwrap().0), None);
        for other in [second.replace("$k0", "$k1"), second.replace("i=4096", "i=4097")] {
            assert_eq!(challenge.verify(&claim.prove(&other, "pencil").unwrap().0), None);
        }
        assert!(claim.prove(&second.replace("i=4096", "i=1"), "pencil").is_none());
    }

    #[test]
    fn names_are_escaped_and_nobody_acts_as_another() {
        let (first, _) = Claim::open(HASH, "a,b=2C", "x".into());
        assert_eq!(Opening::parse(&first).unwrap().user, "a,b=2C");
        assert!(Opening::parse("n,a=me,n=me,r=x").is_some());
        for bad in [
            "n,a=admin,n=me,r=x",
            "p=tls-unique,,n=me,r=x",
            "n,,n=a=b,r=x",
            "n,,n=,r=x",
            "n,,n=me,r=",
            "n,,n=me,r=x,tokenauth=true",
            "n,",
        ] {
            assert!(Opening::parse(bad).is_none(), "{bad}");
        }
    }
}
