//! Sessions that end, and logging in again on the same connection.

use std::io::{Read, Write};

use aws_lc_rs::{digest, hmac};
use base64::prelude::*;

use super::programs::*;
use super::*;

const RENEWED: &str = "spool_reauthentications_total";
const EXPIRED: &str = "spool_sessions_expired_total";

fn with_sessions(ms: i64) -> Setup {
    with_users(&[&format!("connections.max.reauth.ms={ms}")])
}

fn password(user: &str) -> SaslAuthenticateRequest {
    SaslAuthenticateRequest::default().with_auth_bytes(format!("\0{user}\0{user}-s3cret").into())
}

#[test]
fn a_new_login_takes_its_turn_among_the_requests_in_flight() {
    let broker = with_sessions(HOUR_MS).start();
    let mut client = broker.client();
    assert_eq!(try_log_in(&mut client, "alice", "alice-s3cret").session_lifetime_ms, HOUR_MS);
    let topic = client.create("t", 1, &[]);
    let produce = produce_request(&topic, &[(0, Batch::of(["v"]).encode())]);
    let mut frames = Vec::new();
    for _ in 0..3 {
        (0..5).for_each(|_| frames.extend(client.frame(&produce, PRODUCE)));
        frames.extend([client.frame(&handshake("PLAIN"), 1), client.frame(&password("alice"), 1)].concat());
    }
    client.offer(&frames);
    for round in 0..3 {
        for offset in 5 * round..5 * round + 5 {
            let reply = client.receive::<ProduceRequest>(PRODUCE);
            assert_eq!(reply.responses[0].partition_responses[0].base_offset, offset);
        }
        assert_eq!(client.receive::<SaslHandshakeRequest>(1).error_code, 0);
        let reply = client.receive::<SaslAuthenticateRequest>(1);
        assert_eq!((reply.error_code, reply.session_lifetime_ms), (0, HOUR_MS));
    }
    assert_eq!(client.call(&password("alice"), 1).error_code, 34);
    client.ping();
    assert_eq!(broker.metric(RENEWED), 3);
}

#[test]
fn a_new_login_needs_the_same_mechanism_and_user_and_todays_password() {
    let broker = with_sessions(HOUR_MS).start();
    for (mechanism, version, code) in [("SCRAM-SHA-256", 1, 34), ("PLAIN", 0, 34), ("GSSAPI", 1, 33)] {
        let mut alice = log_in(&broker, "alice");
        assert_eq!(alice.call(&handshake(mechanism), version).error_code, code);
        alice.expect_closed("it has changed its mechanism");
    }
    let mut connections = [(); 3].map(|()| log_in(&broker, "alice")).into_iter();
    assert_eq!(logins::store(&mut log_in(&broker, "admin"), "alice", "new", 4096), 0);
    let refusals = [("admin", "admin-s3cret"), ("admin", "a guess"), ("alice", "alice-s3cret")].map(
        |(user, password)| {
            let mut alice = connections.next().unwrap();
            let reply = try_log_in(&mut alice, user, password);
            alice.expect_closed("its new login has failed");
            (reply.error_code, reply.error_message)
        },
    );
    assert!(refusals.iter().all(|refusal| refusal.0 == 58 && *refusal == refusals[0]), "{refusals:?}");
    broker.expect_log(&["has logged in as \"alice\", and now does as \"admin\""]);
    assert_eq!([broker.metric("spool_authentication_failures_total"), broker.metric(RENEWED)], [6, 0]);
}

/// Begins a login by SCRAM-SHA-256, and returns the request that completes it.
fn begin_scram(client: &mut Client, user: &str, password: &str) -> SaslAuthenticateRequest {
    let message = |text: String| SaslAuthenticateRequest::default().with_auth_bytes(text.into());
    let sign = |key: &[u8], text: &[u8]| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text);
    assert_eq!(client.call(&handshake("SCRAM-SHA-256"), 1).error_code, 0);
    let opening = format!("n={user},r=nonce");
    let challenge = client.call(&message(format!("n,,{opening}")), 1).auth_bytes;
    let challenge = str::from_utf8(&challenge).unwrap();
    let unsigned = format!("c=biws,{}", challenge.split(',').next().unwrap());
    let key = sign(&logins::salted(password), b"Client Key");
    let stored_key = digest::digest(&digest::SHA256, key.as_ref());
    let signature = sign(stored_key.as_ref(), format!("{opening},{challenge},{unsigned}").as_bytes());
    let proof = Vec::from_iter(key.as_ref().iter().zip(signature.as_ref()).map(|(a, b)| a ^ b));
    message(format!("{unsigned},p={}", BASE64_STANDARD.encode(proof)))
}

#[test]
fn a_login_that_was_begun_before_a_password_changed_gives_no_session() {
    let broker = with_sessions(HOUR_MS).start();
    let (mut admin, mut carol) = (log_in(&broker, "admin"), broker.client());
    assert_eq!(logins::store(&mut admin, "carol", "old", 4096), 0);
    for _ in 0..2 {
        let proof = begin_scram(&mut carol, "carol", "old");
        assert_eq!(carol.call(&proof, 1).error_code, 0);
    }
    let proof = begin_scram(&mut carol, "carol", "old");
    assert_eq!(logins::store(&mut admin, "carol", "new", 4096), 0);
    assert_eq!(carol.call(&proof, 1).error_code, 58);
    carol.expect_closed("its password has changed");
}

#[test]
fn a_client_that_is_over_its_quota_logs_in_again() {
    let broker = with_sessions(HOUR_MS).set("quota.window.num=1").start();
    let words = "configs alter --user alice --add-config request_percentage=0.001";
    run_command(&broker, &password_login("PLAIN", "admin", "admin-s3cret"), words).unwrap();
    let mut alice = log_in(&broker, "alice");
    wait_until("it is throttled", || {
        alice.call(&metadata_request(&[], false), METADATA).throttle_time_ms > 0
    });
    assert_eq!(try_log_in(&mut alice, "alice", "alice-s3cret").session_lifetime_ms, HOUR_MS);
}

#[test]
fn after_its_session_a_connection_is_closed_at_any_request_but_a_login() {
    let broker = with_sessions(1).start();
    let (mut renewing, mut old, mut oldest) = (log_in(&broker, "alice"), broker.client(), broker.client());
    old.call(&handshake("PLAIN"), 1);
    assert_eq!(old.call(&password("bob"), 0).error_code, 0);
    oldest.call(&handshake("PLAIN"), 0);
    oldest.offer(&framed(&password("bob").auth_bytes));
    assert!(oldest.read_frame().unwrap().is_empty());
    // It takes longer than the sessions.
    renewing.expect_silence();
    assert_eq!(try_log_in(&mut renewing, "alice", "alice-s3cret").session_lifetime_ms, 1);
    renewing.expect_silence();
    assert_eq!(renewing.call(&handshake("PLAIN"), 1).error_code, 0);
    for mut client in [old, oldest, renewing] {
        client.send(&metadata_request(&[], false), METADATA);
        client.expect_closed("its session has ended");
    }
    assert_eq!([broker.metric(RENEWED), broker.metric(EXPIRED)], [1, 3]);
}

#[test]
fn a_client_that_writes_past_its_session_hears_of_every_record_that_is_written() {
    let broker = with_sessions(HOUR_MS).start();
    let topic = log_in(&broker, "admin").create("t", 1, &[]);
    let broker = broker.stop().set("connections.max.reauth.ms=500").start();
    let mut client = log_in(&broker, "alice");
    let request = framed(&encode(&produce_request(&topic, &[(0, Batch::of(["v"]).encode())]), PRODUCE, 0));
    // It reads nothing until it has written well past the end, and a reset would fail a write.
    wait_until("its session has ended", || {
        client.stream.write_all(&request.repeat(5)).unwrap();
        broker.metric(EXPIRED) > 0
    });
    (0..20).for_each(|_| client.stream.write_all(&request).unwrap());
    let replies = std::iter::from_fn(|| client.read_frame().ok()).count();
    assert_eq!(client.stream.read(&mut [0]).unwrap(), 0);
    let broker = broker.stop().unset("connections.max.reauth.ms").start();
    assert_eq!(log_in(&broker, "admin").offset(&topic, 0, LATEST), replies as i64);
}

#[test]
fn a_default_librdkafka_producer_writes_each_record_once_across_its_sessions() {
    let broker = with_users(&[]).start();
    let topic = log_in(&broker, "admin").create("t", 1, &[]);
    let broker = broker.stop().set("connections.max.reauth.ms=300").start();
    let writer = Writer::start(&[&broker], &topic, &[]);
    wait_until("it has logged in again and again", || broker.metric(RENEWED) >= 10);
    let mut written = writer.stop();
    let broker = broker.stop().unset("connections.max.reauth.ms").start();
    let mut read = log_in(&broker, "admin").read_values(&topic, 0);
    // Without idempotence, a producer that was too late for one login may change the order.
    [&mut written, &mut read].into_iter().for_each(|values| values.sort());
    assert!(read == written, "{} records are in the log, and {} were sent", read.len(), written.len());
}

#[test]
fn commands_loads_followers_and_coordinators_outlast_their_sessions() {
    let jaas = format!(
        "sasl.jaas.config={PLAIN_MODULE} username=node password=node-s3cret user_alice=alice-s3cret;"
    );
    let cluster = Cluster::start(&[
        "listener.security.protocol.map=PLAINTEXT:SASL_PLAINTEXT,CONTROLLER:SASL_PLAINTEXT",
        "inter.broker.listener.name=PLAINTEXT",
        "sasl.enabled.mechanisms=SCRAM-SHA-256",
        "connections.max.reauth.ms=6000",
        "transaction.state.log.num.partitions=3",
        "spool.cores=1",
        &jaas,
    ]);
    let (broker, login) = (cluster.node(1), password_login("SCRAM-SHA-256", "alice", "alice-s3cret"));
    run_command(broker, &login, "topics create t").unwrap();
    let mut producer = spawn_command(broker, &login, "produce t");
    let consumer = spawn_command(broker, &login, "consume t --group g --from-beginning --max-messages 2");
    producer.stdin.as_mut().unwrap().write_all(b"first\n").unwrap();
    run_loads(broker, &login, 8, "--replicas 3");
    // A command says so if it has to wait for a new topic or its coordinator.
    let printed = |command, input| {
        let text = finish(command, input).unwrap();
        Vec::from_iter(text.lines().filter(|line| !line.contains("retrying for up to")).map(str::to_owned))
    };
    assert_eq!(printed(producer, "second\n"), [""; 0]);
    assert_eq!(printed(consumer, ""), ["first", "second"]);
    for node in [1, 2, 3].map(|id| cluster.node(id)) {
        let troubles = [EXPIRED, "spool_authentication_failures_total", "spool_isr_shrinks_total"];
        assert_eq!(troubles.map(|name| node.metric(name)), [0; 3], "{}", node.stderr());
        assert!(node.metric(RENEWED) > 0);
    }
}
