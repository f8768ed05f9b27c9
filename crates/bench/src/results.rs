//! The samples of one run.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::figures::Figure;

/// Subjects are in the order of their first sample.
#[derive(Default, Serialize)]
pub struct Results(pub BTreeMap<Figure, Vec<Samples>>);

#[derive(Serialize)]
pub struct Samples {
    pub subject: &'static str,
    pub median: f64,
    pub least: f64,
    pub most: f64,
    /// In the order in which they were taken.
    pub values: Vec<f64>,
}

impl Results {
    pub fn add(&mut self, figure: Figure, subject: &'static str, value: f64) {
        eprintln!("{:>40}  {subject}: {}", figure.title(), rounded(value));
        let all = self.0.entry(figure).or_default();
        match all.iter_mut().find(|samples| samples.subject == subject) {
            Some(samples) => {
                *samples = Samples::of(subject, [&samples.values[..], &[value]].concat())
            }
            None => all.push(Samples::of(subject, vec![value])),
        }
    }

    pub fn get(&self, figure: Figure, subject: &str) -> Option<&Samples> {
        self.0.get(&figure)?.iter().find(|samples| samples.subject == subject)
    }
}

impl Samples {
    pub fn of(subject: &'static str, values: Vec<f64>) -> Self {
        let mut sorted = values.clone();
        sorted.sort_by(f64::total_cmp);
        let (least, most) = (sorted[0], sorted[sorted.len() - 1]);
        Self { subject, median: median(&sorted), least, most, values }
    }

    /// Half the range, in percent of the median.
    pub fn spread(&self) -> f64 {
        50.0 * (self.most - self.least) / self.median
    }
}

pub fn median(sorted: &[f64]) -> f64 {
    let last = sorted.len() - 1;
    f64::midpoint(sorted[last / 2], sorted[last.div_ceil(2)])
}

/// To three significant digits.
pub fn rounded(value: f64) -> String {
    let digits = if value > 0.0 { value.log10().floor() as i32 + 1 } else { 3 };
    let step = 10_f64.powi(digits - 3);
    let text = format!("{:.*}", (3 - digits).max(0) as usize, (value / step).round() * step);
    match text.len() {
        length if digits > 3 => format!("{},{}", &text[..length - 3], &text[length - 3..]),
        _ => text,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_is_the_middle_and_the_spread_is_half_the_range() {
        let of = |values: &[f64]| Samples::of("", values.into());
        assert_eq!(of(&[30.0, 10.0, 11.0]).median, 11.0);
        assert_eq!(of(&[4.0, 1.0, 2.0, 9.0]).median, 3.0);
        assert_eq!(of(&[90.0, 110.0, 100.0]).spread(), 10.0);
    }

    #[test]
    fn a_figure_keeps_three_digits() {
        let texts = [28_749.0, 8070.0, 129.4, 5.0, 0.2468, 0.0].map(rounded);
        assert_eq!(texts, ["28,700", "8,070", "129", "5.00", "0.247", "0"]);
    }
}
