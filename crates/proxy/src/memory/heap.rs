//! Watches the part of the heap that is on no account, and has it given back once it has been freed.

use std::time::{Duration, Instant};

/// Less growth than this is not worth a trim, as the pages are likely to be needed again.
const TRIM_STEP: usize = 2 << 20;
const TRIM_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Heap {
    /// What the process holds that is on no account.
    unaccounted: usize,
    /// The least of that since the last trim.
    low_water: usize,
    trimmed_at: Option<Instant>,
}

impl Heap {
    pub(super) fn unaccounted(&self) -> usize {
        self.unaccounted
    }

    /// Whether a trim is still to come.
    pub(super) fn has_grown(&self) -> bool {
        self.unaccounted > self.low_water + TRIM_STEP
    }

    /// `measure` gives the resident heap less what is charged. Growth of that is mostly memory which
    /// connections have freed, and which the allocator keeps.
    pub(super) fn review(&mut self, now: Instant, measure: impl Fn() -> usize, trim: impl Fn()) {
        self.unaccounted = measure();
        self.low_water = self.low_water.min(self.unaccounted);
        let has_waited = self.trimmed_at.is_none_or(|at| now >= at + TRIM_INTERVAL);
        if self.has_grown() && has_waited {
            trim();
            self.unaccounted = measure();
            self.low_water = self.unaccounted;
            self.trimmed_at = Some(now);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    const MIB: usize = 1 << 20;

    /// Reviews a heap of each size at its time, and returns the times of the trims.
    fn trims(sizes: &[(u64, usize)], after_a_trim: usize) -> Vec<u64> {
        let start = Instant::now();
        let mut heap = Heap::default();
        let mut times = Vec::new();
        for &(millis, size) in sizes {
            let is_trimmed = Cell::new(false);
            let measure = || if is_trimmed.get() { after_a_trim } else { size };
            heap.review(start + Duration::from_millis(millis), measure, || is_trimmed.set(true));
            times.extend(is_trimmed.get().then_some(millis));
        }
        times
    }

    #[test]
    fn freed_memory_is_given_back_at_most_once_a_second() {
        let sizes = [(0, MIB), (50, 30 * MIB), (100, 20 * MIB), (1100, 20 * MIB)];
        assert_eq!(trims(&sizes, MIB), [50, 1100]);
    }

    #[test]
    fn memory_that_is_in_use_causes_only_one_trim() {
        let sizes = [(0, 30 * MIB), (2000, 30 * MIB), (4000, 31 * MIB)];
        assert_eq!(trims(&sizes, 30 * MIB), [0]);
    }
}
