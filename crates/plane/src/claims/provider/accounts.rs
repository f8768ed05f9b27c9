//! Logins as a provider's Template accounts, and what they lack.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use borough_cluster::{
    Agent,
    objects::{Failure, Objects},
};
use borough_config::{TemplateName, document::TemplateSpec};
use tokio::time::Instant;

/// A token outlives the right to mint it, so it is not used for long.
const LOGIN_TIME: Duration = Duration::from_secs(10);
const REVIEW_INTERVAL: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(4);

type Login = Result<Arc<dyn Objects>, Failure>;

pub(super) struct Accounts<'a> {
    agent: &'a dyn Agent,
    logins: BTreeMap<TemplateName, (Instant, Login)>,
    reviews: BTreeMap<TemplateName, Review>,
}

struct Review {
    of: Arc<TemplateSpec>,
    lacks: Option<String>,
    due: Instant,
}

impl<'a> Accounts<'a> {
    pub(super) fn new(agent: &'a dyn Agent) -> Self {
        Self { agent, logins: BTreeMap::new(), reviews: BTreeMap::new() }
    }

    pub(super) async fn log_in(&mut self, template: &TemplateName) -> Login {
        self.logins.retain(|_, (until, _)| Instant::now() < *until);
        if let Some((_, login)) = self.logins.get(template) {
            return login.clone();
        }
        let login = self.agent.objects_as(template).await;
        let until = Instant::now() + if login.is_ok() { LOGIN_TIME } else { RETRY };
        self.logins.insert(template.clone(), (until, login.clone()));
        login
    }

    /// Names a right that the Template's objects need, and that its account does not have.
    pub(super) async fn lacks(
        &mut self,
        template: &TemplateName,
        spec: &Arc<TemplateSpec>,
    ) -> Option<String> {
        if let Some(review) =
            self.reviews.get(template).filter(|it| it.of == *spec && Instant::now() < it.due)
        {
            return review.lacks.clone();
        }
        let lacks = self.review(template, spec).await.err();
        let due = Instant::now() + if lacks.is_none() { REVIEW_INTERVAL } else { RETRY };
        self.reviews
            .insert(template.clone(), Review { of: spec.clone(), lacks: lacks.clone(), due });
        lacks
    }

    pub(super) fn keep_only(&mut self, is_published: impl Fn(&TemplateName) -> bool) {
        self.reviews.retain(|template, _| is_published(template));
    }

    async fn review(&mut self, template: &TemplateName, spec: &TemplateSpec) -> Result<(), String> {
        let objects = self
            .log_in(template)
            .await
            .map_err(|failure| format!("the plane cannot log in as its account: {failure}"))?;
        let mut missing = Vec::new();
        for (kind, verbs) in borough_manifest::needs(spec) {
            let mut refused = Vec::new();
            for verb in verbs {
                refused.extend(
                    (!objects.may(verb, kind).await.map_err(|failure| failure.message)?)
                        .then_some(verb),
                );
            }
            missing.extend(
                (!refused.is_empty())
                    .then(|| format!("{} a {} of {}", refused.join(", "), kind.1, kind.0)),
            );
        }
        if missing.is_empty() {
            Ok(())
        } else {
            Err(format!("its account may not {}", missing.join(", nor ")))
        }
    }
}
