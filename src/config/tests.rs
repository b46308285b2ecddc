//! Whole files in, settings and messages out.

use std::collections::BTreeSet;
use std::path::Path;

use proptest::prelude::*;

use super::table::{Setting, TABLE};
use super::value::Kind;
use super::*;

pub(super) fn read(text: &str) -> (Settings, Vec<String>) {
    load(Some(("s.properties", text.as_bytes())), &[]).unwrap_or_else(|error| panic!("{text}: {error}"))
}

fn refusal(text: &str) -> String {
    load(Some(("s.properties", text.as_bytes())), &[]).expect_err(text).to_string()
}

pub(super) fn overrides(pairs: &[(&str, &str)]) -> Overrides {
    pairs.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect()
}

fn defaults(text: &str) -> TopicSettings {
    read(text).0.topic(&TopicOverrides::new())
}

#[test]
fn the_table_has_distinct_names_and_valid_defaults() {
    for name_of in [Setting::broker_name, Setting::topic_name] {
        let names: Vec<_> = TABLE.iter().filter_map(name_of).collect();
        assert_eq!(names.len(), names.iter().collect::<BTreeSet<_>>().len());
    }
    for setting in TABLE {
        assert_eq!(setting.default_value().map(|value| value.to_string()).as_deref(), setting.default);
    }
    assert_eq!(ignored::names().find(|name| table::for_broker(name).is_some()), None);
}

#[test]
fn no_settings_give_one_node_on_loopback() {
    let (settings, warnings) = load(None, &[]).unwrap();
    assert_eq!(warnings, [""; 0]);
    assert_eq!((settings.node_id, &settings.log_dirs), (1, &vec!["./spool-data".into()]));
    assert_eq!((settings.listeners[0].host.as_str(), settings.listeners[0].port), ("127.0.0.1", 9092));
    assert_eq!((settings.fetch_path, settings.append_path), (FetchPath::Auto, AppendPath::Uring));
    let topic = settings.topic(&TopicOverrides::new());
    assert_eq!(
        (topic.segment_bytes, topic.retention_ms, topic.flush_ms),
        (1 << 30, 168 * 3_600_000, i64::MAX)
    );
    assert!(topic.delete && !topic.compact && !topic.log_append_time);
}

#[test]
fn a_file_for_kafka_4_starts() {
    let (settings, warnings) = read(
        "process.roles=broker,controller\nnode.id=7\ncontroller.quorum.bootstrap.servers=localhost:9093\n\
         listeners=PLAINTEXT://:9092,CONTROLLER://:9093\ninter.broker.listener.name=PLAINTEXT\n\
         advertised.listeners=PLAINTEXT://localhost:9092,CONTROLLER://localhost:9093\n\
         controller.listener.names=CONTROLLER\n\
         listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL\n\
         share.coordinator.state.topic.min.isr=1\nsocket.send.buffer.bytes=-1\nlog.dirs=/var/kraft\n",
    );
    let [listener] = &settings.listeners[..] else { panic!("{:?}", settings.listeners) };
    assert_eq!((listener.host.as_str(), listener.advertised_host.as_deref()), ("", Some("localhost")));
    assert_eq!((settings.node_id, settings.socket_send_buffer_bytes), (7, None));
    let expected = ["line 9: share", "line 4: PLAINTEXT listens beyond", "line 4: CONTROLLER listens beyond"];
    assert_eq!(warnings.len(), expected.len(), "{warnings:#?}");
    assert!(warnings.iter().zip(expected).all(|(warning, words)| warning.contains(words)), "{warnings:#?}");
    assert!(settings.cluster.is_seed && settings.cluster.seeds.is_empty());
}

#[test]
fn a_file_for_an_old_kafka_starts() {
    let (settings, warnings) = read(
        "broker.id=0\nport=9192\nhost.name=10.0.0.5\nadvertised.host.name=kafka1\nadvertised.port=19192\n\
         num.network.threads=3\nnum.io.threads=8\nzookeeper.connect=localhost:2181\n",
    );
    let expected = Listener {
        name: "PLAINTEXT".to_owned(),
        host: "10.0.0.5".to_owned(),
        port: 9192,
        advertised_host: Some("kafka1".to_owned()),
        advertised_port: Some(19192),
    };
    assert_eq!((settings.node_id, settings.listeners), (0, vec![expected]));
    assert!(warnings.len() == 5 && warnings[3].contains("beyond loopback"), "{warnings:#?}");
    assert!(warnings[4].contains("line 8: this broker stands alone"), "{warnings:#?}");
    assert!(warnings[..3].iter().all(|warning| warning.contains("does not apply")), "{warnings:#?}");
}

#[test]
fn settings_that_were_meant_for_a_cluster_stop_a_node_that_would_be_alone() {
    const ZOOKEEPER: &str = "zookeeper.connect=zk:2181\n";
    const LISTENER: &str = "listeners=PLAINTEXT://:1,CONTROLLER://:2\ncontroller.listener.names=CONTROLLER\n";
    for (rest, sign) in [
        (ZOOKEEPER, "default.replication.factor=3"),
        (ZOOKEEPER, "min.insync.replicas=2"),
        (ZOOKEEPER, "offsets.topic.replication.factor=3"),
        (ZOOKEEPER, "transaction.state.log.replication.factor=3"),
        (ZOOKEEPER, "transaction.state.log.min.isr=2"),
        (&format!("{ZOOKEEPER}{LISTENER}"), "default.replication.factor=3"),
        (LISTENER, "controller.quorum.voter=1@a:2,2@b:2,3@c:2"),
        ("", "controller_quorum_bootstrap_servers=a:2,b:2,c:2"),
    ] {
        let message = refusal(&format!("{sign}\n{rest}"));
        let words = ["line 1: ", "a cluster of its own", "controller.quorum.", "run alone"];
        assert!(words.iter().all(|word| message.contains(word)), "{message}");
        read(rest);
    }
    for text in ["default.replication.factor=3", "min.insync.replicas=2"] {
        assert!(read(text).1[0].contains("stands alone"), "{text}");
    }

    for text in [
        "offsets.topic.replication.factor=3\ntransaction.state.log.min.isr=2",
        "zookeeper.connect=\noffsets.topic.replication.factor=3",
        "controller.quorum.voter=1@a:2",
        &format!("{LISTENER}default.replication.factor=3"),
        &format!("{ZOOKEEPER}{LISTENER}min.insync.replicas=2\ncontroller.quorum.voters=1@a:2,2@b:2,3@c:2"),
    ] {
        assert!(!read(text).1.iter().any(|warning| warning.contains("stands alone")), "{text}");
    }
}

#[test]
fn a_listener_advertises_its_own_host_unless_that_is_a_wildcard() {
    for (address, host, advertised) in [
        (":1", "", None),
        ("0.0.0.0:1", "0.0.0.0", None),
        ("[::]:1", "::", None),
        ("[::1]:1", "::1", Some("::1")),
        ("broker-1.lan:1", "broker-1.lan", Some("broker-1.lan")),
    ] {
        let listener = read(&format!("listeners=plaintext://{address}")).0.listeners.remove(0);
        assert_eq!((listener.host.as_str(), listener.advertised_host.as_deref()), (host, advertised));
    }
    let (settings, _) =
        read("listeners=IN://:1,OUT://:2\nlistener.security.protocol.map=in:plaintext,OUT:PLAINTEXT");
    assert_eq!(settings.listeners.len(), 2);
    assert!(read("advertised.listeners=PLAINTEXT://far:9092").1[0].contains("loopback only"));
    assert!(read("listeners=PLAINTEXT://:1\nport=2").1[0].contains("port is ignored"));
}

#[test]
fn finer_units_and_newer_names_win() {
    assert_eq!(defaults("log.retention.hours=2").retention_ms, 7_200_000);
    assert_eq!(defaults("log.retention.minutes=2\nlog.retention.hours=2").retention_ms, 120_000);
    assert_eq!(defaults("log.retention.ms=2\nlog.retention.minutes=2").retention_ms, 2);
    assert_eq!(defaults("log.retention.hours=-1").retention_ms, -1);
    assert_eq!(defaults("log.roll.hours=1").segment_ms, 3_600_000);
    assert_eq!(defaults("log.roll.ms=5\nlog.roll.hours=1").segment_ms, 5);
    assert_eq!(read("log.dirs=a, c\nlog.dir=b").0.log_dirs, [Path::new("a"), Path::new("c")]);
    assert_eq!(read("broker.id=-1\nnode.id=4").0.node_id, 4);
}

#[test]
fn the_last_value_wins_and_only_a_repeat_in_one_place_warns() {
    let (settings, warnings) = read("num.partitions=x\nnum.partitions=3");
    assert_eq!(settings.num_partitions, 3);
    assert!(
        warnings[0].starts_with("s.properties, line 2") && warnings[0].ends_with("line 1"),
        "{warnings:?}"
    );
    let (settings, warnings) =
        load(Some(("s", b"num.partitions=2")), &["num.partitions=5".to_owned()]).unwrap();
    assert_eq!((settings.num_partitions, warnings.len()), (5, 0));
    assert_eq!(read("num.io.threads=1\nnum.io.threads=2").1.len(), 1);
}

#[test]
fn a_misspelt_key_gets_a_suggestion() {
    for (wrong, right) in [
        ("num.partition", "num.partitions"),
        ("log.retension.hours", "log.retention.hours"),
        ("KAFKA_LOG_DIRS", "log.dirs"),
        ("listener", "listeners"),
        ("spool.core", "spool.cores"),
        ("retention.ms", "log.retention.ms"),
        ("authorizer.class", "there is no such setting"),
    ] {
        let warnings = read(&format!("{wrong}=1")).1;
        assert!(warnings[0].contains(wrong) && warnings[0].contains(right), "{warnings:?}");
    }
}

#[test]
fn what_stops_the_start_is_named_with_its_line() {
    for (lines, fragment) in [
        ("num.partitions=0", "from 1 to 2147483647"),
        ("num.partitions=3 # three", "a line of its own"),
        ("log.segment.bytes=1GB", "\"1GB\""),
        ("log.retention.hours=0", "for ever"),
        ("auto.create.topics.enable=yes", "true or false"),
        ("spool.fetch.path=fast", "sendfile"),
        ("spool.metrics.listener=9100", "host:port"),
        ("log.dirs=", "empty"),
        ("broker.id=1\nnode.id=2", "node.id is 2"),
        ("listeners=localhost:9092", "NAME://host:port"),
        ("listeners=PLAINTEXT://:99999", "NAME://host:port"),
        ("listeners=PLAINTEXT://:1,PLAINTEXT://:2", "twice"),
        ("listeners=PLAINTEXT://:1,C://:1\ncontroller.listener.names=C", "port 1"),
        ("listeners=C://:1\ncontroller.listener.names=C", "none for clients"),
        ("listeners=INSIDE://:1", "no protocol"),
        ("advertised.listeners=PLAINTEXT://0.0.0.0:1", "no client"),
        ("advertised.listeners=SSL://h:1", "listeners does not"),
        ("listeners=PLAINTEXT://:1,SSL://:2", "ssl.keystore.location must"),
        ("listeners=PLAINTEXT://:1,SASL_PLAINTEXT://:2", "sasl.enabled.mechanisms must"),
        ("authorizer.class.name=some.Authorizer", "StandardAuthorizer"),
        ("authorizer.classname=some.Authorizer", "authorizer.class.name"),
        ("listener=SASL_SSL://:1", "write listeners"),
        ("ssl.client.auht=required", "ssl.client.auth"),
        ("listener.name.outside.ssl.client.auth=required", "no such listener"),
        ("super.users=User:a,User:b", "User:alice;User:bob"),
        ("max.connections.per.ip.overrides=host", "host:count"),
        ("security.inter.broker.protocol=SSL", "SSL"),
        ("process.roles=broker", "must be set"),
        ("process.roles=controller", "lacks broker"),
        ("process.roles=broker\ncontroller.quorum.voters=1@a:1", "another id"),
        ("process.roles=broker,controller\ncontroller.quorum.voters=2@a:1", "lacks this node"),
        ("inter.broker.listener.name=OTHER", "no such one"),
        ("broker.heartbeat.interval.ms=9000", "too high"),
        ("controller.quorum.voters=1@a:1,2@b:1", "needs a listener"),
        ("controller.quorum.voters=2@a:1,2@b:1", "twice"),
        ("controller.quorum.voters=a:1", "id@host:port"),
        ("controller.quorum.bootstrap.servers=1@b:2", "must be host:port"),
    ] {
        let message = refusal(&format!("# first\n{lines}"));
        let name = lines.split('=').next().unwrap().replace("listener.security.protocol.map", "listeners");
        assert!(message.starts_with(&format!("s.properties, line 2: {name} ")), "{message}");
        assert!(message.contains(fragment), "{message}");
    }
    let error = load(None, &["spool.cores=0".to_owned()]).unwrap_err().to_string();
    assert!(error.starts_with("--override: spool.cores is \"0\""), "{error}");
}

#[test]
fn secrets_are_never_repeated() {
    let (settings, warnings) = read(
        "ssl.key.password=hunter2\nssl.key.password=hunter2\nssl.key.pasword=hunter2\n\
         sasl.jaas.config=Module required\n  password=\"hunter2\";\nhunter2Base64\n",
    );
    assert!(!format!("{settings:?}{warnings:?}").contains("hunter2"), "{warnings:#?}");
    assert!(!refusal("num.partitions=1\\\nssl.key.password=hunter2").contains("hunter2"));
}

#[test]
fn a_topic_overrides_the_broker_and_says_so() {
    let settings = read("log.retention.hours=1\nmessage.max.bytes=500").0;
    let own = overrides(&[
        ("min.insync.replicas", "2"),
        ("max.message.bytes", " 900"),
        ("cleanup.policy", "compact, delete"),
    ]);
    let topic = settings.topic(&own);
    assert_eq!((topic.max_message_bytes, topic.retention_ms), (900, 3_600_000));
    assert!(topic.compact && topic.delete);
    let described = settings.describe_topic(&own);
    for (name, value, source) in [
        ("cleanup.policy", "compact,delete", 1),
        ("retention.ms", "3600000", 4),
        ("segment.ms", "604800000", 5),
    ] {
        assert!(described.contains(&(name, Some(value.to_owned()), source)), "{name}: {described:?}");
    }
    let copy = described.into_iter().map(|(name, value, _)| (name.to_owned(), value.unwrap())).collect();
    assert!(check_topic_overrides(&copy).is_ok());
    assert_eq!(load(None, &[]).unwrap().0.topic(&copy), topic);
}

#[test]
fn topic_overrides_are_checked() {
    let check = |name, value| check_topic_overrides(&overrides(&[(name, value)]));
    assert_eq!(check("segment.bytes", "1024"), Ok(vec![]));
    assert_eq!(check("compression.type", "producer"), Ok(vec![]));
    for (name, value) in [("compression.lz4.level", "3"), ("preallocate", "true")] {
        assert_eq!(check(name, value).unwrap()[0].name, name);
    }
    assert!(check("segment.bytes", "1023").unwrap_err().contains("from 1024"));
    assert!(check("min.cleanable.dirty.ratio", "NaN").is_err());
    assert!(check("leader.replication.throttled.replicas", "0:1,x").is_err());
    assert!(check("retention.m", "1").unwrap_err().ends_with("did you mean retention.ms?"));
    assert!(check("log.roll.ms", "1").unwrap_err().ends_with("did you mean segment.ms?"));
}

#[test]
fn both_ends_of_each_range_fit_their_fields() {
    for setting in TABLE {
        let (Kind::Int { min, max }, Some(name)) = (setting.kind, setting.broker_name()) else { continue };
        let rest = "max.connections.per.ip.overrides=localhost:1\nprocess.roles=broker\ncontroller.quorum.voters=9@a:1";
        let defaults = |line: &str| defaults(&format!("{line}\n{rest}"));
        // These bound each other, so each has one end that is refused by itself.
        let ends = match name {
            "group.min.session.timeout.ms"
            | "group.consumer.heartbeat.interval.ms"
            | "broker.heartbeat.interval.ms"
            | "replica.fetch.wait.max.ms" => [min, min],
            "group.max.session.timeout.ms"
            | "group.consumer.session.timeout.ms"
            | "broker.session.timeout.ms"
            | "replica.lag.time.max.ms" => [max, max],
            _ => [min, max],
        };
        for end in [min, max] {
            if ends.contains(&end) {
                assert!(defaults(&format!("{name}={end}")).segment_bytes >= 1024);
            } else {
                assert!(refusal(&format!("{name}={end}")).contains("too high"));
            }
        }
        assert!(refusal(&format!("{name}={}", i128::from(max) + 1)).contains(name));
        assert!(refusal(&format!("{name}={}", i128::from(min) - 1)).contains(name));
    }
}

fn assert_printable(bytes: &[u8]) {
    let messages = match load(Some(("s", bytes)), &[]) {
        Ok((settings, warnings)) => {
            assert!(!settings.listeners.is_empty());
            warnings
        }
        Err(error) => vec![error.to_string()],
    };
    assert!(!messages.iter().any(|message| message.contains(char::is_control)), "{messages:?}");
}

pub(super) fn seeded() -> ProptestConfig {
    ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(9092),
        failure_persistence: None,
        ..Default::default()
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_bytes_give_settings_or_a_printable_error(bytes in prop::collection::vec(any::<u8>(), 0..60)) {
        assert_printable(&bytes);
    }

    #[test]
    fn any_values_give_settings_or_a_printable_error(
        lines in prop::collection::vec((0..TABLE.len(), r"(C://|PLAINTEXT://|1@|\\u001b|\\n|[-0-9:,\[\]a ]){0,6}"), 1..4),
    ) {
        let text: String = lines.iter().map(|(row, value)| format!("{}={value}\n", TABLE[*row].name)).collect();
        assert_printable(text.as_bytes());
    }
}
