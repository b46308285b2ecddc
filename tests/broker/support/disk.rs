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

/// A file or a folder as it was, outside the data directory.
pub struct Backup(PathBuf, BTreeMap<PathBuf, Option<Vec<u8>>>);

impl Backup {
    pub fn of(path: &Path) -> Self {
        let contents =
            if path.is_dir() { snapshot(path) } else { [(path.into(), fs::read(path).ok())].into() };
        Self(path.into(), contents)
    }

    /// Puts the backup in place of what is there now.
    pub fn restore(&self) {
        if self.0.is_dir() {
            fs::remove_dir_all(&self.0).unwrap();
        }
        self.write();
    }

    /// The same for a file or a partition's folder, as a disk's snapshot does it: the folder keeps its birth time.
    pub fn roll_back(&self) {
        snapshot(&self.0).into_keys().for_each(|path| fs::remove_file(path).unwrap());
        self.write();
    }

    fn write(&self) {
        for (path, bytes) in self.1.iter().filter_map(|(path, bytes)| Some((path, bytes.as_ref()?))) {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bytes).unwrap();
        }
    }
}

/// Flips one bit, as a disk would: the file keeps its modification time.
pub fn rot(path: &Path, position: usize, bit: u8) {
    let modified = fs::metadata(path).unwrap().modified().unwrap();
    write_at(path, position, &[fs::read(path).unwrap()[position] ^ (1 << bit)]);
    File::open(path).unwrap().set_modified(modified).unwrap();
}

/// Makes the next start take the last stop, a `kill -9`, for a power cut, by changing the stored boot id.
pub fn pretend_power_cut(data: &Path) {
    let path = data.join("spool.lineage");
    let mut bytes = fs::read(&path).unwrap();
    bytes[6] ^= 1;
    let (contents, checksum) = bytes.split_last_chunk_mut::<4>().unwrap();
    *checksum = crc32c::crc32c(contents).to_be_bytes();
    fs::write(path, bytes).unwrap();
}

/// Deletes a killed broker's journals, from which its next start would restore the last writes.
pub fn remove_journals(data: &Path) {
    let all = fs::read_dir(data).unwrap().map(|entry| entry.unwrap().path());
    all.filter(|path| file_name(path).starts_with("spool.journal."))
        .for_each(|path| fs::remove_file(path).unwrap());
}
