//! The page at `/`, and the two documents that it keeps asking for. The page itself has no data in it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::LazyLock;

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use serde_json::json;

use super::health::Health;
use super::http::Response;
use super::snapshot::{Snapshot, presentable};
use crate::broker::coordinator::state_machine::GroupOutline;
use crate::io::clock::Instant;
use crate::io::thread;
use crate::metrics::{Durations, ShardMetrics};

const JSON: &str = "application/json";
/// The builder yields its CPU after this many rows, in case a shard is waiting for it.
const STRIDE_ROWS: usize = 256;

pub fn page() -> Response {
    let (style, script) = (include_str!("page.css"), include_str!("page.js"));
    let html = include_str!("page.html").replacen("/*style*/", style, 1).replacen("/*script*/", script, 1);
    let [style, script] =
        [style, script].map(|text| BASE64_STANDARD.encode(digest(&SHA256, text.as_bytes())));
    let allows = format!(
        "; style-src 'sha256-{style}'; script-src 'sha256-{script}'; connect-src 'self'; img-src data:; \
         require-trusted-types-for 'script'; trusted-types 'none'"
    );
    Response { allows: allows.into(), ..Response::ok("text/html; charset=utf-8", html) }
}

/// Counters, whose differences the page turns into rates and percentiles.
pub fn live(health: &Health) -> Response {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    let (shards, view) = (&health.metrics.shards, health.view.load());
    let sum = |read: fn(&ShardMetrics) -> u64| shards.iter().map(|shard| read(shard)).sum::<u64>();
    let cores = shards.iter().enumerate().map(|(index, shard)| {
        json!({
            "busyNs": shard.loop_stats.busy_ns.get(),
            "pollingNs": shard.loop_stats.polling_ns.get(),
            "stalls": shard.loop_stats.stalls.get(),
            "stuck": health.stuck_for(index).is_some(),
            "connections": shard.connections(),
            "partitions": shard.partitions.get(),
            "memory": shard.memory_used.get(),
            "budget": shard.memory_budget.get(),
        })
    });
    let apis = health.metrics.request_totals().into_iter().map(|totals| {
        (totals.api, json!({ "buckets": totals.durations.buckets[..], "errors": totals.errors }))
    });
    let document = json!({
        "seconds": ORIGIN.elapsed().as_secs_f64(),
        "started": format!("{:.9}", health.started),
        "version": env!("CARGO_PKG_VERSION"),
        "node": health.settings.node_id,
        "cluster": view.image.cluster_id_text(),
        "controller": view.controller,
        "unhealthy": health.check().err(),
        "unready": health.check_readiness().err(),
        "requests": sum(|it| it.requests.get()),
        "records": sum(|it| it.appended_records.get()),
        "written": sum(|it| it.appended_uring.get() + it.appended_pwrite.get()),
        "sent": sum(|it| {
            let paths = [&it.fetched_sendfile, &it.fetched_splice, &it.fetched_mmap, &it.fetched_copy];
            paths.iter().map(|bytes| bytes.get()).sum::<u64>() + it.fetched_memory.get()
        }),
        "cores": cores.collect::<Vec<_>>(),
        "boundsUs": Durations::bounds_us().collect::<Vec<_>>(),
        "apis": apis.collect::<BTreeMap<_, _>>(),
    });
    Response::ok(JSON, document.to_string())
}

#[derive(Serialize)]
struct GroupRow<'a> {
    name: Cow<'a, str>,
    state: &'a str,
    members: usize,
    clients: Vec<Cow<'a, str>>,
    /// For each topic: the lag that is known here, and the partitions whose lag is not.
    topics: BTreeMap<&'a str, (i64, usize)>,
}

fn group_row<'a>(group: &'a GroupOutline, snapshot: &'a Snapshot) -> GroupRow<'a> {
    let mut topics = BTreeMap::<_, (i64, usize)>::new();
    for &(partition, offset) in group.offsets.iter().filter(|(_, offset)| *offset >= 0) {
        let Some(topic) = snapshot.topic_name(partition) else { continue };
        let (lag, unknown) = topics.entry(topic).or_default();
        match snapshot.lag(partition, offset) {
            Some(more) => *lag = lag.saturating_add(more),
            None => *unknown += 1,
        }
    }
    let clients = group.clients.iter().map(|client| presentable(client)).collect();
    GroupRow { name: presentable(&group.id), state: &group.state, members: group.members, clients, topics }
}

/// The cluster's partitions, and this broker's groups and disks.
pub fn tables(snapshot: &Snapshot) -> Response {
    let image = &snapshot.view.image;
    let partitions = image.topics().flat_map(|topic| {
        topic.each_partition().map(move |(id, state)| {
            let here = snapshot.replica(id).map(|it| (it.log_end, it.high_watermark, it.bytes));
            let damaged =
                Vec::from_iter(state.replicas.iter().filter(|broker| image.is_damaged(id, **broker)));
            (&topic.name, id.1, state.leader, &state.replicas, &state.isr, here, damaged)
        })
    });
    let is_complete = !(snapshot.lacks_a_shard || snapshot.lacks_groups());
    let mut out = format!(r#"{{"complete":{is_complete}"#).into_bytes();
    list(&mut out, "disks", snapshot.disks.iter());
    list(&mut out, "partitions", partitions);
    list(&mut out, "groups", snapshot.groups.iter().map(|group| group_row(group, snapshot)));
    out.push(b'}');
    Response::ok(JSON, out)
}

fn list(out: &mut Vec<u8>, name: &str, rows: impl Iterator<Item = impl Serialize>) {
    use serde::Serializer;
    out.extend(format!(r#","{name}":"#).bytes());
    let rows = rows.zip(1usize..).map(|(row, count)| {
        if count.is_multiple_of(STRIDE_ROWS) {
            thread::yield_now();
        }
        row
    });
    serde_json::Serializer::new(out).collect_seq(rows).expect("rows are plain data");
}
