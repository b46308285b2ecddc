//! What a start prints, what it refuses, and what it leaves alone.

use std::fs;
use std::net::TcpListener;

use kafka_protocol::messages::FetchRequest;

use crate::support::*;

#[track_caller]
pub fn assert_says(text: &str, words: &[&str]) {
    assert!(words.iter().all(|word| text.contains(word)), "expected {words:?} in:\n{text}");
}

#[test]
fn the_banner_gives_address_cores_directory_and_paths() {
    let broker = Broker::start(&["spool.cores=3", "spool.fetch.path=mmap", "spool.append.path=pwrite"]);
    let banner = broker.stdout();
    assert_says(&banner, &[&format!("listening on {}", broker.address()), "spool-data", "mmap", "pwrite"]);
    assert!(
        banner.lines().any(|line| (line.contains("core") || line.contains("shard")) && line.contains('3')),
        "{banner}"
    );
    assert_eq!(banner.lines().last(), Some("ready"));
}

#[test]
fn sigterm_does_not_wait_for_clients() {
    let broker = Broker::start(&["spool.stall.timeout.ms=600000"]);
    let [mut idle, mut polling, mut stalled, mut deaf] = [(); 4].map(|()| broker.client());
    let topic = idle.create("t", 1, &[]);
    idle.fill(&topic, 0, 1, 900_000);
    polling.send(&fetch_request(&topic, &[(0, 1)]).with_max_wait_ms(FOR_EVER_MS), FETCH);
    stalled.offer(&[0, 0, 1, 0, 0, 3]);
    for _ in 0..20 {
        deaf.send::<FetchRequest>(&fetch_request(&topic, &[(0, 0)]), FETCH);
    }
    polling.expect_silence();
    broker.stop();
    idle.expect_closed("the broker stopped");
}

#[test]
fn a_second_process_on_the_directory_is_refused() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let mut sent = client.fill(&topic, 0, 3, 10);
    assert_says(&broker.setup.refusal(), &["spool-data", "another"]);
    sent.extend(client.fill(&topic, 0, 3, 10));
    assert_eq!(broker.kill().start().client().read_values(&topic, 0), sent);
}

/// Over NFS, all that a host sees of another's broker is its lock on the file.
#[test]
fn a_lock_on_the_file_alone_keeps_a_broker_out_and_so_does_one_on_the_directory() {
    let broker = Broker::start(&["log.dirs=a,b"]);
    let home = broker.setup.home();
    let open = |name: &str| fs::File::open(home.join(name)).unwrap();
    let names = ["a", "a/spool.lock", "b", "b/spool.lock"];
    assert!(names.iter().all(|name| open(name).try_lock().is_err()));
    let setup = broker.stop();
    let before = ["a", "b"].map(|dir| snapshot(&home.join(dir)));
    for name in names {
        let held = open(name);
        held.lock().unwrap();
        assert_says(&setup.refusal(), &["in use by another spool process"]);
        held.unlock().unwrap();
        assert_eq!(["a", "b"].map(|dir| snapshot(&home.join(dir))), before);
    }
    setup.start();
}

#[test]
fn a_refusal_makes_no_lock_file_in_any_directory() {
    let setup = Broker::start(&["log.dirs=a,b"]).stop();
    let (home, dirs) = (setup.home(), ["a", "b"]);
    dirs.iter().for_each(|dir| fs::remove_file(home.join(dir).join("spool.lock")).unwrap());
    flip_byte(&home.join("b/spool.identity"), 10);
    let before = dirs.map(|dir| snapshot(&home.join(dir)));
    assert_says(&setup.refusal(), &["spool.identity", "restore that one file"]);
    assert_eq!(dirs.map(|dir| snapshot(&home.join(dir))), before);
    flip_byte(&home.join("b/spool.identity"), 10);
    let _broker = setup.start();
    assert!(dirs.iter().all(|dir| home.join(dir).join("spool.lock").is_file()));
}

#[test]
fn another_nodes_directory_is_refused() {
    assert_says(&Broker::start(&["node.id=4"]).stop().set("node.id=5").refusal(), &["node.id", "4"]);
}

#[test]
fn a_directory_that_kafka_wrote_is_refused_untouched() {
    let setup = Setup::new(&[]);
    let data = setup.data();
    fs::create_dir_all(data.join("orders-0")).unwrap();
    fs::write(data.join("meta.properties"), "version=1\nnode.id=1\ncluster.id=MkU3OEVBNTcwNTJENDM2Qg\n")
        .unwrap();
    fs::write(data.join("orders-0/00000000000000000000.log"), Batch::of(["theirs"]).encode()).unwrap();
    let before = snapshot(&data);
    assert_says(&setup.refusal(), &["Kafka", "log.dirs"]);
    assert_eq!(snapshot(&data), before);
}

#[test]
fn folders_that_spool_does_not_know_are_kept() {
    let broker = Broker::start(&["log.segment.delete.delay.ms=0"]);
    let topic = broker.client().create("t", 1, &[]);
    let setup = broker.stop();
    let strangers = ["lost+found", "backup-2024", "t-7", "old-0.deleted"].map(|name| setup.data().join(name));
    let content = Batch::of(["theirs"]).encode();
    for folder in &strangers {
        fs::create_dir(folder).unwrap();
        fs::write(folder.join("00000000000000000000.log"), &content).unwrap();
    }
    let broker = setup.start();
    assert_eq!(broker.client().topic_names(), ["t"]);
    assert_eq!(broker.client().delete(&topic), 0);
    broker.stop().start().stop();
    for folder in &strangers {
        assert_eq!(snapshot(folder).into_values().collect::<Vec<_>>(), [Some(content.clone())], "{folder:?}");
    }
}

#[test]
fn lost_and_found_is_ignored_on_a_new_disk_whatever_it_holds() {
    let setup = Setup::new(&["log.dirs=a,b"]);
    let found = ["a", "b"].map(|dir| setup.home().join(dir).join("lost+found/00000000000000000000.log"));
    for file in &found {
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, "salvage").unwrap();
    }
    let broker = setup.start();
    broker.client().create("t", 2, &[]);
    let broker = broker.kill().start();
    assert!(!broker.stderr().contains("lost+found"), "{}", broker.stderr());
    assert!(found.iter().all(|file| fs::read(file).unwrap() == b"salvage"));
}

#[test]
fn a_new_topic_neither_serves_nor_destroys_a_strange_folder_of_its_name() {
    let setup = Broker::start(&["log.segment.delete.delay.ms=0"]).stop();
    let content = Batch::of(["theirs"]).encode();
    fs::create_dir(setup.data().join("t-0")).unwrap();
    fs::write(setup.data().join("t-0/00000000000000000000.log"), &content).unwrap();
    let broker = setup.start();
    let mut client = broker.client();
    let topic = Topic { name: "t".to_owned(), id: client.try_create("t", 1, &[]).topic_id };
    assert_eq!(records(&client.fetch(&topic, 0, 0)), [0; 0]);
    client.delete(&topic);
    broker.stop().start().stop();
    assert!(snapshot(&setup.data()).into_values().any(|file| file.as_ref() == Some(&content)));
}

#[test]
fn a_data_directory_that_is_a_file_is_named() {
    let setup = Setup::new(&[]);
    fs::write(setup.data(), "").unwrap();
    assert_says(&setup.refusal(), &["spool-data", "log.dirs"]);
}

#[test]
fn a_taken_port_is_named_with_the_remedy() {
    let squatter = TcpListener::bind("127.0.0.1:0").unwrap();
    let other = Broker::start(&[]);
    for address in [squatter.local_addr().unwrap(), other.address()] {
        let message = Setup::new(&[&format!("listeners=PLAINTEXT://{address}")]).refusal();
        assert_says(&message, &[&address.to_string(), "in use", "listeners"]);
        let message = Setup::new(&[&format!("spool.metrics.listener={address}")]).refusal();
        assert_says(&message, &[&address.to_string(), "in use", "spool.metrics.listener"]);
    }
}
