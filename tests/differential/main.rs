//! Sends the same requests, valid and invalid, at each version, to spool and to Apache Kafka, and
//! compares the replies. A difference must be in the table of `docs/api.md`, and each row there must
//! still be one. It needs what `scripts/kafka.sh` needs:
//!
//!     cargo test --test differential -- --ignored

mod access;
mod admin;
mod classic;
mod cluster;
mod codecs;
mod consumers;
mod features;
mod group_settings;
#[allow(dead_code)]
mod kafka;
mod offsets;
mod probe;
mod records;
#[allow(dead_code, unused_imports)]
#[path = "../broker/support/mod.rs"]
mod support;
mod topics;
mod transactions;
mod tree;
mod visibility;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use kafka_protocol::messages::{ApiKey, ApiVersionsRequest};

use probe::Probe;
use support::Broker;

const SETTINGS: &[&str] = &[
    "group.initial.rebalance.delay.ms=0",
    "offsets.topic.num.partitions=2",
    "transaction.state.log.num.partitions=2",
    "transaction.state.log.replication.factor=1",
    "transaction.state.log.min.isr=1",
    "transaction.abort.timed.out.transaction.cleanup.interval.ms=20",
    "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "super.users=User:ANONYMOUS",
    "group.max.size=2",
    "group.consumer.max.size=3",
    "group.consumer.session.timeout.ms=60000",
    // Kafka would otherwise assign later, in the background.
    "group.consumer.assignment.interval.ms=0",
    "group.consumer.assignor.offload.enable=false",
];

fn transcript(address: SocketAddr) -> Probe {
    let mut probe = Probe::new(address);
    for scenario in [
        topics::run,
        records::run,
        classic::run,
        consumers::run,
        offsets::run,
        admin::run,
        cluster::run,
        features::run,
        transactions::run,
        access::run,
        group_settings::run,
    ] {
        scenario(&mut probe);
    }
    probe
}

/// A row of the table: the request, its cases, and the fields that may differ. `*` is any.
/// A case covers its variants, whose names go on with " at v" and a version.
#[derive(Debug)]
struct Known([Vec<String>; 3]);

impl Known {
    fn all() -> Vec<Self> {
        let (_, table) = include_str!("../../docs/api.md").split_once("## Differences from Kafka").unwrap();
        let quoted = |cell: &str| cell.split('`').skip(1).step_by(2).map(str::to_owned).collect();
        let row = |line: &str| Self([1, 2, 3].map(|column| quoted(line.split('|').nth(column).unwrap())));
        table.lines().filter(|line| line.starts_with("| `")).map(row).collect()
    }

    fn covers(&self, api: &str, case: &str, path: &str) -> bool {
        let [apis, cases, fields] = &self.0;
        let any = |names: &[String], test: &dyn Fn(&str) -> bool| {
            names.iter().any(|name| name == "*" || test(name))
        };
        any(apis, &|name| name == api)
            && any(cases, &|name| Some(name) == case.split(" at v").next())
            && any(fields, &|name| path.split('.').any(|part| part == name))
    }
}

#[test]
#[ignore = "needs Java and Maven"]
fn spool_answers_as_kafka_does() {
    let listeners = [
        "listeners=PLAINTEXT://127.0.0.1:0,CONTROLLER://127.0.0.1:0",
        "controller.listener.names=CONTROLLER",
    ];
    let (kafka, spool) = (kafka::Kafka::start(SETTINGS), Broker::start(&[SETTINGS, &listeners].concat()));
    features::compare_versions(kafka.address, spool.address());
    let (theirs, ours) = (transcript(kafka.address), transcript(spool.address()));
    assert!(theirs.replies.keys().eq(ours.replies.keys()));

    codecs::compare_errors(kafka.address, spool.address());

    let (known, mut used, mut unlisted) = (Known::all(), BTreeSet::new(), BTreeMap::<_, Vec<_>>::new());
    for ((api, case, version), reply) in &ours.replies {
        for (path, ours, theirs) in reply.differences(&theirs.replies[&(api.clone(), case.clone(), *version)])
        {
            match known.iter().position(|row| row.covers(api, case, &path)) {
                Some(row) => _ = used.insert(row),
                None => unlisted
                    .entry(format!("{api}, {case}, {path}: spool {ours}, Kafka {theirs}"))
                    .or_default()
                    .push(version),
            }
        }
    }
    unlisted.iter().for_each(|(difference, versions)| println!("{difference} in {versions:?}"));
    assert!(unlisted.is_empty(), "{} differences are not listed", unlisted.len());
    let stale: Vec<_> = (0..known.len()).filter(|row| !used.contains(row)).map(|row| &known[row]).collect();
    assert!(stale.is_empty(), "these differ no more: {stale:?}");

    let asked: BTreeSet<_> = ours.replies.keys().map(|(api, _, version)| (api.clone(), *version)).collect();
    for api in spool.client().call(&ApiVersionsRequest::default(), 0).api_keys {
        let name = format!("{:?}", ApiKey::try_from(api.api_key).unwrap());
        // Produce is advertised from a version that neither broker serves.
        let first = if name == "Produce" { 3 } else { api.min_version };
        (first..=api.max_version).for_each(|version| {
            assert!(asked.contains(&(name.clone(), version)), "{name} v{version} is not compared")
        });
    }
    println!("compared {} replies", ours.replies.len());
}
