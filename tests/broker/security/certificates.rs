//! The keys and certificates that openssl, keytool and cert-manager make: those that are sound, and those refused.

use super::key_files::*;
use super::*;

fn assert_all_work(setup: &Setup, cases: &[(&str, &str)]) {
    for (keystore, truststore) in cases {
        assert_works_at_both_ends(
            setup,
            &format!("keystore.location={keystore} truststore.location={truststore}"),
        );
    }
}

#[test]
fn keys_of_every_sound_kind_and_encoding_work() {
    let setup = with_files(
        "kind=rsa:2048 issue rsa ca $san
        kind='ec -pkeyopt ec_paramgen_curve:P-384' issue p384 ca $san
        kind='ec -pkeyopt ec_paramgen_curve:P-521' issue p521 ca $san
        kind=ed25519 root ed-ca
        kind=ed25519 issue ed ed-ca $san
        openssl ecparam -name prime256v1 -genkey -out sec1.key; issue sec1 ca $san
        openssl rsa -in rsa.key -traditional | cat - rsa.crt >pkcs1.pem
        openssl ec -in sec1.key -no_public | cat - sec1.crt >bare-sec1.pem
        openssl ec -in sec1.key -no_public | openssl pkcs8 -topk8 -nocrypt | cat - sec1.crt >bare-pkcs8.pem
        openssl pkcs12 -export -in rsa.pem -certfile ca.crt -passout pass: |
            openssl pkcs12 -nodes -passin pass: | sed 's/$/\\r/' >bags.pem
        seal() { openssl pkcs8 -topk8 -in rsa.key -passout pass:s3cret \"${@:2}\" | cat - rsa.crt >$1; }
        seal aes.pem -v2 aes256; seal des3.pem -v2 des3; seal old.pem -v1 PBE-SHA1-3DES",
    );
    let plain = [
        "rsa.pem",
        "p384.pem",
        "p521.pem",
        "sec1.pem",
        "pkcs1.pem",
        "bare-sec1.pem",
        "bare-pkcs8.pem",
        "bags.pem",
    ];
    assert_all_work(&setup, &plain.map(|keystore| (keystore, "ca.crt")));
    assert_all_work(&setup, &[("ed.pem", "ed-ca.crt")]);
    for sealed in ["aes.pem", "des3.pem", "old.pem"] {
        assert_works_at_both_ends(&setup, &format!("keystore.location={sealed} key.password=s3cret"));
        assert_stops_both_ends(
            &setup,
            &format!("keystore.location={sealed} key.password=x"),
            "does not open",
        );
    }
}

#[test]
fn certificates_that_java_takes_work() {
    let setup = with_files(
        "issue v1 ca ''
        issue v1-root ca ''
        openssl req -new -key v1-root.key -subj /CN=v1-root -out v1-root.csr
        openssl $version_1 -in v1-root.csr -key v1-root.key -out v1-root.crt
        issue under-v1 v1-root ''; cat v1-root.crt >>under-v1.pem
        issue middle ca basicConstraints=CA:TRUE,pathlen:0
        issue deep middle ''; cat ca.crt middle.crt deep.crt deep.key >reversed.pem
        subject=/CN=localhost root own
        issue also-ca ca \"$san basicConstraints=critical,CA:TRUE\"
        issue any-use ca \"$san extendedKeyUsage=anyExtendedKeyUsage certificatePolicies=critical,1.2.3\"
        issue only-ip ca subjectAltName=IP:127.0.0.1
        kind=rsa:2048 root rsa-ca
        issue pss rsa-ca $san -sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:digest
        issue long-salt rsa-ca $san -sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:max
        kind='rsa-pss -pkeyopt rsa_keygen_bits:3072' root pss-ca
        issue pss-middle pss-ca basicConstraints=CA:TRUE -sha512; issue under-pss pss-middle $san
        cat pss-middle.crt >>under-pss.pem
        root sha1-root -sha1; issue under-sha1 sha1-root $san; cat sha1-root.crt >>under-sha1.pem
        # cert-manager's, when only dnsNames are given.
        subject=/ issue nameless ca 'subjectAltName=critical,DNS:localhost basicConstraints=critical,CA:FALSE
            keyUsage=critical,digitalSignature,keyEncipherment'",
    );
    assert_all_work(
        &setup,
        &[
            ("v1.pem", "ca.crt"),
            ("v1.pem", "v1.crt"),
            ("under-v1.pem", "v1-root.crt"),
            ("reversed.pem", "ca.crt"),
            ("deep.pem", "middle.crt"),
            ("own.pem", "own.crt"),
            ("also-ca.pem", "ca.crt"),
            ("any-use.pem", "ca.crt"),
            ("only-ip.pem", "ca.crt"),
            ("pss.pem", "rsa-ca.crt"),
            ("long-salt.pem", "rsa-ca.crt"),
            ("under-pss.pem", "pss-ca.crt"),
            ("under-sha1.pem", "sha1-root.crt"),
            ("nameless.pem", "ca.crt"),
        ],
    );
    assert_works_at_both_ends(&setup, "keystore.location=v1.pem enabled.protocols=TLSv1.2");
}

#[test]
fn keytools_ec_key_and_self_signed_certificate_work() {
    let setup = with_files(
        "keytool -genkeypair -keyalg EC -dname CN=localhost -keystore own.p12 -storepass s3cret
        openssl pkcs12 -in own.p12 -passin pass:s3cret -nokeys -out own.crt",
    );
    assert_works_at_both_ends(
        &setup,
        "keystore.location=own.p12 keystore.password=s3cret truststore.location=own.crt",
    );
}

#[test]
fn nodes_form_a_cluster_with_certificates_of_version_1() {
    let files =
        with_files("issue v1 ca ''; openssl pkcs12 -export -in v1.pem -out v1.p12 -passout pass:s3cret");
    let at = |file| files.home().join(file).display().to_string();
    let mut cluster = Cluster::new(&[
        "listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:SSL",
        "ssl.client.auth=required",
        "ssl.endpoint.identification.algorithm=",
        "ssl.keystore.password=s3cret",
        &format!("ssl.keystore.location={}", at("v1.p12")),
        &format!("ssl.truststore.location={}", at("ca.crt")),
    ]);
    cluster.add(1, "broker,controller", &[&cluster.voters(&[1])]);
    cluster.add(2, "broker", &[&cluster.voters(&[1])]);
    cluster.start_nodes(&[1, 2]);
    let brokers = || cluster.node(2).client().call(&metadata_request(&[], false), METADATA).brokers.len();
    wait_until("both are listed", || brokers() == 2);
}

#[test]
fn the_host_may_be_the_cn_only_as_in_java() {
    let setup = with_files(
        "issue v1 ca ''
        issue elsewhere ca subjectAltName=DNS:elsewhere
        subject=/CN=127.0.0.1 issue address ca ''
        subject=/CN=localhost/CN=other issue first ca ''
        subject=/CN=other/CN=LocalHost issue last ca ''
        root narrow -addext nameConstraints=critical,permitted\\;DNS:example.com; issue outside narrow ''
        root local -addext nameConstraints=critical,permitted\\;DNS:localhost; issue inside local ''
        cat ca.crt narrow.crt local.crt >both.crt",
    );
    for (keystore, host, refusal) in [
        ("v1", "127.0.0.1", "is not for the host \"127.0.0.1\""),
        ("elsewhere", "localhost", "is not for the host"),
        ("address", "127.0.0.1", "is not for the host"),
        ("first", "localhost", "is not for the host"),
        ("last", "localhost", ""),
        ("inside", "localhost", ""),
        ("outside", "localhost", "a name that its authority may not sign"),
    ] {
        let broker = with_ssl(&setup, &format!("keystore.location={keystore}.pem")).start();
        let outcome = dial_as(&broker, host, "keystore.location=v1.pem truststore.location=both.crt");
        let problem = outcome.err().unwrap_or_default();
        assert!(
            problem.contains(refusal) && problem.is_empty() == refusal.is_empty(),
            "{keystore}: {problem}"
        );
    }
}

const UNSOUND: &str = "issue node ca $san
    kind=rsa:1024 issue rsa1024 ca $san
    kind='ec -pkeyopt ec_paramgen_curve:secp256k1' issue k1 ca $san
    kind=ed448 issue ed448 ca $san
    kind=rsa:2048 root rsa-ca
    issue sha1 ca $san -sha1
    issue md5 rsa-ca $san -md5
";

#[test]
fn an_unsound_key_of_ones_own_stops_the_start_under_its_name() {
    let setup = with_files(&format!(
        "{UNSOUND} openssl dsaparam -out dsa.params 1024; kind=dsa:dsa.params issue dsa ca $san
        kind=rsa-pss issue only-pss ca $san
        cat ca.key node.crt >mixed.pem"
    ));
    for (keystore, cause) in [
        ("rsa1024", "\"CN=localhost,OU=rsa1024\" has an RSA key of 1024 bits"),
        ("dsa", "has a DSA key"),
        ("k1", "the curve secp256k1"),
        ("ed448", "an Ed448 key"),
        ("only-pss", "only for RSASSA-PSS"),
        ("sha1", "is signed with SHA-1"),
        ("md5", "is signed with MD5"),
        ("mixed", "its key does not belong to any of its certificates"),
    ] {
        assert_stops_both_ends(&setup, &format!("keystore.location={keystore}.pem"), cause);
    }
}

#[test]
fn a_peers_certificate_that_is_refused_is_named_in_the_log() {
    let setup = with_files(&format!(
        "{UNSOUND} issue expired ca '' $expired
        issue expired-trusted ca '' $expired
        issue server-only ca extendedKeyUsage=serverAuth
        issue no-signing ca keyUsage=keyAgreement
        issue odd-salt rsa-ca '' -sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:7
        kind=rsa:2048 subject=/CN=rsa-ca root rsa-namesake
        issue forged-pss rsa-namesake '' -sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:max
        kind='rsa-pss -pkeyopt rsa_keygen_bits:1024' root weak-pss-ca; issue under-weak-pss weak-pss-ca ''
        kind=rsa:1024 root weak-ca; issue under-weak weak-ca ''
        issue lapsed ca basicConstraints=CA:TRUE $expired; issue under-lapsed lapsed ''
        issue v1 ca ''; issue by-v1 v1 ''
        issue v1-trusted ca ''; issue by-v1-trusted v1-trusted ''
        issue v3-trusted ca $san; issue by-v3-trusted v3-trusted $san
        subject=/CN=ca root namesake; issue by-namesake namesake ''
        issue mid ca 'basicConstraints=CA:TRUE keyUsage=digitalSignature'; issue under-mid mid ''
        cat lapsed.crt v1.crt mid.crt >chain.crt
        cat ca.crt rsa-ca.crt weak-ca.crt weak-pss-ca.crt {{expired,v1,v3}}-trusted.crt >trust.crt"
    ));
    let broker = with_ssl(&setup, "keystore.location=node.pem truststore.location=trust.crt").start();
    for (name, cause) in [
        ("rsa1024", "has an RSA key of 1024 bits"),
        ("sha1", "is signed with SHA-1"),
        ("md5", "is signed with MD5"),
        ("expired", "expired at"),
        ("expired-trusted", "expired at"),
        ("server-only", "lacks the extended key usage clientAuth"),
        ("no-signing", "lacks the key usage digitalSignature"),
        ("odd-salt", "is signed with RSA-PSS"),
        ("forged-pss", "a signature that is not that of the truststore's authority"),
        ("under-weak-pss", "\"CN=weak-pss-ca\", which has an RSA key of 1024 bits"),
        ("under-weak", "\"CN=weak-ca\", which has an RSA key of 1024 bits"),
        ("under-lapsed", "OU=lapsed\", which expired at"),
        ("under-mid", "keyCertSign"),
        ("by-v1", "is of version 1 and no root"),
        ("by-v1-trusted", "is of version 1 and no root"),
        ("by-v3-trusted", "lacks CA:TRUE"),
        ("by-namesake", "a signature that is not that of the truststore's authority"),
    ] {
        // spool's own client would not show most of these. In TLS 1.2 a refusal fails the handshake.
        let address = broker.address();
        run(
            &setup,
            &format!(
                "! openssl s_client -connect {address} -tls1_2 -cipher DEFAULT@SECLEVEL=0 -cert {name}.pem \
                     -cert_chain chain.crt </dev/null"
            ),
        );
        broker.expect_log(&[&format!("OU={name}\""), cause]);
    }
    assert_eq!(dial(&broker, "keystore.location=v1.pem"), Ok(()));
}
