use std::collections::BTreeSet;
use std::io::{self, IoSlice, Read};
use std::sync::Arc;

use rustix::io::{Errno, ReadWriteFlags};

use super::pages::SECTOR;
use super::*;
use crate::config::FetchPath;
use crate::io::fs::{self, FallocateFlags, File, FileExt, MetadataExt};
use crate::io::net::{TcpListener, TcpStream};
use crate::io::{Backend, DataFile, FileOp, FileRange, FileRing, Flushed, Outbound, Sender, thread};
use crate::simulation::io::{Options, run};

const SECOND: Duration = Duration::from_secs(1);

fn with_seed<T: 'static>(seed: u64, test: impl FnOnce(Machine, Drive) -> T + 'static) -> T {
    let main = || {
        let machine = Machine::new("host", 1);
        test(machine, machine.drive())
    };
    run(Options::new(seed), main).result.unwrap_or_else(|why| panic!("seed {seed}: {why}"))
}

/// Everything that `look` sees, over many seeds, after `work` and a power cut.
fn after_power_cuts<T: Ord + 'static>(work: fn() -> io::Result<()>, look: fn(Drive) -> T) -> BTreeSet<T> {
    let once = move |machine: Machine, drive: Drive| {
        drive.write("/a/file", b"old");
        drive.write("/b/other", b"");
        machine.call(work).unwrap();
        machine.cut_power();
        look(drive)
    };
    (0..300).map(|seed| with_seed(seed, once)).collect()
}

fn writable(path: &str) -> io::Result<File> {
    File::options().read(true).write(true).create(true).open(path)
}

fn errno<T>(outcome: io::Result<T>) -> Option<Errno> {
    Errno::from_io_error(&outcome.err()?)
}

#[test]
fn calls_end_as_on_the_real_file_system() {
    fn outcomes(root: &Path) -> Vec<String> {
        let at = |name| root.join(name);
        let text = |name| fs::read(at(name)).map(|bytes| bytes.escape_ascii().to_string());
        let done = |outcome: io::Result<()>| outcome.map(|()| String::new());
        let append = || File::options().append(true).open(at("d/f"));
        let outcomes = [
            done(fs::create_dir(at("d/e"))),
            done(fs::create_dir_all(at("d/e"))),
            done(fs::create_dir(at("d"))),
            done(fs::write(at("d/f"), "hello")),
            done(fs::write(at("d/f/g"), "")),
            done(fs::write(at("d/e"), "")),
            done(File::open(at("d/f")).and_then(|file| file.write_all_at(b"x", 0))),
            done(append().and_then(|file| file.set_len(2).and(file.set_len(4)))),
            done(append().and_then(|file| file.write_all_at(b"!", 0))),
            text("d/f"),
            text("d/e"),
            done(fs::rename(at("d/f"), at("d/e"))),
            done(fs::rename(at("d/e"), at("d/f"))),
            done(fs::rename(at("d"), at("d/e/inside"))),
            done(fs::rename(at("d/f"), at("d/e/f"))),
            text("d/f"),
            done(fs::remove_dir(at("d"))),
            done(fs::remove_file(at("d"))),
            File::open(at("d/e/f"))
                .and_then(|file| fs::remove_dir_all(at("d")).and(io::read_to_string(file))),
            done(fs::metadata(at("d")).map(drop)),
        ];
        outcomes.iter().map(|outcome| format!("{outcome:?}")).collect()
    }
    let simulated = with_seed(0, |machine, _| machine.call(|| outcomes("/".as_ref())));
    assert_eq!(simulated, outcomes(tempfile::tempdir().unwrap().path()));
}

#[test]
fn a_power_cut_keeps_what_was_synced_and_tears_the_rest_by_sectors() {
    let work = || {
        let file = writable("/a/file")?;
        file.write_all_at(&[1; SECTOR], 0).and(file.sync_data())?;
        file.write_all_at(&[2; 2 * SECTOR], SECTOR as u64)
    };
    let sectors = |drive: Drive| {
        let bytes = drive.read("/a/file").unwrap();
        assert!(bytes.chunks(SECTOR).all(|sector| *sector == [sector[0]; SECTOR]));
        bytes.into_iter().step_by(SECTOR).collect::<Vec<_>>()
    };
    let expected = [vec![1], vec![1, 0, 0], vec![1, 0, 2], vec![1, 2, 0], vec![1, 2, 2]];
    assert_eq!(after_power_cuts(work, sectors), expected.into());
}

#[test]
fn a_truncation_may_be_lost_but_never_lets_old_bytes_into_a_longer_file() {
    let work = || writable("/a/file").and_then(|file| file.set_len(1).and(file.write_all_at(b"!", 3)));
    let found = after_power_cuts(work, |drive| drive.read("/a/file").unwrap());
    assert_eq!(found, [&b"old"[..], b"o", b"o\0\0", b"o\0\0\0", b"o\0\0!"].map(Vec::from).into());
}

#[test]
fn a_new_name_is_never_durable_before_an_earlier_truncation_beside_it() {
    let work = || writable("/a/file")?.set_len(0).and(fs::write("/a/next", ""));
    let found = after_power_cuts(work, |drive| (drive.len("/a/file").unwrap(), drive.exists("/a/next")));
    assert_eq!(found, [(3, false), (0, false), (0, true)].into());
}

#[test]
fn a_sync_covers_only_the_writes_before_it_and_a_synced_write_only_itself() {
    with_seed(0, |machine, drive| {
        drive.set_loss(Loss::Everything);
        drive.set_latency(Latency { typical: SECOND, worst: Duration::ZERO });
        drive.write("/file", &[b'.'; 3 * PAGE as usize]);
        machine.call(move || {
            let file = Arc::new(writable("/file").unwrap());
            file.write_all_at(b"a", 0).unwrap();
            drive.hang_after(0);
            let its_file = file.clone();
            let sync = thread::spawn_local("sync", move || its_file.sync_data().unwrap());
            assert!(drive.wait_until_hung(SECOND));
            drive.heal();
            file.write_all_at(b"b", PAGE).unwrap();
            sync.join().unwrap();
            fs::pwritev2(&file, &[IoSlice::new(b"c")], 2 * PAGE, ReadWriteFlags::DSYNC).unwrap();
        });
        machine.cut_power();
        assert!(drive.read("/file").unwrap().into_iter().step_by(PAGE as usize).eq(*b"a.c"));
    });
}

#[test]
fn names_need_a_sync_of_their_directory_and_keep_their_order_in_it() {
    let work = || {
        fs::write("/a/1", "").and(File::open("/a")?.sync_all())?;
        File::create("/a/2")?.sync_all()?;
        fs::remove_file("/a/file").and(fs::remove_file("/b/other"))
    };
    let found = after_power_cuts(work, |drive| (drive.list("/a").join(" "), drive.exists("/b/other")));
    let expected = ["1 file", "1 2 file", "1 2"].map(|a| [(a.to_owned(), true), (a.to_owned(), false)]);
    assert_eq!(found, expected.into_iter().flatten().collect());
}

#[test]
fn a_moved_file_is_always_in_one_place() {
    let work =
        || fs::create_dir("/b/new").and(fs::rename("/a/file", "/b/new/file")).and(fs::remove_dir("/a"));
    let places = |drive: Drive| [drive.exists("/a/file"), drive.exists("/b/new/file")];
    assert_eq!(after_power_cuts(work, places), [[true, false], [false, true]].into());
}

#[test]
fn a_kill_keeps_the_cache_frees_the_locks_and_lets_no_destructor_write() {
    struct RemoveOnDrop;
    impl Drop for RemoveOnDrop {
        fn drop(&mut self) {
            assert!(fs::remove_file("/file").is_err());
        }
    }
    with_seed(0, |machine, drive| {
        let holder = machine.spawn("holder", || {
            let (file, _remove) = (writable("/file").unwrap(), RemoveOnDrop);
            file.try_lock().unwrap();
            file.write_all_at(b"unsynced", 0).unwrap();
            thread::sleep(10 * SECOND);
        });
        let can_lock = || machine.call(|| writable("/file").unwrap().try_lock().is_ok());
        assert!(!holder.wait(5 * SECOND) && !can_lock());
        holder.kill();
        assert!(can_lock());
        assert_eq!(drive.read("/file").unwrap(), b"unsynced");
    });
}

#[test]
fn a_failed_sync_is_told_once_to_each_open_descriptor_and_its_pages_are_not_tried_again() {
    let once = |machine: Machine, drive: Drive| {
        drive.write("/file", b"old");
        drive.fail("/file", Calls::Syncs, 1);
        machine.call(|| {
            let files = [writable("/file").unwrap(), writable("/file").unwrap()];
            files[0].write_all_at(b"new", 0).unwrap();
            assert_eq!([0, 0, 1, 1].map(|n| files[n].sync_data().is_ok()), [false, true, false, true]);
            writable("/file").unwrap().sync_data().unwrap();
            assert_eq!(fs::read("/file").unwrap(), b"new");
        });
        drive.remount();
        drive.read("/file").unwrap()
    };
    let found: BTreeSet<_> = (0..30).map(|seed| with_seed(seed, once)).collect();
    assert_eq!(found, [b"old", b"new"].map(Vec::from).into());
}

#[test]
fn a_fault_holds_below_its_path_until_it_ends() {
    with_seed(0, |machine, drive| {
        ["/a/file", "/b/file"].into_iter().for_each(|path| drive.write(path, b"old"));
        drive.fail("/a", Calls::Writes, 2);
        let write = |path| machine.call(move || errno(fs::write(path, "new")));
        assert_eq!(
            ["/b/file", "/a/file", "/a/new", "/a/new"].map(write),
            [None, Some(Errno::IO), Some(Errno::IO), None]
        );
        drive.hang("/a");
        let reader = machine.spawn("reader", || fs::read("/a/file").unwrap());
        assert!(!reader.wait(60 * SECOND) && write("/b/file").is_none());
        drive.unhang("/a");
        assert_eq!(reader.join().unwrap(), b"old");
    });
}

#[test]
fn a_full_disk_takes_what_fits_and_what_was_preallocated() {
    with_seed(0, |machine, drive| {
        machine.call(move || {
            let (reserved, plain) = (writable("/reserved").unwrap(), writable("/plain").unwrap());
            fs::fallocate(&reserved, FallocateFlags::KEEP_SIZE, 0, 8 << 30).unwrap();
            drive.fill(PAGE);
            assert_eq!(errno(plain.write_all_at(&[1; 5000], 0)), Some(Errno::NOSPC));
            assert_eq!((drive.len("/plain"), fs::statvfs("/").unwrap().f_bavail), (Some(PAGE), 0));
            assert_eq!(fs::fallocate(&plain, FallocateFlags::KEEP_SIZE, 0, 5000), Err(Errno::NOSPC));
            reserved.write_all_at(&[1; 5000], 0).unwrap();
            fs::remove_file("/reserved").unwrap();
            assert!(plain.write_all_at(&[1; 5000], 0).is_err());
            drop(reserved);
            plain.write_all_at(&[1; 5000], 0).unwrap();
        });
    });
}

#[test]
fn a_copy_has_new_inodes_and_the_same_disk_has_the_old_ones() {
    with_seed(0, |machine, drive| {
        let look = || {
            let found = machine.call(|| fs::metadata("/a/file").unwrap());
            (drive.read("/a/file").unwrap(), found.mtime_nsec(), found.ino())
        };
        drive.write("/a/file", b"old");
        let (before, backup, snapshot) = (look(), drive.copy("/a").unwrap(), drive.snapshot());
        drive.flip_bit("/a/file", 0, 5);
        machine.cut_power();
        machine.power_on();
        assert_eq!(look(), (b"Old".to_vec(), before.1, before.2));
        drive.truncate("/a/file", 1);
        assert!(look().0 == b"O" && look().1 != before.1);
        drive.restore("/a", &backup);
        assert!(look().0 == before.0 && look().1 == before.1 && look().2 != before.2);
        drive.put_back("/a", &backup);
        assert_eq!(look(), before);
        drive.wipe();
        assert!(drive.list("/").is_empty());
        drive.roll_back(&snapshot);
        assert_eq!((look(), drive.files_under("/")), (before, vec!["/a/file".into()]));
    });
}

#[test]
fn the_seed_decides_the_order_of_a_rings_completions() {
    fn order() -> Vec<u8> {
        let mut ring = FileRing::new(&Backend::Threads).unwrap();
        let file = DataFile::new(writable("/file").unwrap(), "/file".into(), 0);
        (0..3).for_each(|token| ring.start(FileOp::SyncData(file.clone()), token));
        ring.submit();
        assert!(ring.next_completion().is_none());
        thread::sleep(10 * SECOND);
        std::iter::from_fn(|| ring.next_completion()).map(|(token, ..)| token).collect()
    }
    let orders = || (0..60).map(|seed| with_seed(seed, |machine, _| machine.call(order))).collect::<Vec<_>>();
    assert_eq!(orders(), orders());
    assert_eq!(BTreeSet::from_iter(orders()).len(), 6);
}

#[test]
fn every_fetch_path_sends_cold_and_cached_ranges() {
    use FetchPath::{Auto, Copy, Mmap, Sendfile, Splice};
    fn send(path: FetchPath, socket: &TcpStream, range: FileRange) -> bool {
        let (mut sender, mut out) =
            (Sender::new(&Backend::Threads, path, Arc::default()).unwrap(), Outbound::default());
        let mut has_loaded = false;
        out.push_file(range);
        while sender.flush(socket, &mut out, ()).unwrap() != Flushed::Everything {
            sender.ring().submit();
            thread::sleep(Duration::from_millis(1));
            if let Some(((), loaded)) = sender.next_loaded() {
                sender.resume(&mut out, loaded).unwrap();
                has_loaded = true;
            }
        }
        has_loaded
    }
    for (seed, path) in (0..).zip([Auto, Copy, Mmap, Sendfile, Splice]) {
        let test = move |machine: Machine, drive: Drive| {
            let bytes: Vec<_> = (0..=250).collect::<Vec<u8>>().repeat(1200);
            drive.write("/file", &bytes);
            drive.drop_caches();
            let listener = TcpListener::bind("operator:1").unwrap();
            let (address, len) = (listener.local_addr().unwrap(), bytes.len() - 5);
            let broker = machine.spawn("broker", move || {
                let socket = TcpStream::connect(address).unwrap();
                socket.set_nonblocking(true).unwrap();
                let file = DataFile::new(writable("/file").unwrap(), "/file".into(), 1 << 20);
                [(); 2].map(|()| send(path, &socket, FileRange { file: file.clone(), position: 5, len }))
            });
            let mut received = Vec::new();
            listener.accept().unwrap().0.read_to_end(&mut received).unwrap();
            assert!(received == bytes[5..].repeat(2), "{path:?}");
            assert_eq!(broker.join().unwrap(), [true, matches!(path, Mmap | Splice)], "{path:?}");
        };
        with_seed(seed, test);
    }
}
