//! The entry points of the fuzzers in `fuzz/`, and the valid inputs that they start from.
//!
//! An input is a list of parts, each a tag and its bytes. Lengths and checksums are put right before a parser
//! sees a part, unless its tag has [`RAW`], since a fuzzer could not get past them otherwise.

mod batch;
mod peer;
mod request;
mod sasl;
mod segment;

use std::path::Path;
use std::sync::LazyLock;

use crate::config::Settings;

pub struct Target {
    pub name: &'static str,
    /// Panics if the code does, or if it breaks a rule.
    pub run: fn(&[u8]),
    seeds: fn() -> Vec<Vec<u8>>,
}

pub const REQUEST: Target =
    Target { name: "request", run: |input| _ = request::serve(input), seeds: request::seeds };
pub const BATCH: Target =
    Target { name: "batch", run: |input| _ = batch::accepts(input), seeds: batch::seeds };
pub const SEGMENT: Target = Target { name: "segment", run: segment::run, seeds: segment::seeds };
pub const PEER: Target = Target { name: "peer", run: peer::run, seeds: peer::seeds };
pub const SASL: Target =
    Target { name: "sasl", run: |input| _ = sasl::count_logins(input), seeds: sasl::seeds };

impl Target {
    /// Writes the seeds into the folder that `SPOOL_FUZZ_SEEDS` names, if it is set.
    pub fn write_seeds(&self) {
        let Some(folder) = std::env::var_os("SPOOL_FUZZ_SEEDS") else { return };
        for (number, seed) in (self.seeds)().iter().enumerate() {
            let path = Path::new(&folder).join(format!("{}-{number}", self.name));
            std::fs::write(&path, seed).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        }
    }
}

/// Goes before each part. Unlike a length, it survives an insertion.
const SEPARATOR: &[u8] = b"\xfe\xfd|~";
const RAW: u8 = 0x80;
const NOW_MS: i64 = 1_000_000;

static SETTINGS: LazyLock<Settings> =
    LazyLock::new(|| crate::config::load(None, &[]).expect("the defaults are valid").0);

fn parts(input: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    let mut start = 0;
    memchr::memmem::find_iter(input, SEPARATOR).chain([input.len()]).filter_map(move |end| {
        let part = &input[std::mem::replace(&mut start, end + SEPARATOR.len())..end];
        part.split_first().map(|(tag, bytes)| (*tag, bytes))
    })
}

fn part(tag: u8, bytes: &[u8]) -> Vec<u8> {
    [SEPARATOR, &[tag], bytes].concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Random;

    /// Each target's `seeds` checks that they are valid. The inputs in `fuzz/regressions` once failed.
    #[test]
    fn each_target_takes_its_seeds_some_damaged_ones_and_its_past_failures() {
        let (regressions, mut random) =
            (Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/regressions"), Random(1));
        for target in [REQUEST, BATCH, SEGMENT, PEER, SASL] {
            let seeds = (target.seeds)();
            seeds.iter().for_each(|seed| (target.run)(seed));
            for mut seed in seeds.iter().cycle().take(100).cloned() {
                let at = random.below(seed.len());
                seed[at] = random.below(256) as u8;
                (target.run)(&seed);
            }
            for entry in std::fs::read_dir(regressions.join(target.name)).into_iter().flatten() {
                (target.run)(&std::fs::read(entry.unwrap().path()).unwrap());
            }
        }
    }
}
