//! A disk without room, played by a limit on the size of files, loses nothing and heals by itself.

use std::fs;

use rustix::process::{Resource, Rlimit, setrlimit};

use crate::support::*;

#[test]
fn a_write_without_room_is_refused_cut_off_and_taken_later() {
    for path in ["uring", "pwrite"] {
        let broker = Broker::start(&[&format!("spool.append.path={path}")]);
        let mut client = broker.client();
        let topic = client.create("t", 1, &[]);
        let mut sent = client.fill(&topic, 0, 2, 40_000);
        broker.limit_files(Some(100_000));
        let refused = client.try_produce(&topic, 0, &Batch::of([noise(9, 40_000)]).encode());
        assert_eq!(refused.error_code, code::STORAGE_ERROR);
        assert!(client.read_values(&topic, 0) == sent);
        sent.extend(client.fill(&topic, 0, 1, 10));

        broker.limit_files(None);
        sent.extend(client.fill(&topic, 0, 1, 5000));
        let broker = broker.kill().start();
        assert!(broker.client().read_values(&topic, 0) == sent);
        assert!(!broker.stderr().contains("torn"), "{}", broker.stderr());
    }
}

#[test]
fn a_new_producer_cannot_overtake_its_own_refused_batch() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let (topic, id) = (client.create("t", 1, &[]), client.new_producer_id());
    let (first, second) = (Batch::of([noise(1, 200_000)]).by(id, 0, 0), Batch::of(["small"]).by(id, 0, 1));
    broker.limit_files(Some(100_000));
    assert_eq!(client.try_produce(&topic, 0, &first.encode()).error_code, code::STORAGE_ERROR);
    assert_eq!(client.try_produce(&topic, 0, &second.encode()).error_code, code::OUT_OF_ORDER_SEQUENCE);
    broker.limit_files(None);
    assert_eq!([&first, &second].map(|batch| client.produce(&topic, 0, batch)), [0, 1]);
}

#[test]
fn the_answer_to_a_deletion_is_true_wherever_the_room_ends() {
    let mut broker = Broker::start(&["spool.cores=1"]);
    let frames = broker.setup.data().join("spool.metadata/raft.frames");
    let mut outcomes = Vec::new();
    for room in (0..240).step_by(30) {
        let topic = broker.client().create(&format!("t{room}"), 1, &[]);
        broker.limit_files(Some(fs::metadata(&frames).unwrap().len() + room));
        let deleted = broker.client().delete(&topic) == 0;
        broker = broker.kill().start();
        assert_eq!(
            broker.client().topic_names().contains(&topic.name),
            !deleted,
            "with {room} bytes of room"
        );
        outcomes.push(deleted);
    }
    assert!(outcomes.contains(&true) && outcomes.contains(&false));
}

#[test]
fn a_crashed_broker_starts_and_serves_without_room() {
    let broker = Broker::start(&["spool.cores=1", "log.index.interval.bytes=1"]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let mut sent = client.fill(&topic, 0, 600, 10);
    client.create("enough-metadata", 100, &[]);
    // Room for the broker's own output, and not for the index or the metadata log.
    let no_room = || Ok(setrlimit(Resource::Fsize, Rlimit { current: Some(4000), maximum: None })?);
    let setup = broker.kill();
    let broker = setup.clone().confined(no_room).start();
    let mut client = broker.client();
    assert_eq!(client.read_values(&topic, 0), sent);
    assert_eq!(values(records(&client.fetch(&topic, 0, 599))), sent[599..]);
    assert_eq!(client.try_create("refused", 1, &[]).error_code, code::STORAGE_ERROR);

    broker.limit_files(None);
    client.create("taken", 1, &[]);
    sent.extend(client.fill(&topic, 0, 1, 10));
    broker.stop();
    assert_eq!(check_indexes(&files(&setup.folder(&topic, 0), "log")[0]).0, 600);
    assert_eq!(setup.start().client().read_values(&topic, 0), sent);
}

#[test]
fn a_topic_whose_folders_cannot_be_made_is_reported_and_served_later() {
    let broker = Broker::start(&[]);
    let (mut client, scratch) = (broker.client(), broker.setup.data().join("spool.scratch"));
    fs::remove_dir(&scratch).unwrap();
    assert_eq!(client.try_create("t", 2, &[]).error_code, code::STORAGE_ERROR);
    fs::create_dir(&scratch).unwrap();
    wait_until("the topic is served", || client.topic_names() == ["t"]);
}
