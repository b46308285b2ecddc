//! Asks the active controller to create, grow or delete topics, within the client's `controller_mutation_rate`.

use super::Task;
use crate::cluster::controller::{Admission, Change, MutatingClient, Verdict};
use crate::cluster::membership::{Reply, Request};
use crate::protocol::apis::ApiKey;
use crate::protocol::{ApiError, ErrorCode};
use crate::security::{AppliedQuota, QuotaKind};

impl Task {
    /// As [`super::TaskContext::change_valid`], and with the reply's throttle time.
    pub(super) async fn mutate<T: Clone>(
        &self,
        mut items: Vec<Result<T, ApiError>>,
        change: fn(Vec<T>) -> Change,
        validate_only: bool,
    ) -> (Vec<Verdict>, i32) {
        let mut throttle_ms = 0;
        if let Some(client) = self.client_under_quota().filter(|_| items.iter().any(Result::is_ok)) {
            let change = change(items.iter().flatten().cloned().collect());
            let admission = match self.context.control(Request::ChargeMutations { change, client }).await {
                Ok(Reply::Admission(admission)) => Ok(admission),
                Ok(_) => Err(ErrorCode::UnknownServerError.into()),
                Err(error) => Err(error),
            };
            for (position, item) in items.iter_mut().filter(|item| item.is_ok()).enumerate() {
                match &admission {
                    Ok(Admission { refused, .. }) if refused.binary_search(&position).is_err() => {}
                    Ok(Admission { throttle_ms, .. }) => {
                        let message = format!(
                            "the client is over its controller_mutation_rate; try again in {throttle_ms} ms"
                        );
                        *item = Err(ApiError::new(ErrorCode::ThrottlingQuotaExceeded, message));
                    }
                    Err(error) => *item = Err(error.clone()),
                }
            }
            throttle_ms = admission.map_or(0, |admission| admission.throttle_ms);
        }
        (self.context.change_valid(items, change, validate_only).await, throttle_ms)
    }

    fn client_under_quota(&self) -> Option<MutatingClient> {
        let (user, client_id) = (self.identity.user(), String::from_utf8_lossy(&self.client_id));
        AppliedQuota::find(self.context.catalog().image.quotas(), user, &client_id, QuotaKind::Mutations)?;
        let strict_from = match self.header.api.key {
            ApiKey::CreateTopics => 6,
            ApiKey::DeleteTopics => 5,
            ApiKey::CreatePartitions => 3,
            // A client whose topic is not made on demand asks again.
            _ => 0,
        };
        Some(MutatingClient {
            user: user.to_owned(),
            client_id: client_id.into_owned(),
            is_strict: self.version() >= strict_from,
        })
    }
}
