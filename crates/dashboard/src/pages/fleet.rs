//! The listed planes, in all their clusters.

use borough_api::units::{self, NOTHING};
use std::{collections::HashMap, time::SystemTime};

use borough_api::fleet::{Entry, Finding, Report, SAMPLE_LIST, Snapshot, Status, Summary};
use maud::{Markup, html};

use super::Page;
use crate::{
    problem::{Problem, capitalised},
    query::Window,
    rounds::{Progress, Rounds, folder_of},
    view::{
        icons::{self, icon},
        parts::{self, Tone},
        shell::{Content, refresh_after},
    },
};

const NAMES: [&str; 7] = ["Plane", "Status", "Release", "Members", "Proxies", "Root", "Issuer"];
const FIGURES: [&str; 3] = ["Requests", "Success", "Worst P99"];
const FINDINGS_SHOWN: usize = 8;
const MIN_REFRESH_SECONDS: usize = 15;
/// While a round is under way, or there is no list. Neither asks a cluster anything.
const QUICK_REFRESH_SECONDS: usize = 2;
/// The requests to the API server that reach a plane and list its members.
const CALLS_TO_REACH: usize = 5;

pub async fn render(rounds: &Rounds, window: Window) -> Result<Content, Problem> {
    let Progress { rows, ended } = rounds.progress(window).await?;
    let place = rounds.source().location();
    let reports = Vec::from_iter(rows.iter().filter_map(|(_, report)| report.as_ref()));
    let summary = Summary::of(reports.iter().copied());
    let now = SystemTime::now();
    let troubled = Vec::from_iter(reports.iter().filter(|report| !report.findings.is_empty()));
    let lines =
        html! { @for (entry, report) in &rows { (row(entry, report.as_ref(), window, now)) } };
    let body = html! {
        @if rows.is_empty() { (no_planes(&place)) } @else {
            (totals(&summary, rows.len() - summary.repeats.len(), now))
            (parts::card("Planes", html! { span.place { (place) } }, html! {
                div.fleet { (parts::table("Planes", &NAMES, &FIGURES, lines)) }
            }))
            @if !troubled.is_empty() {
                (parts::card("Needs attention", html! {}, html! { @for report in troubled { (trouble(report)) } }))
            }
            (parts::unseen(summary.left_out))
        }
    };
    let refresh = if ended.is_none() || rows.is_empty() {
        Some(QUICK_REFRESH_SECONDS)
    } else {
        refresh_after(busiest_cluster(&reports)).max(Some(MIN_REFRESH_SECONDS))
    };
    Ok(Content {
        title: Page::Fleet.title().into(),
        subtitle: html! { "Your planes in every cluster, and what they received in the last " (window.words) },
        body,
        refresh,
    })
}

/// The most calls that a round makes in one context.
fn busiest_cluster(reports: &[&Report]) -> usize {
    let mut calls = HashMap::<_, usize>::new();
    for Report { entry, snapshot, .. } in reports {
        let members = snapshot.as_ref().map_or(0, |snapshot| {
            snapshot.namespaces.len() + snapshot.left_out + snapshot.unanswered
        });
        *calls.entry(&entry.context).or_default() += CALLS_TO_REACH + members;
    }
    calls.into_values().max().unwrap_or_default()
}

fn no_planes(place: &str) -> Markup {
    html! { section.card { div.empty {
        span.halo { (icon(icons::FLEET)) }
        h3 { "No planes are listed yet" }
        p { "Name contexts of your kubeconfig and their planes in " code { (place) } ". This page follows the file." }
        pre.command { (SAMPLE_LIST) }
    } } }
}

fn totals(summary: &Summary, planes: usize, now: SystemTime) -> Markup {
    let healthy = summary.count(Status::Healthy);
    let total = &summary.total;
    let others = summary.statuses.iter().filter(|(status, _)| **status != Status::Healthy);
    let mut others =
        Vec::from_iter(others.map(|(status, count)| format!("{count} {}", status.as_str())));
    let waiting = planes - summary.statuses.values().sum::<usize>();
    others.extend((waiting > 0).then(|| format!("{waiting} to come")));
    let others =
        if others.is_empty() { "none needs attention".to_owned() } else { others.join(", ") };

    let releases = match Vec::from_iter(summary.versions.keys())[..] {
        [] => NOTHING.to_owned(),
        [only] => (*only).to_owned(),
        ref several => format!("{} in use", several.len()),
    };
    let (expiry, whose) = summary.first_expiry.unzip();
    let whose =
        whose.map(|entry| format!("{} in {}", entry.plane, entry.context)).unwrap_or_default();
    let is_heard = !summary.versions.is_empty();
    html! {
        dl.tiles.fleet {
            (parts::tile("Healthy planes", format!("{healthy} of {planes}"), others))
            (parts::tile("Release", releases, html! { @if is_heard { (total.outdated) " of " (total.proxies) " proxies outdated" } }))
            (parts::tile("First expiry", parts::time_left(expiry, now), whose))
            (parts::tile("Requests", if is_heard { units::rate(total.requests_per_second) } else { NOTHING.into() }, html! {
                @if is_heard { (total.failures) " of " (total.requests) " failed" @if total.is_partial || waiting > 0 { "; partial" } }
            }))
        }
    }
}

fn row(entry: &Entry, report: Option<&Report>, window: Window, now: SystemTime) -> Markup {
    let snapshot = report.and_then(|report| report.snapshot.as_ref());
    let folder = folder_of(entry);
    html! { tr {
        td {
            @if snapshot.is_some() {
                a.name href=(window.link(&format!("{folder}/"), None))
                    aria-label={ (entry.plane) " in " (entry.context) } { (entry.plane) }
            } @else {
                span.name { (entry.plane) }
            }
            span.context title=(entry.context) { (entry.context) }
        }
        td { @match report {
            None => { span.quiet { "Asking…" } }
            Some(report) if report.findings.is_empty() => { (status(report.status)) }
            Some(report) => { a.why href={ "#" (folder) } { (status(report.status)) } }
        } }
        @if let Some(snapshot) = snapshot { (cells(snapshot, now)) } @else {
            td.cause colspan=(NAMES.len() + FIGURES.len() - 2) {
                @if let Some(finding) = report.and_then(|report| report.findings.first()) { (capitalised(&finding.detail)) }
            }
        }
    } }
}

fn cells(snapshot: &Snapshot, now: SystemTime) -> Markup {
    let total = &snapshot.total;
    let read = snapshot.namespaces.len();
    let proxies = format!("{} of {}", total.connected, total.proxies);
    html! {
        td { (snapshot.version) @if total.outdated > 0 { span.context { (total.outdated) " outdated" } } }
        td { (read) " of " (read + snapshot.left_out + snapshot.unanswered) }
        td { @if total.connected < total.proxies { (Tone::Warn.mark(proxies)) } @else { (proxies) } }
        td { (parts::time_left(snapshot.root_expiry, now)) @if snapshot.is_rotating { span.context { "rotating" } } }
        td { (parts::time_left(snapshot.issuer_expiry, now)) }
        td.figure {
            (if total.requests > 0 { units::rate(total.requests_per_second) } else { NOTHING.into() })
            @if total.is_partial { span.context { "partial" } }
        }
        td.figure { (parts::success(total.requests, total.failures)) }
        td.figure { (units::latency(total.worst_p99)) }
    }
}

fn status(status: Status) -> Markup {
    let tone = match status {
        Status::Healthy => Tone::Good,
        Status::Warning | Status::Refused | Status::Missing => Tone::Warn,
        Status::Failing | Status::Unreachable => Tone::Bad,
    };
    tone.mark(capitalised(status.as_str()))
}

/// A detail may be a plane's own words, so it is never set as a command.
fn trouble(report: &Report) -> Markup {
    let Report { entry, findings, .. } = report;
    let shown = &findings[..findings.len().min(FINDINGS_SHOWN)];
    html! { div.trouble id=(folder_of(entry)) tabindex="-1" {
        div { h3 { (entry.plane) } span.context { (entry.context) } (status(report.status)) }
        div {
            @for alike in shown.chunk_by(|one, other| one.command == other.command) {
                @for Finding { namespace, detail, .. } in alike {
                    p.detail { @if let Some(namespace) = namespace { span.badge { (namespace) } " " } (capitalised(detail)) }
                }
                (parts::prose(&format!("{}:", alike[0].remedy)))
                pre.command { (alike[0].command) }
            }
            @if findings.len() > shown.len() {
                p { (findings.len() - shown.len()) " more, which " code { "borough fleet -o json" } " lists." }
            }
        }
    } }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_context_and_a_planes_words_stay_text() {
        let entry = Entry::new("<b>\"eu", "shop/main".parse().unwrap());
        let finding = Finding {
            is_failure: true,
            namespace: None,
            detail: "<img src=x>: borough uninstall".into(),
            remedy: "Run".into(),
            command: "borough check".into(),
        };
        let report =
            Report { entry, status: Status::Unreachable, findings: vec![finding], snapshot: None };
        let row = row(&report.entry, Some(&report), Window::default(), SystemTime::now());
        let page = html! { (row) (trouble(&report)) }.into_string();
        assert!(page.contains("&lt;b&gt;&quot;eu") && page.contains("&lt;img"), "{page}");
        assert!(!page.contains("<b>") && !page.contains("<img"), "{page}");
        assert_eq!(page.matches("<pre").count(), 1);
    }
}
