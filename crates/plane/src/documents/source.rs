//! The ConfigMap that one document comes from.

use std::sync::Arc;

use borough_cluster::model::ConfigMap;
use borough_config::{
    Namespace,
    document::{Document, DocumentRef, Flaw, MAX_KEYS, OWNERS_POLICIES},
};

#[derive(Debug, Clone)]
pub(crate) struct Source {
    pub(crate) config_map: Arc<ConfigMap>,
    /// The kind, name and plane that the ConfigMap's name gives to the document.
    pub(crate) reference: DocumentRef,
    namespace: Namespace,
}

impl Source {
    /// Returns `None` if the ConfigMap is not named as a document's.
    pub(crate) fn new(namespace: &Namespace, config_map: &Arc<ConfigMap>) -> Option<Self> {
        Some(Self {
            reference: config_map.document_ref()?,
            config_map: config_map.clone(),
            namespace: namespace.clone(),
        })
    }

    /// Parses and validates the document. The result is cached for as long as the ConfigMap is
    /// unchanged.
    pub(crate) fn parse(&self) -> Result<&Document, Flaw> {
        let Self { config_map, reference, namespace } = self;
        if config_map.key.as_deref() == Some(ConfigMap::EXCESS_KEY) {
            return Err(Flaw::new(&[], format!("{OWNERS_POLICIES} may have {MAX_KEYS} keys")));
        }
        let text = config_map.document.as_deref();
        let document = config_map.parsed.get(|| borough_manifest::read_carried(reference, text))?;
        let names_another_namespace = document.namespace().is_some_and(|named| named != namespace);
        if reference.kind.lives_in_member() && names_another_namespace {
            let problem = format!("its ConfigMap is in {namespace}");
            return Err(Flaw::new(&["metadata", "namespace"], problem));
        }
        Ok(document)
    }

    /// The flaw of a document whose kind is not the one that its ConfigMap's name gives.
    pub(crate) fn wrong_kind(&self) -> Flaw {
        Flaw::new(&["kind"], format!("expected {}", self.reference.kind))
    }
}
