//! Committing, fetching and deleting offsets.

use kafka_protocol::messages::*;

use crate::classic;
use crate::probe::Probe;
use crate::support::*;

pub fn run(probe: &mut Probe) {
    let (topic, unread) = (probe.create("committed", 3, &[]), probe.create("unread", 1, &[]));
    let commit = |group: &str| commit_request(group, &topic, &[(0, 5, "note"), (1, 6, "")]);
    probe.ask_all("unknown group", &commit("nobody").with_generation_id_or_member_epoch(1));
    probe.ask_all("empty group id", &commit(""));
    probe.ask_all("unknown topic", &commit_request("simple", &Topic::missing(), &[(0, 1, "")]));
    probe.ask_all("unknown partition", &commit_request("simple", &topic, &[(0, 1, ""), (9, 1, "")]));
    probe.ask_all("long metadata", &commit_request("simple", &topic, &[(0, 1, &"m".repeat(4097))]));
    let mut with_epoch = commit("simple");
    (
        with_epoch.topics[0].partitions[0].committed_leader_epoch,
        with_epoch.topics[0].partitions[1].committed_metadata,
    ) = (0, None);
    probe.ask_all("from outside", &with_epoch);
    probe.ask_all(
        "member of an empty group",
        &commit("simple").with_member_id(text("m")).with_generation_id_or_member_epoch(1),
    );
    probe.ask_all("only offsets", &classic::describe("simple"));

    for version in versions::<OffsetFetchRequest>() {
        let mut fetch =
            |case, group, wanted| _ = probe.ask(case, &offset_fetch_request(group, wanted, version), version);
        fetch("some", "simple", Some((&topic, &[0, 1, 2, 9][..])));
        fetch("named twice", "simple", Some((&topic, &[0, 0])));
        fetch("unknown group", "nobody", Some((&topic, &[0])));
        fetch("empty group id", "", Some((&topic, &[0])));
        if version >= 2 {
            fetch("all", "simple", None);
            fetch("all of an unknown group", "nobody", None);
        }
        probe.ask(
            "unknown topic",
            &offset_fetch_request("simple", Some((&Topic::missing(), &[0])), version),
            version,
        );
    }

    let member = probe.client.call(&join_request("active", "", &topic), 3).member_id;
    let as_member = |generation| {
        commit("active").with_member_id(member.clone()).with_generation_id_or_member_epoch(generation)
    };
    probe.ask_all("completing", &as_member(1));
    probe.client.call(&sync_request("active", &member, 1, &[]), 5);
    probe.ask_all("member", &as_member(1));
    probe.ask_all("stale generation", &as_member(0));
    probe.ask_all("stranger", &as_member(1).with_member_id(text("stranger")));
    probe.ask_all("outside an active group", &commit("active"));

    probe.ask_all("subscribed", &offset_delete_request("active", &topic, &[0]));
    probe.ask_all("not subscribed", &offset_delete_request("active", &unread, &[0, 9]));
    probe.ask_all("unknown group", &offset_delete_request("nobody", &topic, &[0]));
    probe.ask_all("empty group id", &offset_delete_request("", &topic, &[0]));
    probe.ask_all("unknown topic", &offset_delete_request("simple", &Topic::missing(), &[0]));
    probe.ask_all("valid", &offset_delete_request("simple", &topic, &[0, 2]));
    probe.ask("after deletion", &offset_fetch_request("simple", None, 9), 9);
    probe.ask("only offsets", &classic::delete("simple"), 2);
}
