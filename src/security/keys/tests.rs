//! Damage to every byte of a store and of a certificate. `tests/broker/security` has the files that are whole.

use std::fs;
use std::process::Command;

use rustls::pki_types::UnixTime;
use rustls::server::danger::ClientCertVerifier;
use tempfile::TempDir;

use super::*;
use crate::config::ClientSecurity;

const KEYS: &str = "new='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
    openssl req -x509 $new -keyout ca.key -out ca.crt -subj /CN=ca -outform DER
    openssl req $new -keyout node.key -subj /CN=node -out node.csr
    openssl x509 -req -in node.csr -CA ca.crt -CAkey ca.key -out node.crt
    openssl x509 -in ca.crt -out ca.pem
    openssl x509 -in node.crt -outform DER -out node.der";

fn made_by(script: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    let output =
        Command::new("bash").args(["-ec", &format!("{KEYS}\n{script}")]).current_dir(&folder).output();
    let output = output.unwrap();
    assert!(output.status.success(), "{output:?}");
    folder
}

/// The bytes with one of them changed, in each of a few ways.
fn changes(whole: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    (0..whole.len()).flat_map(move |at| {
        [0x01, 0x80, 0xff].map(|mask| [&whole[..at], &[whole[at] ^ mask], &whole[at + 1..]].concat())
    })
}

#[test]
fn a_store_that_is_cut_or_changed_anywhere_opens_or_is_named() {
    // Without a MAC, or a password, the damage reaches the ciphers and the parsers behind them.
    let folder = made_by(
        "export='openssl pkcs12 -export -in node.crt -inkey node.key -passout pass:s3cret -iter 1 -nomac'
        $export -out old.p12 -certpbe NONE -keypbe PBE-SHA1-3DES
        $export -out new.p12 -certpbe AES-256-CBC
        keytool -genkeypair -keyalg EC -dname CN=node -keystore own.jks -storetype JKS -storepass s3cret -keypass s3cret",
    );
    let (damaged, trust) = (folder.path().join("damaged"), folder.path().join("ca.pem"));
    for (file, as_keystore) in [("old.p12", true), ("new.p12", true), ("own.jks", true), ("own.jks", false)] {
        let settings = ClientSecurity::read(|name| match name {
            "security.protocol" => Some("SSL".into()),
            "ssl.keystore.password" => Some("s3cret".into()),
            "ssl.keystore.location" if as_keystore => Some(damaged.display().to_string()),
            "ssl.truststore.location" => {
                Some(if as_keystore { &trust } else { &damaged }.display().to_string())
            }
            _ => None,
        });
        let settings = settings.unwrap().tls.unwrap();
        let is_opened = |bytes: &[u8]| {
            fs::write(&damaged, bytes).unwrap();
            let opened = Stores::read(&settings, true).unwrap().client(&settings);
            opened.inspect_err(|problem| assert!(problem.contains("/damaged"), "{problem}")).is_ok()
        };
        let whole = fs::read(folder.path().join(file)).unwrap();
        assert!(is_opened(&whole), "{file}");
        assert!(!(0..whole.len()).any(|len| is_opened(&whole[..len])), "{file}");
        let opened = changes(&whole).filter(|changed| is_opened(changed)).count();
        assert!(opened == 0 || (file, as_keystore) != ("own.jks", true), "its digest covers every byte");
    }
}

#[test]
fn a_restated_certificate_is_refused_once_any_byte_of_it_is_changed() {
    let folder = made_by(
        "openssl x509 -req -in node.csr -CA ca.crt -CAkey ca.key -outform DER -out v3.der \
            -extfile <(printf '%s\\n' basicConstraints=CA:TRUE extendedKeyUsage=clientAuth certificatePolicies=1.2.3)",
    );
    let read = |file| fs::read(folder.path().join(file)).unwrap();
    let algorithms = rustls::crypto::aws_lc_rs::default_provider().signature_verification_algorithms;
    let verifier = ClientVerifier::new(Trust::new(vec![read("ca.crt").into()], algorithms).unwrap(), true);
    let is_trusted = |der: Vec<u8>| verifier.verify_client_cert(&der.into(), &[], UnixTime::now()).is_ok();
    for whole in [read("node.der"), read("v3.der")] {
        let accepted = changes(&whole).position(is_trusted);
        assert_eq!(accepted.map(|change| change / 3), None, "the byte at this offset may be changed");
        assert!(is_trusted(whole));
    }
}

#[test]
fn every_date_of_a_certificate_can_be_printed() {
    assert_eq!(date(86_401), "1970-01-02T00:00:01Z");
    assert_eq!([253_402_300_799, u64::MAX].map(date), ["9999-12-31T23:59:59Z"; 2]);
}
