//! `spool users`, `spool acls`, quotas, and logging in with `--command-config`.

use serde_json::json;

use crate::processes;
use crate::support::*;

const MODULE: &str = "org.apache.kafka.common.security.scram.ScramLoginModule required";

struct Secured(processes::Broker);

impl Secured {
    fn start() -> Self {
        Self(processes::Broker::start(&[
            "listeners=SASL_PLAINTEXT://127.0.0.1:0",
            "security.inter.broker.protocol=SASL_PLAINTEXT",
            "sasl.enabled.mechanisms=SCRAM-SHA-512",
            &format!("sasl.jaas.config={MODULE} user_admin=first;"),
            "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users=User:admin",
            "offsets.topic.num.partitions=1",
            "group.initial.rebalance.delay.ms=0",
        ]))
    }

    fn run_as(&self, (user, password): (&str, &str), words: &str, input: &str) -> Finished {
        let file = self.0.setup.home().join("client.properties");
        let properties = format!(
            "bootstrap.servers={}\nsecurity.protocol=SASL_PLAINTEXT\nsasl.mechanism=SCRAM-SHA-512\n\
             sasl.jaas.config={MODULE} username=\"{user}\" password=\"{password}\";\n",
            self.0.address()
        );
        std::fs::write(&file, properties).unwrap();
        spawn(&format!("{words} --command-config {}", file.display())).finish(input.as_bytes())
    }

    fn admin(&self, words: &str, input: &str) -> Finished {
        self.run_as(("admin", "first"), words, input)
    }
}

#[test]
fn the_first_user_makes_another_who_gets_only_what_the_acls_allow() {
    let (broker, alice) = (Secured::start(), ("alice", "two words"));
    broker.admin("users create alice", "two words\r\n").text();
    broker.admin("users create alice", "again\n").fails(1, "exists already");
    let described = broker.admin("users describe alice", "").text();
    assert_eq!(rows(&described), ["alice SCRAM-SHA-256 4096", "alice SCRAM-SHA-512 4096"]);
    broker.admin("topics create shop-orders", "").text();
    broker.run_as(alice, "produce shop-orders", "x\n").fails(1, "--operation Write --topic shop-orders");

    let grant = "--allow-principal User:alice --topic shop- --resource-pattern-type prefixed";
    broker.admin(&format!("acls add {grant} --operation Read,Write"), "").text();
    broker.run_as(alice, "produce shop-orders", "x\n").text();
    let consume = "consume shop-orders --from-beginning --max-messages 1";
    assert_eq!(broker.run_as(alice, consume, "").text(), "x\n");
    broker.run_as(alice, &format!("{consume} --group g"), "").fails(1, "Read on group g");
    broker.run_as(alice, "acls list", "").fails(1, "Describe on the cluster");

    broker.admin(&format!("acls remove {grant} --operation Read --force"), "").text();
    let listed = broker.admin("acls list --topic shop-orders --resource-pattern-type match", "").text();
    assert_eq!(rows(&listed), ["Topic Prefixed shop- User:alice * Write Allow"]);
    broker.run_as(alice, consume, "").fails(1, "Read on topic shop-orders");

    broker.admin("users alter alice", "new\n").text();
    broker.run_as(alice, "topics list", "").fails(1, "wrong user or password");
    assert_eq!(broker.run_as(("alice", "new"), "topics list", "").text(), "shop-orders\n");
    broker.admin("users delete alice", "").text();
    broker.admin("users alter admin", "new\n").fails(1, "`spool users create` stores a password");
    assert_eq!(broker.admin("users list --json", "").json(), json!([]));
}

#[test]
fn a_command_without_a_login_is_told_so() {
    let broker = Secured::start();
    Broker::at(broker.0.address().to_string()).run("topics list").fails(1, "security.protocol");
}

#[test]
fn quotas_are_set_described_and_deleted() {
    let broker = Broker::own("");
    broker.run("configs alter --user a --client-defaults --add-config producer_byte_rate=2kB").text();
    broker.run("configs alter --client b --add-config consumer_byte_rate=7").text();
    broker.run("configs alter --client b --add-config speed=5").fails(1, "there is no quota");
    broker.run("configs alter --user c --add-config request_percentage=5MB").fails(2, "plain number");
    broker
        .run("configs alter --user c --add-config request_percentage=12.5,controller_mutation_rate=2")
        .text();
    broker.run("configs alter --ip 10.0.0.1 --add-config connection_creation_rate=9").text();
    broker.run("configs alter --ip-defaults --add-config connection_creation_rate=5000").text();
    broker.run("configs alter --ip db1 --add-config connection_creation_rate=9").fails(1, "one IP address");
    broker
        .run("configs alter --user <default> --add-config producer_byte_rate=1")
        .fails(2, "--user-defaults");
    broker.run("configs alter --user User:a --add-config producer_byte_rate=1").fails(2, "without User:");
    let describe = |types: &str| rows(&broker.run(&format!("configs describe {types}")).text());
    assert_eq!(
        describe("--entity-type users --entity-type clients"),
        ["user=a,client=<default> producer_byte_rate cluster 2000"]
    );
    assert_eq!(describe("--entity-type clients"), ["client=b consumer_byte_rate cluster 7"]);
    assert_eq!(
        describe("--user c"),
        ["user=c controller_mutation_rate cluster 2", "user=c request_percentage cluster 12.5"]
    );
    assert_eq!(
        describe("--entity-type ips"),
        [
            "ip=10.0.0.1 connection_creation_rate cluster 9",
            "ip=<default> connection_creation_rate cluster 5000"
        ]
    );
    broker.run("configs alter --client b --delete-config consumer_byte_rate").text();
    assert_eq!(describe("--entity-type clients"), [""; 0]);
}

#[test]
fn a_command_over_the_quota_of_mutations_says_when_to_try_again() {
    let broker = Broker::own("");
    broker.run("configs alter --user-defaults --add-config controller_mutation_rate=0.001").text();
    broker.run("topics create first").text();
    broker.run("topics create second").fails(1, "controller_mutation_rate; try again in");
}

#[test]
fn a_mistake_that_would_open_too_much_or_show_a_password_is_refused() {
    for (words, advice) in [
        ("acls add --topic t", "say for whom"),
        ("acls remove --topic t --operation Read", "say for whom"),
        ("acls add --allow-principal alice --topic t", "User:alice"),
        ("acls add --allow-principal User:a --topic shop-*", "prefixed"),
        ("acls add --deny-principal User:a --deny-host 10.0.0.0/33 --topic t", "up to /32"),
        ("acls add --deny-principal User:a --deny-host example.com --topic t", "IP address"),
        ("acls add --allow-principal User:a --group g --operation Write", "has no operation Write"),
        ("acls add --deny-principal User:a --topic orders,pay", "repeat --topic"),
        ("acls add --deny-principal User:a,User:b --topic t", "repeat the flag"),
        ("acls add --deny-principal Group:ops --topic t", "never apply"),
        ("users create User:alice", "leave it out"),
        ("users create alice --password hunter2", "--password-file"),
    ] {
        let finished = run(words);
        finished.fails(2, advice);
        assert!(!finished.errors.contains("hunter2"));
    }
}

#[test]
fn the_report_needs_describe_on_the_cluster_and_accepting_a_loss_needs_alter() {
    let (broker, alice) = (Secured::start(), ("alice", "secret"));
    broker.admin("users create alice", "secret\n").text();
    broker.run_as(alice, "cluster accept-loss", "").fails(1, "Describe on the cluster");
    broker.admin("acls add --allow-principal User:alice --cluster --operation Describe", "").text();
    assert_eq!(broker.run_as(alice, "cluster status --json", "").json()["feature_level"], 2);
    broker.run_as(alice, "cluster accept-loss", "").fails(1, "Alter on the cluster");
    broker.admin("acls add --allow-principal User:alice --cluster --operation Alter", "").text();
    assert_eq!(broker.run_as(alice, "cluster accept-loss", "").text(), "Nothing was given up.\n");
}
