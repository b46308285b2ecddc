//! Transactional producers, one in each process. They share two ids, so they keep fencing each other.

use std::sync::Arc;

use super::{Ask, Purpose, Write, is_fencing};
use crate::broker::coordinator::transaction::{Answer, Enlistment, LAST_EPOCH, Reply, Request};
use crate::cluster::membership::Millis;
use crate::protocol::ErrorCode;
use crate::protocol::marker::Producer;
use crate::protocol::wire::Writer;
use crate::simulation::{Outcome, PARTITIONS, World};

const IDS: [&str; 2] = ["new", "worn"];
const TIMEOUT_MS: i32 = 2000;

#[derive(Default)]
pub struct App {
    producer: Option<Producer>,
    /// It speaks KIP-890's protocol.
    bumps: bool,
    sequences: [i32; PARTITIONS.len()],
    /// The transaction that it is in, and the partitions that it has added.
    attempt: Option<(u64, Vec<i32>)>,
    rests_until: Millis,
}

/// The record of an id that is about to run out of epochs.
pub fn worn_id() -> (Vec<u8>, Option<Vec<u8>>) {
    let (mut key, mut value) = (vec![0, 0], vec![0, 0]);
    Writer::new(&mut key, false).string(IDS[1].as_bytes());
    let mut writer = Writer::new(&mut value, false);
    writer.i64(0);
    writer.i16(LAST_EPOCH - 5);
    writer.i32(TIMEOUT_MS);
    writer.raw(&[0]);
    writer.raw(&[0xff; 20]);
    (key, Some(value))
}

impl World {
    fn app(&mut self, at: usize) -> &mut App {
        &mut self.machines[at].process().app
    }

    /// An application that waits for a reply may lose its patience.
    pub(in crate::simulation) fn pulse_app(&mut self, at: usize) -> Outcome {
        let gives_up = self.random.one_in(20);
        let Some(process) = self.machines[at].process.as_mut().filter(|process| process.hosted.1.is_some())
        else {
            return Ok(());
        };
        match process.errands.iter().find(|(_, errand)| errand.purpose == Purpose::App) {
            Some((&number, errand)) if gives_up && matches!(errand.ask, Ask::Write(..)) => {
                let errand = process.errands.remove(&number).expect("it was just found");
                self.step_app(at, Some((errand.ask, Err(ErrorCode::RequestTimedOut))))
            }
            Some(_) => Ok(()),
            None => self.step_app(at, None),
        }
    }

    /// Takes in the reply to its last request, and makes the next.
    pub(super) fn step_app(&mut self, at: usize, last: Option<(Ask, Reply)>) -> Outcome {
        last.iter().for_each(|last| self.trace(|| format!("app {at} {last:?}")));
        let (id, spare_id) = (Arc::<str>::from(IDS[at % 2]), self.new_id() as i64);
        let init = |expected| Request::Init { id: id.clone(), timeout_ms: TIMEOUT_MS, expected, spare_id };
        let (rest, attempt) =
            (self.now + self.within(3000), self.app(at).attempt.as_ref().map(|(number, _)| *number));
        let (mut must_abort, app) = (false, &mut self.machines[at].process().app);
        match last {
            None => {}
            Some((Ask::Coordinate(request), Ok(Answer::Producer(producer)))) => {
                if app.producer.replace(producer) != Some(producer) {
                    app.sequences = Default::default();
                }
                app.attempt = None;
                if let Request::End { commits: true, .. } = request {
                    self.verdicts.confirm(attempt.expect("it has ended one"))?;
                }
            }
            Some((Ask::Write(partition, _), Ok(_))) => app.sequences[partition.1 as usize] += 1,
            Some((_, Ok(_))) => {}
            Some((Ask::Write(..), Err(code))) if app.bumps && !is_fencing(code) => must_abort = true,
            Some((Ask::Write(..), Err(code))) if !is_fencing(code) => {
                let request = init(app.producer);
                self.start_errand(at, Purpose::App, Ask::Coordinate(request));
                return Ok(());
            }
            Some((_, Err(_))) => *app = App { rests_until: rest, ..App::default() },
        }
        if !self.plan.is_producing || self.app(at).rests_until > self.now {
            return Ok(());
        }
        let ask = match self.app(at).producer {
            Some(producer) => self.next_request(at, id, producer, must_abort, spare_id),
            None => {
                self.app(at).bumps = self.random.one_in(2);
                Some(Ask::Coordinate(init(None)))
            }
        };
        ask.into_iter().for_each(|ask| self.start_errand(at, Purpose::App, ask));
        Ok(())
    }

    /// `None` is a pause.
    fn next_request(
        &mut self,
        at: usize,
        id: Arc<str>,
        producer: Producer,
        must_abort: bool,
        spare_id: i64,
    ) -> Option<Ask> {
        let (dice, value, partition) =
            (self.random.below(12), self.new_id(), PARTITIONS[self.random.below(PARTITIONS.len())]);
        let app = &mut self.machines[at].process().app;
        let (attempt, added) = app.attempt.get_or_insert((value, Vec::new()));
        if must_abort || (dice < 4 && !added.is_empty()) {
            let commits = !must_abort && dice > 0;
            if commits {
                self.verdicts.allow(*attempt);
            }
            return Some(Ask::Coordinate(Request::End { id, producer, commits, bumps: app.bumps, spare_id }));
        }
        if dice >= 8 {
            return None;
        }
        if !added.contains(&partition.1) {
            added.push(partition.1);
            if !app.bumps {
                let partitions = vec![("t".into(), partition.1)];
                return Some(Ask::Coordinate(Request::Enlist(Enlistment {
                    id,
                    producer,
                    partitions,
                    verify_only: false,
                })));
            }
        }
        self.verdicts.expect(*attempt, value);
        let sequence = app.sequences[partition.1 as usize];
        Some(Ask::Write(
            partition,
            Write { id, producer, sequence, adds_partition: app.bumps, attempt: *attempt, value },
        ))
    }
}
