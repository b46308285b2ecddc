//! The folders of partitions as they are made, deleted and replaced.

use std::cell::RefCell;
use std::time::Duration;

use uuid::Uuid;

use super::Promises;
use crate::config::Level;
use crate::io::{machine, random, thread};
use crate::simulation::io::{Machine, Options, run};
use crate::storage::{DataDirs, LogError, PartitionFolder, ShutdownRecord, Trust, list_names};

const FOLDER: PartitionFolder = PartitionFolder { topic: "topic", topic_id: Uuid::max(), index: 0 };

#[derive(Clone, Default)]
pub struct Folders {
    must_exist: bool,
}

impl Promises for Folders {
    fn start(promises: &RefCell<Self>, steps: usize) -> Result<(), LogError> {
        let dirs = DataDirs::open(&["/data".into()], 1)?;
        let (path, mut exists) = (dirs.primary().folder(FOLDER), dirs.locate(FOLDER)?.is_some());
        assert!(exists || !promises.borrow().must_exist, "the folder is gone");
        assert!(!exists || list_names(&path)?.len() == 4, "the folder lacks a file");
        for _ in 0..steps {
            if exists {
                promises.borrow_mut().must_exist = false;
                dirs.primary().discard_folder(&path, FOLDER.topic_id)?.expect("it is the topic's")();
            } else {
                dirs.create_folders(&[FOLDER], vec![0])?;
                promises.borrow_mut().must_exist = true;
            }
            exists = !exists;
        }
        Ok(())
    }

    fn lose_power(&mut self) {}
}

/// Starts as a broker with one partition does. Returns how many earlier processes have left all their writes.
fn start_broker(stops_cleanly: bool) -> Result<usize, LogError> {
    let dirs = DataDirs::open(&["/data".into()], 1)?;
    dirs.primary().raise_level(Level::LATEST)?;
    let record = ShutdownRecord::read(&dirs, machine::boot_id(), None, random::uuid())?;
    dirs.create_folders(&[FOLDER], vec![0])?;
    record.add_folders([(FOLDER.topic_id, FOLDER.index)].into_iter(), |_| true)?;
    if stops_cleanly {
        record.close(Vec::new())?;
    }
    Ok(record.incarnations(Trust::All).len() - 1)
}

#[test]
fn a_folder_that_is_restored_after_an_unclean_stop_ends_the_trust_in_earlier_processes() {
    let test = || {
        let host = Machine::new("host", 1);
        let start = |stops_cleanly| host.call(move || start_broker(stops_cleanly).unwrap());
        let restore = || {
            thread::sleep(Duration::from_secs(1));
            host.drive().restore("/data/topic-0", &host.drive().copy("/data/topic-0").unwrap());
        };
        assert_eq!([start(false), start(true)], [0, 1]);
        restore();
        assert_eq!([start(false), start(false)], [2, 3], "a clean stop has recorded where the log ends");
        host.set_clock_offset_ms(-3_600_000);
        assert_eq!([start(false), start(false)], [4, 5], "only the clock has changed");
        host.set_clock_offset_ms(0);
        restore();
        assert_eq!([start(false), start(false)], [0, 1]);
    };
    run(Options::new(0), test).result.unwrap();
}
