//! A client that keeps each reply under the name of its case.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::net::SocketAddr;

use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::Request;

use crate::support::*;
use crate::tree::Tree;

pub struct Probe {
    pub address: SocketAddr,
    /// The client for requests that set a case up, and whose replies are not compared.
    pub client: Client,
    /// By request, case and version.
    pub replies: BTreeMap<(String, String, i16), Tree>,
}

impl Probe {
    pub fn new(address: SocketAddr) -> Self {
        Self { address, client: Client::connect(address), replies: BTreeMap::new() }
    }

    pub fn connect(&self) -> Client {
        Client::connect(self.address)
    }

    /// Keeps the first reply for each case and version, so a scenario may repeat some.
    pub fn keep<R: Request>(&mut self, case: &str, version: i16, reply: &impl Debug) {
        let api = format!("{:?}", ApiKey::try_from(R::KEY).unwrap());
        self.replies.entry((api, case.to_owned(), version)).or_insert_with(|| Tree::of(reply));
    }

    /// A connection that closes is a reply too, and gives the default.
    pub fn ask<R: Request<Response: Debug + Default>>(
        &mut self,
        case: &str,
        request: &R,
        version: i16,
    ) -> R::Response {
        self.client.send(request, version);
        match self.client.read_frame() {
            Ok(frame) => {
                let reply = self.client.decode::<R>(frame, version);
                self.keep::<R>(case, version, &reply);
                reply
            }
            Err(error) => {
                assert!(!timed_out(&error), "no reply to {case} v{version}");
                self.keep::<R>(case, version, &"closed");
                self.client = self.connect();
                Default::default()
            }
        }
    }

    /// For a request that changes nothing, or the same each time.
    pub fn ask_all<R: Request<Response: Debug + Default>>(&mut self, case: &str, request: &R) {
        self.ask_from(R::VERSIONS.min, case, request);
    }

    pub fn ask_from<R: Request<Response: Debug + Default>>(&mut self, first: i16, case: &str, request: &R) {
        (first..=R::VERSIONS.max).for_each(|version| _ = self.ask(case, request, version));
    }

    /// Kafka answers before a change has taken effect, so a scenario must wait for it.
    #[track_caller]
    pub fn await_reply<R: Request>(&mut self, request: &R, is_done: impl Fn(R::Response) -> bool) {
        wait_until("a change takes effect", || is_done(self.client.call(request, R::VERSIONS.max)));
    }

    pub fn await_partitions(&mut self, topic: &Topic, partitions: i32) {
        for partition in 0..partitions {
            self.await_reply(&list_offsets_request(topic, partition, LATEST), |reply| {
                reply.topics[0].partitions[0].error_code == 0
            });
        }
    }

    pub fn create(&mut self, name: &str, partitions: i32, settings: &[&str]) -> Topic {
        let topic = self.client.create(name, partitions, settings);
        self.await_partitions(&topic, partitions);
        topic
    }
}
