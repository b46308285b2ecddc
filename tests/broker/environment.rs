//! Settings from environment variables, as in Kafka's container image.

use crate::support::*;

const ID: &str = "q1Sh-9_ISia_zwGINzRvyQ";
const OTHER_ID: &str = "5L6g3nShT-eMCtK--X86sw";

#[test]
fn a_variable_wins_over_the_file_and_loses_to_an_override() {
    let broker = Setup::new(&["node.id=3"])
        .file("node.id=1\nspool.fetch.path=copy\nspool.append.path=pwrite\n")
        .variable("KAFKA_NODE_ID=2")
        .variable("KAFKA_SPOOL_FETCH_PATH=mmap")
        .variable("KAFKA_PORT=tcp://10.0.0.1:9092")
        .variable("KAFKA_SERVICE_HOST=10.0.0.1")
        .variable("KAFKA_HEAP_OPTS=-Xmx1g")
        .start();
    let (banner, log) = (broker.stdout(), broker.stderr());
    assert!(
        banner.contains("node 3 of") && banner.contains("fetch path: mmap, append path: pwrite"),
        "{banner}"
    );
    assert!(
        log.contains("from the environment: KAFKA_SPOOL_FETCH_PATH\n") && !log.contains("KAFKA_PORT"),
        "{log}"
    );
    assert!(!log.contains("ignored") && !log.contains("set again"), "{log}");
}

#[test]
fn no_value_of_a_secret_or_unknown_variable_is_printed() {
    let names = "SSL_KEY_PASSWORD SSL_KEYSTORE_PASSWORD SSL_KEYSTORE_KEY SSL_KEY_PASWORD SASL_JAAS_CONFIG TOKEN \
                 LISTENER_NAME_PLAINTEXT_PLAIN_SASL_JAAS_CONFIG CFG_SSL_KEY_PASSWORD SSL_KEY_CREDENTIALS OPTS";
    for value in ["hunter2", "hunter2\\u"] {
        let set = |setup: Setup, name| setup.variable(&format!("KAFKA_{name}={value}"));
        let started = names.split_whitespace().fold(Setup::new(&[]), set).try_start();
        let said = started.map_or_else(|refusal| refusal, |broker| broker.stdout() + &broker.stderr());
        assert!(said.contains("KAFKA_") && !said.contains("hunter2"), "{said}");
    }
}

#[test]
fn cluster_id_names_a_new_cluster_and_guards_an_old_one() {
    let broker = Setup::new(&[]).variable(&format!("CLUSTER_ID={ID}")).start();
    assert!(broker.stdout().contains(&format!("of cluster {ID}")), "{}", broker.stdout());
    let setup = broker.stop().variable(&format!("CLUSTER_ID={OTHER_ID}"));
    let refusal = setup.refusal();
    assert!([ID, OTHER_ID, "CLUSTER_ID"].iter().all(|word| refusal.contains(word)), "{refusal}");
    assert!(setup.variable("CLUSTER_ID=").start().stdout().contains(ID));
}

#[test]
fn a_cluster_id_may_be_any_text_and_outlives_its_variable() {
    let id =
        |broker: &Broker| broker.client().call(&metadata_request(&[], false), METADATA).cluster_id.unwrap();
    let named = Setup::new(&["metadata.log.max.record.bytes.between.snapshots=1"])
        .variable("CLUSTER_ID=my \"cluster\"");
    assert!(named.clone().set("spool.feature.level=1").refusal().contains("base64"));
    let broker = named.start();
    assert_eq!(id(&broker).as_str(), "my \"cluster\"");
    assert_eq!(broker.series("spool_node_info", r#"cluster_id="my \"cluster\"""#), [1]);
    let refusal = broker.stop().variable("CLUSTER_ID=another").refusal();
    assert!(
        refusal.contains("is another, but this node's data belongs to cluster my \"cluster\""),
        "{refusal}"
    );
    assert_eq!(id(&named.variable("CLUSTER_ID=").start()).as_str(), "my \"cluster\"");
}

#[test]
fn an_empty_node_joins_only_the_cluster_that_it_names() {
    let mut cluster = Cluster::new(&[]);
    let voters = cluster.voters(&[1, 2, 3]);
    for (id, roles) in (1..=4).zip(["broker,controller"; 3].into_iter().chain(["broker"])) {
        cluster.add(id, roles, &[&voters]);
        cluster.set_up(id, |setup| setup.variable(&format!("CLUSTER_ID={ID}")));
    }
    cluster.start_nodes(&[1, 2, 3]);
    let refusal = cluster.setup(4).clone().variable(&format!("CLUSTER_ID={OTHER_ID}")).refusal();
    assert!([ID, OTHER_ID, "the controller at"].iter().all(|word| refusal.contains(word)), "{refusal}");
    cluster.start_nodes(&[4]);
    assert!((1..=4).all(|id| cluster.node(id).stdout().contains(ID)));
}
