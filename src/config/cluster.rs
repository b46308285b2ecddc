//! The node's roles, where it finds the metadata quorum, and the times that the quorum goes by.

use super::cluster_id::{ClusterId, parse_id};
use super::given::Given;
use super::level::Level;
use super::listeners::{Listener, Listeners, join_host_port, split_host_port};
use super::message::{ConfigError, Origin, quoted};

const VOTERS: &str = "controller.quorum.voters";
const SERVERS: &str = "controller.quorum.bootstrap.servers";

/// A controller that the settings name. When all of them are empty, they found the cluster together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Seed {
    pub node_id: Option<i32>,
    /// As `host:port`.
    pub address: String,
}

/// `docs/settings.md` gives the meanings.
#[derive(Clone, Debug)]
pub struct ClusterSettings {
    /// The only cluster that the node may found or be in.
    pub id: Option<ClusterId>,
    /// The feature level above which this node keeps its cluster from rising.
    pub held_level: Option<Level>,
    pub is_broker: bool,
    pub is_controller: bool,
    pub listener: Option<Listener>,
    /// Without the one that is plainly this node.
    pub seeds: Vec<Seed>,
    /// The settings name this node among the controllers, or name none.
    pub is_seed: bool,
    /// As a newcomer, it asks to become a voter.
    pub asks_to_vote: bool,
    pub election_timeout_ms: i64,
    pub snapshot_bytes: usize,
    pub heartbeat_interval_ms: i64,
    pub session_timeout_ms: i64,
    /// `None` if leaders are not moved back.
    pub rebalance_interval_ms: Option<i64>,
    pub controlled_shutdown: bool,
    pub offsets_topic_replicas: usize,
}

impl ClusterSettings {
    /// Whether it is, or may become, one of several nodes.
    pub fn is_open_to_peers(&self) -> bool {
        self.listener.is_some() || !self.seeds.is_empty()
    }

    pub(super) fn build(
        given: &Given,
        node_id: i32,
        listeners: &Listeners,
        warnings: &mut Vec<String>,
    ) -> Result<Self, ConfigError> {
        let mut listener = listeners.controllers.first().cloned();
        let (mut seeds, origin) = seeds(given, warnings)?;
        let is_this_node = |seed: &Seed| match seed.node_id {
            Some(id) => id == node_id,
            None => listener.as_ref().is_some_and(|listener| is_reached_at(listener, &seed.address)),
        };
        let own = seeds.iter().position(is_this_node).map(|position| seeds.remove(position));
        let (is_seed, has_ids) = (own.is_some() || seeds.is_empty(), given.list(VOTERS).is_some());
        let is_controller =
            has_role(given, "controller").unwrap_or(is_seed || (!has_ids && listener.is_some()));
        let name = if has_ids { VOTERS } else { SERVERS };
        let problem = match (is_controller, is_seed) {
            (false, true) if own.is_some() => Some(format!(
                "process.roles lacks controller, but {name} names this node; add the role, or give it another id"
            )),
            (false, true) => {
                Some(format!("process.roles lacks controller, so {VOTERS} or {SERVERS} must be set"))
            }
            (false, false) if listener.is_some() => Some(format!(
                "{name} does not make this node a controller, but listeners has a controller listener; remove it"
            )),
            (true, false) if has_ids => Some(format!(
                "process.roles has controller, but {VOTERS} lacks this node; add it, or set {SERVERS} instead"
            )),
            (true, _) if listener.is_none() && !seeds.is_empty() => Some(format!(
                "{name} names other controllers, so this one needs a listener for them; add CONTROLLER://host:port \
                 to listeners, and set controller.listener.names=CONTROLLER"
            )),
            _ => None,
        };
        if let Some(problem) = problem {
            let causes: &[_] =
                if problem.starts_with("process.roles") { &["process.roles", name] } else { &[name] };
            return Err(given.origin_of(causes).error(problem));
        }
        if let Some(origin) = origin.filter(|_| seeds.len() + usize::from(own.is_some()) == 2 && has_ids) {
            warnings.push(format!(
                "{origin}: {VOTERS} names two voters, which survive no failure; use one or three"
            ));
        }
        // The others reach it where their settings say, so that is the address to store.
        if let Some((listener, own)) = listener.as_mut().zip(own.filter(|_| !seeds.is_empty())) {
            (listener.advertised_host, listener.advertised_port) = split_host_port(&own.address).unzip();
        }
        let (heartbeat_interval_ms, session_timeout_ms) =
            given.ordered("broker.heartbeat.interval.ms", "broker.session.timeout.ms", 1)?;
        let held_level = given.get("spool.feature.level").map(|(level, _)| Level(level.int()));
        let rebalances = given.value("auto.leader.rebalance.enable").bool();
        Ok(Self {
            id: cluster_id(given, held_level)?,
            held_level,
            is_broker: is_broker(given),
            is_controller,
            listener,
            seeds,
            is_seed,
            asks_to_vote: is_controller
                && ((has_ids && is_seed) || given.value("controller.quorum.auto.join.enable").bool()),
            election_timeout_ms: given.value("controller.quorum.election.timeout.ms").int(),
            snapshot_bytes: given.value("metadata.log.max.record.bytes.between.snapshots").int(),
            heartbeat_interval_ms: heartbeat_interval_ms.into(),
            session_timeout_ms: session_timeout_ms.into(),
            rebalance_interval_ms: rebalances.then(|| {
                given.value("leader.imbalance.check.interval.seconds").int::<i64>().saturating_mul(1000)
            }),
            controlled_shutdown: given.value("controlled.shutdown.enable").bool(),
            offsets_topic_replicas: given.value("offsets.topic.replication.factor").int(),
        })
    }
}

fn cluster_id(given: &Given, held_level: Option<Level>) -> Result<Option<ClusterId>, ConfigError> {
    let Some((text, origin)) = given.text("spool.cluster.id") else { return Ok(None) };
    let id = match held_level.filter(|level| *level < Level::NAMED_CLUSTERS) {
        Some(level) if parse_id(text).is_none() => {
            Err(format!("must be 16 bytes in base64 while spool.feature.level is {level}"))
        }
        _ => ClusterId::parse(text),
    };
    id.map(Some)
        .map_err(|problem| origin.error(format!("spool.cluster.id is {}, but {problem}", quoted(text))))
}

fn has_role(given: &Given, role: &str) -> Option<bool> {
    given.list("process.roles").map(|(roles, _)| roles.iter().any(|named| named == role))
}

pub(super) fn is_broker(given: &Given) -> bool {
    has_role(given, "broker").unwrap_or(true)
}

fn seeds<'a>(
    given: &'a Given,
    warnings: &mut Vec<String>,
) -> Result<(Vec<Seed>, Option<&'a Origin>), ConfigError> {
    if let (Some(_), Some((_, origin))) = (given.list(VOTERS), given.list(SERVERS)) {
        warnings.push(format!("{origin}: {SERVERS} is ignored: it does not apply, since {VOTERS} is set"));
    }
    let Some((name, (items, origin))) = [VOTERS, SERVERS].into_iter().find_map(|n| Some((n, given.list(n)?)))
    else {
        return Ok((Vec::new(), None));
    };
    let parse = |item: &str| {
        let (node_id, address) = match item.split_once('@') {
            Some((id, address)) if name == VOTERS => (Some(id.parse().ok().filter(|id| *id >= 0)?), address),
            None if name == SERVERS => (None, item),
            _ => return None,
        };
        let (host, port) = split_host_port(address).filter(|(host, _)| !host.is_empty())?;
        Some(Seed { node_id, address: join_host_port(&host, port) })
    };
    let mut seeds: Vec<Seed> = Vec::new();
    for item in items {
        let form = if name == VOTERS { "id@host:port" } else { "host:port" };
        let malformed = || origin.error(format!("{name} has {}, but each item must be {form}", quoted(item)));
        let seed = parse(item).ok_or_else(malformed)?;
        let is_same =
            |other: &Seed| other.address == seed.address || (name == VOTERS && other.node_id == seed.node_id);
        if seeds.iter().any(is_same) {
            let problem = format!("{name} has {}, whose id or address it has twice", quoted(item));
            return Err(origin.error(problem));
        }
        seeds.push(seed);
    }
    Ok((seeds, Some(origin)))
}

/// Names cannot be resolved here. A node that is named in another way finds that out when it connects to itself.
fn is_reached_at(listener: &Listener, address: &str) -> bool {
    let port = listener.advertised_port.unwrap_or(listener.port);
    let advertised = listener.advertised_host.as_ref().map(|host| join_host_port(host, port));
    let mut own = advertised.into_iter().chain([join_host_port(&listener.host, listener.port)]);
    own.any(|own| own.eq_ignore_ascii_case(address))
}
