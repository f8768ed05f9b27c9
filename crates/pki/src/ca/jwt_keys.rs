//! The CA's keys for JWT-SVIDs, and the state machine that replaces them.
//!
//! ```text
//! next ──a day after verifiers could fetch it──▶ signing ──replaced──▶ retiring ──▶ gone
//!                                                                      until its tokens expire
//! ```
//!
//! Nothing signs these keys, so they are the plane's own even where its root is imported. Verifiers
//! acknowledge nothing, so the steps go by the clock.

use std::time::{Duration, SystemTime};

use borough_config::JwtIssuer;
use serde::{Deserialize, Serialize};

use super::profile::BACKDATING;
use crate::jwt::{JWT_LIFETIME, JwtKey, JwtSigner, MAX_JWT_KEYS};

/// How long verifiers may go on using the keys that they have cached.
const NOTICE: Duration = Duration::from_secs(24 * 3600);
/// Even a forced key waits this long, so that every replica and connected proxy has it.
const FORCED_NOTICE: Duration = Duration::from_secs(10);
/// The last token's life, and room for a verifier whose clock is behind.
const RETIREMENT: Duration = JWT_LIFETIME.saturating_add(BACKDATING);
/// It leaves room for the signing key and the next.
const MAX_RETIRING: usize = MAX_JWT_KEYS - 2;

/// This is also the stored form.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct JwtKeys {
    /// `None` in a CA that is new, or that a release without JWT keys has stored.
    pub(super) signing: Option<JwtSigner>,
    pub(super) next: Option<Next>,
    /// The oldest first. Their private keys are gone.
    pub(super) retiring: Vec<Retiring>,
    /// When the newest key was made, which is the next one if there is one.
    #[serde(default, with = "humantime_serde")]
    last_made: Option<SystemTime>,
    pub(super) hosted_copy: Option<HostedCopy>,
    /// The IDs of the keys in the last backup.
    pub(super) backed_up: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Next {
    pub(super) key: JwtSigner,
    #[serde(with = "humantime_serde")]
    forced: Option<SystemTime>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Retiring {
    pub(super) key: JwtKey,
    #[serde(with = "humantime_serde")]
    pub(super) until: SystemTime,
}

/// What the admin last wrote out, to host at the issuer's URL. The plane goes by this record and never
/// dials that URL.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HostedCopy {
    pub issuer: JwtIssuer,
    pub key_ids: Vec<String>,
    #[serde(with = "humantime_serde")]
    pub written: SystemTime,
}

/// A step that the JWT keys took.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JwtChange {
    Made,
    Used,
    Retired,
}

impl JwtKeys {
    pub(super) fn is_empty(&self) -> bool {
        self.published().next().is_none() && self.hosted_copy.is_none()
    }

    /// All that count: the one in use, then any that is coming or going.
    pub(super) fn published(&self) -> impl Iterator<Item = &JwtKey> {
        let signers = self.signing.iter().chain(self.next.iter().map(|next| &next.key));
        signers.map(|signer| &signer.public).chain(self.retiring.iter().map(|old| &old.key))
    }

    /// Makes a key that signs at once, since there is no other to sign in the meantime.
    pub(super) fn start(&mut self, now: SystemTime) -> Result<(), rcgen::Error> {
        self.signing = Some(self.make_key(now)?);
        Ok(())
    }

    /// Takes the step that is due, if one is.
    pub(super) fn advance(
        &mut self,
        issuer: &JwtIssuer,
        now: SystemTime,
    ) -> Result<Option<JwtChange>, rcgen::Error> {
        if self.signing.is_none() {
            self.start(now)?;
            return Ok(Some(JwtChange::Made));
        }
        if let Some(index) = self.retiring.iter().position(|old| old.until <= now) {
            self.retiring.remove(index);
            return Ok(Some(JwtChange::Retired));
        }
        let is_due = self.use_time(issuer).is_some_and(|time| time <= now);
        let has_room = self.retiring.len() < MAX_RETIRING;
        let Some(next) = self.next.take_if(|_| is_due && has_room) else { return Ok(None) };
        let old = self.signing.replace(next.key);
        self.retiring.extend(old.map(|old| Retiring { key: old.public, until: now + RETIREMENT }));
        Ok(Some(JwtChange::Used))
    }

    /// Publishes a successor, unless one is waiting already.
    pub(super) fn rotate(&mut self, force: bool, now: SystemTime) -> Result<(), rcgen::Error> {
        let mut next = match self.next.take() {
            Some(next) => next,
            None => Next { key: self.make_key(now)?, forced: None },
        };
        next.forced = next.forced.or(force.then_some(now));
        self.next = Some(next);
        Ok(())
    }

    /// When the next key starts to sign. `None` while the hosted copy lacks it: no key expires, so
    /// waiting does no harm, and going on would have every token refused.
    pub(super) fn use_time(&self, issuer: &JwtIssuer) -> Option<SystemTime> {
        let next = self.next.as_ref()?;
        let fetchable_since = match self.copy_at(issuer) {
            Some(copy) => copy.has(&next.key.public).then_some(copy.written),
            None => self.last_made,
        };
        let forced = next.forced.map(|forced| forced + FORCED_NOTICE);
        fetchable_since.map(|since| since + NOTICE).into_iter().chain(forced).min()
    }

    /// When the newest key was made, if verifiers may not have fetched it yet.
    pub(super) fn recently_made(&self, now: SystemTime) -> Option<SystemTime> {
        self.last_made.filter(|made| now < *made + NOTICE)
    }

    /// A copy for an earlier issuer is of no use to anyone.
    pub(super) fn copy_at(&self, issuer: &JwtIssuer) -> Option<&HostedCopy> {
        self.hosted_copy.as_ref().filter(|copy| copy.issuer == *issuer)
    }

    /// Writing the same keys again does not make the next one wait longer.
    pub(super) fn note_copy(&mut self, issuer: &JwtIssuer, key_ids: &[String], now: SystemTime) {
        let key_ids = Vec::from_iter(key_ids.iter().take(MAX_JWT_KEYS).cloned());
        if !self.copy_at(issuer).is_some_and(|copy| copy.lists_exactly(&key_ids)) {
            self.hosted_copy = Some(HostedCopy { issuer: issuer.clone(), key_ids, written: now });
        }
    }

    pub(super) fn note_backup(&mut self) {
        self.backed_up = self.published().map(|key| key.id().to_owned()).collect();
    }

    /// For the keys of a backup, which give way to later ones of the same CA. Verifiers have dropped a key
    /// that was retired since, and would refuse all that it signed.
    pub(super) fn give_way_to_later(&mut self, known: &Self) {
        if known.last_made >= self.last_made {
            *self = Self { backed_up: std::mem::take(&mut self.backed_up), ..known.clone() };
        }
    }

    fn make_key(&mut self, now: SystemTime) -> Result<JwtSigner, rcgen::Error> {
        self.last_made = Some(now);
        JwtSigner::generate()
    }
}

impl HostedCopy {
    /// In whichever order.
    pub fn lists_exactly(&self, key_ids: &[String]) -> bool {
        self.key_ids.len() == key_ids.len() && key_ids.iter().all(|id| self.key_ids.contains(id))
    }

    pub(super) fn has(&self, key: &JwtKey) -> bool {
        self.key_ids.iter().any(|id| id == key.id())
    }
}
