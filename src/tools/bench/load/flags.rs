//! A load as the user gave it, and how that becomes a [`Load`]: a file's keys are flags, and the command line's win.

use std::error::Error as _;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command, CommandFactory, FromArgMatches, Parser, ValueEnum};

use super::file::{Entry, LoadFile, SETTINGS};
use super::named::NAMED;
use super::{Clients, Fixed, Kind, Load, Values, openmessaging};
use crate::config::choice_name;
use crate::tools::bench::engine::STAMP_BYTES;
use crate::tools::bench::options::Machine;
use crate::tools::bench::{Error, Result, fail, warn};

const WORDS: &str = "words";
const WORDS_HELP: &str = "A kind of load, a named load or a load file, or a kind and one of the others

Kinds:
- end-to-end:    Write and read at once, and time each record from producer to consumer (the default)
- produce:       Write, and time the acknowledgements
- consume:       Write a backlog, then time reading it
- backlog:       Pause the consumers, and time how they catch up while the producers go on
- transactions:  Write in transactions, and time their commits
- commits:       Commit offsets, and time that

Named loads: logs, events, many-producers, many-partitions

A load file is YAML, with these flags as its keys, or a workload of OpenMessaging Benchmark";
const PAYLOAD_SOURCES: [&str; 2] = ["payload-file", "payload-data"];

static COMMAND: LazyLock<Command> = LazyLock::new(Load::command);

pub fn is_flag(name: &str) -> bool {
    COMMAND.get_arguments().any(|arg| arg.get_long() == Some(name))
}

/// The flag of a field of [`Load`].
pub fn flag_of(field: &str) -> Option<&'static str> {
    COMMAND.get_arguments().find(|arg| arg.get_id() == field)?.get_long()
}

fn is_flag_of<T: Args>(name: &str) -> bool {
    T::augment_args(Command::new("")).get_arguments().any(|arg| arg.get_long() == Some(name))
}

#[derive(Clone, Debug)]
pub struct Flag {
    name: String,
    value: String,
    /// The key and the line, if it comes from a file.
    entry: Option<Entry>,
}

impl Flag {
    fn new(name: &str, value: &str) -> Self {
        Self { name: name.to_owned(), value: value.to_owned(), entry: None }
    }

    pub fn from_entry(name: &str, value: String, entry: &Entry) -> Self {
        Self { name: name.to_owned(), value, entry: Some(entry.clone()) }
    }

    fn argument(&self) -> Option<String> {
        match (self.name.as_str(), self.value.as_str()) {
            ("load", _) | ("cold", "false") => None,
            ("cold", "true") => Some("--cold".to_owned()),
            (name, value) => Some(format!("--{name}={value}")),
        }
    }

    /// What is wrong with the value, if anything.
    fn fault(&self) -> Option<String> {
        let choices = |names: Vec<String>| format!("write one of {}", names.join(", "));
        if self.name == "load" {
            let kinds = Kind::value_variants().iter().map(|kind| choice_name(*kind));
            return Kind::from_str(&self.value, false).err().map(|_| choices(kinds.collect()));
        }
        let error = Load::try_parse_from(self.argument()).err()?;
        let arg = COMMAND.get_arguments().find(|arg| arg.get_long() == Some(&self.name))?;
        let names = arg.get_value_parser().possible_values().into_iter().flatten();
        let names = names.map(|name| name.get_name().to_owned());
        Some(error.source().map_or_else(|| choices(names.collect()), |cause| cause.to_string()))
    }
}

/// What the command line says about the load.
#[derive(Clone, Debug, Default)]
pub struct LoadFlags {
    words: Vec<String>,
    flags: Vec<Flag>,
}

pub struct Resolved {
    pub load: Load,
    /// Of the named load or the file.
    pub name: Option<String>,
}

fn parse_word(word: &str) -> Result<String, String> {
    let known = Kind::value_variants().iter().map(|kind| choice_name(*kind));
    let known: Vec<String> = known.chain(NAMED.map(|(name, _)| name.to_owned())).collect();
    if known.iter().any(|name| name == word) || word.contains(['.', '/']) || Path::new(word).is_file() {
        return Ok(word.to_owned());
    }
    Err(format!("write one of {}, or the path of a load file", known.join(", ")))
}

impl Args for LoadFlags {
    fn augment_args(command: Command) -> Command {
        let words = Arg::new(WORDS).value_name("LOAD").num_args(1..=2).value_parser(parse_word);
        let words = words.help(WORDS_HELP.lines().next()).long_help(WORDS_HELP).help_heading(None::<&str>);
        // A kind and a name need not be next to each other.
        command.arg(words.action(clap::ArgAction::Append)).args(COMMAND.get_arguments())
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for LoadFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut flags = Vec::new();
        for (id, name) in COMMAND.get_arguments().filter_map(|arg| Some((arg.get_id(), arg.get_long()?))) {
            if matches.value_source(id.as_str()) == Some(ValueSource::CommandLine) {
                let values = matches.get_raw(id.as_str()).into_iter().flatten();
                flags.extend(values.map(|value| Flag::new(name, &value.to_string_lossy())));
            }
        }
        Ok(Self { words: matches.get_many(WORDS).into_iter().flatten().cloned().collect(), flags })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}

impl LoadFlags {
    /// The kind that the command line names.
    pub fn kind(&self) -> Option<Kind> {
        self.words.iter().find_map(|word| Kind::from_str(word, false).ok())
    }

    pub fn has(&self, name: &str) -> bool {
        self.flags.iter().any(|flag| flag.name == name)
    }

    /// As if `--name=value` came last on the command line.
    pub fn with(&self, name: &str, value: &str) -> Result<Self> {
        let flag = Flag::new(name, value);
        if let Some(fault) = flag.fault() {
            fail!("--{name} cannot be {value}: {fault}");
        }
        Ok(Self { words: self.words.clone(), flags: [&self.flags[..], &[flag]].concat() })
    }

    pub fn resolve(&self, machine: &Machine) -> Result<Resolved> {
        let (kinds, files): (Vec<_>, Vec<_>) =
            self.words.iter().partition(|word| Kind::from_str(word, false).is_ok());
        if kinds.len() > 1 || files.len() > 1 {
            fail!("give at most one kind of load, and one named load or file");
        }
        let file = files.first().map(|name| LoadFile::open(name)).transpose()?;
        let mut flags = file.as_ref().map(|file| self.flags_of(file)).transpose()?.unwrap_or_default();
        flags.extend(kinds.iter().map(|kind| Flag::new("load", kind)).chain(self.flags.iter().cloned()));
        let origin = file.as_ref().map(|file| Origin::new(file, &flags)).unwrap_or_default();
        let load = build(&flags).map_err(|error| origin.cite(error))?;
        let load = Load { origin, ..load };
        load.validate(machine)?;
        let name = file.map(|file| match file.find("name") {
            Some(entry) => entry.value.clone(),
            None => file.path.file_stem().unwrap_or_default().to_string_lossy().into_owned(),
        });
        Ok(Resolved { load, name })
    }

    /// The flags of `file`, less those that the command line replaces.
    fn flags_of(&self, file: &LoadFile) -> Result<Vec<Flag>> {
        let mut flags = Vec::new();
        if file.entries.iter().any(is_theirs) {
            flags.extend(openmessaging::DEFAULTS.map(|(name, value)| Flag::new(name, value)));
        }
        for entry in file.entries.iter().filter(|entry| entry.key != "name") {
            if is_theirs(entry) {
                flags.extend(openmessaging::translate(file, entry)?);
            } else if is_flag(&entry.key) || entry.key == "load" {
                flags.push(Flag::from_entry(&entry.key, entry.value.clone(), entry));
            } else {
                return Err(file.error(entry.line, unknown_key(&entry.key)));
            }
        }
        for (index, flag) in flags.iter().enumerate().filter(|(_, flag)| flag.name != SETTINGS) {
            let rivals =
                flags[..index].iter().filter(|other| other.name == flag.name && other.value != flag.value);
            if let Some((entry, earlier)) =
                flag.entry.as_ref().zip(rivals.filter_map(|other| other.entry.as_ref()).next())
            {
                let Entry { line, key, .. } = earlier;
                return Err(
                    file.error(entry.line, format!("{} says otherwise than {key} on line {line}", entry.key))
                );
            }
        }
        let has_payloads =
            PAYLOAD_SOURCES.iter().chain(&["compressible", "payload-count"]).any(|name| self.has(name));
        flags.retain(|flag| match flag.name.as_str() {
            SETTINGS => true,
            name if PAYLOAD_SOURCES.contains(&name) => !has_payloads,
            name => !self.has(name),
        });
        for flag in &mut flags {
            let Some(entry) = &flag.entry else { continue };
            if let Some(fault) = flag.fault() {
                return Err(
                    file.error(entry.line, format!("{} cannot be {}: {fault}", entry.key, entry.value))
                );
            }
            if PAYLOAD_SOURCES.contains(&flag.name.as_str()) {
                flag.value = file.locate(entry)?;
            }
        }
        Ok(flags)
    }
}

fn unknown_key(key: &str) -> String {
    let known = COMMAND.get_arguments().filter_map(Arg::get_long).chain(openmessaging::KEYS);
    let scored = known.chain(["name", "load"]).map(|name| (strsim::levenshtein(name, key), name));
    match scored.min().filter(|(distance, _)| *distance <= 2) {
        Some((_, name)) => format!("spool bench cannot honour {key}; did you mean {name}?"),
        None => format!("spool bench cannot honour {key}; remove it to run the load without it"),
    }
}

/// Where a load's flags came from, if from a file.
#[derive(Clone, Debug, Default)]
pub struct Origin {
    /// Each flag that the file set, with the line that did.
    lines: Vec<(String, String)>,
    pub is_openmessaging: bool,
}

impl Origin {
    fn new(file: &LoadFile, flags: &[Flag]) -> Self {
        let lines = flags.iter().filter_map(|flag| {
            let Entry { line, key, value } = flag.entry.as_ref()?;
            Some((format!("--{}", flag.name), format!("{}:{line}: {key}: {value}", file.path.display())))
        });
        Self { lines: lines.collect(), is_openmessaging: file.entries.iter().any(is_theirs) }
    }

    /// Adds the lines that set the flags which `error` names.
    pub fn cite(&self, error: Error) -> Error {
        let message = error.to_string();
        let named: Vec<&str> = message.split(|c: char| !c.is_ascii_alphabetic() && c != '-').collect();
        let lines = self.lines.iter().filter(|(flag, _)| named.contains(&flag.as_str()));
        let lines: String = lines.map(|(flag, line)| format!("\n  {line} sets {flag}")).collect();
        Error::Failed(message + &lines)
    }
}

fn is_theirs(entry: &Entry) -> bool {
    openmessaging::KEYS.contains(&entry.key.as_str())
}

fn build(flags: &[Flag]) -> Result<Load> {
    let named = flags.iter().rfind(|flag| flag.name == "load");
    let kind = named.and_then(|flag| Kind::from_str(&flag.value, false).ok()).unwrap_or_default();
    let implied = (kind == Kind::Backlog).then(|| "--topics=1".to_owned());
    let arguments = implied.into_iter().chain(flags.iter().filter_map(Flag::argument));
    let mut load = Load::try_parse_from(arguments).map_err(|error| Error::Failed(error.to_string()))?;
    (load.kind, load.rate) = (kind, load.rate.filter(|rate| *rate > 0));
    if let Some(flag) = flags.iter().find(|flag| is_flag_of::<Clients>(&flag.name))
        && matches!(kind, Kind::Consume | Kind::Transactions | Kind::Commits)
    {
        fail!("--{} is for clients like Java's, which {} does not have", flag.name, choice_name(kind));
    }
    // The command line may switch a part of a file's load off.
    let is_typed = |name| flags.iter().any(|flag| flag.entry.is_none() && flag.name == name);
    let is_switched_off = |flag: &Flag, switch| flag.entry.is_some() && is_typed(switch);
    for flag in flags {
        if is_flag_of::<Fixed>(&flag.name) && load.clients.is_some() {
            fail!(
                "--{} shapes fixed requests, and this load has clients like Java's; use --producers, --batch-size \
                 and --groups",
                flag.name
            );
        }
        // These three have always been accepted in any load.
        let is_unused = match flag.name.as_str() {
            "backlog" => !matches!(kind, Kind::Consume | Kind::Backlog),
            "readers" | "fetch-size" => !kind.reads(),
            _ => false,
        };
        if is_unused && !is_switched_off(flag, "load") {
            warn(&format!("--{} has no effect in {}", flag.name, choice_name(kind)));
        }
        if let Some((reason, _)) =
            lack_of_effect(&flag.name, &load).filter(|(_, it)| !is_switched_off(flag, *it))
        {
            fail!("--{} has no effect {reason}", flag.name);
        }
    }
    let values = match (&load.payload_file, &load.payload_data) {
        (Some(path), _) => Some(Values::of_lines(path)?),
        (_, Some(path)) if load.record_bytes >= STAMP_BYTES as u64 => {
            Some(Values::of_pieces(path, load.record_bytes)?)
        }
        _ => None,
    };
    if let Some(values) = values {
        (load.record_bytes, load.values) = (values.mean_length(), Some(Arc::new(values)));
    }
    Ok(load)
}

/// Why `flag` does nothing in `load`, if so, and the flag that is the cause.
fn lack_of_effect(flag: &str, load: &Load) -> Option<(&'static str, &'static str)> {
    const OF_COMMITS: [&str; 8] = [
        "load",
        "connections",
        "partitions",
        "replicas",
        "threads",
        "idle-connections",
        "warmup",
        "duration",
    ];
    let on_file = "on the values of a file";
    Some(match flag {
        _ if load.kind == Kind::Commits && !OF_COMMITS.contains(&flag) => {
            ("on commits, which have no records", "load")
        }
        "pace" if load.rate.is_none() => ("without a --rate", "rate"),
        "key-skew" | "key-order" if load.keys.is_none() => ("without --keys", "keys"),
        "groups" | "consumers" | "commit-interval" if !load.kind.reads() => {
            ("in a load that does not read", "load")
        }
        "paused-groups" | "drain" if load.kind != Kind::Backlog => ("outside `spool bench backlog`", "load"),
        "record-size" | "payload-data" | "compressible" | "payload-count" if load.payload_file.is_some() => {
            (on_file, "payload-file")
        }
        "compressible" | "payload-count" if load.payload_data.is_some() => (on_file, "payload-data"),
        "producer-partitions" if load.kind == Kind::Transactions => ("on transactions", "load"),
        _ => return None,
    })
}
