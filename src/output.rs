//! Standard output and standard error. What is for people is stripped of control characters.

pub mod ca;
mod cells;
pub mod claims;
pub mod connect;
pub mod edges;
pub mod egress_explanation;
pub mod explanation;
pub mod fleet;
pub mod members;
pub mod peers;
pub mod rollouts;
pub mod route_explanation;
pub mod route_stat;
pub mod routes;
pub mod screen;
pub mod stat;
pub mod tap;
mod zones;

use std::{
    io::{self, Write},
    time::SystemTime,
};

use anyhow::Result;
use borough_api::text::without_controls;
use comfy_table::{CellAlignment, Table, presets::NOTHING};
use serde_json::Value;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Json,
    Yaml,
}

/// Standard output was closed by whoever read it.
#[derive(Debug)]
pub struct ReaderGone;

impl std::fmt::Display for ReaderGone {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("standard output is closed")
    }
}

/// Writes `text` as it is.
pub fn print(text: &str) -> Result<()> {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
            Err(anyhow::Error::msg(ReaderGone))
        }
        written => Ok(written?),
    }
}

pub fn say(text: &str) -> Result<()> {
    print(&for_terminal(text))
}

/// Writes text for people to standard error.
pub fn note(text: &str) {
    let _ = io::stderr().write_all(for_terminal(text).as_bytes());
}

/// One result, for programs if they asked and else for people.
pub fn report(
    format: Option<Format>,
    value: Value,
    for_people: impl FnOnce() -> String,
) -> Result<()> {
    match format {
        Some(Format::Json) => print(&format!("{value:#}\n")),
        Some(Format::Yaml) => print(&borough_manifest::to_yaml(&[value])),
        None => say(&for_people()),
    }
}

/// One of a stream of results: a line of JSON, or a YAML document.
pub fn record(format: Format, record: Value) -> Result<()> {
    print(&record_text(format, record))
}

fn record_text(format: Format, record: Value) -> String {
    match format {
        Format::Json => format!("{record}\n"),
        Format::Yaml => format!("{}---\n", borough_manifest::to_yaml(&[record])),
    }
}

/// Objects for `kubectl apply`.
pub fn objects(format: Option<Format>, objects: &[Value]) -> Result<()> {
    match format {
        Some(Format::Json) => print(&format!("{:#}\n", borough_manifest::to_json_list(objects))),
        _ => print(&borough_manifest::to_yaml(objects)),
    }
}

/// Says why metrics are partial, if they are.
pub fn warnings(unheard_proxies: u32, has_gaps: bool) -> Vec<String> {
    let gaps = "warning: this is partial, as the plane has lost some of this window. A shorter --window may be whole";
    partial(unheard_proxies).into_iter().chain(has_gaps.then(|| gaps.to_owned())).collect()
}

/// Says that some proxies are not heard, if that is so.
pub fn partial(unheard_proxies: u32) -> Option<String> {
    let proxies = if unheard_proxies == 1 { "proxy" } else { "proxies" };
    (unheard_proxies > 0).then(|| format!("warning: this is partial, as the plane has not heard all reports of {unheard_proxies} {proxies}. `borough check` names any that are away"))
}

/// The day, in UTC.
pub fn date(time: SystemTime) -> String {
    k8s_openapi::jiff::Timestamp::try_from(time).unwrap_or_default().strftime("%F").to_string()
}

/// The first `names` columns are aligned to the left, and the numbers after them to the right.
fn table(
    header: &[&str],
    names: usize,
    rows: impl Iterator<Item = impl IntoIterator<Item = String>>,
) -> String {
    let mut table = Table::new();
    table.load_preset(NOTHING).set_header(header).add_rows(
        rows.map(|row| row.into_iter().map(|cell| without_controls(&cell)).collect::<Vec<_>>()),
    );
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 3));
        column.set_cell_alignment(if index < names || header[index] == cells::STATUSES {
            CellAlignment::Left
        } else {
            CellAlignment::Right
        });
    }
    table.trim_fmt()
}

fn for_terminal(text: &str) -> String {
    text.lines().map(|line| without_controls(line) + "\n").collect()
}
