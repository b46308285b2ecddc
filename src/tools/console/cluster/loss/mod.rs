//! `spool cluster accept-loss`: lists what is lost, has the controller record it, and aborts orphaned transactions.
//!
//! It keeps no state of its own, so running it again finishes whatever an interruption has left. It needs no group
//! or transaction coordinator, since the partitions that those keep their state in may be the offline ones.

mod orphans;
mod plan;

use clap::{Args, value_parser};
use serde_json::json;

use super::leaders;
use crate::client::{Client, Election, Offsets, TopicPartition};
use crate::protocol::extension::ClusterReport;
use crate::tools::bench::units;
use crate::tools::console::output::{self, printable};
use crate::tools::console::reset::{self, Selection};
use crate::tools::console::{Result, fail, warn};
use plan::Plan;

#[derive(Args)]
pub struct Options {
    /// Only this topic, or some of its partitions, also if a stopped broker may have their records; may be repeated
    #[arg(long, short, value_name = "TOPIC[:0,1,...]", value_parser = Selection::parse)]
    topic: Vec<Selection>,
    /// As if every topic were named with --topic
    #[arg(long, conflicts_with = "topic")]
    all_topics: bool,
    /// Go on from this broker's log, and not from the best one. Logs that have diverged need it
    #[arg(long, value_name = "BROKER", value_parser = value_parser!(i32).range(0..))]
    keep: Option<i32>,
    /// Only list the consequences
    #[arg(long)]
    dry_run: bool,
}

pub fn run(client: &mut Client, options: &Options, json: bool) -> Result {
    client.retry(Client::broker_ids)?;
    let selected = reset::select(client, &options.topic, &Offsets::new())?;
    let report = report(client)?;
    let topics = client.retry(Client::topics)?;
    let is_selected = |at: &TopicPartition| {
        selected.is_empty() || selected.get(&at.topic).is_some_and(|some| some.contains(&at.partition))
    };
    let is_named = options.all_topics || !selected.is_empty();
    let mut plan = Plan::new(&report, &topics, is_selected, is_named, options.keep);
    plan.find_groups(client);
    let candidates = match client.briefly(orphans::unclaimed) {
        Ok((candidates, _)) => candidates,
        Err(error) if error.is_denial() => return Err(error.into()),
        Err(error) => {
            warn(&format!("orphaned transactions are not listed beforehand: {error}"));
            Default::default()
        }
    };
    let say = |text: &str| if json { Ok(()) } else { output::print(printable(text) + "\n") };
    let consequences =
        [plan.consequences(), Vec::from_iter(candidates.iter().map(orphans::consequence))].concat();
    consequences.iter().try_for_each(|line| say(line))?;

    let (mut outcome, mut aborted, mut failure) = (leaders::Outcome::default(), Vec::new(), None);
    if !options.dry_run {
        let election = Election::AcceptLoss { keep: options.keep, in_sync_only: is_named };
        outcome = leaders::hold(client, election, plan.partitions())?;
        failure = client.retry(|client| orphans::abort(client, &mut aborted)).err();
    }
    let changed = !(outcome.elected.is_empty() && aborted.is_empty());
    let sentence = match (options.dry_run, changed) {
        (true, _) => "Nothing was changed, as this is a dry run.".to_owned(),
        (_, false) => "Nothing was given up.".to_owned(),
        (_, true) => format!(
            "Accepted the loss in {}, and aborted {}.",
            units::plural(outcome.elected.len(), "partition"),
            units::plural(aborted.len(), "orphaned transaction")
        ),
    };
    let refused = outcome.refused.iter().map(|(at, _)| at);
    let failed = Vec::from_iter(plan.left.iter().map(|(at, _)| at).chain(refused));
    let document = json!({
        "losses": plan.losses,
        "groups": plan.rewinds,
        "consequences": consequences,
        "accepted": outcome.elected,
        "failed": failed,
        "aborted": aborted,
        "changed": changed,
    });
    output::confirm(json, &sentence, &document)?;
    let messages = [outcome.error_message(), plan.error_message(), failure.map(|error| error.to_string())];
    let messages: Vec<_> = messages.into_iter().flatten().collect();
    if messages.is_empty() { Ok(()) } else { fail!("{}", messages.join("; and ")) }
}

fn report(client: &mut Client) -> Result<ClusterReport> {
    const INSTEAD: &str = "`spool cluster elect --unclean` gives an offline partition a leader";
    match client.retry(Client::cluster_report)? {
        Some(report) if report.outages.is_some() => Ok(report),
        Some(ClusterReport { feature_level, .. }) => fail!(
            "a cluster at feature level {feature_level} records no losses, and `spool cluster status` shows who \
             holds the level back; until it rises, {INSTEAD}"
        ),
        None => fail!("these brokers are Kafka's or of spool 0.1.0, and record no losses; {INSTEAD}"),
    }
}
