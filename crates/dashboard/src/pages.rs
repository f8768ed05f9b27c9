//! The pages. Each asks the plane with the visitor's client, and renders what it is told.

pub mod fleet;
mod graph;
mod overview;
mod tap;
mod trust;
mod workload;

use borough_api::{Client, ClientError, Survey};
use borough_config::Right;

use crate::{problem::Problem, query::Query, view::shell::Content};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Page {
    Overview,
    Graph,
    Workload,
    Tap,
    Trust,
    Fleet,
}

impl Page {
    pub fn named(name: &str) -> Option<Self> {
        let all =
            [Self::Overview, Self::Graph, Self::Workload, Self::Tap, Self::Trust, Self::Fleet];
        all.into_iter().find(|page| page.name() == name)
    }

    /// Its address.
    pub fn name(self) -> &'static str {
        match self {
            Self::Overview => "",
            Self::Graph => "graph",
            Self::Workload => "workload",
            Self::Tap => "tap",
            Self::Trust => "trust",
            Self::Fleet => "fleet",
        }
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Overview => "Overview",
            Self::Graph => "Call graph",
            Self::Workload => "Workload",
            Self::Tap => "Tap",
            Self::Trust => "Trust",
            Self::Fleet => "Fleet",
        }
    }

    pub fn has_window(self) -> bool {
        matches!(self, Self::Overview | Self::Graph | Self::Workload | Self::Fleet)
    }

    pub async fn render(self, client: &Client, query: &Query) -> Result<Content, Problem> {
        match self {
            Self::Overview => overview::render(client, query).await,
            Self::Graph => graph::render(client, query).await,
            Self::Workload => workload::render(client, query).await,
            Self::Tap => tap::render(client, query).await,
            Self::Trust => trust::render(client).await,
            // It is of no one plane, and takes more than a client.
            Self::Fleet => Err(Problem::no_fleet()),
        }
    }
}

/// A survey with at least one answer.
async fn survey<T, F>(client: &Client, ask: impl Fn(Client) -> F) -> Result<Survey<T>, Problem>
where
    F: Future<Output = Result<T, ClientError>>,
{
    let mut survey = client.survey(ask).await?;
    if !survey.answers.is_empty() {
        return Ok(survey);
    }
    Err(match survey.failed.pop() {
        Some((_, error)) => error.into(),
        None => Problem {
            title: "You may see no namespace of this plane",
            ..Problem::refused(format!(
                "A namespace's admin can let you see it with: borough grant {} -n NAMESPACE --plane {} --user NAME | kubectl apply -f -",
                Right::Stat,
                client.plane(),
            ))
        },
    })
}

/// The calls that a survey made, when it takes `each` to answer for a namespace.
fn cost<T>(survey: &Survey<T>, each: usize) -> usize {
    1 + each * (survey.answers.len() + survey.failed.len()) + survey.refused.len()
}
