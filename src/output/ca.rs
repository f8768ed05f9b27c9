//! What `ca status` prints, and the commands that end with the same.

use std::time::Duration;

use borough_admin::ca::PodNames;
use borough_config::PlaneRef;
use borough_pki::ca::{
    DescribedJwtKey, JwtRole, JwtSummary, Party, PendingAck, Report, Source, Step, Summary,
};
use humantime::{format_duration, format_rfc3339_seconds as rfc3339};
use serde_json::{Value, json};

use super::{cells::NOTHING, table};

const PENDING_SHOWN: usize = 10;

pub fn json(plane: &PlaneRef, report: &Report, names: &PodNames) -> Value {
    let mut ca = json!(report.ca);
    for (index, pending) in report.ca.iter().flat_map(|ca| &ca.behind).enumerate() {
        if let Party::Proxy { pod_uid, .. } = &pending.party {
            ca["behind"][index]["pod"] = json!(names.get(pod_uid));
        }
    }
    let observed = rfc3339(report.observed).to_string();
    json!({"plane": plane.to_string(), "observed": observed, "ca": ca, "concerns": report.concerns})
}

pub fn text(report: &Report, names: &PodNames) -> String {
    let mut parts = Vec::new();
    if let Some(ca) = &report.ca {
        parts.extend([heading(ca), certificates(ca), progress(ca, names)]);
        parts.extend(ca.jwt.as_ref().map(jwt_keys));
        let revoked = ca.revoked.iter().map(|(revocation, revoked)| {
            [
                revocation.to_string(),
                revoked.pod.as_deref().unwrap_or(NOTHING).to_owned(),
                rfc3339(revoked.since).to_string(),
            ]
        });
        parts.extend(
            (!ca.revoked.is_empty()).then(|| table(&["REVOKED", "POD", "SINCE"], 3, revoked)),
        );
    }
    parts.extend(report.concerns.iter().map(|concern| {
        format!(
            "{}: {}\n  {}",
            if concern.is_failure { "FAILED" } else { "warning" },
            concern.detail,
            concern.remedy
        )
    }));
    parts.join("\n\n")
}

/// The step of any rotation, and who is behind.
pub fn progress(ca: &Summary, names: &PodNames) -> String {
    let mut lines = vec![match &ca.rotation {
        None if ca.behind.is_empty() => "No rotation is under way.".to_owned(),
        None => "No rotation is under way, but these are behind:".to_owned(),
        Some(rotation) => {
            let step = match rotation.step {
                Step::Publishing => {
                    "Step 1 of 2: the new root is published, and is used once all have acknowledged it"
                }
                Step::Retiring => {
                    "Step 2 of 2: the new root is in use, and the old one is retired once nobody needs it"
                }
            };
            format!("{step}, or at {}.", rfc3339(rotation.deadline))
        }
    }];
    lines.extend(
        ca.behind
            .iter()
            .take(PENDING_SHOWN)
            .map(|pending| format!("  {}", pending_ack(pending, names))),
    );
    let more = ca.behind_count.unwrap_or_default().saturating_sub(PENDING_SHOWN);
    lines.extend((more > 0).then(|| format!("  and {more} more")));
    lines.join("\n")
}

pub fn pending_ack(PendingAck { party, reason }: &PendingAck, names: &PodNames) -> String {
    match party {
        Party::Peer { name } => format!("peer {name} {reason}"),
        Party::Namespace { namespace } => format!("the pods of {namespace} cannot be listed"),
        Party::Proxy { namespace, service_account, pod_uid } => match names.get(pod_uid) {
            Some(name) => format!("pod {namespace}/{name} {reason}"),
            None => {
                format!("the pod of {namespace}/sa/{service_account} with UID {pod_uid} {reason}")
            }
        },
    }
}

/// What becomes of the key, in words that follow its name.
pub fn outlook(key: &DescribedJwtKey) -> String {
    match (key.role, key.until.map(rfc3339)) {
        (JwtRole::Next, Some(time)) => format!("signs from {time}"),
        (JwtRole::Next, None) => "waits for the hosted copy".to_owned(),
        (JwtRole::Retiring, Some(time)) => format!("retires at {time}"),
        _ => "signs".to_owned(),
    }
}

fn jwt_keys(jwt: &JwtSummary) -> String {
    let rows = jwt.keys.iter().map(|key| [key.jwk.id().to_owned(), outlook(key)]);
    format!(
        "JWT-SVIDs name the issuer {}.\n\n{}",
        jwt.issuer,
        table(&["JWT KEY", "STATE"], 2, rows)
    )
}

fn heading(ca: &Summary) -> String {
    let source = match (&ca.issuer_secret, ca.source) {
        (Some(secret), _) => format!("follows the Secret {secret}"),
        (None, Source::Imported) => "is imported".to_owned(),
        (None, Source::Own) => "has its own root".to_owned(),
    };
    let leaf = format_duration(Duration::from_secs(ca.leaf_lifetime_seconds));
    format!("The CA of {} {source}. Its leaves last {leaf}.", ca.trust_domain)
}

fn certificates(ca: &Summary) -> String {
    let rows = ca.certificates.iter().map(|certificate| {
        let renewal = certificate
            .renewal
            .map_or_else(|| NOTHING.to_owned(), |time| rfc3339(time).to_string());
        // The rest of an own certificate's name is its serial number.
        let subject = certificate
            .subject
            .split(", ")
            .find(|part| part.starts_with("CN="))
            .unwrap_or(&certificate.subject);
        [
            certificate.role.clone(),
            subject.to_owned(),
            rfc3339(certificate.expiry).to_string(),
            renewal,
            certificate.fingerprint.to_string(),
        ]
    });
    table(&["ROLE", "SUBJECT", "EXPIRES", "RENEWS", "FINGERPRINT"], 5, rows)
}
