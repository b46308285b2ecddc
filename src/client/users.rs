//! SCRAM credentials, and the quotas of users, client ids and addresses.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError::ResourceNotFound;
use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use kafka_protocol::messages::alter_user_scram_credentials_request::{
    ScramCredentialDeletion, ScramCredentialUpsertion,
};
use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::describe_user_scram_credentials_request::UserName;
use kafka_protocol::messages::{
    AlterClientQuotasRequest, AlterUserScramCredentialsRequest, DescribeClientQuotasRequest,
    DescribeUserScramCredentialsRequest,
};

use super::{Client, Error, Need, Needing, check_reply, text, unanswered};
use crate::config::{Mechanism, Secret};
use crate::security::{Operation, Party, QuotaEntity, ScramHash, scram};

/// The iterations of each of a user's credentials.
pub type Iterations = BTreeMap<ScramHash, i32>;

pub fn mechanism_name(hash: ScramHash) -> &'static str {
    match hash {
        ScramHash::Sha256 => Mechanism::ScramSha256.name(),
        ScramHash::Sha512 => Mechanism::ScramSha512.name(),
    }
}

/// Which quota entities to describe. A part that is `None` matches every name, and the default.
pub struct QuotaFilter {
    pub user: Option<Party>,
    pub client_id: Option<Party>,
    pub ip: Option<Party>,
}

impl Client {
    /// Every user that has a credential, or only that one.
    pub fn users(&mut self, only: Option<&str>) -> Result<BTreeMap<String, Iterations>, Error> {
        let named = only.map(|name| vec![UserName::default().with_name(text(name))]);
        let reply =
            self.call_controller(&DescribeUserScramCredentialsRequest::default().with_users(named))?;
        let action = || "describe users".to_owned();
        check_reply!(reply, action).needing(&[Need::Cluster(Operation::Describe)])?;
        let mut users = BTreeMap::new();
        for result in reply.results.iter().filter(|result| result.error_code != ResourceNotFound.code()) {
            check_reply!(result, action).needing(&[Need::Cluster(Operation::Describe)])?;
            let known = (result.credential_infos.iter())
                .filter_map(|info| Some((ScramHash::from_code(info.mechanism)?, info.iterations)));
            users.insert(result.user.to_string(), known.collect());
        }
        Ok(users)
    }

    /// Sets a password with its iterations or, given none, deletes it. The password itself is not sent. One credential
    /// at a time, since Kafka takes a user once in a request. Returns the broker's warning, if it has one.
    pub fn alter_password(
        &mut self,
        user: &str,
        hash: ScramHash,
        password: Option<&(Secret, u32)>,
    ) -> Result<Option<String>, Error> {
        let verb = if password.is_some() { "set" } else { "delete" };
        let action = || format!("{verb} the {} password of user {user}", mechanism_name(hash));
        let mut request = AlterUserScramCredentialsRequest::default();
        if let Some((password, iterations)) = password {
            let salt = scram::random_bytes();
            let salted = scram::salted_password(hash, password.reveal(), &salt, *iterations);
            let upsertion = ScramCredentialUpsertion::default()
                .with_name(text(user))
                .with_mechanism(hash as i8)
                .with_iterations(*iterations as i32)
                .with_salted_password(salted.into())
                .with_salt(salt.into());
            request.upsertions.push(upsertion);
        } else {
            let deletion = ScramCredentialDeletion::default().with_name(text(user));
            request.deletions.push(deletion.with_mechanism(hash as i8));
        }
        let reply = self.call_controller(&request)?;
        let result = reply.results.first().ok_or_else(|| unanswered(action()))?;
        check_reply!(result, action).needing(&[Need::Cluster(Operation::Alter)])?;
        Ok(result.error_message.as_ref().filter(|warning| !warning.is_empty()).map(ToString::to_string))
    }

    pub fn quotas(
        &mut self,
        filter: &QuotaFilter,
    ) -> Result<BTreeMap<QuotaEntity, BTreeMap<String, f64>>, Error> {
        let component = |(kind, party): (&'static str, &Option<Party>)| {
            let (match_type, name) = match party {
                Some(Party::Unnamed) => return None,
                Some(Party::Named(name)) => (0, Some(text(name))),
                Some(Party::Default) => (1, None),
                None => (2, None),
            };
            let component = ComponentData::default().with_entity_type(kind.into());
            Some(component.with_match_type(match_type).with_match(name))
        };
        let kinds = [QuotaEntity::USER, QuotaEntity::CLIENT_ID, QuotaEntity::IP];
        let parts = kinds.into_iter().zip([&filter.user, &filter.client_id, &filter.ip]);
        let components = parts.filter_map(component).collect();
        let request = DescribeClientQuotasRequest::default().with_components(components).with_strict(true);
        let reply = self.call_controller(&request)?;
        check_reply!(reply, || "describe quotas".to_owned())
            .needing(&[Need::Cluster(Operation::DescribeConfigs)])?;
        let entries = reply.entries.iter().flatten().filter_map(|entry| {
            let parts =
                entry.entity.iter().map(|part| (part.entity_type.as_str(), part.entity_name.as_deref()));
            let values = entry.values.iter().map(|value| (value.key.to_string(), value.value));
            Some((QuotaEntity::from_parts(parts).ok()?, values.collect()))
        });
        Ok(entries.collect())
    }

    /// Makes all of `changes` or none. One without a value removes that quota.
    pub fn alter_quotas(
        &mut self,
        entity: &QuotaEntity,
        changes: &[(String, Option<f64>)],
    ) -> Result<(), Error> {
        let action = || "change the quotas".to_owned();
        let parts = entity.parts().map(|(kind, name)| {
            EntityData::default().with_entity_type(kind.into()).with_entity_name(name.map(text))
        });
        let changes = changes.iter().map(|(key, value)| {
            OpData::default()
                .with_key(text(key))
                .with_value(value.unwrap_or(0.0))
                .with_remove(value.is_none())
        });
        let entry = EntryData::default().with_entity(parts.collect()).with_ops(changes.collect());
        let reply = self.call_controller(&AlterClientQuotasRequest::default().with_entries(vec![entry]))?;
        let result = reply.entries.first().ok_or_else(|| unanswered(action()))?;
        check_reply!(result, action).needing(&[Need::Cluster(Operation::AlterConfigs)])
    }
}
