//! `spool tune`, on a made-up /proc and /sys. Only `check` ever sees the machine's own.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::Stdio;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::*;

const NVME: &str = "sys/devices/pci/block/nvme0n1";
const RECORD: &str = "var/lib/spool-tune/record";

/// Four CPUs and 64 GiB, as a distribution might leave them. The data is on a volume over two disks.
const FILES: &str = "
proc/sys/kernel/osrelease = 6.8.0-45-generic
proc/sys/kernel/random/boot_id = first
proc/sys/kernel/io_uring_disabled = 0
proc/sys/kernel/io_uring_group = -1
proc/self/status = Name:\tspool|Cpus_allowed_list:\t0-3
proc/self/limits = Max open files    1024    524288    files|Max locked memory    65536    8388608    bytes
proc/self/mountinfo = 1 0 0:30 / / rw,relatime - overlay overlay rw|2 1 252:0 / /my\\040data rw,noatime shared:1 - xfs /dev/dm-0 rw
proc/meminfo = MemTotal:  67108864 kB|SwapTotal:  1048576 kB|HugePages_Free:  0|Hugepagesize:  2048 kB
proc/sys/net/core/wmem_max = 212992
proc/sys/net/core/rmem_max = 212992
proc/sys/net/core/somaxconn = 4096
proc/sys/net/ipv4/tcp_wmem = 4096 16384 4194304
proc/sys/net/ipv4/tcp_rmem = 4096\t131072\t33554432
proc/sys/fs/pipe-max-size = 1048576
proc/sys/fs/pipe-user-pages-soft = 1024
proc/sys/fs/pipe-user-pages-hard = 0
proc/sys/vm/dirty_background_bytes = 0
proc/sys/vm/dirty_background_ratio = 10
proc/sys/vm/dirty_bytes = 0
proc/sys/vm/dirty_ratio = 20
proc/sys/vm/dirty_expire_centisecs = 3000
proc/sys/vm/swappiness = 60
sys/kernel/mm/transparent_hugepage/enabled = [always] madvise never
sys/kernel/mm/transparent_hugepage/defrag = always defer [madvise] never
sys/devices/system/cpu/online = 0-3
sys/devices/system/cpu/cpufreq/policy0/scaling_governor = powersave
sys/devices/system/cpu/cpufreq/policy2/scaling_governor = schedutil
sys/devices/pci/block/nvme0n1/queue/scheduler = [mq-deadline] kyber none
sys/devices/pci/block/nvme0n1/queue/rotational = 0
sys/devices/pci/block/nvme0n1/nvme0n1p2/partition = 2
sys/devices/pci/block/sda/queue/scheduler = mq-deadline [bfq] none
sys/devices/pci/block/sda/queue/rotational = 1
sys/devices/pci/block/sdb/queue/scheduler = mq-deadline [bfq] none
sys/devices/pci/card/virtio0/vendor = 0x1af4
sys/devices/pci/card/msi_irqs/40 = msix
sys/devices/pci/card/msi_irqs/41 = msix
sys/devices/pci/card/msi_irqs/42 = msix
sys/devices/pci/card/msi_irqs/43 = msix
proc/irq/40/virtio0-config = handler
proc/irq/40/smp_affinity_list = 0
proc/irq/41/smp_affinity_list = 0
proc/irq/42/smp_affinity_list = 0-3
proc/irq/42/effective_affinity_list = 0
proc/irq/43/smp_affinity_list = 0
sys/devices/system/cpu/cpu0/cpufreq -> ../cpufreq/policy0
sys/devices/system/cpu/cpu1/cpufreq -> ../cpufreq/policy0
sys/devices/system/cpu/cpu2/cpufreq -> ../cpufreq/policy2
sys/devices/system/cpu/cpu3/cpufreq -> ../cpufreq/policy2
sys/dev/block/252:0 -> ../../devices/dm-0
sys/devices/dm-0/slaves/nvme0n1p2 -> ../../pci/block/nvme0n1/nvme0n1p2
sys/devices/dm-0/slaves/sda -> ../../pci/block/sda
sys/class/net/eth0/device -> ../../../devices/pci/card/virtio0";

pub struct Machine(TempDir);

pub struct Outcome {
    pub code: i32,
    pub text: String,
}

impl Outcome {
    #[track_caller]
    pub fn says(self, code: i32, words: &[&str]) -> Self {
        let is_right = self.code == code && words.iter().all(|word| self.text.contains(word));
        assert!(is_right, "expected {code} and {words:?}, and got {}:\n{}", self.code, self.text);
        self
    }
}

impl Machine {
    pub fn new() -> Self {
        let machine = Self(TempDir::new().unwrap());
        FILES.trim().lines().for_each(|line| machine.set(line));
        machine
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    /// Takes a line of [`FILES`].
    pub fn set(&self, line: &str) {
        let path = self.path(line.split(' ').next().unwrap());
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let _ = fs::remove_file(&path);
        match line.split_once(" -> ") {
            Some((_, target)) => symlink(target, path).unwrap(),
            None => fs::write(path, line.split_once(" = ").unwrap().1.replace('|', "\n") + "\n").unwrap(),
        }
    }

    fn get(&self, path: &str) -> String {
        let text = fs::read_to_string(self.path(path)).unwrap();
        text.split(['[', ']']).nth(1).unwrap_or(text.trim()).to_owned()
    }

    fn values(&self) -> Vec<(&'static str, String)> {
        FILES
            .lines()
            .filter_map(|line| line.split_once(" = "))
            .map(|(path, _)| (path, self.get(path)))
            .collect()
    }

    fn answer(&self, words: &str, input: &str) -> Outcome {
        let mut command = spool_command();
        command.arg("tune").args(words.split(' ')).arg("--root").arg(self.0.path());
        command.env("KAFKA_LOG_DIRS", "/my data/spool");
        command.env("KAFKA_SOCKET_SEND_BUFFER_BYTES", "-1").env("KAFKA_SOCKET_RECEIVE_BUFFER_BYTES", "-1");
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
        let output = child.wait_with_output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        Outcome { code: output.status.code().unwrap(), text }
    }

    pub fn tune(&self, words: &str) -> Outcome {
        self.answer(words, "")
    }

    fn tuned() -> Self {
        let machine = Self::new();
        machine.tune("apply --yes").says(0, &[]);
        machine
    }
}

#[test]
fn apply_mends_what_check_finds_and_revert_undoes_it() {
    let machine = Machine::new();
    let before = machine.values();
    let report = machine.tune("check --json").says(0, &[]).text;
    let findings: Vec<Value> = serde_json::from_str(&report).unwrap();
    let warnings: Vec<_> = findings.iter().filter(|finding| finding["status"] == "warn").collect();
    assert!(warnings.iter().all(|finding| finding["reason"].is_string() && finding["remedy"].is_string()));
    assert_eq!(
        warnings.iter().map(|finding| finding["check"].as_str().unwrap()).collect::<Vec<_>>().join(" "),
        "socket-buffers pipes dirty-pages swap huge-pages io-scheduler io-scheduler cpu-governor irq-affinity"
    );
    machine.tune("check --strict").says(1, &["remedy: spool tune apply, or sysctl -w vm.swappiness=1"]);
    assert_eq!(machine.values(), before);

    machine.answer("apply", "y\n").says(0, &["NOW", "powersave", "[y/N]", "Changed 11 of 11"]);
    let changed = machine.values().into_iter().filter(|value| !before.contains(value));
    let pipe_pages = 5 * (32 << 20) / rustix::param::page_size();
    assert_eq!(
        changed.map(|(path, value)| format!("{path}={value}\n")).collect::<String>(),
        format!(
            "proc/sys/net/ipv4/tcp_wmem=4096 16384 16777216\n\
             proc/sys/fs/pipe-user-pages-soft={pipe_pages}\n\
             proc/sys/vm/dirty_background_bytes=268435456\n\
             proc/sys/vm/swappiness=1\n\
             sys/kernel/mm/transparent_hugepage/enabled=madvise\n\
             sys/devices/system/cpu/cpufreq/policy0/scaling_governor=performance\n\
             sys/devices/system/cpu/cpufreq/policy2/scaling_governor=performance\n\
             {NVME}/queue/scheduler=none\n\
             sys/devices/pci/block/sda/queue/scheduler=mq-deadline\n\
             proc/irq/42/smp_affinity_list=1\n\
             proc/irq/43/smp_affinity_list=2\n"
        )
    );
    machine.tune("check --strict").says(0, &["0 with a warning, 0 failed, 0 skipped"]);
    machine.tune("apply").says(0, &["nothing to change"]);

    // As the kernel does when the bytes are set. The ratio has to go back first.
    machine.set("proc/sys/vm/dirty_background_ratio = 0");
    let report = machine.tune("revert").says(0, &["dirty_background_ratio", "are back"]).text;
    assert!(report.find("background_ratio") < report.find("background_bytes"), "{report}");
    assert_eq!(machine.values(), before);
    assert!(!machine.path(RECORD).exists());
    machine.tune("revert").says(0, &["nothing to revert"]);
}

#[test]
fn nothing_changes_without_a_yes_or_without_a_record() {
    let machine = Machine::new();
    let before = machine.values();
    machine.tune("apply").says(1, &["swappiness", "add --yes"]);
    machine.answer("apply", "no\n").says(1, &["nothing was changed"]);
    machine.tune("apply --dry-run").says(0, &["swappiness", "Nothing was changed"]);
    machine.tune("revert").says(0, &["nothing to revert"]);
    assert!(!machine.path("var").exists());

    fs::create_dir_all(machine.path("var/lib/spool-tune/record.draft")).unwrap();
    machine.tune("apply --yes").says(1, &["record.draft", "nothing was changed"]);
    let lock = fs::File::open(machine.path("var/lib/spool-tune")).unwrap();
    lock.lock().unwrap();
    machine.tune("apply --yes").says(1, &["another `spool tune`"]);
    assert_eq!(machine.values(), before);
}

#[test]
fn a_second_apply_keeps_the_first_old_values() {
    let machine = Machine::new();
    let before = machine.values();
    machine.tune("apply --yes --skip irq-affinity,cpu-governor").says(0, &["7 of 7"]);
    machine.set("proc/sys/vm/swappiness = 100");
    machine.tune("apply --yes --override socket.send.buffer.bytes=4000000").says(0, &["wmem_max", "6 of 6"]);
    machine.tune("revert").says(0, &[]);
    assert_eq!(machine.values(), before);
}

#[test]
fn what_cannot_be_written_holds_up_nothing_else_and_stays_on_record() {
    let (machine, outside) = (Machine::new(), tempfile::NamedTempFile::new().unwrap());
    let before = machine.values();
    // Root may write any file, but `tune` follows no link out of its tree.
    let block = |value: &str| {
        fs::write(&outside, value).unwrap();
        machine.set(&format!("proc/sys/vm/swappiness -> {}", outside.path().display()));
    };
    block("60");
    machine.tune("apply --yes").says(1, &["cannot set /proc/sys/vm/swappiness", "Changed 10 of 11"]);
    assert_eq!(fs::read(&outside).unwrap(), b"60");
    machine.set("proc/sys/vm/swappiness = 60");
    machine.tune("apply --yes").says(0, &["Changed 1 of 1"]);

    machine.set("etc/other = 1");
    machine.set("proc/sys/vm/swappiness -> ../../../etc/other");
    machine.tune("revert").says(1, &["cannot set /proc/sys/vm/swappiness", "1 could not be restored"]);
    machine.set("proc/sys/vm/swappiness = 1");
    machine.tune("revert").says(0, &["swappiness"]);
    assert_eq!((machine.values(), machine.get("etc/other")), (before, "1".to_owned()));
}

#[test]
fn revert_minds_what_has_happened_since() {
    let machine = Machine::tuned();
    machine.set("proc/sys/vm/swappiness = 5");
    fs::remove_dir_all(machine.path(NVME)).unwrap();
    machine.tune("revert").says(1, &["changed since", "add --yes"]);
    assert_eq!(machine.get("proc/sys/vm/swappiness"), "5");
    machine.tune("revert --yes").says(0, &["nvme0n1/queue/scheduler is gone"]);
    assert_eq!(machine.get("proc/sys/vm/swappiness"), "60");

    for (apply_again, expected) in [(false, "nothing to revert: the host has restarted"), (true, "are back")]
    {
        let machine = Machine::tuned();
        machine.set("proc/sys/kernel/random/boot_id = second");
        machine.set("proc/sys/vm/swappiness = 30");
        if apply_again {
            machine.tune("apply --yes").says(0, &["1 of 1"]);
        }
        machine.tune("revert").says(0, &[expected]);
        assert_eq!(machine.get("proc/sys/vm/swappiness"), "30");
    }
}

#[test]
fn a_damaged_record_is_neither_used_nor_replaced() {
    let machine = Machine::tuned();
    let mut bytes = fs::read(machine.path(RECORD)).unwrap();
    bytes[40] ^= 1;
    fs::write(machine.path(RECORD), &bytes).unwrap();
    machine.set("proc/sys/vm/swappiness = 30");
    let before = machine.values();
    for words in ["revert --yes", "apply --yes"] {
        machine.tune(words).says(1, &["record is damaged", "checksum", "delete that file"]);
    }
    assert_eq!((machine.values(), fs::read(machine.path(RECORD)).unwrap()), (before, bytes));
}

#[test]
fn each_fault_is_named_with_its_remedy() {
    let mount = |own: &str, kind: &str| format!("proc/self/mountinfo = 1 0 0:9 / / {own} - {kind} none rw");
    for (line, code, words) in [
        ("proc/sys/kernel/osrelease = 5.4.0-1", 1, ["FAIL  io_uring", "newer kernel"]),
        ("proc/sys/kernel/io_uring_disabled = 2", 0, ["warn  io_uring", "io_uring_disabled=0"]),
        ("proc/sys/kernel/io_uring_disabled = 1", 0, ["only root", "io_uring_group"]),
        ("proc/self/limits = Max locked memory 0 unlimited bytes", 0, ["ok    memlock", "skip  descriptors"]),
        ("proc/self/limits = Max open files 1024 4096 files", 0, ["beyond 1536", "LimitNOFILE"]),
        ("proc/sys/net/core/somaxconn = 16", 0, ["ask for 50", "net.core.somaxconn=50"]),
        ("proc/sys/fs/pipe-max-size = 65536", 0, ["64 KiB each", "fs.pipe-max-size=1048576"]),
        ("proc/sys/vm/dirty_bytes = 104857600", 0, ["stopped at 100 MiB", "vm.dirty_ratio=20"]),
        ("proc/sys/vm/dirty_expire_centisecs = 60000", 0, ["600 s", "centisecs=3000"]),
        ("proc/meminfo = HugePages_Free: 512|Hugepagesize: 2048 kB", 0, ["1 GiB are set", "nr_hugepages"]),
        (
            "sys/kernel/mm/transparent_hugepage/defrag = [always] madvise",
            0,
            ["warn  huge", "hugepage/defrag"],
        ),
        (&mount("rw,noatime", "tmpfs"), 0, ["gone after a reboot", "skip  io-scheduler"]),
        (&mount("rw,noatime", "fuse.sshfs"), 0, ["local file system", "log.dirs"]),
        (&mount("ro,noatime", "ext4"), 1, ["FAIL  file-system", "read-only"]),
        (&mount("rw,nobarrier", "ext4"), 0, ["power cut", "remount,noatime"]),
        ("proc/77/comm = irqbalance", 0, ["ok    irq-affinity", "irqbalance"]),
    ] {
        let machine = Machine::new();
        machine.set(line);
        machine.tune("check").says(code, &words);
    }
    let machine = Machine::new();
    machine.tune("check --override log.dirs=/my").says(0, &["/my is on overlay"]);
    machine.tune("check --override socket.send.buffer.bytes=102400").says(0, &["fixed below", "-1"]);
}

#[test]
fn what_io_uring_needs_is_judged_by_the_kernel_and_by_spool_io() {
    let machine = Machine::new();
    for (release, verdict) in [("6.13.9", "ok  "), ("6.14.0", "warn"), ("7.2.5", "warn"), ("7.3.0", "ok  ")] {
        machine.set(&format!("proc/sys/kernel/osrelease = {release}"));
        machine.tune("check --override spool.cores=64").says(0, &["ok    memlock"]);
        machine.tune("check --override spool.cores=128").says(0, &[&format!("{verdict}  memlock")]);
    }
    machine.set("proc/sys/kernel/osrelease = 6.14.0");
    machine.set("proc/sys/kernel/io_uring_disabled = 2");
    machine.tune("check --override spool.io=uring").says(1, &["FAIL  io_uring", "io_uring_disabled=0"]);
    let on_threads = "check --override spool.io=threads --override spool.cores=128";
    machine.tune(on_threads).says(0, &["ok    io_uring", "ok    memlock"]);
}

#[test]
fn only_the_shards_cpus_are_sped_up_and_interrupts_leave_them() {
    let machine = Machine::new();
    machine.set("proc/9/task/9/status = Name:\tspool|Cpus_allowed_list:\t0-3");
    machine.tune("apply --yes --pid 9").says(1, &["process 9 is no running broker"]);
    machine.set("proc/9/task/10/status = Name:\tshard-0|Cpus_allowed_list:\t0");
    machine.set("proc/9/task/11/status = Name:\tshard-1|Cpus_allowed_list:\t1");
    fs::set_permissions(machine.path("proc/irq/43/smp_affinity_list"), fs::Permissions::from_mode(0o444))
        .unwrap();
    let plan = |flag| machine.tune(&format!("apply --dry-run {flag}")).says(0, &[]).text;
    assert_eq!(plan("--pid 9"), plan("--override spool.cores=2"));

    machine.tune("apply --yes --pid 9").says(0, &[]);
    assert_eq!(
        [41, 42, 43].map(|irq| machine.get(&format!("proc/irq/{irq}/smp_affinity_list"))),
        ["2", "3", "0"]
    );
    let governor = |cpu| machine.get(&format!("sys/devices/system/cpu/cpu{cpu}/cpufreq/scaling_governor"));
    assert_eq!([1, 2].map(governor), ["performance", "schedutil"]);
}

#[test]
fn hidden_or_senseless_files_are_skipped() {
    let machine = Machine::new();
    for nonsense in ["", "x y", "18446744073709551615"] {
        machine.values().iter().for_each(|(path, _)| machine.set(&format!("{path} = {nonsense}")));
        machine.tune("check").says(0, &["skip  file-system", "skip  memlock"]);
    }
    ["proc", "sys"].iter().for_each(|top| fs::remove_dir_all(machine.path(top)).unwrap());
    machine.tune("check").says(1, &["has no proc/sys", "--root"]);
    fs::create_dir_all(machine.path("proc/sys")).unwrap();
    machine.tune("check --strict").says(0, &["0 ok", "12 skipped"]);
    machine.tune("apply --yes").says(0, &["nothing to change"]);
}

#[test]
fn check_reads_a_running_broker_on_this_machine() {
    let broker = Broker::start(&["spool.cores=3"]);
    let mut command = spool_command();
    command.args(["tune", "check", "--pid", &broker.pid().to_string()]).current_dir(broker.setup.home());
    let report = String::from_utf8(command.output().unwrap().stdout).unwrap();
    assert!(
        report.contains("for the broker")
            && report.contains("spool.cores=3 needs")
            && report.contains(" 0 failed"),
        "{report}"
    );
}
