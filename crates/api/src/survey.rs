//! One question, put to every member that the caller may read.

use std::time::Duration;

use borough_config::Namespace;
use futures::{StreamExt, stream};
use tonic::Code;

use crate::{Client, ClientError, v1::member::State};

/// Half of what one connection may have under way.
const AT_ONCE: usize = 4;
/// The plane reviews only so many tokens a second.
const PAUSE_WHEN_BUSY: Duration = Duration::from_secs(1);

/// The answers of a plane's members, each list in order of name.
#[derive(Debug)]
pub struct Survey<T> {
    pub answers: Vec<(Namespace, T)>,
    /// Where the caller lacks the right.
    pub refused: Vec<Namespace>,
    pub failed: Vec<(Namespace, ClientError)>,
}

impl Client {
    /// Calls `ask` with a client for each member. A caller who uses tickets mints the one for
    /// their names in this client's own namespace.
    ///
    /// ```no_run
    /// # async fn example(client: borough_api::Client) -> Result<(), borough_api::ClientError> {
    /// let survey = client.survey(async |member| member.stat(Default::default()).await).await?;
    /// println!("{} members read, and {} left out", survey.answers.len(), survey.refused.len());
    /// # Ok(())
    /// # }
    /// ```
    pub async fn survey<T, F>(&self, ask: impl Fn(Client) -> F) -> Result<Survey<T>, ClientError>
    where
        F: Future<Output = Result<T, ClientError>>,
    {
        let members = self.members().await?.members;
        let members = members.iter().filter(|member| member.state() == State::Member);
        let members: Vec<Namespace> =
            members.filter_map(|member| member.namespace.parse().ok()).collect();
        let ask = &ask;
        let mut asking = Vec::new();
        for namespace in members {
            asking.push(async move {
                let mut answer = ask(self.in_namespace(namespace.clone())).await;
                if answer.as_ref().is_err_and(|error| error.has_code(Code::ResourceExhausted)) {
                    tokio::time::sleep(PAUSE_WHEN_BUSY).await;
                    answer = ask(self.in_namespace(namespace.clone())).await;
                }
                (namespace, answer)
            });
        }
        let mut survey = Survey { answers: Vec::new(), refused: Vec::new(), failed: Vec::new() };
        let mut answers = stream::iter(asking).buffered(AT_ONCE);
        while let Some((namespace, answer)) = answers.next().await {
            match answer {
                Ok(answer) => survey.answers.push((namespace, answer)),
                Err(error) if error.is_refusal() => survey.refused.push(namespace),
                Err(error) => survey.failed.push((namespace, error)),
            }
        }
        Ok(survey)
    }
}
