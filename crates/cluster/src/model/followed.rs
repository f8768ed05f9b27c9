//! What a plane knows of each kind of object that it follows, and how it reads one such object.

use std::{io, sync::Arc};

use futures::AsyncBufRead;
use k8s_openapi::NamespaceResourceScope;
use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;

use super::{ConfigMap, Listed, Snapshot, footprint::Footprint};
use crate::json_filter::{JsonFilter, Shape};

/// A kind of object that a plane follows in each member.
pub(crate) trait Followed:
    Resource<DynamicType = (), Scope = NamespaceResourceScope>
    + k8s_openapi::Resource
    + DeserializeOwned
    + Send
    + 'static
{
    type Model: Footprint + PartialEq + Send + Sync;

    /// The fields that `to_model` reads.
    const SHAPE: Shape;
    /// Only objects with this label are followed.
    const LABEL: Option<&str> = None;
    /// The most that is kept of one array, map or string of an object, as JSON.
    const MAX_FIELD_BYTES: usize = 256 << 10;
    /// The most objects of this kind that are held of one namespace, and their memory.
    const MAX_OBJECTS: usize;
    const MAX_BYTES: usize = 4 << 20;
    /// Calls are routed by these objects, so an outdated list of them must not pass for a current one.
    const ROUTES_CALLS: bool = false;
    /// A cluster may lack the kind, and a member the right to it. That is no error.
    const IS_OPTIONAL: bool = false;

    /// `None` for an object that is of no use to the mesh.
    fn to_model(&self) -> Option<Self::Model>;

    /// The field of the snapshot that holds this kind.
    fn slot_in(snapshot: &mut Snapshot) -> &mut Listed<Self::Model>;

    /// Whether the object can be left out with no effect on any call.
    fn is_dispensable(_: &Self::Model) -> bool {
        false
    }

    /// Whether a dispensable object will stay so. Nobody needs to be told that it was left out.
    fn is_finished(_: &Self::Model) -> bool {
        false
    }

    /// The documents that the object carries.
    fn documents(_: &Self::Model) -> Vec<&ConfigMap> {
        Vec::new()
    }
}

/// One version of one object.
pub(crate) struct Observed<K: Followed> {
    pub(crate) name: String,
    pub(crate) version: Option<String>,
    pub(crate) model: Option<Arc<K::Model>>,
    /// A field was over the limit, so the model lacks it.
    pub(crate) is_cut: bool,
}

impl<K: Followed> Observed<K> {
    /// Reads the next object. Its documents are parsed here, one at a time, so that no pass over a
    /// member's documents has to parse them all at once.
    pub(crate) async fn read<R>(source: &mut JsonFilter<R>) -> io::Result<Self>
    where
        R: AsyncBufRead + Unpin + Send,
    {
        let observed = {
            let kept = source.read(K::SHAPE, K::MAX_FIELD_BYTES).await?;
            let object: K = parse(&kept.json)?;
            Self {
                name: object.name_any(),
                version: object.resource_version(),
                model: object.to_model().map(Arc::new),
                is_cut: kept.is_cut,
            }
        };
        for document in observed.model.as_deref().map(K::documents).unwrap_or_default() {
            document.parse_ahead();
            source.yield_if_due().await;
        }
        source.yield_if_due().await;
        Ok(observed)
    }
}

/// serde's own error is left out, because it quotes what it could not read.
pub(crate) fn parse<T: DeserializeOwned>(json: &[u8]) -> io::Result<T> {
    serde_json::from_slice(json)
        .map_err(|_| io::Error::new(io::ErrorKind::InvalidData, "an object could not be read"))
}
