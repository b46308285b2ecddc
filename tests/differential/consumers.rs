//! Groups of the consumer protocol, and those that mix both.

use kafka_protocol::messages::*;

use crate::classic;
use crate::probe::Probe;
use crate::support::*;

pub fn run(probe: &mut Probe) {
    let topic = probe.create("consumers", 2, &[]);
    for version in versions::<ConsumerGroupHeartbeatRequest>() {
        refusals(probe, &topic, version);
        life(probe, &topic, version);
        static_member(probe, &topic, version);
    }
    probe.ask_all("unknown group", &describe("nobody"));
    probe.ask_all("empty group id", &describe(""));
    mixed(probe, &topic);
}

fn describe(group: &str) -> ConsumerGroupDescribeRequest {
    ConsumerGroupDescribeRequest::default().with_group_ids(vec![group_id(group)])
}

/// With the range assignor, which has one right answer.
fn join(group: &str, member: &str, topic: &Topic) -> ConsumerGroupHeartbeatRequest {
    consumer_join(group, member, topic).with_server_assignor(Some(text("range")))
}

fn refusals(probe: &mut Probe, topic: &Topic, version: i16) {
    let request = || join("refused-consumers", "m", topic);
    let cases = [
        ("empty group id", join("", "m", topic)),
        ("empty instance id", request().with_instance_id(Some(text("")))),
        ("empty rack", request().with_rack_id(Some(text("")))),
        ("no rebalance timeout", request().with_rebalance_timeout_ms(-1)),
        ("no partition list", request().with_topic_partitions(None)),
        ("no subscription", request().with_subscribed_topic_names(None)),
        ("unknown assignor", request().with_server_assignor(Some(text("mine")))),
        ("bad epoch", request().with_member_epoch(-3)),
        ("away without instance", request().with_member_epoch(-2)),
        ("unknown group", consumer_heartbeat("nobody", "m", 1)),
        ("leaves unknown group", consumer_heartbeat("nobody", "m", -1)),
    ];
    for (case, request) in cases {
        probe.ask(case, &request, version);
    }
    probe.ask("no member id", &join("refused-consumers", "", topic), 1);
    probe.ask("bad pattern", &request().with_subscribed_topic_regex(Some(text("["))), 1);
}

fn life(probe: &mut Probe, topic: &Topic, version: i16) {
    let group = &format!("consumers-{version}");
    let first = probe
        .ask("first member", &join(group, "a", topic).with_rack_id(Some(text("r"))), version)
        .member_epoch;
    probe.ask("steady", &consumer_ack(group, "a", first, topic, &[0, 1]), version);
    probe.ask("unknown member", &consumer_heartbeat(group, "stranger", first), version);
    probe.ask("future epoch", &consumer_heartbeat(group, "a", first + 5), version);
    probe.ask_all("stable", &describe(group).with_include_authorized_operations(true));
    probe.ask_all("consumer group", &classic::describe(group));
    probe.ask_all("active consumers", &classic::delete(group));
    probe.ask_from(5, "by type", &ListGroupsRequest::default().with_types_filter(vec![text("Consumer")]));

    let second = probe.ask("second member", &join(group, "b", topic), version).member_epoch;
    let kept =
        assigned(&probe.ask("told to revoke", &consumer_heartbeat(group, "a", first), version)).unwrap();
    probe.ask_all("reconciling", &describe(group));
    probe.ask("still waiting", &consumer_heartbeat(group, "b", second), version);
    probe.ask("has revoked", &consumer_ack(group, "a", first, topic, &kept), version);
    probe.ask("previous epoch", &consumer_ack(group, "a", first, topic, &kept), version);
    probe.ask("previous epoch, owning too much", &consumer_ack(group, "a", first, topic, &[0, 1]), version);
    probe.ask("takes over", &consumer_heartbeat(group, "b", second), version);

    let commit = |member, epoch| {
        commit_request(group, topic, &[(0, 1, "")])
            .with_member_id(text(member))
            .with_generation_id_or_member_epoch(epoch)
    };
    for (case, member, epoch) in [
        ("consumer", "b", second),
        ("stale epoch", "b", first),
        ("older epoch, own partition", "a", first),
        ("future epoch", "b", 99),
        ("stranger to consumers", "x", second),
        ("outside consumers", "", -1),
    ] {
        probe.ask_from(8, case, &commit(member, epoch));
        let mut fetch = offset_fetch_request(group, None, 9);
        (fetch.groups[0].member_id, fetch.groups[0].member_epoch) =
            (Some(text(member)).filter(|_| epoch >= 0), epoch);
        probe.ask(case, &fetch, 9);
    }
    probe.ask_all("read by consumers", &offset_delete_request(group, topic, &[0]));

    probe.ask("spare member", &join(group, "c", topic), version);
    probe.ask("group is full", &join(group, "d", topic), version);
    probe.ask("stranger leaves", &consumer_heartbeat(group, "stranger", -1), version);
    for member in ["a", "b", "c"] {
        probe.ask("leaves", &consumer_heartbeat(group, member, -1), version);
    }
    probe.ask_all("emptied", &describe(group));
    probe.ask("emptied consumers", &classic::delete(group), 2);
}

fn static_member(probe: &mut Probe, topic: &Topic, version: i16) {
    let (group, instance) = (&format!("static-consumers-{version}"), || Some(text("instance")));
    let epoch =
        probe.ask("static", &join(group, "a", topic).with_instance_id(instance()), version).member_epoch;
    probe.ask("instance in use", &join(group, "b", topic).with_instance_id(instance()), version);
    probe.ask("away", &consumer_heartbeat(group, "a", -2).with_instance_id(instance()), version);
    probe.ask_all("away", &describe(group));
    probe.ask("successor", &join(group, "b", topic).with_instance_id(instance()), version);
    probe.ask("fenced", &consumer_heartbeat(group, "a", epoch).with_instance_id(instance()), version);
    probe.ask("static leaves", &consumer_heartbeat(group, "b", -1).with_instance_id(instance()), version);
    probe.client.call(&classic::delete(group), 2);
}

fn mixed(probe: &mut Probe, topic: &Topic) {
    let group = "mixed";
    let old = &probe.client.call(&join_request(group, "", topic), 3).member_id;
    probe.client.call(&sync_request(group, old, 1, &[(old, assignment(topic, &[0, 1]))]), 5);
    probe.ask_all("classic group", &describe(group));
    // Its id sorts after the classic member's, which starts with the client id.
    let epoch = probe.ask("upgrades", &join(group, "z", topic), 1).member_epoch;
    probe.ask_all("mixed", &describe(group));
    probe.ask_all("upgraded", &heartbeat_request(group, old, 1));
    probe.ask_from(4, "into consumers, needs an id", &join_request(group, "", topic));
    probe.ask_all(
        "into consumers, other type",
        &join_request(group, "", topic).with_protocol_type(text("connect")),
    );
    probe.ask_all("into consumers", &join_request(group, old, topic));
    probe.ask_all("among consumers", &sync_request(group, old, epoch, &[]));
    probe.ask_all("among consumers, wrong generation", &sync_request(group, old, 1, &[]));
    probe.ask_all("among consumers", &heartbeat_request(group, old, epoch));
    probe.ask("takes over from a classic member", &consumer_heartbeat(group, "z", epoch), 1);
    probe.ask("downgrades", &consumer_heartbeat(group, "z", -1), 1);
    probe.ask_all("downgraded", &classic::describe(group));
    probe.ask_all("downgraded", &heartbeat_request(group, old, epoch));

    let workers = &probe
        .client
        .call(&join_request("workers", "", topic).with_protocol_type(text("connect")), 3)
        .member_id;
    probe.client.call(&sync_request("workers", workers, 1, &[]), 4);
    probe.ask("not consumers", &join("workers", "z", topic), 1);
    probe.ask_all("not consumers", &offset_delete_request("workers", topic, &[0]));
}
