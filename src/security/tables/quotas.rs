//! Quotas: whom each is for, what it bounds, and which one applies to a client.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize, Serializer};

use crate::config::Level;

/// The user, the client id or the address in a [`QuotaEntity`].
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Party {
    Named(String),
    /// Each one that has no quota by name, for itself.
    Default,
    /// All of them together.
    #[default]
    Unnamed,
}

impl Party {
    pub fn is_unnamed(&self) -> bool {
        *self == Self::Unnamed
    }
}

/// Whom a quota is for: a user, a client id, both, or else an address.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct QuotaEntity {
    pub user: Party,
    pub client_id: Party,
    #[serde(default, skip_serializing_if = "Party::is_unnamed")]
    pub ip: Party,
}

impl QuotaEntity {
    /// Kafka's names for the types of entity.
    pub const USER: &str = "user";
    pub const CLIENT_ID: &str = "client-id";
    pub const IP: &str = "ip";

    /// From types with their names, as Kafka has an entity. The default has no name.
    pub fn from_parts<'a>(
        parts: impl IntoIterator<Item = (&'a str, Option<&'a str>)>,
    ) -> Result<Self, &'static str> {
        let mut entity = Self::default();
        for (kind, name) in parts {
            let party = match kind {
                Self::USER => &mut entity.user,
                Self::CLIENT_ID => &mut entity.client_id,
                Self::IP => &mut entity.ip,
                _ => return Err("the types of entity are user, client-id and ip"),
            };
            if !party.is_unnamed() {
                return Err("the entity has a type twice");
            }
            *party = name.map_or(Party::Default, |name| Party::Named(name.to_owned()));
        }
        match entity.parts().count() {
            0 => Err("the entity is empty"),
            2.. if !entity.ip.is_unnamed() => Err("an ip goes with neither a user nor a client-id"),
            _ => Ok(entity),
        }
    }

    /// The reverse of [`Self::from_parts`].
    pub fn parts(&self) -> impl Iterator<Item = (&'static str, Option<&str>)> + use<'_> {
        let parties = [(Self::USER, &self.user), (Self::CLIENT_ID, &self.client_id), (Self::IP, &self.ip)];
        parties.into_iter().filter_map(|(kind, party)| match party {
            Party::Named(name) => Some((kind, Some(name.as_str()))),
            Party::Default => Some((kind, None)),
            Party::Unnamed => None,
        })
    }

    /// The lowest feature level at which every node can read it with these quotas.
    pub fn level(&self, kinds: impl IntoIterator<Item = QuotaKind>) -> Level {
        let has_only_bytes =
            kinds.into_iter().all(|kind| matches!(kind, QuotaKind::Produce | QuotaKind::Fetch));
        if has_only_bytes && self.ip.is_unnamed() { Level::FIRST } else { Level::ALL_QUOTAS }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum QuotaKind {
    /// Bytes a second on each broker, as is the next.
    Produce,
    Fetch,
    /// Per cent of one thread on each broker.
    RequestTime,
    /// Partitions created or deleted a second, in the cluster.
    Mutations,
    /// New connections a second on each broker. It is the only one for an address.
    Connections,
}

impl QuotaKind {
    const ALL: [Self; 5] =
        [Self::Produce, Self::Fetch, Self::RequestTime, Self::Mutations, Self::Connections];

    /// Kafka's name for the quota.
    pub fn key(self) -> &'static str {
        match self {
            Self::Produce => "producer_byte_rate",
            Self::Fetch => "consumer_byte_rate",
            Self::RequestTime => "request_percentage",
            Self::Mutations => "controller_mutation_rate",
            Self::Connections => "connection_creation_rate",
        }
    }

    /// Those that an entity may have.
    pub fn all_for(entity: &QuotaEntity) -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|kind| (*kind == Self::Connections) != entity.ip.is_unnamed())
    }

    /// Checks a value as Kafka does. The error says what it must be.
    pub fn rate(self, value: f64) -> Result<Rate, String> {
        let is_whole_up_to = |most: f64| (1.0..=most).contains(&value) && value.fract() == 0.0;
        let (is_valid, wanted) = match self {
            Self::Produce | Self::Fetch => {
                (is_whole_up_to(i64::MAX as f64), "a whole number of bytes, 1 or more")
            }
            Self::RequestTime | Self::Mutations => (value > 0.0 && value.is_finite(), "a number above 0"),
            Self::Connections => (is_whole_up_to(i32::MAX.into()), "a whole number from 1 to 2147483647"),
        };
        if is_valid { Ok(Rate(value)) } else { Err(format!("{} must be {wanted}", self.key())) }
    }
}

/// A finite number above 0.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub struct Rate(pub f64);

impl Eq for Rate {}

impl Serialize for Rate {
    /// A byte rate is stored as an integer.
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let whole = self.0 as u64;
        if whole as f64 == self.0 { out.serialize_u64(whole) } else { out.serialize_f64(self.0) }
    }
}

pub type Quota = BTreeMap<QuotaKind, Rate>;
/// None is empty.
pub type Quotas = BTreeMap<Arc<QuotaEntity>, Arc<Quota>>;

/// The quota of one kind that applies to a client.
#[derive(Clone, Copy)]
pub struct AppliedQuota<'a> {
    pub rate: Rate,
    /// Whose use counts against it: that of a user, of a client id, or of the two together.
    pub shared_by: [Option<&'a str>; 2],
}

impl<'a> AppliedQuota<'a> {
    /// The most specific quota wins, and a user counts for more than a client id.
    pub fn find(quotas: &Quotas, user: &'a str, client_id: &'a str, kind: QuotaKind) -> Option<Self> {
        let choices = |name: &'a str| {
            [(Party::Named(name.into()), Some(name)), (Party::Default, Some(name)), (Party::Unnamed, None)]
        };
        choices(user).into_iter().find_map(|(user, by_user)| {
            choices(client_id).into_iter().find_map(|(client_id, by_client)| {
                let entity = QuotaEntity { user: user.clone(), client_id, ip: Party::Unnamed };
                Some(Self { rate: *quotas.get(&entity)?.get(&kind)?, shared_by: [by_user, by_client] })
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotas_apply_in_kafkas_order() {
        let order =
            [("u", "c"), ("u", "?"), ("u", ""), ("?", "c"), ("?", "?"), ("?", ""), ("", "c"), ("", "?")];
        let party = |name| match name {
            "" => Party::Unnamed,
            "?" => Party::Default,
            name => Party::Named(name.into()),
        };
        let mut quotas = Quotas::new();
        for (rate, (user, client_id)) in (1..).map(f64::from).map(Rate).zip(order.into_iter().rev()) {
            let entity = QuotaEntity { user: party(user), client_id: party(client_id), ip: Party::Unnamed };
            quotas.insert(entity.into(), Quota::from([(QuotaKind::Produce, rate)]).into());
            let applied = AppliedQuota::find(&quotas, "u", "c", QuotaKind::Produce).unwrap();
            assert_eq!(applied.rate, rate);
            assert_eq!(applied.shared_by.map(|name| name.is_none()), [user.is_empty(), client_id.is_empty()]);
            assert!(AppliedQuota::find(&quotas, "u", "c", QuotaKind::Fetch).is_none());
        }
    }
}
