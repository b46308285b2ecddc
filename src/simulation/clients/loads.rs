//! The loads that a seed picks from, each with its topic and its clients.

use std::rc::Rc;

use super::client::Client;
use super::consumer::consume;
use super::groups::{commit_and_delete, read_and_commit};
use super::producer::{MOST_IN_FLIGHT, Message, Producer};
use super::transactions::TransactionalProducer;
use crate::simulation::checks::{Rule, broken};
use crate::simulation::history::{Acks, Partition, Topic};
use crate::simulation::io::{Process, now, random};
use crate::simulation::plan::{one_in, pick};
use crate::simulation::world::World;

/// Every run also has an idempotent producer for [`Topic::Plain`], and a consumer of all topics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Load {
    AcksOne,
    Compaction,
    Retention,
    DeleteRecords,
    SoleReplica,
    BackgroundSync,
    FreshTopics,
    Transactions,
    Groups,
}

impl Load {
    pub const ALL: [Self; 9] = [
        Self::AcksOne,
        Self::Compaction,
        Self::Retention,
        Self::DeleteRecords,
        Self::SoleReplica,
        Self::BackgroundSync,
        Self::FreshTopics,
        Self::Transactions,
        Self::Groups,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::AcksOne => "load: acks=1",
            Self::Compaction => "load: compaction",
            Self::Retention => "load: retention",
            Self::DeleteRecords => "load: DeleteRecords",
            Self::SoleReplica => "load: a topic with one replica",
            Self::BackgroundSync => "load: a topic with spool.sync=background",
            Self::FreshTopics => "load: new topics",
            Self::Transactions => "load: transactions",
            Self::Groups => "load: groups",
        }
    }

    /// One seed in so many has it, besides those whose faults need it.
    pub fn odds(self) -> u64 {
        match self {
            Self::Transactions | Self::FreshTopics => 5,
            Self::BackgroundSync | Self::SoleReplica => 16,
            _ => 8,
        }
    }
}

/// The running clients.
pub struct Clients {
    world: Rc<World>,
    processes: Vec<(&'static str, Process<()>)>,
}

impl Clients {
    /// Creates the topics, and starts the loads of the plan.
    pub fn start(world: &Rc<World>) -> Self {
        let mut clients = Self { world: world.clone(), processes: Vec::new() };
        let plain = clients.create(Topic::Plain, pick(&[1, 2]));
        clients.spawn("producer", move |client| produce(client, &plain));
        for load in &world.plan.loads {
            clients.start_load(*load);
            world.cover(load.name());
        }
        clients.spawn("consumer", consume);
        clients
    }

    fn start_load(&mut self, load: Load) {
        match load {
            Load::AcksOne => {
                let plain = self.world.partitions_of(&[Topic::Plain]);
                self.spawn("acks=1", move |client| produce_with_acks_one(client, &plain));
            }
            Load::Compaction => {
                let compacted = self.create(Topic::Compacted, 1)[0];
                self.spawn("keyed producer", move |client| write_and_delete_keys(client, compacted));
            }
            Load::Retention => {
                let expiring = self.create(Topic::Expiring, 1);
                self.spawn("expiring producer", move |client| produce(client, &expiring));
            }
            Load::DeleteRecords => {
                let trimmed = self.create(Topic::Trimmed, 1)[0];
                self.spawn("trimming producer", move |client| produce_and_trim(client, trimmed));
            }
            Load::SoleReplica => self.start_lossy(Topic::Sole),
            Load::BackgroundSync => self.start_lossy(Topic::Background),
            Load::FreshTopics => self.spawn("topic maker", make_and_delete_topics),
            Load::Transactions => {
                for _ in 0..=random::below(2) {
                    self.spawn("transactional producer", |client| {
                        TransactionalProducer::new(client, one_in(2)).run()
                    });
                }
            }
            Load::Groups => self.spawn("committer", commit_and_delete),
        }
    }

    /// A topic that may lose records, with a group that must then skip none of the new ones.
    fn start_lossy(&mut self, topic: Topic) {
        let partition = self.create(topic, 1)[0];
        if one_in(2) {
            self.spawn("lossy producer", move |client| produce(client, &[partition]));
        }
        self.spawn("lossy acks=1", move |client| produce_with_acks_one(client, &[partition]));
        self.spawn("reading group", move |client| read_and_commit(client, partition));
    }

    fn create(&self, topic: Topic, count: i32) -> Vec<Partition> {
        let partitions = Client::new(&self.world).create_topic(topic, count);
        self.world.add_partitions(&partitions);
        partitions
    }

    fn spawn(&mut self, name: &'static str, main: impl FnOnce(Client) + 'static) {
        let client = Client::new(&self.world);
        let world = self.world.clone();
        let counted = move || {
            main(client);
            world.count_client(-1);
        };
        self.world.count_client(1);
        self.processes.push((name, self.world.clients_machine.spawn(name, counted)));
    }

    /// Each client finishes its step before it stops, so one that runs on has a request that never succeeds.
    pub fn check_stopped(&self) -> Result<(), String> {
        match self.processes.iter().find(|(_, process)| process.is_running()) {
            Some((name, _)) => Err(format!("the client \"{name}\" cannot finish its step")),
            None => Ok(()),
        }
    }
}

/// Writes a few batches to each partition with `acks=all`, and waits for that.
pub fn write_once(world: &Rc<World>, partitions: &[Partition]) {
    let mut producer = Producer::new(Client::new(world), Acks::All, 13);
    partitions.iter().for_each(|partition| producer.write(*partition, &Message::batches(2)));
}

fn produce(client: Client, partitions: &[Partition]) {
    let world = client.world.clone();
    let mut producer = Producer::new(client, Acks::All, pick(&[10, 13]));
    while world.goes_on() {
        producer.write(pick(partitions), &Message::batches(pick(&[1, 2, MOST_IN_FLIGHT])));
    }
}

fn produce_with_acks_one(client: Client, partitions: &[Partition]) {
    let world = client.world.clone();
    let mut producer = Producer::new(client, Acks::One, 10);
    while world.goes_on() {
        producer.offer(pick(partitions), &Message::batches(2));
    }
}

/// A deleted key is never written again, so a replica that has missed its tombstone keeps the key for ever.
fn write_and_delete_keys(client: Client, partition: Partition) {
    let world = client.world.clone();
    let (mut producer, mut live) = (Producer::new(client, Acks::All, 13), Vec::new());
    while world.goes_on() {
        let mut batch = Vec::new();
        for _ in 0..=random::below(3) {
            let position = random::below(8) as usize;
            if position >= live.len() {
                batch.push(Message::with_new_key());
                live.extend(batch.last().map(|message| message.key));
            } else if one_in(2) {
                batch.push(Message { key: live[position], is_tombstone: false });
            } else {
                batch.push(Message { key: live.remove(position), is_tombstone: true });
            }
        }
        producer.write(partition, &[batch]);
    }
}

fn produce_and_trim(client: Client, partition: Partition) {
    let world = client.world.clone();
    let mut producer = Producer::new(client, Acks::All, 13);
    while world.goes_on() {
        producer.write(partition, &Message::batches(2));
        let last = world.history().of(partition).acknowledgements.last().map_or(0, |it| it.offset);
        let before = (last + 1 - random::below(12) as i64).max(0);
        if one_in(3) && producer.client.delete_records(partition, before).is_err() {
            producer.client.forget();
        }
    }
}

/// Writes to each topic the moment that it exists, when its leader may not have opened it yet.
///
/// A producer that names topics by their ids lets a partition tell that it is new. With names, the partition has to go
/// by what it has refused, since the name has been used before.
fn make_and_delete_topics(client: Client) {
    let (world, uses_ids) = (client.world.clone(), one_in(2));
    let mut producer =
        Producer::new(client, Acks::All, if uses_ids { 13 } else { 10 }).pipelining_first_batches();
    loop {
        producer.set_identity(None);
        producer.init();
        let began = now();
        let partition = producer.client.create_topic(Topic::Fresh, 1)[0];
        if uses_ids && one_in(3) {
            let is_taken = producer.overtake_first_batch(partition) == Ok(true);
            // After a recorded loss a partition cannot know that it has never had the first batch.
            if is_taken && world.is_settled_since(began) {
                broken(Rule::ProducerOrder, format!("{partition} takes a second batch before the first"));
            }
        } else {
            producer.write(partition, &Message::batches(MOST_IN_FLIGHT));
        }
        if !(world.goes_on() && world.goes_on()) {
            return world.add_partitions(&[partition]);
        }
        producer.client.delete_topic(partition.topic_id);
        world.cover("topic deleted");
        if !uses_ids {
            producer.client.await_absence(partition);
        }
    }
}
