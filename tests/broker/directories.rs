//! Several `log.dirs`, DescribeLogDirs, and folders that a crash or an operator left behind.

use std::fs;
use std::path::Path;

use kafka_protocol::messages::DescribeLogDirsRequest;
use kafka_protocol::messages::describe_log_dirs_request::DescribableLogDirTopic;

use crate::support::*;

/// What DescribeLogDirs says, as `dir: partitions` or `dir! error`.
pub fn layout(broker: &Broker) -> Vec<String> {
    let results = broker.client().call(&DescribeLogDirsRequest::default().with_topics(None), 4).results;
    let lines = results.iter().map(|result| {
        let partitions = result.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|p| format!(" {}-{}", topic.name.as_str(), p.partition_index))
        });
        let dir = file_name(Path::new(result.log_dir.as_str()));
        match result.error_code {
            0 => format!("{dir}:{}", partitions.collect::<String>()),
            code => format!("{dir}! {code}"),
        }
    });
    lines.collect()
}

fn copy(from: &Path, to: &Path) {
    fs::create_dir(to).unwrap();
    for entry in fs::read_dir(from).unwrap().flatten() {
        if entry.path().is_dir() {
            copy(&entry.path(), &to.join(entry.file_name()));
        } else {
            fs::copy(entry.path(), to.join(entry.file_name())).unwrap();
        }
    }
}

/// A stopped broker with `t-0` in `a` and `t-1` in `b`, and the values in each.
fn two_directories() -> (Setup, Topic, [Vec<Vec<u8>>; 2]) {
    let broker = Broker::start(&["log.dirs=a,b"]);
    let mut client = broker.client();
    let topic = client.create("t", 2, &[]);
    let sent = [0, 1].map(|index| client.fill(&topic, index, 3, 10));
    (broker.stop(), topic, sent)
}

#[track_caller]
fn assert_serves(broker: &Broker, topic: &Topic, sent: &[Vec<Vec<u8>>; 2]) {
    assert_eq!(&[0, 1].map(|index| broker.client().read_values(topic, index)), sent);
}

#[test]
fn new_partitions_go_where_the_fewest_are_and_order_does_not_matter() {
    let (setup, topic, sent) = two_directories();
    let broker = setup.set("log.dirs=c,b,a").set("num.recovery.threads.per.data.dir=2").start();
    assert_serves(&broker, &topic, &sent);
    let mut client = broker.client();
    client.create("u", 4, &[]);
    assert_eq!(layout(&broker), ["c: u-0 u-1", "b: t-1 u-2", "a: t-0 u-3"]);
    client.delete(&topic);
    client.create("v", 5, &[]);
    let expected = ["c: u-0 u-1 v-2", "b: u-2 v-0 v-3", "a: u-3 v-1 v-4"];
    assert_eq!(layout(&broker), expected);
    let broker = broker.kill().start();
    assert_eq!(layout(&broker), expected);
    assert_eq!(broker.metric("spool_recovery_threads"), 6);
    let has_metadata =
        ["a", "b", "c"].map(|dir| broker.setup.home().join(dir).join("spool.metadata").exists());
    assert_eq!(has_metadata, [true, false, false]);
    assert!(broker.setup.clone().set("log.dirs=b").refusal().contains("another spool process"));
}

#[test]
fn log_dirs_are_described_with_real_sizes_at_every_version() {
    let broker = Broker::start(&["log.segment.bytes=1024"]);
    let mut client = broker.client();
    let topic = client.create("t", 3, &[]);
    client.fill(&topic, 1, 5, 400);
    let asked = |name: &Topic, partitions| {
        DescribableLogDirTopic::default().with_topic(name.wire_name()).with_partitions(partitions)
    };
    let topics =
        vec![asked(&topic, vec![1, 1, 7, -1]), asked(&Topic::missing(), vec![0]), asked(&topic, vec![1])];
    for version in 1..=4 {
        let results = client
            .call(&DescribeLogDirsRequest::default().with_topics(Some(topics.clone())), version)
            .results;
        let [result] = &results[..] else { panic!("{results:?}") };
        assert_eq!((result.error_code, Path::new(result.log_dir.as_str())), (0, &*broker.setup.data()));
        let sizes: Vec<_> =
            result.topics.iter().flat_map(|t| &t.partitions).map(|p| p.partition_size).collect();
        assert_eq!(sizes, [log_bytes(&broker.setup.folder(&topic, 1)).len() as i64]);
        if version == 4 {
            let disk = rustix::fs::statvfs(broker.setup.data()).unwrap();
            assert_eq!(result.total_bytes as u64, disk.f_blocks * disk.f_frsize);
            assert!((1..result.total_bytes).contains(&result.usable_bytes));
        }
    }
}

#[test]
fn folders_and_directories_may_move_and_an_emptied_directory_may_go() {
    let (setup, topic, sent) = two_directories();
    let home = setup.home();
    fs::rename(home.join("b"), home.join("renamed")).unwrap();
    let broker = setup.set("log.dirs=a,renamed").start();
    assert_serves(&broker, &topic, &sent);
    let setup = broker.stop().set("log.dirs=a");
    fs::rename(home.join("renamed/t-1"), home.join("a/t-1")).unwrap();
    let broker = setup.start();
    assert_serves(&broker, &topic, &sent);
    assert_eq!(layout(&broker), ["a: t-0 t-1"]);
}

#[test]
fn the_partitions_of_a_missing_directory_stay_offline_until_it_is_back_or_given_up() {
    let (mut setup, topic, sent) = two_directories();
    for round in 0..2 {
        let broker = setup.set("log.dirs=a").start();
        broker.expect_log(&["t-1", "offline", "/b", "spool.directories"]);
        let mut client = broker.client();
        let other = client.create(&format!("other{round}"), 1, &[]);
        assert_eq!(client.delete(&other), 0);
        assert_eq!(client.try_produce(&topic, 1, &Batch::of(["x"]).encode()).error_code, code::STORAGE_ERROR);
        assert_eq!(client.read_values(&topic, 0), sent[0]);
        assert_eq!(layout(&broker), ["a: t-0", "b! 56"]);
        setup = broker.kill();
    }
    let broker = setup.set("log.dirs=a,b").start();
    assert_serves(&broker, &topic, &sent);

    let setup = broker.stop();
    fs::remove_dir_all(setup.home().join("b")).unwrap();
    assert!(setup.refusal().contains("is empty now"));
    assert!(snapshot(&setup.home().join("b")).is_empty());
    fs::remove_file(setup.home().join("a/spool.directories")).unwrap();
    let broker = setup.start();
    broker.expect_log(&["t-1 is offline", "accept-loss"]);
    assert_eq!(broker.client().read_values(&topic, 0), sent[0]);
    assert_ne!(broker.client().try_produce(&topic, 1, &Batch::of(["x"]).encode()).error_code, 0);
}

#[test]
fn directories_that_do_not_belong_together_are_refused_untouched() {
    let (setup, ..) = two_directories();
    setup.clone().set("log.dirs=foreign").start().stop();
    copy(&setup.home().join("b"), &setup.home().join("copy"));
    std::os::unix::fs::symlink("b", setup.home().join("link")).unwrap();
    let state = || ["a", "b", "copy", "foreign", "new"].map(|dir| snapshot(&setup.home().join(dir)));
    let before = state();
    for (dirs, why) in [
        ("new,b", "metadata log is in none"),
        ("new,a,b,foreign", "another cluster"),
        ("a,b,copy", "a copy of"),
        ("a,b,link", "overlaps"),
        ("a,b,a/t-0", "overlaps"),
    ] {
        let message = setup.clone().set(&format!("log.dirs={dirs}")).refusal();
        assert!(message.contains(why), "{dirs}: {message}");
    }
    assert!(state() == before);
}

#[test]
fn a_partition_in_two_directories_is_offline_and_both_are_named() {
    let (setup, topic, sent) = two_directories();
    copy(&setup.home().join("b/t-1"), &setup.home().join("a/t-1"));
    let broker = setup.start();
    broker.expect_log(&["t-1", "offline", "/a and in", "/b;"]);
    let mut client = broker.client();
    assert_eq!(client.fetch(&topic, 1, 0).error_code, code::STORAGE_ERROR);
    assert_eq!(client.read_values(&topic, 0), sent[0]);
    assert_eq!(client.delete(&topic), 0);
    assert!(["a/t-1", "b/t-1"].iter().all(|folder| !setup.home().join(folder).exists()));
}

/// A crash keeps the metadata, which is synced, and may undo any of the renames that followed it.
#[test]
fn a_topic_made_again_is_empty_wherever_a_crash_fell() {
    for is_made_before_the_crash in [false, true] {
        let (setup, old, _) = two_directories();
        let home = setup.home();
        let folders = [("a/t-0", "kept-0"), ("b/t-1", "kept-1")].map(|(a, b)| (home.join(a), home.join(b)));
        folders.iter().for_each(|(folder, kept)| copy(folder, kept));
        let broker = setup.start();
        // A folder is synced before this file names it, so the file goes back with the folders.
        let lineage = home.join("a/spool.lineage");
        let earlier_lineage = fs::read(&lineage).unwrap();
        assert_eq!(broker.client().delete(&old), 0);
        let made = is_made_before_the_crash.then(|| broker.client().create("t", 2, &[]));
        broker.kill();
        fs::write(lineage, earlier_lineage).unwrap();
        for (folder, kept) in &folders {
            if is_made_before_the_crash {
                fs::remove_dir_all(folder).unwrap();
            }
            fs::rename(kept, folder).unwrap();
        }
        let broker = setup.start();
        let topic = made.unwrap_or_else(|| broker.client().create("t", 2, &[]));
        assert_serves(&broker, &topic, &[Vec::new(), Vec::new()]);
        assert_eq!(broker.client().produce(&topic, 1, &Batch::of(["new"])), 0);
    }
}

#[test]
fn a_topic_made_again_while_a_directory_was_away_does_not_get_its_old_records() {
    let (setup, old, _) = two_directories();
    let broker = setup.set("log.dirs=a").start();
    let mut client = broker.client();
    assert_eq!(client.delete(&old), 0);
    let topic = client.create("t", 2, &[]);
    let sent = [Vec::new(), client.fill(&topic, 1, 1, 20)];
    let broker = broker.kill().set("log.dirs=b,a").start();
    assert_serves(&broker, &topic, &sent);
    assert!(!broker.setup.home().join("b/t-1").exists());
}

#[test]
fn another_directory_stands_in_for_one_that_takes_no_folder() {
    let broker = Broker::start(&["log.dirs=a,b"]);
    fs::remove_dir(broker.setup.home().join("b/spool.scratch")).unwrap();
    broker.client().create("t", 2, &[]);
    assert_eq!(layout(&broker), ["a: t-0 t-1", "b:"]);
}
