//! Reconciles the stored CA: runs its admin's commands, and takes the steps of a rotation.
//!
//! Every step starts by reading the Secret and writes only if that is unchanged, so neither a crash
//! nor another replica can leave it half done. What a step stores also goes to the [`CaCopy`], from
//! which a Secret that is found empty is filled again.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use borough_cluster::{CaSecret, CaStore, SecretData};
use borough_config::{AUDIT_TARGET, Role};
use borough_pki::{
    Authority, StoredCaError,
    ca::{
        AckStatus, AdminCommand, Change, CommandError, Concern, ImportError, Intermediate, Report,
        Settings,
    },
};

use super::copy::CaCopy;

const MAX_REFUSALS: usize = 16;
/// How long after a start no root is retired while some have not acknowledged. A forced deadline
/// can pass while the plane is down, and proxies need time to reconnect.
const SETTLING_TIME: Duration = Duration::from_secs(10);
/// How long after a command the status lists those who lack the roots. Listing them at all times
/// would cost a write for every pod that starts.
const LIST_HOLDOUTS_AFTER_COMMAND: Duration = Duration::from_secs(3600);

pub(crate) struct CaReconciler {
    settings: Settings,
    store: Arc<dyn CaStore>,
    copy: CaCopy,
    /// The plane has had a CA before, so an empty Secret is a loss and not a first start.
    had_ca: bool,
    /// When this is false, the reconciler only reads what another replica stores.
    is_writing: bool,
    /// The last valid CA, with the document that it was read from.
    known: Option<(Arc<Authority>, Vec<u8>)>,
    followed: Option<(SecretData, Intermediate)>,
    /// The problems that the last step met.
    faults: Vec<Concern>,
    refused: VecDeque<(String, String)>,
    lists_holdouts_until: SystemTime,
    settled_at: Option<SystemTime>,
    logged: Vec<Concern>,
    written: Option<Report>,
}

/// Why no CA can be loaded from the Secret.
#[derive(Debug, thiserror::Error)]
enum LoadError {
    #[error("does not exist")]
    Missing,
    #[error("is empty, though this plane had a CA")]
    Empty,
    #[error("holds a CA that cannot be used: {0}")]
    Damaged(#[from] StoredCaError),
    #[error("holds the CA of the trust domain {0}")]
    OtherDomain(String),
}

impl LoadError {
    /// Whether the Secret holds nobody's CA, so that the copy may stand in for it.
    fn is_loss(&self) -> bool {
        self.may_be_repaired() && !matches!(self, Self::OtherDomain(_))
    }

    /// A later release's CA is never replaced, not even when its admin asks for that.
    fn may_be_repaired(&self) -> bool {
        !matches!(self, Self::Damaged(error) if error.is_later_version())
    }
}

impl CaReconciler {
    pub(crate) fn new(settings: Settings, store: Arc<dyn CaStore>, had_ca: bool) -> Self {
        Self {
            copy: CaCopy::new(&settings.plane, store.clone()),
            settings,
            store,
            had_ca,
            is_writing: true,
            known: None,
            followed: None,
            faults: Vec::new(),
            refused: VecDeque::new(),
            lists_holdouts_until: UNIX_EPOCH,
            settled_at: None,
            logged: Vec::new(),
            written: None,
        }
    }

    pub(crate) fn set_writing(&mut self, is_writing: bool) {
        self.is_writing = is_writing;
        if !is_writing {
            self.written = None;
        }
    }

    /// The last valid CA. It stays available even if the Secret is lost.
    pub(crate) fn authority(&self) -> Option<Arc<Authority>> {
        self.known.as_ref().map(|(authority, _)| authority.clone())
    }

    /// Why the CA has no copy that is up to date.
    pub(crate) fn copy_error(&self) -> Option<&str> {
        self.copy.error()
    }

    /// Takes one step, with one change at most. Returns whether another step should follow at once.
    pub(crate) async fn step(&mut self, acks: Option<&[AckStatus]>, now: SystemTime) -> bool {
        self.faults.clear();
        self.try_step(acks, whole_seconds(now)).await.unwrap_or_else(|fault| {
            self.faults.push(fault);
            false
        })
    }

    /// Logs and stores the CA's status, and returns what is wrong.
    pub(crate) async fn report(
        &mut self,
        acks: Option<&[AckStatus]>,
        now: SystemTime,
    ) -> Vec<Concern> {
        let mut report = Report::new(whole_seconds(now));
        report.concerns.clone_from(&self.faults);
        report
            .orders
            .extend(self.refused.iter().map(|(id, cause)| (id.clone(), Some(cause.clone()))));
        if let Some(ca) = self.authority() {
            let lists_holdouts =
                now < self.lists_holdouts_until || ca.rotation(&self.settings).is_some();
            let behind = acks.filter(|_| lists_holdouts).map(|acks| ca.holdouts(acks, now));
            report.ca = Some(ca.summary(&self.settings, behind, now));
            report.concerns.extend(ca.concerns(&self.settings, now));
            report.orders.extend(ca.applied_orders().iter().map(|id| (id.clone(), None)));
        }

        let mut concerns = report.concerns.clone();
        let is_current = self.written.clone().is_some_and(|mut written| {
            let observed = std::mem::replace(&mut written.observed, report.observed);
            written == report && now < observed + Report::REFRESH
        });
        if !is_current && self.is_writing {
            match self.store_report(&report).await {
                Ok(()) => self.written = Some(report),
                Err(concern) => concerns.push(concern),
            }
        }
        for Concern { is_failure, detail, remedy } in
            concerns.iter().filter(|concern| !self.logged.contains(concern))
        {
            if *is_failure {
                tracing::error!("{detail}. {remedy}")
            } else {
                tracing::warn!("{detail}. {remedy}")
            }
        }
        self.logged.clone_from(&concerns);
        concerns
    }

    async fn store_report(&self, report: &Report) -> Result<(), Concern> {
        let failed = |error| Concern::warning(error, REINSTALL);
        let stored = self.store.read_report().await.map_err(failed)?;
        if stored.is_some_and(|stored| Report::is_later_version(&stored)) {
            let name = self.settings.plane.object_name(Role::Ca);
            return Err(Concern::warning(
                format!(
                    "the ConfigMap {name} holds a later release's status, so it is left as it is"
                ),
                "Install the release that wrote it, or remove the ConfigMap's data.",
            ));
        }
        self.store.write_report(&report.to_bytes()).await.map_err(failed)
    }

    async fn try_step(
        &mut self,
        acks: Option<&[AckStatus]>,
        now: SystemTime,
    ) -> Result<bool, Concern> {
        let secret =
            self.store.read_ca().await.map_err(|error| Concern::warning(error, REINSTALL))?;
        let stored = match &secret {
            Some(secret) => self.load(secret.ca.as_deref()),
            None => Err(LoadError::Missing),
        };
        let fallback = match &stored {
            Err(error) if error.is_loss() => self.fall_back().await?,
            _ => None,
        };
        let secret = secret.ok_or_else(|| self.explain(&LoadError::Missing))?;
        if let (Ok(_), Some(document)) = (&stored, &secret.ca) {
            self.copy.update(document, self.is_writing, now).await;
        }
        let is_first_start = secret.ca.is_none() && !self.had_ca;
        if !self.is_writing {
            self.read_issuer_secret(now).await;
            if !secret.commands.is_empty() {
                self.lists_holdouts_until = now + LIST_HOLDOUTS_AFTER_COMMAND;
            }
            return match stored {
                Err(error) if !is_first_start => Err(self.explain(&error)),
                _ => Ok(false),
            };
        }

        if let Some(document) = fallback.filter(|_| self.should_put_back(&secret)) {
            return self.put_back(&secret, &document).await;
        }
        if let Some((id, bytes)) = secret.commands.first_key_value() {
            let command = AdminCommand::from_bytes(bytes);
            // On a first start, any command but a repair waits until the CA has been made.
            if !is_first_start || command.as_ref().is_ok_and(AdminCommand::is_repair) {
                self.lists_holdouts_until = now + LIST_HOLDOUTS_AFTER_COMMAND;
                let name =
                    command.as_ref().map_or_else(|_| "unknown".to_owned(), ToString::to_string);
                let outcome = self.run_command(id, command, &stored, is_first_start, now).await?;
                return self.finish_command(&secret, id, &name, outcome, acks, now).await;
            }
        }
        self.advance(&secret, stored, is_first_start, acks, now).await
    }

    /// Finds the latest CA outside the Secret, in memory or in the copy, and returns its document.
    /// A copy that cannot be used is returned too: it shows that this is no first start.
    async fn fall_back(&mut self) -> Result<Option<Vec<u8>>, Concern> {
        let known = self.known.clone();
        let in_memory = known.as_ref().map(|(_, document)| document.clone());
        let copied = match self.copy.read().await {
            Ok(Some(copied)) => copied,
            // Going on could make a new CA while the old one is in the copy.
            Err(error) if known.is_none() => return Err(Concern::failure(error, REINSTALL)),
            _ => return Ok(in_memory),
        };
        let is_later =
            known.is_none_or(|(ca, document)| self.copy.is_later(&copied, &ca, &document));
        let is_taken = is_later && self.load(Some(&copied)).is_ok();
        Ok(if is_taken { Some(copied) } else { in_memory.or(Some(copied)) })
    }

    /// An empty Secret is filled before any command is run, so that a restore discards no CA without
    /// `--replace`. The exception is the command that asks for just this, which must get its answer.
    fn should_put_back(&self, secret: &CaSecret) -> bool {
        let first = secret.commands.values().next().map(|bytes| AdminCommand::from_bytes(bytes));
        secret.ca.is_none() && !matches!(first, Some(Ok(AdminCommand::WriteBack)))
    }

    async fn put_back(&self, secret: &CaSecret, document: &[u8]) -> Result<bool, Concern> {
        let written = self.store.write_ca(secret, Some(document), None).await;
        if written.map_err(|error| Concern::failure(error, REINSTALL))? {
            let change = "put the CA back into its empty Secret";
            tracing::info!(target: AUDIT_TARGET, event = "ca", outcome = "changed", change);
        }
        Ok(true)
    }

    /// Returns the CA that the command leads to, or the reason to give its sender for refusing it.
    /// With a `Concern`, the command is neither done nor refused.
    async fn run_command(
        &mut self,
        id: &str,
        command: Result<AdminCommand, CommandError>,
        stored: &Result<Arc<Authority>, LoadError>,
        is_first_start: bool,
        now: SystemTime,
    ) -> Result<Result<Authority, String>, Concern> {
        if let (Ok(command), Err(error)) = (&command, stored)
            && !(command.is_repair() && error.may_be_repaired())
        {
            let Concern { detail, remedy, .. } = self.explain(error);
            return Ok(Err(format!("{detail}. {remedy}")));
        }
        let is_compromise = matches!(command, Ok(AdminCommand::Compromised));
        let mut ca = match command.and_then(|command| self.execute(id, &command, stored, now)) {
            Ok(ca) => ca,
            // The command stays in the Secret. Without it, the next step would make a new CA.
            Err(refusal @ CommandError::OtherDomain(..)) if is_first_start => {
                return Err(Concern::failure(refusal, "Install with the backup's --trust-domain."));
            }
            Err(refusal) => return Ok(Err(refusal.to_string())),
        };
        // The followed Secret's key is disowned too. A plane that has lost its CA has no record
        // that it used that key.
        if is_compromise && let Some(followed) = self.read_issuer_secret(now).await {
            ca.disown(&followed);
        }
        Ok(Ok(ca))
    }

    /// Makes the first CA, or takes the step of renewal or rotation that is due.
    async fn advance(
        &mut self,
        secret: &CaSecret,
        stored: Result<Arc<Authority>, LoadError>,
        is_first_start: bool,
        acks: Option<&[AckStatus]>,
        now: SystemTime,
    ) -> Result<bool, Concern> {
        let followed = self.read_issuer_secret(now).await;
        let is_settling = acks.is_none_or(|acks| {
            let until = *self.settled_at.get_or_insert(now + SETTLING_TIME);
            now < until && stored.as_ref().is_ok_and(|ca| !ca.holdouts(acks, now).is_empty())
        });
        let cannot_sign =
            |error| Concern::failure(error, "Restart the plane, and report this if it lasts.");
        let domain = self.settings.trust_domain.clone();
        let (ca, change) = match (stored, &followed) {
            (Ok(ca), _) => {
                let next = ca.advance(&self.settings, followed.as_ref(), acks, now);
                match next.map_err(cannot_sign)? {
                    Some((_, Change::Retired(_))) if is_settling => return Ok(false),
                    Some((ca, change)) => (ca, change.to_string()),
                    None => return Ok(false),
                }
            }
            (Err(error), _) if !is_first_start => return Err(self.explain(&error)),
            (_, Some(intermediate)) => (
                Authority::with_intermediate(domain, intermediate),
                format!("imported the root {}", intermediate.fingerprint()),
            ),
            _ if self.settings.issuer_secret.is_some() => return Ok(false),
            _ => {
                let ca = Authority::with_own_root(domain, &self.settings.lifetimes, now)
                    .map_err(cannot_sign)?;
                let change = format!("made the root {}", ca.signing_root());
                (ca, change)
            }
        };
        if self.write(secret, Some(&ca), None).await? {
            tracing::info!(target: AUDIT_TARGET, event = "ca", outcome = "changed", change);
        }
        Ok(true)
    }

    fn execute(
        &self,
        id: &str,
        command: &AdminCommand,
        stored: &Result<Arc<Authority>, LoadError>,
        now: SystemTime,
    ) -> Result<Authority, CommandError> {
        let is_stored = matches!(
            stored,
            Ok(_) | Err(LoadError::OtherDomain(_) | LoadError::Damaged(StoredCaError::Version(_)))
        );
        command.carry_out(id, self.authority().as_deref(), is_stored, &self.settings, now)
    }

    async fn finish_command(
        &mut self,
        secret: &CaSecret,
        id: &str,
        command: &str,
        outcome: Result<Authority, String>,
        acks: Option<&[AckStatus]>,
        now: SystemTime,
    ) -> Result<bool, Concern> {
        self.refused.retain(|(other, _)| other != id);
        if let Err(cause) = &outcome {
            self.refused.push_front((id.to_owned(), cause.clone()));
            self.refused.truncate(MAX_REFUSALS);
            // The refusal is stored before the command is removed. A crash in between would
            // otherwise leave the admin with no answer.
            self.report(acks, now).await;
        }
        if self.write(secret, outcome.as_ref().ok(), Some(id)).await? {
            let root = outcome.as_ref().ok().map(|ca| ca.signing_root().to_string());
            let reason = outcome.err();
            let outcome = if reason.is_none() { "done" } else { "refused" };
            tracing::info!(target: AUDIT_TARGET, event = "ca", outcome, order = command, root, reason);
        }
        Ok(true)
    }

    async fn write(
        &mut self,
        secret: &CaSecret,
        ca: Option<&Authority>,
        done: Option<&str>,
    ) -> Result<bool, Concern> {
        let document = ca.map(Authority::to_stored);
        let written = self.store.write_ca(secret, document.as_deref(), done).await;
        let is_written = written.map_err(|error| Concern::failure(error, REINSTALL))?;
        if let Some((ca, document)) = ca.zip(document).filter(|_| is_written) {
            self.remember(ca.clone(), document);
        }
        Ok(is_written)
    }

    fn load(&mut self, document: Option<&[u8]>) -> Result<Arc<Authority>, LoadError> {
        let document = document.ok_or(LoadError::Empty)?;
        if let Some((ca, _)) = self.known.as_ref().filter(|(_, known)| known == document) {
            return Ok(ca.clone());
        }
        self.had_ca = true;
        let ca = Authority::from_stored(document)?;
        if *ca.trust_domain() != self.settings.trust_domain {
            return Err(LoadError::OtherDomain(ca.trust_domain().to_string()));
        }
        Ok(self.remember(ca, document.to_vec()))
    }

    fn remember(&mut self, ca: Authority, document: Vec<u8>) -> Arc<Authority> {
        self.had_ca = true;
        self.known.insert((Arc::new(ca), document)).0.clone()
    }

    /// Reads the intermediate CA from the issuer Secret, if one is configured. A problem with it is
    /// recorded as a fault, and leaves the CA as it is.
    async fn read_issuer_secret(&mut self, now: SystemTime) -> Option<Intermediate> {
        let name = &self.settings.issuer_secret.clone()?;
        let read = async {
            let data = self.store.read_secret(name).await.map_err(|error| error.to_string())?;
            let known = self
                .followed
                .take()
                .filter(|(known, intermediate)| *known == data && now < intermediate.expiry());
            let intermediate = known.map_or_else(
                || self.read_intermediate(&data, now),
                |(_, intermediate)| Ok(intermediate),
            );
            let intermediate = intermediate
                .map_err(|cause| format!("the Secret {name} cannot be used: {cause}"))?;
            if self.authority().is_some_and(|ca| ca.has_disowned(&intermediate)) {
                return Err(format!("the key in the Secret {name} was declared compromised"));
            }
            Ok(self.followed.insert((data, intermediate)).1.clone())
        };
        let outcome: Result<_, String> = read.await;
        let remedy = "It must hold a CA's certificate as tls.crt, and its key as tls.key.";
        let is_failure = self.known.is_none();
        outcome
            .map_err(|cause| {
                self.faults.push(Concern { is_failure, ..Concern::warning(cause, remedy) })
            })
            .ok()
    }

    fn read_intermediate(
        &self,
        data: &SecretData,
        now: SystemTime,
    ) -> Result<Intermediate, String> {
        let text =
            |key| data.get(key).map(|bytes| encoding_rs::UTF_8.decode(bytes).0).unwrap_or_default();
        let certificates = format!("{}\n{}", text("tls.crt"), text("ca.crt"));
        // These two errors quote the current time, so they are reworded. They would otherwise be
        // logged and stored again at every step.
        Intermediate::read(&certificates, &text("tls.key"), &self.settings.trust_domain, now)
            .map_err(|error| match error {
                ImportError::Expired(..) => "the certificate has expired".to_owned(),
                ImportError::Early(..) => "the certificate is not valid yet".to_owned(),
                other => other.to_string(),
            })
    }

    fn explain(&self, error: &LoadError) -> Concern {
        let command = |arguments| self.settings.plane.ca_command(arguments);
        let remedy = match error {
            LoadError::Missing if !self.had_ca => REINSTALL.to_owned(),
            LoadError::OtherDomain(domain) => {
                format!("Install with --trust-domain {domain}, or install a plane of another name.")
            }
            LoadError::Damaged(StoredCaError::Version(_)) => {
                "Install the release that wrote it.".to_owned()
            }
            _ if self.known.is_some() => {
                format!(
                    "The plane still has the CA. Store it again with: {}",
                    command("restore --from-plane")
                )
            }
            _ => format!(
                "Restore it with `{}`. With no backup, make a new CA: {}",
                command("restore FILE"),
                command("rotate --compromised")
            ),
        };
        Concern::failure(
            format!("the Secret {} {error}", self.settings.plane.object_name(Role::Ca)),
            remedy,
        )
    }
}

const REINSTALL: &str =
    "If a right or an object is missing, apply the output of `borough install` again.";

/// Rounds down to seconds, which is the precision of a certificate's dates.
fn whole_seconds(time: SystemTime) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs())
}
