//! Frames: a 32-bit size, a header, and a body.

use bytes::Bytes;
use kafka_protocol::messages::ResponseHeader;
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request};

use super::apis::{Api, ApiKey};
use super::wire::{Malformed, Reader, Writer};

/// The bytes of a frame's size field.
pub const PREFIX_LEN: usize = 4;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("it began a TLS handshake on a listener without TLS")]
    Tls,
    #[error("it announced a request of {size} bytes, and socket.request.max.bytes is {limit}")]
    Size { size: i32, limit: usize },
    #[error("it sent API key {0}, which this broker does not serve")]
    UnknownApi(i16),
    #[error("it sent version {1} of {0:?}, which this broker does not serve")]
    UnknownVersion(ApiKey, i16),
    #[error("there is no memory for its request of {0} bytes")]
    NoMemory(usize),
    #[error("its request is malformed: {0}")]
    Malformed(#[from] Malformed),
    #[error("its request cannot be decoded: {0}")]
    Undecodable(String),
}

/// The size of the frame that starts `bytes`, less its prefix, once the prefix is there.
pub fn announced_size(bytes: &[u8], limit: usize) -> Result<Option<usize>, FrameError> {
    let Some(prefix) = bytes.first_chunk::<PREFIX_LEN>() else { return Ok(None) };
    let size = i32::from_be_bytes(*prefix);
    match usize::try_from(size) {
        Ok(size) if size <= limit => Ok(Some(size)),
        _ if prefix.starts_with(&[0x16, 0x03]) => Err(FrameError::Tls),
        _ => Err(FrameError::Size { size, limit }),
    }
}

#[derive(Clone, Copy)]
pub struct RequestHeader {
    pub api: &'static Api,
    pub version: i16,
    pub correlation_id: i32,
}

impl RequestHeader {
    /// Splits a frame, less its prefix, into header and body. Only ApiVersions passes at a version
    /// that is not served, since that is how a client learns which are.
    pub fn parse(frame: &[u8]) -> Result<(Self, &[u8]), FrameError> {
        let mut reader = Reader::new(frame, false);
        let (key, version, correlation_id) = (reader.i16()?, reader.i16()?, reader.i32()?);
        let api = Api::find(key).ok_or(FrameError::UnknownApi(key))?;
        let header = Self { api, version, correlation_id };
        if !header.is_served() {
            return match api.key {
                ApiKey::ApiVersions => Ok((header, &[])),
                key => Err(FrameError::UnknownVersion(key, version)),
            };
        }
        // The client id keeps its classic encoding in flexible versions.
        reader.nullable_string()?;
        let mut reader = Reader::new(reader.rest(), header.is_flexible());
        reader.skip_tags()?;
        Ok((header, reader.rest()))
    }

    /// The client id in a frame that `parse` has taken. It may not be UTF-8.
    pub fn client_id(frame: &[u8]) -> &[u8] {
        let mut reader = Reader::new(frame, false);
        reader.take(8).and_then(|_| reader.string()).unwrap_or_default()
    }

    pub fn is_served(&self) -> bool {
        self.api.versions.contains(&self.version)
    }

    pub fn is_flexible(&self) -> bool {
        self.version >= self.api.flexible_from
    }

    /// Appends a reply frame to `out`. `body` writes the body, and returns how many more bytes of
    /// it will be sent from elsewhere.
    pub fn write_reply(&self, out: &mut Vec<u8>, body: impl FnOnce(&mut Vec<u8>) -> usize) {
        let start = out.len();
        let mut writer = Writer::new(out, self.is_flexible() && self.api.key != ApiKey::ApiVersions);
        writer.i32(0);
        writer.i32(self.correlation_id);
        writer.no_tags();
        let elsewhere = body(out);
        let size = (out.len() - start - PREFIX_LEN + elsewhere) as i32;
        out[start..start + PREFIX_LEN].copy_from_slice(&size.to_be_bytes());
    }

    /// A whole reply frame for `message`.
    pub fn encode_reply(&self, message: &impl Encodable) -> Result<Vec<u8>, String> {
        let (mut out, mut outcome) = (Vec::with_capacity(128), Ok(()));
        self.write_reply(&mut out, |out| {
            outcome = message.encode(out, self.version);
            0
        });
        outcome
            .map(|()| out)
            .map_err(|error| format!("its {:?} reply cannot be encoded: {error}", self.api.key))
    }
}

/// Appends the frame of a flexible request that this broker sends another.
pub fn write_request(
    key: ApiKey,
    version: i16,
    correlation_id: i32,
    out: &mut Vec<u8>,
    body: impl FnOnce(&mut Writer),
) {
    let start = begin_request(key as i16, version, correlation_id, "spool", true, out);
    body(&mut Writer::new(out, true));
    set_size(&mut out[start..]);
}

/// Appends the frame of a request that the `kafka-protocol` crate encodes.
pub fn encode_request<R: Request>(
    request: &R,
    version: i16,
    correlation_id: i32,
    client_id: &str,
    out: &mut Vec<u8>,
) -> Result<(), String> {
    let is_flexible = R::header_version(version) >= 2;
    let start = begin_request(R::KEY, version, correlation_id, client_id, is_flexible, out);
    request.encode(out, version).map_err(|error| error.to_string())?;
    set_size(&mut out[start..]);
    Ok(())
}

/// Decodes a frame, less its prefix, that answers such a request. The error says what the frame is instead.
pub fn decode_reply<R: Request>(
    mut frame: Bytes,
    version: i16,
    correlation_id: i32,
) -> Result<R::Response, String> {
    let header = ResponseHeader::decode(&mut frame, R::Response::header_version(version));
    if !header.is_ok_and(|header| header.correlation_id == correlation_id) {
        return Err("a reply to no request".to_owned());
    }
    R::Response::decode(&mut frame, version)
        .map_err(|error| format!("a reply that does not decode ({error})"))
}

/// Appends room for the size, and the header. Returns where the frame starts.
fn begin_request(key: i16, version: i16, id: i32, client: &str, flexible: bool, out: &mut Vec<u8>) -> usize {
    let start = out.len();
    let mut header = Writer::new(out, false);
    header.i32(0);
    header.i16(key);
    header.i16(version);
    header.i32(id);
    header.string(client.as_bytes());
    Writer::new(out, flexible).no_tags();
    start
}

/// Fills in the prefix of a whole frame.
pub fn set_size(frame: &mut [u8]) {
    let size = (frame.len() - PREFIX_LEN) as i32;
    frame[..PREFIX_LEN].copy_from_slice(&size.to_be_bytes());
}

#[cfg(test)]
mod tests {
    use kafka_protocol::protocol::StrBytes;
    use proptest::prelude::*;

    use super::*;
    use crate::protocol::apis::SERVED;

    #[test]
    fn headers_agree_with_the_codec_at_every_version() {
        for api in SERVED {
            for version in api.versions.clone() {
                let mut frame = Vec::new();
                kafka_protocol::messages::RequestHeader::default()
                    .with_request_api_key(api.key as i16)
                    .with_request_api_version(version)
                    .with_correlation_id(7)
                    .with_client_id(Some(StrBytes::from_static_str("me")))
                    .encode(&mut frame, api.key.request_header_version(version))
                    .unwrap();
                frame.extend(b"body");
                let (header, body) = RequestHeader::parse(&frame).unwrap();
                assert_eq!((header.correlation_id, body), (7, &b"body"[..]));
                let mut reply = Vec::new();
                header.write_reply(&mut reply, |_| 0);
                assert_eq!(reply.len(), 8 + api.key.response_header_version(version) as usize);
            }
        }
    }

    #[test]
    fn sizes_are_checked() {
        assert_eq!(announced_size(&[0, 0, 0], 10), Ok(None));
        assert_eq!(announced_size(&[0, 0, 0, 10], 10), Ok(Some(10)));
        assert_eq!(announced_size(&[0, 0, 0, 11], 10), Err(FrameError::Size { size: 11, limit: 10 }));
        assert_eq!(announced_size(&[0xff; 4], 10), Err(FrameError::Size { size: -1, limit: 10 }));
        assert_eq!(announced_size(&[0x16, 3, 1, 2], 10), Err(FrameError::Tls));
    }

    proptest! {
        #![proptest_config(crate::protocol::seeded_cases(2000))]

        #[test]
        fn any_bytes_give_an_error_or_a_served_header(key in 0..24i16, version in -1..20i16, rest: Vec<u8>) {
            let frame = [&key.to_be_bytes()[..], &version.to_be_bytes(), &rest].concat();
            if let Ok((header, body)) = RequestHeader::parse(&frame) {
                prop_assert!(header.is_served() || header.api.key == ApiKey::ApiVersions);
                prop_assert!(frame.ends_with(body));
            }
        }
    }
}
