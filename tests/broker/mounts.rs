//! A data directory whose disk is in `/etc/fstab`. Each broker has a mount namespace, and a table, of its own.

use std::ffi::CStr;
use std::process::Command;
use std::{fs, io, ptr};

use crate::support::*;

fn mount(source: &CStr, target: &CStr, flags: libc::c_ulong) -> io::Result<()> {
    // SAFETY: the strings outlive the call, and these flags need neither a type nor data.
    let status = unsafe { libc::mount(source.as_ptr(), target.as_ptr(), ptr::null(), flags, ptr::null()) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// The relative paths are in the broker's working directory.
fn without_the_disk() -> io::Result<()> {
    // SAFETY: the call takes a plain value.
    if unsafe { libc::unshare(libc::CLONE_NEWNS) } != 0 {
        return Err(io::Error::last_os_error());
    }
    mount(c"none", c"/", libc::MS_REC | libc::MS_PRIVATE)?;
    mount(c"fstab", c"/etc/fstab", libc::MS_BIND)
}

fn with_the_disk() -> io::Result<()> {
    without_the_disk().and_then(|()| mount(c"disk", c"mount point", libc::MS_BIND))
}

#[test]
fn an_empty_directory_stops_the_start_until_its_disk_is_mounted() {
    let may_mount =
        Command::new("unshare").args(["--mount", "true"]).output().is_ok_and(|run| run.status.success());
    if !may_mount || !fs::exists("/etc/fstab").unwrap() {
        return skip("needs mount namespaces, and an /etc/fstab to cover");
    }
    let setup = Setup::new(&["log.dirs=first,link/data"]).confined(without_the_disk);
    let (home, point) = (setup.home(), setup.home().join("mount point"));
    [&point, &home.join("disk")].iter().for_each(|folder| fs::create_dir(folder).unwrap());
    std::os::unix::fs::symlink("mount point", home.join("link")).unwrap();
    let line = format!("LABEL=data {} xfs nofail 0 2\n", point.display().to_string().replace(' ', "\\040"));
    fs::write(home.join("fstab"), &line).unwrap();

    let message = setup.refusal();
    for words in ["link/data", "mount point, which /etc/fstab names", "not mounted"] {
        assert!(message.contains(words), "{message}");
    }
    assert!(snapshot(&point).is_empty() && !home.join("first").exists());

    let broker = setup.clone().confined(with_the_disk).start();
    let topic = broker.client().create("t", 2, &[]);
    let sent = [0, 1].map(|index| broker.client().fill(&topic, index, 3, 10));
    broker.stop();
    assert_eq!(setup.refusal(), message);

    // Data that is there already is served.
    fs::rename(home.join("disk/data"), point.join("data")).unwrap();
    let broker = setup.start();
    broker.expect_log(&["WARN", "mounting it would hide the data"]);
    assert_eq!([0, 1].map(|index| broker.client().read_values(&topic, index)), sent);
}
