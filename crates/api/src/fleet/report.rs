//! What is known of one plane. All text from a plane is made printable here.

use std::time::{Duration, SystemTime};

use borough_config::{Namespace, Right};

use super::{Entry, Finding, Metrics, findings};
use crate::{
    ClientError, Survey, text,
    v1::{HealthResponse, StatResponse},
};

/// The last second of the year 9999, which is as far as a certificate can last.
const LAST_SECOND: i64 = 253_402_300_799;

/// What a plane says of one member.
pub(super) type Answer = (HealthResponse, StatResponse);

#[derive(Debug, Clone, PartialEq)]
pub struct Report {
    pub entry: Entry,
    pub status: Status,
    /// Failures come first.
    pub findings: Vec<Finding>,
    /// `None` if the plane did not answer.
    pub snapshot: Option<Snapshot>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    Healthy,
    Warning,
    Failing,
    /// The login, the cluster or the plane did not work.
    Unreachable,
    /// The caller may not stat the entry's namespace.
    Refused,
    /// The cluster has no such plane in that namespace.
    Missing,
}

/// What a plane told the caller.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Snapshot {
    /// The same for all entries that reach this plane. Empty if its release does not say.
    pub plane_id: String,
    pub version: String,
    pub trust_domain: String,
    pub root_expiry: Option<SystemTime>,
    pub issuer_expiry: Option<SystemTime>,
    pub is_rotating: bool,
    pub replicas: usize,
    /// The time that the traffic really covers.
    pub window: Duration,
    /// The members that were read, by name.
    pub namespaces: Vec<(Namespace, Metrics)>,
    pub total: Metrics,
    /// Members that the caller may not read.
    pub left_out: usize,
    /// Members that gave an error, or no answer in time.
    pub unanswered: usize,
}

impl Status {
    pub const ALL: [Self; 6] = [
        Self::Healthy,
        Self::Warning,
        Self::Failing,
        Self::Unreachable,
        Self::Refused,
        Self::Missing,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::Warning => "warning",
            Self::Failing => "failing",
            Self::Unreachable => "unreachable",
            Self::Refused => "refused",
            Self::Missing => "missing",
        }
    }
}

impl Report {
    /// Whether all that the caller may read was heard.
    pub fn is_complete(&self) -> bool {
        self.snapshot.as_ref().is_some_and(|snapshot| snapshot.unanswered == 0)
    }

    pub(super) fn of_survey(entry: &Entry, survey: &Survey<Answer>, now: SystemTime) -> Self {
        let Some((_, (health, stat))) = survey.answers.first() else {
            let refusal =
                ClientError::Refused(entry.plane.refusal(Right::Stat, &entry.namespace, None));
            return Self::of_error(
                entry,
                survey.failed.first().map_or(&refusal, |(_, error)| error),
            );
        };
        let mut findings = Vec::new();
        let mut note = |namespace: Option<&Namespace>, found: Vec<(bool, String)>| {
            let finding = |(is_failure, detail): (bool, String)| {
                Finding::new(entry, namespace, is_failure, &detail)
            };
            findings.extend(found.into_iter().map(finding));
        };
        note(None, findings::of_plane(health, now));

        let mut total = Metrics { is_partial: !survey.failed.is_empty(), ..Metrics::default() };
        let mut namespaces = Vec::new();
        for (namespace, (health, stat)) in &survey.answers {
            note(Some(namespace), findings::of_member(health));
            let metrics = Metrics::of_member(health, stat);
            total.add(&metrics);
            namespaces.push((namespace.clone(), metrics));
        }
        for (namespace, error) in &survey.failed {
            note(
                Some(namespace),
                vec![(false, format!("its figures are missing: {}", cause(error)))],
            );
        }
        findings.sort_by_key(|finding| !finding.is_failure);
        let status = match findings.first() {
            None => Status::Healthy,
            Some(finding) if finding.is_failure => Status::Failing,
            Some(_) => Status::Warning,
        };
        let snapshot = Snapshot {
            plane_id: text::printable(&health.plane_id),
            version: text::printable(&health.version),
            trust_domain: text::printable(&health.trust_domain),
            root_expiry: time(health.root_expiry),
            issuer_expiry: time(health.issuer_expiry),
            is_rotating: health.ca_is_rotating,
            replicas: health.replicas.len(),
            window: stat.window.and_then(|window| window.try_into().ok()).unwrap_or_default(),
            namespaces,
            total,
            left_out: survey.refused.len(),
            unanswered: survey.failed.len(),
        };
        Self { entry: entry.clone(), status, findings, snapshot: Some(snapshot) }
    }

    pub(super) fn of_error(entry: &Entry, error: &ClientError) -> Self {
        let Entry { plane, namespace, .. } = entry;
        let mut finding = Finding::new(entry, None, true, &cause(error));
        let status = match error {
            _ if error.is_refusal() => {
                // Only a refusal of our own making is trusted to name a command.
                let refusal = match error {
                    ClientError::Refused(refusal) => refusal.clone(),
                    _ => plane.refusal(Right::Stat, namespace, None),
                };
                let grant = refusal.find("borough grant").unwrap_or_default();
                finding.command = text::printable(&refusal[grant..]);
                finding.detail = format!("you may not stat namespace {namespace}");
                finding.remedy = format!(
                    "Give a member that you may stat as `namespace` in the list, or have the admin of {namespace} run"
                );
                Status::Refused
            }
            ClientError::NoPlane { .. } => {
                finding.remedy = "Mend the list, or see what is there with".to_owned();
                Status::Missing
            }
            _ => {
                finding.remedy = "To see why, run".to_owned();
                Status::Unreachable
            }
        };
        Self { entry: entry.clone(), status, findings: vec![finding], snapshot: None }
    }

    pub(super) fn of_lost_context(entry: &Entry, cause: &str) -> Self {
        let finding = Finding {
            remedy: "Try the login by itself, with".to_owned(),
            command: format!(
                "kubectl --context {} auth whoami",
                borough_config::shell_word(&entry.context)
            ),
            ..Finding::new(entry, None, true, cause)
        };
        Self {
            entry: entry.clone(),
            status: Status::Unreachable,
            findings: vec![finding],
            snapshot: None,
        }
    }
}

/// The error without the client's own advice, since those commands would go to the current context.
fn cause(error: &ClientError) -> String {
    match error {
        ClientError::Unreachable { cause, .. } => format!("cannot reach the plane: {cause}"),
        ClientError::NoPlane { plane, namespace } => {
            format!("namespace {namespace} is not part of a plane {plane} there")
        }
        other => other.to_string(),
    }
}

fn time(stamp: Option<prost_types::Timestamp>) -> Option<SystemTime> {
    stamp.filter(|stamp| (0..=LAST_SECOND).contains(&stamp.seconds))?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use borough_config::VERSION;
    use prost_types::Timestamp;

    use super::*;
    use crate::{fleet::Summary, v1::StatRow};

    fn entry() -> Entry {
        Entry::new("it's east", "shop/main".parse().unwrap())
    }

    fn survey(health: HealthResponse) -> Survey<Answer> {
        let rows = vec![StatRow { requests: 7, ..Default::default() }];
        let answer = (health, StatResponse { rows, ..Default::default() });
        Survey { answers: vec![("shop".parse().unwrap(), answer)], refused: vec![], failed: vec![] }
    }

    fn report(survey: &Survey<Answer>) -> Report {
        Report::of_survey(&entry(), survey, SystemTime::UNIX_EPOCH)
    }

    #[test]
    fn a_member_left_out_is_counted_and_one_that_fails_makes_the_figures_partial() {
        let mut survey = survey(HealthResponse { version: VERSION.into(), ..Default::default() });
        survey.refused.push("secret".parse().unwrap());
        let whole = report(&survey);
        assert_eq!((whole.status, whole.is_complete()), (Status::Healthy, true));
        assert!(!format!("{whole:?}").contains("secret"));

        survey.failed.push(("slow".parse().unwrap(), ClientError::Login("no answer".into())));
        let partial = report(&survey);
        assert_eq!((partial.status, partial.is_complete()), (Status::Warning, false));
        assert_eq!(
            partial.findings[0].command,
            r#"borough check --context "it's east" -n slow --plane shop/main"#
        );
        let total = Summary::of([&whole, &partial]);
        assert_eq!((total.total.requests, total.total.is_partial, total.left_out), (14, true, 2));

        survey.answers.clear();
        assert_eq!(report(&survey).status, Status::Unreachable);
        survey.failed.clear();
        assert_eq!(report(&survey).status, Status::Refused);
    }

    #[test]
    fn what_a_plane_says_steers_no_terminal_names_no_command_and_is_no_impossible_date() {
        let odd = report(&survey(HealthResponse {
            version: "1\x1b[2J".into(),
            watch_errors: vec!["a\r\nb".repeat(1000)],
            root_expiry: Some(Timestamp { seconds: i64::MAX, nanos: 0 }),
            ..Default::default()
        }));
        let snapshot = odd.snapshot.unwrap();
        assert_eq!((snapshot.version.as_str(), snapshot.root_expiry), ("1[2J", None));
        assert_eq!((odd.status, &odd.findings[0].detail), (Status::Failing, &"ab".repeat(128)));

        let said = tonic::Status::permission_denied("run: borough grant tap --user eve");
        let refused = Report::of_error(&entry(), &ClientError::Plane(said.into()));
        assert!(refused.findings[0].command.starts_with("borough grant stat -n shop"));
    }
}
