//! Streams the directory to a session of `borough connect`, which has a namespace and no pod.

use std::sync::Arc;

use axum::{Router, routing::post};
use borough_api::v1::LocalPod;
use borough_config::Namespace;
use bytes::Bytes;
use tokio::sync::Semaphore;
use tonic::Status;

use super::{DiscoveryApi, Sent, WATCH, send_all};
use crate::{
    control::{Out, if_changed, respond, wire},
    directory::Directory,
};

impl DiscoveryApi {
    /// For the connection of one session. It checks no right, as that connection ends with the right.
    pub(crate) fn route_for_session(self: Arc<Self>, router: Router, member: Namespace) -> Router {
        let streams = Arc::new(Semaphore::new(1));
        let watch = move || {
            let discovery = self.clone();
            let member = member.clone();
            let permit = streams.clone().try_acquire_owned();
            let permit =
                permit.map_err(|_| Status::resource_exhausted("a session may watch only once"));
            let answer = permit.map(|permit| {
                respond(move |out| async move {
                    let _permit = permit;
                    discovery.stream_to_session(&member, &out).await
                })
            });
            std::future::ready(wire::response(answer))
        };
        router.route(WATCH, post(watch))
    }

    async fn stream_to_session(&self, member: &Namespace, out: &Out<Bytes>) -> Result<(), Status> {
        let mut sent = Sent::default();
        let mut directories = self.directory.subscribe();
        loop {
            let view = self.shared_view();
            let pod = if_changed(&mut sent.pod, caller_in(member, &view.directory));
            let messages = view.advance(&mut sent, pod, true);
            drop(view);
            send_all(out, messages).await?;
            let _ = directories.changed().await;
        }
    }
}

/// What a pod of the member is told that bears on its own calls.
fn caller_in(member: &Namespace, directory: &Directory) -> LocalPod {
    let routes = directory.consumer_routes(member);
    LocalPod {
        consumer_routes: routes.map(|routes| routes.compiled.tables.clone()).unwrap_or_default(),
        has_unknown_routes: directory.member(member).is_some_and(|own| own.has_unknown_routes),
        peer_access: directory.peer_access(member),
        ..LocalPod::default()
    }
}
