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
            let (low, high) = (start_micros(bucket), start_micros(bucket + 1));
            return Some((low + (high - low) * rank / count as f64) / 1000.0);
        }
        rank -= count as f64;
    }
    None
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
