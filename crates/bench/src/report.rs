//! A run as Markdown and as JSON.

use std::{collections::BTreeMap, fs, process::Command};

use anyhow::Result;
use comfy_table::{Table, presets::ASCII_MARKDOWN};
use serde_json::json;

use crate::{
    bench::Bench,
    figures::Figure,
    process,
    results::{Results, Samples, rounded},
    targets::Verdict,
};

/// The machine, the versions and the method.
pub type Setting = BTreeMap<&'static str, String>;

pub async fn setting(bench: &Bench) -> Result<Setting> {
    let cpus = fs::read_to_string("/proc/cpuinfo")?;
    let models: Vec<_> = cpus.lines().filter_map(|line| line.strip_prefix("model name")).collect();
    let model = models.first().map_or("", |model| model.trim_start_matches([':', ' ', '\t']));
    let mut packages = Command::new("sh");
    let list = r#"for name in haproxy nginx golang-cfssl wrk nghttp2-client iperf3; do
        dpkg-deb --show --showformat '${Package} ${Version}, ' "$0/$name"_*.deb; done"#;
    packages.args(["-c", list]).arg(bench.options.peers.join("debs"));
    Ok(Setting::from([
        ("cpu", format!("{} × {model}", std::thread::available_parallelism()?)),
        ("kernel", fs::read_to_string("/proc/sys/kernel/osrelease")?.trim().into()),
        ("borough", borough_config::VERSION.into()),
        ("peers", process::output(packages).await?.trim_end_matches([',', ' ']).into()),
        ("rounds", format!("{} of {} s", bench.options.rounds, bench.options.seconds)),
    ]))
}

pub fn json(setting: &Setting, results: &Results, verdicts: &[Verdict]) -> String {
    format!("{:#}\n", json!({"setting": setting, "figures": results, "targets": verdicts}))
}

pub fn tables(setting: &Setting, results: &Results, verdicts: &[Verdict]) -> String {
    let setting = setting.iter().map(|(name, value)| format!("- {name}: {value}"));
    let mut parts = vec![Vec::from_iter(setting).join("\n")];
    let figures = Vec::from_iter(results.0.keys().copied());
    parts.extend(
        figures.chunk_by(|a, b| a.table() == b.table()).map(|table| medians(results, table)),
    );
    let header = vec!["Figure", "Of", "Target", "Measured", "95% interval", ""];
    parts.push(table(header, verdicts.iter().map(verdict_row)));
    parts.join("\n\n") + "\n"
}

fn verdict_row(verdict: &Verdict) -> Vec<String> {
    let interval = verdict.interval.map(|bounds| bounds.map(rounded).join(" to "));
    vec![
        verdict.figure.title().into(),
        verdict.subject.into(),
        verdict.target.clone(),
        rounded(verdict.measured),
        interval.unwrap_or_default(),
        if verdict.is_met { "met" } else { "MISSED" }.into(),
    ]
}

fn medians(results: &Results, figures: &[Figure]) -> String {
    let mut header = vec![figures[0].table()];
    for samples in figures.iter().flat_map(|figure| &results.0[figure]) {
        if !header.contains(&samples.subject) {
            header.push(samples.subject);
        }
    }
    let cell = |samples: &Samples| match samples.values.len() {
        1 => rounded(samples.median),
        _ => format!("{} ±{:.0}%", rounded(samples.median), samples.spread()),
    };
    let rows = figures.iter().map(|&figure| {
        let cells = header[1..]
            .iter()
            .map(|subject| results.get(figure, subject).map(cell).unwrap_or_default());
        [figure.title().to_owned()].into_iter().chain(cells).collect()
    });
    table(header.clone(), rows)
}

fn table(header: Vec<&str>, rows: impl Iterator<Item = Vec<String>>) -> String {
    Table::new().load_preset(ASCII_MARKDOWN).set_header(header).add_rows(rows).to_string()
}
