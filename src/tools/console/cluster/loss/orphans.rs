//! Transactions that are open in a partition, and that no coordinator is going to end.
//!
//! One is an orphan if it is open both before and after every coordinator has said that it has no marker to send for
//! it.

use std::collections::BTreeSet;

use crate::client::{Client, Error, Unfinished};
use crate::protocol::extension::OpenTransaction;

/// The open transactions that none of the running coordinators knows, and those that they do.
pub fn unclaimed(client: &mut Client) -> Result<(BTreeSet<OpenTransaction>, Unfinished), Error> {
    let mut open = client.open_transactions()?;
    let unfinished = client.unfinished_transactions()?;
    open.retain(|one| !unfinished.has(one));
    if !open.is_empty() {
        let still_open = client.open_transactions()?;
        open.retain(|one| still_open.contains(one));
    }
    Ok((open, unfinished))
}

pub fn consequence(open: &OpenTransaction) -> String {
    let OpenTransaction { topic, partition, producer_id, first_offset, .. } = open;
    format!(
        "{topic}-{partition}: the transaction of producer {producer_id}, open from offset {first_offset}, is aborted \
         unless a coordinator turns out to know it."
    )
}

/// Aborts the orphans, and adds each to `aborted`. A retry lists them anew, since a producer may have begun another.
pub fn abort(client: &mut Client, aborted: &mut Vec<OpenTransaction>) -> Result<(), Error> {
    let (orphans, unfinished) = unclaimed(client)?;
    let mut failure = None;
    for orphan in orphans {
        unfinished.require_all()?;
        // If one partition refuses its marker, the others still get theirs.
        match client.abort_transaction(&orphan) {
            Ok(()) => aborted.push(orphan),
            Err(error) => failure = failure.or(Some(error)),
        }
    }
    failure.map_or(Ok(()), Err)
}
