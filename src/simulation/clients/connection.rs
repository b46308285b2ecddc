//! One connection to a broker. It sends encoded Kafka requests, and reads their replies in order.

use std::io::{self, Read, Write};

use bytes::Bytes;
use kafka_protocol::messages::{RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request};

use crate::io::clock::Duration;
use crate::io::net::{SocketAddr, TcpStream};
use crate::simulation::checks::{Rule, broken};
use crate::simulation::host::{CLIENT_PORT, Host};

const CONNECT_TIMEOUT: Duration = Duration::from_millis(300);
const REPLY_TIMEOUT: Duration = Duration::from_millis(1500);

pub struct Connection {
    stream: TcpStream,
    sent: i32,
    received: i32,
}

impl Connection {
    pub fn open(host: &Host) -> io::Result<Self> {
        let address = SocketAddr::new(host.machine.ip(), CLIENT_PORT);
        let stream = TcpStream::connect_timeout(&address, CONNECT_TIMEOUT)?;
        stream.set_read_timeout(Some(REPLY_TIMEOUT))?;
        stream.set_write_timeout(Some(REPLY_TIMEOUT))?;
        Ok(Self { stream, sent: 0, received: 0 })
    }

    pub fn send<R: Request>(&mut self, request: &R, version: i16) -> io::Result<()> {
        self.sent += 1;
        let mut frame = vec![0; 4];
        RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(version)
            .with_correlation_id(self.sent)
            .encode(&mut frame, R::header_version(version))
            .and_then(|()| request.encode(&mut frame, version))
            .expect("the request suits its version");
        let length = frame.len() as u32 - 4;
        frame[..4].copy_from_slice(&length.to_be_bytes());
        self.stream.write_all(&frame)
    }

    pub fn receive<R: Request>(&mut self, version: i16) -> io::Result<R::Response> {
        let mut length = [0; 4];
        self.stream.read_exact(&mut length)?;
        let mut frame = vec![0; u32::from_be_bytes(length) as usize];
        self.stream.read_exact(&mut frame)?;
        self.received += 1;
        let mut frame = Bytes::from(frame);
        let header = ResponseHeader::decode(&mut frame, R::Response::header_version(version));
        match (header, R::Response::decode(&mut frame, version)) {
            (Ok(header), Ok(reply)) if header.correlation_id == self.received && frame.is_empty() => {
                Ok(reply)
            }
            _ => broken(Rule::RepliesAreWellFormed, format!("API {}, version {version}", R::KEY)),
        }
    }
}
