//! One subject's figure over another's. The machine's speed drifts, so each ratio is taken within a round.

use serde::Serialize;

use crate::results::{Samples, median};

/// How often the true median may lie outside the interval.
const ERROR_RATE: f64 = 0.05;

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Ratio {
    pub median: f64,
    /// Of 95% confidence. With fewer than six rounds there is no such interval.
    pub interval: Option<[f64; 2]>,
}

impl Ratio {
    pub fn of(own: &Samples, other: &Samples) -> Self {
        let rounds = own.values.iter().zip(&other.values);
        let mut ratios = Vec::from_iter(rounds.map(|(own, other)| own / other));
        ratios.sort_by(f64::total_cmp);
        let last = ratios.len() - 1;
        let interval = rank_of_bound(ratios.len()).map(|rank| [ratios[rank], ratios[last - rank]]);
        Self { median: median(&ratios), interval }
    }
}

/// The sign test: each sample falls below the true median as a coin falls on heads. So this assumes
/// nothing about the shape of the noise.
fn rank_of_bound(count: usize) -> Option<usize> {
    let mut chance_of_rank = 0.5_f64.powi(count as i32);
    let mut chance_so_far = 0.0;
    let ranks = (0..count).take_while(|&rank| {
        chance_so_far += chance_of_rank;
        chance_of_rank *= (count - rank) as f64 / (rank + 1) as f64;
        chance_so_far <= ERROR_RATE / 2.0
    });
    ranks.last()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drift_of_the_machine_cancels_out() {
        let own = Samples::of("", vec![20.0, 40.0, 99.0]);
        let other = Samples::of("", vec![10.0, 20.0, 11.0]);
        assert_eq!(Ratio::of(&own, &other), Ratio { median: 2.0, interval: None });
    }

    #[test]
    fn the_interval_leaves_out_more_extremes_the_more_rounds_there_are() {
        let ranks = [5, 6, 8, 9, 12, 20].map(rank_of_bound);
        assert_eq!(ranks, [None, Some(0), Some(0), Some(1), Some(2), Some(5)]);
        let own = Samples::of("", (1..=9).map(f64::from).collect());
        let other = Samples::of("", vec![1.0; 9]);
        assert_eq!(Ratio::of(&own, &other).interval, Some([2.0, 8.0]));
    }
}
