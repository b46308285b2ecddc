//! `/metrics`: the shards' counters, and then the state of the node, its replicas and its groups.

use super::health::Health;
use super::http::Response;
use super::snapshot::{DiskSpace, Snapshot, presentable};
use crate::broker::shard::ReplicaOutline;
use crate::cluster::metadata::{NO_LEADER, PartitionState};
use crate::io::{host, machine};
use crate::metrics::Exposition;
use crate::storage::Condition;

pub fn render(health: &Health, snapshot: &Snapshot) -> Response {
    let mut out = Exposition::default();
    health.metrics.render(&mut out);
    disks(health, snapshot, &mut out);
    node(health, snapshot, &mut out);
    cluster(health, snapshot, &mut out);
    process(health, &mut out);
    replicas(snapshot, &mut out);
    groups(snapshot, &mut out);
    Response::ok("text/plain; version=0.0.4; charset=utf-8", out.finish())
}

fn node(health: &Health, snapshot: &Snapshot, out: &mut Exposition) {
    let (version, cluster) = (env!("CARGO_PKG_VERSION"), snapshot.view.image.cluster_id_text());
    out.family("spool_node_info", "The node's version and ids.");
    out.sample(&[("version", &version), ("node", &health.settings.node_id), ("cluster_id", &cluster)], 1);
    out.single("spool_ready", "Whether /readyz passes.", u8::from(health.check_readiness().is_ok()));
    let stuck =
        (0..health.metrics.shards.len()).map(|shard| (shard, u8::from(health.stuck_for(shard).is_some())));
    let help = "Whether the shard has work and makes no turn, which fails /healthz.";
    out.by_label("spool_shard_stuck", help, "shard", stuck);
    out.family("spool_scrape_incomplete", "Whether this scrape lacks replicas or groups.");
    out.sample(&[("reason", &"silent_shard")], u8::from(snapshot.lacks_a_shard));
    out.sample(&[("reason", &"too_many_offsets")], u8::from(snapshot.lacks_groups()));
}

fn disks(health: &Health, snapshot: &Snapshot, out: &mut Exposition) {
    let mut family = |name, help, conditions: &[Condition]| {
        let found = health.disks.iter().map(|disk| (disk.dir(), disk.condition()));
        let all = found.chain(health.missing_dirs.iter().map(|path| (path.as_path(), Condition::Offline)));
        let samples =
            all.map(|(path, condition)| (path.display(), u8::from(conditions.contains(&condition))));
        out.by_label(name, help, "directory", samples)
    };
    family("spool_log_directory_offline", "1 if the data directory has failed.", &[Condition::Offline]);
    let full = [Condition::Full, Condition::Exhausted];
    family("spool_log_directory_full", "1 while the data directory has no room.", &full);
    let mut family = |name, help, read: fn(&DiskSpace) -> u64| {
        out.by_label(name, help, "directory", snapshot.disks.iter().map(|disk| (&disk.directory, read(disk))))
    };
    family("spool_disk_size_bytes", "The size of a data directory's file system.", |disk| disk.size);
    family("spool_disk_free_bytes", "What an ordinary user may still write there.", |disk| disk.free);
}

fn cluster(health: &Health, snapshot: &Snapshot, out: &mut Exposition) {
    let (image, controller, me) = (&snapshot.view.image, snapshot.view.controller, health.settings.node_id);
    let is_active = u8::from(controller == Some(me));
    out.single("spool_active_controller", "Whether this node is the active controller.", is_active);
    out.single("spool_controller_id", "The active controller's node id, or -1.", controller.unwrap_or(-1));
    out.single("spool_metadata_index", "The last entry of the metadata log that is applied.", image.index);
    out.family("spool_broker_fenced", "Whether a registered broker of the cluster is fenced.");
    image.brokers().for_each(|broker| out.sample(&[("broker", &broker.id)], u8::from(broker.fenced)));
    let partitions = image.topics().flat_map(|topic| &topic.partitions);
    let offline = partitions.filter(|state| state.leader == NO_LEADER).count();
    out.single("spool_offline_partitions", "Partitions of the cluster that have no leader.", offline);
    let offline = image.broker(me).map_or(0, |broker| broker.offline.len());
    out.single("spool_offline_replicas", "Replicas that this broker cannot write.", offline);
}

/// Under the names that Prometheus's client libraries give these.
fn process(health: &Health, out: &mut Exposition) {
    let cpu_seconds = host::process_cpu_time().as_secs_f64();
    out.single("process_cpu_seconds_total", "CPU time of all threads.", cpu_seconds);
    let started = health.started.as_second();
    out.single("process_start_time_seconds", "When the process started, since 1970.", started);
    if let Some(bytes) = host::resident_bytes() {
        out.single("process_resident_memory_bytes", "Resident memory, mapped segments included.", bytes);
    }
    if let Some(count) = host::open_descriptors() {
        out.single("process_open_fds", "Open descriptors.", count);
    }
    out.single("process_max_fds", "The limit on descriptors.", machine::descriptor_limit());
}

fn replicas(snapshot: &Snapshot, out: &mut Exposition) {
    let mut all = Vec::new();
    for topic in snapshot.view.image.topics() {
        for (id, state) in topic.each_partition() {
            all.extend(snapshot.replica(id).map(|replica| (&topic.name, id.1, replica, state)));
        }
    }
    let mut family = |name, help, read: fn(&ReplicaOutline, &PartitionState) -> Option<i64>| {
        out.family(name, help);
        for (topic, index, replica, state) in &all {
            let Some(value) = read(replica, state) else { continue };
            out.sample(&[("topic", topic), ("partition", index)], value);
        }
    };
    family("spool_replica_log_start_offset", "A replica's first offset.", |it, _| Some(it.log_start));
    family("spool_replica_log_end_offset", "The offset of its next record.", |it, _| Some(it.log_end));
    family("spool_replica_high_watermark", "The end of its committed records.", |it, _| {
        Some(it.high_watermark)
    });
    family("spool_replica_size_bytes", "The size of its segments.", |it, _| Some(it.bytes as i64));
    family("spool_partition_in_sync_replicas", "The size of the ISR of a partition led.", |it, state| {
        it.is_leader.then_some(state.isr.len() as i64)
    });
}

fn groups(snapshot: &Snapshot, out: &mut Exposition) {
    let named: Vec<_> = snapshot.groups.iter().map(|group| (presentable(&group.id), group)).collect();
    out.family("spool_group_members", "The members of a group that this broker coordinates.");
    named.iter().for_each(|(name, group)| out.sample(&[("group", name)], group.members));
    for (family, help, is_lag) in [
        ("spool_group_committed_offset", "Its committed offset.", false),
        ("spool_group_lag", "How far that is behind the watermark, if this broker has it.", true),
    ] {
        out.family(family, help);
        for (name, group) in &named {
            for &(partition, offset) in group.offsets.iter().filter(|(_, offset)| *offset >= 0) {
                let value = if is_lag { snapshot.lag(partition, offset) } else { Some(offset) };
                let Some((topic, value)) = snapshot.topic_name(partition).zip(value) else { continue };
                out.sample(&[("group", name), ("topic", &topic), ("partition", &partition.1)], value);
            }
        }
    }
}
