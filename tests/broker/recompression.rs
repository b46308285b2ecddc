//! A topic's `compression.type` decides the codec that its batches are stored in.

use crate::support::*;

fn prose(length: usize) -> Vec<u8> {
    let (mut random, words) = (Random(1), ["offset ", "segment ", "a ", "partition ", "of ", "the "]);
    std::iter::repeat_with(|| words[random.below(6)]).flat_map(str::bytes).take(length).collect()
}

#[test]
fn every_codec_becomes_the_topics_on_the_reactor_and_off_it() {
    let broker = Broker::start(&["message.max.bytes=10000000"]);
    let mut client = broker.client();
    let (id, small, large) = (client.new_producer_id(), prose(500), vec![b'x'; 5 << 20]);
    for (codec, name) in (0..).zip(["uncompressed", "gzip", "snappy", "lz4", "zstd"]) {
        let topic = client.create(name, 1, &[&format!("compression.type={name}")]);
        let mut expected = Vec::new();
        let sources = [Codec::None].into_iter().chain(Codec::COMPRESSING).map(|codec| (codec, &small));
        for (sequence, (source, value)) in (0..).step_by(2).zip(sources.chain([(Codec::Lz4, &large)])) {
            let mut batch = keyed(&[("a", Some(value)), ("b", None)]).compressed(source).by(id, 0, sequence);
            batch.records[1].headers = vec![("twice", None), ("twice", Some("2"))];
            let base = client.produce(&topic, 0, &batch);
            let sent = decode_records(&batch.encode()).into_iter();
            expected.extend(sent.map(|record| Decoded { offset: base + record.offset, codec, ..record }));
        }
        assert!(client.consume(&topic) == expected, "{name}");
        let first = &log_bytes(&broker.setup.folder(&topic, 0))[HEADER_BYTES..];
        assert_eq!(first.starts_with(b"\x82SNAPPY\0"), name == "snappy");
        // Java reads only lz4 frames whose blocks are independent.
        assert!(name != "lz4" || first[4] & 0x20 != 0);
    }
}

#[test]
fn levels_are_honoured() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    for (name, levels) in [("gzip", [1, 9]), ("zstd", [-5, 19])] {
        let [fast, small] = levels.map(|level| {
            let settings = [format!("compression.type={name}"), format!("compression.{name}.level={level}")];
            let topic = client.create(&format!("{name}{level}"), 1, &[&settings[0], &settings[1]]);
            client.produce(&topic, 0, &Batch::of([prose(50_000)]));
            client.read_bytes(&topic, 0).len()
        });
        assert!(small < fast, "{name}: {small} against {fast}");
    }
}

#[test]
fn the_size_is_checked_again_and_grown_batches_keep_their_order() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 12, &["compression.type=uncompressed"]);
    let batch = |length| Batch::of([vec![0; length]]).compressed(Codec::Zstd).encode();
    for length in [2 << 20, 20 << 20] {
        assert_eq!(client.try_produce(&topic, 0, &batch(length)).error_code, code::MESSAGE_TOO_LARGE);
    }
    let request =
        produce_request(&topic, &(0..12).map(|partition| (partition, batch(700_000))).collect::<Vec<_>>());
    (0..2).for_each(|_| client.send(&request, PRODUCE));
    for offset in 0..2 {
        let reply = client.receive::<kafka_protocol::messages::ProduceRequest>(PRODUCE);
        assert!(
            reply.responses[0]
                .partition_responses
                .iter()
                .all(|p| (p.error_code, p.base_offset) == (0, offset))
        );
    }
}
