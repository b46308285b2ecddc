//! Stands in front of a healthy broker and makes it look like one with a fault.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

const PRODUCE: u8 = 0;
const FETCH: u8 = 1;
const METADATA: u8 = 3;
const OFFSET_COMMIT: u8 = 8;
const FIND_COORDINATOR: u8 = 10;
const NOT_LEADER_OR_FOLLOWER: u8 = 6;
/// The fault strikes this Produce request, counting from one.
const VICTIM: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// Acknowledges a request and drops it.
    Lose,
    Duplicate,
    /// Acknowledges a request and appends it after the next one.
    Reorder,
    /// Flips a bit in the first Fetch reply that has a record.
    Corrupt,
    Stall(Duration),
    /// Closes the connection in place of an answer.
    Disconnect,
    /// The same, once the broker has the request.
    LoseReply,
    /// Acknowledges every commit after the first that succeeds, and drops it.
    LoseCommits,
    /// From then on the leader is at another address, and the first one refuses to produce.
    MoveLeader,
    /// Drops every Produce request.
    Hang,
}

pub struct Proxy {
    fault: Fault,
    broker: String,
    /// The first leader's port, and the second's.
    ports: [u16; 2],
    produced: AtomicUsize,
    fetched: AtomicUsize,
}

impl Proxy {
    /// Returns the address to give as the bootstrap server.
    pub fn start(broker: &str, fault: Fault) -> String {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let ports = listeners.each_ref().map(|listener| listener.local_addr().unwrap().port());
        let (produced, fetched) = Default::default();
        let proxy = Arc::new(Self { fault, broker: broker.to_owned(), ports, produced, fetched });
        for (listener, port) in listeners.into_iter().zip(ports) {
            let proxy = Arc::clone(&proxy);
            thread::spawn(move || {
                for client in listener.incoming().flatten() {
                    let proxy = Arc::clone(&proxy);
                    thread::spawn(move || proxy.serve(client, port));
                }
            });
        }
        format!("127.0.0.1:{}", ports[0])
    }

    fn leader_port(&self) -> u16 {
        self.ports[usize::from(self.fault == Fault::MoveLeader && self.produced.load(SeqCst) >= VICTIM)]
    }

    fn serve(&self, mut client: TcpStream, port: u16) -> io::Result<()> {
        let mut broker = TcpStream::connect(&self.broker)?;
        client.set_nodelay(true)?;
        let mut forward = |request: &[u8]| broker.write_all(request).and_then(|()| read_frame(&mut broker));
        let (mut last_ack, mut held) = (Vec::new(), None);
        loop {
            let request = read_frame(&mut client)?;
            let api = request[5];
            let nth = if api == PRODUCE { self.produced.fetch_add(1, SeqCst) + 1 } else { 0 };
            let false_ack = || [&last_ack[..4], &request[8..12], &last_ack[8..]].concat();
            let mut reply = match self.fault {
                Fault::Lose if nth == VICTIM => false_ack(),
                Fault::Duplicate if nth == VICTIM => forward(&request).and_then(|_| forward(&request))?,
                Fault::Reorder if nth == VICTIM => {
                    held = Some(request.clone());
                    false_ack()
                }
                Fault::Stall(time) if nth == VICTIM => {
                    thread::sleep(time);
                    forward(&request)?
                }
                Fault::Disconnect if nth == VICTIM => return Ok(()),
                Fault::LoseReply if nth == VICTIM => return forward(&request).map(drop),
                Fault::LoseCommits if api == OFFSET_COMMIT && last_ack.ends_with(&[0, 0]) => false_ack(),
                Fault::Hang if api == PRODUCE => continue,
                Fault::MoveLeader if api == PRODUCE && port != self.leader_port() => {
                    // Three 64-bit fields and the throttle time follow the one partition's error code.
                    let mut refusal = false_ack();
                    let code_end = refusal.len() - 28;
                    refusal[code_end - 1] = NOT_LEADER_OR_FOLLOWER;
                    refusal
                }
                _ => {
                    let reply = forward(&request)?;
                    held.take().map(|earlier| forward(&earlier)).transpose()?;
                    reply
                }
            };
            match api {
                PRODUCE | OFFSET_COMMIT => last_ack.clone_from(&reply),
                METADATA => self.advertise(&mut reply),
                FIND_COORDINATOR if self.fault == Fault::LoseCommits => self.advertise(&mut reply),
                FETCH
                    if self.fault == Fault::Corrupt
                        && reply.len() > 1024
                        && self.fetched.fetch_add(1, SeqCst) == 0 =>
                {
                    let inside_a_value = reply.len() - 100;
                    reply[inside_a_value] ^= 1;
                }
                _ => {}
            }
            client.write_all(&reply)?;
        }
    }

    /// Puts the proxy's port in place of the broker's, which follows its host.
    fn advertise(&self, metadata: &mut [u8]) {
        let host = b"127.0.0.1";
        let Some(port) = metadata.windows(host.len()).position(|bytes| bytes == host) else { return };
        let port = port + host.len();
        metadata[port..port + 4].copy_from_slice(&u32::from(self.leader_port()).to_be_bytes());
    }
}

/// A request or a reply, with its length.
fn read_frame(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let mut frame = length.to_vec();
    frame.resize(4 + u32::from_be_bytes(length) as usize, 0);
    stream.read_exact(&mut frame[4..])?;
    Ok(frame)
}
