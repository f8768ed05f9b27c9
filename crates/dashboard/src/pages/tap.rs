//! The tap's form, and the empty table that `tap.js` fills.

use borough_api::{Client, Survey, v1::StatResponse};
use maud::{Markup, html};

use super::{Page, survey};
use crate::{
    problem::Problem,
    query::{LIMITS, Query, Target},
    view::{
        icons::{self, icon},
        parts,
        shell::Content,
    },
};

const METHODS: [&str; 7] = ["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS"];

pub async fn render(client: &Client, query: &Query) -> Result<Content, Problem> {
    let request = &query.window.stat(None);
    let survey = survey(client, |client| async move { client.stat(request.clone()).await }).await?;
    let body = html! {
        (form(query, &survey))
        @if query.target.is_some() { (stream()) } @else {
            section.card { (parts::empty(icons::TAP, "Choose what to tap",
                "Pick a namespace or a workload, and start. Headers, query strings and bodies never leave the pod")) }
        }
        (parts::left_out(&survey))
    };
    Ok(Content {
        title: Page::Tap.title().into(),
        subtitle: html! { "Requests as they end, newest first" },
        body,
        refresh: None,
    })
}

fn form(query: &Query, survey: &Survey<StatResponse>) -> Markup {
    let filter = &query.filter;
    let groups = survey.answers.iter().map(|(namespace, stat)| {
        let meshed = stat.rows.iter().filter(|row| row.meshed_pods > 0);
        let workloads = meshed.filter_map(|row| Target::of(row.resource.as_ref()?));
        (namespace, Vec::from_iter([Target::whole(namespace)].into_iter().chain(workloads)))
    });
    let groups: Vec<_> = groups.collect();
    // The form must show what is tapped, even if that is not on offer.
    let unlisted =
        query.target.iter().filter(|target| !groups.iter().any(|(_, all)| all.contains(target)));
    let other_method = Some(filter.method.as_str())
        .filter(|method| !method.is_empty() && !METHODS.contains(method));
    let option = |target: &Target| {
        html! {
            option value=(target) selected[query.target.as_ref() == Some(target)] {
                @match &target.resource {
                    Some(resource) => { (target.namespace) "/" (resource.name) " (" (resource.kind) ")" },
                    None => { "All of " (target.namespace) },
                }
            }
        }
    };
    html! {
        form.card.filters action=(Page::Tap.name()) aria-label="What to tap" {
            label.grow { "Target" select name="target" {
                @for target in unlisted { (option(target)) }
                @for (namespace, targets) in &groups {
                    optgroup label=(namespace) { @for target in targets { (option(target)) } }
                }
            } }
            label { "Method" select name="method" {
                option value="" { "Any" }
                @for method in METHODS.into_iter().chain(other_method) {
                    option selected[filter.method == method] { (method) }
                }
            } }
            label.grow { "Path starts with"
                input name="path" value=(filter.path_prefix) placeholder="/" pattern=r"/[^?]*" maxlength="512"
                    title="Starts with /, and has no query string" autocomplete="off" spellcheck="false";
            }
            label { "Status" select name="status" {
                option value="" { "Any" }
                @for class in 1..=5 {
                    option selected[filter.status.is_some_and(|range| range.min == 100 * class)] { (class) "xx" }
                }
            } }
            label { "At most" select name="limit" {
                @for limit in LIMITS {
                    option value=(limit) selected[query.limit == Some(limit)] { (limit) "/s" }
                }
            } }
            label.check { input type="checkbox" name="failures" checked[filter.only_failures]; "Failures only" }
            button.button.primary { (if query.target.is_some() { "Apply" } else { "Start" }) }
        }
    }
}

fn stream() -> Markup {
    let names = ["Time", "Way", "Caller", "Server", "Security", "Method", "Path"];
    html! {
        div #ended .banner.bad role="alert" hidden {
            (icon(icons::WARNING))
            div { strong {} p {} pre.command {} }
            button #again .button type="button" { "Start again" }
        }
        section #tap .card data-state="connecting" data-source=(crate::tap::STREAM) {
            header {
                div.state { span.dot {} span #state role="status" { "Connecting" } }
                div.aside {
                    span { strong #seen { "0" } " seen" }
                    span title="Left out for the limit on requests a second, or for a slow connection. Narrow the tap to see them." {
                        strong #dropped { "0" } " dropped"
                    }
                    button #pause .button type="button" { "Pause" }
                    button #clear .button type="button" { "Clear" }
                }
            }
            (parts::table("Requests", &names, &["Status", "Latency"], html! {}))
            p #waiting .none { "No request has matched yet. Send some traffic, or loosen the filters." }
            noscript { p.none { "Tap needs JavaScript. In a terminal, run " code { "borough tap" } "." } }
        }
        script src="tap.js" defer {}
    }
}
