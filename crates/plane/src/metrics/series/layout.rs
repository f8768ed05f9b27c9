//! How the counts of one slot are packed, with no loss.
//!
//! Most counters of a series grow in step with its requests: so many bytes for each, and such a share
//! in each latency bucket. A layout holds those ratios once. A slot then holds its number of requests,
//! and how far each counter is from what the ratios predict, which is a small number.

/// Names a counter. The requests are counter 0.
pub(super) type CounterId = u16;

/// The counters that a series has had. A *row* has a count for each, in the same order.
#[derive(Debug, Clone, Default)]
pub(super) struct Layout {
    /// The requests come first.
    columns: Box<[Column]>,
}

#[derive(Debug, Clone, Copy)]
struct Column {
    id: CounterId,
    /// The count for each request is `ratio` over 2 to the power of `shift`.
    ratio: u32,
    shift: u8,
}

/// Numbers are written in digits of half a byte: three bits of the number, lowest first, and this flag.
const HAS_MORE: u8 = 0b1000;
const DIGIT_BITS: u32 = 3;

impl Layout {
    /// A layout for slots that are like `typical`, which is in the order of its IDs.
    pub(super) fn fitted_to(typical: &[(CounterId, u64)]) -> Self {
        let requests = typical.first().filter(|(id, _)| *id == 0).map_or(0, |(_, count)| *count);
        let others = typical.iter().filter(|(id, _)| *id != 0);
        let others = others.map(|&(id, count)| Column::fitted_to(id, count, requests));
        Self { columns: [Column::unpredicted(0)].into_iter().chain(others).collect() }
    }

    pub(super) fn bytes(&self) -> usize {
        size_of_val(&*self.columns)
    }

    pub(super) fn empty_row(&self) -> Vec<u64> {
        vec![0; self.columns.len()]
    }

    /// The row of `counts`, which are in the order of their IDs. A new counter gets a column that
    /// predicts nothing, so the slots that were packed before still unpack as they were.
    pub(super) fn row_of(&mut self, counts: &[(CounterId, u64)]) -> Vec<u64> {
        let mut found = 0;
        let mut row = self.empty_row();
        for (column, count) in self.columns.iter().zip(&mut row) {
            if let Ok(place) = counts.binary_search_by_key(&column.id, |(id, _)| *id) {
                *count = counts[place].1;
                found += 1;
            }
        }
        if found < counts.len() {
            let mut known = Vec::from_iter(self.columns.iter().map(|column| column.id));
            known.sort_unstable();
            let mut columns = self.columns.to_vec();
            for &(id, count) in counts.iter().filter(|(id, _)| known.binary_search(id).is_err()) {
                columns.push(Column::unpredicted(id));
                row.push(count);
            }
            self.columns = columns.into();
        }
        row
    }

    /// The counts of a row that are not zero, in the order of their IDs.
    pub(super) fn counts_of(&self, row: &[u64]) -> Vec<(CounterId, u64)> {
        let all = self.columns.iter().zip(row).map(|(column, count)| (column.id, *count));
        let mut counts = Vec::with_capacity(row.len());
        counts.extend(all.filter(|(_, count)| *count > 0));
        counts.sort_unstable();
        counts
    }

    /// Appends the row to `out`. Zeros at its end are left out.
    pub(super) fn pack(&self, row: &[u64], out: &mut Vec<u8>) {
        let start = out.len();
        let requests = row.first().copied().unwrap_or_default();
        let mut low_digit = None;
        for (column, count) in self.columns.iter().zip(row) {
            let mut number = zigzag(count.wrapping_sub(column.predicted(requests)));
            loop {
                let bits = number as u8 & (HAS_MORE - 1);
                number >>= DIGIT_BITS;
                let digit = if number > 0 { bits | HAS_MORE } else { bits };
                match low_digit.take() {
                    Some(low) => out.push(low | (digit << 4)),
                    None => low_digit = Some(digit),
                }
                if number == 0 {
                    break;
                }
            }
        }
        out.extend(low_digit);
        let used = out[start..].iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
        out.truncate(start + used);
    }

    /// Adds a packed row to `sum`.
    pub(super) fn add_packed(&self, packed: &[u8], sum: &mut [u64]) {
        let mut next_digit = 0;
        let mut requests = 0;
        for (column, sum) in self.columns.iter().zip(sum) {
            let mut number = 0;
            let mut shift = 0;
            while let Some(byte) = packed.get(next_digit / 2) {
                let digit = byte >> (next_digit % 2 * 4);
                next_digit += 1;
                number |= u64::from(digit & (HAS_MORE - 1)) << shift;
                shift += DIGIT_BITS;
                if digit & HAS_MORE == 0 {
                    break;
                }
            }
            let count = column.predicted(requests).wrapping_add(unzigzag(number));
            if column.id == 0 {
                requests = count;
            }
            *sum = sum.saturating_add(count);
        }
    }
}

impl Column {
    fn unpredicted(id: CounterId) -> Self {
        Self { id, ratio: 0, shift: 0 }
    }

    fn fitted_to(id: CounterId, count: u64, requests: u64) -> Self {
        let Some(ratio) = (u128::from(count) << u32::BITS).checked_div(requests.into()) else {
            return Self::unpredicted(id);
        };
        let excess = (u128::BITS - ratio.leading_zeros()).saturating_sub(u32::BITS);
        match u32::BITS.checked_sub(excess) {
            Some(shift) => Self { id, ratio: (ratio >> excess) as u32, shift: shift as u8 },
            None => Self::unpredicted(id),
        }
    }

    /// It need not be right. It need only be the same for packing and for unpacking.
    fn predicted(self, requests: u64) -> u64 {
        let half = (1 << self.shift) >> 1;
        requests.wrapping_mul(self.ratio.into()).wrapping_add(half) >> self.shift
    }
}

/// Maps the differences 0, -1, 1, -2 and so on to 0, 1, 2, 3, as protobuf does.
fn zigzag(difference: u64) -> u64 {
    (difference << 1) ^ ((difference as i64 >> 63) as u64)
}

fn unzigzag(number: u64) -> u64 {
    (number >> 1) ^ (number & 1).wrapping_neg()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_unpacks_as_it_was_however_far_off_the_prediction_is_and_after_new_columns() {
        let sizes = [0, 1, 3, 4, 7, 8, 500, 1 << 40, 1 << 63, u64::MAX - 1, u64::MAX];
        let pairs = || sizes.into_iter().flat_map(|one| sizes.map(|other| (one, other)));
        for (requests, bytes) in pairs() {
            for (other_requests, other_bytes) in pairs() {
                let mut layout = Layout::fitted_to(&[(0, requests), (5, bytes)]);
                let mut counts = vec![(0, other_requests), (2, 1), (5, other_bytes)];
                let row = layout.row_of(&counts);
                let mut packed = Vec::new();
                layout.pack(&row, &mut packed);

                layout.row_of(&[(1, 9)]);
                let mut sum = layout.empty_row();
                layout.add_packed(&packed, &mut sum);
                counts.retain(|(_, count)| *count > 0);
                assert_eq!(layout.counts_of(&sum), counts);
            }
        }
    }
}
