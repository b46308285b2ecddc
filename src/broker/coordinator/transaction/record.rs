//! The records of `__transaction_state`, in Kafka's format. Each holds the whole state of its id.

use super::{LAST_EPOCH, Partitions, State, Transaction};
use crate::protocol::marker::Producer;
use crate::protocol::wire::{Malformed, Reader, Writer};

const PREVIOUS_ID: u8 = 0;
const NEXT_ID: u8 = 1;
const CLIENT_VERSION: u8 = 2;
/// spool's own, far from Kafka's: the transaction's number and the last epoch.
const OWN: u8 = 100;
/// Kafka's number for an id that is about to be deleted.
const DEAD: u8 = 6;

pub(super) fn encode(id: &str, transaction: Option<&Transaction>) -> (Vec<u8>, Option<Vec<u8>>) {
    let mut key = vec![0, 0];
    Writer::new(&mut key, false).string(id.as_bytes());
    (key, transaction.map(encode_value))
}

fn encode_value(transaction: &Transaction) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(128);
    let mut writer = Writer::new(&mut bytes, true);
    writer.i16(1);
    writer.i64(transaction.producer.id);
    writer.i16(transaction.producer.epoch);
    writer.i32(transaction.timeout_ms);
    writer.raw(&[transaction.state as u8]);
    writer.nullable_len((transaction.state != State::Empty).then_some(transaction.partitions.len()));
    for (topic, indexes) in &transaction.partitions {
        writer.string(topic.as_bytes());
        writer.array(indexes.iter(), |index, writer| writer.i32(*index));
        writer.no_tags();
    }
    writer.i64(transaction.updated_at);
    writer.i64(transaction.started_at);
    let ids = [(PREVIOUS_ID, transaction.previous_id), (NEXT_ID, transaction.next_id)]
        .into_iter()
        .filter(|(_, id)| *id >= 0);
    writer.raw(&[2 + ids.clone().count() as u8]);
    for (tag, id) in ids {
        writer.raw(&[tag, 8]);
        writer.i64(id);
    }
    writer.raw(&[CLIENT_VERSION, 2, 0, if transaction.bumps { 2 } else { 0 }, OWN, 10]);
    writer.i64(transaction.number);
    writer.i16(transaction.last_epoch);
    bytes
}

/// The id, and its state unless it is deleted. `None` for a kind of key that spool does not use.
pub fn decode<'a>(
    key: &'a [u8],
    value: Option<&[u8]>,
) -> Result<Option<(&'a str, Option<Transaction>)>, Malformed> {
    let mut key = Reader::new(key, false);
    if key.i16()? != 0 {
        return Ok(None);
    }
    Ok(Some((key.text()?, value.map(decode_value).transpose()?.flatten())))
}

fn decode_value(bytes: &[u8]) -> Result<Option<Transaction>, Malformed> {
    let version = Reader::new(bytes, false).i16()?;
    if !(0..=1).contains(&version) {
        return Err(Malformed("its value has a version that a newer broker wrote"));
    }
    let mut reader = Reader::new(&bytes[2..], version == 1);
    let (producer, timeout_ms) = (Producer { id: reader.i64()?, epoch: reader.i16()? }, reader.i32()?);
    let state = match reader.u8()? {
        DEAD => return Ok(None),
        number => {
            *State::ALL.get(usize::from(number)).ok_or(Malformed("a transaction's state is unknown"))?
        }
    };
    let mut partitions = Partitions::new();
    for _ in 0..reader.nullable_array_len()?.unwrap_or(0) {
        partitions.insert(reader.text()?.to_owned(), reader.array(Reader::i32)?);
        reader.skip_tags()?;
    }
    partitions.retain(|_, _| state.is_open());
    let (updated_at, started_at) = (reader.i64()?, reader.i64()?);
    let tag = |tag: u8| reader.clone().tag(tag.into());
    let id = |of| tag(of)?.map_or(Ok(-1), |mut field| field.i64());
    let (previous_id, next_id) = (id(PREVIOUS_ID)?, id(NEXT_ID)?);
    let bumps = tag(CLIENT_VERSION)?.map_or(Ok(0), |mut field| field.i16())? >= 2;
    // Kafka stores no last epoch, and knows a repeated EndTxn by the epoch before the present one.
    let last_epoch = match producer.epoch {
        _ if !bumps || matches!(state, State::Empty | State::Ongoing) => -1,
        0 if previous_id >= 0 => LAST_EPOCH,
        epoch => epoch.saturating_sub(1),
    };
    let (number, last_epoch) = tag(OWN)?
        .map_or(Ok::<_, Malformed>((0, last_epoch)), |mut field| Ok((field.i64()?, field.i16()?)))?;
    Ok(Some(Transaction {
        producer,
        timeout_ms,
        state,
        partitions,
        started_at,
        updated_at,
        number,
        last_epoch,
        previous_id,
        next_id,
        bumps,
    }))
}
