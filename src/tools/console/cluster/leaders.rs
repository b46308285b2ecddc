//! Elections: `spool cluster elect`, and the one that ends a rebalance.

use serde_json::json;

use crate::client::{self, Client, Election, Offsets, Topic, TopicPartition};
use crate::protocol::ErrorCode;
use crate::tools::bench::units;
use crate::tools::console::reset::{self, Selection};
use crate::tools::console::{Result, fail, output, warn};

#[derive(Default)]
pub struct Outcome {
    pub elected: Vec<TopicPartition>,
    pub refused: Vec<(TopicPartition, client::Error)>,
}

impl Outcome {
    /// The error message for the elections that were refused, if there are any.
    pub fn error_message(&self) -> Option<String> {
        let ((_, first), rest) = self.refused.split_first()?;
        Some(match rest.len() {
            0 => first.to_string(),
            more => format!("{first}; nor of {}", units::plural(more, "more partition")),
        })
    }
}

/// Holds an election in each of the `wanted` partitions that needs one.
pub fn elect(
    client: &mut Client,
    election: Election,
    wanted: impl Fn(&TopicPartition) -> bool,
) -> Result<Outcome> {
    let topics = client.retry(Client::topics)?;
    let due = topics.iter().flat_map(Topic::each_partition).filter(|(at, partition)| {
        let needs_none = match election {
            Election::Preferred => partition.leader == partition.replicas.first().copied(),
            Election::Unclean | Election::AcceptLoss { .. } => partition.leader.is_some(),
        };
        !needs_none && wanted(at)
    });
    hold(client, election, due.map(|(at, _)| at).collect())
}

pub fn hold(client: &mut Client, election: Election, due: Vec<TopicPartition>) -> Result<Outcome> {
    let mut outcome = Outcome::default();
    if due.is_empty() {
        return Ok(outcome);
    }
    let results = client.retry(|client| {
        let mut results = client.elect(election, &due)?;
        // The lack of an active controller may be reported for each partition. Retry the request then.
        let is_transient = |code| matches!(code, Some(ErrorCode::RequestTimedOut | ErrorCode::NotController));
        match results.iter().position(|result| result.as_ref().is_err_and(|error| is_transient(error.code())))
        {
            Some(at) => results.swap_remove(at).map(|_| results),
            None => Ok(results),
        }
    })?;
    for (at, result) in due.into_iter().zip(results) {
        match result {
            Ok(true) => outcome.elected.push(at),
            Ok(false) => {}
            Err(error) => outcome.refused.push((at, error)),
        }
    }
    Ok(outcome)
}

pub fn run(client: &mut Client, selections: &[Selection], is_unclean: bool, json: bool) -> Result {
    let selected = reset::select(client, selections, &Offsets::new())?;
    let election = if is_unclean { Election::Unclean } else { Election::Preferred };
    let outcome = elect(client, election, |at| {
        selections.is_empty() || selected.get(&at.topic).is_some_and(|some| some.contains(&at.partition))
    })?;
    let sentence = match outcome.elected.len() {
        0 => "No leader has changed.".to_owned(),
        count => format!("Elected the leaders of {}.", units::plural(count, "partition")),
    };
    let failed = Vec::from_iter(outcome.refused.iter().map(|(at, _)| at));
    output::confirm(json, &sentence, &json!({"elected": outcome.elected, "failed": failed}))?;
    if is_unclean && !outcome.elected.is_empty() {
        warn("any records that the new leaders lack are lost");
    }
    outcome.error_message().map_or(Ok(()), |error_message| fail!("{error_message}"))
}
