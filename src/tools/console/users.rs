//! `spool users`.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, IsTerminal, Read};
use std::path::PathBuf;

use ::console::Term;
use clap::Args;
use serde_json::{Value, json};

use self::Action::{Alter, Create, Delete, Describe, List};
use super::flags::{self, Brokers};
use super::topics::retry_change;
use super::{Result, fail, output, usage, warn};
use crate::client::{Client, Iterations, mechanism_name};
use crate::config::Secret;
use crate::protocol::ErrorCode;
use crate::security::ScramHash;
use crate::security::scram::DEFAULT_ITERATIONS;

const MAX_ITERATIONS: u32 = 16_384;
const MAX_PASSWORD_BYTES: u64 = 4096;

flags::actions! {
    /// Show the names of the users
    List list,
    /// Show the mechanisms of one user, or of all
    Describe describe,
    /// Make a user. The password is asked for, or is the first line of standard input
    Create create,
    /// Give a user a new password, in the same way
    Alter alter or "set-password",
    /// Delete a user, or only its password for --mechanism. Its ACLs and quotas stay
    Delete delete,
}

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    action: GivenAction,
    /// The same as --user
    #[arg(value_name = "USER", value_parser = flags::name, conflicts_with = "user")]
    name: Option<String>,
    /// The user's name, without "User:"
    #[arg(long, short, value_parser = flags::name)]
    user: Option<String>,
    /// SCRAM-SHA-256 or SCRAM-SHA-512 [default: both for a new user, and otherwise those that it has]
    #[arg(long, value_delimiter = ',', value_parser = mechanism)]
    mechanism: Vec<ScramHash>,
    /// The work of checking the password, from 4096 to 16384 [default: as before, or 4096]
    #[arg(long, value_name = "N", value_parser = iterations)]
    iterations: Option<u32>,
    /// Take the password from the first line of this file
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
    #[arg(long, hide = true, num_args = 0..=1, default_missing_value = "", allow_hyphen_values = true)]
    password: Option<String>,
    /// Succeed, and change nothing, if the user is there already
    #[arg(long)]
    if_not_exists: bool,
    /// Succeed if there is no such user
    #[arg(long)]
    if_exists: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    brokers: Brokers,
}

pub(super) fn mechanism(name: &str) -> Result<ScramHash, &'static str> {
    let known = ScramHash::ALL.iter().copied().find(|hash| mechanism_name(*hash).eq_ignore_ascii_case(name));
    known.ok_or("expected SCRAM-SHA-256 or SCRAM-SHA-512")
}

pub(super) fn iterations(text: &str) -> Result<u32, String> {
    let count =
        text.trim().parse().ok().filter(|count| (DEFAULT_ITERATIONS..=MAX_ITERATIONS).contains(count));
    count.ok_or_else(|| format!("expected {DEFAULT_ITERATIONS} to {MAX_ITERATIONS} iterations"))
}

pub fn run(options: &Options) -> Result {
    // This is not left to clap, whose error would print the password.
    if options.password.is_some() {
        usage!(
            "other users can read a command line; type the password when asked, pipe it in, or use --password-file"
        );
    }
    let action = options.action.one()?;
    flags::only_with(
        action,
        &[
            ("--mechanism", !options.mechanism.is_empty(), &[Create, Alter, Delete]),
            ("--iterations", options.iterations.is_some(), &[Create, Alter]),
            ("--password-file", options.password_file.is_some(), &[Create, Alter]),
            ("--if-not-exists", options.if_not_exists, &[Create]),
            ("--if-exists", options.if_exists, &[Describe, Alter, Delete]),
        ],
    )?;
    let name = options.user.as_deref().or(options.name.as_deref());
    match name {
        None if !matches!(action, List | Describe) => usage!("name the user with --user"),
        Some(name) if action == Create && name.starts_with("User:") => {
            usage!("only ACLs put \"User:\" before a name; leave it out here")
        }
        _ => {}
    }
    let client = &mut options.brokers.client()?;
    let mut users = client.retry(|client| client.users(name))?;
    if let Some(name) = name.filter(|_| users.is_empty() && action != Create && !options.if_exists) {
        let remedy = match action {
            Alter => ", but `spool users create` stores a password that replaces theirs",
            _ => "",
        };
        fail!("user {name} does not exist; those in a listener's sasl.jaas.config are not kept here{remedy}");
    }
    let (List | Describe) = action else {
        let name = name.expect("it was checked above");
        return change(client, options, action, name, &users.remove(name).unwrap_or_default());
    };
    show(options, action, &users)
}

fn show(options: &Options, action: Action, users: &BTreeMap<String, Iterations>) -> Result {
    if options.json {
        let credential = |(hash, count): (&ScramHash, &i32)| json!({"mechanism": mechanism_name(*hash), "iterations": count});
        let entry = |(name, own): (&String, &Iterations)| json!({"user": name, "credentials": own.iter().map(credential).collect::<Vec<_>>()});
        return output::print_json(&users.iter().map(entry).collect::<Vec<Value>>());
    }
    if action == List {
        return output::print(output::list(users.keys().map(String::as_str)));
    }
    let rows = users.iter().flat_map(|(name, own)| {
        own.iter().map(|(hash, count)| [name.clone(), mechanism_name(*hash).to_owned(), count.to_string()])
    });
    output::print(output::table(["USER", "MECHANISM", "ITERATIONS"], rows))
}

fn change(client: &mut Client, options: &Options, action: Action, name: &str, own: &Iterations) -> Result {
    let is_asked = |hash: &ScramHash| match (action, options.mechanism.is_empty()) {
        (Create, true) => true,
        (_, true) => own.contains_key(hash),
        (_, false) => options.mechanism.contains(hash) && (action != Delete || own.contains_key(hash)),
    };
    let hashes: Vec<ScramHash> = ScramHash::ALL.iter().copied().filter(is_asked).collect();
    if own.is_empty() != (action == Create) || hashes.is_empty() {
        match action {
            Create if !options.if_not_exists => {
                fail!("user {name} exists already; `spool users alter` gives it a new password")
            }
            Delete if !options.if_exists => fail!("user {name} has no password for that mechanism"),
            _ if options.json => return output::print_json(&json!({"user": name, "changed": false})),
            _ => return Ok(()),
        }
    }
    let password = (action != Delete).then(|| read_password(options, name)).transpose()?;
    let credentials = hashes.iter().map(|&hash| {
        let count = options.iterations.or(own.get(&hash).map(|count| *count as u32));
        (hash, password.clone().map(|password| (password, count.unwrap_or(DEFAULT_ITERATIONS))))
    });
    alter_passwords(client, name, credentials)?;
    let kept = own.keys().find(|hash| !hashes.contains(hash)).map(|hash| mechanism_name(*hash));
    let names = hashes.iter().map(|hash| mechanism_name(*hash)).collect::<Vec<_>>().join(" and ");
    let sentence = match (action, kept) {
        (Create, _) => format!("Created user {name}, for {names}."),
        (Delete, None) => format!("Deleted user {name}."),
        (Delete, Some(_)) => format!("Deleted the {names} password of user {name}."),
        (_, kept) => {
            kept.inspect(|kept| warn(&format!("the old password still works with {kept}")));
            format!("Set the password of user {name}, for {names}.")
        }
    };
    output::confirm(options.json, &sentence, &json!({"user": name, "changed": true}))
}

/// Sets each password with its iterations, or deletes it, and prints the broker's last warning.
pub(super) fn alter_passwords(
    client: &mut Client,
    name: &str,
    credentials: impl IntoIterator<Item = (ScramHash, Option<(Secret, u32)>)>,
) -> Result {
    let mut warning = None;
    for (hash, password) in credentials {
        let is_ours = |code| password.is_none() && code == ErrorCode::ResourceNotFound;
        let alter = |client: &mut Client| client.alter_password(name, hash, password.as_ref());
        warning = retry_change(client, is_ours, alter)?.flatten();
    }
    warning.inspect(|warning| warn(&output::printable(warning)));
    Ok(())
}

fn read_password(options: &Options, name: &str) -> Result<Secret> {
    let password = match &options.password_file {
        Some(path) => (std::fs::File::open(path).and_then(first_line))
            .or_else(|error| fail!("cannot read a password from {}: {error}", path.display()))?,
        None if io::stdin().is_terminal() => ask_twice(name)?,
        None => first_line(io::stdin())
            .or_else(|error| fail!("cannot read a password from standard input: {error}"))?,
    };
    if password.is_empty() {
        fail!("the password is empty; type one when asked, pipe it in, or use --password-file");
    }
    Ok(Secret::new(password))
}

fn first_line(input: impl Read) -> io::Result<String> {
    let line = BufReader::new(input.take(MAX_PASSWORD_BYTES + 2)).lines().next().transpose()?;
    match line.unwrap_or_default() {
        line if line.len() as u64 > MAX_PASSWORD_BYTES => {
            Err(io::Error::other(format!("it has more than {MAX_PASSWORD_BYTES} bytes")))
        }
        // Some editors start a file with a byte order mark.
        line => Ok(line.trim_start_matches('\u{feff}').into()),
    }
}

fn ask_twice(name: &str) -> Result<String> {
    let terminal = Term::stderr();
    if !terminal.is_term() {
        fail!("standard error is no terminal to ask on; pipe the password in, or use --password-file");
    }
    let ask = |prompt: &str| {
        (terminal.write_str(prompt).and_then(|()| terminal.read_secure_line()))
            .or_else(|error| fail!("cannot read a password from the terminal: {error}"))
    };
    let password = ask(&format!("Password for {}: ", output::printable(name)))?;
    if !password.is_empty() && ask("The same again: ")? != password {
        fail!("the two passwords differ, so nothing is changed");
    }
    Ok(password)
}
