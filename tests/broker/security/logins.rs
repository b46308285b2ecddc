//! SASL, the stored users, and what a connection may do before its login.

use std::os::unix::fs::PermissionsExt;

use kafka_protocol::messages::alter_user_scram_credentials_request::{
    ScramCredentialDeletion, ScramCredentialUpsertion,
};

use super::*;

pub fn salted(password: &str) -> [u8; 32] {
    let (mut salted, iterations) = ([0; 32], 4096.try_into().unwrap());
    aws_lc_rs::pbkdf2::derive(
        aws_lc_rs::pbkdf2::PBKDF2_HMAC_SHA256,
        iterations,
        b"salt",
        password.as_bytes(),
        &mut salted,
    );
    salted
}

pub fn store(admin: &mut Client, user: &str, password: &str, iterations: i32) -> i16 {
    let credential = ScramCredentialUpsertion::default()
        .with_name(text(user))
        .with_mechanism(1)
        .with_iterations(iterations)
        .with_salt("salt".into())
        .with_salted_password(salted(password).to_vec().into());
    admin.call(&AlterUserScramCredentialsRequest::default().with_upsertions(vec![credential]), 0).results[0]
        .error_code
}

#[test]
fn a_wrong_password_and_an_unknown_user_are_refused_alike() {
    let broker = with_users(&[]).start();
    let refusals = [("alice", "bob-s3cret"), ("mallory", "s3cret")].map(|(user, password)| {
        let mut client = broker.client();
        let reply = try_log_in(&mut client, user, password);
        client.expect_closed("its login has failed");
        (reply.error_code, reply.error_message)
    });
    assert!(refusals[0].0 == 58 && refusals[0] == refusals[1], "{refusals:?}");
    let reply = broker.client().call(&handshake("GSSAPI"), 1);
    assert_eq!((reply.error_code, reply.mechanisms), (33, vec![text("PLAIN"), text("SCRAM-SHA-256")]));
    assert_eq!(broker.metric("spool_authentication_failures_total"), 3);

    let mut alice = log_in(&broker, "alice");
    assert_eq!(alice.call(&handshake("PLAIN"), 1).error_code, 34);
    alice.ping();
}

#[test]
fn before_the_login_frames_are_few_and_small_and_nothing_else_is_served() {
    let broker = with_users(&["spool.authentication.timeout.ms=600000"]).start();
    let request = framed(&encode(&metadata_request(&["t"], true), METADATA, 1));
    for (bytes, why) in [(&request[..], "without having logged in"), (&[0, 0, 0x40, 1], "may send 16 KiB")] {
        let mut client = broker.client();
        client.offer(bytes);
        client.expect_closed(why);
        broker.expect_log(&[why]);
    }
    let mut client = broker.client();
    (0..8).for_each(|_| assert_eq!(client.call(&ApiVersionsRequest::default(), 0).error_code, 0));
    client.send(&ApiVersionsRequest::default(), 0);
    client.expect_closed("it keeps asking for versions");
    assert!(log_in(&broker, "admin").topic_names().is_empty());
}

#[test]
fn a_login_that_dawdles_is_closed() {
    let broker = with_users(&["spool.authentication.timeout.ms=50"]).start();
    let mut client = broker.client();
    client.offer(&[0, 0, 0, 100, 0]);
    client.expect_closed("its time is up");
    broker.expect_log(&["spool.authentication.timeout.ms"]);
}

#[test]
fn a_request_that_follows_the_login_at_once_is_served() {
    let broker = with_users(&[]).start();
    let mut client = broker.client();
    let login = SaslAuthenticateRequest::default().with_auth_bytes("\0bob\0bob-s3cret".into());
    let frames = [
        client.frame(&handshake("PLAIN"), 1),
        client.frame(&login, 2),
        client.frame(&metadata_request(&[], false), METADATA),
    ];
    client.offer(&frames.concat());
    client.receive::<SaslHandshakeRequest>(1);
    assert_eq!(client.receive::<SaslAuthenticateRequest>(2).error_code, 0);
    assert_eq!(client.receive::<MetadataRequest>(METADATA).brokers.len(), 1);
}

#[test]
fn a_stored_user_outlasts_a_kill_until_it_is_deleted_and_no_secret_shows() {
    let broker = with_users(&["spool.log.level=debug"]).start();
    let mut admin = log_in(&broker, "admin");
    assert_eq!(store(&mut admin, "carol", "carol-s3cret", 100), 93);
    assert_eq!(store(&mut admin, "carol", "carol-s3cret", 4096), 0);
    broker.expect_log(&["\"User:admin\" has set a password of the user \"carol\""]);
    let first_log = broker.stderr();
    let broker = broker.kill().start();
    let mut carol = log_in(&broker, "carol");
    let described = carol.call(&DescribeUserScramCredentialsRequest::default(), 0).results;
    assert_eq!((described[0].user.as_str(), described[0].credential_infos[0].iterations), ("carol", 4096));

    let own = describe_configs_request::DescribeConfigsResource::default()
        .with_resource_type(4)
        .with_resource_name(text("1"))
        .with_configuration_keys(None);
    let request = DescribeConfigsRequest::default().with_resources(vec![own]).with_include_synonyms(true);
    let settings = carol.call(&request, 4).results.remove(0).configs;
    assert!(settings.iter().any(|one| one.name.ends_with("jaas.config") && one.is_sensitive));

    let deletion = ScramCredentialDeletion::default().with_name(text("carol")).with_mechanism(1);
    carol.call(&AlterUserScramCredentialsRequest::default().with_deletions(vec![deletion]), 0);
    assert_eq!(try_log_in(&mut broker.client(), "carol", "carol-s3cret").error_code, 58);

    let shown = [first_log, broker.stderr(), broker.stdout(), format!("{settings:?}")];
    assert!(shown.iter().all(|text| !text.contains("s3cret")), "{shown:?}");
    let files = snapshot(&broker.setup.data());
    let has = |wanted: &[u8]| {
        let is_in = |bytes: &Vec<u8>| bytes.windows(wanted.len()).any(|part| part == wanted);
        files.iter().find(|(_, bytes)| bytes.iter().any(is_in)).map(|(path, _)| path)
    };
    let encoded = base64::Engine::encode(&base64::engine::general_purpose::STANDARD, salted("carol-s3cret"));
    assert_eq!([has(b"s3cret"), has(&salted("carol-s3cret")), has(encoded.as_bytes())], [None; 3]);
    assert_eq!(has(b"carol").unwrap().metadata().unwrap().permissions().mode() & 0o077, 0);
}

#[test]
fn a_listener_that_anyone_can_reach_without_a_login_gets_a_warning() {
    // The port is taken, so that nothing listens beyond loopback.
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    let log = Setup::new(&[&format!("listeners=PLAINTEXT://:{port}")]).refusal();
    assert!(log.contains("listens beyond loopback") && log.contains("without authentication"), "{log}");
    assert!(!Broker::start(&[]).stderr().contains("beyond loopback"));
}
