//! Who belongs to the cluster: adding, removing and replacing voters, and forgetting brokers.
//!
//! Each command starts from what the quorum is now, so one that was cut short can be run again.

use std::thread;
use std::time::{Duration, Instant};

use clap::Args;
use serde_json::json;

use super::snapshot::Snapshot;
use crate::client::{Client, Error, Quorum, QuorumMember, TICK};
use crate::protocol::ErrorCode;
use crate::tools::bench::units;
use crate::tools::console::output::{self, joined};
use crate::tools::console::{Result, fail, usage, warn};

/// A wait shorter than this needs no explanation.
const QUIET_WAIT: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Wait {
    /// How long to wait for the node to join and to catch up
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = units::parse_duration)]
    timeout: Duration,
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

/// The running observer with this id. Kafka may also list the id with the directories of its earlier disks.
fn observer(quorum: &Quorum, id: i32) -> Option<&QuorumMember> {
    let running = quorum.observers.iter().filter(|observer| observer.id == id && observer.is_up());
    running.min_by_key(|observer| observer.silent_ms)
}

fn voter_ids(quorum: &Quorum) -> Vec<i32> {
    quorum.voters.iter().map(|voter| voter.id).collect()
}

pub fn add(client: &mut Client, id: i32, wait: &Wait, json: bool) -> Result {
    match promote(client, id, wait)? {
        true => report(client, json, true, &format!("Added voter {id}.")),
        false => report(client, json, false, &format!("Node {id} is a voter already.")),
    }
}

pub fn remove(client: &mut Client, id: i32, json: bool) -> Result {
    let quorum = client.retry(Client::quorum)?;
    let leaving = require_voter(&quorum, id)?;
    if quorum.voters.len() == 1 {
        fail!("node {id} is the only voter; add another first");
    }
    change(client, ErrorCode::VoterNotFound, |client| client.remove_voter(leaving))?;
    report(client, json, true, &format!("Removed voter {id}."))
}

pub fn replace(client: &mut Client, old: i32, new: i32, wait: &Wait, json: bool) -> Result {
    if old == new {
        usage!("name two nodes; a voter that comes back with an empty disk regains its vote by itself");
    }
    let quorum = client.retry(Client::quorum)?;
    let leaving = require_voter(&quorum, old)?;
    promote(client, new, wait)?;
    change(client, ErrorCode::VoterNotFound, |client| client.remove_voter(leaving))?;
    report(client, json, true, &format!("Replaced voter {old} with node {new}."))
}

fn require_voter(quorum: &Quorum, id: i32) -> Result<&QuorumMember> {
    voter(quorum, id)
        .map_or_else(|| fail!("node {id} is no voter; the voters are {}", joined(voter_ids(quorum))), Ok)
}

/// Waits until node `id` observes the quorum, and has all that was committed when it was last looked at.
/// `None` if it is a voter, which it may also become by itself meanwhile.
fn await_newcomer(client: &mut Client, id: i32, wait: &Wait) -> Result<Option<QuorumMember>> {
    let (start, mut has_told, mut allowed_lag) = (Instant::now(), false, 0);
    let mut watermark = None;
    loop {
        let quorum = client.retry(Client::quorum)?;
        if let Some(earlier) = watermark.replace(quorum.high_watermark) {
            allowed_lag = quorum.high_watermark.saturating_sub(earlier).max(0);
        }
        let obstacle = match observer(&quorum, id) {
            _ if voter(&quorum, id).is_some() => return Ok(None),
            Some(node) if node.endpoint.is_none() => fail!(
                "node {id} has no controller listener; add controller to its process.roles, and a listener \
                 named in controller.listener.names, and restart it"
            ),
            Some(node) if node.lag.is_some_and(|lag| lag <= allowed_lag) => return Ok(Some(node.clone())),
            Some(_) => format!("node {id} has not caught up with the metadata log"),
            None => format!(
                "no node {id} observes the quorum; start it with the controller role and \
                 controller.quorum.bootstrap.servers"
            ),
        };
        if start.elapsed() >= wait.timeout {
            fail!("{obstacle}; nothing was changed");
        }
        if start.elapsed() >= QUIET_WAIT && !std::mem::replace(&mut has_told, true) {
            warn(&format!("waiting for up to {}s: {obstacle}", wait.timeout.as_secs_f64()));
        }
        thread::sleep(TICK);
    }
}

/// Makes node `id` a voter. Returns `false` if it already was one.
fn promote(client: &mut Client, id: i32, wait: &Wait) -> Result<bool> {
    let Some(newcomer) = await_newcomer(client, id, wait)? else { return Ok(false) };
    change(client, ErrorCode::DuplicateVoter, |client| client.add_voter(&newcomer)).map(|()| true)
}

/// Retries `call`. The error `done` means that an earlier attempt took effect, and its reply was lost.
fn change(
    client: &mut Client,
    done: ErrorCode,
    call: impl FnMut(&mut Client) -> Result<(), Error>,
) -> Result {
    match client.retry(call) {
        Err(error) if error.code() != Some(done) => Err(error.into()),
        _ => Ok(()),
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
    let snapshot = Snapshot::take(client)?;
    if !snapshot.cluster.brokers.contains_key(&id) {
        fail!("there is no broker {id}; the brokers are {}", joined(snapshot.cluster.brokers.keys()));
    }
    if let count @ 1.. = snapshot.replicas_on(id) {
        let replicas = units::plural(count, "replica");
        fail!("broker {id} still has {replicas}; run `spool cluster drain {id}` first");
    }
    if snapshot.is_live(id) {
        fail!("broker {id} is running, or has not been fenced yet; stop it first");
    }
    change(client, ErrorCode::BrokerIdNotRegistered, |client| client.unregister_broker(id))?;
    output::confirm(json, &format!("Unregistered broker {id}."), &json!({"broker": id, "changed": true}))?;
    if client.quorum().is_ok_and(|quorum| voter(&quorum, id).is_some()) {
        warn(&format!("node {id} is still a voter; run `spool cluster remove-voter {id}`, or replace it"));
    }
    Ok(())
}
