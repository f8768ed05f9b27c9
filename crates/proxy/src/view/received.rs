//! Adds up the plane's messages, and makes of them the view that the proxy uses.

use std::sync::Arc;

use borough_api::v1::{Endpoint, TrustedDomain, TrustedDomains, WatchResponse};
use borough_pki::Trust;

use super::{
    View,
    catalog::{Catalog, Editor},
};

/// What the plane has sent. It outlasts a stream, so that the next can send only what differs.
#[derive(Default)]
pub(crate) struct Received {
    /// Its catalog is that of the last whole state.
    view: View,
    /// Has the changes since then.
    editor: Option<Editor>,
    has_revocations: bool,
    /// Set until a view has been made under that trust.
    has_new_trust: bool,
}

impl Received {
    pub(crate) fn catalog(&self) -> &Catalog {
        &self.view.catalog
    }

    /// Call it with a stream's first message, before [`Self::apply`]. A plane that knows no digests
    /// keeps none, and sends everything.
    pub(crate) fn begin_stream(&mut self, first: &WatchResponse) {
        let mut kept = self.view.catalog.clone();
        kept.keep_only(&first.kept_digests);
        self.editor = Some(Editor::of(kept));
    }

    /// Returns whom to trust, if the message says that.
    pub(crate) fn apply(&mut self, update: WatchResponse) -> Option<TrustedDomains> {
        let view = &mut self.view;
        if let Some(pod) = update.pod {
            view.pod = pod;
        }
        if let Some(gateway) = update.gateway {
            view.gateway = Arc::new(gateway);
        }
        let mut editor = self.editor.take().unwrap_or_else(|| Editor::of(view.catalog.clone()));
        for change in update.services {
            editor.apply(change);
        }
        if let Some(digest) = update.digest {
            editor.set_digest(digest);
        }
        if update.synced {
            view.catalog = editor.finish();
        } else {
            self.editor = Some(editor);
        }

        let mut trusted = update.trust?;
        view.unknown_namespaces = std::mem::take(&mut trusted.unknown_namespaces);
        view.unknown_routes = std::mem::take(&mut trusted.unknown_routes);
        self.has_revocations = domains(&trusted).any(|domain| !domain.revoked.is_empty());
        self.has_new_trust = true;
        Some(trusted)
    }

    /// The view to put in the place of `before`, once a message was `synced`.
    pub(crate) fn next_view(&mut self, before: &View, trust: &Trust) -> View {
        let mut view = self.view.clone().with_last_known(before);
        view.keep_unknown_routes(before);
        let has_new_trust = std::mem::take(&mut self.has_new_trust);
        if self.has_revocations {
            let nothing = Catalog::default();
            let checked = if has_new_trust { &nothing } else { &before.catalog };
            // The handshake with a revoked endpoint would fail, and waste one of a connection's attempts.
            view.catalog.retain_endpoints(checked, |endpoint| !is_revoked(endpoint, trust));
        }
        view
    }
}

/// The plane's own domain comes last here, so that no peer's of the same name can replace it.
#[expect(deprecated, reason = "a plane that has not been upgraded yet still sends `peers`")]
pub(crate) fn domains(trusted: &TrustedDomains) -> impl Iterator<Item = &TrustedDomain> {
    trusted.peers.iter().chain(trusted.domains.iter().rev())
}

fn is_revoked(endpoint: &Endpoint, trust: &Trust) -> bool {
    let uid = endpoint.pod_uid.parse().ok();
    endpoint.spiffe_id.parse().is_ok_and(|id| trust.revocation_of(&id, uid.as_ref()).is_some())
}

#[cfg(test)]
mod tests {
    use borough_api::v1::{NamespaceDigest, ServiceChange};

    use super::*;

    /// Adds the Service. With a digest, that completes its namespace.
    fn adding(key: &str, digest: Option<u8>) -> WatchResponse {
        let namespace = borough_api::catalog::namespace_of(key).to_owned();
        WatchResponse {
            services: vec![ServiceChange { service: key.into(), ..Default::default() }],
            digest: digest.map(|digest| NamespaceDigest { namespace, digest: vec![digest] }),
            ..Default::default()
        }
    }

    fn synced() -> WatchResponse {
        WatchResponse { synced: true, ..Default::default() }
    }

    fn stream<const N: usize>(received: &mut Received, messages: [WatchResponse; N]) {
        received.begin_stream(&messages[0]);
        for message in messages {
            received.apply(message);
        }
    }

    fn with_bank_and_shop() -> Received {
        let mut received = Received::default();
        stream(&mut received, [adding("bank/a", Some(1)), adding("shop/a", Some(2)), synced()]);
        received
    }

    fn keys(received: &Received) -> Vec<&str> {
        received.catalog().entries().map(|entry| entry.key()).collect()
    }

    #[test]
    fn a_new_stream_starts_from_the_namespaces_that_the_plane_keeps() {
        let mut received = with_bank_and_shop();
        let kept = WatchResponse { kept_digests: vec![vec![1]], ..Default::default() };
        stream(&mut received, [kept, adding("shop/b", Some(3)), synced()]);
        assert_eq!(keys(&received), ["bank/a", "shop/b"]);
        assert_eq!(received.catalog().digests(), [[1], [3]]);
    }

    #[test]
    fn a_plane_that_knows_no_digests_replaces_everything() {
        let mut received = with_bank_and_shop();
        stream(&mut received, [adding("shop/b", None), synced()]);
        assert_eq!(keys(&received), ["shop/b"]);
        assert!(!received.catalog().has_digests());
    }

    #[test]
    fn a_stream_that_breaks_within_a_state_leaves_the_last_whole_one() {
        let mut received = with_bank_and_shop();
        received.apply(adding("bank/b", Some(4)));
        received.apply(adding("shop/b", None));
        assert_eq!(received.catalog().digests(), [[1], [2]]);
        stream(&mut received, [WatchResponse { kept_digests: vec![vec![1], vec![2]], ..synced() }]);
        assert_eq!(keys(&received), ["bank/a", "shop/a"]);
    }
}
