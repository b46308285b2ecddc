//! The broker's role in a node: its shards, its partitions and its listeners, from their start to their stop.

use std::sync::Arc;

use arc_swap::ArcSwap;
use uuid::Uuid;

use super::replica_manager::{ReplicaManager, Update};
use super::shards::Layout;
use super::{Milestone, NodeError, broadcast, next, spawn};
use crate::broker::api::{BrokerHandle, Budget, ControllerRequest, Endpoint};
use crate::broker::catalog::Catalog;
use crate::broker::network::{self, Listeners};
use crate::broker::replica::Workers;
use crate::broker::shard::{Mailboxes, Message, Shared};
use crate::cluster::membership::{Event, Report};
use crate::cluster::metadata::{Image, Profile};
use crate::config::Settings;
use crate::io::channel::{Receiver, Sender};
use crate::io::net::TcpListener;
use crate::io::thread::JoinHandle;
use crate::io::{Backend, machine};
use crate::metrics::Metrics;
use crate::security::Security;
use crate::storage::{DataDirs, ShutdownRecord};

/// A broker whose shards run and whose ports are bound. The ports refuse clients, who then try another broker at once.
pub struct Prepared {
    broker: BrokerHandle,
    sockets: Vec<TcpListener>,
}

pub struct Serving {
    mailboxes: Mailboxes,
    listeners: Listeners,
    updates: Sender<Update>,
    manager: JoinHandle<Result<(), NodeError>>,
}

impl Prepared {
    pub fn new(
        settings: &Arc<Settings>,
        layout: &Layout,
        (metrics, security): (Arc<Metrics>, Arc<Security>),
        incarnation: Uuid,
        controller: Sender<ControllerRequest>,
        reports: Sender<Report>,
    ) -> Result<Self, NodeError> {
        let bound = settings.listeners.iter().map(|listener| network::bind(listener, settings));
        let (sockets, endpoints): (Vec<_>, Vec<_>) =
            bound.collect::<Result<Vec<_>, _>>()?.into_iter().unzip();
        let threads =
            |error| format!("cannot start threads: {error}; lower spool.cores or raise the process's limits");
        let mailboxes = Mailboxes::new(layout.shards()).map_err(threads)?;
        let workers = Workers::start(layout.shards()).map_err(threads)?;
        let backend = Backend::choose(settings.io, layout.shards())?;
        let memory_limit = machine::memory_limit().unwrap_or(usize::MAX);
        let broker = BrokerHandle {
            shared: Shared {
                settings: settings.clone(),
                backend,
                mailboxes,
                workers,
                throttles: Arc::default(),
                metrics,
                security,
                reports,
            },
            incarnation,
            producer_ids_made: Arc::default(),
            endpoints: endpoints.into(),
            catalog: Arc::new(ArcSwap::from_pointee(Catalog::new(settings.clone()))),
            controller,
            memory_share: Budget::choose_share(settings, layout.shards(), memory_limit),
            overdraft: Arc::default(),
            meters: Arc::default(),
        };
        layout.start(&broker)?;
        Ok(Self { broker, sockets })
    }

    pub fn handle(&self) -> &BrokerHandle {
        &self.broker
    }

    /// Opens the logs, registers, and then takes connections.
    pub(super) fn serve(
        self,
        dirs: DataDirs,
        image: &Arc<Image>,
        events: &Sender<Event>,
        (updates, update_queue): (Sender<Update>, Receiver<Update>),
        milestones: &Receiver<Milestone>,
    ) -> Result<Serving, NodeError> {
        let Self { broker, sockets } = self;
        let (settings, incarnation) = (broker.shared.settings.clone(), broker.incarnation);
        let mut addresses: Vec<_> = broker.endpoints.iter().map(Endpoint::address).collect();
        addresses.swap(0, settings.inter_broker_listener);
        let registered = image.broker(settings.node_id).map(|broker| broker.profile.incarnation);
        let record = ShutdownRecord::read(&dirs, machine::boot_id(), registered, incarnation)?;
        let mut manager = ReplicaManager::new(dirs, record, &broker.shared, broker.catalog.clone());
        let request =
            manager.recover(image, Profile { incarnation, rack: settings.rack.clone(), addresses })?;
        let manager = spawn("replica-manager", move || manager.run(&update_queue))?;
        // From its registration on, a refused connection means that the process is gone.
        for (socket, endpoint) in sockets.iter().zip(broker.endpoints.iter()) {
            network::listen(socket, endpoint, &settings)?;
        }
        events.send(Event::Register(request.into())).map_err(|_| "the control thread has ended")?;
        next(milestones)?;
        let mailboxes = broker.shared.mailboxes.clone();
        Ok(Serving { mailboxes, listeners: Listeners::start(sockets, &broker)?, updates, manager })
    }
}

impl Serving {
    pub fn stop(self) -> Result<(), NodeError> {
        let Self { mailboxes, listeners, updates, manager } = self;
        listeners.stop();
        broadcast(&mailboxes, Message::Drain);
        updates.send(Update::Stop).map_err(|_| "the replica manager has ended")?;
        manager.join().map_err(|_| "the replica manager has failed")?
    }
}
