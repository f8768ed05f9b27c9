//! The slots of a series, packed into one buffer. They take much of a plane's memory.

use std::ops::Range;

use super::layout::{CounterId, Layout};

/// A slot's start in seconds, and then the length of its row.
const HEADER_BYTES: usize = size_of::<u32>() + size_of::<u16>();
/// The layout is fitted anew once the slots have grown by so much, on average.
const TOLERATED_GROWTH: f32 = 1.25;

/// The slots in order of time. All counts that go in or out are in the order of their IDs.
#[derive(Debug, Clone, Default)]
pub(super) struct Slots {
    layout: Layout,
    bytes: Vec<u8>,
    /// The offset of the slot that was last added to. Nearly every report is for that slot or a
    /// later one, so a search starts there.
    recent: u32,
    /// The least that a slot has taken on average since the layout was fitted.
    best_slot_bytes: f32,
}

struct Slot<'a> {
    start: u64,
    packed: &'a [u8],
}

impl Slots {
    pub(super) fn bytes(&self) -> usize {
        self.bytes.capacity() + self.layout.bytes()
    }

    pub(super) fn first_start(&self) -> Option<u64> {
        self.iter_from(0).next().map(|slot| slot.start)
    }

    /// The start and the counts of each slot that starts in `span`.
    pub(super) fn each(
        &self,
        span: Range<u64>,
    ) -> impl Iterator<Item = (u64, Vec<(CounterId, u64)>)> {
        self.within(span).map(|slot| {
            let mut row = self.layout.empty_row();
            self.layout.add_packed(slot.packed, &mut row);
            (slot.start, self.layout.counts_of(&row))
        })
    }

    /// The sum of the slots that start in `span`.
    pub(super) fn sum(&self, span: Range<u64>) -> Vec<(CounterId, u64)> {
        let mut row = self.layout.empty_row();
        for slot in self.within(span) {
            self.layout.add_packed(slot.packed, &mut row);
        }
        self.layout.counts_of(&row)
    }

    pub(super) fn add(&mut self, start: u64, more: &[(CounterId, u64)]) {
        if self.layout.bytes() == 0 {
            self.layout = Layout::fitted_to(more);
        }
        let mut row = self.layout.row_of(more);
        let recent = self.recent as usize;
        let is_late = self.iter_from(recent).next().is_none_or(|slot| slot.start > start);
        let from = if is_late { 0 } else { recent };
        let mut range = from..from;
        for slot in self.iter_from(from).take_while(|slot| slot.start <= start) {
            range.end += HEADER_BYTES + slot.packed.len();
            if slot.start == start {
                self.layout.add_packed(slot.packed, &mut row);
            } else {
                range.start = range.end;
            }
        }
        let mut whole = Vec::with_capacity(HEADER_BYTES + 2 * row.len());
        append(&mut whole, start, |out| self.layout.pack(&row, out));
        self.bytes.reserve_exact(whole.len().saturating_sub(range.len()));
        self.recent = range.start as u32;
        self.bytes.splice(range, whole);
    }

    /// Gives each slot the start that `moved` says, and merges those that then have the same. A slot
    /// with none is dropped. `moved` must keep the slots' order.
    pub(super) fn regroup(&mut self, moved: impl Fn(u64) -> Option<u64>) {
        if self.iter_from(0).all(|slot| moved(slot.start) == Some(slot.start)) {
            return;
        }
        let kept = self.iter_from(0).filter_map(|slot| Some((moved(slot.start)?, slot.packed)));
        let kept = Vec::from_iter(kept);
        if kept.is_empty() {
            *self = Self::default();
            return;
        }
        let mut bytes = Vec::with_capacity(self.bytes.len());
        for group in kept.chunk_by(|(one, _), (next, _)| one == next) {
            append(&mut bytes, group[0].0, |out| {
                if let [(_, packed)] = group {
                    return out.extend_from_slice(packed);
                }
                let mut row = self.layout.empty_row();
                for (_, packed) in group {
                    self.layout.add_packed(packed, &mut row);
                }
                self.layout.pack(&row, out);
            });
        }
        self.replace(&bytes);
    }

    /// Fits the layout to the slots, if the traffic has changed so that they have grown.
    pub(super) fn refit_if_grown(&mut self) {
        let Some(slot_bytes) = self.slot_bytes() else { return };
        if slot_bytes <= self.best_slot_bytes * TOLERATED_GROWTH {
            self.best_slot_bytes = self.best_slot_bytes.min(slot_bytes);
            return;
        }
        let mut layout = Layout::fitted_to(&self.sum(0..u64::MAX));
        let mut bytes = Vec::with_capacity(self.bytes.len());
        for (start, counts) in self.each(0..u64::MAX) {
            let row = layout.row_of(&counts);
            append(&mut bytes, start, |out| layout.pack(&row, out));
        }
        self.layout = layout;
        self.replace(&bytes);
        self.best_slot_bytes = self.slot_bytes().unwrap_or_default();
    }

    fn slot_bytes(&self) -> Option<f32> {
        let count = self.iter_from(0).count();
        (count > 0).then(|| self.bytes.len() as f32 / count as f32)
    }

    /// The copy has no room to spare. An allocator may not give any back when a buffer shrinks.
    fn replace(&mut self, bytes: &[u8]) {
        self.bytes = bytes.to_vec();
        self.recent = 0;
    }

    fn within(&self, span: Range<u64>) -> impl Iterator<Item = Slot<'_>> {
        let slots = self.iter_from(0).skip_while(move |slot| slot.start < span.start);
        slots.take_while(move |slot| slot.start < span.end)
    }

    fn iter_from(&self, offset: usize) -> impl Iterator<Item = Slot<'_>> {
        let mut rest = &self.bytes[offset..];
        std::iter::from_fn(move || {
            let (start, after) = rest.split_first_chunk()?;
            let (length, after) = after.split_first_chunk()?;
            let (packed, after) = after.split_at(u16::from_le_bytes(*length).into());
            rest = after;
            Some(Slot { start: u32::from_le_bytes(*start).into(), packed })
        })
    }
}

/// Appends a slot, whose row `pack` writes.
fn append(out: &mut Vec<u8>, start: u64, pack: impl FnOnce(&mut Vec<u8>)) {
    // The store's clock counts from the plane's start, so 32 bits of seconds last for over a century.
    out.extend(u32::try_from(start).unwrap_or(u32::MAX).to_le_bytes());
    out.extend(0_u16.to_le_bytes());
    let row_at = out.len();
    pack(out);
    let length = u16::try_from(out.len() - row_at).expect("all counters together take 13 KiB");
    out[row_at - size_of::<u16>()..row_at].copy_from_slice(&length.to_le_bytes());
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    type Model = BTreeMap<u64, BTreeMap<CounterId, u64>>;

    fn add(model: &mut Model, start: u64, counts: impl IntoIterator<Item = (CounterId, u64)>) {
        let slot = model.entry(start).or_default();
        for (id, count) in counts {
            let sum = slot.entry(id).or_default();
            *sum = sum.saturating_add(count);
        }
    }

    #[test]
    fn slots_add_up_as_maps_do_in_whatever_order_they_come_and_however_they_are_repacked() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut slots = Slots::default();
        let mut model = Model::new();
        for step in 0..500 {
            let mut counts = Vec::new();
            for id in 0..12 {
                if random.bool() {
                    counts.push((id, (random.u64(..) >> random.u32(..64)).max(1)));
                }
            }
            let start = random.u64(..40);
            slots.add(start, &counts);
            add(&mut model, start, counts);
            if step % 50 == 49 {
                let moved = |start: u64| (start >= 6).then_some(start - start % 3);
                slots.regroup(moved);
                slots.refit_if_grown();
                for (start, counts) in std::mem::take(&mut model) {
                    if let Some(start) = moved(start) {
                        add(&mut model, start, counts);
                    }
                }
            }
            let all = slots.each(0..u64::MAX).map(|(start, row)| (start, BTreeMap::from_iter(row)));
            assert_eq!(Vec::from_iter(all), Vec::from_iter(model.clone()));
        }
    }

    #[test]
    fn slots_shrink_again_after_the_traffic_has_changed() {
        let mut slots = Slots::default();
        slots.add(0, &[(0, 1), (1, 1)]);
        for start in 1..50 {
            slots.add(start, &[(0, 500), (2, 1_500_000), (3, 2_000_000), (4, 3_000_000)]);
        }
        let before = slots.bytes();
        slots.refit_if_grown();
        assert!(slots.bytes() < before * 3 / 4, "{before}, then {}", slots.bytes());
    }
}
