//! Reads and damages the files of a data directory.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::Buf;

use super::split_batches;

/// The files in `folder` with this extension, in order of name.
pub fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap_or_else(|error| panic!("{}: {error}", folder.display()));
    let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|actual| actual == extension));
    paths.sort();
    paths
}

pub fn file_name(path: &Path) -> &str {
    path.file_name().unwrap().to_str().unwrap()
}

/// The offset in a segment file's name.
pub fn base_offset(path: &Path) -> i64 {
    file_name(path)[..20].parse().unwrap()
}

/// A partition's segments, end to end.
pub fn log_bytes(folder: &Path) -> Vec<u8> {
    files(folder, "log").iter().map(|path| fs::read(path).unwrap()).collect::<Vec<_>>().concat()
}

/// Everything below `folder`: each file with its content, each folder with none.
pub fn snapshot(folder: &Path) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
    let mut all = BTreeMap::new();
    // A running broker may delete a folder meanwhile.
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let path = entry.path();
        if path.is_dir() {
            all.extend(snapshot(&path));
        }
        all.insert(path.clone(), fs::read(path).ok());
    }
    all
}

pub fn write_at(path: &Path, position: usize, bytes: &[u8]) {
    File::options().write(true).open(path).unwrap().write_all_at(bytes, position as u64).unwrap();
}

pub fn flip_byte(path: &Path, position: usize) {
    write_at(path, position, &[!fs::read(path).unwrap()[position]]);
}

pub fn truncate(path: &Path, length: usize) {
    File::options().write(true).open(path).unwrap().set_len(length as u64).unwrap();
}

/// Checks both indexes of a segment against its batches, by the rules of Kafka's format, and returns how
/// many entries each has.
#[track_caller]
pub fn check_indexes(segment: &Path) -> (usize, usize) {
    let (log, base) = (fs::read(segment).unwrap(), base_offset(segment));
    let batches = split_batches(&log);
    let name = file_name(segment);

    let index = fs::read(segment.with_extension("index")).unwrap();
    assert_eq!(index.len() % 8, 0, "{name}: the offset index ends in part of an entry");
    let mut previous = -1;
    for mut entry in index.chunks(8) {
        let (offset, position) = (base + i64::from(entry.get_u32()), entry.get_u32() as usize);
        let batch = batches.iter().find(|batch| batch.position == position);
        assert_eq!(
            batch.map(|batch| batch.last_offset()),
            Some(offset),
            "{name}: index entry for position {position}"
        );
        assert!(offset > previous, "{name}: the offset index does not ascend");
        previous = offset;
    }

    let time_index = fs::read(segment.with_extension("timeindex")).unwrap();
    assert_eq!(time_index.len() % 12, 0, "{name}: the time index ends in part of an entry");
    let mut previous = -1;
    for mut entry in time_index.chunks(12) {
        let (timestamp, offset) = (entry.get_i64(), base + i64::from(entry.get_u32()));
        let so_far = batches.iter().take_while(|batch| batch.base_offset() <= offset);
        assert_eq!(
            so_far.map(|batch| batch.max_timestamp()).max(),
            Some(timestamp),
            "{name}: time of offset {offset}"
        );
        assert!(timestamp > previous, "{name}: the time index does not ascend");
        previous = timestamp;
    }
    (index.len() / 8, time_index.len() / 12)
}
