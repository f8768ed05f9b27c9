//! What surrounds every page: the head, the navigation and the title.

use borough_config::shell_word;
use borough_config::{PlaneRef, VERSION};
use maud::{DOCTYPE, Markup, html};

use super::{
    icons::{self, icon},
    parts,
};
use crate::{
    page::Page,
    problem::Problem,
    query::{Query, Window},
};

const MIN_REFRESH_SECONDS: usize = 5;
/// With tickets, each call to the plane is also a request to the API server.
const CALLS_PER_SECOND: usize = 2;

pub struct Content {
    pub title: String,
    pub subtitle: Markup,
    pub body: Markup,
    /// Seconds until the page is fetched again.
    pub refresh: Option<usize>,
}

pub struct Frame<'a> {
    pub page: Page,
    /// `None` if there is only the fleet.
    pub plane: Option<&'a PlaneRef>,
    /// The plane's context, if it was opened from the fleet's page.
    pub context: Option<&'a str>,
    pub has_fleet: bool,
    pub query: &'a Query,
}

/// How long a page waits, when it took this many calls to make.
pub fn refresh_after(calls: usize) -> Option<usize> {
    Some(calls.div_ceil(CALLS_PER_SECOND).max(MIN_REFRESH_SECONDS))
}

impl From<Problem> for Content {
    fn from(problem: Problem) -> Self {
        Self {
            title: String::new(),
            subtitle: html! {},
            body: parts::problem(&problem),
            refresh: Some(2 * MIN_REFRESH_SECONDS),
        }
    }
}

impl Frame<'_> {
    pub fn around(&self, content: Content) -> Markup {
        let Content { title, subtitle, body, refresh } = content;
        let title = if title.is_empty() { self.page.title() } else { &title };
        let body = html! {
            a.skip href="#main" { "Skip to the content" }
            (self.sidebar())
            main #main tabindex="-1" data-refresh=[refresh] {
                header.top {
                    div { h1 { (title) } p.subtitle { (subtitle) } }
                    div.controls {
                        @if self.page == Page::Workload {
                            a.button href=(self.query.window.link(Page::Tap.name(), self.query.target.as_ref())) {
                                (icon(icons::TAP)) "Tap"
                            }
                        }
                        @if self.page.has_window() { (self.windows()) }
                        @if refresh.is_some() {
                            button #live .button type="button" aria-pressed="true" data-own
                                title="Keep this page up to date" { span.dot {} "Live" }
                        }
                    }
                }
                div #offline .banner.bad role="alert" hidden data-own {
                    (icon(icons::WARNING))
                    p {
                        strong { "Disconnected. " }
                        "These figures are old, and the page keeps trying. If the dashboard was stopped, "
                        "start it and open its new link. Behind a login, reload to sign in again."
                    }
                }
                div.content { (body) }
                @if let Some(context) = self.context { (elsewhere(context)) }
            }
        };
        document(title, body)
    }

    fn sidebar(&self) -> Markup {
        let here = if self.page == Page::Workload { Page::Overview } else { self.page };
        let links = [
            (Page::Overview, icons::OVERVIEW),
            (Page::Graph, icons::GRAPH),
            (Page::Tap, icons::TAP),
            (Page::Trust, icons::TRUST),
        ];
        // A listed plane's pages lie in a folder below the fleet's.
        let up = if self.context.is_some() { "../" } else { "" };
        let link = |page: Page, picture: &str, up: &str| {
            html! {
                a href=(self.query.window.link(&format!("{up}{}", page.name()), None))
                    aria-current=[(page == here).then_some("page")] { (icon(picture)) (page.title()) }
            }
        };
        html! {
            aside.sidebar {
                (brand())
                @if let Some(plane) = self.plane {
                    div.plane {
                        span { "Plane" } strong { (plane) }
                        @if let Some(context) = self.context { small.context { (context) } }
                    }
                }
                nav aria-label="Pages" {
                    @if self.plane.is_some() { @for (page, picture) in links { (link(page, picture, "")) } }
                    @if self.has_fleet { (link(Page::Fleet, icons::FLEET, up)) }
                }
                footer {
                    button #theme type="button" aria-pressed="false" { (icon(icons::THEME)) span { "Dark theme" } }
                    span.release { (VERSION) }
                }
            }
        }
    }

    fn windows(&self) -> Markup {
        html! {
            nav.segments aria-label="Window" {
                @for window in Window::ALL {
                    a href=(window.link(self.page.name(), self.query.target.as_ref()))
                        title={ "The last " (window.words) }
                        aria-current=[(window == self.query.window).then_some("true")] { (window.name) }
                }
            }
        }
    }
}

/// For someone who may be a stranger: it says nothing of the plane.
pub fn bare(problem: &Problem) -> Markup {
    document(problem.title, html! { main #main .bare { (brand()) (parts::problem(problem)) } })
}

/// A command that is pasted as it stands goes to the current context, which may be another cluster.
fn elsewhere(context: &str) -> Markup {
    html! { div.banner.elsewhere {
        (icon(icons::INFO))
        p { "Run this page's commands, kubectl too, with " code { "--context " (shell_word(context)) } "." }
    } }
}

fn brand() -> Markup {
    html! { a.brand href="./" { img src="logo.svg" alt="" width="26" height="26"; "Borough" } }
}

fn document(title: &str, body: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · Borough" }
                link rel="icon" href="logo.svg";
                link rel="stylesheet" href="style.css";
                script src="theme.js" {}
                script src="live.js" defer {}
            }
            body { (body) }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_of_many_calls_is_fetched_less_often() {
        assert_eq!([1, 10, 101].map(refresh_after), [Some(5), Some(5), Some(51)]);
    }
}
