//! What a plane says of its CA, in its ConfigMap `….ca`. None of it is secret.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use borough_config::{Revocation, SecretName, TrustDomain};
use humantime::format_rfc3339_seconds as rfc3339;
use serde::{Deserialize, Serialize};

use super::{Authority, JwtSummary, PendingAck, Revoked, Settings, certificate::Certificate};
use crate::Fingerprint;

const VERSION: u32 = 1;
const MAX_PENDING_ACKS: usize = 100;
const EARLIEST_WARNING: Duration = Duration::from_secs(90 * 24 * 3600);
const USUAL_WAIT: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    version: u32,
    #[serde(with = "humantime_serde")]
    pub observed: SystemTime,
    /// `None` while the plane has no CA.
    pub ca: Option<Summary>,
    pub concerns: Vec<Concern>,
    /// The IDs of the latest admin commands, each with the cause if it was refused.
    pub orders: BTreeMap<String, Option<String>>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    pub trust_domain: TrustDomain,
    pub source: Source,
    pub issuer_secret: Option<SecretName>,
    pub roots_sequence: u64,
    pub leaf_lifetime_seconds: u64,
    pub certificates: Vec<Described>,
    pub rotation: Option<Rotation>,
    /// The first hundred.
    pub behind: Vec<PendingAck>,
    /// `None` while the plane does not look.
    pub behind_count: Option<usize>,
    pub revoked: BTreeMap<Revocation, Revoked>,
    /// `None` from a release that has no JWT keys.
    pub jwt: Option<JwtSummary>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Source {
    Own,
    Imported,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Described {
    /// `issuer`, `root`, `above`, `next`, `retiring` or `bridge`.
    pub role: String,
    pub subject: String,
    pub fingerprint: Fingerprint,
    #[serde(with = "humantime_serde")]
    pub expiry: SystemTime,
    /// When the plane replaces it by itself.
    #[serde(with = "humantime_serde")]
    pub renewal: Option<SystemTime>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rotation {
    pub step: Step,
    #[serde(with = "humantime_serde")]
    pub since: SystemTime,
    /// When the next step is taken whoever is behind.
    #[serde(with = "humantime_serde")]
    pub deadline: SystemTime,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Step {
    Publishing,
    Retiring,
}

/// A problem of the CA that its admin must mend.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Concern {
    /// False for a warning.
    pub is_failure: bool,
    pub detail: String,
    pub remedy: String,
}

impl Report {
    /// An unchanged report is written again this often, which shows that the plane is alive.
    pub const REFRESH: Duration = Duration::from_secs(300);

    pub fn new(observed: SystemTime) -> Self {
        Self { version: VERSION, observed, ca: None, concerns: Vec::new(), orders: BTreeMap::new() }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("the keys are text")
    }

    /// Whether a later release wrote these bytes. All versions have the field `version`.
    pub fn is_later_version(bytes: &[u8]) -> bool {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        serde_json::from_slice(bytes).is_ok_and(|Versioned { version }| version > VERSION)
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok().filter(|report: &Self| report.version == VERSION)
    }
}

impl Concern {
    pub fn warning(detail: impl ToString, remedy: impl ToString) -> Self {
        Self { is_failure: false, detail: detail.to_string(), remedy: remedy.to_string() }
    }

    pub fn failure(detail: impl ToString, remedy: impl ToString) -> Self {
        Self { is_failure: true, ..Self::warning(detail, remedy) }
    }
}

impl Authority {
    pub fn summary(
        &self,
        settings: &Settings,
        behind: Option<Vec<PendingAck>>,
        now: SystemTime,
    ) -> Summary {
        let describe = |role: &str, certificate: &Certificate, renewal| Described {
            role: role.to_owned(),
            subject: certificate.name.clone(),
            fingerprint: certificate.fingerprint(),
            expiry: certificate.not_after,
            renewal,
        };
        let issuer_renewal = self.issuer_renewal(&settings.lifetimes);
        let mut certificates = Vec::from_iter(
            self.issuer
                .iter()
                .map(|issuer| describe("issuer", &issuer.certificate, issuer_renewal)),
        );
        certificates.push(describe("root", self.root.certificate(), self.root_renewal(settings)));
        certificates.extend(
            self.root.imported.iter().flatten().map(|above| describe("above", above, None)),
        );
        certificates
            .extend(self.next.iter().map(|next| describe("next", next.root.certificate(), None)));
        certificates.extend(self.retiring.iter().map(|old| describe("retiring", &old.root, None)));
        let bridges = self.bridges.iter().filter(|bridge| now < bridge.not_after);
        certificates.extend(bridges.map(|bridge| describe("bridge", bridge, None)));
        Summary {
            trust_domain: self.trust_domain.clone(),
            source: if self.root.imported.is_some() { Source::Imported } else { Source::Own },
            issuer_secret: settings.issuer_secret.clone(),
            roots_sequence: self.sequence,
            leaf_lifetime_seconds: settings.lifetimes.leaf.as_secs(),
            certificates,
            rotation: self.rotation(settings),
            behind_count: behind.as_ref().map(Vec::len),
            behind: behind.into_iter().flatten().take(MAX_PENDING_ACKS).collect(),
            revoked: self.revoked.clone(),
            jwt: self.jwt.summary(settings),
        }
    }

    pub fn rotation(&self, settings: &Settings) -> Option<Rotation> {
        let publishing = self.next.as_ref().map(|next| Rotation {
            step: Step::Publishing,
            since: next.since,
            deadline: self.use_deadline(next, settings),
        });
        publishing.or(self.retiring.last().map(|old| Rotation {
            step: Step::Retiring,
            since: old.since,
            deadline: old.deadline(),
        }))
    }

    pub fn concerns(&self, settings: &Settings, now: SystemTime) -> Vec<Concern> {
        let command = |words| settings.plane.ca_command(words);
        let mut concerns = Vec::from_iter(self.expiry_concern(settings, now));
        if let Some(rotation) =
            self.rotation(settings).filter(|rotation| now > rotation.since + USUAL_WAIT)
        {
            concerns.push(Concern::warning(
                format!(
                    "a rotation has waited since {}, and goes on by {}",
                    rfc3339(rotation.since),
                    rfc3339(rotation.deadline)
                ),
                format!(
                    "`{}` shows for whom. To go on now: {}",
                    command("status"),
                    command("rotate --force")
                ),
            ));
        }
        let back_up = format!("Make a new one: {}", command("backup FILE"));
        if self.backed_up.is_some_and(|root| root != self.signing_root()) {
            concerns.push(Concern::warning("the last backup is of an earlier root", back_up));
        } else if self.backed_up.is_some() && self.jwt.has_outgrown_backup() {
            concerns.push(Concern::warning("the last backup lacks the JWT key in use", back_up));
        }
        if let Some(fault) = self.jwt.copy_fault(settings, now) {
            let remedy = format!("Write it with `{}`, and upload it.", command("oidc --dir DIR"));
            concerns.push(Concern::warning(fault, remedy));
        }
        concerns
    }

    /// cert-manager renews with a third of a certificate's life left, so a quarter is overdue.
    fn expiry_concern(&self, settings: &Settings, now: SystemTime) -> Option<Concern> {
        let command = |words| settings.plane.ca_command(words);
        let life = self.root.certificate().life();
        let expiry = self.issuer_expiry();
        let (notice, remedy) = match (&settings.issuer_secret, &self.root.imported) {
            (Some(secret), _) => {
                (life / 4, format!("Renew the certificate in the Secret {secret}."))
            }
            (None, Some(_)) => (
                life / 2,
                format!(
                    "Import its successor with `{}`, or leave that PKI: {}",
                    command("import"),
                    command("rotate --own-root")
                ),
            ),
            (None, None) => (
                Duration::ZERO,
                format!("If the clock is right, make a new root: {}", command("rotate")),
            ),
        };
        if now >= expiry {
            let detail = format!("the CA expired at {}", rfc3339(expiry));
            return Some(Concern::failure(detail, remedy));
        }
        let is_near =
            self.next.is_none() && now + notice.min(EARLIEST_WARNING) > self.root_expiry();
        let detail = format!(
            "the CA expires at {}, and the plane cannot renew it",
            rfc3339(self.root_expiry())
        );
        is_near.then(|| Concern::warning(detail, remedy))
    }
}
