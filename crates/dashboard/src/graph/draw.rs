//! The graph as SVG. Each kind of call has a line, an icon and a colour of its own.

use crate::view::names::full_name;
use borough_api::{hosts::host_and_port, units};
use std::collections::{BTreeSet, HashMap};

use borough_api::v1::{Resource, StatRow};
use maud::{Markup, html};

use super::{
    End, Flow, Security,
    geometry::{Drawing, NODE, Point},
    layout::layout,
};
use crate::{
    page::Page,
    query::{Target, Window},
    view::{icons::icon, parts::Tone},
};

const KINDS: [Security; 4] =
    [Security::Mtls, Security::Federated, Security::Plaintext, Security::Egress];

pub fn draw(calls: &[&Flow], rows: &HashMap<&Resource, &StatRow>, window: Window) -> Markup {
    let ends: BTreeSet<_> = calls.iter().flat_map(|call| [&call.client, &call.server]).collect();
    let ends = Vec::from_iter(ends);
    let number = |end: &End| ends.partition_point(|other| *other < end);
    let edges: Vec<_> =
        calls.iter().map(|call| (number(&call.client), number(&call.server))).collect();
    let layout = layout(ends.len(), &edges);
    let Drawing { size: (width, height), corners, lines } = Drawing::new(&layout, &edges);
    html! {
        svg.graph.wide[layout.columns > 4] width=(width) height=(height)
            viewBox={ "0 0 " (width) " " (height) } role="group" aria-label="Calls between workloads" {
            @for (call, line) in calls.iter().zip(&lines) {
                g.edge.(call.security.class()) { (stroke(call.security, &line.path)) path.arrow d=(line.arrow) {} }
            }
            @for (call, line) in calls.iter().zip(&lines) { (label(call, line.label)) }
            @for (end, corner) in ends.iter().zip(corners) {
                (node(end, end.0.as_ref().and_then(|resource| rows.get(resource).copied()), corner, window))
            }
        }
    }
}

pub fn legend() -> Markup {
    html! {
        ul.kinds aria-label="Kinds of call" {
            @for kind in KINDS {
                li.(kind.class()) {
                    svg.edge width="30" height="10" aria-hidden="true" { (stroke(kind, "M0 5h30")) }
                    (icon(kind.icon())) span { (kind.word()) }
                }
            }
        }
    }
}

/// A federated call has a double line.
fn stroke(security: Security, path: &str) -> Markup {
    html! { path.stroke d=(path) {} @if security == Security::Federated { path.core d=(path) {} } }
}

fn label(call: &Flow, (x, y): Point) -> Markup {
    let text = match &call.caption {
        Some(caption) => caption.clone(),
        None if call.requests > 0 => units::rate(call.rate),
        None => "TCP".to_owned(),
    };
    let width = 30.0 + 6.2 * text.len() as f64;
    let [client, server] = [&call.client, &call.server].map(name);
    html! {
        g.label.(call.security.class()) transform=(format!("translate({:.0} {:.0})", x - width / 2.0, y - 11.0)) {
            title { (client) " calls " (server) ": " (call.security.word()) }
            rect width=(format!("{width:.0}")) height="22" rx="11" {}
            path d=(call.security.icon()) transform="translate(8 4.5) scale(.54)" {}
            text x="24" y="15" { (text) }
        }
    }
}

fn node(end: &End, row: Option<&StatRow>, (x, y): Point, window: Window) -> Markup {
    let (title, place, note) = match &end.0 {
        None => ("deleted pods".to_owned(), String::new(), "no longer running".to_owned()),
        Some(resource) if resource.kind == "Outside" => {
            ("outside".to_owned(), String::new(), "no member's pod".to_owned())
        }
        Some(resource) if resource.is_host() => {
            let (host, port) = match host_and_port(&resource.name) {
                Some((host, port)) => (keep_end(&host.to_string(), 19), format!("port {port}")),
                None => ("other hosts".to_owned(), String::new()),
            };
            (host, port, "outside the mesh".to_owned())
        }
        Some(resource) if !resource.peer.is_empty() => (
            resource.name.clone(),
            format!("{} · {}", resource.namespace, resource.kind),
            format!("of the peer {}", resource.peer),
        ),
        Some(resource) => {
            let note = match row {
                _ if resource.kind == "Service" => "called by address".to_owned(),
                _ if end.is_identity() => "known by identity".to_owned(),
                Some(row) if row.meshed_pods == 0 && row.pods > 0 => "no proxy".to_owned(),
                Some(row) => units::count(row.pods as usize, "pod"),
                None => "no pods".to_owned(),
            };
            (resource.name.clone(), format!("{} · {}", resource.namespace, resource.kind), note)
        }
    };
    let success = row.and_then(|row| units::success(row.requests, row.failures));
    let shape = html! {
        title { (name(end)) }
        rect width=(NODE.0) height=(NODE.1) rx="10" {}
        text.title x="14" y="24" { (shorten(&title, 19)) }
        text x="14" y="41" { (shorten(&place, 26)) }
        text x="14" y="59" { (shorten(&note, 26)) }
        @if let Some(percent) = success {
            text.rate.(Tone::of_success(percent).class()) x=(NODE.0 - 14.0) y="59" { (units::percent(percent)) " ok" }
        }
    };
    let target = end.0.as_ref().and_then(Target::of).filter(|_| row.is_some());
    html! {
        g.node.outside[target.is_none()] transform={ "translate(" (x) " " (y) ")" } {
            @match &target {
                Some(target) => a href=(window.link(Page::Workload.name(), Some(target))) { (shape) },
                None => (shape),
            }
        }
    }
}

fn name(end: &End) -> String {
    end.0.as_ref().map_or_else(|| "deleted pods".to_owned(), full_name)
}

/// The end of a host's name says whose it is. Anyone can choose the start.
fn keep_end(text: &str, most: usize) -> String {
    match text.chars().count().checked_sub(most) {
        None | Some(0) => text.to_owned(),
        Some(excess) => ['…'].into_iter().chain(text.chars().skip(excess + 1)).collect(),
    }
}

/// SVG does not cut text that is too long for its box.
fn shorten(text: &str, most: usize) -> String {
    if text.chars().count() <= most {
        return text.to_owned();
    }
    text.chars().take(most - 1).chain(['…']).collect()
}
