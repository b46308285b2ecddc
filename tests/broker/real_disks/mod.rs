//! Full disks, failing disks and power cuts, on real file systems. They need root, so they are ignored, and
//! `scripts/disk-faults.sh` and `scripts/power-cuts.sh` run them in a mount namespace of their own.

mod failing;
mod full;
mod loads;
mod power;
mod stalled;
mod volume;
