//! Decides whose connections give way when memory is short.
//!
//! No caller has a fixed share, so one that is alone can use the whole budget. What has to be freed is
//! always taken from whoever holds the most at that moment.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
    net::IpAddr,
};

use borough_pki::SpiffeId;

use super::Caller;

/// Connections that differ by less than this count as equally large, and the quietest of them goes first.
const SIZE_CLASS: usize = 32 * 1024;

/// One connection, as a review finds it.
pub(super) struct Usage<'a> {
    pub(super) caller: &'a Caller,
    pub(super) bytes: usize,
    /// How many connections would end with it.
    pub(super) sharers: usize,
    /// A larger number is more recent.
    pub(super) last_active: u64,
    /// An earlier review has evicted it, and it has yet to let go of its memory.
    pub(super) is_evicted: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Verdict {
    Free,
    /// It goes on with small buffers.
    Throttled,
    /// It waits until evicted connections have let go of their memory.
    Paused,
    Evicted,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum CallerKey<'a> {
    App,
    Identity(&'a SpiffeId),
    Address(IpAddr),
}

/// The connections of one caller that are not evicted.
struct Share {
    is_plaintext: bool,
    bytes: usize,
    /// Indices of the usages. The last is the first to be evicted.
    connections: Vec<usize>,
}

/// The callers, with the heaviest first. Each entry has a share's bytes and its index.
#[derive(Default)]
struct Ranking {
    plaintext: BinaryHeap<(usize, usize)>,
    others: BinaryHeap<(usize, usize)>,
    plaintext_bytes: usize,
}

impl Verdict {
    /// In the order of their discriminants.
    pub(super) const ALL: [Self; 4] = [Self::Free, Self::Throttled, Self::Paused, Self::Evicted];
}

/// Returns a verdict for each of `usages`.
pub(super) fn judge(usages: &[Usage<'_>], budget: usize) -> Vec<Verdict> {
    let standing =
        |usage: &Usage<'_>| if usage.is_evicted { Verdict::Evicted } else { Verdict::Free };
    let mut verdicts = Vec::from_iter(usages.iter().map(standing));
    let used: usize = usages.iter().map(|usage| usage.bytes).sum();
    if used <= budget / 4 * 3 {
        return verdicts;
    }

    let mut shares = shares_of(usages);
    let restraint = if used > budget { Verdict::Paused } else { Verdict::Throttled };
    for share in heavy_shares(&shares, used, budget) {
        for index in &share.connections {
            verdicts[*index] = restraint;
        }
    }

    let mut kept: usize = shares.iter().map(|share| share.bytes).sum();
    if kept <= budget {
        return verdicts;
    }
    let mut ranking = Ranking::default();
    for (index, share) in shares.iter_mut().enumerate() {
        share.connections.sort_unstable_by_key(|index| eviction_order(&usages[*index]));
        ranking.push(index, share);
    }
    // More is freed than must be, so that the next few connections do not each cost a review.
    while kept > budget / 8 * 7
        && let Some(heaviest) = ranking.pop(budget)
    {
        let share = &mut shares[heaviest];
        let Some(victim) = share.connections.pop() else { continue };
        verdicts[victim] = Verdict::Evicted;
        share.bytes -= usages[victim].bytes;
        kept -= usages[victim].bytes;
        ranking.push(heaviest, share);
    }
    verdicts
}

fn shares_of(usages: &[Usage<'_>]) -> Vec<Share> {
    let mut shares = HashMap::new();
    for (index, usage) in usages.iter().enumerate().filter(|(_, usage)| !usage.is_evicted) {
        let key = match usage.caller {
            Caller::App => CallerKey::App,
            Caller::Meshed(peer) => CallerKey::Identity(&peer.id),
            Caller::Plaintext(address) => CallerKey::Address(*address),
        };
        let is_plaintext = matches!(key, CallerKey::Address(_));
        let share =
            shares.entry(key).or_insert(Share { is_plaintext, bytes: 0, connections: Vec::new() });
        share.bytes += usage.bytes;
        share.connections.push(index);
    }
    shares.into_values().collect()
}

/// Those with at least half as much as the caller that would be the first to lose a connection.
fn heavy_shares(shares: &[Share], used: usize, budget: usize) -> impl Iterator<Item = &Share> {
    let bytes_of = |share: &Share| share.bytes;
    let plaintext_bytes = shares.iter().filter(|share| share.is_plaintext).map(bytes_of).sum();
    let is_eligible =
        move |share: &&Share| share.is_plaintext || !is_crowd(plaintext_bytes, budget);
    let heaviest = shares.iter().filter(is_eligible).map(bytes_of).max().unwrap_or(0);
    // If evicted connections hold most of the memory, the caller to blame may have none left.
    let kept: usize = shares.iter().map(bytes_of).sum();
    let is_anyone_heavy = kept > used / 2;
    shares.iter().filter(is_eligible).filter(move |share| {
        (is_anyone_heavy || share.bytes > budget / 4) && share.bytes >= heaviest / 2
    })
}

/// Addresses cost nothing, and a flood from many could make each meshed caller the heaviest in turn. So
/// past half of the budget, all plaintext together counts as the heaviest.
fn is_crowd(plaintext_bytes: usize, budget: usize) -> bool {
    plaintext_bytes > budget / 2
}

fn eviction_order(usage: &Usage<'_>) -> impl Ord + use<> {
    (usage.bytes / usage.sharers / SIZE_CLASS, Reverse(usage.last_active), Reverse(usage.sharers))
}

impl Ranking {
    fn push(&mut self, index: usize, share: &Share) {
        if share.is_plaintext {
            self.plaintext_bytes += share.bytes;
            self.plaintext.push((share.bytes, index));
        } else {
            self.others.push((share.bytes, index));
        }
    }

    fn pop(&mut self, budget: usize) -> Option<usize> {
        if is_crowd(self.plaintext_bytes, budget) || self.plaintext.peek() > self.others.peek() {
            let (bytes, index) = self.plaintext.pop()?;
            self.plaintext_bytes -= bytes;
            return Some(index);
        }
        self.others.pop().map(|(_, index)| index)
    }
}
