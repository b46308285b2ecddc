//! Logins on one connection, against every mechanism. An input has no parts: it is a client's frames, each after
//! its size.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::Duration;

use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::json;

use crate::config::{Location, MAX_LOGIN_FRAME_BYTES, Mechanism, Offer, Secret, TokenValidation};
use crate::protocol::frame::announced_size;
use crate::security::Users;
use crate::security::sasl::{Exchange, Mechanisms, Verdict};

static KEY: LazyLock<Ed25519KeyPair> =
    LazyLock::new(|| Ed25519KeyPair::from_seed_unchecked(&[7; 32]).expect("any seed will do"));
/// What the one valid token's signature is of.
static SIGNED: LazyLock<String> = LazyLock::new(|| {
    let claims = json!({"sub": "alice", "iss": "us", "aud": "spool", "iat": 0, "exp": u32::MAX});
    [json!({"alg": "EdDSA", "kid": "k"}), claims]
        .map(|part| URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".")
});
static MECHANISMS: LazyLock<Mechanisms> = LazyLock::new(|| {
    let file = tempfile::NamedTempFile::new().expect("there is a folder for temporary files");
    let key =
        json!({"kty": "OKP", "crv": "Ed25519", "kid": "k", "x": URL_SAFE_NO_PAD.encode(KEY.public_key())});
    std::fs::write(&file, json!({"keys": [key]}).to_string()).expect("it was just made");
    let tokens = TokenValidation {
        jwks: Location::File(file.path().into()),
        refresh: Duration::MAX,
        backoff: Duration::ZERO,
        max_backoff: Duration::ZERO,
        audiences: vec!["spool".into()],
        issuer: Some("us".into()),
        clock_skew: Duration::ZERO,
        subject_claim: "sub".into(),
    };
    let offers = Mechanism::ALL.map(|mechanism| Offer {
        mechanism,
        users: BTreeMap::from([("alice".to_owned(), Secret::new("open"))]),
        admits_stored_users: true,
        tokens: (mechanism == Mechanism::OAuthBearer).then(|| tokens.clone()),
        session_ms: 1000,
        max_frame_bytes: MAX_LOGIN_FRAME_BYTES,
    });
    Mechanisms::new(&offers).expect("the key is valid")
});

pub fn count_logins(mut bytes: &[u8]) -> usize {
    let (mut exchange, mut logins) = (Exchange::default(), 0);
    while let Ok(Some(size)) = announced_size(bytes, exchange.max_frame_bytes(&MECHANISMS))
        && let Some((frame, rest)) = bytes[4..].split_at_checked(size)
    {
        match exchange.handle(frame, &MECHANISMS, &Users::new()).1 {
            Verdict::Continue => {}
            Verdict::Admit(user, session) => {
                let mechanism = session.expect("every offer has a session").mechanism;
                let proof = if mechanism == Mechanism::OAuthBearer { &SIGNED } else { "\0open" };
                assert!(user == "alice" && memchr::memmem::find(frame, proof.as_bytes()).is_some());
                (exchange, logins) = (Exchange::again(mechanism, &user), logins + 1);
            }
            Verdict::AwaitKeys | Verdict::Refuse(_) => break,
        }
        bytes = rest;
    }
    logins
}

/// Two logins by each mechanism, in both framings. Those by SCRAM cannot know the nonce, and so fail at the end.
pub fn seeds() -> Vec<Vec<u8>> {
    let framed =
        |parts: &[&[u8]]| [&(parts.concat().len() as u32).to_be_bytes()[..], &parts.concat()].concat();
    let request =
        |key: u8, version: u8, body: &[u8]| framed(&[&[0, key, 0, version, 0, 0, 0, 1, 0, 0], body]);
    let signature = URL_SAFE_NO_PAD.encode(KEY.sign(SIGNED.as_bytes()));
    let bearer = format!("n,a=alice,\x01auth=Bearer {}.{signature}\x01pool=p\x01\x01", *SIGNED);
    let login = |(mechanism, version): (Mechanism, u8)| {
        let name = mechanism.name().as_bytes();
        let tokens: &[&str] = match mechanism {
            Mechanism::Plain => &["\0alice\0open"],
            Mechanism::OAuthBearer => &[&bearer],
            _ => &["n,a=alice,n=alice,r=abc", "c=bixhPWFsaWNlLA==,r=abc,p=AAAA"],
        };
        let mut frames =
            vec![request(18, 0, &[]), request(17, version, &[&[0, name.len() as u8], name].concat())];
        let bare = tokens.iter().map(|token| framed(&[token.as_bytes()]));
        frames.extend(bare.map(|token| if version == 0 { token } else { request(36, 1, &token) }));
        [frames.concat(), frames[1..].concat()].concat()
    };
    Mechanism::ALL.into_iter().flat_map(|mechanism| [(mechanism, 0), (mechanism, 1)]).map(login).collect()
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_seeds_log_in_and_with_kafkas_headers_do_so_again() {
        assert_eq!(Vec::from_iter(seeds().iter().map(|seed| count_logins(seed))), [1, 2, 0, 0, 0, 0, 1, 2]);
    }

    proptest! {
        #![proptest_config(crate::protocol::seeded_cases(200))]

        #[test]
        fn a_damaged_login_admits_nobody_without_the_password_or_the_token(edits in vec((any::<usize>(), any::<u8>()), 0..3)) {
            for mut seed in seeds() {
                let len = seed.len();
                edits.iter().for_each(|(at, byte)| seed[at % len] = *byte);
                count_logins(&seed);
            }
        }
    }
}
