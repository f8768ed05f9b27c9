//! The state machine that replaces the issuer and the root.
//!
//! ```text
//! steady ──publish──▶ publishing ──use──▶ retiring ──retire──▶ steady
//!                     all hold the new    no proxy has a leaf
//!                     root                under the old one
//! ```
//!
//! Each step is one write, and is a function of what is stored, what others say, and the time. So
//! a plane that is killed anywhere goes on from the same place.

use std::{
    collections::BTreeSet,
    fmt,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use borough_config::{AccountName, Lifetimes, Namespace, PeerName, PodUid};
use rcgen::SubjectPublicKeyInfo;
use serde::{Deserialize, Serialize};

use super::{
    Anchor, Authority, Intermediate, IssueError, JwtChange, Pending, Settings,
    certificate::Certificate,
    profile::{self, BACKDATING},
};
use crate::{Fingerprint, MAX_ROOTS};

/// With the issuer, a chain is then one certificate shorter than the longest that webpki follows.
const MAX_BRIDGES: usize = 4;
/// Even a forced step waits this long, so that connected proxies and peers can acknowledge it.
const FORCED_WAIT: Duration = Duration::from_secs(10);
/// A change of a followed Secret is in use within 30 seconds, even if some proxy is not connected.
const FOLLOWED_WAIT: Duration = Duration::from_secs(15);

/// A proxy or a peer that must acknowledge each new root, with its latest acknowledgement.
#[derive(Debug, Clone)]
pub struct AckStatus {
    pub party: Party,
    /// `None` while it is not connected.
    pub ack: Option<TrustAck>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Party {
    Proxy {
        namespace: Namespace,
        service_account: AccountName,
        pod_uid: PodUid,
    },
    /// A member whose pods are not known.
    Namespace {
        namespace: Namespace,
    },
    Peer {
        name: PeerName,
    },
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct TrustAck {
    /// The roots that the proxy or the peer trusts.
    pub roots: BTreeSet<Fingerprint>,
    /// The root of a proxy's own certificate.
    pub signed_under: Option<Fingerprint>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PendingAck {
    #[serde(flatten)]
    pub party: Party,
    pub reason: Reason,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Reason {
    NotConnected,
    LacksRoot,
    OldCertificate,
}

/// A step that was taken, with the certificate that it was about.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Published(Fingerprint),
    Withdrawn(Fingerprint),
    Used(Fingerprint),
    Retired(Fingerprint),
    NewIssuer(Fingerprint),
    LongerLeaves,
    Jwt(JwtChange),
}

impl Authority {
    /// The next step, if one is due. `acks` is `None` until the plane knows all its proxies and peers.
    pub fn advance(
        &self,
        settings: &Settings,
        followed: Option<&Intermediate>,
        acks: Option<&[AckStatus]>,
        now: SystemTime,
    ) -> Result<Option<(Self, Change)>, IssueError> {
        let mut ca = self.clone();
        let lifetimes = &settings.lifetimes;
        let followed = followed
            .filter(|intermediate| now < intermediate.expiry() && !self.has_disowned(intermediate))
            .map(|intermediate| &intermediate.0);
        let is_followed = |root: &Anchor| {
            followed.is_none_or(|wanted| wanted.certificate() == root.certificate())
        };
        let is_free = |root: Fingerprint, since, needs_leaves| {
            acks.is_some_and(|acks| {
                self.lagging(acks, root, needs_leaves, Some(since), now).is_empty()
            })
        };
        let is_due = |time: Option<SystemTime>| time.is_some_and(|time| time <= now);
        let may_publish = self.next.is_none() && self.has_room(now);
        let retirable = |old: &Pending<Certificate>| {
            now >= old.deadline() || is_free(self.signing_root(), old.since, true)
        };

        let change = if self.longest_leaf < lifetimes.leaf {
            ca.longest_leaf = lifetimes.leaf;
            Change::LongerLeaves
        } else if let Some(next) = ca
            .next
            .take_if(|next| next.root.certificate().not_after <= now || !is_followed(&next.root))
        {
            ca.count_change(now);
            Change::Withdrawn(next.root.certificate().fingerprint())
        } else if let Some(next) = ca.next.take_if(|next| {
            now >= self.use_deadline(next, settings)
                || is_free(next.root.certificate().fingerprint(), next.since, false)
        }) {
            ca.put_to_use(next, lifetimes, now)?
        } else if let Some(root) = followed.filter(|_| may_publish && !is_followed(&self.root)) {
            ca.publish(root.clone(), now)?
        } else if may_publish && now < self.root_expiry() && is_due(self.root_renewal(settings)) {
            ca.publish(Anchor::generate(&self.trust_domain, lifetimes, now)?, now)?
        } else if now < self.root_expiry() && self.needs_issuer(lifetimes, now) {
            ca.renew_issuer(lifetimes, now)?
        } else if let Some(index) = self.retiring.iter().position(retirable) {
            ca.count_change(now);
            Change::Retired(ca.retiring.remove(index).root.fingerprint())
        } else if let Some(change) = ca.jwt.advance(&settings.issuer_of_jwts(), now)? {
            // The first key is not counted, so that an upgrade leaves the roots' number as it is.
            if change == JwtChange::Retired {
                ca.count_change(now);
            }
            Change::Jwt(change)
        } else {
            return Ok(None);
        };
        Ok(Some((ca, change)))
    }

    /// Whoever has not kept up with the newest root, or is away.
    pub fn holdouts(&self, acks: &[AckStatus], now: SystemTime) -> Vec<PendingAck> {
        let newest =
            self.next.as_ref().map_or(&self.root, |next| &next.root).certificate().fingerprint();
        self.lagging(acks, newest, self.next.is_none(), None, now)
    }

    fn lagging(
        &self,
        acks: &[AckStatus],
        root: Fingerprint,
        needs_leaves: bool,
        since: Option<SystemTime>,
        now: SystemTime,
    ) -> Vec<PendingAck> {
        // A proxy that has been away this long has no valid certificate, and starts afresh.
        let absent_count = since.is_none_or(|since| now < since + self.longest_leaf + BACKDATING);
        let holdout = |AckStatus { party, ack }: &AckStatus| {
            let is_peer = matches!(party, Party::Peer { .. });
            let reason = match ack {
                None if is_peer || absent_count => Reason::NotConnected,
                Some(ack) if !ack.roots.contains(&root) => Reason::LacksRoot,
                Some(ack) if needs_leaves && !is_peer && ack.signed_under != Some(root) => {
                    Reason::OldCertificate
                }
                _ => return None,
            };
            Some(PendingAck { party: party.clone(), reason })
        };
        acks.iter().filter_map(holdout).collect()
    }

    /// When the plane starts on a new root by itself.
    pub(super) fn root_renewal(&self, settings: &Settings) -> Option<SystemTime> {
        let is_own = self.root.imported.is_none() && settings.issuer_secret.is_none();
        is_own.then(|| renewal(self.root.certificate(), settings.lifetimes.root))
    }

    /// `None` for an issuer that ends with its root, as a new one would too.
    pub(super) fn issuer_renewal(&self, lifetimes: &Lifetimes) -> Option<SystemTime> {
        let issuer = &self.issuer.as_ref()?.certificate;
        let time = renewal(issuer, lifetimes.issuer);
        (issuer.not_after < self.root_expiry() || time + lifetimes.issuer < issuer.not_after)
            .then_some(time)
    }

    /// An issuer that is not valid yet is replaced too: it was made while the clock was wrong.
    fn needs_issuer(&self, lifetimes: &Lifetimes, now: SystemTime) -> bool {
        self.issuer_renewal(lifetimes).is_some_and(|time| time <= now)
            || self.issuer.as_ref().is_some_and(|issuer| now < issuer.certificate.not_before)
    }

    /// When a published root is used though not everyone holds it. Their bridge serves them,
    /// and waiting on would let a root expire.
    pub(super) fn use_deadline(&self, next: &Pending<Anchor>, settings: &Settings) -> SystemTime {
        let new = next.root.certificate();
        let limits = [
            next.forced.map(|forced| forced + FORCED_WAIT),
            settings.issuer_secret.as_ref().map(|_| next.since + FOLLOWED_WAIT),
            Some(new.not_after - new.life() / 2).filter(|time| *time > next.since),
        ];
        limits.into_iter().flatten().fold(self.last_call(), SystemTime::min)
    }

    fn last_call(&self) -> SystemTime {
        self.root_expiry() - self.root.certificate().life() / 6
    }

    /// Whether one more root may count. Near expiry, the oldest makes way.
    pub(super) fn has_room(&self, now: SystemTime) -> bool {
        self.retiring.len() + 2 <= MAX_ROOTS || now >= self.last_call()
    }

    /// Whether its key was declared compromised.
    pub fn has_disowned(&self, intermediate: &Intermediate) -> bool {
        let certificate = intermediate.0.certificate();
        [certificate.key_digest(), certificate.fingerprint()]
            .iter()
            .any(|digest| self.disowned.contains(digest))
    }

    /// A root with a new key brings a new JWT key. A certificate that was only renewed does not.
    pub(super) fn publish(&mut self, root: Anchor, now: SystemTime) -> Result<Change, IssueError> {
        if root.certificate().public_key != self.root.certificate().public_key {
            self.jwt.rotate(false, now)?;
        }
        let fingerprint = root.certificate().fingerprint();
        self.retiring.retain(|old| old.root != *root.certificate());
        self.retiring.drain(..(self.retiring.len() + 2).saturating_sub(MAX_ROOTS));
        self.next = Some(Pending { root, since: now, forced: None });
        self.count_change(now);
        Ok(Change::Published(fingerprint))
    }

    pub(super) fn renew_issuer(
        &mut self,
        lifetimes: &Lifetimes,
        now: SystemTime,
    ) -> Result<Change, IssueError> {
        self.issuer = self.root.new_issuer(&self.trust_domain, lifetimes, now)?;
        Ok(Change::NewIssuer(self.signing_issuer()))
    }

    /// The old root's last act is to sign its successor.
    fn put_to_use(
        &mut self,
        next: Pending<Anchor>,
        lifetimes: &Lifetimes,
        now: SystemTime,
    ) -> Result<Change, IssueError> {
        let old = std::mem::replace(&mut self.root, next.root).signer;
        let before = &old.certificate;
        let after = self.root.certificate();
        self.bridges.retain(|bridge| now < bridge.not_after);
        let is_renewal =
            (&before.subject, &before.public_key) == (&after.subject, &after.public_key);
        if now < before.not_after && !is_renewal {
            let bridge = profile::bridge(&self.trust_domain, after, now, before.not_after)?;
            let bridge = old.sign(
                &bridge,
                &SubjectPublicKeyInfo::from_der(&after.public_key)?,
                Some(&after.subject),
            )?;
            self.bridges.splice(..0, Certificate::from_der(bridge));
            self.bridges.truncate(MAX_BRIDGES);
        }
        self.retiring.push(Pending {
            root: old.certificate,
            since: now,
            forced: next.forced.map(|_| now),
        });
        self.renew_issuer(lifetimes, now)?;
        Ok(Change::Used(self.signing_root()))
    }

    /// By the clock where it can, so that the number also grows past a restored backup's future.
    pub(super) fn count_change(&mut self, now: SystemTime) {
        let seconds = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        self.sequence = seconds.max(self.sequence.saturating_add(1));
    }
}

impl Pending<Certificate> {
    /// When it is retired whoever depends on it.
    pub(super) fn deadline(&self) -> SystemTime {
        self.forced
            .map_or(self.root.not_after, |forced| self.root.not_after.min(forced + FORCED_WAIT))
    }
}

/// Two thirds through its life, or through the configured one if that is shorter.
fn renewal(certificate: &Certificate, configured: Duration) -> SystemTime {
    let life = certificate.life().saturating_sub(BACKDATING).min(configured);
    certificate.not_before + BACKDATING + Duration::from_secs(life.as_secs() * 2 / 3)
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Published(root) => write!(f, "published the root {root}"),
            Self::Withdrawn(root) => write!(f, "withdrew the unused root {root}"),
            Self::Used(root) => write!(f, "signs under the root {root}"),
            Self::Retired(root) => write!(f, "retired the root {root}"),
            Self::NewIssuer(issuer) => write!(f, "signs with the issuer {issuer}"),
            Self::LongerLeaves => f.write_str("noted the lifetime of leaves"),
            Self::Jwt(JwtChange::Made) => f.write_str("made a JWT key"),
            Self::Jwt(JwtChange::Used) => f.write_str("signs with the next JWT key"),
            Self::Jwt(JwtChange::Retired) => f.write_str("retired a JWT key"),
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::NotConnected => "is not connected",
            Self::LacksRoot => "has not acknowledged the root",
            Self::OldCertificate => "has a certificate of an earlier root",
        })
    }
}
