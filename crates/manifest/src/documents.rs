//! Finds configuration documents in a file or in a ConfigMap, and checks them. The CLI and the
//! plane both read through here, so that they cannot disagree.

use std::time::SystemTime;

use borough_config::{
    Namespace, PlaneRef, TrustDomain,
    document::{
        self, DATA_KEY, Document, DocumentRef, Flaw, Kind, Labels, MAX_DOCUMENT_BYTES,
        OWNERS_POLICIES, Policy, PolicySpec, SpiffeBundle, route::GATEWAY_GROUP,
    },
    keys,
};
use borough_pki::{BadRoots, Roots, tls::collector};
use serde_json::Value;

use crate::{
    ManifestError, workload,
    yaml::{self, Fault, Source},
};

/// kubectl takes the last, which here would drop a Policy or merge two rules.
const REPEATED_KEY: &str = "this key is given twice; is a `---` or a `-` missing before it?";

/// One object of a file.
#[derive(Debug, Clone, PartialEq)]
pub enum Entry {
    Document(Document),
    /// A ConfigMap that carries a document, of this plane unless every plane reads that kind.
    Carried {
        config_map: Value,
        plane: Option<PlaneRef>,
        document: Document,
    },
    /// Any other Kubernetes object.
    Other(Value),
}

impl Entry {
    pub fn document(&self) -> Option<&Document> {
        match self {
            Self::Document(document) | Self::Carried { document, .. } => Some(document),
            Self::Other(_) => None,
        }
    }
}

/// Each object of a file, or what is wrong with it. `check` adds the caller's own rules.
pub fn read_documents(
    input: &[u8],
    now: SystemTime,
    mut check: impl FnMut(&Entry) -> Result<(), Flaw>,
) -> Result<Vec<Result<Entry, ManifestError>>, ManifestError> {
    let source = parse(input)?;
    let mut entries = Vec::new();
    for (index, root) in source.documents().enumerate() {
        workload::visit(&mut root.value(), &mut |object, value| {
            let node = root.nearest(&object.pointer);
            let is_route =
                object.api_version.starts_with(GATEWAY_GROUP) && Document::is_meant(value);
            if let Some(offset) = node
                .repeated_key()
                .filter(|_| is_route || node.text(source.text()).contains(document::API_VERSION))
            {
                entries
                    .push(Err(source.error(index, Fault { offset, problem: REPEATED_KEY.into() })));
                return Ok(());
            }
            let entry = entry(value.take()).and_then(|entry| {
                if let Some((domain, bundle)) = entry.document().and_then(bundle_of) {
                    roots_of(domain, bundle)?.check_expiry(now).map_err(in_roots)?;
                }
                entry.document().map_or(Ok(()), check_collector_ca)?;
                check(&entry).map(|()| entry)
            });
            entries.push(entry.map_err(|flaw| {
                let steps = flaw
                    .path
                    .iter()
                    .map(|step| format!("/{}", step.replace('~', "~0").replace('/', "~1")));
                let offset =
                    root.nearest(&(object.pointer.clone() + &steps.collect::<String>())).start;
                source.error(index, Fault { offset, problem: flaw.to_string() })
            }));
            Ok::<_, ManifestError>(())
        })?;
    }
    if entries.iter().all(|entry| matches!(entry, Ok(Entry::Document(_)))) {
        refuse_armour(source.text())?;
    }
    Ok(entries)
}

/// The one value of a file that is Borough's own, and is not for a cluster. Null if it is empty.
pub fn read_own_file(input: &[u8]) -> Result<Value, ManifestError> {
    let source = parse(input)?;
    refuse_armour(source.text())?;
    let repeated = source
        .documents()
        .enumerate()
        .find_map(|(index, root)| Some((index, root.repeated_key()?)));
    match repeated {
        Some((index, offset)) => {
            Err(source.error(index, Fault { offset, problem: REPEATED_KEY.into() }))
        }
        None => crate::only_document(input),
    }
}

/// The document in the ConfigMap of this name. Whether its roots have expired is left to the
/// caller: the plane may have followed them to later ones.
pub fn read_carried(reference: &DocumentRef, text: Option<&str>) -> Result<Document, Flaw> {
    let document = Document::read(&only_object(text)?)?;
    if (document.kind(), document.name()) != (reference.kind, &reference.name) {
        let DocumentRef { kind, name, .. } = reference;
        return Err(Flaw::new(
            &[],
            format!("a ConfigMap of this name must hold the {kind} {name}"),
        ));
    }
    reference.plane.iter().try_for_each(|plane| check_namespace(&document, plane))?;
    if let Some((domain, bundle)) = bundle_of(&document) {
        roots_of(domain, bundle)?;
    }
    check_collector_ca(&document)?;
    Ok(document)
}

/// The Policies in the ConfigMap that a Project's owners may patch. None for any other object.
pub fn owners_policies(object: &Value) -> Result<Vec<Policy>, Flaw> {
    let is_it = object["kind"] == "ConfigMap" && object["metadata"]["name"] == OWNERS_POLICIES;
    let entries = object["data"].as_object().filter(|_| is_it).into_iter().flatten();
    let policies = entries.filter_map(|(name, text)| {
        match read_carried(&DocumentRef::of_key(name), text.as_str()) {
            Ok(Document::Policy(policy)) => Some(Ok(policy)),
            Ok(_) => None,
            Err(flaw) => Some(Err(Flaw::new(&["data", name], flaw))),
        }
    });
    policies.collect()
}

/// The pods that an invalid Policy closes.
pub fn target_of_broken(text: Option<&str>) -> Labels {
    only_object(text).map(|object| PolicySpec::selector_of(&object)).unwrap_or_default()
}

fn only_object(text: Option<&str>) -> Result<Value, Flaw> {
    let whole = |problem: &dyn ToString| Flaw::new(&[], problem.to_string());
    let text = text.ok_or_else(|| whole(&format!("the ConfigMap has no key {DATA_KEY}")))?;
    if text.len() > MAX_DOCUMENT_BYTES {
        return Err(too_large());
    }
    refuse_armour(text).map_err(|_| Flaw::private_key())?;
    let source = parse(text.as_bytes()).map_err(|error| whole(&error))?;
    if let Some(offset) = source.documents().find_map(|root| root.repeated_key()) {
        return Err(whole(&source.error(0, Fault { offset, problem: REPEATED_KEY.into() })));
    }
    let values: Vec<_> =
        source.documents().map(|root| root.value()).filter(|value| !value.is_null()).collect();
    let [value] =
        values.try_into().map_err(|_| whole(&"a ConfigMap holds exactly one document"))?;
    Ok(value)
}

/// The roots in the `spec` of a Bundle or a Federation. Its JWT keys are left out: no fingerprint
/// covers them, so a plane takes those only from the peer itself, whom the roots have verified.
pub fn roots_of(domain: &TrustDomain, bundle: &SpiffeBundle) -> Result<Roots, Flaw> {
    Ok(Roots::of_bundle(domain, bundle).map_err(in_roots)?.with_jwt_keys([]))
}

pub(crate) fn check_namespace(document: &Document, plane: &PlaneRef) -> Result<(), Flaw> {
    let kind = document.kind();
    let home = &plane.namespace;
    if kind == Kind::Template {
        return document.namespace().map_or(Ok(()), |provider| check_provider(plane, provider));
    }
    if document.namespace().is_some_and(|namespace| namespace != home) {
        let problem = format!("a {kind} of plane {plane} belongs in namespace {home}");
        return Err(Flaw::new(&["metadata", "namespace"], problem));
    }
    if matches!(document, Document::Member(member) if member.metadata.name == *home) {
        let problem = format!("{home} is the namespace of plane {plane}, and so a member already");
        return Err(Flaw::new(&["metadata", "name"], problem));
    }
    match document {
        Document::Federation(federation) => federation.spec.check_sibling(Some(plane)),
        Document::Project(project) if project.spec.namespaces.contains(home) => Err(Flaw::new(
            &["spec", "namespaces"],
            format!("{home} is the namespace of plane {plane}, which no Project may own"),
        )),
        _ => Ok(()),
    }
}

/// A Template's account writes ConfigMaps, which in the plane's namespace makes it the plane's admin.
pub fn check_provider(plane: &PlaneRef, provider: &Namespace) -> Result<(), Flaw> {
    if *provider == plane.namespace {
        let problem = format!(
            "a Template lives in a member other than {provider}, where plane {plane} is installed"
        );
        return Err(Flaw::new(&[], problem));
    }
    Ok(())
}

pub(crate) fn too_large() -> Flaw {
    Flaw::new(&[], format!("a document may have {} KiB at most", MAX_DOCUMENT_BYTES >> 10))
}

fn entry(object: Value) -> Result<Entry, Flaw> {
    if Document::is_meant(&object) {
        return Document::read(&object).map(Entry::Document);
    }
    let metadata = &object["metadata"];
    let reference = DocumentRef::of_config_map(metadata["name"].as_str().unwrap_or_default());
    let is_labelled = !metadata["labels"][keys::DOCUMENT].is_null();
    match reference {
        _ if object["kind"] != "ConfigMap" => Ok(Entry::Other(object)),
        None if document::is_keyed(metadata["name"].as_str().unwrap_or_default()) => {
            owners_policies(&object).map(|_| Entry::Other(object))
        }
        None if is_labelled => Err(Flaw::new(&["metadata", "name"], DocumentRef::NAME_RULE)),
        None => Ok(Entry::Other(object)),
        Some(_) if !is_labelled => Err(Flaw::new(
            &["metadata"],
            format!("the plane sees it only with the label {}", keys::DOCUMENT),
        )),
        Some(DocumentRef { plane: Some(plane), kind, .. })
            if !kind.lives_in_member()
                && metadata["namespace"]
                    .as_str()
                    .is_some_and(|namespace| namespace != plane.namespace.as_str()) =>
        {
            Err(Flaw::new(
                &["metadata", "namespace"],
                format!("it counts only in namespace {}", plane.namespace),
            ))
        }
        Some(reference) => {
            let document = read_carried(&reference, object["data"][DATA_KEY].as_str());
            let document = document.map_err(|flaw| Flaw::new(&["data"], flaw))?;
            if let Some((own, other)) = document
                .namespace()
                .zip(metadata["namespace"].as_str())
                .filter(|(own, other)| own.as_str() != *other)
            {
                return Err(Flaw::new(
                    &["metadata", "namespace"],
                    format!("it carries a document of namespace {own}, and not of {other:?}"),
                ));
            }
            Ok(Entry::Carried { config_map: object, plane: reference.plane, document })
        }
    }
}

fn bundle_of(document: &Document) -> Option<(&TrustDomain, &SpiffeBundle)> {
    match document {
        Document::Federation(federation) => {
            Some((&federation.spec.trust_domain, &federation.spec.roots))
        }
        Document::Bundle(bundle) => Some((&bundle.spec.trust_domain, &bundle.spec.roots)),
        _ => None,
    }
}

fn check_collector_ca(document: &Document) -> Result<(), Flaw> {
    if let Document::Tracing(tracing) = document
        && let Some(ca) = &tracing.spec.collector.ca
    {
        collector::read_roots(ca)
            .map_err(|error| Flaw::new(&["spec", "collector", "ca"], error))?;
    }
    Ok(())
}

fn in_roots(error: BadRoots) -> Flaw {
    Flaw::new(&["spec", "roots"], error)
}

/// A key that was pasted in is seldom good YAML, and is the cause to name.
fn parse(input: &[u8]) -> Result<Source, ManifestError> {
    let (_, text) = yaml::decode(input)?;
    let armour = refuse_armour(&text);
    Source::parse(text).or_else(|error| armour.and(Err(error)))
}

/// Finds a key in a comment too.
fn refuse_armour(text: &str) -> Result<(), ManifestError> {
    match text.lines().position(document::holds_private_key) {
        Some(index) => Err(ManifestError::PrivateKey { line: index + 1 }),
        None => Ok(()),
    }
}
