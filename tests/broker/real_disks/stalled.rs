//! A device that takes no writes for a while. What needs it waits, and the shard serves everything else.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{TryRecvError, channel};

use super::volume::Volume;
use crate::support::*;

/// XFS would write in the submitting call only if the file's time needs no change, so it takes a steady load.
#[test]
#[ignore = "needs root: scripts/disk-faults.sh"]
fn a_synced_write_does_not_hold_up_its_shard() {
    for kind in ["ext4", "xfs"] {
        let below = Volume::new("ext4", 1024);
        let volume = below.nested(kind, 512);
        let broker = Broker::start(&["spool.cores=1", &volume.log_dirs()]);
        let (mut writer, mut other) = (broker.client(), broker.client());
        let (topic, written) = (writer.create("t", 1, &["flush.messages=1"]), &AtomicUsize::new(0));
        std::thread::scope(|scope| {
            let (_running, ended) = channel::<()>();
            scope.spawn(move || {
                while ended.try_recv() == Err(TryRecvError::Empty) {
                    writer.produce(&topic, 0, &Batch::of(["v"]));
                    written.fetch_add(1, SeqCst);
                }
            });
            for _ in 0..20 {
                let goal = written.load(SeqCst) + 20;
                wait_until("the load is under way", || written.load(SeqCst) >= goal);
                let (_frozen, mut seen) = (below.freeze(), 0);
                wait_until("the load stalls", || {
                    let now = written.load(SeqCst);
                    std::mem::replace(&mut seen, now) == now
                });
                other.ping();
            }
        });
        assert!(broker.metric("spool_journal_writes_total") > 0);
    }
}
