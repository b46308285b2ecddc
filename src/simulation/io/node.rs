//! A production node as a simulated process: all of `spool serve` but signals, the panic hook and the logger.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use super::channel::{Sender, unbounded};
use super::{Machine, Process};
use crate::config;
use crate::node::{self, Milestone};

/// A simulated shard has no CPU to be pinned to or to poll on, and no io_uring.
const OVERRIDES: [&str; 3] = ["spool.io=threads", "spool.pin=false", "spool.spin.us=0"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Exit {
    Clean,
    Failed(String),
    Killed,
}

pub struct Node {
    process: Process<Result<(), String>>,
    milestones: Sender<Milestone>,
    is_ready: Rc<Cell<bool>>,
    is_stopping: Cell<bool>,
}

impl Node {
    /// `properties` is the text of its settings file.
    pub fn start(machine: Machine, properties: &str) -> Self {
        let loaded =
            config::load(Some(("server.properties", properties.as_bytes())), &OVERRIDES.map(Into::into));
        let ((milestones, inbox), is_ready) = (unbounded(), Rc::new(Cell::new(false)));
        let (its_milestones, its_is_ready) = (milestones.clone(), is_ready.clone());
        let process = machine.spawn("main", move || {
            let (settings, _) = loaded.map_err(|error| error.to_string())?;
            node::run(&Arc::new(settings), its_milestones, &inbox, |_| its_is_ready.set(true))
                .map_err(|error| error.to_string())
        });
        Self { process, milestones, is_ready, is_stopping: Cell::new(false) }
    }

    /// Whether it runs, and has said that it is ready.
    pub fn is_ready(&self) -> bool {
        self.is_ready.get() && self.process.is_running()
    }

    /// SIGTERM. As in production, only the first to a node that is ready stops it cleanly.
    pub fn terminate(&self) {
        if self.is_ready() && !self.is_stopping.replace(true) {
            let _ = self.milestones.try_send(Milestone::Signal("SIGTERM"));
        } else {
            self.process.kill();
        }
    }

    pub fn process(&self) -> &Process<Result<(), String>> {
        &self.process
    }

    /// `None` while it runs.
    pub fn exit(&self) -> Option<Exit> {
        match self.process.result() {
            _ if self.process.is_running() => None,
            Some(Ok(())) => Some(Exit::Clean),
            Some(Err(why)) => Some(Exit::Failed(why)),
            None => Some(Exit::Killed),
        }
    }
}
