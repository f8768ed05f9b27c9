//! Asks one plane about every member that the caller may read.

use std::time::SystemTime;

use borough_config::Right;
use tokio::time::{Instant, timeout, timeout_at};

use super::{Entry, Report, SurveyOptions, report::Answer};
use crate::{
    Client, ClientError,
    v1::{Resource, StatRequest},
};

pub(super) async fn plane(entry: &Entry, client: Client, options: SurveyOptions) -> Report {
    let SurveyOptions { window, time_limit } = options;
    let late = || ClientError::Unreachable {
        plane: entry.plane.clone(),
        cause: format!("it did not answer within {time_limit:?}"),
    };
    // Members run out of time first, so that those which did answer are shown.
    let deadline = Instant::now() + time_limit.mul_f64(0.9);
    let survey = client.survey(|client| async move {
        timeout_at(deadline, member(client, window)).await.unwrap_or_else(|_| Err(late()))
    });
    match timeout(time_limit, survey).await.unwrap_or_else(|_| Err(late())) {
        Ok(survey) => Report::of_survey(entry, &survey, SystemTime::now()),
        Err(error) => Report::of_error(entry, &error),
    }
}

async fn member(
    client: Client,
    window: Option<prost_types::Duration>,
) -> Result<Answer, ClientError> {
    // One ticket serves both calls, which halves the requests to the API server.
    let ticket = client.ticket(Right::Stat).await?;
    let client = client.with_token(ticket);
    let target = Some(Resource { kind: "Namespace".into(), ..Default::default() });
    let request = StatRequest { target, window, ..Default::default() };
    Ok((client.health().await?, client.stat(request).await?))
}
