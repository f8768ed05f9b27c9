//! How many workers get new connections. Fewer and busier ones send more in each write, and take less memory.

use std::time::Duration;

pub(super) const SAMPLE_INTERVAL: Duration = Duration::from_millis(250);
/// A worker that runs for this many percent of the time has no room.
pub(super) const BUSY_PERCENT: u32 = 70;
/// A worker is spare if the others would be below this without it.
const CALM_PERCENT: u32 = 35;
/// Half a minute, so that a pause between two bursts changes nothing.
pub(super) const SAMPLES_UNTIL_SHRINKING: u32 = 120;

#[derive(Default)]
pub(super) struct Scaling {
    calm_samples: u32,
}

impl Scaling {
    /// Takes the load of each worker in use, in percent. Returns how many to use from now on.
    pub(super) fn next(&mut self, loads: &[u32], most: usize) -> usize {
        let in_use = loads.len();
        let room_of_the_others = CALM_PERCENT * (in_use as u32 - 1);
        let has_spare = loads.iter().sum::<u32>() < room_of_the_others;
        self.calm_samples = if has_spare { self.calm_samples + 1 } else { 0 };
        if self.calm_samples == SAMPLES_UNTIL_SHRINKING {
            self.calm_samples = 0;
            in_use - 1
        } else if loads.iter().all(|load| *load >= BUSY_PERCENT) {
            most.min(in_use + 1)
        } else {
            in_use
        }
    }
}
