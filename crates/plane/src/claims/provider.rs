//! Reconciles the instances of one provider, in rounds. A member with no Template and no record is
//! idle.

mod accounts;
mod reconcile;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use borough_api::{
    text,
    v1::{Instance, instance::State},
};
use borough_cluster::{
    Agent,
    model::ConfigMap,
    objects::{CONFIG_MAP, Objects},
};
use borough_config::{Namespace, PlaneRef, TemplateName, document::Kind};
use tokio::time::Instant;

use self::accounts::Accounts;
use super::{
    admit,
    plan::{self, DesiredInstance, MAX_INSTANCES, MemberDocuments},
    record::{self, InstanceRecord, StoredRecord},
};
use crate::{
    agents::Agents,
    config::Config,
    controller_status::{ClaimOutcome, NotReady, NotReadyKind, ProviderStatus, SharedStatus},
    directory::DirectoryReader,
    documents::Documents,
    election::Election,
    state::StateStore,
};

/// How soon a changed output is passed on, and an object that someone deleted is made again.
const RESYNC_INTERVAL: Duration = Duration::from_secs(30);
const STUCK_INTERVAL: Duration = Duration::from_secs(8);
const MAKING_INTERVAL: Duration = Duration::from_secs(2);
const LEAST_PAUSE: Duration = Duration::from_millis(250);
/// A round that has taken this long leaves the rest to the next, which sees newer Claims.
const ROUND_TIME: Duration = Duration::from_secs(5);

pub(crate) struct ClaimsController {
    pub(crate) config: Arc<Config>,
    pub(crate) election: Arc<Election>,
    pub(crate) state: Arc<StateStore>,
    pub(crate) agents: Agents,
    pub(crate) directory: DirectoryReader,
    pub(crate) status: SharedStatus,
}

struct Provider<'a> {
    controller: &'a ClaimsController,
    namespace: &'a Namespace,
    accounts: Accounts<'a>,
    /// The last outcome of each desired instance, by the name of its record.
    reconciled: HashMap<String, Reconciled>,
    swept: HashMap<String, Swept>,
    /// The last round ran out of time.
    is_behind: bool,
}

struct Reconciled {
    desired: DesiredInstance,
    outcome: ClaimOutcome,
    due: Instant,
}

/// The last outcome for a record that has no Claim to serve.
struct Swept {
    /// The claimant's documents at that time.
    claimant: Option<MemberDocuments>,
    state: State,
    detail: String,
    due: Instant,
}

/// The Templates and Claims of each member whose objects have all been listed.
type Members = BTreeMap<Namespace, MemberDocuments>;

pub(crate) async fn keep_providing(
    controller: &ClaimsController,
    namespace: &Namespace,
    agent: &dyn Agent,
) -> ! {
    let Some(objects) = agent.objects() else {
        loop {
            std::future::pending::<()>().await
        }
    };
    let mut provider = Provider {
        controller,
        namespace,
        accounts: Accounts::new(agent),
        reconciled: HashMap::new(),
        swept: HashMap::new(),
        is_behind: false,
    };
    let mut directories = controller.directory.subscribe();
    let mut terms = controller.election.subscribe();
    loop {
        let mut seen = members(controller, |_| true);
        let provider_status = if seen.contains_key(namespace) {
            Some(provider.round(&*objects, &seen).await)
        } else {
            None
        };
        let is_idle = provider_status
            .as_ref()
            .is_none_or(|provider_status| *provider_status == ProviderStatus::default());
        // Only a change in one of these members starts a round, so that no other can cause work
        // here.
        let relevant = provider.relevant(provider_status.as_ref());
        seen.retain(|namespace, _| relevant.contains(namespace));
        let has_failed =
            provider_status.as_ref().is_some_and(|provider_status| provider_status.error.is_some());
        if let Some(provider_status) = provider_status {
            controller.status.send_if_modified(|status| {
                status.providers.insert(namespace.clone(), provider_status.clone())
                    != Some(provider_status)
            });
        }
        let next = provider.next_round(has_failed);
        let changed = async {
            loop {
                tokio::time::sleep(LEAST_PAUSE).await;
                directories.mark_unchanged();
                if members(controller, |namespace| relevant.contains(namespace)) != seen {
                    return;
                }
                let _ = directories.changed().await;
            }
        };
        tokio::select! {
            () = changed => {}
            _ = terms.changed() => provider.make_all_due(),
            () = tokio::time::sleep_until(next), if !is_idle => {}
        }
    }
}

fn members(controller: &ClaimsController, is_wanted: impl Fn(&Namespace) -> bool) -> Members {
    let directory = controller.directory.current();
    let states = controller.state.subscribe();
    let is_template_or_claim = |config_map: &&Arc<ConfigMap>| {
        config_map
            .document_ref()
            .is_some_and(|reference| [Kind::Template, Kind::Claim].contains(&reference.kind))
    };
    let members =
        directory.namespaces().filter(|namespace| is_wanted(namespace)).filter_map(|namespace| {
            let member = directory.member(namespace).filter(|member| member.is_synced)?;
            let namespace_uid = if *namespace == controller.config.plane.namespace {
                None
            } else {
                Some(states.borrow().offers.get(namespace)?.namespace_uid.clone()?)
            };
            Some((
                namespace.clone(),
                MemberDocuments {
                    namespace_uid,
                    config_maps: member
                        .config_maps
                        .iter()
                        .filter(is_template_or_claim)
                        .cloned()
                        .collect(),
                },
            ))
        });
    members.collect()
}

/// Whether the provider has the record's Template for the plane that the record names.
fn has_template_of(
    record: &InstanceRecord,
    own: &PlaneRef,
    config_maps: &[Arc<ConfigMap>],
) -> bool {
    let plane = PlaneRef { namespace: own.namespace.clone(), name: record.plane.clone() };
    config_maps
        .iter()
        .filter_map(|config_map| config_map.document_ref())
        .any(|reference| reference.name == record.template.as_str() && reference.is_of(&plane))
}

impl Provider<'_> {
    async fn round(&mut self, objects: &dyn Objects, members: &Members) -> ProviderStatus {
        let plane = &self.controller.config.plane;
        let config_maps = &members[self.namespace].config_maps;
        let mut templates =
            admit::templates(&Documents { plane, namespace: self.namespace, config_maps });
        for (name, template) in &mut templates {
            if let Ok(spec) = &template.spec {
                template.problem = self.accounts.missing_rights(name, spec).await;
            }
        }
        let listed =
            objects.list(CONFIG_MAP, &record::selector(plane), 2 * MAX_INSTANCES as u32).await;
        let stored: Vec<_> = match listed {
            Ok(listed) => {
                listed.iter().map(|config_map| StoredRecord::read(plane, config_map)).collect()
            }
            // Quotas cannot be checked without the list, so nothing is made.
            Err(failure) => {
                let before = self.controller.status.borrow().providers.get(self.namespace).cloned();
                return ProviderStatus {
                    templates,
                    error: Some(failure.message),
                    ..before.unwrap_or_default()
                };
            }
        };
        // A sibling keeps an instance while it has the Template, or while this plane has none.
        let belongs_to_sibling = |record: &InstanceRecord| {
            record.plane != plane.name
                && (has_template_of(record, plane, config_maps)
                    || !templates.contains_key(&record.template))
        };

        let desired: HashMap<_, _> =
            plan::desired(plane, self.namespace, &templates, members, &stored)
                .into_iter()
                .map(|instance| (instance.record.name(plane), instance))
                .collect();
        let unclaimed: Vec<_> = stored
            .iter()
            .filter(|stored| !desired.contains_key(&stored.name))
            .filter(|stored| !stored.record.as_ref().is_some_and(belongs_to_sibling))
            .collect();
        self.reconciled.retain(|name, _| desired.contains_key(name));
        self.swept.retain(|name, _| unclaimed.iter().any(|stored| stored.name == *name));
        self.accounts.keep_only(|name: &TemplateName| templates.contains_key(name));

        self.reconcile_due(&desired, &stored, belongs_to_sibling).await;
        self.sweep_due(&unclaimed, members).await;
        let claims = self.reconciled.values().map(|Reconciled { desired, outcome, .. }| {
            (desired.config_map.uid.clone(), (desired.config_map.clone(), outcome.clone()))
        });
        ProviderStatus {
            claims: claims.collect(),
            instances: self.instances(&stored),
            templates,
            error: None,
        }
    }

    /// Reconciles the instances that are due, until the round's time is up. Those whose Claim or
    /// Template has changed come first, and then those that have waited longest.
    async fn reconcile_due(
        &mut self,
        desired: &HashMap<String, DesiredInstance>,
        stored: &[StoredRecord],
        belongs_to_sibling: impl Fn(&InstanceRecord) -> bool,
    ) {
        let mut queue = Vec::new();
        for (name, desired) in desired {
            let unchanged = self.reconciled.get(name).filter(|last| last.desired == *desired);
            let due = unchanged.map(|last| last.due);
            if due.is_none_or(|due| due <= Instant::now()) {
                queue.push((due, name, desired));
            }
        }
        queue.sort_by_key(|(due, _, desired)| (*due, desired.config_map.created));

        let deadline = Instant::now() + ROUND_TIME;
        self.is_behind = false;
        for (_, name, desired) in queue {
            let stored = stored.iter().find(|stored| stored.name == *name);
            let outcome = match stored.and_then(|stored| stored.record.as_ref()) {
                Some(record) if belongs_to_sibling(record) => {
                    let detail = format!(
                        "plane {} has its instance, until the provider deletes that plane's Template",
                        record.plane
                    );
                    ClaimOutcome {
                        not_ready: Some(NotReadyKind::Blocked.because(detail)),
                        ..ClaimOutcome::default()
                    }
                }
                _ => self.reconcile(desired, stored).await,
            };
            let pause = match outcome.not_ready.as_ref().map(|not_ready| not_ready.kind) {
                None => RESYNC_INTERVAL,
                Some(NotReadyKind::Making) => MAKING_INTERVAL,
                Some(_) => STUCK_INTERVAL,
            };
            let due = Instant::now() + pause;
            self.reconciled
                .insert(name.clone(), Reconciled { desired: desired.clone(), outcome, due });
            self.is_behind = Instant::now() > deadline;
            if self.is_behind {
                break;
            }
        }
    }

    /// Sweeps each record that is due, or whose claimant's documents have changed.
    async fn sweep_due(&mut self, unclaimed: &[&StoredRecord], members: &Members) {
        for stored in unclaimed {
            let record = stored.record.as_ref();
            let claimant = record.and_then(|record| members.get(&record.claim.namespace)).cloned();
            let last = self.swept.get(&stored.name);
            if last.is_some_and(|last| last.claimant == claimant && Instant::now() < last.due) {
                continue;
            }
            let (state, detail) = self.sweep(stored).await;
            let pause = if state == State::Deleting { MAKING_INTERVAL } else { STUCK_INTERVAL };
            let due = Instant::now() + pause;
            self.swept.insert(stored.name.clone(), Swept { claimant, state, detail, due });
        }
    }

    fn instances(&self, stored: &[StoredRecord]) -> Vec<Instance> {
        // An instance whose record could not be made is listed too, because the provider has to fix
        // that.
        let reconciled = self.reconciled.iter().filter(|(_, last)| {
            last.outcome.instance.is_some()
                || last
                    .outcome
                    .not_ready
                    .as_ref()
                    .is_some_and(|not_ready| not_ready.cause.is_some())
        });
        let reconciled = reconciled.map(|(name, Reconciled { desired, outcome, .. })| {
            let (state, detail) = match &outcome.not_ready {
                None => (State::Ready, String::new()),
                Some(NotReady { kind, detail, cause }) => {
                    let is_refused = *kind == NotReadyKind::Refused;
                    let state = if is_refused { State::Refused } else { State::Pending };
                    match cause {
                        Some(cause) => (state, format!("{detail}: {cause}")),
                        None => (state, detail.clone()),
                    }
                }
            };
            (name, Some(&desired.record), state, detail)
        });
        let swept = stored.iter().filter_map(|stored| {
            let Swept { state, detail, .. } = self.swept.get(&stored.name)?;
            Some((&stored.name, stored.record.as_ref(), *state, detail.clone()))
        });
        let mut instances =
            Vec::from_iter(reconciled.chain(swept).map(|(name, record, state, detail)| {
                Instance {
                    name: name.rsplit('.').next().unwrap_or_default().to_owned(),
                    template: record.map(|record| record.template.to_string()).unwrap_or_default(),
                    claim: record
                        .map(|record| format!("{}/{}", record.claim.namespace, record.claim.name))
                        .unwrap_or_default(),
                    state: state.into(),
                    detail: text::printable(&detail),
                    record: name.clone(),
                }
            }));
        instances.sort_by(|a, b| (&a.claim, &a.name).cmp(&(&b.claim, &b.name)));
        instances
    }

    /// The provider, the namespaces that its Templates list, and those that have an instance.
    fn relevant(&self, provider_status: Option<&ProviderStatus>) -> BTreeSet<Namespace> {
        let templates = provider_status
            .iter()
            .flat_map(|provider_status| provider_status.templates.values())
            .flat_map(|template| &template.spec);
        let listed = templates.flat_map(|spec| spec.claimants.namespaces.iter().cloned());
        let claims = provider_status
            .iter()
            .flat_map(|provider_status| &provider_status.instances)
            .filter_map(|instance| instance.claim.split_once('/')?.0.parse().ok());
        listed.chain(claims).chain([self.namespace.clone()]).collect()
    }

    fn next_round(&self, has_failed: bool) -> Instant {
        let dues = self
            .reconciled
            .values()
            .map(|last| last.due)
            .chain(self.swept.values().map(|swept| swept.due));
        let now = Instant::now();
        let least = now + if has_failed { STUCK_INTERVAL } else { LEAST_PAUSE };
        dues.fold(if self.is_behind { now } else { now + STUCK_INTERVAL }, Instant::min).max(least)
    }

    /// Makes everything due at once. A replica that has become the writer has only made dry runs so
    /// far.
    fn make_all_due(&mut self) {
        for last in self.reconciled.values_mut() {
            last.due = Instant::now();
        }
        self.swept.clear();
    }
}
