//! Who belongs to the cluster: adding, removing and replacing voters, and forgetting brokers.
//!
//! Each command starts from what the quorum is now, so one that was cut short can be run again.

use std::thread;
use std::time::{Duration, Instant};

use clap::Args;
use serde_json::json;

use super::survey::Survey;
use crate::bench::units;
use crate::client::{Client, Quorum, QuorumMember, TICK};
use crate::console::output::{self, joined};
use crate::console::{Result, fail, warn};
use crate::protocol::ErrorCode;

/// A wait shorter than this needs no explanation.
const QUIET_WAIT: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Wait {
    /// How long to wait for the node to join and to catch up
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = units::parse_seconds)]
    timeout: f64,
}

pub fn warn_of_two(quorum: &Quorum) {
    if quorum.voters.len() == 2 {
        warn(
            "two voters survive no failure, since a quorum needs both; add a third with `spool cluster \
             add-voter`, or go down to one",
        );
    }
}

fn voter(quorum: &Quorum, id: i32) -> Option<&QuorumMember> {
    quorum.voters.iter().find(|voter| voter.id == id)
}

/// An id may also be there with the directories of its earlier disks.
fn observer(quorum: &Quorum, id: i32) -> Option<&QuorumMember> {
    let running = quorum.observers.iter().filter(|observer| observer.id == id && observer.is_up());
    running.min_by_key(|observer| observer.silent_ms)
}

fn voter_ids(quorum: &Quorum) -> Vec<i32> {
    quorum.voters.iter().map(|voter| voter.id).collect()
}

pub fn add(client: &mut Client, id: i32, wait: &Wait, json: bool) -> Result {
    let quorum = client.retry(Client::quorum)?;
    match voter(&quorum, id) {
        Some(_) if observer(&quorum, id).is_some() => {
            fail!("node {id} is a voter with another disk; run `spool cluster replace-voter {id}`")
        }
        Some(_) => report(client, json, false, &format!("Node {id} is a voter already.")),
        None => {
            let newcomer = await_newcomer(client, id, wait)?;
            promote(client, &newcomer)?;
            report(client, json, true, &format!("Added voter {id}."))
        }
    }
}

pub fn remove(client: &mut Client, id: i32, json: bool) -> Result {
    let quorum = client.retry(Client::quorum)?;
    let Some(leaving) = voter(&quorum, id) else {
        fail!("node {id} is no voter; the voters are {}", joined(voter_ids(&quorum)))
    };
    demote(client, leaving)?;
    report(client, json, true, &format!("Removed voter {id}."))
}

pub fn replace(client: &mut Client, old: i32, new: i32, wait: &Wait, json: bool) -> Result {
    let quorum = client.retry(Client::quorum)?;
    let leaving = voter(&quorum, old);
    if old == new {
        if leaving.is_some_and(QuorumMember::is_up) && observer(&quorum, old).is_none() {
            fail!(
                "voter {old} is running on its own disk; name the node that takes its place, as in `spool \
                 cluster replace-voter {old} NEW`"
            );
        }
        // No id can have two votes, so here the old one goes first.
        let newcomer = await_newcomer(client, new, wait)?;
        leaving.map_or(Ok(()), |leaving| demote(client, leaving))?;
        promote(client, &newcomer)?;
    } else {
        let Some(leaving) = leaving else {
            fail!("node {old} is no voter; the voters are {}", joined(voter_ids(&quorum)))
        };
        if voter(&quorum, new).is_none() {
            let newcomer = await_newcomer(client, new, wait)?;
            promote(client, &newcomer)?;
        }
        demote(client, leaving)?;
    }
    let successor = if old == new { "its new disk".to_owned() } else { format!("node {new}") };
    report(client, json, true, &format!("Replaced voter {old} with {successor}."))
}

/// Waits until node `id` observes the quorum, and has all that was committed when it was last looked at.
fn await_newcomer(client: &mut Client, id: i32, wait: &Wait) -> Result<QuorumMember> {
    let (start, mut has_told, mut allowed_lag) = (Instant::now(), false, 0);
    let mut watermark = None;
    loop {
        let quorum = client.retry(Client::quorum)?;
        if let Some(earlier) = watermark.replace(quorum.high_watermark) {
            allowed_lag = quorum.high_watermark.saturating_sub(earlier).max(0);
        }
        let obstacle = match observer(&quorum, id) {
            Some(node) if node.endpoint().is_none() => fail!(
                "node {id} has no controller listener; add controller to its process.roles, and a listener \
                 named in controller.listener.names, and restart it"
            ),
            Some(node) if node.lag.is_some_and(|lag| lag <= allowed_lag) => return Ok(node.clone()),
            Some(_) => format!("node {id} has not caught up with the metadata log"),
            None => format!(
                "no node {id} observes the quorum; start it with the controller role and \
                 controller.quorum.bootstrap.servers"
            ),
        };
        if start.elapsed().as_secs_f64() >= wait.timeout {
            fail!("{obstacle}; nothing was changed");
        }
        if start.elapsed() >= QUIET_WAIT && !std::mem::replace(&mut has_told, true) {
            warn(&format!("waiting for up to {}s: {obstacle}", wait.timeout));
        }
        thread::sleep(TICK);
    }
}

/// Refuses voters of which too few are up to elect a controller, since nothing could undo that change.
fn require_majority<'a>(voters: impl Iterator<Item = &'a QuorumMember>) -> Result {
    let (up, down): (Vec<_>, Vec<_>) = voters.partition(|voter| voter.is_up());
    if up.len() <= down.len() {
        let down = joined(down.iter().map(|voter| voter.id));
        fail!("that would leave no quorum, with voter {down} down; start it, or remove it first");
    }
    Ok(())
}

fn promote(client: &mut Client, newcomer: &QuorumMember) -> Result {
    require_majority(client.retry(Client::quorum)?.voters.iter().chain([newcomer]))?;
    let is_done =
        |quorum: &Quorum| voter(quorum, newcomer.id).is_some_and(|one| one.directory == newcomer.directory);
    match client.retry(|client| client.add_voter(newcomer)) {
        // An attempt whose reply was lost may have done it.
        Err(error)
            if error.code() == Some(ErrorCode::DuplicateVoter) && is_done(&client.retry(Client::quorum)?) =>
        {
            Ok(())
        }
        outcome => Ok(outcome?),
    }
}

fn demote(client: &mut Client, leaving: &QuorumMember) -> Result {
    let quorum = client.retry(Client::quorum)?;
    if voter_ids(&quorum) == [leaving.id] {
        fail!("node {} is the only voter; add another first", leaving.id);
    }
    require_majority(quorum.voters.iter().filter(|voter| voter.id != leaving.id))?;
    match client.retry(|client| client.remove_voter(leaving)) {
        Err(error) if error.code() == Some(ErrorCode::VoterNotFound) => Ok(()),
        outcome => Ok(outcome?),
    }
}

fn report(client: &mut Client, json: bool, changed: bool, sentence: &str) -> Result {
    let quorum = client.retry(Client::quorum)?;
    let voters = voter_ids(&quorum);
    let sentence = format!("{sentence} Voters: {}", joined(&voters));
    output::confirm(json, &sentence, &json!({"voters": voters, "changed": changed}))?;
    warn_of_two(&quorum);
    Ok(())
}

pub fn unregister(client: &mut Client, id: i32, json: bool) -> Result {
    let survey = Survey::take(client)?;
    if !survey.cluster.brokers.contains_key(&id) {
        fail!("there is no broker {id}; the brokers are {}", joined(survey.cluster.brokers.keys()));
    }
    if let count @ 1.. = survey.replicas_on(id) {
        let replicas = units::plural(count as u32, "replica");
        fail!("broker {id} still has {replicas}; run `spool cluster drain {id}` first");
    }
    if survey.is_live(id) {
        fail!("broker {id} is running, or has not been fenced yet; stop it first");
    }
    match client.retry(|client| client.unregister_broker(id)) {
        Err(error) if error.code() == Some(ErrorCode::BrokerIdNotRegistered) => {}
        outcome => outcome?,
    }
    output::confirm(json, &format!("Unregistered broker {id}."), &json!({"broker": id, "changed": true}))?;
    if client.quorum().is_ok_and(|quorum| voter(&quorum, id).is_some()) {
        warn(&format!("node {id} is still a voter; run `spool cluster remove-voter {id}`, or replace it"));
    }
    Ok(())
}
