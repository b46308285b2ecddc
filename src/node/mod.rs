//! One broker process: its start, its threads and its stop.

mod control;
mod hosting;
pub mod logger;
mod metrics_listener;
mod opening;
mod parallel;
mod shards;

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use arc_swap::ArcSwap;
use crossbeam::channel::{Receiver, bounded, unbounded};

use crate::config::Settings;
use crate::log::DataDirs;
use crate::metadata::id_text;
use crate::metrics::Metrics;
use crate::runtime::host;
use crate::server::{self, Acceptor, Broker};
use crate::shard::{Catalog, Done, Mailboxes, Message, Shared, Workers};
use control::MetadataLog;
use hosting::{Hosting, Order};
use shards::Layout;

/// Why the broker could not start or stop, and what to do about it.
pub type NodeError = Box<dyn std::error::Error + Send + Sync>;

/// Serves until SIGTERM or SIGINT. Call it before the process has other threads.
pub fn serve(settings: Settings) -> Result<(), NodeError> {
    let started = Instant::now();
    host::prepare()?;
    stop_the_process_on_panic();
    let is_ready = Arc::new(AtomicBool::new(false));
    let stop_signal = watch_signals(is_ready.clone())?;
    let logger = logger::start_relay()?;

    let settings = Arc::new(settings);
    let dirs = DataDirs::open(&settings.log_dirs, settings.node_id)?;
    let bound = settings.listeners.iter().map(|listener| server::bind(listener, &settings));
    let (sockets, endpoints): (Vec<_>, Vec<_>) = bound.collect::<Result<Vec<_>, _>>()?.into_iter().unzip();
    let layout = Layout::choose(&settings)?;
    let metrics = Arc::new(Metrics::new(layout.shards()));
    let scrape =
        settings.metrics_listener.as_ref().map(|address| metrics_listener::start(address, metrics.clone()));
    let scrape = scrape.transpose()?;
    let metadata = MetadataLog::open(dirs.home(), settings.node_id)?;

    let threads =
        |error| format!("cannot start threads: {error}; lower spool.cores or raise the process's limits");
    let (mailboxes, workers) =
        (Mailboxes::new(layout.shards()).map_err(threads)?, Workers::start(layout.shards()));
    let shared = Shared {
        settings: settings.clone(),
        mailboxes,
        workers: workers.map_err(threads)?,
        metrics,
        reports: unbounded().0,
    };
    let ((controller, decisions), (orders, order_queue)) = (unbounded(), unbounded());
    let (cluster_id, catalog, overdraft) = (
        id_text(dirs.home().cluster_id),
        Arc::new(ArcSwap::from_pointee(Catalog::new(settings.clone()))),
        Arc::default(),
    );
    let broker = Broker {
        shared: shared.clone(),
        cluster_id,
        endpoints: endpoints.into(),
        catalog,
        controller,
        overdraft,
    };
    layout.start(&broker)?;
    let summary = summary(&broker, &layout, &dirs, scrape);

    let mut hosting = Hosting::new(dirs, shared.clone(), broker.catalog.clone());
    hosting.recover(metadata.image())?;
    let hosting = spawn("hosting", move || hosting.run(&order_queue))?;
    let its_orders = orders.clone();
    spawn("controller", move || metadata.run(&settings, &decisions, &its_orders))?;
    let acceptor = Acceptor::start(sockets, broker)?;
    is_ready.store(true, Ordering::SeqCst);
    tracing::info!("started in {} ms", started.elapsed().as_millis());
    // Nobody may be reading standard output, which is no reason to stop.
    let _ = writeln!(std::io::stdout(), "{summary}ready");

    tracing::info!("stopping on {}", stop_signal.recv()?);
    acceptor.stop();
    wait_for_all(|done| {
        shared.mailboxes.shards().for_each(|id| shared.mailboxes.post((id, Message::Drain(done.clone()))))
    });
    orders.send(Order::Stop).map_err(|_| "the partitions' thread has ended")?;
    let outcome = hosting.join().map_err(|_| "the partitions' thread has failed")?;
    logger.flush();
    outcome.inspect(|()| tracing::info!("stopped cleanly"))
}

fn summary(
    broker: &Broker,
    layout: &Layout,
    dirs: &DataDirs,
    scrape: Option<std::net::SocketAddr>,
) -> String {
    let settings = &broker.shared.settings;
    let version = env!("CARGO_PKG_VERSION");
    let mut lines =
        vec![format!("spool {version}, node {} of cluster {}", settings.node_id, broker.cluster_id)];
    for server::Endpoint { name, bound, host, port } in broker.endpoints.iter() {
        lines.push(format!("listening on {bound} ({name}, advertised as {host}:{port})"));
    }
    lines.extend(scrape.map(|address| format!("metrics on {address}")));
    lines.push(format!("cores: {layout}"));
    lines.extend(dirs.all().iter().map(|dir| format!("data directory: {}", dir.path().display())));
    lines.push(format!("fetch path: {}, append path: {}", settings.fetch_path, settings.append_path));
    lines.iter().map(|line| format!("{line}\n")).collect()
}

fn spawn<T: Send + 'static>(
    name: &str,
    main: impl FnOnce() -> T + Send + 'static,
) -> Result<std::thread::JoinHandle<T>, NodeError> {
    let thread = std::thread::Builder::new().name(name.into()).spawn(main);
    thread.map_err(|error| format!("cannot start the {name} thread: {error}").into())
}

/// Lets `hand_out` give away copies of a [`Done`], and waits until all are dropped.
fn wait_for_all(hand_out: impl FnOnce(&Done)) {
    let (done, all_done) = bounded(0);
    hand_out(&done);
    drop(done);
    let _ = all_done.recv();
}

/// The first signal to a ready broker stops it cleanly. Any other ends the process at once, which is
/// as safe as `kill -9`.
fn watch_signals(is_ready: Arc<AtomicBool>) -> Result<Receiver<&'static str>, NodeError> {
    let (sender, receiver) = bounded(1);
    spawn("signals", move || {
        let mut signal = host::wait_for_stop_signal();
        if is_ready.load(Ordering::SeqCst) && sender.send(signal).is_ok() {
            signal = host::wait_for_stop_signal();
        }
        tracing::warn!("stopping at once on {signal}; the next start recovers");
        std::process::exit(1);
    })?;
    Ok(receiver)
}

/// A broker with one dead shard is worse than a dead broker.
fn stop_the_process_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}
