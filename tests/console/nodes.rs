//! A cluster whose nodes, numbered from 1, start and stop one by one, and the commands aimed at it.

use std::collections::BTreeMap;
use std::ops::Deref;

use serde_json::Value;

use crate::processes::Cluster;
use crate::support::{Broker, wait_until};

pub struct Nodes {
    pub cluster: Cluster,
    /// Has every node that ever ran as a bootstrap server, in order.
    all: Broker,
    addresses: BTreeMap<i32, String>,
    founders: Vec<i32>,
}

impl Deref for Nodes {
    type Target = Broker;

    fn deref(&self) -> &Broker {
        &self.all
    }
}

impl Nodes {
    /// Starts the first voters. `settings` has spaces between them.
    pub fn found(founders: i32, settings: &str) -> Self {
        let base = ["spool.cores=1", "auto.leader.rebalance.enable=false"];
        let mut nodes = Self {
            cluster: Cluster::new(&Vec::from_iter(base.into_iter().chain(settings.split_whitespace()))),
            all: Broker::at(String::new()),
            addresses: BTreeMap::new(),
            founders: (1..=founders).collect(),
        };
        nodes.start(&nodes.founders.clone());
        nodes
    }

    pub fn start(&mut self, ids: &[i32]) {
        self.start_with(ids, &[]);
    }

    /// Every node has both roles. One that is no founder joins as an observer.
    pub fn start_with(&mut self, ids: &[i32], settings: &[&str]) {
        let seeds = self.cluster.bootstrap_servers(&self.founders);
        ids.iter().for_each(|&id| {
            self.cluster.add(id, "broker,controller", &[&[seeds.as_str()], settings].concat())
        });
        self.cluster.start_nodes(ids);
        self.addresses.extend(ids.iter().map(|&id| (id, self.cluster.node(id).address().to_string())));
        self.all = Broker::at(Vec::from_iter(self.addresses.values().cloned()).join(","));
        self.await_brokers();
    }

    /// Returns once the node is fenced, which takes a quorum.
    pub fn kill(&mut self, id: i32) {
        self.cluster.kill(id);
        self.await_brokers();
    }

    /// Waits until the first bootstrap server that answers knows exactly which brokers run.
    pub fn await_brokers(&self) {
        self.await_status("the running brokers are live, and no others", |status| {
            let live =
                status["brokers"].as_array().unwrap().iter().filter(|broker| broker["fenced"] == false);
            live.map(|broker| broker["id"].as_i64().unwrap() as i32).eq(self.cluster.brokers())
        });
    }

    pub fn await_sync(&self) {
        self.await_status("every replica is in sync", |status| {
            status["under_replicated"] == Value::Array(Vec::new())
        });
    }

    #[track_caller]
    fn await_status(&self, what: &str, holds: impl Fn(&Value) -> bool) {
        wait_until(what, || {
            let status = self.run("cluster status --json");
            status.code == Some(0) && holds(&status.json())
        });
    }

    pub fn status(&self) -> Value {
        self.run("cluster status --json").json()
    }
}

/// One field of each item.
pub fn each(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}
