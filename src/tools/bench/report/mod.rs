//! Results as people read them: text for a terminal, and a page with plots.

mod html;
mod plot;

pub use self::html::Page;
pub use self::plot::{Series, percentiles};
use super::counters::shares;
use super::options::Kind;
use super::result::{Check, Host, Latency, RunResult};
use super::units::{count, figure, latency, size};
pub use crate::tools::table::Table;

/// Before each row of a table.
pub const INDENT: &str = "  ";

/// What `spool bench` prints.
pub fn run(result: &RunResult) -> String {
    let unit = if result.load.kind == Kind::Transactions { "commits/s" } else { "requests/s" };
    let mut flows = Table::new(["throughput     ", "records/s", "MB/s", unit], &[0]);
    for (label, flow) in [("produced", &result.produced), ("consumed", &result.consumed)] {
        if let Some(flow) = flow {
            let rates = [flow.records_per_second, flow.megabytes_per_second, flow.requests_per_second];
            flows.row(label, rates.map(figure));
        }
    }
    let mut text = format!("{}\n", result.load.describe());
    text += &format!("measured for {} s\n\n{}\n", figure(result.measured_seconds), flows.text(INDENT));
    if !result.latency.is_empty() {
        let mut latencies = Table::new(["latency        "].into_iter().chain(Latency::LABELS), &[0]);
        for (measure, values) in &result.latency {
            latencies.row(measure.title(), values.percentiles().map(latency));
        }
        text += &format!("{}\n", latencies.text(INDENT));
    }
    for (label, fact) in facts(result).into_iter().filter(|(_, fact)| !fact.is_empty()) {
        text += &format!("  {label:<15}  {fact}\n");
    }
    if !result.warnings.is_empty() {
        text.push('\n');
    }
    text.extend(result.warnings.iter().map(|warning| format!("warning: {warning}\n")));
    text
}

fn facts(result: &RunResult) -> [(&str, String); 7] {
    let (broker, generator) = (&result.broker, &result.generator);
    let of_a_cpu = |seconds: f64| format!("{:.0}% of a CPU", seconds * 100.0 / result.measured_seconds);
    let cold_reads = broker.disk_read_bytes.filter(|_| result.load.cold);
    let usage = [
        broker.cpu_seconds_per_gb.map(|cost| format!("{} CPU s/GB", figure(cost))),
        broker.cpu_seconds.map(of_a_cpu),
        broker.peak_memory_bytes.map(|bytes| format!("peak memory {}", size(bytes))),
        cold_reads.map(|bytes| format!("read {} from disk", size(bytes))),
    ];
    let counters = broker.counters.clone().unwrap_or_default();
    let back_end = broker.settings.as_ref().and_then(|all| all.get("spool.io").cloned());
    let busiest = format!("busiest thread {:.0}% busy", generator.busy * 100.0);
    [
        ("broker", usage.into_iter().flatten().collect::<Vec<_>>().join(", ")),
        ("spool.sync", broker.sync.clone().unwrap_or_default()),
        ("spool.io", back_end.unwrap_or_default()),
        ("append path", shares(&counters.append_bytes)),
        ("fetch path", shares(&counters.fetch_bytes)),
        ("generator", format!("{}, {busiest}", of_a_cpu(generator.cpu_seconds))),
        ("check", verdict(result)),
    ]
}

fn verdict(result: &RunResult) -> String {
    match result.load.kind {
        _ if !result.check.passed() => format!("FAILED: {}", faults(&result.check)),
        Kind::Transactions => "the end offsets match the records sent and their markers".to_owned(),
        Kind::Produce => "the end offsets match the records sent".to_owned(),
        _ => format!("{} records read: none lost, duplicated or out of order", count(result.check.read)),
    }
}

pub fn faults(check: &Check) -> String {
    let [lost, duplicated, out_of_order, corrupt] =
        [check.lost, check.duplicated, check.out_of_order, check.corrupt].map(count);
    format!("{lost} lost, {duplicated} duplicated, {out_of_order} out of order, {corrupt} corrupt")
}

pub fn host(host: &Host) -> String {
    let Host { name, kernel, cpu_model, cpus, memory_bytes } = host;
    format!("{name}: {cpus} × {cpu_model}, {}, Linux {kernel}", size(*memory_bytes))
}
