//! Mistakes in the flags, peers that are no brokers, and completions.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::thread;

use rustix::net::{AddressFamily, SocketType};

use crate::support::{assert_says, run};

/// A peer that answers every connection with `reply`.
fn peer(reply: &'static [u8]) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let _ = stream.write_all(reply).and_then(|()| stream.read_to_end(&mut Vec::new()));
        }
    });
    address
}

#[test]
fn a_mistake_in_the_flags_is_named_before_any_broker_is_asked() {
    let nobody = peer(b"HTTP/1.1 400 Bad Request\r\n\r\n");
    for (words, cause) in [
        ("topics --list --zookeeper zk:2181", "use --bootstrap-server"),
        ("consume --zookeeper zk:2181", "use --bootstrap-server"),
        ("topics alter t --delete-config retention.ms", "use spool configs alter"),
        ("topics list --unavailable-partitions", "only with --describe"),
        ("consume --include t.*", "name one topic"),
        ("produce t --sync", "order is always kept"),
        ("produce t --request-required-acks -1", "acks=all"),
        ("log dump --offsets-decoder --files f", "use spool groups describe"),
        ("groups list --state Stabel", "takes Stable, Empty"),
        ("groups reset-offsets g --topic t --by-duration P1M", "PT15M"),
        ("topics", "exactly one of --create, --list"),
        ("topics list --delete --topic t", "exactly one of"),
        ("topics --create", "--topic"),
        ("topics delete t --partitions 3", "--partitions goes only with --create or --alter"),
        ("topics alter t", "--partitions or --config"),
        ("topics list --broker-list nohost", "HOST:PORT"),
        ("produce t --property parse.keys=true", "parse.keys is not supported"),
        ("produce t --property parse.key=yes", "true or false"),
        ("produce t --property key.separator=:", "parse.key=true"),
        ("produce t --producer-property security.protocol=TLS", "SASL_SSL"),
        ("consume t --group g --partition 0", "--reset-offsets"),
        ("consume t --group g --consumer-property group.id=h", "group.id contradicts"),
        ("consume t --group g --consumer-property enable.auto.commit=false", "always commits"),
        ("consume t --from-datetime noon", "2025-01-31T12:00:00.000"),
        ("cluster drain", "<BROKER>"),
        ("cluster rebalance --throttle fast", "or none"),
        ("cluster rebalance --replication-factor 0", "--replication-factor"),
        ("cluster replace-voter 1 1", "regains its vote by itself"),
        ("cluster elect --unclean", "--topic"),
        ("groups --describe", "--group"),
        ("groups delete g --dry-run", "--dry-run goes only with --reset-offsets"),
        ("groups reset-offsets g --topic t", "--to-earliest"),
        ("configs alter --topic t --add-config cleanup.policy=compact,delete", "brackets"),
        ("configs describe --entity-type brokers --entity-name one", "numeric id"),
    ] {
        run(&format!("{words} --bootstrap-server {nobody}")).fails(2, cause);
    }
}

#[test]
fn a_peer_that_is_no_broker_is_an_error_at_once() {
    let http = peer(b"HTTP/1.1 400 Bad Request\r\n\r\n");
    run(&format!("topics list -b {http}")).fails(1, "check that it is a Kafka listener");
    // The reply to ApiVersions, with two billion entries.
    let boastful = peer(b"\0\0\0\x0a\0\0\0\x01\0\0\x7f\xff\xff\xff");
    run(&format!("groups list -b {boastful}")).fails(1, "does not decode");

    // A port that is ours, and on which nothing listens.
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    rustix::net::bind(&socket, &"127.0.0.1:0".parse::<SocketAddr>().unwrap()).unwrap();
    let closed = SocketAddr::try_from(rustix::net::getsockname(&socket).unwrap()).unwrap();
    for words in ["produce t", "consume t", "configs describe --topic t", "cluster status"] {
        run(&format!("{words} -b {closed}")).fails(1, &format!("cannot connect to {closed}"));
    }
}

#[test]
fn a_file_of_properties_is_read_and_flags_override_it() {
    let (nobody, file) = (peer(b"HTTP/1.1 400 Bad Request\r\n\r\n"), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, "# Ours\n\nsecurity.protocol = \\\n  SASL_PLAINTEXT\n").unwrap();
    let run_with = |words: &str| run(&format!("{words} {} -b {nobody}", file.path().display()));
    for words in
        ["topics list --command-config", "produce t --producer.config", "consume t --consumer.config"]
    {
        run_with(words).fails(2, "sasl.mechanism is unset");
    }
    run_with("produce t --command-property security.protocol=PLAINTEXT --command-config")
        .fails(1, "Kafka listener");
}

#[test]
fn help_and_completions_know_the_flags() {
    assert_says(&run("consume --help").text(), "[default: 127.0.0.1:9092]");
    for shell in ["bash", "zsh", "fish"] {
        assert_says(&run(&format!("completions {shell}")).text(), "from-beginning");
    }
}
