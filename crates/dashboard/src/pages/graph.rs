//! Who calls whom, as a drawing and as a table.

use borough_api::units;
use std::collections::HashMap;

use borough_api::Client;
use borough_config::Right;
use maud::html;

use super::{Page, cost, survey};
use crate::{
    graph::{
        self, Flow, hosts,
        table::{self, CALLER, SERVER},
    },
    problem::Problem,
    query::{Query, Target},
    view::{
        icons::{self, icon},
        parts,
        shell::{Content, refresh_after},
    },
};

/// More than this is no longer a picture.
const MAX_DRAWN: usize = 120;

pub async fn render(client: &Client, query: &Query) -> Result<Content, Problem> {
    let window = query.window;
    let only = query.target.as_ref().map(|target| &target.namespace);
    let survey = survey(client, |client| async move {
        Ok((client.edges(window.edges(None)).await?, client.stat(window.stat(None)).await?))
    })
    .await?;
    if let Some(namespace) = only.filter(|namespace| survey.refused.contains(namespace)) {
        return Err(Problem::refused(client.plane().refusal(Right::Stat, namespace, None)));
    }
    let answers = || survey.answers.iter().map(|(_, answer)| answer);
    let all = graph::calls(&Vec::from_iter(answers().map(|(edges, _)| edges)));
    let is_wanted = |call: &&Flow| {
        only.is_none_or(|namespace| {
            call.client.is_in(namespace.as_str()) || call.server.is_in(namespace.as_str())
        })
    };
    let calls: Vec<_> = all.iter().filter(is_wanted).collect();
    let outside = survey
        .answers
        .iter()
        .filter(|(namespace, _)| only.is_none_or(|only| only == namespace))
        .flat_map(|(_, (edges, _))| &edges.outside);
    let outside = Vec::from_iter(outside);
    let to_hosts = hosts::busiest(&outside);
    let mut drawn = busiest(&calls);
    drawn.extend(&to_hosts);
    let rows = answers().flat_map(|(_, stat)| &stat.rows);
    let rows: HashMap<_, _> = rows.filter_map(|row| Some((row.resource.as_ref()?, row))).collect();

    let namespaces = survey.answers.iter().map(|(namespace, _)| Some(namespace));
    let body = html! {
        (parts::partial(answers().map(|(edges, _)| (edges.unheard_proxies, edges.has_gaps))))
        section.card {
            header {
                nav.segments aria-label="Namespace" {
                    @for namespace in [None].into_iter().chain(namespaces) {
                        a href=(window.link(Page::Graph.name(), namespace.map(Target::whole).as_ref()))
                            aria-current=[(namespace == only).then_some("true")] {
                            (namespace.map_or("All namespaces", |namespace| namespace.as_str()))
                        }
                    }
                }
                (graph::legend())
            }
            @if drawn.is_empty() {
                (parts::empty(icons::GRAPH, "No calls in this window",
                    "Calls show once a meshed pod makes one to a Service by its name. Try a longer window, or look for calls that go round the mesh with: borough check"))
            } @else {
                div.canvas.scroll { (graph::draw(&drawn, &rows, window)) }
            }
        }
        @if calls.len() > MAX_DRAWN {
            div.banner { (icon(icons::INFO)) p {
                "The drawing has the " (MAX_DRAWN) " busiest of these calls. Choose a namespace to see fewer."
            } }
        }
        @if !calls.is_empty() {
            (parts::card("Calls", html! { (units::count(calls.len(), "edge")) },
                table::render(&calls, &[CALLER, SERVER], window)))
        }
        (hosts::card(&outside, window))
        (parts::left_out(&survey))
    };
    Ok(Content {
        title: Page::Graph.title().into(),
        subtitle: html! { "Who called whom in the last " (window.words) },
        body,
        refresh: refresh_after(cost(&survey, 2)),
    })
}

/// In their own order, so that the drawing does not move when rates do.
fn busiest<'a>(calls: &[&'a Flow]) -> Vec<&'a Flow> {
    let mut ranked: Vec<_> = calls.iter().copied().enumerate().collect();
    ranked.sort_by_key(|(_, call)| std::cmp::Reverse((call.requests, call.connections)));
    ranked.truncate(MAX_DRAWN);
    ranked.sort_by_key(|(index, _)| *index);
    ranked.into_iter().map(|(_, call)| call).collect()
}
