//! `spool configs`.

use clap::{ArgGroup, Args, ValueEnum};
use serde_json::{Value, json};

use super::flags::{self, Brokers};
use super::output::{self, cell};
use super::{Result, usage};
use crate::client::{Client, Resource};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Action {
    Describe,
    Alter,
}

#[derive(Clone, Copy, ValueEnum)]
enum EntityType {
    #[value(alias = "topic")]
    Topics,
    #[value(alias = "broker")]
    Brokers,
}

#[derive(Args)]
#[command(group = ArgGroup::new("entity").args(["entity_type", "topic", "broker", "broker_defaults"]))]
pub struct Options {
    /// What to do; the same as the flag of that name
    action: Option<Action>,
    /// Show the settings that were made on a topic or a broker, or on each
    #[arg(long)]
    describe: bool,
    /// Change settings, all or none
    #[arg(long)]
    alter: bool,
    /// Whose settings
    #[arg(long)]
    entity_type: Option<EntityType>,
    /// The topic's name, or the broker's id
    #[arg(long, value_name = "NAME", value_parser = flags::name,
          conflicts_with_all = ["topic", "broker", "broker_defaults"])]
    entity_name: Option<String>,
    /// The defaults of all brokers
    #[arg(long, conflicts_with_all = ["entity_name", "topic", "broker", "broker_defaults"])]
    entity_default: bool,
    /// Short for --entity-type topics --entity-name TOPIC
    #[arg(long, short, value_parser = flags::name)]
    topic: Option<String>,
    /// Short for --entity-type brokers --entity-name ID
    #[arg(long, value_name = "ID")]
    broker: Option<i32>,
    /// Short for --entity-type brokers --entity-default
    #[arg(long)]
    broker_defaults: bool,
    /// Settings to make, as in retention.ms=1000,cleanup.policy=[compact,delete]
    #[arg(long, value_name = "KEY=VALUE,...")]
    add_config: Vec<String>,
    /// Settings to return to their defaults
    #[arg(long, value_name = "KEY,...", value_delimiter = ',')]
    delete_config: Vec<String>,
    /// Show inherited settings and defaults too
    #[arg(long)]
    all: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    brokers: Brokers,
}

enum Scope {
    One(Resource),
    Every(EntityType),
}

impl Options {
    fn scope(&self) -> Result<Scope> {
        let short = (self.topic.clone().map(Resource::Topic))
            .or(self.broker.map(Resource::Broker))
            .or(self.broker_defaults.then_some(Resource::BrokerDefaults));
        Ok(Scope::One(match (short, self.entity_type, &self.entity_name) {
            (Some(resource), ..) => resource,
            (_, None, _) => usage!("say whose settings, with --topic, --broker or --entity-type"),
            (_, Some(EntityType::Topics), _) if self.entity_default => {
                usage!("topics take their defaults from the brokers; use --broker-defaults")
            }
            (_, Some(EntityType::Brokers), _) if self.entity_default => Resource::BrokerDefaults,
            (_, Some(kind), None) => return Ok(Scope::Every(kind)),
            (_, Some(EntityType::Topics), Some(name)) => Resource::Topic(name.clone()),
            (_, Some(EntityType::Brokers), Some(name)) => match name.parse() {
                Ok(id) => Resource::Broker(id),
                Err(_) => usage!("a broker's --entity-name is its numeric id, not {name}"),
            },
        }))
    }
}

pub fn run(options: &Options) -> Result {
    let action = flags::action(options.action, &[options.describe, options.alter])?;
    flags::only_with(
        action,
        &[
            ("--add-config", !options.add_config.is_empty(), &[Action::Alter]),
            ("--delete-config", !options.delete_config.is_empty(), &[Action::Alter]),
            ("--all", options.all, &[Action::Describe]),
        ],
    )?;
    let client = &mut options.brokers.client()?;
    let resources = match (action, options.scope()?) {
        (Action::Alter, Scope::One(resource)) => return alter(client, options, &resource),
        (Action::Alter, Scope::Every(_)) => usage!("--alter needs --entity-name or --entity-default"),
        (_, Scope::One(resource)) => vec![require(client, &resource).map(|()| resource)?],
        (_, Scope::Every(EntityType::Topics)) => {
            client.retry(Client::topics)?.into_iter().map(|topic| Resource::Topic(topic.name)).collect()
        }
        (_, Scope::Every(EntityType::Brokers)) => {
            let brokers = client.retry(Client::broker_ids)?.into_iter().map(Resource::Broker);
            brokers.chain([Resource::BrokerDefaults]).collect()
        }
    };
    describe(client, options, &resources)
}

/// The broker's own error for a missing topic is one that clients retry.
fn require(client: &mut Client, resource: &Resource) -> Result {
    if let Resource::Topic(name) = resource {
        client.retry(|client| client.topic(name))?;
    }
    Ok(())
}

fn entity(resource: &Resource) -> (&'static str, Option<String>) {
    match resource {
        Resource::Topic(name) => ("topics", Some(name.clone())),
        Resource::Broker(id) => ("brokers", Some(id.to_string())),
        Resource::BrokerDefaults => ("brokers", None),
    }
}

fn describe(client: &mut Client, options: &Options, resources: &[Resource]) -> Result {
    let (mut entries, mut rows) = (Vec::new(), Vec::new());
    for resource in resources {
        let mut settings = client.retry(|client| client.settings(resource))?;
        settings.retain(|setting| options.all || setting.is_own);
        let (kind, name) = entity(resource);
        let configs: Vec<Value> =
            settings.iter().map(|s| json!({"name": s.name, "value": s.value, "source": s.source})).collect();
        entries.push(json!({"entity_type": kind, "entity_name": name, "configs": configs}));
        let name = name.unwrap_or_else(|| "<default>".to_owned());
        rows.extend(settings.into_iter().map(|s| [name.clone(), s.name, s.source.to_owned(), cell(s.value)]));
    }
    if options.json {
        return output::print_json(&entries);
    }
    output::print(output::table(["ENTITY", "NAME", "SOURCE", "VALUE"], rows))
}

fn alter(client: &mut Client, options: &Options, resource: &Resource) -> Result {
    let mut changes: Vec<_> = options.delete_config.iter().map(|key| (key.trim().to_owned(), None)).collect();
    for item in options.add_config.iter().flat_map(|list| items(list)) {
        let Ok((key, value)) = flags::key_value(item) else {
            usage!(
                "--add-config takes KEY=VALUE, not \"{item}\"; a value with commas goes in brackets: [a,b]"
            )
        };
        let value = value.trim();
        let unwrapped = value.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        changes.push((key, Some(unwrapped.unwrap_or(value).to_owned())));
    }
    if changes.is_empty() {
        usage!("--alter needs --add-config or --delete-config");
    }
    require(client, resource)?;
    client.retry(|client| client.alter_settings(resource, &changes, false))?;
    let (kind, name) = entity(resource);
    let entry = json!({"entity_type": kind, "entity_name": name, "changed": true});
    output::confirm(options.json, &format!("Completed updating config for {resource}."), &entry)
}

/// Splits at the commas outside brackets.
fn items(list: &str) -> impl Iterator<Item = &str> {
    let mut is_inside = false;
    list.split(move |c| {
        is_inside = (is_inside || c == '[') && c != ']';
        c == ',' && !is_inside
    })
}
