//! Measures what else takes the CPUs of the broker and the load: the hypervisor, and other processes.
//!
//! The kernel's own threads do not count, since they write the broker's pages and carry its packets.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::net::{ToSocketAddrs, UdpSocket};

use super::broker::Target;
use super::host::Process;
use super::result::Noise;

/// `PF_KTHREAD`, among a process's flags.
const KERNEL_THREAD: u64 = 0x0020_0000;

/// How long the calling thread has been ready to run, and waited for a CPU.
pub fn nanos_kept_from_cpu() -> Option<u64> {
    fs::read_to_string("/proc/thread-self/schedstat").ok()?.split(' ').nth(1)?.parse().ok()
}

/// Clock ticks of some CPUs.
#[derive(Default)]
struct CpuTicks {
    user: u64,
    steal: u64,
    all: u64,
}

struct ProcessTicks {
    name: String,
    user: u64,
    system: u64,
    last_cpu: usize,
}

struct Snapshot {
    cpus: CpuTicks,
    processes: HashMap<u32, ProcessTicks>,
}

fn parse_cpus(stat: &str, cpus: &BTreeSet<usize>) -> CpuTicks {
    let mut ticks = CpuTicks::default();
    for (cpu, fields) in stat.lines().filter_map(|line| line.strip_prefix("cpu")?.split_once(' ')) {
        let fields: Vec<u64> = fields.split(' ').map_while(|field| field.parse().ok()).take(8).collect();
        if let (Ok(cpu), [user, nice, .., steal]) = (cpu.parse(), &fields[..])
            && cpus.contains(&cpu)
        {
            ticks.user += user + nice;
            ticks.steal += steal;
            ticks.all += fields.iter().sum::<u64>();
        }
    }
    ticks
}

/// `None` for a kernel thread. The fields have the numbers of proc_pid_stat(5).
fn parse_process(stat: &str) -> Option<ProcessTicks> {
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
    let fields: Vec<&str> = rest.split(' ').collect();
    let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
    let ticks = ProcessTicks {
        name: name.to_owned(),
        user: field(14)?,
        system: field(15)?,
        last_cpu: field(39)? as usize,
    };
    (field(9)? & KERNEL_THREAD == 0).then_some(ticks)
}

impl Snapshot {
    fn take(cpus: &BTreeSet<usize>) -> Option<Self> {
        let processes = fs::read_dir("/proc").ok()?.flatten().filter_map(|entry| {
            let pid = entry.file_name().to_str()?.parse().ok()?;
            Some((pid, parse_process(&fs::read_to_string(entry.path().join("stat")).ok()?)?))
        });
        Some(Self {
            processes: processes.collect(),
            cpus: parse_cpus(&fs::read_to_string("/proc/stat").ok()?, cpus),
        })
    }
}

pub struct Watch {
    cpus: BTreeSet<usize>,
    /// The processes of the load and the broker. `None` if the broker is on this machine, and they are not known.
    own: Option<Vec<u32>>,
    before: Snapshot,
}

/// Only an address of this machine can be bound.
fn is_on_this_machine(address: &str) -> bool {
    address
        .to_socket_addrs()
        .into_iter()
        .flatten()
        .any(|resolved| UdpSocket::bind((resolved.ip(), 0)).is_ok())
}

impl Watch {
    pub fn start(target: &Target) -> Option<Self> {
        let cpus =
            Process::current().cpus()?.into_iter().chain(target.cpus.iter().flatten().copied()).collect();
        let is_hidden =
            target.processes.is_empty() && target.bootstrap.iter().any(|at| is_on_this_machine(at));
        let own = target.processes.iter().chain([&Process::current()]).map(|process| process.0).collect();
        Some(Self { before: Snapshot::take(&cpus)?, cpus, own: (!is_hidden).then_some(own) })
    }

    pub fn finish(self, kept_from_cpu: impl Iterator<Item = f64>) -> Option<Noise> {
        let after = Snapshot::take(&self.cpus)?;
        Some(Noise { load_kept_from_cpu: kept_from_cpu.reduce(f64::max), ..self.until(&after)? })
    }

    fn until(&self, after: &Snapshot) -> Option<Noise> {
        let all = after.cpus.all.checked_sub(self.before.cpus.all).filter(|ticks| *ticks > 0)? as f64;
        let steal = after.cpus.steal.saturating_sub(self.before.cpus.steal) as f64 / all;
        let Some(own) = &self.own else { return Some(Noise { steal, ..Noise::default() }) };
        let used = |pid: &u32, of: fn(&ProcessTicks) -> u64| {
            let ticks = |snapshot: &Snapshot| snapshot.processes.get(pid).map_or(0, of);
            ticks(after).saturating_sub(ticks(&self.before))
        };
        let others =
            after.processes.iter().filter(|(pid, it)| !own.contains(pid) && self.cpus.contains(&it.last_cpu));
        let others: Vec<_> =
            others.map(|(pid, it)| (used(pid, |it| it.user + it.system), &it.name)).collect();
        let seen: u64 = others.iter().map(|(ticks, _)| ticks).sum();
        // This has the processes that have ended, and those of other containers, though only their user time.
        let own_user: u64 = own.iter().map(|pid| used(pid, |it| it.user)).sum();
        let other_user = after.cpus.user.saturating_sub(self.before.cpus.user).saturating_sub(own_user);
        let busiest = others.into_iter().max().filter(|(ticks, _)| *ticks > other_user / 4);
        Some(Noise {
            steal,
            other_load: Some((seen.max(other_user) as f64 / all).min(1.0)),
            busiest_process: busiest.map(|(_, name)| name.clone()),
            load_kept_from_cpu: None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of CPUs 0 and 1, with each process as its id, name, flags, user and system ticks, and CPU.
    fn snapshot(stat: &str, processes: &[(u32, &str, u64, u64, u64, usize)]) -> Snapshot {
        let processes = processes.iter().filter_map(|(pid, name, flags, user, system, cpu)| {
            let line = format!(
                "{pid} ({name}) R 1 1 1 0 -1 {flags} 0 0 0 0 {user} {system} {}{cpu} 0",
                "0 ".repeat(23)
            );
            Some((*pid, parse_process(&line)?))
        });
        Snapshot { cpus: parse_cpus(stat, &[0, 1].into()), processes: processes.collect() }
    }

    #[test]
    fn steal_and_other_processes_count_on_the_cpus_in_use_and_the_kernel_does_not() {
        let watch = |own| Watch { cpus: [0, 1].into(), own, before: snapshot("", &[]) };
        let stat = "cpu  9 9 9 9 9 9 9 9\ncpu0 40 0 50 0 0 0 0 10 0 0\ncpu1 20 0 70 0 0 0 0 10 0 0\ncpu2 99 0 0 0 0 0 0 99";
        let known =
            [(1, "spool", 0, 30, 60, 0), (2, "kworker", KERNEL_THREAD, 0, 50, 1), (3, "far", 0, 99, 0, 2)];
        let noise = watch(Some(vec![1])).until(&snapshot(stat, &known)).unwrap();
        assert_eq!((noise.steal, noise.other_load, noise.busiest_process), (0.1, Some(0.15), None));

        let after = snapshot(stat, &[&known[..], &[(4, "a) (b", 0, 10, 40, 1)]].concat());
        let noise = watch(Some(vec![1])).until(&after).unwrap();
        assert_eq!((noise.other_load, noise.busiest_process.as_deref()), (Some(0.25), Some("a) (b")));
        assert_eq!(watch(None).until(&after).unwrap().other_load, None);
    }
}
