//! Where a member's routes come from: ConfigMaps and real objects, or the store while a plane that
//! has just started cannot list those.

use std::sync::Arc;

use borough_cluster::model::{ConfigMap, Listed, RealRoute, Snapshot};
use borough_config::document::{DocumentRef, Kind};
use serde_json::json;

use super::admit::StoredRoutes;
use crate::{directory::RoutingDocument, documents::Spec};

#[derive(PartialEq)]
pub(super) struct Sources([Listing; 3]);

/// One of the lists that routes come from.
#[derive(PartialEq)]
struct Listing {
    /// The kind of its real routes, or `None` for the ConfigMaps.
    real_kind: Option<Kind>,
    /// `None` until it has been listed once.
    config_maps: Option<Vec<Arc<ConfigMap>>>,
    has_failed: bool,
}

impl Sources {
    pub(super) fn of(snapshot: &Snapshot) -> Self {
        let is_for_routing = |config_map: &&Arc<ConfigMap>| {
            config_map.document_ref().is_some_and(|reference| reference.kind.is_for_routing())
        };
        let carried = Listing {
            real_kind: None,
            config_maps: snapshot
                .config_maps
                .as_ref()
                .map(|listed| listed.values().filter(is_for_routing).cloned().collect()),
            has_failed: snapshot.cannot_list_documents(),
        };
        let real = |kind, routes: &Listed<RealRoute>| Listing {
            real_kind: Some(kind),
            config_maps: routes
                .as_ref()
                .map(|listed| listed.values().filter_map(|route| route.document.clone()).collect()),
            has_failed: snapshot.cannot_list_real_routes(),
        };
        let http = real(Kind::HttpRoute, &snapshot.http_routes);
        Self([carried, http, real(Kind::GrpcRoute, &snapshot.grpc_routes)])
    }

    /// Whether a list has failed before it was had once, so that the store must stand in for it.
    pub(super) fn has_failed_unlisted(&self) -> bool {
        self.0.iter().any(|listing| listing.config_maps.is_none() && listing.has_failed)
    }

    /// Every route and Fault, with the `stored` ones in place of a list that cannot be had. `None` if
    /// they are not known.
    pub(super) fn or_stored(
        &self,
        stored: Option<&StoredRoutes>,
        is_patient: bool,
    ) -> Option<Vec<Arc<ConfigMap>>> {
        let mut all = Vec::new();
        for listing in &self.0 {
            match (&listing.config_maps, stored) {
                (Some(listed), _) => all.extend(listed.iter().cloned()),
                (None, _) if is_patient && !listing.has_failed => return None,
                (None, Some(stored)) => all.extend(listing.stand_ins(stored)),
                // Most members have no real routes, so the plane does not wait for this list for ever.
                (None, None) if listing.real_kind.is_some() && !is_patient => {}
                (None, None) => return None,
            }
        }
        Some(all)
    }
}

impl Listing {
    fn stand_ins<'a>(&'a self, stored: &'a StoredRoutes) -> impl Iterator<Item = Arc<ConfigMap>> {
        let records = stored.routes.iter();
        records
            .filter(|(_, Spec(record))| {
                record.is_real.then(|| record.spec.kind()) == self.real_kind
            })
            .map(|(id, Spec(record))| Arc::new(stand_in(id, record)))
    }
}

fn stand_in(id: &str, record: &RoutingDocument) -> ConfigMap {
    let kind = record.spec.kind();
    let mut config_map = ConfigMap::standing_for(kind, &record.name, &json!(record.spec)["spec"]);
    config_map.uid = id.to_owned();
    config_map.created = record.created;
    if !record.is_real {
        config_map.name = DocumentRef { plane: None, kind, name: record.name.clone() }.to_string();
        config_map.real_kind = None;
    }
    config_map
}
