//! The protocol's primitive types, in their classic and flexible (compact) encodings.

use uuid::Uuid;

/// Why some bytes are not what they claim to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub &'static str);

pub const TRUNCATED: Malformed = Malformed("it ends in the middle of a field");

/// Gives a struct `write` and `read`: its fields in this order, each coded by the method of that name.
macro_rules! layout {
    ($name:ident { $($field:ident: $method:ident),* $(,)? }) => {
        impl $name {
            pub fn write(&self, writer: &mut $crate::protocol::wire::Writer) {
                $(writer.$method(self.$field);)*
            }

            pub fn read(
                reader: &mut $crate::protocol::wire::Reader,
            ) -> Result<Self, $crate::protocol::wire::Malformed> {
                Ok(Self { $($field: reader.$method()?),* })
            }
        }
    };
}
pub(crate) use layout;

/// Gives [`Reader`] and [`Writer`] a method for each of these big-endian integers, named after its type.
macro_rules! integers {
    ($($integer:ident),*) => {$(
        impl Reader<'_> {
            pub fn $integer(&mut self) -> Result<$integer, Malformed> {
                self.fixed().map($integer::from_be_bytes)
            }
        }

        impl Writer<'_> {
            pub fn $integer(&mut self, value: $integer) {
                self.raw(&value.to_be_bytes());
            }
        }
    )*};
}
integers!(i16, i32, u32, i64, u64);

/// Reads fields off the front of a slice, without allocating.
#[derive(Clone)]
pub struct Reader<'a> {
    rest: &'a [u8],
    flexible: bool,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8], flexible: bool) -> Self {
        Self { rest: bytes, flexible }
    }

    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    pub fn is_flexible(&self) -> bool {
        self.flexible
    }

    #[inline]
    pub fn take(&mut self, len: usize) -> Result<&'a [u8], Malformed> {
        self.rest.split_off(..len).ok_or(TRUNCATED)
    }

    #[inline]
    fn fixed<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (head, rest) = self.rest.split_first_chunk().ok_or(TRUNCATED)?;
        self.rest = rest;
        Ok(*head)
    }

    #[inline]
    pub fn u8(&mut self) -> Result<u8, Malformed> {
        self.fixed().map(u8::from_be_bytes)
    }

    pub fn bool(&mut self) -> Result<bool, Malformed> {
        Ok(self.u8()? != 0)
    }

    pub fn uuid(&mut self) -> Result<Uuid, Malformed> {
        self.fixed().map(Uuid::from_bytes)
    }

    pub fn unsigned_varint(&mut self) -> Result<u32, Malformed> {
        let value = read_varint(5, || self.u8())?;
        u32::try_from(value).map_err(|_| Malformed("a varint is too large"))
    }

    /// A length in the compact encoding, or else the one that `classic` reads. `None` is null.
    fn length(
        &mut self,
        classic: fn(&mut Self) -> Result<i32, Malformed>,
    ) -> Result<Option<usize>, Malformed> {
        let len = if self.flexible { i64::from(self.unsigned_varint()?) - 1 } else { classic(self)?.into() };
        match usize::try_from(len) {
            Ok(len) if len <= self.rest.len() => Ok(Some(len)),
            Ok(_) => Err(Malformed("a length or count is larger than the bytes that follow it")),
            Err(_) if len == -1 => Ok(None),
            Err(_) => Err(Malformed("a length or count is negative")),
        }
    }

    /// A string's bytes, which may not be UTF-8.
    pub fn nullable_string(&mut self) -> Result<Option<&'a [u8]>, Malformed> {
        match self.length(|reader| reader.i16().map(i32::from))? {
            Some(len) if len > i16::MAX as usize => Err(Malformed("a string is longer than 32767 bytes")),
            len => len.map(|len| self.take(len)).transpose(),
        }
    }

    pub fn string(&mut self) -> Result<&'a [u8], Malformed> {
        self.nullable_string()?.ok_or(Malformed("a required string is null"))
    }

    pub fn nullable_text(&mut self) -> Result<Option<&'a str>, Malformed> {
        self.nullable_string()?
            .map(str::from_utf8)
            .transpose()
            .map_err(|_| Malformed("a string is not UTF-8"))
    }

    pub fn text(&mut self) -> Result<&'a str, Malformed> {
        self.nullable_text()?.ok_or(Malformed("a required string is null"))
    }

    pub fn nullable_bytes(&mut self) -> Result<Option<&'a [u8]>, Malformed> {
        self.length(Self::i32)?.map(|len| self.take(len)).transpose()
    }

    /// An array's count, which is never more than the bytes left.
    pub fn nullable_array_len(&mut self) -> Result<Option<usize>, Malformed> {
        self.length(Self::i32)
    }

    pub fn array_len(&mut self) -> Result<usize, Malformed> {
        self.nullable_array_len()?.ok_or(Malformed("a required array is null"))
    }

    pub fn array<T, All: FromIterator<T>>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<T, Malformed>,
    ) -> Result<All, Malformed> {
        (0..self.array_len()?).map(|_| item(self)).collect()
    }

    /// Passes over the tagged fields that end a flexible structure.
    pub fn skip_tags(&mut self) -> Result<(), Malformed> {
        self.tag(0).map(drop)
    }

    /// The same, and returns the contents of the field `wanted`, if it is among them.
    pub fn tag(&mut self, wanted: u32) -> Result<Option<Self>, Malformed> {
        let (count, mut found) = (if self.flexible { self.unsigned_varint()? } else { 0 }, None);
        if count > 1024 {
            return Err(Malformed("a structure has more than 1024 tagged fields"));
        }
        for _ in 0..count {
            let (tag, len) = (self.unsigned_varint()?, self.unsigned_varint()?);
            let contents = self.take(len as usize)?;
            if tag == wanted {
                found = Some(Self::new(contents, true));
            }
        }
        Ok(found)
    }
}

/// Decodes a base-128 integer of at most `most_bytes` bytes.
#[inline]
pub fn read_varint<E: From<Malformed>>(
    most_bytes: u32,
    mut next: impl FnMut() -> Result<u8, E>,
) -> Result<u64, E> {
    let mut value = 0;
    for index in 0..most_bytes {
        let byte = next()?;
        value |= u64::from(byte & 0x7f) << (7 * index);
        if byte < 0x80 {
            return Ok(value);
        }
    }
    Err(Malformed("a varint is too long").into())
}

pub fn write_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// Appends fields to a buffer.
pub struct Writer<'a> {
    out: &'a mut Vec<u8>,
    flexible: bool,
}

impl<'a> Writer<'a> {
    pub fn new(out: &'a mut Vec<u8>, flexible: bool) -> Self {
        Self { out, flexible }
    }

    /// How many bytes the buffer holds.
    pub fn position(&self) -> usize {
        self.out.len()
    }

    #[inline]
    pub fn raw(&mut self, bytes: &[u8]) {
        self.out.extend_from_slice(bytes);
    }

    pub fn bool(&mut self, value: bool) {
        self.raw(&[value.into()]);
    }

    pub fn uuid(&mut self, value: Uuid) {
        self.raw(value.as_bytes());
    }

    /// The count of an array, or the length of a run of bytes. `None` is null.
    pub fn nullable_len(&mut self, len: Option<usize>) {
        if self.flexible {
            write_varint(self.out, len.map_or(0, |len| len as u64 + 1));
        } else {
            self.i32(len.map_or(-1, |len| len as i32));
        }
    }

    pub fn array_len(&mut self, len: usize) {
        self.nullable_len(Some(len));
    }

    pub fn array<T>(&mut self, items: impl ExactSizeIterator<Item = T>, mut item: impl FnMut(T, &mut Self)) {
        self.array_len(items.len());
        items.for_each(|each| item(each, self));
    }

    pub fn nullable_string(&mut self, text: Option<&[u8]>) {
        if self.flexible {
            self.nullable_len(text.map(<[u8]>::len));
        } else {
            self.i16(text.map_or(-1, |text| text.len() as i16));
        }
        self.raw(text.unwrap_or_default());
    }

    pub fn string(&mut self, text: &[u8]) {
        self.nullable_string(Some(text));
    }

    pub fn bytes(&mut self, bytes: &[u8]) {
        self.array_len(bytes.len());
        self.raw(bytes);
    }

    /// Ends a flexible structure that has one tagged field.
    pub fn one_tag(&mut self, tag: u8, contents: &[u8]) {
        self.raw(&[1, tag]);
        write_varint(self.out, contents.len() as u64);
        self.raw(contents);
    }

    /// Ends a structure with these tagged fields, which ascend. One that is not flexible must have none.
    pub fn tags<'b>(&mut self, fields: impl Iterator<Item = (u32, &'b [u8])> + Clone) {
        if self.flexible {
            write_varint(self.out, fields.clone().count() as u64);
        }
        for (tag, contents) in fields {
            write_varint(self.out, tag.into());
            write_varint(self.out, contents.len() as u64);
            self.raw(contents);
        }
    }

    /// Ends a structure that has no tagged fields.
    pub fn no_tags(&mut self) {
        if self.flexible {
            self.out.push(0);
        }
    }
}
