//! The syntax of Java's `.properties` files, and of `--override key=value`.
//!
//! It differs from `java.util.Properties` only where Java would misread a file that an editor saved: the text is
//! Unicode, and spaces after a continuing backslash are ignored. Values are trimmed, as Kafka trims them.

use std::sync::Arc;

use super::host::{NOT_UTF8, decode};
use super::message::{ConfigError, Origin};

const BAD_ESCAPE: &str = "\\u must be followed by four hexadecimal digits; write a backslash as \\\\";

/// One `key=value`, with its escapes resolved.
#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub key: String,
    pub value: String,
    pub origin: Origin,
}

/// The entries of a file, in order, duplicates included.
pub(super) fn parse(name: &str, bytes: &[u8]) -> Result<Vec<Entry>, ConfigError> {
    let name: Arc<str> = name.into();
    let text = decode(bytes).replace("\r\n", "\n");
    let mut lines = text.split(['\n', '\r']).map(trim).enumerate();
    let mut entries = Vec::new();
    while let Some((index, first)) = lines.next() {
        if first.is_empty() || first.starts_with(['#', '!']) {
            continue;
        }
        let origin = Origin::File { name: name.clone(), line: index + 1 };
        let mut logical = String::new();
        let mut line = first;
        while let Some(head) = continued(line) {
            logical.push_str(head);
            line = lines.next().map_or("", |(_, next)| next);
        }
        logical.push_str(line);
        if logical.contains(['\0', '\u{fffd}']) {
            return Err(origin.error(NOT_UTF8));
        }
        if logical.is_empty() {
            continue;
        }
        let (key, value) = split(&logical);
        let (Some(key), Some(value)) = (unescape(key), unescape(value)) else {
            return Err(origin.error(BAD_ESCAPE));
        };
        entries.push(Entry { key, value: value.trim().to_owned(), origin });
    }
    Ok(entries)
}

/// The entry that is in force for a key.
pub(super) fn last<'a>(entries: &'a [Entry], key: &str) -> Option<&'a Entry> {
    entries.iter().rfind(|entry| entry.key == key)
}

/// A variable's value. Kafka's image copies it into a file, so it has a file's escapes. A bare line break stays.
pub(super) fn parse_value(text: &str, origin: &Origin) -> Result<String, ConfigError> {
    let piece = |line| continued(line).map_or([line, "\n"], |head| [head, ""]);
    let joined: String = text.lines().map(trim).flat_map(piece).collect();
    unescape(&joined).map(|value| value.trim().to_owned()).ok_or_else(|| origin.error(BAD_ESCAPE))
}

/// One `--override`. The shell has done the quoting, so a backslash is only a backslash.
pub(super) fn parse_override(text: &str) -> Result<Entry, ConfigError> {
    match text.split_once('=') {
        Some((key, value)) if !key.trim().is_empty() => {
            Ok(Entry { key: key.trim().to_owned(), value: value.trim().to_owned(), origin: Origin::Override })
        }
        _ => Err(Origin::Override.error("expected key=value, as in --override num.partitions=4")),
    }
}

/// Files that were concatenated have byte order marks in the middle too.
fn trim(line: &str) -> &str {
    line.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

/// The line without its last backslash, if that one is not itself escaped.
fn continued(line: &str) -> Option<&str> {
    let backslashes = line.len() - line.trim_end_matches('\\').len();
    (backslashes % 2 == 1).then(|| &line[..line.len() - 1])
}

/// The key ends at the first `=`, `:` or space that is not escaped.
fn split(line: &str) -> (&str, &str) {
    let mut escaped = false;
    let end = line.find(|c: char| {
        let ends = !escaped && (c == '=' || c == ':' || c.is_whitespace());
        escaped = !escaped && c == '\\';
        ends
    });
    let (key, rest) = line.split_at(end.unwrap_or(line.len()));
    let rest = rest.trim_start();
    (key, rest.strip_prefix(['=', ':']).unwrap_or(rest))
}

/// `None` for a malformed `\u`. Works in UTF-16, since a pair of `\u` escapes can be one character.
fn unescape(text: &str) -> Option<String> {
    let mut units = Vec::with_capacity(text.len());
    let mut chars = text.chars();
    while let Some(c) = chars.next() {
        let plain = match c {
            '\\' => match chars.next() {
                Some('t') => '\t',
                Some('n') => '\n',
                Some('r') => '\r',
                Some('f') => '\x0c',
                Some('u') => {
                    let unit = (0..4).try_fold(0, |unit, _| Some(unit * 16 + chars.next()?.to_digit(16)?))?;
                    units.push(unit as u16);
                    continue;
                }
                Some(other) => other,
                None => break,
            },
            other => other,
        };
        units.extend_from_slice(plain.encode_utf16(&mut [0; 2]));
    }
    Some(String::from_utf16_lossy(&units))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn pairs(bytes: &[u8]) -> Vec<(String, String)> {
        parse("f", bytes).unwrap().into_iter().map(|entry| (entry.key, entry.value)).collect()
    }

    fn only(text: &str) -> (String, String) {
        let [pair] = pairs(text.as_bytes()).try_into().unwrap();
        pair
    }

    #[test]
    fn each_separator_and_escape_reads_as_in_java() {
        for (text, key, value) in [
            ("a=b", "a", "b"),
            ("  a : b  ", "a", "b"),
            ("a\tb c", "a", "b c"),
            ("a", "a", ""),
            ("a==b", "a", "=b"),
            ("a=b # c", "a", "b # c"),
            (r"a\=b\ c\:=d", "a=b c:", "d"),
            (r"a\\=b", r"a\", "b"),
            (r"a=x\ty\nz\\\q", "a", "x\ty\nz\\q"),
            (r"\u0061=\u00E9\ud83d\ude00", "a", "é😀"),
            (r"a=PLAINTEXT\://h\:1", "a", "PLAINTEXT://h:1"),
        ] {
            assert_eq!(only(text), (key.to_owned(), value.to_owned()), "{text}");
        }
    }

    #[test]
    fn a_backslash_continues_a_line_unless_escaped_or_in_a_comment() {
        assert_eq!(only("a=1,\\\n    2,\\  \r\n\t#3").1, "1,2,#3");
        assert_eq!(only("a=1\\").1, "1");
        assert_eq!(only("# note \\\na=1").1, "1");
        assert_eq!(pairs(b"a=1\\\\\nb=2").len(), 2);
        assert_eq!(pairs(b"a=1\\\n\nb=2").len(), 2);
    }

    #[test]
    fn an_entry_knows_its_first_line() {
        let entries = parse("f", b"! one\r\n\r\na=1\\\r\n2\rb=3\n").unwrap();
        let origins: Vec<_> = entries.iter().map(|entry| entry.origin.to_string()).collect();
        assert_eq!(origins, ["f, line 3", "f, line 5"]);
    }

    #[test]
    fn every_encoding_gives_the_same_entries() {
        let text = "# größe\r\nlog.dirs=/données\r\n";
        let marked = format!("\u{feff}{text}");
        for bytes in [
            text.as_bytes().to_vec(),
            marked.as_bytes().to_vec(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            [b"\xef\xbb\xbf# gr\xf6\xdfe\n", "log.dirs=/données".as_bytes()].concat(),
        ] {
            assert_eq!(pairs(&bytes), [("log.dirs".to_owned(), "/données".to_owned())]);
        }
    }

    #[test]
    fn what_cannot_be_read_is_refused_with_its_line() {
        let error = parse("f", b"\nlog.dirs=C:\\users").unwrap_err().to_string();
        assert!(error.starts_with("f, line 2: \\u must"), "{error}");
        assert!(parse("f", b"a\0=\x001\0").unwrap_err().to_string().contains("UTF-8"));
        let latin = parse("f", b"# gr\xf6\xdfe\nlog.dirs=/donn\xe9es").unwrap_err().to_string();
        assert_eq!(latin, "f, line 2: this is not UTF-8; save the file as UTF-8");
        assert!(parse_override("num.partitions").is_err());
        assert!(parse_override("=4").is_err());
    }

    proptest! {
        #![proptest_config(crate::config::tests::seeded())]

        #[test]
        fn escaped_text_comes_back(
            key in "\\PC{1,12}",
            value in "\\PC{0,20}",
            separator in " ?[=:] ?| ",
            ending in "[ \t]{0,2}(\n|\r\n|\r)",
        ) {
            let escape = |text: &str| -> String {
                let unit = |unit: u16| match u8::try_from(unit) {
                    Ok(byte) if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
                    _ => format!("\\u{unit:04x}"),
                };
                text.encode_utf16().map(unit).collect()
            };
            let text = format!("#c{ending}{}{separator}\\{ending}  {}{ending}", escape(&key), escape(&value));
            prop_assert_eq!(only(&text), (key, value.trim().to_owned()));
        }
    }
}
