//! Byte-rate quotas. The rates are so low that no machine is slow enough to keep within them.

use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};

use super::*;

/// A negative value removes it.
pub fn quota(entity: &[(&str, Option<&str>)], key: &str, value: f64) -> AlterClientQuotasRequest {
    let part = |(kind, name): &(&str, Option<&str>)| {
        EntityData::default().with_entity_type(text(kind)).with_entity_name(name.map(text))
    };
    let edit = OpData::default().with_key(text(key)).with_value(value).with_remove(value < 0.0);
    let entry = EntryData::default().with_entity(entity.iter().map(part).collect()).with_ops(vec![edit]);
    AlterClientQuotasRequest::default().with_entries(vec![entry])
}

fn set(admin: &mut Client, entity: &[(&str, Option<&str>)], key: &str, value: f64) -> i16 {
    admin.call(&quota(entity, key, value), 1).entries[0].error_code
}

#[test]
fn a_producer_over_its_quota_is_answered_at_once_and_then_not_read() {
    let broker = with_users(&[]).start();
    let (mut admin, alice) = (log_in(&broker, "admin"), [("user", Some("alice"))]);
    let topic = admin.create("t", 1, &[]);
    assert_eq!(set(&mut admin, &alice, "producer_byte_rate", 100.0), 0);
    let broker = broker.kill().start();
    let request = produce_request(&topic, &[(0, Batch::of([noise(1, 100_000)]).encode())]);
    let pause = |client: &mut Client| client.call(&request, PRODUCE).throttle_time_ms;

    let mut first = log_in(&broker, "alice");
    assert!((990_000..995_000).contains(&pause(&mut first)));
    first.send(&request, PRODUCE);
    first.expect_silence();
    // On the other shard.
    assert!(pause(&mut log_in(&broker, "alice")) > 1_500_000);
    let mut bob = log_in(&broker, "bob");
    assert_eq!((pause(&mut bob), bob.offset(&topic, 0, LATEST)), (0, 3));
    assert_eq!(broker.metric("spool_throttled_requests_total"), 2);

    assert_eq!(set(&mut bob, &alice, "producer_byte_rate", -1.0), 0);
    assert_eq!(pause(&mut log_in(&broker, "alice")), 0);
}

#[test]
fn a_consumer_over_its_quota_gets_nothing_more_by_connecting_again() {
    let broker = Broker::start(&[]);
    let mut admin = broker.client();
    let topic = admin.create("t", 1, &[]);
    let sent = admin.fill(&topic, 0, 3, 100_000);
    assert_eq!(set(&mut admin, &[("client-id", None)], "consumer_byte_rate", 100.0), 0);
    for expected in [&sent[..1], &[]] {
        let reply = broker.client().call(&fetch_request(&topic, &[(0, 0)]), FETCH);
        assert!(reply.throttle_time_ms > 500_000);
        assert!(values(records(&partitions(reply)[0])) == expected);
    }
    assert_eq!(set(&mut admin, &[("client-id", Some("test"))], "consumer_byte_rate", 1e9), 0);
    assert!(broker.client().read_values(&topic, 0) == sent);
}

#[test]
fn a_quota_that_would_do_nothing_is_refused() {
    let broker = Broker::start(&[]);
    let mut admin = broker.client();
    for (kind, key, value) in [
        ("user", "request_percentage", 50.0),
        ("ip", "connection_creation_rate", 5.0),
        ("user", "producer_byte_rate", 0.0),
        ("user", "producer_byte_rate", f64::NAN),
    ] {
        assert_eq!(set(&mut admin, &[(kind, None)], key, value), code::INVALID_REQUEST, "{key} {value}");
    }
    assert_eq!(admin.call(&DescribeClientQuotasRequest::default(), 1).entries, Some(Vec::new()));
}
