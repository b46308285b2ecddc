//! Holds the modules of `src/` to their layering, by reading the source.
//!
//! A module imports only those before it, the kernel's asynchronous interfaces and `unsafe` stay in
//! `runtime`, and the state machines do no I/O and read no clock.

use std::fs;
use std::path::Path;

const ORDER: &[&str] = &[
    "config",
    "protocol",
    "metrics",
    "runtime",
    "log",
    "metadata",
    "security",
    "partition",
    "quorum",
    "controller",
    "cluster",
    "group",
    "transaction",
    "simulation",
    "client",
    "shard",
    "server",
    "node",
    "import",
    "bench",
    "console",
    "tune",
    "cli",
];
const ONLY_IN_RUNTIME: [&str; 3] = ["glommio", "io_uring", "unsafe"];
const PURE: [&str; 9] = [
    "config",
    "protocol",
    "metadata",
    "partition",
    "quorum",
    "controller",
    "cluster",
    "group",
    "transaction",
];
const IMPURE_MODULES: [&str; 2] = ["fs", "thread"];
const IMPURE_TYPES: [&str; 7] =
    ["TcpStream", "TcpListener", "UdpSocket", "UnixStream", "ToSocketAddrs", "Instant", "SystemTime"];

/// Words and single marks, without comments and without string and character literals.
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
        } else {
            let length = rest.find(|c| !is_word(c)).unwrap_or(rest.len()).max(first.len_utf8());
            tokens.push(&rest[..length]);
            length
        };
        rest = rest[length..].trim_start();
    }
    tokens
}

/// The names that a path goes on with: one, or the first of each item in `{ ... }`.
fn next_segments<'a>(tokens: &[&'a str]) -> Vec<&'a str> {
    let mut names = Vec::new();
    let mut depth = 0;
    for (index, &token) in tokens.iter().enumerate() {
        match token {
            "{" => depth += 1,
            "}" => depth -= 1,
            _ if index == 0 || (depth == 1 && matches!(tokens[index - 1], "{" | ",")) => names.push(token),
            _ => {}
        }
        if depth == 0 {
            break;
        }
    }
    names
}

fn violations(module: &str, source: &str) -> Vec<String> {
    let Some(rank) = ORDER.iter().position(|known| *known == module) else {
        return vec![format!("{module} has no place in the import order")];
    };
    let tokens = tokens(source);
    // Unit tests, which end a file, may use files and clocks.
    let test_module = ["#", "[", "cfg", "(", "test", ")", "]", "mod", "tests", "{"];
    let tests_start = tokens.windows(test_module.len()).position(|window| window == test_module);
    let mut found = Vec::new();
    for (index, &token) in tokens.iter().enumerate() {
        let path = tokens[index + 1..].strip_prefix(&[":", ":"]).map(next_segments).unwrap_or_default();
        if token == "crate" {
            let later = path.iter().filter(|name| ORDER[rank + 1..].contains(name));
            found.extend(later.map(|name| format!("imports {name}, which comes after {module}")));
        }
        if module != "runtime" && ONLY_IN_RUNTIME.contains(&token) && (token == "unsafe" || !path.is_empty())
        {
            found.push(format!("uses {token} outside runtime"));
        }
        if PURE.contains(&module) && tests_start.is_none_or(|start| index < start) {
            let impure = match token {
                "std" => path.iter().copied().find(|name| IMPURE_MODULES.contains(name)),
                "rustix" | "libc" => Some(token),
                _ => IMPURE_TYPES.contains(&token).then_some(token),
            };
            found.extend(
                impure.map(|name| format!("uses {name}, but {module} does no I/O and reads no clock")),
            );
        }
    }
    found
}

fn check_tree(module: &str, path: &Path, found: &mut Vec<String>) -> usize {
    if path.is_dir() {
        return fs::read_dir(path)
            .unwrap()
            .map(|entry| check_tree(module, &entry.unwrap().path(), found))
            .sum();
    }
    if path.extension().is_none_or(|extension| extension != "rs") {
        return 0;
    }
    let mut source = fs::read_to_string(path).unwrap();
    if is_test_only(path) {
        source.insert_str(0, "#[cfg(test)] mod tests {");
    }
    found.extend(violations(module, &source).iter().map(|what| format!("{}: {what}", path.display())));
    1
}

/// Whether the module beside this file declares it under `#[cfg(test)]`.
fn is_test_only(path: &Path) -> bool {
    let parent = fs::read_to_string(path.with_file_name("mod.rs")).unwrap_or_default();
    parent.contains(&format!("#[cfg(test)]\nmod {};", path.file_stem().unwrap().display()))
}

#[test]
fn the_source_keeps_its_layers() {
    let mut found = Vec::new();
    let mut files = 0;
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap();
        if !matches!(module, "lib" | "main" | "fuzzing") {
            files += check_tree(module, &path, &mut found);
        }
    }
    assert!(files > 0 && found.is_empty(), "in {files} files:\n{}", found.join("\n"));
}

#[test]
fn the_check_sees_each_kind_of_violation() {
    for (module, source) in [
        ("log", "use crate::shard::Shard;"),
        ("log", "use crate::{config::{A, B}, shard};"),
        ("log", "fn f<'a>(c: &'a str) { g('\"', '\\'', \"\\\\\"); crate::server::run() }"),
        ("log", "use glommio::spawn_local;"),
        ("server", "unsafe { f() }"),
        ("quorum", "use std::{fmt, fs};"),
        ("partition", "let now = Instant::now();"),
        ("helpers", ""),
    ] {
        assert_eq!(violations(module, source).len(), 1, "{source}");
    }
    for (module, source) in [
        ("log", "use crate::{config::{log, shard}, runtime::Ring}; use std::fs;"),
        (
            "log",
            "// crate::shard\nconst A: &str = \"unsafe \\\" io_uring::\"; const B: &str = r#\"\" unsafe\"#;",
        ),
        ("runtime", "unsafe { io_uring::setup() }"),
        ("config", "use std::net::IpAddr; #[cfg(test)] mod tests { use std::fs; }"),
    ] {
        assert_eq!(violations(module, source), [""; 0], "{source}");
    }
}
