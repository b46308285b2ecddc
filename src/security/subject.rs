//! A certificate's subject as Java's `X500Principal.getName` writes it, which is the form of RFC 2253.

use x509_parser::asn1_rs::{Any, Tag, ToDer};
use x509_parser::x509::{AttributeTypeAndValue, X509Name};

/// RFC 2253 has words for these. Any other attribute is written as its number and its bytes.
const KEYWORDS: [(&str, &str); 9] = [
    ("2.5.4.3", "CN"),
    ("2.5.4.6", "C"),
    ("2.5.4.7", "L"),
    ("2.5.4.8", "ST"),
    ("2.5.4.9", "STREET"),
    ("2.5.4.10", "O"),
    ("2.5.4.11", "OU"),
    ("0.9.2342.19200300.100.1.1", "UID"),
    ("0.9.2342.19200300.100.1.25", "DC"),
];

pub(super) fn subject(certificate: &[u8]) -> Result<String, String> {
    let (_, certificate) = x509_parser::parse_x509_certificate(certificate)
        .map_err(|error| format!("its certificate cannot be read: {error}"))?;
    Ok(distinguished_name(certificate.subject()))
}

pub(super) fn distinguished_name(name: &X509Name) -> String {
    let parts = name.iter_rdn().map(|part| part.iter().map(attribute).collect::<Vec<_>>().join("+"));
    let mut parts: Vec<_> = parts.collect();
    parts.reverse();
    parts.join(",")
}

fn attribute(attribute: &AttributeTypeAndValue) -> String {
    let (oid, value) = (attribute.attr_type().to_id_string(), attribute.attr_value());
    let keyword = KEYWORDS.iter().find(|(known, _)| *known == oid).map(|(_, keyword)| *keyword);
    let Some((keyword, text)) = keyword.zip(text(value)) else {
        let hex: String =
            value.to_der_vec().unwrap_or_default().iter().map(|byte| format!("{byte:02x}")).collect();
        return format!("{}=#{hex}", keyword.unwrap_or(&oid));
    };
    let blanks = [' ', '\r'];
    let inner = text.len() - text.trim_start_matches(blanks).len()..text.trim_end_matches(blanks).len();
    let mut written = format!("{keyword}=");
    for (at, c) in text.char_indices() {
        if c == '\0' {
            written.push_str("\\00");
            continue;
        }
        if ",=+<>#;\"\\".contains(c) || !inner.contains(&at) {
            written.push('\\');
        }
        written.push(c);
    }
    written
}

/// `None` also for bytes that do not decode. Java replaces those, and so gives different subjects one name.
fn text(value: &Any) -> Option<String> {
    match value.tag() {
        Tag::Utf8String => String::from_utf8(value.data.to_vec()).ok(),
        Tag::PrintableString | Tag::Ia5String | Tag::TeletexString | Tag::GeneralString => {
            Some(encoding_rs::mem::decode_latin1(value.data).into_owned())
        }
        Tag::BmpString => encoding_rs::UTF_16BE
            .decode_without_bom_handling_and_without_replacement(value.data)
            .map(Into::into),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// The right sides are what Java 25 prints for these certificates.
    #[test]
    fn a_subject_reads_as_in_java() {
        let make = r#"openssl req -x509 -newkey ed25519 -nodes -keyout "$3" -outform DER -utf8 -multivalue-rdn \
            -subj "$2" -config <(printf '[req]\ndistinguished_name=names\nstring_mask=%s\n[names]\n' "$1")"#;
        let key = tempfile::NamedTempFile::new().unwrap();
        for (strings, given, expected) in [
            (
                "utf8only",
                "/C=IT/ST=RM/L=Rome/street=Via 1/O=Shop/OU=a/OU=b/CN=pay/emailAddress=a@b.it",
                "1.2.840.113549.1.9.1=#16066140622e6974,CN=pay,OU=b,OU=a,O=Shop,STREET=Via 1,L=Rome,ST=RM,C=IT",
            ),
            (
                "utf8only",
                "/DC=org/DC=example/UID=7+CN=Jo+OU=x/serialNumber=12/title=Dr",
                "2.5.4.12=#0c024472,2.5.4.5=#13023132,OU=x+CN=Jo+UID=7,DC=example,DC=org",
            ),
            ("utf8only", r#"/O=A, B; <C>/CN=#a=b\+"c"\\d\/e"#, r#"CN=\#a\=b\+\"c\"\\d/e,O=A\, B\; \<C\>"#),
            ("utf8only", "/CN=  né 中😀 ", r"CN=\ \ né 中😀\ "),
            // A TeletexString and a BMPString.
            ("default", "/O=né/CN=中", "CN=中,O=né"),
        ] {
            let made =
                Command::new("bash").args(["-c", make, "bash", strings, given]).arg(key.path()).output();
            assert_eq!(subject(&made.unwrap().stdout).unwrap(), expected);
        }
    }
}
