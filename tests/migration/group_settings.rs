//! The settings of single groups.

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::{DescribeConfigsRequest, ListConfigResourcesRequest};

use crate::support::assert_says;
use crate::support::*;

const GROUP: i8 = 32;
/// Kafka's number for the source of a group's own values.
const OWN: i8 = 8;

/// Leaves two groups with settings, and has had one more.
pub fn set_up(client: &mut Client) {
    for (group, changes) in [
        ("tuned", &["consumer.heartbeat.interval.ms=7000", "consumer.session.timeout.ms=50000"][..]),
        ("tuned", &["consumer.session.timeout.ms"]),
        ("queue", &["share.auto.offset.reset=earliest"]),
        ("untuned", &["consumer.session.timeout.ms=50000"]),
        ("untuned", &["consumer.session.timeout.ms"]),
    ] {
        assert_eq!(
            client.call(&alter_request([edits((GROUP, group), changes)]), 1).responses[0].error_code,
            0
        );
    }
}

pub fn check(client: &mut Client, topic: &Topic, remarks: &str) {
    let listed = client.call(&ListConfigResourcesRequest::default().with_resource_types(vec![GROUP]), 1);
    let asked = listed.config_resources.into_iter().map(|group| {
        let resource = DescribeConfigsResource::default().with_resource_type(GROUP);
        resource.with_resource_name(group.resource_name).with_configuration_keys(None)
    });
    let mut found = Vec::new();
    for group in client.call(&DescribeConfigsRequest::default().with_resources(asked.collect()), 4).results {
        for own in group.configs.iter().filter(|config| config.config_source == OWN) {
            found.push(format!("{} {}={}", group.resource_name, own.name, own.value.as_deref().unwrap()));
        }
    }
    assert_eq!(
        found,
        ["queue share.auto.offset.reset=earliest", "tuned consumer.heartbeat.interval.ms=7000"]
    );
    assert_eq!(client.call(&consumer_join("tuned", "m", topic), 1).heartbeat_interval_ms, 7000);
    assert_says(
        remarks,
        "share.auto.offset.reset has no effect: spool lacks share groups; it concerns the groups \"queue\"",
    );
}
