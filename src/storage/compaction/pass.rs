//! One pass over a log, in steps of a batch each, so that its caller can pace it or give it up at any
//! point. Every step blocks.
//!
//! Replacements come in the order of the log, and each must be in before the next step. That way a
//! tombstone never goes before the records that it deletes.

use super::draft::{self, Draft, DraftFiles};
use super::filter::{Filter, Verdict};
use super::key_map::KeyMap;
use super::outcomes::Outcomes;
use super::plan::Plan;
use super::reader::SegmentReader;
use crate::protocol::batch::HEADER_LEN;
use crate::storage::error::{Context, LogError};
use crate::storage::swap::Replacement;

/// A pass ends where more aborted transactions than this would begin.
const MAX_ABORTED: usize = 1 << 19;

pub enum Step {
    Continue,
    Replace(Box<Replacement>),
    /// Before this offset no key occurs twice.
    Finished(i64),
}

/// What a pass has done since the caller last took this.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    pub read_bytes: usize,
    pub written_bytes: usize,
    pub removed_records: usize,
}

enum Phase {
    Mapping,
    /// Looking for a reason to rewrite a segment that has nothing to merge with.
    Probing,
    Writing(Box<Draft>),
    /// The next source begins a new run.
    Between,
}

pub struct Pass {
    plan: Plan,
    filter: Filter,
    phase: Phase,
    /// The index of the source at hand, and its reader once it is open.
    source: usize,
    reader: Option<SegmentReader>,
    batch: Vec<u8>,
    /// The files of the replacement that was handed out last.
    offered: Option<DraftFiles>,
    gaps_allowed: bool,
    pub work: Work,
}

impl Pass {
    /// The key map takes at most `map_bytes`.
    pub fn new(plan: Plan, map_bytes: usize) -> Result<Self, LogError> {
        let end = plan.sources.last().map_or(0, |last| last.summary.end_offset);
        let from = plan.dirty_from.min(end);
        let keys = KeyMap::new((end - from) as u64, map_bytes).doing("get memory to compact", &plan.dir)?;
        let outcomes = Outcomes::new(plan.aborted.window_job(&plan.dir, from, end, MAX_ABORTED)()?);
        Ok(Self {
            filter: Filter::new(keys, outcomes, from, &plan),
            phase: Phase::Mapping,
            source: plan.sources.partition_point(|source| source.summary.end_offset <= from),
            plan,
            reader: None,
            batch: Vec::new(),
            offered: None,
            gaps_allowed: false,
            work: Work::default(),
        })
    }

    /// Ends the pass and leaves its last replacement's files, which the stored checkpoint may name.
    pub fn leave_draft(&mut self) {
        self.offered.iter_mut().for_each(|files| files.keep = true);
    }

    pub fn step(&mut self) -> Result<Step, LogError> {
        self.offered = None;
        let Some(reader) = &mut self.reader else { return self.begin_source() };
        let Some(header) = reader.next(&mut self.batch)? else {
            (self.reader, self.source) = (None, self.source + 1);
            return self.end_source();
        };
        if header.record_count < 0 {
            return Err(reader.damaged("the batch's count of records is negative"));
        }
        self.work.read_bytes += header.size;
        let body = &self.batch[HEADER_LEN..];
        if let Phase::Mapping = self.phase {
            if !self.filter.map(&header, body).map_err(|error| reader.damaged(error))? {
                (self.reader, self.source) = (None, self.plan.sources.len());
            }
            return Ok(Step::Continue);
        }
        let verdict = self.filter.apply(&header, body).map_err(|error| reader.damaged(error))?;
        let Phase::Writing(draft) = &mut self.phase else {
            if !matches!(verdict, Verdict::Unchanged) && header.record_count > 0 {
                self.reader = None;
                self.filter.outcomes.rewind();
                self.begin_draft()?;
            }
            return Ok(Step::Continue);
        };
        let kept = match verdict {
            Verdict::Unchanged => Some((header, body)),
            Verdict::Rewritten(header, body) => Some((header, body)),
            Verdict::Removed if self.plan.remembered.binary_search(&header.base_offset).is_ok() => {
                Some((header.emptied(), &[][..]))
            }
            Verdict::Removed => None,
        };
        match &kept {
            Some((header, body)) => draft.append(header, body)?,
            None => draft.skip(header),
        }
        self.work.written_bytes += kept.map_or(0, |(kept, _)| kept.size);
        self.work.removed_records +=
            (header.record_count - kept.map_or(0, |(kept, _)| kept.record_count)) as usize;
        Ok(Step::Continue)
    }

    fn begin_source(&mut self) -> Result<Step, LogError> {
        let (sources, mapped_to) = (&mut self.plan.sources, self.filter.mapped_to);
        let Some(&source) = sources.get(self.source) else {
            if !matches!(self.phase, Phase::Mapping) {
                return Ok(Step::Finished(mapped_to));
            }
            sources.retain(|source| source.summary.base_offset < mapped_to);
            (self.phase, self.source) = (Phase::Between, 0);
            return Ok(Step::Continue);
        };
        if let Phase::Between = self.phase {
            match sources.get(self.source + 1) {
                Some(next) if draft::fits(&source, &source, next, &self.plan.settings) => {
                    self.begin_draft()?
                }
                _ => self.phase = Phase::Probing,
            }
        }
        self.filter.outcomes.begin_segment();
        self.reader = Some(SegmentReader::open(&self.plan.dir, source.summary, 0)?);
        Ok(Step::Continue)
    }

    fn begin_draft(&mut self) -> Result<(), LogError> {
        let Plan { dir, sources, settings, .. } = &self.plan;
        if !std::mem::replace(&mut self.gaps_allowed, true) {
            self.plan.compacted.store(dir, &self.plan.disk)?;
        }
        self.phase = Phase::Writing(Box::new(Draft::create(dir, sources[self.source], settings)?));
        Ok(())
    }

    fn end_source(&mut self) -> Result<Step, LogError> {
        let (next, settings) = (self.plan.sources.get(self.source), &self.plan.settings);
        let goes_on = match &mut self.phase {
            Phase::Mapping => true,
            Phase::Writing(draft) => next.is_some_and(|next| draft.take_source(next, settings)),
            Phase::Probing | Phase::Between => false,
        };
        if !goes_on && let Phase::Writing(draft) = std::mem::replace(&mut self.phase, Phase::Between) {
            let (replacement, files) = draft.finish()?;
            self.offered = Some(files);
            return Ok(Step::Replace(Box::new(replacement)));
        }
        Ok(Step::Continue)
    }
}
