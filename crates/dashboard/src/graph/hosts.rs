//! The calls that leave the mesh, for the drawing and as a table.

use std::cmp::Reverse;

use borough_api::{units, v1::Edge};
use maud::{Markup, html};

use super::{Flow, Security, ends};
use crate::{
    query::Window,
    view::{names::full_name, parts},
};

/// They have room of their own, so that a pod with many hosts leaves the mesh in the picture.
const MAX_DRAWN: usize = 30;
const MAX_LISTED: usize = 200;

pub fn busiest(edges: &[&Edge]) -> Vec<Flow> {
    let flow = |edge: &Edge| Flow {
        security: Security::Egress,
        caption: Some(caption(edge)),
        ..Flow::new(edge, ends(edge), 0.0)
    };
    foremost(edges, MAX_DRAWN).into_iter().map(flow).collect()
}

/// Nothing, if there are no such calls.
pub fn card(edges: &[&Edge], window: Window) -> Markup {
    if edges.is_empty() {
        return html! {};
    }
    let listed = foremost(edges, MAX_LISTED);
    let rows = html! {
        @for edge in &listed {
            @let tcp = edge.tcp.unwrap_or_default();
            tr {
                td { @match &edge.client {
                    Some(client) => (parts::resource(client, &full_name(client), window)),
                    None => span.quiet { "deleted pods" },
                } }
                td {
                    @if let Some(host) = &edge.server { span.name { (host.name) } }
                    (parts::refusals(&edge.refusals))
                }
                @for count in [tcp.open, tcp.opened, tcp.failed] { td.figure { (count) } }
                @for bytes in [tcp.request_bytes, tcp.response_bytes] { td.figure { (units::bytes(bytes)) } }
            }
        }
    };
    let figures = ["Open TCP", "New TCP", "Failed", "Sent", "Received"];
    let aside = html! {
        @if listed.len() < edges.len() { (listed.len()) " of " }
        (units::count(edges.len(), "edge"))
    };
    parts::card(
        "Outside the mesh",
        aside,
        parts::table("Hosts", &["Caller", "Host"], &figures, rows),
    )
}

/// Those with refusals, and then the busiest. They keep their order, so that a live page keeps still.
fn foremost<'a>(edges: &[&'a Edge], most: usize) -> Vec<&'a Edge> {
    let mut ranked = Vec::from_iter(edges.iter().copied().enumerate());
    ranked.sort_by_key(|(_, edge)| {
        let tcp = edge.tcp.unwrap_or_default();
        Reverse((!edge.refusals.is_empty(), tcp.bytes(), tcp.failed))
    });
    ranked.truncate(most);
    ranked.sort_by_key(|(index, _)| *index);
    ranked.into_iter().map(|(_, edge)| edge).collect()
}

fn caption(edge: &Edge) -> String {
    if edge.refusals.iter().any(|refusals| refusals.enforced) {
        "refused".to_owned()
    } else if edge.has_only_failed_dials() {
        "failed".to_owned()
    } else {
        units::bytes(edge.tcp.unwrap_or_default().bytes())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use borough_api::{
        hosts::HOST_KIND,
        v1::{Refusals, Resource, TcpFigures},
    };

    use super::*;
    use crate::graph::draw;

    fn call(host: &str, request_bytes: u64) -> Edge {
        Edge {
            server: Some(Resource {
                kind: HOST_KIND.into(),
                name: host.into(),
                ..Default::default()
            }),
            tcp: Some(TcpFigures { opened: 1, request_bytes, ..TcpFigures::default() }),
            ..Edge::default()
        }
    }

    fn drawing(edges: &[&Edge]) -> String {
        draw(&Vec::from_iter(&busiest(edges)), &HashMap::new(), Window::default()).into_string()
    }

    #[test]
    fn a_hostile_host_name_stays_text_in_the_drawing_and_the_table() {
        let edge = call("\"><script>:443", 1);
        for page in [drawing(&[&edge]), card(&[&edge], Window::default()).into_string()] {
            assert!(page.contains("&lt;script&gt;") && !page.contains("<script"), "{page}");
            assert!(!page.contains("href"), "{page}");
        }
    }

    #[test]
    fn a_long_host_name_keeps_the_end_that_says_whose_it_is() {
        let drawing = drawing(&[&call("api.example.com.a.elsewhere.test:443", 1)]);
        assert!(drawing.contains(">…m.a.elsewhere.test<"), "{drawing}");
    }

    #[test]
    fn a_refused_call_is_drawn_however_many_hosts_are_busier() {
        let mut edges = Vec::from_iter((0..100).map(|n| call(&format!("h{n}.test:443"), 9)));
        let refusals = vec![Refusals { reason: "egress-host".into(), enforced: true, count: 1 }];
        edges.push(Edge { refusals, ..call("refused.test:443", 0) });
        let drawn = busiest(&Vec::from_iter(&edges));
        assert_eq!(drawn.len(), MAX_DRAWN);
        assert_eq!(drawn[MAX_DRAWN - 1].caption.as_deref(), Some("refused"));
    }
}
