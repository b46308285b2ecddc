//! Replay of what a power cut or a bad disk can leave of a journal file and of its segment.

use std::fs;

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::storage::tests::batch_of;
use crate::storage::{DataDirs, PartitionFolder};

const FOLDER: PartitionFolder = PartitionFolder { topic: "t", topic_id: Uuid::from_u128(7), index: 0 };

fn batch(base_offset: i64, leader_epoch: i32, value_len: usize) -> Vec<u8> {
    batch_of(base_offset, leader_epoch, &[1], &vec![base_offset as u8 + 1; value_len]).1
}

/// A frame for each batch, which lie end to end from position 0.
fn frames(token: u64, batches: &[Vec<u8>]) -> Vec<u8> {
    let (partition, mut position, mut frames) = ((FOLDER.topic_id, 0), 0, Vec::new());
    for batch in batches {
        let entry = Entry { partition, segment: 0, position, buffers: [batch.clone().into()].into() };
        frames.extend(encode_frame(token, [entry].iter()));
        position += batch.len() as u64;
    }
    frames
}

/// The segment after a start that finds these two files.
fn replayed(journal: &[u8], segment: &[u8]) -> Result<Vec<u8>, LogError> {
    let temporary = tempfile::tempdir().unwrap();
    let dirs = DataDirs::open(&[temporary.path().into()], 1).unwrap();
    dirs.create_folders(&[FOLDER], vec![0]).unwrap();
    let (path, own) =
        (files::path(&dirs.primary().folder(FOLDER), 0, files::LOG), create(temporary.path(), 5)?);
    fs::write(&path, segment).and_then(|()| fs::write(own[1].path(), journal)).unwrap();
    let outcome = replay(dirs.all(), &mut Default::default());
    assert!(own.iter().all(|file| file.path().exists() == outcome.is_err()));
    outcome.map(|_| fs::read(path).unwrap())
}

proptest! {
    #![proptest_config(crate::protocol::seeded_cases(24))]

    #[test]
    fn a_segment_gets_back_every_whole_frame_and_nothing_of_an_earlier_generation(
        sizes in vec(0..6000usize, 2..8),
        (torn, hole, kept) in any::<(prop::sample::Index, prop::sample::Index, prop::sample::Index)>(),
    ) {
        let batches: Vec<_> = (0..).zip(sizes).map(|(offset, size)| batch(offset, 3, size)).collect();
        let durable = &batches[..batches.len() - 1];
        let (whole, mut journal) = (durable.concat(), frames(1, &batches));
        let (new, last) = (frames(2, &batches), frames(2, durable).len());
        let end = last + torn.index(batches[durable.len()].len());
        journal[..end].copy_from_slice(&new[..end]);
        // The two generations differ only in their tokens and checksums.
        let mut segment = whole[..kept.index(whole.len() + 1)].to_vec();
        let hole = hole.index(segment.len() + 1);
        segment[hole..].iter_mut().take(512).for_each(|byte| *byte = 0xFF);
        prop_assume!(crate::protocol::batch::batches(&segment).map_while(Result::ok).all(|(header, _)| header.leader_epoch == 3));
        prop_assert!(replayed(&journal, &segment).unwrap() == whole);
    }

    #[test]
    fn damage_to_a_journal_puts_nothing_wrong_into_a_segment(
        flips in vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let batches: Vec<_> = (0..4).map(|offset| batch(offset, 0, 3900)).collect();
        let mut journal = frames(1, &batches);
        for (position, byte) in flips {
            *position.get_mut(&mut journal) = byte;
        }
        prop_assert!(batches.concat().starts_with(&replayed(&journal, &[]).unwrap()));
    }
}

#[test]
fn an_entry_replaces_no_batch_and_takes_no_offset_or_epoch_back() {
    let journal = frames(1, &[batch(0, 1, 100), batch(1, 1, 100), batch(2, 1, 100)]);
    let longer = [batch(0, 1, 150)].concat();
    let later_epoch = [batch(0, 2, 100)].concat();
    let other_records = [batch(0, 1, 100), batch(1, 1, 20), batch(2, 1, 200)].concat();
    let more_offsets = [batch(0, 1, 20), batch(1, 1, batch(0, 1, 100).len() - 2 * batch(0, 1, 0).len() - 20)];
    assert_eq!(more_offsets.concat().len(), batch(0, 1, 100).len());
    for segment in [longer, later_epoch, other_records, more_offsets.concat()] {
        assert!(replayed(&journal, &segment).unwrap() == segment);
    }
}

#[test]
fn a_retired_file_is_not_replayed() {
    let temporary = tempfile::tempdir().unwrap();
    let [file, _] = create(temporary.path(), 0).unwrap();
    fs::write(file.path(), frames(1, &[batch(0, 0, 9000), batch(1, 0, 10)])).unwrap();
    retire(&file, &[], &Disk::default()).unwrap();
    assert!(replayed(&fs::read(file.path()).unwrap(), &[]).unwrap().is_empty());
}

#[test]
fn a_journal_of_a_newer_version_is_refused_and_kept() {
    let value = Format { version: 2, ..FORMAT }.encode(|writer| writer.u64(1));
    let journal = [&(value.len() as u32).to_be_bytes()[..], &value].concat();
    assert!(matches!(replayed(&journal, &[]), Err(LogError::Newer { version: 2, .. })));
}
