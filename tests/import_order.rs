//! Holds the modules of `src/` to their layering, by reading the source. The tables below are the rules.

use std::fs;
use std::path::Path;

/// The children of a module, each of which imports only those before it.
const ORDERS: &[(&str, &str)] = &[
    ("", "config protocol metrics io security storage cluster broker node client tools simulation fuzzing"),
    ("cluster", "metadata raft controller membership"),
    ("broker", "ids catalog reply peer replica coordinator shard api network"),
    (
        "broker::replica",
        "rules request stored imported cleaner repair clock backoff throttle broker effect jobs journal aborts truncation \
         state appends syncs delayed_produce reads following role watermark checkpoints deletions compaction damage \
         context partition replicas",
    ),
    (
        "broker::shard",
        "timer survey message outbox fetcher sync_rounds synced_ranges recovery_points open_segments compactions scrub",
    ),
    ("tools", "terminal table serve bench import console tune cli"),
];

/// Names that only these modules may use.
const CONFINED: &[(&str, &str)] = &[
    ("glommio io_uring", "io::uring"),
    ("tokio hyper hyper_util http_body_util", "node::monitor::http"),
    ("unsafe", "io simulation::io"),
];

/// These do no I/O and read no clock. Of `io` they may name only what [`PURE_IO`] lists.
const PURE: &str = "config protocol security::tables cluster broker::replica::rules broker::coordinator::group broker::coordinator::transaction";
const PURE_IO: &str = "random::HashMap random::HashSet random::FastState random::KeyedState";

/// These run in the simulation, and so reach the machine only through `io`.
const SIMULATED: &str = "security storage cluster broker node node::monitor::health";
/// The parts of them that no simulation runs, and that may bypass `io`: the logger, the metrics listener, the reading
/// of keys and the fetching of tokens. Of the two lists, the one that names a module more closely counts.
const UNSIMULATED: &str = "node::logger node::monitor security::keys security::oauth";

/// Paths to files, sockets, clocks, threads, locks, channels and randomness.
const MACHINE: &str = "std::fs std::os::unix::fs tempfile \
    std::net::TcpStream std::net::TcpListener std::net::UdpSocket std::net::ToSocketAddrs std::os::unix::net ureq::Agent \
    std::time::Instant SystemTime::now Timestamp::now Zoned::now \
    std::thread std::sync::mpsc std::sync::Mutex std::sync::RwLock std::sync::Condvar std::sync::Barrier \
    crossbeam::channel crossbeam::sync Uuid::new_v4 aws_lc_rs::rand";
/// Methods of `Path` that look at the file system.
const PATH_METHODS: &str =
    "exists try_exists read_dir read_link canonicalize symlink_metadata is_dir is_file";
const FILE_FACTS: &str = "metadata file_type";
/// The functions of these are system calls. Their types and constants are harmless.
const SYSTEM_CRATES: &str = "rustix libc nix";
/// These seed their hashers from the machine, so a simulation could not replay their order.
const RANDOM_ORDER: &str = "std::collections::HashMap std::collections::HashSet std::hash::RandomState \
    foldhash::HashMap foldhash::HashSet foldhash::fast::RandomState foldhash::quality::RandomState";

type Segments<'a> = Vec<&'a str>;

/// Words, `::` and single marks, without comments and without string and character literals.
fn tokens(source: &str) -> Vec<&str> {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let past = |text: &str, from: usize, end: &str| {
        text[from..].find(end).map_or(text.len(), |at| from + at + end.len())
    };
    let mut tokens = Vec::new();
    let mut rest = source.trim_start();
    while let Some(first) = rest.chars().next() {
        let raw = rest.strip_prefix("br").or(rest.strip_prefix('r'));
        let length = if rest.starts_with("//") {
            past(rest, 2, "\n")
        } else if rest.starts_with("/*") {
            past(rest, 2, "*/")
        } else if let Some(raw) = raw.filter(|raw| raw.trim_start_matches('#').starts_with('"')) {
            let hashes = raw.find('"').unwrap();
            past(rest, rest.len() - raw.len() + hashes + 1, &format!("\"{}", &raw[..hashes]))
        } else if first == '"' {
            let mut escaped = false;
            let closes = |c| {
                let closing = c == '"' && !escaped;
                escaped = c == '\\' && !escaped;
                closing
            };
            2 + rest[1..].find(closes).unwrap()
        } else if rest.starts_with("'\\") {
            past(rest, 3, "'")
        } else if let Some((end, '\'')) = rest.char_indices().nth(2).filter(|_| first == '\'') {
            end + 1
        } else if rest.starts_with("::") {
            tokens.push("::");
            2
        } else {
            let length = rest.find(|c| !is_word(c)).unwrap_or(rest.len()).max(first.len_utf8());
            tokens.push(&rest[..length]);
            length
        };
        rest = rest[length..].trim_start();
    }
    tokens
}

/// Reads a path, or a tree of them as in `a::{b, c::*}`, into `paths`. Returns the tokens after it.
fn read_paths<'a, 't>(
    mut prefix: Segments<'a>,
    mut tokens: &'t [&'a str],
    paths: &mut Vec<Segments<'a>>,
) -> &'t [&'a str] {
    loop {
        match tokens {
            ["{", rest @ ..] => {
                tokens = rest;
                while let [next, rest @ ..] = tokens {
                    tokens = match *next {
                        "}" => return rest,
                        "," => rest,
                        "as" => &rest[1..],
                        _ => read_paths(prefix.clone(), tokens, paths),
                    };
                }
                return tokens;
            }
            [name, "::", rest @ ..] => {
                prefix.push(name);
                tokens = rest;
            }
            [name, rest @ ..] => {
                if !matches!(*name, "self" | "<") {
                    prefix.push(name);
                }
                paths.push(prefix);
                return rest;
            }
            [] => return tokens,
        }
    }
}

/// A path in the source, from the crate's root if it starts there or at `super`. A method call is `.` and its name.
struct Mention<'a> {
    path: Segments<'a>,
    /// It is in an inline module under `#[cfg(test)]`.
    is_in_test: bool,
}

fn mentions<'a>(module: &[&'a str], tokens: &[&'a str]) -> Vec<Mention<'a>> {
    // Each open inline module, with the depth of braces around it and whether it is for tests.
    let (mut inline, mut depth) = (Vec::<(&str, usize, bool)>::new(), 0);
    let (mut found, mut rest) = (Vec::new(), tokens);
    while let [first, after @ ..] = rest {
        let (before, mut paths) = (&tokens[..tokens.len() - rest.len()], Vec::new());
        rest = match (*first, after) {
            (_, ["::", ..]) if first.starts_with(char::is_alphabetic) => {
                read_paths(Vec::new(), rest, &mut paths)
            }
            ("use", [name, "as" | ";", ..]) => {
                paths.push(vec![*name]);
                after
            }
            // `Metadata` and `FileType` have methods of the same names as `Path`.
            (".", [method, "(", ")", ..])
                if !before.iter().rev().take(12).any(|it| is_under(&[it], FILE_FACTS)) =>
            {
                paths.push(vec![".", method]);
                after
            }
            ("UNIX_EPOCH", [".", "elapsed", ..]) => {
                paths.push(vec!["SystemTime", "now"]);
                after
            }
            ("unsafe", _) => {
                paths.push(vec!["unsafe"]);
                after
            }
            ("mod", [name, "{", ..]) => {
                inline.push((name, depth, before.ends_with(&["cfg", "(", "test", ")", "]"])));
                after
            }
            _ => {
                depth = depth + usize::from(*first == "{") - usize::from(*first == "}");
                inline.pop_if(|(_, around, _)| *first == "}" && *around == depth);
                after
            }
        };
        for mut path in paths {
            if path[0] == "self" {
                path.remove(0);
            }
            let ups = path.iter().take_while(|name| **name == "super").count();
            if ups > 0 {
                let here: Segments = module.iter().copied().chain(inline.iter().map(|open| open.0)).collect();
                path = [&["crate"], &here[..here.len() - ups], &path[ups..]].concat();
            }
            found.push(Mention { path, is_in_test: inline.iter().any(|open| open.2) });
        }
    }
    found
}

fn segments(path: &str) -> Segments<'_> {
    path.split("::").filter(|name| !name.is_empty()).collect()
}

/// Whether `path` is one of the space-separated `list`, or below one.
fn is_under(path: &[&str], list: &str) -> bool {
    list.split_whitespace().any(|item| path.starts_with(&segments(item)))
}

fn is_simulated(module: &[&str]) -> bool {
    let closest = |list: &str| {
        list.split_whitespace().map(segments).filter(|item| module.starts_with(item)).map(|it| it.len()).max()
    };
    closest(SIMULATED) > closest(UNSIMULATED)
}

/// Whether an item of `list` occurs in `path`, or `path` imports its parent module whole or by a glob.
fn reaches(path: &[&str], list: &str) -> bool {
    let parent = path.strip_suffix(&["*"]).unwrap_or(path);
    list.split_whitespace().map(segments).any(|item| {
        let is_type = item[0].starts_with(char::is_uppercase);
        if is_type { path.ends_with(&item) } else { path.starts_with(&item) || item.starts_with(parent) }
    })
}

fn reaches_machine(path: &[&str]) -> bool {
    match path {
        [".", method] => is_under(&[method], PATH_METHODS),
        ["rustix", "buffer", ..] => false,
        _ if is_under(path, SYSTEM_CRATES) => !path.iter().any(|name| name.starts_with(char::is_uppercase)),
        _ => reaches(path, MACHINE),
    }
}

/// Why `module` may not import `target`, if it may not.
fn misordered(module: &[&str], target: &[&str]) -> Option<String> {
    ORDERS.iter().find_map(|(parent, children)| {
        let parent = segments(parent);
        let own = module.strip_prefix(&parent[..])?.first()?;
        let rank = |name: &str| children.split(' ').position(|child| child == name);
        match target.strip_prefix(&parent[..])?.first() {
            Some(other) if rank(other).is_some_and(|other| Some(other) <= rank(own)) => None,
            Some(other) if rank(other).is_some() => Some(format!("but {other} comes after {own}")),
            // A glob, an alias or a re-export would hide which child it is.
            _ => Some(format!("and must name one of: {children}")),
        }
    })
}

/// `is_test` is for a file that only tests compile. Those may use the machine, and keep to the order like any other.
fn violations(module: &[&str], source: &str, is_test: bool) -> Vec<String> {
    if misordered(module, module).is_some() {
        return vec!["has no place in ORDERS".to_owned()];
    }
    let mut found = Vec::new();
    for Mention { path, is_in_test } in mentions(module, &tokens(source)) {
        let confined =
            CONFINED.iter().find(|(names, homes)| is_under(&path, names) && !is_under(module, homes));
        let anywhere = path.strip_prefix(&["crate"]).and_then(|target| misordered(module, target));
        let anywhere = anywhere.or(confined.map(|(_, homes)| format!("which is only for {homes}")));
        let why = match &path[..] {
            // `io_names_its_simulated_back_end_once` covers this.
            ["crate", "simulation", "io", ..] if module == ["io"] => None,
            _ if anywhere.is_some() => anywhere,
            _ if is_test || is_in_test => None,
            ["crate", "io", item @ ..] if is_under(module, PURE) && !is_under(item, PURE_IO) => {
                Some("but does no I/O and reads no clock".to_owned())
            }
            _ if is_under(module, PURE) && reaches_machine(&path) => {
                Some("but does no I/O and reads no clock".to_owned())
            }
            _ if is_simulated(module) => (reaches_machine(&path) || reaches(&path, RANDOM_ORDER))
                .then(|| "and must go through io".to_owned()),
            _ => None,
        };
        if let Some(why) = why {
            found.push(format!("uses {}, {why}", path.join("::").replace(".::", ".")));
        }
    }
    found.dedup();
    found
}

struct SourceFile {
    /// As `broker::api`.
    module: String,
    text: String,
    is_test: bool,
}

fn read_module(path: &Path, module: String, is_test: bool, files: &mut Vec<SourceFile>) {
    let own = if module.is_empty() { "lib.rs" } else { "mod.rs" };
    let text = fs::read_to_string(if path.is_dir() { path.join(own) } else { path.to_owned() }).unwrap();
    for child in fs::read_dir(path).into_iter().flatten().map(|entry| entry.unwrap().path()) {
        let name = child.file_stem().unwrap().to_str().unwrap();
        let is_rust = child.join("mod.rs").exists() || child.extension().is_some_and(|it| it == "rs");
        if is_rust && !child.ends_with(own) && !child.ends_with("src/main.rs") {
            let lines: Vec<_> = text.lines().collect();
            let is_for_tests = lines
                .windows(2)
                .any(|pair| pair[0] == "#[cfg(test)]" && pair[1].ends_with(&format!("mod {name};")));
            let inner = format!("{module}::{name}").trim_start_matches(':').to_owned();
            read_module(&child, inner, is_test || is_for_tests, files);
        } else {
            assert!(!child.is_dir(), "{} has no mod.rs, and so is not checked", child.display());
        }
    }
    files.push(SourceFile { module, text, is_test });
}

fn source_files() -> Vec<SourceFile> {
    let mut files = Vec::new();
    read_module(Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/src")), String::new(), false, &mut files);
    files.sort_by(|a, b| a.module.cmp(&b.module));
    files
}

#[test]
fn the_source_keeps_its_layers() {
    let mut found = Vec::new();
    for SourceFile { module, text, is_test } in source_files() {
        found.extend(
            violations(&segments(&module), &text, is_test).iter().map(|what| format!("{module} {what}")),
        );
    }
    assert!(found.is_empty(), "{} violations:\n{}", found.len(), found.join("\n"));
}

#[test]
fn io_names_its_simulated_back_end_once() {
    let mut places = Vec::new();
    for file in source_files().iter().filter(|file| is_under(&segments(&file.module), "io")) {
        let tokens = tokens(&file.text);
        for index in (0..tokens.len()).filter(|index| tokens[*index] == "simulation") {
            let item = tokens[..index].rsplit(|token| matches!(*token, ";" | "}")).next().unwrap().concat();
            places.push((file.module.clone(), item.contains("#[cfg(test)]")));
        }
    }
    assert_eq!(places, [("io".to_owned(), true)], "each place, and whether it is under #[cfg(test)]");
}

#[test]
fn every_module_that_a_rule_names_exists() {
    let children = ORDERS
        .iter()
        .flat_map(|(parent, children)| children.split(' ').map(move |c| format!("{parent}::{c}")));
    let lists = CONFINED.iter().map(|(_, homes)| *homes).chain([PURE, SIMULATED, UNSIMULATED]);
    let (mut named, files): (Vec<_>, _) =
        (children.chain(lists.flat_map(str::split_whitespace).map(Into::into)).collect(), source_files());
    named.retain(|name| !files.iter().any(|file| segments(&file.module) == segments(name)));
    assert_eq!(named, [""; 0]);
}

#[test]
fn the_check_sees_each_kind_of_violation() {
    for (module, source) in [
        ("storage", "use crate::broker::Shard;"),
        ("storage", "use crate::{config::{A, B as C}, broker};"),
        ("storage", "fn f<'a>(c: &'a str) { g('\"', '\\'', \"\\\\\"); crate::node::run::<u8>() }"),
        ("storage", "use super::cluster::Image;"),
        ("storage::index", "mod tests { use super::super::super::cluster; }"),
        ("storage::index", "mod inner {} use self::super::super::cluster;"),
        ("storage", "use crate::*;"),
        ("storage", "use crate as root;"),
        ("broker::replica::reads", "use super::super::shard::Shard;"),
        ("broker::replica", "use crate::broker::{catalog::Catalog, shard::{self}};"),
        ("broker::replica", "use crate::broker as wing;"),
        ("broker::replica", "use super::ReexportedShard;"),
        ("broker::replica::reads", "use super::partition::Replica;"),
        ("broker::shard::scrub", "use super::Shard;"),
        ("cluster::raft", "use crate::cluster::controller::Controller;"),
        ("tools::bench", "use crate::tools::cli;"),
        ("io::threads", "use glommio::spawn_local;"),
        ("io::fs", "use crate::simulation::io::disk;"),
        ("node::control", "tokio::spawn(f)"),
        ("broker::api", "unsafe { f() }"),
        ("cluster::raft", "use std::{fmt, fs};"),
        ("cluster::raft", "use crate::io::clock::Instant;"),
        ("config", "let now = SystemTime::now();"),
        ("storage", "use std::net;"),
        ("storage", "use std::time::*;"),
        ("storage", "path.exists()"),
        ("storage", "rustix::fs::fsync(file)"),
        ("storage", "UNIX_EPOCH.elapsed()"),
        ("broker::api", "use std::collections::{BTreeMap, HashMap};"),
        ("node", "#[cfg(test)] mod tests { fn f() {} } fn g() { uuid::Uuid::new_v4() }"),
        ("node::monitor::health", "use std::time::Instant;"),
        ("security::stream", "use std::sync::{Arc, Mutex};"),
        ("helpers", ""),
        ("broker::helpers", ""),
    ] {
        assert_eq!(violations(&segments(module), source, false).len(), 1, "{module}: {source}");
    }
    for (module, source) in [
        ("storage", "use crate::{config::{node, broker}, io::fs}; use rustix::io::Errno;"),
        (
            "storage",
            "// crate::node\nconst A: &str = \"unsafe \\\" io_uring::\"; const B: &str = r#\"\" unsafe\"#;",
        ),
        ("storage", "entry.file_type()?.is_dir()"),
        ("storage", "pub(crate) mod tests { use super::*; }"),
        ("broker::shard::scrub", "use super::super::replica::Replica;"),
        ("io::uring::ring", "unsafe { io_uring::setup() }"),
        ("node::logger", "std::thread::spawn(f)"),
        ("cluster::raft", "use crate::io::random::HashMap;"),
        ("config", "use std::net::IpAddr; #[cfg(test)] mod tests { use std::fs; }"),
    ] {
        assert_eq!(violations(&segments(module), source, false), [""; 0], "{module}: {source}");
    }
}
