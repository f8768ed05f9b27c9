//! The number of threads with which a proxy or a gateway carries traffic.

use std::{fmt, str::FromStr};

pub const MAX_WORKERS: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct WorkerCount(usize);

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("write a number of workers from 1 to {MAX_WORKERS}")]
pub struct InvalidWorkerCount;

impl WorkerCount {
    pub fn get(self) -> usize {
        self.0
    }
}

impl FromStr for WorkerCount {
    type Err = InvalidWorkerCount;

    fn from_str(text: &str) -> Result<Self, InvalidWorkerCount> {
        let count = text.parse().ok().filter(|count| (1..=MAX_WORKERS).contains(count));
        count.map(Self).ok_or(InvalidWorkerCount)
    }
}

impl fmt::Display for WorkerCount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
