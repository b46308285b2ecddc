//! Committed offsets: where they are kept, what they survive, and when they go.

use kafka_protocol::messages::*;

use crate::support::*;

#[test]
fn offsets_survive_a_kill_and_any_number_of_shards() {
    let (mut broker, mut client, topic) = start_for_groups(&[]);
    for group in 0..20 {
        for round in 0..3 {
            let request =
                commit_request(&format!("g{group}"), &topic, &[(0, group + round, "é"), (3, 7, "")]);
            assert_eq!(commit(&mut client, &request), [0, 0]);
        }
    }
    for cores in ["1", "8"] {
        broker = broker.kill().set(&format!("spool.cores={cores}")).start();
        let mut client = broker.client();
        for group in 0..20 {
            assert_eq!(
                committed(&mut client, &format!("g{group}")),
                [(0, group + 2, "é".into()), (3, 7, "".into())]
            );
        }
        assert_eq!(listed(&mut client).len(), 20);
    }
}

#[test]
fn a_log_of_many_segments_loads_whole() {
    let (broker, mut client, topic) =
        start_for_groups(&["offsets.topic.segment.bytes=5000000", "offset.metadata.max.bytes=30000"]);
    let metadata = "m".repeat(30_000);
    for group in 0..400 {
        // These all hash onto one partition.
        let request = commit_request(&"d".repeat(group + 1), &topic, &[(0, group as i64, &metadata)]);
        assert_eq!(commit(&mut client, &request), [0]);
    }
    let broker = broker.stop().start();
    assert_eq!(listed(&mut broker.client()).len(), 400);
    assert!(files(&broker.setup.data().join("__consumer_offsets-0"), "log").len() > 1);
}

#[test]
fn groups_load_from_a_compacted_log() {
    let (broker, mut client, topic) = start_for_groups(&[
        "offsets.topic.segment.bytes=1024",
        "log.cleaner.backoff.ms=10",
        "log.cleaner.delete.retention.ms=0",
    ]);
    let epoch = client.call(&consumer_join("hello", "stays", &topic), 1).member_epoch;
    // These names hash onto the same partition.
    for round in 0..100 {
        commit(&mut client, &commit_request("b", &topic, &[(0, round, "")]));
        commit(&mut client, &commit_request("f", &topic, &[(0, round, "")]));
        client.call(&DeleteGroupsRequest::default().with_groups_names(vec![group_id("f")]), 2);
    }
    wait_until("the log is compacted", || broker.metric("spool_cleaner_removed_records_total") > 150);
    let broker = broker.kill().start();
    let mut client = broker.client();
    assert_eq!(listed(&mut client), ["b classic Empty", "hello consumer Stable"]);
    assert_eq!(committed(&mut client, "b"), [(0, 99, "".into())]);
    assert_eq!(client.call(&consumer_heartbeat("hello", "stays", epoch), 1).error_code, 0);
}

#[test]
fn a_commit_is_one_record_in_kafkas_format_and_place() {
    let (_broker, mut client, topic) = start_for_groups(&[]);
    assert_eq!(commit(&mut client, &commit_request("hello", &topic, &[(1, 42, "m")])), [0]);
    let described = client.call(&metadata_request(&["__consumer_offsets"], false), METADATA).topics.remove(0);
    assert!(described.is_internal && described.partitions.len() == 4);
    let offsets = Topic { name: "__consumer_offsets".into(), id: described.topic_id };
    // Java's hash of the name is 99162322.
    let log = client.read_bytes(&offsets, 2);
    assert!(log.windows(16).any(|bytes| bytes == b"\0\x01\0\x05hello\0\x01t\0\0\0\x01"));
    let value = values(&log).remove(0);
    assert_eq!(value[..16], *b"\0\x04\0\0\0\0\0\0\0\x2a\xff\xff\xff\xff\x02m");
    assert_eq!(value[24..], [&[1, 0, 16], &topic.id.as_bytes()[..]].concat());
    assert_eq!(client.try_produce(&offsets, 2, &Batch::of(["x"]).encode()).error_code, code::INVALID_TOPIC);
}

#[test]
fn a_bad_partition_fails_alone() {
    let (_broker, mut client, topic) = start_for_groups(&["offset.metadata.max.bytes=3"]);
    let request = commit_request("g", &topic, &[(0, 1, "abc"), (1, 1, "abcd"), (4, 1, ""), (-1, 1, "")]);
    assert_eq!(commit(&mut client, &request), [0, 12, 3, 3]);
    assert_eq!(committed(&mut client, "g"), [(0, 1, "abc".into())]);
    assert_eq!(commit(&mut client, &commit_request("other", &Topic::missing(), &[(0, 1, "")])), [3]);
    assert_eq!(listed(&mut client), ["g classic Empty"]);
}

#[test]
fn a_topic_made_again_has_no_offsets() {
    let (broker, mut client, topic) = start_for_groups(&[]);
    assert_eq!(commit(&mut client, &commit_request("g", &topic, &[(0, 9, "")])), [0]);
    client.delete(&topic);
    client.create("t", 4, &[]);
    assert_eq!(committed(&mut client, "g"), []);
    let broker = broker.kill().start();
    assert_eq!(committed(&mut broker.client(), "g"), []);
    assert_eq!(listed(&mut broker.client()), [""; 0]);
}

#[test]
fn offsets_expire_unless_their_topic_is_being_read() {
    let (broker, mut client, topic) = start_for_groups(&["offsets.retention.check.interval.ms=20"]);
    let unread = client.create("unread", 1, &[]);
    let member = client.call(&join_request("active", "", &topic), 3).member_id;
    client.call(&sync_request("active", &member, 1, &[]), 3);
    // Version 4 can ask for a retention that is shorter than the setting's one minute.
    for (group, topic, generation) in [("active", &topic, 1), ("active", &unread, 1), ("empty", &topic, -1)] {
        let request = commit_request(group, topic, &[(0, 5, &topic.name)]).with_retention_time_ms(1);
        let request = request.with_member_id(member.clone()).with_generation_id_or_member_epoch(generation);
        assert_eq!(client.call(&request, 4).topics[0].partitions[0].error_code, 0);
    }
    commit(&mut client, &commit_request("recent", &topic, &[(0, 5, "")]));
    wait_until("the offsets expire", || {
        listed(&mut client).len() == 2 && committed(&mut client, "active").len() == 1
    });
    let broker = broker.kill().start();
    assert_eq!(listed(&mut broker.client()), ["active classic Stable", "recent classic Empty"]);
    assert_eq!(committed(&mut broker.client(), "active"), [(0, 5, "t".into())]);
}

#[test]
fn no_offset_expires_during_a_rebalance() {
    let (broker, mut client, topic) = start_for_groups(&[
        "offsets.retention.check.interval.ms=20",
        "group.initial.rebalance.delay.ms=600000",
    ]);
    let unread = client.create("unread", 1, &[]);
    let mut joiner = broker.client();
    joiner.send(&join_request("g", "", &topic), 3);
    let describe = DescribeGroupsRequest::default().with_groups(vec![group_id("g")]);
    wait_until("it is in", || client.call(&describe, 5).groups[0].members.len() == 1);
    let member = client.call(&describe, 5).groups[0].members[0].member_id.clone();
    let request = commit_request("g", &unread, &[(0, 5, "")]).with_retention_time_ms(1);
    let own = request.clone().with_member_id(member).with_generation_id_or_member_epoch(0);
    for request in [own, request.with_group_id(group_id("witness"))] {
        assert_eq!(client.call(&request, 4).topics[0].partitions[0].error_code, 0);
    }
    wait_until("a sweep has passed", || listed(&mut client).len() == 1);
    assert_eq!(committed(&mut client, "g").len(), 1);
}

#[test]
fn deleted_groups_and_offsets_stay_deleted() {
    let (broker, mut client, topic) = start_for_groups(&[]);
    for group in ["kept", "gone"] {
        commit(&mut client, &commit_request(group, &topic, &[(0, 1, ""), (1, 2, "")]));
    }
    assert_eq!(client.call(&offset_delete_request("kept", &topic, &[0]), 0).error_code, 0);
    let request = DeleteGroupsRequest::default().with_groups_names(vec![group_id("gone"), group_id("never")]);
    assert_eq!(
        client.call(&request, 2).results.iter().map(|result| result.error_code).collect::<Vec<_>>(),
        [0, 69]
    );
    let broker = broker.kill().start();
    assert_eq!(listed(&mut broker.client()), ["kept classic Empty"]);
    assert_eq!(committed(&mut broker.client(), "kept"), [(1, 2, "".into())]);
}

#[test]
fn a_commit_that_cannot_be_written_is_refused_and_forgotten() {
    let (broker, mut client, topic) = start_for_groups(&[]);
    let large = "m".repeat(4000);
    commit(&mut client, &commit_request("g", &topic, &[(0, 1, &large), (1, 1, &large)]));
    broker.limit_files(Some(10_000));
    assert_eq!(commit(&mut client, &commit_request("g", &topic, &[(0, 2, &large)])), [code::NOT_COORDINATOR]);
    assert_eq!(committed(&mut client, "g")[0].1, 1);
    broker.limit_files(None);
    assert_eq!(commit(&mut client, &commit_request("g", &topic, &[(0, 3, "")])), [0]);
    assert_eq!(committed(&mut broker.kill().start().client(), "g")[0].1, 3);
}

#[test]
fn at_the_memory_limit_nothing_is_added_and_commits_go_on() {
    let (broker, mut client, topic) = start_for_groups(&["spool.group.memory.bytes=65536", "spool.cores=1"]);
    let member = client.call(&join_request("old", "", &topic), 3).member_id;
    let mut commit_to =
        |group: usize| commit(&mut client, &commit_request(&format!("g{group}"), &topic, &[(0, 1, "")]))[0];
    let refused = (0..1000).find(|group| commit_to(*group) != 0).unwrap();
    assert_eq!((commit_to(refused), commit_to(0)), (28, 0));
    assert!(refused > 10 && broker.metric("spool_group_memory_bytes") < 70_000);
    assert_eq!(client.call(&join_request("new", "", &topic), 3).error_code, 81);
    assert_eq!(client.call(&consumer_join("new", "m", &topic), 1).error_code, 81);
    broker.expect_log(&["spool.group.memory.bytes"]);
    let grown = join_request("old", &member, &topic)
        .with_protocols(vec![protocol("range", &topic), protocol("more", &topic)]);
    assert_eq!(client.call(&grown, 3).error_code, 0);

    client.call(
        &DeleteGroupsRequest::default().with_groups_names(vec![
            group_id("g0"),
            group_id("g1"),
            group_id("g2"),
        ]),
        2,
    );
    assert_eq!(client.call(&join_request("new", "", &topic), 3).error_code, 0);
}

#[test]
fn a_deleted_offsets_topic_is_made_again_on_demand() {
    let (_broker, mut client, topic) = start_for_groups(&[]);
    commit(&mut client, &commit_request("g", &topic, &[(0, 1, "")]));
    let request =
        DeleteTopicsRequest::default().with_topic_names(vec![TopicName(text("__consumer_offsets"))]);
    assert_eq!(client.call(&request, 5).responses[0].error_code, 0);
    assert_eq!(commit(&mut client, &commit_request("g", &topic, &[(0, 2, "")])), [code::NOT_COORDINATOR]);
    assert_eq!(client.call(&find_coordinator_request("g", 3), 3).error_code, 0);
    assert_eq!(committed(&mut client, "g"), []);
}
