//! What real processes cannot be brought to on cue: the last epoch of a producer id.

use super::*;
use crate::protocol::ErrorCode::*;

const EXHAUSTED: Producer = Producer { id: 7, epoch: LAST_EPOCH };
const FRESH: Producer = Producer { id: 8, epoch: 0 };

fn open_at_the_last_epoch() -> Transaction {
    let mut transaction = Transaction { producer: EXHAUSTED, ..Transaction::new(EXHAUSTED.id) };
    let partitions = vec![("t".into(), 0), ("t".into(), 3), ("u".into(), 1)];
    let request = AddPartitions { id: "a".into(), producer: EXHAUSTED, partitions, verify_only: false };
    assert_eq!(transaction.add_partitions(&request, true, 5), Ok(true));
    transaction
}

#[test]
fn an_end_at_the_last_epoch_gives_a_new_id_also_when_it_is_repeated() {
    let mut transaction = open_at_the_last_epoch();
    assert_eq!(transaction.end(EXHAUSTED, true, true, FRESH.id, 6), Ok((FRESH, true)));
    assert_eq!(transaction.producer, Producer { epoch: i16::MAX, ..EXHAUSTED });
    transaction.complete();
    assert_eq!(transaction.end(EXHAUSTED, true, true, 9, 7), Ok((FRESH, false)));
    assert_eq!(transaction.end(EXHAUSTED, false, true, 9, 7), Err(InvalidTxnState));
}

#[test]
fn a_timeout_at_the_last_epoch_leaves_the_producer_a_way_on() {
    let mut transaction = open_at_the_last_epoch();
    transaction.fence();
    transaction.complete();
    assert_eq!(transaction.clone().end(EXHAUSTED, false, true, FRESH.id, 6), Ok((FRESH, true)));
    for spare_id in [FRESH.id, 9] {
        assert_eq!(transaction.init(1, Some(EXHAUSTED), spare_id), Ok(Some(FRESH)));
    }
    assert_eq!(transaction.init(1, None, 9), Ok(Some(Producer { epoch: 1, ..FRESH })));
    assert_eq!(transaction.init(1, Some(EXHAUSTED), 9), Err(ProducerFenced));
}

#[test]
fn each_state_is_stored_whole_and_no_damage_panics() {
    let mut transaction = open_at_the_last_epoch();
    let steps: [fn(&mut Transaction); 4] = [
        |_| {},
        |one| _ = one.end(EXHAUSTED, true, true, 8, 6),
        Transaction::complete,
        |one| _ = one.init(9, None, 9),
    ];
    for step in steps {
        step(&mut transaction);
        let (key, Some(value)) = record::encode("é", Some(&transaction)) else { panic!("it has no value") };
        assert_eq!(record::decode(&key, Some(&value)).unwrap(), Some(("é", Some(transaction.clone()))));
        for at in 0..value.len() {
            assert!(record::decode(&key, Some(&value[..at])).is_err());
            let mut damaged = value.clone();
            damaged[at] ^= 0xff;
            let _ = record::decode(&key, Some(&damaged));
        }
    }
}
