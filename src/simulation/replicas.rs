//! A broker's replicas, and the producers that write to them. Each batch is one record.

use std::collections::BTreeMap;

use super::transactions::{Ledger, Letter, Payload};
use super::{Due, Mistake, Outcome, World};
use crate::broker::replica::{
    FetchPosition, FetchVerdict, FollowerFetch, LeaderEpochs, LeaderReply, Replication, Span, Standing, Step,
};
use crate::cluster::membership::{Event, Millis};
use crate::cluster::metadata::PartitionId;
use crate::cluster::metadata::{LogPoint, NO_LEADER};
use crate::config::MinIsr;
use crate::protocol::provenance::Provenance;
use uuid::Uuid;

const PULSE_MS: Millis = 100;
const FETCH_TIMEOUT_MS: Millis = 400;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Batch {
    epoch: i32,
    pub value: u64,
}

#[derive(Default)]
pub struct Log {
    pub batches: Vec<Batch>,
    /// How many would survive a power cut.
    pub synced: usize,
    stored_watermark: i64,
    /// As with `spool.sync=acks-all`.
    commits_only_synced: bool,
}

impl Log {
    pub fn sync(&mut self) {
        self.synced = self.batches.len();
    }

    /// Becomes an older copy of itself. Returns what the lineage would know it to have had.
    pub fn roll_back(&mut self, end: usize) -> Option<LogPoint> {
        let last = self.batches[..self.stored_watermark as usize].last();
        let had = last.map(|last| LogPoint { epoch: last.epoch, offset: self.stored_watermark });
        self.cut(end);
        had
    }

    fn cut(&mut self, end: usize) {
        self.batches.truncate(end);
        (self.synced, self.stored_watermark) = (self.synced.min(end), self.stored_watermark.min(end as i64));
    }
}

pub struct Replica {
    pub state: Replication,
    pub ledger: Ledger,
    /// The batches whose producers wait, with their offsets.
    waiting: Vec<(usize, Batch)>,
    /// How much of the log the history has seen.
    checked: usize,
    fetch_at: Millis,
    /// The last leader epoch without a leader in which it has told of its log.
    reported_in: i32,
}

#[derive(Clone)]
pub enum Traffic {
    /// With the incarnation that the reply is for.
    Fetch(PartitionId, FollowerFetch, Uuid),
    Reply(PartitionId, FetchPosition, LeaderReply, Vec<Batch>),
    Letter(Box<Letter>),
}

type Payloads = BTreeMap<u64, Payload>;

fn read_ledger(log: &Log, payloads: &Payloads) -> Ledger {
    let mut ledger = Ledger::default();
    (0..).zip(&log.batches).for_each(|(offset, batch)| ledger.record(offset, payloads.get(&batch.value)));
    ledger
}

fn span(offset: i64, batch: &Batch) -> Span {
    Span { leader_epoch: batch.epoch, base_offset: offset, next_offset: offset + 1 }
}

impl Replica {
    fn open(log: &mut Log, payloads: &Payloads) -> Self {
        log.cut(log.batches.len());
        let mut epochs = LeaderEpochs::default();
        (0..).zip(&log.batches).for_each(|(offset, batch)| epochs.record(batch.epoch, offset));
        let state = Replication::new(epochs, log.batches.len() as i64, log.stored_watermark);
        Self {
            state,
            ledger: read_ledger(log, payloads),
            waiting: Vec::new(),
            checked: 0,
            fetch_at: 0,
            reported_in: -1,
        }
    }

    fn append(&mut self, log: &mut Log, batch: Batch, payload: Option<&Payload>, now: Millis) {
        self.ledger.record(log.batches.len() as i64, payload);
        if log.commits_only_synced {
            self.state.limit_to_synced(Some(log.synced as i64), now);
        }
        self.state.appended(span(log.batches.len() as i64, &batch), now);
        log.batches.push(batch);
    }

    fn cut(&mut self, log: &mut Log, end: i64, payloads: &Payloads) {
        log.cut(end as usize);
        if !self.ledger.truncate(end) {
            self.ledger = read_ledger(log, payloads);
        }
        self.state.truncated(end);
        self.checked = self.checked.min(end as usize);
    }
}

impl World {
    pub(super) fn replica(&mut self, at: usize, id: PartitionId) -> Option<(&mut Replica, &mut Log)> {
        let machine = &mut self.machines[at];
        machine.process.as_mut()?.replicas.get_mut(&id).zip(machine.disk.logs.get_mut(&id))
    }

    /// For a leader.
    pub(super) fn append_payload(&mut self, at: usize, id: PartitionId, payload: Payload) {
        let (now, value) = (self.now, self.new_id());
        let (replica, log) = self.replica(at, id).expect("it leads");
        replica.append(log, Batch { epoch: replica.state.leader_epoch(), value }, Some(&payload), now);
        self.payloads.insert(value, payload);
    }

    fn hosted_partitions(&self, at: usize) -> Vec<PartitionId> {
        self.machines[at].process.iter().flat_map(|process| process.replicas.keys().copied()).collect()
    }

    pub(super) fn host(&mut self, at: usize) -> Outcome {
        let machine = &mut self.machines[at];
        let (Some(process), disk) = (&mut machine.process, &mut machine.disk) else { return Ok(()) };
        if process.node.broker_epoch().or(process.hosted.1).is_none() {
            return Ok(());
        }
        process.hosted = (process.node.image().clone(), process.node.broker_epoch());
        let (image, node_id) = (&process.hosted.0, at as i32);
        disk.lost.clear();
        disk.short.clear();
        for (id, state) in image.topics().flat_map(|topic| topic.each_partition()) {
            if !state.replicas.contains(&node_id) {
                process.replicas.remove(&id);
                disk.logs.remove(&id);
                continue;
            }
            let log = disk.logs.entry(id).or_default();
            log.commits_only_synced = self.plan.syncs;
            if self.plan.syncs {
                log.sync();
            }
            let replica = process.replicas.entry(id).or_insert_with(|| Replica::open(log, &self.payloads));
            let standing = Standing {
                node_id,
                partition: id,
                image,
                is_registered: process.hosted.1.is_some(),
                min_insync_replicas: MinIsr::Set(self.plan.min_insync_replicas),
                lag_time_max_ms: machine.settings.replication.lag_time_max_ms,
            };
            if !replica.state.follow(standing, self.now) {
                continue;
            }
            replica.fetch_at = 0;
            if replica.state.is_leader() {
                self.history.see_leader(id, state.leader_epoch, process.incarnation, &log.batches)?;
            } else if self.mistake == Some(Mistake::TruncateByWatermark) {
                replica.cut(log, replica.state.high_watermark(), &self.payloads);
            }
        }
        self.hosted_partitions(at).into_iter().try_for_each(|id| self.settle(at, id))
    }

    /// What follows any change of a replica.
    pub(super) fn settle(&mut self, at: usize, id: PartitionId) -> Outcome {
        let machine = &mut self.machines[at];
        let Some(process) = &mut machine.process else { return Ok(()) };
        let Some((replica, log)) = process.replicas.get_mut(&id).zip(machine.disk.logs.get(&id)) else {
            return Ok(());
        };
        replica.state.limit_to_synced(log.commits_only_synced.then_some(log.synced as i64), self.now);
        let epoch = replica.state.leader_epoch();
        let is_leaderless = process.hosted.0.partition(id).is_some_and(|state| state.leader == NO_LEADER)
            && process.hosted.1.is_some();
        let owes_report = is_leaderless && std::mem::replace(&mut replica.reported_in, epoch) != epoch;
        let report = owes_report.then(|| Event::Log(replica.state.report(id, 0)));
        let (proposal, state) = (replica.state.poll(self.now), &replica.state);
        replica.waiting.retain(|&(offset, batch)| {
            let is_early = self.mistake == Some(Mistake::AcknowledgeEarly);
            let answer = if is_early { Some(Ok(())) } else { state.acknowledgement(offset as i64 + 1) };
            if answer == Some(Ok(())) {
                self.history.acknowledge(id, offset, state.leader_epoch(), batch);
            }
            answer.is_none()
        });
        let committed = &log.batches[..state.high_watermark() as usize];
        self.history.see_committed(
            id,
            committed,
            std::mem::replace(&mut replica.checked, committed.len()),
        )?;
        self.settle_transactions(at, id)?;
        for event in report.into_iter().chain(proposal.map(Event::Propose)) {
            // It may have left the cluster over the first.
            if self.machines[at].process.is_some() {
                self.handle(at, event)?;
            }
        }
        Ok(())
    }

    /// Time passes for the replicas: producers write, followers fetch, and logs are synced.
    pub(super) fn pulse(&mut self, at: usize) -> Outcome {
        let pause = PULSE_MS / 2 + self.within(PULSE_MS);
        self.schedule(at, pause, Due::Pulse);
        for id in self.hosted_partitions(at) {
            let (now, value, acks_all, syncs) =
                (self.now, self.new_id(), !self.random.one_in(4), self.random.one_in(30));
            let abdicates = self.plan.is_producing && self.random.one_in(300);
            let is_written = self.plan.is_producing && !self.random.one_in(3);
            let Some((replica, log)) = self.replica(at, id) else { break };
            if log.commits_only_synced {
                log.sync();
            }
            if is_written && replica.state.check_append(acks_all).is_ok() {
                let batch = Batch { epoch: replica.state.leader_epoch(), value };
                replica.waiting.extend(acks_all.then_some((log.batches.len(), batch)));
                replica.append(log, batch, None, now);
            }
            if syncs {
                log.sync();
                log.stored_watermark = replica.state.high_watermark();
            }
            if let Some(proposal) = abdicates.then(|| replica.state.abdicate()).flatten() {
                self.handle(at, Event::Propose(proposal))?;
            }
            self.fetch(at, id);
            self.settle(at, id)?;
        }
        self.run_errands(at);
        self.pulse_app(at)
    }

    fn fetch(&mut self, at: usize, id: PartitionId) {
        let Some(process) = &mut self.machines[at].process else { return };
        let Some(replica) = process.replicas.get_mut(&id).filter(|replica| replica.fetch_at <= self.now)
        else {
            return;
        };
        let Some((leader, broker_epoch)) = replica.state.followed().zip(process.hosted.1) else { return };
        replica.fetch_at = self.now + FETCH_TIMEOUT_MS;
        let fetch = FollowerFetch {
            follower: at as i32,
            broker_epoch,
            position: replica.state.fetch_position(),
            log_start: 0,
        };
        let traffic = Traffic::Fetch(id, fetch, process.incarnation);
        self.transmit(at, leader as usize, &traffic);
    }

    pub(super) fn transmit(&mut self, from: usize, to: usize, traffic: &Traffic) {
        self.delays(from, to).for_each(|delay| self.schedule(to, delay, Due::Traffic(traffic.clone())));
    }

    pub(super) fn take_traffic(&mut self, at: usize, traffic: Traffic) -> Outcome {
        let (now, most) = (self.now, 1 + self.random.below(30));
        let id = match traffic {
            Traffic::Fetch(id, ..) | Traffic::Reply(id, ..) => id,
            Traffic::Letter(letter) => return self.take_letter(at, *letter),
        };
        let (machine, payloads) = (&mut self.machines[at], &self.payloads);
        let replica = machine.process.as_mut().and_then(|process| process.replicas.get_mut(&id));
        let Some((replica, log)) = replica.zip(machine.disk.logs.get_mut(&id)) else { return Ok(()) };
        match traffic {
            Traffic::Letter(_) => {}
            Traffic::Fetch(_, fetch, asker) => {
                // The leader syncs beside its followers, and may be the slower.
                if log.commits_only_synced && most % 2 == 0 {
                    log.sync();
                }
                let (reply, batches) = match replica.state.handle_follower_fetch(&fetch, 0, now) {
                    Ok(FetchVerdict::Serve) => {
                        let batches = log.batches[fetch.position.offset as usize..]
                            .iter()
                            .take(most)
                            .copied()
                            .collect();
                        (
                            LeaderReply::Served {
                                high_watermark: replica.state.high_watermark(),
                                log_start: 0,
                            },
                            batches,
                        )
                    }
                    Ok(FetchVerdict::Diverging(shared)) => (LeaderReply::Diverging(shared), Vec::new()),
                    Ok(FetchVerdict::OutOfRange) => (LeaderReply::OutOfRange { log_start: 0 }, Vec::new()),
                    Err(_) => return Ok(()),
                };
                let follower = fetch.follower as usize;
                if self.machines[follower]
                    .process
                    .as_ref()
                    .is_some_and(|process| process.incarnation == asker)
                {
                    self.transmit(at, follower, &Traffic::Reply(id, fetch.position, reply, batches));
                }
            }
            Traffic::Reply(_, asked, reply, batches) => {
                let spans = (asked.offset..).zip(&batches).map(|(offset, batch)| span(offset, batch));
                match replica.state.handle_fetch_reply(asked, reply, Some(&Provenance::default()), spans, 0) {
                    Step::Append => batches
                        .iter()
                        .for_each(|batch| replica.append(log, *batch, payloads.get(&batch.value), now)),
                    Step::Truncate(end) => replica.cut(log, end, payloads),
                    Step::StartOver(0) => {
                        replica.cut(log, 0, payloads);
                        replica.state.started_over(0);
                    }
                    Step::Stale => return Ok(()),
                    step => {
                        return Err(format!("node {at} meets a correct leader's {reply:?} with {step:?}"));
                    }
                }
                if log.commits_only_synced {
                    log.sync();
                }
                replica.fetch_at = 0;
                if asked != replica.state.fetch_position() {
                    self.fetch(at, id);
                }
            }
        }
        self.settle(at, id)
    }
}
