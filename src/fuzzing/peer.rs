//! What a node takes from other nodes and from its metadata log.
//!
//! The first part's tag picks the parser. Envelopes go to one of two running nodes, with the tag as the pause
//! before each, so that they reach Raft and the controller.

use std::collections::VecDeque;
use std::sync::{Arc, LazyLock};

use kafka_protocol::messages::FetchResponse;
use kafka_protocol::messages::fetch_response::{EpochEndOffset, FetchableTopicResponse, PartitionData};
use uuid::Uuid;

use super::{part, parts};
use crate::cluster::controller::{Change, Move, NewPartitions, NewTopic, RegistrationRequest, TopicSelector};
use crate::cluster::membership::{Effect, Envelope, Event, Millis, Node, Request, Route, Start};
use crate::cluster::metadata::{Address, Image, Profile, decode_records, encode_records};
use crate::cluster::raft::{LogId, Store};
use crate::config::Settings;
use crate::protocol::apis::{Api, ApiKey};
use crate::protocol::frame::{PREFIX_LEN, RequestHeader};
use crate::protocol::replica_fetch::{self, ReplicaReply};

/// Tags 0 and 1 are for envelopes to that node.
const FRAMES: u8 = 2;
const RECORDS: u8 = 3;
const FETCH_REPLY: u8 = 4;
const PAUSE_MS: Millis = 50;

static NODES: LazyLock<[Arc<Settings>; 2]> = LazyLock::new(|| {
    [0, 1].map(|id| {
        let settings = [
            &format!("node.id={id}"),
            "process.roles=broker,controller",
            "listeners=PLAINTEXT://:9092,CONTROLLER://:9093",
            "controller.listener.names=CONTROLLER",
            "controller.quorum.voters=0@0:9093,1@1:9093",
            "spool.max.partitions=100",
        ];
        Arc::new(crate::config::load(None, &settings.map(String::from)).expect("they are valid").0)
    })
});

/// A node whose disk is a list, and never waits.
struct Machine {
    id: u8,
    node: Node,
    frames: Vec<Vec<u8>>,
    now: Millis,
    is_registered: bool,
    has_exited: bool,
    sent: VecDeque<Vec<u8>>,
}

fn load(frames: &[Vec<u8>]) -> Option<Store> {
    let mut store = Store::default();
    frames.iter().try_for_each(|frame| store.replay(frame)).ok()?;
    store.id().map(|_| store)
}

fn address(id: u8, port: u16) -> Address {
    Address { listener: port.to_string(), host: id.to_string(), port }
}

fn incarnation(id: u8) -> Uuid {
    Uuid::from_u128(10 + u128::from(id))
}

impl Machine {
    fn empty(id: u8) -> Self {
        let log = LogId { raft_id: 1 + u64::from(id), directory_id: Uuid::nil() };
        Self::start(id, vec![Store::default().start(log)]).expect("the frame is valid")
    }

    fn start(id: u8, frames: Vec<Vec<u8>>) -> Option<Self> {
        let start = Start {
            settings: NODES[usize::from(id)].clone(),
            address: Some(address(id, 9093)),
            incarnation: incarnation(id),
            cluster_id: Uuid::max(),
        };
        let (node, sent) = (Node::new(start, load(&frames)?), VecDeque::new());
        Some(Self { id, node, frames, now: 0, is_registered: false, has_exited: false, sent })
    }

    /// An empty envelope only lets the time pass.
    fn take(&mut self, pauses: u8, envelope: &[u8]) {
        self.now += PAUSE_MS * Millis::from(pauses);
        let route = Route::Dialled(address(1 - self.id, 9093).host_and_port());
        self.handle(Envelope::decode(envelope).ok().map(|envelope| Event::Received(route, envelope.into())));
    }

    fn handle(&mut self, event: Option<Event>) {
        let mut events = VecDeque::from_iter(event);
        for _ in 0..1000 {
            if self.has_exited {
                return;
            }
            events.drain(..).for_each(|event| self.node.handle(event, self.now));
            for effect in self.node.advance(self.now) {
                events.extend(self.carry_out(effect));
            }
            if self.node.is_caught_up() && !std::mem::replace(&mut self.is_registered, true) {
                let (incarnation, addresses) = (incarnation(self.id), vec![address(self.id, 9092)]);
                let profile = Profile { incarnation, rack: None, addresses };
                events.push_back(Event::Register(
                    RegistrationRequest { profile, ..RegistrationRequest::default() }.into(),
                ));
            }
            if events.is_empty() {
                return;
            }
        }
        panic!("the node writes without end");
    }

    fn carry_out(&mut self, effect: Effect) -> Option<Event> {
        match effect {
            Effect::Send(_, envelope) => {
                let mut bytes = Vec::new();
                envelope.encode(&mut bytes);
                self.sent.push_back(bytes);
            }
            Effect::Write(write) => {
                self.frames.retain(|_| !write.replaces_all);
                self.frames.extend(write.frames);
                return Some(Event::Written(write.number));
            }
            Effect::Reload => return load(&self.frames).map(|store| Event::Loaded(store.into())),
            Effect::Exit(_) => self.has_exited = true,
            Effect::Answer(..) | Effect::Close(_) | Effect::Probe(..) => {}
        }
        None
    }
}

pub fn run(input: &[u8]) {
    let mut parts = parts(input);
    match parts.next() {
        Some((id @ 0..FRAMES, _)) => {
            let mut machine = Machine::empty(id);
            parts.for_each(|(pauses, envelope)| machine.take(pauses, envelope));
        }
        Some((FRAMES, _)) => {
            let Some(mut machine) = Machine::start(0, parts.map(|(_, frame)| frame.into()).collect()) else {
                return;
            };
            (0..40).for_each(|_| machine.take(1, &[]));
        }
        Some((RECORDS, bytes)) => {
            let Ok(records) = decode_records(bytes) else { return };
            assert_eq!(decode_records(&encode_records(&records)).as_ref(), Ok(&records));
            Image::from_records(Image::from_records(records).to_records());
        }
        Some((_, frame)) => {
            let _ = ReplicaReply::parse(frame).and_then(|reply| {
                reply.each_partition(|told| crate::protocol::batch::batches(told.records).for_each(drop))
            });
        }
        None => {}
    }
}

fn changes() -> Vec<Change> {
    let topic = |name: &str, id| NewTopic {
        partitions: 1,
        replication_factor: 2,
        overrides: vec![("retention.ms".into(), Some("1".into()))],
        ..NewTopic::named(name.into(), Uuid::from_u128(id))
    };
    let moves = vec![Move { topic: "t".into(), index: 0, replicas: Some(vec![1]) }];
    vec![
        Change::CreateTopics(vec![topic("t", 1), topic("u", 2)]),
        Change::CreatePartitions(vec![NewPartitions { topic: "t".into(), count: 2, assignments: None }]),
        Change::Reassign { moves, may_change_factor: true },
        Change::ElectLeaders { unclean: false, partitions: vec![("t".into(), 1)] },
        Change::DeleteTopics(vec![TopicSelector::Name("u".into())]),
    ]
}

/// Two nodes found a cluster, and the second asks for changes. After each, all that either has heard is a seed.
pub fn seeds() -> Vec<Vec<u8>> {
    let (mut machines, mut heard) = ([0, 1].map(Machine::empty), [0, 1].map(|id| part(id, &[])));
    let (mut seeds, mut changes) = (Vec::new(), (1..).zip(changes()));
    for _ in 0..100 {
        let mut inbox = VecDeque::from([(0, 1, Vec::new()), (1, 1, Vec::new())]);
        while let Some((to, pauses, envelope)) = inbox.pop_front() {
            heard[to].extend(part(pauses, &envelope));
            machines[to].take(pauses, &envelope);
            inbox.extend(machines[to].sent.drain(..).map(|envelope| (1 - to, 0, envelope)));
        }
        if machines.iter().all(|machine| machine.node.broker_epoch().is_some()) {
            seeds.extend(heard.clone());
            let Some((number, change)) = changes.next() else { break };
            machines[1].handle(Some(Event::Ask(number, Request::Change { change, validate_only: false })));
        }
    }
    let image = machines[0].node.image();
    assert!(image.topic("t").is_some_and(|topic| topic.partitions.len() == 2) && image.topic("u").is_none());
    let frames = machines[0].frames.iter().flat_map(|frame| part(0, frame));
    seeds.push(part(FRAMES, &[]).into_iter().chain(frames).collect());
    seeds.push(part(RECORDS, &encode_records(&image.to_records())));

    let partition = PartitionData::default()
        .with_records(Some(super::batch::sealed(&[2; 70]).into()))
        .with_diverging_epoch(EpochEndOffset::default().with_epoch(3).with_end_offset(8));
    let topic = FetchableTopicResponse::default().with_partitions(vec![partition]);
    let api = Api::find(ApiKey::Fetch as i16).unwrap();
    let header = RequestHeader { api, version: replica_fetch::VERSION, correlation_id: 1 };
    let reply = header.encode_reply(&FetchResponse::default().with_responses(vec![topic])).unwrap();
    seeds.push(part(FETCH_REPLY, &reply[PREFIX_LEN..]));
    seeds
}
