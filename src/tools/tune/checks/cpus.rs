//! The CPUs of the shards: their speed, and the interrupts that they take.

use std::collections::{BTreeMap, BTreeSet};

use super::{Broker, Finding, Host, or_skip};
use crate::tools::tune::finding::Change;

/// Interrupts move to the CPUs without a shard only if there is one for this many shards. Fewer would be overloaded.
const SHARDS_PER_SPARE: usize = 8;

pub fn governor(host: &Host, broker: &Broker) -> Vec<Finding> {
    // CPUs that share a clock share the folder.
    let policy = |cpu| host.resolve(format!("/sys/devices/system/cpu/cpu{cpu}/cpufreq"));
    let (mut governors, mut changes) = (BTreeSet::new(), Vec::new());
    for policy in broker.cpus.iter().filter_map(policy).collect::<BTreeSet<_>>() {
        let path = policy.join("scaling_governor");
        let Some(governor) = host.value(&path) else { continue };
        if governor != "performance" {
            changes.push(Change::new(path.to_string_lossy(), "performance"));
        }
        governors.insert(governor);
    }
    let found = format!("the shards' CPUs have {}", Vec::from_iter(governors.iter().cloned()).join(" and "));
    let reason = "a CPU that has slowed down between requests serves the next ones slowly";
    or_skip(
        (!governors.is_empty()).then(|| Finding::unless(changes, found, reason)),
        "the kernel does not set the CPUs' speed, as in most virtual machines",
    )
}

pub fn irq_affinity(host: &Host, broker: &Broker) -> Vec<Finding> {
    let is_process = |name: &String| name.parse::<u32>().is_ok();
    let is_balancer =
        |pid: String| host.value(format!("/proc/{pid}/comm")).is_some_and(|name| name == "irqbalance");
    if host.list("/proc").into_iter().filter(is_process).any(is_balancer) {
        return vec![Finding::ok("irqbalance spreads the interrupts, and would undo any change")];
    }
    let online = host.cpus("/sys/devices/system/cpu/online").unwrap_or_else(|| broker.cpus.clone());
    let spare: Vec<_> = online.iter().copied().filter(|cpu| !broker.cpus.contains(cpu)).collect();
    let (targets, aim) = match spare.len() * SHARDS_PER_SPARE >= broker.cpus.len() {
        true => (spare, "the CPUs without a shard"),
        false => (online, "all CPUs"),
    };
    let mut seen = BTreeSet::new();
    let judge = |card: String| {
        let device = format!("/sys/class/net/{card}/device");
        // Cards may share a device.
        let irqs: Vec<_> =
            interrupts(host, &device).into_iter().filter(|irq| seen.insert(irq.number)).collect();
        if irqs.is_empty()
            || host.value(format!("/sys/class/net/{card}/operstate")).as_deref() == Some("down")
        {
            return None;
        }
        let used = irqs.iter().map(|irq| irq.cpu).collect::<BTreeSet<_>>();
        let used = Vec::from_iter(used.iter().map(usize::to_string)).join(",");
        let near = host.cpus(format!("{device}/local_cpulist")).unwrap_or_default();
        let change = |(irq, cpu)| Change::new(format!("/proc/irq/{irq}/smp_affinity_list"), cpu);
        Some(Finding::unless(
            spread(&irqs, &targets, &near).into_iter().map(change),
            format!("the interrupts of {card}, {} in all, go to CPU {used}", irqs.len()),
            &format!(
                "a shard that takes more interrupts than the others falls behind; they belong evenly on {aim}"
            ),
        ))
    };
    or_skip(
        host.list("/sys/class/net").into_iter().filter_map(judge),
        "/sys shows no network card's interrupts",
    )
}

struct Irq {
    number: u32,
    cpu: usize,
    /// False for the managed interrupts, which the kernel places by itself.
    is_movable: bool,
}

/// A card's interrupts that carry traffic.
fn interrupts(host: &Host, device: &str) -> Vec<Irq> {
    // A virtio card's interrupts belong to its parent device.
    let names =
        [format!("{device}/msi_irqs"), format!("{device}/../msi_irqs")].map(|folder| host.list(folder));
    let read = |name: &String| {
        let (number, folder) = (name.parse().ok()?, format!("/proc/irq/{name}"));
        let is_for_control =
            |handler: &String| ["config", "async", "mgmnt", "misc"].iter().any(|w| handler.contains(w));
        let path = format!("{folder}/smp_affinity_list");
        let allowed = host.cpus(&path).filter(|_| !host.list(&folder).iter().any(is_for_control))?;
        // One of the allowed CPUs gets all interrupts. A change of that CPU shows only after the next one.
        let cpu = match allowed[..] {
            [only] => only,
            _ => *host.cpus(format!("{folder}/effective_affinity_list"))?.first()?,
        };
        Some(Irq { number, cpu, is_movable: host.is_changeable(&path) })
    };
    let mut irqs: Vec<_> =
        names.iter().find(|names| !names.is_empty()).into_iter().flatten().filter_map(read).collect();
    irqs.sort_by_key(|irq| irq.number);
    irqs
}

/// The fewest moves after which only `targets` have interrupts, and none more than its share. Of equals, a CPU
/// that is `near` the card is taken.
fn spread(irqs: &[Irq], targets: &[usize], near: &[usize]) -> Vec<(u32, usize)> {
    let mut loads: BTreeMap<_, _> = targets.iter().map(|cpu| (*cpu, 0)).collect();
    let share = irqs.len().div_ceil(targets.len());
    let (movable, fixed): (Vec<_>, Vec<_>) = irqs.iter().partition(|irq| irq.is_movable);
    let mut misplaced = Vec::new();
    for irq in fixed.into_iter().chain(movable) {
        match loads.get_mut(&irq.cpu) {
            Some(load) if *load < share => *load += 1,
            _ if irq.is_movable => misplaced.push(irq.number),
            _ => {}
        }
    }
    let place = |irq| {
        let (cpu, load) = loads.iter_mut().min_by_key(|(cpu, load)| (**load, !near.contains(cpu)))?;
        *load += 1;
        Some((irq, *cpu))
    };
    misplaced.into_iter().filter_map(place).collect()
}
