//! `spool cluster accept-loss`, and what `spool cluster status` says before it.

use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::{ElectLeadersRequest, TopicName};
use serde_json::{Value, json};

use crate::nodes::{Nodes, each};
use crate::processes::{
    Backup, METADATA, Topic, Transactor, code, files, flip_byte, log_bytes, metadata_request,
    remove_journals, split_batches, text,
};
use crate::support::{assert_says, numbers, wait_until};

const COMMITTED: &str = "--isolation-level read_committed";

/// Node 1 votes alone. The coordinators' topics have one replica, on the broker `coordinator`.
fn two_nodes(coordinator: i32) -> Nodes {
    let mut nodes = Nodes::found(
        1,
        "offsets.topic.num.partitions=1 transaction.state.log.num.partitions=1 offsets.topic.replication.factor=1 \
         transaction.state.log.replication.factor=1 transaction.state.log.min.isr=1",
    );
    for kind in [0, 1] {
        crate::processes::coordinator(nodes.cluster.node(1).address(), kind, "any");
    }
    nodes.start(&[2]);
    for name in ["__consumer_offsets", "__transaction_state"] {
        let id = nodes.cluster.client(1).call(&metadata_request(&[name], false), METADATA).topics[0].topic_id;
        let topic = Topic { name: name.to_owned(), id };
        assert_eq!(nodes.cluster.client(1).reassign(&topic, 0, Some(&[coordinator])), 0);
        nodes.cluster.await_partition(&topic, 0, "it has moved", |it| it.replicas == [coordinator]);
    }
    nodes
}

fn wipe(nodes: &mut Nodes, id: i32) {
    nodes.kill(id);
    nodes.cluster.wipe(id);
    nodes.start(&[id]);
}

#[track_caller]
fn await_causes(nodes: &Nodes, causes: Value) {
    wait_until("the causes are known", || {
        let offline = nodes.status()["offline"].take();
        each(&offline, "cause") == causes
            && offline.as_array().unwrap().iter().all(|one| one["logs"] != json!([]))
    });
}

#[test]
fn a_wiped_sole_replica_stays_offline_until_its_loss_is_accepted_and_its_group_skips_nothing() {
    let mut nodes = two_nodes(1);
    let kept = nodes.cluster.create("kept", &[&[1]], &[]);
    nodes.cluster.create("lone", &[&[2]], &[]);
    nodes.produce("lone", numbers(0..10));
    assert_eq!(nodes.read("lone --group readers").text(), numbers(0..10));
    let mut transactor = Transactor::start(nodes.cluster.node(1), "tx", false);
    transactor.write(&kept, 0, "live");

    nodes.kill(2);
    nodes
        .run("cluster accept-loss --topic lone")
        .fails(1, "lone-0 stays offline: none of its replicas is running");
    nodes.cluster.wipe(2);
    nodes.start(&[2]);
    await_causes(&nodes, json!(["lost"]));
    let status = nodes.run("cluster status").text();
    assert_says(&status, "lone-0 is offline: no replica is left that is known to have all committed records");
    assert_says(&status, "`spool cluster accept-loss`");

    let listed = nodes.run("cluster accept-loss --dry-run").text();
    assert_says(&listed, "lone-0: goes on from the log of broker 2. Every record from offset 0 on is lost");
    assert_says(&listed, "lone-0: group readers goes back from offset 10 to 0.");
    assert_eq!(nodes.run("cluster accept-loss --topic kept --json").json()["changed"], false);
    nodes.run("cluster accept-loss --keep 1").fails(1, "broker 1 has no running replica of it");
    await_causes(&nodes, json!(["lost"]));

    let accepted = nodes.run("cluster accept-loss --json").json();
    assert_eq!(accepted["accepted"], json!([{"topic": "lone", "partition": 0}]));
    assert_eq!(accepted["aborted"], json!([]));
    nodes.produce("lone", numbers(100..115));
    assert_eq!(nodes.read("lone --group readers").text(), numbers(100..115));
    assert_eq!(nodes.read("lone --group readers").text(), "");
    transactor.end(true);
    wait_until("it is committed", || nodes.read(&format!("kept {COMMITTED}")).text() == "live\n");
    assert_eq!(nodes.run("cluster accept-loss").text(), "Nothing was given up.\n");
}

#[test]
fn a_disk_from_before_an_accepted_loss_says_what_comes_back_and_its_group_goes_back() {
    let mut nodes = two_nodes(1);
    nodes.cluster.create("lone", &[&[2]], &[]);
    nodes.produce("lone", numbers(0..15));
    nodes.kill(2);
    let (data, aside) = (nodes.cluster.setup(2).data(), tempfile::tempdir().unwrap());
    let old = aside.path().join("old");
    std::fs::rename(&data, &old).unwrap();
    nodes.start(&[2]);
    await_causes(&nodes, json!(["lost"]));
    nodes.run("cluster accept-loss").text();
    nodes.produce("lone", numbers(100..110));
    assert_eq!(nodes.read("lone --group readers").text(), numbers(100..110));

    nodes.kill(2);
    std::fs::remove_dir_all(&data).unwrap();
    std::fs::rename(&old, &data).unwrap();
    nodes.start(&[2]);
    await_causes(&nodes, json!(["lost"]));
    let said = nodes.run("cluster accept-loss").text();
    assert_says(
        &said,
        "Every record from offset 0 on is lost: that log is from before an earlier loss, and its records 0-14",
    );
    assert_says(&said, "group readers goes back from offset 10 to 0.");
    assert_eq!(nodes.read("lone --group readers").text(), numbers(0..15));
}

#[test]
fn the_loss_of_the_coordinators_is_explained_and_their_orphans_are_aborted() {
    let mut nodes = two_nodes(2);
    let kept = nodes.cluster.create("kept", &[&[1]], &[]);
    nodes.cluster.create("lone", &[&[2]], &[]);
    for (name, bumps) in [("old", false), ("new", true)] {
        Transactor::start(nodes.cluster.node(1), name, bumps).write(&kept, 0, "orphan");
    }
    nodes.produce("kept", "after\n");
    wipe(&mut nodes, 2);
    await_causes(&nodes, json!(["lost", "lost", "lost"]));

    // A coordinator that is away may know them.
    let partial = nodes.run("cluster accept-loss --topic lone");
    partial.fails(1, "1 of the partitions of __transaction_state are offline");
    await_causes(&nodes, json!(["lost", "lost"]));
    assert_eq!(nodes.cluster.client(1).stable_offset(&kept, 0), 0);

    let listed = nodes.run("cluster accept-loss --dry-run").text();
    assert_says(&listed, "With latest, the default, it SKIPS every record that it has not read yet");
    assert_says(&listed, "__transaction_state loses records");
    assert_says(&listed, "open from offset 1, is aborted");

    // As if the command had been interrupted after its first step.
    assert_eq!(accept(&nodes, Some("__transaction_state"), Some(&[255, 255, 255, 255, 0])), 0);
    let finished = nodes.run("cluster accept-loss").text();
    assert_says(&finished, "Accepted the loss in 1 partition, and aborted 2 orphaned transactions.");
    assert_eq!(nodes.read(&format!("kept {COMMITTED} --group readers")).text(), "after\n");
    let mut transactor = Transactor::start(nodes.cluster.node(1), "old", false);
    transactor.write(&kept, 0, "anew");
    transactor.end(true);
    wait_until("it is committed", || nodes.read(&format!("kept {COMMITTED}")).text() == "after\nanew\n");
}

/// The request of the command, for partition 0. Returns the first error.
fn accept(nodes: &Nodes, topic: Option<&str>, field: Option<&[u8]>) -> i16 {
    let named = |name| TopicPartitions::default().with_topic(TopicName(text(name))).with_partitions(vec![0]);
    let mut request = ElectLeadersRequest::default()
        .with_election_type(100)
        .with_topic_partitions(topic.map(|name| vec![named(name)]));
    request.unknown_tagged_fields.extend(field.map(|bytes| (10_000, bytes.to_vec().into())));
    let reply = nodes.cluster.client(1).call(&request, 2);
    reply.replica_election_results.first().map_or(reply.error_code, |one| one.partition_result[0].error_code)
}

#[test]
fn records_that_a_stopped_broker_has_are_given_up_only_by_name() {
    let mut nodes = two_nodes(1);
    nodes.start(&[3]);
    let topic = nodes.cluster.create("t", &[&[2, 3]], &[]);
    nodes.produce("t", numbers(0..3));
    nodes.kill(3);
    nodes.cluster.await_isr(&topic, 0, &[2]);
    nodes.produce("t", numbers(3..6));
    nodes.kill(2);
    nodes.start(&[3]);
    await_causes(&nodes, json!(["waiting"]));
    assert_eq!(nodes.status()["offline"][0]["awaited"], json!([2]));

    let any = [255, 255, 255, 255, 0];
    for (topic, field) in [
        (None, Some(&any[..])),
        (Some("t"), None),
        (Some("t"), Some(&any[..4])),
        (Some("t"), Some(&[255, 255, 255, 254, 0])),
        (Some("t"), Some(&[255, 255, 255, 255, 2])),
    ] {
        assert_eq!(accept(&nodes, topic, field), code::INVALID_REQUEST);
    }
    nodes.run("cluster accept-loss").fails(1, "t-0 stays offline: the brokers 2 may have records");
    let accepted = nodes.run("cluster accept-loss --all-topics --keep 3").text();
    assert_says(&accepted, "t-0: goes on from the log of broker 3. Every record from offset 3 on is lost");
    nodes.produce("t", "new\n");
    assert_eq!(nodes.read("t").text(), numbers(0..3) + "new\n");
}

#[test]
fn of_logs_that_have_diverged_the_named_one_is_kept() {
    let mut nodes = Nodes::found(1, "replica.fetch.wait.max.ms=20");
    nodes.start(&[2, 3]);
    let topic = nodes.cluster.create("t", &[&[2, 3]], &[]);
    nodes.produce("t", numbers(0..3));
    // Broker 2 goes back to a snapshot of its disk, and takes other records while broker 3 is away.
    let setup = nodes.cluster.setup(2).clone();
    let backups = [setup.data().join("spool.lineage"), setup.folder(&topic, 0)].map(|path| Backup::of(&path));
    nodes.produce("t", numbers(3..10));
    wait_until("the follower knows them to be committed", || {
        nodes.cluster.client(3).fetch(&topic, 0, 0).high_watermark == 10
    });
    nodes.cluster.stop(3);
    nodes.kill(2);
    backups.iter().for_each(Backup::roll_back);
    remove_journals(&setup.data());
    nodes.start(&[2]);
    nodes.produce("t", numbers(100..102));
    nodes.start(&[3]);
    await_causes(&nodes, json!(["diverged"]));
    assert_says(&nodes.run("cluster status").text(), "broker 3 ends at offset 10 in epoch 0");

    nodes.run("cluster accept-loss --all-topics").fails(1, "--topic t:0 --keep BROKER");
    let accepted = nodes.run("cluster accept-loss --topic t:0 --keep 3").text();
    assert_says(&accepted, "The brokers 2 drop the records in which they differ");
    assert_eq!(nodes.cluster.await_isr(&topic, 0, &[2, 3]), 3);
    assert_eq!(nodes.read("t").text(), numbers(0..10));
}

#[test]
fn damage_in_a_sole_copy_is_shown_and_given_up() {
    let mut nodes = Nodes::found(1, "");
    let topic = nodes.cluster.create("t", &[&[1]], &[]);
    (0..3).for_each(|number| nodes.produce("t", numbers(2 * number..2 * number + 2)));
    nodes.cluster.stop(1);
    let folder = nodes.cluster.setup(1).folder(&topic, 0);
    let bytes = log_bytes(&folder);
    let batches = split_batches(&bytes);
    let (first, last) = (batches[1].base_offset(), batches[1].last_offset());
    flip_byte(&files(&folder, "log")[0], batches[2].position - 2);
    nodes.start(&[1]);
    assert_eq!(nodes.cluster.client(1).fetch(&topic, 0, first).error_code, code::STORAGE_ERROR);
    wait_until("the damage is known", || {
        each(&nodes.status()["damaged"], "offsets") == json!([[{"start": first, "end": last + 1}]])
    });
    let expected = format!("t-0 is damaged on broker 1, at offsets {first}-{last}: no replica has them all");
    assert_says(&nodes.run("cluster status").text(), &expected);

    let accepted = nodes.run("cluster accept-loss").text();
    assert_says(&accepted, &format!("t-0: the damaged records at offsets {first}-{last} are lost"));
    wait_until("the damage is gone", || nodes.status()["damaged"] == json!([]));
    assert_eq!(nodes.read("t").text(), numbers(0..first as usize) + &numbers(last as usize + 1..6));
}

#[test]
fn a_sole_replica_whose_folder_vanishes_is_named() {
    let nodes = Nodes::found(1, "");
    let topic = nodes.cluster.create("lone", &[&[1]], &["segment.bytes=1024"]);
    nodes.produce("lone", numbers(0..3));
    let aside = tempfile::tempdir().unwrap();
    std::fs::rename(nodes.cluster.setup(1).folder(&topic, 0), aside.path().join("gone")).unwrap();
    // A roll misses the folder.
    let batch = crate::processes::Batch::of([[0; 600]]).encode();
    wait_until("it is offline", || {
        nodes.cluster.client(1).try_produce(&topic, 0, &batch);
        nodes.status()["offline"] != json!([])
    });
    assert_says(&nodes.run("cluster status").text(), "lone-0 is offline: its replica on broker 1 has failed");
}
