//! What a plane's admin can tell its CA to do.
//!
//! A command is put in the CA's Secret, and the write that carries it out also removes it. So it
//! runs once, and the admin's machine never sees a key of the plane.

use std::{fmt, time::SystemTime};

use borough_config::{JwtIssuer, MAX_REVOCATIONS, Revocation, SecretName, TrustDomain};
use serde::{Deserialize, Serialize};

use super::{
    Anchor, Authority, ImportError, Intermediate, IssueError, Revoked, Settings, StoredCaError,
};
use crate::Fingerprint;

const MAX_APPLIED: usize = 16;
const MAX_DISOWNED: usize = 128;

/// A command for the CA. It has no `Debug`, since two of its cases hold keys.
#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "order", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum AdminCommand {
    /// Starts a rotation of the root, or joins the one under way.
    Rotate {
        force: bool,
        own_root: bool,
    },
    RotateIssuer,
    /// Publishes a new JWT key, unless one is waiting already.
    RotateJwtKey {
        force: bool,
    },
    /// Starts a new line of roots, and drops every JWT key.
    Compromised,
    Import {
        certificates: String,
        key: String,
    },
    Revoke {
        revocation: Revocation,
        pod: Option<String>,
    },
    Lift {
        revocation: Revocation,
    },
    /// `ca` is a stored document.
    Restore {
        ca: String,
        replace: bool,
    },
    /// Stores the CA that the plane has in memory.
    WriteBack,
    NoteBackup {
        root: Fingerprint,
    },
    /// These JWT keys were written out, to be hosted at the issuer's URL.
    NoteHostedCopy {
        issuer: JwtIssuer,
        key_ids: Vec<String>,
    },
}

#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    #[error("the order cannot be read; use the CLI of the plane's release")]
    Unreadable,
    #[error(
        "the plane follows the Secret {0}; replace what is in that, or install without --issuer-secret"
    )]
    Followed(SecretName),
    #[error(
        "the CA is imported; import its successor, or leave that PKI with `ca rotate --own-root`"
    )]
    Imported,
    #[error("a rotation is under way; wait for it, or end it with `ca rotate --force`")]
    Busy,
    #[error("the root has expired; make a new one with `ca rotate`")]
    Expired,
    #[error("the backup's root has expired, and the plane's has not")]
    ExpiredBackup,
    #[error("the certificate has less than a leaf lifetime left")]
    Fleeting,
    #[error("that key was declared compromised")]
    Disowned,
    #[error(
        "a plane can have {MAX_REVOCATIONS} revocations; lift those of pods that are long gone"
    )]
    TooMany,
    #[error("{0} is not revoked")]
    NotRevoked(Revocation),
    #[error("the Secret holds a CA already; to discard that one, give --replace")]
    Occupied,
    #[error("the Secret's CA is sound, and needs no repair")]
    Sound,
    #[error("the plane has started since its CA was lost, and does not have it")]
    Forgotten,
    #[error("the backup is of the trust domain {0}, and the plane was installed with {1}")]
    OtherDomain(TrustDomain, TrustDomain),
    #[error("the backup's CA cannot be used: {0}")]
    Backup(#[from] StoredCaError),
    #[error(transparent)]
    Import(#[from] ImportError),
    #[error(transparent)]
    Issue(#[from] IssueError),
}

impl AdminCommand {
    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("it has no map")
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, CommandError> {
        serde_json::from_slice(bytes).or(Err(CommandError::Unreadable))
    }

    /// Whether it can be carried out when the stored CA is lost.
    pub fn is_repair(&self) -> bool {
        matches!(self, Self::Compromised | Self::Restore { .. } | Self::WriteBack)
    }

    /// The CA after this order. `known` is the stored one or, if that is lost, the one in memory.
    /// `is_stored` says that the Secret holds a CA which nobody has agreed to lose.
    pub fn carry_out(
        &self,
        id: &str,
        known: Option<&Authority>,
        is_stored: bool,
        settings: &Settings,
        now: SystemTime,
    ) -> Result<Authority, CommandError> {
        let mut ca = match self {
            Self::Compromised => start_afresh(known, settings, now)?,
            Self::Restore { replace: false, .. } if is_stored => {
                return Err(CommandError::Occupied);
            }
            Self::Restore { ca, .. } => restore(ca, known, settings, now)?,
            Self::WriteBack if is_stored => return Err(CommandError::Sound),
            _ => self.change(known.ok_or(CommandError::Forgotten)?.clone(), settings, now)?,
        };
        // The key comes with the same write, so that no app is ever sent a bundle without one.
        if ca.jwt.signing.is_none() {
            ca.jwt.start(now).map_err(IssueError::from)?;
        }
        keep_latest(&mut ca.applied, [id.to_owned()], MAX_APPLIED);
        Ok(ca)
    }

    fn change(
        &self,
        mut ca: Authority,
        settings: &Settings,
        now: SystemTime,
    ) -> Result<Authority, CommandError> {
        let unless_followed = || {
            settings
                .issuer_secret
                .clone()
                .map_or(Ok(()), |secret| Err(CommandError::Followed(secret)))
        };
        let has_expired = now >= ca.root_expiry();
        match self {
            Self::Rotate { force, own_root } => {
                let is_under_way = ca.next.is_some() || (!ca.retiring.is_empty() && !has_expired);
                if !is_under_way {
                    unless_followed()?;
                    if ca.root.imported.is_some() && !own_root {
                        return Err(CommandError::Imported);
                    }
                    ca.publish(Anchor::generate(&ca.trust_domain, &settings.lifetimes, now)?, now)?;
                } else if *own_root
                    && ca.next.as_ref().map_or(&ca.root, |next| &next.root).imported.is_some()
                {
                    return Err(CommandError::Busy);
                }
                let steps = ca.next.iter_mut().map(|next| &mut next.forced);
                for forced in steps.chain(ca.retiring.iter_mut().map(|old| &mut old.forced)) {
                    *forced = forced.or(force.then_some(now));
                }
            }
            Self::RotateIssuer => {
                unless_followed()?;
                match ca.issuer {
                    None => return Err(CommandError::Imported),
                    Some(_) if has_expired => return Err(CommandError::Expired),
                    Some(_) => ca.renew_issuer(&settings.lifetimes, now)?,
                };
            }
            Self::RotateJwtKey { force } => {
                ca.jwt.rotate(*force, now).map_err(IssueError::from)?;
                ca.count_change(now);
            }
            Self::Import { certificates, key } => {
                unless_followed()?;
                let intermediate = Intermediate::read(certificates, key, &ca.trust_domain, now)?;
                if ca.has_disowned(&intermediate) {
                    return Err(CommandError::Disowned);
                }
                if intermediate.expiry() < now + settings.lifetimes.leaf {
                    return Err(CommandError::Fleeting);
                }
                let root = intermediate.0;
                if ca.next.as_ref().map_or(&ca.root, |next| &next.root).certificate()
                    != root.certificate()
                {
                    if !ca.has_room(now) || ca.root.certificate() == root.certificate() {
                        return Err(CommandError::Busy);
                    }
                    ca.publish(root, now)?;
                }
            }
            Self::Revoke { revocation, pod } => {
                ca.revoked
                    .entry(revocation.clone())
                    .or_insert(Revoked { since: now, pod: pod.clone() });
                if ca.revoked.len() > MAX_REVOCATIONS {
                    return Err(CommandError::TooMany);
                }
            }
            Self::Lift { revocation } => {
                ca.revoked
                    .remove(revocation)
                    .ok_or_else(|| CommandError::NotRevoked(revocation.clone()))?;
            }
            Self::NoteBackup { root } => {
                ca.backed_up = Some(*root);
                ca.jwt.note_backup();
            }
            Self::NoteHostedCopy { issuer, key_ids } => ca.jwt.note_copy(issuer, key_ids, now),
            Self::WriteBack | Self::Compromised | Self::Restore { .. } => {}
        }
        Ok(ca)
    }
}

impl Authority {
    pub fn disown(&mut self, intermediate: &Intermediate) {
        keep_latest(&mut self.disowned, [intermediate.0.certificate().key_digest()], MAX_DISOWNED);
    }

    pub fn applied_orders(&self) -> &[String] {
        &self.applied
    }
}

/// With an own root even where a Secret is followed: that one's key is among those given up.
fn start_afresh(
    known: Option<&Authority>,
    settings: &Settings,
    now: SystemTime,
) -> Result<Authority, CommandError> {
    let mut ca = Authority::with_own_root(settings.trust_domain.clone(), &settings.lifetimes, now)?;
    if let Some(known) = known {
        inherit(&mut ca, known);
        let keys = known
            .bridges
            .iter()
            .chain(known.counting())
            .map(|certificate| certificate.key_digest());
        keep_latest(&mut ca.disowned, keys.chain([known.lineage]), MAX_DISOWNED);
        ca.backed_up = known.backed_up;
    }
    ca.count_change(now);
    Ok(ca)
}

fn restore(
    stored: &str,
    known: Option<&Authority>,
    settings: &Settings,
    now: SystemTime,
) -> Result<Authority, CommandError> {
    let mut ca = Authority::from_stored(stored.as_bytes())?;
    if ca.trust_domain != settings.trust_domain {
        return Err(CommandError::OtherDomain(ca.trust_domain, settings.trust_domain.clone()));
    }
    ca.jwt.note_backup();
    if let Some(known) = known {
        let is_disowned = |name| known.disowned.contains(&name);
        if is_disowned(ca.lineage) || ca.counting().map(|root| root.key_digest()).any(is_disowned) {
            return Err(CommandError::Disowned);
        }
        if ca.root_expiry() <= now && now < known.root_expiry() {
            return Err(CommandError::ExpiredBackup);
        }
        // Within one line, the plane knows better what was lifted since.
        if ca.lineage == known.lineage {
            ca.revoked.clear();
            ca.jwt.give_way_to_later(&known.jwt);
        }
        inherit(&mut ca, known);
    }
    ca.backed_up = Some(ca.signing_root());
    ca.count_change(now);
    Ok(ca)
}

/// Replacing the keys lifts no revocation.
fn inherit(ca: &mut Authority, known: &Authority) {
    let earlier = std::mem::replace(&mut ca.revoked, known.revoked.clone());
    ca.revoked.extend(
        earlier
            .into_iter()
            .filter(|(revocation, _)| !known.revoked.contains_key(revocation))
            .take(MAX_REVOCATIONS.saturating_sub(known.revoked.len())),
    );
    keep_latest(&mut ca.disowned, known.disowned.clone(), MAX_DISOWNED);
    ca.applied.clone_from(&known.applied);
    ca.jwt.hosted_copy = known.jwt.hosted_copy.clone().or(ca.jwt.hosted_copy.take());
    ca.sequence = ca.sequence.max(known.sequence);
    ca.longest_leaf = ca.longest_leaf.max(known.longest_leaf);
}

fn keep_latest<T: PartialEq>(list: &mut Vec<T>, more: impl IntoIterator<Item = T>, limit: usize) {
    for item in more {
        list.retain(|listed| *listed != item);
        list.push(item);
    }
    list.drain(..list.len().saturating_sub(limit));
}

/// The command as the audit trail names it.
impl fmt::Display for AdminCommand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rotate { force: false, .. } => f.write_str("rotate"),
            Self::Rotate { force: true, .. } => f.write_str("rotate --force"),
            Self::RotateIssuer => f.write_str("rotate --issuer"),
            Self::RotateJwtKey { force: false } => f.write_str("rotate --jwt-key"),
            Self::RotateJwtKey { force: true } => f.write_str("rotate --jwt-key --force"),
            Self::Compromised => f.write_str("rotate --compromised"),
            Self::Import { .. } => f.write_str("import"),
            Self::Revoke { revocation, .. } => write!(f, "revoke {revocation}"),
            Self::Lift { revocation } => write!(f, "revoke --lift {revocation}"),
            Self::Restore { .. } => f.write_str("restore"),
            Self::WriteBack => f.write_str("restore --from-plane"),
            Self::NoteBackup { .. } => f.write_str("backup"),
            Self::NoteHostedCopy { .. } => f.write_str("oidc --dir"),
        }
    }
}
