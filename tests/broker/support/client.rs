//! A blocking client that sends exactly what it is told to, and never retries.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::create_topics_response::CreatableTopicResult;
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::list_offsets_response::ListOffsetsPartitionResponse;
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::{InitProducerIdRequest, MetadataRequest, RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request};

use super::*;

/// The versions for tests that do not care: the newest that name topics.
pub const PRODUCE: i16 = 12;
pub const FETCH: i16 = 12;
pub const LIST_OFFSETS: i16 = 10;
pub const METADATA: i16 = 13;
pub const CREATE_TOPICS: i16 = 7;

pub const LATEST: i64 = -1;
pub const EARLIEST: i64 = -2;
pub const MAX_TIMESTAMP: i64 = -3;

pub struct Client {
    pub stream: TcpStream,
    sent: i32,
    received: i32,
}

/// A request's header, for a body that may be anything.
pub fn header<R: Request>(version: i16, correlation_id: i32) -> Vec<u8> {
    let header = RequestHeader::default()
        .with_request_api_key(R::KEY)
        .with_request_api_version(version)
        .with_correlation_id(correlation_id)
        .with_client_id(Some("test".into()));
    let mut bytes = Vec::new();
    header.encode(&mut bytes, R::header_version(version)).unwrap();
    bytes
}

/// A request with its header, without the length prefix.
pub fn encode<R: Request>(request: &R, version: i16, correlation_id: i32) -> Vec<u8> {
    let mut bytes = header::<R>(version, correlation_id);
    request.encode(&mut bytes, version).unwrap();
    bytes
}

pub fn framed(payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as i32).to_be_bytes(), payload].concat()
}

pub fn timed_out(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut)
}

impl Client {
    pub fn connect(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        Self { stream, sent: 0, received: 0 }
    }

    /// Encodes a request with its length, and expects its reply after those that are already due.
    pub fn frame<R: Request>(&mut self, request: &R, version: i16) -> Vec<u8> {
        self.sent += 1;
        framed(&encode(request, version, self.sent))
    }

    #[track_caller]
    pub fn send<R: Request>(&mut self, request: &R, version: i16) {
        let frame = self.frame(request, version);
        self.stream.write_all(&frame).unwrap();
    }

    /// Sends a request that gets no reply.
    #[track_caller]
    pub fn tell<R: Request>(&mut self, request: &R, version: i16) {
        self.stream.write_all(&framed(&encode(request, version, -1))).unwrap();
    }

    /// Sends bytes that the broker may hang up on before it has them all.
    pub fn offer(&mut self, bytes: &[u8]) {
        if let Err(error) = self.stream.write_all(bytes) {
            assert!(!timed_out(&error), "the broker neither read on nor hung up");
        }
    }

    pub fn read_frame(&mut self) -> io::Result<Bytes> {
        let mut length = [0; 4];
        self.stream.read_exact(&mut length)?;
        let mut frame = vec![0; u32::from_be_bytes(length) as usize];
        self.stream.read_exact(&mut frame)?;
        Ok(frame.into())
    }

    /// Decodes the next reply, which must come in request order and leave no bytes over.
    #[track_caller]
    pub fn decode<R: Request>(&mut self, mut frame: Bytes, version: i16) -> R::Response {
        self.received += 1;
        let header = ResponseHeader::decode(&mut frame, R::Response::header_version(version)).unwrap();
        assert_eq!(header.correlation_id, self.received, "a reply is out of order");
        let response = R::Response::decode(&mut frame, version).unwrap();
        assert_eq!(frame.len(), 0, "bytes left over in API {} v{version}", R::KEY);
        response
    }

    #[track_caller]
    pub fn receive<R: Request>(&mut self, version: i16) -> R::Response {
        match self.read_frame() {
            Ok(frame) => self.decode::<R>(frame, version),
            Err(error) => panic!("no reply to API {} v{version}: {error}", R::KEY),
        }
    }

    #[track_caller]
    pub fn call<R: Request>(&mut self, request: &R, version: i16) -> R::Response {
        self.send(request, version);
        self.receive::<R>(version)
    }

    /// Waits for the broker to close the connection without a further byte.
    #[track_caller]
    pub fn expect_closed(&mut self, why: &str) {
        match self.stream.read(&mut [0]) {
            Ok(read) => assert_eq!(read, 0, "{why}: got a reply"),
            Err(error) => assert!(!timed_out(&error), "{why}: the connection stayed open"),
        }
    }

    /// Checks that no reply comes for a moment. A slow machine can make this pass, but never fail.
    #[track_caller]
    pub fn expect_silence(&mut self) {
        self.stream.set_read_timeout(Some(Duration::from_millis(150))).unwrap();
        let outcome = self.stream.peek(&mut [0]);
        assert!(outcome.as_ref().is_err_and(timed_out), "expected silence, got {outcome:?}");
        self.stream.set_read_timeout(Some(PATIENCE)).unwrap();
    }

    /// One round trip, which shows that the broker has taken the connection and serves it.
    #[track_caller]
    pub fn ping(&mut self) {
        assert_eq!(self.call(&metadata_request(&[], false), METADATA).brokers.len(), 1);
    }

    #[track_caller]
    pub fn try_create(&mut self, name: &str, partitions: i32, settings: &[&str]) -> CreatableTopicResult {
        self.call(&create_request([new_topic(name, partitions, settings)]), CREATE_TOPICS).topics.remove(0)
    }

    #[track_caller]
    pub fn create(&mut self, name: &str, partitions: i32, settings: &[&str]) -> Topic {
        let result = self.try_create(name, partitions, settings);
        assert_eq!(result.error_code, 0, "creating {name}: {:?}", result.error_message);
        Topic { name: name.to_owned(), id: result.topic_id }
    }

    #[track_caller]
    pub fn delete(&mut self, topic: &Topic) -> i16 {
        self.call(&delete_request(topic, 5), 5).responses[0].error_code
    }

    /// The names of all topics, sorted.
    #[track_caller]
    pub fn topic_names(&mut self) -> Vec<String> {
        let all = self.call(&MetadataRequest::default().with_topics(None), METADATA).topics;
        let mut names: Vec<_> = all.into_iter().map(|topic| topic.name.unwrap().to_string()).collect();
        names.sort();
        names
    }

    #[track_caller]
    pub fn try_produce(&mut self, topic: &Topic, partition: i32, batch: &[u8]) -> PartitionProduceResponse {
        let mut response = self.call(&produce_request(topic, &[(partition, batch)]), PRODUCE);
        response.responses.remove(0).partition_responses.remove(0)
    }

    /// The batch's base offset.
    #[track_caller]
    pub fn produce(&mut self, topic: &Topic, partition: i32, batch: &Batch) -> i64 {
        let result = self.try_produce(topic, partition, &batch.encode());
        assert_eq!(result.error_code, 0, "producing: {:?}", result.error_message);
        result.base_offset
    }

    /// Appends `count` batches of one record each, and returns their values.
    #[track_caller]
    pub fn fill(&mut self, topic: &Topic, partition: i32, count: usize, size: usize) -> Vec<Vec<u8>> {
        let first = self.offset(topic, partition, LATEST) as u64 + ((partition as u64) << 32);
        let values: Vec<_> = (first..).take(count).map(|seed| noise(seed, size)).collect();
        for value in &values {
            self.produce(topic, partition, &Batch::of([value]));
        }
        values
    }

    #[track_caller]
    pub fn fetch(&mut self, topic: &Topic, partition: i32, offset: i64) -> PartitionData {
        let response = self.call(&fetch_request(topic, &[(partition, offset)]), FETCH);
        partitions(response).remove(0)
    }

    /// The batches from the log's start to its end, as they arrive.
    #[track_caller]
    pub fn read_bytes(&mut self, topic: &Topic, partition: i32) -> Vec<u8> {
        let mut offset = self.offset(topic, partition, EARLIEST);
        let mut log = Vec::new();
        loop {
            let data = self.fetch(topic, partition, offset);
            assert_eq!(data.error_code, 0, "fetching offset {offset}");
            if offset == data.high_watermark {
                return log;
            }
            let batches = split_batches(data.records.as_ref().unwrap());
            assert!(!batches.is_empty(), "no batch at offset {offset}, below the watermark");
            for batch in batches {
                assert_eq!(batch.base_offset(), offset, "offsets have a gap or an overlap");
                offset = batch.last_offset() + 1;
                log.extend_from_slice(batch.bytes);
            }
        }
    }

    /// The value of every record in the log.
    #[track_caller]
    pub fn read_values(&mut self, topic: &Topic, partition: i32) -> Vec<Vec<u8>> {
        values(&self.read_bytes(topic, partition))
    }

    #[track_caller]
    pub fn list_offset(&mut self, topic: &Topic, partition: i32, time: i64) -> ListOffsetsPartitionResponse {
        let mut response = self.call(&list_offsets_request(topic, partition, time), LIST_OFFSETS);
        response.topics.remove(0).partitions.remove(0)
    }

    #[track_caller]
    pub fn offset(&mut self, topic: &Topic, partition: i32, time: i64) -> i64 {
        let result = self.list_offset(topic, partition, time);
        assert_eq!(result.error_code, 0, "listing the offset for {time}");
        result.offset
    }

    #[track_caller]
    pub fn new_producer_id(&mut self) -> i64 {
        let response = self.call(&InitProducerIdRequest::default().with_transactional_id(None), 5);
        assert_eq!((response.error_code, response.producer_epoch), (0, 0));
        response.producer_id.0
    }
}
