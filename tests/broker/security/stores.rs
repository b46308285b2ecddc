//! Keystores and truststores as keytool and openssl write them.

use super::key_files::*;
use super::*;

const NODE: &str = "issue node ca $san
    p12() { openssl pkcs12 -export -in node.pem -certfile ca.crt -out $1 -passout pass:$2 \"${@:3}\"; }\n";

#[test]
fn keytools_stores_open_under_kafkas_settings() {
    let setup = with_files(&format!(
        "{NODE} p12 node.p12 s3cret -name node
        keytool -importkeystore -srckeystore node.p12 -srcstorepass s3cret -alias node -destkeystore node.jks \
            -deststoretype JKS -deststorepass s3cret-ü€ -destkeypass s3cret-kéy
        keytool -importcert -file ca.crt -keystore trust.jks -storetype JKS -storepass s3cret
        keytool -importcert -file ca.crt -keystore trust.p12 -storetype PKCS12 -storepass s3cret"
    ));
    let jks = "keystore.location=node.jks keystore.password=s3cret-ü€ key.password=s3cret-kéy";
    let p12 = "keystore.location=node.p12 keystore.password=s3cret";
    for settings in [
        format!("{jks} truststore.location=trust.jks truststore.password=s3cret"),
        format!("{jks} keystore.type=jks truststore.location=trust.jks"),
        format!("{p12} keystore.type=JKS truststore.location=trust.p12 truststore.password=s3cret"),
        format!("{p12} keystore.type=PKCS12 key.password=s3cret truststore.type=PEM"),
        // As in Java, a keystore that serves as a truststore trusts its own certificate.
        format!("{jks} truststore.location=node.jks"),
        format!("{p12} truststore.location=node.p12 truststore.password=s3cret"),
    ] {
        assert_works_at_both_ends(&setup, &settings);
    }
    for (settings, cause) in [
        (format!("{jks} keystore.password=s3cret"), "ssl.keystore.password does not open the keystore"),
        (format!("{jks} keystore.password="), "node.jks has a password; set ssl.keystore.password"),
        (format!("{jks} key.password=s3cret"), "ssl.key.password does not open the key"),
        (format!("{jks} key.password="), "has a password of its own; set ssl.key.password"),
        (format!("{p12} keystore.password=s3cret2"), "ssl.keystore.password does not open the keystore"),
        (format!("{p12} keystore.password="), "node.p12 has a password; set ssl.keystore.password"),
        (format!("{p12} key.password=s3cret2"), "ssl.key.password does not open"),
        (format!("{p12} keystore.location=trust.jks"), "has no private key"),
        (
            format!("{p12} truststore.location=trust.jks truststore.password=x"),
            "ssl.truststore.password does not",
        ),
        (
            format!("{p12} truststore.location=trust.p12"),
            "trust.p12 has a password; set ssl.truststore.password",
        ),
    ] {
        assert_stops_both_ends(&setup, &settings, cause);
    }

    // The authority in a key's chain is no trusted entry.
    run(&setup, "issue other ca $san");
    for trust in ["truststore.location=node.jks", "truststore.location=node.p12 truststore.password=s3cret"] {
        let broker = with_ssl(&setup, &format!("{p12} {trust}")).start();
        assert!(dial(&broker, "keystore.location=other.pem").is_err());
        broker.expect_log(&["no authority in the truststore has signed it"]);
    }
}

#[test]
fn openssls_pkcs12_opens_with_any_password_and_encryption_that_java_takes() {
    let setup = with_files(&format!(
        "{NODE} p12 empty.p12 ''
        p12 wide.p12 s3cret-ü€
        p12 rc2.p12 s3cret -legacy
        p12 des.p12 s3cret -keypbe PBE-SHA1-3DES -certpbe PBE-SHA1-3DES -macalg sha1 -iter 1
        p12 rc4.p12 s3cret -legacy -keypbe PBE-SHA1-RC4-128
        printf '%s\\n' s3cret s3cret s3cret-key s3cret-key |
            setsid --wait openssl pkcs12 -export -in node.pem -out two.p12 -twopass -certpbe NONE
        openssl pkcs12 -export -nokeys -in ca.crt -out unmarked.p12 -passout pass:s3cret
        openssl x509 -in ca.crt -outform DER -out ca.der
        printf '\\xce\\xce\\xce\\xce\\0\\0\\0\\2' >old.jceks"
    ));
    for settings in [
        "keystore.location=empty.p12 keystore.password=",
        "keystore.location=wide.p12 keystore.password=s3cret-ü€",
        "keystore.location=rc2.p12 keystore.password=s3cret",
        "keystore.location=des.p12 keystore.password=s3cret",
        "keystore.location=two.p12 keystore.password=s3cret key.password=s3cret-key truststore.location=two.p12",
    ] {
        assert_works_at_both_ends(&setup, settings);
    }
    for (settings, cause) in [
        ("keystore.location=two.p12 keystore.password=s3cret", "set ssl.key.password"),
        (
            "keystore.location=two.p12 keystore.password=x key.password=s3cret-key",
            "ssl.keystore.password does not",
        ),
        ("keystore.location=rc4.p12 keystore.password=s3cret", "RC4"),
        (
            "truststore.location=unmarked.p12 truststore.password=s3cret",
            "no certificate that is marked as trusted",
        ),
        ("truststore.location=ca.der", "is a certificate in DER"),
        ("keystore.location=old.jceks", "is a JCEKS file"),
        ("keystore.type=BCFKS", "\"BCFKS\", but spool reads only JKS, PKCS12 and PEM"),
        ("truststore.type=PKCS11", "\"PKCS11\", but spool reads only"),
    ] {
        assert_stops_both_ends(&setup, &format!("keystore.location=node.pem {settings}"), cause);
    }
}

#[test]
fn of_several_keys_the_one_that_fits_is_shown() {
    let setup = with_files(
        "root foreign
        issue a-stranger foreign \"$san extendedKeyUsage=clientAuth\"
        issue client ca extendedKeyUsage=clientAuth
        issue server ca \"$san extendedKeyUsage=serverAuth\"
        kind=rsa:1024 issue weak ca $san
        for name in weak a-stranger client server; do
            openssl pkcs12 -export -in $name.pem -name $name -out one.p12 -passout pass:s3cret
            keytool -importkeystore -srckeystore one.p12 -srcstorepass s3cret -destkeystore all.p12 -deststorepass s3cret
        done",
    );
    assert_works_at_both_ends(&setup, "keystore.location=all.p12 keystore.password=s3cret");
}

#[test]
fn a_listeners_own_store_is_read_again_when_it_is_replaced() {
    let setup = with_files(&format!("{NODE} p12 live.p12 s3cret-own"))
        .set("ssl.keystore.password=s3cret-of-others")
        .set("listener.name.ssl.ssl.keystore.location=live.p12")
        .set("listener.name.ssl.ssl.keystore.password=s3cret-own");
    let broker = setup.start();
    assert_eq!(dial(&broker, "keystore.location=live.p12 keystore.password=s3cret-own"), Ok(()));
    run(&setup, &format!("{NODE} p12 draft s3cret-other; mv draft live.p12"));
    broker.expect_log(&["keeps its old keys", "ssl.keystore.password does not open"]);
    assert_eq!(dial(&broker, "keystore.location=node.pem"), Ok(()));
    run(
        &setup,
        "root next-ca; issue next next-ca $san
        openssl pkcs12 -export -in next.pem -out draft -passout pass:s3cret-own; mv draft live.p12",
    );
    wait_until("it is renewed", || {
        dial(&broker, "keystore.location=node.pem truststore.location=next-ca.crt").is_ok()
    });
    assert!(!broker.stop_for_log().contains("s3cret"));
}

#[test]
fn settings_that_ask_for_protection_are_honoured_or_stop_the_start() {
    let setup = with_files("issue node ca $san; cp node.pem live.pem");
    let own = "keystore.location=node.pem";
    for setting in [
        "engine.factory.class=com.example.Revocation",
        "provider=BCJSSE",
        "trustmanager.algorithm=Spiffe",
        "keymanager.algorithm=Spiffe",
        "secure.random.implementation=PKCS11",
    ] {
        assert_stops_both_ends(&setup, &format!("{own} {setting}"), "cannot be honoured");
    }
    for setting in ["listener.name.ssl.ssl.engine.factory.class=a.B", "security.providers=a.B"] {
        assert!(with_ssl(&setup, own).set(setting).refusal().contains("cannot be honoured"));
    }
    assert_stops_both_ends(&setup, &format!("{own} protocol=TLSv1.1"), "must be TLSv1.3 or TLSv1.2");
    let usual =
        "keymanager.algorithm=SunX509 trustmanager.algorithm=PKIX secure.random.implementation=SHA1PRNG";
    assert_works_at_both_ends(&setup, &format!("{own} {usual} protocol=TLSv1.2"));

    let strict =
        "keystore.location=live.pem enabled.protocols=TLSv1.3 allow.dn.changes=false allow.san.changes=FALSE";
    let broker = with_ssl(&setup, strict).start();
    assert!(dial(&broker, &format!("{own} protocol=TLSv1.2")).unwrap_err().contains("no version"));
    run(&setup, "issue other ca $san; mv other.pem live.pem");
    broker.expect_log(&["keeps its old keys", "ssl.allow.dn.changes"]);
    run(&setup, "issue node ca subjectAltName=DNS:localhost; cp node.pem draft; mv draft live.pem");
    broker.expect_log(&["keeps its old keys", "ssl.allow.san.changes"]);
    run(&setup, "issue node ca $san,DNS:more; cp node.pem draft; mv draft live.pem");
    broker.expect_log(&["has taken up its changed keys"]);
}
