//! TLS, SASL, ACLs, quotas and the limits on connections. `scripts/security-check.sh` has the real clients.

mod acls;
mod certificates;
mod connections;
mod images;
mod key_files;
mod logins;
mod nodes;
mod passwords;
mod programs;
mod quotas;
mod sessions;
mod stores;
mod subnets;
mod tls;
mod tokens;

use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::*;

use crate::support::*;

const AUTHORIZER: &str = "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer";
const PLAIN_MODULE: &str = "org.apache.kafka.common.security.plain.PlainLoginModule required";

/// Kafka's numbers for resources and operations.
const TOPIC: i8 = 2;
const GROUP: i8 = 3;
const CLUSTER: i8 = 4;
const TRANSACTION: i8 = 5;
const READ: i8 = 3;
const WRITE: i8 = 4;
const CREATE: i8 = 5;
const DELETE: i8 = 6;
const ALTER: i8 = 7;
const DESCRIBE: i8 = 8;
const CLUSTER_ACTION: i8 = 9;
const DESCRIBE_CONFIGS: i8 = 10;
const ALTER_CONFIGS: i8 = 11;
const IDEMPOTENT_WRITE: i8 = 12;

/// An operation, and the type and the name of its resource.
type Right = (i8, i8, &'static str);

const fn on_cluster(operation: i8) -> Right {
    (operation, CLUSTER, "kafka-cluster")
}

/// One SASL_PLAINTEXT listener, whose settings have the users admin, alice and bob.
fn with_users(settings: &[&str]) -> Setup {
    let users = ["admin", "alice", "bob"].map(|user| format!("user_{user}=\"{user}-s3cret\"")).join(" ");
    let base = [
        "listeners=SASL_PLAINTEXT://127.0.0.1:0",
        "security.inter.broker.protocol=SASL_PLAINTEXT",
        "sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256",
        &format!("listener.name.sasl_plaintext.plain.sasl.jaas.config={PLAIN_MODULE} {users};"),
        "offsets.topic.num.partitions=1",
        "transaction.state.log.num.partitions=1",
    ];
    Setup::new(&[&base, settings].concat())
}

fn with_acls() -> Setup {
    with_users(&[AUTHORIZER, "super.users=User:admin"])
}

fn handshake(mechanism: &str) -> SaslHandshakeRequest {
    SaslHandshakeRequest::default().with_mechanism(text(mechanism))
}

fn try_log_in(client: &mut Client, user: &str, password: &str) -> SaslAuthenticateResponse {
    assert_eq!(client.call(&handshake("PLAIN"), 1).error_code, 0);
    let token = format!("\0{user}\0{password}");
    client.call(&SaslAuthenticateRequest::default().with_auth_bytes(token.into()), 2)
}

#[track_caller]
fn log_in(broker: &Broker, user: &str) -> Client {
    let mut client = broker.client();
    assert_eq!(try_log_in(&mut client, user, &format!("{user}-s3cret")).error_code, 0);
    client
}

fn allowance(user: &str, (operation, resource, name): Right) -> AclCreation {
    AclCreation::default()
        .with_resource_type(resource)
        .with_resource_name(text(name))
        .with_resource_pattern_type(3)
        .with_principal(text(&format!("User:{user}")))
        .with_host(text("*"))
        .with_operation(operation)
        .with_permission_type(3)
}

fn every_acl() -> DeleteAclsFilter {
    DeleteAclsFilter::default()
        .with_resource_type_filter(1)
        .with_resource_name_filter(None)
        .with_pattern_type_filter(1)
        .with_principal_filter(None)
        .with_host_filter(None)
        .with_operation(1)
        .with_permission_type(1)
}

/// Leaves the cluster with no other ACLs.
#[track_caller]
fn allow_only(admin: &mut Client, user: &str, rights: &[Right]) {
    let deleted = admin.call(&DeleteAclsRequest::default().with_filters(vec![every_acl()]), 3);
    assert_eq!(deleted.filter_results[0].error_code, 0);
    let creations = rights.iter().map(|right| allowance(user, *right)).collect();
    let created = admin.call(&CreateAclsRequest::default().with_creations(creations), 3);
    assert!(created.results.iter().all(|result| result.error_code == 0), "{created:?}");
}
