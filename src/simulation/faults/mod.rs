//! The faults that a seed picks from.
//!
//! An ordinary fault destroys no synced byte, so any number may overlap. Every other first waits until the cluster is
//! whole, and then does no more harm than the promises allow. Most return before the cluster has recovered, and the
//! next ordinary fault falls into that recovery.

mod damage;
mod identity;
mod losses;
mod ordinary;
mod replicas;

use super::clients::Load;
use super::operator::Operator;
use super::plan::Plan;

pub use identity::UPGRADE;
pub use ordinary::GROWTH;

pub struct Fault {
    pub name: &'static str,
    pub suits: fn(&Plan) -> bool,
    /// The loads without which it could do no harm.
    pub needs: &'static [Load],
    /// Returns `None` if the cluster gave it no occasion.
    pub inflict: fn(&mut Operator) -> Option<()>,
}

impl Fault {
    const fn new(
        name: &'static str,
        suits: fn(&Plan) -> bool,
        inflict: fn(&mut Operator) -> Option<()>,
    ) -> Self {
        Self { name, suits, needs: &[], inflict }
    }

    const fn needing(self, needs: &'static [Load]) -> Self {
        Self { needs, ..self }
    }
}

fn always(_: &Plan) -> bool {
    true
}

pub fn ordinary() -> impl Iterator<Item = &'static Fault> {
    ordinary::FAULTS.iter()
}

pub fn all() -> impl Iterator<Item = &'static Fault> {
    let others = [replicas::FAULTS, damage::FAULTS, losses::FAULTS, identity::FAULTS];
    ordinary().chain([GROWTH]).chain(others.into_iter().flatten())
}
