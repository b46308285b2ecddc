//! SCRAM users, ACLs and quotas.

use aws_lc_rs::pbkdf2;
use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use kafka_protocol::messages::alter_user_scram_credentials_request::{
    ScramCredentialDeletion, ScramCredentialUpsertion,
};
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::*;

use crate::support::*;

const SHA_256: i8 = 1;
const SHA_512: i8 = 2;

/// Leaves two users, five ACLs and quotas of each kind, and has had one more of each.
pub fn set_up(client: &mut Client) {
    for (user, mechanism) in [("alice", SHA_256), ("alice", SHA_512), ("bob", SHA_256), ("gone", SHA_256)] {
        let (algorithm, mut salted) = match mechanism {
            SHA_256 => (pbkdf2::PBKDF2_HMAC_SHA256, vec![0; 32]),
            _ => (pbkdf2::PBKDF2_HMAC_SHA512, vec![0; 64]),
        };
        pbkdf2::derive(
            algorithm,
            4096.try_into().unwrap(),
            b"salt",
            format!("{user}-secret").as_bytes(),
            &mut salted,
        );
        let credential = ScramCredentialUpsertion::default().with_name(text(user)).with_mechanism(mechanism);
        let credential =
            credential.with_iterations(4096).with_salt("salt".into()).with_salted_password(salted.into());
        let request = AlterUserScramCredentialsRequest::default().with_upsertions(vec![credential]);
        assert_eq!(client.call(&request, 0).results[0].error_code, 0);
    }
    let gone = ScramCredentialDeletion::default().with_name(text("gone")).with_mechanism(SHA_256);
    assert_eq!(
        client.call(&AlterUserScramCredentialsRequest::default().with_deletions(vec![gone]), 0).results[0]
            .error_code,
        0
    );

    let acls = [
        (2, 4, "pla", "User:alice", "*", 3, 3),
        (3, 3, "*", "User:*", "127.0.0.1", 8, 3),
        (2, 3, "plain", "User:bob", "*", 2, 2),
        (2, 3, "ledger", "User:bob", "::/0", 2, 3),
        (2, 4, "led", "User:bob", "127.0.0.0/8", 2, 2),
        (2, 3, "plain", "User:gone", "*", 2, 3),
    ];
    let acls = acls.map(|(resource, pattern, name, principal, host, operation, permission)| {
        let acl = AclCreation::default().with_resource_type(resource).with_resource_pattern_type(pattern);
        let acl = acl.with_resource_name(text(name)).with_principal(text(principal)).with_host(text(host));
        acl.with_operation(operation).with_permission_type(permission)
    });
    assert!(
        client
            .call(&CreateAclsRequest::default().with_creations(acls.into()), 3)
            .results
            .iter()
            .all(|r| r.error_code == 0)
    );
    let any = DeleteAclsFilter::default()
        .with_resource_type_filter(1)
        .with_pattern_type_filter(1)
        .with_operation(1);
    let gone = any.with_permission_type(1).with_resource_name_filter(None).with_host_filter(None);
    let request =
        DeleteAclsRequest::default().with_filters(vec![gone.with_principal_filter(Some(text("User:gone")))]);
    assert_eq!(client.call(&request, 3).filter_results[0].matching_acls.len(), 1);

    let mut quota = |entity: &[(&str, Option<&str>)], key: &str, value: Option<f64>| {
        let part = |(kind, name): &(&str, Option<&str>)| {
            EntityData::default().with_entity_type(text(kind)).with_entity_name(name.map(text))
        };
        let edit = OpData::default()
            .with_key(text(key))
            .with_value(value.unwrap_or(0.0))
            .with_remove(value.is_none());
        let entry = EntryData::default().with_entity(entity.iter().map(part).collect()).with_ops(vec![edit]);
        assert_eq!(
            client.call(&AlterClientQuotasRequest::default().with_entries(vec![entry]), 1).entries[0]
                .error_code,
            0
        );
    };
    quota(&[("user", Some("alice"))], "producer_byte_rate", Some(1e6));
    quota(&[("user", Some("bob")), ("client-id", None)], "consumer_byte_rate", Some(2e6));
    quota(&[("client-id", Some("batch"))], "consumer_byte_rate", Some(3e6));
    quota(&[("user", Some("bob"))], "request_percentage", Some(50.5));
    quota(&[("user", Some("bob"))], "controller_mutation_rate", Some(0.25));
    quota(&[("ip", Some("192.0.2.1"))], "connection_creation_rate", Some(3.0));
    quota(&[("ip", None)], "connection_creation_rate", Some(1e5));
    quota(&[("user", Some("gone"))], "producer_byte_rate", Some(4e6));
    quota(&[("user", Some("gone"))], "producer_byte_rate", None);
}

/// A line for each credential, ACL and quota, sorted.
pub fn describe(client: &mut Client) -> Vec<String> {
    let mut lines = Vec::new();
    for user in client.call(&DescribeUserScramCredentialsRequest::default(), 0).results {
        lines.extend(user.credential_infos.iter().map(|info| format!("{} {info:?}", user.user)));
    }
    let any = DescribeAclsRequest::default().with_resource_type_filter(1).with_pattern_type_filter(1);
    let any = any.with_resource_name_filter(None).with_principal_filter(None).with_host_filter(None);
    for one in client.call(&any.with_operation(1).with_permission_type(1), 3).resources {
        let resource = (one.resource_type, one.pattern_type, one.resource_name);
        lines.extend(one.acls.iter().map(|acl| format!("{resource:?} {acl:?}")));
    }
    for mut entry in client.call(&DescribeClientQuotasRequest::default(), 1).entries.unwrap() {
        entry.entity.sort_by_key(|part| part.entity_type.to_string());
        lines.extend(entry.values.iter().map(|value| format!("{:?} {value:?}", entry.entity)));
    }
    lines.sort();
    lines
}

/// spool has what Kafka had, and a user logs in with the old password.
pub fn check(imported: &Setup, expected: &[String]) {
    let settings = [
        "listeners=SASL_PLAINTEXT://127.0.0.1:0",
        "security.inter.broker.protocol=SASL_PLAINTEXT",
        "sasl.enabled.mechanisms=PLAIN",
        "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users=User:alice",
    ];
    let broker = settings.into_iter().fold(imported.clone(), Setup::set).start();
    let mut client = broker.client();
    client.call(&SaslHandshakeRequest::default().with_mechanism(text("PLAIN")), 1);
    let login = SaslAuthenticateRequest::default().with_auth_bytes("\0alice\0alice-secret".into());
    assert_eq!(client.call(&login, 2).error_code, 0);
    assert_eq!((describe(&mut client).as_slice(), expected.len()), (expected, 15));
    broker.stop();
}
