//! Walks a request's shape, without allocating, before the `kafka-protocol` crate decodes it.
//!
//! That decoder holds an array count only to the bytes that are left, and reserves tens of bytes for each element.
//! So one large request could take gigabytes. After the walk, every count is backed by real elements, and their
//! total is bounded.

#[cfg(any(test, fuzzing))]
pub mod samples;

use super::wire::{Malformed, Reader};

/// The most array elements and tagged fields in one request. Each costs memory once decoded.
pub const MAX_ELEMENTS: usize = 250_000;

/// Handlers pair a name with each element under it, so a long name multiplies their work. An
/// element counts once more for each so many bytes of the strings that precede its array.
const TEXT_BYTES_PER_ELEMENT: usize = 256;

pub const TOO_MANY_ELEMENTS: Malformed = Malformed("it has more than 250000 array elements");

#[derive(Clone, Copy)]
pub enum Kind {
    Fixed(usize),
    Text,
    Bytes,
    /// A byte that says whether the value follows.
    Nullable(&'static Kind),
    Array(&'static Kind),
    Struct(&'static [Field]),
}

/// A field, and the first and last version that has it.
pub struct Field {
    pub first: i16,
    pub last: i16,
    pub tag: Option<u32>,
    pub kind: Kind,
}

/// Checks a request's body, and returns how many elements it has.
pub fn check(shape: &'static [Field], version: i16, flexible: bool, body: &[u8]) -> Result<usize, Malformed> {
    let mut walk = Walk { version, elements: 0, weight: 1 };
    walk.value(Kind::Struct(shape), &mut Reader::new(body, flexible))?;
    Ok(walk.elements)
}

struct Walk {
    version: i16,
    elements: usize,
    /// What one element counts for, here.
    weight: usize,
}

impl Walk {
    fn count(&mut self, elements: usize) -> Result<usize, Malformed> {
        self.elements += elements * self.weight;
        if self.elements > MAX_ELEMENTS { Err(TOO_MANY_ELEMENTS) } else { Ok(elements) }
    }

    fn value(&mut self, kind: Kind, reader: &mut Reader) -> Result<(), Malformed> {
        match kind {
            Kind::Fixed(len) => reader.take(len).map(drop),
            Kind::Text => {
                self.weight += reader.nullable_string()?.map_or(0, <[u8]>::len) / TEXT_BYTES_PER_ELEMENT;
                Ok(())
            }
            Kind::Bytes => reader.nullable_bytes().map(drop),
            Kind::Nullable(value) if reader.u8()? == 1 => self.value(*value, reader),
            Kind::Nullable(_) => Ok(()),
            Kind::Array(element) => {
                let count = self.count(reader.nullable_array_len()?.unwrap_or(0))?;
                let weight = self.weight;
                (0..count).try_for_each(|_| self.value(*element, reader).map(|()| self.weight = weight))
            }
            Kind::Struct(fields) => self.structure(fields, reader),
        }
    }

    fn structure(&mut self, fields: &[Field], reader: &mut Reader) -> Result<(), Malformed> {
        let version = self.version;
        let present = || fields.iter().filter(|field| (field.first..=field.last).contains(&version));
        for field in present().filter(|field| field.tag.is_none()) {
            self.value(field.kind, reader)?;
        }
        if !reader.is_flexible() {
            return Ok(());
        }
        for _ in 0..reader.unsigned_varint()? {
            // An unknown tag is kept in a B-tree node, which is the size of several elements.
            self.count(4)?;
            let tag = reader.unsigned_varint()?;
            let len = reader.unsigned_varint()?;
            let mut contents = Reader::new(reader.take(len as usize)?, true);
            // The decoder ignores the length of a tag that it knows, so the two must agree.
            if let Some(field) = present().find(|field| field.tag == Some(tag)) {
                self.value(field.kind, &mut contents)?;
                if !contents.rest().is_empty() {
                    return Err(Malformed("a tagged field is longer than its value"));
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::*;
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::samples::*;
    use super::*;
    use crate::protocol::apis::Api;

    #[test]
    fn every_shape_matches_the_decoder_and_no_prefix_passes() {
        for (api, version, body) in samples() {
            assert!(guard(api, version, &body).is_ok(), "{:?} v{version}", api.key);
            assert_eq!(decoder_leaves(api.key, version, &body), Some(0), "{:?} v{version}", api.key);
            for len in 0..body.len() {
                assert!(guard(api, version, &body[..len]).is_err(), "{:?} v{version} cut to {len}", api.key);
            }
        }
    }

    /// Once the second half of this fails, the decoder may no longer need a guard.
    #[test]
    fn the_decoder_alone_refuses_a_count_beyond_the_body_and_still_multiplies_a_body() {
        use kafka_protocol::protocol::Decodable;
        assert_eq!(decoder_leaves(ApiKey::Metadata, 1, &[0x7f, 0xff, 0xff, 0xff, 0, 0]), None);
        assert_eq!(decoder_leaves(ApiKey::Metadata, 9, &[0xff, 0xff, 0xff, 0xff, 0x07, 0, 0]), None);
        let count = MAX_ELEMENTS + 1;
        let body = [&(count as i32).to_be_bytes()[..], &vec![0; 2 * count]].concat();
        let topics = MetadataRequest::decode(&mut &body[..], 1).unwrap().topics.unwrap();
        assert!(size_of_val(&topics[..]) > 30 * body.len());
    }

    #[test]
    fn counts_are_bounded() {
        let metadata = Api::find(ApiKey::Metadata as i16).unwrap();
        assert!(guard(metadata, 1, &[0x7f, 0xff, 0xff, 0xff]).is_err());
        let mut body = (MAX_ELEMENTS as i32 + 1).to_be_bytes().to_vec();
        body.resize(4 + 2 * (MAX_ELEMENTS + 1), 0);
        assert_eq!(guard(metadata, 1, &body), Err(TOO_MANY_ELEMENTS));
    }

    #[test]
    fn elements_under_a_long_name_count_for_more() {
        let count = |name_len: usize, partitions: usize| {
            let topic = list_offsets_request::ListOffsetsTopic::default()
                .with_name(TopicName("x".repeat(name_len).into()))
                .with_partitions(vec![Default::default(); partitions]);
            let (request, mut body) = (ListOffsetsRequest::default().with_topics(vec![topic; 2]), Vec::new());
            kafka_protocol::protocol::Encodable::encode(&request, &mut body, 1).unwrap();
            guard(Api::find(ApiKey::ListOffsets as i16).unwrap(), 1, &body)
        };
        assert_eq!(count(249, 2000), Ok(4002));
        assert_eq!(count(512, 10), Ok(62));
        assert_eq!(count(32_000, 2000), Err(TOO_MANY_ELEMENTS));
    }

    proptest! {
        #![proptest_config(crate::protocol::seeded_cases(200))]

        #[test]
        fn the_guard_and_the_decoder_end_at_the_same_byte(edits in vec((any::<usize>(), any::<u8>()), 1..4)) {
            for (api, version, mut body) in samples().into_iter().filter(|sample| !sample.2.is_empty()) {
                for (at, byte) in &edits {
                    let at = at % body.len();
                    body[at] = *byte;
                }
                if guard(api, version, &body).is_ok()
                    && let Some(left) = decoder_leaves(api.key, version, &body)
                {
                    let used = body.len() - left;
                    prop_assert!(guard(api, version, &body[..used]).is_ok());
                    prop_assert!(guard(api, version, &body[..used - 1]).is_err());
                }
            }
        }
    }
}
