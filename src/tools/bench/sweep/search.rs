//! Chooses a sweep's next rate from its runs so far.
//!
//! It climbs in shares of the flat-out rate, for the plot, and then halves the interval above the best rate. One run
//! may meet a burst of noise, so a rate fails only by two runs, and the answer holds by two.

use std::collections::BTreeMap;

const SHARES: [f64; 5] = [0.1, 0.25, 0.5, 0.75, 1.0];
/// The search ends when a rate that fails is at most this many times one that holds.
const RESOLUTION: f64 = 1.05;
/// It looks no lower than this, unless the load itself is that slow.
const LEAST_RATE: u32 = 100;
const MOST_RATE: f64 = 1e9;

#[derive(Clone, Copy)]
pub struct Step {
    pub rate: u32,
    pub held: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Votes {
    pub held: u32,
    pub failed: u32,
}

impl Votes {
    pub fn holds(self) -> bool {
        self.held > self.failed
    }

    pub fn is_decided(self) -> bool {
        self.held.max(self.failed) >= 2
    }

    pub fn fails(self) -> bool {
        self.is_decided() && !self.holds()
    }
}

pub fn votes(steps: &[Step]) -> BTreeMap<u32, Votes> {
    let mut votes = BTreeMap::<u32, Votes>::new();
    for step in steps {
        let votes = votes.entry(step.rate).or_default();
        *if step.held { &mut votes.held } else { &mut votes.failed } += 1;
    }
    votes
}

pub fn highest_rate(steps: &[Step]) -> Option<u32> {
    votes(steps).into_iter().rfind(|(_, votes)| votes.holds()).map(|(rate, _)| rate)
}

/// To three significant digits.
fn round(rate: f64) -> u32 {
    let unit = 10_f64.powf(rate.log10().floor() - 2.0).max(1.0);
    ((rate / unit).round() * unit).clamp(1.0, MOST_RATE) as u32
}

/// `ceiling` is the rate flat out. `None` ends the search.
pub fn next_rate(ceiling: f64, steps: &[Step]) -> Option<u32> {
    let votes = votes(steps);
    let for_the_plot =
        || SHARES.map(|share| round(ceiling * share)).into_iter().find(|rate| !votes.contains_key(rate));
    next_in_search(ceiling, &votes, highest_rate(steps)).or_else(for_the_plot)
}

fn next_in_search(ceiling: f64, votes: &BTreeMap<u32, Votes>, best: Option<u32>) -> Option<u32> {
    // Beyond the first two failures above the best rate, one run is enough for the plot.
    let last = votes.range(best.map_or(0, |best| best + 1)..).nth(1).map_or(u32::MAX, |(rate, _)| *rate);
    let is_open = |votes: &Votes| votes.failed > 0 && !votes.is_decided();
    if let Some((rate, _)) =
        votes.iter().find(|(rate, votes)| is_open(votes) && (**rate <= last || votes.held > 0))
    {
        return Some(*rate);
    }
    let mut failures_in_a_row = 0;
    for rate in SHARES.map(|share| round(ceiling * share)) {
        let Some(votes) = votes.get(&rate) else { return Some(rate) };
        failures_in_a_row = if votes.holds() { 0 } else { failures_in_a_row + 1 };
        if failures_in_a_row == 2 {
            break;
        }
    }
    let Some(best) = best else {
        return votes
            .keys()
            .next()
            .map(|lowest| round(f64::from(*lowest) / 4.0))
            .filter(|rate| *rate >= LEAST_RATE);
    };
    let next = match votes.range(best + 1..).next().map(|(above, _)| f64::from(*above) / f64::from(best)) {
        // Paced producers may do better than those that run flat out.
        None => Some(1.25),
        Some(gap) => (gap > RESOLUTION).then(|| gap.sqrt()),
    };
    let next = next.map(|factor| round(f64::from(best) * factor)).filter(|rate| !votes.contains_key(rate));
    next.or((!votes[&best].is_decided()).then_some(best))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn search(ceiling: f64, mut holds: impl FnMut(u32) -> bool) -> (Option<u32>, usize) {
        let mut steps = Vec::new();
        while let Some(rate) = next_rate(ceiling, &steps) {
            steps.push(Step { rate, held: holds(rate) });
            assert!(steps.len() < 100);
        }
        (highest_rate(&steps), steps.len())
    }

    #[test]
    fn it_finds_any_limit_to_within_five_percent_in_few_runs() {
        for limit in [500, 3_000, 9_999, 42_000, 77_777, 99_000, 100_000, 140_000] {
            let (found, runs) = search(100_000.0, |rate| rate <= limit);
            assert!(
                (limit * 95 / 100..=limit).contains(&found.unwrap()) && runs <= 25,
                "{limit}: {found:?} in {runs}"
            );
        }
    }

    #[test]
    fn one_freak_run_anywhere_does_not_change_the_answer() {
        for freak in 0..16 {
            let mut run = 0..;
            let (found, _) = search(100_000.0, |rate| (rate <= 60_000) != (run.next() == Some(freak)));
            assert!((57_000..=60_000).contains(&found.unwrap()), "{freak}: {found:?}");
        }
    }

    #[test]
    fn it_ends_when_nothing_holds_or_everything_does() {
        for ceiling in [0.0, 3.0, 100_000.0] {
            assert_eq!(search(ceiling, |_| false).0, None);
            assert!(search(ceiling, |_| true).0.is_some());
        }
    }
}
