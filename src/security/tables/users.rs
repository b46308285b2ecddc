//! What the cluster keeps of its users: their SCRAM credentials.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::acls::coded;

coded!(ScramHash { Sha256 = 1, Sha512 = 2 });

/// RFC 5802's record of a password. Nobody can log in with it.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Credential {
    pub iterations: u32,
    #[serde(with = "as_base64")]
    pub salt: Vec<u8>,
    #[serde(with = "as_base64")]
    pub stored_key: Vec<u8>,
    #[serde(with = "as_base64")]
    pub server_key: Vec<u8>,
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Credential")
    }
}

mod as_base64 {
    use base64::Engine;
    use base64::engine::general_purpose::STANDARD;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(bytes: &[u8], out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(&STANDARD.encode(bytes))
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(input: D) -> Result<Vec<u8>, D::Error> {
        STANDARD.decode(String::deserialize(input)?).map_err(serde::de::Error::custom)
    }
}

pub type Credentials = BTreeMap<ScramHash, Credential>;
/// By name. Each has a credential.
pub type Users = BTreeMap<Arc<str>, Arc<Credentials>>;
