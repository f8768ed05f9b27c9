//! Charts of a row's history, as SVG that stretches to its box. Labels are HTML, and do not.

use borough_api::units::{self, NOTHING};
use borough_api::v1::HistoryPoint;
use maud::{Markup, html};

/// Proxies report each second, so a shorter slot gives a rate that is mostly chance.
const MIN_SLOT_SECONDS: f64 = 3.0;
/// Both sides of the drawing.
const SIDE: f64 = 1000.0;

/// A label, and a slot's value. `None` leaves a gap.
pub type Line = (&'static str, fn(&HistoryPoint) -> Option<f64>);

pub struct Chart {
    pub title: &'static str,
    pub class: &'static str,
    pub lines: &'static [Line],
    pub format: fn(f64) -> String,
    /// The bottom and the top of the axis, for the least and the greatest value.
    pub axis: fn(f64, f64) -> (f64, f64),
    pub when_empty: &'static str,
}

pub const RATE: Chart = Chart {
    title: "Request rate",
    class: "rate",
    lines: &[("", |point| Some(point.requests_per_second))],
    format: units::rate,
    axis: from_zero,
    when_empty: "No HTTP or gRPC requests received",
};

pub const SUCCESS: Chart = Chart {
    title: "Success rate",
    class: "success",
    lines: &[("", |point| units::success(point.requests, point.failures))],
    format: units::percent,
    axis: |least, _| (100.0 - round_up((100.0 - least).max(1.0)).min(100.0), 100.0),
    ..RATE
};

pub const LATENCY: Chart = Chart {
    title: "Latency",
    class: "latency",
    lines: &[
        ("P50", |point| Some(point.latency?.p50)),
        ("P95", |point| Some(point.latency?.p95)),
        ("P99", |point| Some(point.latency?.p99)),
    ],
    format: |millis| units::latency(Some(millis)),
    ..RATE
};

pub const CONNECTIONS: Chart = Chart {
    title: "New connections",
    class: "connections",
    lines: &[("", |point| Some(point.tcp?.opened as f64 / units::seconds(point.duration)))],
    when_empty: "No new connections",
    ..RATE
};

/// The slots that are long enough to draw, oldest first.
struct Slots<'a> {
    /// The points, each with the seconds from the middle of its slot until now.
    points: Vec<(f64, &'a HistoryPoint)>,
}

impl Chart {
    pub fn draw(&self, points: &[HistoryPoint]) -> Markup {
        let slots = Slots::new(points);
        let values = || self.lines.iter().flat_map(|(_, value)| slots.values(*value)).flatten();
        let least = values().fold(f64::MAX, f64::min);
        let greatest = values().fold(0.0, f64::max);
        let (bottom, top) = (self.axis)(least, greatest);
        // Nothing but failures is a success rate of 0, and worth a line.
        let is_empty = greatest == 0.0 && (self.class != SUCCESS.class || least > 0.0);
        let oldest = slots.points.first();
        let newest = slots.points.last();
        let ago = |point: Option<&(f64, _)>| point.map_or(0.0, |(ago, _)| *ago);
        html! {
            figure.card.chart.(self.class) {
                figcaption {
                    h2 { (self.title) }
                    span.legend { @for (index, (label, _)) in self.lines.iter().enumerate() {
                        @if !label.is_empty() { span.{ "key line-" (index) } { (label) } }
                    } }
                }
                @if is_empty {
                    p.blank { (if slots.points.is_empty() { "Waiting for the first figures" } else { self.when_empty }) }
                } @else {
                    div.y-axis aria-hidden="true" {
                        @for value in [top, (top + bottom) / 2.0, bottom] { span { ((self.format)(value)) } }
                    }
                    div.plot tabindex="0" role="group"
                        aria-label={ (self.title) ". The arrow keys read its points." } {
                        svg viewBox={ "0 0 " (SIDE) " " (SIDE) } preserveAspectRatio="none" aria-hidden="true" {
                            path.grid d={ "M0 0h" (SIDE) "M0 " (SIDE / 2.0) "h" (SIDE) "M0 " (SIDE) "h" (SIDE) } {}
                            @for (index, (_, value)) in self.lines.iter().enumerate().rev() {
                                (slots.line(*value, (bottom, top), index))
                            }
                            (self.readings(&slots))
                        }
                        output.reading data-own {}
                    }
                    div.x-axis aria-hidden="true" {
                        span { (units::span(ago(oldest))) " ago" }
                        span { (if ago(newest) < 10.0 { "now".into() } else { units::span(ago(newest)) + " ago" }) }
                    }
                }
            }
        }
    }

    /// A strip for each slot, which the pointer or the arrow keys pick.
    fn readings(&self, slots: &Slots) -> Markup {
        let width = SIDE / slots.points.len().saturating_sub(1).max(1) as f64;
        html! {
            @for (index, (ago, point)) in slots.points.iter().enumerate() {
                @let values = self.lines.iter().map(|(label, value)| {
                    format!("{label} {}", value(point).map_or(NOTHING.into(), self.format))
                });
                @let values: Vec<_> = values.collect();
                @let x = slots.x(index);
                g.slot data-reading={ (values.join(" · ").trim()) ", " (units::span(*ago)) " ago" } {
                    rect x=(format!("{:.0}", (x - width / 2.0).max(0.0))) height=(SIDE)
                        width=(format!("{:.0}", (x + width / 2.0).min(SIDE) - (x - width / 2.0).max(0.0))) {}
                    path d=(format!("M{x:.0} 0v{SIDE}")) {}
                }
            }
        }
    }
}

/// The request rate, small enough for a table's cell.
pub fn sparkline(points: &[HistoryPoint]) -> Markup {
    let slots = Slots::new(points);
    let (_, rate) = RATE.lines[0];
    let greatest = slots.values(rate).flatten().fold(0.0, f64::max);
    html! {
        @if greatest > 0.0 && slots.points.len() > 1 {
            svg.sparkline viewBox={ "0 0 " (SIDE) " " (SIDE) } preserveAspectRatio="none" role="img"
                aria-label={ "At most " (units::rate(greatest)) } { (slots.line(rate, (0.0, greatest), 0)) }
        }
    }
}

impl<'a> Slots<'a> {
    fn new(points: &'a [HistoryPoint]) -> Self {
        let mut ago: f64 = points.iter().map(|point| units::seconds(point.duration)).sum();
        let points = points.iter().filter_map(|point| {
            let seconds = units::seconds(point.duration);
            ago -= seconds;
            (seconds >= MIN_SLOT_SECONDS).then_some((ago + seconds / 2.0, point))
        });
        Self { points: points.collect() }
    }

    fn values(&self, value: fn(&HistoryPoint) -> Option<f64>) -> impl Iterator<Item = Option<f64>> {
        self.points.iter().map(move |(_, point)| value(point))
    }

    fn x(&self, index: usize) -> f64 {
        match self.points.len() {
            ..2 => SIDE / 2.0,
            count => SIDE * index as f64 / (count - 1) as f64,
        }
    }

    /// The first line also has the area under it.
    fn line(
        &self,
        value: fn(&HistoryPoint) -> Option<f64>,
        (bottom, top): (f64, f64),
        number: usize,
    ) -> Markup {
        let y = |value: f64| SIDE * (top - value) / (top - bottom);
        let places = self.values(value).enumerate();
        let places: Vec<_> =
            places.map(|(index, value)| Some((self.x(index), y(value?)))).collect();
        let mut line = String::new();
        let mut area = String::new();
        let mut dots = String::new();
        for run in places.split(Option::is_none) {
            let run: Vec<_> = run.iter().flatten().collect();
            let path: Vec<_> = run.iter().map(|(x, y)| format!("{x:.0} {y:.0}")).collect();
            match (&run[..], path.join("L")) {
                ([], _) => {}
                ([_], place) => dots += &format!("M{place}h0"),
                ([(first, _), .., (last, _)], path) => {
                    line += &format!("M{path}");
                    area += &format!("M{first:.0} {SIDE}L{path}L{last:.0} {SIDE}z");
                }
            }
        }
        html! {
            g.{ "line-" (number) } {
                @if number == 0 { path.area d=(area) {} }
                path.line d=(line) {}
                path.dots d=(dots) {}
            }
        }
    }
}

fn from_zero(_: f64, greatest: f64) -> (f64, f64) {
    (0.0, round_up(greatest))
}

/// The next number whose half is also round.
fn round_up(value: f64) -> f64 {
    let unit = 10_f64.powf(value.max(0.02).log10().floor());
    let steps = [1.0, 2.0, 4.0, 6.0, 8.0].map(|step| step * unit);
    steps.into_iter().find(|step| *step >= value).unwrap_or(10.0 * unit)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn point(seconds: i64, requests: u64, failures: u64) -> HistoryPoint {
        HistoryPoint {
            duration: Some(prost_types::Duration { seconds, nanos: 0 }),
            requests,
            failures,
            requests_per_second: requests as f64 / seconds as f64,
            ..Default::default()
        }
    }

    #[test]
    fn a_slot_with_no_requests_is_a_gap_in_success_and_a_zero_in_rate() {
        let points = [point(5, 10, 0), point(5, 10, 1), point(5, 0, 0), point(5, 5, 0)];
        let [success, rate] = [SUCCESS, RATE].map(|chart| chart.draw(&points).into_string());
        assert!(
            success.contains(r#""M0 0L333 1000""#) && success.contains("M1000 0h0"),
            "{success}"
        );
        assert!(rate.contains(r#""M0 0L333 0L667 1000L1000 500""#), "{rate}");
    }

    #[test]
    fn a_slot_that_has_just_begun_is_not_drawn() {
        let chart = RATE.draw(&[point(5, 10, 0), point(1, 900, 0)]).into_string();
        assert!(chart.contains("2.0/s, 4 s ago") && !chart.contains("900/s"), "{chart}");
    }

    #[test]
    fn no_requests_is_said_in_words_and_all_failed_is_drawn() {
        for chart in [RATE, SUCCESS, LATENCY, CONNECTIONS] {
            assert!(chart.draw(&[point(5, 0, 0)]).into_string().contains(chart.when_empty));
        }
        assert!(SUCCESS.draw(&[point(5, 3, 3)]).into_string().contains("M500 1000h0"));
    }
}
