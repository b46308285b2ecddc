//! One figure over repeated runs, and whether a difference between two such is more than their spread.

use super::result::RunResult;

/// With fewer runs on either side, ranges that do not overlap are too likely by chance.
pub const LEAST_RUNS: usize = 3;
/// A smaller difference matters to nobody, however steady the runs are.
const LEAST_DIFFERENCE: f64 = 0.02;

/// The values in ascending order. There is at least one.
pub struct Repeats(Vec<f64>);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Difference {
    /// Every run of one lies beyond every run of the other.
    BeyondSpread,
    WithinSpread,
    TooFewRuns,
}

impl Repeats {
    /// `None` unless every run has the figure.
    pub fn of<'a>(
        runs: impl IntoIterator<Item = &'a RunResult>,
        figure: impl Fn(&RunResult) -> Option<f64>,
    ) -> Option<Self> {
        Self::new(runs.into_iter().map(figure).collect::<Option<_>>()?)
    }

    fn new(mut values: Vec<f64>) -> Option<Self> {
        values.sort_by(f64::total_cmp);
        (!values.is_empty() && values.iter().all(|value| value.is_finite())).then_some(Self(values))
    }

    pub fn median(&self) -> f64 {
        self.0[(self.0.len() - 1) / 2].midpoint(self.0[self.0.len() / 2])
    }

    pub fn range(&self) -> (f64, f64) {
        (self.0[0], self.0[self.0.len() - 1])
    }

    /// Half of the range, as a share of the median. One run has none.
    pub fn spread(&self) -> Option<f64> {
        let (least, most) = self.range();
        (self.0.len() > 1 && self.median() > 0.0).then(|| (most - least) / 2.0 / self.median())
    }

    /// The ratio of the medians.
    pub fn against(&self, baseline: &Self) -> Option<(f64, Difference)> {
        let ratio = Some(self.median() / baseline.median()).filter(|ratio| ratio.is_finite())?;
        let (own, other) = (self.range(), baseline.range());
        let difference = if self.0.len().min(baseline.0.len()) < LEAST_RUNS {
            Difference::TooFewRuns
        } else if (own.0 > other.1 || own.1 < other.0) && (ratio - 1.0).abs() >= LEAST_DIFFERENCE {
            Difference::BeyondSpread
        } else {
            Difference::WithinSpread
        };
        Some((ratio, difference))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_difference_counts_only_when_enough_runs_do_not_overlap() {
        let of = |values: &[f64]| Repeats::new(values.to_vec()).unwrap();
        let baseline = of(&[100.0, 99.9, 100.1]);
        for (values, expected) in [
            (&[200.0, 300.0, 101.0][..], (2.0, Difference::BeyondSpread)),
            (&[50.0, 40.0, 60.0], (0.5, Difference::BeyondSpread)),
            (&[200.0, 300.0, 100.0], (2.0, Difference::WithinSpread)),
            (&[101.0, 101.0, 101.0], (1.01, Difference::WithinSpread)),
            (&[300.0, 500.0], (4.0, Difference::TooFewRuns)),
        ] {
            assert_eq!(of(values).against(&baseline), Some(expected));
        }
    }
}
