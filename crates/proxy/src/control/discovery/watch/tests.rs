use std::{io, sync::Arc};

use borough_api::{
    catalog::digest::key_hash,
    v1::{
        NamespaceDigest, ServiceChange,
        discovery_service_server::{DiscoveryService, DiscoveryServiceServer},
    },
};
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status, transport::Endpoint};
use tower::ServiceExt;

use super::*;

type Message = Result<WatchResponse, Status>;

/// A plane that answers each call with the next of its first messages, and keeps the stream open.
struct Plane {
    firsts: Mutex<std::vec::IntoIter<Message>>,
    calls: Mutex<Vec<(WatchRequest, mpsc::UnboundedSender<Message>)>>,
}

#[tonic::async_trait]
impl DiscoveryService for Plane {
    type WatchStream = UnboundedReceiverStream<Message>;

    async fn watch(
        &self,
        request: Request<WatchRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let (out, stream) = mpsc::unbounded_channel();
        if let Some(first) = self.firsts.lock().next() {
            out.send(first).unwrap();
        }
        self.calls.lock().push((request.into_inner(), out));
        Ok(Response::new(stream.into()))
    }
}

fn channel_to(plane: Arc<Plane>) -> Channel {
    let server = DiscoveryServiceServer::from_arc(plane);
    let connect = tower::service_fn(move |_| {
        let (near, far) = tokio::io::duplex(1 << 16);
        let server = server.clone();
        let service = hyper::service::service_fn(move |request| server.clone().oneshot(request));
        let builder = http2::Builder::new(TokioExecutor::new());
        tokio::spawn(builder.serve_connection(TokioIo::new(far), service));
        std::future::ready(io::Result::Ok(TokioIo::new(near)))
    });
    Endpoint::from_static("http://plane").connect_with_connector_lazy(connect)
}

/// A proxy that has had `shop/api` from its first stream, and has then begun to use it.
async fn using_api(digest: Option<u8>, second: Option<Message>) -> (Arc<Plane>, Watch, Received) {
    let first = WatchResponse {
        services: vec![ServiceChange { service: "shop/api".into(), ..Default::default() }],
        digest: digest
            .map(|digest| NamespaceDigest { namespace: "shop".into(), digest: vec![digest] }),
        synced: true,
        ..Default::default()
    };
    let firsts = Vec::from_iter([Ok(first)].into_iter().chain(second));
    let plane = Arc::new(Plane { firsts: firsts.into_iter().into(), calls: Mutex::default() });
    let mut received = Received::default();
    let opening = Watch::open(channel_to(plane.clone()), received.catalog(), false);
    let mut watch = opening.await.unwrap();
    let update = watch.next(&mut received).await.unwrap();
    received.apply(update);
    received.catalog().get("shop/api").unwrap();
    (plane, watch, received)
}

async fn is_quiet(watch: &mut Watch, received: &mut Received) -> bool {
    timeout(PAUSE_AFTER_FAILURE / 2, watch.next(received)).await.is_err()
}

#[tokio::test(start_paused = true)]
async fn the_first_use_of_a_service_brings_one_new_stream_that_names_it() {
    let kept = WatchResponse { kept_digests: vec![vec![7]], synced: true, ..Default::default() };
    let (plane, mut watch, mut received) = using_api(Some(7), Some(Ok(kept))).await;
    let update = watch.next(&mut received).await.unwrap();
    received.apply(update);
    assert!(received.catalog().contains("shop/api"));
    assert!(is_quiet(&mut watch, &mut received).await);

    let calls = plane.calls.lock();
    let [(_, old), (request, _)] = &calls[..] else { panic!("{} calls", calls.len()) };
    assert!(old.is_closed() && request.has_view);
    assert_eq!(request.held_digests, [[7]]);
    assert_eq!(request.in_use.as_ref().unwrap().key_hashes, [key_hash("shop/api")]);
}

#[tokio::test(start_paused = true)]
async fn the_old_stream_stays_if_the_new_one_is_refused_or_silent() {
    for second in [Some(Err(Status::unavailable("cut off"))), None] {
        let (plane, mut watch, mut received) = using_api(Some(7), second).await;
        assert!(is_quiet(&mut watch, &mut received).await);
        assert_eq!(plane.calls.lock().len(), 2);
        plane.calls.lock()[0]
            .1
            .send(Ok(WatchResponse { left: true, ..Default::default() }))
            .unwrap();
        assert!(watch.next(&mut received).await.unwrap().left);
    }
}

#[tokio::test(start_paused = true)]
async fn a_connection_whose_certificate_has_expired_is_given_up_when_it_needs_a_new_stream() {
    let refusal = Status::unauthenticated("the connection's certificate has expired");
    let (_plane, mut watch, mut received) = using_api(Some(7), Some(Err(refusal))).await;
    let next = timeout(PAUSE_AFTER_FAILURE / 2, watch.next(&mut received));
    let failure = next.await.unwrap().unwrap_err();
    assert!(failure.to_string().contains("has expired"), "{failure}");
}

#[tokio::test(start_paused = true)]
async fn a_plane_that_gives_no_digests_is_asked_only_once() {
    let (plane, mut watch, mut received) = using_api(None, None).await;
    assert!(is_quiet(&mut watch, &mut received).await);
    assert_eq!(plane.calls.lock().len(), 1);
}
