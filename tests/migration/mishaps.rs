//! What crashes, disks and operators do to a directory of Kafka, each to a copy of its own.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, Signal, kill_process};

use crate::command::*;
use crate::support::*;
use crate::view::{self, View};

const METADATA_FOLDER: &str = "__cluster_metadata-0";

/// `whole` is an import of `data` that no broker has opened.
pub fn run(data: &Path, whole: &Setup, expected: &View) {
    leftovers(data, whole);
    torn_tails(data, whole);
    damage(data);
    metadata(data, expected);
    wrong_directories(data, whole);
    interruptions(data);
}

#[track_caller]
fn assert_same_logs(imported: &Imported, whole: &Setup) {
    for name in ["plain-0", "plain-1", "compacted-0", "ledger-0"] {
        assert!(
            log_bytes(&imported.target.data().join(name)) == log_bytes(&whole.data().join(name)),
            "{name} differs"
        );
    }
}

fn append(path: &Path, bytes: &[u8]) {
    fs::File::options().append(true).open(path).unwrap().write_all(bytes).unwrap();
}

fn last_segment(source: &Replica, folder: &str) -> PathBuf {
    files(&source.at(folder), "log").pop().unwrap()
}

/// Of the cleaner, of deletions, and of moves between directories.
fn leftovers(data: &Path, whole: &Setup) {
    let (source, unique) = (Replica::of(data), "0123456789abcdef0123456789abcdef");
    let with = |path: &Path, suffix| path.with_added_extension(suffix);
    let segments = files(&source.at("plain-0"), "log");
    fs::write(
        with(&segments[0], "swap"),
        [&segments[0], &segments[1]].map(|path| fs::read(path).unwrap()).concat(),
    )
    .unwrap();
    fs::rename(&segments[0], with(&segments[0], "deleted")).unwrap();
    for path in [segments[1].clone(), with(&segments[2], "cleaned"), with(&segments[3], "swap")] {
        fs::write(path, "this does not count").unwrap();
    }
    for suffix in ["delete", "stray", "future"] {
        let folder = source.at(&format!("ledger-0.{unique}-{suffix}"));
        fs::create_dir(&folder).unwrap();
        fs::copy(source.at("ledger-0/partition.metadata"), folder.join("partition.metadata")).unwrap();
        fs::write(folder.join("00000000000000000000.log"), "this does not count").unwrap();
    }
    fs::rename(source.at("plain-1"), source.at(&format!("plain-1.{unique}-future"))).unwrap();
    ["lost+found", "forgotten-0"].iter().for_each(|name| fs::create_dir(source.at(name)).unwrap());
    let imported = source.import("").succeeds();
    assert_same_logs(&imported, whole);
    assert_says(&imported.remarks, "forgotten-0");
}

fn torn_tails(data: &Path, whole: &Setup) {
    let (source, batch) = (Replica::of(data), Batch::of([noise(1, 500)]).encode());
    append(&last_segment(&source, "plain-0"), &batch[..200]);
    append(&last_segment(&source, "plain-1"), &batch[..5]);
    append(&last_segment(&source, "ledger-0"), &[&batch[..200], &[0; 20_000][..]].concat());
    append(&last_segment(&source, "compacted-0"), &[0; 20_000]);
    append(&last_segment(&source, METADATA_FOLDER), &batch[..70]);
    let imported = source.import("").succeeds();
    assert_same_logs(&imported, whole);
    assert_eq!(imported.remarks.matches("Kafka was killed in that write").count(), 4);

    fs::write(source.at(".kafka_cleanshutdown"), "").unwrap();
    source.import("").gets_refused(&["is damaged at position", "--exclude"]);
}

fn damage(data: &Path) {
    let spoilt = |spoil: &dyn Fn(&[PathBuf])| {
        let source = Replica::of(data);
        spoil(&files(&source.at("plain-0"), "log"));
        source
    };
    let source = spoilt(&|segments| flip_byte(&segments[1], 100));
    source.import("").gets_refused(&["plain-0/000", "at position 0", "CRC", "--exclude plain"]);
    assert_eq!(source.import("--exclude plain").succeeds().report["topics"], 7);
    source.import("--exclude plian").gets_refused(&["no topic \"plian\""]);
    // The CRC does not cover the offset.
    for byte in [0, 1, 6] {
        spoilt(&|segments| flip_byte(&segments[1], byte))
            .import("")
            .gets_refused(&["it has offset", "belongs"]);
    }
    // Consumers have had these records, so it is no torn tail.
    let cut = |path: &PathBuf| truncate(path, fs::metadata(path).unwrap().len() as usize - 1);
    spoilt(&|segments| cut(segments.last().unwrap())).import("").gets_refused(&["ends inside a batch"]);
    let source = spoilt(&|segments| fs::remove_file(&segments[1]).unwrap());
    assert_says(&source.import("").succeeds().remarks, "though the topic is not compacted");
    spoilt(&|segments| write_at(&segments[0], MAGIC_AT, &[1]))
        .import("")
        .gets_refused(&["message format v1", "MirrorMaker"]);
    spoilt(&|segments| fs::remove_dir_all(segments[0].parent().unwrap()).unwrap())
        .import("")
        .gets_refused(&["no directory has these partitions: plain-0;", "broker 1"]);
}

/// The log alone, or any snapshot and the log after it, give the same.
fn metadata(data: &Path, expected: &View) {
    for kept in [0, 2] {
        let source = Replica::of(data);
        let snapshots = files(&source.at(METADATA_FOLDER), "checkpoint");
        snapshots[kept..].iter().for_each(|path| fs::remove_file(path).unwrap());
        let broker = source.import("").succeeds().target.start();
        assert_eq!(
            view::topics(broker.address()).iter().map(ToString::to_string).collect::<Vec<_>>(),
            expected.0["topics"]
        );
    }
    let source = Replica::of(data);
    let newest = files(&source.at(METADATA_FOLDER), "checkpoint").pop().unwrap();
    truncate(&newest, split_batches(&fs::read(&newest).unwrap()).last().unwrap().position);
    source.import("").gets_refused(&["the snapshot has no end"]);
    fs::remove_dir_all(source.at(METADATA_FOLDER)).unwrap();
    source.import("").gets_refused(&["metadata.log.dir"]);
}

fn wrong_directories(data: &Path, whole: &Setup) {
    let other = Replica::of(data);
    import(&[data, other.path()], "").gets_refused(&["or a copy of it"]);
    fs::write(other.at("meta.properties"), "version=1\nnode.id=2\ncluster.id=AAAAAAAAAAAAAAAAAAAABw\n")
        .unwrap();
    import(&[data, other.path()], "").gets_refused(&["different clusters"]);
    fs::write(other.at("meta.properties"), "version=0\nbroker.id=1\ncluster.id=AAAAAAAAAAAAAAAAAAAABw\n")
        .unwrap();
    other.import("").gets_refused(&["ZooKeeper", "KRaft"]);
    import(&[&data.join("plain-0")], "").gets_refused(&["no meta.properties"]);
    import(&[&data.join("nowhere")], "").gets_refused(&["nowhere", "No such file"]);
    import(&[&whole.data()], "").gets_refused(&["not of Kafka"]);

    let target = Setup::new(&[]);
    std::os::unix::fs::symlink(data, target.home().join("link")).unwrap();
    for inside in ["link", "link/new", "absent/../link/new"] {
        import_into(&target, &[data], &format!("--to {inside}"))
            .gets_refused(&["would change Kafka's directory"]);
    }
    let before = snapshot(&whole.data());
    import_into(whole, &[data], "").fails(&["is not empty"]);
    assert!(snapshot(&whole.data()) == before && !data.join("new").exists());
}

/// A named pipe in the place of an empty segment holds the import until the test opens it, and the test until the
/// import does.
fn interruptions(data: &Path) {
    let source = Replica::of(data);
    let [first, second, last] = [0, 1, 2].map(|offset| source.at(&format!("empty-0/{offset:020}.log")));
    fs::rename(&first, last).unwrap();
    for pipe in [&first, &second] {
        rustix::fs::mkfifoat(rustix::fs::CWD, pipe, Mode::RWXU).unwrap();
    }
    // An import may end before it gets there.
    let meet_at = |import: &mut Import, pipe: &Path| {
        wait_until("the import opens the pipe", || {
            let opened = rustix::fs::open(pipe, OFlags::WRONLY | OFlags::NONBLOCK, Mode::empty());
            opened.is_ok() || import.process.try_wait().unwrap().is_some()
        })
    };
    let held = || {
        let mut import = source.import("--threads 1");
        meet_at(&mut import, &first);
        import
    };

    let mut killed = held();
    killed.process.kill().and_then(|()| killed.process.wait()).unwrap();
    assert_says(&killed.target.refusal(), "an import into it did not finish");
    import_into(&killed.target, &[data], "").fails(&["did not finish; empty it"]);

    let mut interrupted = held();
    kill_process(Pid::from_child(&interrupted.process), Signal::INT).unwrap();
    meet_at(&mut interrupted, &second);
    interrupted.gets_refused(&["interrupted"]);

    let mut overtaken = held();
    append(&last_segment(&source, "plain-0"), b"Kafka runs again");
    meet_at(&mut overtaken, &second);
    overtaken.gets_refused(&["plain-0 has changed during the import"]);
}
