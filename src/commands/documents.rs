//! `borough render` and `borough validate`.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    process::ExitCode,
    time::SystemTime,
};

use anyhow::{Result, anyhow, bail, ensure};
use borough_config::{
    Namespace, PeerName, PlaneName, PlaneRef, TrustDomain,
    document::{Document, Flaw, Kind, OWNERS_POLICIES, Policy},
};
use borough_manifest::Entry;
use serde_json::{Value, json};

use crate::{input, live::name_of, output, scope::Scope};

#[derive(clap::Args)]
pub struct Render {
    #[command(flatten)]
    files: Files,
    /// Leave out the NetworkPolicy that closes an enforcing Policy's pods while they have no proxy
    #[arg(long)]
    no_network_policy: bool,
}

#[derive(clap::Args)]
pub struct Files {
    /// YAML or JSON with documents, or with ConfigMaps that carry them; - is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    own: OwnDomain,
}

#[derive(clap::Args)]
pub struct OwnDomain {
    /// The plane's own trust domain, which no peer may have [default: <name>.<namespace>.borough]
    #[arg(long, value_name = "DOMAIN")]
    pub trust_domain: Option<TrustDomain>,
}

/// One file's objects, and what is wrong with the others.
struct Read {
    file: String,
    entries: Vec<Entry>,
    errors: Vec<String>,
}

impl Render {
    pub fn run(self, scope: &Scope) -> Result<()> {
        let default = scope.offline_at_home();
        let reads = self.files.read(scope, default.as_ref().ok(), true);
        let errors: Vec<_> = reads
            .iter()
            .flat_map(|read| read.errors.iter().map(|error| format!("{}: {error}", read.file)))
            .collect();
        if !errors.is_empty() {
            bail!("{}", errors.join("\n"));
        }
        let mut objects = Vec::new();
        for entry in reads.into_iter().flat_map(|read| read.entries) {
            match (plane_of(&entry, scope, default.as_ref().ok()), entry) {
                (_, Entry::Document(document)) if document.kind().lives_in_member() => {
                    let namespace = member_of(document.namespace(), scope)?;
                    objects.push(render_in(&namespace, &document, scope)?);
                    let fence = borough_manifest::render_fence(&namespace, &document);
                    if let Some(fence) = fence.filter(|_| !self.no_network_policy) {
                        output::note(&format!(
                            "The Policy {} is enforcing, so the NetworkPolicy {} closes those of its pods that have no proxy. Delete that when you stop enforcing; --no-network-policy leaves it out.",
                            document.name(),
                            name_of(&fence)
                        ));
                        objects.push(fence);
                    }
                }
                (Some(plane), Entry::Document(document)) => {
                    objects.extend(borough_manifest::render(&plane, &document)?)
                }
                (None, Entry::Document(_)) => return default.map(drop),
                (_, Entry::Carried { config_map: object, .. } | Entry::Other(object)) => {
                    objects.push(object)
                }
            }
        }
        output::objects(scope.output, &objects)
    }
}

impl Files {
    pub fn validate(self, scope: &Scope) -> Result<ExitCode> {
        // With no plane named, the kubeconfig has no say: the verdict must be the same anywhere.
        let named = scope.namespace.is_some() || scope.plane.is_some();
        let default = named.then(|| scope.offline_at_home()).transpose();
        let reads = self.read(scope, default.as_ref().ok().and_then(Option::as_ref), false);
        if reads
            .iter()
            .flat_map(|read| &read.entries)
            .filter_map(Entry::document)
            .any(|it| !it.kind().lives_in_member())
        {
            default?;
        }
        let valid = reads.iter().flat_map(|read| {
            read.entries.iter().filter_map(Entry::document).map(move |it| (&read.file, it))
        });
        let errors =
            reads.iter().flat_map(|read| read.errors.iter().map(move |error| (&read.file, error)));
        let passed = errors.clone().next().is_none();
        if scope.output.is_none() {
            valid.clone().try_for_each(|(file, it)| {
                output::say(&format!("{file}: {}/{} is valid", it.kind(), it.name()))
            })?;
            errors
                .clone()
                .for_each(|(file, error)| output::note(&format!("error: {file}: {error}")));
        }
        let report = json!({
            "ok": passed,
            "documents": valid.map(|(file, it)| json!({"file": file, "kind": it.kind().as_str(), "name": it.name()})).collect::<Value>(),
            "errors": errors.map(|(file, error)| json!({"file": file, "message": error})).collect::<Value>(),
        });
        output::report(scope.output, report, String::new)?;
        Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    fn read(&self, scope: &Scope, default: Option<&PlaneRef>, to_apply: bool) -> Vec<Read> {
        let mut taken = BTreeMap::<Home, Taken>::new();
        let mut check = |entry: &Entry| {
            let (plane, Some(document)) = (plane_of(entry, scope, default), entry.document())
            else {
                return Ok(());
            };
            if document.kind().lives_in_member() {
                let named = scope
                    .namespace
                    .clone()
                    .filter(|_| matches!(entry, Entry::Document(_)))
                    .or(document.namespace().cloned());
                let lacks_plane = document.kind() == Kind::Template && scope.plane.is_none();
                if lacks_plane && to_apply && matches!(entry, Entry::Document(_)) {
                    return Err(Flaw::new(
                        &[],
                        "a Template belongs to one plane; name it with --plane",
                    ));
                } else if !lacks_plane {
                    render_in(&named.unwrap_or_else(Namespace::unnamed), document, scope)?;
                }
            } else if let Some(plane) =
                plane.as_ref().filter(|_| to_apply || !matches!(document, Document::Bundle(_)))
            {
                borough_manifest::render(plane, document)?;
            }
            self.own.check(plane.as_ref(), document)?;
            taken.entry(Home::of(entry, plane, scope, to_apply)).or_default().claim(document)
        };
        let reads = self.files.iter().map(|path| {
            let (file, bytes) = match input::read(path) {
                Ok(read) => read,
                Err(error) => {
                    return Read::new(
                        path.display().to_string(),
                        vec![Err(error.root_cause().to_string())],
                    );
                }
            };
            let entries = borough_manifest::read_documents(&bytes, SystemTime::now(), &mut check)
                .unwrap_or_else(|error| vec![Err(error)]);
            Read::new(
                file,
                entries.into_iter().map(|entry| entry.map_err(|error| error.to_string())).collect(),
            )
        });
        reads.collect()
    }
}

impl Read {
    fn new(file: String, outcomes: Vec<Result<Entry, String>>) -> Self {
        let mut errors: Vec<_> =
            outcomes.iter().filter_map(|it| it.as_ref().err().cloned()).collect();
        let entries: Vec<_> = outcomes.into_iter().flatten().collect();
        let is_foreign = |entry: &Entry| matches!(entry, Entry::Other(it) if it["metadata"]["name"] != OWNERS_POLICIES);
        if errors.is_empty() && entries.iter().all(is_foreign) {
            errors.push("it holds no Borough document".to_owned());
        }
        input::shorten(&mut errors);
        Self { file, entries, errors }
    }
}

impl OwnDomain {
    pub fn check(&self, plane: Option<&PlaneRef>, document: &Document) -> Result<(), Flaw> {
        let Document::Federation(federation) = document else { return Ok(()) };
        match (&self.trust_domain, plane) {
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
}

/// As with kubectl, a document's own namespace comes after the flags and before the kubeconfig.
fn plane_of(entry: &Entry, scope: &Scope, default: Option<&PlaneRef>) -> Option<PlaneRef> {
    match (entry, entry.document()?.namespace()) {
        (Entry::Carried { plane, .. }, _) => plane.clone(),
        (_, Some(namespace)) if scope.namespace.is_none() && scope.plane.is_none() => {
            Some(PlaneRef { namespace: namespace.clone(), name: PlaneName::default() })
        }
        _ => default.cloned(),
    }
}

/// The documents of a file, which must all be of one kind.
pub fn read_all(path: &Path, kind: Kind) -> Result<Vec<Document>> {
    let (file, bytes) = input::read(path)?;
    let is_of_kind = |entry: &Entry| match entry.document() {
        Some(document) if document.kind() == kind => Ok(()),
        _ => Err(Flaw::new(&["kind"], format!("expected a {kind}"))),
    };
    let entries = borough_manifest::read_documents(&bytes, SystemTime::now(), is_of_kind);
    let entries = entries
        .and_then(|all| all.into_iter().collect::<Result<Vec<_>, _>>())
        .map_err(|error| anyhow!("{file}: {error}"))?;
    let documents = Vec::from_iter(entries.iter().filter_map(Entry::document).cloned());
    ensure!(!documents.is_empty(), "{file}: it holds no {kind}");
    let mut taken = Taken::default();
    for document in &documents {
        taken.claim(document).map_err(|flaw| anyhow!("{file}: {}: {flaw}", document.name()))?;
    }
    Ok(documents)
}

pub fn namespace_of(policy: &Policy, scope: &Scope) -> Result<Namespace> {
    member_of(policy.metadata.namespace.as_ref(), scope)
}

fn render_in(namespace: &Namespace, document: &Document, scope: &Scope) -> Result<Value, Flaw> {
    let own = || PlaneRef { namespace: namespace.clone(), name: PlaneName::default() };
    borough_manifest::render_in(&scope.plane.clone().unwrap_or_else(own), namespace, document)
}

/// Where a document goes that names `own` as its namespace.
pub fn member_of(own: Option<&Namespace>, scope: &Scope) -> Result<Namespace> {
    match own.cloned().filter(|_| scope.namespace.is_none()) {
        Some(namespace) => Ok(namespace),
        None => scope.own_namespace(),
    }
}

/// Where a document goes, as far as that is known.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Home {
    plane: Option<PlaneRef>,
    member: Option<Namespace>,
}

impl Home {
    fn of(entry: &Entry, plane: Option<PlaneRef>, scope: &Scope, to_apply: bool) -> Self {
        match entry {
            Entry::Carried { config_map, document, .. } if document.kind().lives_in_member() => {
                let member = config_map["metadata"]["namespace"].as_str();
                Self { plane, member: member.and_then(|it| it.parse().ok()) }
            }
            Entry::Document(document) if document.kind().lives_in_member() => Self {
                plane: scope.plane.clone().filter(|_| document.kind() == Kind::Template),
                member: match to_apply {
                    true => member_of(document.namespace(), scope).ok(),
                    false => scope.namespace.as_ref().or(document.namespace()).cloned(),
                },
            },
            _ => Self { plane, member: None },
        }
    }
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
            Document::Federation(it) => {
                if let Some(holder) = self.domains.get(&it.spec.trust_domain) {
                    return Err(it.spec.taken_by(holder));
                }
                self.domains.insert(it.spec.trust_domain.clone(), it.metadata.name.clone());
            }
            _ => {}
        }
        self.names.insert(name);
        Ok(())
    }
}
