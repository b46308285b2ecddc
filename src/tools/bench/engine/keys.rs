//! The keys of producers like Java's, and the partition of each.

use murmur2::{KAFKA_SEED, murmur2};

use super::encoder::Key;
use crate::tools::bench::load::{Clients, KeyOrder};

/// A key's number in hexadecimal digits.
pub fn text_of(key: u32) -> Key {
    std::array::from_fn(|digit| b"0123456789abcdef"[(key >> (28 - 4 * digit)) as usize & 0xf])
}

/// As Java's default partitioner.
pub fn partition_of(key: u32, partitions: u32) -> u32 {
    (murmur2(&text_of(key), KAFKA_SEED) & 0x7fff_ffff) % partitions
}

pub struct Keys {
    count: u32,
    order: Order,
}

enum Order {
    RoundRobin(u32),
    Even,
    /// Inverts the integral of `x^-skew` from 1/2 to `count + 1/2`, in which key `n` has the part around `n + 1`.
    Skewed {
        low: f64,
        width: f64,
        root: f64,
    },
}

impl Keys {
    pub fn new(count: u32, clients: &Clients) -> Self {
        let order = match clients.key_order {
            KeyOrder::RoundRobin => Order::RoundRobin(0),
            KeyOrder::Random if clients.key_skew == 0.0 => Order::Even,
            KeyOrder::Random => {
                // At exactly 1 the integral has another form, which this comes close enough to.
                let power = if (clients.key_skew - 1.0).abs() < 1e-4 { 1e-4 } else { 1.0 - clients.key_skew };
                let low = 0.5_f64.powf(power);
                Order::Skewed { low, width: (f64::from(count) + 0.5).powf(power) - low, root: power.recip() }
            }
        };
        Self { count, order }
    }

    #[inline]
    pub fn next(&mut self, random: &mut fastrand::Rng) -> u32 {
        match &mut self.order {
            Order::RoundRobin(turn) => std::mem::replace(turn, (*turn + 1) % self.count),
            Order::Even => random.u32(..self.count),
            Order::Skewed { low, width, root } => {
                (((*low + *width * random.f64()).powf(*root) - 0.5) as u32).min(self.count - 1)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::tools::bench::load::Load;

    #[test]
    fn the_nth_key_has_the_share_that_the_skew_gives_it() {
        for skew in [0.0, 0.5, 1.0, 2.0] {
            let clients = Load::parse_from([format!("--key-skew={skew}")]).clients.unwrap();
            let (mut keys, mut random) = (Keys::new(10, &clients), fastrand::Rng::with_seed(1));
            let mut counts = [0.0; 10];
            (0..200_000).for_each(|_| counts[keys.next(&mut random) as usize] += 1.0);
            let ratio = counts[1] / counts[9] / 5_f64.powf(skew);
            assert!((0.9..1.15).contains(&ratio), "{skew}: {counts:?}");
        }
    }
}
