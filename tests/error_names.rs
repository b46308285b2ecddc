//! The docs, comments and messages call Kafka's errors by name, since few readers know their numbers.

use std::fs;
use std::path::Path;

use regex::{Regex, RegexBuilder};

/// Where a number stands for an error. Exit codes and HTTP's three-digit statuses from 200 up are not meant.
fn numbered_error() -> Regex {
    let number = r"-?(1[0-9]{2}|[0-9]{1,2})";
    let forms = [
        format!(r"\b[Ee]rrors?( codes?)?\s+\(?{number}\b"),
        format!(r"\b[A-Z]+_[A-Z_]+`? \({number}\)"),
        format!(r"\b{number} \(`?[A-Z]+_[A-Z_]+"),
        format!(r"\b[A-Z]+_[A-Z_]+`?,? (or|and not) {number}([,.;:] | \||[.]?$| (from|for|after) )"),
        format!(r"\b(gets?|Kafka says|(answered|refused) with)\s+{number}([,.;:] | \||[.]?$)"),
    ];
    RegexBuilder::new(&forms.join("|")).unicode(false).multi_line(true).build().unwrap()
}

fn search(path: &Path, pattern: &Regex, found: &mut Vec<String>) {
    if path.is_dir() {
        for entry in fs::read_dir(path).unwrap() {
            search(&entry.unwrap().path(), pattern, found);
        }
    } else if path
        .extension()
        .is_some_and(|end| ["md", "rs", "py", "sh", "yml"].iter().any(|own| end == *own))
        && !path.ends_with(file!())
    {
        let text = fs::read_to_string(path).unwrap();
        for place in pattern.find_iter(&text) {
            let line = text[..place.start()].matches('\n').count() + 1;
            found.push(format!("{}:{line}: {}", path.display(), place.as_str()));
        }
    }
}

#[test]
fn no_page_or_comment_numbers_an_error() {
    let (root, pattern, mut found) = (Path::new(env!("CARGO_MANIFEST_DIR")), numbered_error(), Vec::new());
    for place in ["README.md", "CHANGELOG.md", "docs", "src", "tests", "scripts", "benches", "tuning"] {
        assert!(root.join(place).exists(), "{place} has moved");
        search(&root.join(place), &pattern, &mut found);
    }
    assert!(found.is_empty(), "write the error's name, such as NOT_ENOUGH_REPLICAS:\n{}", found.join("\n"));
}

#[test]
fn numbered_errors_are_told_from_other_numbers() {
    let pattern = numbered_error();
    for text in [
        "| Error 44 |",
        "it gets error\n45 until it expires",
        "the storage error (56)",
        "INVALID_RECORD (87)",
        "19 (`NOT_ENOUGH_REPLICAS`)",
        "`MESSAGE_TOO_LARGE`, or 18 |",
        "a commit gets 90, as at older versions",
        "The write gets 19.",
    ] {
        assert!(pattern.is_match(text), "{text}");
    }
    for text in ["exit code 1", "Each answers 200 and `ok`", "it gets 16 MiB", "gets 1.5 s", "error 503"] {
        assert!(!pattern.is_match(text), "{text}");
    }
}
