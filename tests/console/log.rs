//! `spool log dump` and `spool log verify`.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::support::{Broker, assert_says, run, spawn};

/// A stopped broker, and the folder of a partition with two segments of three batches each.
fn stored() -> (Broker, PathBuf) {
    let mut broker = Broker::own("");
    let topic =
        broker.topic(1, "--config index.interval.bytes=1 --config segment.ms=2500 --config retention.ms=-1");
    for (batch, codec) in ["none", "gzip", "snappy", "lz4", "zstd", "none"].into_iter().enumerate() {
        let line = json!({"timestamp": (batch + 1) * 1000, "key": {"base64": "/w=="}, "value": format!("\x1b{batch}")});
        broker.produce(&format!("{topic} --json --compression-codec {codec}"), format!("{line}\n{line}\n"));
    }
    let folder = broker.stop().join(format!("{topic}-0"));
    (broker, folder)
}

fn file(folder: &Path, base_offset: i64, extension: &str) -> PathBuf {
    folder.join(format!("{base_offset:020}.{extension}"))
}

fn dumped(path: &Path, kind: &str) -> Vec<Value> {
    let lines = run(&format!("log dump {} --records --json", path.display())).json_lines();
    lines.into_iter().filter(|line| line["type"] == kind).collect()
}

#[test]
fn a_sound_log_is_dumped_and_verified_at_each_level() {
    let (_broker, folder) = stored();
    for (path, summary) in [
        (folder.parent().unwrap(), "segments: 2  batches: 6  records: 12  faults: 0\n"),
        (&folder, "segments: 2  batches: 6  records: 12  faults: 0\n"),
        (&file(&folder, 6, "log"), "segments: 1  batches: 3  records: 6  faults: 0\n"),
    ] {
        assert_eq!(run(&format!("log verify {}", path.display())).text(), summary);
    }
    let codecs: Vec<Value> = dumped(&folder, "batch").iter().map(|batch| batch["codec"].clone()).collect();
    assert_eq!(codecs, ["none", "gzip", "snappy", "lz4", "zstd", "none"]);
    let expected = json!({
        "type": "record", "offset": 9, "timestamp": 5000, "key": {"base64": "/w=="}, "value": "\x1b4", "headers": []
    });
    assert_eq!(dumped(&folder, "record")[9], expected);
    let text =
        run(&format!("log dump --files {} --print-data-log", file(&folder, 0, "log").display())).text();
    assert_says(&text, "base_offset: 2 last_offset: 3 count: 2");
    assert_says(&text, r#"| offset: 3 timestamp: 2000 headers: [] key: "\xff" value: "\u{1b}1""#);

    let mut piped = spawn(&format!("log dump {}", folder.display()));
    drop(piped.0.stdout.take());
    let ended = piped.finish(b"");
    assert_eq!((ended.code, &*ended.errors), (Some(0), ""));
    run(&format!("log verify {}/absent", folder.display())).fails(1, "No such file");
}

#[test]
fn each_kind_of_damage_is_named_with_its_file_and_position() {
    let (_broker, folder) = stored();
    let log = file(&folder, 0, "log");
    let (index, times) = (log.with_extension("index"), log.with_extension("timeindex"));
    let [second, third] =
        [1, 2].map(|batch| dumped(&log, "batch")[batch]["position"].as_u64().unwrap() as usize);
    let reseal = |bytes: &mut Vec<u8>| {
        let crc = crc32c::crc32c(&bytes[21..second]);
        bytes[17..21].copy_from_slice(&crc.to_be_bytes());
    };
    let check = |path: &Path, position: usize, reason: &str, damage: &dyn Fn(&mut Vec<u8>)| {
        let sound = fs::read(path).unwrap();
        let mut bytes = sound.clone();
        damage(&mut bytes);
        fs::write(path, &bytes).unwrap();
        let verified = run(&format!("log verify {}", folder.display()));
        verified.fails(1, "faults found: 1");
        let report = String::from_utf8(verified.bytes).unwrap();
        assert_says(&report, &format!("{} is damaged at position {position}: ", path.display()));
        assert_says(&report, reason);
        run(&format!("log dump {}", folder.display())).fails(1, reason);
        assert_eq!(fs::read(path).unwrap(), bytes);
        fs::write(path, sound).unwrap();
    };
    check(&log, second, "CRC", &|bytes| bytes[second + 70] ^= 1);
    check(&log, second, "offset 1 where 2 or more belongs", &|bytes| bytes[second + 7] = 1);
    check(&log, second, "offset 3 where 2 belongs", &|bytes| bytes[second + 7] = 3);
    check(&log, third, "outside the segment", &|bytes| bytes[third + 7] = 99);
    check(&log, second, "past the end", &|bytes| bytes[second + 8] = 0x7f);
    check(&log, third, "inside its header", &|bytes| bytes.truncate(third + 9));
    check(&log, third, "were synced", &|bytes| bytes.truncate(third));
    check(&log, 0, "another number of records", &|bytes| {
        bytes[60] = 3;
        reseal(bytes);
    });
    check(&index, 8, "position", &|bytes| bytes[15] ^= 1);
    check(&index, 0, "before its position", &|bytes| bytes[3] = 1);
    check(&index, 8, "beyond the end", &|bytes| bytes[11] = 99);
    check(&index, 8, "inside an entry", &|bytes| bytes.truncate(12));
    check(&times, 0, "time", &|bytes| bytes[7] ^= 1);
    check(&folder.join("spool.checkpoint"), 0, "checksum", &|bytes| bytes[9] ^= 1);

    fs::remove_file(file(&folder, 6, "log")).unwrap();
    let report = run(&format!("log verify {} --json", folder.display()));
    report.fails(1, "faults found: 1");
    let fault: Value =
        serde_json::from_slice(report.bytes.split(|byte| *byte == b'\n').next().unwrap()).unwrap();
    assert_eq!((&fault["type"], &fault["file"]), (&json!("fault"), &json!(file(&folder, 6, "log"))));
}

#[test]
fn damage_to_spools_own_files_is_found() {
    let (_broker, folder) = stored();
    let dir = folder.parent().unwrap();
    let (frames, verify) = (dir.join("spool.metadata/raft.frames"), format!("log verify {}", dir.display()));
    for path in [&frames, &dir.join("spool.identity"), &folder.join("spool.partition")] {
        let sound = fs::read(path).unwrap();
        let mut bytes = sound.clone();
        bytes[12] ^= 1;
        fs::write(path, &bytes).unwrap();
        let verified = run(&verify);
        verified.fails(1, "faults found: 1");
        assert_says(&String::from_utf8_lossy(&verified.bytes), &format!("{} is damaged", path.display()));
        assert_eq!(fs::read(path).unwrap(), bytes);
        fs::write(path, sound).unwrap();
    }
    let torn = [fs::read(&frames).unwrap(), vec![0, 0, 1]].concat();
    fs::write(&frames, &torn).unwrap();
    let verified = run(&verify);
    assert_says(&verified.text(), "faults: 0");
    assert_says(&verified.errors, "a broker cuts it at start");
    assert_eq!(fs::read(&frames).unwrap(), torn);
}

#[test]
fn gaps_and_kafkas_padded_indexes_are_no_damage() {
    let (_broker, folder) = stored();
    let log = file(&folder, 6, "log");
    let index = fs::File::options().write(true).open(log.with_extension("index")).unwrap();
    index.set_len(10 << 20).unwrap();
    assert_says(&run(&format!("log verify {}", folder.display())).text(), "faults: 0");

    let [second, third] =
        [1, 2].map(|batch| dumped(&log, "batch")[batch]["position"].as_u64().unwrap() as usize);
    let (bytes, copy) = (fs::read(&log).unwrap(), file(folder.parent().unwrap(), 0, "log"));
    fs::write(&copy, [&bytes[..second], &bytes[third..]].concat()).unwrap();
    let verified = run(&format!("log verify {}", copy.display()));
    assert_says(&verified.text(), "records: 4  faults: 0");
    assert_says(&verified.errors, ".timeindex is missing");
}

#[test]
fn damage_to_either_copy_in_a_checkpoint_is_named() {
    let (_broker, folder) = stored();
    let path = folder.join("spool.checkpoint");
    let sound = fs::read(&path).unwrap();
    for position in [sound.len() / 4, 3 * sound.len() / 4] {
        let mut bytes = sound.clone();
        bytes[position] ^= 1;
        fs::write(&path, bytes).unwrap();
        let verified = run(&format!("log verify {}", folder.display()));
        verified.fails(1, "faults found: 1");
        assert_says(&String::from_utf8(verified.bytes).unwrap(), &format!("{} is damaged", path.display()));
    }
}
