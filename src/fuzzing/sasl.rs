//! A login, against every mechanism. An input has no parts: it is a client's frames, each after its size.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use crate::config::{Mechanism, Offer, Secret};
use crate::metadata::Users;
use crate::protocol::frame::announced_size;
use crate::security::sasl::{Exchange, MAX_FRAME_BYTES, Mechanisms, Verdict};

pub fn run(mut bytes: &[u8]) {
    static MECHANISMS: LazyLock<Mechanisms> = LazyLock::new(|| {
        let users = BTreeMap::from([("alice".to_owned(), Secret::new("open"))]);
        Mechanisms::new(&Mechanism::ALL.map(|mechanism| Offer {
            mechanism,
            users: users.clone(),
            session_ms: 0,
        }))
    });
    let mut exchange = Exchange::default();
    while let Ok(Some(size)) = announced_size(bytes, MAX_FRAME_BYTES)
        && let Some((frame, rest)) = bytes[4..].split_at_checked(size)
    {
        match exchange.handle(frame, &MECHANISMS, &Users::new()).1 {
            Verdict::Continue => bytes = rest,
            Verdict::Admit(user, _) => {
                return assert!(user == "alice" && frame.windows(5).any(|part| part == b"\0open"));
            }
            Verdict::Refuse(_) => return,
        }
    }
}

/// Logins by each mechanism, in both framings. Those by SCRAM cannot know the nonce, and so fail at the end.
pub fn seeds() -> Vec<Vec<u8>> {
    let framed =
        |parts: &[&[u8]]| [&(parts.concat().len() as u32).to_be_bytes()[..], &parts.concat()].concat();
    let request =
        |key: u8, version: u8, body: &[u8]| framed(&[&[0, key, 0, version, 0, 0, 0, 1, 0, 0], body]);
    let login = |(mechanism, version): (Mechanism, u8)| {
        let name = mechanism.name().as_bytes();
        let tokens: &[&str] = match mechanism {
            Mechanism::Plain => &["\0alice\0open"],
            _ => &["n,a=alice,n=alice,r=abc", "c=bixhPWFsaWNlLA==,r=abc,p=AAAA"],
        };
        let mut frames =
            vec![request(18, 0, &[]), request(17, version, &[&[0, name.len() as u8], name].concat())];
        let bare = tokens.iter().map(|token| framed(&[token.as_bytes()]));
        frames.extend(bare.map(|token| if version == 0 { token } else { request(36, 1, &token) }));
        frames.concat()
    };
    Mechanism::ALL.into_iter().flat_map(|mechanism| [(mechanism, 0), (mechanism, 1)]).map(login).collect()
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::protocol::seeded_cases(200))]

        #[test]
        fn a_damaged_login_admits_nobody_without_the_password(edits in vec((any::<usize>(), any::<u8>()), 0..3)) {
            for mut seed in seeds() {
                let len = seed.len();
                edits.iter().for_each(|(at, byte)| seed[at % len] = *byte);
                run(&seed);
            }
        }
    }
}
