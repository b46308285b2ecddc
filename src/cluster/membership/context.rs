//! What a node knows of itself and its cluster. Only `Node` changes it; the node's parts get it to read.

use std::sync::Arc;

use uuid::Uuid;

use super::{Identity, Millis, Release};
use crate::cluster::metadata::{Address, Founding, Image, Registration, id_text};
use crate::config::Settings;

pub(super) struct Context {
    pub settings: Arc<Settings>,
    pub me: Identity,
    pub release: Release,
    /// This node's controller listener.
    pub address: Option<Address>,
    /// Its index never goes back, though the quorum's may when the metadata log is reloaded.
    pub image: Arc<Image>,
    /// The Raft id and the term of the active controller, while this node hears from it.
    pub controller: Option<(u64, u64)>,
    /// The cluster of the first Raft message that came. A node without metadata takes them from no other.
    pub chosen_cluster: (Uuid, Option<Founding>),
    pub now: Millis,
}

impl Context {
    /// A node that was heard from after this time counts as running.
    pub fn alive_since(&self) -> Millis {
        self.now - self.settings.cluster.election_timeout_ms
    }

    pub fn is_alone(&self) -> bool {
        self.image.members().map(|member| member.raft_id).eq([self.me.raft_id])
    }

    /// The broker registration of the process `identity`, unless another process has the current one.
    pub fn registration_of(&self, identity: Identity) -> Option<&Registration> {
        self.image
            .broker(identity.node_id)
            .filter(|broker| broker.profile.incarnation == identity.incarnation)
    }

    pub fn cluster_id(&self) -> Uuid {
        if self.image.cluster_id().is_nil() { self.chosen_cluster.0 } else { self.image.cluster_id() }
    }

    /// The id in this node's messages. With `spool.cluster.id`, even an empty node refuses every other cluster.
    pub fn claimed_cluster_id(&self) -> Uuid {
        match &self.settings.cluster.id {
            Some(wanted) if self.cluster_id().is_nil() => wanted.uuid,
            _ => self.cluster_id(),
        }
    }

    /// A cluster's id for log lines. Only for its own cluster does a node know the name that users see.
    pub fn cluster_text(&self, id: Uuid) -> String {
        match &self.settings.cluster.id {
            _ if id == self.image.cluster_id() => self.image.cluster_id_text(),
            Some(wanted) if id == wanted.uuid => wanted.text.clone(),
            _ => id_text(id),
        }
    }

    pub fn founding(&self) -> Option<Founding> {
        if self.image.index == 0 { self.chosen_cluster.1 } else { self.image.founding() }
    }
}
