//! What real processes cannot be brought to on cue: the last epoch, and answers that overtake each other.

use super::*;
use crate::protocol::ErrorCode::*;

const WORN: Producer = Producer { id: 7, epoch: LAST_EPOCH };
const FRESH: Producer = Producer { id: 8, epoch: 0 };

fn open_at_the_last_epoch() -> Transaction {
    let mut transaction = Transaction { producer: WORN, ..Transaction::new(WORN.id) };
    let partitions = vec![("t".into(), 0), ("t".into(), 3), ("u".into(), 1)];
    let enlistment = Enlistment { id: "a".into(), producer: WORN, partitions, verify_only: false };
    assert_eq!(transaction.enlist(&enlistment, true, 5), Ok(true));
    transaction
}

#[test]
fn an_end_at_the_last_epoch_gives_a_new_id_also_when_it_is_repeated() {
    let mut transaction = open_at_the_last_epoch();
    assert_eq!(transaction.end(WORN, true, true, FRESH.id, 6), Ok((FRESH, true)));
    assert_eq!(transaction.producer, Producer { epoch: i16::MAX, ..WORN });
    transaction.complete();
    assert_eq!(transaction.end(WORN, true, true, 9, 7), Ok((FRESH, false)));
    assert_eq!(transaction.end(WORN, false, true, 9, 7), Err(InvalidTxnState));
}

#[test]
fn a_timeout_at_the_last_epoch_leaves_the_producer_a_way_on() {
    let mut transaction = open_at_the_last_epoch();
    transaction.fence();
    transaction.complete();
    assert_eq!(transaction.clone().end(WORN, false, true, FRESH.id, 6), Ok((FRESH, true)));
    for spare_id in [FRESH.id, 9] {
        assert_eq!(transaction.init(1, Some(WORN), spare_id), Ok(Some(FRESH)));
    }
    assert_eq!(transaction.init(1, None, 9), Ok(Some(Producer { epoch: 1, ..FRESH })));
    assert_eq!(transaction.init(1, Some(WORN), 9), Err(ProducerFenced));
}

#[test]
fn each_state_is_stored_whole_and_no_damage_panics() {
    let mut transaction = open_at_the_last_epoch();
    let steps: [fn(&mut Transaction); 4] = [
        |_| {},
        |one| _ = one.end(WORN, true, true, 8, 6),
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

#[test]
fn a_gate_is_not_fooled_by_a_late_voucher_or_a_late_marker() {
    let (mut gate, voucher) = (Gate::default(), |number| Ok(Verified { number, coordinator_epoch: 1 }));
    assert_eq!((gate.offer(FRESH, 'a'), gate.offer(FRESH, 'b')), (Some(Passage::Ask), None));
    assert!(gate.admits_marker(FRESH.id, Some(1)));
    let overtaken = ['a', 'b'].map(|write| Passage::Refuse(write, ConcurrentTransactions));
    assert_eq!(gate.answered(FRESH.id, voucher(1), Some(1)), overtaken);

    gate.offer(FRESH, 'c');
    assert_eq!(gate.answered(FRESH.id, voucher(2), Some(2)), [Passage::Refuse('c', NotCoordinator)]);
    gate.offer(FRESH, 'c');
    assert_eq!(gate.answered(FRESH.id, voucher(2), Some(1)), [Passage::Pass('c')]);
    assert!(!gate.admits_marker(FRESH.id, Some(1)));
    assert_eq!(gate.offer(FRESH, 'd'), Some(Passage::Pass('d')));
    assert!(gate.admits_marker(FRESH.id, Some(2)));
    assert_eq!(gate.offer(FRESH, 'e'), Some(Passage::Ask));
}

#[test]
fn a_late_marker_does_not_take_the_place_of_one_that_has_to_be_sent_again() {
    let mut gate = Gate::default();
    gate.offer(FRESH, 'a');
    gate.answered(FRESH.id, Ok(Verified { number: 2, coordinator_epoch: 1 }), None);
    assert_eq!([2, 1, 2].map(|number| gate.admits_marker(FRESH.id, Some(number))), [true, false, true]);
}

#[test]
fn a_write_under_a_foreign_transactional_id_takes_no_other_with_it() {
    let mut gate = Gate::default();
    assert_eq!((gate.offer(FRESH, 'a'), gate.offer(FRESH, 'b')), (Some(Passage::Ask), None));
    let refused = [Passage::Refuse('a', InvalidProducerIdMapping), Passage::Ask];
    assert_eq!(gate.answered(FRESH.id, Err(InvalidProducerIdMapping), None), refused);
    let voucher = Verified { number: 1, coordinator_epoch: 1 };
    assert_eq!(gate.answered(FRESH.id, Ok(voucher), None), [Passage::Pass('b')]);
}
