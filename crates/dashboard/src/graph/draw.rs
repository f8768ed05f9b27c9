//! The graph as SVG. Each kind of call has a line, an icon and a colour of its own.

use std::collections::{BTreeSet, HashMap};

use borough_api::v1::{Resource, StatRow};
use maud::{Markup, html};

use super::{
    Call, End, Security,
    layout::{Place, layout},
};
use crate::{
    pages::Page,
    query::{Target, Window},
    view::{icons::icon, parts::Tone, units},
};

const NODE: (f64, f64) = (188.0, 72.0);
/// From one node to the next.
const PITCH: (f64, f64) = (NODE.0 + 160.0, NODE.1 + 32.0);
const MARGIN: f64 = 36.0;
const ARROW: f64 = 9.0;
/// Between calls that join the same two nodes.
const SPREAD: f64 = 24.0;
const KINDS: [Security; 3] = [Security::Mtls, Security::Federated, Security::Plaintext];

type Point = (f64, f64);

pub fn draw(calls: &[&Call], rows: &HashMap<&Resource, &StatRow>, window: Window) -> Markup {
    let ends: BTreeSet<_> = calls.iter().flat_map(|call| [&call.client, &call.server]).collect();
    let ends = Vec::from_iter(ends);
    let number = |end: &End| ends.partition_point(|other| *other < end);
    let edges: Vec<_> = calls.iter().map(|it| (number(&it.client), number(&it.server))).collect();
    let layout = layout(ends.len(), &edges);

    let lines =
        edges.iter().zip(&layout.routes).enumerate().map(|(index, (&(from, to), route))| {
            let is_twin = |other: &&(usize, usize)| [(from, to), (to, from)].contains(other);
            let [before, all] =
                [&edges[..index], &edges].map(|it| it.iter().filter(is_twin).count());
            let shift = SPREAD * (before as f64 - (all - 1) as f64 / 2.0);
            let is_backward = layout.nodes[from].0 > layout.nodes[to].0;
            if from == to {
                Line::round(route[0], shift)
            } else {
                Line::along(route, shift, is_backward)
            }
        });
    let lines: Vec<_> = lines.collect();
    let loops = if edges.iter().any(|(from, to)| from == to) { PITCH.0 - NODE.0 } else { 0.0 };
    let (right, bottom) = corner((layout.columns.saturating_sub(1), layout.rows as f64 - 1.0));
    let (width, height) = (right + NODE.0 + loops + MARGIN, bottom + NODE.1 + MARGIN);
    html! {
        svg.graph.wide[layout.columns > 4] width=(width) height=(height)
            viewBox={ "0 0 " (width) " " (height) } role="group" aria-label="Calls between workloads" {
            @for (call, line) in calls.iter().zip(&lines) {
                g.edge.(call.security.class()) { (stroke(call.security, &line.path)) path.arrow d=(line.arrow) {} }
            }
            @for (call, line) in calls.iter().zip(&lines) { (label(call, line.label)) }
            @for (end, place) in ends.iter().zip(&layout.nodes) {
                (node(end, end.0.as_ref().and_then(|it| rows.get(it).copied()), corner(*place), window))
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

fn corner((column, row): Place) -> Point {
    (MARGIN + PITCH.0 * column as f64, MARGIN + PITCH.1 * row)
}

struct Line {
    path: String,
    arrow: String,
    label: Point,
}

impl Line {
    fn along(route: &[Place], shift: f64, is_backward: bool) -> Self {
        let sides = route.iter().map(|place| corner(*place)).flat_map(|(x, y)| {
            let y = y + NODE.1 / 2.0 + shift;
            [(x, y), (x + NODE.0, y)]
        });
        let mut points: Vec<_> = sides.skip(1).take(2 * route.len() - 2).collect();
        let last = points.len() - 1;
        // A crossed column has room for the label. Else the middle of the one gap has.
        let (a, b) = if last > 1 { (points[1], points[2]) } else { (points[0], points[1]) };
        let (tip, heading) = if is_backward { (0, -1.0) } else { (last, 1.0) };
        let arrow = arrow(points[tip], heading);
        points[tip].0 -= heading * ARROW;
        let curves = points.windows(2).map(|hop| {
            let ((x0, y0), (x1, y1)) = (hop[0], hop[1]);
            let middle = (x0 + x1) / 2.0;
            format!("C{middle} {y0} {middle} {y1} {x1} {y1}")
        });
        let path = format!("M{} {}{}", points[0].0, points[0].1, curves.collect::<String>());
        Self { path, arrow, label: ((a.0 + b.0) / 2.0, (a.1 + b.1) / 2.0) }
    }

    /// From a node to itself.
    fn round(place: Place, shift: f64) -> Self {
        let (left, top) = corner(place);
        let (x, y) = (left + NODE.0, top + shift);
        let path = format!("M{x} {}c52 -14 52 30 {ARROW} 14", y + 6.0);
        Self { path, arrow: arrow((x, y + 20.0), -1.0), label: (x + 78.0, y + 8.0) }
    }
}

fn arrow((x, y): Point, heading: f64) -> String {
    format!("M{x} {y}l{} -5.5v11z", -heading * (ARROW + 1.0))
}

fn label(call: &Call, (x, y): Point) -> Markup {
    let text = if call.requests > 0 { units::rate(call.rate) } else { "TCP".to_owned() };
    let width = 32.0 + 6.6 * text.len() as f64;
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
        Some(it) if !it.peer.is_empty() => (
            it.name.clone(),
            format!("{} · {}", it.namespace, it.kind),
            format!("of the peer {}", it.peer),
        ),
        Some(it) => {
            let note = match row {
                _ if end.is_identity() => "known by identity".to_owned(),
                Some(row) if row.meshed_pods == 0 && row.pods > 0 => "no proxy".to_owned(),
                Some(row) => units::count(row.pods as usize, "pod"),
                None => "no pods".to_owned(),
            };
            (it.name.clone(), format!("{} · {}", it.namespace, it.kind), note)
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
    end.0.as_ref().map_or_else(|| "deleted pods".to_owned(), units::full_name)
}

/// SVG does not cut text that is too long for its box.
fn shorten(text: &str, most: usize) -> String {
    if text.chars().count() <= most {
        return text.to_owned();
    }
    text.chars().take(most - 1).chain(['…']).collect()
}
