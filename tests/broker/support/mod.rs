//! What the tests share: the broker's process, a raw client, batches, and a view of the data directory.

mod batch;
mod client;
mod cluster;
pub mod code;
mod decoded;
mod disk;
mod frames;
mod groups;
mod process;
mod requests;
mod transactions;

use std::fs::File;
use std::io::Write;
use std::net::TcpListener;
use std::time::{Duration, Instant, SystemTime};

pub use batch::*;
pub use client::*;
pub use cluster::*;
pub use decoded::*;
pub use disk::*;
pub use frames::*;
pub use groups::*;
pub use process::*;
pub use requests::*;
pub use transactions::*;

/// How long anything may take. Only a failing test waits this long, so it can allow for a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// A `max_wait_ms` beyond [`PATIENCE`]: a fetch that waits it out fails its test.
pub const FOR_EVER_MS: i32 = 600_000;

pub const HOUR_MS: i64 = 3_600_000;

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[allow(dead_code, reason = "for the other test programs that include this module")]
#[track_caller]
pub fn assert_says(text: &str, expected: &str) {
    assert!(text.contains(expected), "expected {expected:?} in:\n{text}");
}

/// Says that the calling test leaves something out, also in the file that `SPOOL_TEST_SKIPPED` names for `.ci/run`.
pub fn skip(reason: &str) {
    let line = format!("{} ({reason})\n", std::thread::current().name().unwrap_or("a test"));
    eprint!("skipped: {line}");
    if let Some(path) = std::env::var_os("SPOOL_TEST_SKIPPED") {
        File::options().create(true).append(true).open(path).unwrap().write_all(line.as_bytes()).unwrap();
    }
}

/// Whether loopback has an IPv6 address. If not, the calling test is reported as skipping that part.
pub fn has_ipv6() -> bool {
    TcpListener::bind("[::1]:0").inspect_err(|_| skip("its IPv6 part needs ::1")).is_ok()
}

pub fn now_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64
}

/// SplitMix64: a seed always gives the same numbers.
pub struct Random(pub u64);

impl Random {
    pub fn number(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.number() % bound as u64) as usize
    }
}

/// Bytes that differ for each seed and do not compress.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut random = Random(seed);
    let mut bytes = Vec::with_capacity(length + 8);
    while bytes.len() < length {
        bytes.extend_from_slice(&random.number().to_le_bytes());
    }
    bytes.truncate(length);
    bytes
}
