//! Bad frames cost their own request or connection and nothing else.
//!
//! Each test runs with 1 GiB of address space, so that an allocation sized by the input aborts the broker
//! even where the kernel would have granted it untouched.

use std::net::Shutdown;
use std::time::Duration;

use kafka_protocol::messages::*;
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::support::*;

const HUGE_COUNT: &[u8] = &[0x7f, 0xff, 0xff, 0xff];
const HUGE_VARINT: &[u8] = &[0xff, 0xff, 0xff, 0xff, 0x07];

/// A broker, and a bystander whose connection and records must come to no harm.
struct Scene {
    broker: Broker,
    bystander: Client,
    witness: Topic,
    target: Topic,
    sent: Vec<Vec<u8>>,
}

impl Scene {
    fn new() -> Self {
        let limit =
            || Ok(setrlimit(Resource::As, Rlimit { current: Some(1 << 30), maximum: Some(1 << 30) })?);
        let broker =
            Setup::new(&["spool.max.partitions=100", "message.max.bytes=20000000"]).confined(limit).start();
        let mut bystander = broker.client();
        let (witness, target) = (bystander.create("the-witness", 1, &[]), bystander.create("t", 1, &[]));
        let sent = bystander.fill(&witness, 0, 3, 100);
        Self { broker, bystander, witness, target, sent }
    }

    /// A valid request of each API, in its oldest and its newest encoding.
    fn samples(&self) -> Vec<Vec<u8>> {
        let topic = &self.target;
        let produce = produce_request(topic, &[(0, Batch::of(["x"]).encode())]);
        let producer_id = InitProducerIdRequest::default().with_transactional_id(None);
        let software = ApiVersionsRequest::default()
            .with_client_software_name(text("a"))
            .with_client_software_version(text("1"));
        [
            [3, 13].map(|version| encode(&produce, version, 1)),
            [4, 18].map(|version| encode(&fetch_request(topic, &[(0, 0)]), version, 1)),
            [1, 10].map(|version| encode(&list_offsets_request(topic, 0, 0), version, 1)),
            [0, 13].map(|version| encode(&metadata_request(&["t"], true), version, 1)),
            [2, 7].map(|version| encode(&create_request([new_topic("new", 1, &["flush.ms=1"])]), version, 1)),
            [1, 6].map(|version| encode(&delete_request(&Topic::missing(), version), version, 1)),
            [0, 5].map(|version| encode(&producer_id, version, 1)),
            [0, 4].map(|version| encode(&software, version, 1)),
            [
                encode(&FindCoordinatorRequest::default().with_key(text("g")), 0, 1),
                encode(&FindCoordinatorRequest::default().with_coordinator_keys(vec![text("g")]), 6, 1),
            ],
        ]
        .concat()
    }

    #[track_caller]
    fn expect_hang_up(&self, why: &str, bytes: &[u8]) {
        let mut client = self.broker.client();
        client.offer(bytes);
        client.expect_closed(why);
    }

    /// Sends a frame that may or may not be valid, or may be a long poll, and gives the broker time to act.
    fn throw(&self, payload: &[u8]) {
        let mut client = self.broker.client();
        client.offer(&framed(payload));
        client.stream.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
        let _ = client.read_frame();
    }

    #[track_caller]
    fn assert_unharmed(mut self) {
        self.sent.extend(self.bystander.fill(&self.witness, 0, 1, 100));
        assert_eq!(self.broker.client().read_values(&self.witness, 0), self.sent);
        assert_eq!(self.broker.stop().start().client().read_values(&self.witness, 0), self.sent);
    }
}

#[test]
fn nonsense_closes_its_connection() {
    let scene = Scene::new();
    let with_api = |key: i16, version: i16| {
        framed(
            &[&key.to_be_bytes()[..], &version.to_be_bytes(), &[0, 0, 0, 1, 0xff, 0xff], &[0; 40]].concat(),
        )
    };
    for (why, bytes) in [
        ("a negative length", vec![0xff; 4]),
        ("the largest length", HUGE_COUNT.to_vec()),
        ("an empty frame", framed(&[])),
        ("HTTP", b"GET / HTTP/1.1\r\n\r\n".to_vec()),
        ("TLS", b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03".to_vec()),
        ("noise", framed(&noise(1, 100_000))),
        ("an unknown API", with_api(999, 0)),
        ("a negative API", with_api(-1, 0)),
        ("an API that is not advertised", with_api(4, 0)),
        ("a version too new", with_api(3, 99)),
        ("a version too old", with_api(1, 3)),
        ("a negative version", with_api(3, -1)),
    ] {
        scene.expect_hang_up(why, &bytes);
    }
    scene.assert_unharmed();
}

#[test]
fn a_request_cut_at_any_byte_closes_its_connection() {
    let mut scene = Scene::new();
    for sample in scene.samples() {
        for length in 1..sample.len() {
            scene.expect_hang_up(&format!("{length} bytes of {sample:x?}"), &framed(&sample[..length]));
        }
        let mut client = scene.broker.client();
        client.offer(&framed(&sample)[..sample.len()]);
        client.stream.shutdown(Shutdown::Write).unwrap();
        client.expect_closed("the stream ends within a frame");
    }
    assert_eq!(scene.bystander.offset(&scene.target, 0, LATEST), 0);
    scene.assert_unharmed();
}

#[test]
fn a_request_that_arrives_byte_by_byte_is_served() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    for byte in client.frame(&produce_request(&topic, &[(0, Batch::of(["slow"]).encode())]), PRODUCE) {
        client.offer(&[byte]);
        std::thread::sleep(Duration::from_millis(1));
    }
    client.receive::<ProduceRequest>(PRODUCE);
    assert_eq!(client.read_values(&topic, 0), [b"slow"]);
}

#[test]
fn a_huge_count_at_any_position_allocates_nothing() {
    let scene = Scene::new();
    scene.expect_hang_up("Metadata v1", &framed(&[&header::<MetadataRequest>(1, 1), HUGE_COUNT].concat()));
    scene.expect_hang_up("Metadata v12", &framed(&[&header::<MetadataRequest>(12, 1), HUGE_VARINT].concat()));
    for (index, sample) in scene.samples().into_iter().enumerate() {
        let (count, replaced) = if index % 2 == 0 { (HUGE_COUNT, 4) } else { (HUGE_VARINT, 1) };
        for position in 8..=sample.len() - replaced {
            scene.throw(&[&sample[..position], count, &sample[position + replaced..]].concat());
        }
    }
    scene.assert_unharmed();
}

/// The count is honest here, but each item of two bytes would decode to dozens.
#[test]
fn millions_of_empty_items_do_not_exhaust_memory() {
    const ITEMS: usize = 20_000_000;
    let scene = Scene::new();
    let mut client = scene.broker.client();
    client.offer(&framed(
        &[header::<MetadataRequest>(1, 1), (ITEMS as i32).to_be_bytes().to_vec(), vec![0; 2 * ITEMS]]
            .concat(),
    ));
    assert!(!client.read_frame().is_err_and(|error| timed_out(&error)));
    scene.assert_unharmed();
}

#[test]
fn random_changes_to_valid_requests_do_no_harm() {
    let scene = Scene::new();
    let mut random = Random(4);
    for sample in scene.samples() {
        for _ in 0..60 {
            let mut mutant = sample.clone();
            for _ in 0..=random.below(3) {
                let position = 2 + random.below(mutant.len() - 2);
                mutant[position] = [0, 1, 0x7f, 0x80, 0xff, random.number() as u8][random.below(6)];
            }
            scene.throw(&mutant);
        }
    }
    scene.assert_unharmed();
}

#[test]
fn extreme_numbers_in_a_batch_with_a_valid_checksum_do_no_harm() {
    let mut scene = Scene::new();
    let batch = Batch::of(["one", "two"]).by(1, 0, 0).encode();
    for position in 0..batch.len() - 8 {
        for extreme in [i64::MAX, i64::MIN, -1] {
            scene.bystander.try_produce(
                &scene.target,
                0,
                &patched(batch.clone(), position, &extreme.to_be_bytes()),
            );
        }
    }
    // Whatever was accepted must be readable, with offsets that neither skip nor repeat.
    assert!(!scene.bystander.read_bytes(&scene.target, 0).is_empty());
    assert_eq!(scene.bystander.list_offset(&scene.target, 0, MAX_TIMESTAMP).error_code, 0);
    scene.assert_unharmed();
}

#[test]
fn a_compression_bomb_costs_its_own_request() {
    let mut scene = Scene::new();
    let bomb = Batch::of([vec![0; 129 << 20]]);
    let plain = bomb.plain_records();
    let shell = |codec| Batch::of([""]).compressed(codec);
    let mut client = scene.broker.client();
    for codec in Codec::COMPRESSING {
        let result = client.try_produce(&scene.target, 0, &shell(codec).wrap(&codec.compress(&plain)));
        assert_eq!(result.error_code, code::MESSAGE_TOO_LARGE, "{codec:?}");
    }
    // Headers that only claim a size: 4 GiB of snappy output, and a zstd window of 2 GiB.
    for (codec, claim) in
        [(Codec::Snappy, &b"\xff\xff\xff\xff\x0f\0a"[..]), (Codec::Zstd, b"\x28\xb5\x2f\xfd\0\xa8\x09\0\0a")]
    {
        assert_ne!(
            client.try_produce(&scene.target, 0, &shell(codec).wrap(claim)).error_code,
            0,
            "{codec:?}"
        );
    }
    let large = Batch::of([vec![0; 20 << 20]]).compressed(Codec::Zstd);
    assert_eq!(scene.bystander.produce(&scene.target, 0, &large), 0);
    scene.assert_unharmed();
}

#[test]
fn a_length_prefix_alone_costs_no_memory_and_holds_up_no_small_request() {
    let mut scene = Scene::new();
    let before = scene.broker.resident_bytes();
    let mut claimants: Vec<_> = (0..40).map(|_| scene.broker.client()).collect();
    for (client, length) in claimants.iter_mut().zip([100_000_000_i32, 10_000_000].into_iter().cycle()) {
        client.ping();
        client.offer(&length.to_be_bytes());
    }
    for _ in 0..2 {
        scene.broker.client().fill(&scene.target, 0, 5, 100);
    }
    scene.bystander.expect_silence();
    let growth = scene.broker.resident_bytes().saturating_sub(before);
    assert!(growth < 32 << 20, "40 prefixes took {growth} bytes");
    // Had the small requests waited, it would have been for these to time out.
    claimants[0].expect_silence();
    scene.assert_unharmed();
}
