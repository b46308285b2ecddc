//! The last offset of each key, in a table of fixed size.
//!
//! A key is known by 128 bits of SipHash under a secret that is new for each table. Without the
//! secret no client can choose two keys that collide, which would let one delete the other's record.

use std::hash::BuildHasher;
use std::io;

use crate::io::background::ZeroedWords;
use crate::io::random::KeyedState;

/// Two words of digest, and the offset plus one. That is zero in a free slot.
const SLOT_WORDS: usize = 3;

pub struct KeyMap {
    words: ZeroedWords,
    secret: KeyedState,
    /// How many more keys fit. A quarter of the slots stay free, which keeps probing short.
    room: usize,
}

impl KeyMap {
    /// A table for `keys` keys, or for as many as `most_bytes` hold.
    pub fn new(keys: u64, most_bytes: usize) -> io::Result<Self> {
        let slots = keys.saturating_mul(2).min((most_bytes / (8 * SLOT_WORDS)) as u64).max(2) as usize;
        let words = ZeroedWords::new(slots * SLOT_WORDS)?;
        Ok(Self { words, secret: KeyedState::default(), room: slots * 3 / 4 })
    }

    /// The key's digest, and its slot or the free one where it belongs.
    fn find(&self, key: &[u8]) -> ([u64; 2], usize) {
        let digest = [0u8, 1].map(|half| self.secret.hash_one((half, key)));
        let slots = self.words.as_chunks::<SLOT_WORDS>().0;
        let mut index = (digest[0] % slots.len() as u64) as usize;
        while slots[index][2] != 0 && slots[index][..2] != digest {
            index = if index + 1 == slots.len() { 0 } else { index + 1 };
        }
        (digest, index)
    }

    /// Returns false, and changes nothing, if the key is new and the table is full.
    pub fn put(&mut self, key: &[u8], offset: i64) -> bool {
        let ([low, high], index) = self.find(key);
        let slot = &mut self.words.as_chunks_mut::<SLOT_WORDS>().0[index];
        if slot[2] == 0 {
            let Some(room) = self.room.checked_sub(1) else { return false };
            self.room = room;
        }
        *slot = [low, high, offset as u64 + 1];
        true
    }

    /// Whether the key has a record after `offset`.
    pub fn supersedes(&self, key: &[u8], offset: i64) -> bool {
        self.words[self.find(key).1 * SLOT_WORDS + 2] > offset as u64 + 1
    }
}
