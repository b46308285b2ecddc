//! A leader's open fetches, one for each follower at most.
//!
//! A fetch is answered at once, and again whenever there is news, until an answer has enough records or
//! an error. A repair on another broker fetches in the same way, from a replica in any role.

use bytes::Bytes;

use super::{ReadContext, locate_recent, outcome};
use crate::broker::replica::request::FollowerRequest;
use crate::broker::replica::rules::{FetchVerdict, FollowerFetch};
use crate::broker::replica::state::State;
use crate::broker::reply::{Answer, FollowerAnswer, ReplyTo};
use crate::protocol::ErrorCode;
use crate::protocol::provenance::Provenance;
use crate::protocol::replica_fetch::FOR_REPAIR;
use crate::storage::{Compacted, Reach};

#[derive(Default)]
pub struct FollowerFetches {
    open: Vec<OpenFetch>,
}

struct OpenFetch {
    reply_to: ReplyTo,
    request: FollowerRequest,
    /// The high watermark and the log start of its last answer.
    last_answer: Option<(i64, i64)>,
    /// The end of the log when records were last looked for.
    seen_end: i64,
    throttled_until: Option<i64>,
}

fn send(to: ReplyTo, answer: FollowerAnswer, cx: &mut ReadContext) {
    cx.replies.send(to, Answer::Follower(cx.state.key, answer));
}

fn provenance(offset: i64, cx: &ReadContext) -> Option<Box<Provenance>> {
    let Compacted { gaps_before, purged_before } = cx.state.log.compacted();
    cx.broker.catalog.image.verifies_logs().then(|| {
        let epochs = cx.state.replication.epochs().starts_from(offset).into();
        Box::new(Provenance { compacted_before: gaps_before, purged_before, epochs })
    })
}

impl FollowerFetches {
    pub fn next_wake(&self) -> Option<i64> {
        self.open.iter().filter_map(|fetch| fetch.throttled_until).min()
    }

    /// Opens the fetch, unless `verdict` ends it. Returns whether it did.
    pub fn open(
        &mut self,
        reply_to: ReplyTo,
        request: FollowerRequest,
        verdict: Result<FetchVerdict, ErrorCode>,
        cx: &mut ReadContext,
    ) -> bool {
        let last = match verdict {
            Ok(FetchVerdict::Serve) => None,
            Ok(FetchVerdict::Diverging(shared)) => {
                Some(FollowerAnswer::Diverging(shared, provenance(i64::MAX, cx)))
            }
            Ok(FetchVerdict::OutOfRange) => {
                Some(FollowerAnswer::OutOfRange { log_start: cx.state.log.start_offset() })
            }
            Err(code) => Some(FollowerAnswer::Refused(code)),
        };
        if let Some(last) = last {
            send(reply_to, last, cx);
            return false;
        }
        // A request of a connection that the follower has given up may come after one of the next.
        let kind = |fetch: &FollowerFetch| (fetch.follower, fetch.position.leader_epoch == FOR_REPAIR);
        for old in self.open.extract_if(.., |old| kind(&old.request.fetch) == kind(&request.fetch)) {
            if old.reply_to.connection() != reply_to.connection() {
                send(old.reply_to, FollowerAnswer::Refused(ErrorCode::FetchSessionIdNotFound), cx);
            }
        }
        let seen_end = request.fetch.position.offset;
        self.open.push(OpenFetch { reply_to, request, last_answer: None, seen_end, throttled_until: None });
        true
    }

    pub fn refuse_all(&mut self, code: ErrorCode, cx: &mut ReadContext) {
        self.open.drain(..).for_each(|fetch| send(fetch.reply_to, FollowerAnswer::Refused(code), cx));
    }

    /// Answers those for which there is news. `written` is the write that has just completed, with its first offset.
    pub fn serve(&mut self, written: Option<&(i64, Bytes)>, cx: &mut ReadContext) {
        self.open.retain_mut(|fetch| {
            let Some(answer) = fetch.news(written, cx) else { return true };
            let stays = matches!(&answer, FollowerAnswer::Served { outcome, .. }
                if outcome.records.as_ref().is_none_or(|records| records.available < fetch.request.min_bytes));
            send(fetch.reply_to, answer, cx);
            stays
        });
    }
}

impl OpenFetch {
    fn news(&mut self, written: Option<&(i64, Bytes)>, cx: &mut ReadContext) -> Option<FollowerAnswer> {
        let (state @ State { log, .. }, broker) = (cx.state, cx.broker);
        let FollowerRequest { fetch, mut max_bytes, .. } = self.request;
        let (offset, log_start) = (fetch.position.offset, log.start_offset());
        if offset < log.first_offset() {
            return Some(FollowerAnswer::OutOfRange { log_start });
        }
        if state.truncation.is_pending() {
            return Some(FollowerAnswer::Refused(ErrorCode::OffsetNotAvailable));
        }
        let (mut records, mut recent) = (None, None);
        if self.seen_end < log.end_offset() {
            let rate = Some(broker.settings.replication.leader_throttled_rate).filter(|rate| {
                state.assignment.is_throttled_as_leader
                    && fetch.position.leader_epoch != FOR_REPAIR
                    && *rate < i64::MAX
                    && !state.replication.has_in_sync(fetch.follower)
            });
            let delay = rate.and_then(|_| broker.throttles.leader.delay_ms(broker.clock.instant()));
            self.throttled_until = delay.map(|delay| broker.clock.steady_ms() + delay);
            if delay.is_none() {
                max_bytes = max_bytes.min(rate.map_or(usize::MAX, |rate| rate as usize / 4));
                let written = written.filter(|(first, _)| *first == offset);
                (records, recent) =
                    match written.and_then(|(_, bytes)| Some((locate_recent(log, bytes)?, bytes))) {
                        Some((located, bytes)) => (Some(located), Some(bytes.clone())),
                        None => match cx.locate(offset, Reach::Everything, max_bytes) {
                            Ok(located) => (located?, None),
                            Err(code) => return Some(FollowerAnswer::Refused(code)),
                        },
                    };
                self.seen_end = log.end_offset();
            }
            if let Some((rate, records)) = rate.zip(records.as_ref()) {
                broker.throttles.leader.spend(records.range.len, rate, broker.clock.instant());
            }
        }
        let offsets = Some((state.high_watermark(), log_start));
        if std::mem::replace(&mut self.last_answer, offsets) == offsets && records.is_none() {
            return None;
        }
        // The watermark can wait for the next records, unless consumers read from followers. A new start is urgent
        // in every answer until the follower has stored it, since a later fetch or answer may replace this one.
        let is_urgent = log_start > fetch.log_start || broker.settings.replication.selects_by_rack;
        let (outcome, provenance) = (outcome(state, records, recent), provenance(offset, cx));
        Some(FollowerAnswer::Served { outcome, is_urgent, provenance })
    }
}
