//! What consumers and operators see of transactions that are open, committed and aborted.

use kafka_protocol::messages::write_txn_markers_request::{WritableTxnMarker, WritableTxnMarkerTopic};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Message;

use crate::probe::Probe;
use crate::support::*;
use crate::transactions::start;

pub fn run(probe: &mut Probe) {
    let topic = probe.create("isolated", 2, &["retention.ms=-1", "segment.ms=9000000000000"]);
    let (mut old, mut new) = (start(probe, "old-way", false), start(probe, "new-way", true));
    let batch = |time| Batch::of(["a"]).at(&[time]);
    // Offsets 0 to 3: a transaction that commits, and inside it one that aborts.
    old.send(&topic, 0, batch(1000));
    new.send(&topic, 0, batch(2000));
    old.commit_offset("watched", &topic, 7);
    new.commit_offset("watched", &topic, 8);
    committed_offsets(probe, "pending", &topic);
    new.end(false);
    old.end(true);
    committed_offsets(probe, "settled", &topic);
    // Offsets 4 to 7: an abort, and a plain record behind an open transaction.
    old.send(&topic, 0, batch(3000));
    old.end(false);
    let late = now_ms() + HOUR_MS / 2;
    new.send(&topic, 0, batch(4000));
    probe.client.produce(&topic, 0, &batch(late));
    new.commit_offset("watched", &topic, 9);
    committed_offsets(probe, "pending again", &topic);

    for (isolation, level) in [("uncommitted", 0), ("committed", 1)] {
        for offset in [0, 3, 6, 7, 8] {
            let request = fetch_request(&topic, &[(0, offset)]).with_isolation_level(level);
            fetch(probe, &format!("{isolation} from {offset}"), &request);
        }
        let request = fetch_request(&topic, &[(0, 0)]).with_isolation_level(level);
        fetch(probe, &format!("{isolation}, one batch"), &request.with_max_bytes(1));
        for (case, time) in [("latest", LATEST), ("by time", 1500), ("unstable time", late), ("largest", -3)]
        {
            let request = list_offsets_request(&topic, 0, time).with_isolation_level(level);
            for version in 2..=ListOffsetsRequest::VERSIONS.max {
                let mut reply = probe.client.call(&request, version);
                let found = &mut reply.topics[0].partitions[0].timestamp;
                *found = (*found).min(9999);
                probe.keep::<ListOffsetsRequest>(&format!("{isolation}, {case}"), version, &reply);
            }
        }
    }
    producers(probe, "valid", &topic, &[0, 1]);
    producers(probe, "unknown partition", &topic, &[9]);
    producers(probe, "unknown topic", &Topic::missing(), &[0]);
    producers(probe, "bad name", &Topic { name: "a b".into(), ..Topic::missing() }, &[0]);
    list(probe, &new);
    versions::<WriteTxnMarkersRequest>().for_each(|version| abort_by_hand(probe, version));
}

fn committed_offsets(probe: &mut Probe, case: &str, topic: &Topic) {
    for version in 7..=OffsetFetchRequest::VERSIONS.max {
        for (which, wanted) in [("some", Some((topic, &[0, 1][..]))), ("all", None)] {
            let request = offset_fetch_request("watched", wanted, version);
            probe.ask(&format!("{case}, {which}"), &request, version);
            probe.ask(&format!("{case}, {which}, stable"), &request.with_require_stable(true), version);
        }
    }
}

/// Batches hold producer ids and the times of markers, so the rest of each is compared.
fn fetch(probe: &mut Probe, case: &str, request: &FetchRequest) {
    for version in versions::<FetchRequest>() {
        let mut reply = probe.client.call(request, version);
        let data = &mut reply.responses[0].partitions[0];
        let outline = |batch: &Stored| {
            let (epoch_and_sequence, records) = batch.bytes[MAX_TIMESTAMP_AT + 16..].split_at(6);
            format!("{} {} {epoch_and_sequence:?} {records:?}", batch.base_offset(), batch.attributes())
        };
        let outlines: Vec<_> = split_batches(records(data)).iter().map(outline).collect();
        data.records = Some(outlines.join("; ").into());
        probe.keep::<FetchRequest>(case, version, &reply);
    }
}

fn producers(probe: &mut Probe, case: &str, topic: &Topic, indexes: &[i32]) {
    let topic = describe_producers_request::TopicRequest::default()
        .with_name(topic.wire_name())
        .with_partition_indexes(indexes.into());
    let mut reply = probe.client.call(&DescribeProducersRequest::default().with_topics(vec![topic]), 0);
    for producer in reply.topics[0].partitions.iter_mut().flat_map(|each| &mut each.active_producers) {
        producer.last_timestamp = producer.last_timestamp.min(9999);
    }
    probe.keep::<DescribeProducersRequest>(case, 0, &reply);
}

fn list(probe: &mut Probe, open: &Transactor) {
    let all = ListTransactionsRequest::default;
    let in_states =
        |states: &[&str]| all().with_state_filters(states.iter().map(|name| text(name)).collect());
    let matching = |pattern| all().with_transactional_id_pattern(Some(text(pattern)));
    probe.ask_all("all", &all());
    probe.ask_all("by state", &in_states(&["Ongoing", "Empty", "Dead"]));
    probe.ask_all("unknown state", &in_states(&["ongoing"]));
    probe.ask_all("by producer", &all().with_producer_id_filters(vec![open.id.into(), (-5).into()]));
    probe.ask_from(1, "by duration", &all().with_duration_filter(HOUR_MS));
    for (case, pattern) in
        [("by pattern", ".*-way"), ("part of an id", "way"), ("no pattern", ""), ("bad pattern", "[")]
    {
        probe.ask_from(2, case, &matching(pattern));
    }
}

fn abort_by_hand(probe: &mut Probe, version: i16) {
    let name = format!("by-hand-{version}");
    let topic = probe.create(&name, 1, &[]);
    start(probe, &name, false);
    let mut producer = start(probe, &name, false);
    producer.write(&topic, 0, "a");
    let request = |topic: &Topic, index, epoch, coordinator_epoch| {
        let topic = WritableTxnMarkerTopic::default()
            .with_name(topic.wire_name())
            .with_partition_indexes(vec![index]);
        let marker = WritableTxnMarker::default()
            .with_producer_id(producer.id.into())
            .with_producer_epoch(epoch)
            .with_coordinator_epoch(coordinator_epoch)
            .with_topics(vec![topic]);
        WriteTxnMarkersRequest::default().with_markers(vec![marker])
    };
    probe.ask("unknown topic", &request(&Topic::missing(), 0, 1, 5), version);
    probe.ask("unknown partition", &request(&topic, 9, 1, 5), version);
    probe.ask("old epoch", &request(&topic, 0, 0, 5), version);
    let bumped = |epoch| {
        let mut request = request(&topic, 0, epoch, 5);
        request.markers[0].transaction_version = 2;
        request
    };
    if version >= 2 {
        probe.ask("epoch not raised", &bumped(1), version);
    }
    probe.ask("valid", &request(&topic, 0, 1, 5), version);
    probe.ask("old coordinator", &request(&topic, 0, 1, 4), version);
    producers(probe, "aborted by hand", &topic, &[0]);
    if version >= 2 {
        probe.ask("epoch raised", &bumped(2), version);
        probe.ask("epoch raised, again", &bumped(2), version);
    }
}
