//! The paths between machines, and their faults. What is sent over a path that is cut waits, as in TCP.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use super::clock::nanos;
use super::{Machine, random, tcp};

thread_local! {
    static NETWORK: RefCell<Network> = RefCell::default();
}

#[derive(Default)]
struct Network {
    /// The least and the most, for paths that have none of their own.
    latency_ns: (u64, u64),
    paths: BTreeMap<(Machine, Machine), Path>,
}

#[derive(Default)]
struct Path {
    is_cut: bool,
    latency_ns: Option<(u64, u64)>,
    dials: u64,
}

fn with_path<T>(from: Machine, to: Machine, act: impl FnOnce(&mut Path) -> T) -> T {
    NETWORK.with_borrow_mut(|network| act(network.paths.entry((from, to)).or_default()))
}

pub(super) fn start() {
    let latency_ns = random::one_of(&[(20_000, 100_000), (100_000, 500_000), (200_000, 3_000_000)]);
    NETWORK.set(Network { latency_ns, paths: BTreeMap::new() });
}

pub(super) fn finish() {
    NETWORK.take();
}

/// In one direction.
pub fn cut(from: Machine, to: Machine) {
    with_path(from, to, |path| path.is_cut = true);
}

pub fn heal(from: Machine, to: Machine) {
    with_path(from, to, |path| path.is_cut = false);
}

/// Ends every cut, and every latency that was set.
pub fn heal_all() {
    NETWORK.with_borrow_mut(|network| {
        network.paths.values_mut().for_each(|path| *path = Path { dials: path.dials, ..Path::default() });
    });
}

/// In one direction.
pub fn set_latency(from: Machine, to: Machine, least: Duration, most: Duration) {
    with_path(from, to, |path| path.latency_ns = Some((nanos(least), nanos(most))));
}

/// Both ends of each connection between the two see a reset, and what was on its way is lost.
pub fn reset_connections(one: Machine, other: Machine) {
    tcp::reset_all(one, other);
    tcp::reset_all(other, one);
}

/// How many connections `from` has tried to make.
pub fn dials(from: Machine, to: Machine) -> u64 {
    with_path(from, to, |path| path.dials)
}

pub(super) fn count_dial(from: Machine, to: Machine) {
    with_path(from, to, |path| path.dials += 1);
}

pub(super) fn carries(from: Machine, to: Machine) -> bool {
    from.is_on() && to.is_on() && !with_path(from, to, |path| path.is_cut)
}

pub(super) fn draw_latency_ns(from: Machine, to: Machine) -> u64 {
    let own = with_path(from, to, |path| path.latency_ns);
    let (least, most) = own.unwrap_or_else(|| NETWORK.with_borrow(|network| network.latency_ns));
    least + random::below(most - least)
}
