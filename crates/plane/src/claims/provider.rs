//! The plane's work in one provider, in rounds. A member with no Template and no record has none.

mod accounts;
mod tend;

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
use borough_config::{Namespace, TemplateName, document::Kind};
use tokio::time::Instant;

use self::accounts::Accounts;
use super::{
    HitchKind, Outcome, Provided,
    plan::{self, Holdings, MAX_INSTANCES, Wanted},
    record::{self, Stored},
};
use crate::Plane;

/// How soon a changed output is passed on, and an object that someone deleted is made again.
const MEND_INTERVAL: Duration = Duration::from_secs(30);
const STUCK_INTERVAL: Duration = Duration::from_secs(8);
const MAKING_INTERVAL: Duration = Duration::from_secs(2);
const LEAST_PAUSE: Duration = Duration::from_millis(250);
/// A round that has taken this long leaves the rest to the next, which sees newer Claims.
const ROUND_TIME: Duration = Duration::from_secs(5);

struct Provider<'a> {
    plane: &'a Plane,
    namespace: &'a Namespace,
    accounts: Accounts<'a>,
    /// By the name of the record.
    tended: HashMap<String, Tended>,
    swept: HashMap<String, Swept>,
    /// The last round ran out of time.
    is_behind: bool,
}

struct Tended {
    wanted: Wanted,
    outcome: Outcome,
    due: Instant,
}

/// Of a record whose Claim is not to be served.
struct Swept {
    /// What its claimant had then.
    holdings: Option<Holdings>,
    state: State,
    detail: String,
    due: Instant,
}

/// The Templates and Claims of each member that has been listed whole.
type Members = BTreeMap<Namespace, Holdings>;

pub(crate) async fn keep_providing(plane: &Plane, namespace: &Namespace, agent: &dyn Agent) -> ! {
    let Some(objects) = agent.objects() else {
        loop {
            std::future::pending::<()>().await
        }
    };
    let mut provider = Provider {
        plane,
        namespace,
        accounts: Accounts::new(agent),
        tended: HashMap::new(),
        swept: HashMap::new(),
        is_behind: false,
    };
    let (mut directories, mut terms) = (plane.directory.subscribe(), plane.election.subscribe());
    loop {
        let mut seen = members(plane, |_| true);
        let provided = match seen.contains_key(namespace) {
            true => Some(provider.round(&*objects, &seen).await),
            false => None,
        };
        let is_idle = provided.as_ref().is_none_or(|it| *it == Provided::default());
        // No other member can make it start a round.
        let concerned = provider.concerned(provided.as_ref());
        seen.retain(|namespace, _| concerned.contains(namespace));
        let has_failed = provided.as_ref().is_some_and(|it| it.error.is_some());
        if let Some(provided) = provided {
            plane.board.send_if_modified(|board| {
                board.providers.insert(namespace.clone(), provided.clone()) != Some(provided)
            });
        }
        let next = provider.next_round(has_failed);
        let changed = async {
            loop {
                tokio::time::sleep(LEAST_PAUSE).await;
                directories.mark_unchanged();
                if members(plane, |it| concerned.contains(it)) != seen {
                    return;
                }
                let _ = directories.changed().await;
            }
        };
        tokio::select! {
            () = changed => {}
            _ = terms.changed() => provider.forget(),
            () = tokio::time::sleep_until(next), if !is_idle => {}
        }
    }
}

fn members(plane: &Plane, is_wanted: impl Fn(&Namespace) -> bool) -> Members {
    let (directory, states) = (plane.directory(), plane.ledger.subscribe());
    let counts = |it: &&Arc<ConfigMap>| {
        it.carrier().is_some_and(|it| [Kind::Template, Kind::Claim].contains(&it.kind))
    };
    let holdings = directory.namespaces().filter(|it| is_wanted(it)).filter_map(|namespace| {
        let member = directory.member(namespace).filter(|it| it.is_whole)?;
        let namespace_uid = match *namespace == plane.config.plane.namespace {
            true => None,
            false => Some(states.borrow().offers.get(namespace)?.namespace_uid.clone()?),
        };
        Some((
            namespace.clone(),
            Holdings {
                namespace_uid,
                config_maps: member.config_maps.iter().filter(counts).cloned().collect(),
            },
        ))
    });
    holdings.collect()
}

impl Provider<'_> {
    async fn round(&mut self, agents: &dyn Objects, members: &Members) -> Provided {
        let (plane, own) = (&self.plane.config.plane, &members[self.namespace].config_maps);
        let mut templates = plan::templates(plane, self.namespace, own);
        for (name, published) in &mut templates {
            if let Ok(spec) = &published.spec {
                published.trouble = self.accounts.lacks(name, spec).await;
            }
        }
        let listed =
            agents.list(CONFIG_MAP, &record::selector(plane), 2 * MAX_INSTANCES as u32).await;
        let stored = match listed {
            Ok(listed) => Vec::from_iter(listed.iter().map(|it| Stored::read(plane, it))),
            // With no list there is no quota, so nothing is made.
            Err(failure) => {
                let before = self.plane.board.borrow().providers.get(self.namespace).cloned();
                return Provided {
                    templates,
                    error: Some(failure.message),
                    ..before.unwrap_or_default()
                };
            }
        };
        let is_siblings = |stored: &Stored| {
            stored.record.as_ref().is_some_and(|record| {
                let is_its_template = |it: &Arc<ConfigMap>| {
                    it.carrier().is_some_and(|it| {
                        it.name == record.template.as_str()
                            && it.plane.is_some_and(|it| {
                                it.namespace == plane.namespace && it.name == record.plane
                            })
                    })
                };
                record.plane != plane.name
                    && (own.iter().any(is_its_template)
                        || !templates.contains_key(&record.template))
            })
        };

        let wanted = plan::wanted(plane, self.namespace, &templates, members, &stored);
        let wanted =
            HashMap::<_, _>::from_iter(wanted.into_iter().map(|it| (it.record.name(plane), it)));
        let others = Vec::from_iter(
            stored.iter().filter(|it| !wanted.contains_key(&it.name) && !is_siblings(it)),
        );
        self.tended.retain(|name, _| wanted.contains_key(name));
        self.swept.retain(|name, _| others.iter().any(|it| it.name == *name));
        self.accounts.keep_only(|name: &TemplateName| templates.contains_key(name));

        // What has changed comes first, and then what has waited longest.
        let due = |(name, wanted): (&String, &Wanted)| {
            self.tended.get(name).filter(|it| it.wanted == *wanted).map(|it| it.due)
        };
        let mut queue = Vec::from_iter(
            wanted
                .iter()
                .map(|entry| (due(entry), entry))
                .filter(|(due, _)| *due <= Some(Instant::now())),
        );
        queue.sort_by_key(|(due, (_, wanted))| (*due, wanted.config_map.created));
        let deadline = Instant::now() + ROUND_TIME;
        self.is_behind = false;
        for (_, (name, wanted)) in queue {
            let stored = stored.iter().find(|it| it.name == *name);
            let outcome = match stored.filter(|it| is_siblings(it)).and_then(|it| it.record.as_ref()) {
                Some(record) => Outcome {
                    hitch: Some(HitchKind::Blocked.because(format!("plane {} has its instance, until the provider deletes that plane's Template", record.plane))),
                    ..Outcome::default()
                },

                None => self.tend(wanted, stored).await,
            };
            let pause = match outcome.hitch.as_ref().map(|it| it.kind) {
                None => MEND_INTERVAL,
                Some(HitchKind::Making) => MAKING_INTERVAL,
                Some(_) => STUCK_INTERVAL,
            };
            self.tended.insert(
                name.clone(),
                Tended { wanted: wanted.clone(), outcome, due: Instant::now() + pause },
            );
            self.is_behind = Instant::now() > deadline;
            if self.is_behind {
                break;
            }
        }
        for stored in others {
            let holdings =
                stored.record.as_ref().and_then(|it| members.get(&it.claim.namespace)).cloned();
            if self
                .swept
                .get(&stored.name)
                .is_none_or(|it| it.holdings != holdings || it.due <= Instant::now())
            {
                let (state, detail) = self.sweep(stored).await;
                let due = Instant::now()
                    + if state == State::Deleting { MAKING_INTERVAL } else { STUCK_INTERVAL };
                self.swept.insert(stored.name.clone(), Swept { holdings, state, detail, due });
            }
        }
        let claims = self.tended.values().map(|it| {
            (it.wanted.config_map.uid.clone(), (it.wanted.config_map.clone(), it.outcome.clone()))
        });
        Provided {
            claims: claims.collect(),
            instances: self.instances(&stored),
            templates,
            error: None,
        }
    }

    fn instances(&self, stored: &[Stored]) -> Vec<Instance> {
        // One whose record could not be made is the provider's to mend too.
        let tended = self.tended.iter().filter(|(_, it)| {
            it.outcome.instance.is_some()
                || it.outcome.hitch.as_ref().is_some_and(|it| it.cause.is_some())
        });
        let tended = tended.map(|(name, Tended { wanted, outcome, .. })| {
            let (state, detail) =
                outcome.hitch.as_ref().map_or((State::Ready, String::new()), |hitch| {
                    let state = if hitch.kind == HitchKind::Refused {
                        State::Refused
                    } else {
                        State::Pending
                    };
                    (
                        state,
                        hitch.cause.iter().fold(hitch.detail.clone(), |detail, cause| {
                            format!("{detail}: {cause}")
                        }),
                    )
                });
            (name, Some(&wanted.record), state, detail)
        });
        let swept = stored.iter().filter_map(|stored| {
            let Swept { state, detail, .. } = self.swept.get(&stored.name)?;
            Some((&stored.name, stored.record.as_ref(), *state, detail.clone()))
        });
        let mut instances =
            Vec::from_iter(tended.chain(swept).map(|(name, record, state, detail)| {
                Instance {
                    name: name.rsplit('.').next().unwrap_or_default().to_owned(),
                    template: record.map(|it| it.template.to_string()).unwrap_or_default(),
                    claim: record
                        .map(|it| format!("{}/{}", it.claim.namespace, it.claim.name))
                        .unwrap_or_default(),
                    state: state.into(),
                    detail: text::printable(&detail),
                    record: name.clone(),
                }
            }));
        instances.sort_by(|a, b| (&a.claim, &a.name).cmp(&(&b.claim, &b.name)));
        instances
    }

    /// Itself, and those that may claim from it or have.
    fn concerned(&self, provided: Option<&Provided>) -> BTreeSet<Namespace> {
        let templates =
            provided.iter().flat_map(|it| it.templates.values()).flat_map(|it| &it.spec);
        let listed = templates.flat_map(|it| it.claimants.namespaces.iter().cloned());
        let claims = provided
            .iter()
            .flat_map(|it| &it.instances)
            .filter_map(|it| it.claim.split_once('/')?.0.parse().ok());
        listed.chain(claims).chain([self.namespace.clone()]).collect()
    }

    fn next_round(&self, has_failed: bool) -> Instant {
        let dues =
            self.tended.values().map(|it| it.due).chain(self.swept.values().map(|it| it.due));
        let now = Instant::now();
        let least = now + if has_failed { STUCK_INTERVAL } else { LEAST_PAUSE };
        dues.fold(if self.is_behind { now } else { now + STUCK_INTERVAL }, Instant::min).max(least)
    }

    /// What was only tried in a dry run is now to be done.
    fn forget(&mut self) {
        self.tended.values_mut().for_each(|it| it.due = Instant::now());
        self.swept.clear();
    }
}
