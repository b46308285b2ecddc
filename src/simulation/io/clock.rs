//! Virtual time. It passes between the turns of threads, and stands still during one.

use std::cell::Cell;
use std::ops::{Add, AddAssign, Sub, SubAssign};
use std::sync::LazyLock;
pub use std::time::Duration;
use std::time::{self, SystemTime, UNIX_EPOCH};

use super::{is_simulated, this_machine};

/// The wall clock at the start of every simulation.
const START_OF_WALL_CLOCK: Duration = Duration::from_secs(1_800_000_000);
/// A thread that reads the clock more often in one turn may be waiting for it, so each further reading takes time.
const FREE_READINGS: u32 = 500;
const READING_NS: u64 = 1000;
const MAX_READINGS: u32 = 20_000_000;

/// Later than any real reading, so that an origin which some static took from the real clock lies before it.
static ORIGIN: LazyLock<time::Instant> =
    LazyLock::new(|| time::Instant::now() + Duration::from_secs(365 * 86_400));

thread_local! {
    static NOW_NS: Cell<u64> = const { Cell::new(0) };
    static READINGS: Cell<u32> = const { Cell::new(0) };
}

/// The time since the simulation began.
pub fn now() -> Duration {
    Duration::from_nanos(now_ns())
}

pub(super) fn now_ns() -> u64 {
    NOW_NS.get()
}

pub(super) fn begin_turn(at_ns: u64) {
    NOW_NS.set(at_ns);
    READINGS.set(0);
}

/// Saturates at some centuries.
pub(super) fn nanos(time: Duration) -> u64 {
    time.as_nanos().min(u128::from(u64::MAX / 4)) as u64
}

fn read() -> Duration {
    let readings = READINGS.replace(READINGS.get() + 1);
    if readings > FREE_READINGS {
        assert!(readings != MAX_READINGS, "this thread spins, and never waits");
        NOW_NS.set(now_ns() + READING_NS);
    }
    now()
}

pub fn wall_now() -> SystemTime {
    let Some(machine) = this_machine() else { return SystemTime::now() };
    let (true_time, offset_ms) = (UNIX_EPOCH + START_OF_WALL_CLOCK + read(), machine.clock_offset_ms());
    let offset = Duration::from_millis(offset_ms.unsigned_abs());
    if offset_ms < 0 { true_time - offset } else { true_time + offset }
}

/// A type of its own, so that a reading of the real clock cannot be mixed with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Instant(time::Instant);

impl Instant {
    pub fn now() -> Self {
        Self(if is_simulated() { *ORIGIN + read() } else { time::Instant::now() })
    }

    pub fn elapsed(&self) -> Duration {
        Self::now() - *self
    }

    pub fn duration_since(&self, earlier: Self) -> Duration {
        self.0.duration_since(earlier.0)
    }

    pub fn saturating_duration_since(&self, earlier: Self) -> Duration {
        self.0.saturating_duration_since(earlier.0)
    }

    pub fn checked_duration_since(&self, earlier: Self) -> Option<Duration> {
        self.0.checked_duration_since(earlier.0)
    }

    pub fn checked_add(&self, time: Duration) -> Option<Self> {
        self.0.checked_add(time).map(Self)
    }

    pub fn checked_sub(&self, time: Duration) -> Option<Self> {
        self.0.checked_sub(time).map(Self)
    }
}

impl From<Instant> for time::Instant {
    fn from(instant: Instant) -> Self {
        instant.0
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, time: Duration) -> Self {
        Self(self.0 + time)
    }
}

impl AddAssign<Duration> for Instant {
    fn add_assign(&mut self, time: Duration) {
        self.0 += time;
    }
}

impl Sub<Duration> for Instant {
    type Output = Self;

    fn sub(self, time: Duration) -> Self {
        Self(self.0 - time)
    }
}

impl SubAssign<Duration> for Instant {
    fn sub_assign(&mut self, time: Duration) {
        self.0 -= time;
    }
}

impl Sub for Instant {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        self.duration_since(earlier)
    }
}
