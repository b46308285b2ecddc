//! Finds the newest copy of Kafka's metadata log, and replays it from its last snapshot on.

use std::path::{Path, PathBuf};

use super::kraft::{Metadata, Replay};
use super::segments::{self, Batch, SegmentFile, Step};
use super::source::{METADATA_FOLDER, Source};
use super::{Observer, Result, names_in, refuse, visit_records};
use crate::io::wall_clock_ms;
use crate::protocol::wire::Malformed;

/// The key of the control record that ends a snapshot: a version, and its kind.
const FOOTER: [u8; 4] = [0, 0, 0, 4];

/// The folder of each copy, with the segments that it has now.
pub fn list(sources: &[Source]) -> Result<Vec<(PathBuf, Vec<SegmentFile>)>> {
    let folders = sources.iter().map(|source| source.path.join(METADATA_FOLDER)).filter(|path| path.is_dir());
    folders.map(|folder| segments::list(&folder).map(|segments| (folder, segments))).collect()
}

pub fn read_newest(copies: &[(PathBuf, Vec<SegmentFile>)], observer: &dyn Observer) -> Result<Metadata> {
    let (mut newest, mut failures) = (None::<Metadata>, Vec::new());
    for (folder, segments) in copies {
        match read(folder, segments) {
            Ok(copy) if newest.as_ref().is_none_or(|best| copy.progress > best.progress) => {
                newest = Some(copy)
            }
            Ok(_) => {}
            Err(error) => failures.push(error),
        }
    }
    match (newest, failures.first()) {
        (Some(copy), _) => {
            for error in &failures {
                observer.warn(&format!("{error}; another copy of the metadata is used, which may be older"));
            }
            Ok(Metadata { may_be_outdated: !failures.is_empty(), ..copy })
        }
        (None, Some(error)) => {
            refuse!("{error}; add the directory of another node, which has a copy of the metadata")
        }
        (None, None) => refuse!(
            "none of the directories has Kafka's metadata, in {METADATA_FOLDER}; name all of its log.dirs, and its \
             metadata.log.dir if that is set"
        ),
    }
}

fn read(folder: &Path, segments: &[SegmentFile]) -> Result<Metadata> {
    let mut replay = Replay::default();
    let snapshot = |name: String| {
        let (end, epoch) = name.strip_suffix(".checkpoint")?.split_once('-')?;
        Some((end.parse::<i64>().ok()?, epoch.parse::<i32>().ok()?, folder.join(&name)))
    };
    let (mut from, mut epoch) = (0, -1);
    if let Some((end_offset, last_epoch, path)) = names_in(folder)?.into_iter().filter_map(snapshot).max() {
        read_snapshot(path, &mut replay)?;
        (from, epoch) = (end_offset, last_epoch);
    }
    let mut last_write_ms = None;
    let walked = segments::walk(segments, from, |step| match step {
        Step::Batch(batch) => {
            last_write_ms = last_write_ms.max(Some(batch.header.max_timestamp));
            apply(&batch, from, &mut replay)
        }
        Step::Segment(_) => Ok(()),
    })?;
    let late_start =
        segments.first().map(|first| first.base_offset).filter(|base_offset| *base_offset > from);
    if let Some((first, last)) = late_start.map(|start| (from, start - 1)).or(walked.first_gap) {
        refuse!("{} lacks the metadata records {first} to {last}", folder.display());
    }
    // Kafka does not note whether it closed this log, so a torn tail is never taken for damage.
    let progress = (walked.leader_epoch, walked.end_offset).max((epoch, from));
    let last_write_ms = last_write_ms.unwrap_or_else(wall_clock_ms);
    Ok(Metadata { last_write_ms, progress, ..replay.finish() })
}

fn read_snapshot(path: PathBuf, replay: &mut Replay) -> Result {
    let (file, mut has_ended) = ([SegmentFile::at(path, 0)?], false);
    let walked = segments::walk(&file, 0, |step| match step {
        Step::Batch(batch) if batch.header.is_control() => visit_records(&batch, |record| {
            has_ended = record.key == Some(&FOOTER);
            Ok(())
        }),
        Step::Batch(batch) => apply(&batch, 0, replay),
        Step::Segment(_) => Ok(()),
    });
    walked?.whole()?;
    if !has_ended {
        return Err(super::damaged(&file[0].path, file[0].size, "the snapshot has no end"));
    }
    Ok(())
}

/// Replays a batch from offset `from` on. Control batches belong to Raft, and are skipped.
fn apply(batch: &Batch, from: i64, replay: &mut Replay) -> Result {
    visit_records(batch, |record| match record.value {
        _ if batch.header.is_control() || record.offset < from => Ok(()),
        Some(value) => replay.apply(value),
        None => Err(Malformed("a metadata record has no value")),
    })
}
