//! What is wrong with a plane, in short. A failure here is one in `borough check`, which says more.

use std::time::SystemTime;

use borough_config::{Namespace, VERSION, document::Kind};

use super::Entry;
use crate::{
    release, text,
    v1::{HealthResponse, document_status::State},
};

#[derive(Debug, Clone, PartialEq)]
pub struct Finding {
    /// False for a warning.
    pub is_failure: bool,
    /// `None` if it is about the whole plane.
    pub namespace: Option<Namespace>,
    pub detail: String,
    /// Words that lead up to the command.
    pub remedy: String,
    pub command: String,
}

impl Finding {
    /// A finding whose remedy is to run `borough check`.
    pub(super) fn new(
        entry: &Entry,
        namespace: Option<&Namespace>,
        is_failure: bool,
        detail: &str,
    ) -> Self {
        Self {
            is_failure,
            namespace: namespace.cloned(),
            detail: text::printable(detail),
            remedy: "For the remedy, run".to_owned(),
            command: entry.check_command(namespace.unwrap_or(&entry.namespace)),
        }
    }
}

/// Whether each is a failure, and its detail.
type Found = Vec<(bool, String)>;

/// The findings about the plane itself, which are the same in every member's answer.
pub(super) fn of_plane(health: &HealthResponse, now: SystemTime) -> Found {
    let mut found = Found::new();
    found.extend(
        health.ca_concerns.iter().map(|concern| (concern.is_failure, concern.detail.clone())),
    );
    // The plane says so itself, unless its clock is behind.
    if !found.iter().any(|(is_failure, _)| *is_failure) {
        for (name, expiry) in [("root", health.root_expiry), ("issuer", health.issuer_expiry)] {
            if expiry
                .and_then(|time| SystemTime::try_from(time).ok())
                .is_some_and(|time| time <= now)
            {
                found.push((true, format!("the {name} has expired, by this machine's clock")));
            }
        }
    }
    if !health.lease_error.is_empty() {
        found.push((true, health.lease_error.clone()));
    } else if !health.replicas.is_empty() && !health.replicas.iter().any(|replica| replica.writes) {
        found.push((false, "no replica writes just now".to_owned()));
    }
    let unheard = health.replicas.iter().filter(|replica| !replica.error.is_empty());
    found.extend(unheard.map(|replica| {
        (false, format!("replica {} is not heard: {}", replica.pod, replica.error))
    }));
    if release::are_too_far_apart(VERSION, &health.version) {
        found.push((
            false,
            format!("this CLI is release {VERSION}, and the plane {}", health.version),
        ));
    }
    found
}

/// One finding for each kind of trouble, however many objects have it.
pub(super) fn of_member(health: &HealthResponse) -> Found {
    let errors = health.watch_errors.iter().chain([&health.state_error]);
    let mut found = Found::from_iter(
        errors.filter(|error| !error.is_empty()).map(|error| (true, error.clone())),
    );
    let mut tally = |is_failure, count: usize, [one, many]: [&str; 2], state: &str| {
        if count > 0 {
            found.push((
                is_failure,
                format!("{count} {} {state}", if count == 1 { one } else { many }),
            ));
        }
    };

    let proxies = health.proxies.iter();
    let are = ["proxy is", "proxies are"];
    let away = proxies.clone().filter(|proxy| !proxy.connected && !proxy.revoked).count();
    tally(true, away, are, "not connected to the plane");
    tally(false, proxies.clone().filter(|proxy| proxy.revoked).count(), are, "revoked");
    let outdated = proxies.clone().filter(|proxy| release::is_outdated(proxy, health));
    let (too_far, near): (Vec<_>, Vec<_>) =
        outdated.partition(|proxy| release::are_too_far_apart(&proxy.version, &health.version));
    tally(true, too_far.len(), are, "more than one minor version from the plane");
    tally(false, near.len(), are, "outdated");
    let clashes = proxies.flat_map(|proxy| &proxy.clashes);
    let unanswered = clashes.filter(|clash| clash.unreachable && clash.looked_up).count();
    tally(true, unanswered, ["port clash leaves", "port clashes leave"], "a name with no answer");

    let documents =
        |state| health.documents.iter().filter(|document| document.state() == state).count();
    let are = ["document is", "documents are"];
    tally(true, documents(State::Rejected), are, "rejected");
    let lapsed = health.documents.iter().filter(|document| document.state() == State::NotInForce);
    let (egress, policies): (Vec<_>, Vec<_>) =
        lapsed.partition(|document| document.kind == Kind::Egress.as_str());
    tally(true, policies.len(), ["Policy is", "Policies are"], "not in force");
    tally(true, egress.len(), ["Egress is", "Egress documents are"], "not in force");
    tally(false, documents(State::Pending) + documents(State::Unspecified), are, "pending");
    let blocked =
        health.moves.iter().filter(|sibling| sibling.is_sibling && !sibling.obstacles.is_empty());
    tally(true, blocked.count(), ["sibling is", "siblings are"], "not ready for a move");
    tally(
        false,
        health.uninjected.len(),
        ["workload asks", "workloads ask"],
        "for a proxy in vain",
    );
    found
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::v1::{CaConcern, DocumentStatus, ProxyHealth, ReplicaHealth};

    fn lines(found: Found) -> Vec<String> {
        let line = |(is_failure, detail)| format!("{}{detail}", if is_failure { "! " } else { "" });
        found.into_iter().map(line).collect()
    }

    #[test]
    fn trouble_of_one_kind_is_one_finding_and_only_what_breaks_calls_is_a_failure() {
        let proxy = |version: &str, connected, revoked| ProxyHealth {
            version: version.into(),
            connected,
            revoked,
            ..Default::default()
        };
        let document = |state: State| DocumentStatus { state: state.into(), ..Default::default() };
        let mut health = HealthResponse {
            version: "0.3.0".into(),
            proxies: vec![proxy("0.3.0", true, false)],
            documents: vec![document(State::Ready)],
            ..Default::default()
        };
        assert_eq!(lines(of_member(&health)), [""; 0]);

        health.proxies.extend([
            proxy("", false, false),
            proxy("", false, false),
            proxy("", false, true),
        ]);
        health.proxies.extend([proxy("0.2.9", true, false), proxy("0.1.0", true, false)]);
        health.documents.extend([State::Rejected, State::NotInForce, State::Pending].map(document));
        health
            .documents
            .push(DocumentStatus { kind: "Egress".into(), ..document(State::NotInForce) });
        health.watch_errors.push("cannot watch pods".into());
        assert_eq!(
            lines(of_member(&health)),
            [
                "! cannot watch pods",
                "! 2 proxies are not connected to the plane",
                "1 proxy is revoked",
                "! 1 proxy is more than one minor version from the plane",
                "1 proxy is outdated",
                "! 1 document is rejected",
                "! 1 Policy is not in force",
                "! 1 Egress is not in force",
                "1 document is pending",
            ]
        );
    }

    #[test]
    fn an_expired_certificate_fails_once_whether_or_not_the_plane_knows() {
        let day = |number: u64| SystemTime::UNIX_EPOCH + Duration::from_secs(number * 24 * 3600);
        let mut health = HealthResponse {
            version: VERSION.into(),
            root_expiry: Some(day(100).into()),
            issuer_expiry: Some(day(10).into()),
            replicas: vec![ReplicaHealth { writes: true, ..Default::default() }],
            ..Default::default()
        };
        assert_eq!(lines(of_plane(&health, day(9))), [""; 0]);
        assert_eq!(
            lines(of_plane(&health, day(10))),
            ["! the issuer has expired, by this machine's clock"]
        );
        let detail = "the issuer expired".to_owned();
        health.ca_concerns.push(CaConcern { is_failure: true, detail, ..Default::default() });
        health.replicas[0].writes = false;
        assert_eq!(
            lines(of_plane(&health, day(10))),
            ["! the issuer expired", "no replica writes just now"]
        );
    }
}
