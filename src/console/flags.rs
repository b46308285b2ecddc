//! The flags that several commands share, and the rules that clap cannot state.

use std::time::Duration;

use clap::{Args, ValueEnum};

use super::properties::{self, Properties};
use super::{Result, usage, warn};
use crate::client::Client;

/// For a connection or a reply. It is well under a group's session timeout.
const TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Args)]
pub struct Brokers {
    /// Any brokers of the cluster
    #[arg(long, global = true, visible_alias = "broker-list", short, value_name = "HOST:PORT", value_delimiter = ',',
          default_value = "127.0.0.1:9092", value_parser = address)]
    bootstrap_server: Vec<String>,
    #[arg(long, global = true, hide = true, num_args = 0..=1, default_missing_value = "", 
          value_parser = instead("there is no ZooKeeper; use --bootstrap-server HOST:PORT with the address \
           of a broker"))]
    zookeeper: Option<String>,
    /// A file of client properties, with a KEY=VALUE on each line
    #[arg(long, global = true, aliases = ["consumer.config", "producer.config"], value_name = "FILE",
          value_parser = properties::read)]
    command_config: Option<Properties>,
}

impl Brokers {
    /// For a command that no property of a client affects.
    pub fn client(&self) -> Result<Client> {
        self.properties(&[]).warn_of_rest().map(|()| self.plain_client())
    }

    /// For a command that goes through [`Self::properties`] itself.
    pub fn plain_client(&self) -> Client {
        Client::new(self.bootstrap_server.clone(), TIMEOUT).with_notices(warn)
    }

    /// Those of the file, and over them those that were `given` as flags.
    pub fn properties(&self, given: &[(String, String)]) -> Properties {
        self.command_config.clone().unwrap_or_default().with(given)
    }
}

fn address(text: &str) -> Result<String, String> {
    let text = text.trim();
    let text = text.strip_prefix("PLAINTEXT://").unwrap_or(text);
    match text.rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok() => {
            Ok(text.to_owned())
        }
        _ => Err("expected HOST:PORT, as in localhost:9092".into()),
    }
}

/// The parser for a flag of Kafka's scripts that is not offered. It refuses any value with `advice`.
pub fn instead(advice: &'static str) -> impl Fn(&str) -> Result<String, &'static str> + Clone {
    move |_| Err(advice)
}

/// The name of a topic or a group. The broker judges the rest.
pub fn name(text: &str) -> Result<String, String> {
    match text.len() {
        1..=32_767 => Ok(text.to_owned()),
        _ => Err("a name has 1 to 32767 bytes".into()),
    }
}

pub fn key_value(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((key, value)) if !key.trim().is_empty() => Ok((key.trim().to_owned(), value.to_owned())),
        _ => Err("expected KEY=VALUE".into()),
    }
}

fn spelling(action: &impl ValueEnum) -> String {
    action.to_possible_value().map(|value| format!("--{}", value.get_name())).unwrap_or_default()
}

/// The one action that was asked for, as a word or as a flag. `flags` is in the order of the variants.
pub fn action<A: ValueEnum + Copy>(word: Option<A>, flags: &[bool]) -> Result<A> {
    let flagged =
        A::value_variants().iter().zip(flags).filter(|(_, given)| **given).map(|(action, _)| *action);
    match word.into_iter().chain(flagged).collect::<Vec<A>>()[..] {
        [action] => Ok(action),
        _ => usage!(
            "give exactly one of {}",
            A::value_variants().iter().map(spelling).collect::<Vec<_>>().join(", ")
        ),
    }
}

/// Refuses a flag that `action` would ignore. A rule is a flag, whether it was given, and its actions.
pub fn only_with<A: ValueEnum + PartialEq>(action: A, rules: &[(&str, bool, &[A])]) -> Result {
    match rules.iter().find(|(_, given, actions)| *given && !actions.contains(&action)) {
        Some((flag, _, actions)) => {
            usage!("{flag} goes only with {}", actions.iter().map(spelling).collect::<Vec<_>>().join(" or "))
        }
        None => Ok(()),
    }
}
