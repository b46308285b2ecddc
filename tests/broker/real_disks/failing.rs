//! A file system that stops under a running broker, so that every write and sync gets EIO.

use super::volume::Volume;
use crate::offline_directories::{check_a_lone_broker, check_a_second_directory, check_the_only_directory};

#[test]
#[ignore = "needs root: scripts/disk-faults.sh"]
fn a_second_directory_fails() {
    for kind in ["ext4", "xfs"] {
        let volume = Volume::new(kind, 300);
        check_a_second_directory(&volume.data(), &|| volume.cut_off(), &|| volume.mount_again());
    }
}

#[test]
#[ignore = "needs root: scripts/disk-faults.sh"]
fn the_only_directory_of_a_node_fails() {
    let volume = Volume::new("ext4", 64);
    check_the_only_directory(&volume.data(), &|| volume.cut_off(), &|| volume.mount_again());
}

#[test]
#[ignore = "needs root: scripts/disk-faults.sh"]
fn the_first_directory_of_a_lone_broker_fails() {
    let volume = Volume::new("ext4", 64);
    check_a_lone_broker(&volume.data(), &|| volume.cut_off(), &|| volume.mount_again());
}
