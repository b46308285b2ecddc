//! Ids as Kafka prints them, and the id of a cluster, which may be any text.

use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use uuid::Uuid;

const MAX_BYTES: usize = 255;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterId {
    /// What nodes compare: the bytes that the text stands for in base64, or else its hash.
    pub uuid: Uuid,
    /// What clients are told.
    pub text: String,
}

impl ClusterId {
    /// The error completes a sentence that starts with the id's name.
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.is_empty() || text.len() > MAX_BYTES || text.contains(char::is_control) {
            return Err(format!("must be one line of 1 to {MAX_BYTES} bytes"));
        }
        let hash =
            || Uuid::from_slice(&digest(&SHA256, text.as_bytes()).as_ref()[..16]).expect("it has 16 bytes");
        Ok(Self { uuid: parse_id(text).unwrap_or_else(hash), text: text.to_owned() })
    }

    /// The text, unless it is how its UUID is printed anyway.
    pub fn name(&self) -> Option<&str> {
        Some(self.text.as_str()).filter(|text| *text != URL_SAFE_NO_PAD.encode(self.uuid))
    }
}

/// Kafka takes an id whose last character has bits to spare, and its own examples have such.
pub fn parse_id(text: &str) -> Option<Uuid> {
    let lenient = GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent);
    let bytes = GeneralPurpose::new(&base64::alphabet::URL_SAFE, lenient).decode(text).ok()?;
    Uuid::from_slice(&bytes).ok().filter(|id| !id.is_nil())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_line_is_an_id() {
        let id = |text| ClusterId::parse(text).unwrap();
        let (printed, spare) = (id("MkU3OEVBNTcwNTJENDM2Qg"), id("MkU3OEVBNTcwNTJENDM2Qk"));
        assert_eq!([printed.uuid, spare.uuid], [Uuid::from_bytes(*b"2E78EA57052D436B"); 2]);
        assert_eq!((printed.name(), spare.name()), (None, Some("MkU3OEVBNTcwNTJENDM2Qk")));
        // The hash is stored, so it can never change.
        assert_eq!(id("abc").uuid, Uuid::from_u128(0xba7816bf_8f01cfea_414140de_5dae2223));
        assert!(!id("AAAAAAAAAAAAAAAAAAAAAA").uuid.is_nil());
        assert!(ClusterId::parse("a\nb").is_err() && ClusterId::parse(&"a".repeat(256)).is_err());
    }
}
