//! Moves the stored CA on: carries out its admin's orders, and takes the steps of rotation.
//!
//! Every step starts by reading the Secret and writes only if that is unchanged, so neither a crash
//! nor another replica can leave it half done.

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

const MAX_REFUSALS: usize = 16;
/// A forced deadline can pass while the plane is down. Proxies get this long to come back first.
const SETTLING_TIME: Duration = Duration::from_secs(10);
/// At other times, reporting who is behind would cost a write for every pod that starts.
const WATCHFUL_AFTER_ORDER: Duration = Duration::from_secs(3600);

pub(super) struct Keeper {
    settings: Settings,
    store: Arc<dyn CaStore>,
    /// An empty Secret is then a loss, and not a first start.
    had_ca: bool,
    /// Else it only follows what another replica stores.
    is_writing: bool,
    /// The last sound CA, with the document that it was read from.
    known: Option<(Arc<Authority>, Vec<u8>)>,
    followed: Option<(SecretData, Intermediate)>,
    /// What the last step ran into.
    faults: Vec<Concern>,
    refused: VecDeque<(String, String)>,
    watchful_until: SystemTime,
    settled_at: Option<SystemTime>,
    logged: Vec<Concern>,
    written: Option<Report>,
}

/// Why the Secret gives no CA.
#[derive(Debug, thiserror::Error)]
enum Loss {
    #[error("does not exist")]
    Missing,
    #[error("is empty, though this plane had a CA")]
    Empty,
    #[error("holds a CA that cannot be used: {0}")]
    Damaged(#[from] StoredCaError),
    #[error("holds the CA of the trust domain {0}")]
    OtherDomain(String),
}

impl Keeper {
    pub(super) fn new(settings: Settings, store: Arc<dyn CaStore>, had_ca: bool) -> Self {
        let (known, followed, faults, refused, logged, written) = Default::default();
        Self {
            settings,
            store,
            had_ca,
            is_writing: true,
            known,
            followed,
            faults,
            refused,
            watchful_until: UNIX_EPOCH,
            settled_at: None,
            logged,
            written,
        }
    }

    pub(super) fn set_writing(&mut self, is_writing: bool) {
        self.is_writing = is_writing;
        if !is_writing {
            self.written = None;
        }
    }

    /// It outlasts the loss of the Secret.
    pub(super) fn authority(&self) -> Option<Arc<Authority>> {
        self.known.as_ref().map(|(authority, _)| authority.clone())
    }

    /// Writes once at most, and says whether there may be more to do at once.
    pub(super) async fn step(&mut self, witnesses: Option<&[AckStatus]>, now: SystemTime) -> bool {
        self.faults.clear();
        self.try_step(witnesses, whole_seconds(now)).await.unwrap_or_else(|fault| {
            self.faults.push(fault);
            false
        })
    }

    /// Logs and stores how things stand, and returns what is wrong.
    pub(super) async fn report(
        &mut self,
        witnesses: Option<&[AckStatus]>,
        now: SystemTime,
    ) -> Vec<Concern> {
        let mut report = Report::new(whole_seconds(now));
        report.concerns.clone_from(&self.faults);
        report
            .orders
            .extend(self.refused.iter().map(|(id, cause)| (id.clone(), Some(cause.clone()))));
        if let Some(ca) = self.authority() {
            let is_watchful = now < self.watchful_until || ca.rotation(&self.settings).is_some();
            let behind = witnesses.filter(|_| is_watchful).map(|it| ca.holdouts(it, now));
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
            match self.store.write_report(&report.to_bytes()).await {
                Ok(()) => self.written = Some(report),
                Err(error) => concerns.push(Concern::warning(error, REINSTALL)),
            }
        }
        for Concern { is_failure, detail, remedy } in
            concerns.iter().filter(|it| !self.logged.contains(it))
        {
            match is_failure {
                true => tracing::error!("{detail}. {remedy}"),
                false => tracing::warn!("{detail}. {remedy}"),
            }
        }
        self.logged.clone_from(&concerns);
        concerns
    }

    async fn try_step(
        &mut self,
        witnesses: Option<&[AckStatus]>,
        now: SystemTime,
    ) -> Result<bool, Concern> {
        let secret =
            self.store.read_ca().await.map_err(|error| Concern::warning(error, REINSTALL))?;
        let secret = secret.ok_or_else(|| self.explain(&Loss::Missing))?;
        let stored = self.load(secret.ca.as_deref());
        let is_first_start = secret.ca.is_none() && !self.had_ca;
        if !self.is_writing {
            self.follow(now).await;
            if !secret.orders.is_empty() {
                self.watchful_until = now + WATCHFUL_AFTER_ORDER;
            }
            return stored
                .err()
                .filter(|_| !is_first_start)
                .map_or(Ok(false), |loss| Err(self.explain(&loss)));
        }

        let order = secret
            .orders
            .first_key_value()
            .map(|(id, bytes)| (id, AdminCommand::from_bytes(bytes)));
        let is_repair =
            |order: &Result<AdminCommand, _>| order.as_ref().is_ok_and(AdminCommand::is_repair);
        if let Some((id, order)) = order.filter(|(_, order)| !is_first_start || is_repair(order)) {
            self.watchful_until = now + WATCHFUL_AFTER_ORDER;
            let name = order.as_ref().map_or_else(|_| "unknown".to_owned(), ToString::to_string);
            let is_compromise = matches!(order, Ok(AdminCommand::Compromised));
            let mut outcome = match (order, &stored) {
                (Ok(order), Err(loss)) if !order.is_repair() => {
                    let Concern { detail, remedy, .. } = self.explain(loss);
                    Err(format!("{detail}. {remedy}"))
                }
                (order, _) => {
                    match order.and_then(|order| self.carry_out(id, &order, &stored, now)) {
                        // Were the order dropped, the next step would make a new CA.
                        Err(refusal @ CommandError::OtherDomain(..)) if is_first_start => {
                            return Err(Concern::failure(
                                refusal,
                                "Install with the backup's --trust-domain.",
                            ));
                        }
                        outcome => outcome.map_err(|refusal| refusal.to_string()),
                    }
                }
            };
            // A plane that has lost its CA does not know that it had this key too.
            if let (Ok(ca), true) = (&mut outcome, is_compromise)
                && let Some(followed) = self.follow(now).await
            {
                ca.disown(&followed);
            }
            return self.conclude(&secret, id, &name, outcome, witnesses, now).await;
        }

        let followed = self.follow(now).await;
        let is_settling = witnesses.is_none_or(|witnesses| {
            let until = *self.settled_at.get_or_insert(now + SETTLING_TIME);
            now < until && stored.as_ref().is_ok_and(|ca| !ca.holdouts(witnesses, now).is_empty())
        });
        let cannot_sign =
            |error| Concern::failure(error, "Restart the plane, and report this if it lasts.");
        let (domain, lifetimes) = (self.settings.trust_domain.clone(), &self.settings.lifetimes);
        let (ca, change) = match (stored, &followed) {
            (Ok(ca), _) => match ca
                .advance(&self.settings, followed.as_ref(), witnesses, now)
                .map_err(cannot_sign)?
            {
                Some((_, Change::Retired(_))) if is_settling => return Ok(false),
                Some((ca, change)) => (ca, change.to_string()),
                None => return Ok(false),
            },
            (Err(loss), _) if !is_first_start => return Err(self.explain(&loss)),
            (_, Some(it)) => (
                Authority::with_intermediate(domain, it),
                format!("imported the root {}", it.fingerprint()),
            ),
            _ if self.settings.issuer_secret.is_some() => return Ok(false),
            _ => {
                let ca = Authority::with_own_root(domain, lifetimes, now).map_err(cannot_sign)?;
                let change = format!("made the root {}", ca.signing_root());
                (ca, change)
            }
        };
        if self.write(&secret, Some(&ca), None).await? {
            tracing::info!(target: AUDIT_TARGET, event = "ca", outcome = "changed", change);
        }
        Ok(true)
    }

    fn carry_out(
        &self,
        id: &str,
        order: &AdminCommand,
        stored: &Result<Arc<Authority>, Loss>,
        now: SystemTime,
    ) -> Result<Authority, CommandError> {
        let is_stored = matches!(
            stored,
            Ok(_) | Err(Loss::OtherDomain(_) | Loss::Damaged(StoredCaError::Version(_)))
        );
        order.carry_out(id, self.authority().as_deref(), is_stored, &self.settings, now)
    }

    async fn conclude(
        &mut self,
        secret: &CaSecret,
        id: &str,
        order: &str,
        outcome: Result<Authority, String>,
        witnesses: Option<&[AckStatus]>,
        now: SystemTime,
    ) -> Result<bool, Concern> {
        self.refused.retain(|(other, _)| other != id);
        if let Err(cause) = &outcome {
            self.refused.push_front((id.to_owned(), cause.clone()));
            self.refused.truncate(MAX_REFUSALS);
            // Before the order goes, or a crash would leave its sender with no answer.
            self.report(witnesses, now).await;
        }
        if self.write(secret, outcome.as_ref().ok(), Some(id)).await? {
            let root = outcome.as_ref().ok().map(|ca| ca.signing_root().to_string());
            let (outcome, reason) =
                (if outcome.is_ok() { "done" } else { "refused" }, outcome.err());
            tracing::info!(target: AUDIT_TARGET, event = "ca", outcome, order, root, reason);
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

    fn load(&mut self, document: Option<&[u8]>) -> Result<Arc<Authority>, Loss> {
        let document = document.ok_or(Loss::Empty)?;
        if let Some((ca, _)) = self.known.as_ref().filter(|(_, known)| known == document) {
            return Ok(ca.clone());
        }
        self.had_ca = true;
        let ca = Authority::from_stored(document)?;
        if *ca.trust_domain() != self.settings.trust_domain {
            return Err(Loss::OtherDomain(ca.trust_domain().to_string()));
        }
        Ok(self.remember(ca, document.to_vec()))
    }

    fn remember(&mut self, ca: Authority, document: Vec<u8>) -> Arc<Authority> {
        self.had_ca = true;
        self.known.insert((Arc::new(ca), document)).0.clone()
    }

    /// What is wrong with the followed Secret is noted, and leaves the CA as it is.
    async fn follow(&mut self, now: SystemTime) -> Option<Intermediate> {
        let name = &self.settings.issuer_secret.clone()?;
        let read = async {
            let data = self.store.read_secret(name).await.map_err(|error| error.to_string())?;
            let known =
                self.followed.take().filter(|(known, it)| *known == data && now < it.expiry());
            let intermediate =
                known.map_or_else(|| self.read_intermediate(&data, now), |(_, it)| Ok(it));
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
        // These two name the time now, and would be news at every step.
        Intermediate::read(&certificates, &text("tls.key"), &self.settings.trust_domain, now)
            .map_err(|error| match error {
                ImportError::Expired(..) => "the certificate has expired".to_owned(),
                ImportError::Early(..) => "the certificate is not valid yet".to_owned(),
                other => other.to_string(),
            })
    }

    fn explain(&self, loss: &Loss) -> Concern {
        let command = |words| self.settings.plane.ca_command(words);
        let remedy = match loss {
            Loss::Missing if !self.had_ca => REINSTALL.to_owned(),
            Loss::OtherDomain(domain) => {
                format!("Install with --trust-domain {domain}, or install a plane of another name.")
            }
            Loss::Damaged(StoredCaError::Version(_)) => {
                "Install the release that wrote it.".to_owned()
            }
            _ if self.known.is_some() => {
                format!(
                    "The plane has the CA until it restarts. Store that with: {}",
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
            format!("the Secret {} {loss}", self.settings.plane.object_name(Role::Ca)),
            remedy,
        )
    }
}

const REINSTALL: &str =
    "If a right or an object is missing, apply the output of `borough install` again.";

/// As certificates have it.
fn whole_seconds(time: SystemTime) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs())
}
