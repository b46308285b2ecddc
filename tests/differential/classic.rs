//! The life of a classic group, once for each version of JoinGroup.

use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::*;

use crate::probe::Probe;
use crate::support::*;

pub fn run(probe: &mut Probe) {
    let topic = probe.create("classic", 2, &[]);
    for version in versions::<JoinGroupRequest>() {
        refusals(probe, &topic, version);
        life(probe, &topic, version);
    }
    (5..=9).for_each(|version| static_member(probe, &topic, version));
    probe.ask_all("unknown group", &heartbeat_request("nobody", "m", 1));
    probe.ask_all("empty group id", &heartbeat_request("", "m", 1));
    probe.ask_all("unknown group", &sync_request("nobody", "m", 1, &[]));
    probe.ask_all("empty group id", &sync_request("", "m", 1, &[]));
    for version in versions::<LeaveGroupRequest>() {
        probe.ask("unknown group", &leave_request("nobody", "m", version), version);
        probe.ask("empty group id", &leave_request("", "m", version), version);
    }
    for (case, group) in [("unknown group", "nobody"), ("empty group id", "")] {
        probe.ask_all(case, &describe(group));
        probe.ask_all(case, &delete(group));
    }
}

pub fn describe(group: &str) -> DescribeGroupsRequest {
    DescribeGroupsRequest::default().with_groups(vec![group_id(group)])
}

pub fn delete(group: &str) -> DeleteGroupsRequest {
    DeleteGroupsRequest::default().with_groups_names(vec![group_id(group)])
}

fn refusals(probe: &mut Probe, topic: &Topic, version: i16) {
    let request = || join_request("refused", "", topic);
    probe.ask("empty group id", &join_request("", "", topic), version);
    probe.ask("short session", &request().with_session_timeout_ms(1), version);
    probe.ask("unknown group", &join_request("nobody", "m", topic), version);
    probe.ask("no protocols", &request().with_protocols(Vec::new()), version);
    probe.ask("no protocol type", &request().with_protocol_type(text("")), version);
}

/// The id for a new member's join: empty in the versions that need none.
fn first_id(probe: &mut Probe, group: &str, topic: &Topic, version: i16) -> String {
    if version < 4 {
        String::new()
    } else {
        probe.ask("needs an id", &join_request(group, "", topic), version).member_id.to_string()
    }
}

fn life(probe: &mut Probe, topic: &Topic, version: i16) {
    let (group, sync, leave) = (&format!("life-{version}"), version.min(5), version.min(5));
    let id = first_id(probe, group, topic, version);
    let leader = &probe.ask("first member", &join_request(group, &id, topic), version).member_id;
    probe.ask_all("completing", &heartbeat_request(group, leader, 1));
    probe.ask_all("completing", &describe(group));
    probe.ask("repeated", &join_request(group, leader, topic), version);
    probe.ask_all("wrong generation", &sync_request(group, leader, 2, &[]));
    probe.ask_all("unknown member", &sync_request(group, "stranger", 1, &[]));
    probe.ask_from(
        5,
        "wrong protocol",
        &sync_request(group, leader, 1, &[]).with_protocol_name(Some(text("other"))),
    );
    probe.ask("leader", &sync_request(group, leader, 1, &[(leader, assignment(topic, &[0, 1]))]), sync);
    probe.ask_all("stable", &sync_request(group, leader, 1, &[]));
    probe.ask_all("stable", &heartbeat_request(group, leader, 1));
    probe.ask_all("wrong generation", &heartbeat_request(group, leader, 0));
    probe.ask_all("unknown member", &heartbeat_request(group, "stranger", 1));
    probe.ask_all("stable", &describe(group));
    probe.ask_from(3, "operations", &describe(group).with_include_authorized_operations(true));
    probe.ask_from(4, "by state", &ListGroupsRequest::default().with_states_filter(vec![text("stable")]));
    probe.ask_all("active", &delete(group));
    probe.ask("unknown member", &join_request(group, "stranger", topic), version);
    probe.ask("other type", &join_request(group, "", topic).with_protocol_type(text("connect")), version);
    probe.ask(
        "no shared protocol",
        &join_request(group, "", topic).with_protocols(vec![protocol("other", topic)]),
        version,
    );

    let (mut second, id) = (probe.connect(), first_id(probe, group, topic, version));
    second.send(
        &join_request(group, &id, topic)
            .with_protocols(vec![protocol("other", topic), protocol("range", topic)]),
        version,
    );
    probe.await_reply(&heartbeat_request(group, leader, 1), |reply| reply.error_code != 0);
    probe.ask_all("preparing", &heartbeat_request(group, leader, 1));
    probe.ask_all("preparing", &sync_request(group, leader, 1, &[]));
    probe.ask_all("preparing", &describe(group));
    probe.ask("leader of two", &join_request(group, leader, topic), version);
    let joined = second.receive::<JoinGroupRequest>(version);
    probe.keep::<JoinGroupRequest>("follower", version, &joined);
    second.send(&sync_request(group, &joined.member_id, 2, &[]), sync);
    probe.ask(
        "left out",
        &sync_request(group, leader, 2, &[(&joined.member_id, assignment(topic, &[1]))]),
        sync,
    );
    probe.keep::<SyncGroupRequest>("follower", sync, &second.receive::<SyncGroupRequest>(sync));
    probe.ask("group is full", &join_request(group, "", topic), version);

    probe.ask("unknown member", &leave_request(group, "stranger", leave), leave);
    probe.ask("valid", &leave_request(group, leader, leave), leave);
    probe.ask_all("after a leave", &heartbeat_request(group, &joined.member_id, 2));
    probe.ask("last member", &leave_request(group, &joined.member_id, leave), leave);
    probe.ask_all("emptied", &describe(group));
    probe.ask_all("emptied", &heartbeat_request(group, leader, 3));
    probe.ask_all("all", &ListGroupsRequest::default());
    probe.ask("emptied", &delete(group), version.min(2));
}

fn static_member(probe: &mut Probe, topic: &Topic, version: i16) {
    let (group, instance) = (&format!("static-{version}"), || Some(text("instance")));
    let join = |id: &str| join_request(group, id, topic).with_group_instance_id(instance());
    let old = &probe.ask("static", &join(""), version).member_id;
    probe.client.call(&sync_request(group, old, 1, &[(old, assignment(topic, &[0]))]), 5);
    let new = &probe.ask("static again", &join(""), version).member_id;
    probe.ask_from(3, "static again", &sync_request(group, new, 1, &[]).with_group_instance_id(instance()));
    probe.ask_from(4, "static", &describe(group));
    probe.ask("fenced", &join(old), version);
    probe.ask_from(3, "fenced", &sync_request(group, old, 1, &[]).with_group_instance_id(instance()));
    probe.ask_from(3, "fenced", &heartbeat_request(group, old, 1).with_group_instance_id(instance()));
    probe.ask_from(
        3,
        "unknown instance",
        &heartbeat_request(group, new, 1).with_group_instance_id(Some(text("other"))),
    );
    let as_old = commit_request(group, topic, &[(0, 1, "")])
        .with_member_id(old.clone())
        .with_generation_id_or_member_epoch(1);
    probe.ask_from(7, "fenced", &as_old.with_group_instance_id(instance()));
    let leave = |id: &str| {
        let member = MemberIdentity::default().with_member_id(text(id)).with_group_instance_id(instance());
        LeaveGroupRequest::default().with_group_id(group_id(group)).with_members(vec![member])
    };
    probe.ask_from(3, "fenced", &leave(old));
    probe.ask("by instance", &leave(""), (version - 2).min(5));
    probe.client.call(&delete(group), 2);
}
