//! The answer for a terminal.

use anstyle::{AnsiColor, Style};
use borough_manifest::preview::{Direction, NOT_CHECKED, Report, visible};

const PLAIN: Style = Style::new();
const BOLD: Style = PLAIN.bold();
const GREEN: Style = AnsiColor::Green.on_default();
const RED: Style = AnsiColor::Red.on_default();
const YELLOW: Style = AnsiColor::Yellow.on_default();
const CYAN: Style = AnsiColor::Cyan.on_default();

pub fn page(report: &Report, has_colour: bool) -> String {
    let mut page = String::new();
    let mut line = |style: Style, text: &str| {
        let style = if has_colour { style } else { PLAIN };
        page += &format!("{style}{}{style:#}\n", visible(text));
    };
    for object in report.notable() {
        line(BOLD, &format!("{}: {}", object.id, object.headline()));
        for failure in &object.failures {
            line(RED.bold(), &format!("! {}: {}", failure.label(), failure.detail()));
        }
        for advice in object.advice().iter() {
            line(PLAIN, &format!("! {advice}"));
        }
        for what in &object.unknowns {
            line(YELLOW, &format!("? cannot know {what}"));
        }
        for text in &object.diff {
            let style = match text.chars().next() {
                Some('+') => GREEN,
                Some('-') => RED,
                Some('@') => CYAN,
                _ => PLAIN,
            };
            line(style, text);
        }
        line(PLAIN, "");
    }
    if !report.effects.is_empty() {
        line(BOLD, "What it means");
        let width = report.effects.iter().map(|effect| effect.label().len()).max().unwrap_or(0);
        for effect in &report.effects {
            let style = match effect.change {
                Direction::Gained => GREEN,
                Direction::Lost => RED,
                Direction::Kept => PLAIN,
                Direction::Restart | Direction::Changed | Direction::Unknown => YELLOW,
            };
            line(style, &format!("  {:width$}  {}", effect.label(), effect.message));
        }
        line(PLAIN, "");
    }
    line(BOLD, &report.summary());
    line(PLAIN, NOT_CHECKED);
    page
}
