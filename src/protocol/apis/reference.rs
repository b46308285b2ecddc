//! Checks that the table of `docs/api.md` lists what is served. `UPDATE_DOCS=1 cargo test` rewrites it.

use super::{Api, ApiKey};

#[test]
fn the_api_table_is_up_to_date() {
    let mut table = String::from("| Key | API | Versions |\n|--:|---|---|\n");
    for key in ApiKey::iter() {
        let versions = Api::find(key as i16).map_or("not served".to_owned(), |api| {
            match api.versions.clone().into_inner() {
                (first, last) if first == last => first.to_string(),
                (first, last) => format!("{first} to {last}"),
            }
        });
        table += &format!("| {} | {key:?} | {versions} |\n", key as i16);
    }
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/api.md");
    let page = std::fs::read_to_string(path).unwrap();
    let (before, rest) = page.split_at(page.find("| Key |").unwrap());
    let expected = [before, &table, &rest[rest.find("\n\n").unwrap() + 1..]].concat();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return std::fs::write(path, expected).unwrap();
    }
    assert!(page == expected, "docs/api.md is out of date; run UPDATE_DOCS=1 cargo test --lib api_table");
}
