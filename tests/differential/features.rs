//! Updates of features, and the versions of each API.

use std::net::SocketAddr;

use kafka_protocol::messages::*;

use crate::probe::Probe;
use crate::support::*;

pub fn run(probe: &mut Probe) {
    let cases: [(_, &[_]); 7] = [
        ("none", &[]),
        ("present levels", &[("group.version", 1), ("transaction.version", 2), ("kraft.version", 1)]),
        ("too high", &[("group.version", 1), ("transaction.version", 9)]),
        ("negative", &[("group.version", -1)]),
        ("lower, as an upgrade", &[("transaction.version", 1)]),
        ("unknown feature", &[("no.version", 1)]),
        ("unknown feature, off", &[("no.version", 0)]),
    ];
    for (case, updates) in cases {
        probe.ask_all(case, &update_features_request(updates, UPGRADE));
    }
    let dry = |updates, kind| update_features_request(updates, kind).with_validate_only(true);
    probe.ask_from(1, "unknown type", &dry(&[("group.version", 1)], 9));
    probe.ask_from(1, "downgrade to the present level", &dry(&[("group.version", 1)], DOWNGRADE));
    probe.ask_from(1, "downgrade to a higher level", &dry(&[("group.version", 2)], DOWNGRADE));
    probe.ask_from(1, "no share groups", &dry(&[("share.version", 0)], DOWNGRADE));
    probe.ask_from(1, "fixed voters", &dry(&[("kraft.version", 0)], DOWNGRADE));
    probe.ask_from(1, "another level", &dry(&[("transaction.version", 1)], DOWNGRADE));
}

/// Each API that spool serves has all of Kafka's versions.
pub fn compare_versions(kafka: SocketAddr, spool: SocketAddr) {
    let [theirs, ours] = [kafka, spool]
        .map(|address| Client::connect(address).call(&ApiVersionsRequest::default(), 0).api_keys);
    for api in ours {
        assert_eq!(Some(&api), theirs.iter().find(|other| other.api_key == api.api_key));
    }
}
