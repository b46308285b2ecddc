//! The flags that several commands share, and the rules that clap cannot state.

use std::time::Duration;

use clap::{Args, ValueEnum};

use super::properties::{self, Properties};
use super::{Result, usage, warn};
use crate::client::Client;
use crate::config::choice_name;

/// The timeout of a connection attempt or a reply. It is well under a group's session timeout.
const TIMEOUT: Duration = Duration::from_secs(20);
const DEFAULT_SERVER: &str = "127.0.0.1:9092";

#[derive(Args)]
pub struct Brokers {
    /// Any brokers of the cluster, unless the property bootstrap.servers has them [default: 127.0.0.1:9092]
    #[arg(long, global = true, visible_alias = "broker-list", short, value_name = "HOST:PORT", value_delimiter = ',',
          value_parser = address)]
    bootstrap_server: Vec<String>,
    #[arg(long, global = true, hide = true, num_args = 0..=1, default_missing_value = "", 
          value_parser = instead("there is no ZooKeeper; use --bootstrap-server HOST:PORT with the address \
           of a broker"))]
    zookeeper: Option<String>,
    /// A file of Kafka's client properties, such as security.protocol, ssl.* and sasl.*
    #[arg(long, global = true, aliases = ["consumer.config", "producer.config"], value_name = "FILE",
          value_parser = properties::read)]
    command_config: Option<Properties>,
}

impl Brokers {
    /// For a command that has no properties of its own.
    pub fn client(&self) -> Result<Client> {
        self.client_with(self.properties(&[]))
    }

    /// A client from those of [`Self::properties`] that the command has not taken for itself.
    pub fn client_with(&self, mut properties: Properties) -> Result<Client> {
        let servers = match properties.text("bootstrap.servers") {
            _ if !self.bootstrap_server.is_empty() => self.bootstrap_server.clone(),
            Some(listed) => (listed.split(',').map(address).collect::<Result<_, _>>())
                .or_else(|why| usage!("in the property bootstrap.servers: {why}"))?,
            None => vec![DEFAULT_SERVER.to_owned()],
        };
        Ok(Client::new(servers, properties.into_profile()?.into(), TIMEOUT).with_notices(warn))
    }

    /// The properties of `--command-config`, overridden by those `given` as flags.
    pub fn properties(&self, given: &[(String, String)]) -> Properties {
        self.command_config.clone().unwrap_or_default().with(given)
    }
}

fn address(text: &str) -> Result<String, String> {
    let text = text.trim();
    let schemes = ["PLAINTEXT://", "SSL://", "SASL_PLAINTEXT://", "SASL_SSL://"];
    // The scheme is ignored. As in Java, only security.protocol chooses the protocol.
    let text = schemes.iter().find_map(|scheme| text.strip_prefix(scheme)).unwrap_or(text);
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

/// The name of a topic or a group. Only its length is checked here.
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

fn spelt(actions: &[impl ValueEnum], separator: &str) -> String {
    Vec::from_iter(actions.iter().map(|action| format!("--{}", choice_name(action.clone())))).join(separator)
}

/// Declares `Action`, and the arguments `GivenAction`, which take each action as a word or as the flag of that name.
macro_rules! actions {
    ($($(#[$help:meta])* $variant:ident $flag:ident $(or $alias:literal)?,)+) => {
        #[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
        enum Action {
            $($(#[value(alias = $alias)])? $variant,)+
        }

        #[derive(clap::Args)]
        struct GivenAction {
            /// What to do; the same as the flag of that name
            action: Option<Action>,
            $($(#[$help])* #[arg(long $(, visible_alias = $alias)?)] $flag: bool,)+
        }

        impl GivenAction {
            fn one(&self) -> Result<Action> {
                flags::exactly_one([self.action, $(self.$flag.then_some(Action::$variant)),+])
            }
        }
    };
}
pub(super) use actions;

pub fn exactly_one<A: ValueEnum + Copy>(given: impl IntoIterator<Item = Option<A>>) -> Result<A> {
    match Vec::from_iter(given.into_iter().flatten())[..] {
        [action] => Ok(action),
        _ => usage!("give exactly one of {}", spelt(A::value_variants(), ", ")),
    }
}

/// Refuses a flag that `action` would ignore. A rule is a flag, whether it was given, and its actions.
pub fn only_with<A: ValueEnum + PartialEq>(action: A, rules: &[(&str, bool, &[A])]) -> Result {
    match rules.iter().find(|(_, given, actions)| *given && !actions.contains(&action)) {
        Some((flag, _, actions)) => usage!("{flag} goes only with {}", spelt(actions, " or ")),
        None => Ok(()),
    }
}
