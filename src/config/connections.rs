//! How many connections a broker takes, and how fast.

use super::given::Given;
use super::listeners::Listener;
use super::message::{ConfigError, quoted};
use super::security::prefixed;
use super::value::list_items;

const IN_ALL: &str = "max.connections";
const RATE: &str = "max.connection.creation.rate";
/// The limits that a listener may have for itself as well.
pub(super) const OF_A_LISTENER: [&str; 2] = [IN_ALL, RATE];
pub(super) const OVERRIDES: &str = "max.connections.per.ip.overrides";
pub(super) const PER_IP: &str = "max.connections.per.ip";
pub(super) const NOBODY: &str =
    "max.connections.per.ip is 0, which keeps everyone out; set max.connections.per.ip.overrides beside it";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConnectionLimits {
    pub in_all: usize,
    /// For each of the listeners for clients.
    pub per_listener: Vec<usize>,
    pub per_address: usize,
    /// By address or name.
    pub per_host: Vec<(String, usize)>,
    /// New connections a second, if there is a limit.
    pub rate: Option<u32>,
    pub rate_per_listener: Vec<Option<u32>>,
}

impl ConnectionLimits {
    pub(super) fn build(given: &Given, listeners: &[Listener]) -> Result<Self, ConfigError> {
        let of_listener = |listener: &Listener, name| {
            given.layers(&prefixed(&listener.name, name)).next().map_or(i32::MAX, |(value, _)| value.int())
        };
        let rate = |most: i32| (most < i32::MAX).then_some(most as u32);
        let per_host = given
            .get(OVERRIDES)
            .map(|(text, origin)| parse_overrides(text.text()).map_err(|problem| origin.error(problem)));
        let per_host = per_host.transpose()?.unwrap_or_default();
        if let Some((_, origin)) = given.get(PER_IP).filter(|(most, _)| most.int::<usize>() == 0)
            && per_host.is_empty()
        {
            return Err(origin.error(NOBODY));
        }
        Ok(Self {
            in_all: given.value(IN_ALL).int(),
            per_listener: listeners.iter().map(|one| of_listener(one, IN_ALL) as usize).collect(),
            rate: rate(given.value(RATE).int()),
            rate_per_listener: listeners.iter().map(|one| rate(of_listener(one, RATE))).collect(),
            per_address: given.value(PER_IP).int(),
            per_host,
        })
    }
}

pub(super) fn parse_overrides(text: &str) -> Result<Vec<(String, usize)>, String> {
    let parse = |item: &str| {
        let (host, count) = item.rsplit_once(':').filter(|(host, _)| !host.is_empty())?;
        Some((host.trim().trim_matches(['[', ']']).to_owned(), count.trim().parse().ok()?))
    };
    let malformed = |item| format!("{OVERRIDES} has {}, but each item must be host:count", quoted(item));
    list_items(text).map(|item| parse(item).ok_or_else(|| malformed(item))).collect()
}
