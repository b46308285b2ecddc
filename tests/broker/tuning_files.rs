//! The files of `tuning/` do what they say. `scripts/seccomp-check.py` has the system call filters.

use std::fs;

use crate::support::*;
use crate::tune::Machine;

fn read(name: &str) -> String {
    fs::read_to_string(format!("{}/tuning/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

#[track_caller]
fn assert_no_warning(broker: &Broker, origin: &str) {
    assert!(
        !broker.stderr().lines().any(|line| line.contains("WARN") && line.contains(origin)),
        "{}",
        broker.stderr()
    );
}

#[test]
fn each_profile_serves_with_no_setting_ignored() {
    for name in ["throughput", "latency", "durability"] {
        let broker = Setup::new(&[]).file(read(&format!("{name}.properties"))).start();
        let mut client = broker.client();
        let topic = client.create("t", 1, &[]);
        let sent = client.fill(&topic, 0, 20, 5000);
        assert_eq!(client.read_values(&topic, 0), sent);
        assert_no_warning(&broker, "server.properties");
    }
}

#[test]
fn the_sysctl_file_leaves_no_sysctl_to_apply() {
    let machine = Machine::new();
    for line in read("90-spool.conf").lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let (name, value) = line.split_once(" = ").unwrap();
        let path = format!("proc/sys/{}", name.replace('.', "/"));
        assert!(machine.path(&path).exists(), "{name} is no known sysctl");
        machine.set(&format!("{path} = {value}"));
    }
    let plan = machine.tune("apply --dry-run --override spool.cores=127").says(0, &["scheduler"]).text;
    assert!(!plan.contains("/proc/sys/"), "{plan}");
}

/// The variables of the Compose file, with each container's ports moved to one loopback address.
#[test]
fn the_compose_files_variables_make_a_cluster() {
    let (compose, mut cluster) = (read("compose.yaml"), Cluster::new(&[]));
    let host = cluster.controller_address(1).split(':').next().unwrap().to_owned();
    let (shared, services) = compose.split_once("\nservices:").unwrap();
    for id in 1..=3 {
        let own = services.split("\n  spool-").nth(id as usize).unwrap();
        let published = own.split_once("127.0.0.1:").unwrap().1.split('"').next().unwrap();
        let (outside, inside) = published.split_once(':').unwrap();
        let mut setup = Setup::new(&[]).unset("listeners").unset("spool.cores");
        for line in shared.lines().chain(own.lines()).map(str::trim).filter(|line| line.starts_with("KAFKA_"))
        {
            let variable =
                line.replacen(": ", "=", 1).replace('"', "").replace("://:", &format!("://spool-{id}:"));
            let variable = variable.replace(&format!("localhost:{outside}"), &format!("spool-{id}:{inside}"));
            let moved =
                |text: String, node| text.replace(&format!("spool-{node}:"), &format!("{host}:{node}"));
            setup = setup.variable(&[1, 2, 3].into_iter().fold(variable, moved));
        }
        cluster.add(id, "broker", &[]);
        cluster.set_up(id, |_| setup);
    }
    cluster.start_nodes(&[1, 2, 3]);
    let topic = cluster.create("t", &[&[1, 2, 3]], &[]);
    cluster.await_isr(&topic, 0, &[1, 2, 3]);
    let sent = cluster.client(1).fill(&topic, 0, 5, 100);
    (1..=3).for_each(|id| assert_no_warning(cluster.node(id), "KAFKA_"));
    cluster.kill(1);
    let leader = cluster.await_isr(&topic, 0, &[2, 3]);
    wait_until("the new leader serves the records", || {
        let latest = cluster.client(leader).list_offset(&topic, 0, -1);
        latest.error_code == 0 && latest.offset == 5
    });
    assert_eq!(cluster.client(leader).read_values(&topic, 0), sent);
}
