//! The values of a load's records: made up, or from a file.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::tools::bench::engine::STAMP_BYTES;
use crate::tools::bench::units::size;
use crate::tools::bench::{Context, Result, fail};

const MAX_BYTES: u64 = 256 << 20;

/// At least one value. Each has room for a stamp.
#[derive(Debug, Default)]
pub struct Values {
    bytes: Vec<u8>,
    ends: Vec<usize>,
    longest: usize,
}

impl Values {
    /// Each is random bytes, and then text for its last `compressible_percent`. There are fewer than `count` if
    /// they would pass the limit.
    pub fn made_up(count: u64, length: usize, compressible_percent: u8) -> Self {
        let (mut values, mut value, mut random) =
            (Self::default(), vec![0; length], fastrand::Rng::with_seed(9092));
        let noise = length * usize::from(100 - compressible_percent) / 100;
        value[noise..]
            .iter_mut()
            .zip(b"spool bench ".iter().cycle())
            .for_each(|(byte, letter)| *byte = *letter);
        for _ in 0..count.min(MAX_BYTES / length as u64).max(1) {
            random.fill(&mut value[..noise]);
            values.push(&value);
        }
        values
    }

    /// One for each line that is not empty.
    pub fn of_lines(path: &Path) -> Result<Self> {
        let bytes = read(path)?;
        let (text, _, has_errors) = encoding_rs::UTF_8.decode(&bytes);
        if has_errors {
            fail!("--payload-file {} is not UTF-8; save it so, or give it as --payload-data", path.display());
        }
        let mut values = Self::default();
        for line in text.split(['\r', '\n']).filter(|line| !line.is_empty()) {
            values.push(line.as_bytes());
            if values.bytes.len() as u64 > MAX_BYTES {
                fail!("the values of --payload-file {} take over {}", path.display(), size(MAX_BYTES));
            }
        }
        if values.ends.is_empty() {
            fail!("--payload-file {} has no line with text", path.display());
        }
        Ok(values)
    }

    /// One for each whole piece of `length` bytes.
    pub fn of_pieces(path: &Path, length: u64) -> Result<Self> {
        let (bytes, mut values) = (read(path)?, Self::default());
        if (bytes.len() as u64) < length {
            let (path, has) = (path.display(), size(bytes.len() as u64));
            fail!(
                "--payload-data {path} has {has}, which is less than the --record-size of {}",
                size(length)
            );
        }
        bytes.chunks_exact(length as usize).for_each(|piece| values.push(piece));
        Ok(values)
    }

    fn push(&mut self, value: &[u8]) {
        let (start, length) = (self.bytes.len(), value.len().max(STAMP_BYTES));
        self.bytes.extend_from_slice(value);
        self.bytes.resize(start + length, b' ');

        self.ends.push(start + length);
        self.longest = self.longest.max(length);
    }

    /// The value at `turn`, which moves on to the next, and from the last to the first.
    pub fn next(&self, turn: &mut usize) -> &[u8] {
        let value = &self.bytes[turn.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[*turn]];
        *turn = if *turn + 1 == self.ends.len() { 0 } else { *turn + 1 };
        value
    }

    /// The most that `count` values in a row can take.
    pub fn most_bytes_in(&self, count: u64) -> u64 {
        let (all, total) = (self.ends.len(), self.bytes.len());
        let (rounds, rest) = (count / all as u64, (count % all as u64) as usize);
        let end = |index: usize| self.ends[index % all] + index / all * total;
        let most = (0..all).map(|before| end(before + rest) - end(before)).max().unwrap_or(0);
        rounds.saturating_mul(total as u64).saturating_add(most as u64)
    }

    pub fn longest(&self) -> usize {
        self.longest
    }

    pub fn mean_length(&self) -> u64 {
        (self.bytes.len() as f64 / self.ends.len() as f64).round() as u64
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let outcome = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    outcome.context(|| format!("cannot read the payloads in {}", path.display()))?;
    if bytes.len() as u64 > MAX_BYTES {
        fail!("a file of payloads can have at most {}, and {} is larger", size(MAX_BYTES), path.display());
    }
    Ok(bytes)
}
