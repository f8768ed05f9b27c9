//! Logs in as a provider's Template accounts, and checks which rights they lack.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use borough_cluster::{
    Agent,
    objects::{Failure, Objects},
};
use borough_config::{TemplateName, document::TemplateSpec};
use tokio::time::Instant;

/// How long a login is reused. It is short because a token stays valid after the right to mint it
/// is withdrawn.
const LOGIN_TIME: Duration = Duration::from_secs(10);
const REVIEW_INTERVAL: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_secs(4);

type Login = Result<Arc<dyn Objects>, Failure>;

pub(super) struct Accounts<'a> {
    agent: &'a dyn Agent,
    logins: BTreeMap<TemplateName, (Instant, Login)>,
    reviews: BTreeMap<TemplateName, Review>,
}

struct Review {
    of: Arc<TemplateSpec>,
    missing_rights: Option<String>,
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
        let until = Instant::now() + if login.is_ok() { LOGIN_TIME } else { RETRY_INTERVAL };
        self.logins.insert(template.clone(), (until, login.clone()));
        login
    }

    /// Names a right that the Template's objects need, and that its account does not have.
    pub(super) async fn missing_rights(
        &mut self,
        template: &TemplateName,
        spec: &Arc<TemplateSpec>,
    ) -> Option<String> {
        if let Some(review) = self
            .reviews
            .get(template)
            .filter(|review| review.of == *spec && Instant::now() < review.due)
        {
            return review.missing_rights.clone();
        }
        let missing_rights = self.review(template, spec).await.err();
        let due = Instant::now()
            + if missing_rights.is_none() { REVIEW_INTERVAL } else { RETRY_INTERVAL };
        self.reviews.insert(
            template.clone(),
            Review { of: spec.clone(), missing_rights: missing_rights.clone(), due },
        );
        missing_rights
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
                if !objects.may(verb, kind).await.map_err(|failure| failure.message)? {
                    refused.push(verb);
                }
            }
            if !refused.is_empty() {
                missing.push(format!("{} a {} of {}", refused.join(", "), kind.1, kind.0));
            }
        }
        if missing.is_empty() {
            Ok(())
        } else {
            Err(format!("its account may not {}", missing.join(", nor ")))
        }
    }
}
