//! Nobody but a node is taken for one, with an authorizer or without.

use super::*;

/// Nodes log in as `user`, and alice is a user of every listener.
fn add(cluster: &mut Cluster, id: i32, roles: &str, user: &str) {
    let users = "user_node=\"node-s3cret\" user_admin=\"admin-s3cret\" user_alice=\"alice-s3cret\"";
    let jaas = format!("sasl.jaas.config={PLAIN_MODULE} username={user} password={user}-s3cret {users};");
    cluster.add(id, roles, &[&cluster.voters(&[1]), &jaas]);
}

#[test]
fn a_client_can_pose_neither_as_a_follower_nor_as_a_node_of_the_quorum() {
    for settings in [&[][..], &[AUTHORIZER, "super.users=User:node;User:admin"]] {
        let base = [
            "listener.security.protocol.map=PLAINTEXT:SASL_PLAINTEXT,CONTROLLER:SASL_PLAINTEXT",
            "inter.broker.listener.name=PLAINTEXT",
            "sasl.enabled.mechanisms=PLAIN",
            "broker.session.timeout.ms=600000",
            "replica.lag.time.max.ms=600000",
        ];
        let mut cluster = Cluster::new(&[&base, settings].concat());
        add(&mut cluster, 1, "broker,controller", "node");
        add(&mut cluster, 2, "broker", "node");
        add(&mut cluster, 3, "broker", "alice");
        cluster.start_nodes(&[1, 2]);
        let mut admin = log_in(cluster.node(1), "admin");
        let replicas = create_topics_request::CreatableReplicaAssignment::default()
            .with_broker_ids(vec![BrokerId(1), BrokerId(2)]);
        let request = create_request([new_topic("t", -1, &[]).with_assignments(vec![replicas])]);
        let topic = Topic { name: "t".into(), id: admin.call(&request, CREATE_TOPICS).topics[0].topic_id };
        admin.produce(&topic, 0, &Batch::of(["replicated"]));

        cluster.freeze(2);
        admin.call(&produce_request(&topic, &[(0, Batch::of(["waiting"]).encode())]).with_acks(1), PRODUCE);
        let mut alice = log_in(cluster.node(1), "alice");
        for epoch in 0..20 {
            let state = fetch_request::ReplicaState::default().with_replica_id(BrokerId(2));
            let request =
                fetch_request(&topic, &[(0, 2)]).with_replica_state(state.with_replica_epoch(epoch));
            assert_eq!(partitions(alice.call(&request, 17))[0].error_code, 29);
        }
        assert_eq!(alice.call(&AddPartitionsToTxnRequest::default(), 5).error_code, 31);
        assert_eq!(logins::store(&mut alice, "node", "mine", 4096), 31);
        let whole = write_txn_markers_request::WritableTxnMarkerTopic::default()
            .with_name(TopicName(text("t")))
            .with_partition_indexes(vec![0]);
        let commit = write_txn_markers_request::WritableTxnMarker::default()
            .with_transaction_result(true)
            .with_topics(vec![whole]);
        let marked = alice.call(&WriteTxnMarkersRequest::default().with_markers(vec![commit]), 1);
        assert_eq!(marked.markers[0].topics[0].partitions[0].error_code, 31);
        assert_eq!(admin.offset(&topic, 0, LATEST), 1);

        cluster.launch(3);
        cluster.node(1).expect_log(&["User:alice", "super.users"]);
        assert_eq!(admin.call(&metadata_request(&[], false), METADATA).brokers.len(), 2);
    }
}

#[test]
fn a_user_who_logs_in_as_anonymous_does_not_pass_for_a_node() {
    let broker = with_users(&["super.users=User:admin"]).start();
    assert_eq!(logins::store(&mut log_in(&broker, "alice"), "ANONYMOUS", "ANONYMOUS-s3cret", 4096), 0);
    let mut impostor = log_in(&broker, "ANONYMOUS");
    assert_eq!(logins::store(&mut impostor, "admin", "mine", 4096), 31);
    assert_eq!(impostor.call(&AddPartitionsToTxnRequest::default(), 5).error_code, 31);
}
