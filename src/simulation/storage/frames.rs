//! The file of the metadata log: it has every frame that was appended or that a start has found, and perhaps the next.

use std::cell::RefCell;

use super::Promises;
use crate::simulation::io::random::{below, chance};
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
