//! Membership over the wire: what needs real connections, timers or restarts. The state machines have
//! a simulation of their own, and each reply is compared with Kafka's in `tests/differential`.

use kafka_protocol::messages::*;

use crate::support::*;

/// Joins and syncs as the only member, in generation 1.
fn lone_member(client: &mut Client, request: &JoinGroupRequest, topic: &Topic) -> String {
    let member =
        client.call(request, if request.group_instance_id.is_some() { 9 } else { 3 }).member_id.to_string();
    let reply = client
        .call(&sync_request(&request.group_id, &member, 1, &[(&member, assignment(topic, &[0, 1]))]), 5);
    assert_eq!(reply.error_code, 0);
    member
}

fn heartbeat(client: &mut Client, member: &str, generation: i32) -> i16 {
    client.call(&heartbeat_request("g", member, generation), 4).error_code
}

#[test]
fn a_rebalance_waits_for_every_member_and_hands_out_the_leaders_assignments() {
    let (broker, mut first, topic) = start_for_groups(&[]);
    let leader = lone_member(&mut first, &join_request("g", "", &topic), &topic);
    let mut second = broker.client();
    let promised = second.call(&join_request("g", "", &topic), 9);
    assert_eq!(promised.error_code, 79);
    let follower = promised.member_id.as_str();
    second.send(&join_request("g", follower, &topic), 9);
    wait_until("the leader hears of it", || heartbeat(&mut first, &leader, 1) == code::REBALANCE_IN_PROGRESS);
    let as_leader = |generation| {
        commit_request("g", &topic, &[(0, 1, "")])
            .with_member_id(text(&leader))
            .with_generation_id_or_member_epoch(generation)
    };
    assert_eq!(commit(&mut first, &as_leader(1)), [0]);

    assert_eq!(first.call(&join_request("g", &leader, &topic), 9).members.len(), 2);
    let joined = second.receive::<JoinGroupRequest>(9);
    assert_eq!((joined.generation_id, joined.leader.as_str(), joined.members.len()), (2, &*leader, 0));
    second.send(&sync_request("g", follower, 2, &[]), 5);
    second.expect_silence();
    first.call(&sync_request("g", &leader, 2, &[(follower, assignment(&topic, &[3]))]), 5);
    assert_eq!(second.receive::<SyncGroupRequest>(5).assignment, assignment(&topic, &[3]));

    assert_eq!(commit(&mut first, &as_leader(1)), [22]);
    assert_eq!(commit(&mut first, &commit_request("g", &topic, &[(0, 1, "")])), [code::UNKNOWN_MEMBER_ID]);
    let delete = DeleteGroupsRequest::default().with_groups_names(vec![group_id("g")]);
    assert_eq!(first.call(&delete, 2).results[0].error_code, 68);
    for member in [&leader, follower] {
        assert_eq!(first.call(&leave_request("g", member, 2), 2).error_code, 0);
    }
    assert_eq!(first.call(&delete, 2).results[0].error_code, 0);
}

#[test]
fn members_that_come_within_the_initial_delay_share_the_first_generation() {
    let (broker, mut client, topic) = start_for_groups(&["group.initial.rebalance.delay.ms=600000"]);
    let mut members = [broker.client(), broker.client()];
    members.iter_mut().for_each(|member| member.send(&join_request("g", "", &topic), 3));
    let describe = DescribeGroupsRequest::default().with_groups(vec![group_id("g")]);
    wait_until("both are in", || client.call(&describe, 5).groups[0].members.len() == 2);
    assert_eq!(listed(&mut client), ["g classic PreparingRebalance"]);
    members[0].expect_silence();

    drop(members);
    wait_until("their connections are gone", || broker.metric("spool_connections") == 1);
    let broker = broker.stop().set("group.initial.rebalance.delay.ms=100").start();
    assert_eq!(broker.client().call(&join_request("g", "", &topic), 3).generation_id, 1);
}

#[test]
fn a_silent_member_and_one_that_does_not_rejoin_are_removed() {
    let (broker, mut client, topic) = start_for_groups(&[]);
    let member = client.call(&join_request("g", "", &topic).with_session_timeout_ms(50), 3).member_id;
    wait_until("the session ends", || listed(&mut client) == ["g classic Empty"]);
    assert_eq!(heartbeat(&mut client, &member, 1), code::UNKNOWN_MEMBER_ID);

    let hasty = join_request("h", "", &topic).with_rebalance_timeout_ms(100);
    let first = client.call(&hasty, 3).member_id;
    let second = broker.client().call(&hasty, 3);
    assert!(second.members.len() == 1 && second.leader != first);
}

#[test]
fn a_static_member_comes_back_without_a_rebalance_and_fences_its_old_self() {
    let (_broker, mut client, topic) = start_for_groups(&[]);
    let request = join_request("g", "", &topic).with_group_instance_id(Some(text("i")));
    let old = lone_member(&mut client, &request, &topic);
    let back = client.call(&request, 9);
    assert!(back.generation_id == 1 && back.skip_assignment);
    assert_eq!(
        client.call(&sync_request("g", &back.member_id, 1, &[]), 5).assignment,
        assignment(&topic, &[0, 1])
    );
    let zombie = heartbeat_request("g", &old, 1).with_group_instance_id(Some(text("i")));
    assert_eq!(client.call(&zombie, 4).error_code, 82);
}

#[test]
fn a_static_member_that_came_back_during_a_rebalance_is_not_fenced_by_a_restart() {
    let (broker, mut client, topic) = start_for_groups(&[]);
    let request = join_request("g", "", &topic).with_group_instance_id(Some(text("i")));
    lone_member(&mut client, &request, &topic);
    // Another protocol makes its return a rebalance.
    let back = client.call(&request.with_protocols(vec![protocol("other", &topic)]), 9);
    let request = heartbeat_request("g", &back.member_id, 2).with_group_instance_id(Some(text("i")));
    assert_eq!(broker.kill().start().client().call(&request, 4).error_code, code::REBALANCE_IN_PROGRESS);
}

#[test]
fn joins_within_the_interval_share_one_assignment_and_patterns_are_limited() {
    let (_broker, mut client, topic) = start_for_groups(&["group.consumer.assignment.interval.ms=600000"]);
    let mut join = |n| {
        client.call(
            &consumer_join("g", &format!("m{n}"), &topic)
                .with_subscribed_topic_regex(Some(text(&format!("p{n}")))),
            1,
        )
    };
    let epoch = join(0).member_epoch;
    assert!((1..16).all(|n| join(n).member_epoch == epoch));
    assert_eq!(join(16).error_code, 81);
    assert_eq!(listed(&mut client), ["g consumer Assigning"]);
}

#[test]
fn many_large_records_and_readers_at_once_are_all_answered() {
    let (broker, mut client, topic) = start_for_groups(&["offset.metadata.max.bytes=30000", "spool.cores=1"]);
    let metadata = "m".repeat(30_000);
    let large = commit_request("g", &topic, &[(0, 1, metadata.as_str()); 20]);
    commit(&mut client, &large);
    let mut crowd: Vec<_> = (0..16).map(|_| broker.client()).collect();
    for client in &mut crowd {
        client.send(&large, 9);
        client.send(&offset_fetch_request("g", None, 9), 9);
    }
    for client in &mut crowd {
        assert_eq!(client.receive::<OffsetCommitRequest>(9).topics[0].partitions[0].error_code, 0);
        assert_eq!(
            client.receive::<OffsetFetchRequest>(9).groups[0].topics[0].partitions[0].committed_offset,
            1
        );
    }
}

#[test]
fn a_restart_forces_no_rebalance_in_either_protocol() {
    let (broker, mut client, topic) = start_for_groups(&[]);
    let member = lone_member(&mut client, &join_request("g", "", &topic), &topic);
    let epoch = client.call(&consumer_join("modern", "m", &topic), 1).member_epoch;
    let broker = broker.kill().set("spool.cores=3").start();
    let mut client = broker.client();
    assert_eq!(heartbeat(&mut client, &member, 1), 0);
    let reply = client.call(&consumer_heartbeat("modern", "m", epoch), 1);
    assert_eq!((reply.error_code, reply.member_epoch, assigned(&reply)), (0, epoch, None));
    assert_eq!(listed(&mut client), ["g classic Stable", "modern consumer Stable"]);
}

#[test]
fn a_partition_moves_only_once_its_owner_has_let_go() {
    let (_broker, mut client, topic) = start_for_groups(&[]);
    let first = client.call(&consumer_join("g", "a", &topic), 1);
    assert_eq!(assigned(&first).unwrap(), [0, 1, 2, 3]);
    let second = client.call(&consumer_join("g", "b", &topic), 1);
    let kept = assigned(&client.call(&consumer_heartbeat("g", "a", first.member_epoch), 1)).unwrap();
    assert_eq!((kept.len(), assigned(&second).unwrap().len()), (2, 0));
    assert_eq!(assigned(&client.call(&consumer_heartbeat("g", "b", second.member_epoch), 1)), None);
    client.call(&consumer_ack("g", "a", first.member_epoch, &topic, &kept), 1);
    let taken = assigned(&client.call(&consumer_heartbeat("g", "b", second.member_epoch), 1)).unwrap();
    assert!(taken.len() == 2 && taken.iter().all(|partition| !kept.contains(partition)));

    // An epoch that has just passed is still good for what the member has kept.
    for (partition, code) in [(kept[0], 0), (taken[0], 113)] {
        let request = commit_request("g", &topic, &[(partition, 1, "")]).with_member_id(text("a"));
        assert_eq!(
            commit(&mut client, &request.with_generation_id_or_member_epoch(first.member_epoch)),
            [code]
        );
    }
}

#[test]
fn a_member_that_does_not_let_go_or_falls_silent_loses_its_partitions() {
    let (broker, mut client, topic) = start_for_groups(&[]);
    let first = client.call(&consumer_join("g", "a", &topic).with_rebalance_timeout_ms(50), 1);
    client.call(&consumer_join("g", "b", &topic), 1);
    wait_until("it is removed", || {
        client.call(&consumer_heartbeat("g", "a", first.member_epoch), 1).error_code
            == code::UNKNOWN_MEMBER_ID
    });

    let setup = broker
        .stop()
        .set("group.consumer.session.timeout.ms=50")
        .set("group.consumer.heartbeat.interval.ms=10");
    let broker = setup.start();
    wait_until("the other's session ends", || listed(&mut broker.client()) == ["g consumer Empty"]);
}

#[test]
fn a_pattern_follows_topics_as_they_come_and_go() {
    let (_broker, mut client, topic) = start_for_groups(&[]);
    let request = consumer_join("g", "a", &topic)
        .with_subscribed_topic_names(None)
        .with_subscribed_topic_regex(Some(text("log-.*")));
    let mut reply = client.call(&request, 1);
    assert_eq!(assigned(&reply).unwrap(), [0; 0]);
    let matching = client.create("log-1", 2, &[]);
    client.create("a-log-1", 1, &[]);
    reply = client.call(&consumer_heartbeat("g", "a", reply.member_epoch), 1);
    assert_eq!(assigned(&reply).unwrap(), [0, 1]);
    client.delete(&matching);
    assert_eq!(assigned(&client.call(&consumer_heartbeat("g", "a", reply.member_epoch), 1)).unwrap(), [0; 0]);
    assert_eq!(client.call(&request.with_subscribed_topic_regex(Some(text("("))), 1).error_code, 128);
}

#[test]
fn a_group_moves_between_the_protocols_as_far_as_the_policy_allows() {
    let classic = "g classic";
    for (policy, code, after) in
        [("bidirectional", 0, classic), ("upgrade", 0, "g consumer"), ("disabled", 69, classic)]
    {
        let (_broker, mut client, topic) =
            start_for_groups(&[&format!("group.consumer.migration.policy={policy}")]);
        lone_member(&mut client, &join_request("g", "", &topic), &topic);
        assert_eq!(client.call(&consumer_join("g", "m", &topic), 1).error_code, code);
        assert_eq!(listed(&mut client)[0].starts_with(classic), code != 0);
        client.call(&consumer_heartbeat("g", "m", -1), 1);
        assert!(listed(&mut client)[0].starts_with(after), "{policy}");
    }
}

#[test]
fn the_settings_bound_members_and_their_sessions() {
    let (_broker, mut client, topic) = start_for_groups(&[
        "group.max.size=1",
        "group.consumer.max.size=1",
        "group.max.session.timeout.ms=600000",
        "group.consumer.assignors=range",
    ]);
    assert_eq!(
        client.call(&join_request("g", "", &topic).with_session_timeout_ms(600_001), 3).error_code,
        26
    );
    assert_eq!([(); 2].map(|()| client.call(&join_request("g", "", &topic), 3).error_code), [0, 81]);
    assert_eq!(
        ["a", "b"].map(|member| client.call(&consumer_join("h", member, &topic), 1).error_code),
        [0, 81]
    );
    assert_eq!(
        client
            .call(&consumer_join("i", "a", &topic).with_server_assignor(Some(text("uniform"))), 1)
            .error_code,
        112
    );
    let mut huge = join_request("j", "", &topic);
    huge.protocols[0].metadata = vec![0; 17 << 20].into();
    assert_eq!(client.call(&huge, 3).error_code, 81);
}

#[test]
fn an_assignment_is_repeated_until_its_member_reports_it() {
    let (_broker, mut client, topic) = start_for_groups(&[]);
    let joined = client.call(&consumer_join("g", "m", &topic), 1);
    let (epoch, partitions) = (joined.member_epoch, assigned(&joined).unwrap());
    assert_eq!(assigned(&client.call(&consumer_heartbeat("g", "m", epoch), 1)), Some(partitions.clone()));
    for request in [consumer_ack("g", "m", epoch, &topic, &partitions), consumer_heartbeat("g", "m", epoch)] {
        assert_eq!(assigned(&client.call(&request, 1)), None);
    }
}
