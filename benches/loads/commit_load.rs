//! Commits offsets to any Kafka broker as fast as it answers, and prints the commits a second.
//!
//!     commit_load HOST:PORT CONNECTIONS WARMUP_SECONDS SECONDS
//!
//! Each connection is a group of its own, with one commit of one partition in flight. Every reply is
//! checked, and so is each group's offset at the end.

mod wire;

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use wire::{Result, frame, receive, string};

const TOPIC: &str = "spool-commit-load";
/// How long the topic and the coordinators may take to appear.
const PATIENCE: Duration = Duration::from_secs(60);

/// An array of one topic with partition 0, up to that partition's further fields.
fn partition_zero() -> Vec<u8> {
    [&[0, 0, 0, 1], &string(TOPIC)[..], &[0, 0, 0, 1], &[0; 4]].concat()
}

struct Committer {
    socket: BufReader<TcpStream>,
    group: Vec<u8>,
    /// OffsetCommit v7. Its last fields are the offset, the leader epoch and the empty metadata.
    commit: Vec<u8>,
    reply: Vec<u8>,
    offset: i64,
}

impl Committer {
    fn connect(address: &str, number: usize) -> Result<Self> {
        let socket = TcpStream::connect(address)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        let group = string(&format!("{TOPIC}-{number}"));
        let no_member = [0xff, 0xff, 0xff, 0xff, 0, 0, 0xff, 0xff];
        let commit = frame(8, 7, &[&group, &no_member, &partition_zero(), &[0; 8], &[0xff; 4], &[0; 2]]);
        let mut committer =
            Self { socket: BufReader::new(socket), group, commit, reply: Vec::new(), offset: 0 };

        let limit = Instant::now() + PATIENCE;
        loop {
            // Metadata makes the topic, and FindCoordinator the offsets topic.
            committer.call(&frame(3, 4, &[&[0, 0, 0, 1], &string(TOPIC), &[1]]))?;
            committer.call(&frame(10, 0, &[&committer.group]))?;
            committer.send_commit()?;
            match committer.await_commit() {
                Err(_) if Instant::now() < limit => std::thread::sleep(Duration::from_millis(50)),
                outcome => return outcome.map(|()| committer),
            }
        }
    }

    fn call(&mut self, request: &[u8]) -> Result<&[u8]> {
        self.socket.get_mut().write_all(request)?;
        receive(&mut self.socket, &mut self.reply)
    }

    fn send_commit(&mut self) -> Result<()> {
        self.offset += 1;
        let at = self.commit.len() - 14;
        self.commit[at..at + 8].copy_from_slice(&self.offset.to_be_bytes());
        Ok(self.socket.get_mut().write_all(&self.commit)?)
    }

    fn await_commit(&mut self) -> Result<()> {
        match receive(&mut self.socket, &mut self.reply)?.last_chunk().copied().map(i16::from_be_bytes) {
            Some(0) => Ok(()),
            code => Err(format!("a commit failed with error {code:?}").into()),
        }
    }

    /// OffsetFetch v1 ends in the offset, the empty metadata and an error code.
    fn check_offset(&mut self) -> Result<()> {
        let (request, expected) = (
            frame(9, 1, &[&self.group, &partition_zero()]),
            [&self.offset.to_be_bytes()[..], &[0; 4]].concat(),
        );
        if self.call(&request)?.ends_with(&expected) {
            Ok(())
        } else {
            Err("the last commit is not the group's offset".into())
        }
    }
}

/// Returns the commits a second. Each connection has one in flight before and after.
///
/// It polls, so that the time to wake this process is in no broker's figure.
fn run(committers: &mut [Committer], seconds: f64) -> Result<f64> {
    committers.iter().try_for_each(|committer| committer.socket.get_ref().set_nonblocking(true))?;
    let (started, mut commits) = (Instant::now(), 0);
    while started.elapsed().as_secs_f64() < seconds {
        for committer in &mut *committers {
            match committer.socket.fill_buf() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
                // A reply this small arrives whole.
                outcome => outcome.map(drop)?,
            }
            committer.await_commit()?;
            committer.send_commit()?;
            commits += 1;
        }
    }
    let rate = f64::from(commits) / started.elapsed().as_secs_f64();
    committers.iter().try_for_each(|committer| committer.socket.get_ref().set_nonblocking(false))?;
    Ok(rate)
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [address, connections, warmup, seconds] = &arguments[..] else {
        return Err("usage: commit_load HOST:PORT CONNECTIONS WARMUP_SECONDS SECONDS".into());
    };
    let mut committers = (0..connections.parse()?)
        .map(|number| Committer::connect(address, number))
        .collect::<Result<Vec<_>>>()?;
    committers.iter_mut().try_for_each(Committer::send_commit)?;
    run(&mut committers, warmup.parse()?)?;
    let rate = run(&mut committers, seconds.parse()?)?;
    for committer in &mut committers {
        committer.await_commit()?;
        committer.check_offset()?;
    }
    println!("{rate:.0}");
    Ok(())
}
