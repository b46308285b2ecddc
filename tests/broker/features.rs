//! Features are described as they are, and an update succeeds only if it is true afterwards.

use kafka_protocol::messages::*;

use crate::support::*;

const OWN: &str = "spool.feature.level";
const INVALID_UPDATE_VERSION: i16 = 95;

/// Their epoch, and each with its level.
fn finalized(client: &mut Client) -> (i64, Vec<(String, i16)>) {
    let request = ApiVersionsRequest::default()
        .with_client_software_name(text("test"))
        .with_client_software_version(text("1"));
    let reply = client.call(&request, 4);
    let levels =
        reply.finalized_features.iter().map(|feature| (feature.name.to_string(), feature.max_version_level));
    (reply.finalized_features_epoch, levels.collect())
}

#[track_caller]
fn expect_refusal(client: &mut Client, update: (&str, i16), kind: i8, reason: &str) {
    for validate_only in [true, false] {
        let request = update_features_request(&[("kraft.version", 1), update], kind);
        let reply = client.call(&request.with_validate_only(validate_only), 2);
        assert_eq!(reply.error_code, INVALID_UPDATE_VERSION, "{update:?}");
        assert!(reply.error_message.as_ref().unwrap().contains(reason), "{reply:?}");
    }
}

#[test]
fn a_feature_can_be_set_only_to_the_level_that_it_has() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let before = finalized(&mut client);
    let mut present: Vec<_> = before.1.iter().map(|(name, level)| (name.as_str(), *level)).collect();
    present.push(("share.version", 0));
    for version in versions::<UpdateFeaturesRequest>() {
        let reply = client.call(&update_features_request(&present, UPGRADE), version);
        assert_eq!((reply.error_code, reply.results.len()), (0, if version < 2 { present.len() } else { 0 }));
    }
    expect_refusal(&mut client, ("share.version", 1), UPGRADE, "no share groups");
    expect_refusal(&mut client, ("metadata.version", 30), UPGRADE, "stays at 7");
    expect_refusal(&mut client, ("group.version", 0), DOWNGRADE, "always serves both");
    expect_refusal(&mut client, ("no.version", 0), DOWNGRADE, "no feature \"no.version\"");
    expect_refusal(&mut client, (OWN, 1), DOWNGRADE, "never falls");
    expect_refusal(&mut client, (OWN, 99), UPGRADE, "no such level");
    assert_eq!(finalized(&mut client), before);
}

#[test]
fn the_clusters_own_level_is_a_feature_that_rises_by_itself() {
    let broker = Broker::start(&["spool.feature.level=1"]);
    let (held_epoch, levels) = finalized(&mut broker.client());
    assert!(levels.contains(&(OWN.into(), 1)));
    expect_refusal(&mut broker.client(), (OWN, 2), UPGRADE, "spool cluster status");

    let broker = broker.stop().unset("spool.feature.level").start();
    let mut client = broker.client();
    wait_until("the level has risen", || finalized(&mut client).1.contains(&(OWN.into(), 2)));
    assert!(finalized(&mut client).0 > held_epoch);
    assert_eq!(client.call(&update_features_request(&[(OWN, 2)], UPGRADE), 2).error_code, 0);
}
