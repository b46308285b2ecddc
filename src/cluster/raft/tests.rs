use proptest::prelude::*;
use raft::eraftpb::Entry;
use uuid::Uuid;

use super::*;
use crate::cluster::metadata::{Member, PartitionState, Topic};
use crate::protocol::seeded_cases;
use crate::protocol::wire::{Reader, Writer};

fn load(frames: &[Vec<u8>]) -> Result<Quorum, String> {
    let mut store = Store::default();
    frames.iter().try_for_each(|frame| store.replay(frame))?;
    store.id().ok_or("it is empty")?;
    Quorum::restore(store, 1 << 20, 1)
}

fn member(raft_id: u64, voter_state: VoterState) -> Record {
    let (node_id, directory_id) = (raft_id as i32, Uuid::nil());
    Record::MemberChanged(Member { raft_id, node_id, directory_id, address: None, voter_state })
}

/// The records of a cluster whose voters are 1 to `voters`.
fn cluster(voters: u64) -> Vec<Record> {
    let cluster = Record::Cluster { id: Uuid::from_u128(1), next_broker_epoch: 0 };
    [cluster].into_iter().chain((1..=voters).map(|id| member(id, VoterState::Voter))).collect()
}

fn founded(raft_id: u64, voters: u64) -> Vec<Vec<u8>> {
    Quorum::founding_frames(LogId { raft_id, directory_id: Uuid::nil() }, cluster(voters))
}

/// Lets every write succeed, and returns all that was handed out.
fn settle(quorum: &mut Quorum) -> Output {
    let mut all = Output::default();
    loop {
        let Output { writes, messages } = quorum.advance().unwrap();
        all.messages.extend(messages);
        let Some(last) = writes.last() else { return all };
        quorum.written(last.number);
        all.writes.extend(writes);
    }
}

/// Delivers what the first two voters say to each other, and returns each message with its sender.
fn converse(pair: &mut [Quorum; 2]) -> Vec<(u64, RaftMessage)> {
    let mut sent = Vec::new();
    for from in [0, 1].repeat(5) {
        for message in settle(&mut pair[from]).messages {
            sent.push((from as u64 + 1, message.clone()));
            pair[1 - from].step(from as u64 + 1, message).unwrap();
        }
    }
    sent
}

/// The first two of `voters`, of which the first leads, and the messages that got them there.
fn elected(voters: u64) -> ([Quorum; 2], Vec<(u64, RaftMessage)>) {
    let mut pair = [1, 2].map(|id| load(&founded(id, voters)).unwrap());
    pair[0].campaign();
    let sent = converse(&mut pair);
    assert!(pair[0].is_active());
    (pair, sent)
}

#[test]
fn an_entry_is_acknowledged_only_once_it_is_durable_and_heartbeats_do_not_wait() {
    let ([mut leader, mut follower], _) = elected(2);
    let index = leader.propose(&[Record::BrokerRemoved { id: 1 }]).unwrap();
    (0..HEARTBEAT_TICKS).for_each(|_| leader.tick());
    settle(&mut leader).messages.into_iter().for_each(|message| follower.step(1, message).unwrap());
    let Output { writes, messages } = follower.advance().unwrap();
    assert!(messages.iter().map(|message| message.0.msg_type).eq([MessageType::MsgHeartbeatResponse]));
    follower.written(writes.last().unwrap().number);
    follower.advance().unwrap().messages.into_iter().for_each(|message| leader.step(2, message).unwrap());
    settle(&mut leader);
    assert_eq!(leader.image().index, index);
}

#[test]
fn a_leader_is_still_followed_once_it_is_the_only_voter() {
    let (mut pair, _) = elected(2);
    pair[0].propose(&[member(2, VoterState::Learner)]).unwrap();
    converse(&mut pair);
    assert_eq!((pair[1].image().voters().count(), pair[1].leader()), (1, Some(1)));
}

/// Whether voter 2 grants the vote that a leader's hand-over has `candidate` ask for, with a log as long as any.
fn grants_vote(voter: &mut Quorum, candidate: u64) -> bool {
    let request = Message {
        msg_type: MessageType::MsgRequestVote,
        to: 2,
        term: voter.term() + 1,
        log_term: voter.term(),
        index: 100,
        context: raft::CAMPAIGN_TRANSFER.into(),
        ..Default::default()
    };
    voter.step(candidate, RaftMessage(request)).unwrap();
    let mut answers = settle(voter).messages.into_iter();
    answers.any(|answer| answer.0.msg_type == MessageType::MsgRequestVoteResponse && !answer.0.reject)
}

/// Voter 1 leads three, and voter 2 is back on its first frames and has had a heartbeat.
fn rolled_back() -> [Quorum; 2] {
    let (mut pair, _) = elected(3);
    pair[1] = load(&founded(2, 3)).unwrap();
    (0..HEARTBEAT_TICKS).for_each(|_| pair[0].tick());
    settle(&mut pair[0]).messages.into_iter().for_each(|message| pair[1].step(1, message).unwrap());
    pair
}

#[test]
fn a_voter_from_a_backup_votes_only_for_its_leader_until_it_has_caught_up() {
    assert!(!grants_vote(&mut rolled_back()[1], 3));
    assert!(grants_vote(&mut rolled_back()[1], 1));
    let mut pair = rolled_back();
    converse(&mut pair);
    assert!(pair[0].is_active());
    assert_eq!(pair[1].image().index, pair[0].image().index);
    assert!(grants_vote(&mut pair[1], 3));
}

#[test]
fn a_voter_from_a_backup_is_not_elected_before_it_has_caught_up() {
    let ([_, mut restored], mut third) = (rolled_back(), load(&founded(3, 3)).unwrap());
    restored.campaign();
    for _ in 0..5 {
        settle(&mut restored).messages.into_iter().for_each(|message| third.step(2, message).unwrap());
        settle(&mut third).messages.into_iter().for_each(|message| restored.step(3, message).unwrap());
    }
    assert_ne!(restored.leader(), Some(2));
}

#[test]
fn a_log_from_when_its_node_was_the_only_voter_cannot_go_on() {
    let heartbeat =
        Message { msg_type: MessageType::MsgHeartbeat, to: 1, term: 9, commit: 9, ..Default::default() };
    let error = load(&founded(1, 1)).unwrap().step(2, RaftMessage(heartbeat)).unwrap_err();
    assert!(error.contains("backup") && error.contains(REJOIN_ADVICE));
}

#[test]
fn a_deposed_leader_hands_nothing_over() {
    let ([mut deposed, _], _) = elected(3);
    let heartbeat = Message { msg_type: MessageType::MsgHeartbeat, to: 1, term: 9, ..Default::default() };
    deposed.step(2, RaftMessage(heartbeat)).unwrap();
    assert!(!deposed.transfer_leadership(|_| true));
    assert!(settle(&mut deposed).messages.iter().all(|it| message::TYPES.contains(&it.0.msg_type)));
}

#[test]
fn a_record_that_no_controller_writes_is_refused() {
    let plain = || PartitionState::new(vec![1], vec![1]);
    for (partitions, is_valid) in [
        (vec![plain()], true),
        (vec![], false),
        (vec![PartitionState { removing: vec![1], ..plain() }], false),
        (vec![PartitionState { awaits_all: true, ..plain() }], false),
    ] {
        let topic = Record::TopicCreated(Topic { partitions, ..Topic::default() });
        let records = encode_records(&[cluster(1), vec![topic]].concat());
        assert_eq!(store::read_snapshot(1, &records).is_ok(), is_valid);
    }
}

/// Any message to voter 1 that can be decoded, with numbers near those of a young log.
fn any_message() -> impl Strategy<Value = RaftMessage> {
    let entries = prop::collection::vec((0..4u64, any::<bool>()), 0..3);
    let parts = (
        prop::sample::select(&message::TYPES),
        prop::array::uniform8(0..5u64),
        entries,
        prop::bool::weighted(0.2),
    );
    parts.prop_filter_map("it is malformed", |(msg_type, numbers, entries, reject)| {
        let [term, log_term, index, commit, commit_term, reject_hint, snapshot_index, snapshot_term] =
            numbers;
        let mut m = Message { msg_type, to: 1, term, log_term, index, reject, ..Default::default() };
        (m.commit, m.commit_term, m.reject_hint) = (commit, commit_term, reject_hint);
        m.mut_snapshot().data = encode_records(&cluster(1 + commit % 3)).into();
        let metadata = m.mut_snapshot().mut_metadata();
        (metadata.index, metadata.term) = (snapshot_index, snapshot_term);
        for (index, (id, votes)) in (index + 1..).zip(entries) {
            let records = [member(id, if votes { VoterState::Voter } else { VoterState::Learner })];
            let (entry_type, context) = (EntryType::EntryConfChange, encode_records(&records).into());
            let plain = Entry { index, term, ..Default::default() };
            m.entries.push(if id == 0 { plain } else { Entry { entry_type, context, ..plain } });
        }
        let mut bytes = Vec::new();
        RaftMessage(m).encode(&mut Writer::new(&mut bytes, false));
        RaftMessage::decode(&mut Reader::new(&bytes, false)).ok()
    })
}

proptest! {
    #![proptest_config(seeded_cases(2000))]

    #[test]
    fn no_series_of_messages_panics_however_slow_the_disk(
        voters in 1..4u64,
        steps in prop::collection::vec((2..4u64, any_message(), 0..8u8), 1..30),
    ) {
        let (mut quorum, mut unwritten) = (load(&founded(1, voters)).unwrap(), None);
        for (from, message, then) in steps {
            if quorum.step(from, message).is_err() {
                break;
            }
            match then {
                0 => continue,
                1 => (0..2 * ELECTION_TICKS).for_each(|_| quorum.tick()),
                2 => drop(quorum.transfer_leadership(|_| true)),
                3 => quorum.link_failed(from),
                4 | 5 => unwritten.take().into_iter().for_each(|number| quorum.written(number)),
                _ => {}
            }
            let Ok(output) = quorum.advance() else { break };
            unwritten = output.writes.last().map(|write| write.number).or(unwritten);
            prop_assert!(output.messages.iter().all(|it| message::TYPES.contains(&it.0.msg_type)));
        }
    }

    #[test]
    fn no_damaged_frame_panics(frame in 0..7usize, at in any::<usize>(), byte in any::<u8>()) {
        let mut frames = founded(1, 1);
        let mut quorum = load(&frames).unwrap();
        frames.extend(settle(&mut quorum).writes.into_iter().flat_map(|write| write.frames));
        let frame = frame % frames.len();
        let at = at % frames[frame].len();
        frames[frame][at] = byte;
        if let Ok(mut quorum) = load(&frames) {
            let _ = quorum.advance();
        }
    }

    #[test]
    fn no_damaged_message_panics(which in any::<usize>(), edits in prop::collection::vec((0..120usize, 0..10u8), 1..5)) {
        let (mut pair, sent) = elected(2);
        let ((from, message), mut bytes) = (&sent[which % sent.len()], Vec::new());
        message.encode(&mut Writer::new(&mut bytes, false));
        prop_assert_eq!(RaftMessage::decode(&mut Reader::new(&bytes, false)).unwrap().0.entries, message.0.entries.clone());
        for (at, byte) in edits {
            // Mostly the type and the low bytes of the numbers, which leave a message that can be read.
            let at = if at < 20 { 0 } else if at < 100 { 17 + at % 8 * 8 } else { (at * 7) % bytes.len() };
            bytes[at] = byte;
        }
        let receiver = &mut pair[2 - *from as usize];
        if let Ok(message) = RaftMessage::decode(&mut Reader::new(&bytes, false)) && receiver.step(*from, message).is_ok() {
            for _ in 0..3 * ELECTION_TICKS {
                let Ok(output) = receiver.advance() else { break };
                output.writes.iter().for_each(|write| receiver.written(write.number));
                receiver.tick();
            }
        }
    }
}
