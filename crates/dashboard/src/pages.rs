//! The pages. Each asks the plane with the visitor's client, and renders what it is told.

pub mod fleet;
mod graph;
mod overview;
mod tap;
mod trust;
mod workload;

use borough_api::{Client, ClientError, Survey};
use borough_config::Right;

use crate::{page::Page, problem::Problem, query::Query, view::shell::Content};

pub async fn render(page: Page, client: &Client, query: &Query) -> Result<Content, Problem> {
    match page {
        Page::Overview => overview::render(client, query).await,
        Page::Graph => graph::render(client, query).await,
        Page::Workload => workload::render(client, query).await,
        Page::Tap => tap::render(client, query).await,
        Page::Trust => trust::render(client).await,
        // The fleet's page is about no single plane, so one client cannot render it.
        Page::Fleet => Err(Problem::no_fleet()),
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
