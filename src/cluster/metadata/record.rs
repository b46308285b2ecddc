//! Metadata records. The records of one Raft entry take effect together, and are stored as JSON
//! under a format version. Each kind, and each field, has a [`Level`] below which no node may write it, and
//! one that a node does not know is an error. A snapshot is the shortest list of records that builds its image.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Founding, Member, PartitionId, PartitionState, Registration};
use crate::config::{Level, Overrides, TopicOverrides};
use crate::security::{Acl, Credentials, Quota, QuotaEntity};

const FORMAT_VERSION: u8 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Record {
    /// Starts every snapshot.
    Cluster {
        id: Uuid,
        next_broker_epoch: i64,
    },
    /// A cluster id that is no UUID. Clients see this name, and `Cluster` has a UUID derived from it.
    ClusterNamed {
        name: String,
    },
    LevelRaised {
        level: Level,
    },
    Founded(Founding),
    MemberChanged(Member),
    MemberRemoved {
        raft_id: u64,
    },
    BrokerChanged(Registration),
    BrokerRemoved {
        id: i32,
    },
    TopicCreated(Topic),
    TopicDeleted {
        id: Uuid,
    },
    /// An operator has chosen the topic's replication factor, which ends [`Topic::grows_to`].
    TopicStoppedGrowing {
        id: Uuid,
    },
    PartitionsAdded {
        id: Uuid,
        partitions: Vec<PartitionState>,
    },
    PartitionChanged {
        partition: PartitionId,
        state: PartitionState,
    },
    /// `overrides` replaces all that the topic had.
    TopicSettingsChanged {
        id: Uuid,
        overrides: TopicOverrides,
    },
    /// The same for a broker or, without a node, for the defaults of every broker.
    BrokerSettingsChanged {
        node: Option<i32>,
        overrides: Overrides,
    },
    /// The same for a group, which need not exist.
    GroupSettingsChanged {
        group: String,
        overrides: Overrides,
    },
    AclAdded(Acl),
    AclRemoved(Acl),
    /// All of the user's credentials. Without any there is no such user.
    UserChanged {
        user: String,
        credentials: Credentials,
    },
    QuotaChanged {
        entity: QuotaEntity,
        quota: Quota,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Topic {
    pub id: Uuid,
    pub name: String,
    pub overrides: TopicOverrides,
    pub partitions: Vec<PartitionState>,
    /// The topic was made with fewer replicas than this for lack of brokers, and gains one on each that joins.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grows_to: Option<usize>,
}

impl Record {
    /// The lowest feature level at which every node understands the whole record.
    pub fn level(&self) -> Level {
        let highest = |partitions: &[PartitionState]| partitions.iter().map(PartitionState::level).max();
        match self {
            Self::LevelRaised { level } => *level,
            Self::ClusterNamed { .. } => Level::NAMED_CLUSTERS,
            Self::Founded(_) | Self::TopicStoppedGrowing { .. } => Level::VERIFIED_LOGS,
            Self::GroupSettingsChanged { .. } => Level::GROUP_SETTINGS,
            Self::BrokerChanged(broker) if !broker.damage.is_empty() => Level::VERIFIED_LOGS,
            Self::TopicCreated(topic) if topic.grows_to.is_some() => Level::VERIFIED_LOGS,
            Self::TopicCreated(Topic { partitions, .. }) | Self::PartitionsAdded { partitions, .. } => {
                highest(partitions).unwrap_or_default()
            }
            Self::PartitionChanged { state, .. } => state.level(),
            Self::AclAdded(acl) => acl.level(),
            Self::QuotaChanged { entity, quota } => entity.level(quota.keys().copied()),
            _ => Level::FIRST,
        }
    }

    /// Whether a new topic has partitions, and each partition [has replicas](PartitionState::has_replicas).
    pub fn is_valid(&self) -> bool {
        match self {
            Self::TopicCreated(topic) if topic.partitions.is_empty() => false,
            Self::TopicCreated(Topic { partitions, .. }) | Self::PartitionsAdded { partitions, .. } => {
                partitions.iter().all(PartitionState::has_replicas)
            }
            Self::PartitionChanged { state, .. } => state.has_replicas(),
            _ => true,
        }
    }
}

impl Topic {
    pub fn partition(&self, index: i32) -> Option<&PartitionState> {
        self.partitions.get(usize::try_from(index).ok()?)
    }

    pub fn each_partition(&self) -> impl Iterator<Item = (PartitionId, &PartitionState)> {
        (0..).zip(&self.partitions).map(|(index, state)| ((self.id, index), state))
    }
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::metadata::*;
    use crate::security::*;

    fn samples() -> Vec<Record> {
        let id = Uuid::from_u128(1);
        let address = Address { listener: "L".into(), host: "h".into(), port: 2 };
        let profile = Profile { incarnation: id, rack: None, addresses: vec![address] };
        let (offline, damage) = ([(id, 0)].into(), Damage::default());
        let partitions = vec![PartitionState::new(vec![1], vec![1])];
        let state = PartitionState {
            eligible: vec![1],
            doubtful: vec![2],
            last_leader: Some(1),
            adding: vec![3],
            removing: vec![2],
            ..PartitionState::new(vec![1, 3, 2], vec![])
        };
        let voter_state = VoterState::Voter;
        let member = Member { raft_id: 7, node_id: 1, directory_id: id, address: None, voter_state };
        let rule = Rule { host: "*".into(), operation: Operation::Read, permission: Permission::Deny };
        let (resource, pattern) = (ResourceType::TransactionalId, Pattern::Prefixed);
        let acl = Acl { resource, pattern, name: "a".into(), principal: "User:u".into(), rule };
        let credential =
            Credential { iterations: 9, salt: vec![1], stored_key: vec![2], server_key: vec![3] };
        let entity =
            QuotaEntity { user: Party::Named("u".into()), client_id: Party::Default, ip: Party::Unnamed };
        vec![
            Record::Cluster { id, next_broker_epoch: 0 },
            Record::MemberChanged(member),
            Record::MemberRemoved { raft_id: 8 },
            Record::BrokerChanged(Registration { id: 1, epoch: 4, profile, fenced: true, offline, damage }),
            Record::BrokerRemoved { id: 2 },
            Record::TopicDeleted { id: Uuid::from_u128(2) },
            Record::TopicCreated(Topic { id, name: "t".into(), partitions, ..Topic::default() }),
            Record::PartitionsAdded { id, partitions: Vec::new() },
            Record::PartitionChanged { partition: (id, 0), state },
            Record::TopicSettingsChanged { id, overrides: [("k".into(), "v".into())].into() },
            Record::BrokerSettingsChanged { node: None, overrides: [("k".into(), "v".into())].into() },
            Record::AclAdded(acl.clone()),
            Record::AclRemoved(Acl { name: "b".into(), ..acl }),
            Record::UserChanged { user: "u".into(), credentials: [(ScramHash::Sha512, credential)].into() },
            Record::QuotaChanged { entity, quota: [(QuotaKind::Fetch, Rate(5.0))].into() },
        ]
    }

    #[test]
    fn the_stored_form_does_not_change() {
        let stored = concat!(
            "\x01",
            r#"[{"cluster":{"id":"@1","next_broker_epoch":0}},"#,
            r#"{"member_changed":{"raft_id":7,"node_id":1,"directory_id":"@1","address":null,"suffrage":"voter"}},"#,
            r#"{"member_removed":{"raft_id":8}},"#,
            r#"{"broker_changed":{"id":1,"epoch":4,"profile":{"incarnation":"@1","rack":null,"#,
            r#""addresses":[{"listener":"L","host":"h","port":2}]},"fenced":true,"offline":[["@1",0]]}},"#,
            r#"{"broker_removed":{"id":2}},{"topic_deleted":{"id":"@2"}},"#,
            r#"{"topic_created":{"id":"@1","name":"t","overrides":{},"#,
            r#""partitions":[{"leader":1,"leader_epoch":0,"partition_epoch":0,"replicas":[1],"isr":[1]}]}},"#,
            r#"{"partitions_added":{"id":"@1","partitions":[]}},"#,
            r#"{"partition_changed":{"partition":["@1",0],"state":{"leader":-1,"leader_epoch":0,"partition_epoch":0,"#,
            r#""replicas":[1,3,2],"isr":[],"eligible":[1],"doubtful":[2],"last_leader":1,"adding":[3],"removing":[2]}}},"#,
            r#"{"topic_settings_changed":{"id":"@1","overrides":{"k":"v"}}},"#,
            r#"{"broker_settings_changed":{"node":null,"overrides":{"k":"v"}}},"#,
            r#"{"acl_added":{"resource":"transactional_id","pattern":"prefixed","name":"a","principal":"User:u","#,
            r#""rule":{"host":"*","operation":"read","permission":"deny"}}},"#,
            r#"{"acl_removed":{"resource":"transactional_id","pattern":"prefixed","name":"b","principal":"User:u","#,
            r#""rule":{"host":"*","operation":"read","permission":"deny"}}},"#,
            r#"{"user_changed":{"user":"u","credentials":{"sha512":"#,
            r#"{"iterations":9,"salt":"AQ==","stored_key":"Ag==","server_key":"Aw=="}}}},"#,
            r#"{"quota_changed":{"entity":{"user":{"named":"u"},"client_id":"default"},"quota":{"fetch":5}}}]"#,
        )
        .replace('@', "00000000-0000-0000-0000-00000000000");
        assert_eq!(String::from_utf8(encode_records(&samples())).unwrap(), stored);
        assert_eq!(decode_records(stored.as_bytes()).unwrap(), samples());
        assert!(decode_records(b"\x02[]").is_err());
        assert!(samples().iter().all(|record| record.level() == Level::FIRST));
    }

    #[test]
    fn the_settings_of_a_group_need_the_second_level_and_are_in_a_snapshot() {
        let stored = concat!("\x01", r#"[{"group_settings_changed":{"group":"g","overrides":{"k":"v"}}}]"#);
        let records = decode_records(stored.as_bytes()).unwrap();
        assert_eq!(records[0].level(), Level(2));
        let mut image = Image::from_records(Image::from_records(records).to_records());
        assert_eq!(image.group_overrides("g")["k"], "v");
        image.apply(Record::GroupSettingsChanged { group: "g".into(), overrides: Overrides::new() });
        assert_eq!(image, Image::default());
    }

    #[test]
    fn subnets_and_the_later_quotas_have_a_stored_form_and_need_the_second_level() {
        let stored = concat!(
            "\x01",
            r#"[{"acl_added":{"resource":"topic","pattern":"literal","name":"a","principal":"User:u","#,
            r#""rule":{"host":"10.0.0.0/8","operation":"read","permission":"deny"}}},"#,
            r#"{"quota_changed":{"entity":{"user":"default","client_id":"unnamed"},"quota":{"request_time":0.5}}},"#,
            r#"{"quota_changed":{"entity":{"user":"default","client_id":"unnamed"},"quota":{"mutations":2}}},"#,
            r#"{"quota_changed":{"entity":{"user":"unnamed","client_id":"unnamed","ip":"default"},"quota":{}}},"#,
            r#"{"quota_changed":{"entity":{"user":"unnamed","client_id":"unnamed","ip":{"named":"::1"}},"#,
            r#""quota":{"connections":3}}}]"#,
        );
        let records = decode_records(stored.as_bytes()).unwrap();
        assert_eq!(encode_records(&records), stored.as_bytes());
        assert!(records.iter().all(|record| record.level() == Level(2)));
    }

    #[test]
    fn an_unknown_field_is_an_error_at_any_depth() {
        let stored = String::from_utf8(encode_records(&samples())).unwrap();
        for field in
            ["next_broker_epoch", "suffrage", "fenced", "rack", "port", "isr", "rule", "permission", "salt"]
        {
            let widened = stored.replacen(&format!("\"{field}\":"), &format!("\"new\":1,\"{field}\":"), 1);
            assert!(decode_records(widened.as_bytes()).unwrap_err().contains("unknown field"), "{field}");
        }
    }

    #[test]
    fn a_snapshot_builds_the_image_that_it_was_taken_of() {
        let mut image = Image::from_records(samples());
        assert_eq!(Image::from_records(image.to_records()), image);
        image.apply(Record::BrokerRemoved { id: 1 });
        assert_eq!(Image::from_records(image.to_records()).next_broker_epoch(), 5);
    }
}
