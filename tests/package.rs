//! What the source embeds must be in the archive of `cargo package`, or `cargo install` fails outside a checkout.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

/// The paths that a source file names to the compiler.
fn embedded(source: &str) -> Vec<&str> {
    let after = |mark| source.split(mark).skip(1);
    let marked = ["include_str!(", "include_bytes!(", "include!(", "#[path ="].into_iter().flat_map(after);
    marked
        .map(|rest| rest.trim_start().strip_prefix('"').expect("name the file by a plain relative path"))
        .map(|rest| rest.split('"').next().unwrap())
        .collect()
}

#[test]
fn the_archive_has_every_file_that_the_source_embeds() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut list = Command::new(env!("CARGO"));
    let output =
        list.args(["package", "--list", "--allow-dirty", "--frozen"]).current_dir(root).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let listing = String::from_utf8(output.stdout).unwrap();
    let packed: BTreeSet<_> =
        listing.lines().filter_map(|name| root.join(name).canonicalize().ok()).collect();
    let sources = listing.lines().filter(|name| name.starts_with("src/") && name.ends_with(".rs"));
    let mut found = 0;
    for source in sources.map(|name| root.join(name)) {
        for name in embedded(&fs::read_to_string(&source).unwrap()) {
            let is_packed =
                source.with_file_name(name).canonicalize().is_ok_and(|path| packed.contains(&path));
            assert!(is_packed, "{} embeds {name}, which the archive lacks", source.display());
            found += 1;
        }
    }
    assert!(found > 0 && listing.lines().any(|name| name == "Cargo.lock"), "{listing}");
}
