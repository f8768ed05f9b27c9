//! The checks of `borough validate` and `borough render` that look beyond one document: where each
//! would go, and whether two would clash there.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::SystemTime,
};

use anyhow::{Result, anyhow, ensure};
use borough_config::{
    Namespace, PeerName, PlaneName, PlaneRef, TrustDomain,
    document::{Document, Flaw, Kind, OWNERS_POLICIES},
};
use borough_manifest::Entry;
use serde_json::Value;

use crate::errors::shorten;

/// Where documents go. As with kubectl, a document's own namespace comes after the flags and before
/// the defaults.
#[derive(Default)]
pub struct Placement {
    /// The flag `-n`.
    pub namespace: Option<Namespace>,
    /// The flag `--plane`.
    pub plane: Option<PlaneRef>,
    pub default_namespace: Option<Namespace>,
    pub default_plane: Option<PlaneRef>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Validate,
    /// Also refuses what is valid and cannot be applied: a Bundle, or a Template with no plane.
    Apply,
}

/// Checks the documents of several files, each by itself and against those before it.
pub struct Validator<'a> {
    placement: &'a Placement,
    own_domain: Option<&'a TrustDomain>,
    purpose: Purpose,
    taken: BTreeMap<Home, Taken>,
}

/// Where one document goes, as far as that is known.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Home {
    plane: Option<PlaneRef>,
    member: Option<Namespace>,
}

impl Placement {
    pub fn plane_of(&self, entry: &Entry) -> Option<PlaneRef> {
        match (entry, entry.document()?.namespace()) {
            (Entry::Carried { plane, .. }, _) => plane.clone(),
            (_, Some(namespace)) if self.namespace.is_none() && self.plane.is_none() => {
                Some(PlaneRef { namespace: namespace.clone(), name: PlaneName::default() })
            }
            _ => self.default_plane.clone(),
        }
    }

    /// The ConfigMap of a document that lives in the member `namespace`.
    pub fn render_in(&self, namespace: &Namespace, document: &Document) -> Result<Value, Flaw> {
        let own = || PlaneRef { namespace: namespace.clone(), name: PlaneName::default() };
        borough_manifest::render_in(&self.plane.clone().unwrap_or_else(own), namespace, document)
    }

    fn home_of(&self, entry: &Entry) -> Home {
        let plane = self.plane_of(entry);
        match entry {
            Entry::Carried { config_map, document, .. } if document.kind().lives_in_member() => {
                let member = config_map["metadata"]["namespace"].as_str();
                Home { plane, member: member.and_then(|name| name.parse().ok()) }
            }
            Entry::Document(document) if document.kind().lives_in_member() => {
                let named = self.namespace.as_ref().or(document.namespace());
                Home {
                    plane: self.plane.clone().filter(|_| document.kind() == Kind::Template),
                    member: named.or(self.default_namespace.as_ref()).cloned(),
                }
            }
            _ => Home { plane, member: None },
        }
    }
}

impl<'a> Validator<'a> {
    /// `own_domain` is the plane's trust domain, if that is not the default.
    pub fn new(
        placement: &'a Placement,
        own_domain: Option<&'a TrustDomain>,
        purpose: Purpose,
    ) -> Self {
        Self { placement, own_domain, purpose, taken: BTreeMap::new() }
    }

    /// The sound objects of one file, and what is wrong with the others.
    pub fn read(&mut self, bytes: &[u8]) -> (Vec<Entry>, Vec<String>) {
        let outcomes =
            borough_manifest::read_documents(bytes, SystemTime::now(), |entry| self.check(entry));
        let mut entries = Vec::new();
        let mut errors = Vec::new();
        for outcome in outcomes.unwrap_or_else(|error| vec![Err(error)]) {
            match outcome {
                Ok(entry) => entries.push(entry),
                Err(error) => errors.push(error.to_string()),
            }
        }
        if errors.is_empty() && entries.iter().all(is_foreign) {
            errors.push("it holds no Borough document".to_owned());
        }
        shorten(&mut errors);
        (entries, errors)
    }

    fn check(&mut self, entry: &Entry) -> Result<(), Flaw> {
        let Some(document) = entry.document() else { return Ok(()) };
        let placement = self.placement;
        let plane = placement.plane_of(entry);
        let is_bare = matches!(entry, Entry::Document(_));
        let is_applied = self.purpose == Purpose::Apply;
        if document.kind() == Kind::Template && placement.plane.is_none() {
            if is_applied && is_bare {
                return Err(Flaw::new(
                    &[],
                    "a Template belongs to one plane; name it with --plane",
                ));
            }
        } else if document.kind().lives_in_member() {
            let named = placement.namespace.as_ref().filter(|_| is_bare).or(document.namespace());
            placement.render_in(&named.cloned().unwrap_or_else(Namespace::unnamed), document)?;
        } else if let Some(plane) = &plane
            && (is_applied || document.kind() != Kind::Bundle)
        {
            borough_manifest::render(plane, document)?;
        }
        check_own_domain(self.own_domain, plane.as_ref(), document)?;
        self.taken.entry(placement.home_of(entry)).or_default().claim(document)
    }
}

/// The documents of a file, which must all be of one kind.
pub fn read_all(bytes: &[u8], kind: Kind) -> Result<Vec<Document>> {
    let is_of_kind = |entry: &Entry| match entry.document() {
        Some(document) if document.kind() == kind => Ok(()),
        _ => Err(Flaw::new(&["kind"], format!("expected a {kind}"))),
    };
    let entries = borough_manifest::read_documents(bytes, SystemTime::now(), is_of_kind);
    let entries = entries
        .and_then(|all| all.into_iter().collect::<Result<Vec<_>, _>>())
        .map_err(|error| anyhow!("{error}"))?;
    let documents = Vec::from_iter(entries.iter().filter_map(Entry::document).cloned());
    ensure!(!documents.is_empty(), "it holds no {kind}");
    let mut taken = Taken::default();
    for document in &documents {
        taken.claim(document).map_err(|flaw| anyhow!("{}: {flaw}", document.name()))?;
    }
    Ok(documents)
}

/// Refuses a Federation for the plane's own trust domain, which is `own` or else the default one.
pub fn check_own_domain(
    own: Option<&TrustDomain>,
    plane: Option<&PlaneRef>,
    document: &Document,
) -> Result<(), Flaw> {
    let Document::Federation(federation) = document else { return Ok(()) };
    match (own, plane) {
        (Some(own), _) => federation.spec.check_against(own),
        (None, Some(plane)) => {
            federation.spec.check_against(&plane.default_trust_domain()).map_err(|mut flaw| {
                flaw.problem.push_str(
                    ". If this plane was installed with another, name that with --trust-domain",
                );
                flaw
            })
        }
        (None, None) => Ok(()),
    }
}

fn is_foreign(entry: &Entry) -> bool {
    matches!(entry, Entry::Other(object) if object["metadata"]["name"] != OWNERS_POLICIES)
}

/// What no two documents of one home may share.
#[derive(Default)]
struct Taken {
    names: BTreeSet<(Kind, String)>,
    domains: BTreeMap<TrustDomain, PeerName>,
}

impl Taken {
    fn claim(&mut self, document: &Document) -> Result<(), Flaw> {
        let name = (document.kind(), document.name().to_owned());
        match document {
            Document::Bundle(_) => return Ok(()),
            _ if self.names.contains(&name) => {
                let problem = format!("an earlier {} has this name", document.kind());
                return Err(Flaw::new(&["metadata", "name"], problem));
            }
            Document::Federation(federation) => {
                if let Some(holder) = self.domains.get(&federation.spec.trust_domain) {
                    return Err(federation.spec.taken_by(holder));
                }
                self.domains
                    .insert(federation.spec.trust_domain.clone(), federation.metadata.name.clone());
            }
            _ => {}
        }
        self.names.insert(name);
        Ok(())
    }
}
