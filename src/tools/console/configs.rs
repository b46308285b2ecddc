//! `spool configs`.

use std::collections::{BTreeMap, BTreeSet};

use clap::{Arg, ArgAction, ArgGroup, ArgMatches, Args, Command, FromArgMatches, ValueEnum};
use serde_json::{Value, json};

use self::Action::{Alter, Describe};
use super::flags::{self, Brokers};
use super::output::{self, cell};
use super::{Result, quotas, usage};
use crate::client::{Client, QuotaFilter, Resource, Setting};
use crate::security::{Party, QuotaEntity};

flags::actions! {
    /// Show the settings that were made on a topic, a broker, a group, a user, a client or an IP address, or on each
    Describe describe,
    /// Change settings, all or none
    Alter alter,
}

#[derive(Clone, Copy, ValueEnum)]
enum EntityType {
    #[value(alias = "topic")]
    Topics,
    #[value(alias = "broker")]
    Brokers,
    #[value(alias = "group")]
    Groups,
    #[value(alias = "user")]
    Users,
    #[value(alias = "client")]
    Clients,
    #[value(alias = "ip")]
    Ips,
}

#[derive(Args)]
#[command(group = ArgGroup::new("short").multiple(true))]
pub struct Options {
    #[command(flatten)]
    action: GivenAction,
    /// Whose settings; give users and clients for the quotas of a user's client
    #[arg(long, conflicts_with = "short")]
    entity_type: Vec<EntityType>,
    #[command(flatten)]
    names: EntityNames,
    /// Short for --entity-type topics --entity-name TOPIC
    #[arg(long, short, group = "short", value_parser = flags::name)]
    topic: Option<String>,
    /// Short for --entity-type brokers --entity-name ID
    #[arg(long, group = "short", value_name = "ID")]
    broker: Option<i32>,
    /// Short for --entity-type brokers --entity-default
    #[arg(long, group = "short")]
    broker_defaults: bool,
    /// Short for --entity-type groups --entity-name GROUP
    #[arg(long, group = "short", value_parser = flags::name)]
    group: Option<String>,
    /// Short for --entity-type users --entity-name USER
    #[arg(long, group = "short", value_parser = flags::name)]
    user: Option<String>,
    /// Short for --entity-type users --entity-default
    #[arg(long, group = "short")]
    user_defaults: bool,
    /// Short for --entity-type clients --entity-name ID
    #[arg(long, group = "short", value_name = "ID", value_parser = flags::name)]
    client: Option<String>,
    /// Short for --entity-type clients --entity-default
    #[arg(long, group = "short")]
    client_defaults: bool,
    /// Short for --entity-type ips --entity-name ADDRESS
    #[arg(long, group = "short", value_name = "ADDRESS", value_parser = flags::name)]
    ip: Option<String>,
    /// Short for --entity-type ips --entity-default
    #[arg(long, group = "short")]
    ip_defaults: bool,
    /// Settings to make, as in retention.ms=1000,cleanup.policy=[compact,delete] or producer_byte_rate=10MB
    #[arg(long, value_name = "KEY=VALUE,...")]
    add_config: Vec<String>,
    /// Settings to return to their defaults
    #[arg(long, value_name = "KEY,...", value_delimiter = ',')]
    delete_config: Vec<String>,
    /// Have the broker check a change to a topic, a broker or a group, and do not make it
    #[arg(long)]
    dry_run: bool,
    /// Show inherited settings and defaults too
    #[arg(long)]
    all: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    brokers: Brokers,
}

/// Each `--entity-name` and, as `None`, each `--entity-default`, in the order in which they were given.
struct EntityNames(Vec<Option<String>>);

impl Args for EntityNames {
    fn augment_args(command: Command) -> Command {
        let flag = |name| Arg::new(name).long(name).action(ArgAction::Append).conflicts_with("short");
        let name = flag("entity-name").value_name("NAME").value_parser(flags::name);
        let default = flag("entity-default").num_args(0).default_missing_value("");
        command
            .arg(name.help(
                "The name of a topic, a group, a user or a client, the id of a broker, or an IP address",
            ))
            .arg(default.help("The defaults of all brokers, users, clients or IP addresses"))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for EntityNames {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let places = |flag| matches.indices_of(flag).into_iter().flatten();
        let names = matches.get_many::<String>("entity-name").into_iter().flatten().cloned().map(Some);
        let all = places("entity-name").zip(names).chain(places("entity-default").map(|place| (place, None)));
        Ok(Self(all.collect::<BTreeMap<_, _>>().into_values().collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|names| *self = names)
    }
}

enum Scope {
    One(Resource),
    EveryTopic,
    EveryBroker,
    EveryGroup,
    Clients(QuotaFilter),
}

impl Options {
    /// Each type with its party, which is `None` if no name was given for it.
    fn entities(&self) -> Result<Vec<(EntityType, Option<Party>)>> {
        if self.names.0.len() > self.entity_type.len() {
            usage!("each --entity-name and --entity-default needs an --entity-type");
        }
        let names = self.names.0.iter().map(|name| Some(name.clone().map_or(Party::Default, Party::Named)));
        let long = self.entity_type.iter().copied().zip(names.chain(std::iter::repeat(None)));
        let short = [
            (EntityType::Topics, self.topic.clone(), false),
            (EntityType::Brokers, self.broker.map(|id| id.to_string()), self.broker_defaults),
            (EntityType::Groups, self.group.clone(), false),
            (EntityType::Users, self.user.clone(), self.user_defaults),
            (EntityType::Clients, self.client.clone(), self.client_defaults),
            (EntityType::Ips, self.ip.clone(), self.ip_defaults),
        ];
        let short = short.into_iter().flat_map(|(kind, name, is_default)| {
            let parties = name.map(Party::Named).into_iter().chain(is_default.then_some(Party::Default));
            parties.map(move |party| (kind, Some(party)))
        });
        Ok(long.chain(short).collect())
    }

    fn scope(&self) -> Result<Scope> {
        use EntityType::{Brokers, Clients, Groups, Ips, Topics, Users};
        const NOBODY: &Option<Party> = &Some(Party::Unnamed);
        let quotas = |parties: [&Option<Party>; 3]| {
            let [user, client_id, ip] = parties.map(Clone::clone);
            Scope::Clients(QuotaFilter { user, client_id, ip })
        };
        Ok(match &self.entities()?[..] {
            [] => usage!(
                "say whose settings, with --topic, --broker, --group, --user, --client, --ip or --entity-type"
            ),
            [(Topics, None)] => Scope::EveryTopic,
            [(Topics, Some(Party::Named(name)))] => Scope::One(Resource::Topic(name.clone())),
            [(Topics, Some(_))] => {
                usage!("topics take their defaults from the brokers; use --broker-defaults")
            }
            [(Brokers, None)] => Scope::EveryBroker,
            [(Brokers, Some(Party::Named(name)))] => match name.parse() {
                Ok(id) => Scope::One(Resource::Broker(id)),
                Err(_) => usage!("a broker's --entity-name is its numeric id, not {name}"),
            },
            [(Brokers, Some(_))] => Scope::One(Resource::BrokerDefaults),
            [(Groups, None)] => Scope::EveryGroup,
            [(Groups, Some(Party::Named(name)))] => Scope::One(Resource::Group(name.clone())),
            [(Groups, Some(_))] => {
                usage!("groups take their defaults from the brokers; use --broker-defaults")
            }
            [(Users, user)] => quotas([user, NOBODY, NOBODY]),
            [(Clients, id)] => quotas([NOBODY, id, NOBODY]),
            [(Users, user), (Clients, id)] | [(Clients, id), (Users, user)] => quotas([user, id, NOBODY]),
            [(Ips, ip)] => quotas([NOBODY, NOBODY, ip]),
            _ => usage!(
                "name one topic, broker, group or IP address, or a user, a client, or a user and a client"
            ),
        })
    }

    /// Each key with its new value, or with `None` to delete it.
    fn changes(&self) -> Result<Vec<(String, Option<String>)>> {
        let mut changes: Vec<_> =
            self.delete_config.iter().map(|key| (key.trim().to_owned(), None)).collect();
        for (number, item) in (1..).zip(self.add_config.iter().flat_map(|list| items(list))) {
            // The message does not quote the item, which may be the rest of a password.
            let Ok((key, value)) = flags::key_value(item) else {
                usage!(
                    "item {number} of --add-config is not KEY=VALUE; a value with commas goes in brackets: [a,b]"
                )
            };
            let value = value.trim();
            let unwrapped = value.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
            changes.push((key, Some(unwrapped.unwrap_or(value).to_owned())));
        }
        if changes.is_empty() {
            usage!("--alter needs --add-config or --delete-config");
        }
        Ok(changes)
    }
}

pub fn run(options: &Options) -> Result {
    let action = options.action.one()?;
    flags::only_with(
        action,
        &[
            ("--add-config", !options.add_config.is_empty(), &[Alter]),
            ("--delete-config", !options.delete_config.is_empty(), &[Alter]),
            ("--dry-run", options.dry_run, &[Alter]),
            ("--all", options.all, &[Describe]),
        ],
    )?;
    let client = &mut options.brokers.client()?;
    let resources = match (action, options.scope()?) {
        (Alter, Scope::One(resource)) => return alter(client, options, &resource),
        (Alter, _) if options.dry_run => {
            usage!("--dry-run goes only with one topic, broker or group")
        }
        (
            Alter,
            Scope::Clients(QuotaFilter { user: Some(user), client_id: Some(client_id), ip: Some(ip) }),
        ) => {
            let entity = QuotaEntity { user, client_id, ip };
            return quotas::alter(client, &entity, options.changes()?, options.json);
        }
        (Alter, _) => usage!("--alter needs --entity-name or --entity-default"),
        (_, Scope::Clients(_)) if options.all => usage!("--all goes only with topics, brokers and groups"),
        (_, Scope::Clients(filter)) => return quotas::describe(client, &filter, options.json),
        (_, Scope::One(resource)) => vec![require(client, &resource).map(|()| resource)?],
        (_, Scope::EveryTopic) => {
            client.retry(Client::topics)?.into_iter().map(|topic| Resource::Topic(topic.name)).collect()
        }
        (_, Scope::EveryBroker) => {
            let brokers = client.retry(Client::broker_ids)?.into_iter().map(Resource::Broker);
            brokers.chain([Resource::BrokerDefaults]).collect()
        }
        (_, Scope::EveryGroup) => {
            let mut names = BTreeSet::from_iter(client.retry(Client::groups_with_settings)?);
            names.extend(client.retry(Client::groups)?.into_iter().map(|group| group.id));
            // The group with the empty id can have offsets, but no settings.
            names.into_iter().filter(|name| !name.is_empty()).map(Resource::Group).collect()
        }
    };
    describe(client, options, &resources)
}

/// Fails at once for a missing topic. The broker's `UNKNOWN_TOPIC_OR_PARTITION` would be retried.
fn require(client: &mut Client, resource: &Resource) -> Result {
    let Resource::Topic(name) = resource else { return Ok(()) };
    match client.retry(|client| client.topic(name)) {
        // A user who may not describe the topic may still be allowed its settings.
        Err(error) if !error.is_denial() => Err(error.into()),
        _ => Ok(()),
    }
}

fn entity(resource: &Resource) -> (&'static str, Option<String>) {
    match resource {
        Resource::Topic(name) => ("topics", Some(name.clone())),
        Resource::Broker(id) => ("brokers", Some(id.to_string())),
        Resource::BrokerDefaults => ("brokers", None),
        Resource::Group(name) => ("groups", Some(name.clone())),
    }
}

fn describe(client: &mut Client, options: &Options, resources: &[Resource]) -> Result {
    let (mut entries, mut rows) = (Vec::new(), Vec::new());
    for resource in resources {
        let mut settings = client.retry(|client| client.settings(resource))?;
        settings.retain(|setting| options.all || setting.is_own);
        let (kind, name) = entity(resource);
        let configs: Vec<Value> = settings.iter().map(as_json).collect();
        entries.push(json!({"entity_type": kind, "entity_name": name, "configs": configs}));
        let name = name.unwrap_or_else(|| "<default>".to_owned());
        rows.extend(
            settings.iter().map(|s| [name.clone(), s.name.clone(), s.source.to_owned(), marked_value(s)]),
        );
    }
    if options.json {
        return output::print_json(&entries);
    }
    output::print(output::table(["ENTITY", "NAME", "SOURCE", "VALUE"], rows))
}

fn as_json(setting: &Setting) -> Value {
    let mut entry = json!({"name": setting.name, "value": setting.value, "source": setting.source});
    if let Some(no_effect) = &setting.no_effect {
        entry["no_effect"] = json!(no_effect.reason);
    }
    entry
}

fn marked_value(setting: &Setting) -> String {
    let value = cell(setting.value.as_ref());
    match &setting.no_effect {
        Some(no_effect) if value.is_empty() => format!("- (no effect: {})", no_effect.reason),
        Some(no_effect) => format!("{value} (no effect: {})", no_effect.reason),
        None => value,
    }
}

fn alter(client: &mut Client, options: &Options, resource: &Resource) -> Result {
    let changes = options.changes()?;
    require(client, resource)?;
    let no_effect = client.retry(|client| client.alter_settings(resource, &changes, options.dry_run))?;
    let (kind, name) = entity(resource);
    let entry = json!({"entity_type": kind, "entity_name": name, "changed": !options.dry_run});
    let verb = if options.dry_run { "Would update" } else { "Completed updating" };
    output::confirm_settings(options.json, &format!("{verb} config for {resource}."), entry, &no_effect)
}

/// Splits at the commas outside brackets.
fn items(list: &str) -> impl Iterator<Item = &str> {
    let mut is_inside = false;
    list.split(move |c| {
        is_inside = (is_inside || c == '[') && c != ']';
        c == ',' && !is_inside
    })
}
