//! Whole clusters of production nodes on a simulated machine, under seeded faults.

pub mod io;
