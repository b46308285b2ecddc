//! The one stream of random numbers that a seed gives, and the hashers and UUIDs that draw on it.

use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};

use foldhash::quality::{FixedState, FoldHasher};
use uuid::Uuid;

use super::is_simulated;

thread_local! {
    static STATE: Cell<u64> = const { Cell::new(0) };
}

pub(super) fn start(seed: u64) {
    STATE.set(seed);
    // Neighbouring seeds must not give one stream at two offsets.
    STATE.set(u64());
}

/// SplitMix64 in a simulation.
pub fn u64() -> u64 {
    if !is_simulated() {
        return RandomState::new().hash_one(0);
    }
    STATE.set(STATE.get().wrapping_add(0x9e37_79b9_7f4a_7c15));
    let mixed = (STATE.get() ^ (STATE.get() >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ (mixed >> 31)
}

/// 0 if `limit` is.
pub fn below(limit: u64) -> u64 {
    ((u128::from(u64()) * u128::from(limit)) >> 64) as u64
}

pub fn chance(probability: f64) -> bool {
    ((u64() >> 11) as f64) < probability * (1u64 << 53) as f64
}

pub(super) fn one_of<T: Copy>(choices: &[T]) -> T {
    choices[below(choices.len() as u64) as usize]
}

pub fn uuid() -> Uuid {
    let bytes = (u128::from(u64()) << 64 | u128::from(u64())).to_be_bytes();
    uuid::Builder::from_random_bytes(bytes).into_uuid()
}

pub fn fill_secret(bytes: &mut [u8]) {
    bytes.fill_with(|| u64() as u8);
}

/// Each map has an order of its own, as in production, but the seed decides it.
#[derive(Clone, Debug)]
pub struct FastState(FixedState);

pub type KeyedState = FastState;
pub type HashMap<K, V> = std::collections::HashMap<K, V, FastState>;
pub type HashSet<T> = std::collections::HashSet<T, FastState>;

impl Default for FastState {
    fn default() -> Self {
        Self(FixedState::with_seed(u64()))
    }
}

impl BuildHasher for FastState {
    type Hasher = FoldHasher<'static>;

    fn build_hasher(&self) -> Self::Hasher {
        self.0.build_hasher()
    }
}
