//! What a plane says of its JWT keys. None of it is secret.

use std::time::SystemTime;

use borough_config::JwtIssuer;
use humantime::format_rfc3339_seconds as rfc3339;
use serde::{Deserialize, Serialize};

use super::{
    Settings,
    jwt_keys::{HostedCopy, JwtKeys},
};
use crate::jwt::JwtKey;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct JwtSummary {
    pub issuer: JwtIssuer,
    pub keys: Vec<DescribedJwtKey>,
    pub hosted_copy: Option<HostedCopy>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct DescribedJwtKey {
    pub role: JwtRole,
    /// When a next key starts to sign, or a retiring one goes. `None` for the signing key, and for a
    /// next key that waits for the hosted copy.
    #[serde(with = "humantime_serde")]
    pub until: Option<SystemTime>,
    pub jwk: JwtKey,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum JwtRole {
    Signing,
    Next,
    Retiring,
}

impl JwtSummary {
    pub fn next_key(&self) -> Option<&DescribedJwtKey> {
        self.keys.iter().find(|key| key.role == JwtRole::Next)
    }
}

impl JwtKeys {
    /// `None` while there is no key.
    pub(super) fn summary(&self, settings: &Settings) -> Option<JwtSummary> {
        let issuer = settings.issuer_of_jwts();
        let describe =
            |role, key: &JwtKey, until| DescribedJwtKey { role, until, jwk: key.clone() };
        let mut keys = vec![describe(JwtRole::Signing, &self.signing.as_ref()?.public, None)];
        if let Some(next) = &self.next {
            keys.push(describe(JwtRole::Next, &next.key.public, self.use_time(&issuer)));
        }
        for old in &self.retiring {
            keys.push(describe(JwtRole::Retiring, &old.key, Some(old.until)));
        }
        Some(JwtSummary { hosted_copy: self.copy_at(&issuer).cloned(), issuer, keys })
    }

    /// Why what is hosted at the issuer's URL must be written again, if it must.
    pub(super) fn copy_fault(&self, settings: &Settings, now: SystemTime) -> Option<String> {
        let issuer = settings.issuer_of_jwts();
        if issuer == JwtIssuer::of_plane(&settings.plane) {
            return None;
        }
        let Some(copy) = self.copy_at(&issuer) else {
            // There may be a copy that was never noted, or whose note an earlier release has dropped.
            let made = rfc3339(self.recently_made(now)?);
            return Some(format!(
                "a JWT key was made at {made}, and any copy at {issuer} needs it"
            ));
        };
        let is_published = |id: &String| self.published().any(|key| key.id() == id);
        let lacks_signing = !copy.has(&self.signing.as_ref()?.public);
        let has_withdrawn = !copy.key_ids.iter().all(is_published);
        let fault = match (lacks_signing, has_withdrawn) {
            (true, true) => {
                "lacks the JWT key in use, and still vouches for one that was withdrawn"
            }
            (true, false) => "lacks the JWT key in use, so its verifiers refuse every token",
            (false, true) => "still vouches for a JWT key that was withdrawn",
            (false, false) if copy.has(&self.next.as_ref()?.key.public) => return None,
            (false, false) => "lacks the next JWT key",
        };
        Some(format!("the copy that was last written for {issuer} {fault}"))
    }

    /// Whether the last backup lacks the key in use. One with no keys at all counts only beside a hosted
    /// copy, so that an upgrade brings no warning to those who use no tokens.
    pub(super) fn has_outgrown_backup(&self) -> bool {
        let is_missing = |key: &JwtKey| self.backed_up.iter().all(|id| id != key.id());
        let counts = !self.backed_up.is_empty() || self.hosted_copy.is_some();
        counts && self.signing.as_ref().is_some_and(|signing| is_missing(&signing.public))
    }
}
