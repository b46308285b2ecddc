//! Takes DER apart and puts it together, one level at a time, and leaves the bytes below as they are.

use pkcs8::der::{AnyRef, Decode, Encode, Reader, SliceReader, TagNumber};
pub(super) use pkcs8::der::{Result, Tag};

pub(super) const fn explicit(number: u32) -> Tag {
    Tag::ContextSpecific { constructed: true, number: TagNumber(number) }
}

/// What follows the tag and the length.
pub(super) fn contents(element: &[u8]) -> Result<&[u8]> {
    Ok(AnyRef::from_der(element)?.value())
}

/// The elements within one, each with its tag and length.
pub(super) fn children(element: &[u8]) -> Result<Vec<&[u8]>> {
    let (mut reader, mut children) = (SliceReader::new(contents(element)?)?, Vec::new());
    while !reader.is_finished() {
        children.push(reader.tlv_bytes()?);
    }
    Ok(children)
}

/// The element that is reached by taking the child at each of these positions in turn.
pub(super) fn descendant<'a>(element: &'a [u8], path: &[usize]) -> Result<&'a [u8]> {
    path.iter().try_fold(element, |parent, position| {
        children(parent)?.get(*position).copied().ok_or(Tag::Sequence.length_error().into())
    })
}

pub(super) fn element(tag: Tag, contents: &[&[u8]]) -> Result<Vec<u8>> {
    AnyRef::new(tag, &contents.concat())?.to_der()
}
