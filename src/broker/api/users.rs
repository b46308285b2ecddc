//! DescribeUserScramCredentials and AlterUserScramCredentials, and SASL's requests on a connection that cannot log in.

use indexmap::IndexMap;
use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use kafka_protocol::messages::alter_user_scram_credentials_response::AlterUserScramCredentialsResult;
use kafka_protocol::messages::describe_user_scram_credentials_response::{
    CredentialInfo, DescribeUserScramCredentialsResult,
};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;

use super::topics::split_repeated;
use super::{Encoded, Task, audit, text};
use crate::cluster::controller::{Change, UserChange};
use crate::protocol::{ApiError, ErrorCode};
use crate::security::{Credential, Credentials, Operation, ScramHash, scram, succeeds_against};

const LOCKED_OUT: &str = "brokers log in to each other as this user, with another password; replication stops at \
                          their next connection, until they have this one or the stored user is deleted";
const STILL_ADMITTED: &str = "the brokers' settings also name this user, who can now log in with the password there; \
                              to keep the user out, remove it from the JAAS entries and restart the brokers";

/// A connection that reaches this has logged in for good, or its listener has no SASL.
pub async fn sasl_handshake(_: &Task, _: SaslHandshakeRequest) -> SaslHandshakeResponse {
    SaslHandshakeResponse::default().with_error_code(ErrorCode::IllegalSaslState.code())
}

pub async fn sasl_authenticate(_: &Task, _: SaslAuthenticateRequest) -> SaslAuthenticateResponse {
    let reply = SaslAuthenticateResponse::default().with_error_code(ErrorCode::IllegalSaslState.code());
    reply.with_error_message(Some("the connection has logged in already, or its listener has no SASL".into()))
}

pub async fn describe_users(task: &Task, request: DescribeUserScramCredentialsRequest) -> Encoded {
    let catalog = task.context.catalog();
    let reply = DescribeUserScramCredentialsResponse::default().with_error_message(None);
    let asked = request.users.unwrap_or_default().into_iter().map(|user| user.name);
    if let Err(code) = task.rights().check_cluster(Operation::Describe) {
        let results = asked.map(|name| describe(name, Err(code.into())));
        let refusal = reply.with_error_code(code.code()).with_results(results.collect());
        return task.encoder().encode_reply(&refusal);
    }
    let list = move || {
        let (users, (single, repeated)) =
            (catalog.image.users(), split_repeated(asked.collect(), Clone::clone));
        if single.is_empty() && repeated.is_empty() {
            let all = users.iter().map(|(name, credentials)| describe(text(&**name), Ok(credentials)));
            return reply.with_results(all.collect());
        }
        let missing = ApiError::new(ErrorCode::ResourceNotFound, "there is no such user");
        let found = single.into_iter().map(|name| {
            describe(name.clone(), users.get(name.as_str()).map(|own| &**own).ok_or(missing.clone()))
        });
        let results = found.chain(repeated.into_iter().map(|name| describe(name, Err(twice()))));
        reply.with_results(results.collect())
    };
    task.context.alone(task.encode_on_worker(list)).await
}

fn describe(user: StrBytes, found: Result<&Credentials, ApiError>) -> DescribeUserScramCredentialsResult {
    let result = reply_for!(DescribeUserScramCredentialsResult, &found).with_user(user);
    let infos = found.into_iter().flatten().map(|(hash, credential)| {
        CredentialInfo::default().with_mechanism(*hash as i8).with_iterations(credential.iterations as i32)
    });
    result.with_credential_infos(infos.collect())
}

fn twice() -> ApiError {
    ApiError::new(ErrorCode::DuplicateResource, "the request names the user twice")
}

pub async fn alter_users(
    task: &Task,
    request: AlterUserScramCredentialsRequest,
) -> AlterUserScramCredentialsResponse {
    let admitted = task.rights().check_cluster(Operation::Alter);
    let mut changes = task.context.compute(move || by_user(request, admitted)).await;
    // Where no ACL keeps clients from this request, one could give itself the password of a node.
    let shared = &task.context.broker.shared;
    let is_unchecked = !shared.settings.security.has_authorizer && !task.identity.is_node();
    for user in shared.security.users_of_nodes().into_iter().filter(|_| is_unchecked) {
        if let Some(change) = changes.get_mut(&StrBytes::from(user)) {
            let why = "that user passes for a node, so only such a user may change it";
            *change = Err(ApiError::new(ErrorCode::ClusterAuthorizationFailed, why));
        }
    }
    let (names, changes): (Vec<_>, Vec<_>) = changes.into_iter().unzip();
    let verdicts = audit::change(task, changes, Change::AlterUsers, audit::user).await;
    let locked_out = locked_out_user(task, &names).await;
    let catalog = task.context.catalog();
    let is_only_in_settings =
        |user: &str| catalog.settings.security.names_user(user) && !catalog.image.users().contains_key(user);
    let results = names.into_iter().zip(verdicts).map(|(user, verdict)| {
        let mut result = reply_for!(AlterUserScramCredentialsResult, &verdict);
        if locked_out.as_ref() == Some(&user) {
            result.error_message.get_or_insert(LOCKED_OUT.into());
        } else if is_only_in_settings(&user) {
            result.error_message.get_or_insert(STILL_ADMITTED.into());
        }
        result.with_user(user)
    });
    AlterUserScramCredentialsResponse::default().with_results(results.collect())
}

/// The user with which nodes log in, if it is among `changed`, and what is now stored no longer lets them.
async fn locked_out_user(task: &Task, changed: &[StrBytes]) -> Option<StrBytes> {
    let catalog = task.context.catalog();
    let login = catalog.settings.security.password_between_brokers()?.clone();
    let user = changed.iter().find(|user| user.as_str() == login.user)?.clone();
    let credentials = catalog.image.users().get(login.user.as_str())?.clone();
    drop(catalog);
    task.context.compute(move || (!succeeds_against(&login, &credentials)).then_some(user)).await
}

fn by_user(
    request: AlterUserScramCredentialsRequest,
    admitted: Result<(), ErrorCode>,
) -> IndexMap<StrBytes, Result<UserChange, ApiError>> {
    let deletions = request.deletions.iter().map(|one| (&one.name, one.mechanism, None));
    let upsertions = request.upsertions.iter().map(|one| (&one.name, one.mechanism, Some(one)));
    let mut changes = IndexMap::new();
    for (name, mechanism, upsertion) in deletions.chain(upsertions) {
        let blank = || UserChange { user: name.to_string(), edits: Vec::new() };
        let outcome = changes.entry(name.clone()).or_insert_with(|| Ok(admitted.map(|()| blank())?));
        if let Ok(change) = outcome {
            match edit(mechanism, upsertion) {
                Ok((hash, _)) if change.edits.iter().any(|(earlier, _)| *earlier == hash) => {
                    *outcome = Err(twice())
                }
                Ok(edit) => change.edits.push(edit),
                Err(error) => *outcome = Err(error),
            }
        }
    }
    changes
}

/// The salted password would let anyone log in, so only the keys made from it go further.
fn edit(
    mechanism: i8,
    upsertion: Option<&ScramCredentialUpsertion>,
) -> Result<(ScramHash, Option<Credential>), ApiError> {
    let known = "the mechanisms are SCRAM-SHA-256 and SCRAM-SHA-512";
    let hash =
        ScramHash::from_code(mechanism).ok_or(ApiError::new(ErrorCode::UnsupportedSaslMechanism, known))?;
    let Some(new) = upsertion else { return Ok((hash, None)) };
    if new.salted_password.is_empty() {
        return Err(ApiError::new(ErrorCode::UnacceptableCredential, "the salted password is empty"));
    }
    let iterations = new.iterations.max(0) as u32;
    Ok((hash, Some(scram::credential(hash, &new.salted_password, new.salt.to_vec(), iterations))))
}
