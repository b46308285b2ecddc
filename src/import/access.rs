//! Kafka's SCRAM users, ACLs and quotas.

use std::collections::BTreeSet;

use serde::Serialize;

use super::Observer;
use super::kraft::Metadata;
use crate::config::Settings;
use crate::metadata::Record;

/// Of what is carried over.
#[derive(Default, Serialize)]
pub struct Counts {
    pub users: usize,
    pub acls: usize,
    pub quotas: usize,
}

pub fn carry_over(kafka: &Metadata, _: &Settings, _: &mut Vec<Record>, observer: &dyn Observer) -> Counts {
    let users: BTreeSet<_> = kafka.credentials.keys().map(|(user, _)| user).collect();
    for (count, what) in
        [(users.len(), "SCRAM users"), (kafka.acls.len(), "ACLs"), (kafka.quotas.len(), "quotas")]
    {
        if count > 0 {
            observer
                .warn(&format!("NOT carried over: {what} ({count}); make them again before clients connect"));
        }
    }
    Counts::default()
}
