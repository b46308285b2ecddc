//! Everything that passes between cores. Messages from one sender arrive in the order sent.
//!
//! Their number is bounded by admission: each belongs to a request that holds memory on the core of
//! its connection until the answer is back.

use std::any::Any;
use std::io;
use std::sync::Arc;

use super::survey::{Survey, Surveyor};
use crate::broker::catalog::Catalog;
use crate::broker::coordinator;
use crate::broker::ids::PartitionKey;
use crate::broker::peer::Dialled;
use crate::broker::replica::{Completion, Covered, PartitionRequest, StoredPartition};
use crate::broker::reply::Reply;
use crate::config::TopicSettings;
use crate::io::channel::Sender;
use crate::io::net::{SocketAddr, TcpStream};
use crate::security::{Identity, Session, Tls};
use crate::storage::{Checked, LogError, Synced};

pub enum Message {
    /// For the core's partitions.
    Command(Command),
    Reply(Reply),
    Connection(Box<Accepted>),
    /// A connection with nothing in flight, from another core, and its fetch session.
    Moved(Box<Accepted>, Option<Box<dyn Any + Send>>),
    /// Take no more requests, and finish those in flight.
    Drain(WaitGuard),
}

impl From<Reply> for Message {
    fn from(reply: Reply) -> Self {
        Self::Reply(reply)
    }
}

impl From<Command> for Message {
    fn from(command: Command) -> Self {
        Self::Command(command)
    }
}

impl From<coordinator::Command> for Message {
    fn from(command: coordinator::Command) -> Self {
        Self::Command(Command::Coordinator(command))
    }
}

/// The outcome of a round of syncs for each log of one data directory.
pub type RoundEnded = Vec<((PartitionKey, Covered), Result<Synced, LogError>)>;

/// Held until a command has been carried out. Nothing is sent on it: its receiver waits until every copy is dropped.
pub type WaitGuard = Sender<()>;

pub struct Accepted {
    pub socket: TcpStream,
    pub peer: SocketAddr,
    /// Its index among the listeners.
    pub listener: usize,
    pub tls: Option<Box<Tls>>,
    pub admission: Admission,
}

/// A connection counts against the quotas of its listener and its address while it holds this.
pub type ConnectionPermit = Option<[Arc<()>; 2]>;

/// The outcome of a successful handshake.
pub struct Admission {
    pub identity: Arc<Identity>,
    /// `None` if its login holds for ever.
    pub session: Option<Session>,
    pub _permit: ConnectionPermit,
}

pub enum Command {
    Partition(PartitionKey, PartitionRequest),
    Coordinator(coordinator::Command),
    /// A job of a replica or a journal has ended.
    Completion(Completion),
    SyncRound(RoundEnded),
    Scrubbed(PartitionKey, Box<Checked>),
    /// A leader's name has been looked up.
    Resolved {
        leader: i32,
        dial: u64,
        found: io::Result<Dialled>,
    },
    Survey(Box<Survey>, Surveyor),
    /// The catalog that is about to be published.
    Follow(Arc<Catalog>, WaitGuard),
    /// A data directory has gone offline.
    DiskFailed(WaitGuard),
    Adopt(Vec<StoredPartition>, WaitGuard),
    Configure(Vec<(PartitionKey, TopicSettings)>, WaitGuard),
    /// Hand each partition back, once its I/O has finished.
    Release(Vec<PartitionKey>, Sender<StoredPartition>),
}
