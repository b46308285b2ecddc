//! Metadata records. The records of one Raft entry take effect together, and are stored as JSON
//! under a format version.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::config::{Overrides, TopicOverrides};

const FORMAT_VERSION: u8 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    TopicCreated(Topic),
    TopicDeleted {
        #[serde(with = "id")]
        id: Uuid,
    },
    PartitionsAdded {
        #[serde(with = "id")]
        id: Uuid,
        partitions: Vec<PartitionState>,
    },
    /// `overrides` replaces all that the topic had.
    TopicSettingsChanged {
        #[serde(with = "id")]
        id: Uuid,
        overrides: TopicOverrides,
    },
    /// The same for a broker or, without a node, for the defaults of every broker.
    BrokerSettingsChanged {
        node: Option<i32>,
        overrides: Overrides,
    },
    /// Every producer id below `next` may be in use.
    ProducerIdsReserved {
        next: i64,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topic {
    #[serde(with = "id")]
    pub id: Uuid,
    pub name: String,
    pub overrides: TopicOverrides,
    pub partitions: Vec<PartitionState>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionState {
    pub leader: i32,
    pub leader_epoch: i32,
    pub replicas: Vec<i32>,
    pub isr: Vec<i32>,
}

pub fn encode_records(records: &[Record]) -> Vec<u8> {
    let mut bytes = vec![FORMAT_VERSION];
    serde_json::to_writer(&mut bytes, records).expect("records have only strings as keys");
    bytes
}

pub fn decode_records(bytes: &[u8]) -> Result<Vec<Record>, String> {
    match bytes {
        [FORMAT_VERSION, json @ ..] => serde_json::from_slice(json).map_err(|error| error.to_string()),
        _ => Err("its format is unknown".into()),
    }
    .map_err(|why| format!("a metadata record cannot be read ({why}); a newer spool may have written it"))
}

mod id {
    use super::*;

    pub fn serialize<S: serde::Serializer>(id: &Uuid, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(id)
    }

    pub fn deserialize<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Uuid, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_does_not_change() {
        let id = Uuid::from_u128(1);
        let partitions = vec![PartitionState { leader: 1, leader_epoch: 0, replicas: vec![1], isr: vec![1] }];
        let topic = Topic { id, name: "t".into(), overrides: [("k".into(), "v".into())].into(), partitions };
        let records = [
            Record::TopicCreated(topic),
            Record::TopicDeleted { id },
            Record::ProducerIdsReserved { next: 5 },
            Record::PartitionsAdded { id, partitions: Vec::new() },
            Record::TopicSettingsChanged { id, overrides: Overrides::new() },
            Record::BrokerSettingsChanged { node: None, overrides: Overrides::new() },
        ];
        let stored = concat!(
            "\x01",
            r#"[{"topic_created":{"id":"00000000-0000-0000-0000-000000000001","name":"t","overrides":{"k":"v"},"#,
            r#""partitions":[{"leader":1,"leader_epoch":0,"replicas":[1],"isr":[1]}]}},"#,
            r#"{"topic_deleted":{"id":"00000000-0000-0000-0000-000000000001"}},{"producer_ids_reserved":{"next":5}},"#,
            r#"{"partitions_added":{"id":"00000000-0000-0000-0000-000000000001","partitions":[]}},"#,
            r#"{"topic_settings_changed":{"id":"00000000-0000-0000-0000-000000000001","overrides":{}}},"#,
            r#"{"broker_settings_changed":{"node":null,"overrides":{}}}]"#,
        );
        assert_eq!(encode_records(&records), stored.as_bytes());
        assert_eq!(decode_records(stored.as_bytes()).unwrap(), records);
        assert!(decode_records(b"\x02[]").is_err());
    }
}
