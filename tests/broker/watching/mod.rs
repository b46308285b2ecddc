//! What an operator sees: metrics, health checks, the page and the log.

mod browser;
mod health;
mod listener;
mod logs;
mod metrics;
mod prometheus;

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use crate::support::*;

/// Would end a label, a line of metrics, a line of the log, a JSON string, an attribute and a script.
const HOSTILE: &str = "\"} 1\nforged{a=\"\\'></script><img src=x onerror=\"document.title='taken'\">é";

struct Reply {
    status: u16,
    head: String,
    body: String,
}

fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    Ok(stream)
}

fn content_length(head: &str) -> Option<usize> {
    head.lines().find_map(|line| line.strip_prefix("Content-Length:"))?.trim().parse().ok()
}

fn read_reply(stream: &TcpStream) -> io::Result<Reply> {
    let (mut reader, mut head, mut body) = (BufReader::new(stream), String::new(), String::new());
    while !head.ends_with("\r\n\r\n") {
        if reader.read_line(&mut head)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    reader.take(content_length(&head).unwrap() as u64).read_to_string(&mut body)?;
    Ok(Reply { status: head[9..12].parse().unwrap(), head, body })
}

fn exchange(address: SocketAddr, request: &[u8]) -> io::Result<Reply> {
    let mut stream = connect(address)?;
    stream.write_all(request)?;
    read_reply(&stream)
}

fn request_for(path: &str) -> Vec<u8> {
    format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n").into_bytes()
}

#[track_caller]
fn get(broker: &Broker, path: &str) -> Reply {
    exchange(broker.metrics_address(), &request_for(path)).unwrap()
}

/// Each series, as it is written, with its value.
struct Scrape(BTreeMap<String, f64>);

impl Scrape {
    /// One that every shard had the time to answer.
    #[track_caller]
    fn of(broker: &Broker) -> Self {
        let mut scrape = Self(BTreeMap::new());
        wait_until("a scrape is whole", || {
            scrape = Self::parse(&get(broker, "/metrics").body);
            scrape.sum("spool_scrape_incomplete{reason=\"silent_shard\"}") == 0.0
        });
        scrape
    }

    #[track_caller]
    fn parse(page: &str) -> Self {
        let mut all = BTreeMap::new();
        for line in page.lines().filter(|line| !line.starts_with('#')) {
            let (series, value) = line.rsplit_once(' ').unwrap();
            assert!(all.insert(series.to_owned(), value.parse().unwrap()).is_none(), "{series} comes twice");
        }
        Self(all)
    }

    fn values(&self, prefix: &str) -> Vec<f64> {
        self.0.iter().filter(|(series, _)| series.starts_with(prefix)).map(|(_, value)| *value).collect()
    }

    #[track_caller]
    fn sum(&self, prefix: &str) -> f64 {
        assert!(!self.values(prefix).is_empty(), "no series starts with {prefix}");
        self.values(prefix).iter().sum()
    }
}

/// Makes a group with one member, whose client id is `client_id`, and with this offset in partition 0.
fn join_and_commit(client: &mut Client, group: &str, client_id: &str, topic: &Topic, offset: i64) {
    use kafka_protocol::messages::ConsumerGroupHeartbeatRequest;
    assert_eq!(commit(client, &commit_request(group, topic, &[(0, offset, "")])), [0]);
    let frame = client.frame(&consumer_join(group, "member", topic), 1);
    let (length, rest) = ((client_id.len() as i16).to_be_bytes(), &frame[12 + 2 + "test".len()..]);
    client.offer(&framed(&[&frame[4..12], &length, client_id.as_bytes(), rest].concat()));
    assert_eq!(client.receive::<ConsumerGroupHeartbeatRequest>(1).error_code, 0);
}
