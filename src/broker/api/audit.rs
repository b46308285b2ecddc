//! The lines of the log that say who has changed an ACL, a user or a quota.

use super::Task;
use crate::cluster::controller::{Change, QuotaChange, UserChange, Verdict};
use crate::protocol::{ApiError, excerpt};
use crate::security::Acl;

/// As [`super::TaskContext::change_valid`], with a line in the log for each item that has taken effect.
pub async fn change<T>(
    task: &Task,
    items: Vec<Result<T, ApiError>>,
    change: fn(Vec<T>) -> Change,
    describe: fn(&T) -> String,
) -> Vec<Verdict> {
    let lines: Vec<_> = items.iter().map(|item| item.as_ref().map(describe).unwrap_or_default()).collect();
    let verdicts = task.context.change_valid(items, change, false).await;
    let who = excerpt(task.identity.principal(), 249);
    for (line, _) in lines.iter().zip(&verdicts).filter(|(_, verdict)| verdict.is_ok()) {
        tracing::info!(target: "spool::changes", "{who:?} has {line}");
    }
    verdicts
}

pub fn acl(verb: &str, Acl { resource, pattern, name, principal, rule }: &Acl) -> String {
    let (name, principal, host) = (excerpt(name, 249), excerpt(principal, 249), excerpt(&rule.host, 64));
    let (permission, operation) = (rule.permission, rule.operation);
    format!(
        "{verb} an ACL: {permission} {operation} on the {resource} {name:?} ({pattern}) to {principal:?} at {host:?}"
    )
}

pub fn user(UserChange { user, edits }: &UserChange) -> String {
    let verb = if edits.iter().any(|(_, new)| new.is_some()) { "set" } else { "deleted" };
    format!("{verb} a password of the user {:?}", excerpt(user, 249))
}

pub fn quota(QuotaChange { entity, edits }: &QuotaChange) -> String {
    let whose = Vec::from_iter(entity.parts().map(|(kind, name)| {
        let kind = kind.trim_end_matches("-id");
        name.map_or(format!("the default {kind}"), |name| format!("the {kind} {:?}", excerpt(name, 249)))
    }));
    let rates = Vec::from_iter(edits.iter().map(|(kind, rate)| {
        format!("{}={}", kind.key(), rate.map_or("none".into(), |rate| rate.0.to_string()))
    }));
    format!("set {} for {}", rates.join(" and "), whose.join(" with "))
}
