//! Tallies at rest. They are much of what a plane keeps, so those of a series lie encoded in one buffer.

use borough_api::{refusals, v1::Refusals};
use prost::Message;

use super::Tally;

const ONLY_OURS: &str = "the buffer holds only what was encoded here";

/// In order of time, each as its start, its length and a [`Packed`].
#[derive(Debug, Default)]
pub(super) struct Slots {
    bytes: Vec<u8>,
    /// Where a late slot begins. Nearly every report is for that or a later one.
    recent: usize,
}

pub(super) struct Slot<'a> {
    /// In seconds.
    pub(super) start: u64,
    packed: &'a [u8],
    whole: &'a [u8],
}

#[derive(Message)]
struct Packed {
    /// [`sums`], and then for each run of latency buckets its first, its length and their counts.
    #[prost(uint64, repeated, tag = 1)]
    numbers: Vec<u64>,
    #[prost(message, repeated, tag = 2)]
    refusals: Vec<Refusals>,
}

impl Slots {
    pub(super) fn iter(&self) -> impl Iterator<Item = Slot<'_>> {
        self.iter_from(0)
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes.capacity()
    }

    fn iter_from(&self, offset: usize) -> impl Iterator<Item = Slot<'_>> {
        let mut rest = &self.bytes[offset..];
        std::iter::from_fn(move || {
            let (start, mut after) = rest.split_first_chunk()?;
            let length = prost::decode_length_delimiter(&mut after).expect(ONLY_OURS);
            let whole = rest.split_off(..rest.len() - after.len() + length)?;
            Some(Slot { start: u32::from_le_bytes(*start).into(), packed: &after[..length], whole })
        })
    }

    pub(super) fn add(&mut self, start: u64, more: &Tally) {
        let is_late = self.iter_from(self.recent).next().is_none_or(|slot| slot.start > start);
        let from = if is_late { 0 } else { self.recent };
        let (mut tally, mut place) = (more.clone(), from..from);
        for slot in self.iter_from(from).take_while(|slot| slot.start <= start) {
            place.end += slot.whole.len();
            if slot.start == start {
                slot.add_to(&mut tally);
            } else {
                place.start = place.end;
            }
        }
        let mut numbers = Vec::from(sums(&mut tally).map(|sum| *sum));
        for run in Vec::from_iter(tally.latency).chunk_by(|(one, _), (next, _)| one + 1 == *next) {
            numbers.extend([run[0].0.into(), run.len() as u64]);
            numbers.extend(run.iter().map(|(_, count)| count));
        }
        let packed = Packed { numbers, refusals: refusals::to_messages(&tally.refusals) };
        // The store's clock counts from the plane's start, so this is over a century.
        let start = u32::try_from(start).unwrap_or(u32::MAX).to_le_bytes();
        let whole = [&start[..], &packed.encode_length_delimited_to_vec()].concat();
        self.bytes.reserve_exact(whole.len().saturating_sub(place.len()));
        self.recent = place.start;
        self.bytes.splice(place, whole);
    }

    /// Those that are `wanted`, by their start.
    pub(super) fn take_out(&mut self, wanted: impl Fn(u64) -> bool) -> Vec<(u64, Tally)> {
        let taken = self.iter().filter(|slot| wanted(slot.start));
        let taken = Vec::from_iter(taken.map(|slot| (slot.start, slot.tally())));
        if !taken.is_empty() {
            let kept = self.iter().filter(|slot| !wanted(slot.start)).map(|slot| slot.whole);
            *self = Self { bytes: Vec::from_iter(kept).concat(), recent: 0 };
        }
        taken
    }
}

impl Slot<'_> {
    pub(super) fn tally(&self) -> Tally {
        let mut tally = Tally::default();
        self.add_to(&mut tally);
        tally
    }

    pub(super) fn add_to(&self, tally: &mut Tally) {
        let mut packed =
            Packed { numbers: Vec::with_capacity(self.packed.len()), refusals: Vec::new() };
        packed.merge(self.packed).expect(ONLY_OURS);
        let add = |sum: &mut u64, more: u64| *sum = sum.saturating_add(more);
        let mut numbers = packed.numbers.into_iter();
        sums(tally).into_iter().zip(&mut numbers).for_each(|(sum, more)| add(sum, more));
        while let Some((first, length)) = numbers.next().zip(numbers.next()) {
            for (bucket, count) in (first..first + length).zip(&mut numbers) {
                add(tally.latency.entry(bucket as u32).or_default(), count);
            }
        }
        for (refusal, count) in refusals::of_messages(&packed.refusals) {
            add(tally.refusals.entry(refusal).or_default(), count);
        }
    }
}

fn sums(tally: &mut Tally) -> [&mut u64; 8] {
    let Tally { requests, failures, latency_micros, tcp, latency: _, refusals: _ } = tally;
    [
        requests,
        failures,
        latency_micros,
        &mut tcp.open,
        &mut tcp.opened,
        &mut tcp.failed,
        &mut tcp.request_bytes,
        &mut tcp.response_bytes,
    ]
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use borough_api::v1::TcpFigures;
    use borough_config::policy::{Reason, Refusal};

    use super::*;

    #[test]
    fn slots_add_up_as_a_map_of_tallies_does_in_whatever_order_they_come() {
        let tally = Tally {
            requests: u64::MAX - 1,
            failures: 2,
            latency: (0..185)
                .filter(|bucket| bucket % 7 != 3)
                .map(|bucket| (bucket, bucket.into()))
                .collect(),
            latency_micros: 5,
            tcp: TcpFigures { open: 6, opened: 7, failed: 8, request_bytes: 9, response_bytes: 10 },
            refusals: [(Refusal { reason: Reason::Caller, is_enforced: true }, 11)].into(),
        };
        let (mut slots, mut map) = (Slots::default(), BTreeMap::<u64, Tally>::new());
        let all = |slots: &Slots| Vec::from_iter(slots.iter().map(|it| (it.start, it.tally())));
        for start in [10, 10, 70_000, 0, 15, 10, 0, 70_000] {
            slots.add(start, &tally);
            map.entry(start).or_default().add(&tally);
            assert_eq!(all(&slots), Vec::from_iter(map.clone()));
        }
        let taken = Vec::from_iter(map.extract_if(.., |start, _| *start == 10));
        assert_eq!(slots.take_out(|start| start == 10), taken);
        assert_eq!(all(&slots), Vec::from_iter(map));
    }
}
