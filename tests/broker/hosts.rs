//! Hosts that allow little: no io_uring, little locked memory, a cgroup's limit on memory, small pipes.

use std::os::unix::process::CommandExt;
use std::{fs, io};

use rustix::pipe::{PipeFlags, fcntl_setpipe_size, pipe_with};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::set_no_new_privs;

use crate::startup::assert_says;
use crate::support::*;
use crate::thread_limit::leave_root;

type Confine = fn() -> io::Result<()>;

const SETUP: libc::c_long = libc::SYS_io_uring_setup;
const ENTER: libc::c_long = libc::SYS_io_uring_enter;
const REGISTER: libc::c_long = libc::SYS_io_uring_register;
const EPERM: u32 = libc::SECCOMP_RET_ERRNO | libc::EPERM as u32;
const ENOSYS: u32 = libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32;
const ENOMEM: u32 = libc::SECCOMP_RET_ERRNO | libc::ENOMEM as u32;

/// Answers the calls with the numbers from `FIRST` to `LAST` with `ACTION`, as a container's seccomp profile does.
fn forbid<const FIRST: libc::c_long, const LAST: libc::c_long, const ACTION: u32>() -> io::Result<()> {
    let step = |code: u32, jt, jf, k| libc::sock_filter { code: code as u16, jt, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JGE | libc::BPF_K, 0, 2, FIRST as u32),
        step(libc::BPF_JMP | libc::BPF_JGT | libc::BPF_K, 1, 0, LAST as u32),
        step(libc::BPF_RET | libc::BPF_K, 0, 0, ACTION),
        step(libc::BPF_RET | libc::BPF_K, 0, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    set_no_new_privs(true)?;
    // SAFETY: `program` and the steps that it points to outlive the call, which copies them.
    match unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn output_under(confine: Confine, words: &str) -> (bool, String) {
    let (mut command, home) = (spool_command(), Setup::new(&[]));
    command.args(words.split(' ')).current_dir(home.home());
    // SAFETY: it only makes system calls, which is allowed between fork and exec.
    let output = unsafe { command.pre_exec(confine) }.output().unwrap();
    (output.status.success(), String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}

/// Whether a broker that is not confined gets io_uring here.
fn has_io_uring() -> bool {
    Setup::new(&["spool.io=uring"]).try_start().is_ok()
}

/// With syncs, and with a range that is large enough to be spliced.
fn writes_and_reads(broker: &Broker) {
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let sent = client.fill(&topic, 0, 3, 300_000);
    assert_eq!(client.read_values(&topic, 0), sent);
}

#[test]
fn whichever_call_of_io_uring_is_refused_auto_says_so_once_and_runs_on_threads() {
    let refusals: [(Confine, &str); 6] = [
        // Docker's default profile, and Podman's.
        (forbid::<SETUP, REGISTER, EPERM>, "seccomp.json"),
        (forbid::<SETUP, REGISTER, ENOSYS>, "seccomp.json"),
        // As by kernel.io_uring_disabled.
        (forbid::<SETUP, SETUP, EPERM>, "io_uring_disabled"),
        (forbid::<ENTER, ENTER, EPERM>, "seccomp.json"),
        (forbid::<REGISTER, REGISTER, EPERM>, "seccomp.json"),
        // As by a kernel that counts rings as locked memory.
        (forbid::<SETUP, SETUP, ENOMEM>, "ulimit -l"),
    ];
    let has_io_uring = has_io_uring();
    for (confine, remedy) in refusals {
        let remedy = if has_io_uring { remedy } else { "to get it" };
        let broker = Setup::new(&[]).unset("spool.io").confined(confine).start();
        assert_says(&broker.stdout(), &["file I/O: threads"]);
        writes_and_reads(&broker);
        let setup = broker.setup.clone();
        let log = broker.stop_for_log();
        let said: Vec<_> = log.lines().filter(|line| line.contains("io_uring")).collect();
        assert!(matches!(said[..], [line] if line.contains("threads") && line.contains(remedy)), "{log}");

        assert_says(&setup.set("spool.io=uring").refusal(), &["io_uring", remedy, "spool.io=auto"]);
        let (passed, report) = output_under(confine, "tune check");
        assert!(passed && report.contains("warn  io_uring") && report.contains("threads"), "{report}");
        let (passed, report) = output_under(confine, "tune check --override spool.io=uring");
        assert!(!passed && report.contains("FAIL  io_uring"), "{report}");
    }
}

#[test]
fn threads_make_no_call_of_io_uring() {
    let fatal = forbid::<SETUP, REGISTER, { libc::SECCOMP_RET_KILL_PROCESS }>;
    let broker = Setup::new(&["spool.io=threads"]).confined(fatal).start();
    writes_and_reads(&broker);
    assert!(!broker.stop_for_log().contains("io_uring"));
    assert!(output_under(fatal, "tune check --override spool.io=threads").0);
}

#[test]
fn the_load_generator_runs_without_io_uring_and_says_what_it_measured() {
    let load = "bench end-to-end --warmup 0s --duration 200ms --rate 1000 --dir .";
    let (passed, report) = output_under(forbid::<SETUP, REGISTER, EPERM>, load);
    assert!(
        passed && report.lines().any(|line| line.split_whitespace().eq(["spool.io", "threads"])),
        "{report}"
    );
}

fn lock_at_most<const KIB: u64>() -> io::Result<()> {
    let limit = Some(getrlimit(Resource::Memlock).maximum.unwrap_or(u64::MAX).min(KIB << 10));
    setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit })?;
    leave_root()
}

#[test]
fn an_ordinary_user_starts_64_shards_under_any_limit_on_locked_memory_and_keeps_none_locked() {
    let keeps_io_uring =
        has_io_uring() && getrlimit(Resource::Memlock).maximum.is_none_or(|bytes| bytes >= 8 << 20);
    let limits: [(Confine, bool); 4] = [
        (lock_at_most::<0>, false),
        (lock_at_most::<64>, false),
        (lock_at_most::<512>, false),
        (lock_at_most::<8192>, keeps_io_uring),
    ];
    for (confine, needs_io_uring) in limits {
        let broker = Setup::new(&["spool.cores=64", "spool.io=auto"]).confined(confine).start();
        writes_and_reads(&broker);
        assert!(!needs_io_uring || broker.stdout().contains("file I/O: io_uring"), "{}", broker.stderr());
        assert_eq!(broker.thread_status("VmPin")[0], "0 kB");
    }
}

#[test]
fn an_idle_shard_takes_under_a_megabyte() {
    let [one, many] =
        ["spool.cores=1", "spool.cores=64"].map(|cores| Broker::start(&[cores]).resident_bytes());
    assert!((many - one) / 63 < 1_000_000, "{one} bytes with one shard, and {many} with 64");
}

/// Shows the process `./proc` as /proc, in a mount namespace of its own.
fn see_made_up_proc() -> io::Result<()> {
    let none = std::ptr::null();
    // SAFETY: the calls take flags, and strings that are static.
    let failed = unsafe {
        libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNS) != 0
            || libc::mount(c"proc".as_ptr(), c"/proc".as_ptr(), none, libc::MS_BIND, none.cast()) != 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// With the hierarchy mounted at `./cg`, from its group `root`.
fn in_cgroup(kind: &str, root: &str, own: &str, files: &[(&str, &str)]) -> Setup {
    let setup = Setup::new(&["spool.cores=2"]).confined(see_made_up_proc);
    let mount = format!("30 20 0:26 {root} {}/cg rw shared:4 - {kind} none rw\n", setup.home().display());
    for (path, text) in [("proc/self/mountinfo", &*mount), ("proc/self/cgroup", own)].iter().chain(files) {
        let path = setup.home().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    setup
}

#[test]
fn the_memory_budget_keeps_within_the_lowest_limit_of_the_cgroups() {
    const LIMIT: &str = "268435456\n";
    const NONE_IN_V1: &str = "9223372036854771712\n";
    let (v1, v2) = ("5:cpu:/other\n4:memory:/a/b\n0::/\n", "0::/a/b\n");
    let roomy = in_cgroup("cgroup2", "/", v2, &[("cg/a/b/memory.max", "max\n"), ("cg/c/memory.max", LIMIT)]);
    let mut probe = spool_command();
    // SAFETY: it only makes system calls, which is allowed between fork and exec.
    if unsafe { probe.current_dir(roomy.home()).pre_exec(see_made_up_proc) }.output().is_err() {
        return skip("needs user namespaces");
    }
    let shares = |setup: &Setup| setup.start().series("spool_memory_budget_bytes", "");
    assert_eq!(shares(&roomy), [64 << 20; 2]);

    let limited = [
        in_cgroup("cgroup2", "/", "0::/\n", &[("cg/memory.max", LIMIT)]),
        in_cgroup("cgroup2", "/", v2, &[("cg/a/b/memory.max", "9000000000\n"), ("cg/a/memory.max", LIMIT)]),
        in_cgroup("cgroup2", "/", v2, &[("cg/a/b/memory.max", "max\n"), ("cg/a/b/memory.high", LIMIT)]),
        in_cgroup("cgroup", "/a", v1, &[("cg/b/memory.limit_in_bytes", LIMIT)]),
        in_cgroup(
            "cgroup",
            "/",
            v1,
            &[("cg/a/b/memory.limit_in_bytes", NONE_IN_V1), ("cg/a/memory.limit_in_bytes", LIMIT)],
        ),
    ];
    // A quarter of the limit, of which half is for the one large request.
    limited.iter().for_each(|setup| assert_eq!(shares(setup), [16 << 20; 2]));
    let log_with = |setting| limited[0].clone().set(setting).start().stop_for_log();
    assert!(!log_with("spool.memory.bytes=100000000").contains("cgroup"));
    assert_says(&log_with("spool.memory.bytes=300000000"), &["WARN", "spool.memory.bytes", "268435456"]);
}

/// A user of the test's own, whose allowance of pipes no other test shares.
fn become_pipe_user() -> io::Result<()> {
    crate::thread_limit::become_user(rustix::process::Uid::from_raw(65533))
}

#[test]
fn fetches_are_spliced_again_once_the_user_may_have_large_pipes() {
    let allowance = fs::read_to_string("/proc/sys/fs/pipe-user-pages-soft").unwrap_or_default();
    if !rustix::process::getuid().is_root() || !(1..=65_536).contains(&allowance.trim().parse().unwrap_or(0))
    {
        return skip("needs root, and a fs.pipe-user-pages-soft near its default");
    }
    let use_up = || {
        become_pipe_user().unwrap();
        let large = || {
            pipe_with(PipeFlags::CLOEXEC)
                .ok()
                .filter(|(_, writer)| fcntl_setpipe_size(writer, 1 << 20).is_ok())
        };
        std::iter::from_fn(large).take(300).collect::<Vec<_>>()
    };
    let hoard = std::thread::spawn(use_up).join().unwrap();
    let broker = Setup::new(&["spool.cores=1"]).confined(become_pipe_user).start();
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let sent = client.fill(&topic, 0, 1, 900_000);
    let mut is_spliced = || {
        assert_eq!(client.read_values(&topic, 0), sent);
        broker.path_metric("spool_fetch_bytes_total", "splice") > 0
    };
    assert!(!is_spliced());
    drop(hoard);
    wait_until("a fetch is spliced", is_spliced);
}
