//! What a cluster without settings does: how many replicas a topic gets, and when a write is synced.

use crate::replication::{patient, write};
use crate::support::*;

const SYNCS: &str = "spool_syncs_total";

fn replicas_in_sync(cluster: &Cluster, topic: &Topic, count: usize) {
    for index in 0..2 {
        cluster.await_partition(topic, index, "it has its replicas", |it| {
            (it.replicas.len(), it.isr.len()) == (count, count)
        });
    }
}

fn create(cluster: &Cluster, name: &str, factor: i16) -> Topic {
    let request = create_request([new_topic(name, 2, &[]).with_replication_factor(factor)]);
    let created = cluster.client(1).call(&request, CREATE_TOPICS).topics.remove(0);
    assert_eq!(created.error_code, 0);
    Topic { name: name.to_owned(), id: created.topic_id }
}

fn growing_cluster() -> Cluster {
    let mut cluster =
        Cluster::new(&["transaction.state.log.num.partitions=2", "auto.leader.rebalance.enable=false"]);
    let voters = cluster.voters(&[1]);
    cluster.add(1, "broker,controller", &[&voters]);
    (2..=4).for_each(|id| cluster.add(id, "broker", &[&voters]));
    cluster.start_nodes(&[1]);
    cluster
}

#[test]
fn a_topic_gains_replicas_as_the_cluster_grows_and_with_three_needs_two_in_sync() {
    let mut cluster = growing_cluster();
    let (topic, chosen, reduced) =
        (create(&cluster, "t", -1), create(&cluster, "chosen", 1), create(&cluster, "reduced", -1));
    let batch = Batch::of(["value"]);
    cluster.client(1).produce(&topic, 0, &batch);
    cluster.start_nodes(&[2]);
    [&topic, &reduced].into_iter().for_each(|topic| replicas_in_sync(&cluster, topic, 2));
    (0..2).for_each(|index| assert_eq!(cluster.client(1).reassign(&reduced, index, Some(&[1])), 0));

    cluster.kill(2);
    cluster.await_isr(&topic, 0, &[1]);
    cluster.client(1).produce(&topic, 0, &batch);

    cluster.start_nodes(&[2, 3]);
    cluster.start_nodes(&[4]);
    replicas_in_sync(&cluster, &topic, 3);
    replicas_in_sync(&cluster, &create(&cluster, "new", -1), 3);
    [&chosen, &reduced].into_iter().for_each(|topic| replicas_in_sync(&cluster, topic, 1));

    cluster.kill(2);
    cluster.await_isr(&topic, 0, &[1, 3]);
    cluster.client(1).produce(&topic, 0, &batch);
    cluster.kill(3);
    cluster.await_isr(&topic, 0, &[1]);
    assert_eq!(
        cluster.client(1).try_produce(&topic, 0, &batch.encode()).error_code,
        code::NOT_ENOUGH_REPLICAS
    );
}

#[test]
fn a_topic_that_is_made_while_the_cluster_starts_gets_three_replicas() {
    let mut cluster = Cluster::new(&[]);
    let voters = cluster.voters(&[1, 2, 3]);
    for (id, roles) in (1..).zip(["broker,controller", "controller", "controller", "broker", "broker"]) {
        cluster.add(id, roles, &[&voters]);
    }
    cluster.start_nodes(&[1, 2, 3]);
    let topic = create(&cluster, "t", -1);
    cluster.start_nodes(&[4, 5]);
    replicas_in_sync(&cluster, &topic, 3);
}

#[test]
fn transactions_go_on_when_a_second_broker_stops() {
    let mut cluster = growing_cluster();
    let topic = create(&cluster, "t", -1);
    let transact = |cluster: &Cluster, value| {
        let mut transactor = Transactor::start(cluster.node(1), "tx", true);
        transactor.write(&topic, 0, value);
        transactor.commit_offset("group", &topic, 1);
        transactor.end(true);
    };
    transact(&cluster, "alone");
    cluster.start_nodes(&[2]);
    let described =
        cluster.client(1).call(&metadata_request(&["__transaction_state"], false), METADATA).topics.remove(0);
    replicas_in_sync(&cluster, &Topic { name: "__transaction_state".into(), id: described.topic_id }, 2);
    cluster.stop(2);
    transact(&cluster, "alone again");
    wait_until("both are committed", || {
        cluster.client(1).read_committed(&topic, 0) == ["alone", "alone again"]
    });
}

#[test]
fn acks_all_is_synced_on_every_replica_before_its_reply_unless_the_topic_says_otherwise() {
    let cluster = patient(&[2, 3], &[]);
    let (topic, lazy) = (
        cluster.create("t", &[&[2, 3]], &[]),
        cluster.create("lazy", &[&[2, 3]], &["spool.sync=background"]),
    );
    let syncs = || [2, 3].map(|id| cluster.node(id).metric(SYNCS));
    cluster.client(2).fill(&lazy, 0, 5, 10);
    assert_eq!(syncs(), [0, 0]);
    for count in 1..=5 {
        cluster.client(2).fill(&topic, 0, 1, 10);
        assert_eq!(syncs(), [count, count]);
    }
}

#[test]
fn other_writes_are_synced_soon_and_a_later_sync_covers_them() {
    for partitions in [1, 200] {
        let broker = Broker::start(&["spool.cores=1"]);
        let mut client = broker.client();
        let topic = client.create("t", partitions, &[]);
        let batches: Vec<_> = (0..partitions).map(|index| (index, Batch::of(["value"]).encode())).collect();
        client.call(&produce_request(&topic, &batches).with_acks(1), PRODUCE);
        wait_until("every partition is synced", || broker.metric(SYNCS) == partitions as u64);

        // The journal stands in for a sync only if all before the write is synced.
        client.fill(&topic, 0, 1, 10);
        assert_eq!(broker.metric("spool_journal_writes_total"), 1);
        write(&mut client, &topic, &Batch::of(["unsynced"]));
        client.fill(&topic, 0, 1, 10);
        assert!(broker.metric(SYNCS) - broker.metric("spool_journal_writes_total") > partitions as u64);
    }
}

#[test]
fn commits_and_transactions_are_synced_before_their_replies() {
    let broker = Broker::start(&["offsets.topic.num.partitions=1", "transaction.state.log.num.partitions=1"]);
    let topic = broker.client().create("t", 1, &["spool.sync=background"]);
    let (mut transactor, mut client) =
        (Transactor::start(&broker, "tx", true), coordinator(broker.address(), 0, "group"));
    let mut before = broker.metric(SYNCS);
    let mut check_synced =
        |what: &str| assert!(std::mem::replace(&mut before, broker.metric(SYNCS)) < before, "{what}");
    assert_eq!(persist(|| commit(&mut client, &commit_request("group", &topic, &[(0, 1, "")]))[0]), 0);
    check_synced("a commit");
    transactor.write(&topic, 0, "value");
    check_synced("adding a partition");
    transactor.end(true);
    check_synced("the end of a transaction");
}
