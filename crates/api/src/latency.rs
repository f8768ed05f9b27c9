//! The latency histogram that proxies fill and planes read.

use std::{collections::BTreeMap, time::Duration};

/// Bucket 0 is everything under 2^4 µs.
const FIRST_EXPONENT: u32 = 4;
/// The last bucket also takes everything past 2^27 µs, which is over two minutes.
const DOUBLINGS: u32 = 23;
/// Eight buckets to a doubling, so a bucket is at most 12.5% wide.
const STEP_BITS: u32 = 3;
const STEPS: u32 = 1 << STEP_BITS;

pub const BUCKETS: usize = (1 + DOUBLINGS * STEPS) as usize;

pub fn bucket(latency: Duration) -> usize {
    let micros = u64::try_from(latency.as_micros()).unwrap_or(u64::MAX);
    let Some(doubling) = micros.checked_ilog2().and_then(|log| log.checked_sub(FIRST_EXPONENT))
    else {
        return 0;
    };
    let step = (micros >> (doubling + FIRST_EXPONENT - STEP_BITS)) as u32 % STEPS;
    ((1 + doubling * STEPS + step) as usize).min(BUCKETS - 1)
}

/// The latency under which `share` of the requests fall, in milliseconds.
pub fn quantile_millis(counts: &BTreeMap<u32, u64>, share: f64) -> Option<f64> {
    let mut rank = share * counts.values().map(|&count| count as f64).sum::<f64>();
    for (&bucket, &count) in counts.iter().filter(|(_, count)| **count > 0) {
        if rank <= count as f64 {
            let low = start_micros(bucket);
            let high = start_micros(bucket + 1);
            return Some((low + (high - low) * rank / count as f64) / 1000.0);
        }
        rank -= count as f64;
    }
    None
}

/// The same counts in wider buckets, each with its upper bound in seconds: from about half a
/// millisecond to 17 seconds by doubling, and then the rest. Every bound is an edge of the fine ones.
pub fn coarse(counts: &BTreeMap<u32, u64>) -> Vec<(f64, u64)> {
    let ends = (5..=20).map(|doubling| 1 + doubling * STEPS).chain([u32::MAX]);
    let mut start = 0;
    let buckets = ends.map(|end| {
        let count = counts
            .range(std::mem::replace(&mut start, end)..end)
            .fold(0, |sum: u64, (_, count)| sum.saturating_add(*count));
        (if end == u32::MAX { f64::INFINITY } else { start_micros(end) / 1e6 }, count)
    });
    buckets.collect()
}

fn start_micros(bucket: u32) -> f64 {
    let Some(index) = bucket.checked_sub(1) else { return 0.0 };
    let doubling = f64::from(FIRST_EXPONENT + index / STEPS).exp2();
    doubling * (1.0 + f64::from(index % STEPS) / f64::from(STEPS))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_latency_lies_within_its_bucket() {
        for micros in (0..5000).chain((13..27).flat_map(|e| [(1 << e) - 1, 1 << e, 3 << (e - 1)])) {
            let bucket = bucket(Duration::from_micros(micros)) as u32;
            let range = start_micros(bucket)..start_micros(bucket + 1);
            assert!(range.contains(&(micros as f64)), "{micros} in {range:?}");
        }
        assert_eq!(bucket(Duration::MAX), BUCKETS - 1);
    }

    #[test]
    fn a_latency_counts_in_the_first_coarse_bucket_whose_bound_is_above_it() {
        for (micros, bound) in [
            (1, 0.000512),
            (511, 0.000512),
            (513, 0.001024),
            (16_000_000, 16.777216),
            (17_000_000, f64::INFINITY),
        ] {
            let counts = [(bucket(Duration::from_micros(micros)) as u32, 3)].into();
            assert_eq!(
                coarse(&counts).into_iter().filter(|bucket| bucket.1 > 0).collect::<Vec<_>>(),
                [(bound, 3)]
            );
        }
    }

    #[test]
    fn quantiles_of_an_even_spread_are_close_to_the_truth() {
        let mut counts = BTreeMap::new();
        for millis in 1..=1000 {
            *counts.entry(bucket(Duration::from_millis(millis)) as u32).or_default() += 1;
        }
        for (share, truth) in [(0.5, 500.0), (0.95, 950.0), (0.99, 990.0)] {
            let estimate = quantile_millis(&counts, share).unwrap();
            assert!((estimate / truth - 1.0).abs() < 0.06, "{estimate} for {truth}");
        }
        assert_eq!(quantile_millis(&BTreeMap::new(), 0.5), None);
    }
}
