//! A leader's open fetches, one for each follower at most.
//!
//! A fetch is answered at once, and again whenever there is news, until an answer has enough records or
//! an error. A repair on another broker fetches in the same way, from a replica in any role.

use bytes::Bytes;

use crate::broker::replica::{FetchPosition, FetchVerdict, FollowerFetch};
use crate::broker::reply::{Answer, Fed, ReplyTo};
use crate::broker::shard::FeedRequest;
use crate::broker::shard::replica::Replica;
use crate::broker::shard::services::Services;
use crate::protocol::ErrorCode;
use crate::protocol::provenance::Provenance;
use crate::protocol::replica_fetch::FOR_REPAIR;
use crate::storage::{Compacted, Reach};

#[derive(Default)]
pub struct Feeds {
    open: Vec<Feed>,
}

struct Feed {
    reply_to: ReplyTo,
    request: FeedRequest,
    /// The high watermark and the log start of its last answer.
    told: Option<(i64, i64)>,
    /// The end of the log when records were last looked for.
    seen_end: i64,
    throttled_until: Option<i64>,
}

impl Feeds {
    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn next_wake(&self) -> Option<i64> {
        self.open.iter().filter_map(|feed| feed.throttled_until).min()
    }
}

impl Replica {
    pub(in crate::broker::shard) fn feed(
        &mut self,
        reply_to: ReplyTo,
        request: FeedRequest,
        services: &mut Services,
    ) {
        let (fetch, key) = (&request.fetch, self.key);
        let FetchPosition { leader_epoch, offset, .. } = fetch.position;
        if request.found_damage {
            self.damage.suspect(offset);
        }
        let verdict = match leader_epoch {
            FOR_REPAIR if offset >= self.high_watermark() => Err(ErrorCode::OffsetNotAvailable),
            FOR_REPAIR => Ok(FetchVerdict::Serve),
            _ => self.replication.handle_follower_fetch(fetch, self.log.first_offset(), services.steady_ms()),
        };
        let last = match verdict {
            Ok(FetchVerdict::Serve) => None,
            Ok(FetchVerdict::Diverging(shared)) => {
                Some(Fed::Diverging(shared, self.provenance(i64::MAX, services)))
            }
            Ok(FetchVerdict::OutOfRange) => Some(Fed::OutOfRange { log_start: self.log.start_offset() }),
            Err(code) => Some(Fed::Refused(code)),
        };
        if let Some(last) = last {
            return services.replies.send(reply_to, Answer::Fed(key, last));
        }
        // A request of a connection that the follower has given up may come after one of the next.
        let kind = |fetch: &FollowerFetch| (fetch.follower, fetch.position.leader_epoch == FOR_REPAIR);
        for old in self.feeds.open.extract_if(.., |old| kind(&old.request.fetch) == kind(fetch)) {
            if old.reply_to.connection() != reply_to.connection() {
                services
                    .replies
                    .send(old.reply_to, Answer::Fed(key, Fed::Refused(ErrorCode::FetchSessionIdNotFound)));
            }
        }
        let seen_end = fetch.position.offset;
        self.feeds.open.push(Feed { reply_to, request, told: None, seen_end, throttled_until: None });
        self.announce(None, services);
    }

    fn provenance(&self, offset: i64, services: &Services) -> Option<Box<Provenance>> {
        let Compacted { gaps_before, purged_before } = self.log.compacted();
        services.catalog.image.verifies_logs().then(|| {
            let epochs = self.replication.epochs().starts_from(offset).into();
            Box::new(Provenance { compacted_before: gaps_before, purged_before, epochs })
        })
    }

    pub(in crate::broker::shard) fn refuse_feeds(&mut self, code: ErrorCode, services: &mut Services) {
        for feed in self.feeds.open.drain(..) {
            services.replies.send(feed.reply_to, Answer::Fed(self.key, Fed::Refused(code)));
        }
    }

    pub(in crate::broker::shard) fn serve_feeds(
        &mut self,
        written: Option<&(i64, Bytes)>,
        services: &mut Services,
    ) {
        let mut feeds = std::mem::take(&mut self.feeds.open);
        feeds.retain_mut(|feed| {
            let Some(fed) = self.news_for(feed, written, services) else { return true };
            let stays = matches!(&fed, Fed::Served { outcome, .. }
                if outcome.records.as_ref().is_none_or(|records| records.available < feed.request.min_bytes));
            services.replies.send(feed.reply_to, Answer::Fed(self.key, fed));
            stays
        });
        self.feeds.open = feeds;
    }

    fn news_for(
        &mut self,
        feed: &mut Feed,
        written: Option<&(i64, Bytes)>,
        services: &mut Services,
    ) -> Option<Fed> {
        let FeedRequest { fetch, mut max_bytes, .. } = feed.request;
        let (offset, log_start) = (fetch.position.offset, self.log.start_offset());
        if offset < self.log.first_offset() {
            return Some(Fed::OutOfRange { log_start });
        }
        if self.following.is_to_be_cut() {
            return Some(Fed::Refused(ErrorCode::OffsetNotAvailable));
        }
        let (mut records, mut recent) = (None, None);
        if feed.seen_end < self.log.end_offset() {
            let rate = Some(services.settings.replication.leader_throttled_rate).filter(|rate| {
                self.duties.is_throttled[0]
                    && fetch.position.leader_epoch != FOR_REPAIR
                    && *rate < i64::MAX
                    && !self.replication.has_in_sync(fetch.follower)
            });
            let delay = rate.and_then(|_| services.workers.throttles.leader.delay_ms(services.now.instant));
            feed.throttled_until = delay.map(|delay| services.steady_ms() + delay);
            if delay.is_none() {
                max_bytes = max_bytes.min(rate.map_or(usize::MAX, |rate| rate as usize / 4));
                let at_hand =
                    written.filter(|(first, _)| *first == offset).and_then(|(_, bytes)| self.at_hand(bytes));
                (records, recent) = match at_hand {
                    Some((located, bytes)) => (Some(located), Some(bytes)),
                    None => match self.locate(offset, Reach::Everything, max_bytes, services) {
                        Ok(Some(located)) => (located, None),
                        Ok(None) => return None,
                        Err(code) => return Some(Fed::Refused(code)),
                    },
                };
                feed.seen_end = self.log.end_offset();
            }
            if let Some((rate, records)) = rate.zip(records.as_ref()) {
                services.workers.throttles.leader.spend(records.range.len, rate, services.now.instant);
            }
        }
        let state = Some((self.high_watermark(), log_start));
        if std::mem::replace(&mut feed.told, state) == state && records.is_none() {
            return None;
        }
        // The watermark can wait for the next records, unless consumers read from followers. A new start is urgent
        // in every answer until the follower has stored it, since a later fetch or answer may replace this one.
        let is_urgent = log_start > fetch.log_start || services.settings.replication.selects_by_rack;
        let provenance = self.provenance(offset, services);
        Some(Fed::Served { outcome: self.outcome(records, recent), is_urgent, provenance })
    }
}
