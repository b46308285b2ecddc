//! The file of the metadata log: it has every frame that was appended or that a start has found, and perhaps the next.

use std::cell::RefCell;

use super::Promises;
use crate::simulation::io::disk::Calls;
use crate::simulation::io::machine::this_machine;
use crate::simulation::io::random::{below, chance};
use crate::simulation::io::{Machine, Options, run};
use crate::storage::{DataDirs, FrameFile, LogError};

#[derive(Clone, Default)]
pub struct Frames {
    stored: Vec<Vec<u8>>,
    /// What the call in progress makes of them.
    next: Vec<Vec<u8>>,
}

impl Promises for Frames {
    fn start(promises: &RefCell<Self>, steps: usize) -> Result<(), LogError> {
        let (dirs, mut frames) = (DataDirs::open(&["/data".into()], 1)?, Vec::new());
        let mut file = FrameFile::open(&dirs.primary().metadata_log(), |frame| {
            frames.push(frame.to_vec());
            Ok(())
        })?;
        let Self { stored, next } = promises.replace(Self { stored: frames.clone(), next: frames.clone() });
        assert!(frames == stored || frames == next, "found {} frames of {}", frames.len(), stored.len());
        for _ in 0..steps {
            let replaces = chance(0.3);
            if replaces {
                frames.drain(..frames.len().div_ceil(2));
            }
            frames.push(vec![below(256) as u8; 6000 >> below(8)]);
            promises.borrow_mut().next = frames.clone();
            if replaces {
                file.replace(&frames)?
            } else {
                file.append(&frames[frames.len() - 1])?
            }
            promises.borrow_mut().stored = frames.clone();
        }
        Ok(())
    }

    fn lose_power(&mut self) {}
}

#[test]
fn a_frame_whose_sync_has_failed_is_not_read_from_the_cache() {
    fn reopen_and_append(frame: &[u8]) -> (usize, bool) {
        let mut found = 0;
        let file = FrameFile::open("/data/frames".as_ref(), |_| {
            found += 1;
            Ok(())
        });
        if frame.len() > 1 {
            this_machine().unwrap().drive().fail("/data", Calls::Syncs, 1);
        }
        (found, file.unwrap().append(frame).is_ok())
    }
    let main = || {
        let machine = Machine::new("host", 1);
        machine.drive().write("/data/frames", b"");
        assert_eq!(machine.call(|| reopen_and_append(&[1; 100_000])), (0, false));
        assert_eq!(machine.call(|| reopen_and_append(&[2])), (0, true));
        machine.cut_power();
        machine.power_on();
        assert_eq!(machine.call(|| reopen_and_append(&[3])), (1, true));
    };
    run(Options::new(0), main).result.unwrap();
}
