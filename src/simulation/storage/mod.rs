//! Production storage without a broker around it, with the power cut before each of its writes, syncs and renames.
//!
//! A process works on one machine and keeps a record of what it has been promised. Before each change to the disk, a
//! second machine gets what a power cut would leave, and starts from that. Now and then the first machine really is
//! killed, loses its power or meets a fault, so that starts are interrupted too and build on each other.

mod folders;
mod frames;
mod history;
mod partition;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use tracing::Level;

use super::io::disk::Calls;
use super::io::{LogLine, Machine, Options, Outcome, note, random, run, set_stalls};
use crate::storage::LogError;

const STARTS: usize = 6;
const STEPS_AFTER_A_START: usize = 25;

/// What the disk has to hold, whenever the power is cut.
trait Promises: Clone + Default + 'static {
    /// Opens what is stored, checks it, and then changes it in so many random steps.
    fn start(promises: &RefCell<Self>, steps: usize) -> Result<(), LogError>;
    fn lose_power(&mut self);
}

/// `SPOOL_STORAGE_SEEDS`, as `100..200`, takes the place of `0..seeds`.
fn check_seeds<P: Promises>(seeds: u64) {
    let chosen = std::env::var("SPOOL_STORAGE_SEEDS").map(|range| {
        let (first, end) = range.split_once("..").expect("SPOOL_STORAGE_SEEDS is a range");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let (mut power_cuts, mut failures) = (0, Vec::new());
    for seed in chosen.unwrap_or(0..seeds) {
        let Outcome { result, log, .. } = run(Options::new(seed), cut_power_before_every_change::<P>);
        let error = log.iter().find(|line| line.machine == "copy" && is_alarm(line));
        match error.map_or(result, |line| Err(line.to_string())) {
            Ok(count) => power_cuts += count,
            Err(why) => {
                if failures.is_empty() {
                    print_steps(&log);
                }
                failures.push(format!("seed {seed}: {why}"));
            }
        }
    }
    println!("{power_cuts} power cuts");
    assert!(failures.is_empty() && power_cuts > 0, "{}", failures.join("\n"));
}

/// Damage to a segment is left to the checks, which know what retention may have removed.
fn is_alarm(line: &LogLine) -> bool {
    line.level == Level::ERROR && !line.text.contains(".log is damaged")
}

/// Of the second machine, only its last starts matter.
fn print_steps(log: &[LogLine]) {
    let (earlier, last) = log.split_at(log.len().saturating_sub(6));
    earlier.iter().filter(|line| line.machine != "copy").chain(last).for_each(|line| println!("{line}"));
}

/// Returns how often.
fn cut_power_before_every_change<P: Promises>() -> u64 {
    set_stalls(false);
    let (host, copy) = (Machine::new("host", 1), Machine::new("copy", 1));
    let (drive, promises, mut power_cuts) = (host.drive(), Rc::new(RefCell::new(P::default())), 0);
    for _ in 0..STARTS {
        let (its_promises, mut fault) = (promises.clone(), None);
        let process = host.spawn("storage", move || {
            let outcome = P::start(&its_promises, STEPS_AFTER_A_START);
            drive.hang("/");
            outcome.map_err(|error| error.to_string())
        });
        let changes = random::below(400) >> random::below(4);
        for change in 0..=changes {
            drive.unhang("/");
            drive.hang_after(0);
            assert!(drive.wait_until_hung(Duration::from_secs(60)));
            let mut after_cut = promises.borrow().clone();
            after_cut.lose_power();
            copy.drive().roll_back(&drive.snapshot());
            copy.call(|| P::start(&after_cut.into(), 0)).unwrap_or_else(|error| panic!("{error}"));
            power_cuts += 1;
            if !process.is_running() {
                break;
            }
            if change + 10 == changes && random::chance(0.5) {
                fault = Some(Fault::inject(host));
            }
        }
        if let Some(Err(why)) = process.result() {
            assert!(fault.is_some(), "{why}");
            note(why);
        }
        process.kill();
        drive.heal();
        if fault == Some(Fault::FailedCall) || random::chance(0.6) {
            note("cuts the power");
            host.cut_power();
            host.power_on();
            promises.borrow_mut().lose_power();
        }
    }
    power_cuts
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fault {
    Full,
    /// The cache may hold what the disk lacks, so the machine has to restart.
    FailedCall,
}

impl Fault {
    fn inject(host: Machine) -> Self {
        if random::chance(0.5) {
            note("fills the disk");
            host.drive().fill(0);
            return Self::Full;
        }
        let calls = if random::chance(0.5) { Calls::Writes } else { Calls::Syncs };
        note(format!("fails one of the {calls:?}"));
        host.drive().fail("/", calls, 1);
        Self::FailedCall
    }
}

#[test]
fn a_partition_keeps_its_promises_wherever_the_power_is_cut() {
    check_seeds::<history::History>(8);
}

#[test]
fn a_folder_is_whole_or_gone_wherever_the_power_is_cut() {
    check_seeds::<folders::Folders>(4);
}

#[test]
fn the_metadata_log_keeps_its_promises_wherever_the_power_is_cut() {
    check_seeds::<frames::Frames>(4);
}
