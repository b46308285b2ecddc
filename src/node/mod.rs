//! One process: its start, its threads and its stop.

mod control;
mod disks;
mod links;
pub mod logger;
mod metadata_log;
mod monitor;
mod parallel;
mod replica_manager;
mod serving;
mod shards;

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use uuid::Uuid;

use crate::broker::api::Endpoint;
use crate::broker::network;
use crate::broker::shard::{Mailboxes, Message, WaitGuard};
use crate::cluster::membership::{Event, Start};
use crate::cluster::metadata::{Image, id_text};
use crate::config::{Level, Settings, choice_name};
use crate::io::channel::{Receiver, Sender, bounded, unbounded};
use crate::io::clock::{Duration, Instant};
use crate::io::{host, random, thread};
use crate::metrics::Metrics;
use crate::security::{Security, check_listeners};
use crate::storage::{Condition, DataDirs};
use control::Wiring;
use monitor::{Health, Phase, Watchdog};
pub use parallel::in_parallel;
use serving::Prepared;
use shards::Layout;

/// Why the node could not start, go on or stop, and what to do about it.
pub type NodeError = Box<dyn std::error::Error + Send + Sync>;

/// What the main thread waits for, in this order.
pub enum Milestone {
    /// The node is in its cluster, and has its metadata.
    CaughtUp(Arc<Image>),
    /// The broker is registered, and its replicas have their roles.
    Serving,
    Signal(&'static str),
    /// Other nodes have taken over what they can.
    Left,
    /// The node must stop at once. It may come at any time.
    Failed(String),
    /// The metadata log's disk has failed. A node that serves does a controlled shutdown first.
    DiskFailed(String),
}

fn next(milestones: &Receiver<Milestone>) -> Result<Milestone, NodeError> {
    match milestones.recv()? {
        Milestone::Failed(why) | Milestone::DiskFailed(why) => Err(why.into()),
        milestone => Ok(milestone),
    }
}

/// Serves until SIGTERM or SIGINT. Call it before the process has other threads.
pub fn serve(settings: Settings) -> Result<(), NodeError> {
    let started = Instant::now();
    host::prepare()?;
    stop_the_process_on_panic();
    let (is_ready, (milestone, milestones)) = (Arc::new(AtomicBool::new(false)), unbounded());
    watch_signals(is_ready.clone(), milestone.clone())?;
    logger::start_relay()?;
    let outcome = run(&Arc::new(settings), milestone, &milestones, |summary| {
        is_ready.store(true, Ordering::SeqCst);
        tracing::info!("started in {} ms", started.elapsed().as_millis());
        // Nobody may be reading standard output, which is no reason to stop.
        let _ = writeln!(std::io::stdout(), "{}\nready", summary.join("\n"));
    });
    logger::flush();
    outcome.inspect(|()| tracing::info!("stopped cleanly"))
}

/// All of a node that does not concern the process as a whole.
pub fn run(
    settings: &Arc<Settings>,
    milestone: Sender<Milestone>,
    milestones: &Receiver<Milestone>,
    ready: impl FnOnce(Vec<String>),
) -> Result<(), NodeError> {
    let (dirs, incarnation) = (DataDirs::open(&settings.log_dirs, settings.node_id)?, random::uuid());
    let layout = settings.cluster.is_broker.then(|| Layout::choose(settings)).transpose()?;
    let metrics = Arc::new(Metrics::new(layout.as_ref().map_or(0, Layout::shards)));
    let security = start_security(settings, &metrics)?;
    let ((request, requests), (report, reports), (updates, update_queue)) =
        (unbounded(), unbounded(), unbounded());
    let broker = layout.as_ref().map(|layout| {
        Prepared::new(settings, layout, (metrics.clone(), security.clone()), incarnation, request, report)
    });
    let broker = broker.transpose()?;
    let handle = broker.as_ref().map(Prepared::handle);
    disks::start(&dirs, settings, handle.map(|it| &it.shared.mailboxes), &updates, &milestone)?;
    let health = Health::new(settings.clone(), metrics, &dirs, handle);
    let scrape =
        settings.metrics_listener.as_ref().map(|it| monitor::start(it, health.clone())).transpose()?;
    let for_peers = settings.cluster.listener.as_ref().map(|listener| {
        network::bind(listener, settings)
            .and_then(|bound| network::listen(&bound.0, &bound.1, settings).map(|()| bound))
    });
    let (peer_socket, peer_endpoint) = for_peers.transpose()?.unzip();

    let address = peer_endpoint.as_ref().map(Endpoint::address);
    let cluster_id = settings.cluster.id.as_ref().map_or_else(new_cluster_id, |id| id.uuid);
    let start = Start { settings: settings.clone(), address, incarnation, cluster_id };
    let watchdog = Watchdog::new(health.clone());
    let (level, levels) = unbounded();
    let wiring = Wiring {
        requests,
        reports,
        updates: updates.clone(),
        milestones: milestone,
        watchdog,
        levels: broker.is_none().then_some(level),
    };
    let events = control::start(start, dirs.primary(), (peer_socket, security.controller.clone()), wiring)?;
    let Milestone::CaughtUp(image) = next(milestones)? else { unreachable!("it is the first") };

    let (version, cluster_id) = (env!("CARGO_PKG_VERSION"), image.cluster_id_text());
    if let Some(wanted) =
        settings.cluster.id.as_ref().filter(|id| id.uuid != image.cluster_id()).map(|id| &id.text)
    {
        let remedy = "correct or remove the id, or set log.dirs to an empty directory";
        return Err(format!(
            "CLUSTER_ID or spool.cluster.id is {wanted}, but this node's data belongs to cluster {cluster_id}; {remedy}"
        )
        .into());
    }
    for closed in check_listeners(&settings.security, image.users())? {
        tracing::error!("{closed}");
    }
    let mut summary = vec![format!("spool {version}, node {} of cluster {cluster_id}", settings.node_id)];
    for Endpoint { name, bound, host, port } in
        handle.iter().flat_map(|it| it.endpoints.iter()).chain(&peer_endpoint)
    {
        summary.push(format!("listening on {bound} ({name}, advertised as {host}:{port})"));
    }
    summary.extend(scrape.map(|address| format!("metrics on {address}")));
    summary.extend(layout.iter().map(|layout| format!("cores: {layout}")));
    summary.extend(dirs.all().iter().map(|dir| format!("data directory: {}", dir.path().display())));
    if let Some(backend) = handle.map(|it| &it.shared.backend) {
        let (fetch, append) = (choice_name(settings.fetch_path), choice_name(settings.append_path));
        summary.push(format!("file I/O: {backend}, fetch path: {fetch}, append path: {append}"));
    }

    let serving = match broker {
        Some(broker) => Some(broker.serve(dirs, &image, &events, (updates, update_queue), milestones)?),
        // The thread keeps the directories, and with them their locks.
        None => {
            raise_level(&dirs, image.level());
            spawn("feature-level", move || levels.iter().for_each(|level| raise_level(&dirs, level)))
                .map(|_| None)?
        }
    };
    drop(image);
    health.enter(Phase::Serving);
    logger::expect_clients();
    ready(summary);

    let (cause, outcome) = match milestones.recv()? {
        Milestone::Signal(signal) => (signal, Ok(())),
        Milestone::DiskFailed(why) => ("the failure of its disk", Err(why.into())),
        Milestone::Failed(why) => return Err(why.into()),
        _ => unreachable!("the others come earlier or later"),
    };
    health.enter(Phase::Stopping);
    tracing::info!("stopping on {cause}");
    if settings.cluster.controlled_shutdown {
        events.send(Event::Leave).map_err(|_| "the control thread has ended")?;
        next(milestones)?;
    }
    outcome.and(serving.map_or(Ok(()), serving::Serving::stop))
}

/// Records the feature level in each directory. One where that fails goes on with the earlier formats.
fn raise_level(dirs: &DataDirs, level: Level) {
    for dir in dirs.all().iter().filter(|dir| dir.disk.condition() != Condition::Offline) {
        dir.raise_level(level).unwrap_or_else(|error| tracing::warn!(target: "spool::repeated", "{error}"));
    }
}

/// Keystores are reloaded when their contents change, which also covers a symbolic link that gets a new target.
fn start_security(settings: &Settings, metrics: &Metrics) -> Result<Arc<Security>, NodeError> {
    let security = Arc::new(Security::new(settings, &metrics.security)?);
    if security.has_tls() {
        let security = security.clone();
        spawn("certificates", move || {
            loop {
                thread::sleep(Duration::from_secs(1));
                security.reload();
            }
        })?;
    }
    Ok(security)
}

/// Tools would take an id that starts with a dash for a flag.
fn new_cluster_id() -> Uuid {
    std::iter::repeat_with(random::uuid)
        .find(|id| !id_text(*id).starts_with('-'))
        .expect("the iterator is endless")
}

fn spawn<T: Send + 'static>(
    name: &str,
    main: impl FnOnce() -> T + Send + 'static,
) -> Result<thread::JoinHandle<T>, NodeError> {
    let thread = thread::Builder::new().name(name.into()).spawn(main);
    thread.map_err(|error| format!("cannot start the {name} thread: {error}").into())
}

/// Lets `hand_out` give away copies of a [`WaitGuard`], and waits until all are dropped.
fn wait_for_all(hand_out: impl FnOnce(&WaitGuard)) {
    let (done, all_done) = bounded(0);
    hand_out(&done);
    drop(done);
    let _ = all_done.recv();
}

/// Sends each shard a message, and waits until all have carried it out.
fn broadcast(mailboxes: &Mailboxes, message: impl Fn(WaitGuard) -> Message) {
    wait_for_all(|done| mailboxes.shards().for_each(|shard| mailboxes.post((shard, message(done.clone())))));
}

/// The first signal to a ready broker stops it cleanly. Any other ends the process at once, which is
/// as safe as `kill -9`.
fn watch_signals(is_ready: Arc<AtomicBool>, milestones: Sender<Milestone>) -> Result<(), NodeError> {
    spawn("signals", move || {
        let mut signal = host::wait_for_stop_signal();
        if is_ready.load(Ordering::SeqCst) && milestones.send(Milestone::Signal(signal)).is_ok() {
            signal = host::wait_for_stop_signal();
        }
        tracing::warn!("stopping at once on {signal}; the next start recovers");
        std::process::exit(1);
    })?;
    Ok(())
}

/// A broker with one dead shard is worse than a dead broker.
fn stop_the_process_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if logger::is_json() {
            logger::log_fatal(panic)
        } else {
            report(panic)
        }
        std::process::abort();
    }));
}
