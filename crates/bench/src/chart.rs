//! Borough beside its peers as SVG: a panel for each figure, with a bar for each median and a line
//! for its range.

use maud::{Markup, html};

use crate::{
    figures::{BOROUGH, Figure},
    results::{Results, Samples, rounded},
};

const COLUMNS: usize = 2;
const PANEL_WIDTH: usize = 440;
const PANEL_HEIGHT: usize = 210;
const ROW_HEIGHT: usize = 19;
const BAR_START: f64 = 120.0;
const LONGEST_BAR: f64 = 250.0;

pub fn draw(results: &Results) -> String {
    let panels = Vec::from_iter(results.0.iter().filter(|(figure, _)| figure.is_beside_peers()));
    let width = COLUMNS * PANEL_WIDTH;
    let height = panels.len().div_ceil(COLUMNS) * PANEL_HEIGHT;
    let chart = html! {
        svg xmlns="http://www.w3.org/2000/svg" width=(width) height=(height) font-family="sans-serif" font-size="12" {
            title { "Borough beside its peers" }
            rect width="100%" height="100%" fill="white" {}
            @for (index, (figure, samples)) in panels.into_iter().enumerate() {
                g transform={"translate(" (index % COLUMNS * PANEL_WIDTH) " " (index / COLUMNS * PANEL_HEIGHT) ")"} {
                    (panel(*figure, samples))
                }
            }
        }
    };
    chart.into_string() + "\n"
}

fn panel(figure: Figure, all: &[Samples]) -> Markup {
    let most = all.iter().map(|samples| samples.most).fold(f64::MIN_POSITIVE, f64::max);
    let x = |value: f64| (BAR_START + LONGEST_BAR * value / most).round();
    html! {
        text x="10" y="22" {
            tspan font-weight="bold" font-size="14" { (figure.title()) }
            tspan fill="#555" dx="8" { @if figure.is_more_better() { "more" } @else { "less" } " is better" }
        }
        @for (row, samples) in all.iter().enumerate() {
            @let y = 34 + row * ROW_HEIGHT;
            @let colour = if samples.subject.starts_with(BOROUGH) { "#1f6fb2" } else { "#b4bcc4" };
            text x=(BAR_START - 6.0) y=(y + 11) text-anchor="end" { (samples.subject) }
            rect x=(BAR_START) y=(y) width=(x(samples.median) - BAR_START) height="14" fill=(colour) {}
            line x1=(x(samples.least)) x2=(x(samples.most)) y1=(y + 7) y2=(y + 7) stroke="black" {}
            text x=(x(samples.most) + 5.0) y=(y + 11) { (rounded(samples.median)) }
        }
    }
}
