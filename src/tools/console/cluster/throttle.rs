//! Kafka's four settings that slow the copying of replicas.
//!
//! Nothing records who set them, so lifting the throttle removes them wherever they are. That is what lets any
//! later run clean up after one that was killed.

use std::collections::{BTreeMap, BTreeSet};

use crate::client::{self, Client, Moves, Resource};
use crate::tools::console::Result;
use crate::tools::console::output::joined;

/// In each pair of settings, the first is the leader's and the second the follower's.
const RATES: [&str; 2] = ["leader.replication.throttled.rate", "follower.replication.throttled.rate"];
const REPLICAS: [&str; 2] =
    ["leader.replication.throttled.replicas", "follower.replication.throttled.replicas"];

/// Limits `moves` to `rate` bytes a second, into and out of each broker.
pub fn apply(client: &mut Client, moves: &Moves, rate: u64) -> Result {
    let mut topics: BTreeMap<&str, [Vec<String>; 2]> = BTreeMap::new();
    let mut involved = BTreeSet::new();
    for (at, moving) in moves.iter().filter(|(_, moving)| !moving.adding.is_empty()) {
        let sides = topics.entry(&at.topic).or_default();
        // Any of the old replicas may come to lead, and so to send.
        for (side, brokers) in sides.iter_mut().zip([&moving.origin(), &moving.adding]) {
            side.extend(brokers.iter().map(|broker| format!("{}:{broker}", at.partition)));
        }
        involved.extend(&moving.replicas);
    }
    let rates = RATES.map(|name| (name.to_owned(), Some(rate.to_string())));
    for broker in involved {
        alter(client, &Resource::Broker(broker), &rates)?;
    }
    for (topic, sides) in topics {
        let lists = [0, 1].map(|side| (REPLICAS[side].to_owned(), Some(joined(&sides[side]))));
        alter(client, &Resource::Topic(topic.to_owned()), &lists)?;
    }
    Ok(())
}

/// Returns whether there was a throttle. A broker that is down keeps its rates, which do nothing by themselves.
pub fn lift(client: &mut Client) -> Result<bool> {
    let topics = client.retry(Client::topics)?;
    let settings = client.retry(|client| client.topic_settings(&topics, &REPLICAS))?;
    let throttled =
        settings.into_iter().filter(|(_, settings)| settings.iter().any(|setting| setting.is_own));
    let mut found: Vec<_> = throttled.map(|(topic, _)| (Resource::Topic(topic), REPLICAS)).collect();
    for broker in client.retry(Client::broker_ids)?.into_iter().map(Resource::Broker) {
        let settings = unless_gone(client.retry(|client| client.settings(&broker)))?;
        if settings.iter().any(|setting| setting.is_own && RATES.contains(&setting.name.as_str())) {
            found.push((broker, RATES));
        }
    }
    for (resource, names) in &found {
        alter(client, resource, &names.map(|name| (name.to_owned(), None)))?;
    }
    Ok(!found.is_empty())
}

fn alter(client: &mut Client, resource: &Resource, changes: &[(String, Option<String>)]) -> Result {
    unless_gone(client.retry(|client| {
        // `UNKNOWN_TOPIC_OR_PARTITION` would be retried, so check whether the topic has been deleted.
        client.alter_settings(resource, changes, false).map(drop).or_else(|error| match resource {
            Resource::Topic(name) => client.topic(name).and(Err(error)),
            _ => Err(error),
        })
    }))
}

fn unless_gone<T: Default>(outcome: Result<T, client::Error>) -> Result<T> {
    match outcome {
        Err(client::Error::Absent(_)) => Ok(T::default()),
        outcome => Ok(outcome?),
    }
}
