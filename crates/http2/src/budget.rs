//! A limit on the memory of heads, which flow control does not cover, and a meter of all memory.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

/// How many bytes the heads and trailers that were received may take. Each counts until it is dropped,
/// and so does each copy of it, such as one that waits to be sent on another connection.
///
/// Clones share one count, so several connections can have one budget.
#[derive(Clone)]
pub struct Budget(Arc<Account>);

struct Account {
    limit: usize,
    used: AtomicUsize,
    meter: Option<Box<dyn Meter>>,
}

/// Is told of all that the connections of one budget hold: heads, bodies, frames and the state of streams.
pub trait Meter: Send + Sync {
    fn add(&self, bytes: usize);

    fn remove(&self, bytes: usize);

    /// A limit for heads that holds for now, if it is below the budget's.
    fn lowered_limit(&self) -> Option<usize>;
}

/// What a connection holds beside heads, as its budget's meter knows it.
pub(crate) struct Footprint {
    budget: Budget,
    bytes: usize,
}

/// A part of a budget, which is given back when this is dropped.
pub(crate) struct Charge {
    budget: Budget,
    bytes: usize,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self(Arc::new(Account { limit, used: AtomicUsize::new(0), meter: None }))
    }

    pub fn metered(limit: usize, meter: impl Meter + 'static) -> Self {
        Self(Arc::new(Account { limit, used: AtomicUsize::new(0), meter: Some(Box::new(meter)) }))
    }

    pub fn left(&self) -> usize {
        let Account { limit, used, meter } = &*self.0;
        let lowered = meter.as_ref().and_then(|meter| meter.lowered_limit());
        lowered.unwrap_or(*limit).min(*limit).saturating_sub(used.load(Relaxed))
    }

    /// This cannot fail, so that making a copy cannot. An overdrawn budget admits no new head.
    pub(crate) fn charge(&self, bytes: usize) -> Charge {
        self.0.used.fetch_add(bytes, Relaxed);
        self.tell_meter(0, bytes);
        Charge { budget: self.clone(), bytes }
    }

    fn tell_meter(&self, before: usize, now: usize) {
        let Some(meter) = &self.0.meter else { return };
        if now > before {
            meter.add(now - before);
        } else if now < before {
            meter.remove(before - now);
        }
    }
}

impl Charge {
    pub(crate) fn budget(&self) -> &Budget {
        &self.budget
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.0.used.fetch_sub(self.bytes, Relaxed);
        self.budget.tell_meter(self.bytes, 0);
    }
}

impl Footprint {
    /// The meter is spared changes that are smaller than this.
    const STEP: usize = 4096;

    pub(crate) fn new(budget: Budget) -> Self {
        Self { budget, bytes: 0 }
    }

    pub(crate) fn set(&mut self, bytes: usize) {
        let bytes = bytes.next_multiple_of(Self::STEP);
        self.budget.tell_meter(std::mem::replace(&mut self.bytes, bytes), bytes);
    }
}

impl Drop for Footprint {
    fn drop(&mut self) {
        self.set(0);
    }
}
